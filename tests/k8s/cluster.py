"""The real one-node cluster that k8s-up starts, and one test's namespace in it."""

import contextlib
import ctypes
import fcntl
import hashlib
import http.client
import json
import os
import platform
import shutil
import ssl
import subprocess
import time
import urllib.parse
from pathlib import Path

from jobs import COUNTING, KILTER, PATIENCE_S

K8S_UP = Path(__file__).with_name("k8s-up")
CLONE_NEWNET = 0x40000000
GROUPS = {
    "/apis/apps/v1": ["deployments", "replicasets", "statefulsets"],
    "/apis/batch/v1": ["jobs"],
    "/apis/coordination.k8s.io/v1": ["leases"],
    "/apis/rbac.authorization.k8s.io/v1": ["roles", "rolebindings"],
    "/apis/policy/v1": ["poddisruptionbudgets"],
    "/apis/kilter.dev/v1alpha1": ["trainingjobs"],
}


class ApiError(Exception):
    pass


def missing_prerequisite():
    """What this machine lacks for a cluster, or None. It never runs k8s-up, whose faults must not skip."""
    if os.geteuid():
        return "it needs root"
    system = platform.freedesktop_os_release()
    if (system["ID"], system.get("VERSION_ID")) != ("debian", "12"):
        return "it needs Debian 12"
    if not shutil.which("micromamba"):
        return "it needs micromamba"
    namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--uts", "--ipc", "--cgroup", "true"]
    if subprocess.run(namespaces, capture_output=True, check=False).returncode:
        return "it needs the right to make namespaces, which a container may lack"
    if not any(os.access(f"/sys/fs/cgroup/{top}cgroup.procs", os.W_OK) for top in ("", "memory/")):
        return "it needs the right to make cgroups, which a container may lack"
    return None


def eventually(condition, what="the condition"):
    """The condition's first true value. It asks seldom, as each question costs the API server."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return value


def _join_network(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"setns {file.name}")


@contextlib.contextmanager
def _locked(path):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class Cluster:
    """Each process of a test run has one of these, and they all name the same cluster."""

    def __init__(self, name):
        self.name = name

    def _call(self, *words):
        environment = {**os.environ, "K8S_UP_NAME": self.name}
        return subprocess.run([K8S_UP, *words], env=environment, capture_output=True, text=True, check=False)

    def control(self, *words):
        """Runs k8s-up, as in control("kill", "kubelet")."""
        done = self._call(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, run_folder):
        """Starts it unless it is up. The processes of a run share `run_folder`, and try once in all."""
        failure = run_folder / "cluster-failure"
        with _locked(run_folder / "cluster-lock"):
            if not failure.exists() and self._call("exec", "true").returncode:
                done = self._call("up")
                if done.returncode:
                    failure.write_text(done.stderr[-2000:].strip())
        assert not failure.exists(), f"k8s-up could not start the cluster:\n{failure.read_text()}"
        inside = dict(pair.split("=", 1) for pair in self.control("exec", "env", "-0").split("\0") if pair)
        assert "KUBECONFIG" in inside, "k8s-up reported no error, but gave no cluster"
        self.environment = {name: inside[name] for name in ("KUBECONFIG", "KUBECACHEDIR", "PATH")}
        self.url, self.node_ip = inside["K8S_UP_API"], inside["K8S_UP_NODE_IP"]
        self.ca = Path(inside["K8S_UP_CA"])
        self._state = self.ca.parents[1]
        self._tls = ssl.create_default_context(cafile=self.ca)
        self._tls.load_cert_chain(self.ca.with_name("admin.crt"), self.ca.with_name("admin.key"))

    @contextlib.contextmanager
    def entered(self):
        """Puts this thread, and the threads and processes that it starts, on the cluster's network."""
        with (
            open("/proc/thread-self/ns/net") as home,
            open(f"/run/netns/k8s-up-{self.name}") as network,
            (self._state / "users-lock").open("w") as self._users,
        ):
            fcntl.flock(self._users, fcntl.LOCK_SH)
            _join_network(network)
            try:
                yield self
            finally:
                _join_network(home)

    @contextlib.contextmanager
    def alone(self):
        """Waits for a moment when every other test has ended or waits here too, and keeps it so."""
        fcntl.flock(self._users, fcntl.LOCK_UN)
        fcntl.flock(self._users, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._users, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def api_server_down(self):
        """Kills the API server, once alone. On leaving it is ready again."""
        with self.alone():
            self.control("kill", "kube-apiserver")
            try:
                yield
            finally:
                self.control("start", "kube-apiserver")
                eventually(self._is_ready, "the API server")

    def _is_ready(self):
        with contextlib.suppress(OSError, ApiError):
            return self.api("GET", "/readyz")

    def once(self, key, action):
        """Does `action` unless it was done under this key since the cluster started."""
        mark = self._state / f"done-{key}"
        with _locked(self._state / f"lock-{key}"):
            if not mark.exists():
                action()
                mark.touch()

    def give_node(self, resource, count):
        """Makes the node offer a made-up resource, which the real scheduler then deals out."""
        offer = {resource: str(count)}
        self.api(
            "PATCH", "/api/v1/nodes/node-0/status", {"status": {"capacity": offer, "allocatable": offer}}
        )

    def image(self, *files):
        """The name of an image of busybox, kilter, counting and `files` (see k8s-up build-image)."""
        files = [str(file) for file in (KILTER, COUNTING, *files)]
        digest = hashlib.sha256(repr(files).encode())
        for file in files:
            digest.update(Path(file.rpartition("=")[2]).read_bytes())
        tag = digest.hexdigest()[:12]
        self.once(tag, lambda: self.control("build-image", f"localhost/kilter:{tag}", *files))
        return f"localhost/kilter:{tag}"

    def api(self, method, path, body=None):
        """One call as the administrator; PATCH merges. The reply's JSON or text, or None for a 404."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        address = urllib.parse.urlsplit(self.url).netloc
        with contextlib.closing(http.client.HTTPSConnection(address, context=self._tls, timeout=60)) as link:
            link.request(method, path, None if body is None else json.dumps(body), {"Content-Type": kind})
            reply = link.getresponse()
            text = reply.read().decode(errors="replace")
        if reply.status == 404 and method in ("GET", "DELETE"):
            return None
        if reply.status >= 300:
            raise ApiError(f"{method} {path}: {reply.status} {text}")
        return json.loads(text) if reply.getheader("Content-Type") == "application/json" else text


class Namespace:
    """Resources are named in the plural: get("pods", "a"), patch("pods", "a/status", {...})."""

    def __init__(self, cluster):
        self.cluster = cluster
        made = cluster.api("POST", "/api/v1/namespaces", {"metadata": {"generateName": "test-"}})
        self.name = made["metadata"]["name"]
        eventually(lambda: self.get("serviceaccounts", "default"), "the default service account")
        eventually(lambda: self.get("configmaps", "kube-root-ca.crt"), "the CA bundle")

    def _path(self, resource, rest=""):
        group = next((group for group, resources in GROUPS.items() if resource in resources), "/api/v1")
        return f"{group}/namespaces/{self.name}/{resource}{rest}"

    def create(self, resource, body):
        return self.cluster.api("POST", self._path(resource), body)

    def get(self, resource, name):
        return self.cluster.api("GET", self._path(resource, f"/{name}"))

    def list(self, resource, labels=""):
        query = urllib.parse.urlencode({"labelSelector": labels})
        return self.cluster.api("GET", self._path(resource, f"?{query}"))["items"]

    def patch(self, resource, name, body):
        return self.cluster.api("PATCH", self._path(resource, f"/{name}"), body)

    def delete(self, resource, name, **options):
        """The options are those of DeleteOptions, such as gracePeriodSeconds=0."""
        return self.cluster.api("DELETE", self._path(resource, f"/{name}"), options)

    def logs(self, pod, container=""):
        """Empty until the container has started."""
        with contextlib.suppress(ApiError):
            return self.get("pods", f"{pod}/log?container={container}") or ""
        return ""

    def kubectl(self, *words, stdin=None):
        command = ["kubectl", "--namespace", self.name, *map(str, words)]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def describe(self):
        """For the report of a test that failed."""
        lines = [self.kubectl("get", "pods"), self.kubectl("get", "events")]
        for pod in self.list("pods"):
            for container in pod["spec"]["containers"]:
                names = pod["metadata"]["name"], container["name"]
                lines += ["--- {}/{}".format(*names), self.logs(*names)[-3000:]]
        return "\n".join(lines)

    def remove(self):
        with contextlib.suppress(ApiError):  # the test may have begun that
            self.cluster.api("DELETE", f"/api/v1/namespaces/{self.name}")
        for resource in "trainingjobs", "jobs":  # Kubernetes would wait for their pods first
            self.cluster.api("DELETE", self._path(resource), {"propagationPolicy": "Background"})
        self.cluster.api("DELETE", self._path("pods"), {"gracePeriodSeconds": 0})
