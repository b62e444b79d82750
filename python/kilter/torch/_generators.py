"""Seeds the generators of random numbers: the global ones, and those that a script keeps for itself."""

import collections
import contextlib
import functools
import hashlib
import itertools
import random
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

Generator: TypeAlias = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

_MAX_OBJECTS = 20_000  # that one search looks at
_MAX_ITEMS = 32  # of a list, which may hold every record
_MAX_NAMES = 512  # of a dict, which may be a script's globals
_GLOBAL_GENERATORS: tuple[Any, ...] = (torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"])
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def derive_seed(*parts: int) -> int:
    """64 bits that depend on all the parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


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


def reachable(roots: list[Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """The objects that lie nearest to `roots`. The search is bounded, and may miss some."""
    queue, seen = collections.deque(roots), dict[int, Any]()
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if id(value) in seen or type(value) in (str, int, float, random.SystemRandom):
            continue
        seen[id(value)] = value
        yield value
        if not is_leaf(value):
            queue.extend(_references(value))


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), Generator)


def find_generators(roots: list[Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> list[Generator]:
    """The script's own generators of random numbers near `roots`."""
    found = filter(_is_generator, reachable(roots, lambda each: _is_generator(each) or is_leaf(each)))
    return [each for each in found if not any(each is shared for shared in _GLOBAL_GENERATORS)]


def is_internal(value: Any) -> bool:
    """Kilter's objects and a library's code may have generators to be left alone, as for files' names."""
    kind = type(value)
    if kind is types.FunctionType:
        return str(value.__code__.co_filename).startswith((*_LIBRARY_FOLDERS, "<frozen"))
    if issubclass(kind, type):
        module = sys.modules.get(str(vars(value).get("__module__")))
        return str(getattr(module, "__file__", "")).startswith(_LIBRARY_FOLDERS)
    return str(kind.__module__).startswith("kilter.")


def generator_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        bits = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(bits(seed)).get_state(legacy=False))
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def seed_own_generators(generators: list[Generator], seed: int) -> None:
    """Each gets a seed of its own, or two of one kind would give the same numbers."""
    for number, generator in enumerate(generators):
        with contextlib.suppress(NotImplementedError, TypeError):  # A subclass may take no seed.
            _seed(generator, derive_seed(seed, number))


@contextlib.contextmanager
def keeping_states(generators: Iterable[Generator]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for each in generators:
            if isinstance(each, torch.Generator):
                restore.callback(each.set_state, each.get_state())
            elif isinstance(each, random.Random):
                with contextlib.suppress(NotImplementedError):
                    restore.callback(each.setstate, each.getstate())
            elif isinstance(each, np.random.RandomState):
                restore.callback(each.set_state, each.get_state(legacy=False))
            else:
                restore.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        yield


@contextlib.contextmanager
def temporarily_seeded(generators: list[Generator], seed: int = 0) -> Iterator[None]:
    """Seeds the global generators and a script's own, and afterwards restores them."""
    with keeping_states([*_GLOBAL_GENERATORS, *torch.cuda.default_generators, *generators]):
        seed_generators(seed & 0xFFFFFFFF)
        seed_own_generators(generators, seed)
        yield
