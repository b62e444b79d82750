"""Models on a GPU."""

import subprocess
import sys

import pytest
from running import KILTER, TIMEOUT, kill, model_bytes, result, run, started, until

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

import real_model  # noqa: E402
from stepping import RECORDS, Script  # noqa: E402
from torch import nn  # noqa: E402

import kilter.torch  # noqa: E402


def test_three_workers_and_kills_give_the_bytes_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_DEVICE", "cuda")
    run(sys.executable, real_model.__file__, cwd=tmp_path)
    out, gate = tmp_path / "wild", tmp_path / "gate"
    command = [KILTER, "run", "--out", out, "--workers=3", "--", sys.executable, real_model.__file__, gate]
    with started(*command, stdout=subprocess.DEVNULL) as job:
        for workers, role in enumerate(("worker", "pserver", "master"), 3):
            until(lambda: len(list(tmp_path.glob("gate-*"))) >= min(workers, 4))  # noqa: B023
            kill(out, role)
        gate.touch()
        assert job.wait(TIMEOUT) == 0
    assert sum(worker["slots"] > 0 for worker in result(out)["workers"]) >= 3
    assert {each["role"] for each in result(out)["recoveries"]} >= {"worker", "master"}
    assert model_bytes(out) == model_bytes(tmp_path / "job")


def test_the_weights_are_close_to_those_on_the_cpu(monkeypatch):
    states = []
    for device in "cpu", "cuda":
        monkeypatch.setenv("MODEL_DEVICE", device)
        model, job = real_model.make(dropout=0.0, lr=0.002)
        first = model.classes.weight.detach().cpu().clone()
        real_model.train(model, job)
        assert model.head.weight.device.type == device
        assert (model.classes.weight.cpu() - first).abs().max() > 0.03
        states.append({name: value.cpu().double() for name, value in model.state_dict().items()})
    for state in states:  # batch norm cancels this bias, so Adam moves it by rounding errors alone
        del state["body.0.bias"], state["body.1.running_mean"]
    torch.testing.assert_close(*states, atol=1e-3, rtol=0)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_convolution_under_autocast_on_data_that_is_on_the_gpu(prefetch, tmp_path):
    torch.manual_seed(0)
    labels = torch.arange(512, device="cuda") % 4
    images = torch.randn(512, 1, 8, 8, device="cuda") + labels.view(-1, 1, 1, 1)
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
    model = nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last)
    optimizer, data = (
        torch.optim.Adam(model.parameters(), 0.01),
        torch.utils.data.TensorDataset(images, labels),
    )
    job = kilter.torch.Job(model, optimizer, data, batch_size=128, epochs=20, prefetch=prefetch, out=tmp_path)
    for x, y in job.batches():
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x), y)
        job.backward(loss)
    scores = model.eval()(images)
    assert (scores.argmax(1) == labels).float().mean() > 0.95
    nn.init.zeros_(model[-1].weight)
    kilter.torch.load(model, tmp_path)
    assert torch.equal(model(images), scores)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steps_end_as_in_plain_pytorch_though_the_server_is_killed(dtype, tmp_path):
    """The weights, Adam's moments and the average go to a snapshot, and come back from it to the GPU."""
    seen, victims = [], {9: "pserver"}

    def strike(step):
        seen.append(step)
        if step.number in victims:
            kill(tmp_path, victims.pop(step.number))

    script, plain = (Script(torch.optim.Adam, dtype, device="cuda") for _ in range(2))
    script.train(4, strike, out=tmp_path, slots=1, sampler=torch.utils.data.SequentialSampler(range(RECORDS)))
    assert any(step.is_void for step in seen)
    assert all(state["exp_avg"].is_cuda for state in script.optimizer.state.values())
    assert script.outcome() == plain.train_plainly(4).outcome()
