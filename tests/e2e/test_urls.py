"""A URL of an unknown scheme is refused wherever a path is taken, before anything is written."""

import json
import os

import pytest
from jobs import CONCRETE, COUNTING, KILTER

URL = "gs://bucket/job"
LINEAR = ["--model", "linear"]


@pytest.fixture
def refused(spawn, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    def check(*command, cause="unknown scheme", **environment):
        process = spawn(*command, **environment)
        assert process.popen.wait(20) != 0
        assert cause in process.stderr
        assert os.listdir() == []

    return check


@pytest.mark.parametrize(
    "words",
    [
        ["train", CONCRETE, *LINEAR, "--out", URL],
        ["train", CONCRETE, *LINEAR, "--out", "s3:/bucket/job"],
        ["train", "gs://bucket/*.csv", *LINEAR, "--out", "job"],
        ["train", CONCRETE, "--test", "hdfs:///test.csv", *LINEAR, "--out", "job"],
        ["train", CONCRETE, *LINEAR, "--out", "job", "--strategy", URL],
        ["train", CONCRETE, *LINEAR, "--out", "job", "--hosts", URL],
        ["run", "--out", URL, "--", COUNTING],
        ["master", "--out", URL],
        ["pserver", "--out", URL],
        ["pserver", "-port=127.0.0.1:0", "-index=0", f"-checkpoint-path={URL}"],
        ["worker", CONCRETE, *LINEAR, "--out", URL],
        ["worker", URL, *LINEAR, "--out", "job"],
        ["launch", "--state-dir", URL, "--", "true"],
        ["data", "convert", CONCRETE, "--out", URL],
        ["data", "stats", "https://example.invalid/a.csv"],
        ["predict", URL, CONCRETE],
        ["status", URL],
        ["scale", URL, "--workers", 1],
        ["report", URL],
        ["report", "job", "--out", URL],
        ["plan", URL],
        ["checkpoint", "verify", URL],
        ["submit", URL, "--dry-run"],
    ],
    ids=lambda words: " ".join(os.path.basename(w) if os.path.isabs(str(w)) else str(w) for w in words),
)
def test_in_a_flag_or_an_operand(refused, words):
    refused(KILTER, *words)


@pytest.mark.parametrize(
    "command",
    [[KILTER, "master"], [KILTER, "pserver"], [KILTER, "worker", CONCRETE, *LINEAR], [COUNTING]],
    ids=["master", "pserver", "worker", "the C API"],
)
def test_in_the_environment(refused, command):
    refused(*command, KILTER_OUT=URL)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"train": [URL, *LINEAR]}, "unknown scheme"),
        ({"train": ["/data/a.csv", "--test", URL, *LINEAR]}, "unknown scheme"),
        ({"train": ["/data/a.csv", *LINEAR], "out": URL}, "must be an absolute path"),
    ],
)
def test_in_a_job_file(refused, tmp_path, fields, cause):
    spec = {"image": "kilter", "volume": {"persistentVolumeClaim": {"claimName": "data"}}, **fields}
    job = {
        "apiVersion": "kilter.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": "a"},
        "spec": spec,
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    refused(KILTER, "submit", tmp_path / "job.json", "--dry-run", cause=cause)


def test_a_local_folder_may_still_have_a_colon(spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for prefix in "./s3:/part", "12:30/part":
        assert spawn(KILTER, "data", "convert", CONCRETE, "--out", prefix).wait() == 0
        assert os.path.exists(f"{prefix}-00000")
