"""Fault-tolerant EDL jobs, submitted as files, whose pods are lost."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import yaml
from cluster import eventually
from jobs import KILTER, PATIENCE_S, ROOT, is_alive
from test_launcher_pods import EXAMPLE, least_and_reached_errors
from training import identities, name_of, output_of, pid_of

PROGRAMS = Path(__file__).with_name("programs")
PASSES = 12


class FitALine:
    """The example's EDL file. Its pods borrow this machine's Python and the checkout."""

    def __init__(self, job, volume):
        self.job, self.namespace, self.volume = job, job.namespace, volume
        subprocess.run([sys.executable, EXAMPLE / "make_shards.py", volume], check=True)
        borrowed = {"/usr", "/lib", "/lib64", "/etc/alternatives", str(ROOT), str(KILTER.parent)}
        mounts = [{"mountPath": path, "readOnly": True} for path in sorted(borrowed) if Path(path).exists()]
        mounts = [{"name": f"v{i}", **m} for i, m in enumerate([*mounts, {"mountPath": str(volume)}])]
        entrypoint = f"PYTHONPATH=.:{ROOT}/python KILTER_BIN={KILTER} python3 {PROGRAMS}/halting.py"
        self.document = yaml.safe_load((ROOT / "examples/kubernetes/edl.yaml").read_text())
        self.spec = self.document["spec"]
        self.spec["image"] = job.namespace.cluster.image(shutil.which("etcd"), f"/bin/paddle_k8s={KILTER}")
        self.spec["volumes"] = [{"name": m["name"], "hostPath": {"path": m["mountPath"]}} for m in mounts]
        self.spec["VolumeMounts"] = mounts
        self.spec["trainer"] |= {
            "entrypoint": f"exec env {entrypoint} {volume} --passes {PASSES}",
            "workspace": str(EXAMPLE),
            "min-instance": 1,
            "max-instance": 1,
        }
        self.halt_before(1)

    def submit(self):
        return output_of(
            KILTER, "submit", "-", "--namespace", self.namespace.name, stdin=json.dumps(self.document)
        )

    def halt_before(self, pass_id):
        (self.volume / "halt").write_text(str(pass_id))

    def train_until(self, pass_id):
        self.halt_before(pass_id)

        def has_halted():
            assert (status := self.job.status()).get("phase") != "Failed", status
            return list(self.volume.glob(f"halted-{pass_id}-*"))

        eventually(has_halted, f"pass {pass_id}")

    def master(self):
        (pod,) = self.job.live("master")
        return pod

    def etcd(self):
        return f"http://{self.master()['status']['podIP']}:2379"

    def servers(self, starts=None):
        """The pods by index, once both serve. One that `starts` names must have begun to so many times."""

        def serving():
            by_index = {}
            for pod in self.job.live("pserver"):
                indexes = re.findall(r"pserver (\d) is serving", self.namespace.logs(name_of(pod)))
                assert len(set(indexes)) <= 1, f"{name_of(pod)} changed its index"
                if len(indexes) >= (starts or {}).get(name_of(pod), 1):
                    by_index[int(indexes[0])] = pod
            return len(by_index) == 2 and by_index

        return eventually(serving, "two pservers")

    def credentials(self, folder):
        """The variables by which a process outside the job can act as one of its pods."""
        (secret,) = self.namespace.list("secrets")
        for key, value in secret["data"].items():
            (folder / key).write_bytes(base64.b64decode(value))
        return {
            "KILTER_SECRET_FILE": str(folder / "secret"),
            "KILTER_ETCD_USER": "root",
            "KILTER_ETCD_PASSWORD_FILE": str(folder / "etcd-password"),
        }

    def ask_for_weights(self, **variables):
        environment = {**os.environ, "PYTHONPATH": str(EXAMPLE), "KILTER_BIN": str(KILTER), **variables}
        command = [sys.executable, PROGRAMS / "weights.py", self.etcd()]
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S, check=False
        )

    def weights(self):
        done = self.ask_for_weights(**self.credentials(self.volume.parent))
        assert done.returncode == 0, done.stderr
        weights = np.frombuffer(bytes.fromhex(done.stdout), np.float32)
        assert weights.all(), "part of the model is untrained"
        return weights.tolist()

    def delete(self, *pods):
        for pod in pods:
            self.namespace.delete("pods", name_of(pod))

    def checkpoints(self):
        return list(self.volume.glob(".kilter-line-*/pserver-*"))


@pytest.fixture
def line(job, volume):
    return FitALine(job("line"), volume)


def call_etcd(url, path, **body):
    """The HTTP status of a call with no password."""
    try:
        with urllib.request.urlopen(f"{url}/v3/{path}", json.dumps(body).encode(), PATIENCE_S) as reply:
            return reply.status
    except urllib.error.HTTPError as refusal:
        assert "user name is empty" in refusal.read().decode()
        return refusal.code


def assert_closed_to_others(line):
    key = base64.b64encode(b"/secret").decode()
    assert call_etcd(line.etcd(), "kv/range", key=key) == 400
    assert call_etcd(line.etcd(), "kv/put", key=key, value=key) == 400
    # Not even all that etcd holds lets anybody near the weights.
    only_etcd = {**line.credentials(line.volume.parent), "KILTER_SECRET_FILE": ""}
    refused = line.ask_for_weights(**only_etcd)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "do not have the same secret" in refused.stderr


def test_fit_a_line_goes_on_after_losing_a_pserver_and_then_one_with_the_master(line):
    line.submit()
    line.train_until(3)
    first = line.servers()
    assert line.checkpoints(), "none is on the volume"
    trained = line.weights()
    assert_closed_to_others(line)

    line.delete(first[0])
    second = line.servers()
    assert name_of(second[0]) != name_of(first[0])
    assert identities([second[1]]) == identities([first[1]])
    assert line.weights() == trained

    line.train_until(6)
    trained_more = line.weights()
    assert trained_more != trained
    # The survivor has index 1, so it does not keep that merely by taking the lowest that is free.
    old_master = line.master()
    line.delete(old_master, second[0])
    third = line.servers({name_of(second[1]): 2})
    assert name_of(line.master()) != name_of(old_master)
    assert name_of(third[0]) != name_of(second[0]) and name_of(third[1]) == name_of(second[1])
    assert line.weights() == trained_more
    assert_closed_to_others(line)

    line.halt_before(PASSES)
    line.job.until(phase="Succeeded")
    tested = re.findall(r"^Test (\d+)", line.namespace.kubectl("logs", "job/line-trainer"), re.M)
    assert list(map(int, tested)) == list(range(PASSES))
    least, reached = least_and_reached_errors(line.volume)
    assert reached == pytest.approx(least, rel=0.1)


def test_a_pserver_that_cannot_restore_fails_the_job_which_resumes_once_that_is_mended(line):
    line.submit()
    line.train_until(3)
    trained = line.weights()
    # A stopped launcher cannot start its pserver again before the files are damaged.
    launcher = pid_of(line.servers()[0], "paddle_k8s")
    os.kill(launcher, signal.SIGSTOP)
    (pserver,) = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
    os.kill(int(pserver), signal.SIGTERM)
    eventually(lambda: not is_alive(pserver), "its last checkpoint")
    sound = {path: path.read_bytes() for path in line.checkpoints() if path.name.startswith("pserver-0-")}
    for path, content in sound.items():
        path.write_bytes(bytes(len(content)))
    os.kill(launcher, signal.SIGCONT)

    message = line.job.until(phase="Failed", reason="Crashed")["message"]
    assert "cannot restore pserver 0" in message and any(path.name in message for path in sound)
    eventually(lambda: not line.job.pods("master") and not line.job.pods("pserver"), "the servers' end")

    for path, content in sound.items():
        path.write_bytes(content)
    line.spec["pserver"] = {"min-instance": 3}
    with pytest.raises(AssertionError, match="those of 2 pservers"):
        line.submit()
    line.spec["pserver"] = {"min-instance": 2}
    assert line.submit() == f"{line.job.url} restarted\n"
    line.servers()
    assert line.weights() == trained
    line.train_until(4)
    (trainer,) = line.job.live("worker")
    assert re.findall(r"^Test (\d+)", line.namespace.logs(name_of(trainer)), re.M) in (["2", "3"], ["3"])
