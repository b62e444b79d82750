"""Telling a slot that gets its workers killed from workers that are preempted."""

import signal

import pytest
from jobs import KILTER, counts, pids, status, wait_for

KILLER = ["--crash-record", 777, "--crash-by-kill"]


def records_in(line):
    return line.rpartition("records ")[2].split()


@pytest.mark.parametrize(
    ("flags", "mode"),
    [(["--workers", 3], []), (["--workers", 2], ["--async"])],
    ids=["exact", "async"],
)
def test_a_record_that_gets_its_worker_killed_fails_the_job_and_is_named(count, out, flags, mode):
    job = count(*flags, worker=[*KILLER, *mode])
    line = job.refusal(1)
    assert "ended 10 workers in turn" in line
    assert "777" in records_in(line) and len(records_in(line)) <= 2
    assert job.stderr.count("is gone") <= 15
    assert status(out)["state"] == "failed"


def test_workers_that_always_exit_with_143_fail_the_job_and_the_slot_is_named(count):
    job = count("--workers", 2, worker=["--quit-step", 5, "--quit-status", 143])
    line = job.refusal(1)
    assert "of step 5 (epoch 1) ended 10 workers in turn" in line
    assert len(records_in(line)) == 2
    assert job.stderr.count("is gone") <= 16


def test_a_master_with_no_supervisor_names_the_record_too(roles, gate):
    gate.open()
    master, _ = roles.start("master"), roles.start("pserver")
    for _ in range(11):  # The first has all the slots of the step, and the others have this one alone.
        assert roles.worker(*KILLER).wait() == -signal.SIGKILL
    assert "777" in records_in(master.refusal(1))


def test_preemptions_that_also_take_idle_workers_never_convict_a_slow_slot(roles, out, gate):
    """The first step has no usual time, so under a long timeout its one slot has one worker at a time."""

    def kill(worker):
        worker.end()
        wait_for(lambda: f"worker {worker.pid} is gone" in master.stderr)

    gate.hold_after(0)
    master, _ = roles.start("master", "--timeout", "1h"), roles.start("pserver")
    for turn in range(1, 13):
        holder = roles.worker("--slots", 1)
        wait_for(lambda holder=holder: holder.pid in gate.held())
        if turn % 4 == 0:
            idle = roles.worker("--slots", 1)
            wait_for(lambda idle=idle: idle.pid in pids(out, "worker"))
            kill(idle)
        kill(holder)
    gate.open()
    assert [roles.worker("--slots", 1).wait(), master.wait()] == [0, 0]
    assert (counts(out) == 3).all()


def test_a_command_that_exits_with_143_before_it_joins_gets_a_few_tries(spawn, out):
    job = spawn(KILTER, "run", "--out", out, "--", "sh", "-c", "echo started; exit 143")
    assert "exited with status 143 before it joined" in job.refusal(1)
    assert job.stdout.count("started") == 10
