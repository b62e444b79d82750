"""Jobs that start from another job or a model file, with the counting model."""

import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess

import pytest
from jobs import COUNTING, KILTER, counts, holders, manifests, model_of, status, tensor, wait_for
from models_support import kilter, refusal

ONE_EPOCH = ["--table", "--epochs", 1]


def run(out, *flags, worker=ONE_EPOCH):
    done = kilter("run", "--out", out, "--json", *flags, "--", COUNTING, *worker)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()
    }


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent") / "job"
    run(folder, "--servers", 2)
    return folder


@pytest.fixture
def parent(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "parent")


def test_a_child_reads_its_parent_until_it_has_a_checkpoint(parent, count, out, gate, calm):
    before, digest = contents(parent), hashlib.sha256(model_of(parent)).hexdigest()
    flags, worker = ["--from", parent, "--checkpoint-interval", "1h"], ["--table", "--epochs", 2]
    gate.hold_after(20)
    job = count(*flags, "--servers", 3, worker=worker)
    wait_for(lambda: status(out).get("step") == 20)
    os.kill(holders(out)[0], signal.SIGKILL)
    wait_for(lambda: "going back from step 20 to step 0" in job.stderr)
    gate.advance(out, 30)
    assert not manifests(out)
    assert job.end(signal.SIGINT) == 130
    assert contents(parent) == before

    shutil.rmtree(parent)
    gate.open()
    result = count(*flags, "--workers", 2, worker=worker).result()
    assert model_of(out) == calm("--table", "--epochs", 3)
    assert result["steps"] == 2 * 63
    (ancestor,) = result["lineage"]
    assert {"path": str(parent), "model_sha256": digest, "step": 63}.items() <= ancestor.items()


def test_a_model_file_is_a_parent_too_and_the_lineage_goes_back(parent, tmp_path):
    file = shutil.copy(parent / "model.safetensors", tmp_path / "yesterday.bin")
    run(tmp_path / "child", "--from", file, "--servers", 2)
    result = run(tmp_path / "grandchild", "--from", tmp_path / "child")
    assert (counts(tmp_path / "grandchild") == 3).all()
    assert tensor(tmp_path / "grandchild", "table.rows") == pytest.approx(3, abs=1e-4)
    assert [ancestor["path"] for ancestor in result["lineage"]] == [str(tmp_path / "child"), str(file)]


def last_file(parent):
    name = json.loads(manifests(parent)[-1].read_text())["files"][-1]["name"]
    return parent / "checkpoints" / name


def flip(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-8])


@pytest.mark.parametrize(
    ("spoil", "name", "said"),
    [
        (lambda job: flip(last_file(job)), "", "fails its checksum"),
        (lambda job: cut(last_file(job)), "", "bytes instead of"),
        (lambda job: flip(manifests(job)[-1]), "", "manifest.json fails its checksum"),
        (lambda job: shutil.rmtree(job / "checkpoints"), "", "model.safetensors, which has no optimizer"),
        (lambda job: (job / "spec.json").unlink(), "", "spec.json is missing"),
        (lambda job: (job / "result.json").unlink(), "", "has not finished"),
        (lambda job: flip(job / "model.safetensors"), "model.safetensors", "its SHA-256 is not"),
        (lambda job: cut((job / "model.safetensors").rename(job / "m")), "m", "cut short"),
        (lambda job: None, "result.json", "nor a sound safetensors file"),
        (lambda job: None, "logs", "there is no job or model there"),
        (lambda job: None, "absent", "there is no job or model there"),
    ],
)
def test_an_unusable_parent_is_refused_by_name_with_nothing_written(parent, out, spoil, name, said):
    spoil(parent)
    done = kilter("run", "--from", parent / name, "--out", out, "--", COUNTING, *ONE_EPOCH)
    assert done.returncode
    assert f"cannot start from {parent / name}: " in done.stderr and said in done.stderr
    assert not out.exists()


def test_a_running_parent_is_refused(count, out, gate, tmp_path):
    gate.hold_after(2)
    count()
    wait_for(lambda: status(out).get("step"))
    said = refusal("run", "--from", out, "--out", tmp_path / "child", "--", COUNTING)
    assert said.endswith(f"cannot start from {out}: its job is still running: wait until it is done")
    assert not (tmp_path / "child").exists()


@pytest.mark.parametrize(
    ("worker", "said"),
    [
        (["--table", "--records", 500], "'counts' is F32 [1003] there, but F32 [500] here"),
        ([], "'table' is a table of width 1 there, but absent here"),
        (["--table", "--knot"], "'knot' is absent there, but F32 [2048] here"),
    ],
)
def test_a_parent_of_another_shape_is_refused(parent, out, worker, said):
    done = kilter("run", "--from", parent, "--out", out, "--", COUNTING, *worker)
    assert done.returncode == 1
    assert f"cannot start from {parent}, which has another architecture: {said}" in done.stderr
    assert not (out / "spec.json").exists()


def test_a_job_keeps_the_parent_that_it_began_with(parent, out, tmp_path):
    assert "the job's own folder" in refusal("run", "--from", parent, "--out", parent, "--", COUNTING)
    run(out, "--from", parent)
    moved = parent.rename(tmp_path / "moved")
    assert run(out, "--from", moved)["state"] == "done"
    shutil.copytree(out, parent)
    done = kilter("run", "--from", parent, "--out", out, "--", COUNTING, *ONE_EPOCH)
    assert done.returncode and f"began with another model than {parent} now holds" in done.stderr


def test_a_finished_folder_with_other_settings_prints_the_command_that_was_meant(parent):
    worker = [COUNTING, "--table", "--epochs", 2, "--evaluation-script", "echo 'it''s'"]
    command = refusal("run", f"--out={parent}", "--", *worker, status=1).partition(", run: ")[2]
    meant = ["kilter", "run", "--from", parent, "--out", f"{parent}-2", "--", *worker]
    assert shlex.split(command) == list(map(str, meant))
    subprocess.run([KILTER, *shlex.split(command)[1:]], check=True, timeout=120)
    assert (counts(parent.with_name("parent-2")) == 3).all()


def test_the_child_of_a_private_parent_is_private(parent, out):
    parent.chmod(0o700)
    run(out, "--from", parent)
    assert out.stat().st_mode & 0o077 == 0
