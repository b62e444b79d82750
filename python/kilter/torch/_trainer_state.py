"""What a script keeps in its callbacks, its module and its trainer, with no state= to list it in."""

import collections
import contextlib
import zlib
from collections.abc import Container, Iterator, MutableMapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from .._errors import UnsupportedError
from ._frameworks import refuse
from ._generators import Generator
from ._packing import can_pack, to_bytes
from ._state import has_state_dict, holds_parameter

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_USES = (
    *_ARITHMETIC,
    *(f"r{name}" for name in _ARITHMETIC),
    *("getattr", "getitem", "setitem", "len", "bool", "float", "index", "neg", "abs", "format"),
    *("eq", "lt", "le", "gt", "ge"),
)
_CHANGES_IN_A_ROW = 2  # A value that fewer batches change may be a cache, or have been moved to a device.


class Owner(NamedTuple):
    """An object's attributes, and those of them that are the library's business."""

    attributes: MutableMapping[str, Any]
    left_out: Container[str] = ()

    def of_script(self) -> dict[str, Any]:
        return {name: value for name, value in self.attributes.items() if name not in self.left_out}


def fingerprint(value: Any) -> Any:
    """It is None for what workers cannot share."""
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    try:
        return zlib.crc32(to_bytes(value, "").data)
    except (UnsupportedError, RecursionError):
        return None


def _refilled(own: Any, saved: Any) -> Any:
    """Lists and dicts are filled in place, and equal values stay, since the script may refer to them too."""
    if own is saved or fingerprint(own) == fingerprint(saved):
        return own
    if isinstance(own, list) and isinstance(saved, list):
        own[:] = [*map(_refilled, own, saved), *saved[len(own) :]]
    elif isinstance(own, MutableMapping) and isinstance(saved, dict):
        for key in [key for key in own if key not in saved]:
            del own[key]
        for key, value in saved.items():
            own[key] = _refilled(own.get(key), value)
    else:
        return saved
    return own


def _is_copy(value: Any, model: nn.Module) -> bool:
    return (
        isinstance(value, nn.Module)
        and value is not model
        and any(type(each) is type(model) and each is not model for each in value.modules())
    )


class Attributes:
    """The owners' plain values, as an object for state=. `parts` are the objects of theirs that have a state
    of their own, such as a running average or a generator."""

    def __init__(self, model: nn.Module, callbacks: list[Any], others: list[Owner], known: list[Any]):
        self._model, self._owners = model, [*(Owner(vars(each)) for each in callbacks), *others]
        self._known = {id(each) for each in (*model.modules(), *callbacks, *known)}
        self.parts: list[Any] = []
        for number, owner in enumerate(self._owners):
            for value in owner.of_script().values():
                # A trainer's other modules, such as a teacher, may be too large for every snapshot.
                is_helper = number >= len(callbacks) and isinstance(value, nn.Module)
                if self._is_part(value) and (not is_helper or _is_copy(value, model)):
                    self._known.add(id(value))
                    self.parts.append(value)

    def _is_part(self, value: Any) -> bool:
        return (
            (has_state_dict(value) or isinstance(value, Generator))
            and id(value) not in self._known
            and not isinstance(value, torch.optim.Optimizer)
        )

    def state_dict(self) -> dict[Any, Any]:
        state = {}
        for number, owner in enumerate(self._owners):
            for name, value in owner.of_script().items():
                if can_pack(value) and not holds_parameter(value):
                    state[number, name] = value
                elif id(value) not in self._known and _is_copy(value, self._model):
                    refuse(
                        f"a copy of the model that is put in self.{name} during training",
                        "another worker would lack it, so make it before training, or keep its state_dict()",
                    )
        return state

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        for (number, name), value in state.items():
            attributes = self._owners[number].attributes
            if (refilled := _refilled(attributes.get(name), value)) is not attributes.get(name, self):
                attributes[name] = refilled


def _version(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), value.is_inference() or value._version
    return repr(value)


class CarriedValues:
    """Refuses a number or a tensor that one batch leaves in an attribute for the next one to read.

    A value that is written before it is read does no harm. So one that batches keep changing is hidden as a
    batch begins, behind an object that refuses every use.
    """

    def __init__(self, owner: Owner, method: str, remedy: str):
        self._owner, self._method, self._remedy = owner, method, remedy
        self._changes = collections.Counter[str]()
        self._stand_ins: dict[str, Any] = {}

    def _stand_in(self, name: str) -> Any:
        def use(*_: Any, **__: Any) -> NoReturn:
            refuse(f"a {self._method} that carries self.{name} from batch to batch", self._remedy)

        methods: dict[str, Any] = {f"__{each}__": use for each in _USES}
        return type("StandIn", (), methods | {"__torch_function__": classmethod(use)})()

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        attributes = self._owner.attributes
        before = {
            name: (value, _version(value))
            for name, value in self._owner.of_script().items()
            if isinstance(value, int | float | torch.Tensor)
        }
        attributes.update({name: each for name, each in self._stand_ins.items() if name in before})
        try:
            yield
        finally:
            for name, (value, version) in before.items():
                if name in self._stand_ins:
                    if attributes.get(name) is self._stand_ins[name]:
                        attributes[name] = value
                elif _version(attributes.get(name)) == version:
                    self._changes[name] = 0
                else:
                    self._changes[name] += 1
                    if self._changes[name] == _CHANGES_IN_A_ROW:
                        self._stand_ins[name] = self._stand_in(name)
