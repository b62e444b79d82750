"""job.steps(): every worker runs the script's update for every step."""

import contextlib
import functools
import math
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._client import Task
from .._errors import Error, UnsupportedError, UsageError
from .._library import Array, Request, TaskKind, logger
from .._local import is_supervised
from ._fingerprints import add_record_fingerprints
from ._forgotten import ForgottenState
from ._local_weights import LocalWeights
from ._loop import Loop, Plan, keeping_modes
from ._once import call_once_in
from ._packing import to_bytes, unpack
from ._prefetch import Prefetcher
from ._state import State
from ._unshared import UnsharedChanges
from ._updating_client import UpdatingClient

_NO_ACCUMULATION = "Gradients do not add up from step to step: to accumulate them, raise batch_size and slots"


class Step:
    """One step of job.steps(). Iterating over it gives this worker's slots: none, one or several.

    It may be iterated again, as for a GAN's second optimizer. Each such pass ends with a gradient of its own.

    number: from 1. After a failure it may jump either way, and the job's state then jumps with it.
    epoch: from 0.
    ends_epoch: whether this is its epoch's last step.
    figures: after a pass, the whole batch's means of what its slots gave to job.log.
    is_void: the job has gone on without this worker, or gone back. What the rest of the step changes is
        undone, and job.once runs nothing.
    """

    def __init__(self, task: Task, epoch_steps: int, slots: Callable[[], Iterator[Any]]):
        self.number, self.epoch = task.step, task.epoch
        self.ends_epoch = task.step % epoch_steps == 0
        self.is_void = False
        self.figures: dict[str, float] = {}
        self._slots = slots
        self._loss: float | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._slots()

    @property
    def loss(self) -> float:
        """The whole batch's, in the last pass."""
        if self._loss is None:
            raise UsageError("step.loss is known after the loop over the step's slots")
        return self._loss


class StepLoop(Loop):
    client: UpdatingClient

    def __init__(self, plan: Plan, registered: list[Any]):
        super().__init__(plan)
        self._state = State(plan.model, plan.optimizers, registered)
        self._forgotten = ForgottenState(plan.model, plan.optimizers, registered)
        self._unshared = UnsharedChanges(plan.model, plan.optimizers, registered)
        self._registered = registered
        self._scaler = self._forgotten.scaler
        # A loop that resumes must declare what the first one did.
        self._trained = {id(each) for each in plan.model.parameters() if each.requires_grad}
        self._described = self._state.describe()
        self._was_admitted = False
        self._step: Step | None = None
        self._place = "outside"  # or "update", "slots", "slot", "once" or "evaluation"
        self._updates = 0  # Calls of optimizer.step() in this step.
        self._last_step = "none"  # or "updated", or "passed over" if it had a gradient and made no update
        self._clears_gradients: bool | None = None
        self._last_loss = 0.0
        self._last_values: dict[object, Array] = {}  # of each line that calls job.once
        self._final_calls = 0

    def declare(self) -> None:
        plan = self._plan
        self.client = plan.open(UpdatingClient)
        for name, value in self._described.items():
            self.client.add_setting(name, value)
        self._weights = LocalWeights(
            plan.model, plan.optimizers, self.client, plan.settings["seed"], self._trained
        )
        plan.keep_changes(self.client, plain_names=True)
        if self._scaler and (self._weights.has_tables or plan.settings["clip_norm"]):
            raise UnsupportedError(
                "the servers cannot undo a GradScaler's scale for a table or for clip_norm: use bfloat16"
            )
        if self._scaler:  # It makes its scale on first use, which a worker with no slot would lack.
            self._scaler.scale(torch.zeros((), device=next(plan.model.parameters()).device))

    # ---- Between steps ----

    def run(self) -> Generator[Step, None, None]:
        client = self.client
        with client, contextlib.ExitStack() as stack:
            self._prefetcher = Prefetcher(client, self._plan.loader, self._plan.prefetch)
            stack.callback(self._prefetcher.close)
            stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            self._forgotten.search()
            stack.enter_context(self._taking_generators(self._registered))
            if not self._was_admitted:
                add_record_fingerprints(client, self._plan.loader)
                if (inherited := client.parent_state()).size:
                    self._state.inherit(inherited)
            self._state.save(client.reserve)
            self._weights.attach()
            stack.callback(self._weights.detach)
            stack.callback(self._leave)
            stack.enter_context(client._joined())
            while step := self._await_step():
                yield step
                self._end_step(step)
            self._weights.finish()
            self._load_final_state()

    def _await_step(self) -> Step | None:
        while True:
            kind, task = self.client.next()
            self.task, self._was_admitted = task, True
            if kind == TaskKind.TASK_END:
                return None
            if kind == TaskKind.TASK_STEP:
                self._seed(task.seed)
                self._step = Step(task, self.client.epoch_steps, self._slots)
                self._place, self._updates = "update", 0
                self._forgotten.begin_step(self._step.ends_epoch)
                self._first_weights = self._weights.checksums() if task.step == 1 else None
                return self._step
            self._serve(kind, task)
            self.client.submit()

    def _serve(self, kind: TaskKind, task: Task) -> None:
        if kind == TaskKind.TASK_LOAD:
            self._weights.download()
            self._state.load(self.client.bytes())
            self._last_step = "none"
        elif kind == TaskKind.TASK_EVALUATE:
            self._place = "evaluation"
            self._weights.download_buffers()
            with self._unshared.in_one_worker("evaluate", "evaluate"):
                self._evaluate(task)
            self._weights.upload_buffers()
            self._place = "outside"
        else:
            self._weights.upload()
        if kind == TaskKind.TASK_SAVE:
            self._state.save(self.client.reserve)

    def _end_step(self, step: Step) -> None:
        self._expect_update("the next step")
        if step._loss is None and not step.is_void:
            raise UsageError("every step needs its loop over the slots: for batch in step")
        self._weights.upload_buffers()
        self._forgotten.end_step(self._plan.model)
        had_gradient = not step.is_void and not self._was_skipped
        self._last_step = "none" if not had_gradient else "updated" if self._updates else "passed over"
        if step.number == 1 and self._last_step == "passed over":
            self._check_first_update()
        self._step, self._place = None, "outside"

    def _check_first_update(self) -> None:
        has_gradients = self._weights.has_gradients()
        if has_gradients and self._plan.optimizers and self._weights.checksums() == self._first_weights:
            raise UsageError(f"the first step did not call optimizer.step(). {_NO_ACCUMULATION}")

    def _check_accumulation(self) -> None:
        """A loop that clears the gradients after an update, and only then, means to add the others up."""
        if self._last_step == "updated" and self._clears_gradients is None:
            self._clears_gradients = not self._weights.has_gradients()
        elif self._last_step == "passed over" and self._clears_gradients and self._weights.has_gradients():
            raise UsageError(
                f"a step called neither optimizer.step() nor zero_grad(). {_NO_ACCUMULATION}. To leave out a "
                "step, call zero_grad()"
            )

    def _load_final_state(self) -> None:
        if (state := self.client.bytes()).size:
            self._state.load(state)
        elif self._registered:
            raise Error(
                f"the job in {self.client.folder} is done, but its last checkpoint, which has the objects of "
                "state=, is gone: read the model alone with kilter.torch.load"
            )

    def _leave(self) -> None:
        """A void step's values may raise what the job's own would not. That must not count as a crash."""
        is_void = self._step is not None and self._step.is_void and self._place == "update"
        self._step, self._place = None, "outside"
        if is_void and is_supervised():
            logger.warning("kilter: this worker has left the loop in a void step, and ends to be replaced")
            sys.stdout.flush()
            os._exit(128 + signal.SIGTERM)

    # ---- Within a step ----

    def _expect_update(self, what: str) -> Step:
        if self._place in ("slots", "slot"):
            raise UsageError(
                f"{what} must come after the loop over the step's slots, which must run to its end"
            )
        if self._step is None or self._place != "update":
            raise UsageError(f"{what} belongs in the body of the loop over job.steps(), and not in job.once")
        return self._step

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Another optimizer may run where it leaves no trace: in a slot, an evaluation or job.once."""
        if any(optimizer is each for each in self._plan.optimizers):
            self._expect_update("optimizer.step()")
            self._updates += 1
        elif self._place == "update":
            self._forgotten.check_optimizer(optimizer)

    def _rates(self) -> list[Any]:
        return [float(group.get("lr") or 0) for each in self._plan.optimizers for group in each.param_groups]

    def _slots(self) -> Iterator[Any]:
        step = self._expect_update("another loop over the step")
        if step._loss is None:
            self._check_accumulation()
        self._weights.begin_pass(is_first=step._loss is None)
        rates, self._place = self._rates(), "slots"
        with self._unshared.in_slots():
            task = yield from self._run_pass()
            if self._rates() != rates:
                raise UsageError(
                    "the learning rate was changed inside the loop over the step's slots: do that after it"
                )
        self._end_pass(step, task)

    def _run_pass(self) -> Generator[Any, None, Task]:
        client = self.client
        client.request(Request.REQUEST_PASS)
        kind, task = client.next()
        while kind == TaskKind.TASK_TRAIN:
            self.task, records = task, self._plan.loader.count(client, task)
            self._weights.begin_slot()
            batch = self._prefetcher.get(task) if records else None
            self._begin_slot(task, batch, records)
            if records:
                self._place = "slot"
                yield batch
                self._place = "slots"
                self._check_backward(task)
            self._weights.check_slot()
            client.weigh(self._loss.weight, self._loss.records)
            self._weights.submit(
                task.step, self._loss.value / (self._scaler.get_scale() if self._scaler else 1)
            )
            kind, task = client.next()
        return task

    def _end_pass(self, step: Step, task: Task) -> None:
        update = self.client.update()
        self.task, self._place = task, "update"
        step.is_void, self._was_skipped = update.is_void, update.is_skipped or math.isnan(update.loss)
        self._last_loss = step._loss = self._last_loss if update.is_void else update.loss
        step.figures = update.figures
        self._weights.end_pass(None if update.is_void else update.has_gradient)
        if update.is_skipped and self._scaler:
            self._weights.show_overflow()
        self._seed(task.seed)

    def backward(self, loss: torch.Tensor, weight: Any, optimizer: Any) -> None:
        if self._place != "slot":
            raise UsageError("job.backward belongs inside the loop over the step's slots: for batch in step")
        super().backward(loss, weight, optimizer)
        self._weights.note_gradients()

    def _send_figures(self, figures: dict[str, float]) -> None:
        if self._place not in ("slot", "evaluation"):
            raise UsageError(
                "job.log takes means over a slot, so it belongs inside the loop over the step's slots"
            )
        super()._send_figures(figures)

    def stop(self) -> None:
        self._expect_update("job.stop()")
        self.client.request(Request.REQUEST_STOP)

    def _call(self, function: Callable[[], Any]) -> Array:
        """Whatever only one worker does must leave no trace in it."""
        place, self._place = self._place, "once"
        try:
            with keeping_modes(self._plan.model):
                return to_bytes(function(), "the value of job.once")
        finally:
            self._place = place

    def once(self, function: Callable[[], Any], line: object) -> Any:
        step, client = self._expect_update("job.once"), self.client
        seed = int(torch.randint(1 << 32, (), device="cpu"))
        client.request(Request.REQUEST_CALL)
        while client.next()[0] == TaskKind.TASK_CALL:
            self._seed(seed ^ 1)
            with self._weights.keeping_buffers(), self._unshared.in_one_worker(line, "job.once"):
                value = self._last_values[line] = self._call(function)
            client.reserve(value.size)[:] = value
            client.submit()
        self._seed(seed)
        step.is_void = client.update().is_void
        if not step.is_void:
            self._last_values[line] = client.bytes().copy()
        return unpack(self._last_values[line], self._state.accelerator) if line in self._last_values else None

    def once_after_loop(self, function: Callable[[], Any]) -> Any:
        if self._place == "once":
            raise UsageError("job.once cannot be called inside job.once")
        assert self.client.folder is not None
        self._final_calls += 1
        value = call_once_in(self.client.folder, self._final_calls, functools.partial(self._call, function))
        return unpack(value, self._state.accelerator)
