"""Puts Kilter's loop into a Lightning Trainer, and refuses the settings that it cannot honour."""

import functools
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import callbacks, strategies

from ..torch._frameworks import refuse_any
from ..torch._shared_calls import SharedCalls
from ._loggers import share_loggers
from ._loop import FitLoop

_DISTRIBUTES = "kilter run distributes the work, with the whole model and one device in each worker"
_TIMED = "workers have no common clock, so count steps or epochs"


def _check(trainer: pl.Trainer) -> None:
    def has(kind: type) -> bool:
        return any(isinstance(each, kind) for each in trainer.callbacks)

    is_single = isinstance(trainer.strategy, strategies.SingleDeviceStrategy)
    refuse_any(
        {
            f"devices={trainer.num_devices}": trainer.num_devices > 1,
            "num_nodes": trainer.num_nodes > 1,
            f"strategy={type(trainer.strategy).__name__}": not is_single,
        },
        _DISTRIBUTES,
    )
    refuse_any({"precision='16-mixed'": trainer.precision == "16-mixed"}, "use 'bf16-mixed'")
    refuse_any(
        {
            "max_time": has(callbacks.Timer),
            "a val_check_interval that is a time": trainer._val_check_time_interval is not None,
            "ModelCheckpoint(train_time_interval=)": any(
                getattr(each, "_train_time_interval", None) for each in trainer.checkpoint_callbacks
            ),
        },
        _TIMED,
    )
    changers = (
        callbacks.GradientAccumulationScheduler,
        callbacks.BatchSizeFinder,
        callbacks.LearningRateFinder,
        callbacks.StochasticWeightAveraging,
        callbacks.ModelPruning,
        callbacks.BaseFinetuning,
    )
    refuse_any(
        {"reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs}
        | {kind.__name__: has(kind) for kind in changers},
        "a job keeps its batches, its length and its model's tensors",
    )


class Trainer(pl.Trainer):
    """lightning.Trainer, with the same arguments. A step's accumulate_grad_batches batches are shared among
    the workers of `kilter run`."""

    fit_loop: Any

    def __init__(self, **arguments: Any):
        if arguments.get("devices", "auto") == "auto":
            arguments["devices"] = 1
        super().__init__(**arguments)
        _check(self)
        self._shared = SharedCalls()
        self.fit_loop = FitLoop(self, self.fit_loop, self._shared)
        share_loggers(self, self._shared)

    @functools.wraps(pl.Trainer.fit)
    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        **kwargs: Any,
    ) -> None:
        refuse_any({"ckpt_path": ckpt_path}, "run the same kilter command again to resume")
        refuse_any({"a second call of fit": self._shared.job is not None}, "make another Trainer")
        super().fit(model, train_dataloaders, val_dataloaders, datamodule, **kwargs)

    def _run_stage(self) -> Any:
        _check(self)  # The module may have added callbacks.
        return super()._run_stage()

    @functools.wraps(pl.Trainer.save_checkpoint)
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._shared.call(super().save_checkpoint, *args, **kwargs)
