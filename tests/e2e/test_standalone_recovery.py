"""Paddle's pservers and queue when etcd comes back empty, as it does if it lived in the master's pod."""

import os
import re
import shutil
import subprocess

import pytest
from jobs import wait_for
from standalone_support import BUILD, Client, f32
from test_queue import ERROR, Trainer, letters, write

from bench.paddle import Cluster


class Job(Cluster):
    """Two servers have trained: "a" on the first is 11, and "b" on the second is 21."""

    def train(self, folders=("saved", "saved")):
        self.etcd = self.start_etcd()
        self.servers = [self.server(folder=folder).says("is serving") for folder in folders]
        self.client().initialise(a=f32(10), b=f32(20)).push(a=f32(-1), b=f32(-1))
        return self.servers

    def server(self, *flags, address=None, folder="saved"):
        address = address or self.free_address()
        server = self.start(
            *(BUILD / "paddle/pserver", f"-port={address}", f"-etcd-endpoint={self.endpoints}"),
            *("-num-pservers=2", "-etcd-ttl=600", f"-checkpoint-path={self.folder / folder}", *flags),
        )
        server.address = address
        return server

    def client(self):
        self.processes.append(client := Client(self.folder / f"{len(self.processes)}-client.log"))
        assert client.call("find", self.endpoints) == 0, client.log
        return client

    def replace_etcd(self):
        self.etcd.kill()
        self.etcd = self.start_etcd("empty")

    def weights(self):
        client = self.client()
        assert client.call("begin") == 0, "the job starts afresh"
        return client.get("a"), client.get("b")


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


def index_of(server):
    return int(re.search(r"pserver (\d+) is serving", server.says("is serving").log)[1])


def test_a_replacement_leaves_a_running_survivor_its_index_and_restores_the_lost_one(job):
    survivor, lost = job.train()
    assert lost.terminate() == 143
    survivor.freeze()  # so that the replacement is the first to reach the new etcd
    job.replace_etcd()
    assert index_of(job.server()) == 1
    survivor.thaw()
    assert job.weights() == (11, 21)
    assert "/checkpoints/0" in wait_for(lambda: job.keys("/checkpoints/0"))


def test_a_restarted_survivor_keeps_its_index_and_what_it_saved_while_etcd_was_away(job):
    servers = job.train()
    job.etcd.kill()
    for server in servers:
        server.popen.terminate()
    assert [server.wait() for server in servers] == [143, 143]
    job.replace_etcd()
    replacement = job.server().says("waiting a moment")
    assert index_of(job.server(address=servers[0].address)) == 0
    assert index_of(replacement) == 1
    assert job.weights() == (11, 21)


def test_a_save_while_etcd_is_away_counts_when_etcd_returns_with_its_data(job):
    first, _ = job.train()
    job.etcd.kill()
    assert first.terminate() == 143
    job.start_etcd()
    job.server(address=first.address)
    assert job.weights() == (11, 21)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_replacement_with_no_checkpoint_gives_way_to_the_survivor_and_never_starts_afresh(job, restarts):
    survivor, lost = job.train(folders=("first", "second"))
    lost.kill()
    survivor.terminate() if restarts else survivor.freeze()
    job.replace_etcd()
    usurper = job.server(folder="third")
    assert index_of(usurper) == 0
    job.server(address=survivor.address, folder="first") if restarts else survivor.thaw()
    assert usurper.popen.wait(30) == 1
    wait_for(lambda: job.keys("/checkpoints/0"))
    assert job.keys("/ps/0")["/ps/0"].decode() == survivor.address
    again = job.server(folder="third")
    assert again.wait() == 1
    assert "cannot restore pserver 1: the other servers have trained" in again.log.splitlines()[-1]


def test_an_empty_server_that_came_before_the_survivor_is_not_initialised_afresh(job):
    lost, survivor = job.train(folders=("first", "second"))
    lost.kill()
    assert survivor.terminate() == 143
    job.replace_etcd()
    empty = job.server(folder="third").says("pserver 0 is serving")
    assert index_of(job.server(address=survivor.address, folder="second")) == 1
    client = job.client()
    assert (client.call("begin"), client.offer("a", f32(10))) == (1, 0)
    client.start("finish")
    assert empty.wait() == 1
    assert "cannot restore pserver 0" in empty.log.splitlines()[-1]
    assert not job.keys("/checkpoints/0")


@pytest.mark.parametrize(
    ("spoilt", "flags", "reason"),
    [
        ("pserver-0-*", [], "checksum"),
        ("server-0.json", [], "server-0.json"),
        ("nothing", ["-num-pservers=3"], "it was saved with -num-pservers=2"),
    ],
)
def test_a_server_that_cannot_restore_from_the_folder_says_why(job, spoilt, flags, reason):
    first, second = job.train()
    first.kill()
    second.kill()
    for path in (job.folder / "saved").glob(spoilt):
        path.write_bytes(path.read_bytes()[:-9])
    job.replace_etcd()
    server = job.server(*flags, address=first.address)
    assert server.wait() == 1
    assert re.search(f"cannot restore pserver 0: .*{reason}", server.log.splitlines()[-1])


def test_a_job_with_another_name_starts_afresh_in_the_same_folder(job):
    job.train()
    job.endpoints += "/other"
    assert [index_of(job.server()) for _ in range(2)] == [0, 1]
    assert job.client().initialise(a=f32(1)).get("a") == 1


@pytest.mark.parametrize("server_is", ["first", "second", "last"])
def test_the_queue_goes_on_from_the_pass_of_the_servers_checkpoints(job, server_is):
    servers = job.train()
    master, data = job.start_master(), write(job, "data", "a", "b")
    trainer = Trainer(job, data)
    assert [trainer.read_pass(number) for number in range(3)] == [letters("ab")] * 3
    trainer.release()
    assert [process.terminate() for process in (*servers, master)] == [143] * 3
    job.replace_etcd()
    if server_is == "first":
        job.server(address=servers[0].address).says("is serving")
    master = job.start_master().says("the task queue is at")
    if server_is == "second":
        job.server(address=servers[0].address).says("is serving")
    trainer = Trainer(job, data)
    if server_is == "last":
        job.server(address=servers[0].address)
        master.says("the job had reached pass 3")
    assert trainer.call("pass") == 3
    assert "the job had reached pass 3" in master.log
    assert (trainer.next(), trainer.read_pass(3)) == (ERROR, letters("ab"))


def test_a_launched_trainer_does_not_initialise_servers_that_lost_its_job(job, monkeypatch):
    with os.fdopen(os.memfd_create("memo")) as memo:
        monkeypatch.setenv("KILTER_MEMO", f"/proc/{os.getpid()}/fd/{memo.fileno()}")
        servers = job.train()
        job.start_master()
        assert Trainer(job, write(job, "data", "a")).rest() == [b"a"]
        for server in servers:
            server.kill()
        shutil.rmtree(job.folder / "saved")
        job.replace_etcd()
        job.server(), job.server()
        client = job.client()
        assert client.call("begin") == -1
    assert "the job had reached pass 1, but a pserver has lost its checkpoint" in client.log


def test_a_server_whose_default_folder_cannot_be_written_refuses_to_start(tmp_path):
    (tmp_path / "checkpoints").touch()
    command = [BUILD / "kilter", "pserver", "-index=0"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=10, check=False)
    assert ended.returncode == 1
    assert re.search("-checkpoint-path: .*checkpoints.*; name a folder that can be written", ended.stderr)


def start_in_default_folder(job, **options):
    flags = f"-port={job.free_address()}", f"-etcd-endpoint={job.endpoints}"
    return job.start(BUILD / "kilter", "pserver", *flags, cwd=job.folder.parent, **options).says("is serving")


def test_jobs_with_no_name_keep_apart_in_the_default_folder(tmp_path):
    folders = [tmp_path / name for name in ("first", "beside", "later")]
    for folder in folders:
        folder.mkdir()
    with Job(folders[0]) as first, Job(folders[1]) as beside, Job(folders[2]) as later:
        servers = []
        for weight, job in enumerate([first, beside]):
            job.start_etcd()
            servers.append(start_in_default_folder(job))
            job.client().initialise(a=f32(weight)).push(a=f32(-10))
        assert [server.terminate() for server in servers] == [143, 143]
        later.start_etcd()
        server = start_in_default_folder(later)
        later.client().initialise(a=f32(50)).push(a=f32(-1))
        assert server.terminate() == 143
        for job, weight in (first, 10), (beside, 11), (later, 51):
            start_in_default_folder(job)
            assert job.client().get("a") == weight


def test_a_server_that_its_launcher_restarts_resumes_from_the_default_folder(tmp_path):
    (tmp_path / "job").mkdir()
    with Job(tmp_path / "job") as job, open(os.memfd_create("restart state")) as state:
        environment = {**os.environ, "KILTER_MEMO": f"/proc/{os.getpid()}/fd/{state.fileno()}"}
        job.etcd = job.start_etcd()
        server = start_in_default_folder(job, env=environment)
        job.client().initialise(a=f32(10)).push(a=f32(-1))
        assert server.terminate() == 143
        job.replace_etcd()
        start_in_default_folder(job, env=environment)
        client = job.client()
        assert client.call("begin") == 0, "the job starts afresh"
        assert client.get("a") == 11
