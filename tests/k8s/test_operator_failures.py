"""Jobs that cannot work say why, and rights go no further than they must."""

import pytest
from cluster import ApiError, eventually
from jobs import KILTER
from training import CHART, OPERATOR_NAMESPACE, output_of, run


def test_the_chart_can_keep_to_one_namespace(cluster):
    output_of("helm", "lint", "--strict", CHART, "--set", "image=i")
    assert "--set image=IMAGE" in run("helm", "template", CHART).stderr
    assert "maxload" in run("helm", "template", CHART, "--set", "image=i,maxload=1").stderr
    manifests = output_of("helm", "template", CHART, "-n", "lab", "--set", "image=i,clusterWide=false")
    assert "--namespace=lab" in manifests
    assert "ClusterRole" not in manifests
    assert "runAsUser: 65532" in manifests
    for flag in "--api-versions=security.openshift.io/v1", "--set=runAsUser=null":
        assert "runAsUser" not in output_of("helm", "template", CHART, "--set", "image=i", flag)


def test_the_cluster_refuses_an_invalid_spec_and_the_operator_what_it_lets_by(job):
    for spec, said in [
        ({"workers": {"min": 3, "max": 2}}, "max is below min"),
        ({"workers": {"count": 0}}, "greater than or equal to 1"),
        ({"workers": {"resources": {"limits": {"memory": "4GB"}}}}, "should match"),
        ({"train": ["a.csv"], "command": ["a"]}, "give one of train, command and paddle"),
    ]:
        wrong = job(**spec)
        with pytest.raises(ApiError, match=said):
            wrong.namespace.create("trainingjobs", wrong.resource())

    job = job(out="/nowhere")
    job.namespace.create("trainingjobs", job.resource())
    assert "spec.out must be under /data" in job.until(phase="Failed", reason="InvalidSpec")["message"]
    assert not job.leftovers()
    assert "there is no job other in" in run(KILTER, "status", f"k8s://{job.namespace.name}/other").stderr


def test_neither_the_operator_nor_a_job_has_rights_to_spare(job, cluster):
    job = job(nodeSelector={"pool": "none"})
    job.submit()
    job.until(reason="Unschedulable")

    def may(account, verb, resource, group="", name=""):
        resource, _, subresource = resource.partition("/")
        what = {
            "namespace": job.namespace.name,
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": subresource,
            "name": name,
        }
        review = {"spec": {"user": f"system:serviceaccount:{account}", "resourceAttributes": what}}
        return cluster.api("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"][
            "allowed"
        ]

    operator = f"{OPERATOR_NAMESPACE}:kilter-operator"
    member, monitor = f"{job.namespace.name}:job-job", f"{job.namespace.name}:job-monitor"
    assert may(member, "update", "leases", "coordination.k8s.io", "kilter-job")
    assert not may(member, "update", "leases", "coordination.k8s.io", "kilter-other")
    assert not may(member, "list", "pods")
    assert not may(monitor, "patch", "pods")
    assert may(monitor, "patch", "replicasets/scale", "apps", "job-master")
    for account in operator, member, monitor:
        assert not may(account, "patch", "replicasets", "apps", "job-master")
        assert not may(account, "get", "secrets")
        assert not may(account, "create", "pods/exec")
        assert not may(account, "escalate", "roles", "rbac.authorization.k8s.io")


@pytest.mark.parametrize(
    ("spec", "reason", "said"),
    [
        (
            {"command": ["sh", "-c", "exec >&2; echo Traceback; echo 'KeyError: 7'; exit 3"], "retries": 1},
            "Crashed",
            "exited with status 3: KeyError: 7 (2 times)",
        ),
        (
            {
                "command": ["counting", "--records=100000000"],
                "workers": {"resources": {"limits": {"memory": "48Mi"}}},
                "retries": 0,
            },
            "OOMKilled",
            "ran out of its 48Mi of memory: raise spec.workers.resources.limits.memory",
        ),
        (
            {"command": ["sh", "-c", "exit 143"]},
            "Crashed",
            "exited with status 143, though Kubernetes did not stop it (3 times)",
        ),
        (
            {
                "command": [
                    "counting",
                    "--records=4",
                    "--batch-size=4",
                    "--slots=1",
                    "--crash-record=2",
                    "--crash-by-kill",
                ],
                "retries": 1,
            },
            "Crashed",
            "died of signal 9 (Killed) (2 times); it was computing slot 0 of step 1",
        ),
        ({"command": ["true"]}, "ExitedEarly", "the job is not done"),
    ],
    ids=["crash", "memory", "143", "record", "idle"],
)
def test_a_job_that_cannot_work_fails_and_stops_its_pods(job, spec, reason, said):
    job = job(**spec)
    job.submit()
    assert said in job.until(phase="Failed", reason=reason)["message"]
    seen = job.status_from_outside()
    assert seen["state"] == "failed"
    assert said in seen["error"]
    eventually(lambda: job.namespace.get("jobs", "job-monitor")["status"].get("failed"), "the monitor's end")
    eventually(lambda: not job.pods("master") and not job.pods("pserver"), "the servers' end")
    assert job.pods("worker"), "their logs are kept"


def test_a_job_whose_pods_cannot_start_says_why_after_each_remedy(job):
    job = job(nodeSelector={"pool": "none"})
    namespace = job.namespace
    namespace.create("configmaps", {"metadata": {"name": "job-job"}})
    job.submit()
    assert (
        "the ConfigMap job-job is not this job's" in job.until(phase="Pending", reason="NameTaken")["message"]
    )

    namespace.delete("configmaps", "job-job")
    assert (
        "didn't match Pod's node affinity/selector"
        in job.until(phase="Pending", reason="Unschedulable")["message"]
    )
    assert job.status_from_outside()["state"] == "pending"

    job.spec.update(priorityClassName="none")
    assert job.submit() == f"{job.url} restarted\n"
    assert "no PriorityClass with name none" in job.until(phase="Pending", reason="FailedCreate")["message"]

    job.spec.update(tolerations=[{"operater": "Exists"}])
    job.submit()
    assert "operater" in job.until(phase="Failed", reason="InvalidSpec")["message"]


def test_a_running_job_does_not_hold_up_the_deletion_of_its_namespace(job, cluster):
    job = job(command=["sleep", "1000"])
    job.submit()
    eventually(lambda: job.report() and job.live("worker"), "the monitor and a worker")
    cluster.api("DELETE", f"/api/v1/namespaces/{job.namespace.name}")
    eventually(lambda: not job.namespace.list("pods"), "the pods to go")
