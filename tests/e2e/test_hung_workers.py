"""Workers that hang while their heartbeats go on, and workers that only take long."""

import json

from jobs import COUNTING, counts, pids, reported_at, status, wait_for


def start_master(roles, *flags):
    return roles.start("master", "--timeout", "1s", *flags)


def test_a_worker_that_hangs_before_it_sends_the_initial_weights_is_passed_by(roles, spawn, out, gate):
    gate.open()
    master = start_master(roles)
    hung = roles.worker("--gate-idle")
    wait_for(lambda: pids(out, "worker"))
    gate.hold_after(0)
    wait_for(gate.held)
    roles.start("pserver")
    wait_for(lambda: status(out)["waiting_for"] == f"worker {hung.pid}, for the initial weights")
    assert [spawn(COUNTING, **roles.environment).wait(), master.wait()] == [0, 0]
    assert f"worker {hung.pid} has not finished sending the initial weights" in master.stderr
    assert (counts(out) == 3).all()


def test_a_worker_that_hangs_in_the_only_slot_of_the_first_step_is_passed_by(roles, spawn, out, gate):
    gate.hold_after(0)
    master, _, hung = start_master(roles), roles.start("pserver"), roles.worker("--slots", 1)
    wait_for(gate.held)
    assert [spawn(COUNTING, "--slots", 1, **roles.environment).wait(), master.wait()] == [0, 0]
    assert f"worker {hung.pid} has not finished step 1" in master.stderr
    assert (counts(out) == 3).all()


def test_a_worker_that_hangs_in_an_evaluation_is_passed_by(roles, spawn, out, gate):
    master, _ = start_master(roles), roles.start("pserver")
    hung = roles.worker("--evaluate", "--gate-evaluations")
    wait_for(gate.held)
    assert [spawn(COUNTING, "--evaluate", **roles.environment).wait(), master.wait()] == [0, 0]
    assert f"worker {hung.pid} has not finished an evaluation" in master.stderr
    sums = [json.loads(path.read_text())["test"]["sum"] for path in sorted((out / "epochs").iterdir())]
    assert sums == [1003, 2006, 3009]


def test_a_lone_slow_evaluation_is_no_fault(count, out, gate):
    gate.hold_after(0)
    job = count("--timeout", "1s", worker=["--evaluate", "--gate-evaluations"])
    wait_for(gate.held)
    since = reported_at(out)
    wait_for(lambda: reported_at(out) > since + 4.5)
    gate.open()
    assert job.result()["restarts"]["worker"] == 0
    assert "passed by" not in job.stderr
