"""Workers under wrappers, when all of a job's own processes are killed at once."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import ssh_hosts
from jobs import COUNTING, KILTER, descendants, is_alive, wait_for

from bench import network


def kill_all_of_kilter(*roots):
    """They are stopped first, so that none can clean up after another."""
    everything = [pid for root in roots for pid in (root, *descendants(root))]
    own = [pid for pid in everything if Path(f"/proc/{pid}/exe").resolve() == KILTER]
    assert any(Path(f"/proc/{pid}/comm").read_text() == "kilter-keeper\n" for pid in own)
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in reversed(own):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


@contextlib.contextmanager
def expecting_the_end_of(pids):
    try:
        yield
        wait_for(lambda: not any(map(is_alive, pids)), "the workers to end")
    finally:
        for pid in filter(is_alive, pids):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("wrapper", ["", "timeout 1h", "setsid --wait"])
def test_a_wrapped_worker_ends_when_all_of_kilter_is_killed(spawn, out, gate, wrapper):
    gate.hold_after(5)
    script = f'{wrapper} "$0" --gate "$1"; echo over'
    job = spawn(KILTER, "run", "--out", out, "--", "sh", "-c", script, COUNTING, gate.path)
    with expecting_the_end_of(wait_for(gate.held)):
        kill_all_of_kilter(job.pid)


def test_so_does_one_that_has_yet_to_join(spawn, out):
    job = spawn(KILTER, "run", "--out", out, "--", "sh", "-c", "sleep 3600 & echo pid $!; wait")
    wait_for(lambda: "pid" in job.stdout)
    with expecting_the_end_of([int(job.stdout.split()[-1])]):
        kill_all_of_kilter(job.pid)


def test_so_does_one_on_another_host(spawn, out, gate, tmp_path):
    if reason := ssh_hosts.why_not():
        pytest.skip(reason)
    with network.Network() as net, net.switch.entered():
        farm = ssh_hosts.Farm(net, spawn, tmp_path / "ssh")
        host = farm.host("a")
        gate.hold_after(5)
        worker = ["sh", "-c", '"$0" --gate "$1"; echo over', COUNTING, gate.path]
        job = farm.start(KILTER, "run", "--out", out, "--hosts", host.address, "--", *worker)
        mark = wait_for(lambda: next(tmp_path.glob("gate.*"), None))
        with expecting_the_end_of([host.processes()[int(mark.suffix[1:])]]):
            kill_all_of_kilter(job.pid, host.init.pid)
