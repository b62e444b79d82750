"""A job, and the two loops over it."""

import contextlib
import sys
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch
from torch import nn

from .._client import Client, Task
from .._errors import UsageError
from .._library import StrPath, whole
from .._local import Folder
from ._batches import BatchLoop
from ._data import Loader
from ._loop import Loop, Plan
from ._optimizers import as_list
from ._parent import loaded_parent
from ._sized import SizedGenerator
from ._steps import Step, StepLoop
from ._tensors import check_model

Item = TypeVar("Item")
AnyLoop = TypeVar("AnyLoop", bound=Loop)


class Job:
    """Trains `model` on `dataset`. Every worker runs the same script, and makes the same Job.

    optimizer: one or a list. In job.batches() the servers run it, so there it must be SGD, Adagrad, Adadelta,
        Adam, AdamW, RMSprop or SparseAdam of torch.optim.
    state: what else the loop over job.steps() changes, such as a scheduler, an average or a dict of numbers.
        It is saved with the job, and restored in place.
    dataset: anything with __len__ and __getitem__, kilter.Files, or Shards.
    batch_size: of a whole step, which is cut into `slots`; by default a slot has at least 64 records.
    sampler, drop_last: as for a DataLoader. With a batch sampler, `batch_size` may be left out.
    epochs, max_steps: the job ends at whichever comes first. One of them is enough.
    seed: decides the order of the records, and the random numbers of the model and the data set.
    scheduler: of torch.optim.lr_scheduler, or a list. job.batches() steps it after each "step" or "epoch", as
        `scheduler_interval` says.
    clip_norm: the largest global norm of a step's gradient.
    collate_fn: as for a DataLoader.
    prefetch: how many background processes load the coming batches.
    evaluate: called with the model after each epoch, in one worker. It returns figures by name.
    evaluate_every: evaluates after so many steps, and after the last, in place of each epoch.
    monitor, monitor_mode: the job's model is the one with the "min" (the default) or "max" of that figure.
    patience: the job ends after so many evaluations in a row with no new best; by default of "loss".
    mode, staleness: with "async" each slot is an update of its own, applied after at most `staleness` others.
    compress: "bf16" or "bf16-feedback" sends gradients in 16 bits.
    max_batch_size: the batch grows up to this where that learns faster, and the learning rate with it.
    batch_schedule: that of an earlier job's result, to get its model again.
    start_from: a finished job's folder, whose weights, tables and optimizer state go on, or a model file.
    out: the job's folder under plain python; by default a temporary one. `kilter run` has its own.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        dataset: Any,
        *,
        batch_size: int | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        state: Any = None,
        seed: int = 0,
        slots: int | None = None,
        sampler: Any = None,
        drop_last: bool = False,
        scheduler: Any = None,
        scheduler_interval: str | None = None,
        clip_norm: float | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        prefetch: int = 0,
        evaluate: Callable[[nn.Module], Any] | None = None,
        evaluate_every: int | None = None,
        monitor: str | None = None,
        monitor_mode: str | None = None,
        patience: int | None = None,
        mode: str = "exact",
        staleness: int | None = None,
        compress: str | None = None,
        max_batch_size: int | None = None,
        batch_schedule: str | None = None,
        start_from: StrPath | None = None,
        out: StrPath | None = None,
    ):
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model must be an nn.Module, not {type(model).__name__}")
        if evaluate is not None and not callable(evaluate):
            raise UsageError(f"evaluate must be a function of the model, not {type(evaluate).__name__}")
        evaluation = {
            "evaluate_every": evaluate_every,
            "monitor": monitor,
            "monitor_mode": monitor_mode,
            "patience": patience,
        }
        for name, value in evaluation.items():
            if value is not None and evaluate is None:
                raise UsageError(f"{name} needs evaluate, a function of the model that returns its figures")
        check_model(model, as_list(optimizer))
        loader = Loader(
            dataset, collate_fn, sampler=sampler, batch_size=batch_size, drop_last=drop_last, seed=seed
        )
        loaded = None if start_from is not None else loaded_parent(model)
        settings: dict[str, Any] = {
            "batch_size": loader.batch_size,
            "epochs": epochs,
            "max_steps": max_steps,
            "seed": seed,
            "slots": slots,
            "clip_norm": clip_norm,
            "evaluate": evaluate is not None,
            **evaluation,
            "mode": mode,
            "staleness": staleness,
            "compress": compress,
            "max_batch_size": max_batch_size,
            "batch_schedule": batch_schedule,
            "start_from": start_from if loaded is None else loaded.path,
            "out": Folder(out),
        }
        prefetch = whole("prefetch", prefetch, 8)
        self._plan = Plan(model, as_list(optimizer), loader, prefetch, evaluate, settings, loaded)
        self._scheduler, self._scheduler_interval, self._out = scheduler, scheduler_interval, out
        self._registered = as_list(state)
        self._loop: Loop | None = None
        self._phase = "new"  # or "running", "left" or "done"
        with self._plan.open(Client) as client:  # This checks the settings, whichever loop follows.
            self._step_count, self._slot_count = client.steps, client.slots

    def steps(self) -> Generator[Step, None, None]:
        """Yields every step, in every worker. After the loop over a step's slots, .grad is the whole batch's.

        A loop that was left early, as by Ctrl-C in a notebook, resumes when it is run again.
        """
        if self._scheduler is not None or self._scheduler_interval is not None:
            raise UsageError(
                "in job.steps() the script calls scheduler.step() itself: give Job the scheduler in state=, "
                "in place of scheduler="
            )
        loop = self._choose(StepLoop, self._registered)
        return SizedGenerator(self._run(loop, loop.run), self._step_count)

    def batches(self) -> Generator[Any, None, None]:
        """Yields one slot's batch at a time, through all the epochs. Then the model holds the final weights.

        A loop that was left early, as by Ctrl-C in a notebook, resumes when it is run again. Its
        len() is the number of slots in the whole job, which the workers share.
        """
        return SizedGenerator(self._batches(is_users_loop=True), self._step_count * self._slot_count)

    def fit(self, loss_fn: Callable[[nn.Module, Any], torch.Tensor]) -> None:
        """The whole loop over job.batches() in one call: `loss_fn(model, batch)` gives a slot's mean loss."""
        with contextlib.closing(self._batches(is_users_loop=False)) as batches:
            for batch in batches:
                self.backward(loss_fn(self._plan.model, batch))

    def _batches(self, is_users_loop: bool) -> Generator[Any, None, None]:
        if self._registered:
            raise UsageError("state= needs job.steps(): in job.batches() a worker keeps no state")
        loop = self._choose(BatchLoop, self._scheduler, self._scheduler_interval, self._out)
        return self._run(loop, lambda: loop.run(is_users_loop))

    def _choose(self, kind: type[AnyLoop], *arguments: Any) -> AnyLoop:
        if self._loop is None:
            loop = kind(self._plan, *arguments)
            loop.declare()
            self._loop = loop
        if not isinstance(self._loop, kind):
            raise UsageError("a job runs either job.steps() or job.batches(), and not both")
        return self._loop

    def _run(self, loop: Loop, run: Callable[[], Generator[Item, None, None]]) -> Generator[Item, None, None]:
        if self._phase == "running":
            raise UsageError("the job's loop is running already")
        if self._phase == "done":
            raise UsageError(
                "the job is done: one loop over job.steps() or job.batches() goes through all the epochs, so "
                "remove the loop around it. For code that runs after each epoch, use job.steps() and "
                "step.ends_epoch"
            )
        if self._phase == "left":
            loop.declare()
        self._phase = "running"
        try:
            yield from run()
            self._phase = "done"
        finally:
            loop.task = None
            if self._phase != "done":
                self._phase = "left"

    def _current(self, caller: str) -> tuple[Loop, Task]:
        if self._loop is None or self._loop.task is None:
            raise UsageError(f"{caller} belongs inside the loop over job.steps() or job.batches()")
        return self._loop, self._loop.task

    @property
    def step(self) -> int:
        """The current step, from 1. In job.batches() a worker may see a step twice or never."""
        return self._current("job.step")[1].step

    @property
    def epoch(self) -> int:
        """The current step's epoch, from 0."""
        return self._current("job.epoch")[1].epoch

    @property
    def history(self) -> list[dict[str, Any]]:
        """The record of each finished epoch or evaluation, if the job evaluates or logs."""
        return self._loop.client.history if self._loop else []

    @property
    def result(self) -> dict[str, Any]:
        """The finished job's result: `steps`, `stopped_early`, and with a monitor `best_step`."""
        if self._loop is None:
            raise UsageError("there is no result until the job is done")
        return self._loop.client.result

    def backward(self, loss: torch.Tensor, *, weight: Any = None, optimizer: Any = None) -> None:
        """Takes the gradient of the slot's loss, in place of zero_grad and backward.

        Losses given in several calls for one batch add up, and a batch that is given none is skipped.

        weight: what the loss was divided by, or "sum", where Kilter cannot see that.
        optimizer: the one whose parameters alone get the gradient.
        """
        self._current("job.backward")[0].backward(loss, weight, optimizer)

    def log(self, /, **figures: Any) -> None:
        """Adds figures, each a mean over the current batch, to the epoch's record. A slot counts once."""
        self._current("job.log")[0].log(figures)

    def once(self, function: Callable[[], Any]) -> Any:
        """One worker calls `function`, and all get its value: numbers, texts, tensors or containers of them.

        It is for evaluating, saving and logging, in the loop over job.steps() or after it, and must change
        nothing that training depends on. If that worker dies, or the job goes back, it is called again.
        """
        if not isinstance(self._loop, StepLoop) or self._phase not in ("running", "done"):
            raise UsageError("job.once belongs inside the loop over job.steps(), or after it")
        if not callable(function):
            raise UsageError("job.once takes a function, such as lambda: validate(model), and not its result")
        if self._phase == "done":
            return self._loop.once_after_loop(function)
        caller = sys._getframe(1)
        return self._loop.once(function, (caller.f_code, caller.f_lasti, getattr(function, "__code__", None)))

    def stop(self) -> None:
        """Makes the current step of job.steps() the last. The job then ends as done."""
        if not isinstance(self._loop, StepLoop):
            raise UsageError(
                "job.stop() belongs inside the loop over job.steps(); job.batches() has patience="
            )
        self._loop.stop()
