"""job.batches(): workers only compute gradients, and the servers run the optimizer."""

import contextlib
import traceback
from collections.abc import Generator, Iterator
from typing import Any

import torch

from .._client import Client, Task
from .._errors import UsageError
from .._library import StrPath
from .._local import is_supervised, supervised_folder
from ._fingerprints import add_gradient_fingerprint, add_record_fingerprints
from ._generators import find_generators, temporarily_seeded
from ._loop import Loop, Plan
from ._names import has_wrapped_names
from ._optimizers import Optimizers
from ._prefetch import Prefetcher
from ._stateless import OptimizerWatch, StateWatch
from ._stored_job import has_result, steps_taken, stored_spec
from ._weights import Weights


class BatchLoop(Loop):
    def __init__(self, plan: Plan, scheduler: Any, scheduler_interval: str | None, out: StrPath | None):
        super().__init__(plan)
        self._optimizers = Optimizers(plan.optimizers, scheduler, scheduler_interval)
        self._folder = supervised_folder() if is_supervised() else out
        self._was_admitted = False
        self._is_trial = False  # The current slot only shows its gradient, and is not part of the job.

    def declare(self) -> None:
        plan, spec = self._plan, stored_spec(self._folder)
        client = self.client = plan.open(Client)
        self._optimizers.follow_stored_accumulators(spec)
        self._optimizers.declare(client, plan.settings["mode"] == "async")
        if not spec:  # A job that has begun resumes as it was.
            self._optimizers.check_schedule(client.steps, client.peek(client.steps, 0).epoch + 1)
        groups, plain_names = self._optimizers.groups, not has_wrapped_names(spec)
        self._weights = Weights(plan.model, groups, client, plan.settings["seed"], plain_names)
        plan.keep_changes(client, plain_names)

    def run(self, is_users_loop: bool) -> Generator[Any, None, None]:
        with self.client as client, contextlib.ExitStack() as stack:
            prefetcher = Prefetcher(client, self._plan.loader, self._plan.prefetch)
            stack.callback(prefetcher.close)
            for hook in self._optimizers.guard():
                stack.enter_context(hook)
            stack.enter_context(self._taking_generators([]))
            self._watch = StateWatch(self._plan.model, self._plan.evaluate)
            self._weights.attach()
            stack.callback(self._weights.detach)
            self._optimizer_watch = OptimizerWatch(self._optimizers.all)
            if not self._was_admitted:  # Since then, the loop may have changed the data set on purpose.
                # The prefetchers have been forked, so they share no file that the data set opens for this.
                add_record_fingerprints(client, self._plan.loader)
                if self._should_compare_gradients():
                    yield from self._try_first_slot(is_users_loop)
            for task in client.tasks():
                self.task, self._was_admitted = task, True
                self._weights.begin()
                self._optimizers.begin(task)
                if task.evaluate:
                    self._measure(task)
                    continue
                records = self._plan.loader.count(client, task)
                batch = prefetcher.get(task) if records else None
                self._begin_slot(task, batch, records)
                if records:
                    yield batch
                    self._check_backward(task)
                self._submit(task)
            self._weights.finish()

    def _begin_slot(self, task: Task, batch: Any, records: int) -> None:
        self._watch.begin(must_compare=task.step + task.stride > self.client.steps)
        self._weights.note_gradients()
        super()._begin_slot(task, batch, records)

    def _should_compare_gradients(self) -> bool:
        """A job that runs alone has nobody to differ from, and a table has no gradient outside a task."""
        is_done = self._folder is not None and has_result(self._folder)
        return is_supervised() and not is_done and not self._weights.has_tables

    def _may_revisit_first_step(self) -> bool:
        """A loop may write a file for each epoch, and must not put untrained weights in a finished one's.

        The folder lags behind the job, which also goes on during the trial, so half an epoch is left spare.
        """
        steps_per_epoch: int = self.client.steps // (self.client.peek(self.client.steps, 0).epoch + 1)
        return self._folder is not None and 2 * steps_taken(self._folder) < steps_per_epoch

    def _try_first_slot(self, is_users_loop: bool) -> Iterator[Any]:
        """Runs the loop on the job's first slot before joining: twice, to see if its gradient repeats."""
        if is_users_loop and not self._may_revisit_first_step():
            return
        task, samples = self.client.peek(1, 0), []
        checksum = self._weights.checksum()
        callers = [dict(frame.f_locals) for frame, _ in traceback.walk_stack(None)]
        generators = find_generators([*callers, *self._plan.loader.parts, self._plan.model])
        self.task, self._is_trial = task, True
        try:
            for _ in range(2):
                with temporarily_seeded(generators), self._weights.keeping_buffers():
                    self._weights.begin()
                    self._optimizers.begin(task)
                    batch = self._plan.loader.load(self._plan.loader.records(self.client, task), task.seed)
                    self._begin_slot(task, batch, self._plan.loader.count(self.client, task))
                    if is_users_loop and not self._may_revisit_first_step():  # The job has gone on meanwhile.
                        return
                    yield batch
                    samples.append(self._weights.sample_gradients())
        finally:
            self.task, self._is_trial = None, False
        add_gradient_fingerprint(self.client, samples, f"{self._plan.describe_build()}, {checksum}")

    def backward(self, loss: torch.Tensor, weight: Any, optimizer: Any) -> None:
        if self.task is not None and self.task.evaluate:
            raise UsageError("job.backward cannot be called while evaluating")
        with (
            self._watch.watching_backward(),
            self._optimizer_watch.watching_backward(self._loss.calls > 0 and optimizer is None),
        ):
            super().backward(loss, weight, optimizer)
        self._weights.note_gradients()

    def _send_figures(self, figures: dict[str, float]) -> None:
        if not self._is_trial:
            super()._send_figures(figures)

    def _submit(self, task: Task) -> None:
        self._optimizers.tune(self.client, task)
        self._weights.check_slot()
        self._watch.end()
        self.client.weigh(self._loss.weight, self._loss.records)
        self._weights.submit(self._loss.value)

    def _measure(self, task: Task) -> None:
        self._weights.fetch_sparse()
        self._watch.begin(must_compare=True)
        self._evaluate(task)
        self._watch.end()
        self._weights.end_evaluation()
