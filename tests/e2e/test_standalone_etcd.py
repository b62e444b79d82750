"""Standalone pservers and their clients under faults, with a real etcd."""

import json
import os
import re
import shutil
import signal
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from data_files import recordio
from jobs import Etcd, Process, wait_for
from standalone_support import BUILD, Cluster, f32, message, new_address

TWO = "-num-pservers=2"  # "a" lies on the first and "b" on the second
OFTEN = "-checkpoint-interval=20ms"


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    """One for all these tests, which keep apart by the job's name."""
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    folder = tmp_path_factory.mktemp("etcd")
    etcd = Etcd(lambda *command: Process(command, folder / "log"), folder / "data").start()
    yield etcd
    etcd.process.end()


@pytest.fixture
def cluster(tmp_path, etcd):
    cluster = Cluster(tmp_path, etcd)
    yield cluster
    cluster.close()


def index_of(server):
    return int(re.search(r"pserver (\d+) is serving", server.says("is serving").log)[1])


def test_the_keys_read_as_paddles_did(cluster):
    cluster.name = ""
    servers = [cluster.server(TWO).says("is serving") for _ in range(2)]
    before_ns = time.time_ns()
    cluster.client().initialise(param_a=f32(1))
    assert [cluster.value(key) for key in ("/ps_desired", "/ps/0", "/ps/1")] == [
        "2",
        *(server.address for server in servers),
    ]
    record = json.loads(cluster.value("/checkpoints/0"))
    content = Path(record["path"]).read_bytes()
    assert b"param_a" in content  # it hashes to 0xc39eda42
    assert (record["crc32"], record["uuid"]) == (zlib.crc32(content), Path(record["path"]).name)
    assert before_ns <= record["timestamp"] <= time.time_ns()


def test_twelve_get_an_index_each_and_keep_it_when_one_is_replaced(cluster):
    servers = [cluster.server("-num-pservers=12") for _ in range(12)]
    indices = [index_of(server) for server in servers]
    assert sorted(indices) == list(range(12))
    spare = cluster.server("-num-pservers=12").says("standing by")
    assert servers[1].terminate() == 143
    servers[1] = spare
    assert [index_of(server) for server in servers] == indices
    assert [cluster.value(f"/ps/{i}") for i in indices] == [server.address for server in servers]


def test_the_number_of_servers_outlives_its_writer_and_beats_the_flag(cluster):
    first = cluster.server(TWO).says("is serving")
    first.kill()
    cluster.revoke("/ps/0")
    cluster.server("-num-pservers=3").says("/ps_desired in etcd is 2")
    assert "lease" not in cluster.entry("/ps_desired")


def test_one_of_many_trainers_initialises_whatever_starts_first(cluster):
    clients = [cluster.shell() for _ in range(4)]
    for i, client in enumerate(clients):  # each will offer; only the elected one gets there before the end
        client.start("find", cluster.endpoint)
        client.start("begin")
        client.start("init", "b", 4, "x" + f32(i).tobytes().hex(), "x")
        client.start("finish")
        client.start("get", b=f32(0))
    cluster.server(TWO)
    cluster.server(TWO)
    results = sorted(([client.result() for _ in range(5)], i) for i, client in enumerate(clients))
    assert [calls for calls, _ in results] == [[0, 0, 0, 0, 0]] * 3 + [[0, 1, 0, 0, 0]]
    assert [client.arrays for client in clients] == [[results[-1][1]]] * 4


def test_the_next_trainer_initialises_if_the_elected_one_dies(cluster):
    cluster.server()
    first, second = cluster.client(), cluster.client()
    assert (first.call("begin"), first.offer("half", f32(1))) == (1, 0)
    second.start("begin")
    first.kill()
    assert second.result() == 1
    assert (second.offer("a", f32(2)), second.call("finish"), second.get("a")) == (0, 0, 2)
    assert second.call("get", half=f32(0)) == -1


def test_a_server_restarted_before_its_timer_is_still_initialised(cluster):
    server = cluster.server()
    client = cluster.client()
    assert (client.call("begin"), client.offer("a", f32(3))) == (1, 0)
    server = cluster.restart(server)
    assert client.call("finish") == 0
    cluster.restart(server)
    late = cluster.client()
    assert (late.call("begin"), late.get("a"), client.get("a")) == (0, 3, 3)


def test_a_server_with_no_checkpoint_is_initialised_again(cluster):
    servers = [cluster.server(TWO).says("is serving") for _ in range(2)]
    cluster.client().initialise(a=f32(1), b=f32(1))
    cluster.ask_etcd("kv/deleterange", key="/checkpoints/1")
    next(cluster.checkpoints.glob("server-1-*.json")).unlink()
    cluster.restart(servers[1], TWO)
    client = cluster.client().initialise(a=f32(2), b=f32(2))
    assert (client.get("a"), client.get("b")) == (1, 2)


def test_a_restored_server_goes_on_bit_for_bit_and_saves_on_its_timer(cluster):
    config = message({1: 4, 6: {41: 0.9, 42: 0.99, 43: 1e-8}, 11: 1, 13: {1: 0.1, 2: 0.01}})
    weights, *gradients = np.random.default_rng(1).normal(size=(5, 33)).astype(np.float32)
    server = cluster.server(OFTEN)
    client = cluster.client().initialise(config, faulted=weights, calm=weights)
    for gradient in gradients:
        client.push(calm=gradient)
    wanted = client.get("calm", weights)
    for pushes, gradient in enumerate(gradients, len(gradients) + 1):
        client.push(faulted=gradient)
        server = cluster.restart(server.says(f"at push {pushes}"), OFTEN)
    assert client.get("faulted", weights).tobytes() == wanted.tobytes()
    assert len(list(cluster.checkpoints.glob("pserver-*"))) == 2


@pytest.mark.threads
def test_sigterm_hands_over_with_no_push_lost_or_repeated(cluster):
    server = cluster.server().says("is serving")
    clients = [cluster.client().initialise(a=f32(0)), cluster.client()]
    for _ in range(3):
        spare = cluster.server().says("standing by")
        for client in clients:
            for _ in range(500):
                client.start("push", a=f32(-1))
        assert [client.result() for client in clients] == [0, 0]
        assert server.terminate() == 143
        assert [client.result() for client in clients for _ in range(499)] == [0] * 998
        server = spare.says("is serving")
    assert clients[0].get("a") == 3000


def test_a_server_that_lost_its_index_stops_and_its_clients_move_on(cluster):
    old = cluster.server(OFTEN)
    client = cluster.client().initialise(a=f32(0))
    old.freeze()
    new = cluster.server(OFTEN).says("standing by")
    cluster.revoke("/ps/0")
    client.push(a=f32(-1))  # first into the frozen server's socket
    new.says("at push 1")
    record = cluster.value("/checkpoints/0")
    old.thaw()
    assert old.wait() == 1
    assert "another pserver has taken index 0" in old.log
    assert (client.get("a"), cluster.value("/checkpoints/0")) == (1, record)
    assert Path(json.loads(record)["path"]).exists()


def test_a_server_does_not_return_to_an_index_that_another_held_meanwhile(cluster):
    old = cluster.server().says("is serving")
    old.freeze()
    cluster.revoke("/ps/0")
    assert cluster.server().says("is serving").terminate() == 143
    old.thaw()
    assert (old.wait(), cluster.value("/ps/0")) == (1, "")


def test_servers_whose_leases_are_revoked_register_again_and_lose_nothing(cluster):
    servers = [cluster.server(TWO).says("is serving") for _ in range(2)]
    client = cluster.client().initialise(a=f32(0), b=f32(0))
    client.push(a=f32(-1), b=f32(-1))
    for i in range(2):
        cluster.revoke(f"/ps/{i}")
    for i, server in enumerate(servers):
        assert wait_for(lambda i=i: cluster.value(f"/ps/{i}"), "the key") == server.address
    assert (client.get("a"), client.get("b")) == (1, 1)


@pytest.mark.slow
def test_a_server_cut_off_from_etcd_pauses_when_its_lease_would_end(cluster, monkeypatch, tmp_path):
    (tmp_path / "secret").write_text("for a client that asks etcd nothing")
    monkeypatch.setenv("KILTER_SECRET_FILE", str(tmp_path / "secret"))
    server = cluster.server("-etcd-ttl=2")
    cluster.client().initialise(a=f32(0))
    client, pushes = cluster.client(server), 0
    cluster.etcd.process.popen.send_signal(signal.SIGSTOP)
    try:
        while "it does not hold its index" not in client.log:
            client.start("push", a=f32(-1))
            pushes += 1
            wait_for(lambda: client.has_result() or "does not hold its index" in client.log, "a push")
            if client.has_result():
                assert client.result() == 0
    finally:
        cluster.etcd.process.popen.send_signal(signal.SIGCONT)
    assert (client.result(), client.get("a")) == (0, pushes)


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_is_named_and_never_means_a_fresh_start(cluster, damage):
    def spoil(record):
        path = Path(record["path"])
        content = path.read_bytes()
        path.unlink()
        if damage != "delete":
            path.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flip" else b""))

    server = cluster.server()
    client = cluster.client().initialise(a=f32(5))
    client.push(a=f32(-1))
    assert server.terminate() == 143
    record = json.loads(cluster.value("/checkpoints/0"))
    spoil(record)
    server = cluster.server()
    assert client.get("a") == 5
    assert record["path"] in server.log
    spoil(record["previous"])
    server = cluster.restart(server)
    assert server.wait() == 1
    assert record["previous"]["path"] in server.log.splitlines()[-1]


def test_a_c_program_trains_the_housing_model_through_a_restart(cluster):
    if "KILTER_TEST_DATA" not in os.environ:
        pytest.skip("KILTER_TEST_DATA does not name the public data sets")
    rows = np.loadtxt(Path(os.environ["KILTER_TEST_DATA"], "housing/housing.data"))
    rows[:, :13] = (rows[:, :13] - rows[:, :13].mean(0)) / np.ptp(rows[:, :13], axis=0)
    rows = rows[:404]  # scaled and split as Paddle did
    shuffled = np.random.default_rng(1).permutation(rows)
    for i in range(12):
        (cluster.folder / f"shard-{i:05}").write_bytes(recordio([row.tobytes() for row in shuffled[i::12]]))

    program = [BUILD / "tests/housing_trainer", cluster.endpoint, cluster.folder / "shard-*"]
    trainers = [cluster.run(*program, name) for name in ("one", "two")]
    servers = [cluster.server(TWO, OFTEN) for _ in range(2)]
    for trainer in trainers:
        trainer.says("selected")
    flags = [f"-port={new_address()}", "-chunk-per-task=1", f"-endpoints={cluster.endpoint}"]
    cluster.run(BUILD / "paddle/master", *flags)
    trainers[0].says("pass 1:")
    cluster.restart(servers[0], TWO, OFTEN).says("restored")
    assert [trainer.wait() for trainer in trainers] == [0, 0]

    said = [trainer.log for trainer in trainers]
    counts = [sum(map(int, re.findall(r"(\d+) records", text))) for text in said]
    assert min(counts) > 0
    assert sum(counts) == 20 * 404
    (model,) = re.findall(r"^model (.*)", "".join(said), re.MULTILINE)
    *weights, bias = map(float, model.split())
    error = np.mean((rows[:, :13] @ weights + bias - rows[:, 13]) ** 2)
    assert error < 1.05 * 22.778
