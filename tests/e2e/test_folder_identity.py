"""Job folders that are deleted, replaced, copied or damaged, and members that meet another job."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from jobs import CONCRETE, COUNTING, KILTER, KNOT, counts, model_of, pids, status, wait_for
from models_support import kilter, predict, refusal, train

LINEAR = [CONCRETE, "--model", "linear", "--epochs", 2]


def remove(folder):
    """A live job may write between the last look and the removal, which then fails as `rm -rf` would."""
    wait_for(lambda: shutil.rmtree(folder, ignore_errors=True) or not folder.exists(), "the folder to go")


def test_a_job_whose_folder_is_deleted_ends_and_does_not_make_it_again(count, out, gate):
    gate.hold_after(20)
    job = count("--checkpoint-interval", "10ms")
    gate.advance(out, 20)
    remove(out)
    gate.open()
    assert "has been deleted" in job.refusal(1)
    assert not (out / "job.json").exists()
    assert not (out / "checkpoints").exists()


@pytest.mark.parametrize("is_supervised", [True, False])
def test_a_job_leaves_another_that_took_its_folder_alone(count, roles, out, gate, is_supervised):
    old = [count()] if is_supervised else [roles.start("master"), roles.start("pserver"), roles.worker()]
    gate.advance(out, 20)
    frozen = {old[0].pid, *pids(out, "master")}  # They must not notice before the other job is there.
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    remove(out)
    train(out, *LINEAR)
    files = {
        path: path.read_bytes() for path in out.rglob("*") if path.is_file() and "store.db" not in path.name
    }
    gate.open()
    for pid in [*frozen - {old[0].pid}, old[0].pid]:  # A supervisor that woke first would end its master.
        os.kill(pid, signal.SIGCONT)
    assert "now holds another job" in old[0].refusal(1)
    assert all(process.wait() for process in old)
    assert {
        path: path.read_bytes() for path in out.rglob("*") if path.is_file() and "store.db" not in path.name
    } == files


def test_a_folder_that_lost_its_spec_matches_no_job(out):
    train(out, *LINEAR)
    (out / "spec.json").unlink()
    for command in (
        ["train", CONCRETE, "--model", "mlp", "--out", out],
        ["run", "--out", out, "--", COUNTING],
        ["run", "--out", out, "--workers", 0],
        ["master", "--out", out],
    ):
        assert "spec.json is missing" in refusal(*command, status=1)
    assert not (out / "spec.json").exists()


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))


@pytest.mark.parametrize("command", [["train", *LINEAR], ["master"]], ids=["train", "master"])
def test_a_damaged_model_is_refused_and_written_again(out, command):
    train(out, *LINEAR)
    model, predictions = model_of(out), predict(out, CONCRETE)
    zero_the_end(out / "model.safetensors")
    for path in out, out / "model.safetensors":
        run = kilter("predict", path, CONCRETE)
        assert (run.returncode != 0, run.stdout) == (True, "")
        assert "model.safetensors is damaged" in run.stderr
    again = kilter(*command, "--out", out)
    assert again.returncode == 0, again.stderr
    assert "writing it again" in again.stderr
    assert (model_of(out), predict(out, CONCRETE)) == (model, predictions)


def test_a_late_worker_is_not_given_a_damaged_model(count, spawn, out):
    count().result()
    zero_the_end(out / "model.safetensors")
    assert "is damaged" in spawn(COUNTING, KILTER_OUT=str(out)).refusal(1)


def test_a_damaged_model_with_no_checkpoint_is_not_called_done(out):
    train(out, *LINEAR)
    model = model_of(out)
    zero_the_end(out / "model.safetensors")
    shutil.rmtree(out / "checkpoints")
    assert "delete result.json" in refusal("train", *LINEAR, "--out", out, status=1)
    (out / "result.json").unlink()
    train(out, *LINEAR)
    assert model_of(out) == model


def test_a_model_that_was_copied_out_of_its_job_still_predicts(out, tmp_path):
    train(out, *LINEAR)
    (tmp_path / "deployed").mkdir()
    for name in "model.safetensors", "job.json", "result.json":
        shutil.copy(out / name, tmp_path / "deployed")
        assert predict(tmp_path / "deployed", CONCRETE) == predict(out, CONCRETE)


def start_members(spawn, store):
    return [spawn(KILTER, "pserver", "--store", store), spawn(KILTER, "worker", *LINEAR, "--store", store)]


def run_single_roles(spawn, store, out):
    processes = [spawn(KILTER, "master", "--store", store, "--out", out), *start_members(spawn, store)]
    assert [process.wait() for process in processes] == [0, 0, 0]


def test_members_that_start_before_their_master_do_not_take_the_last_job(spawn, etcd, tmp_path, out):
    run_single_roles(spawn, etcd.url, tmp_path / "earlier")
    members = start_members(spawn, etcd.url)
    wait_for(lambda: all("waiting for a new one" in each.stderr or not each.running for each in members))
    assert all(each.running for each in members)
    master = spawn(KILTER, "master", "--store", etcd.url, "--out", out)
    assert [process.wait() for process in (master, *members)] == [0, 0, 0]
    assert [worker["pid"] for worker in status(out)["workers"]] == [members[1].pid]
    assert model_of(out) == model_of(tmp_path / "earlier")


def test_the_name_of_a_finished_job_is_not_given_to_another(spawn, etcd, tmp_path, out):
    store = etcd.url + "/clicks"
    run_single_roles(spawn, store, tmp_path / "earlier")
    master = spawn(KILTER, "master", "--store", store, "--out", out)
    wait_for(lambda: pids(out, "master") or not master.running)
    assert not pids(out, "master")
    assert f"belongs to the finished job in {tmp_path / 'earlier'}" in master.refusal(2)
    shutil.rmtree(tmp_path / "earlier")
    run_single_roles(spawn, store, out)


def test_a_server_waits_out_a_file_system_that_remembers_an_absence(spawn, etcd, out, io_faults):
    fault = io_faults.arm("ENOENT", "open", f"{out}/*")
    server = spawn(KILTER, "pserver", "--store", etcd.url, "--out", out, **io_faults.environment)
    others = [
        spawn(KILTER, "master", "--store", etcd.url, "--out", out),
        spawn(COUNTING, KILTER_STORE=etcd.url),
    ]
    wait_for(lambda: "must be shared" in server.stderr)
    assert fault.struck
    fault.clear()
    assert server.wait() == 0
    assert [process.wait() for process in others] == [0, 0]
    assert (counts(out) == 3).all()


@pytest.fixture
def backup(out, tmp_path):
    def copy():
        """Files come and go in a live job, which cp reports."""
        wait_for(lambda: not subprocess.run(["cp", "-aT", out, tmp_path / "backup"], check=False).returncode)
        return tmp_path / "backup"

    return copy


def test_a_copy_of_a_live_job_is_not_that_job(count, spawn, out, gate, calm, backup):
    gate.hold_after(20)
    job = count("--workers", 2, worker=KNOT)
    wait_for(lambda: status(out).get("checkpoint_step") == 20 and len(pids(out, "worker")) == 2)
    copy, before = backup(), status(out)
    assert (status(copy)["state"], status(copy)["processes"]) == ("stopped", [])
    assert "is not running" in refusal("scale", copy, "--workers", 0, status=1)
    spawn(KILTER, "run", "--out", copy, "--json", "--", COUNTING, *KNOT).result()
    assert model_of(copy) == calm(*KNOT)
    after = status(out)
    assert (after["size"], after["step"]) == (before["size"], 20)
    assert [event for event in after["events"] if event["kind"] == "joined"] == [
        event for event in before["events"] if event["kind"] == "joined"
    ]
    gate.open()
    job.result()
    assert model_of(out) == calm(*KNOT)


@pytest.mark.slow
def test_a_copy_cannot_scale_an_original_that_this_machine_does_not_see(count, spawn, out, gate, backup):
    gate.hold_after(20)
    count("--workers", 2)
    gate.advance(out, 20)
    copy = backup()
    record = json.loads((copy / "control.json").read_text())
    record["master"]["folder"] = "/on/another/machine"
    (copy / "control.json").write_text(json.dumps(record))
    assert "no master of the job" in spawn(KILTER, "scale", copy, "--workers", 0).refusal(1)
    assert status(out)["size"]["workers"] == 2


def test_a_copy_cannot_share_the_originals_name_in_etcd(count, spawn, etcd, out, gate, backup):
    gate.hold_after(20)
    count("--store", etcd.url)
    gate.advance(out, 20)
    copy = spawn(KILTER, "run", "--out", backup(), "--store", etcd.url, "--", COUNTING)
    assert copy.wait() == 1
    assert str(out) in copy.stderr
    assert (status(out)["step"], len(pids(out, "worker"))) == (20, 1)
