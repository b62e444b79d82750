"""A step of several slots has the gradient and the loss of its whole batch, or its loss is refused."""

import copy
import math

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch import nn, optim  # noqa: E402
from torch.nn import functional  # noqa: E402

import kilter.torch  # noqa: E402
from kilter.torch._losses import SlotLoss  # noqa: E402

RECORDS, TOKENS, CLASSES, SLOTS = 44, 7, 3, 8  # The slots have 6 or 5 records.
RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(RECORDS, TOKENS, 4, generator=RANDOM)
Y = torch.randint(CLASSES, (RECORDS, TOKENS), generator=RANDOM)
Y[torch.arange(TOKENS) > torch.randint(TOKENS, (RECORDS, 1), generator=RANDOM)] = -100
Y[6:12] = -100  # The second slot has no label.
CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 7.0])


def entropy(scores, y, **options):
    return functional.cross_entropy(scores.flatten(0, 1), y.flatten(), **options)


def errors(scores, y):
    return (scores.sum(2) - y.clamp(min=0)).square()


def two_means(scores, y):
    return torch.stack([errors(scores, y).mean(), scores[:, 0].abs().mean()])


def penalty(model):
    return 0.01 * sum((each - 0.5).square().sum() for each in model.parameters())


LOSSES = {
    "padded": lambda _, s, y: entropy(s, y),
    "padded, in two dimensions": lambda _, s, y: functional.cross_entropy(s.transpose(1, 2), y),
    "class weights": lambda _, s, y: entropy(s, y, weight=CLASS_WEIGHTS),
    "smoothed": lambda _, s, y: entropy(s, y, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "summed": lambda _, s, y: entropy(s, y, reduction="sum"),
    "summed and smoothed": lambda _, s, y: entropy(s, y, reduction="sum", label_smoothing=0.1),
    "half a sum": lambda _, s, y: errors(s, y).sum() / 2,
    "padded, with a penalty": lambda m, s, y: entropy(s, y) / 4 + penalty(m),
    "sum over its labels": lambda _, s, y: entropy(s, y, reduction="sum") / (y >= 0).sum(),
    "masked": lambda _, s, y: (errors(s, y) * (y >= 0)).sum() / (y >= 0).sum(),
    "selected": lambda _, s, y: errors(s, y)[y >= 0].mean(),
    "selected, by a loss": lambda _, s, y: functional.mse_loss(s[y >= 0], s[y >= 0].detach() - 1),
    "sum over its records": lambda _, s, y: (errors(s, y).sum() + s.abs().sum()) / len(y),
    "sum of means": lambda _, s, y: errors(s, y).mean(0).sum(),
    "two means": lambda _, s, y: two_means(s, y).sum(),
    "weighed means": lambda m, s, y: (two_means(s, y) * m.bias[:2].softmax(0)).sum(),
    "means with learned variances": lambda m, s, y: (two_means(s, y) / m.bias[:2].exp() + m.bias[:2]).mean(),
    "a hundredth of a sum": lambda _, s, y: 0.01 * errors(s, y).sum(),
    "record by record": lambda _, s, y: sum(each.norm() for each in s) / len(y),
    "soft targets": lambda _, s, y: functional.cross_entropy(s.flatten(0, 1), s.flatten(0, 1).detach().exp()),
    "batchmean": lambda _, s, y: functional.kl_div(s, s.detach().abs(), reduction="batchmean"),
}


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, CLASSES)


def whole_batch(loss):
    model = linear()
    value = loss(model, model(X), Y)
    value.backward()
    return value.item(), model.weight.grad


def weighed_slots(loss, **options):
    """What the job makes of the weights that each slot's loss is given."""
    model, slot, results = linear(), SlotLoss(), []
    for x, y in zip(X.tensor_split(SLOTS), Y.tensor_split(SLOTS), strict=True):
        model.zero_grad()
        slot.begin((x, y), len(x), is_whole_batch=False)
        slot.backward(loss(model, model(x), y), **options)
        results += [(slot.weight, slot.value, model.weight.grad)] if slot.weight else []
    total = 1 if results[0][0] == "sum" else sum(each[0] for each in results)
    shares = [1 if weight == "sum" else weight / total for weight, _, _ in results]
    return tuple(
        sum(share * each[part] for share, each in zip(shares, results, strict=True)) for part in (1, 2)
    )


@pytest.mark.parametrize("name", LOSSES)
def test_a_slots_weight_is_read_from_its_loss(name):
    torch.testing.assert_close(weighed_slots(LOSSES[name]), whole_batch(LOSSES[name]), rtol=1e-5, atol=1e-5)


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda _, value: value.clone())
    backward = staticmethod(lambda _, gradient: gradient)


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        (lambda _, s, y: errors(s, y).mean().sqrt(), "result of sqrt"),
        (lambda _, s, y: s.abs().sum() / s.square().sum(), "result of div"),
        (lambda _, s, y: errors(s, y).sum() / 1000, "divided by 1000"),
        (lambda _, s, y: (errors(s, y) * (y >= 0)).sum() * (1 / (y >= 0).sum().clamp(min=1)), "times 1/"),
        (lambda _, s, y: errors(s, y).mean() + s.square().sum(), "adds a sum over records to a mean"),
        (lambda m, s, y: errors(s, y).sum() + penalty(m), "adds a penalty"),
        (lambda _, s, y: entropy(s, y) + s.square().mean(), "counts vary apart"),
        (lambda _, s, y: (s[:, 0].T @ s[:, 1]).square().sum(), r"a sum over the shape \[3, 3\]"),
        (lambda _, s, y: Opaque.apply(entropy(s, y)), "labels of -100"),
    ],
)
def test_a_loss_that_cannot_be_weighed_is_refused(loss, said):
    with pytest.raises(kilter.UnsupportedError, match=f"{said}.*weight="):
        weighed_slots(loss)
    weighed_slots(loss, weight=1)


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, "mean", torch.ones(2)])
def test_a_weight_that_is_no_count_is_refused(weight):
    with pytest.raises(kilter.UsageError, match="weight must be"):
        weighed_slots(LOSSES["padded"], weight=weight)


def one_step(model, optimizer=None, **settings):
    optimizer = optimizer or optim.SGD(model.parameters(), lr=1)
    dataset = torch.utils.data.TensorDataset(X, Y)
    settings = {"batch_size": RECORDS, "epochs": 1, "slots": SLOTS, "sampler": range(RECORDS)} | settings
    return kilter.torch.Job(model, optimizer, dataset, **settings)


@pytest.mark.parametrize(("name", "clip_norm"), [("smoothed", None), ("summed", None), ("padded", 0.01)])
def test_the_servers_apply_the_whole_batchs_gradient(name, clip_norm):
    model = linear()
    plain, job = copy.deepcopy(model), one_step(model, clip_norm=clip_norm, evaluate=lambda _: 0)
    job.fit(lambda _, batch: LOSSES[name](model, model(batch[0]), batch[1]))
    loss = LOSSES[name](plain, plain(X), Y)
    loss.backward()
    nn.utils.clip_grad_norm_(plain.parameters(), clip_norm or math.inf)
    torch.testing.assert_close(plain.weight - model.weight, plain.weight.grad, rtol=1e-5, atol=1e-6)
    assert job.history[0]["loss"] == pytest.approx(loss.item(), rel=1e-6)


@pytest.mark.parametrize("name", ["padded", "class weights", "summed", "masked"])
def test_the_scripts_update_finds_the_whole_batchs_gradient(name):
    model = linear()
    optimizer = optim.SGD(model.parameters(), lr=1)
    job, found = one_step(model, optimizer), None
    for step in job.steps():
        for x, y in step:
            job.backward(LOSSES[name](model, model(x), y))
        found = step.loss, model.weight.grad.clone()
        optimizer.step()
    torch.testing.assert_close(found, whole_batch(LOSSES[name]), rtol=1e-5, atol=1e-5)


def test_a_given_weight_reaches_tables_and_one_slot_needs_none():
    def train(slots):
        torch.manual_seed(0)
        model = nn.Embedding(CLASSES, 2, sparse=True)
        job = one_step(model, slots=slots)
        for _, y in job.batches():
            labels = int((y >= 0).sum())
            loss = Opaque.apply((model(y.clamp(min=0)).square().sum(2) * (y >= 0)).sum() / labels)
            job.backward(loss, weight=labels if slots > 1 else None)
        return model.weight

    torch.testing.assert_close(train(SLOTS), train(1), rtol=1e-5, atol=1e-6)


def test_slots_that_disagree_on_a_sum_fail_the_job():
    model = linear()
    job = one_step(model)
    with pytest.raises(kilter.Error, match="a sum in some slots and a mean in others"):
        for x, _ in job.batches():
            job.backward(model(x).mean(), weight="sum" if len(x) == 6 else 5)
