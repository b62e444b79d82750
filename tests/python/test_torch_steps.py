"""job.steps() on one worker: it gives what plain PyTorch gives, or says why it cannot."""

import copy
import functools
import itertools
import random

import pytest
from running import kill, result

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from stepping import BATCH, RECORDS, Heavy, Script  # noqa: E402
from torch import nn, optim  # noqa: E402
from torch.utils import data  # noqa: E402

import kilter.torch  # noqa: E402
from kilter.torch._packing import to_bytes, unpack  # noqa: E402

IN_ORDER = {"slots": 1, "sampler": data.SequentialSampler(range(RECORDS))}
DENSE = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and kind not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
]


def same(left, right):
    return all(map(torch.equal, left.state_dict().values(), right.state_dict().values()))


def line(optimizer=optim.SGD, **settings):
    torch.manual_seed(0)
    inputs = torch.randn(RECORDS, 3)
    dataset, model = data.TensorDataset(inputs, inputs.sum(1, keepdim=True)), nn.Linear(3, 1)
    optimizer = optimizer(model.parameters(), lr=0.1)
    make = functools.partial(
        kilter.torch.Job, model, optimizer, dataset, batch_size=BATCH, **{"epochs": 2, **settings}
    )
    return model, optimizer, make


def backward(job, model, step):
    for x, y in step:
        job.backward(nn.functional.mse_loss(model(x), y))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, torch.float32) for kind in (*DENSE, Heavy)),
        (optim.NAdam, torch.bfloat16),
        (optim.Adam, torch.float64),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_every_optimizer_ends_as_in_plain_pytorch(kind, dtype):
    make = functools.partial(kind, lr=0.05)
    plain = Script(make, dtype).train_plainly(4)
    assert plain.optimizer.param_groups[0]["lr"] < 0.05
    assert Script(make, dtype).train(4, **IN_ORDER).outcome() == plain.outcome()


@pytest.mark.parametrize(("kind", "dtype"), [(Heavy, torch.float32), (optim.NAdam, torch.bfloat16)])
def test_a_lost_server_changes_no_bit(kind, dtype, tmp_path):
    """The worker finishes a void step, and then gets back the state of an earlier one."""
    seen, victims = [], {9: "pserver", 12: "pserver", 15: "master"}

    def strike(step):
        seen.append(step)
        if step.number in victims:
            kill(tmp_path, victims.pop(step.number))

    script = Script(kind, dtype).train(4, strike, out=tmp_path, **IN_ORDER)
    assert any(step.is_void for step in seen)
    assert len(seen) > 24
    assert script.outcome() == Script(kind, dtype).train_plainly(4).outcome()

    seen.clear()
    assert Script(kind, dtype).train(4, strike, out=tmp_path, **IN_ORDER).outcome() == script.outcome()
    assert not seen


def test_sparse_adam_ends_as_in_plain_pytorch():
    torch.manual_seed(0)
    dataset = data.TensorDataset(torch.randint(40, (RECORDS, 2)), torch.randint(2, (RECORDS, 1, 1)))
    model = nn.Embedding(40, 3, sparse=True)
    plain = copy.deepcopy(model)
    optimizer = optim.SparseAdam(plain.parameters(), lr=0.1)
    for keys, weights in data.DataLoader(dataset, BATCH):
        optimizer.zero_grad()
        (plain(keys) * weights).square().mean().backward()
        optimizer.step()

    optimizer = optim.SparseAdam(model.parameters(), lr=0.1)
    job = kilter.torch.Job(model, optimizer, dataset, batch_size=BATCH, epochs=1, **IN_ORDER)
    for step in job.steps():
        for keys, weights in step:
            job.backward((model(keys) * weights).square().mean())
        optimizer.step()
    assert same(model, plain)


def test_two_optimizers_alternate_on_one_batch():
    def make():
        torch.manual_seed(0)
        nets = nn.ModuleList([nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))])
        return nets, *(optim.Adam(net.parameters(), lr=0.05) for net in nets)

    def critic_loss(real, noise):
        return nn.functional.softplus(-nets[1](real)).mean() + forger_loss(noise, sign=1)

    def forger_loss(noise, sign=-1):
        return nn.functional.softplus(sign * nets[1](nets[0](noise))).mean()

    dataset = data.TensorDataset(torch.randn(RECORDS, 2) + 3, torch.randn(RECORDS, 2))
    nets, forger, critic = make()
    for number, (real, noise) in enumerate(data.DataLoader(dataset, BATCH), 1):
        critic.zero_grad()
        critic_loss(real, noise).backward()
        critic.step()
        if number % 3:
            forger.zero_grad()
            forger_loss(noise).backward()
            forger.step()

    plain = nets
    for slots in (1, 4):
        nets, forger, critic = make()
        settings = {**IN_ORDER, "slots": slots}
        job = kilter.torch.Job(nets, [forger, critic], dataset, batch_size=BATCH, epochs=1, **settings)
        for step in job.steps():
            for real, noise in step:
                job.backward(critic_loss(real, noise), optimizer=critic)
            assert nets[0].weight.grad is None
            critic.step()
            if step.number % 3:
                for _, noise in step:
                    job.backward(forger_loss(noise), optimizer=forger)
                forger.step()
        tolerance = 0 if slots == 1 else 1e-5
        torch.testing.assert_close(nets.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)


def test_a_schedule_of_epochs_and_a_scaler_end_as_in_plain_pytorch():
    def make():
        model, optimizer, make_job = line(epochs=4, **IN_ORDER)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**8, growth_interval=5)
        return model, optimizer, make_job, optim.lr_scheduler.StepLR(optimizer, 2, 0.1), scaler

    def loss(number, x, y):
        return scaler.scale(nn.functional.mse_loss(model(x), y) * (torch.inf if 8 <= number < 15 else 1))

    model, optimizer, make_job, scheduler, scaler = make()
    numbers = itertools.count(1)
    for _ in range(4):
        for x, y in data.DataLoader(make_job.args[2], BATCH):
            optimizer.zero_grad()
            loss(next(numbers), x, y).backward()
            scaler.step(optimizer)
            scaler.update()
        scheduler.step()

    plain, scale = model, scaler.get_scale()
    model, optimizer, make_job, scheduler, scaler = make()
    job = make_job(state=[scheduler, scaler])
    for step in job.steps():
        for x, y in step:
            job.backward(loss(step.number, x, y))
        assert step.number > 1 or 1 < step.loss < 10
        scaler.step(optimizer)
        scaler.update()
        if step.ends_epoch:
            scheduler.step()
    assert same(model, plain)
    assert scaler.get_scale() == scale < 2**8


def test_a_step_describes_itself_and_the_script_stops_the_job(tmp_path):
    model, optimizer, make_job = line(epochs=5, slots=4, out=tmp_path)
    job, seen, saved = make_job(), [], []
    assert len(job.steps()) == 30
    for step in job.steps():
        assert job.once(lambda at=step.number: {"at": (at, torch.ones(2))})["at"][0] == step.number
        losses = []
        for x, y in step:
            losses.append(nn.functional.mse_loss(model(x), y))
            job.backward(losses[-1])
            job.log(twice=2 * losses[-1])
        assert step.loss == pytest.approx(sum(losses).item() / 4)
        assert step.figures == {"twice": pytest.approx(2 * step.loss)}
        seen.append((step.number, step.epoch, step.ends_epoch))
        if step.number == 8:
            job.stop()
        optimizer.step()
        last = copy.deepcopy(model.state_dict())
    assert seen == [(n, (n - 1) // 6, n == 6) for n in range(1, 9)]
    assert (result(tmp_path)["steps"], result(tmp_path)["stopped_early"]) == (8, True)
    assert job.once(lambda: saved.append(1) or "saved") == "saved"
    assert saved == [1]

    loaded = nn.Linear(3, 1)
    kilter.torch.load(loaded, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), last, rtol=0, atol=0)


def test_the_best_model_and_its_state_are_kept():
    model, optimizer, make_job = line(epochs=None, max_steps=40, evaluate_every=3, monitor="loss", patience=2)
    notes, weights = {"step": 0}, {}
    job = make_job(state=[notes], evaluate=lambda _: {"loss": abs(notes["step"] - 9)})
    for step in job.steps():
        backward(job, model, step)
        optimizer.step()
        notes["step"], weights[step.number] = step.number, model.weight.tolist()
    assert (job.result["best_step"], job.result["steps"], notes["step"]) == (9, 15, 9)
    assert model.weight.tolist() == weights[9] != weights[15]


def test_a_child_goes_on_from_its_parents_weights_and_moments(tmp_path):
    def train(**settings):
        model, optimizer, make_job = line(optim.Adam, **settings)
        job = make_job()
        for step in job.steps():
            backward(job, model, step)
            optimizer.step()
        return model

    train(epochs=1, out=tmp_path)
    assert same(train(epochs=2, start_from=tmp_path), train(epochs=3))


def test_tables_train_as_in_batches_and_can_be_read_in_the_update():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(kilter.torch.Embedding("words", 4), nn.Flatten(), nn.Linear(8, 1))
        optimizer = optim.SGD(model.parameters(), lr=0.5)
        return model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    keys = torch.randint(1 << 40, (12,))[torch.randint(12, (RECORDS, 2))]
    dataset, settings = (
        data.TensorDataset(keys, keys[:, :1] % 2.0),
        {"batch_size": BATCH, "epochs": 2, "slots": 2},
    )
    stateless, optimizer, scheduler = make()
    job = kilter.torch.Job(
        stateless, optimizer, dataset, scheduler=scheduler, scheduler_interval="step", **settings
    )
    job.fit(lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]))

    model, optimizer, scheduler = make()
    job = kilter.torch.Job(model, optimizer, dataset, state=[scheduler], **settings)
    for step in job.steps():
        backward(job, model, step)
        optimizer.step()
        scheduler.step()
        seen = job.once(lambda: model(keys).detach())
        assert torch.equal(seen, model(keys))
    torch.testing.assert_close(model.state_dict(), stateless.state_dict())
    assert torch.equal(seen, model(keys))


def test_a_loop_that_was_left_resumes(tmp_path):
    def train(job, model, optimizer, last):
        for step in job.steps():
            backward(job, model, step)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
            if step.number == last:
                break

    model, optimizer, make_job = line(optim.Adam, out=tmp_path)
    job = make_job()
    train(job, model, optimizer, 3)
    train(job, model, optimizer, None)
    whole, optimizer, make_job = line(optim.Adam)
    train(make_job(), whole, optimizer, None)
    assert same(model, whole)


def forget_a_scheduler(model, optimizer, job):
    scheduler = optim.lr_scheduler.LinearLR(optimizer)
    for _ in job.steps():
        scheduler.step()


def forget_an_average(model, optimizer, job):
    ema = optim.swa_utils.AveragedModel(model)
    for _ in job.steps():
        ema.update_parameters(model)


def forget_an_own_average(model, optimizer, job):
    shadows = [each.detach().clone() for each in model.parameters()]
    for step in job.steps():
        backward(job, model, step)
        optimizer.step()
        shadows[0].data.lerp_(model.weight.data, 0.1)


def forget_the_best(model, optimizer, job):
    best = 1e9
    for step in job.steps():
        backward(job, model, step)
        if step.loss < best:
            best = step.loss
            job.once(model.state_dict)


def update_in_a_slot(model, optimizer, job):
    for step in job.steps():
        for x, _ in step:
            job.backward(model(x).mean())
            optimizer.step()


def clip_in_a_slot(model, optimizer, job):
    for step in job.steps():
        for x, _ in step:
            job.backward(model(x).mean())
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def accumulate(model, optimizer, job):
    for step in job.steps():
        backward(job, model, step)
        if step.number % 2 == 0:
            optimizer.step()


def accumulate_after_the_first(model, optimizer, job):
    for index, step in enumerate(job.steps()):
        backward(job, model, step)
        if index % 2 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def change_weights_once(model, optimizer, job):
    for _ in job.steps():
        job.once(lambda: model.weight.data.mul_(0.5))


def leave_the_slots(model, optimizer, job):
    for step in job.steps():
        next(iter(step))


def share_a_module(model, optimizer, job):
    for _ in job.steps():
        job.once(lambda: [model])


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (forget_a_scheduler, r"has a LinearLR.*state="),
        (forget_an_average, r"has an AveragedModel.*state="),
        (forget_an_own_average, r"updates a list of weights.*state="),
        (forget_the_best, r"carries 'best'.*dict"),
        (update_in_a_slot, r"optimizer.step\(\) must come after"),
        (clip_in_a_slot, "gradients were changed inside"),
        (accumulate, "raise batch_size"),
        (accumulate_after_the_first, "neither optimizer.step.*raise batch_size"),
        (change_weights_once, "the model was changed in job.once"),
        (leave_the_slots, "must run to its end"),
        (share_a_module, r"job.once\[0\] is a Linear"),
    ],
)
def test_a_loop_that_would_train_wrongly_is_refused(loop, words):
    model, optimizer, make_job = line()
    with pytest.raises(kilter.UsageError, match=words):
        loop(model, optimizer, make_job())


@pytest.mark.parametrize("place", ["slots", "job.once", "evaluate"])
def test_state_that_only_some_workers_would_change_is_refused(place):
    model, optimizer, make_job = line()
    notes, ema, rng = {"best": 1.0}, optim.swa_utils.AveragedModel(model), random.Random(0)
    plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    def train(change):
        job = make_job(state=[notes, ema, rng, plateau], evaluate=lambda _: change() and 0)
        for step in job.steps():
            for x, _ in step:
                job.backward(model(x).mean())
                if place == "slots":
                    change()
            optimizer.step()
            if place == "job.once":
                job.once(change)

    for name, change in {
        "dict": lambda: notes.update(best=0.5),
        "AveragedModel": lambda: ema.update_parameters(model),
        "Random": rng.random,
        "ReduceLROnPlateau": lambda: plateau.step(1.0),
    }.items():
        with pytest.raises(kilter.UsageError, match=f"{name} was changed in[^,]* {place},"):
            train(change)


def test_a_loop_may_leave_out_a_steps_update():
    for clears in False, True:
        model, optimizer, make_job = line()
        job = make_job()
        for step in job.steps():
            backward(job, model, step)
            if step.number % 3:
                optimizer.step()
            if clears:
                optimizer.zero_grad()
        assert job.result["steps"] == 12


def test_buffers_keep_the_updates_changes_and_none_of_one_worker():
    model, optimizer, make_job = line()
    model.register_buffer("count", torch.zeros(2))
    job = make_job()
    for step in job.steps():
        for x, _ in step:
            job.backward(model(x).mean() * (torch.inf if step.number in (5, 6) else 1))
        optimizer.step()
        model.count += 1
        job.once(lambda: model.count.add_(100))
    assert model.count.tolist() == [12, 12]


@pytest.mark.parametrize("loop", ["steps", "batches"])
def test_the_generators_of_a_loop_and_a_model_are_seeded_for_each_slot(loop):
    def draws(first_state):
        """A worker that has had other slots has its generators in another state."""
        model, optimizer, make_job = line(slots=2, epochs=1)
        model.noise, rng, drawn = torch.Generator().manual_seed(first_state), random.Random(first_state), []
        job = make_job()
        for step in job.steps() if loop == "steps" else [job.batches()]:
            for x, _ in step:
                drawn += [rng.random(), torch.rand((), generator=model.noise).item()]
                job.backward(model(x).mean())
            if loop == "steps":
                drawn.append(rng.random())
                optimizer.step()
        return drawn

    first = draws(1)
    assert draws(2) == first
    assert len(set(first)) == len(first) >= 24


def test_a_cell_that_is_run_again_saves_again(tmp_path):
    for name in "first", "second":
        model, optimizer, make_job = line(epochs=1, out=tmp_path)
        job = make_job()
        for step in job.steps():
            backward(job, model, step)
            optimizer.step()
        assert job.once(name.upper) == name.upper()


def test_settings_of_the_other_loop_are_refused():
    _, optimizer, make_job = line()
    for settings, words in [
        ({"mode": "async"}, "async mode needs"),
        ({"max_batch_size": 64}, "maximum batch size needs"),
        ({"state": [3]}, "not a int"),
        ({"scheduler": optim.lr_scheduler.StepLR(optimizer, 2)}, r"scheduler.step\(\)"),
    ]:
        with pytest.raises(kilter.UsageError, match=words):
            next(make_job(**settings).steps())
    with pytest.raises(kilter.UsageError, match=r"state= needs job.steps\(\)"):
        next(make_job(state=[{}]).batches())
    with pytest.raises(kilter.UsageError, match=r"job\.once belongs"):
        make_job().once(print)


def test_values_come_back_as_they_were():
    np = pytest.importorskip("numpy")
    tensors = [
        torch.rand(2, 3, 4).permute(2, 0, 1),
        torch.tensor(True),
        torch.empty(0, 2),
        torch.rand(3).bfloat16(),
    ]
    plain = [None, 1 << 70, -0.0, float("inf"), "é\n", b"\0", {1: (2, {3})}, np.float32(0.1), torch.float16]
    got_tensors, got, array = unpack(to_bytes([tensors, plain, np.eye(2)], "it"), torch.device("cpu"))
    assert repr(got) == repr(plain)
    assert (array == np.eye(2)).all()
    torch.testing.assert_close(got_tensors, tensors, rtol=0, atol=0, check_stride=True)
