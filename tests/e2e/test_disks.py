"""Disks that fill or fail, checkpoints that are damaged, and `kilter checkpoint`."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from jobs import COUNTING, KILTER, KNOT, counts, manifests, model_of, pids, status, wait_for
from models_support import kilter, refusal

# Most of the table stays as it is from one checkpoint to the next, so they are incremental.
SPARSE = ["--table", "--records", 4000, "--batch-size", 64, "--epochs", 2]


def audit(action, out, exit_status=0):
    run = kilter("checkpoint", action, out, "--json")
    assert run.returncode == exit_status, run.stderr
    return json.loads(run.stdout)


def states(report):
    return [(entry["step"], entry["state"]) for entry in report["checkpoints"]]


def save_at(count, out, gate, steps, worker=KNOT):
    """Leaves a stopped job with a checkpoint of each step, from three servers."""
    for step in steps:
        gate.hold_after(step)
        job = count("--servers", 3, "--checkpoint-interval", "1h", worker=worker)
        gate.advance(out, step)
        assert job.end(signal.SIGTERM) == 143
    gate.open()


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size - 1)


def empty(path):
    os.truncate(path, 0)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("server-1.bin", flip),
        ("server-2.bin", cut),
        ("server-0.bin", os.remove),
        ("manifest.json", flip),
        ("manifest.json", cut),
        ("manifest.json", empty),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(count, out, gate, calm, name, damage):
    save_at(count, out, gate, [30, 100])
    assert states(audit("verify", out)) == [(30, "ok"), (100, "ok")]
    path = manifests(out)[-1].with_name(name)
    damage(path)
    report = audit("verify", out, 1)
    assert (states(report), report["resume_step"]) == ([(30, "ok"), (100, "damaged")], 30)
    (problem,) = report["checkpoints"][1]["problems"]
    assert str(path) in problem
    assert audit("list", out)["resume_step"] == (100 if (name, damage) == ("server-1.bin", flip) else 30)
    job = count("--servers", 2, worker=KNOT)
    job.result()
    assert str(path) in job.stderr
    assert "resuming from the checkpoint of step 30" in job.stderr
    assert model_of(out) == calm(*KNOT)


def test_a_checkpoint_that_lost_its_manifest_is_unfinished(count, out, gate):
    save_at(count, out, gate, [30, 100])
    manifests(out)[-1].unlink()
    assert states(audit("verify", out)) == [(30, "ok"), (100, "unfinished")]
    job = count(worker=KNOT)
    job.result()
    assert "resuming from the checkpoint of step 30" in job.stderr
    assert (counts(out) == 3).all()


def test_with_every_checkpoint_damaged_the_job_does_not_start_afresh(count, out, gate):
    save_at(count, out, gate, [30])
    path = manifests(out)[-1].with_name("server-0.bin")
    flip(path)
    assert "no checkpoint that can be restored" in refusal("checkpoint", "verify", out, status=1)
    job = count(worker=KNOT)
    assert "no checkpoint" in job.refusal(1)
    assert str(path) in job.stderr
    assert path.exists()


@pytest.mark.slow
def test_damage_in_a_chain_of_changes_costs_only_the_checkpoints_that_need_it(count, out, gate, calm):
    save_at(count, out, gate, [10, 70, 72, 74, 76, 78], SPARSE)
    *_, before, newest = audit("verify", out)["checkpoints"]
    assert newest["own_bytes"] < newest["bytes"] / 4
    shared = min(set(before["files"]) & set(newest["files"]))
    flip(out / "checkpoints" / shared)
    report = audit("verify", out, 1)
    (spared, _), *rest = states(report)
    assert (spared, rest) == (report["resume_step"], [(76, "damaged"), (78, "damaged")])
    job = count(worker=SPARSE)
    job.result()
    assert shared in job.stderr
    assert f"resuming from the checkpoint of step {spared}" in job.stderr
    assert model_of(out) == calm(*SPARSE)


def test_the_table_and_wrong_calls(count, out, gate, tmp_path):
    gate.hold_after(0)
    job = count("--checkpoint-interval", "1h")
    wait_for(gate.held)
    assert audit("list", out) == {"checkpoints": [], "resume_step": None}
    assert audit("verify", out, 1) == {"checkpoints": [], "resume_step": None}
    gate.open()
    job.result()
    (manifest,) = manifests(out)
    size = str(manifest.with_name("server-0.bin").stat().st_size)
    lines = kilter("checkpoint", "list", out).stdout.splitlines()
    assert lines[1].split() == [manifest.parent.name, "189", size, size, "ok"]
    assert "step 189" in lines[2]
    assert "list or verify" in refusal("checkpoint", out)
    assert "name one job folder" in refusal("checkpoint", "verify")
    assert "holds no job" in refusal("checkpoint", "list", tmp_path, status=1)
    (out / "spec.json").unlink()
    assert "spec.json is missing" in refusal("checkpoint", "verify", out, status=1)
    for words in [], ["list"], ["verify"]:
        assert "kilter checkpoint " in kilter("checkpoint", *words, "--help").stdout.partition("Examples:")[2]


@pytest.mark.slow
def test_verify_sees_no_damage_in_what_a_running_job_deletes(count, out):
    job = count("--servers", 2, "--checkpoint-interval", "1ms", worker=[*KNOT, "--epochs", 100_000])
    wait_for(lambda: manifests(out))
    steps = set()
    while len(steps) < 30:
        steps.add(audit("verify", out)["resume_step"])
        assert job.running


@pytest.mark.parametrize(
    ("error", "call", "name"),
    [
        ("ENOSPC", "write", "server-1.bin"),
        ("ENOSPC", "fsync", "server-1.bin"),
        ("EIO", "write", "server-0.bin"),
        ("EIO", "fsync", "manifest.json.*"),
        ("EIO", "rename", "manifest.json"),
    ],
)
def test_a_failing_save_shows_in_the_status_and_spares_the_old_checkpoint(
    count, out, gate, io_faults, calm, error, call, name
):
    gate.hold_after(20)
    job = count("--servers", 2, "--checkpoint-interval", "10ms", worker=KNOT, **io_faults.environment)
    wait_for(lambda: status(out).get("checkpoint_step") == 20)
    fault = io_faults.arm(error, call, f"*/{name}")
    gate.open()
    words = "No space left" if error == "ENOSPC" else "Input/output error"
    wait_for(lambda: status(out).get("step") == 189 and words in status(out).get("checkpoint_error", ""))
    assert audit("verify", out)["resume_step"] == 20
    assert job.running
    assert pids(out, "worker"), "nobody is released before the model is durable"
    fault.clear()
    job.result()
    assert "checkpoints work again" in job.stderr
    assert model_of(out) == calm(*KNOT)


@pytest.mark.parametrize("name", ["server-1.bin", "manifest.json"])
def test_a_checkpoint_that_cannot_be_read_is_named_and_the_one_before_is_used(
    spawn, count, out, gate, io_faults, calm, name
):
    save_at(count, out, gate, [30, 100])
    path = manifests(out)[-1].with_name(name)
    io_faults.arm("EIO", "read", path)
    line = spawn(KILTER, "checkpoint", "verify", out, **io_faults.environment).refusal(1)
    assert f"read {path}: Input/output error" in line
    job = count(worker=KNOT, **io_faults.environment)
    job.result()
    assert f"read {path}: Input/output error" in job.stderr
    assert "resuming from the checkpoint of step 30" in job.stderr
    assert model_of(out) == calm(*KNOT)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("write", "model.safetensors.*"),
        ("close", "model.safetensors*"),
        ("rename", "model.safetensors"),
        ("fsync", "result.json.*"),
        ("read", "server-0.bin"),
    ],
)
def test_a_model_that_cannot_be_written_fails_the_job_and_is_written_by_the_next_run(
    count, out, io_faults, call, name
):
    io_faults.arm("EIO", call, f"*/{name}")
    line = count(**io_faults.environment).refusal(1)
    assert "Input/output error" in line
    assert "run the same command again" in line
    assert status(out)["state"] == "failed"
    assert sum(worker["slots"] for worker in count().result()["workers"]) == 0
    assert (counts(out) == 3).all()


@pytest.fixture
def small_disk(spawn, out):
    """A process in a mount namespace of its own, where the job's folder has room for 2 MB."""
    out.mkdir()
    script = 'mount -t tmpfs -o size=2m kilter "$0" && echo mounted && exec sleep 600'
    holder = spawn("unshare", "--mount", "sh", "-c", script, out)
    wait_for(lambda: holder.stdout or not holder.running)
    if not holder.running:
        pytest.skip(f"no file system can be mounted: {holder.stderr.strip()}")
    return holder


def fill(folder):
    """Takes all the room that there is just now."""
    with (folder / "ballast").open("ab", buffering=0) as ballast, contextlib.suppress(OSError):
        while True:
            ballast.write(bytes(4096))


@pytest.mark.parametrize("worker", [KNOT, [*KNOT, "--evaluate"]], ids=["plain", "with epoch records"])
def test_a_really_full_disk_holds_the_job_until_there_is_room(small_disk, spawn, out, gate, calm, worker):
    gate.hold_after(20)
    command = [KILTER, "run", "--out", out, "--json", "--servers", 2, "--checkpoint-interval", "10ms"]
    command += ["--", COUNTING, "--gate", gate.path, *worker]
    job = spawn("nsenter", "--target", small_disk.pid, "--mount", *command)
    out = Path(f"/proc/{small_disk.pid}/root{out}")
    wait_for(lambda: status(out).get("checkpoint_step") == 20)
    wait_for(lambda: fill(out) or not shutil.disk_usage(out).free)
    gate.open()
    wait_for(lambda: "No space left" in status(out).get("checkpoint_error", "") or not job.running)
    wait_for(lambda: "No space left" in status(out).get("waiting_for", "") or not job.running)
    assert job.running
    assert audit("verify", out)["resume_step"] == 20
    (out / "ballast").unlink()
    job.result()
    assert model_of(out) == calm(*worker)
    assert recorded_epochs(out) == ([1, 2, 3] if "--evaluate" in worker else [])


def recorded_epochs(out):
    return [json.loads(path.read_text())["epoch"] for path in sorted(out.glob("epochs/*.json"))]


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_job_waits_until_an_epochs_record_can_be_written(count, out, gate, io_faults, is_stopped):
    fault = io_faults.arm("EIO", "write", "*/epochs/*")
    job = count(worker=["--evaluate"], **io_faults.environment)
    wait_for(lambda: "Input/output error" in status(out).get("waiting_for", "") or not job.running)
    now = status(out)
    assert (now["state"], now["step"]) == ("running", 63)
    assert "figures of epoch 1" in now["waiting_for"]
    if is_stopped:
        assert job.end(signal.SIGTERM) == 143
        job = count(worker=["--evaluate"])
    fault.clear()
    assert job.result()["test"] == {"sum": 3009}
    assert recorded_epochs(out) == [1, 2, 3]


def test_a_damaged_record_of_the_last_epoch_is_named(count, out):
    count(worker=["--evaluate"]).result()
    cut(out / "epochs/000003.json")
    cut(out / "epochs/000003.json")  # The first byte that goes is only the line's end.
    assert "000003.json is damaged" in count(worker=["--evaluate"]).refusal(1)


def test_a_checkpoint_whose_close_fails_does_not_replace_the_good_ones(count, out, gate, calm, io_faults):
    gate.hold_after(20)
    job = count("--checkpoint-interval", "10ms", worker=KNOT, **io_faults.environment)
    wait_for(lambda: status(out).get("checkpoint_step") == 20)
    fault = io_faults.arm("ENOSPC", "close", "*/server-0.bin")
    gate.advance(out, 21)
    fault.wait()
    wait_for(lambda: (now := status(out)).get("checkpoint_error") or now["checkpoint_step"] != 20)
    assert "No space left" in status(out).get("checkpoint_error", "")
    assert audit("verify", out)["resume_step"] == 20
    fault.clear()
    gate.open()
    job.result()
    assert model_of(out) == calm(*KNOT)
