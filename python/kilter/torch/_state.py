"""What a snapshot holds beside the model's tensors: the optimizers, and the objects of `state=`.

Everything is restored in place, since the script holds references to it.
"""

import random
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn

from .._errors import UnsupportedError, UsageError
from .._library import Array
from ._generators import generator_state
from ._names import plain_name
from ._optimizers import describe_scheduler
from ._packing import Packed, can_pack, unpack

_SCALARS = (bool, int, float, str, type(None))
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_OPTIMIZER_FIELDS = ("defaults", "state", "param_groups")
_CODE = "kilter: code"  # It stands for a function or a class, of which each worker has its own.


def has_state_dict(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _without_code(value: Any) -> Any:
    """Some schedulers keep a function in their state_dict."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_code, value))
    if type(value) is dict:
        return {key: _without_code(item) for key, item in value.items()}
    return _CODE if callable(value) and not has_state_dict(value) else value


def _with_code(saved: Any, own: Any) -> Any:
    if type(saved) in (list, tuple) and type(own) is type(saved) and len(own) == len(saved):
        return type(saved)(map(_with_code, saved, own))
    if type(saved) is dict and isinstance(own, dict):
        return {key: _with_code(item, own.get(key)) for key, item in saved.items()}
    return own if type(saved) is str and saved == _CODE else saved


def holds_parameter(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(holds_parameter, [*value, *value.values()]))
    return isinstance(value, nn.Parameter) or (
        isinstance(value, list | tuple | set) and any(map(holds_parameter, value))
    )


class State:
    def __init__(self, model: nn.Module, optimizers: list[Any], registered: list[Any]):
        for each in registered:
            if not (
                has_state_dict(each) or isinstance(each, (MutableMapping, list, torch.Tensor, *_GENERATORS))
            ):
                raise UsageError(
                    f"state= takes what can be restored in place, such as a dict or an object with "
                    f"state_dict and load_state_dict, and not a {type(each).__name__}: keep numbers in a dict"
                )
        self._model = model
        self._objects = [*optimizers, *(each for each in registered if each is not model)]
        self._names = [f"the {type(each).__name__}'s state" for each in self._objects]
        self._parameters = list(model.parameters())
        self._layout = [(plain_name(name), list(each.shape)) for name, each in model.named_parameters()]
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        self._modules = list(model.modules())
        self._first_scalars = [self._scalars(module) for module in self._modules]
        self._filled: set[int] = set()
        devices = [parameter.device for parameter in self._parameters if parameter.device.type != "cpu"]
        self.accelerator = devices[0] if devices else torch.device("cuda")

    def describe(self) -> dict[str, str]:
        """What workers, and a script that is run again in the same folder, must agree on."""
        described = {"state": ", ".join(type(each).__name__ for each in self._objects)}
        for number, each in enumerate(self._objects):
            if isinstance(each, torch.optim.lr_scheduler.LRScheduler):
                described[f"scheduler {number}"] = describe_scheduler(each)
            for index, group in enumerate(getattr(each, "param_groups", ())):
                options = {key: value for key, value in group.items() if type(value) in (*_SCALARS, tuple)}
                described |= {
                    f"optimizer {number} group {index} {key}": repr(v) for key, v in options.items()
                }
        return described

    @staticmethod
    def _scalars(module: nn.Module) -> dict[str, Any]:
        return {name: value for name, value in vars(module).items() if type(value) in _SCALARS}

    def _changed_scalars(self) -> dict[int, dict[str, Any]]:
        """A loop may switch a module's mode, or set its dropout. What it leaves may be a worker's own."""
        changes = {}
        for number, (module, first) in enumerate(zip(self._modules, self._first_scalars, strict=True)):
            if changed := {k: v for k, v in self._scalars(module).items() if k not in first or first[k] != v}:
                changes[number] = changed
        return changes

    def _is_plain_optimizer(self, value: Any) -> bool:
        return (
            isinstance(value, torch.optim.Optimizer)
            and type(value).state_dict is torch.optim.Optimizer.state_dict
            and all(id(each) in self._numbers for group in value.param_groups for each in group["params"])
        )

    def _capture_optimizer(self, optimizer: Any) -> dict[str, Any]:
        """load_state_dict would cast the state to each parameter's type, and lose the attributes."""
        numbers = self._numbers
        groups = [
            {**each, "params": [numbers[id(p)] for p in each["params"]]} for each in optimizer.param_groups
        ]
        state = {numbers.get(id(key), (key,)): value for key, value in optimizer.state.items()}
        attributes = {
            name: self._capture(value)
            for name, value in vars(optimizer).items()
            if name not in _OPTIMIZER_FIELDS
            and not name.startswith(("_optimizer_", "_warned_"))
            and (isinstance(value, torch.optim.Optimizer) or (can_pack(value) and not holds_parameter(value)))
        }
        return {"groups": _without_code(groups), "state": state, "attributes": attributes}

    def _restore_optimizer(self, optimizer: Any, saved: dict[str, Any]) -> None:
        groups = optimizer.param_groups
        del groups[len(saved["groups"]) :]
        groups += [{} for _ in saved["groups"][len(groups) :]]
        for group, options in zip(groups, saved["groups"], strict=True):
            options = _with_code(options, group)
            group.clear()
            group.update(options, params=[self._parameters[number] for number in options["params"]])
        optimizer.state.clear()
        for key, value in saved["state"].items():
            optimizer.state[self._parameters[key] if type(key) is int else key[0]] = value
        self._restore_attributes(optimizer, saved["attributes"])

    def _restore_attributes(self, optimizer: Any, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(optimizer, name, self._restore(getattr(optimizer, name, None), value))

    def _capture(self, value: Any) -> Any:
        if self._is_plain_optimizer(value):
            return ("optimizer", self._capture_optimizer(value))
        if has_state_dict(value):
            return ("object", _without_code(value.state_dict()))
        if isinstance(value, _GENERATORS):
            return ("generator", generator_state(value))
        if isinstance(value, MutableMapping) and not (
            value and all(type(v) in _SCALARS for v in value.values())
        ):
            return ("items", type(value).__name__, {key: self._capture(item) for key, item in value.items()})
        if type(value) is list and not all(type(item) in _SCALARS for item in value):
            return ("list", [self._capture(item) for item in value])
        return ("value", _without_code(value))

    def _fill(self, own: Any, saved: Any) -> Any:
        """A tensor's memory is filled only once, since names that now share it may differ in the snapshot."""
        if isinstance(own, torch.Tensor) and isinstance(saved, torch.Tensor) and not own.is_sparse:
            address = own.untyped_storage().data_ptr()
            fits = (own.shape, own.dtype, own.stride()) == (saved.shape, saved.dtype, saved.stride())
            if fits and (address not in self._filled or torch.equal(own, saved.to(own.device))):
                self._filled.add(address)
                own.detach().copy_(saved)
                return own
        elif isinstance(own, MutableMapping) and isinstance(saved, dict):
            own.clear()
            for key, item in saved.items():  # A Counter's update() would add.
                own[key] = item
            return own
        elif isinstance(own, list) and isinstance(saved, list):
            own[:] = saved
            return own
        return saved

    def _restore(self, own: Any, saved: Any) -> Any:
        """Returns `own` if that could be restored in place, and otherwise the saved value."""
        match saved:
            case ("value", value):
                return self._fill(own, _with_code(value, own))
            case ("items", _, items):
                known = own if isinstance(own, MutableMapping) else {}
                return self._fill(own, {key: self._restore(known.get(key), v) for key, v in items.items()})
            case ("list", items):
                old = [*(own if isinstance(own, list) else []), *[None] * len(items)]
                return self._fill(own, list(map(self._restore, old, items)))
            case ("optimizer", state) if isinstance(own, torch.optim.Optimizer):
                self._restore_optimizer(own, state)
            case ("object", state) if has_state_dict(own):
                own.load_state_dict(_with_code(state, own.state_dict()))
            case ("generator", state) if isinstance(own, _GENERATORS):
                _set_generator_state(own, state)
            case _:
                raise UnsupportedError(
                    "the loop has put a new module, optimizer or generator into a dict or list of state=, "
                    "which another worker cannot make: create it before the loop, or keep its state_dict()"
                )
        return own

    def save(self, reserve: Callable[[int], Array]) -> None:
        objects = [self._capture(each) for each in self._objects]
        trained = [parameter.requires_grad for parameter in self._parameters]
        try:
            packed = Packed(
                (objects, trained, self._changed_scalars(), self._names, self._layout), "the state"
            )
        except UnsupportedError:
            for each, name in zip(objects, self._names, strict=True):
                Packed(each, name)  # This names the object at fault.
            raise
        packed.write(reserve)

    def inherit(self, memory: Array) -> None:
        """Takes a parent's moments, and modules such as averages. Settings and schedules are this job's."""
        objects, _, _, names, layout = unpack(memory, self.accelerator)
        ours = {
            name: (shape, each) for (name, shape), each in zip(self._layout, self._parameters, strict=True)
        }
        kept = {
            n: ours[name][1] for n, (name, shape) in enumerate(layout) if ours.get(name, [None])[0] == shape
        }
        theirs = list(zip(names, objects, strict=True))
        for name, own in zip(self._names, self._objects, strict=True):
            saved: Any = next(
                (theirs.pop(i)[1] for i, (other, _) in enumerate(theirs) if other == name), [None]
            )
            if saved[0] == "optimizer":
                optimized = {id(each) for group in own.param_groups for each in group["params"]}
                moments = saved[1]["state"].items()
                own.state.update({kept[n]: v for n, v in moments if n in kept and id(kept[n]) in optimized})
            if layout == self._layout and saved[0] == "optimizer":
                self._restore_attributes(own, saved[1]["attributes"])
            elif layout == self._layout and saved[0] and isinstance(own, nn.Module):
                self._restore(own, saved)

    def load(self, memory: Array) -> None:
        """The model must already hold the snapshot's tensors."""
        objects, trained, scalars, *_ = unpack(memory, self.accelerator)
        self._filled = {
            each.untyped_storage().data_ptr() for each in (*self._parameters, *self._model.buffers())
        }
        for own, saved in zip(self._objects, objects, strict=True):
            self._restore(own, saved)
        for parameter, requires_grad in zip(self._parameters, trained, strict=True):
            parameter.requires_grad_(requires_grad)
        for number, (module, first) in enumerate(zip(self._modules, self._first_scalars, strict=True)):
            own_changes = {
                k: first[k] for k, v in self._scalars(module).items() if k in first and first[k] != v
            }
            vars(module).update(own_changes, **scalars.get(number, {}))
