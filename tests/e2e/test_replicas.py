"""Two copies of every partition, and a standby master."""

import os
import re
import signal

import pytest
from jobs import KNOT, counts, has_settled, holders, model_of, pids, pids_below, replayed, status, wait_for

NO_CHECKPOINT = ["--checkpoint-interval", "1h"]


def settle(out, gate, workers, servers, replicas=2):
    gate.creep_until(out, lambda now: has_settled(now, workers, servers, replicas), "every copy to be there")


@pytest.mark.parametrize("replicas", [2, 1])
def test_a_server_dies_after_taking_a_push_and_before_answering(count, out, gate, io_faults, calm, replicas):
    gate.hold_after(20)
    job = count(*NO_CHECKPOINT, worker=["--knot"])
    gate.advance(out, 20)
    job.end(signal.SIGTERM)
    gate.hold_after(30)
    job = count(
        "--servers", 2, "--replicas", replicas, *NO_CHECKPOINT, worker=["--knot"], **io_faults.environment
    )
    gate.advance(out, 30)
    assert status(out)["replicas"] == replicas
    kill = io_faults.arm("kill", "write", "socket:*", holders(out)[0])  # the worker has pulled already
    gate.open()
    result = job.result()
    assert (kill.struck, result["restarts"]["pserver"]) == (True, 1)
    assert replayed(result) == (0 if replicas == 2 else 30 - 20)
    assert (counts(out) == 3).all()
    assert model_of(out) == calm("--knot")


def test_lost_copies_are_rebuilt_so_every_server_may_die_in_turn(count, out, gate, calm):
    worker = [*KNOT, "--epochs", 12]
    gate.hold_after(20)
    job = count("--workers", 2, "--servers", 3, "--replicas", 2, *NO_CHECKPOINT, worker=worker)
    gate.advance(out, 20)
    settle(out, gate, 2, 3)
    for victim in holders(out):
        os.kill(victim, signal.SIGKILL)
        # The workers may tell the master of the loss before its own connection does.
        wait_for(lambda victim=victim: re.search(f"pserver {victim} (is gone|cannot be reached)", job.stderr))
        settle(out, gate, 2, 3)
    gate.open()
    result = job.result()
    assert (result["restarts"]["pserver"], replayed(result)) == (3, 0)
    assert model_of(out) == calm(*worker)


def test_losing_every_copy_goes_back_to_the_checkpoint(count, out, gate, calm):
    gate.hold_after(20)
    job = count("--replicas", 2, *NO_CHECKPOINT, worker=KNOT)
    gate.advance(out, 20)
    victims = holders(out)
    for number in signal.SIGSTOP, signal.SIGKILL:
        for victim in victims:
            os.kill(victim, number)
    gate.open()
    result = job.result()
    assert (result["restarts"]["pserver"], replayed(result)) == (2, 20)
    assert model_of(out) == calm(*KNOT)


@pytest.mark.parametrize(
    ("role", "replicas"),
    [
        ("pserver", 2),
        pytest.param("pserver", 1, marks=pytest.mark.slow),
        pytest.param("master", 2, marks=pytest.mark.slow),
        pytest.param("master", 1, marks=pytest.mark.slow),
    ],
)
def test_a_frozen_process_is_evicted_and_does_no_harm_when_it_wakes(count, out, gate, calm, role, replicas):
    """With one replica it is the only one of its role, and the job depends on its stand-in."""
    worker = [*KNOT, "--epochs", 12]
    gate.hold_after(20)
    job = count("--workers", 2, "--replicas", replicas, "--timeout", "1s", *NO_CHECKPOINT, worker=worker)
    gate.advance(out, 20)
    settle(out, gate, 2, replicas, replicas)
    frozen, step = pids(out, role)[0], int(gate.path.read_text())
    os.kill(frozen, signal.SIGSTOP)
    gate.advance(out, step + 40)
    assert frozen not in pids(out, role)
    gate.hold_after(step + 140)  # it wakes while the job runs
    os.kill(frozen, signal.SIGCONT)
    gate.creep_until(out, lambda _: len(pids_below(job.pid, role)) == replicas, "the surplus to leave")
    settle(out, gate, 2, replicas, replicas)
    gate.open()
    result = job.result()
    assert role in [recovery["role"] for recovery in result["recoveries"]]
    assert (replayed(result) > 0) == ((role, replicas) == ("pserver", 1))
    assert model_of(out) == calm(*worker)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_standby_takes_over_and_another_stands_by(count, out, gate, calm, number):
    worker = [*KNOT, "--epochs", 12]
    gate.hold_after(20)
    job = count("--replicas", 2, *NO_CHECKPOINT, worker=worker)
    gate.advance(out, 20)
    for _ in range(2):
        settle(out, gate, 1, 2)
        os.kill(master := pids(out, "master")[0], number)
        gate.creep_until(out, lambda _, master=master: pids(out, "master") not in ([], [master]))
    settle(out, gate, 1, 2)
    gate.open()
    assert replayed(job.result()) == 0
    assert model_of(out) == calm(*worker)


def test_a_new_master_removes_the_drafts_of_reports_that_a_killed_one_left(count, out, gate):
    gate.hold_after(20)
    count()
    gate.advance(out, 20)
    drafts = [out / f"{name}.0123456789abcdef.tmp" for name in ("status.json", "history.jsonl", "plan.json")]
    for draft in drafts:
        draft.touch()
    os.kill(pids(out, "master")[0], signal.SIGKILL)
    gate.advance(out, 22)
    wait_for(lambda: not any(draft.exists() for draft in drafts), "the drafts to go")
