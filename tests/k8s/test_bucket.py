"""A job in real pods that have no volume, and keep everything in a bucket."""

import contextlib
import json
import os
import signal

import pytest
from cluster import eventually
from jobs import CONCRETE, hold_at_epoch
from training import name_of, pid_of

from bench import s3

TRAIN = ["--model", "mlp", "--epochs", "12", "--batch-size", "16", "--test-each-epoch", "--test"]


def resources_open_to(namespace, account):
    table = namespace.kubectl(
        "auth", "can-i", "--list", f"--as=system:serviceaccount:{namespace.name}:{account}"
    )
    return {line.split()[0] for line in table.splitlines()}


def test_a_job_with_no_volume_survives_the_loss_of_each_pod_and_of_all(job, cluster, calm, tmp_path):
    if reason := s3.why_not():
        pytest.skip(reason)
    with (
        s3.Minio(tmp_path / "s3", cluster.node_ip) as server,
        s3.Proxy(server.address, cluster.node_ip) as proxy,
    ):
        bucket = server.make_bucket()
        data = bucket.put("concrete.csv", CONCRETE.read_bytes())
        access = {"envFrom": [{"secretRef": {"name": "aws"}}], "serviceAccountName": "lake"}
        job = job(train=[data, *TRAIN, data], out=f"{bucket.url}/job/", **access)
        job.namespace.create("serviceaccounts", {"metadata": {"name": "lake"}})
        del job.spec["volume"]
        settings = {**bucket.environment, "AWS_ENDPOINT_URL": proxy.endpoint}
        job.namespace.create("secrets", {"metadata": {"name": "aws"}, "stringData": settings})

        def kill(*roles):
            """A deleted pod's process would run on for a moment, and might finish the epochs to come."""
            pods = [eventually(lambda role=role: job.live(role), f"a live {role}")[0] for role in roles]
            for pod, pid in [(pod, pid_of(pod, "kilter")) for pod in pods]:
                os.kill(pid, signal.SIGSTOP)
                job.namespace.delete("pods", name_of(pod), gracePeriodSeconds=0)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        is_held = hold_at_epoch(proxy, 2)
        job.submit()
        for epoch, roles in (
            (4, ["worker"]),
            (6, ["pserver"]),
            (8, ["master"]),
            (10, ["master", "pserver", "worker"]),
        ):
            eventually(is_held, "the end of an epoch")
            kill(*roles)
            is_held = hold_at_epoch(proxy, epoch)
        eventually(is_held, "the end of an epoch")
        pods = job.namespace.list("pods")
        kinds = {kind for pod in pods for volume in pod["spec"]["volumes"] for kind in volume}
        assert kinds == {"name", "emptyDir", "projected", "secret"}
        assert {pod["spec"]["serviceAccountName"] for pod in pods} == {"lake"}
        holders = [pod for pod in pods if any("secret" in volume for volume in pod["spec"]["volumes"])]
        assert list(map(name_of, holders)) == list(map(name_of, job.pods("monitor")))
        assert resources_open_to(job.namespace, "lake") - resources_open_to(job.namespace, "default") == {
            "leases.coordination.k8s.io"
        }
        assert s3.SECRET not in json.dumps(pods)
        proxy.choose_fault = lambda _: None
        assert f"{bucket.url}/job/model.safetensors" in job.until(phase="Succeeded")["message"]
        assert bucket.get("job/model.safetensors") == calm("train", CONCRETE, *TRAIN, CONCRETE)
