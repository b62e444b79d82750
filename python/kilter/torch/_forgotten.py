"""Refuses a loop over job.steps() whose state is not all in `state=`, since a new worker would lack the rest.

It looks at what the script's variables reach, so it finds the usual cases and not all.
"""

import ast
import gc
import itertools
import linecache
import numbers
import re
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from .._errors import UsageError
from ._embedding import Table
from ._generators import reachable
from ._stateless import checksums, loop_frames, tensors_in, variables_of

_FIRST_STEPS = (
    3  # Weights outside the model are compared in these of a worker's steps, and at an epoch's end.
)
_DECISIONS = re.compile(r"once|stop|save\w*|state_dict|deepcopy")


def _refuse(what: str, remedy: str = "list it in Job(state=[...])") -> NoReturn:
    raise UsageError(f"the script {what}, which a worker that joins later would not get: {remedy}")


def _names(node: ast.AST, context: type) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)]


def _decides(node: ast.If) -> bool:
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(_DECISIONS.fullmatch(getattr(each, "attr", getattr(each, "id", ""))) for each in called)


def _carried_numbers(frame: types.FrameType) -> Iterator[str]:
    """The variables that the frame's loop carries from step to step, and that decide a save or a stop."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # The file has changed since it was run.
        return
    for loop in ast.walk(tree):
        if not isinstance(loop, ast.For) or not loop.lineno <= frame.f_lineno < loop.body[0].lineno:
            continue
        added_to = [each.target for each in ast.walk(loop) if isinstance(each, ast.AugAssign)]
        reads = [*_names(loop, ast.Load), *(each for each in added_to if isinstance(each, ast.Name))]
        tests = [each.test for each in ast.walk(loop) if isinstance(each, ast.If) and _decides(each)]
        for name in dict.fromkeys(each.id for test in tests for each in _names(test, ast.Load)):
            stores = [each.lineno for each in _names(loop, ast.Store) if each.id == name]
            is_number = isinstance(frame.f_locals.get(name), numbers.Real)
            if (
                is_number
                and stores
                and (
                    min(each.lineno for each in reads if each.id == name) <= min(stores)
                    or any(getattr(each, "id", "") == name for each in added_to)
                )
            ):
                yield name


def _schedulers_of(optimizers: list[Any]) -> list[Any]:
    """Nothing need refer to one but a callback, so it is found as an object that refers to its optimizer."""
    holders = gc.get_referrers(*optimizers)
    attributes = [each for each in holders if type(each) is dict and "optimizer" in each]
    found = [*holders, *(gc.get_referrers(*attributes) if attributes else ())]
    return [each for each in found if issubclass(type(each), lr_scheduler.LRScheduler)]


def _is_leaf(value: Any) -> bool:
    return issubclass(type(value), nn.Module | torch.optim.Optimizer | type | types.ModuleType)


class ForgottenState:
    def __init__(self, model: nn.Module, optimizers: list[Any], registered: list[Any]):
        kept = [*optimizers, *reachable([*registered, *map(vars, optimizers)], _is_leaf), model]
        modules = [each for one in kept if issubclass(type(one), nn.Module) for each in one.modules()]
        self._kept = {id(each) for each in (*kept, *modules)}
        self._kept.update(id(each) for module in modules for each in module.parameters(recurse=False))
        self._optimizers = optimizers
        self._shapes = [
            [each.shape for each in tensors]
            for tensors in (
                model.parameters(),
                filter(lambda p: p.requires_grad, model.parameters()),
                tensors_in(model.state_dict()),
            )
        ]
        scalers = [
            each for each in kept if issubclass(type(each), torch.amp.GradScaler) and each.is_enabled()
        ]
        self.scaler = scalers[0] if scalers else None
        self._others: list[Any] = []  # Modules outside the model, and lists or dicts shaped like its weights.
        self._steps = 0
        self._before: list[list[int]] = []

    def search(self) -> None:
        """Call it from within the script's loop, as that begins."""
        frames = loop_frames()
        for name in itertools.chain.from_iterable(map(_carried_numbers, frames)):
            _refuse(
                f"carries '{name}' from step to step", "keep it in a dict, and list that in Job(state=[...])"
            )
        if any(id(each) not in self._kept for each in _schedulers_of(self._optimizers)):
            gc.collect()  # It may only be garbage.
            for each in _schedulers_of(self._optimizers):
                if id(each) not in self._kept:
                    _refuse(f"has a {type(each).__name__}")
        self._others = []
        for value in reachable(list(map(variables_of, frames)), _is_leaf):
            if id(value) not in self._kept:
                self._inspect(value)

    def _inspect(self, value: Any) -> None:
        kind = type(value)
        # One that has been used belongs to earlier work, unless the loop is seen to change it.
        if issubclass(kind, torch.amp.GradScaler) and value.is_enabled() and value._scale is None:
            _refuse(f"has a {kind.__name__}")
        elif (
            issubclass(kind, swa_utils.AveragedModel)
            and not value.n_averaged
            and [each.shape for each in value.parameters()] == self._shapes[0]
        ):
            _refuse(f"has an {kind.__name__}")
        elif issubclass(kind, nn.Module) or (
            issubclass(kind, dict | list) and len(value) in map(len, self._shapes)
        ):
            tensors = [] if issubclass(kind, Table) else tensors_in(value)
            is_like_model = issubclass(kind, nn.Module) or [each.shape for each in tensors] in self._shapes
            if is_like_model and tensors and not any(id(each) in self._kept for each in tensors):
                self._others.append(value)
        elif hasattr(kind, "state_dict") and hasattr(kind, "step") and not issubclass(kind, type):
            stepped = getattr(value, "__dict__", {}).get("optimizer")
            if any(stepped is each for each in self._optimizers):
                _refuse(f"has a {kind.__name__}")

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) not in self._kept:
            _refuse(
                f"steps another optimizer, a {type(optimizer).__name__}",
                "give Job a list of all its optimizers",
            )

    def _read(self) -> list[list[int]]:
        return [checksums(tensors_in(each)) for each in self._others]

    def begin_step(self, ends_epoch: bool) -> None:
        self._steps += 1
        self._before = self._read() if ends_epoch or self._steps <= _FIRST_STEPS else []

    def end_step(self, model: nn.Module) -> None:
        for other, before, now in zip(
            self._others, self._before, self._read() if self._before else [], strict=False
        ):
            weights = {each.data_ptr() for each in model.parameters()}
            if before != now and not any(each.data_ptr() in weights for each in tensors_in(other)):
                _refuse(f"updates a {type(other).__name__} of weights outside the model")
