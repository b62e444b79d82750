"""Who may talk to a job, what crosses the wire, and what a job puts up with."""

import contextlib
import hmac
import os
import random
import resource
import select
import shutil
import socket
import struct
import threading

import pytest
from jobs import COUNTING, KILTER, KNOT, last_report, model_of, pids, status, wait_for
from standalone_support import Cluster, f32
from test_queue import ERROR, Trainer

from bench import network, paddle

WORK = [*KNOT, "--epochs", 1]
NO_RESTARTS = {"master": 0, "pserver": 0, "worker": 0}
GREETING, PROOF = 48, 32


def secret_file(folder, text):
    (folder / text).write_text(f"{text:-<32}\n")
    return str(folder / text)


def connect(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=60)


def rest_of(connection):
    """All that comes until the peer hangs up."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(1 << 16):
            received += more
    return received


def prove(connection, secret):
    """The handshake of docs/formats.md, for whichever job is there."""

    def derive(key, purpose, content=b""):
        return hmac.digest(key, purpose + b"\0" + content, "sha256")

    key, own = derive(secret, b"kilter secret"), b"KLA\1\0\1" + bytes(10) + os.urandom(32)
    connection.sendall(own)
    greetings = connection.recv(GREETING, socket.MSG_WAITALL) + own
    connection.sendall(derive(key, b"kilter caller", greetings))
    assert connection.recv(PROOF, socket.MSG_WAITALL) == derive(key, b"kilter listener", greetings)


def listeners(out):
    (server,) = (process["address"] for process in status(out)["processes"] if process["role"] == "pserver")
    return [last_report(out)["master"]["address"], server]


def test_the_secret_is_made_once_for_its_owner_and_is_nowhere_else(count, out, gate):
    gate.hold_after(20)
    first = count()
    gate.advance(out, 20)
    path = out / "job.secret"
    secret = path.read_bytes().strip()
    assert (len(secret), path.stat().st_mode & 0o777) == (64, 0o600)
    first.end(15)
    gate.open()
    second = count()
    second.result()
    assert [file for file in out.rglob("*") if file.is_file() and secret in file.read_bytes()] == [path]
    assert secret.decode() not in first.stderr + second.stderr + second.stdout


def test_without_the_secret_nothing_is_read_or_changed(roles, spawn, tmp_path, out, gate, calm):
    place = dict(roles.environment)
    roles.environment["KILTER_SECRET_FILE"] = secret_file(tmp_path, "ours")
    members = [roles.start("master"), roles.start("pserver"), roles.worker(*WORK)]
    gate.advance(out, 20)
    assert not (out / "job.secret").exists()
    for command in [COUNTING, *WORK, "--wrong-bits"], [KILTER, "pserver"], [KILTER, "master"]:
        line = spawn(*command, **place, KILTER_SECRET_FILE=secret_file(tmp_path, "theirs")).refusal(
            1 if command[0] == COUNTING else 2
        )
        assert "do not have the same secret: give both the same KILTER_SECRET_FILE" in line
    assert "lacks the job's secret" in spawn(COUNTING, *WORK, **place).refusal(1)
    for secret in "", secret_file(tmp_path, "theirs"):
        assert "KILTER_SECRET_FILE" in spawn(
            KILTER, "scale", out, "--servers", 2, KILTER_SECRET_FILE=secret
        ).refusal(2)
        assert "only the master's last report" in spawn(
            KILTER, "status", out, KILTER_SECRET_FILE=secret
        ).refusal(0)
    assert "refused a process on this host" in members[0].stderr
    gate.open()
    assert [member.wait() for member in members] == [0] * 3
    assert len(status(out)["workers"]) == 1
    assert model_of(out) == calm(*WORK)


@pytest.mark.slow
def test_another_job_with_the_same_secret_is_not_let_in(roles, spawn, tmp_path, out, gate):
    members = [roles.start("master"), roles.start("pserver"), roles.worker()]
    gate.advance(out, 20)
    address = listeners(out)[0]
    other = {"KILTER_OUT": str(tmp_path / "other"), "KILTER_SECRET_FILE": str(out / "job.secret")}
    spawn(KILTER, "master", "--advertise", address, **other)
    spawn(COUNTING, **other)
    server = spawn(KILTER, "pserver", **other)
    wait_for(lambda: "another job is there" in server.stderr)
    assert len(status(out)["processes"]) == 3
    assert status(tmp_path / "other")["step"] == 0
    gate.open()
    assert [member.wait() for member in members] == [0] * 3


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("KILTER_TLS", "yes", "KILTER_TLS is 'yes'"),
        ("KILTER_TRANSPORT", "rdma", "KILTER_TRANSPORT is 'rdma'"),
        ("KILTER_SECRET_FILE", "/dev/null", "16 to 4096 bytes"),
        ("KILTER_SECRET_FILE", "/no/such", "KILTER_SECRET_FILE: read /no/such"),
    ],
)
def test_a_bad_setting_is_refused_at_once(spawn, out, variable, value, cause):
    for command in ["run", "--", COUNTING], ["master"], ["pserver"]:
        process = spawn(KILTER, command[0], "--out", out, *command[1:], **{variable: value})
        assert cause in process.refusal(2)


def test_tls_on_refuses_tls_off(roles):
    roles.start("master", "--tls", "on")
    assert "give both the same --tls" in roles.start("pserver", "--tls", "off").refusal(2)


class Tap(contextlib.ExitStack):
    """Passes connections on, and keeps what each side sent."""

    def __init__(self, host):
        super().__init__()
        self._listener = self.enter_context(socket.create_server((host, 0)))
        self.address, self.streams, self._open = f"{host}:{self._listener.getsockname()[1]}", [], True

    def lead_to(self, target):
        thread = threading.Thread(target=self._relay, args=[target])
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, self, "_open", False)

    def _relay(self, target):
        routes = {}
        while self._open:
            for source in select.select([self._listener, *routes], [], [], 0.02)[0]:
                with contextlib.suppress(OSError):
                    if source is self._listener:
                        near = source.accept()[0]
                        far = connect(target)
                        for end in near, far:
                            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        self.streams.append((bytearray(), bytearray()))
                        routes |= {near: (far, self.streams[-1][0]), far: (near, self.streams[-1][1])}
                        continue
                    if data := source.recv(1 << 16):
                        routes[source][1].extend(data)
                        routes[source][0].sendall(data)
                        continue
                if source in routes:
                    with contextlib.suppress(OSError):
                        routes.pop(source)[0].shutdown(socket.SHUT_WR)
        for end in routes:
            end.close()


@pytest.fixture
def host(request):
    if request.param == "loopback":
        yield paddle.new_host()
        return
    if reason := network.why_not():
        pytest.skip(reason)
    with network.Network() as net, net.switch.entered():
        yield net.host("other") and net.switch.address


@pytest.mark.parametrize(
    ("host", "tls", "encrypted"),
    [
        ("loopback", "auto", False),
        ("loopback", "on", True),
        ("remote", "auto", True),
        ("remote", "off", False),
    ],
    indirect=["host"],
)
def test_what_crosses_the_wire(roles, out, gate, calm, host, tls, encrypted):
    with Tap(host) as to_master, Tap(host) as to_server:
        members = []
        for role, tap, port in ("master", to_master, 18001), ("pserver", to_server, 18002):
            tap.lead_to(f"{host}:{port}")
            members.append(
                roles.start(role, f"--listen={host}:{port}", f"--advertise={tap.address}", "--tls", tls)
            )
        members.append(roles.worker(*WORK))
        gate.advance(out, 20)
        recorded = max((bytes(up) for up, _ in to_master.streams), key=len)
        with connect(f"{host}:18001") as replay:
            replay.sendall(recorded[: GREETING + PROOF])
            assert rest_of(replay)[GREETING:] == bytes(PROOF)
        gate.open()
        assert [member.wait() for member in members] == [0] * 3
    wire = b"".join(up + down for up, down in to_master.streams + to_server.streams)
    secret = (out / "job.secret").read_bytes().strip()
    assert secret not in wire
    assert bytes.fromhex(secret.decode()) not in wire
    a_name, weights = b"counts", struct.pack("<f", 1024) * 4
    assert (a_name in wire, weights in wire) == (not encrypted, not encrypted)
    server_hello = max((down for _, down in to_server.streams), key=len)[GREETING + PROOF :][:200]
    assert (server_hello.startswith(b"\x16\3\3") and b"\0\x2b\0\2\3\4" in server_hello) == encrypted  # 1.3
    assert model_of(out) == calm(*WORK)


def test_garbage_and_oversized_frames_leave_the_job_running(count, out, gate, calm):
    gate.hold_after(20)
    job = count(worker=WORK)
    gate.advance(out, 20)
    noise = random.Random(1).randbytes

    def prefix(head, body, version=1):
        return b"KL" + struct.pack("<HIQ", version, head, body)

    frames = [b"GET / HTTP/1.1\r\n\r\n", noise(1 << 20), prefix(0, 0, version=2), prefix(2**31, 0)]
    frames += [prefix(1, 2**63) + b"x", prefix(1, 2**39) + b"x", prefix(999, 0) + noise(999)]
    for address in listeners(out):
        assert address.startswith("127.0.0.1:")
        for proved in False, True:
            for opening in [*frames, b"KLA\1" + noise(999)]:
                with connect(address) as connection:
                    if proved:
                        prove(connection, (out / "job.secret").read_bytes().strip())
                    with contextlib.suppress(ConnectionError):
                        connection.sendall(opening)
                    assert rest_of(connection) == b""
    gate.open()
    result = job.result()
    assert (result["restarts"], result["recoveries"]) == (NO_RESTARTS, [])
    assert model_of(out) == calm(*WORK)


@pytest.fixture
def crowd():
    """Opens connections that say nothing."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("the hard limit of descriptors is under 4096")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    with contextlib.ExitStack() as stack:
        yield lambda address, count: [stack.enter_context(connect(address)) for _ in range(count)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(("descriptors", "kept"), [(4096, 1024), (256, 128)])
def test_idle_connections_leave_the_job_running(spawn, out, gate, calm, crowd, descriptors, kept):
    gate.hold_after(20)
    run = [KILTER, "run", "--out", out, "--json", "--checkpoint-interval", "20ms", "--", COUNTING]
    job = spawn("sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh", *run, "--gate", gate.path, *WORK)
    gate.advance(out, 20)
    for address in listeners(out):
        idlers = crowd(address, 1200)
        assert [idler.recv(1) for idler in idlers[: 1200 - kept]] == [b""] * (1200 - kept)
    (worker,) = pids(out, "worker")
    os.kill(worker, 9)  # its replacement must get in through the crowd
    gate.advance(out, 40)
    wait_for(lambda: status(out)["checkpoint_step"] > 20, "a checkpoint")
    gate.open()
    assert job.result()["restarts"] == NO_RESTARTS | {"worker": 1}
    assert model_of(out) == calm(*WORK)


@pytest.mark.slow
def test_a_connection_that_proves_nothing_is_dropped_and_one_that_did_is_kept(roles, out):
    roles.start("master")
    address = wait_for(lambda: last_report(out))["master"]["address"]
    with connect(address) as member, connect(address) as idler:
        prove(member, (out / "job.secret").read_bytes().strip())
        idler.sendall(b"KLA\1")
        assert idler.recv(1) == b""
        assert not select.select([member], [], [], 0)[0]


@pytest.fixture
def queue(tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    with paddle.Cluster(tmp_path) as cluster:
        cluster.pattern = paddle.write_numbered_chunks(tmp_path / "data", 3)
        yield cluster


def assert_refused(trainer, pattern):
    assert trainer.call("dataset", pattern) == ERROR
    assert "give both the same KILTER_SECRET_FILE" in trainer.process.log


def test_the_task_queue_takes_its_secret_from_a_file_or_else_from_etcd(queue, tmp_path, monkeypatch):
    queue.start_etcd()
    master = queue.start_master().says("the task queue is at")
    keys = queue.keys("/")
    assert_refused(Trainer(queue, address=keys["/master/addr"].decode()), queue.pattern)
    assert len(Trainer(queue, queue.pattern).rest()) == 3
    assert keys["/secret"].decode() not in master.log
    assert "trusted" not in master.log
    master.terminate()

    path = secret_file(tmp_path, "ours")
    queue.start_master(env=os.environ | {"KILTER_SECRET_FILE": path}).says("the task queue is at")
    assert_refused(Trainer(queue), queue.pattern)
    monkeypatch.setenv("KILTER_SECRET_FILE", path)
    assert len(Trainer(queue, queue.pattern).read_pass(1)) == 3
    assert not any(b"ours" in value for value in queue.keys("/").values())


@pytest.mark.parametrize("source", ["file", "etcd"])
def test_a_standalone_server_refuses_a_client_without_its_secret(request, tmp_path, monkeypatch, source):
    etcd = request.getfixturevalue("etcd") if source == "etcd" else None
    with contextlib.closing(Cluster(tmp_path, etcd)) as cluster:
        with monkeypatch.context() as patch:
            if not etcd:
                patch.setenv("KILTER_SECRET_FILE", secret_file(tmp_path, "ours"))
            server = cluster.server("-tls=on") if etcd else cluster.server("-tls=on", "-index=0")
            member = (cluster.client() if etcd else cluster.client(server)).initialise(a=f32(7))
        stranger = cluster.client(server)
        assert (stranger.call("push", a=f32(1)), stranger.call("get", a=f32(0))) == (-1, -1)
        assert "give both the same KILTER_SECRET_FILE" in stranger.log
        assert member.get("a") == 7


@pytest.mark.threads
def test_standalone_servers_agree_on_a_secret_again_when_etcd_has_lost_it(etcd, tmp_path):
    with contextlib.closing(Cluster(tmp_path, etcd)) as cluster:
        cluster.server()
        cluster.client().initialise(a=f32(7))
        secret = cluster.value("/secret")
        cluster.ask_etcd("kv/deleterange", key="/secret")
        assert wait_for(lambda: cluster.value("/secret")) == secret
        cluster.ask_etcd("kv/put", key="/secret", value=b"what a quicker server drew")
        assert cluster.client().get("a") == 7
