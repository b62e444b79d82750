"""Jobs whose folder is in a bucket of a real S3 server, and which coordinate through it."""

import json
import random
import signal
import subprocess
import time

import pytest
from jobs import (
    CONCRETE,
    COUNTING,
    KILTER,
    Roles,
    descendants,
    hold_at_epoch,
    is_alive,
    model_of,
    pids_below,
    replayed,
    scale,
    status,
    wait_for,
)

from bench import network, s3

KNOT = ["--knot"]  # A table would add hundreds of requests to each restore and each model file.
MODEL = "job/model.safetensors"


@pytest.fixture
def out(bucket, tmp_path, monkeypatch):
    """Nothing may take the URL for a local path."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield f"{bucket.url}/job"
    assert not (tmp_path / "here/s3:").exists()


def kilter(*words):
    done = subprocess.run([KILTER, *map(str, words)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kill_all(job):
    pids = descendants(job.pid)
    job.end()
    wait_for(lambda: not any(map(is_alive, pids)), "the job's processes to end")


def test_every_command_takes_a_job_in_a_bucket(bucket, out, tmp_path):
    train = [
        "train",
        CONCRETE,
        "--model",
        "linear",
        "--epochs",
        2,
        "--workers",
        1,
        "--valid",
        "none",
        "--json",
    ]
    local = tmp_path / "local"
    for folder in local, out:
        kilter(*train, "--out", folder)
    assert bucket.get(MODEL) == model_of(local)
    assert status(out)["state"] == "done"
    predictions = kilter("predict", local, CONCRETE)
    assert (
        kilter("predict", out, CONCRETE)
        == kilter("predict", f"{bucket.url}/{MODEL}", CONCRETE)
        == predictions
    )
    kilter("checkpoint", "verify", out)
    assert kilter("report", out).strip() == f"{out}/report.html"
    last_line = json.loads(bucket.get("job/history.jsonl").splitlines()[-1])
    assert last_line["step"] == status(local)["steps"]
    assert (
        json.dumps(last_line["loss"][-1][:2], separators=",:")[:-1] in bucket.get("job/report.html").decode()
    )
    assert bucket.keys("job/tensorboard/")

    def child(parent, folder):
        return json.loads(kilter(*train, "--from", parent, "--out", folder))["model_sha256"]

    assert child(f"{out}/", f"{out}-2") == child(local, tmp_path / "local-2")
    assert child(f"{bucket.url}/{MODEL}", tmp_path / "a") == child(
        local / "model.safetensors", tmp_path / "b"
    )

    bucket.put(MODEL, model_of(local)[:-1] + b"?")
    refused = subprocess.run([KILTER, "predict", out, CONCRETE], capture_output=True, text=True, check=False)
    assert refused.returncode
    assert "is damaged" in refused.stderr
    kilter(*train, "--out", out)
    assert bucket.get(MODEL) == model_of(local)


def test_a_second_run_is_kept_out_and_a_killed_one_resumes(bucket, out, count, spawn, gate, calm):
    gate.hold_after(20)
    first = count("--workers", 1, worker=KNOT)
    gate.creep_until(out, lambda now: now.get("checkpoint_step"), "a checkpoint")
    for second in count("--workers", 1, worker=KNOT), spawn(KILTER, "master", "--out", out):
        assert "a job is already running" in second.refusal(2)
    scale(out, "--workers", 2)
    wait_for(lambda: len(pids_below(first.pid, "worker")) == 2, "a second worker")
    kill_all(first)
    assert status(out)["state"] == "stopped"

    # This is what a process leaves that is killed in the middle of a large file.
    bucket.put("job/uploads/0123456789abcdef", b"checkpoints/abandoned")
    bucket.call("POST", "job/checkpoints/abandoned", query={"uploads": ""})
    assert bucket.open_uploads() == ["job/checkpoints/abandoned"]
    gate.open()
    count("--workers", 1, worker=KNOT).result()
    assert bucket.get(MODEL) == calm(*KNOT)
    assert bucket.open_uploads() == bucket.keys("job/uploads/") == []


@pytest.mark.slow
def test_a_frozen_run_is_taken_over_and_then_ends(bucket, out, count, gate, calm):
    gate.hold_after(20)
    first = count("--workers", 1, worker=KNOT)
    gate.advance(out, 20)
    frozen = [first.pid, *pids_below(first.pid, "master")]
    subprocess.run(["kill", "-STOP", *map(str, frozen)], check=True)
    second = count("--workers", 1, worker=KNOT)
    wait_for(lambda: pids_below(second.pid, "master"), "the second run's master", pause_s=0.2)
    gate.advance(out, 40)
    subprocess.run(["kill", "-CONT", *map(str, frozen)], check=True)
    assert "another run has taken over" in first.refusal(1)
    gate.open()
    second.result()
    assert bucket.get(MODEL) == calm(*KNOT)


def test_a_standby_replaces_a_frozen_master(bucket, out, spawn, gate, calm):
    gate.hold_after(20)
    roles = Roles(spawn, out, gate)
    members = [roles.start("pserver"), roles.worker(*KNOT)]
    first = roles.start("master")
    gate.advance(out, 20)
    second = roles.start("master")
    wait_for(lambda: "standing by" in second.stderr, "the standby")
    assert "a job is already running" in spawn(KILTER, "run", "--out", out, "--", COUNTING).refusal(2)
    first.popen.send_signal(signal.SIGSTOP)
    gate.advance(out, 40)
    first.popen.send_signal(signal.SIGCONT)
    wait_for(lambda: "standing by" in first.stderr, "the first master to step down")
    gate.open()
    assert [process.wait() for process in (first, second, *members)] == [0] * 4
    assert bucket.get(MODEL) == calm(*KNOT)
    assert replayed(json.loads(bucket.get("job/result.json"))) == 0


class Machine:
    """A host with process numbers of its own, and an empty disk that goes when its one process ends."""

    SCRIPT = 'mount -t tmpfs disk "$0" && cd "$0" && export HOME=$0 TMPDIR=$0 XDG_CACHE_HOME=$0 && "$@"; exit'

    def __init__(self, spawn, host, disk, *command):
        apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self.name = host.name
        self.process = spawn(*host.command(*apart, "sh", "-c", self.SCRIPT, disk, *command))


def write_clicks(bucket, folder):
    """Two days of a click log, both in the bucket and in the folder."""
    draws = random.Random(18)
    for day in 1, 2:
        ads = [draws.randrange(30) for _ in range(256)]
        rows = "".join(f"{ad},{draws.random():.3f},{int(draws.random() < ad / 30)}\n" for ad in ads)
        name = f"clicks/date=2026-01-0{day}/part-0.csv"
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(f"ad_id,bid,clicked\n{rows}")
        bucket.put(name, (folder / name).read_bytes())


@pytest.mark.slow
def test_machines_that_share_only_a_bucket_survive_the_loss_of_each_and_of_all(spawn, tmp_path, monkeypatch):
    if reason := network.why_not() or s3.why_not():
        pytest.skip(reason)
    (tmp_path / "disk").mkdir()
    flags = ["--label", "clicked", "--model", "deepfm", "--epochs", 16, "--batch-size", 64, "--slots", 1]
    steps_in_epoch = 8

    def arguments(lake):
        return [f"{lake}/clicks/date=*/", *flags, "--test", f"{lake}/clicks", "--test-each-epoch"]

    with (
        network.Network() as net,
        net.switch.entered(),
        s3.Minio(tmp_path / "s3", net.switch.address) as server,
        s3.Proxy(server.address, net.switch.address) as proxy,
    ):
        bucket = server.make_bucket()
        write_clicks(bucket, tmp_path)
        kilter("train", *arguments(tmp_path), "--out", tmp_path / "local")
        out = f"{bucket.url}/job"
        for name, value in {
            **bucket.environment,
            "AWS_ENDPOINT_URL": proxy.endpoint,
            "KILTER_OUT": out,
        }.items():
            monkeypatch.setenv(name, value)
        commands = {
            "master": [KILTER, "master", "--listen", "0.0.0.0", "--checkpoint-interval", "100ms"],
            "pserver": [KILTER, "pserver", "--listen", "0.0.0.0"],
            "worker": [KILTER, "worker", *arguments(bucket.url)],
        }

        def start(role):
            return Machine(spawn, net.host(f"{role}-{len(net.hosts)}"), tmp_path / "disk", *commands[role])

        def slots_by_end_of(epoch):
            """Those of the one worker, once the job is held there."""
            wait_for(hold_at_epoch(proxy, epoch), f"the end of epoch {epoch}")
            (worker,) = [each for each in status(out)["processes"] if each["role"] == "worker"]
            assert worker["host"] == machines["worker"].name
            return worker["slots"]

        hold_at_epoch(proxy, 3)
        machines = {role: start(role) for role in commands}
        for turn, role in enumerate(commands, 1):
            assert slots_by_end_of(3 * turn)
            kill_all(machines[role].process)
            machines[role] = start(role)
        assert slots_by_end_of(12)
        saved = wait_for(lambda: status(out).get("checkpoint_step"), "a checkpoint", pause_s=0.1)
        for machine in machines.values():
            kill_all(machine.process)
        machines = {role: start(role) for role in commands}
        assert 0 < slots_by_end_of(15) <= 15 * steps_in_epoch - saved
        proxy.choose_fault = lambda _: None
        assert [machine.process.wait() for machine in machines.values()] == [0] * 3
        assert bucket.get(MODEL) == model_of(tmp_path / "local")


def test_requests_that_fail_in_every_way_change_no_byte(bucket, proxy, out, count, gate, calm):
    faults, draws = ["503", "500", "409", "drop", "lose", "cut"], random.Random(18)
    created = set()

    def choose(request):
        if "if-none-match" in request.headers and request.target not in created:
            created.add(request.target)
            return "lose"
        return draws.choice(faults) if draws.random() < 0.25 else None

    proxy.choose_fault = choose
    gate.hold_after(20)
    job = count("--workers", 2, "--checkpoint-interval", "100ms", worker=KNOT)
    for step, role in (30, "master"), (60, "pserver"):
        gate.advance(out, step)
        subprocess.run(["kill", "-KILL", *map(str, pids_below(job.pid, role))], check=True)
    gate.open()
    assert job.result()["restarts"] == {"master": 1, "pserver": 1, "worker": 0}
    assert bucket.get(MODEL) == calm(*KNOT)
    assert {request.fault for request in proxy.requests if request.method == "PUT"} == {None, *faults}
    assert sum("/master/" in target for target in created) == 2


def test_the_status_says_that_writes_fail(bucket, proxy, out, count, gate, calm):
    gate.hold_after(20)
    job = count("--workers", 1, worker=KNOT)
    gate.advance(out, 20)
    proxy.choose_fault = lambda request: "503" if request.method == "PUT" else None
    gate.advance(out, 30)
    assert "503 SlowDown" in wait_for(lambda: status(out).get("storage_error"), "the error", pause_s=0.2)
    assert "the bucket is failing: write s3://" in kilter("status", out)
    proxy.choose_fault = lambda _: None
    gate.open()
    job.result()
    assert bucket.get(MODEL) == calm(*KNOT)
    assert "storage_error" not in status(out)


@pytest.mark.slow
def test_a_job_outlasts_a_server_that_is_down_for_half_a_minute(bucket, minio, out, count, gate, calm):
    gate.hold_after(20)
    job = count("--workers", 2, worker=KNOT)
    gate.advance(out, 20)
    minio.kill()
    try:
        back_at = time.monotonic() + 30
        gate.open()
        wait_for(lambda: "cannot be reached" in job.stderr, "the job's warning", pause_s=0.2)
        asked = subprocess.run([KILTER, "status", out], capture_output=True, text=True, check=False)
        assert f"http://{minio.address} cannot be reached" in asked.stderr
        time.sleep(max(back_at - time.monotonic(), 0))  # This is the length of the fault.
        assert job.running
    finally:
        minio.start()
    result = job.result()
    assert bucket.get(MODEL) == calm(*KNOT)
    assert (replayed(result), sum(result["restarts"].values())) == (0, 0)
    assert "the bucket answers again" in job.stderr


@pytest.mark.slow
def test_a_steady_job_makes_under_five_requests_a_second(proxy, out, count):
    job = count(
        "--workers",
        4,
        "--servers",
        2,
        "--replicas",
        2,
        worker=["--epochs", 1, "--records", 10**5, "--sleep-ms", 20],
    )
    wait_for(lambda: status(out).get("step", 0) > 20, "some steps", pause_s=0.3)
    began = time.monotonic()
    wait_for(lambda: proxy.requests[-1].at_s > began + 20, "the requests of 20 s", pause_s=0.5)
    made = [request for request in proxy.requests if began < request.at_s <= began + 20]
    assert job.running
    rate = sum(not request.matches("checkpoints") for request in made) / 20
    print(f"{rate:.1f} requests a second")
    assert rate < 5, [f"{request.method} {request.target}" for request in made]


@pytest.mark.parametrize(
    ("environment", "fault", "said"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "another-secret"}, None, "does not accept the key"),
        ({"AWS_ACCESS_KEY_ID": "another-key"}, None, "does not accept the key"),
        ({"AWS_ACCESS_KEY_ID": ""}, None, "no credentials were found"),
        ({"KILTER_OUT": "s3://absent/job"}, None, "has no bucket 'absent'"),
        ({}, "403", "let it write there"),
        ({}, "ignore conditions", "ignores conditional writes"),
    ],
)
@pytest.mark.parametrize("command", [["run", "--", COUNTING], ["master"]], ids=["run", "master"])
def test_a_bucket_that_cannot_hold_the_job_gets_one_line(
    proxy, out, spawn, command, environment, fault, said
):
    proxy.choose_fault = lambda request: fault if request.method == "PUT" else None
    process = spawn(
        KILTER, command[0], "--out", environment.get("KILTER_OUT", out), *command[1:], **environment
    )
    assert process.wait() != 0
    (line,) = process.stderr.splitlines()
    assert said in line
    assert s3.SECRET not in line


def test_with_etcd_a_bucket_need_not_honour_conditions(bucket, proxy, out, count, etcd, calm):
    proxy.choose_fault = lambda request: "ignore conditions" if request.method == "PUT" else None
    count("--workers", 1, "--store", etcd.url, worker=KNOT).result()
    assert bucket.get(MODEL) == calm(*KNOT)


def test_no_secret_is_put_where_anyone_can_read(bucket, out, count, tmp_path):
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{bucket.name}/*",
    }
    bucket.call(
        "PUT", body=json.dumps({"Version": "2012-10-17", "Statement": [rule]}).encode(), query={"policy": ""}
    )
    assert "anyone may read" in count("--workers", 1).refusal(2)
    (tmp_path / "secret").write_text("a secret of the user's own")
    count("--workers", 1, KILTER_SECRET_FILE=str(tmp_path / "secret")).result()
    assert bucket.keys("job/job.secret") == []
