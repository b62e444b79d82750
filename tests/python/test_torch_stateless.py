"""job.batches() refuses a loop that it would train wrongly, and goes on past a bad slot."""

import copy
import math

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch import nn, optim  # noqa: E402
from torch.optim import lr_scheduler as lr  # noqa: E402

import kilter.torch  # noqa: E402

X = torch.linspace(-1, 1, 64 * 4).view(64, 4).sin()
ROWS = torch.utils.data.TensorDataset(X)


def make(model, optimizer=None, dataset=ROWS, **settings):
    optimizer = optimizer or optim.SGD(model.parameters(), lr=0.1)
    return kilter.torch.Job(model, optimizer, dataset, **{"batch_size": 16, "epochs": 3} | settings)


def loss(model, batch):
    return (model(batch[0]) - 1).square().mean()


def refused(said):
    return pytest.raises(kilter.UsageError, match=rf"{said}.*job\.steps\(\)")


def test_an_averaged_model_is_refused():
    model = nn.Linear(4, 1)
    average, job = optim.swa_utils.AveragedModel(model), make(model)
    with refused("updates a AveragedModel"):
        for batch in job.batches():
            job.backward(loss(model, batch))
            average.update_parameters(model)


def test_an_average_by_hand_is_refused():
    model = nn.Linear(4, 1)
    shadow, job = {name: each.detach().clone() for name, each in model.named_parameters()}, make(model)
    with refused("updates a dict of weights"):
        for batch in job.batches():
            job.backward(loss(model, batch))
            for name, each in model.named_parameters():
                shadow[name] = 0.9 * shadow[name] + 0.1 * each.detach()


def test_keeping_the_best_is_refused_in_an_evaluation_and_in_the_loop():
    model, lowest = nn.Linear(4, 1), math.inf

    def evaluate(model):
        nonlocal lowest
        lowest = min(lowest, loss(model, [X]).item())

    with refused("best figure so far in 'lowest'"):
        make(model, evaluate=evaluate).fit(loss)
    job, notes = make(model), {"best": 100.0}
    with refused("best figure so far in 'best'"):
        for batch in job.batches():
            job.backward(loss(model, batch))
            notes["best"] = min(notes["best"], loss(model, [X]).item())


@pytest.mark.parametrize("width", [1, 20_000])
def test_a_clamp_through_data_is_refused_even_if_it_bites_late(width):
    model = nn.Linear(4, width)
    job = make(model)
    with refused("'bias' was changed by the script"):
        for batch in job.batches():
            job.backward(loss(model, batch))
            model.bias.data.clamp_(max=10 if job.step < 7 else -1)


def test_a_change_that_the_loop_takes_back_is_not_refused():
    model = nn.Linear(4, 1)
    job, first = make(model), loss(model, [X]).item()
    for batch in job.batches():
        saved = model.weight.data.clone()
        model.weight.data.add_(0.01)
        job.backward(loss(model, batch))
        model.weight.data.copy_(saved)
    assert loss(model, [X]).item() < first


def test_a_gan_is_refused_unless_each_loss_names_its_optimizer():
    def losses(model):
        fake = model["generator"](X)
        return model["critic"](fake.detach()).mean() - model["critic"](X).mean(), -model["critic"](
            fake
        ).mean()

    def train(names_optimizers):
        optimizers = [optim.SGD(model[name].parameters(), lr=1) for name in ("critic", "generator")]
        job = make(model, optimizers, batch_size=64, epochs=1)
        for _ in job.batches():
            for each, optimizer in zip(losses(model), optimizers, strict=True):
                job.backward(each, optimizer=optimizer if names_optimizers else None)

    model = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    with refused("a second loss reaches an optimizer"):
        train(False)
    plain = copy.deepcopy(model)
    train(True)
    for each, name in zip(losses(plain), ("critic", "generator"), strict=True):
        [gradient] = torch.autograd.grad(each, plain[name].weight)
        torch.testing.assert_close(model[name].weight, plain[name].weight - gradient)


def test_a_critic_that_trains_outside_the_job_is_refused():
    model, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    job, optimizer = make(model), optim.SGD(critic.parameters(), lr=0.1)
    with refused("trains a Linear that the loss depends on"):
        for (x,) in job.batches():
            job.backward(critic(model(x)).mean())
            optimizer.step()


def test_a_loop_over_epochs_is_refused():
    model = nn.Linear(4, 1)
    job = make(model, epochs=1)
    with refused("goes through all the epochs"):
        for _ in range(2):
            for batch in job.batches():
                job.backward(loss(model, batch))


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: lr.StepLR(optimizer, 2, 0.1),
        lambda optimizer: lr.MultiStepLR(optimizer, [3, 4]),
        lambda optimizer: lr.CosineAnnealingLR(optimizer, 5),
        lambda optimizer: lr.ExponentialLR(optimizer, 0.9),
        lambda optimizer: lr.LinearLR(optimizer, 1, 0, 5),
    ],
)
def test_a_schedule_for_epochs_must_say_so(scheduler):
    def job(**settings):
        model = nn.Linear(4, 1)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        return make(model, optimizer, scheduler=scheduler(optimizer), batch_size=1, epochs=5, **settings)

    with refused("looks meant for epochs"):
        next(job().batches())
    for interval in "step", "epoch":
        assert len(job(scheduler_interval=interval).batches()) == 320


def test_a_scheduler_that_is_not_passed_is_refused():
    model = nn.Linear(4, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    lr.LambdaLR(optimizer, lambda step: step / 10)
    with refused("nothing would step it"):
        next(make(model, optimizer).batches())


def test_a_table_under_a_plain_optimizer_is_refused():
    model = nn.Sequential(kilter.torch.Embedding("items", 4), nn.Linear(4, 1))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    model(torch.arange(3)).sum().backward()
    with pytest.raises(kilter.UnsupportedError, match="only a Job can train the table 'items'"):
        optimizer.step()
    model[0].requires_grad_(False)
    optimizer.step()


class Flaky(torch.utils.data.Dataset):
    def __init__(self):
        self.failures = []

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if self.failures:
            raise self.failures.pop()
        return X[index], index


def test_a_failed_read_is_tried_again_and_a_skipped_slot_does_not_count():
    model, dataset = nn.Linear(4, 1), Flaky()
    plain = copy.deepcopy(model)
    job = make(
        model, dataset=dataset, batch_size=64, slots=4, epochs=1, sampler=range(64), evaluate=lambda _: 0
    )
    for batch in job.batches():
        if batch[1][0] == 0:
            dataset.failures.append(OSError("Stale file handle"))
            continue
        job.backward(loss(model, batch))
    assert not dataset.failures
    wanted = loss(plain, [X[16:]])
    wanted.backward()
    torch.testing.assert_close(model.weight, plain.weight - 0.1 * plain.weight.grad)
    assert job.history[0]["loss"] == pytest.approx(wanted.item())
