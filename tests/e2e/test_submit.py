"""What `kilter submit` does before it needs a cluster."""

import json
import os
import re
import subprocess

import pytest
import yaml
from jobs import KILTER

HEAD = "apiVersion: kilter.dev/v1alpha1\nkind: TrainingJob\nmetadata: {name: a}\n"
SPEC = {"image": "i", "command": ["python", "train.py"], "volume": {"nfs": {"server": "s", "path": "/"}}}
EDL = """
apiVersion: paddlepaddle.org/v1
kind: TrainingJob
metadata: {name: line, namespace: old}
spec:
  port: 7200
  ports_num: 2
  fault_tolerant: %s
  mountPath: /home/work
  host_network: true
  imagePullSecrets: {name: key}
  volumes: [{name: v, hostPath: {path: /v}}]
  volumeMounts: [{name: v, mountPath: /v}]
  NodeSelector: {pool: gpu}
  trainer:
    entrypoint: python train.py
    workspace: /v/line
    passes: 10
    min-instance: 2
    max-instance: %d
    resources: {limits: {alpha.kubernetes.io/nvidia-gpu: 4, cpu: 200m}}
  pserver: {min-instance: 3, max-instance: 3}
"""


def submit(text, *flags):
    command = [KILTER, "submit", "-", "--dry-run", *flags]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


def described(**changes):
    return f"{HEAD}spec: {json.dumps({**SPEC, **changes})}"


def with_worker_pod(**fields):
    return described(workers={"template": {"spec": fields}})


def workloads(done):
    assert done.returncode == 0, done.stderr
    return {
        o["metadata"]["name"]: o for o in yaml.safe_load_all(done.stdout) if "template" in o.get("spec", {})
    }


def pod(workload):
    return workload["spec"]["template"]["spec"]


def container(workload):
    return pod(workload)["containers"][0]


def variables(workload):
    return {v["name"]: v.get("value") for v in container(workload)["env"]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (described(image=None), "spec.image is missing"),
        (described(worker={}), "spec has no field 'worker'; did you mean 'workers'?"),
        (described(workers=4), "spec.workers must be a map"),
        (described(workers={"count": 2000}), "spec.workers.count must be from 1 to 1024"),
        (described(workers={"min": 3, "max": 2}), "spec.workers.max is below spec.workers.min"),
        (described(workers={"min": 3, "count": 2}), "spec.workers.count is below spec.workers.min"),
        (described(workers={"resources": {"limits": {"memory": "4GB"}}}), "limits.memory must be a quantity"),
        (described(replicas=2, servers={"count": 1}), "spec.servers.count is below spec.replicas"),
        (described(strategy="allreduce", servers={"count": 1}), "does not go with all-reduce"),
        (described(command=["train", 5]), "spec.command[1] must be text: put it in quotes"),
        (described(command=[]), "spec.command is empty"),
        (described(command=None), "give one of spec.train"),
        (described(train=["a.csv"]), "give one of spec.train"),
        (described(command=None, train=["a.csv", "--epoch=3"]), "did you mean --epochs?"),
        (described(command=None, train=["a.csv", "--workers=2"]), "data and training flags"),
        (described(volume=None), "spec.volume must name one volume"),
        (described(volume={"emptyDir": {}}), "that all pods share"),
        (described(out="/database/job"), "spec.out must be under /data"),
        (described(**{"from": "/models/a"}), "spec.from must be under /data"),
        (described(**{"from": "/data/a"}), "spec.from is the job's own folder"),
        (described(env=[{"name": "A", "value": 1}]), "spec.env[0].value must be text"),
        (described(env=[{"name": "A", "vaule": "1"}]), "did you mean 'value'?"),
        (described(master={"args": ["--timout=5s"]}), "did you mean --timeout?"),
        (described(master={"args": ["--timeout=5s", "6s"]}), "spec.master.args: '6s' is not expected"),
        (described(servers={"args": ["--server-memory=much"]}), "spec.servers.args: "),
        (with_worker_pod(restartPolicy="Always"), "spec.workers.template cannot set restartPolicy"),
        (with_worker_pod(serviceAccountName="a"), "give spec.serviceAccountName"),
        (with_worker_pod(containers=[{"args": ["a"]}]), "cannot set the command"),
        (with_worker_pod(containers=[{"name": "trainer"}]), "Kilter's own is named 'worker'"),
        (with_worker_pod(containers=[{"env": [{"name": "A", "value": 1}]}]), "env[0].value must be text"),
        (described(imagePullPolicy="never"), "must be one of Always, IfNotPresent, Never"),
        (described().replace("name: a", "name: My_Job"), "metadata.name must be"),
        (described() + "\nworkers: {count: 2}", "'workers' is not expected at the top"),
        (described() + "\n---\n" + described(), "has 2 documents"),
        ("", "has 0 documents"),
        ("kind: Pod", "it must have `apiVersion: kilter.dev/v1alpha1`"),
        ("a: [\n\n", ":3:"),
        (EDL % ("false", 6), "only a fault-tolerant Paddle job"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_job_is_refused_with_its_field(text, said):
    done = submit(text)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr


def test_each_role_gets_its_own_settings_and_all_get_the_shared_ones():
    gpus = {"limits": {"nvidia.com/gpu": 2, "cpu": 0.5}}
    text = described(
        workers={"min": 2, "max": 6, "resources": gpus, "nodeSelector": {"pool": "gpu"}},
        master={"args": ["--timeout=9s"]},
        nodeSelector={"pool": "cpu"},
        replicas=2,
        threads=4,
        env=[{"name": "HOME", "value": "yes"}],
        volumes=[{"name": "fast", "hostPath": {"path": "/ssd"}}],
        volumeMounts=[{"name": "fast", "mountPath": "/fast"}],
        out="/fast/run",
    )
    made = workloads(submit(text, "--namespace", "lab"))
    worker, master, server = made["a-worker"], made["a-master"], made["a-pserver"]
    assert (worker["spec"]["parallelism"], master["spec"]["replicas"], server["spec"]["replicas"]) == (
        6,
        2,
        2,
    )
    assert container(worker)["resources"] == gpus
    assert "resources" not in container(server)
    assert (pod(worker)["nodeSelector"], pod(server)["nodeSelector"]) == ({"pool": "gpu"}, {"pool": "cpu"})
    assert {"--replicas=2", "--min-workers=2", "--timeout=9s"} <= set(container(master)["command"])
    assert variables(worker)["KILTER_THREADS"] == variables(worker)["OMP_NUM_THREADS"] == "4"
    for workload in made.values():
        assert workload["metadata"]["namespace"] == "lab"
        assert [v for v in container(workload)["env"] if v["name"] == "HOME"] == [
            {"name": "HOME", "value": "yes"}
        ]
        assert variables(workload)["KILTER_OUT"] == "/fast/run"
        assert [mount["mountPath"] for mount in container(workload)["volumeMounts"][:2]] == ["/data", "/fast"]
        assert pod(workload)["securityContext"]["runAsNonRoot"]


def test_a_roles_template_is_laid_over_its_pod_and_no_other():
    own = {"image": "big", "env": [{"name": "HOME", "value": "/home"}], "securityContext": {"runAsUser": 7}}
    spot = {"key": "spot", "operator": "Exists"}
    template = {
        "metadata": {"labels": {"team": "ads", "kilter.dev/job": "other"}},
        "spec": {
            "containers": [{"name": "proxy", "image": "p"}, own],
            "tolerations": [spot],
            "hostIPC": True,
        },
    }
    steady = {"template": {"spec": {"nodeSelector": {"pool": "steady"}}}}
    made = workloads(submit(described(workers={"template": template}, master=steady)))
    worker = made.pop("a-worker")
    assert [(c["name"], c["image"]) for c in pod(worker)["containers"]] == [("worker", "big"), ("proxy", "p")]
    assert [v["value"] for v in container(worker)["env"] if v["name"] == "HOME"] == ["/home"]
    assert variables(worker)["KILTER_OUT"] == "/data/a"
    assert container(worker)["securityContext"].keys() == {
        "runAsUser",
        "capabilities",
        "allowPrivilegeEscalation",
    }
    assert pod(worker)["hostIPC"] and pod(worker)["tolerations"][0] == spot and pod(worker)["tolerations"][1:]
    assert {"team": "ads", "kilter.dev/job": "a"}.items() <= worker["spec"]["template"]["metadata"][
        "labels"
    ].items()
    assert {container(other)["image"] for other in made.values()} == {"i"}
    assert pod(made["a-monitor"])["nodeSelector"] == {"pool": "steady"}


@pytest.mark.parametrize(
    ("context", "is_restricted"),
    [
        ({"runAsUser": 1000}, True),
        ({"runAsNonRoot": True}, True),
        ({"runAsUser": 0}, False),
        ({"fsGroup": 5}, False),
    ],
)
def test_a_security_context_keeps_the_restrictions_unless_it_allows_root(context, is_restricted):
    worker = workloads(submit(described(securityContext=context)))["a-worker"]
    more = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}} if is_restricted else {}
    assert pod(worker)["securityContext"] == {**context, **more}
    assert ("securityContext" in container(worker)) == is_restricted


def test_the_monitor_asks_for_what_the_master_does_unless_it_is_told():
    master = {"resources": {"limits": {"cpu": "1", "example.com/nic": 1}}}
    own = {"resources": {"requests": {"cpu": "10m"}}}
    for spec, resources in [
        ({}, None),
        ({"master": master}, {"limits": {"cpu": "1"}}),
        ({"master": master, "monitor": own}, own["resources"]),
    ]:
        assert container(workloads(submit(described(**spec)))["a-monitor"]).get("resources") == resources


def test_kueue_and_volcano_find_what_they_read():
    def made(metadata, **spec):
        text = described(workers={"min": 2, "max": 6}, **spec)
        return workloads(submit(text.replace("{name: a}", json.dumps({"name": "a", **metadata}))))

    labels = {"kueue.x-k8s.io/queue-name": "q", "team": "ads"}
    queued = made({"labels": labels}, suspend=True)
    for workload in queued.values():
        assert labels.items() <= workload["metadata"]["labels"].items()
        assert "kueue.x-k8s.io/queue-name" not in workload["spec"]["template"]["metadata"]["labels"]
    assert [queued["a-worker"]["spec"][key] for key in ("suspend", "parallelism", "completions")] == [
        True,
        6,
        6,
    ]
    assert queued["a-worker"]["metadata"]["annotations"] == {
        "kueue.x-k8s.io/job-min-parallelism": "2",
        "kueue.x-k8s.io/job-completions-equal-parallelism": "true",
    }
    assert queued["a-master"]["spec"]["replicas"] == queued["a-pserver"]["spec"]["replicas"] == 0

    queue = {"scheduling.volcano.sh/queue-name": "q"}
    for name, workload in made({"annotations": {**queue, "note": "n"}}, schedulerName="volcano").items():
        gang = {"scheduling.volcano.sh/group-min-member": "2"} if name == "a-worker" else {}
        assert pod(workload)["schedulerName"] == "volcano"
        assert workload["spec"]["template"]["metadata"]["annotations"] == queue
        assert workload["metadata"]["annotations"] == {**queue, **gang}


def test_an_edl_file_gets_edls_workloads_and_variables():
    done = submit(EDL % ("true", 6))
    assert done.stderr == "kilter: warning: spec.mountPath has no effect\n"
    made = workloads(done)
    assert {name: (o["kind"], *container(o)["command"]) for name, o in made.items()} == {
        "line-master": ("ReplicaSet", "paddle_k8s", "start_master"),
        "line-pserver": ("ReplicaSet", "paddle_k8s", "start_new_pserver"),
        "line-trainer": ("Job", "paddle_k8s", "start_new_trainer"),
    }
    assert [c["name"] for c in pod(made["line-master"])["containers"]] == ["master", "etcd"]
    trainer = made["line-trainer"]
    assert trainer["spec"]["template"]["metadata"]["labels"]["paddle-job"] == "line"
    assert container(trainer)["resources"] == {"limits": {"nvidia.com/gpu": 4, "cpu": "200m"}}
    assert container(trainer)["volumeMounts"] == [
        {"name": "v", "mountPath": "/v"},
        {"name": "kilter-secret", "mountPath": "/var/run/secrets/kilter.dev"},
    ]
    wanted = {"hostNetwork": True, "imagePullSecrets": [{"name": "key"}], "nodeSelector": {"pool": "gpu"}}
    assert wanted.items() <= pod(trainer).items()
    told = {
        "PADDLE_JOB_NAME": "line",
        "TRAINERS": "2",
        "PSERVERS": "3",
        "ENTRY": "python train.py",
        "TRAINER_PACKAGE": "/v/line",
        "PADDLE_INIT_PORT": "7200",
        "PADDLE_INIT_PORTS_NUM": "2",
        "PADDLE_INIT_PORTS_NUM_FOR_SPARSE": "1",
        "PADDLE_INIT_NUM_GRADIENT_SERVERS": "2",
        "PADDLE_INIT_NUM_PASSES": "10",
        "PADDLE_INIT_USE_GPU": "1",
        "PADDLE_INIT_TRAINER_COUNT": "4",
    }
    assert told.items() <= variables(trainer).items()


def test_an_edl_file_without_fault_tolerance_has_no_master():
    made = workloads(submit(EDL % ("false", 2)))
    assert {name: container(o)["command"][1:] for name, o in made.items()} == {
        "line-pserver": ["start_pserver"],
        "line-trainer": ["start_trainer", "v2"],
    }


def tolerant_edl(*volumes):
    """Each volume is its mount's path, its source, and more fields of its mount."""
    document = yaml.safe_load(EDL % ("true", 2))
    document["spec"]["volumes"] = [{"name": f"v{i}", **v[1]} for i, v in enumerate(volumes)]
    document["spec"]["volumeMounts"] = [
        {"name": f"v{i}", "mountPath": path, **more} for i, (path, _, more) in enumerate(volumes)
    ]
    return json.dumps(document)


CLAIM, HOST = {"persistentVolumeClaim": {"claimName": "c"}}, {"hostPath": {"path": "/h"}}


@pytest.mark.parametrize(
    "volumes",
    [
        [],
        [("/v", {"emptyDir": {}}, {}), ("/w", {}, {}), ("/x", {"configMap": {"name": "c"}}, {})],
        [("/v", CLAIM, {"readOnly": True}), ("/w", {"nfs": {"server": "s", "readOnly": True}}, {})],
        [("/v", CLAIM, {"subPathExpr": "$(POD_NAME)"})],
    ],
    ids=["none", "lost with the pod", "read-only", "one for each pod"],
)
def test_a_fault_tolerant_job_with_nowhere_for_its_checkpoints_is_refused(volumes):
    done = submit(tolerant_edl(*volumes))
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs a volume for its checkpoints" in done.stderr


@pytest.mark.parametrize(
    ("volumes", "chosen"),
    [
        ([("/claim", CLAIM, {}), ("/v", HOST, {})], "/v"),
        ([("/usr/local/nvidia", HOST, {}), ("/claim", CLAIM, {})], "/claim"),
        ([("/v", CLAIM, {"readOnly": True}), ("/host", HOST, {})], "/host"),
    ],
)
def test_checkpoints_go_to_the_volume_that_is_surest_to_be_shared(volumes, chosen):
    server = workloads(submit(tolerant_edl(*volumes)))["line-pserver"]
    assert re.fullmatch(chosen + r"/\.kilter-line-[0-9a-f]{12}", variables(server)["CHECKPOINT_PATH"])


def test_each_set_of_manifests_has_a_folder_and_a_secret_of_its_own():
    seen = []
    for _ in range(2):
        done = submit(EDL % ("true", 2))
        (secret,) = (o for o in yaml.safe_load_all(done.stdout) if o["kind"] == "Secret")
        for workload in workloads(done).values():
            assert {"secretName": secret["metadata"]["name"]} in [
                v.get("secret") for v in pod(workload)["volumes"]
            ]
            assert variables(workload)["KILTER_SECRET_FILE"] == "/var/run/secrets/kilter.dev/secret"
        assert all(done.stdout.count(value) == 1 for value in secret["stringData"].values())
        seen += [
            *secret["stringData"].values(),
            variables(workloads(done)["line-pserver"])["CHECKPOINT_PATH"],
        ]
    assert len(set(seen)) == 6


@pytest.mark.parametrize(("ip", "url"), [("10.1.2.3", "10.1.2.3:2379"), ("fd00::7", "[fd00::7]:2379")])
def test_the_etcd_sidecar_advertises_either_family_and_compacts(tmp_path, ip, url):
    command = pod(workloads(submit(EDL % ("true", 2)))["line-master"])["containers"][1]["command"]
    (tmp_path / "etcd").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "etcd").chmod(0o755)
    environment = {"POD_IP": ip, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    flags = subprocess.check_output(
        [word.replace("$(POD_IP)", ip) for word in command], env=environment, text=True
    )
    assert {f"--advertise-client-urls=http://{url}", "--auto-compaction-retention=5m"} <= set(flags.split())


def test_kubernetes_expands_a_users_env_and_no_other_text():
    text, escaped = "$(A) $$ $B", "$$(A) $$$$ $$B"
    shared = {
        "env": [{"name": "TEXT", "value": text}],
        "out": f"/data/{text}",
        "master": {"args": ["--strategy", text]},
    }
    made = workloads(submit(described(command=[text], **shared)))
    assert container(made["a-worker"])["command"] == [escaped]
    assert container(made["a-master"])["command"][-1] == escaped
    assert "--listen=$(POD_IP)" in container(made["a-master"])["command"]
    assert {"TEXT": text, "KILTER_OUT": f"/data/{escaped}"}.items() <= variables(made["a-worker"]).items()
    assert (
        container(workloads(submit(described(command=None, train=[text])))["a-worker"])["command"][2]
        == escaped
    )
    edl = (EDL % ("true", 2)).replace("python train.py", text)
    assert variables(workloads(submit(edl))["line-trainer"])["ENTRY"] == escaped


def test_workers_are_told_of_the_parent():
    worker = workloads(submit(described(**{"from": "/data/monday"})))["a-worker"]
    assert variables(worker)["KILTER_FROM"] == "/data/monday"


def test_workers_share_a_hash_seed_unless_the_file_gives_one():
    assert variables(workloads(submit(described()))["a-worker"])["PYTHONHASHSEED"] == "0"
    assert variables(workloads(submit(EDL % ("false", 2)))["line-trainer"])["PYTHONHASHSEED"] == "0"
    own = [{"name": "PYTHONHASHSEED", "value": "7"}]
    given = container(workloads(submit(described(env=own)))["a-worker"])["env"]
    assert [variable for variable in given if variable["name"] == "PYTHONHASHSEED"] == own
