"""TrainingJobs on the test cluster, driven as a user would."""

import contextlib
import json
import subprocess
from pathlib import Path

from cluster import eventually
from jobs import KILTER, KNOT, ROOT, Gate

CHART = ROOT / "deploy/chart"
OPERATOR_NAMESPACE = "kilter-system"
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


def run(*command, stdin=None):
    return subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, check=False)


def output_of(*command, stdin=None):
    done = run(*command, stdin=stdin)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install_operator(cluster, image):
    """With Helm, into a namespace that admits only the least privileged pods."""

    def install():
        if not cluster.api("GET", f"/api/v1/namespaces/{OPERATOR_NAMESPACE}"):
            metadata = {"name": OPERATOR_NAMESPACE, "labels": RESTRICTED}
            cluster.api("POST", "/api/v1/namespaces", {"metadata": metadata})
        output_of(
            "helm", "upgrade", "-i", "kilter", CHART, "-n", OPERATOR_NAMESPACE, "--set", f"image={image}"
        )

    cluster.once("operator-" + image.rpartition(":")[2], install)


def is_live(pod):
    return pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]


def identities(pods):
    """These stay the same for as long as no container of the pods starts again."""
    return {(pod["metadata"]["name"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in pods}


def name_of(pod):
    return pod["metadata"]["name"]


def pid_of(pod, program):
    """On this machine, of the pod's process that runs `program`."""
    uid = pod["metadata"]["uid"]
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if uid in (folder / "cgroup").read_text() and (folder / "comm").read_text().strip() == program:
                return int(folder.name)
    raise AssertionError(f"{name_of(pod)} runs no {program}")


class Job:
    """By default, of counting workers (3 epochs of 63 steps) that a gate can hold at a step."""

    def __init__(self, namespace, image, volume, name="job", **spec):
        self.namespace, self.name = namespace, name
        self.url = f"k8s://{namespace.name}/{name}"
        self.folder, self.labels = volume / name, {}
        self.gate = Gate(volume / f"{name}-gate")
        self.spec = {"image": image, "volume": {"hostPath": {"path": str(volume)}}, **spec}
        if "train" not in spec:
            self.spec.setdefault("command", ["counting", *KNOT, "--gate", f"/data/{name}-gate"])

    def resource(self):
        metadata = {"name": self.name, "namespace": self.namespace.name, "labels": self.labels}
        return {
            "apiVersion": "kilter.dev/v1alpha1",
            "kind": "TrainingJob",
            "metadata": metadata,
            "spec": self.spec,
        }

    def restrict_namespace(self):
        """The strictest policy forbids a hostPath, so the volume then waits for a claim named kilter."""
        name, api = self.namespace.name, self.namespace.cluster.api
        api("PATCH", f"/api/v1/namespaces/{name}", {"metadata": {"labels": RESTRICTED}})
        disk = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "claimRef": {"namespace": name, "name": "kilter"},
            **self.spec["volume"],
        }
        api("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": disk})
        self.spec["volume"] = {"persistentVolumeClaim": {"claimName": "kilter"}}

    def submit(self, *flags):
        return output_of(KILTER, "submit", "-", *flags, stdin=json.dumps(self.resource()))

    def scale(self, *flags):
        output_of(KILTER, "scale", self.url, *flags)

    def status(self):
        """Of the TrainingJob."""
        return self.namespace.get("trainingjobs", self.name).get("status", {})

    def report(self):
        """The master's, from the record that `kilter status` reads: this is cheaper to ask often."""
        record = self.namespace.get("configmaps", f"{self.name}-job") or {"data": {}}
        return json.loads(record["data"].get("report", "{}"))

    def status_from_outside(self):
        return json.loads(output_of(KILTER, "status", self.url, "--json"))

    def until(self, **fields):
        """The first status with these fields. No other end is awaited."""

        def reached():
            status = self.status()
            if fields.items() <= status.items():
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), status
            return None

        return eventually(reached, f"a status with {fields}")

    def pods(self, role):
        return self.namespace.list("pods", f"kilter.dev/job={self.name},kilter.dev/role={role}")

    def live(self, role):
        return [pod for pod in self.pods(role) if is_live(pod)]

    def members(self, role):
        return [process for process in self.report().get("processes", []) if process["role"] == role]

    def until_members(self, role, count):
        eventually(lambda: len(self.members(role)) == count, f"{count} of the role {role}")

    def advance(self, step):
        self.gate.hold_after(step)
        eventually(lambda: self.report().get("step") == step, f"step {step}")

    def slots(self):
        return {worker["host"]: worker["slots"] for worker in self.members("worker")}

    def has_each_committed_since(self, before):
        now = self.slots()
        return len(now) == len(before) and all(now[host] > before.get(host, 0) for host in now)

    def until_each_worker_commits(self, count, step):
        """Lets the job go on from `step` until so many workers have all had slots. Gives the step then."""
        self.until_members("worker", count)
        before = self.slots()
        while not self.has_each_committed_since(before):
            step += 4
            self.advance(step)
        return step

    def leftovers(self):
        """Every object of the kinds that a job has, but for what each namespace has."""
        kinds = "pods replicasets jobs configmaps secrets serviceaccounts roles rolebindings leases services"
        kinds += " poddisruptionbudgets"
        names = [f"{kind}/{name_of(item)}" for kind in kinds.split() for item in self.namespace.list(kind)]
        return set(names) - {"configmaps/kube-root-ca.crt", "serviceaccounts/default"}
