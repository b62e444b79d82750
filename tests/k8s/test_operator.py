"""Jobs in real pods, under an operator that Helm installed."""

import json
import os
import re
import shutil
import signal

import yaml
from cluster import eventually
from jobs import CONCRETE, COUNTING, KILTER, KNOT, ROOT, last_report, model_of
from training import OPERATOR_NAMESPACE, Job, identities, is_live, name_of, output_of, pid_of, run

EXAMPLES = ROOT / "examples/kubernetes"
OPERATOR_PODS = f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods"


def replace(job, role):
    """Deletes a pod, and waits for one with a new name."""
    before = {name_of(pod) for pod in job.live(role)}
    job.namespace.delete("pods", min(before))
    eventually(lambda: {name_of(pod) for pod in job.live(role)} - before, f"a new {role}")


def test_the_example_fails_for_want_of_its_data_and_then_runs_under_the_strictest_policy(job, image, calm):
    example = yaml.safe_load((EXAMPLES / "job.yaml").read_text())["spec"]
    job = job(**{key: example[key] for key in ("train", "workers")}, retries=0)
    namespace = job.namespace
    job.restrict_namespace()
    namespace.kubectl(
        "apply", "-f", "-", stdin=(EXAMPLES / "volume.yaml").read_text().replace("IMAGE", image)
    )
    assert job.spec["volume"] == example["volume"]

    failed = run(KILTER, "submit", "-", "--wait", stdin=json.dumps(job.resource()))
    assert failed.returncode == 1
    assert "/data/concrete.csv: No such file" in failed.stderr.splitlines()[-1]
    job.until(phase="Failed", reason="Crashed")

    eventually(lambda: is_live(namespace.get("pods", "files")), "the pod for files")
    namespace.kubectl("cp", CONCRETE, "files:/data/concrete.csv")
    said = job.submit("--wait").splitlines()
    assert said[0] == f"{job.url} restarted"
    assert said[1].startswith("Succeeded")
    assert model_of(job.folder) == calm("train", CONCRETE, *example["train"][1:])
    assert job.submit() == f"{job.url} unchanged\n"
    namespace.kubectl("wait", "--for=condition=Succeeded", "tj/job", "--timeout=120s")

    job.spec["train"] = [*example["train"], "--max-steps=7"]
    refused = run(KILTER, "submit", "-", stdin=json.dumps(job.resource()))
    assert refused.returncode == 2 and "`from: /data/job`" in refused.stderr and "--from" in refused.stderr
    assert job.status_from_outside()["state"] == "done"
    job.spec |= {"from": "/data/job", "out": "/data/next"}
    assert job.submit("--wait").splitlines()[-1].startswith("Succeeded")
    parent, child = (
        json.loads((job.folder.with_name(name) / "result.json").read_text()) for name in ("job", "next")
    )
    assert (child["steps"], child["lineage"][0]["model_sha256"]) == (7, parent["model_sha256"])


def test_a_jobs_text_reaches_its_program_as_typed_but_env_is_expanded(job, volume):
    text = "$(KILTER_STORE) $$(HOME) $$ 5$"
    script = (
        'printf "%s\\n" "$0" "$TEXT" "$KILTER_OUT" "$PYTHONHASHSEED"; printf "\\033[2J\\302\\233" ; exit 3'
    )
    job = job(
        command=["sh", "-c", script, text],
        env=[{"name": "PART", "value": "a"}, {"name": "TEXT", "value": "/cache/$(PART) $$(PART)"}],
        out=f"/data/{text}",
        retries=0,
    )
    job.submit()
    message = job.until(phase="Failed", reason="Crashed")["message"]
    assert job.namespace.logs(name_of(job.pods("worker")[0])).split("\n")[:4] == [
        text,
        "/cache/a $(PART)",
        f"/data/{text}",
        "0",
    ]
    assert "[2J" in message and message.isprintable()


def test_the_monitor_tells_a_scripts_last_work_from_a_worker_that_hangs(job, volume):
    counting = "counting --eval-every 10 --goal 480 --monitor error --patience 2"
    script = f"[ $JOB_COMPLETION_INDEX = 1 ] || {counting}; until [ -e /data/go ]; do sleep 0.1; done"
    job = job(command=["sh", "-c", script], workers={"count": 2})
    job.submit()
    job.until(reason="Finishing", workers="2/2")
    (finished,) = eventually(lambda: job.report().get("finished_pods"), "a worker's mark")
    assert finished.startswith("job-worker-0-")
    (volume / "go").touch()
    job.until(phase="Succeeded", progress="50/50", bestStep=30, stoppedEarly=True)
    eventually(lambda: not list(job.folder.glob(".finished-*")), "the mark's removal")


def test_manifests_run_with_no_operator_and_can_be_scaled(namespace, image, volume, calm):
    job = Job(namespace, image, volume, workers={"count": 1})
    job.gate.hold_after(20)
    manifests = job.submit("--dry-run")
    namespace.kubectl("apply", "-f", "-", stdin=manifests)
    job.advance(20)
    assert output_of(KILTER, "status", job.url).startswith("running: step 20/189")

    job.scale("--workers", 2, "--servers", 2)
    job.until_each_worker_commits(2, 20)
    eventually(lambda: sum(s["partitions"] > 0 for s in job.members("pserver")) == 2, "two servers in use")
    job.gate.open()
    eventually(lambda: namespace.get("jobs", "job-monitor")["status"].get("succeeded"), "the monitor's end")
    assert job.status_from_outside()["state"] == "done"
    assert model_of(job.folder) == calm()
    eventually(lambda: {pod["status"]["phase"] for pod in namespace.list("pods")} == {"Succeeded"}, "rest")
    assert "has ended" in run(KILTER, "scale", job.url, "--workers", 3).stderr
    namespace.kubectl("delete", "-f", "-", stdin=manifests)
    eventually(lambda: not job.leftovers(), "the job's objects to go")


def test_pods_that_never_terminate_are_replaced_and_fenced(job, calm):
    job = job(workers={"count": 2}, replicas=2)
    job.submit()
    job.advance(20)
    job.until(workers="2/2")
    job.until_members("standby", 1)
    eventually(lambda: job.report()["replicas"] == 2, "two copies")
    leader = job.namespace.get("pods", job.members("master")[0]["host"])
    stuck = [(job.live("worker")[0], "counting"), (job.live("pserver")[0], "kilter"), (leader, "kilter")]
    pids = [pid_of(*each) for each in stuck]
    for pid, (pod, _) in zip(pids, stuck, strict=True):
        os.kill(pid, signal.SIGSTOP)
        job.namespace.delete("pods", name_of(pod), gracePeriodSeconds=3600)
    job.advance(40)
    job.until(workers="2/2")
    step = job.until_each_worker_commits(2, 40)
    for pod, _ in stuck:
        assert job.namespace.get("pods", name_of(pod))["status"]["phase"] == "Running"

    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    job.advance(step + 20)
    assert job.members("master")[0]["host"] != name_of(leader)
    job.gate.open()
    job.until(phase="Succeeded")
    assert model_of(job.folder) == calm()


def test_training_starts_at_its_minimum_while_a_pod_has_no_node(job, cluster, calm):
    cluster.give_node("example.com/seat", 3)
    job = job(
        workers={"min": 2, "count": 4, "resources": {"limits": {"example.com/seat": 1}}}, strategy="allreduce"
    )
    job.gate.hold_after(20)
    job.submit()
    status = job.until(phase="Running", workers="3/4", progress="20/189", reason="Unschedulable")
    assert "Insufficient example.com/seat" in status["message"]
    assert f"Unschedulable: {status['message']}" in output_of(KILTER, "status", job.url)
    job.until_each_worker_commits(3, 20)
    assert not job.pods("pserver") and job.report()["strategy"] == "allreduce"
    job.gate.open()
    job.until(phase="Succeeded")
    assert model_of(job.folder) == calm()


def test_a_second_job_takes_room_from_the_first_and_gives_it_back(job, cluster, volume, calm):
    cluster.give_node("example.com/gpu", 4)
    gpu = {"limits": {"example.com/gpu": 1}}
    # No gate holds it, since that would bend its speed-up curve.
    training, slow = [*KNOT, "--slots=3", "--epochs=12"], volume / "slow"
    slow.touch()
    command = ["counting", *training, "--sleep-ms=400", "--sleep-while=/data/slow"]
    first = job("first", command=command, workers={"max": 4, "resources": gpu})
    second = job("second", workers={"count": 3, "resources": gpu})

    def runs_on(count):
        first.until(workers=f"{count}/3")  # it asks for those that have no node, as an autoscaler needs
        first.until_members("worker", count)
        before = first.slots()
        eventually(lambda: first.has_each_committed_since(before), f"slots from all {count}")

    first.submit()
    runs_on(3)  # there is room for a fourth, and only its curve says that three slots have no use for one
    assert first.report()["speedup"]
    survivors = identities([first.live("worker")[0], *first.live("master"), *first.live("pserver")])

    second.gate.hold_after(0)
    second.submit()
    runs_on(1)
    first.until(reason="Unschedulable")
    assert "drained" in {event["kind"] for event in first.report()["events"]}
    second.until_each_worker_commits(3, 0)
    second.gate.open()
    second.until(phase="Succeeded")

    runs_on(3)
    assert survivors <= identities(first.live("worker") + first.live("master") + first.live("pserver"))
    slow.unlink()
    first.until(phase="Succeeded")
    assert model_of(first.folder) == calm("run", "--", COUNTING, *training)
    assert model_of(second.folder) == calm()


def test_an_edl_file_runs_through_paddle_k8s(job, cluster):
    job = job("line")
    shim = cluster.image(
        shutil.which("etcd"), *(f"/usr/bin/{name}={KILTER}" for name in ("paddle_k8s", "master", "pserver"))
    )
    trainer = {
        "entrypoint": 'echo "told $MASTER_IP" && wget -O- $ETCD_IP:2379/version'
        ' && echo "run $KILTER_RUN_ID, seed $PYTHONHASHSEED"'
        " && wget -O- --post-data={} $ETCD_IP:2379/v3/cluster/member/list",
        "workspace": "/tmp",
        "min-instance": 1,
    }
    spec = {"image": shim, "fault_tolerant": True, "trainer": trainer, "pserver": {"min-instance": 1}}
    spec["volumes"] = [{"name": "shared", **job.spec["volume"]}]
    spec["VolumeMounts"] = [{"name": "shared", "mountPath": "/shared"}]
    edl = {**job.resource(), "apiVersion": "paddlepaddle.org/v1", "spec": spec}
    output_of(KILTER, "submit", "-", stdin=json.dumps(edl))
    job.until(phase="Succeeded")
    said = job.namespace.kubectl("logs", "job/line-trainer")
    assert "told 10." in said and "etcdserver" in said
    assert f"run {job.namespace.get('jobs', 'line-trainer')['metadata']['uid']}, seed 0" in said
    assert f'"clientURLs":["http://{re.search("told (.+)", said)[1]}:2379"]' in said
    eventually(lambda: not job.pods("master") and not job.pods("pserver"), "the servers' end")


# Last here, and before quick ones: it waits to be alone, and holds up what is queued behind it.
def test_a_job_outlives_each_pod_the_operator_and_the_api_server(job, cluster, calm):
    job = job(workers={"count": 2}, servers={"count": 2})
    job.gate.hold_after(20)
    assert job.submit() == f"{job.url} created\n"
    job.until(phase="Running", workers="2/2", progress="20/189")
    assert job.namespace.kubectl("get", "tj").split()[7:12] == ["job", "Running", "2/2", "20/189", "1"]

    lost_worker = job.live("worker")[0]
    job.namespace.delete("pods", name_of(lost_worker), gracePeriodSeconds=1)
    job.advance(30)
    replace(job, "pserver")
    job.advance(40)
    replace(job, "master")
    job.advance(50)

    (operator,) = cluster.api("GET", OPERATOR_PODS)["items"]
    cluster.api("DELETE", f"{OPERATOR_PODS}/{name_of(operator)}")
    eventually(lambda: not cluster.api("GET", f"{OPERATOR_PODS}/{name_of(operator)}"), "the operator to go")
    job.scale("--workers", 3)
    job.until(workers="3/3")
    assert name_of(lost_worker) not in map(name_of, job.live("worker"))
    step = job.until_each_worker_commits(3, 50)
    assert job.status_from_outside()["step"] == step
    eventually(lambda: " on job-worker-" in job.report().get("waiting_for", ""), "a pod to be named")

    with cluster.api_server_down():
        job.gate.hold_after(180)
        eventually(lambda: last_report(job.folder)["step"] == 180, "steps with no API server")
    job.gate.open()
    status = job.until(phase="Succeeded", progress="189/189")
    assert model_of(job.folder) == calm()
    assert status["modelSha256"] == job.status_from_outside()["model_sha256"]

    job.namespace.delete("trainingjobs", job.name)
    eventually(lambda: not job.leftovers(), "the job's objects to go")
    assert (job.folder / "model.safetensors").exists()
