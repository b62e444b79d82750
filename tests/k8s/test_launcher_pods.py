"""The launcher as the entry point of real pods."""

import json
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from cluster import eventually
from jobs import COUNTING, KILTER, ROOT, counts
from stage import LEASES, PODS, ending_of, grant, pod_template, start_pod

EXAMPLE = ROOT / "examples/fit_a_line"


def start_job(namespace, name, count, template):
    spec = {"parallelism": count, "completions": count, "backoffLimit": 100, "template": template}
    namespace.create("jobs", {"metadata": {"name": name}, "spec": spec})


def running(namespace, selector):
    pods = namespace.list("pods", selector)
    live = [
        pod
        for pod in pods
        if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
    ]
    return [pod["metadata"]["name"] for pod in live]


def has_condition(namespace, job, kind):
    return any(one["type"] == kind for one in namespace.get("jobs", job)["status"].get("conditions", []))


def test_twelve_pods_that_start_at_once_get_twelve_ranks(namespace, volume):
    """With -s, it prints how long after the last pod was seen Running the commands began."""
    grant(namespace, PODS, LEASES)
    script = f"echo $RANK >>{volume}/$(hostname); exec sleep 600"
    words = "kilter launch --framework torch --selector app=a --workers 12 -- sh -c"
    template = pod_template("app=a", [[*words.split(), script]], volume)
    query = "--watch", "--output=jsonpath={.metadata.name} {.status.phase}{'\\n'}"
    with subprocess.Popen(
        ["kubectl", "-n", namespace.name, "get", "pods", *query], stdout=subprocess.PIPE
    ) as watch:
        try:
            start_job(namespace, "a", 12, template)
            seen = set()
            while len(seen) < 12:
                name, phase = watch.stdout.readline().split()
                seen |= {name} if phase == b"Running" else set()
            last_running = time.time()
        finally:
            watch.kill()

    def ranks(lines):
        found = {file.name: file.read_text().split() for file in volume.iterdir()}
        return sum(map(len, found.values())) == lines and found

    before = eventually(lambda: ranks(12), "twelve starts")
    delay = max(file.stat().st_mtime for file in volume.iterdir()) - last_running
    print(f"the last command began {delay:.2f} s after the last pod was Running")
    assert sorted(int(rank) for (rank,) in before.values()) == list(range(12))

    victim = next(name for name, (rank,) in before.items() if rank == "2")
    namespace.delete("pods", victim)
    after = eventually(lambda: ranks(24), "the replacement's start, and the others' second")
    (newcomer,) = set(after) - set(before)
    assert after == {**{name: rank * 2 for name, rank in before.items()}, victim: ["2"], newcomer: ["2"]}
    (lease,) = namespace.list("leases")
    assert [owner["kind"] for owner in lease["metadata"]["ownerReferences"]] == ["Job"]


def test_pods_on_the_hosts_network_know_themselves(namespace, volume):
    grant(namespace, PODS, LEASES)
    tool = f"python3 {KILTER.parent}/paddle/k8s_tools.py"
    script = f"{tool} wait_pods_running app=a 2 >&2 && echo rank $({tool} fetch_id app=a) && exec sleep 600"
    for name in "ab":
        start_pod(namespace, name, pod_template("app=a", [["sh", "-c", script]], volume, hostNetwork=True))
    found = [
        eventually(lambda name=name: re.findall(r"^rank (.*)", namespace.logs(name), re.M)) for name in "ab"
    ]
    assert found == [["0"], ["1"]]


def test_deleting_a_pod_lets_its_trainer_finish(namespace, volume):
    trainer = f"trap 'echo saved >{volume}/model; exit' TERM; echo ready; while :; do sleep 0.1; done"
    command = "kilter", "launch", "--", "sh", "-c", 'sh -c "$0"; :', trainer
    template = pod_template("app=a", [command], volume, terminationGracePeriodSeconds=600)
    template["metadata"]["finalizers"] = ["kilter.dev/test"]
    start_pod(namespace, "a", template)
    try:
        eventually(lambda: "ready" in namespace.logs("a"))
        namespace.delete("pods", "a")
        assert ending_of(namespace, "a") == (143, "Terminated (signal 15): the launcher was told to stop\n")
        assert (volume / "model").read_text() == "saved\n"
    finally:
        namespace.patch("pods", "a", {"metadata": {"finalizers": None}})


def test_a_command_that_runs_out_of_memory_says_so(namespace, volume):
    template = pod_template("app=a", [["kilter", "launch", "--", "python3", "-c", "b'x' * 2**28"]], volume)
    template["spec"]["containers"][0]["resources"] = {"limits": {"memory": "64Mi"}}
    start_pod(namespace, "a", template)
    status, message = ending_of(namespace, "a")
    assert status == 137
    # On cgroup v2 the kernel ends the whole container, launcher and all.
    reason = namespace.get("pods", "a")["status"]["containerStatuses"][0]["state"]["terminated"]["reason"]
    assert "ran out of memory" in message or (not message and reason == "OOMKilled")


def test_too_many_failures_fail_the_job(namespace, volume):
    grant(namespace, PODS, LEASES, {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["patch"]})
    variables = {
        "PADDLE_JOB_NAME": "j",
        "TRAINERS": 1,
        "PSERVERS": 0,
        "TRAINER_PACKAGE": "/",
        "ENTRY": "sleep 600",
    }
    variables["PADDLE_INIT_NUM_GRADIENT_SERVERS"] = 1
    command = "paddle_k8s", "start_trainer", "v2"
    start_pod(
        namespace, "first", pod_template("paddle-job=j", [command], volume, {**variables, "ENTRY": "exit 1"})
    )
    assert ending_of(namespace, "first") == (1, "General Error\n")
    start_job(namespace, "j", 1, pod_template("paddle-job=j", [command], volume, variables))
    eventually(lambda: has_condition(namespace, "j", "Failed"), "the Job's failure")


def test_with_the_chief_started_last_pods_get_its_file_and_form_a_kilter_job(namespace, volume):
    """The outer launcher sets AdaptDL's variables and hands off; the inner has nothing but those."""
    grant(namespace, PODS, LEASES)
    source = volume / "source"
    source.write_bytes(np.random.default_rng(1).bytes(1_500_000))
    secret = volume / "secret"
    secret.write_text("0123456789abcdef" * 2)
    outer = f"kilter launch --framework adaptdl --selector app=a --workers 3 --out {volume}/job"
    script = f"cmp {source} /tmp/plan && kilter launch -- {COUNTING} --sleep-ms 5"
    command = (
        *outer.split(),
        "--handoff=/tmp/plan",
        f"--prepare=cp {source} /tmp/plan",
        "--",
        "sh",
        "-c",
        script,
    )
    for rank in 2, 1, 0:
        template = pod_template("app=a", [command], volume, {"KILTER_SECRET_FILE": secret})
        template["metadata"]["annotations"] = {"kilter.dev/rank": str(rank)}
        if not rank:
            eventually(lambda: "2 of 3 pods" in namespace.logs("p1"), "the others to wait")
        start_pod(namespace, f"p{rank}", template)
    assert [ending_of(namespace, f"p{rank}") for rank in range(3)] == [(0, "")] * 3
    assert all("fetched /tmp/plan" in namespace.logs(name) for name in ("p1", "p2"))
    assert (counts(volume / "job") == 3).all()


def least_and_reached_errors(folder):
    head = [KILTER, "data", "head", "--json", "--rows=10000", *sorted(folder.glob("train-*"))]
    records = [json.loads(line) for line in subprocess.check_output(head).splitlines()]
    x, y = np.array([[*record["0"], 1] for record in records]), np.ravel([record["1"] for record in records])
    (path,) = folder.glob("*/fit-a-line.npz")
    with np.load(path) as model:
        solutions = np.linalg.lstsq(x, y, rcond=None)[0], np.r_[model["weight"], model["bias"]]
    return [np.mean((x @ solution - y) ** 2) for solution in solutions]


def test_fit_a_line_survives_a_trainer_and_the_master_with_its_etcd(namespace, volume):
    """It has the old scripts' permissions, and the servers' checkpoints are in their containers."""
    grant(namespace, PODS)
    subprocess.run([sys.executable, EXAMPLE / "make_shards.py", volume], check=True)
    passes = 12
    variables = {"PADDLE_JOB_NAME": "j", "TRAINERS": 2, "PSERVERS": 2, "PADDLE_INIT_PORT": 7164}
    variables |= {"TRAINER_PACKAGE": EXAMPLE, "PYTHONPATH": ROOT / "python", "KILTER_BIN": KILTER}

    variables["ENTRY"] = f"python3 {ROOT}/tests/k8s/programs/halting.py {volume} --passes {passes}"
    etcd = "etcd --data-dir=/tmp/etcd --listen-client-urls=http://0.0.0.0:2379"
    etcd += " --advertise-client-urls=http://0.0.0.0:2379"
    etcd += " --heartbeat-interval=20 --election-timeout=200 --listen-peer-urls=http://127.0.0.1:2380"

    def template(label, subcommand, *sidecars, **spec):
        return pod_template(f"{label}=j", [["paddle_k8s", subcommand], *sidecars], volume, variables, **spec)

    def reach(pass_id):
        (volume / "halt").write_text(str(pass_id))
        eventually(
            lambda: len(list(volume.glob(f"halted-{pass_id}-*"))) == 2, f"two trainers at pass {pass_id}"
        )

    master = template("paddle-job-master", "start_master", etcd.split())
    (volume / "halt").write_text("3")
    for name in "s0", "s1":
        start_pod(namespace, name, template("paddle-job-pserver", "start_new_pserver"))
    start_job(namespace, "trainers", 2, template("paddle-job", "start_new_trainer"))
    start_pod(namespace, "m0", master)
    reach(3)

    survivor, victim = eventually(lambda: len(names := running(namespace, "paddle-job=j")) == 2 and names)
    namespace.delete("pods", victim)
    eventually(lambda: not namespace.get("pods", victim), "the trainer's end")
    reach(6)

    namespace.delete("pods", "m0", gracePeriodSeconds=1)
    eventually(lambda: not namespace.get("pods", "m0"), "the master's end")
    start_pod(namespace, "m1", master)
    for name in running(namespace, "paddle-job=j"):
        eventually(lambda name=name: "it is run again" in namespace.logs(name), "the trainers' restart")
    reach(7)
    (volume / "halt").write_text(str(passes))
    eventually(lambda: has_condition(namespace, "trainers", "Complete"), "the job's end")

    for name in "s0", "s1":
        log = namespace.logs(name)
        first, second = re.findall(r"pserver (\d) is serving", log)
        assert first == second
        assert re.findall(r"restored .*at push (\d+)", log) == re.findall(r"saved at push (\d+)", log) != []
    assert re.search(r"pass (\d+) is over", namespace.logs("m1", "c0"))[1] in ("5", "6")
    tested = [int(number) for number in re.findall(r"^Test (\d+)", namespace.logs(survivor), re.M)]
    assert tested == sorted(set(tested)) and tested[0] < 6 < tested[-1]
    trainers = [pod["metadata"]["name"] for pod in namespace.list("pods", "paddle-job=j")]
    assert all(re.search(r"^Finished [1-9]", namespace.logs(name), re.M) for name in trainers)
    least, reached = least_and_reached_errors(volume)
    assert reached == pytest.approx(least, rel=0.1)
