"""Refuses a change to the job's state by code that not every worker runs: a slot, job.once or an evaluation.

The weights may well stay equal after such a change, so the workers' digests would not show it.
"""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from .._errors import UsageError
from ._generators import Generator, generator_state
from ._stateless import checksums, tensors_in

_FIRST_CHECKS = 3  # of each place in the script
_REST_IN_CHECKS = 200  # After those, a check is followed by so many times its duration without one.
_DEEPEST = 6


def _mark(value: Any, depth: int = 0) -> Any:
    """Values that differ have different marks, as far as they are made of plain values and tensors."""
    if depth > _DEEPEST:
        return None
    if isinstance(value, torch.Tensor):
        return checksums(tensors_in([value]))
    if isinstance(value, np.ndarray | np.generic):
        return hash(value.tobytes())
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Generator):
        return _mark(generator_state(value))
    if isinstance(value, nn.Module):
        return _mark([*value.parameters(), *value.buffers()])
    if isinstance(value, Mapping):
        return [_mark(each, depth + 1) for each in value.values()]
    if isinstance(value, list | tuple | set | collections.deque):
        return [_mark(each, depth + 1) for each in value]
    return None


def _contents(value: Any, in_slots: bool) -> Any:
    if isinstance(value, torch.optim.Optimizer):
        return [{**group, "params": None} for group in value.param_groups]
    if isinstance(value, nn.Module | Mapping | list | torch.Tensor | Generator):
        return value
    # For an evaluation, a class of averages may put the model's weights aside in itself.
    is_scheduler = isinstance(value, torch.optim.lr_scheduler.LRScheduler)
    attributes = getattr(value, "__dict__", {}) if in_slots or is_scheduler else {}
    return [each for each in attributes.values() if not isinstance(each, nn.Module)]


class UnsharedChanges:
    def __init__(self, model: nn.Module, optimizers: list[Any], registered: list[Any]):
        self._model, self._objects = model, [*optimizers, *(each for each in registered if each is not model)]
        # Kilter's trainers give the other workers such changes themselves.
        self._is_wanted = not any(type(each).__module__.startswith("kilter.") for each in registered)
        self._counts = collections.Counter[object]()
        self._due: dict[object, float] = {}

    def _marks(self, in_slots: bool) -> list[Any]:
        weights = [] if in_slots else [each for each in self._model.parameters() if each.requires_grad]
        return [_mark(weights), *(_mark(_contents(each, in_slots)) for each in self._objects)]

    @contextlib.contextmanager
    def _refusing(self, place: object, in_slots: bool, advice: str) -> Iterator[None]:
        start = time.monotonic()
        self._counts[place] += 1
        if not self._is_wanted or (self._counts[place] > _FIRST_CHECKS and start < self._due[place]):
            yield
            return
        before = self._marks(in_slots)
        self._due[place] = start + _REST_IN_CHECKS * 2 * (time.monotonic() - start)
        yield
        names = ["the model", *(f"the job's {type(each).__name__}" for each in self._objects)]
        for name, was, now in zip(names, before, self._marks(in_slots), strict=True):
            if was != now:
                raise UsageError(f"{name} was changed {advice}")

    def in_slots(self) -> contextlib.AbstractContextManager[None]:
        return self._refusing(
            "slots",
            True,
            "inside the loop over the step's slots, which differ from worker to worker: change it after that "
            "loop, where step.loss and step.figures are the whole batch's",
        )

    def in_one_worker(self, place: object, name: str) -> contextlib.AbstractContextManager[None]:
        return self._refusing(
            place,
            False,
            f"in {name}, which only one worker runs: have job.once return figures, and change it afterwards",
        )
