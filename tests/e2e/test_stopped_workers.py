"""Workers that are stopped by a signal, as the terminal stops those that prompt."""

import os
import pty
import signal
import sys

import pytest
from jobs import COUNTING, KILTER, counts, descendants, stat_of, wait_for

# Makes the terminal that its first word names the controlling one, and runs the rest in its foreground.
ON_TERMINAL = (
    "import os, sys; os.setsid(); os.set_inheritable(os.open(sys.argv[1], os.O_RDWR), True);"
    "os.execv(sys.argv[2], sys.argv[2:])"
)


@pytest.fixture
def run_on_terminal(spawn, out):
    ends = pty.openpty()

    def start(*words):
        return spawn(
            sys.executable, "-c", ON_TERMINAL, os.ttyname(ends[1]), KILTER, "run", "--out", out, *words
        )

    yield start
    for end in ends:
        os.close(end)


@pytest.mark.parametrize(
    ("flags", "prompt", "stopped_by"),
    [
        ([], f"{sys.executable} -c 'import getpass; getpass.getpass()'", "SIGTTOU"),
        (["--hosts", "localhost"], "read answer < /dev/tty", "SIGTTIN"),
    ],
    ids=["getpass", "a read under an agent"],
)
def test_workers_that_prompt_fail_the_job_with_the_cause(run_on_terminal, flags, prompt, stopped_by):
    job = run_on_terminal(*flags, "--", "sh", "-c", f"echo started; {prompt}")
    line = job.refusal(1)
    assert f"was stopped ({stopped_by}) for using the terminal" in line
    assert "environment variable" in line
    assert job.stdout.count("started") == 3


def test_a_job_goes_on_without_the_workers_that_prompt(run_on_terminal, out, gate, tmp_path):
    gate.hold_after(5)
    script = 'if mkdir "$1/first"; then "$0" --gate "$2"; else echo asking; read answer < /dev/tty; fi'
    job = run_on_terminal("--workers", 2, "--json", "--", "sh", "-c", script, COUNTING, tmp_path, gate.path)
    wait_for(lambda: job.stderr.count("for using the terminal") == 3)
    gate.open()
    assert job.result()["restarts"]["worker"] == 2
    assert (counts(out) == 3).all()


def test_stand_ins_for_frozen_workers_are_bounded(spawn, out):
    job = spawn(KILTER, "run", "--out", out, "--", "sh", "-c", 'kill -STOP $$; exec "$0"', COUNTING)
    wait_for(lambda: "no more are started" in job.stderr)
    frozen = [pid for pid in descendants(job.pid) if stat_of(pid)[0] == "T"]
    assert len(frozen) == 4
    os.kill(frozen[0], signal.SIGCONT)
    assert job.wait() == 0
    assert (counts(out) == 3).all()
