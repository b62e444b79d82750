"""A job goes on, and recovers, while nobody reads its output."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from jobs import CONCRETE, COUNTING, KILTER, PATIENCE_S, counts, last_report, pids_below, status, wait_for


class Unread:
    """A pipe that is full, or a terminal that is stopped as by Ctrl-S."""

    def __init__(self, kind):
        self._is_terminal = kind == "terminal"
        self.reader, self.writer = pty.openpty() if self._is_terminal else os.pipe()
        if self._is_terminal:
            termios.tcflow(self.writer, termios.TCOOFF)
            return
        os.set_blocking(self.writer, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(self.writer, b"\n" * 4096)
        os.set_blocking(self.writer, kind != "non-blocking pipe")

    def read_all(self):
        """Lets it flow, until the last process has closed it."""
        if self._is_terminal:
            termios.tcflow(self.writer, termios.TCOON)
        os.close(self.writer)
        pieces = []
        with (
            open(self.reader, "rb", buffering=0) as reader,
            contextlib.suppress(OSError),
        ):  # A terminal ends with EIO.
            while select.select([reader], [], [], PATIENCE_S)[0] and (piece := reader.read(1 << 20)):
                pieces.append(piece)
        return b"".join(pieces).decode().strip().replace("\r\n", "\n")


@pytest.fixture
def start():
    processes = []

    def start_one(*words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        # AddressSanitizer keeps up to 256 MB of freed memory by default, which would look like growth.
        sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=8"
        environment = {**os.environ, "TERM": "xterm", "ASAN_OPTIONS": sanitizer}
        processes.append(
            subprocess.Popen([KILTER, *map(str, words)], stdout=stdout, stderr=stderr, env=environment)
        )
        return processes[-1]

    yield start_one
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["pipe", "non-blocking pipe", "terminal"])
def test_run_replaces_a_master_and_finishes_while_its_output_is_not_read(start, out, gate, kind):
    gate.hold_after(20)
    unread = Unread(kind)
    job = start(
        "run", "--out", out, "--", COUNTING, "--gate", gate.path, stdout=unread.writer, stderr=unread.writer
    )
    gate.advance(out, 20)
    (master,) = pids_below(job.pid, "master")
    os.kill(master, signal.SIGKILL)
    gate.open()
    wait_for(lambda: status(out)["state"] == "done", "the job to end")
    assert (counts(out) == 3).all()
    assert job.poll() is None
    shown = unread.read_all()
    assert job.wait(PATIENCE_S) == 0
    assert "live page" in shown.splitlines()[0]
    assert "done:  189 steps" in shown
    assert shown.splitlines()[-1].startswith(f"model: {out}/model.safetensors")


def test_train_recovers_and_gives_its_result_while_standard_error_is_not_read(start, out):
    unread = Unread("pipe")
    model = [CONCRETE, "--model", "linear", "--epochs", 100000, "--workers", 1]
    job = start("train", *model, "--out", out, "--json", stdout=subprocess.PIPE, stderr=unread.writer)
    wait_for(lambda: last_report(out).get("step"), "the first step")
    (master,) = pids_below(job.pid, "master")
    os.kill(master, signal.SIGKILL)
    wait_for(lambda: status(out).get("recoveries"), "the recovery")
    job.terminate()
    with job.stdout:
        assert json.loads(job.stdout.readline())["state"] == "stopped"
    assert "the same command resumes" in unread.read_all().splitlines()[-1]
    assert job.wait(PATIENCE_S) == 128 + signal.SIGTERM


@pytest.mark.threads
def test_single_roles_finish_a_job_while_their_output_is_not_read(start, out):
    unread = Unread("pipe")
    worker = ["worker", CONCRETE, "--model", "linear", "--epochs", 2]
    roles = [start(*words, "--out", out, stderr=unread.writer) for words in (["master"], ["pserver"], worker)]
    wait_for(lambda: status(out).get("state") == "done", "the job to end")
    assert roles[0].poll() is None
    assert "live page" in unread.read_all()
    assert [role.wait(PATIENCE_S) for role in roles] == [0, 0, 0]


FLOOD = """
import os, sys, time
def flood(megabytes):
    for _ in range(megabytes):
        sys.stdout.write(("x" * 9999 + "\\n") * 100)
    open(f"{sys.argv[1]}.{megabytes}", "w").close()
    while os.path.exists(f"{sys.argv[1]}.{megabytes}"):
        time.sleep(0.01)
flood(30)
flood(100)
print("the worker's last words")
sys.exit(3)
"""


def test_a_flood_that_is_not_read_takes_bounded_memory_and_keeps_the_final_error(start, out, tmp_path):
    unread = Unread("pipe")
    worker = [sys.executable, "-c", FLOOD, tmp_path / "written"]
    job = start("run", "--out", out, "--", *worker, stdout=unread.writer, stderr=unread.writer)
    resident_kb = []
    for mark in tmp_path / "written.30", tmp_path / "written.100":
        wait_for(mark.exists, "the flood")
        resident_kb.append(int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())[1]))
        mark.unlink()
    wait_for(lambda: status(out)["state"] == "failed", "the job to fail")
    lines = unread.read_all().splitlines()
    assert job.wait(PATIENCE_S) == 1
    assert resident_kb[1] - resident_kb[0] < 50_000
    assert "exited with status 3" in lines[-1]
    assert "[worker 1] the worker's last words" in lines
    assert lines.count("[worker 1] " + "x" * 9999) == 13000
    assert (out / "logs/worker-1.log").read_text().count("x\n") == 13000


@pytest.mark.parametrize("has_room", [True, False], ids=["spilled", "nowhere to spill"])
def test_output_that_is_read_late_is_whole_or_the_command_fails(start, out, tmp_path, monkeypatch, has_room):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "spill"))
    if has_room:
        (tmp_path / "spill").mkdir()
    unread = Unread("pipe")
    script = '"$0" >/dev/null; seq -f %0999.0f 30000; touch "$1"'
    worker = ["sh", "-c", script, COUNTING, tmp_path / "written"]
    job = start(
        "run", "--out", out, "--workers", 1, "--", *worker, stdout=unread.writer, stderr=unread.writer
    )
    wait_for((tmp_path / "written").exists, "the flood")
    text = unread.read_all()
    numbers = [int(line[-999:]) for line in text.splitlines() if line[-999:].isdigit()]
    assert job.wait(PATIENCE_S) == (0 if has_room else 1)
    if has_room:
        assert numbers == list(range(1, 30001))
        assert not list((tmp_path / "spill").iterdir())
    else:
        assert "lines have been left out: set TMPDIR" in text
        assert numbers[-1] == 30000


def test_a_signal_ends_the_wait_for_a_reader(start, out):
    unread = Unread("pipe")
    master = start("master", "--out", out, stderr=unread.writer)
    wait_for(lambda: last_report(out), "a report")
    wait_for(lambda: master.terminate() or master.poll() is not None, "the master to end", pause_s=0.05)
    assert master.returncode == -signal.SIGTERM
    unread.read_all()
