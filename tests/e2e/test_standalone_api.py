"""Paddle's pserver client and flags, against servers that have -index and no etcd."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import KILTER
from standalone_support import BUILD, ELEMENTS, Cluster, f32, message, new_address


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture
def client(cluster):
    """Of two servers: "a" lies on the first and "b" on the second."""
    return cluster.client(cluster.server("-index=0"), cluster.server("-index=1"))


def sgd(momentum=0.0, decay=0.0, nesterov=False):
    def step(w, g, r, t, v, _):
        v[:] = momentum * v - r * (g + decay * w)
        return w + (momentum * v - r * g if nesterov else v)

    return step


def adadelta(rho=0.9, epsilon=1e-5, decay=0.0):
    def step(w, g, r, t, a, d):
        a[:] = rho * a + (1 - rho) * g * g
        u = g * np.sqrt(d + epsilon) / np.sqrt(a + epsilon)
        d[:] = rho * d + (1 - rho) * u * u
        return w - r * (u + decay * w)

    return step


def adagrad(epsilon=1e-5, decay=0.0):
    def step(w, g, r, t, a, _):
        a += g * g
        return w - r * (g / np.sqrt(a + epsilon) + decay * w)

    return step


def adam(beta1=0.0, beta2=0.0, epsilon=0.0, decay=0.0):
    def step(w, g, r, t, m, v):
        m[:] = beta1 * m + (1 - beta1) * g
        v[:] = beta2 * v + (1 - beta2) * g * g
        return w - r * np.sqrt(1 - beta2**t) / (1 - beta1**t) * (m / np.sqrt(v + epsilon) + decay * w)

    return step


FORMULAS = [
    ({}, sgd()),
    ({1: 1, 3: {21: 0.9, 23: 0.1}}, sgd(0.9, 0.1)),
    ({3: {21: 0.8, 23: 0.1, 24: 1}}, sgd(0.8, 0.1, nesterov=True)),
    ({1: 2}, adadelta()),
    ({1: 2, 4: {33: 0.7, 31: 0.01, 32: 0.1}}, adadelta(0.7, 0.01, 0.1)),
    ({1: 3}, adagrad()),
    ({1: 3, 5: {41: 0.5, 42: 0.1}, 6: {41: 0.9}}, adagrad(0.5, 0.1)),
    ({1: 4}, adam()),
    ({1: 4, 6: {41: 0.9, 42: 0.99, 43: 0.01, 44: 0.1}, 77: 5}, adam(0.9, 0.99, 0.01, 0.1)),
]
RATES = [
    ({}, lambda t: 1.0),
    ({12: {1: 0.05}, 13: {1: 9.0}}, lambda t: 0.05),
    ({11: 1, 13: {1: 0.3, 2: 0.05, 3: 0.12}}, lambda t: max(0.3 - 0.05 * t, 0.12)),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_each_parameter_follows_its_own_formula_and_rate(client, dtype, tolerance):
    random = np.random.default_rng(1)
    cases = [(message(config | policy), step, rate) for config, step in FORMULAS for policy, rate in RATES]
    weights = random.normal(size=(len(cases), 7)).astype(dtype)
    for i, (config, _, _) in enumerate(cases):
        assert client.offer(f"p{i}", weights[i], config) == 0
    assert client.call("finish") == 0
    wanted, state = weights.astype(float), np.zeros((len(cases), 2, 7))
    for t in range(1, 7):
        gradients = random.normal(size=weights.shape).astype(dtype)
        client.push(**{f"p{i}": g for i, g in enumerate(gradients)})
        for i, (_, step, rate) in enumerate(cases):
            wanted[i] = step(wanted[i], gradients[i].astype(float), rate(t), t, *state[i])
    assert client.call("get", **{f"p{i}": w for i, w in enumerate(weights)}) == 0
    np.testing.assert_allclose(client.arrays, wanted, rtol=tolerance, atol=tolerance)


def test_adagrad_descends(client):
    client.initialise(message({1: 3}), a=f32(5))
    for _ in range(30):
        client.push(a=2 * client.get("a"))
    assert abs(client.get("a")) < 0.5


def test_adam_without_epsilon_keeps_a_weight_that_has_no_gradient(client):
    client.initialise(message({1: 4}), a=f32(5)).push(a=f32(0))
    assert client.get("a") == 5


def test_no_type_is_taken_for_float32(client):
    arrays = {kind.name: np.array([1, 2, 3], kind) for kind in ELEMENTS}
    client.initialise(**arrays).push(float64=np.full(3, 2.0**-40))
    assert client.call("push", int32=arrays["int32"]) == -1
    assert "int32: only float32 and float64 take gradients" in client.log
    arrays["float64"] -= 2.0**-40
    for name, array in arrays.items():
        got = client.get(name, array)
        assert (got.dtype, got.tolist()) == (array.dtype, array.tolist())


def test_a_large_parameter_and_an_empty_one(client):
    large = np.arange(300_001, dtype=np.float32)
    client.initialise(a=large, b=f32(), c=np.ones(1)).push(a=-large, b=f32(), c=np.ones(1))
    assert np.array_equal(client.get("a", large), 2 * large)
    assert (client.get("b", f32()).size, client.get("c", np.ones(1))) == (0, 0)


def test_a_failed_call_says_why_and_changes_nothing(client):
    assert client.call("push", a=f32(1)) == -1
    assert "pserver not fully initialized" in client.log
    client.initialise(a=f32(1), b=f32(2), c=f32(3))
    for verb, arrays, reason in [
        ("push", {}, "no gradient"),
        ("push", {"a": f32(1), "e": f32(1)}, "parameter: e does not exist"),
        ("get", {"nobody": f32(1)}, "parameter: nobody does not exist"),
        ("push", {"a": f32(1), "c": f32(1, 2)}, "c has 4 bytes, not 8"),
        ("get", {"b": f32(1, 2)}, "b has 4 bytes, not 8"),
        ("push", {"a": f32(1), "c": np.ones(1, np.int32)}, "c is float32, but its gradient is int32"),
        *(("push", {"a": f32(1), "b": f32(x)}, "b is NaN or beyond") for x in (np.nan, np.inf, 3e38)),
    ]:
        assert client.call(verb, **arrays) == -1
        assert reason in client.log.splitlines()[-1]
    assert [client.get(name) for name in "abc"] == [1, 2, 3]


def test_bad_arguments_are_refused(cluster):
    shell = cluster.shell()
    for call, reason in [
        (("begin",), "not the handle of an open client"),
        (("open", "127.0.0.1", 1), "has no port"),
        (("open", f"{new_address()},", 1), "pserver 1: '' is no address"),
        (("find", ""), "''"),
    ]:
        assert shell.call(*call) == -1
        assert reason in shell.log.splitlines()[-1]
    assert shell.call("open", new_address(), 1) == 0
    for kind, content, config, reason in [
        (6, "x00000000", b"", "6 is no element type"),
        (5, "x00000000", b"", "not a whole number of float64"),
        (4, "x", b"\x1a\x7f", "not a serialized OptimizerConfig"),
        (4, "x", message({12: {1: 1}}), "not a serialized OptimizerConfig"),
        (4, "x", message({1: 5}), "optimizer must be"),
        (4, "x", message({11: 2}), "lr_policy must be"),
        (4, "x", message({1: 4, 6: {41: 1.0}}), "beta_1 is 1"),
        (4, "x", message({12: {1: float("nan")}}), "learning_rate is nan"),
    ]:
        assert shell.call("init", "a", kind, content, "x" + config.hex()) == -1
        assert reason in shell.log.splitlines()[-1]
    assert shell.offer("a", f32(1), message({101: 5.0})) == 0
    assert "clip_norm and clip_value do nothing" in shell.log
    assert (shell.call("release"), shell.call("finish")) == (0, -1)


def test_the_last_offer_and_the_first_initialiser_count(cluster):
    server = cluster.server("-index=0")
    first, reader = cluster.client(server), cluster.client(server, selected=False)
    assert reader.call("begin") == 0
    reader.start("get", a=f32(0))
    assert first.offer("a", f32(1, 1)) == 0
    first.initialise(a=f32(2))
    assert (reader.result(), reader.arrays) == (0, [2])
    assert cluster.client(server).initialise(a=f32(3)).get("a") == 2


def test_a_push_whose_answer_is_lost_is_retried_and_applied_once(cluster):
    server = cluster.server("-index=0")
    direct = cluster.client(server).initialise(a=f32(0))
    proxy, answers = new_address(), []
    client = cluster.client(SimpleNamespace(address=proxy))
    client.start("push", a=f32(-1))
    with socket.create_server(split(proxy)) as listener:
        listener.settimeout(0.02)
        while not client.has_result():
            with (
                suppress(OSError),
                listener.accept()[0] as near,
                socket.create_connection(split(server.address)) as far,
            ):
                for size in 48, 32:  # the greetings, and the proofs
                    for source, sink in (near, far), (far, near):
                        if not (part := source.recv(size, socket.MSG_WAITALL)):
                            raise ConnectionResetError
                        sink.sendall(part)
                if not (request := read_frame(near)):
                    continue  # the client gave up on this connection
                far.sendall(request)
                answers.append(read_frame(far))
                if len(answers) > 2:
                    near.sendall(answers[-1])
    assert len(answers) > 2
    assert (client.result(), direct.get("a")) == (0, 1)


def split(address):
    host, port = address.split(":")
    return host, int(port)


def read_frame(connection):
    prefix = connection.recv(16, socket.MSG_WAITALL)
    size = int.from_bytes(prefix[4:8], "little") + int.from_bytes(prefix[8:], "little")
    return prefix + connection.recv(size, socket.MSG_WAITALL)


def test_with_index_it_checkpoints_and_restores_for_the_same_run_only(cluster):
    flags = ["-index=0", "-checkpoint-interval=20ms"]
    server = cluster.server(*flags)
    client = cluster.client(server).initialise(a=f32(0))
    client.push(a=f32(-1))
    server = cluster.restart(server.says("at push 1"), *flags)
    assert client.get("a") == 1
    server = cluster.restart(server, *flags)
    assert cluster.client(server).initialise(a=f32(7)).get("a") == 7


def test_a_reader_is_told_of_a_server_that_lost_everything(cluster):
    server = cluster.server("-index=0")
    client = cluster.client(server).initialise(a=f32(0))
    cluster.restart(server, "-index=0", f"-checkpoint-path={cluster.folder}/elsewhere")
    assert client.call("get", a=f32(0)) == -1
    assert "restarted without a checkpoint" in client.log


def test_an_explicit_index_is_honoured_or_refused_with_a_reason(cluster):
    first = cluster.server("-index=0").says("pserver 0 is serving")
    second = cluster.server("-index=0")
    assert second.wait() == 2
    assert "another pserver with -index=0" in second.log
    apart = cluster.server("-index=0", f"-checkpoint-path={cluster.folder}/apart")
    client = cluster.client(first, apart)
    assert (client.offer("b", f32(1)), client.call("finish")) == (0, -1)
    assert f"pserver 1 at {apart.address}: it has index 0" in client.log


def test_a_failed_checkpoint_is_reported_and_tried_again(cluster):
    server = cluster.server("-index=0", "-checkpoint-interval=20ms").says("is serving")
    shutil.rmtree(cluster.checkpoints)
    cluster.checkpoints.touch()
    client = cluster.client(server).initialise(a=f32(4))
    server.says("no checkpoint was saved")
    assert client.get("a") == 4
    cluster.checkpoints.unlink()
    server.says("at push 0")


@pytest.mark.parametrize(
    ("flag", "status", "reason"),
    [
        ("-h", 2, "-checkpoint-interval"),
        ("-num-pserver=2", 2, "did you mean -num-pservers"),
        ("-num-pservers=0", 2, "num-pservers must be at least 1"),
        ("-checkpoint-interval=600", 2, "is not a duration"),
        ("-checkpoint-path=", 2, "-checkpoint-path is empty"),
        ("-checkpoint-path=/dev/null/x", 1, "-checkpoint-path: create folder /dev/null/x"),
        ("-etcd-endpoint=", 2, "-etcd-endpoint"),
    ],
)
def test_a_bad_flag_stops_it_at_the_start(cluster, flag, status, reason):
    server = cluster.server(f"-etcd-endpoint=http://{new_address()}", flag)
    assert server.wait() == status
    assert reason in server.log


@pytest.mark.parametrize("flag", ["-etcd-timeout", "--dial-timeout"])
def test_an_absent_etcd_is_named_and_waited_for(cluster, flag):
    absent = new_address()
    server = cluster.server(f"-etcd-endpoint=http://{absent}", flag, "1ms").says("still trying")
    assert absent in server.log
    assert server.terminate() == 143


def test_only_the_old_name_reads_the_environment(cluster):
    address = new_address()
    env = os.environ | {"INDEX": "0x10", "PORT": address, "CHECKPOINT_PATH": str(cluster.folder / "named")}
    cluster.run(BUILD / "paddle/pserver", env=env).says(f"pserver 16 is serving at {address}")
    assert (cluster.folder / "named/index-16.lock").exists()
    cluster.run(KILTER, "pserver", "-index", "3", env=env, cwd=cluster.folder).says("at 127.0.0.1:")
    assert (cluster.checkpoints / "index-3.lock").exists()


def test_the_log_level_silences_what_is_below_it(cluster):
    server = cluster.server("-index=0", "-log-level=warning", f"-etcd-endpoint=http://{new_address()}")
    cluster.client(server).initialise(a=f32(0))
    assert server.terminate() == 143
    (unused,) = server.log.splitlines()
    assert "is not used with -index" in unused


def test_by_default_it_takes_a_free_port_on_all_interfaces(cluster):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("there are no network namespaces here")
    flags = ["-index=0", f"-checkpoint-path={cluster.checkpoints}"]
    (secret := cluster.folder / "secret").write_text("not root's, for whom this user passes here")
    env = {"KILTER_SECRET_FILE": str(secret)}
    server = cluster.run(*isolated, BUILD / "paddle/pserver", *flags, env=env).says("is serving")
    port = int(server.log.rsplit(":", 1)[1])
    assert f" 00000000:{port:04X} " in Path(f"/proc/{server.popen.pid}/net/tcp").read_text()
