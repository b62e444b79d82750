"""What a shared cluster does to a job: evictions, drains, policies, sidecars and queues."""

import json
import re
import subprocess
import time
import urllib.error
import urllib.request

import pytest
from cluster import ApiError, eventually
from jobs import KILTER, model_of
from training import OPERATOR_NAMESPACE, Job, name_of, output_of, run

JOB_BACKOFF_S = 10  # the least that a Job waits by itself before it replaces a lost pod
SIDECAR = {"name": "a-proxy", "image": "localhost/busybox:test", "command": ["sleep", "1000"]}


def evict(job, pod, *flags):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    job.namespace.create(f"pods/{name_of(pod)}/eviction{''.join(flags)}", eviction)


def seconds_to_replace(job, role):
    """Evicts the first pod of the role, once it runs."""
    pod = eventually(lambda: job.live(role), f"a {role}")[0]
    before = set(map(name_of, job.pods(role)))
    began = time.monotonic()
    evict(job, pod)
    eventually(lambda: set(map(name_of, job.pods(role))) - before, f"a new {role}")
    return time.monotonic() - began


def set_suspended(job, suspended):
    """As a queue does."""
    job.namespace.patch("jobs", "job-worker", {"spec": {"suspend": suspended}})


def events_of(job):
    events = job.namespace.list("events")
    return {event["reason"] for event in events if event["involvedObject"]["kind"] == "TrainingJob"}


def fetch(url, **headers):
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as reply:
        return reply.read().decode()


def test_ten_evictions_in_a_row_are_each_answered_at_once(job, cluster, calm):
    """With -s, it prints how long each took."""
    job = job(retries=0)
    job.gate.hold_after(5)
    job.submit()
    seconds = []
    for step in range(5, 55, 5):
        job.advance(step)
        seconds.append(seconds_to_replace(job, "worker"))
    print("seconds to a new pod:", *(f"{each:.2f}" for each in seconds))
    assert max(seconds) < JOB_BACKOFF_S
    job.gate.open()
    job.until(phase="Succeeded")
    assert model_of(job.folder) == calm()

    operator = cluster.api("GET", f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods")["items"][0]
    metrics = fetch(f"http://{operator['status']['podIP']}:8080/metrics")
    assert int(re.search(r"^kilter_operator_replaced_pods_total (\d+)$", metrics, re.M)[1]) >= 10
    assert re.search(r'^kilter_operator_jobs{phase="Succeeded"} [1-9]', metrics, re.M)


def test_with_no_operator_a_queue_admits_the_job_and_evictions_are_answered(namespace, image, volume, calm):
    job = Job(namespace, image, volume, suspend=True)
    job.gate.hold_after(20)
    namespace.kubectl("apply", "-f", "-", stdin=job.submit("--dry-run"))
    eventually(job.report, "the monitor")
    assert job.status_from_outside()["kubernetes"]["reason"] == "Suspended"
    assert namespace.list("pods") == job.pods("monitor")
    set_suspended(job, False)
    job.advance(20)
    assert max(seconds_to_replace(job, "worker") for _ in range(2)) < JOB_BACKOFF_S
    job.gate.open()
    eventually(lambda: namespace.get("jobs", "job-monitor")["status"].get("succeeded"), "the monitor's end")
    assert model_of(job.folder) == calm()


def test_a_job_waits_for_its_queue_can_be_suspended_and_expires(job, calm):
    job = job(suspend=True, ttlSecondsAfterFinished=10, workers={"max": 2})
    job.labels = {"kueue.x-k8s.io/queue-name": "research"}
    job.gate.hold_after(20)
    job.submit()
    job.until(phase="Pending", reason="Suspended")
    assert not job.leftovers()

    job.spec["suspend"] = False
    assert job.submit() == f"{job.url} updated\n"
    job.advance(20)
    assert job.labels.items() <= job.namespace.get("jobs", "job-worker")["metadata"]["labels"].items()
    set_suspended(job, True)
    job.until(phase="Pending", reason="Queued")
    eventually(lambda: not job.live("master") + job.live("pserver") + job.live("worker"), "the preemption")
    # Kueue admits a part of a range in this way, and the operator must leave that alone.
    job.namespace.patch(
        "jobs", "job-worker", {"spec": {"suspend": False, "parallelism": 1, "completions": 1}}
    )
    job.advance(40)
    job.until(workers="1/1")

    job.namespace.patch("trainingjobs", job.name, {"spec": {"suspend": True}})
    eventually(lambda: not job.namespace.list("pods"), "the pods to go")
    job.gate.open()
    job.namespace.patch("trainingjobs", job.name, {"spec": {"suspend": False}})
    job.until(phase="Succeeded")
    assert model_of(job.folder) == calm()
    eventually(lambda: events_of(job) >= {"Suspended", "Queued", "Succeeded"}, "the events")
    eventually(lambda: not job.namespace.get("trainingjobs", job.name) and not job.leftovers(), "its expiry")
    assert (job.folder / "model.safetensors").exists()


def test_a_job_runs_as_another_user_under_policies_and_its_output_outlasts_its_pods(job, calm):
    job = job(securityContext={"runAsUser": 1000})
    script = 'echo "$(id -u) $USER $HOME $(df -k /dev/shm | tail -1)"; exec "$0" "$@"'
    job.spec["command"] = ["sh", "-c", script, *job.spec["command"]]
    namespace = job.namespace
    job.restrict_namespace()
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create("persistentvolumeclaims", {"metadata": {"name": "kilter"}, "spec": claim})
    limits = [{"type": "Container", "min": {"cpu": "50m"}}]
    namespace.create("limitranges", {"metadata": {"name": "least"}, "spec": {"limits": limits}})
    job.gate.hold_after(20)
    job.submit()
    job.advance(20)
    eventually(lambda: job.live("master"), "the master's pod")

    with subprocess.Popen([KILTER, "page", job.url], stdout=subprocess.PIPE, text=True) as forwarder:
        try:
            url, token = forwarder.stdout.readline().strip().split("#token=")
            page = json.loads(fetch(f"{url}page.json", Authorization=f"Bearer {token}"))
            assert "job-worker-0" in [process["host"] for process in page["status"]["processes"]]
            with pytest.raises(urllib.error.HTTPError, match="401"):
                fetch(f"{url}page.json")
        finally:
            forwarder.kill()

    job.gate.open()
    job.until(phase="Succeeded")
    assert model_of(job.folder) == calm()
    eventually(lambda: not job.pods("master") and not job.pods("pserver"), "the servers' end")
    logs = output_of(KILTER, "logs", job.url)
    assert re.search(r"^\[job-master-\w+\] .*live page", logs, re.M)
    assert re.search(r"^\[job-monitor-\w+\] .*Succeeded", logs, re.M)
    shared_kib = re.search(r"^\[job-worker-0-\w+\] 1000 kilter /tmp \S+ +(\d+)", logs, re.M)[1]
    assert int(shared_kib) > 64 << 10
    assert output_of(KILTER, "logs", job.url, "--role=master", "--tail=1").count("\n") == 1
    assert "no master running (Succeeded" in run(KILTER, "page", job.url).stderr


def test_a_drain_takes_one_server_at_a_time_and_stale_figures_do_not_pass_for_live(job):
    job = job(replicas=2)
    namespace = job.namespace
    job.gate.hold_after(20)
    job.submit()
    job.advance(20)
    assert job.status_from_outside()["state"] == "running"
    budget = "poddisruptionbudgets", "job-pserver"
    eventually(lambda: namespace.get(*budget)["status"]["disruptionsAllowed"], "two servers that are ready")

    # With this quota no pod comes back, as on a cluster whose only node is drained.
    namespace.create("resourcequotas", {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}})
    eventually(lambda: namespace.get("resourcequotas", "none")["status"].get("hard"), "the quota")
    first, second = job.live("pserver")
    evict(job, first)
    with pytest.raises(ApiError, match="disruption budget"):
        evict(job, second)
    for pod in namespace.list("pods"):
        namespace.delete("pods", name_of(pod), gracePeriodSeconds=0)
    said = output_of(KILTER, "status", job.url)
    assert said.startswith("unknown: step 20/189") and "samples/s" not in said
    assert re.search(r"these figures are \d+ s old", said)
    assert not job.status_from_outside()["processes"]


def test_the_loss_of_the_only_master_and_server_counts_as_a_recovery(job, calm):
    job = job()
    job.gate.hold_after(20)
    job.submit()
    for step, losses in (20, 0), (40, 1):
        job.advance(step)
        assert [each["role"] for each in job.report()["recoveries"]].count("master") == losses
        lost = {master["host"] for master in eventually(lambda: job.members("master"), "the master")}
        for pod in job.pods("master") + job.pods("pserver"):  # They may not be reported as running yet.
            job.namespace.delete("pods", name_of(pod), gracePeriodSeconds=0)
        eventually(lambda lost=lost: {each["host"] for each in job.members("master")} - lost, "a new master")
    job.gate.open()
    job.until(phase="Succeeded")
    result = json.loads((job.folder / "result.json").read_text())
    assert "master" in [each["role"] for each in result["recoveries"] if each["step"] <= 20]
    assert model_of(job.folder) == calm()


def test_a_sidecar_keeps_neither_a_crashed_worker_nor_a_finished_one(job, calm):
    template = {"spec": {"containers": [SIDECAR], "terminationGracePeriodSeconds": 1}}
    job = job(workers={"template": template}, monitor={"template": template})
    script = '[ -e /data/crashed ] || { touch /data/crashed; exit 3; }; "$0" "$@" && echo the last word'
    job.spec["command"] = ["sh", "-c", script, *job.spec["command"]]
    job.submit()
    job.until(phase="Succeeded")
    assert model_of(job.folder) == calm()
    eventually(lambda: not job.live("worker") + job.live("monitor"), "the sidecars' end")
    assert "] the last word" in output_of(KILTER, "logs", job.url)


@pytest.mark.parametrize(
    ("pod", "reason", "said"),
    [
        (
            {"initContainers": [{**SIDECAR, "command": ["sh", "-c", "exit 4"]}]},
            "Crashed",
            "the init container a-proxy of job-worker-0-",
        ),
        (
            {"volumes": [{"name": "kilter-shm", "emptyDir": {"sizeLimit": "1Mi"}}]},
            "Evicted",
            'Usage of EmptyDir volume "kilter-shm" exceeds the limit',
        ),
    ],
    ids=["init", "storage"],
)
def test_a_pod_that_fails_by_its_own_fault_fails_the_job(job, pod, reason, said):
    command = ["sh", "-c", "head -c 4000000 /dev/zero >/dev/shm/big; sleep 1000"]
    job = job(command=command, workers={"template": {"spec": pod}}, retries=0)
    job.submit()
    assert said in job.until(phase="Failed", reason=reason)["message"]
