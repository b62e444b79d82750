import functools
import shutil
import subprocess

import pytest
from jobs import COUNTING, KILTER, Etcd, Gate, IoFaults, Process, Roles, model_of

from bench import network, s3


@pytest.fixture
def spawn(tmp_path):
    """Starts a process, which is killed after the test."""
    processes = []

    def start(*command, **environment):
        processes.append(Process(command, tmp_path / f"process-{len(processes)}", environment))
        return processes[-1]

    yield start
    for process in processes:
        process.end()
        print(*process.popen.args, "\n", process.stderr[-4000:])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "job"


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def count(spawn, out, gate):
    """Runs the counting model: 1,003 records, batches of 16 in 8 slots, 3 epochs of 63 steps."""

    def start(*flags, worker=(), **environment):
        command = [
            KILTER,
            "run",
            "--out",
            out,
            "--json",
            *flags,
            "--",
            COUNTING,
            "--gate",
            gate.path,
            *worker,
        ]
        return spawn(*command, **environment)

    return start


@pytest.fixture
def stopped_etcd(spawn, tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    return Etcd(spawn, tmp_path / "etcd")


@pytest.fixture
def etcd(stopped_etcd):
    return stopped_etcd.start()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if reason := s3.why_not():
        pytest.skip(reason)
    with s3.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch, tmp_path):
    """An empty bucket, which every process that the test starts can reach. They have a cache of their own."""
    made = minio.make_bucket()
    for name, value in {**made.environment, "XDG_CACHE_HOME": str(tmp_path / "user-cache")}.items():
        monkeypatch.setenv(name, value)
    return made


@pytest.fixture
def proxy(bucket, minio, monkeypatch):
    """From now on the test's processes reach the bucket through this."""
    with s3.Proxy(minio.address) as made:
        monkeypatch.setenv("AWS_ENDPOINT_URL", made.endpoint)
        yield made


@pytest.fixture
def io_faults(tmp_path):
    return IoFaults(tmp_path / "faults")


@pytest.fixture
def roles(spawn, out, gate):
    """On the embedded store, unless the test sets another."""
    gate.hold_after(20)
    return Roles(spawn, out, gate)


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    """Gives the model file of one undisturbed counting worker with these flags."""

    @functools.cache
    def model(*worker):
        folder = tmp_path_factory.mktemp("calm")
        command = [KILTER, "run", "--out", folder / "job", "--quiet", "--workers", 1, "--", COUNTING, *worker]
        subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)
        return model_of(folder / "job")

    return model


@pytest.fixture
def net():
    if reason := network.why_not("nft", "tc", "etcd"):
        pytest.skip(reason)
    with network.Network() as made, made.switch.entered():
        yield made
