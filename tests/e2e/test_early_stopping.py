"""Jobs that end at a step, evaluate by steps, stop early and keep their best, on the counting model."""

import json
import os
import signal

import numpy as np
import pytest
from jobs import (
    COUNTING,
    KILTER,
    KNOT,
    counts,
    holders,
    is_alive,
    manifests,
    model_of,
    pids,
    status,
    wait_for,
)

# The counts add up to 16 a step, so step 30 is the best, and the evaluation of step 50 ends the job.
STOPPING = [*KNOT, "--eval-every", 10, "--evaluation-slots", 8]
STOPPING += ["--goal", 480, "--monitor", "error", "--patience", 2]


def records(out):
    return [json.loads(path.read_text()) for path in sorted(out.glob("epochs/*.json"))]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))


def test_it_stops_at_the_same_step_with_the_same_bytes_whatever_dies(
    spawn, count, out, gate, io_faults, calm, tmp_path
):
    alone = tmp_path / "alone"
    wanted = spawn(
        KILTER, "run", "--out", alone, "--json", "--workers", 1, "--", COUNTING, *STOPPING
    ).result()
    assert (wanted["best_step"], wanted["steps"], wanted["stopped_early"]) == (30, 50, True)
    assert wanted["valid"]["error"] == 0
    assert model_of(alone) == calm(*KNOT, "--max-steps", 30)

    def evaluating(step):
        gate.hold_after(step - 1)
        wait_for(lambda: status(out).get("step") == step and gate.held(), f"the evaluation of step {step}")

    gate.hold_after(0)
    faults = [
        io_faults.arm("kill", "fsync", "*/epochs/000002.json*"),  # The master has judged a new best.
        io_faults.arm("kill", "write", "*-step0000000030/server-0.bin*"),  # A server is saving the best.
        io_faults.arm("kill", "rename", "*-step0000000030/manifest.json"),  # The master has yet to pin it.
        io_faults.arm("kill", "write", "*-step0000000050/server-0.bin*"),  # The stop has been committed.
        io_faults.arm("kill", "rename", "*/result.json"),
    ]
    flags = ["--workers", 4, "--servers", 2, "--checkpoint-interval", "1h", "--timeout", "60s"]
    job = count(*flags, worker=[*STOPPING, "--gate-evaluations"], **io_faults.environment)
    evaluating(10)
    wait_for(lambda: len(pids(out, "worker")) == 4)
    evaluating(20)
    wait_for(lambda: len(gate.held()) == 4, "all workers to share an evaluation")
    for step in 40, 50:
        for victims in gate.held, lambda: pids(out, "master"), lambda: holders(out):
            evaluating(step)
            kill(wait_for(lambda victims=victims: [pid for pid in victims() if is_alive(pid)])[0])
    gate.open()
    result = job.result()

    assert all(fault.struck for fault in faults)
    assert result["restarts"]["worker"] >= 2
    assert sum(worker["slots"] > 0 for worker in result["workers"]) >= 4
    for field in "best_step", "steps", "stopped_early", "valid", "train", "model_sha256":
        assert result[field] == wanted[field]
    assert records(out) == records(alone)


def test_a_built_in_model_stops_at_the_same_step_with_the_same_bytes_whatever_dies(
    spawn, out, io_faults, tmp_path
):
    rng, data = np.random.default_rng(0), tmp_path / "clicks.csv"
    users, items = rng.integers(300, size=(2, 6000))
    clicks = rng.random(6000) < 0.3 + 0.4 * (users % 2)
    rows = (f"u{user},i{item},{click:d}\n" for user, item, click in zip(users, items, clicks, strict=True))
    data.write_text("user,item,click\n" + "".join(rows))
    train = [
        KILTER,
        "train",
        data,
        "--model",
        "deepfm",
        "--valid",
        "30%",
        "--batch-size",
        256,
        "--slots",
        4,
        "--json",
    ]
    train += ["--max-steps", 5000, "--eval-every", 15, "--patience", 2]
    wanted = spawn(*train, "--workers", 1, "--out", tmp_path / "alone").result()
    assert wanted["stopped_early"]
    assert wanted["steps"] == wanted["best_step"] + 30

    periods = 1, wanted["best_period"], wanted["period"]
    holds = [io_faults.arm("hang", "fsync", f"*/epochs/{period:06}.json*") for period in sorted(set(periods))]
    job = spawn(*train, "--workers", 4, "--servers", 2, "--out", out, **io_faults.environment)
    for hold in holds:
        hold.wait()
        for victims in lambda: pids(out, "worker"), lambda: holders(out), lambda: pids(out, "master"):
            kill(wait_for(victims)[0])
        wait_for(lambda: len(pids(out, "worker")) == 4)
        hold.clear()
    result = job.result()
    assert min(result["restarts"].values()) >= len(holds)
    assert sum(worker["slots"] > 0 for worker in result["workers"]) >= 4
    for field in "best_step", "steps", "stopped_early", "valid", "model_sha256":
        assert result[field] == wanted[field]


def test_a_damaged_best_checkpoint_is_replayed_and_a_damaged_model_is_written_from_it(count, out, gate, calm):
    gate.hold_after(45)
    job = count("--checkpoint-interval", "1h", worker=STOPPING)
    wait_for(lambda: status(out).get("step") == 45)
    assert status(out)["best_step"] == 30
    best = manifests(out)[-1].with_name("server-0.bin")
    assert best.parent.name.endswith("30")
    best.write_bytes(best.read_bytes()[:-9] + bytes(9 * [0x55]))
    gate.open()
    assert job.result()["best_step"] == 30
    assert "going back from step 50 to the checkpoint of step 20" in job.stderr
    assert "step 30: loss 1, valid sum 480, valid error 0" in job.stderr
    assert model_of(out) == calm(*KNOT, "--max-steps", 30)

    (out / "model.safetensors").write_bytes(model_of(out)[:-4] + b"1234")
    assert count(worker=STOPPING).result()["best_step"] == 30
    assert model_of(out) == calm(*KNOT, "--max-steps", 30)


@pytest.mark.parametrize("mode", [[], ["--async", "--staleness", 4], ["--max-batch-size", 64]], ids=str)
def test_a_job_ends_at_max_steps_and_evaluates_by_steps_and_at_its_end(count, out, mode):
    growing = ["--batch-schedule", "1:64"] if "--max-batch-size" in mode else []
    result = count("--workers", 2, worker=["--max-steps", 70, "--eval-every", 25, *mode, *growing]).result()
    commits = 8 if "--async" in mode else 1
    assert (result["steps"], result["epochs"], result["stopped_early"]) == (70 * commits, 2, False)
    assert "best_step" not in result
    assert result["samples"] == counts(out).sum() == result["test"]["sum"] == 1003 + 7 * 16
    assert [
        (record["step"] // commits, record["epoch"], record["test"]["sum"]) for record in records(out)
    ] == [
        (25, 1, 400),
        (50, 1, 800),
        (70, 2, 1115),
    ]
    history = json.loads(f"[{','.join((out / 'history.jsonl').read_text().splitlines())}]")
    assert {record["period"] for line in history for record in line["epochs"]} == {1, 2, 3}


def test_a_monitor_that_the_evaluation_does_not_give_fails_the_job_at_once(count):
    line = count(worker=["--eval-every", 1, "--monitor", "loss"]).refusal(1)
    assert "monitors 'loss', but its evaluation gave only 'sum'" in line
