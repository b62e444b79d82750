"""What the trainers of Transformers and Lightning share: a job made from a DataLoader, and refusals."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch import nn
from torch.utils import data

from .._errors import UnsupportedError
from .._library import logger
from .._local import is_supervised
from ._generators import temporarily_seeded
from ._job import Job
from ._order import Accumulated

_SEEDING_PACKAGES = ("transformers.", "lightning.")  # Their worker_init_fn only seeds, as a job does itself.
_DATA_LINKS = ("dataset", "transform", "collate_fn", "data_collator", "batch_sampler", "sampler")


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


def _data_settings(owner: Any) -> Iterator[tuple[Any, str, Any]]:
    """The attributes of what makes a loader's batches. Those that are None may be waiting for a first use."""
    for name, value in getattr(owner, "__dict__", {}).items():
        if name in _DATA_LINKS and value is not owner:
            yield from _data_settings(value)
        is_samplers_epoch = name == "epoch" and not hasattr(owner, "__getitem__")  # The job sets its own.
        if value is not None and not is_samplers_epoch and not isinstance(owner, data.DataLoader):
            yield owner, name, value


@contextlib.contextmanager
def keeping_data(loader: Any) -> Iterator[None]:
    """For the hooks between epochs. A new worker, a prefetching process and the job's sampler miss theirs."""
    before = list(_data_settings(loader))
    yield
    for owner, name, value in before:
        now = vars(owner).get(name)
        if now is not value and not (type(now) is type(value) in (int, float, str) and now == value):
            refuse(
                f"a hook that changes {type(owner).__name__}.{name} of the training data",
                "a job's data stays as it is, and gets new random numbers in each epoch. Vary the batch "
                "in the model, by the trainer's epoch or step",
            )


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
