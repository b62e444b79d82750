"""What each release stored, opened by today's build. store_release.py adds a release."""

import base64
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from jobs import KILTER, KNOT, model_of, status
from models_support import kilter, predict_numbers, train
from standalone_support import Client, f32, message
from test_queue import Trainer, letters

from bench.paddle import Cluster

RELEASED = Path(__file__).resolve().parents[1] / "released"
RELEASES = sorted(path.name for path in RELEASED.glob("*"))
COUNTED = [*KNOT, "--evaluate", "--records", 3000, "--batch-size", 48, "--epochs", 2]
DEEPFM = ["clicks.csv", "--model", "deepfm", "--dim", 2, "--hidden", 4, "--batch-size", 20, "--epochs", 300]
EARLY = [*DEEPFM, "--valid", "20%", "--patience", 2, "--admit-count", 2, "--evict-steps", 50, "--lr", 0.1]
CHILD = ["wider.csv", "--epochs", 300]
ADAGRAD = message({1: 3, 5: {1: 0.0, 2: 0.0}, 11: 0, 12: {1: 1.0}})  # at a rate of 1


def write_wider_clicks(path):
    """The samples' clicks.csv, with a new category and a new number."""
    header, *lines = Path("clicks.csv").read_text().splitlines()
    rows = (f"s{n % 3},{n % 13 / 7},{line}\n" for n, line in enumerate(lines))
    path.write_text(f"shop,discount,{header}\n{''.join(rows)}")


def paddle_server(cluster):
    flags = f"-port={cluster.host}:0", f"-etcd-endpoint={cluster.endpoints}", "-checkpoint-path=shards"
    return cluster.start(KILTER.parent / "paddle/pserver", *flags).says("is serving")


def start_client(cluster):
    client = Client(cluster.folder / "client.log")
    cluster.processes.append(client)
    assert client.call("find", cluster.endpoints) == 0, client.log
    return client


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / request.param, tmp_path / "release"))
    return Path.cwd()


def test_a_stopped_job_goes_on_to_the_undisturbed_bytes(release, count, calm, out):
    (release / "counting").rename(out)
    assert kilter("checkpoint", "verify", out).returncode == 0
    result = count("--workers", 1, "--servers", 3, worker=COUNTED).result()
    assert result["workers"][-1]["slots"] == 8 * (result["steps"] - 70)
    assert model_of(out) == calm(*COUNTED)


def test_a_built_in_model_goes_on_from_its_step(release):
    step = status(release / "stopped")["checkpoint_step"]
    result = train(release / "stopped", *DEEPFM)
    assert step > 0
    assert result["workers"][-1]["slots"] == 3000 - step
    assert result["samples"] == 300 * 200


def test_a_finished_job_predicts_reports_and_is_not_trained_again(release):
    job, before = release / "finished", model_of(release / "finished")
    assert predict_numbers(job, "clicks.csv") == pytest.approx(np.loadtxt("predictions.txt"), abs=1e-5)
    assert {"state": "done", "step": 3000}.items() <= status(job).items()
    assert "features" in kilter("plan", job).stdout
    assert kilter("report", job).returncode == 0
    assert (
        str(json.loads((job / "history.jsonl").read_text().splitlines()[-1])["step"])
        in (job / "report.html").read_text()
    )
    assert train(job, *DEEPFM)["state"] == "done"
    assert model_of(job) == before


@pytest.mark.parametrize("parent", ["finished", "finished/model.safetensors"])
def test_a_finished_job_is_a_parent(release, parent):
    write_wider_clicks(release / "new.csv")
    train(release / "same", "clicks.csv", "--from", parent, "--max-steps", 1, "--lr", 1e-12)
    assert predict_numbers("same", "clicks.csv") == pytest.approx(np.loadtxt("predictions.txt"), abs=1e-5)
    result = train(release / "wider", "new.csv", "--from", parent, "--epochs", 2, "--servers", 2)
    assert result["lineage"][0]["path"] == str(release / parent)
    assert np.mean((predict_numbers("wider", "new.csv") - np.loadtxt("predictions.txt")) ** 2) < 0.01


@pytest.mark.parametrize("release", [name for name in RELEASES if name != "1"], indirect=True)
def test_a_job_that_stopped_early_and_a_child_whose_parent_is_gone(release):
    before = model_of(release / "early")
    (release / "early/model.safetensors").write_bytes(before[:-1])
    result = train(release / "early", *EARLY)
    assert result["best_step"] < result["steps"] and model_of(release / "early") == before
    assert predict_numbers("early", "clicks.csv") == pytest.approx(
        np.loadtxt("early-predictions.txt"), abs=1e-5
    )

    step = status(release / "child")["checkpoint_step"]
    child = train(release / "child", *CHILD, "--from", "gone")
    assert step > 0 and child["workers"][-1]["slots"] == 3000 - step
    assert child["lineage"][0]["step"] == result["best_step"]


def test_paddles_queue_and_server_go_on(release, tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    with Cluster(tmp_path) as cluster:
        cluster.start_etcd()
        for key, value in json.loads((release / "etcd.json").read_text()).items():
            cluster.call("kv/put", key=key.encode(), value=base64.b64decode(value))
        paddle_server(cluster)
        client = start_client(cluster)
        client.push(w=f32(4, 3))  # after (3, 4), so each sum of squares is 25
        assert client.get("w", f32(0, 0)) == pytest.approx([1 - 1 - 4 / 5, 2 - 1 - 3 / 5], abs=1e-5)
        cluster.start_master()
        assert sorted(Trainer(cluster, "records").rest()) == letters("cdef")


def test_a_servers_file_that_lists_more_than_it_holds_is_refused(release, tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    record = json.loads(base64.b64decode(json.loads((release / "etcd.json").read_text())["/checkpoints/0"]))
    path = release / "shards" / record["uuid"]
    path.write_bytes(path.read_bytes().replace(struct.pack("<II", 4, 8), struct.pack("<II", 4, 1 << 28), 1))
    record["crc32"] = zlib.crc32(path.read_bytes())
    with Cluster(tmp_path) as cluster:
        cluster.start_etcd()
        cluster.call("kv/put", key=b"/checkpoints/0", value=json.dumps(record).encode())
        flags = f"-port={cluster.host}:0", f"-etcd-endpoint={cluster.endpoints}", "-checkpoint-path=shards"
        cluster.start(KILTER.parent / "paddle/pserver", *flags).says("lists more than it holds")
