"""The master's decisions are in control.json. Nothing depends on status.json, which is only a report."""

import os
import signal
import threading

import pytest
from jobs import COUNTING, KNOT, model_of, pids, pids_below, scale, status, wait_for

GROWING = [*KNOT, "--max-batch-size", 128, "--epochs", 12]


@pytest.fixture
def deletions(out):
    """Deletes the report every 100 ms. The list gains an item each time that there was one to delete."""
    deleted, over = [], threading.Event()

    def keep_deleting():
        while not over.wait(0.1):
            if (out / "status.json").exists():
                deleted.append((out / "status.json").unlink())

    thread = threading.Thread(target=keep_deleting)
    thread.start()
    yield deleted
    over.set()
    thread.join()


def decisions(now):
    return {key: now[key] for key in ("size", "strategy", "batch_schedule", "faulty_workers")}


def test_a_job_whose_report_keeps_vanishing_outlives_its_master(count, spawn, out, gate, calm, deletions):
    gate.hold_after(0)
    job = count("--workers", 3, "--verify", 1, "--strategy", "partitioned-ps", worker=GROWING)
    wait_for(lambda: len(pids(out, "worker")) == 3)
    wrong = spawn(COUNTING, "--gate", gate.path, *GROWING, "--wrong-bits", KILTER_OUT=str(out))
    wait_for(lambda: wrong.pid in pids(out, "worker"))
    gate.creep_until(out, lambda now: now.get("faulty_workers"), "the wrong gradient to be found")
    scale(out, "--workers", 4, "--servers", 2)
    wait_for(lambda: len(pids(out, "worker")) == 4)
    gate.hold_after(400)
    wait_for(lambda: status(out).get("step", 0) >= 400 and gate.held())
    wait_for(lambda: len(pids(out, "pserver")) == 2)
    before = decisions(status(out))
    assert before["size"] == {"workers": 4, "servers": 2}
    assert "," in before["batch_schedule"]
    assert [worker["pid"] for worker in before["faulty_workers"]] == [wrong.pid]

    (master,) = pids(out, "master")
    os.kill(master, signal.SIGSTOP)  # It must not write another report before it dies.
    wait_for(lambda: not (out / "status.json").exists())
    os.kill(master, signal.SIGKILL)
    wait_for(lambda: pids(out, "master") not in ([], [master]) and status(out).get("step", 0) >= 400)
    assert decisions(status(out)) == before
    assert [len(pids_below(job.pid, role)) for role in ("worker", "pserver")] == [4, 2]

    scale(out, "--workers", 5)  # The supervisor has found the new master, and follows it.
    wait_for(lambda: len(pids_below(job.pid, "worker")) == 5)
    gate.open()
    result = job.result()
    assert result["restarts"] == {"master": 1, "pserver": 0, "worker": 0}
    assert result["batch_schedule"].startswith(before["batch_schedule"])
    assert result["faulty_workers"] == before["faulty_workers"]
    assert len(deletions) > 1
    assert model_of(out) == calm(*GROWING, "--batch-schedule", result["batch_schedule"])


def test_a_frozen_master_does_not_hold_up_its_supervisor(count, out, gate):
    gate.hold_after(20)
    job = count("--timeout", "1h")
    gate.advance(out, 20)
    (master,), (worker,) = pids(out, "master"), pids(out, "worker")
    os.kill(master, signal.SIGSTOP)
    os.kill(worker, signal.SIGKILL)
    wait_for(lambda: pids_below(job.pid, "worker") not in ([], [worker]), "a replacement")
    os.kill(master, signal.SIGCONT)
    gate.open()
    assert job.result()["restarts"]["worker"] == 1
