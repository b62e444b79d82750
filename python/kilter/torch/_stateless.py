"""Notices a loop over job.batches() that keeps state, which a worker that sees a step twice or never cannot.

It looks at what the script's variables reach, so it finds the usual cases and not all.
"""

import contextlib
import functools
import itertools
import math
import numbers
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from .._errors import UnsupportedError
from ._embedding import Table
from ._generators import reachable

_ALWAYS_COMPARED_ELEMENTS = 1 << 16
_FIRST_SLOTS, _SLOTS_APART = (
    4,
    32,
)  # A larger model is compared in these of a worker's slots, and in the last step.
_NEAREST_FRAMES = 3  # The loop may be wrapped, as by a progress bar.
_INTEGERS = {1: torch.int8, 2: torch.int16}


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what}. In job.batches() a worker may see a step twice or never, and the servers update the "
        "weights: use job.steps(), where the script's own code runs once for each step"
    )


def checksums(tensors: list[torch.Tensor]) -> list[int]:
    """A change through .data does not count in a tensor's version, so only its values can show it."""
    flat = (each.detach().reshape(-1) for each in tensors)
    return [
        int(each.view(_INTEGERS.get(each.element_size(), torch.int32)).sum(dtype=torch.int32))
        for each in flat
    ]


def _is_ordinary(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta


def tensors_in(holder: Any) -> list[torch.Tensor]:
    if isinstance(holder, nn.Module):
        return list(filter(_is_ordinary, holder.parameters()))
    return list(filter(_is_ordinary, holder.values() if isinstance(holder, dict) else holder))


def _gradient_marks(tensors: list[torch.Tensor]) -> list[tuple[int, int] | None]:
    gradients = (each.grad if each.is_leaf else None for each in tensors)
    return [None if each is None else (id(each), each._version) for each in gradients]


def script_frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("kilter."):
            yield frame


def loop_frames() -> list[types.FrameType]:
    """Call it as the script's loop begins. One of these has that loop."""
    return list(itertools.islice(script_frames(), _NEAREST_FRAMES))


def variables_of(frame: types.FrameType) -> dict[str, Any]:
    return {**{name: frame.f_globals.get(name) for name in frame.f_code.co_names}, **frame.f_locals}


def _number(value: Any) -> Any:
    """A number or None is returned as it is, even from a tensor or a list. Anything else gives `...`."""
    if type(value) is list and len(value) == 1:
        value = value[0]
    if _is_ordinary(value) and value.numel() == 1:
        return value.item()
    return value if value is None or issubclass(type(value), numbers.Real) else ...


def _may_hold_a_best(name: Any, value: Any) -> bool:
    if type(value) is float and math.isinf(value):
        return True
    return type(name) is str and "best" in name.lower() and _number(value) is not ...


def _closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


class StateWatch:
    """Compares the script's state after each slot or evaluation with that before it."""

    def __init__(self, model: nn.Module, evaluate: Any):
        self._named = {name: each for name, each in model.named_parameters() if _is_ordinary(each)}
        # The rows of a sparse embedding are written as they are looked up.
        for path, module in model.named_modules():
            if getattr(module, "sparse", False) is True:
                self._named.pop(f"{path}.weight".removeprefix("."), None)
        self._model, self._slots = model, 0
        self._others: list[Any] = []  # Modules outside the model, and lists or dicts shaped like its weights.
        self._bests: list[
            tuple[Callable[[], Any], Any]
        ] = []  # Each is a namespace's getter, and a name in it.
        frames = list(script_frames())
        for frame in frames:
            self._find_bests(functools.partial(getattr, frame, "f_locals"))
        self._search(
            [evaluate, *(dict(frame.f_locals) for frame in frames), *(each.f_globals for each in frames[:1])]
        )
        watched = [*self._named.values(), *(each for other in self._others for each in tensors_in(other))]
        self._is_small = sum(each.numel() for each in watched) <= _ALWAYS_COMPARED_ELEMENTS
        self._before: tuple[list[int], list[list[int]]] | None = None
        self._best_values: list[Any] = []
        self._reached: set[int] = set()

    def _find_bests(self, namespace: Callable[[], Any]) -> None:
        self._bests += [
            (namespace, name) for name, value in list(namespace().items()) if _may_hold_a_best(name, value)
        ]

    def _search(self, roots: list[Any]) -> None:
        own = {id(each) for each in self._model.parameters()}
        trained = [each.shape for each in self._model.parameters() if each.requires_grad]
        shapes = (
            trained,
            [each.shape for each in self._model.parameters()],
            [each.shape for each in tensors_in(self._model.state_dict())],
        )
        for value in reachable(roots, lambda each: issubclass(type(each), nn.Module)):
            kind = type(value)
            if kind is types.FunctionType and value is roots[0]:
                self._find_bests(functools.partial(_closure_of, value))
                self._find_bests(functools.partial(getattr, value, "__globals__"))
            elif kind is dict and len(value) < 1000:
                self._find_bests(functools.partial(lambda namespace: namespace, value))
            if issubclass(kind, nn.Module) and not issubclass(kind, Table):
                tensors = tensors_in(value)
            elif issubclass(kind, dict | list) and len(value) in map(len, shapes):
                tensors = tensors_in(value)
                tensors = tensors if [each.shape for each in tensors] in shapes else []
            else:
                continue
            if tensors and not any(id(each) in own for each in tensors):
                self._others.append(value)

    def _read_bests(self) -> list[Any]:
        return [repr(_number(namespace().get(name))) for namespace, name in self._bests]

    def _read_weights(self) -> tuple[list[int], list[list[int]]]:
        return checksums(list(self._named.values())), [checksums(tensors_in(each)) for each in self._others]

    def begin(self, must_compare: bool) -> None:
        self._slots += 1
        is_due = (
            must_compare or self._is_small or self._slots <= _FIRST_SLOTS or not self._slots % _SLOTS_APART
        )
        self._before = self._read_weights() if is_due else None
        self._best_values = self._read_bests()

    @contextlib.contextmanager
    def watching_backward(self) -> Iterator[None]:
        """Notes the modules outside the model that the job's loss reaches."""
        others = self._others if self._before else []
        marks = [_gradient_marks(tensors_in(each)) for each in others]
        yield
        for other, earlier in zip(others, marks, strict=True):
            if _gradient_marks(tensors_in(other)) != earlier:
                self._reached.add(id(other))

    def end(self) -> None:
        for (_, name), earlier, now in zip(self._bests, self._best_values, self._read_bests(), strict=True):
            if earlier != now:
                _refuse(f"the script keeps its best figure so far in '{name}', as Job(monitor=) would")
        if self._before is None:
            return
        weights, others = self._read_weights()
        for name, earlier, now in zip(self._named, self._before[0], weights, strict=True):
            if earlier != now:
                _refuse(f"'{name}' was changed by the script, as by clamping")
        for other, earlier_sums, sums in zip(self._others, self._before[1], others, strict=True):
            if earlier_sums == sums or set(weights) <= set(sums):  # A plain copy has no history.
                continue
            name = type(other).__name__
            if id(other) in self._reached:
                _refuse(
                    f"the script trains a {name} that the loss depends on, and that is not in the job's model"
                )
            if not any(_gradient_marks(tensors_in(other))):  # One with its own gradients is another model.
                _refuse(
                    f"the script updates a {name} of weights outside the model, such as a running average"
                )


class OptimizerWatch:
    """Notices two losses of one slot that both reach one of several optimizers, as in a GAN."""

    def __init__(self, optimizers: list[Any]):
        self._parameters = [
            [each for group in one.param_groups for each in group["params"]] for one in optimizers
        ]

    @contextlib.contextmanager
    def watching_backward(self, is_ambiguous: bool) -> Iterator[None]:
        if not is_ambiguous or len(self._parameters) < 2:
            yield
            return
        marks = list(map(_gradient_marks, self._parameters))
        yield
        dense = [
            any(each.grad is not None and not each.grad.is_sparse for each in one) for one in self._parameters
        ]
        for parameters, earlier in zip(self._parameters, marks, strict=True):
            if sum(dense) > 1 and any(earlier) and _gradient_marks(parameters) != earlier:
                _refuse(
                    "a second loss reaches an optimizer that an earlier one has reached. If both are meant "
                    "for it, add them up; if not, as in a GAN, give each job.backward its optimizer="
                )
