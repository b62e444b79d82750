"""Lightning's training loop on job.steps().

Every worker takes Lightning's own loop through every batch, so its hooks, counters and schedulers run as they
always do. Only training_step and backward are taken out of it: the first batch of a step runs them for this
worker's slots, and the optimizer then finds the whole step's gradient.
"""

import contextlib
import math
import os
from collections import OrderedDict
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult, _AutomaticOptimization
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torchmetrics import Metric

from ..torch._frameworks import TrainerJob, keeping_data, make_job, refuse, refuse_any
from ..torch._generators import find_generators, keeping_states
from ..torch._shared_calls import SharedCalls
from ..torch._trainer_state import CarriedValues
from ._checkpoints import share_checkpoints
from ._state import LoopState, module_attributes, script_state
from ._traces import REMEDY, leaving_no_trace

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
# A figure's name carries the arguments of self.log to the workers that had no slot, one letter for each.
_LOG_LETTERS: dict[str, tuple[str, Any]] = {
    "b": ("prog_bar", True),
    "q": ("logger", False),
    "n": ("on_step", False),
    "e": ("on_epoch", True),
    "s": ("reduce_fx", "sum"),
}


def _script_defines(trainer: Any, hook: str) -> bool:
    """Whether the module, the data module or a callback has a hook that is not Lightning's own."""
    owners = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]
    hooks = [getattr(owner, hook) for owner in owners if hasattr(owner, hook)]
    return any(not getattr(each, "__module__", "").startswith("lightning.") for each in hooks)


def _check(trainer: Any) -> None:
    module, loop = trainer.lightning_module, trainer.fit_loop
    refuse_any(
        {
            "automatic_optimization=False": not module.automatic_optimization,
            "a module's own backward": is_overridden("backward", module, pl.LightningModule),
            "training_step(dataloader_iter)": is_param_in_hook_signature(
                module.training_step, "dataloader_iter", explicit=True
            ),
            "LBFGS": isinstance(trainer.optimizers[0], torch.optim.LBFGS),
            "several training DataLoaders": len(loop._combined_loader.flattened) > 1,
            "on_train_batch_start with accumulate_grad_batches": trainer.accumulate_grad_batches > 1
            and _script_defines(trainer, "on_train_batch_start"),
        },
        "write that loop with job.steps() of kilter.torch",
    )


class _Outputs(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        refuse(f"outputs['{key}'] in on_train_batch_end", "use self.log in training_step")


class _Batches:
    """Stands for Lightning's fetcher. It loads a batch only if a hook of the script may look at it."""

    def __init__(self, job: TrainerJob, trainer: Any):
        self._job, self._trainer, self.done = job, trainer, False
        self.are_loaded = any(_script_defines(trainer, hook) for hook in (*_BATCH_HOOKS, *_TRANSFER_HOOKS))
        self.step = 0

    def __next__(self) -> tuple[Any, int, int]:
        index = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self.done = index + 1 == self._trainer.num_training_batches
        slot = index % self._trainer.accumulate_grad_batches
        return self._job.load_slot(self.step, slot) if self.are_loaded else (), index, 0


class _Optimization(_AutomaticOptimization):
    def __init__(self, trainer: Any, shared: SharedCalls):
        super().__init__(trainer)
        self._shared = shared
        self.batches: _Batches
        self.carried: CarriedValues

    def run(self, optimizer: Any, batch_idx: int, kwargs: OrderedDict[str, Any]) -> Any:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._optimizer_zero_grad(batch_idx, optimizer)
            self._compute_gradient(batch_idx, kwargs["batch"])
            self._on_before_zero_grad(optimizer)  # Lightning too calls it after training_step.
        return _Outputs(super().run(optimizer, batch_idx, kwargs))

    def _prepare(self, batch: Any) -> Any:
        trainer = self.trainer
        batch = trainer.lightning_module._on_before_batch_transfer(
            trainer.precision_plugin.convert_input(batch)
        )
        return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)

    def _compute_gradient(self, first_index: int, first_batch: Any) -> None:
        trainer, job, module = self.trainer, self._shared.job, self.trainer.lightning_module
        assert job is not None
        # A hook may have changed the batch that it was shown.
        is_prepared = self.batches.are_loaded and trainer.accumulate_grad_batches == 1
        for batch in self._shared.step:
            vars(module)["log"] = self._log
            try:
                with (
                    self._shared.alone(),
                    leaving_no_trace(module),
                    self.carried.refusing(),
                    torch.enable_grad(),
                ):
                    prepared = first_batch if is_prepared else self._prepare(batch)
                    kwargs = trainer.fit_loop.epoch_loop._build_kwargs(
                        OrderedDict(), prepared, first_index + job.slot
                    )
                    loss = self._training_step(kwargs).closure_loss
                    if loss is not None:  # Lightning has divided it by accumulate_grad_batches.
                        job.backward(trainer.precision_plugin.pre_backward(loss, module), weight="sum")
            finally:
                del module.log

    def _log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        **_: Any,
    ) -> None:
        """Takes the place of self.log in training_step."""
        reduction = getattr(reduce_fx, "__name__", reduce_fx)
        if reduction not in ("mean", "sum"):
            refuse(f"self.log(reduce_fx={reduction!r}) in training_step", "use 'mean' or 'sum'")
        given = {
            "prog_bar": prog_bar,
            "logger": logger,
            "on_step": on_step,
            "on_epoch": on_epoch,
            "reduce_fx": reduction,
        }
        letters = "".join(letter for letter, (key, meant) in _LOG_LETTERS.items() if given[key] == meant)
        if isinstance(value, Metric):
            if value._forward_cache is None:
                refuse(
                    f"self.log('{name}') of a Metric that is only updated", "call the Metric on each batch"
                )
            value = value._forward_cache
        job = self._shared.job
        assert job is not None
        if reduction == "sum":  # A figure is a mean over the step's records.
            value = value / job.count_slot(self._shared.step.number, job.slot)
        job.log(**{f"{name} {letters}" if letters or " " in name else name: value})

    def _make_closure(self, kwargs: OrderedDict[str, Any], optimizer: Any, batch_idx: int) -> Closure:
        return Closure(lambda: self._replay(batch_idx))

    def _replay(self, batch_idx: int) -> ClosureResult:
        """Each of a step's batches shows the step's mean loss and figures."""
        trainer, module = self.trainer, self.trainer.lightning_module
        step, job = self._shared.step, self._shared.job
        assert job is not None
        accumulation = trainer.accumulate_grad_batches
        batches = min(
            accumulation, int(trainer.num_training_batches) - batch_idx // accumulation * accumulation
        )
        records = job.count_slot(step.number, batch_idx % accumulation)
        earlier, module._current_fx_name = module._current_fx_name, "training_step"
        for figure, value in step.figures.items():
            name, letters = figure.rsplit(" ", 1) if " " in figure else (figure, "")
            options = dict(map(_LOG_LETTERS.__getitem__, letters))
            module.log(
                name, value * records if "reduce_fx" in options else value, batch_size=records, **options
            )
        module._current_fx_name = earlier
        loss = torch.tensor(step.loss / batches)
        if not trainer.fit_loop._should_accumulate():
            trainer.precision_plugin.post_backward(loss, module)
        return ClosureResult(loss)


class FitLoop(_FitLoop):
    def __init__(self, trainer: Any, original: _FitLoop, shared: SharedCalls):
        super().__init__(trainer, original.min_epochs, original.max_epochs)
        self._shared, self.epoch_loop = shared, original.epoch_loop
        self._optimization = self.epoch_loop.automatic_optimization = _Optimization(trainer, shared)
        self._after_setup = contextlib.ExitStack()

    def setup_data(self) -> None:
        with self._after_setup:
            super().setup_data()

    def _load_combined_loader_states(self) -> None:
        """Lightning is about to begin the loader's first epoch. That is undone, since the job draws it."""
        loaders = self._combined_loader
        assert loaders is not None
        parts = [
            getattr(each, name, None) for each in loaders.flattened for name in ("generator", "batch_sampler")
        ]
        self._after_setup.enter_context(keeping_states(find_generators(parts)))

    @property
    def _loader(self) -> Any:
        assert self._combined_loader is not None
        return self._combined_loader.flattened[0]

    def _make_job(self) -> TrainerJob:
        trainer = self.trainer
        has_epochs, has_steps = (self.max_epochs or -1) > 0, self.max_steps > 0
        if not (has_epochs or has_steps):
            refuse("training without end", "give max_epochs or max_steps")
        if math.isinf(self.max_batches):
            refuse("an IterableDataset", "give it a data set with __getitem__ and __len__")
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        attributes = script_state(trainer, schedulers)
        state = [*schedulers, *attributes.parts, attributes, LoopState(trainer)]
        job = make_job(
            trainer.lightning_module,
            trainer.optimizers[0],
            self._loader,
            int(self.max_batches),
            ("accumulate_grad_batches", trainer.accumulate_grad_batches),
            epochs=self.max_epochs if has_epochs else None,
            max_steps=self.max_steps if has_steps else None,
            seed=int(os.environ.get("PL_GLOBAL_SEED", "0")),
            state=state,
        )
        self._shared.begin(job, trainer.lightning_module, trainer.optimizers[0], state)
        return job

    def run(self) -> None:
        self.setup_data()
        if self.skip:
            return
        _check(self.trainer)
        self.reset()
        self.on_run_start()
        share_checkpoints(self.trainer, self._shared)
        vars(self.epoch_loop.val_loop)["run"] = self._shared.wrap(self.epoch_loop.val_loop.run)
        job = self._make_job()
        own = module_attributes(self.trainer.lightning_module)
        self._optimization.carried = CarriedValues(own, "training_step", REMEDY)
        batches = self._optimization.batches = _Batches(job, self.trainer)
        # Lightning's handler of SIGTERM would leave in the middle of a step, where the job's drains.
        self.trainer._signal_connector.teardown()
        with self._shared.training():
            for step in job.steps():
                has_jumped = step.number != batches.step + 1
                self._shared.step, batches.step = step, step.number
                self._begin_step(has_jumped)
                if self._run_step(batches):
                    with keeping_data(self._loader):
                        self.on_advance_end()
                    if self.done:
                        job.stop()
        self.on_run_end()

    def _begin_step(self, has_jumped: bool) -> None:
        progress = self.epoch_progress.total
        if progress.started == progress.completed:
            with keeping_data(self._loader):
                self.on_advance_start()
            self.epoch_loop.reset()
        elif has_jumped and (bar := self.trainer.progress_bar_callback):
            bar.on_train_epoch_start(self.trainer, self.trainer.lightning_module)

    def _run_step(self, batches: Any) -> bool:
        """Returns whether the epoch is over."""
        loop = self.epoch_loop
        while True:
            try:
                loop.advance(batches)
            except StopIteration:
                refuse("on_train_batch_start returning -1", "a job's epochs are equally long")
            loop.on_advance_end(batches)
            if (is_over := bool(loop.done)) or not loop._should_accumulate():
                return is_over
