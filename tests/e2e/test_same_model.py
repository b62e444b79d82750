"""The promise: the model does not depend on who ran the job, or on who died."""

import collections
import contextlib
import hashlib
import os
import random
import signal
import time

import pytest
from jobs import CONCRETE, COUNTING, KILTER, counts, pids_below, status, tensor

MLP = [
    CONCRETE,
    "--model",
    "mlp",
    "--hidden",
    "32,16",
    "--batch-size",
    64,
    "--slots",
    8,
    "--epochs",
    12,
    "--clip-norm",
    1,
]


def train(spawn, out, *flags):
    result = spawn(KILTER, "train", *MLP, "--out", out, "--json", *flags).result()
    assert result["model_sha256"] == hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()
    return result


def test_any_number_of_workers_and_servers_on_either_store(spawn, tmp_path, etcd):
    models = set()
    for store in [], ["--store", etcd.url]:
        for workers, servers in (1, 1), (3, 2), (8, 3):
            out = tmp_path / f"job-{len(store)}-{workers}"
            result = train(spawn, out, "--workers", workers, "--servers", servers, *store)
            assert sum(worker["slots"] > 0 for worker in result["workers"]) == workers
            assert len(list(max((out / "checkpoints").iterdir()).glob("server-*.bin"))) == servers
            assert (out / "store.db").exists() != bool(store)
            models.add(result["model_sha256"])
    assert len(models) == 1
    assert train(spawn, tmp_path / "other", "--seed", 1)["model_sha256"] not in models


def kill_at_random(job, out, rng, struck):
    """Kills 25 processes if the job lasts that long: some as it starts, the rest at random points of it."""
    for point in [0] * 5 + sorted(rng.random() for _ in range(20)):
        victims, now = [], {}
        while job.running and not victims:
            time.sleep(rng.uniform(0, 0.01))  # to vary the moment
            now = status(out) if point else {}
            if now.get("step", 0) >= point * (now.get("total_steps") or 1):
                role = rng.choice(["master", "pserver", "worker"])
                victims = pids_below(job.pid, role)
        if victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rng.choice(victims), signal.SIGKILL)
                struck["at start-up"] += not any((out / "checkpoints").glob("*"))


def survive_100_kills(spawn, tmp_path, io_faults, command, steps):
    """Yields jobs' folders and results, until 100 of their processes have been killed and replaced.
    The jobs take the two transports in turn."""
    last = f"*step{steps:010}"
    final_save = [
        f"{last}/server-0.bin",
        f"{last}/manifest.json.*",
        "*/model.safetensors.*",
        "*/result.json.*",
    ]
    rng, struck = random.Random(1), collections.Counter()
    for number in range(50):
        kills = [io_faults.arm("kill", "fsync", pattern) for pattern in final_save]
        out = tmp_path / f"job-{number}"
        flags = ["--out", out, "--json", "--workers", 3, "--servers", 2, "--checkpoint-interval", "20ms"]
        flags += ["--transport", "tcp" if number % 2 else "auto"]
        job = spawn(KILTER, command[0], *flags, *command[1:], **io_faults.environment)
        kill_at_random(job, out, rng, struck)
        result = job.result()
        assert all(kill.struck for kill in kills), "a process was killed at every stage of the final save"
        assert not list(out.glob("*.json.*.tmp")) + list(out.glob("model.*.tmp"))
        struck.update(result["restarts"])
        yield out, result
        if min(struck.values()) >= 5 and struck.total() - struck["at start-up"] >= 100:
            return
    pytest.fail(f"too few kills struck: {struck}")


@pytest.mark.slow
def test_100_kills_leave_the_same_model(spawn, tmp_path, io_faults):
    calm = train(spawn, tmp_path / "calm", "--workers", 1)
    for out, result in survive_100_kills(spawn, tmp_path, io_faults, ["train", *MLP], calm["steps"]):
        assert (out / "model.safetensors").read_bytes() == (tmp_path / "calm/model.safetensors").read_bytes()
        assert result["samples"] == calm["samples"]


@pytest.mark.parametrize("staleness", [None, 3], ids=["exact", "async"])
@pytest.mark.slow
def test_100_kills_count_every_record_once_an_epoch(spawn, tmp_path, io_faults, staleness):
    mode, commits = (["--async", "--staleness", staleness], 5 * 63 * 8) if staleness else ([], 5 * 63)
    command = ["run", "--", COUNTING, "--table", "--epochs", 5, *mode]
    for out, result in survive_100_kills(spawn, tmp_path, io_faults, command, commits):
        assert not staleness or 0 < result["max_staleness"] <= staleness
        assert (counts(out) == 5).all()
        assert tensor(out, "table.keys").tolist() == list(range(1003))
        assert tensor(out, "table.rows") == pytest.approx(5, abs=1e-5)
        assert result["samples"] == 5 * 1003


def test_chaos_kills_and_changes_nothing(count, out, gate):
    gate.hold_after(100)
    job = count("--workers", 2, "--servers", 2, "--chaos", "20ms")
    while job.running and job.stderr.count("chaos: killing") < 10:
        time.sleep(0.01)
    gate.open()
    assert sum(job.result()["restarts"].values()) >= 5
    assert (counts(out) == 3).all()
