"""Workers that hang while their heartbeats go on, and workers that only take long."""

import json
import os
import signal

import pytest
from jobs import COUNTING, KILTER, counts, is_alive, pids, reported_at, status, wait_for


def start_master(roles):
    return roles.start("master", "--timeout", "1s")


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
    master, _ = roles.start("master", "--timeout", "500ms"), roles.start("pserver")
    hung = roles.worker("--evaluate", "--gate-evaluations")
    wait_for(gate.held)
    assert [spawn(COUNTING, "--evaluate", **roles.environment).wait(), master.wait()] == [0, 0]
    assert f"worker {hung.pid} has not finished the evaluation of step" in master.stderr
    sums = [json.loads(path.read_text())["test"]["sum"] for path in sorted((out / "epochs").iterdir())]
    assert sums == [1003, 2006, 3009]


def test_a_lone_slow_evaluation_is_no_fault(count, out, gate):
    gate.hold_after(0)
    job = count("--timeout", "500ms", worker=["--evaluate", "--gate-evaluations"])
    wait_for(gate.held)
    since = reported_at(out)
    wait_for(lambda: reported_at(out) > since + 2)
    gate.open()
    assert job.result()["restarts"]["worker"] == 0
    assert "passed by" not in job.stderr


@pytest.fixture(params=[[], ["--hosts", "localhost"]], ids=["here", "under an agent"])
def run_script(request, spawn, out, tmp_path):
    """Runs a shell script as the workers. In it, $0 is the counting worker and $1 is a folder for files."""

    def start(script, workers=2):
        flags = ["--out", out, "--json", "--workers", workers, "--timeout", "500ms", *request.param]
        return spawn(KILTER, "run", *flags, "--", "sh", "-c", script, COUNTING, tmp_path)

    return start


def pid_in(path):
    return int(wait_for(lambda: path.exists() and path.read_text()))


def test_a_finished_job_ends_the_worker_that_hangs_at_its_start_and_waits_for_one_that_saves(
    run_script, out, tmp_path
):
    os.mkfifo(tmp_path / "saved")
    job = run_script(
        'if mkdir "$1/first"; then echo $$ > "$1/hung"; exec sleep 3600; fi; "$0";'
        'if mkdir "$1/second"; then read line < "$1/saved"; echo "$line"; fi',
        workers=3,
    )
    hung = pid_in(tmp_path / "hung")
    wait_for(lambda: "had not got through its start, so it was ended" in job.stderr)
    assert not is_alive(hung)
    (tmp_path / "saved").write_text("the upload is complete\n")
    assert job.result()["restarts"]["worker"] == 0
    assert "the upload is complete" in job.stdout
    assert job.stderr.count("so it was ended") == 1
    assert not list((out / "logs").glob("finished-*"))


def test_a_finished_job_exits_though_a_worker_is_stuck_in_a_step(spawn, out, gate, tmp_path):
    gate.hold_after(0)
    script = 'if mkdir "$1/first"; then "$0" --gate "$2"; else "$0"; fi'
    flags = ["--out", out, "--json", "--workers", 2, "--timeout", "500ms"]
    job = spawn(KILTER, "run", *flags, "--", "sh", "-c", script, COUNTING, tmp_path, gate.path)
    (hung,) = wait_for(gate.held)
    job.result()
    assert "so it was ended" in job.stderr
    assert not is_alive(hung)
    assert (counts(out) == 3).all()


def test_the_rest_of_the_script_is_run_though_one_worker_hangs_and_the_other_is_killed(spawn, out, tmp_path):
    script = (
        'if mkdir "$1/first"; then exec sleep 3600; fi; "$0";'
        'if mkdir "$1/second"; then echo $$ > "$1/saving"; exec sleep 3600; fi; echo saved'
    )
    flags = ["--out", out, "--json", "--workers", 2, "--timeout", "500ms"]
    job = spawn(KILTER, "run", *flags, "--", "sh", "-c", script, COUNTING, tmp_path)
    os.kill(pid_in(tmp_path / "saving"), signal.SIGKILL)
    assert job.result()["restarts"]["worker"] == 1
    assert "saved" in job.stdout


def test_the_rest_of_the_script_is_run_once_under_a_wrapper_that_leaves_no_finish_mark(run_script):
    job = run_script('env -u KILTER_LAUNCH "$0"; echo saving; sleep 3', workers=1)
    assert job.result()["restarts"]["worker"] == 0
    assert job.stdout.count("saving") == 1


def evaluate_with(spawn, out, tmp_path, script):
    """Runs a job with one evaluation, in which 20 timeouts are 10 s. Gives it, and the script's pids."""
    script = f"cd {tmp_path}; echo $$ >> runs; {script}"
    worker = [COUNTING, "--epochs", 1, "--evaluate", "--evaluation-script", script]
    job = spawn(
        KILTER,
        "run",
        "--out",
        out,
        "--json",
        "--workers",
        2,
        "--min-workers",
        2,
        "--timeout",
        "500ms",
        "--",
        *worker,
    )
    job.result()
    return job, (tmp_path / "runs").read_text().split()


def test_an_evaluation_that_waits_and_then_computes_in_a_child_is_run_once(spawn, out, tmp_path):
    job, runs = evaluate_with(spawn, out, tmp_path, "sleep 4; timeout 8 sh -c 'while :; do :; done'; true")
    assert len(runs) == 1
    assert "has not finished" not in job.stderr


def test_a_hung_evaluation_is_ended_before_it_is_run_again(spawn, out, tmp_path):
    script = "exec 9> lock; flock -w 1 9 || touch overlapped; if mkdir first; then exec sleep 3600; fi"
    job, runs = evaluate_with(spawn, out, tmp_path, script)
    assert len(runs) == 2
    assert "uses no CPU, so it is ended" in job.stderr
    assert not (tmp_path / "overlapped").exists()
