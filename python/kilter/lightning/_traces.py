"""Refuses a training_step that keeps something in its module, since each worker runs only some of them."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from torchmetrics import Metric

from ..torch._frameworks import refuse
from ._state import module_attributes

REMEDY = "a worker sees only some of the batches, so give the value to self.log, or keep it in a buffer"


def _mark(value: Any) -> Any:
    if isinstance(value, dict):
        return [_mark(each) for each in value.values()]
    if isinstance(value, list | set | collections.deque):
        return len(value)
    return repr(value) if isinstance(value, int | float) else None


def _marks(module: pl.LightningModule) -> dict[str, Any]:
    """What shows that a counter has counted, that outputs have been collected, or that a stop is wanted."""
    attributes = module_attributes(module).of_script() | {
        "hparams": module.hparams,
        "trainer.should_stop": bool(module.trainer.should_stop),
    }
    return {name: _mark(value) for name, value in attributes.items()}


def _forget(name: str, metric: Metric) -> None:
    """Its total would be that of this worker's batches. It may still be computed after other updates."""
    metric.reset()
    compute = metric.compute
    if hasattr(compute, "is_guarded"):
        return

    def guarded() -> Any:
        if not metric.update_called:
            refuse(f"self.{name}.compute() over training batches", REMEDY)
        return compute()

    vars(guarded)["is_guarded"] = True
    vars(metric)["compute"] = guarded


@contextlib.contextmanager
def leaving_no_trace(module: pl.LightningModule) -> Iterator[None]:
    before = _marks(module)
    metrics = [
        (name, each, each.update_count) for name, each in module.named_modules() if isinstance(each, Metric)
    ]
    yield
    for name, mark in _marks(module).items():
        if before.get(name) != mark:
            refuse(f"a training_step that changes self.{name}", REMEDY)
    for name, metric, updates in metrics:
        if metric.update_count != updates:
            _forget(name, metric)
