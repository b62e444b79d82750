"""What Lightning's loops and callbacks remember from step to step."""

from collections.abc import MutableMapping
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import callbacks
from torchmetrics import Metric

from ..torch._trainer_state import Attributes, Owner

_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_LOG_SETTINGS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch")
_TOTALS = ("value", "cumulated_batch_size", "_forward_cache", "has_reset", "_update_count")
_DISPLAYS = (callbacks.ProgressBar, callbacks.ModelSummary)  # Each worker has its own.
_LIGHTNINGS_OWN = {*vars(pl.LightningModule()), "_hparams", "_hparams_initial", "_hparams_name"}


def module_attributes(module: pl.LightningModule) -> Owner:
    return Owner(vars(module), _LIGHTNINGS_OWN)


def _callbacks(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if not isinstance(each, _DISPLAYS)]


def _metric_totals(metric: Metric) -> Owner:
    """They are in no state_dict, and some last for the whole run, as a MaxMetric's best score does."""
    return Owner(vars(metric), vars(metric).keys() - {*metric.metric_state, "_update_count", "_computed"})


def script_state(trainer: Any, schedulers: list[Any]) -> Attributes:
    module, hooks = trainer.lightning_module, _callbacks(trainer)
    holders = [module, *(each for hook in hooks for each in vars(hook).values())]
    modules = [each for holder in holders if isinstance(holder, torch.nn.Module) for each in holder.modules()]
    owners = [module_attributes(module), *(_metric_totals(m) for m in modules if isinstance(m, Metric))]
    if isinstance(module.hparams, MutableMapping):
        owners.append(Owner(module.hparams))
    return Attributes(module, hooks, owners, schedulers)


def _save_results(results: Any) -> list[Any]:
    """The totals of what self.log has been given in this epoch."""
    return [
        (
            {name: getattr(result.meta, name) for name in _LOG_SETTINGS},
            result.meta.reduce_fx.__name__,
            {name: getattr(result, name) for name in _TOTALS if hasattr(result, name)},
        )
        for result in results.values()
        if result.is_tensor
    ]


def _load_results(results: Any, saved: list[Any]) -> None:
    for key in [key for key, result in results.items() if result.is_tensor]:
        del results[key]
    for settings, reduction, totals in saved:
        results.log(
            **settings,
            value=torch.zeros(()),
            reduce_fx=reduction,
            batch_size=1,
            sync_dist_fn=results.sync_function,
        )
        vars(results[f"{settings['fx']}.{settings['name']}"]).update(totals)


class LoopState:
    def __init__(self, trainer: Any):
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._callbacks = _callbacks(trainer)
        self._progress = [
            trainer.fit_loop.epoch_progress,
            self._loop.batch_progress,
            self._loop.scheduler_progress,
            self._loop.automatic_optimization.optim_progress,
            self._loop.val_loop.batch_progress,
        ]
        self._loop._results.sync_function = trainer.strategy.reduce

    def state_dict(self) -> dict[str, Any]:
        connector = self._trainer._logger_connector
        return {
            "progress": [each.state_dict() for each in self._progress],
            "stepped": self._loop._batches_that_stepped,
            "should_stop": bool(self._trainer.should_stop),
            "metrics": {name: dict(getattr(connector, name)) for name in _METRICS},
            "is_first_batch": connector._first_loop_iter,
            "results": _save_results(self._loop._results),
            **{f"callback {number}": each.state_dict() for number, each in enumerate(self._callbacks)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for progress, saved in zip(self._progress, state["progress"], strict=True):
            progress.load_state_dict(saved)
        self._loop._batches_that_stepped, self._trainer.should_stop = state["stepped"], state["should_stop"]
        vars(self._trainer._logger_connector).update(
            state["metrics"], _first_loop_iter=state["is_first_batch"]
        )
        _load_results(self._loop._results, state["results"])
        for number, callback in enumerate(self._callbacks):
            if saved := state[f"callback {number}"]:
                callback.load_state_dict(saved)
