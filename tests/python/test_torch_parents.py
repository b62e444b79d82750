"""Jobs that go on from an earlier one."""

import copy
import json

import numpy as np
import pytest
import safetensors.torch as safetensors
import torch
from running import model_bytes, result
from torch import nn
from torch.utils.data import TensorDataset

import kilter
import kilter.torch

_DRAW = torch.Generator().manual_seed(0)
DATA = TensorDataset((200 * torch.rand(96, 2, generator=_DRAW) ** 2).long(), torch.rand(96, generator=_DRAW))


class Ranker(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.ids = kilter.torch.Embedding("ids", 3, admit_count=2, evict_steps=5)
        self.buckets = nn.Embedding(7, 3, sparse=True)
        self.body = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.head = nn.Linear(width, 1)

    def forward(self, keys):
        return self.head(self.body((self.ids(keys) + self.buckets(keys % 7)).flatten(1))).squeeze(1)


def train(out, epochs, model=None, lr=0.05, **options):
    model = model or Ranker()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    job = kilter.torch.Job(model, optimizer, DATA, batch_size=16, epochs=epochs, seed=3, out=out, **options)
    job.fit(lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]))
    return model


def loaded(path):
    model = Ranker()
    kilter.torch.load(model, path)
    return model


def tensors(folder):
    return safetensors.load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("parent"), 2)
    return folder


def test_two_epochs_and_two_more_are_four(parent, tmp_path):
    train(tmp_path / "whole", 4)
    train(tmp_path / "named", 2, start_from=parent)
    train(tmp_path / "loaded", 2, copy.deepcopy(loaded(parent)))
    train(tmp_path / "kept", 2, train(None, 2))
    for name in "named", "loaded", "kept":
        assert model_bytes(tmp_path / name) == model_bytes(tmp_path / "whole") != model_bytes(parent), name
    assert [each["path"] for each in result(tmp_path / "named")["lineage"]] == [str(parent)]


def test_what_a_script_changes_after_loading_is_kept(parent, tmp_path):
    model = loaded(parent / "model.safetensors")
    nn.init.constant_(model.head.bias, 7)
    model.extra = nn.Linear(2, 2)
    model.ids.evict_steps = 0
    train(tmp_path, 1, model, lr=1e-9)
    before, after = tensors(parent), tensors(tmp_path)
    assert after["head.bias"].item() == pytest.approx(7)
    for name in "head.weight", "buckets.weight":
        torch.testing.assert_close(after[name], before[name])
    rows = dict(zip(after["ids.keys"].tolist(), after["ids.rows"], strict=True))
    torch.testing.assert_close(
        torch.stack([rows[key] for key in before["ids.keys"].tolist()]), before["ids.rows"]
    )


def test_another_architecture_is_refused(parent, tmp_path):
    said = rf"{parent}, which has another architecture: 'body.0.weight' is F32 \[4, 6\] there"
    with pytest.raises(kilter.UsageError, match=said):
        train(tmp_path / "child", 1, Ranker(width=5), start_from=parent)
    assert not (tmp_path / "child").exists()


@pytest.mark.parametrize("kind", ["ftrl", "adam"])
def test_a_client_with_another_optimizer_keeps_the_weights_and_the_table(kind, tmp_path):
    def run(out, optimizer, gradient, **options):
        weights, keys = np.zeros(3, np.float32), [5, 9]
        with kilter.Client(4, batch_size=2, epochs=1, out=out, **options) as client:
            client.add_parameter("w", weights, optimizer)
            client.add_table("t", 2, optimizer)
            for _ in client.tasks():
                client.add_rows("t", keys, np.full((2, 2), gradient, np.float32))
                client.submit(0, {"w": np.full(3, gradient, np.float32)})
            return np.concatenate([weights, client.lookup("t", keys).ravel()])

    assert run(tmp_path / "a", kilter.Optimizer("sgd", lr=1), 1) == pytest.approx(-2)
    optimizer = kilter.Optimizer(kind, lr=0.01)
    moved = run(tmp_path / "b", optimizer, 1, start_from=tmp_path / "a")
    assert moved == pytest.approx(-2 + run(tmp_path / "c", optimizer, 1), abs=1e-5)
    assert json.loads((tmp_path / "b/spec.json").read_text())["parent"]["total_steps"] == 2
