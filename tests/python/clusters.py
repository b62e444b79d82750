"""A job whose workers are forked from the test: a new interpreter would take seconds to import PyTorch."""

import contextlib
import multiprocessing
import os
import signal
import subprocess

import torch
from running import KILTER, TIMEOUT, started, until

FORK = multiprocessing.get_context("fork")


class Cluster:
    """`kilter run` keeps the master and the servers running, and this the workers."""

    def __init__(self, folder, supervisor):
        self.out, self._log, self._supervisor = folder / "job", folder / "log", supervisor
        self.workers = []
        self.allowed, self.reached = FORK.RawValue("i", 0), FORK.RawValue("i", 0)
        self.steppers = FORK.RawArray("i", 8)  # The workers that have run an update since this was cleared.

    def start(self, train):
        def work():
            os.environ["KILTER_OUT"] = str(self.out)
            torch.set_num_threads(1)  # A fork resets it.
            train()

        self.workers = [each for each in self.workers if each.exitcode != -signal.SIGKILL]
        self.workers.append(FORK.Process(target=work, daemon=True))
        self.workers[-1].start()

    def on_step(self, step):
        """Holds the workers at a step, so that the test need not race the job."""
        if not step.is_void:
            self.reached.value = step.number
            until(lambda: step.number <= self.allowed.value)

    def allow(self, steps):
        self.allowed.value += steps

    def reach(self, steps_short=0):
        until(
            lambda: (
                self.reached.value > self.allowed.value - steps_short or self._supervisor.poll() is not None
            )
        )
        assert self._supervisor.poll() is None, self.log

    @property
    def log(self):
        return self._log.read_text()

    def finish(self):
        self.allow(1 << 20)
        status = self._supervisor.wait(TIMEOUT)
        for each in self.workers:
            each.join(TIMEOUT)
        return status


@contextlib.contextmanager
def cluster_in(folder, *flags):
    command = [KILTER, "run", "--workers=0", "--out", folder / "job", *flags]
    with (
        (folder / "log").open("w") as log,
        started(*command, stdout=subprocess.DEVNULL, stderr=log) as supervisor,
    ):
        cluster = Cluster(folder, supervisor)
        try:
            yield cluster
        finally:
            for each in cluster.workers:
                each.kill()
