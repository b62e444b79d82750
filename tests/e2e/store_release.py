"""usage: rm -rf tests/released/2 && RELEASE=2 pytest tests/e2e/store_release.py

Stores what today's build writes as tests/released/2, for test_released.py. Do it whenever a stored format
gets a new version. The samples of a version that has been released are never made again, or edited."""

import base64
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from data_files import recordio
from jobs import KILTER, manifests, status, wait_for
from models_support import kilter, train, write_rows
from standalone_support import f32
from test_queue import Trainer, letters, progress
from test_released import (
    ADAGRAD,
    CHILD,
    COUNTED,
    DEEPFM,
    EARLY,
    RELEASED,
    paddle_server,
    start_client,
    write_wider_clicks,
)

from bench.paddle import Cluster


@pytest.fixture
def release(monkeypatch):
    folder = RELEASED / os.environ["RELEASE"]
    folder.mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(folder)
    return Path()


@pytest.fixture
def out():
    """A job records its own path and its parent's, so they must tell nothing of this machine."""
    with tempfile.TemporaryDirectory(prefix="kilter-", dir="/tmp") as folder:
        yield Path(folder, "job")


def keep(job, folder):
    """Without what tells of this machine, or must not be shared."""
    shutil.copytree(
        job, folder, ignore=shutil.ignore_patterns("logs", "job.secret", "page.token", "tensorboard")
    )
    for path in folder.glob("*.json*"):
        path.write_bytes(path.read_bytes().replace(f'"{os.uname().nodename}"'.encode(), b'"host"'))
    store, where = folder / "store.db", bytes(job)
    store.write_bytes(store.read_bytes().replace(where, b"/moved".ljust(len(where), b"_")))


def test_a_stopped_job_whose_checkpoint_builds_on_others(release, count, out, gate):
    gate.hold_after(60)
    job = count("--servers", 2, "--workers", 1, "--checkpoint-interval", "10ms", worker=COUNTED)
    for step in 60, 65, 70:
        gate.advance(out, step)
        wait_for(lambda: status(out).get("checkpoint_step") == step)  # noqa: B023
    job.end(signal.SIGINT)
    assert json.loads(manifests(out)[-1].read_text())["depth"] > 0
    keep(out, release / "counting")


def test_a_built_in_model_stopped_and_finished(release, spawn, out):
    rows = [(f"u{n % 23}", f"i{n % 7}", n % 11 / 4, int((n % 23 + n % 7) % 3 == 0)) for n in range(200)]
    write_rows(release / "clicks.csv", ["user", "item", "price", "clicked"], rows)
    job = spawn(KILTER, "train", *DEEPFM, "--out", out, "--workers", 1)
    wait_for(lambda: status(out).get("step"))
    assert job.end(signal.SIGINT) == 130
    keep(out, release / "stopped")
    train(out, *DEEPFM)
    keep(out, release / "finished")
    (release / "predictions.txt").write_text(kilter("predict", out, "clicks.csv").stdout)


def test_a_job_that_stopped_early_and_its_stopped_child(release, spawn, out):
    parent = out.with_name("parent")
    assert train(parent, *EARLY)["stopped_early"]
    keep(parent, release / "early")
    (release / "early-predictions.txt").write_text(kilter("predict", parent, "clicks.csv").stdout)
    write_wider_clicks(release / "wider.csv")
    job = spawn(KILTER, "train", *CHILD, "--from", parent, "--out", out, "--workers", 1)
    wait_for(lambda: status(out).get("step"))
    assert job.end(signal.SIGINT) == 130
    keep(out, release / "child")


def test_paddles_mode(release, tmp_path):
    (release / "records").write_bytes(
        b"".join(recordio(letters(text), "go", 1) for text in ("ab", "cd", "ef"))
    )
    with Cluster(tmp_path) as cluster:
        cluster.start_etcd()
        server = paddle_server(cluster)
        start_client(cluster).initialise(ADAGRAD, w=f32(1, 2)).push(w=f32(3, 4))
        master = cluster.start_master()
        trainer = Trainer(cluster, "records")
        assert [trainer.next() for _ in range(3)] == letters("abc")
        trainer.release()
        assert server.terminate() == master.terminate() == 143
        assert progress(cluster)
        keys = {name: value for name, value in cluster.keys("/").items() if "secret" not in name}
    keys = {name: value.replace(bytes(Path.cwd()), b"/moved") for name, value in keys.items()}
    for path in release.glob("shards/*.json"):
        path.write_bytes(path.read_bytes().replace(bytes(Path.cwd()), b"/moved"))
    encoded = {name: base64.b64encode(value).decode() for name, value in keys.items()}
    (release / "etcd.json").write_text(json.dumps(encoded, indent=1) + "\n")
