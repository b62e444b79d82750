"""What real models and data sets have, and what is refused."""

import copy
import os
import pickle
import signal

import pytest
from running import CONCRETE, children, model_bytes

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
safetensors = pytest.importorskip("safetensors.torch", reason="safetensors is not installed")

from torch import nn, optim  # noqa: E402
from torch.utils import data  # noqa: E402

import kilter.torch  # noqa: E402

X = torch.linspace(-1, 1, 64 * 4).view(64, 4)
ROWS = data.TensorDataset(X)
KEYS = data.TensorDataset(torch.arange(64 * 3).view(64, 3) * 7 % 20)


def make(model=None, dataset=ROWS, optimizer=None, **settings):
    model = nn.Linear(4, 1) if model is None else model
    optimizer = optimizer or optim.SGD(model.parameters(), lr=0.1)
    return kilter.torch.Job(model, optimizer, dataset, **{"batch_size": 16, "epochs": 1} | settings)


def loss(model, batch):
    return (model(batch[0]) - 1).square().mean()


def replay(job, model, plain, loss=loss):
    """Trains `model` through a job of one slot, and `plain` by hand on the same batches."""
    optimizer = optim.SGD(plain.parameters(), lr=0.1)
    for batch in job.batches():
        job.backward(loss(model, batch))
        optimizer.zero_grad()
        loss(plain, batch).backward()
        optimizer.step()


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)  # not contiguous, as on a GPU
        self.norm = nn.BatchNorm1d(3)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.half_size = nn.Parameter(torch.rand(3, 2).bfloat16().T, requires_grad=False)
        self.register_buffer("mask", torch.tensor([0, float("-inf")]))
        self.register_buffer("assigned", torch.zeros(()))
        self.register_buffer("transposed", torch.zeros(2, 3).T)
        self.register_buffer("flag", torch.tensor(False))
        self.register_buffer("local", torch.ones(3), persistent=False)

    def forward(self, x):
        self.assigned = self.assigned * 0.5 + x.mean()
        self.transposed[1] += 1
        self.flag.fill_(True)
        hidden = self.norm(self.conv(torch.stack([x, x * x], 1).view(-1, 2, 2, 2)).flatten(1)).tanh()
        return self.second(self.first(hidden)) * self.scale * self.local + self.half_size.float().sum()


def test_buffers_and_layouts_and_a_file_that_loads_as_a_state_dict(tmp_path):
    torch.manual_seed(0)
    model = Oddities()
    plain = copy.deepcopy(model)
    replay(make(model, out=tmp_path), model, plain, lambda *both: loss(*both) / 20)
    assert model.norm.num_batches_tracked == 4
    torch.testing.assert_close(model.state_dict(), plain.state_dict())

    fresh, loaded = Oddities(), Oddities()
    fresh.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    kilter.torch.load(loaded, tmp_path)
    for other in fresh, loaded:
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_batch_norm_keeps_the_mean_over_the_slots():
    model, means = nn.BatchNorm1d(4, momentum=1), []
    job = make(model, batch_size=64, slots=4)
    for (x,) in job.batches():
        assert model.running_mean.tolist() == [0] * 4
        means.append(x.mean(0))
        job.backward(model(x).sum())
    torch.testing.assert_close(model.running_mean, torch.stack(means).mean(0))
    assert model.num_batches_tracked == 1


def test_bf16_autocast_around_the_whole_loop():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    plain = copy.deepcopy(model)

    def fresh_loss(which, batch):
        assert which(batch[0]).dtype == torch.bfloat16
        if which is plain:
            torch.clear_autocast_cache()
        return loss(which, batch).float()

    with torch.autocast("cpu", torch.bfloat16):
        replay(make(model), model, plain, fresh_loss)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_several_losses_add_up_and_layers_can_thaw():
    model = nn.Linear(4, 1)
    job, bias = make(model, epochs=2), model.bias.item()
    for _ in job.batches():
        model.bias.requires_grad_(job.epoch == 1)
        job.backward(model.bias.sum() + model.weight.sum())
        job.backward(2 * model.bias.sum() + model.weight.sum())
    assert model.bias.item() == pytest.approx(bias - 4 * 0.1 * 3, abs=1e-6)


def test_in_async_mode_each_slot_is_an_update_at_its_own_steps_rate():
    model = nn.Linear(4, 1)
    optimizer = optim.SGD(model.parameters(), lr=1)
    scheduler = optim.lr_scheduler.MultiplicativeLR(optimizer, lambda _: 0.5)
    job = make(model, optimizer=optimizer, scheduler=scheduler, slots=4, epochs=2, mode="async")
    biases, rates = [], []
    for _ in job.batches():
        biases.append(model.bias.item())
        rates.append(0.5 ** (job.step - 1))
        assert scheduler.get_last_lr() == [rates[-1]]
        job.backward(model.bias.sum())
    moves = -torch.tensor([*biases, model.bias.item()]).diff()
    assert len(moves) == 32
    torch.testing.assert_close(moves, torch.tensor(rates) / 4)

    for step in 7, 2, 3, 8, 1, 5:  # as when one of several workers changes between slots
        job._loop._optimizers.begin(kilter.Task(False, step, 0, 0, 4, 0))
        assert optimizer.param_groups[0]["lr"] == 0.5 ** (step - 1)


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_tables_train_as_torchs_do(mode, tmp_path):
    def table():
        return kilter.torch.EmbeddingBag("t", 4, mode=mode) if mode else kilter.torch.Embedding("t", 4)

    everything = torch.arange(25).view(25, 1)  # 20 to 24 are never seen
    model = nn.Sequential(table(), nn.ReLU(inplace=True))
    initial = model[0](everything).view(25, 4)
    assert 0.04 < initial.abs().max() <= 0.05
    twin = (
        nn.EmbeddingBag(25, 4, mode=mode, _weight=initial) if mode else nn.Embedding(25, 4, _weight=initial)
    )
    plain = nn.Sequential(twin, nn.ReLU())
    replay(make(model, KEYS, out=tmp_path), model, plain)
    torch.testing.assert_close(model(everything), plain(everything))
    assert safetensors.load_file(tmp_path / "model.safetensors")["t.keys"].tolist() == list(range(20))


def test_a_table_outlives_its_job_with_its_unseen_rows(tmp_path):
    def build():
        return nn.ModuleDict({"ids": kilter.torch.Embedding("ids", 3), "bag": bag("ids", 3)})

    bag, keys, in_job = kilter.torch.EmbeddingBag, torch.tensor([[3, 7], [-1, 2**62]]), []
    model = build()
    job = make(model, KEYS, seed=5, out=tmp_path, evaluate=lambda _: in_job.append(model["ids"](keys)))
    job.fit(lambda _, batch: loss(model["ids"], batch) + loss(model["bag"], batch))

    restored, loaded, alone = build(), build(), nn.ModuleDict({"ids": kilter.torch.Embedding("ids", 3)})
    restored.load_state_dict(model.state_dict())
    kilter.torch.load(loaded, tmp_path / "model.safetensors")
    alone.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    for other in model, restored, loaded, alone, pickle.loads(pickle.dumps(model)):
        assert torch.equal(other["ids"](keys), in_job[0])
    torch.testing.assert_close(model["bag"](keys.flatten(), torch.tensor([0, 2])), in_job[0].mean(1))
    with pytest.raises(kilter.UnsupportedError, match="holds trained rows"):
        make(restored, KEYS)


def test_evaluation_sees_every_row_of_a_sparse_embedding_in_eval_mode():
    model = nn.Sequential(nn.Embedding(20, 2, sparse=True), nn.Dropout(), nn.Dropout().eval())

    def evaluate(model):
        assert not (model[1].training or torch.is_grad_enabled())
        return model[0].weight.sum()

    job = make(model, KEYS, epochs=2, evaluate=evaluate)
    job.fit(loss)
    assert job.history[1]["test"] == {"score": model[0].weight.sum().item()}
    assert [layer.training for layer in model] == [True, True, False]


class Shifted(nn.Embedding):
    def forward(self, keys):
        return super().forward(keys + 20)


def test_a_sparse_embedding_with_its_own_forward_trains_as_in_torch():
    model = Shifted(40, 2, sparse=True)
    plain = copy.deepcopy(model)
    replay(make(model, KEYS), model, plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("in_the_loop", [False, True])
def test_a_change_to_a_sparse_embedding_is_not_lost_in_silence(in_the_loop):
    model = nn.Embedding(20, 2, sparse=True)
    job = make(model, KEYS)
    batches = job.batches()
    if not in_the_loop:
        model.load_state_dict({"weight": torch.ones(20, 2)})
    with pytest.raises(kilter.UnsupportedError, match="'weight' was changed"):
        for batch in batches:
            job.backward(loss(model, batch))
            if in_the_loop:
                model.weight.detach().clamp_(0, 1)


def test_a_table_is_not_saved_without_its_rows():
    job = make(kilter.torch.Embedding("t", 2), KEYS, evaluate=lambda model: len(model.state_dict()))
    with pytest.raises(kilter.UnsupportedError, match="rows of 't' are on the servers"):
        job.fit(loss)


def test_prefetching_keeps_the_layout_which_decides_the_bits_of_sums():
    def collate(_):
        images = torch.rand(4, 5, 6, 3).permute(0, 3, 1, 2)
        grey = torch.rand(4, 5, 6, 1).permute(0, 3, 1, 2)
        return [images, grey, torch.rand(4, 5)[:, 1:], torch.rand(1, 5).expand(4, 5)], os.getpid()

    model, seen, loaders = nn.Linear(4, 1), {0: [], 1: []}, set()
    for prefetch, batches in seen.items():
        job = make(model, collate_fn=collate, prefetch=prefetch)
        for batch, loader in job.batches():
            batches.append(batch)
            loaders.add(loader)
            job.backward(model.bias.sum())
    assert len(loaders) == 2
    torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=0, check_stride=True)
    assert all(batch[0].data_ptr() % 64 == 0 for batch in seen[1])


class Noisy(data.Dataset):
    """Tells which process loaded each record."""

    def __init__(self, bad=None):
        self.bad = bad

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == self.bad:
            raise OSError(f"record {index} is damaged")
        return X[index] + torch.rand(4), os.getpid()


def test_prefetching_changes_nothing_even_if_its_processes_die(tmp_path):
    loaders = []
    for prefetch in 0, 2:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
        job = make(model, Noisy(), slots=2, epochs=4, prefetch=prefetch, out=tmp_path / str(prefetch))
        for batch in job.batches():
            loaders.append(batch[1][0].item())
            if len(loaders) == 40:
                assert loaders[-1] in children(os.getpid())
                os.kill(loaders[-1], signal.SIGKILL)
            job.backward(loss(model, batch))
    assert model_bytes(tmp_path / "0") == model_bytes(tmp_path / "2")
    assert set(loaders[:32]) == {os.getpid()}
    assert loaders[32:].count(os.getpid()) <= 2  # the first slot, and one that the victim held
    assert len(set(loaders)) == 4
    with pytest.raises(OSError, match="record 9 is damaged"):
        make(dataset=Noisy(bad=9), slots=4, prefetch=1).fit(loss)
    assert children(os.getpid()) == []


def test_every_kind_of_data_set_gives_the_same_batches():
    class Batched(list):
        def __getitems__(self, indices):
            return [(X[index + 10],) for index in indices]

    def batches(dataset, **settings):
        seen = []
        make(dataset=dataset, **settings).fit(lambda model, batch: seen.append(batch) or loss(model, batch))
        return seen

    wanted = batches([(row,) for row in X[10:50]])
    nested = data.Subset(data.Subset(ROWS, range(5, 60)), list(range(5, 45)))
    for found in (
        batches(nested),
        batches(nested, collate_fn=data.default_collate),
        batches(Batched(range(40))),
    ):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_kilters_own_readers():
    model, labels = nn.Linear(8, 1), []
    job = make(model, kilter.Files(CONCRETE), batch_size=256, prefetch=1)
    for batch in job.batches():
        labels.append(batch.labels)
        job.backward(model(batch.dense / 1000).square().mean())
    written = [float(line.split(",")[-1]) for line in CONCRETE.read_text().splitlines()[1:]]
    assert torch.equal(torch.cat(labels).sort().values, torch.tensor(written).sort().values)


def test_other_data_in_the_same_folder_is_refused(tmp_path):
    make(out=tmp_path).fit(loss)
    with pytest.raises(kilter.ConflictError, match="dataset"):
        make(dataset=data.TensorDataset(X * 2), out=tmp_path).fit(loss)


def test_another_split_of_any_data_set_is_refused(tmp_path):
    def split(seed):
        return data.random_split(Noisy(), [48, 16], torch.Generator().manual_seed(seed))[0]

    for _ in range(2):
        make(dataset=split(0), out=tmp_path).fit(loss)
    with pytest.raises(kilter.ConflictError, match="Subset"):
        make(dataset=split(1), out=tmp_path).fit(loss)


def with_optimizer(kind, scheduler=lambda _: None, **options):
    model = nn.Linear(4, 1)
    optimizer = kind(model.parameters(), **options)
    return make(model, optimizer=optimizer, scheduler=scheduler(optimizer))


def take_a_step(optimizer):
    optimizer.param_groups[0]["params"][0].sum().backward()
    optimizer.step()


def sharing_memory():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data = model[0].weight.data
    return model


class ExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 2}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(X)


class Lookahead(optim.Adam):
    pass


@pytest.mark.parametrize(
    ("attempt", "said"),
    [
        (lambda: with_optimizer(optim.NAdam), "NAdam is not supported"),
        (lambda: with_optimizer(Lookahead), "Lookahead is not supported"),
        (lambda: with_optimizer(optim.SparseAdam), "SparseAdam trains only"),
        (lambda: with_optimizer(optim.Adam, differentiable=True), "differentiable"),
        (lambda: with_optimizer(optim.Adam, take_a_step), "has taken steps"),
        (lambda: with_optimizer(optim.SGD, take_a_step, momentum=0.9), "has taken steps"),
        (lambda: with_optimizer(optim.SGD, lambda o: o.register_step_post_hook(print)), "step hooks"),
        (lambda: with_optimizer(optim.SGD, optim.lr_scheduler.ReduceLROnPlateau), "ReduceLROnPlateau"),
        (lambda: make(scheduler=lambda step: 1), "scheduler .function."),
        (lambda: make(scheduler_interval="batch"), "scheduler_interval"),
        (lambda: make(optimizer=optim.SGD(nn.Linear(1, 1).parameters())), "the model lacks"),
        (lambda: make(nn.Linear(4, 1).requires_grad_(False)), "no parameter that requires"),
        (lambda: make(nn.Linear(4, 1).bfloat16()), "'weight' is bfloat16"),
        (lambda: make(nn.Linear(4, 1, dtype=torch.complex64)), "complex64"),
        (lambda: make(nn.Linear(4, 1, device="meta")), "meta"),
        (lambda: make(nn.LazyLinear(1)), "no shape yet"),
        (lambda: make(nn.Sequential(nn.SyncBatchNorm(4))), "'0' is a SyncBatchNorm"),
        (lambda: make(nn.Embedding(3, 3, max_norm=1)), "max_norm"),
        (lambda: make(ExtraState(4, 1)), "_extra_state"),
        (lambda: make(sharing_memory()), "share memory"),
        (lambda: make(kilter.torch.Embedding("t", 2).requires_grad_(False)), "'t' is frozen"),
        (lambda: make(nn.Sequential(*(kilter.torch.Embedding("t", dim) for dim in (2, 3)))), "two tables"),
        (lambda: make(dataset=Stream()), "IterableDataset"),
        (lambda: make(dataset=data.DataLoader(ROWS)), "not a DataLoader"),
        (lambda: make(dataset=[]), "number of records"),
        (lambda: make().backward(torch.zeros(())), "inside the loop"),
        (lambda: make().fit(lambda model, batch: model(batch[0])), r"not shape \[16, 1\]"),
        (lambda: list(make().batches()), "every batch needs job.backward"),
        (lambda: make(evaluate=lambda _: {"scores": [1, 2]}).fit(loss), "'scores' must be one number"),
        (
            lambda: make(nn.Embedding(3, 3, sparse=True)).fit(lambda m, _: m.weight.sum()),
            "outside its module",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(attempt, said):
    with pytest.raises(kilter.UsageError, match=said):
        attempt().batches()


@pytest.mark.parametrize(
    ("leftover", "said"),
    [
        (lambda model, optimizer, scheduler: optimizer.step(), r"remove optimizer\.step"),
        (lambda model, optimizer, scheduler: optimizer.zero_grad(), "gradients were changed"),
        (lambda model, optimizer, scheduler: nn.utils.clip_grad_norm_(model.parameters(), 1), "clip_norm="),
        (lambda model, optimizer, scheduler: optimizer.param_groups[0].update(lr=1), "param_groups"),
        (lambda model, optimizer, scheduler: scheduler.step(), r"scheduler\.step"),
        (lambda model, optimizer, scheduler: model.weight.detach().clamp_(0, 1), "'weight' was changed"),
        (lambda model, optimizer, scheduler: model.double(), "'weight' was changed or moved"),
        (
            lambda model, optimizer, scheduler: model.bias.requires_grad_().sum().backward(),
            "'bias' was frozen",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_what_a_plain_loop_did_after_backward_is_refused(leftover, said):
    model = nn.Linear(4, 1)
    model.bias.requires_grad_(False)
    optimizer = optim.SGD(model.parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 100)
    job = make(model, optimizer=optimizer, scheduler=scheduler)
    with pytest.raises(kilter.UsageError, match=said):
        for batch in job.batches():
            job.backward(loss(model, batch))
            leftover(model, optimizer, scheduler)
