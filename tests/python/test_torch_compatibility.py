"""Pretrained, quantised and compiled models, and schedules that touch 0, beside plain PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
safetensors = pytest.importorskip("safetensors.torch", reason="safetensors is not installed")

from torch import nn, optim  # noqa: E402
from torch.ao import quantization  # noqa: E402
from torch.optim import lr_scheduler as lr  # noqa: E402

import kilter.torch  # noqa: E402

ROWS = torch.utils.data.TensorDataset(torch.linspace(-1, 1, 64 * 4).view(64, 4).sin())
KEYS = torch.utils.data.TensorDataset(torch.arange(64 * 3).view(64, 3) * 7 % 20)


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.1)


def loss(model, batch):
    return (model(batch[0]) - 1).square().mean()


def assert_trains_as_in_torch(model, plain, dataset=ROWS, optimizer=sgd, scheduler=None, **settings):
    ours, theirs = optimizer(model), optimizer(plain)
    schedulers = [scheduler and scheduler(each) for each in (ours, theirs)]
    settings = {"batch_size": 16, "epochs": 4, "scheduler": schedulers[0]} | settings
    job, steps = kilter.torch.Job(model, ours, dataset, **settings), 0
    for batch in job.batches():
        job.backward(loss(model, batch))
        theirs.zero_grad()
        loss(plain, batch).backward()
        theirs.step()
        if scheduler:
            schedulers[1].step()
        steps += 1
    assert steps == 16
    torch.testing.assert_close(list(model.state_dict().values()), list(plain.state_dict().values()))


def test_misaligned_weights_train():
    """A safetensors file whose header has an odd length is mapped like this."""
    model = nn.Linear(4, 1)
    plain = copy.deepcopy(model)
    model.weight.data = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(1, 4)
    model.weight.data.copy_(plain.weight)
    assert model.weight.data_ptr() % 4
    assert_trains_as_in_torch(model, plain)


class Expanded(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        torch.manual_seed(0)
        self.reset_parameters()
        self.register_buffer("fixed", torch.arange(4.0).expand(16, 4))
        self.register_buffer("moving", torch.zeros(1).expand(4))

    def forward(self, x):
        self.moving = self.moving / 2 + x[0]
        return super().forward(x) + self.fixed + self.moving


def test_expanded_buffers_train():
    assert_trains_as_in_torch(Expanded(), Expanded())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fake_quantisation_observes_as_in_torch():
    model = nn.Sequential(quantization.FakeQuantize(), nn.Linear(4, 1))
    plain = copy.deepcopy(model)
    assert_trains_as_in_torch(model, plain)
    torch.testing.assert_close(model[0].state_dict(), plain[0].state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_observer_that_resizes_its_buffers_needs_a_first_call():
    def build():
        observer = quantization.MovingAveragePerChannelMinMaxObserver
        return nn.Sequential(quantization.FakeQuantize(observer, ch_axis=1), nn.Linear(4, 1))

    with pytest.raises(kilter.UnsupportedError, match="call the model once before making the job"):
        assert_trains_as_in_torch(build(), build())
    model = build()
    model(ROWS.tensors[0])
    assert_trains_as_in_torch(model, copy.deepcopy(model))


def cyclic(optimizer):
    return lr.CyclicLR(optimizer, 0.01, 0.05, step_size_up=3, base_momentum=0)


def nesterov(model):
    return optim.SGD(model.parameters(), momentum=0.9, nesterov=True)


def rising_momentum(optimizer):
    return lr.CyclicLR(optimizer, 0.01, 0.05, step_size_up=3, base_momentum=0.5, max_momentum=0)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (sgd, cyclic),
        (nesterov, cyclic),
        (lambda model: optim.RMSprop(model.parameters()), cyclic),
        (sgd, rising_momentum),
    ],
    ids=["SGD", "Nesterov", "RMSprop", "from 0"],
)
def test_a_momentum_may_touch_zero(optimizer, scheduler):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    assert_trains_as_in_torch(model, copy.deepcopy(model), optimizer=optimizer, scheduler=scheduler)


def test_a_rate_that_rounding_takes_below_zero_is_zero():
    def last_rate(iterations):
        scheduler = lr.LinearLR(optimizer := sgd(model), 0.3, 0, iterations)
        for _ in range(iterations):
            optimizer.step()
            scheduler.step()
        return scheduler.get_last_lr()[0]

    model = nn.Linear(4, 1)
    iterations = next(count for count in range(2, 15) if last_rate(count) < 0)
    assert_trains_as_in_torch(
        model, copy.deepcopy(model), scheduler=lambda optimizer: lr.LinearLR(optimizer, 0.3, 0, iterations)
    )


class CosineLRScheduler:
    """It has the interface of timm's schedulers."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def step(self, epoch, metric=None):
        pass


def test_a_scheduler_that_must_be_told_the_epoch_is_refused_by_name():
    with pytest.raises(kilter.UnsupportedError, match="the scheduler CosineLRScheduler is not supported"):
        assert_trains_as_in_torch(nn.Linear(4, 1), nn.Linear(4, 1), scheduler=CosineLRScheduler)


def test_adagrad_takes_its_initial_accumulator_from_the_constructor_alone():
    def adagrad(model):
        groups = [{"params": [model.weight], "initial_accumulator_value": 5.0}, {"params": [model.bias]}]
        return optim.Adagrad(groups, lr=0.1, initial_accumulator_value=0.1)

    model = nn.Linear(4, 1)
    assert_trains_as_in_torch(model, copy.deepcopy(model), optimizer=adagrad)


def compiled(module):
    return torch.compile(module, backend="aot_eager")  # The default backend would need a C++ compiler.


@pytest.mark.parametrize("part", ["whole", "layer"])
def test_a_compiled_model_with_a_sparse_embedding_has_the_plain_keys(part, tmp_path):
    torch.compiler.reset()
    plain = nn.Sequential(nn.Embedding(20, 2, sparse=True), nn.Linear(2, 1))
    model = copy.deepcopy(plain)
    model = compiled(model) if part == "whole" else nn.Sequential(compiled(model[0]), model[1])
    model(KEYS.tensors[0][:16])  # A script may warm its model up before it makes the job.
    assert_trains_as_in_torch(model, plain, KEYS, out=tmp_path)
    torch.testing.assert_close(model(KEYS.tensors[0][:16]), plain(KEYS.tensors[0][:16]))
    torch.testing.assert_close(safetensors.load_file(tmp_path / "model.safetensors"), plain.state_dict())

    fresh = compiled(nn.Sequential(nn.Embedding(20, 2), nn.Linear(2, 1)))
    kilter.torch.load(fresh, tmp_path)
    torch.testing.assert_close(fresh._orig_mod.state_dict(), plain.state_dict())


def test_a_compiled_model_trains_kilters_table():
    def fit(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(kilter.torch.Embedding("t", 2), nn.Linear(2, 1))
        kilter.torch.Job(wrapped := wrap(model), sgd(model), KEYS, batch_size=16, epochs=2).fit(loss)
        return wrapped(KEYS.tensors[0])

    torch.compiler.reset()
    torch.testing.assert_close(fit(compiled), fit(lambda model: model))


def test_a_folder_whose_names_have_the_wrappers_still_opens(tmp_path, monkeypatch):
    def fit():
        model = compiled(nn.Linear(4, 1))
        job = kilter.torch.Job(model, sgd(model), ROWS, batch_size=16, epochs=1, out=tmp_path)
        job.fit(lambda model, _: model.bias.sum())
        return model.state_dict()

    with monkeypatch.context() as patch:
        patch.setattr(kilter.torch._batches, "has_wrapped_names", lambda _: True, raising=False)
        first = fit()
    torch.testing.assert_close(safetensors.load_file(tmp_path / "model.safetensors"), dict(first))
    torch.testing.assert_close(fit(), first)
    kilter.torch.load(loaded := compiled(nn.Linear(4, 1)), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), first)


def test_a_folder_with_a_groups_own_accumulator_still_resumes(tmp_path):
    def fit(out, default, leave_at=None):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        group = {"params": model.parameters(), "initial_accumulator_value": 0.5}
        optimizer = optim.Adagrad([group], lr=0.1, initial_accumulator_value=default)
        job = kilter.torch.Job(model, optimizer, ROWS, batch_size=16, epochs=2, out=out)
        for batch in job.batches():
            if job.step == leave_at:
                break
            job.backward(loss(model, batch))
        return model.weight

    fit(tmp_path, 0.5, leave_at=4)  # This stores what Kilter 0.1 did for any default.
    wanted = fit(None, 0.5)
    assert torch.equal(fit(tmp_path, 0), wanted)
    assert torch.equal(fit(tmp_path, 0), wanted)
    assert not torch.equal(fit(None, 0), wanted)


def test_a_worker_takes_its_final_tables_without_verifying_the_model_again(monkeypatch):
    monkeypatch.setattr(kilter._library.lib, "kl_model_open", lambda *_: pytest.fail("it read all the model"))
    model = nn.Sequential(kilter.torch.Embedding("t", 2), nn.Linear(2, 1))
    kilter.torch.Job(model, sgd(model), KEYS, batch_size=16, epochs=1).fit(loss)
    assert model.state_dict()["0.keys"].tolist() == list(range(20))
