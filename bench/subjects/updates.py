"""job.steps() on 2 workers and 1 server; the peers are DDP, job.batches(), torchft and a copy by gloo."""

import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from bench.job import ROOT, Command, Failure, Job, family, written_bytes
from bench.measure import Bench, Figures, Row, Series, Target, ratios, scratch
from bench.peers.torchrun import HOARDING, Script, python, torchft_python

ROWS = ("mlp", "transformer", "bytes", "kill", "join")
SPEED_TARGETS = {"mlp": 1.5, "transformer": 1}
UNTIMED_STEPS = {"mlp": 50, "transformer": 4}  # Workers compare their weights in the first three.
TIMED_STEPS = {"mlp": 600, "transformer": 6}
ENDLESS = 1_000_000
STEPS_AROUND_A_KILL = 100
STEPS_AROUND_A_JOIN = 4
NO_SNAPSHOTS = "--checkpoint-interval=1h"


class Step(NamedTuple):
    pid: int
    number: int
    begun: float
    ended: float
    loss: float


class Traced(NamedTuple):
    command: Command
    path: Path

    def read(self) -> list[Step]:
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [
            Step(int(pid), int(number), *map(float, rest)) for pid, number, *rest in map(str.split, lines)
        ]

    def until(self, wanted: Callable[[list[Step]], object]) -> list[Step]:
        return self.command.until(lambda: steps if wanted(steps := self.read()) else None, pause_seconds=0.2)

    def until_both_have_run(self, count: int) -> list[Step]:
        """Returns the steps, in order of their ends, from the first that both processes ran."""
        return shared(self.until(lambda steps: len(shared(steps)) >= 2 * count))


def shared(steps: list[Step]) -> list[Step]:
    first = next((step.number for step in steps if step.pid != steps[0].pid), ENDLESS)
    return [step for step in steps if step.number >= first]


def run_by(pid: int, steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.pid == pid]


def start(folder: Path, loop: str, workload: str, *flags: str) -> Job:
    """The workers get the peers' setting of malloc, since both run the same PyTorch code."""
    environment = f"PYTHONPATH={ROOT / 'python'}:{ROOT}", f"GLIBC_TUNABLES={HOARDING}"
    worker = ["env", *environment, python(), "-m", "bench.torch_loops"]
    arguments = loop, workload, ENDLESS, folder / "trace"
    return Job("run", folder / "job", "--servers=1", *flags, "--", *worker, *arguments)


@contextmanager
def running(who: str, workload: str) -> Iterator[Traced]:
    with scratch() as folder:
        interpreter = torchft_python() if who == "torchft" else python()
        peer = partial(Script, "bench.peers.replicas", who, workload, ENDLESS, interpreter=interpreter)
        with (
            start(folder, who, workload, "--workers=2")
            if who == "steps"
            else peer(folder / "trace") as command
        ):
            yield Traced(command, folder / "trace")


def speed(who: str, workload: str, quick: bool) -> Figures:
    first, count = UNTIMED_STEPS[workload], TIMED_STEPS[workload] // (4 if quick else 1)
    with running(who, workload) as run:
        steps = run.until_both_have_run(first + count)
        if isinstance(job := run.command, Job):
            slots = [each["slots"] for each in job.status().processes if each["role"] == "worker"]
            if len(slots) != 2 or min(slots) < count / 2:
                raise Failure(f"2 workers should have shared the slots, but they computed {slots}")
    timed = run_by(steps[0].pid, steps)[first - 1 : first + count]
    return {
        who: 1000 * (timed[-1].ended - timed[0].ended) / count,
        f"{who} loss": mean(step.loss for step in timed),
    }


def tabulate_speed(workload: str, series: Series) -> list[Row]:
    ours, theirs = series["steps"], series["ddp"]
    return [
        Row(f"{workload}, beside DDP: ms a step", ours, theirs),
        Row(
            "  times as fast, pair by pair",
            ratios(theirs, ours),
            target=Target(SPEED_TARGETS[workload], True),
        ),
        Row("  mean loss", series["steps loss"], series["ddp loss"], is_check=True),
    ]


def traffic(loop: str) -> Figures:
    """The job is frozen for each reading, so that the bytes are those of the step that the master reports."""

    def reading(least_step: int) -> tuple[int, int]:
        members = job.until_status(lambda now: now.step >= least_step and len(now.pids("worker")) == 2, 0.2)
        workers = members.pids("worker")
        try:
            for pid in workers:
                os.kill(pid, signal.SIGSTOP)
            return job.status().step, written_bytes([*workers, *members.pids("pserver")])
        finally:
            for pid in workers:
                os.kill(pid, signal.SIGCONT)

    flags = "--workers=2", "--transport=tcp", "--strategy=ps", NO_SNAPSHOTS
    with scratch() as folder, start(folder, loop, "mlp", *flags) as job:
        first, before = reading(UNTIMED_STEPS["mlp"])
        last, after = reading(first + TIMED_STEPS["mlp"])
    return {loop: (after - before) / (last - first) / 1e6}


def tabulate_traffic(series: Series) -> list[Row]:
    ours, theirs = series["steps"], series["batches"]
    return [
        Row("mlp, beside job.batches(): MB sent in a step", ours, theirs, is_check=True),
        Row("  times as many, pair by pair", ratios(ours, theirs), target=Target(1.1)),
    ]


def stall(who: str) -> Figures:
    with running(who, "mlp") as run:
        steps = run.until_both_have_run(STEPS_AROUND_A_KILL)
        pids = {step.pid for step in steps}
        victim = max(pids - {run.command.process.pid})
        (survivor,) = pids - {victim}
        assert victim in family(run.command.process.pid)
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        steps = run.until(lambda steps: sum(step.begun > killed for step in steps) > STEPS_AROUND_A_KILL)
    pairs = itertools.pairwise(run_by(survivor, steps))
    return {who: max(later.ended - step.ended for step, later in pairs if later.ended > killed)}


def tabulate_stall(series: Series) -> list[Row]:
    return [Row("a worker killed, beside torchft: seconds", series["steps"], series["torchft"], Target(0.2))]


def hold_up() -> Figures:
    """A worker waits for a snapshot and for digests between its steps. It waits for the other's loading in
    a step, which then takes longer than those that it ran alone."""
    with scratch() as folder, start(folder, "steps", "transformer", "--workers=1", NO_SNAPSHOTS) as job:
        run = Traced(job, folder / "trace")
        first = run.until(lambda steps: len(steps) >= STEPS_AROUND_A_JOIN)[0].pid
        job.scale(workers=2)
        joined = run.until_both_have_run(STEPS_AROUND_A_JOIN)[0].number
        steps = run_by(first, run.read())
    alone = median(step.ended - step.begun for step in steps[1 : joined - 1])
    pairs = list(itertools.pairwise(steps[joined - 2 :]))
    between = sum(later.begun - step.ended for step, later in pairs)
    return {"steps": between + sum(max(step.ended - step.begun - alone, 0) for _, step in pairs)}


def copy() -> Figures:
    with running("copy", "transformer") as run:
        step = run.until_both_have_run(2)[2]  # The first copy also connects.
    return {"copy": step.ended - step.begun}


def tabulate_hold_up(series: Series) -> list[Row]:
    ours, theirs = series["steps"], series["copy"]
    return [
        Row("a worker joins, beside a copy of its state: seconds", ours, theirs),
        Row("  times as long, pair by pair", ratios(ours, theirs), target=Target(1)),
    ]


def run(bench: Bench) -> list[Row]:
    if not python():
        return []
    rows = []
    for workload in filter(bench.wants, SPEED_TARGETS):
        runs = [partial(speed, who, workload, bench.quick) for who in ("steps", "ddp")]
        rows += bench.repeat(runs, partial(tabulate_speed, workload))
    if bench.wants("bytes"):  # They hardly vary.
        rows += tabulate_traffic({loop: [traffic(loop)[loop]] for loop in ("steps", "batches")})
    if bench.wants("kill"):
        rows += bench.repeat([partial(stall, who) for who in ("steps", "torchft")], tabulate_stall)
    if bench.wants("join"):
        rows += bench.repeat([hold_up, copy], tabulate_hold_up)
    return rows
