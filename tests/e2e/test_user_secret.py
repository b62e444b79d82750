"""With no etcd and no KILTER_SECRET_FILE, Paddle's servers and the hand-off serve only their own user."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from jobs import KILTER
from launching import says
from standalone_support import BUILD, Client, f32, new_address
from test_queue import ERROR, Trainer, write

from bench.paddle import Cluster, new_host

REFUSAL = "give both the same KILTER_SECRET_FILE"


class Stranger:
    """A second user, with copies of the programs, since the build may lie where it cannot look."""

    def __init__(self, folder):
        self.uid, self.folder = 2_000_000 + os.getpid(), folder
        self.secrets = Path(f"/tmp/kilter-{self.uid}")
        os.chown(folder, self.uid, self.uid)
        for library in BUILD.glob("libkilter*.so*"):
            shutil.copy(library, folder)

    def start(self, cluster, program, *words, **options):
        copy = self.folder / program.name
        if not copy.exists():
            shutil.copy(program, copy)
        identity = {"user": self.uid, "group": self.uid, "extra_groups": []}
        env = {"LD_LIBRARY_PATH": str(self.folder), "PATH": os.defpath}
        return cluster.start(copy, *words, cwd=self.folder, env=env, **identity, **options)

    def answers(self, cluster, program, *words, calls):
        """The result of each call, and what was logged."""
        process = self.start(cluster, program, *words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        lines = process.popen.communicate("".join(f"{call}\n" for call in calls), timeout=60)[0].splitlines()
        return [int(line.split()[0]) for line in lines], process.log


@pytest.fixture
def stranger():
    if os.geteuid():
        pytest.skip("only root can act as a second user")
    with tempfile.TemporaryDirectory() as folder:
        yield (stranger := Stranger(Path(folder)))
    shutil.rmtree(stranger.secrets, ignore_errors=True)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def test_a_pserver_gives_a_second_user_no_weights_and_takes_no_gradients(cluster, stranger):
    address, one = new_address(), f"a 4 x{f32(1).tobytes().hex()}"
    cluster.start(KILTER, "pserver", f"-port={address}", "-index=0", cwd=cluster.folder)
    cluster.processes.append(own := Client(cluster.folder / "own.log"))
    assert own.call("open", address, 1) == 0
    own.initialise(a=f32(7))
    calls = f"open {address} 1", f"get {one}", f"push {one}"
    results, log = stranger.answers(cluster, BUILD / "tests/pserver_shell", calls=calls)
    assert (results, own.get("a")) == ([0, -1, -1], 7)
    assert REFUSAL in log
    assert (cluster.folder / "checkpoints").stat().st_mode & 0o777 == 0o700


def test_the_queue_gives_a_second_user_no_tasks_and_takes_no_data_set(cluster, stranger):
    address, data = cluster.free_address(), write(cluster, "data", "a")
    cluster.start(KILTER, "master", f"-port={address}", "-endpoints=")
    calls = f"dataset {write(cluster, 'theirs', 'b')}", "save 600000 stranger"
    results, log = stranger.answers(cluster, BUILD / "tests/queue_puppet", "direct", address, calls=calls)
    assert results == [ERROR, ERROR]
    assert REFUSAL in log
    own = Trainer(cluster, data, address=address)
    assert (own.rest(), own.call("save", 1, "own")) == ([b"a"], 1)


@pytest.mark.parametrize("owned", [False, True])
def test_a_folder_of_secrets_that_others_can_enter_is_not_used(cluster, stranger, owned):
    stranger.secrets.mkdir()
    stranger.secrets.chmod(0o777)
    if owned:
        os.chown(stranger.secrets, stranger.uid, stranger.uid)
    master = stranger.start(cluster, KILTER, "master", f"-port={cluster.free_address()}", "-endpoints=")
    assert master.popen.wait(20) == 2
    assert "is not a folder of this user's alone): name one in KILTER_SECRET_FILE" in master.log


def handoff(hosts, path, *flags, sh="true"):
    flags = "--hosts", hosts, "--handoff", path, f"--termination-log={path}.log", "--timeout=20s", *flags
    return KILTER, "launch", *flags, "--", "sh", "-c", sh


def test_a_second_user_cannot_fetch_a_handoff(cluster, stranger):
    hosts, plan = f"{new_host()} slots=2", cluster.folder / "plan"
    chief = cluster.start(*handoff(hosts, plan, sh=f"echo private >{plan}")).says("published")
    other = stranger.start(cluster, *handoff(hosts, stranger.folder / "plan"))
    assert other.wait() == 2
    assert REFUSAL in other.log
    assert not (stranger.folder / "plan").exists()
    assert cluster.start(*handoff(hosts, cluster.folder / "copy")).wait() == chief.wait() == 0


@pytest.mark.parametrize("mode", [0o600, 0o750])
def test_a_handoff_keeps_its_mode(spawn, tmp_path, mode):
    hosts, plan, copy = f"{new_host()} slots=2", tmp_path / "plan", tmp_path / "copy"
    copy.write_text("private\n")  # The same bytes with a wider mode are no copy.
    copy.chmod(0o666)
    says(spawn(*handoff(hosts, plan, f"--prepare=echo private >{plan}; chmod {mode:o} {plan}")), "published")
    assert spawn(*handoff(hosts, copy)).wait() == 0
    assert (copy.read_text(), copy.stat().st_mode & 0o777) == ("private\n", mode)


def test_a_handoff_between_machines_needs_a_secret(spawn, tmp_path):
    """Only the chief runs, so the other machine is never contacted."""
    plan, secret = tmp_path / "plan", tmp_path / "secret"
    command = handoff(f"{new_host()},192.0.2.1", plan, "--timeout=300ms", sh=f": >{plan}")
    assert "name it in KILTER_SECRET_FILE" in spawn(*command).refusal(2)
    secret.write_text("what both machines have")
    says(spawn(*command, KILTER_SECRET_FILE=str(secret)), "1 of the members have yet to fetch")
