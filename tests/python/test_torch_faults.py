"""The promise, for a PyTorch model: the same file and the same records, however the job was run."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
from running import KILTER, TIMEOUT, children, is_alive, kill, model_bytes, result, started, until

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

import real_model  # noqa: E402

import kilter.torch  # noqa: E402

FORK = multiprocessing.get_context("fork")  # a new interpreter would take seconds to import PyTorch
pytestmark = pytest.mark.xdist_group("undisturbed")


def outcome(out):
    return model_bytes(out), [json.loads(path.read_bytes()) for path in sorted(out.glob("epochs/*.json"))]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    real_model.train(*real_model.make(out=folder / "job"))
    return folder / "job"


def run_gated(tmp_path, flags, seen_enough):
    """Runs the script under `kilter run`, slowly until `seen_enough` of its log."""
    out, gate, log = tmp_path / "job", tmp_path / "gate", tmp_path / "log"
    command = [KILTER, "run", "--json", "--out", out, *flags, "--", sys.executable, real_model.__file__, gate]
    with log.open("w") as stderr, started(*command, stdout=subprocess.PIPE, stderr=stderr) as job:
        until(lambda: seen_enough(log.read_text()) or job.poll() is not None)
        gate.touch()
        stdout, _ = job.communicate(timeout=TIMEOUT)
    assert job.returncode == 0, log.read_text()
    return json.loads(stdout.splitlines()[-1])


def test_the_model_learns_and_the_seed_matters(undisturbed, tmp_path):
    _, epochs = outcome(undisturbed)
    assert [epoch["step"] for epoch in epochs] == [25, 50, 75, 100]
    assert epochs[-1]["test"]["accuracy"] > 0.6  # of five classes
    assert len({epoch["test"]["drawn"] for epoch in epochs}) == 4
    real_model.train(*real_model.make(seed=1, out=tmp_path))
    assert model_bytes(tmp_path) != model_bytes(undisturbed)


def test_four_workers_and_two_servers(undisturbed, tmp_path):
    done = run_gated(
        tmp_path, ["--workers=4", "--servers=2"], lambda _: len(list(tmp_path.glob("gate-*"))) == 4
    )
    assert [worker["slots"] > 0 for worker in done["workers"]] == [True] * 4
    assert outcome(tmp_path / "job") == outcome(undisturbed)


def test_chaos(undisturbed, tmp_path):
    counts = []

    def struck_in_training(log):
        if any(tmp_path.glob("gate-*")):
            counts.append(log.count("is gone") + log.count("takes over"))
        return counts and counts[-1] >= counts[0] + 3

    done = run_gated(tmp_path, ["--workers=2", "--servers=2", "--chaos=3s"], struck_in_training)
    assert sum(done["restarts"].values()) >= 3
    assert done["recoveries"]
    assert outcome(tmp_path / "job") == outcome(undisturbed)


def test_rollbacks_and_a_killed_master(undisturbed, tmp_path, monkeypatch):
    """One rollback comes right after an evaluation, one during another, and both rewind the schedule."""
    monkeypatch.setattr(kilter.torch._optimizers, "_SNAPSHOT_TICKS", 16)
    victims, steps, evaluations = {26: "pserver", 40: "master", 70: "pserver"}, [], []

    def strike():
        steps.append(job.step)
        if job.step in victims:
            kill(tmp_path, victims.pop(job.step))

    def evaluate(model):
        evaluations.append(job.epoch)
        if evaluations == [0, 1]:
            kill(tmp_path, "pserver")
        return real_model.evaluate(model)

    model, job = real_model.make(out=tmp_path, evaluate=evaluate, prefetch=2)
    real_model.train(model, job, strike)
    assert sorted(each["role"] for each in result(tmp_path)["recoveries"]) == ["master", *["pserver"] * 3]
    assert steps != sorted(steps)
    assert outcome(tmp_path) == outcome(undisturbed)


def test_a_compressed_job_replays_a_batch_schedule_through_a_rollback(tmp_path):
    settings = {"max_batch_size": 256, "batch_schedule": "10:64,40:128,70:96", "compress": "bf16"}
    real_model.train(*real_model.make(out=tmp_path / "first", **settings))
    assert result(tmp_path / "first")["updates"] == 9 + 8 + 7 + 3 + 5 + 2 + 9
    victims = ["pserver"]

    def strike():
        if job.step > 60 and victims:
            kill(tmp_path / "again", victims.pop())

    model, job = real_model.make(out=tmp_path / "again", prefetch=2, **settings)
    real_model.train(model, job, strike)
    assert result(tmp_path / "again")["recoveries"]
    assert outcome(tmp_path / "again") == outcome(tmp_path / "first")


def test_ctrl_c_in_a_notebook_then_the_same_cell_again(undisturbed):
    def interrupt():
        if job.step == 60:
            raise KeyboardInterrupt

    model, job = real_model.make(prefetch=1)
    with pytest.raises(KeyboardInterrupt):
        real_model.train(model, job, interrupt)
    assert children(os.getpid()) == []
    steps = []
    real_model.train(model, job, lambda: steps.append(job.step))
    assert steps[0] == 60
    assert job.history == outcome(undisturbed)[1]
    with pytest.raises(kilter.UsageError, match="the job is done"):
        next(job.batches())


def join(out, action):
    """Runs `action` in a further worker of the job in `out`."""

    def worker():
        os.environ["KILTER_OUT"] = str(out)
        torch.set_num_threads(1)  # a fork resets it
        action()

    process = FORK.Process(target=worker)
    process.start()
    return process


def test_workers_that_join_late_differ_or_die(undisturbed, tmp_path):
    out, computed, helpers = tmp_path / "job", tmp_path / "computed", []

    def late():
        def die_with_children():
            computed.touch()
            if job.step >= 70:
                (tmp_path / "children").write_text(json.dumps(children(os.getpid())))
                os.kill(os.getpid(), signal.SIGKILL)

        model, job = real_model.make(prefetch=2)
        real_model.train(model, job, die_with_children)

    def different():
        for changes, said in [
            ({"width": 9}, r"\b9\b"),
            ({"dropout": 0.3}, r"body\.3.*p=0\.3"),
            ({"lr": 0.03}, r"lr.*0\.03"),
            ({"gamma": 0.6}, r"scheduler.*gamma=0\.6"),
            ({"batch_size": 64}, r"batch_size.*64"),
        ]:
            with pytest.raises(kilter.ConflictError, match=said):
                real_model.train(*real_model.make(**changes), lambda: pytest.fail("it was let in"))

    def invite():
        if job.step == 35 and not helpers:
            helpers.extend([join(out, different), join(out, late)])
            helpers[0].join(TIMEOUT)
        if helpers:
            real_model.dawdle(computed)

    model, job = real_model.make(out=out)
    real_model.train(model, job, invite)
    helpers[1].join(TIMEOUT)
    assert [helper.exitcode for helper in helpers] == [0, -signal.SIGKILL]
    assert [worker["slots"] > 0 for worker in result(out)["workers"]] == [True, True]
    assert outcome(out) == outcome(undisturbed)
    prefetchers = json.loads((tmp_path / "children").read_text())
    assert len(prefetchers) == 2
    until(lambda: not any(map(is_alive, prefetchers)))


def test_a_worker_whose_whole_group_gets_sigterm_drains(undisturbed, tmp_path):
    """As from Slurm or systemd: its prefetching process gets the signal too."""
    out, computed, helpers = tmp_path / "job", tmp_path / "computed", []

    def preempted():
        def signal_once():
            if not computed.exists():
                computed.touch()
                os.killpg(os.getpid(), signal.SIGTERM)

        os.setpgid(0, 0)
        real_model.train(*real_model.make(prefetch=1), signal_once)

    def invite():
        if job.step == 10 and not helpers:
            helpers.append(join(out, preempted))
        if helpers:
            real_model.dawdle(computed)

    model, job = real_model.make(out=out)
    real_model.train(model, job, invite)
    helpers[0].join(TIMEOUT)
    assert (helpers[0].exitcode, result(out)["recoveries"]) == (143, [])
    assert outcome(out) == outcome(undisturbed)


def test_one_that_joins_after_the_end_gets_the_final_weights(undisturbed, monkeypatch):
    monkeypatch.setenv("KILTER_OUT", str(undisturbed))
    monkeypatch.setattr(kilter.Client, "_ran_supervised_job", False)
    model, job = real_model.make()
    assert list(job.batches()) == []
    loaded = real_model.Net()
    kilter.torch.load(loaded, undisturbed)
    torch.testing.assert_close(model.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    assert real_model.evaluate(model.eval())["accuracy"] == job.history[-1]["test"]["accuracy"]
    with pytest.raises(kilter.UnsupportedError, match="one job under kilter run"):
        list(real_model.make()[1].batches())
