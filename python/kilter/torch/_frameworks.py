"""What the trainers of Transformers and Lightning share: a job made from a DataLoader, and calls with outside
effects, which one worker makes for all."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol

import torch
from torch import nn
from torch.utils import data

from .._errors import UnsupportedError
from .._library import logger
from .._local import is_supervised
from ._generators import Generator, temporarily_seeded
from ._job import Job
from ._order import Accumulated
from ._packing import can_pack
from ._state import has_state_dict, holds_parameter

_SEEDING_PACKAGES = ("transformers.", "lightning.")  # Their worker_init_fn only seeds, as a job does itself.


def refuse_any(settings: Mapping[str, Any], remedy: str = "") -> None:
    """Each key names a setting, and its value says whether the script uses it."""
    for name, is_used in settings.items():
        if is_used:
            refuse(name, remedy)


def refuse(setting: str, remedy: str = "") -> NoReturn:
    raise UnsupportedError(f"Kilter's Trainer cannot honour {setting}" + (remedy and f": {remedy}"))


class TrainerJob(Job):
    """A job that tells a trainer where it is among a step's batches."""

    @property
    def slot(self) -> int:
        return self._current("the slot")[1].slot

    def count_slot(self, step: int, slot: int) -> int:
        client = self._current("the slot")[0].client
        return self._plan.loader.count(client, client.peek(step, slot))

    def load_slot(self, step: int, slot: int) -> Any:
        client, loader = self._current("the slot")[0].client, self._plan.loader
        task = client.peek(step, slot)
        with temporarily_seeded([]):
            return loader.load(loader.records(client, task), task.seed)


def make_job(
    model: nn.Module,
    optimizer: Any,
    loader: Any,
    batches: int,
    accumulation: tuple[str, int],
    **settings: Any,
) -> TrainerJob:
    """An epoch has the loader's first `batches`. Each is a slot, so the model sees the batches that it would
    without Kilter. `accumulation` is the name and the value of the setting that says how many make a step.
    """
    if getattr(type(loader), "__iter__", None) is not data.DataLoader.__iter__:
        refuse(f"a {type(loader).__name__} as the training data", "give it one plain DataLoader")
    prepare = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    if loader.num_workers and prepare and not prepare.__module__.startswith(_SEEDING_PACKAGES):
        refuse("worker_init_fn", "a job seeds each batch itself, and a data set can open files on first use")
    if isinstance(loader.dataset, data.IterableDataset):
        refuse(
            "an IterableDataset", "give it a data set with __getitem__, or use kilter.torch.Shards with a Job"
        )
    if loader.batch_sampler is None:
        refuse("a DataLoader with batch_size=None", "give it batch_size or batch_sampler")
    name, slots = accumulation
    if slots == 1 and is_supervised():
        logger.warning(
            "kilter: a step has one batch, so one worker computes at a time. For N workers to share a step, "
            "set %s=N, with batches N times smaller",
            name,
        )
    sampler = Accumulated(loader.batch_sampler, slots, batches, loader.generator)
    settings |= {
        "slots": slots,
        "sampler": sampler,
        "collate_fn": loader.collate_fn,
        "prefetch": loader.num_workers,
    }
    return TrainerJob(model, optimizer, loader.dataset, **settings)


def plain_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """What a callback or a module remembers, as far as workers can share it."""
    return {name: each for name, each in attributes.items() if can_pack(each) and not holds_parameter(each)}


def _refilled(own: Any, saved: Any) -> Any:
    if isinstance(own, torch.Tensor) and isinstance(saved, torch.Tensor) and not own.is_sparse:
        return own if own.dtype == saved.dtype and torch.equal(own, saved.to(own.device)) else saved
    if isinstance(own, list) and isinstance(saved, list):
        own[:] = [*map(_refilled, own, saved), *saved[len(own) :]]
    elif isinstance(own, dict) and isinstance(saved, dict):
        items = {key: _refilled(own.get(key), value) for key, value in saved.items()}
        own.clear()
        own.update(items)
    else:
        return saved
    return own


def restore_attributes(owner: Any, saved: dict[str, Any]) -> None:
    """Lists and dicts are filled in place, and equal tensors stay, since the script may refer to them too."""
    attributes = vars(owner)
    attributes.update({name: _refilled(attributes.get(name), value) for name, value in saved.items()})


def stateful_parts(callbacks: list[Any], model: nn.Module) -> list[Any]:
    """What callbacks keep that the job restores by itself, such as a running average or a generator."""
    known = {id(each) for each in (*model.modules(), *callbacks)}
    return [
        each
        for callback in callbacks
        for each in vars(callback).values()
        if (has_state_dict(each) or isinstance(each, Generator))
        and id(each) not in known
        and not isinstance(each, torch.optim.Optimizer)
    ]


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class SharedCalls:
    """Runs a function in one worker, and gives the others its result and the trainer's state after it."""

    def __init__(self) -> None:
        self.job: TrainerJob | None = None
        self.state: Stateful | None = None
        self.step: Any = None
        self._is_alone = False

    @contextmanager
    def training(self) -> Iterator[None]:
        """After a failure there is no job to ask, so what the script then saves is saved directly."""
        try:
            yield
        except BaseException:
            self.state = None
            raise
        finally:
            self.step = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a trainer or of a callback belongs to no job."""
        return SharedCalls, ()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For code that the other workers do not run, whose calls are therefore made directly."""
        earlier, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = earlier

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.job is None or self.state is None or self._is_alone:
            return function(*args, **kwargs)
        state = self.state

        def run() -> Any:
            with self.alone():
                result = function(*args, **kwargs)
            return result if can_pack(result) else None, state.state_dict()

        shared = self.job.once(run)
        if self.step is not None and self.step.is_void:  # The job is about to restore all the state.
            return None
        result, after = shared
        state.load_state_dict(after)
        return result

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self.call, function)
