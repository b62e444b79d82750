"""Seeds the generators of random numbers: the global ones for each slot, and a script's own for a moment."""

import collections
import contextlib
import functools
import itertools
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

Generator: TypeAlias = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

_MAX_OBJECTS = 20_000  # that one search looks at
_MAX_ITEMS = 32  # of a list, which may hold every record
_MAX_NAMES = 512  # of a dict, which may be a script's globals


def seed_generators(seed: int) -> None:
    """Seeds the global generators of PyTorch, NumPy and Python with 32 bits: all that PyTorch's uses."""
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes a hundred times as long
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed)
    random.seed(seed)


def _references(value: Any) -> Iterable[Any]:
    """What code that has `value` can reach next. No property or __getattr__ of the user's is run."""
    kind = type(value)
    if kind in (list, tuple):
        return list(value[:_MAX_ITEMS])
    if kind in (dict, collections.OrderedDict):
        return list(itertools.islice(value.values(), _MAX_NAMES))
    if kind is types.FunctionType:
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*used, value.__closure__, value.__defaults__]
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # It is empty.
            return [value.cell_contents]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__]
    if kind is not types.ModuleType:
        with contextlib.suppress(AttributeError, TypeError):  # It has no attributes of its own.
            return [object.__getattribute__(value, "__dict__"), kind]
    return []


def find_generators(roots: list[Any]) -> list[Generator]:
    """The generator objects that lie nearest to `roots`. The search is bounded, and may miss one."""
    found: list[Generator] = []
    queue, seen = collections.deque(roots), dict[int, Any]()
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if id(value) in seen or type(value) in (str, int, float, random.SystemRandom):
            continue
        seen[id(value)] = value
        if issubclass(type(value), Generator):
            found.append(value)
        else:
            queue.extend(_references(value))
    return found


def _seed(generator: Generator, restore: contextlib.ExitStack) -> None:
    if isinstance(generator, torch.Generator):
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(0)
    elif isinstance(generator, random.Random):
        restore.callback(generator.setstate, generator.getstate())
        generator.seed(0)
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        restore.callback(generator.set_state, state)
        fresh = np.random.RandomState(getattr(np.random, state["bit_generator"])(0))
        generator.set_state(fresh.get_state(legacy=False))
    else:
        bits = generator.bit_generator
        restore.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(0).state


@contextlib.contextmanager
def temporarily_seeded(generators: list[Generator]) -> Iterator[None]:
    """Seeds a script's own generators, and afterwards restores them and the global ones."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for generator in (torch.default_generator, *torch.cuda.default_generators, *generators):
            with contextlib.suppress(NotImplementedError, TypeError):  # A subclass may take no seed.
                _seed(generator, restore)
        yield
