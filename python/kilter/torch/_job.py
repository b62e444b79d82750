"""The training loop."""

import contextlib
import os
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._client import Client, Task
from .._errors import UsageError
from .._library import StrPath, logger, whole
from .._local import Folder, is_supervised, supervised_folder
from ._data import Loader
from ._fingerprints import add_gradient_fingerprint, add_record_fingerprints
from ._generators import find_generators, seed_generators, temporarily_seeded
from ._losses import SlotLoss
from ._names import has_wrapped_names
from ._optimizers import Optimizers
from ._parent import keep_changes, loaded_parent
from ._prefetch import Prefetcher
from ._sized import SizedGenerator
from ._stateless import OptimizerWatch, StateWatch
from ._stored_job import steps_taken, stored_spec
from ._weights import Weights

_MOST_SKIPPED_AT_FIRST = 64  # A loop that gives no loss for so many slots has forgotten job.backward.
_NEEDS_BACKWARD = "every batch needs job.backward(loss), in place of loss.backward()"


def _describe_build(model: nn.Module) -> str:
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    hardware = [torch.backends.cpu.get_cpu_capability(), *sorted(map(torch.cuda.get_device_name, devices))]
    return f"torch {torch.__version__}, {', '.join(hardware)}, threads: {torch.get_num_threads()}"


class Job:
    """Trains `model` on `dataset`. Every worker runs the same script, and makes the same Job.

    optimizer: SGD, Adagrad, Adadelta, Adam, AdamW, RMSprop or SparseAdam of torch.optim, or a list of them.
        The servers run it.
    dataset: anything with __len__ and __getitem__, kilter.Files, or Shards.
    batch_size: of a whole step, which is cut into `slots`; by default a slot has at least 64 records.
    sampler, drop_last: as for a DataLoader. With a batch sampler, `batch_size` may be left out.
    epochs, max_steps: the job ends at whichever comes first. One of them is enough.
    seed: decides the order of the records, and the random numbers of the model and the data set.
    scheduler: of torch.optim.lr_scheduler, or a list. The job steps it after each "step" or "epoch", as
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
        self._model, self._evaluate = model, evaluate
        self._optimizers = Optimizers(optimizer, scheduler, scheduler_interval)
        self._loader = Loader(
            dataset, collate_fn, sampler=sampler, batch_size=batch_size, drop_last=drop_last, seed=seed
        )
        self._prefetch = whole("prefetch", prefetch, 8)
        self._settings: dict[str, Any] = {
            "batch_size": self._loader.batch_size,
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
            "start_from": start_from,
            "out": Folder(out),
        }
        self._loaded = None if start_from is not None else loaded_parent(model)
        if self._loaded is not None:
            self._settings["start_from"] = self._loaded.path
        self._task: Task | None = None
        self._loss = SlotLoss()
        self._has_loss, self._skipped_slots = False, 0
        self._folder = supervised_folder() if is_supervised() else out
        self._was_admitted = False
        self._is_trial = False  # The current slot only shows its gradient, and is not part of the job.
        self._state = "new"
        self._declare()

    def _declare(self) -> None:
        self._client = Client(self._loader.size, build=_describe_build(self._model), **self._settings)
        self._loader.declare(self._client)
        spec = stored_spec(self._folder)
        self._optimizers.follow_stored_accumulators(spec)
        self._optimizers.declare(self._client, self._settings["mode"] == "async")
        if not spec:  # A job that has begun resumes as it was.
            self._optimizers.check_schedule(
                self._client.steps, self._client.peek(self._client.steps, 0).epoch + 1
            )
        groups, plain_names = self._optimizers.groups, not has_wrapped_names(spec)
        self._weights = Weights(self._model, groups, self._client, self._settings["seed"], plain_names)
        if self._loaded is not None:
            keep_changes(self._client, self._model, self._loaded, plain_names)

    def _current(self, caller: str) -> Task:
        if self._task is None:
            raise UsageError(f"{caller} belongs inside the loop over job.batches()")
        return self._task

    @property
    def step(self) -> int:
        """The current slot's step, from 1. A worker may see a step twice or never."""
        return self._current("job.step").step

    @property
    def epoch(self) -> int:
        """The current slot's epoch, from 0."""
        return self._current("job.epoch").epoch

    @property
    def history(self) -> list[dict[str, Any]]:
        """The record of each finished epoch or evaluation, if the job evaluates or logs."""
        return self._client.history

    @property
    def result(self) -> dict[str, Any]:
        """The finished job's result, which has `steps` and `stopped_early`, and `best_step` with a monitor."""
        return self._client.result

    def batches(self) -> Generator[Any, None, None]:
        """Yields one slot's batch at a time, through all the epochs. Then the model holds the final weights.

        A loop that was left early, as by Ctrl-C in a notebook, resumes when it is run again. Its
        len() is the number of slots in the whole job, which the workers share.
        """
        return SizedGenerator(self._batches(is_users_loop=True), self._client.steps * self._client.slots)

    def _batches(self, is_users_loop: bool) -> Generator[Any, None, None]:
        if self._state == "running":
            raise UsageError("job.batches() is running already")
        if self._state == "done":
            raise UsageError(
                "the job is done: one loop over job.batches() goes through all the epochs, so remove the loop "
                "around it. For code that runs after each epoch, use job.steps() and step.ends_epoch"
            )
        if self._state == "left":
            self._declare()
        self._state = "running"
        try:
            yield from self._run(is_users_loop)
            self._state = "done"
        finally:
            self._task = None
            if self._state != "done":
                self._state = "left"

    def _run(self, is_users_loop: bool) -> Iterator[Any]:
        with self._client as client, contextlib.ExitStack() as stack:
            prefetcher = Prefetcher(client, self._loader, self._prefetch)
            stack.callback(prefetcher.close)
            for hook in self._optimizers.guard():
                stack.enter_context(hook)
            self._watch = StateWatch(self._model, self._evaluate)
            self._weights.attach()
            stack.callback(self._weights.detach)
            self._optimizer_watch = OptimizerWatch(self._optimizers.all)
            if not self._was_admitted:  # Since then, the loop may have changed the data set on purpose.
                # The prefetchers have been forked, so they share no file that the data set opens for this.
                add_record_fingerprints(client, self._loader)
                if self._should_compare_gradients():
                    yield from self._try_first_slot(is_users_loop)
            for task in client.tasks():
                self._task, self._was_admitted = task, True
                self._weights.begin()
                self._optimizers.begin(task)
                if task.evaluate:
                    seed_generators(task.seed & 0xFFFFFFFF)
                    self._measure()
                    continue
                records = self._loader.count(client, task)
                batch = prefetcher.get(task) if records else None
                self._begin_slot(task, batch, records)
                if records:
                    yield batch
                    self._check_backward()
                self._submit(task)
            self._weights.finish()

    def _begin_slot(self, task: Task, batch: Any, records: int) -> None:
        self._loss.begin(batch, records, self._client.slots == 1 or self._settings["mode"] == "async")
        self._watch.begin(must_compare=task.step + task.stride > self._client.steps)
        self._weights.note_gradients()
        seed_generators(task.seed & 0xFFFFFFFF)

    def _should_compare_gradients(self) -> bool:
        """A job that runs alone has nobody to differ from, and a table has no gradient outside a task."""
        is_done = self._folder is not None and os.path.exists(os.path.join(self._folder, "result.json"))
        return is_supervised() and not is_done and not self._weights.has_tables

    def _may_revisit_first_step(self) -> bool:
        """A loop may write a file for each epoch, and must not put untrained weights in a finished one's.

        The folder lags behind the job, which also goes on during the trial, so half an epoch is left spare.
        """
        steps_per_epoch: int = self._client.steps // (self._client.peek(self._client.steps, 0).epoch + 1)
        return self._folder is not None and 2 * steps_taken(self._folder) < steps_per_epoch

    def _try_first_slot(self, is_users_loop: bool) -> Iterator[Any]:
        """Runs the loop on the job's first slot before joining: twice, to see if its gradient repeats."""
        if is_users_loop and not self._may_revisit_first_step():
            return
        task, samples = self._client.peek(1, 0), []
        checksum = self._weights.checksum()
        callers = [dict(frame.f_locals) for frame, _ in traceback.walk_stack(None)]
        generators = find_generators([*callers, *self._loader.parts, self._model])
        self._task, self._is_trial = task, True
        try:
            for _ in range(2):
                with temporarily_seeded(generators), self._weights.keeping_buffers():
                    self._weights.begin()
                    self._optimizers.begin(task)
                    batch = self._loader.load(self._loader.records(self._client, task), task.seed)
                    self._begin_slot(task, batch, self._loader.count(self._client, task))
                    if is_users_loop and not self._may_revisit_first_step():  # The job has gone on meanwhile.
                        return
                    yield batch
                    samples.append(self._weights.sample_gradients())
        finally:
            self._task, self._is_trial = None, False
        add_gradient_fingerprint(self._client, samples, f"{_describe_build(self._model)}, {checksum}")

    def backward(self, loss: torch.Tensor, *, weight: Any = None, optimizer: Any = None) -> None:
        """Takes the gradient of the slot's loss, in place of zero_grad, backward and step.

        Losses given in several calls for one batch add up, and a batch that is given none is skipped.

        weight: what the loss was divided by, or "sum", where Kilter cannot see that.
        optimizer: the one whose parameters alone get the gradient.
        """
        if self._current("job.backward").evaluate:
            raise UsageError("job.backward cannot be called while evaluating")
        with (
            self._watch.watching_backward(),
            self._optimizer_watch.watching_backward(self._loss.calls > 0 and optimizer is None),
        ):
            self._loss.backward(loss, weight, optimizer)
        self._has_loss = True
        self._weights.note_gradients()

    def log(self, /, **figures: Any) -> None:
        """Adds figures, each a mean over the current batch, to the epoch's record. A slot counts once."""
        self._current("job.log")
        for name, value in figures.items():
            try:
                figures[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise UsageError(f"the figure '{name}' must be one number, not {value!r}") from None
        if not self._is_trial:
            self._client.log(**figures)

    def fit(self, loss_fn: Callable[[nn.Module, Any], torch.Tensor]) -> None:
        """The whole loop in one call: `loss_fn(model, batch)` gives a slot's mean loss."""
        with contextlib.closing(self._batches(is_users_loop=False)) as batches:
            for batch in batches:
                self.backward(loss_fn(self._model, batch))

    def _check_backward(self) -> None:
        """Tells a slot that the loop skips from a loop that lacks job.backward."""
        if self._loss.calls:
            return
        self._skipped_slots += 1
        most = min(_MOST_SKIPPED_AT_FIRST, self._client.steps * self._client.slots)
        has_gradients = any(each.grad is not None for each in self._model.parameters())
        if has_gradients or (not self._has_loss and self._skipped_slots >= most):
            raise UsageError(_NEEDS_BACKWARD)
        if self._skipped_slots == 1:
            logger.warning("kilter: a slot of step %d got no job.backward, and is skipped", self.step)

    def _submit(self, task: Task) -> None:
        self._optimizers.tune(self._client, task)
        self._weights.check_slot()
        self._watch.end()
        self._client.weigh(self._loss.weight, self._loss.records)
        self._weights.submit(self._loss.value)

    def _measure(self) -> None:
        assert self._evaluate is not None
        self._weights.fetch_sparse()
        modes = [(module, module.training) for module in self._model.modules()]
        self._watch.begin(must_compare=True)
        self._model.eval()
        try:
            with torch.no_grad():
                figures = self._evaluate(self._model)
        finally:
            for module, training in modes:
                module.training = training
        self._watch.end()
        if figures is not None:
            self.log(
                **(
                    figures
                    if isinstance(figures, Mapping)
                    else {self._settings["monitor"] or "score": figures}
                )
            )
        self._weights.end_evaluation()
