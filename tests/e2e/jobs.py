"""Starting real Kilter processes, and watching them."""

import collections
import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np

from bench.paddle import call_etcd

ROOT = Path(__file__).resolve().parents[2]
KILTER = Path(os.environ.get("KILTER_BIN", ROOT / "build/kilter")).resolve()
COUNTING = KILTER.parent / "tests/counting"
CONCRETE = ROOT / "examples/data/concrete.csv"
PATIENCE_S = 120
KNOT = ["--knot", "--table"]  # a counting model whose bytes depend on every version that a worker pulled


def wait_for(condition, what="the condition", pause_s=0.005):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause_s)
    return value


def stat_of(pid):
    """The state and the parent of a process, or None."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], int(fields[1])
    except (OSError, IndexError):
        return None


def is_alive(pid):
    stat = stat_of(pid)
    return stat is not None and stat[0] not in "ZX"


def descendants(root):
    parents = {
        int(name): stat[1] for name in os.listdir("/proc") if name.isdigit() and (stat := stat_of(name))
    }
    found = [root]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return [pid for pid in found[1:] if is_alive(pid)]


def role_of(pid):
    """Of a supervisor's child. None for the keeper, and for one that is not running its program."""
    try:
        program, *arguments = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    except OSError:
        return None
    if program == str(COUNTING):
        return "worker"
    return arguments[0] if arguments and arguments[0] in ("master", "pserver", "worker") else None


def pids_below(supervisor, role):
    return [pid for pid in descendants(supervisor) if role_of(pid) == role]


def status(folder):
    """{} until the folder holds a job."""
    done = subprocess.run([KILTER, "status", folder, "--json"], capture_output=True, text=True, check=False)
    return json.loads(done.stdout) if done.returncode == 0 else {}


def last_report(folder):
    """What the master last wrote, which outlives it and may lag behind the status. {} before the first."""
    try:
        return json.loads((folder / "status.json").read_text())
    except FileNotFoundError:
        return {}


def reported_at(folder):
    """The time of the last report, in seconds."""
    return wait_for(lambda: last_report(folder), "a report")["master"]["reported_us"] / 1e6


def pids(folder, role):
    return [process["pid"] for process in status(folder).get("processes", []) if process["role"] == role]


def holders(folder):
    """The servers that hold partitions."""
    return [process["pid"] for process in status(folder).get("processes", []) if process.get("partitions")]


def slots_of(folder, pid):
    """That this worker has committed."""
    return sum(worker["slots"] for worker in status(folder).get("workers", []) if worker["pid"] == pid)


def replayed(result):
    return sum(recovery["steps_replayed"] for recovery in result["recoveries"])


def scale(folder, *flags):
    done = subprocess.run(
        [KILTER, "scale", folder, *map(str, flags)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def has_settled(now, workers, servers, replicas, spares=0):
    """Whether a status of `train` or `run` shows that size, with every copy made."""
    found = collections.Counter(
        process["role"] if process.get("partitions", 1) else "spare" for process in now.get("processes", [])
    )
    wanted = collections.Counter(
        master=1, standby=replicas > 1, worker=workers, pserver=servers, spare=spares
    )
    return found == wanted and now["replicas"] == min(replicas, servers) and not now["moving"]


def manifests(folder):
    return sorted((folder / "checkpoints").glob("*/manifest.json"))


def model_of(folder):
    return (folder / "model.safetensors").read_bytes()


def tensor(folder, name):
    content = (folder / "model.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    entry = json.loads(content[8 : 8 + length])[name]
    begin, end = (8 + length + offset for offset in entry["data_offsets"])
    return np.frombuffer(content[begin:end], {"F32": "<f4", "U64": "<u8"}[entry["dtype"]]).reshape(
        entry["shape"]
    )


def counts(folder):
    """Of the counting model."""
    return tensor(folder, "counts") - 1024


class Process:
    def __init__(self, command, output, environment=None):
        self._out, self._err = output.with_suffix(".out"), output.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                stdout=out,
                stderr=err,
                env={**os.environ, **(environment or {})},
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def running(self):
        return self.popen.poll() is None

    def wait(self):
        return self.popen.wait(PATIENCE_S)

    def result(self):
        assert self.wait() == 0, self.stderr
        return json.loads(self.stdout.splitlines()[-1])

    def refusal(self, exit_status):
        """Its last line, which says why it failed."""
        assert self.wait() == exit_status, self.stderr
        return self.stderr.splitlines()[-1]

    def end(self, number=signal.SIGKILL):
        self.popen.send_signal(number)
        return self.wait()


def hold_at_epoch(proxy, epoch):
    """A job in a bucket that evaluates does not pass an epoch whose record cannot be written. Gives the
    condition that it has come so far."""
    record = f"PUT .*/epochs/{epoch:06}.json"
    proxy.choose_fault = lambda request: "503" if request.matches(record) else None
    return lambda: any(request.matches(record) for request in proxy.requests)


class Gate:
    """Holds counting workers at a step, so that a test need not race the job."""

    def __init__(self, path):
        self.path = path

    def hold_after(self, step):
        draft = self.path.with_name("gate-draft")
        draft.write_text(str(step))
        draft.replace(self.path)

    def open(self):
        self.path.unlink()

    def held(self):
        """The live workers that wait at it."""
        return [pid for mark in self.path.parent.glob("gate.*") if is_alive(pid := int(mark.suffix[1:]))]

    def advance(self, folder, step):
        self.hold_after(step)
        wait_for(lambda: status(folder).get("step") == step and self.held(), f"step {step}")

    def creep_until(self, folder, condition, what="the condition", look=status):
        """Lets the job take a step at a time, for what needs workers to finish their slots. The condition is
        given the status, from `look`."""

        def creep():
            now = look(folder)
            self.hold_after(max(now.get("step", 0) + 1, int(self.path.read_text())))
            return condition(now)

        return wait_for(creep, what, pause_s=0.03)


class Roles:
    """Starts the processes of one job singly, as on several machines. Nothing replaces them."""

    def __init__(self, spawn, out, gate):
        self._spawn, self._gate = spawn, gate
        self.environment = {"KILTER_OUT": str(out), "KILTER_STORE": ""}

    def start(self, *command):
        return self._spawn(KILTER, *command, **self.environment)

    def worker(self, *flags):
        return self._spawn(COUNTING, "--gate", self._gate.path, *flags, **self.environment)


class IoFault:
    def __init__(self, path):
        self._path = path

    @property
    def struck(self):
        return self._path.with_suffix(".fault.struck").exists()

    def wait(self):
        wait_for(lambda: self.struck, "the fault to strike")

    def clear(self):
        self._path.unlink()


class IoFaults:
    """Faults of programs/faulty_io.c, for the processes that are given `environment`."""

    def __init__(self, folder):
        folder.mkdir()
        self._folder, self._count = folder, 0
        self.environment = {
            "IO_FAULTS": str(folder),
            "LD_PRELOAD": str(KILTER.parent / "tests/libfaulty_io.so"),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        }

    def arm(self, action, call, pattern, pid=0):
        self._count += 1
        draft = self._folder / str(self._count)
        draft.write_text(f"{action} {call} {pid} {pattern}")
        return IoFault(draft.rename(draft.with_suffix(".fault")))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Etcd:
    """On loopback; or as one member of a cluster, on `host` of the hosts `cluster` of a bench.network."""

    def __init__(self, spawn, folder, host=None, cluster=()):
        self._spawn, self._folder, self._host, self._cluster = spawn, folder, host, cluster
        self.port = 2379 if host else free_port()
        self.address = f"{host.address if host else '127.0.0.1'}:{self.port}"
        self.url = f"etcd://{self.address}"

    def answers(self):
        """Whether it has a quorum."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open(f"http://{self.address}/health", timeout=5) as reply:
            return b"true" in reply.read()
        return False

    def call(self, path, **fields):
        return call_etcd(f"http://{self.address}", path, **fields)

    def launch(self):
        client = f"http://{self.address}"
        words = ["etcd", "--data-dir", self._folder, "--heartbeat-interval", 20, "--election-timeout", 200]
        words += ["--listen-client-urls", client, "--advertise-client-urls", client]
        if self._host:
            peers = {host.name: f"http://{host.address}:2380" for host in self._cluster}
            own = peers[self._host.name]
            words += ["--name", self._host.name, "--pre-vote", "--initial-advertise-peer-urls", own]
            words += ["--initial-cluster", ",".join(f"{name}={url}" for name, url in peers.items())]
            self.process = self._spawn(*self._host.command(*words, "--listen-peer-urls", own))
        else:
            self.process = self._spawn(*words, "--listen-peer-urls", "http://127.0.0.1:0")

    def wait(self):
        wait_for(lambda: self.answers() or not self.process.running, "etcd")
        assert self.process.running, self.process.stderr

    def start(self):
        self.launch()
        self.wait()
        return self

    def wipe(self):
        self.process.end()
        shutil.rmtree(self._folder)
