"""A worker with other records or another gradient is refused, and one that differs harmlessly is not."""

import itertools
import json
import multiprocessing
import os
import random
import socket
import sys
import time
import uuid

import numpy as np
import pytest
from running import KILTER, TIMEOUT, model_bytes, run, started, until

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch import nn, optim  # noqa: E402

import kilter.torch  # noqa: E402

FORK = multiprocessing.get_context("fork")  # A new interpreter would take seconds to import PyTorch.
X = torch.linspace(-1, 1, 256 * 4).view(256, 4).sin()
NAMES = ["ash", "birch", "cedar", "elm"]


class Records(torch.utils.data.Dataset):
    def __init__(self, make):
        self.make, self.loads = make, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.loads += 1
        return self.make(index)


def train(dataset, out, **settings):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    settings = {"batch_size": 128, "epochs": 1, "out": out} | settings
    job = kilter.torch.Job(model, optim.SGD(model.parameters()), dataset, **settings)
    job.fit(lambda model, _: model.bias.sum())


@pytest.mark.parametrize(
    ("first", "second", "field", "collate_fn"),
    [
        (lambda i: (X[i], X[i].sum()), lambda i: (X[i], -X[i].sum()), r"batch\[1\]", None),
        (lambda i: {"y": i % 4}, lambda i: {"y": (i + 1) % 4}, r"batch\['y'\]", None),
        (lambda i: (X[i], 0), lambda i: (X[i], 1), r"batch\[1\]", None),
        (lambda i: (X[i], NAMES[i % 4]), lambda i: (X[i], NAMES[i % 3]), r"batch\[1\]\[:\]", None),
        (lambda i: X[i] + torch.rand(4), lambda i: X[i] + 2 * torch.rand(4), "batch", None),
        (lambda i: (X[i], i % 2), lambda i: (X[i], 1 - i % 2), r"batch\[:\]\[1\]", list),
    ],
    ids=["negated", "renumbered", "rare labels", "texts", "augmented", "not collated"],
)
def test_other_records_in_an_old_folder_are_refused(first, second, field, collate_fn, tmp_path):
    train(Records(first), tmp_path, collate_fn=collate_fn)
    with pytest.raises(kilter.ConflictError, match=f"the dataset's {field} differs from the job's"):
        train(Records(second), tmp_path, collate_fn=collate_fn)


@pytest.mark.parametrize(
    "make",
    [
        lambda _, y: str(y),
        lambda _, y: f"LABEL_{y}",
        lambda i, y: f"U{i + y}",
        lambda _, y: ["sport/tennis", "news/tennis"][y],
        lambda i, y: f"{['good', 'awful'][y]} film number {i}.<br />I give it {i % 10}/10",
        lambda _, y: f"{uuid.uuid4()} is of class {y}",
        lambda i, y: 1_700_000_000 + i + y,
        lambda _, y: 1.7e9 + 1e8 * y,
        lambda i, y: torch.tensor(i * 100 + y, dtype=torch.int16),
        lambda i, y: (X[i] * (1 + y)).to_sparse(),
    ],
    ids=["digit", "numbered", "id", "slash", "review", "uuid", "large id", "price", "int16", "sparse"],
)
def test_a_change_to_every_record_is_refused(make, tmp_path):
    for _ in range(2):
        train(Records(lambda i: {"y": make(i, i % 2)}), tmp_path, collate_fn=list)
    with pytest.raises(kilter.ConflictError, match=r"the dataset's batch\[:\]\['y'\]\S* differs"):
        train(Records(lambda i: {"y": make(i, 1 - i % 2)}), tmp_path, collate_fn=list)


def test_a_renamed_key_is_refused(tmp_path):
    train(Records(lambda i: {"x": X[i], "y": i % 2}), tmp_path)
    with pytest.raises(kilter.ConflictError, match="the dataset's keys differs"):
        train(Records(lambda i: {"x": X[i], "label": 1 - i % 2}), tmp_path)


def test_negated_labels_in_tensors_are_refused_and_the_same_ones_train_nothing(tmp_path, caplog):
    train(torch.utils.data.TensorDataset(X, X.sum(1)), tmp_path)
    with pytest.raises(kilter.ConflictError, match=r"the dataset's batch\[1\] differs"):
        train(torch.utils.data.TensorDataset(X, -X.sum(1)), tmp_path)
    assert "nothing is trained" not in caplog.text
    train(torch.utils.data.TensorDataset(X, X.sum(1)), tmp_path)
    assert "nothing is trained" in caplog.text


def harmless(host):
    """The same records as another host would make them."""
    own, counter = np.random.default_rng(), itertools.count(host)
    coin, born = random.Random(host), time.time() + 1e8 * host
    run_id, day = uuid.uuid4(), time.localtime(time.time() - 60 * host)

    def make(i):
        return {
            "x": X[i] * (1 + 1e-6 * host),
            "gaps": torch.tensor([i, float("nan"), float("inf")]),
            "image": (torch.arange(600) * i % 200 + host * (torch.arange(600) % 3 == 0)).to(torch.uint8),
            "augmented": X[i] + torch.rand(4) + np.random.rand() + random.random(),
            "own": own.normal(),
            "seldom": i + (coin.random() < 0.02) * 100,
            "count": next(counter),
            "path": f"/mnt/{NAMES[host]}/{i}.png",
            "host": NAMES[host],
            "pid": 1000 + host,
            "address": torch.tensor([10, 0, 0, 5 + host]),
            "time": born + i,
            "now": time.time(),
            "milliseconds": int(1000 * (time.time() // 60 * 60 - host)) + i,
            "stamp": f"record {i} of {time.asctime(day)}",
            "run": f"{time.strftime('%Y%m%d-%H%M%S', day)}-{i}",
            "uuid": str(uuid.uuid5(run_id, str(i))),
            "token": uuid.uuid5(run_id, str(i)).hex[:8],
            "scratch": f"/tmp/{NAMES[host]}/{i}-{host}.npy",
            "relative": f"{NAMES[host]}/{i}.png",
            "origin": f"{socket.gethostname()}:{host}:{i}",
            "reader": f"{os.getpid()}:{host}:{i}",
        }

    def collate(records):
        return torch.utils.data.default_collate(records), object(), {host, "a"}, None, {host: b"bytes"}

    return {"dataset": Records(make), "collate_fn": collate}


def test_what_differs_harmlessly_is_not_refused(tmp_path):
    for host in range(4):
        train(out=tmp_path, **harmless(host))
    compared = json.loads((tmp_path / "spec.json").read_bytes())["fingerprints"]
    fields = ["augmented", "gaps", "image", "own", "path", "relative", "seldom", "x"]
    names = [f"the dataset's batch[0]['{field}']" for field in fields]
    assert [name.removesuffix("[:]") for name in compared] == [*names, "the list of the dataset's keys"]


def test_the_check_loads_few_records_and_leaves_the_generators_as_they_were(tmp_path):
    own, drawn = np.random.default_rng(5), []
    dataset = Records(lambda _: drawn.append(own.random()) or torch.rand(4))
    train(dataset, tmp_path)
    assert dataset.loads == len(X) + 64
    assert len(set(drawn[64:])) == len(X)
    assert own.bit_generator.state == np.random.default_rng(5).bit_generator.state

    train(dataset, tmp_path)  # The job is done, so only the check draws numbers.
    after = torch.rand(1)
    torch.manual_seed(0)
    nn.Linear(4, 1)
    assert after == torch.rand(1)


def test_an_interrupted_loop_resumes_though_it_has_changed_its_data_set():
    model, sizes, steps = nn.Linear(4, 1), [1], []
    dataset = Records(lambda i: X[i] * sizes[-1])
    job = kilter.torch.Job(model, optim.SGD(model.parameters()), dataset, batch_size=64, epochs=1)
    for last in 2, None:
        for x in job.batches():
            steps.append(job.step)
            sizes.append(job.step + 1)
            if job.step == last:
                break
            job.backward(model(x).mean())
    assert steps == [1, 2, 2, 3, 4]


def test_a_folder_without_fingerprints_opens(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(kilter.Client, "add_fingerprint", lambda *_, **__: None, raising=False)
        train(Records(X.__getitem__), tmp_path)
    spec, model = (tmp_path / "spec.json").read_text(), model_bytes(tmp_path)
    assert "fingerprints" not in spec
    (tmp_path / "result.json").unlink()  # The job goes on from its last checkpoint.
    train(Records(X.__getitem__), tmp_path)
    assert ((tmp_path / "spec.json").read_text(), model_bytes(tmp_path)) == (spec, model)


def join(out, order, answers):
    """Joins the job in `out`, with a loop that numbers the classes by `order`, and leaves it at step 2."""
    os.environ["KILTER_OUT"] = str(out)
    torch.manual_seed(0)
    model, coin = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 4)), np.random.default_rng()
    dataset = Records(lambda i: (X[i], NAMES[i % 4]))
    job = kilter.torch.Job(model, optim.SGD(model.parameters()), dataset, batch_size=64, epochs=50)
    try:
        for x, names in job.batches():
            assert model[0].num_batches_tracked == job.step - 1
            if job.step > 1:
                break
            labels = torch.tensor([order.index(name) for name in names])
            job.backward(nn.functional.cross_entropy(model(x if coin.random() < 0.5 else -x), labels))
            job.log(seen=1)
        answers.put("trained")
    except Exception as error:
        answers.put(repr(error))


def test_a_worker_whose_first_gradient_differs_is_refused(tmp_path):
    answers, said = FORK.Queue(), []
    with started(KILTER, "run", "--workers=0", "--quiet", "--out", tmp_path):
        for order in NAMES, NAMES[::-1], NAMES:
            worker = FORK.Process(target=join, args=(tmp_path, order, answers))
            worker.start()
            said.append(answers.get(timeout=TIMEOUT))
            worker.join()
    assert said[0] == said[2] == "trained"
    assert said[1].startswith("ConflictError")
    assert "the first gradient" in said[1]


def visit(out, leave_at, use_fit, answers):
    """Joins the job in `out`, and tells the steps for which its code ran, up to `leave_at`."""
    os.environ["KILTER_OUT"] = str(out)
    model, steps = nn.Linear(4, 1), []
    job = kilter.torch.Job(model, optim.SGD(model.parameters()), X, batch_size=64, epochs=50)

    def loss(model, x):
        steps.append(job.step)
        if job.step == leave_at:
            answers.put(steps)
            sys.exit()
        return model(x).mean()

    if use_fit:
        job.fit(loss)
    for x in job.batches():
        job.backward(loss(model, x))


def test_a_worker_that_joins_after_the_first_epoch_does_not_take_its_loop_back_there(tmp_path):
    answers, said = FORK.Queue(), []
    with started(KILTER, "run", "--workers=0", "--quiet", "--out", tmp_path):
        for leave_at, use_fit in (6, False), (7, False), (8, True):
            worker = FORK.Process(target=visit, args=(tmp_path, leave_at, use_fit, answers))
            worker.start()
            said.append(answers.get(timeout=TIMEOUT))
            worker.join()
            until(lambda: json.loads((tmp_path / "status.json").read_bytes())["step"] >= 5)
    assert said == [[1, 1, 1, 2, 3, 4, 5, 6], [6, 7], [1, 1, 7, 8]]


SET_VOCABULARY = """
import torch
import kilter.torch

NAMES = ["ash", "birch", "cedar", "elm", "fir", "larch", "oak", "pine"]
number = {name: i for i, name in enumerate(set(NAMES))}
data = [(torch.eye(8)[i % 8], number[NAMES[i % 8]]) for i in range(256)]
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
job = kilter.torch.Job(model, optimizer, data, batch_size=128, epochs=20, out="job")
job.fit(lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]))
print(model(torch.eye(8)).argmax(1).tolist() == [number[name] for name in NAMES])
"""


def test_classes_that_are_numbered_by_a_set_mean_the_same_in_the_next_run(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "train.py").write_text(SET_VOCABULARY)
    assert [run(sys.executable, "train.py", cwd=tmp_path).stdout for _ in range(2)] == ["True\n"] * 2
