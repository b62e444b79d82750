"""The trainers of Transformers and Lightning train as they do without Kilter, and survive kills."""

import collections
import contextlib
import copy
import csv
import json
import os
import re
import signal
import socket
import struct
import sys
from pathlib import Path

import pytest
from running import ROOT, kill, result, until

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
lightning = pytest.importorskip("lightning", reason="lightning is not installed")

import torchmetrics  # noqa: E402
from clusters import cluster_in  # noqa: E402
from lightning.pytorch import callbacks  # noqa: E402
from torch import nn  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402
from torch.utils import data  # noqa: E402

import kilter.lightning  # noqa: E402
import kilter.torch  # noqa: E402
import kilter.transformers  # noqa: E402

TCP_COUNTERS = struct.Struct("120x2Q")  # bytes_acked and bytes_received, of Linux's tcp_info


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    """Both libraries leave settings in the environment, and files in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    earlier = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(earlier)


def run_example(name, *arguments, is_original=False):
    """Runs it in this process, perhaps with the library's own Trainer, and gives its variables."""
    path = ROOT / "examples" / name
    original, changes = re.subn(r"from kilter\.(\w+) import", r"from \1 import", path.read_text())
    assert changes == 1
    variables = {"__file__": str(path), "__name__": "__main__"}
    sys.argv = [name, *map(str, arguments)]
    exec(original if is_original else path.read_text(), variables)
    return variables


def tcp_bytes():
    """What this process has sent and received on its open connections."""
    total = 0
    for path in list(Path("/proc/self/fd").iterdir()):
        if path.is_socket():
            with socket.socket(fileno=os.dup(int(path.name))) as each, contextlib.suppress(OSError):
                total += sum(
                    TCP_COUNTERS.unpack(each.getsockopt(socket.SOL_TCP, socket.TCP_INFO, TCP_COUNTERS.size))
                )
    return total


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_with_faults(folder, faults, *example):
    """On two workers, which are replaced. The first to update in a step of `faults` calls its function.

    Returns the workers' exit codes, and the bytes that each had sent and received by its last update.
    """

    def strike(optimizer, *_):
        (folder / f"bytes-{os.getpid()}").write_text(str(tcp_bytes()))
        step = int(next(iter(optimizer.state.values()))["step"])
        if step in faults:
            with contextlib.suppress(FileExistsError):
                (folder / f"struck-{step}").mkdir()
                faults[step]()

    def work():
        register_optimizer_step_post_hook(strike)
        run_example(*example)

    def replace_or_finish():
        codes = {each.pid: each.exitcode for each in cluster.workers}
        ended.update((pid, code) for pid, code in codes.items() if code is not None)
        assert set(ended.values()) <= {0, -signal.SIGKILL, 128 + signal.SIGTERM}, cluster.log
        running = list(codes.values()).count(None)
        if running < 2 and not (cluster.out / "result.json").exists():
            cluster.start(work)
            return False
        return not running

    ended = {}
    os.environ["KILTER_TRANSPORT"] = "tcp"
    with cluster_in(folder, "--min-workers=2", "--checkpoint-interval=1s") as cluster:
        until(replace_or_finish)
        assert cluster.finish() == 0, cluster.log
    assert len(list(folder.glob("struck-*"))) == len(faults)
    assert "differ" not in cluster.log
    assert sum(worker["slots"] > 0 for worker in result(cluster.out)["workers"]) >= 3
    return list(ended.values()), sorted(int(path.read_text()) for path in folder.glob("bytes-*"))


def losses(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [(entry["step"], key, entry[key]) for entry in history for key in entry if key.endswith("loss")]


def test_lora_through_trainer(tmp_path):
    text, sentence = tmp_path / "text", "kill any process and the job still ends with the same model"
    text.write_text("\n".join(" ".join(sentence.split()[line % 4 : 6 + line % 7]) for line in range(16)))
    run_example("lora.py", text, tmp_path / "original", is_original=True)
    run_example("lora.py", text, tmp_path / "calm")
    codes, traffic = run_with_faults(tmp_path, {3: die, 6: die}, "lora.py", text, tmp_path / "killed")

    original, calm = losses(tmp_path / "original"), losses(tmp_path / "calm")
    assert calm == [(step, key, pytest.approx(value, abs=1e-3)) for step, key, value in original]
    first, last = (value for _, key, value in calm if key == "eval_loss")
    assert last < first
    assert losses(tmp_path / "killed") == calm
    for name in "adapter_model.safetensors", "checkpoint-4/adapter_model.safetensors":
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "calm" / name).read_bytes()

    # The frozen weights take 330 MB. One worker gives them to the servers, and one checkpoint has them.
    assert codes.count(-signal.SIGKILL) == 2
    assert len(traffic) >= 3
    assert max(traffic[:-1]) < 30e6 < 300e6 < traffic[-1] < 360e6
    folders = sorted((tmp_path / "job/checkpoints").iterdir())
    sizes = [sum(file.stat().st_size for file in folder.iterdir()) for folder in folders]
    assert sizes[0] > 300e6
    assert 0 < max(sizes[1:]) < 5e6


def logged(folder):
    [path] = folder.glob("lightning_logs/*/metrics.csv")
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return {(row["step"], key): float(value) for row in rows for key, value in row.items() if value}


def test_lightning_with_early_stopping_and_a_checkpoint(tmp_path):
    name = "lightning_regression.py"
    original = run_example(name, tmp_path / "original", is_original=True)
    calm = run_example(name, tmp_path / "calm")
    faults = {
        7: lambda: os.kill(os.getpid(), signal.SIGTERM),
        14: die,
        19: lambda: kill(tmp_path / "job", "pserver"),
        26: lambda: kill(tmp_path / "job", "master"),
        31: die,
    }
    codes, _ = run_with_faults(tmp_path, faults, name, tmp_path / "killed")

    assert codes.count(-signal.SIGKILL) == 2
    assert 128 + signal.SIGTERM in codes
    assert (
        result(tmp_path / "job")["steps"]
        == original["trainer"].global_step
        == calm["trainer"].global_step
        < 900
    )
    wanted, found = logged(tmp_path / "original"), logged(tmp_path / "calm")
    assert found.keys() == wanted.keys()
    for key in wanted:  # Lightning shows a step's last batch, and Kilter the mean of its batches.
        assert key[1] == "train_loss_step" or found[key] == pytest.approx(wanted[key], abs=1e-3)
    assert logged(tmp_path / "killed") == found
    best_name = os.path.basename(original["checkpoint"].best_model_path)
    paths = [next((tmp_path / run).rglob(best_name)) for run in ("original", "calm", "killed")]
    best = [torch.load(path, weights_only=False)["state_dict"] for path in paths]
    torch.testing.assert_close(best[1], best[0])
    torch.testing.assert_close(best[2], best[1], rtol=0, atol=0)


class Clamp(transformers.TrainerCallback):
    """It refers to the model's weights, and to a list of the script's."""

    def __init__(self, model, logs):
        self.weights, self.logs = list(model.parameters()), logs

    def on_step_end(self, *_, **__):
        for each in self.weights:
            each.data.clamp_(-0.5, 0.5)

    def on_log(self, *_, logs, **__):
        self.logs += [
            (key, value) for key, value in logs.items() if not re.search("second|runtime|flos", key)
        ]


def mean_of_a_batch(outputs, labels, num_items_in_batch):
    return nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())


def hugging_face(kind=kilter.transformers.Trainer, logs=None, compute_loss_func=None, **arguments):
    transformers.set_seed(0)
    sizes = {"vocab_size": 9, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    )
    tokens = torch.randint(9, (26, 6))
    labels = tokens.masked_fill(torch.arange(6) > torch.randint(1, 6, (26, 1)), -100)
    records = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "logging_steps": 2}
    return kind(
        model,
        transformers.TrainingArguments(
            "output", **settings | {"optim": "sgd", "learning_rate": 0.3} | arguments
        ),
        train_dataset=records[4:],
        eval_dataset=records[:4],
        compute_loss_func=compute_loss_func,
        callbacks=[Clamp(model, [] if logs is None else logs)],
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"eval_on_start": True, "eval_strategy": "steps", "num_train_epochs": 1.5, "warmup_steps": 2},
        {"label_smoothing_factor": 0.1, "max_steps": 7, "dataloader_num_workers": 1},
        {"compute_loss_func": mean_of_a_batch, "max_grad_norm": 0, "dataloader_drop_last": True},
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
            "eval_strategy": "epoch",
            "metric_for_best_model": "loss",
        },
    ],
    ids=lambda each: next(iter(each)),
)
def test_trainers_arguments_act_as_without_kilter(arguments):
    wanted, found = [], []
    original = hugging_face(transformers.Trainer, wanted, **arguments)
    original.train()
    trainer = hugging_face(logs=found, **arguments)
    assert trainer.train().global_step == original.state.global_step
    assert found == [(key, pytest.approx(value, rel=1e-4)) for key, value in wanted]
    torch.testing.assert_close(trainer.model.state_dict(), original.model.state_dict())


class Line(lightning.LightningModule):
    def __init__(self, in_step=lambda *_: None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.error = nn.Linear(2, 1), torchmetrics.MeanSquaredError()
        self.in_step, self.scale, self.seen = in_step, 1.0, []

    def training_step(self, batch):
        self.in_step(self, batch)
        return self.scale * nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("valid", nn.functional.mse_loss(self.layer(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.scale *= 0.9

    def on_train_epoch_end(self):
        self.seen.append({name: float(each) for name, each in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(module=None, kind=kilter.lightning.Trainer, loading=None, **arguments):
    module = module or Line()
    inputs = torch.randn(28, 2, generator=torch.Generator().manual_seed(0))
    loader = data.DataLoader(data.TensorDataset(inputs, inputs.sum(1, keepdim=True)), 4, **loading or {})
    kind(**{"max_epochs": 3, "enable_progress_bar": False} | arguments).fit(module, loader, loader)
    return module


def log_a_metric(module, batch):
    module.error(module.layer(batch[0]), batch[1])
    module.log("train/error of a batch", module.error, on_step=False, on_epoch=True)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"accumulate_grad_batches": 3, "val_check_interval": 3, "max_steps": 8},
        lambda: {"callbacks": [callbacks.WeightAveraging(), callbacks.LearningRateMonitor()]},
        lambda: {"precision": "bf16-mixed", "limit_train_batches": 5, "check_val_every_n_epoch": 2},
    ],
    ids=["accumulation", "callbacks", "bfloat16"],
)
def test_lightnings_arguments_act_as_without_kilter(arguments):
    original, module = (
        fit(Line(log_a_metric), lightning.Trainer, **arguments()),
        fit(Line(log_a_metric), **arguments()),
    )
    torch.testing.assert_close(module.state_dict(), original.state_dict())
    assert module.scale == original.scale < 0.9
    assert module.seen == [pytest.approx(each, rel=1e-4) for each in original.seen]


def test_a_stop_between_two_batches_of_a_step_leaves_out_its_update():
    original, module = (
        fit(
            kind=kind,
            accumulate_grad_batches=3,
            val_check_interval=4,
            callbacks=callbacks.EarlyStopping("valid", divergence_threshold=0),
        )
        for kind in (lightning.Trainer, kilter.lightning.Trainer)
    )
    torch.testing.assert_close(module.state_dict(), original.state_dict())
    assert module.scale == original.scale


class Average:
    def __init__(self):
        self.bias = torch.zeros(1)

    def state_dict(self):
        return {"bias": self.bias}

    def load_state_dict(self, state):
        self.bias = state["bias"]


class Hooked(Line):
    """Its hooks keep something in every place that scripts use."""

    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"pull": 0.0})
        self.extra, self.slope = nn.Linear(2, 1), nn.LeakyReLU(0.9)
        self.worst, self.average = torchmetrics.MaxMetric(), Average()
        self.table = torch.zeros(5_000_000)  # It is more than job.once can carry.
        self.options = collections.UserDict(power=2)
        self.register_buffer("shift", torch.zeros(()))

    def training_step(self, batch):
        self.errors = self.slope(self.layer(batch[0]) + self.extra(batch[0])) + self.shift - batch[1]
        self.log("records", float(len(batch[0])), reduce_fx="sum", on_step=False, on_epoch=True)
        pull = self.hparams.pull * (self.layer.bias - self.average.bias).square().sum()
        return self.errors.pow(self.options.data["power"]).mean() + pull

    def on_before_optimizer_step(self, _):
        self.average.bias = (self.average.bias + self.layer.bias.detach()) / 2

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.worst.update(1 / (1 + self.current_epoch))
            self.log("worst", self.worst.compute())
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.8
            self.extra.requires_grad_(self.current_epoch != 1)
            self.slope.negative_slope *= 0.9
            self.shift += 0.1

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.hparams.pull += 0.1


def fit_with_hooks(folder, kind=kilter.lightning.Trainer, *others):
    module = Hooked()
    hooks = [callbacks.ModelCheckpoint(folder, save_last=True), *others]
    settings = {"max_epochs": 4, "accumulate_grad_batches": 3, "logger": False, "callbacks": hooks}
    fit(module, kind, {"sampler": range(26)}, **settings)
    torch.save((module.state_dict(), module.seen), folder / f"{os.getpid()}.end")


def survivors(folder, work, deaths):
    """Runs it on two workers, and replaces those that die. Gives what the last two saved at their end."""

    def replace_or_finish():
        codes = [each.exitcode for each in cluster.workers]
        assert set(codes) <= {None, 0, -signal.SIGKILL}, cluster.log
        if codes.count(None) + codes.count(0) < 2:
            cluster.start(work)
        return codes.count(0) == 2

    with cluster_in(folder, "--min-workers=2") as cluster:
        until(replace_or_finish)
        assert cluster.finish() == 0, cluster.log
    assert len(list(folder.glob("died*"))) == deaths
    assert sum(worker["slots"] > 0 for worker in result(cluster.out)["workers"]) >= 2
    first, second = (torch.load(path) for path in (folder / "killed").glob("*.end"))
    return first, second


def die_once(mark):
    with contextlib.suppress(FileExistsError):
        mark.mkdir()
        die()


def test_what_lightnings_hooks_change_reaches_every_worker(tmp_path):
    class Killer(callbacks.Checkpoint):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 2:
                die_once(tmp_path / "died in an epoch")

    def work():
        save = callbacks.ModelCheckpoint._save_checkpoint

        def save_and_die(callback, trainer, path):
            save(callback, trainer, path)
            if path.endswith("last.ckpt"):
                die_once(tmp_path / "died after saving")

        callbacks.ModelCheckpoint._save_checkpoint = save_and_die
        fit_with_hooks(tmp_path / "killed", kilter.lightning.Trainer, Killer())

    fit_with_hooks(tmp_path / "original", lightning.Trainer)
    [wanted] = map(torch.load, tmp_path.glob("original/*.end"))
    first, second = survivors(tmp_path, work, deaths=2)
    torch.testing.assert_close(first, wanted)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert {path.name for path in tmp_path.glob("killed/*.ckpt")} == {"last.ckpt", "epoch=3-step=12.ckpt"}
    torch.testing.assert_close(torch.load(tmp_path / "killed/last.ckpt")["state_dict"], first[0])


class KeepFirst(transformers.TrainerCallback):
    def __init__(self):
        self.kept = None

    def on_evaluate(self, *_, model, **__):
        self.kept = self.kept or copy.deepcopy(model.transformer.ln_f.state_dict())

    def on_train_end(self, *_, model, **__):
        if self.kept:
            model.transformer.ln_f.load_state_dict(self.kept)
        self.kept = None


def train_a_subclass(folder, kind, mark=None):
    class Annealed(kind):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = 1.0

        def compute_loss(self, *args, **kwargs):
            if not self.model.training:
                return super().compute_loss(*args, **kwargs)
            if mark and self.state.global_step == 4:
                die_once(mark)
            self.last_loss = self.scale * super().compute_loss(*args, **kwargs)
            return self.last_loss

        def evaluate(self, *args, **kwargs):
            self.scale /= 2
            return super().evaluate(*args, **kwargs)

    trainer = hugging_face(Annealed, eval_strategy="epoch", save_strategy="no")
    trainer.add_callback(KeepFirst)
    trainer.train()
    folder.mkdir(exist_ok=True)
    epoch, history = trainer.evaluate()["epoch"], trainer.state.log_history
    logs = [(entry["step"], entry.get("loss", 0)) for entry in history]
    torch.save((trainer.model.state_dict(), epoch, torch.tensor(logs)), folder / f"{os.getpid()}.end")


def test_what_a_trainers_subclass_and_callbacks_keep_reaches_every_worker(tmp_path):
    def work():
        train_a_subclass(tmp_path / "killed", kilter.transformers.Trainer, tmp_path / "died")

    train_a_subclass(tmp_path / "original", transformers.Trainer)
    [wanted] = map(torch.load, tmp_path.glob("original/*.end"))
    first, second = survivors(tmp_path, work, deaths=1)
    torch.testing.assert_close(first, wanted)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_a_call_that_a_worker_is_asked_for_twice_is_made_once(monkeypatch):
    """A new master asks again for a call whose value the old one did not get."""
    once = kilter.torch.Job.once
    monkeypatch.setattr(kilter.torch.Job, "once", lambda job, run: once(job, lambda: run() and run()))
    assert fit().scale == fit(kind=lightning.Trainer).scale


def changed(**members):
    return type("Changed", (Line,), members)


def test_on_before_zero_grad_comes_after_training_step():
    """Scripts move a teacher's weights there."""
    module = changed(on_before_zero_grad=lambda self, _: setattr(self, "scale", 0.9 * self.scale))
    original = fit(module(), lightning.Trainer, max_epochs=1)
    torch.testing.assert_close(fit(module(), max_epochs=1).state_dict(), original.state_dict())


def manual():
    module = Line()
    module.automatic_optimization = False
    return module


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter([{"input_ids": torch.arange(3)}])


def train_on_a_stream():
    trainer = hugging_face(max_steps=2)
    trainer.train_dataset = Stream()
    trainer.train()


def stop_an_epoch():
    class Stopper(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    trainer = hugging_face()
    trainer.add_callback(Stopper)
    trainer.train()


def count_batches():
    class Counting(kilter.transformers.Trainer):
        batches = 0

        def compute_loss(self, *args, **kwargs):
            self.batches += 1
            return super().compute_loss(*args, **kwargs) / self.batches

    hugging_face(Counting).train()


def carry_a_tensor(module, batch):
    module.baseline = batch[1].mean() + getattr(module, "baseline", 0)


def halve_the_data(module):
    dataset = module.trainer.train_dataloader.dataset
    dataset.tensors = [each / 2 for each in dataset.tensors]


def keep_a_copy():
    class Keeper(transformers.TrainerCallback):
        def on_log(self, *_, model, **__):
            self.best = copy.deepcopy(model)

    trainer = hugging_face()
    trainer.add_callback(Keeper)
    trainer.train()


def with_argument(name, value):
    """TrainingArguments itself would look for the package or the hardware."""
    arguments = transformers.TrainingArguments("output")
    vars(arguments)[name] = value
    kilter.transformers.Trainer(nn.Linear(1, 1), arguments)


REFUSED = {
    **{
        name: lambda name=name: with_argument(name, True)
        for name in (
            "fp16",
            "deepspeed",
            "fsdp",
            "auto_find_batch_size",
            "enable_jit_checkpoint",
            "push_to_hub",
        )
    },
    "optim=lomo": lambda: hugging_face(optim="lomo"),
    "optim=schedule_free_sgd": lambda: hugging_face(optim="schedule_free_sgd"),
    "resume_from_checkpoint": lambda: hugging_face().train(resume_from_checkpoint=True),
    "hyperparameter_search": lambda: hugging_face().train(trial={}),
    "an IterableDataset": train_on_a_stream,
    "a callback's should_epoch_stop": stop_an_epoch,
    "a compute_loss that carries self.batches": count_batches,
    "a copy of the model that is put in self.best": keep_a_copy,
    "a training_step that carries self.baseline": lambda: fit(Line(carry_a_tensor)),
    "a training_step that changes self.trainer.should_stop": lambda: fit(
        Line(lambda module, _: setattr(module.trainer, "should_stop", True))
    ),
    "a change to the weights": lambda: fit(
        changed(on_validation_end=lambda self: self.layer.bias.data.add_(1))()
    ),
    "a hook that changes TensorDataset.tensors": lambda: fit(changed(on_train_epoch_start=halve_the_data)()),
    "devices=2": lambda: fit(accelerator="cpu", devices=2),
    "strategy=DDPStrategy": lambda: fit(strategy="ddp"),
    "max_time": lambda: fit(max_time="00:01:00:00"),
    "a val_check_interval that is a time": lambda: fit(val_check_interval="00:00:01:00"),
    "reload_dataloaders_every_n_epochs": lambda: fit(reload_dataloaders_every_n_epochs=1),
    "StochasticWeightAveraging": lambda: fit(callbacks=callbacks.StochasticWeightAveraging(0.1)),
    "BaseFinetuning": lambda: fit(callbacks=callbacks.BackboneFinetuning()),
    "ckpt_path": lambda: kilter.lightning.Trainer().fit(Line(), ckpt_path="last"),
    "training without end": lambda: fit(max_epochs=-1),
    "worker_init_fn": lambda: fit(loading={"num_workers": 1, "worker_init_fn": torch.manual_seed}),
    "automatic_optimization=False": lambda: fit(manual()),
    "a module's own backward": lambda: fit(changed(backward=lambda *_: None)()),
    "LBFGS": lambda: fit(changed(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters()))()),
    "on_train_batch_start returning -1": lambda: fit(changed(on_train_batch_start=lambda *_: -1)()),
    "outputs['scores']": lambda: fit(changed(on_train_batch_end=lambda _, outputs, *__: outputs["scores"])()),
    "self.log(reduce_fx='max')": lambda: fit(Line(lambda module, _: module.log("x", 1, reduce_fx="max"))),
    "a training_step that changes self.seen": lambda: fit(Line(lambda module, _: module.seen.append(1))),
    "self.error.compute()": lambda: fit(
        changed(on_train_epoch_end=lambda self: self.error.compute())(log_a_metric)
    ),
}


@pytest.mark.parametrize("said", REFUSED)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(said):
    with pytest.raises(kilter.UnsupportedError, match=re.escape(f"cannot honour {said}")):
        REFUSED[said]()
