"""Samplers, shards, and data sets that keep generators or open files."""

import collections
import random
import sys

import numpy as np
import pytest
from running import model_bytes, run_job

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch import nn, optim  # noqa: E402
from torch.utils import data  # noqa: E402

import kilter.torch  # noqa: E402
from kilter.torch._data import Loader  # noqa: E402

NUMBERS = list(range(50))
Client = collections.namedtuple("Client", "slots earlier_epochs", defaults=[0])


def make(dataset, **settings):
    model = nn.Linear(1, 1)
    return model, kilter.torch.Job(model, optim.SGD(model.parameters()), dataset, **{"epochs": 3} | settings)


def steps_of(dataset, **settings):
    """Each step's records, in the order of its slots."""
    (model, job), steps = make(dataset, **settings), collections.defaultdict(list)
    for batch in job.batches():
        steps[job.step] += batch.tolist()
        job.backward(model.bias.sum())
    return list(steps.values())


def loader_of(dataset, batch_size=None, sampler=None, drop_last=False):
    return Loader(dataset, None, sampler=sampler, batch_size=batch_size, drop_last=drop_last, seed=0)


def load(loader, step, slots=(0,), of=1):
    """Some slots of any step, as a worker that has joined late or gone back gets them."""
    epoch = (step - 1) // (loader.size // loader.batch_size)
    tasks = [kilter.Task(False, step, epoch, slot, 1, (step * of + slot) << 32) for slot in slots]
    return [
        each for task in tasks for each in loader.load(loader.records(Client(of), task), task.seed).tolist()
    ]


def weighted():
    return data.WeightedRandomSampler(range(50), 35, generator=torch.Generator().manual_seed(1))


class Buckets(data.Sampler):
    """It shuffles in place, so an epoch depends on those before it."""

    def __init__(self):
        self.random, self.batches = (
            random.Random(0),
            [NUMBERS[:1], NUMBERS[1:20], NUMBERS[20:27], NUMBERS[27:]],
        )

    def __iter__(self):
        self.random.shuffle(self.batches)
        return iter(self.batches)


def test_a_sampler_gives_a_dataloaders_batches():
    plain = data.DataLoader(NUMBERS, 16, sampler=weighted())
    assert steps_of(NUMBERS, batch_size=16, slots=4, sampler=weighted(), prefetch=1) == [
        batch.tolist() for _ in range(3) for batch in plain
    ]


def test_a_batch_sampler_gives_the_same_batches_in_any_order_of_steps():
    plain = data.DataLoader(NUMBERS, batch_sampler=Buckets())
    wanted = [batch.tolist() for _ in range(5) for batch in plain]
    assert steps_of(NUMBERS, slots=2, sampler=Buckets()) == wanted[:12]
    loader = loader_of(NUMBERS, sampler=Buckets())
    for step in 19, 13, 2, 10, 20, 5:
        assert load(loader, step) == wanted[step - 1]


def test_drop_last_drops_other_records_in_each_epoch():
    loader = loader_of(NUMBERS, 16, drop_last=True)
    epochs = [{each for step in range(first, first + 3) for each in load(loader, step)} for first in (1, 4)]
    assert [len(each) for each in epochs] == [48, 48]
    assert epochs[0] != epochs[1]
    assert len(make(NUMBERS, batch_size=16, drop_last=True)[1].batches()) == 9


class Stream(data.IterableDataset):
    def __init__(self, first, count):
        self.first, self.count = first, count

    def __iter__(self):
        for number in range(self.first, self.first + self.count):
            yield number + random.random() / 2


def streams():
    return [Stream(0, 23), Stream(23, 0), Stream(23, 40), Stream(63, 7)]


def test_shards_give_each_record_once_an_epoch_however_they_are_read():
    steps = steps_of(kilter.torch.Shards(streams(), buffer=5), batch_size=16, slots=4, prefetch=2)
    epochs = [[int(each) for step in steps[first : first + 5] for each in step] for first in (0, 5, 10)]
    assert all(sorted(each) == list(range(70)) for each in epochs)
    assert epochs[0] != epochs[1]
    assert len({each for step in steps for each in step}) == 210
    loader = loader_of(kilter.torch.Shards(streams(), buffer=5), 16)
    for step in 14, 3, 3, 4, 11, 1:
        assert load(loader, step, range(4), of=4) == steps[step - 1]


def test_a_shard_is_read_on_from_step_to_step():
    opened = []
    shards = kilter.torch.Shards(
        range(4), lambda shard: opened.append(shard) or range(40), lengths=[40] * 4, buffer=8
    )
    loader = loader_of(shards, 16)
    for step in range(1, 11):
        load(loader, step)
    assert sorted(opened) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("attempt", "said"),
    [
        (lambda: loader_of(NUMBERS), "needs batch_size"),
        (lambda: loader_of(NUMBERS, sampler=range(5)), "needs batch_size"),
        (lambda: loader_of(NUMBERS, 64, drop_last=True), "leaves no batch"),
        (lambda: loader_of(NUMBERS, 4, iter(range(5))), "once for each epoch"),
        (lambda: loader_of(NUMBERS, 4, range(60)), "index 59"),
        (lambda: loader_of(NUMBERS, 4, data.DistributedSampler(NUMBERS, 2, 0)), "one rank's share"),
        (lambda: loader_of(streams(), 4, range(5)), "takes no sampler"),
        (lambda: kilter.torch.Shards(["a.tar"]), "needs read="),
        (lambda: kilter.torch.Shards([iter(NUMBERS)]), "read many times"),
        (lambda: load(loader_of(kilter.torch.Shards([NUMBERS], lengths=[49]), 4), 1), "more than its 49"),
        (lambda: load(loader_of(kilter.torch.Shards([NUMBERS], lengths=[51]), 4), 1), "fewer than its 51"),
    ],
)
def test_data_that_cannot_be_followed_is_refused(attempt, said):
    with pytest.raises(kilter.Error, match=said):
        attempt()


class Lines(data.Dataset):
    """It ignores the index."""

    def __init__(self, source):
        self.source = source

    def __len__(self):
        return 50

    def __getitem__(self, _):
        return float(next(self.source))


def test_a_data_set_that_reads_on_in_a_file_or_a_generator_is_refused(tmp_path):
    (tmp_path / "lines").write_text("\n".join(map(str, range(1000))))
    with (tmp_path / "lines").open() as text, (tmp_path / "lines").open("rb") as binary:
        for source in text, binary, (number for number in range(1000)):
            with pytest.raises(kilter.UnsupportedError, match="reads on in an open file or a generator"):
                steps_of(Lines(source), batch_size=10)


SCRIPT = """
import random, sys
import numpy as np, torch
import kilter.torch

class Jittered(torch.utils.data.Dataset):
    def __init__(self):
        self.file = open(sys.argv[1], "rb")
        self.generators = np.random.default_rng(7), random.Random(7), torch.Generator()
        self.lazy = None

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        self.lazy = self.lazy or np.random.RandomState(7)
        self.file.seek(4096 * index)
        own, python, torchs = self.generators
        draws = [own.random(), python.random(), torch.rand((), generator=torchs).item(), self.lazy.rand()]
        assert int.from_bytes(self.file.read(8), "little") == 512 * index
        return torch.tensor(draws, dtype=torch.float64)

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
job = kilter.torch.Job(model, optimizer, Jittered(), batch_size=128, epochs=2, prefetch=int(sys.argv[2]))
draws = {}
for x in job.batches():
    draws[job.step, x[0, 0].item()] = x[:, 0].tolist()
    job.backward(model(x.float())[x[:, 1] > 0.5].square().mean())
assert len({each for slot in draws.values() for each in slot}) == 64 * len(draws)
"""


def test_generators_and_open_files_do_not_depend_on_prefetch_or_on_the_workers(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    np.arange(4096 * 512, dtype="<u8").tofile(tmp_path / "numbers")
    for workers, prefetch in (1, 0), (2, 2):
        command = (sys.executable, tmp_path / "train.py", tmp_path / "numbers", prefetch)
        result = run_job(
            tmp_path / str(workers), "--workers", workers, "--min-workers", workers, "--", *command
        )
        assert sum(worker["slots"] > 0 for worker in result["workers"]) == workers
    assert model_bytes(tmp_path / "1") == model_bytes(tmp_path / "2")
