"""Ordinary users of one machine that has only loopback. Becoming them needs root."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from jobs import CONCRETE, KILTER, PATIENCE_S

from bench import network

# Ids that have no account, and that differ between test runs on one machine.
OWNER = 10_000_000 + 2 * os.getpid()
STRANGER = OWNER + 1


class User:
    """Commands run in the user's home, which only that user may enter."""

    def __init__(self, machine, uid):
        self._machine, self.uid = machine, uid
        self.home = machine.folder / f"home-{uid}"
        self.secrets = Path(f"/tmp/kilter-{uid}")
        self.home.mkdir(0o700)
        shutil.copy(CONCRETE, self.home / "data.csv")
        self.take(self.home)

    def take(self, folder):
        for path in folder, *folder.rglob("*"):
            os.chown(path, self.uid, self.uid)

    def command(self, *words):
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--clear-groups"]
        place = ["env", "--chdir", self.home, f"HOME={self.home}", f"TMPDIR={self._machine.temporary}"]
        return self._machine.host.command(*become, *place, *words)

    def start(self, *words, **environment):
        return self._machine.spawn(*self.command(self._machine.kilter, *words), **environment)

    def run(self, *words, **options):
        return subprocess.run(
            self.command(*words), capture_output=True, text=True, timeout=PATIENCE_S, check=False, **options
        )

    def ask(self, **requests):
        """Runs stranger.py as this user."""
        program = (Path(__file__).parent / "stranger.py").read_text()
        done = self.run(os.path.realpath(sys.executable), "-I", "-c", program, input=json.dumps(requests))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def get(self, *urls, **headers):
        """The status and the text of each reply."""
        return [tuple(reply) for reply in self.ask(get=urls, headers=headers)["get"]]


class Machine:
    """pytest's folders, and perhaps the build's, are closed to other users, so it has an open one."""

    def __init__(self, spawn, host, folder):
        self.spawn, self.host, self.folder = spawn, host, folder
        folder.chmod(0o755)
        self.kilter = shutil.copy(KILTER, folder / "kilter")
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.temporary.chmod(0o1777)
        host.configure("link set dev lo up")

    def user(self, uid):
        return User(self, uid)

    def listeners(self):
        """Every listening socket, as HOST:PORT or, for a Unix socket, as its path or @NAME."""
        rows = [line.split() for line in self.host.run("ss", "-Hln", "--tcp", "--udp", "--unix").splitlines()]
        assert not [row for row in rows if row[0] == "udp"]
        return sorted(row[4] for row in rows if row[1] == "LISTEN")


@contextmanager
def new_machine(spawn):
    if os.geteuid():
        pytest.skip("becoming other users needs root")
    if reason := network.why_not("ss", "setpriv"):
        pytest.skip(reason)
    started = []

    def start(*words, **environment):
        started.append(spawn(*words, **environment))
        return started[-1]

    host = network.Host("shared", 1)
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        try:
            yield Machine(start, host, Path(folder))
        finally:
            os.umask(umask)
            for process in started:
                process.end()
            host.holder.communicate()
            shutil.rmtree(f"/tmp/kilter-{OWNER}", ignore_errors=True)
