"""Runs a command, and watches a Kilter job from outside, as a user's script would."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[1]
KILTER = Path(os.environ.get("KILTER_BIN", ROOT / "build/kilter"))
CONCRETE = ROOT / "examples/data/concrete.csv"
PATIENCE_SECONDS = 600
STEPS_UNDER_WAY = 1

T = TypeVar("T")
Self = TypeVar("Self", bound="Command")


class Failure(Exception):
    """Something did not happen that should have."""


class Ended(Failure):
    """The command succeeded before what was awaited."""


class Command:
    """A running command, which is ended on leaving its `with` block."""

    def __init__(self, arguments: Sequence[object], environment: dict[str, str] | None = None) -> None:
        self.words = [str(argument) for argument in arguments]
        self.output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.started = time.monotonic()
        self.process = subprocess.Popen(
            self.words, stdin=subprocess.DEVNULL, stdout=self.output, stderr=self.log, env=environment
        )

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.output, self.log:
            self.stop()

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()

    def failure(self, what: str) -> Failure:
        self.log.seek(0)
        return Failure(
            f"{' '.join(self.words)}\n{what}; its last words:\n{''.join(self.log.readlines()[-15:])}"
        )

    def until(self, probe: Callable[[], T | None], pause_seconds: float = 0.02) -> T:
        """Repeats `probe` until it gives something other than None."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            status = self.process.poll()
            if (found := probe()) is not None:
                return found
            if status is not None:
                raise self.failure(f"exited with {status}") if status else Ended("the job ended too soon")
            time.sleep(pause_seconds)
        raise self.failure(f"got no further in {PATIENCE_SECONDS} s")

    def wait(self) -> None:
        """For success."""
        if status := self.until(self.process.poll):
            raise self.failure(f"exited with {status}")

    def printed(self) -> str:
        self.output.seek(0)
        return self.output.read()

    def result(self) -> dict[str, Any]:
        """Waits for success, and gives the JSON on the last line of the output."""
        self.wait()
        return dict(json.loads(self.printed().splitlines()[-1]))


@dataclass(frozen=True)
class Status:
    step: int = 0
    total_steps: int = 0
    replicas: int = 0
    moving: bool = False
    processes: Sequence[dict[str, Any]] = ()
    recoveries: Sequence[dict[str, Any]] = ()

    def pids(self, role: str) -> list[int]:
        return [process["pid"] for process in self.processes if process["role"] == role]


class Job(Command):
    """`kilter train` or `kilter run`."""

    def __init__(self, subcommand: str, folder: Path, *arguments: object) -> None:
        super().__init__([KILTER, subcommand, "--out", folder, "--json", *arguments])
        self.folder = folder

    def status(self) -> Status:
        """An empty one before the job has begun."""
        answer = subprocess.run([KILTER, "status", self.folder, "--json"], capture_output=True, check=False)
        given = json.loads(answer.stdout or "{}")
        return Status(**{field.name: given[field.name] for field in fields(Status) if field.name in given})

    def until_status(self, wanted: Callable[[Status], object], pause_seconds: float = 0.02) -> Status:
        return self.until(lambda: status if wanted(status := self.status()) else None, pause_seconds)

    def scale(self, workers: int) -> None:
        with Command([KILTER, "scale", self.folder, f"--workers={workers}"]) as command:
            command.wait()

    def strike(self, role: str, status: Status, number: int = signal.SIGKILL) -> float:
        """Kills or freezes the first process of `role` in `status`, and gives the seconds until the job has
        passed the step that it had reached. That step is read after the signal, and those that may have been
        under way do not count, so this is too long by a poll or two."""
        victim, reached, lost = status.pids(role)[0], status.step, False

        def passed(now: Status) -> bool:
            nonlocal reached, lost
            if lost:
                return now.step > reached + STEPS_UNDER_WAY
            reached = max(reached, now.step)
            lost = role == "worker" or (victim not in now.pids(role) and bool(now.pids(role)))
            return False

        struck = time.monotonic()
        with suppress(ProcessLookupError):  # the job has just ended, which the wait reports
            os.kill(victim, number)
        try:
            self.until_status(passed, pause_seconds=0.005)
            return time.monotonic() - struck
        finally:
            if number == signal.SIGSTOP:
                with suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGCONT)


def read_bytes_field(path: str, name: str) -> int:
    with suppress(OSError):
        for line in Path(path).read_text().splitlines():
            if line.startswith(name):
                return int(line.split()[1]) * 1024
    return 0


def peak_memory_bytes(pid: int) -> int:
    """The most that the process has had resident; 0 once it is gone."""
    return read_bytes_field(f"/proc/{pid}/status", "VmHWM:")


def proportional_bytes(pid: int) -> int:
    """What it has resident, with each page divided among the processes that share it."""
    return read_bytes_field(f"/proc/{pid}/smaps_rollup", "Pss:")


def written_bytes(pids: Sequence[int]) -> int:
    """As the kernel counts them. Between checkpoints, members write to nothing but their sockets."""
    texts = [Path(f"/proc/{pid}/io").read_text() for pid in pids]
    return sum(int(count) for text in texts for count in re.findall(r"wchar: (\d+)", text))


def cpu_seconds(pid: int) -> float:
    """Of all its threads. The clock's number is the one that clock_getcpuclockid gives."""
    return time.clock_gettime(~pid << 3 | 2)


def family(pid: int) -> list[int]:
    """The process and all its descendants."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member]
    return found
