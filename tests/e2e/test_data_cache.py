"""The parsed records: a running job keeps them, copies of the data share them, and damage to them is seen."""

import json
import shutil
import signal

import numpy as np
import pytest
import ssh_hosts
from jobs import KILTER, last_report, model_of, pids_below, wait_for
from models_support import kilter, refusal, train, write_table

from bench import network

MODEL = ["--model", "linear", "--epochs", 4, "--batch-size", 50]


def write_part(path, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=200).round(3)
    return write_table(path, x=x, y=(3 * x + rng.normal(size=200)).round(3))


def write_data(folder):
    """Gives the arguments of a job on it, which has a record after each epoch."""
    (folder / "train").mkdir(parents=True)
    for seed, name in enumerate(["train/a.csv", "train/b.csv", "test.csv"]):
        write_part(folder / name, seed)
    return [folder / "train", "--test", folder / "test.csv", "--test-each-epoch", *MODEL]


def append(folder):
    for name in "train/a.csv", "test.csv":
        with (folder / name).open("a") as file:
            file.write("1,100\n")


def edit(folder):
    write_part(folder / "train/b.csv", 7)
    write_part(folder / "test.csv", 8)


CHANGES = {
    "added": lambda folder: write_part(folder / "train/c.csv", 9),
    "appended": append,
    "edited": edit,
    "deleted": shutil.rmtree,
}


def caches(out):
    return sorted((out / "data").glob(".kilter-records-*"), key=lambda path: -path.stat().st_size)


def outcome(out):
    epochs = [json.loads(path.read_text())["test"] for path in sorted((out / "epochs").glob("*.json"))]
    assert len(epochs) == 4
    return model_of(out), epochs


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The result of the job, and its model and evaluations."""
    folder = tmp_path_factory.mktemp("undisturbed")
    return train(folder / "job", *write_data(folder / "files")), outcome(folder / "job")


@pytest.fixture
def files(tmp_path):
    return tmp_path / "files"


@pytest.fixture
def hold(io_faults):
    """Holds a job after its first epoch."""
    return io_faults.arm("hang", "rename", "*/epochs/000001.json")


@pytest.fixture
def start_held(spawn, out, io_faults, hold):
    def start(arguments):
        flags = ["--workers", 1, "--out", out, "--json"]
        job = spawn(KILTER, "train", *arguments, *flags, **io_faults.environment)
        hold.wait()
        return job

    return start


def replace_worker(job, spawn):
    (worker,) = pids_below(job.pid, "worker")
    assert spawn("kill", "-KILL", worker).wait() == 0
    wait_for(lambda: set(pids_below(job.pid, "worker")) - {worker} or not job.running, "another worker")


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(6)  # in the exponent of the first label
        byte = file.read(1)[0]
        file.seek(6)
        file.write(bytes([byte ^ 0x40]))


@pytest.mark.parametrize("change", CHANGES)
def test_a_running_job_keeps_its_records(start_held, hold, spawn, files, out, undisturbed, change):
    job = start_held(write_data(files))
    CHANGES[change](files)
    replace_worker(job, spawn)
    hold.clear()
    result = job.result()
    assert result["restarts"]["worker"] >= 1
    assert outcome(out) == undisturbed[1]
    assert (result["train"], result["test"]) == (undisturbed[0]["train"], undisturbed[0]["test"])


def test_a_new_run_on_changed_data_is_refused(start_held, hold, files, out, undisturbed):
    arguments = write_data(files)
    start_held(arguments).end()
    hold.clear()
    added = CHANGES["added"](files)
    wait_for(lambda: "already running" not in refusal("train", *arguments, "--out", out), "the lock")
    assert "the data files have changed" in refusal("train", *arguments, "--out", out)
    added.unlink()
    train(out, *arguments)
    assert outcome(out) == undisturbed[1]


@pytest.fixture
def start_roles(spawn, out, io_faults, hold):
    def start(*flags):
        master = spawn(KILTER, "master", "--out", out, *flags, **io_faults.environment)
        wait_for((out / "job.json").exists, "the job's folder")
        spawn(KILTER, "pserver", "--out", out)
        return master

    return start


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_a_worker_started_by_hand_gets_the_jobs_records(
    start_roles, hold, spawn, files, out, undisturbed, change
):
    worker = ["worker", *write_data(files), "--out", out]
    master, first = start_roles(), spawn(KILTER, *worker)
    hold.wait()
    CHANGES[change](files)
    first.end()
    second = spawn(KILTER, *worker)
    hold.clear()
    assert second.wait() == 0 and master.wait() == 0, second.stderr
    assert "keeps the records that it began with" in second.stderr
    assert outcome(out) == undisturbed[1]
    assert kilter(*worker).returncode != 0  # The run is over, so the files count again.


def test_a_refused_worker_does_not_keep_the_right_data_out(start_roles, hold, spawn, files, out, tmp_path):
    master, first = start_roles(), spawn(KILTER, "worker", *write_data(files), "--out", out)
    hold.wait()
    first.end()
    other = ["worker", *write_data(tmp_path / "copy"), "--out", out]
    added = CHANGES["added"](tmp_path / "copy")
    assert "data is" in refusal(*other)
    added.unlink()
    hold.clear()
    assert kilter(*other).returncode == 0 and master.wait() == 0


def test_roles_started_again_after_a_stop_read_the_files(start_roles, hold, spawn, files, out):
    worker = ["worker", *write_data(files), "--out", out]
    hold.clear()
    master, first = start_roles("--min-workers", 2), spawn(KILTER, *worker)
    wait_for((out / "spec.json").exists, "the spec")
    master.end(signal.SIGINT)
    first.end()
    assert last_report(out)["state"] == "stopped"
    edit(files)
    start_roles()
    wait_for(lambda: last_report(out)["state"] != "stopped", "the new master")
    assert "data is" in refusal(*worker)


def test_copies_of_the_data_share_one_cache(start_roles, hold, spawn, out, tmp_path, undisturbed):
    master = start_roles("--min-workers", 3)
    workers, inodes = [], []
    for host in "abc":
        workers.append(spawn(KILTER, "worker", *write_data(tmp_path / host), "--out", out))
        wait_for(lambda: len(last_report(out).get("workers", [])) == len(workers), "the worker to join")
        inodes.append({path: path.stat().st_ino for path in caches(out)})
    assert inodes[0] == inodes[1] == inodes[2]
    assert len(inodes[0]) == 2  # the training and the test data
    hold.clear()
    assert [process.wait() for process in (master, *workers)] == [0] * 4
    assert outcome(out) == undisturbed[1]


@pytest.mark.slow
def test_a_host_that_comes_back_without_its_copy_goes_on(
    spawn, io_faults, hold, files, out, tmp_path, undisturbed
):
    if reason := ssh_hosts.why_not():
        pytest.skip(reason)
    arguments = write_data(files)
    write_data(tmp_path / "original")
    hide = f"mount -t tmpfs none {files}"
    with network.Network() as net, net.switch.entered():
        farm = ssh_hosts.Farm(net, spawn, tmp_path / "ssh")
        host = farm.host("b", f"{hide} && cp -r {tmp_path}/original/* {files}")
        flags = ["--hosts", f"{host.address},", "--out", out, "--json"]
        job = farm.start(KILTER, "train", *arguments, *flags, **io_faults.environment)
        hold.wait()
        host.cut_power()
        host.boot(hide)
        hold.clear()
        assert job.result()["test"] == undisturbed[0]["test"]
    assert outcome(out) == undisturbed[1]


def test_damage_under_a_live_worker_changes_nothing(start_held, hold, files, out, undisturbed):
    job = start_held(write_data(files))
    for path in caches(out):
        flip_a_bit(path)
    hold.clear()
    result = job.result()
    assert outcome(out) == undisturbed[1]
    assert (result["train"], result["test"]) == (undisturbed[0]["train"], undisturbed[0]["test"])


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.unlink()], ids=["flipped", "deleted"])
def test_a_damaged_cache_is_made_again(start_held, hold, spawn, files, out, undisturbed, damage):
    job = start_held(write_data(files))
    sound = {path: path.read_bytes() for path in caches(out)}
    for path in sound:
        damage(path)
    CHANGES["added"](files)
    replace_worker(job, spawn)
    hold.clear()
    job.result()
    assert outcome(out) == undisturbed[1]
    assert {path: path.read_bytes() for path in caches(out)} == sound


def test_a_damaged_cache_of_changed_files_stops_the_job(start_held, hold, spawn, files, out):
    job = start_held(write_data(files))
    flip_a_bit(caches(out)[0])
    edit(files)
    replace_worker(job, spawn)
    hold.clear()
    assert job.wait() == 1
    assert "is damaged" in job.stderr and "a.csv or another file has changed" in job.stderr
    assert not (out / "model.safetensors").exists()
