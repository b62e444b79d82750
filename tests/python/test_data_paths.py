"""Paths and files given to the package: URLs are refused, and a running job keeps its records."""

import json
import os
import shutil
import sys
from pathlib import Path

import parquet_files
import pytest
import torch
from running import CONCRETE, KILTER, TIMEOUT, run, run_job, started, until

import kilter
import kilter.torch

URL = "gs://bucket/job"

# With a second argument, the first worker to reach step 3 puts a file in the data's folder, and is killed.
SCRIPT = """
import os, shutil, signal, sys, kilter, numpy as np
folder = sys.argv[1]
with kilter.Client(kilter.Files(folder), batch_size=103, slots=1, epochs=1) as client:
    client.add_parameter("w", np.zeros(1, np.float32), kilter.Optimizer("sgd", lr=0.1))
    for task in client.tasks():
        if sys.argv[2:] and task.step == 3 and not os.path.exists(f"{folder}/b.csv"):
            shutil.copy(f"{folder}/a.csv", f"{folder}/b.csv")
            os.kill(os.getpid(), signal.SIGKILL)
        client.submit(0.0, {"w": client.records(task).labels.mean(keepdims=True)})
"""


def torch_job(out):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return kilter.torch.Job(model, optimizer, [torch.zeros(1)] * 4, batch_size=2, epochs=1, out=out)


@pytest.mark.parametrize("path", [URL, Path(URL)], ids=["text", "pathlib"])
@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda path: kilter.Client(4, batch_size=2, epochs=1, out=path), id="Client"),
        pytest.param(torch_job, id="Job"),
        pytest.param(kilter.Files, id="Files"),
        pytest.param(lambda path: kilter.Files(CONCRETE, cache=path), id="cache"),
        pytest.param(lambda path: next(kilter.Files(CONCRETE).scan(path)), id="scan"),
        pytest.param(lambda path: kilter.torch.load(torch.nn.Linear(1, 1), path), id="load"),
    ],
)
def test_a_url_is_refused(tmp_path, monkeypatch, use, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kilter.UsageError, match="unknown scheme 'gs'"):
        use(path)
    assert os.listdir() == []


def test_a_running_job_keeps_the_records_of_its_files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    shutil.copyfile(CONCRETE, folder / "a.csv")
    worker = ["--", sys.executable, "-c", SCRIPT, folder]
    calm = run_job(tmp_path / "calm", *worker)
    result = run_job(tmp_path / "job", *worker, "disturb")
    assert result["restarts"]["worker"] == 1
    assert result["model_sha256"] == calm["model_sha256"]
    assert "data is" in run(KILTER, "run", "--out", tmp_path / "job", *worker, status=1).stderr


REWRITING = """
import sys, kilter, numpy as np
sizes = []
for rows in 3, 5:
    with open(sys.argv[1], "w") as file:
        file.write("x,y\\n" + "1,2\\n" * rows)
    sizes.append(len(files := kilter.Files(sys.argv[1])))
assert sizes == [3, 5]
with kilter.Client(files, batch_size=5, slots=1, epochs=1) as client:
    client.add_parameter("w", np.zeros(1, np.float32), kilter.Optimizer("sgd", lr=0.1))
    for task in client.tasks():
        client.submit()
"""


def test_a_script_that_rewrites_a_file_and_opens_it_again_gets_the_new_records(tmp_path):
    result = run_job(tmp_path / "job", "--", sys.executable, "-c", REWRITING, tmp_path / "rows.csv")
    assert result["samples"] == 5


EVALUATING = """
import os, signal, kilter, numpy as np
with kilter.Client(8, batch_size=8, slots=1, epochs=3, evaluate=True) as client:
    client.add_parameter("w", np.zeros(1, np.float32), kilter.Optimizer("sgd", lr=0.1))
    for task in client.tasks():
        if task.evaluate and task.epoch == 2 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        if task.evaluate:
            with open("rows.csv", "w") as file:
                file.write("x,y\\n" + "1,2\\n" * (task.epoch + 1))
            client.log(rows=len(kilter.Files("rows.csv")))
        client.submit()
"""


def test_a_replacement_reads_the_file_that_its_evaluation_wrote(tmp_path):
    result = run_job(tmp_path / "job", "--workers=1", "--", sys.executable, "-c", EVALUATING, cwd=tmp_path)
    assert result["restarts"]["worker"] == 1
    epochs = [json.loads(path.read_bytes()) for path in sorted(tmp_path.glob("job/epochs/*.json"))]
    assert [epoch["test"]["rows"] for epoch in epochs] == [1, 2, 3]


PEEKING = """
import sys, kilter, numpy as np
with kilter.Client(kilter.Files("rows.csv"), batch_size=1, slots=1, epochs=1) as client:
    client.add_parameter("w", np.zeros(1, np.float32), kilter.Optimizer("sgd", lr=0.1))
    client.records(client.peek(1, 0))
    for task in client.tasks():
        if task.step == int(sys.argv[1]):
            break
        client.records(task)
        client.submit()
"""


def test_a_refused_worker_that_looked_at_its_records_does_not_shut_out_the_right_ones(tmp_path):
    rows, job = tmp_path / "rows.csv", tmp_path / "job"
    right, wrong = ("x,y\n" + f"1,{y}\n" * 4 for y in (2, 33))
    options = {"cwd": tmp_path, "env": os.environ | {"KILTER_OUT": str(job)}}
    rows.write_text(right)
    with started(KILTER, "run", "--workers=0", "--quiet", "--out", job):
        run(sys.executable, "-c", PEEKING, 3, **options)
    with started(KILTER, "run", "--workers=0", "--quiet", "--out", job) as supervisor:
        until(lambda: not list(job.glob("data/.kilter-pin-*")))
        rows.write_text(wrong)
        assert "data is" in run(sys.executable, "-c", PEEKING, 0, status=1, **options).stderr
        rows.write_text(right)
        run(sys.executable, "-c", PEEKING, 0, **options)
        assert supervisor.wait(TIMEOUT) == 0


def test_files_reads_parquet_json_lines_and_encodings(tmp_path):
    (tmp_path / "parquet").write_bytes(
        parquet_files.file(2, parquet_files.page(2, b"\7\0\0\0\1\0\0\0"), copies=2)
    )
    (tmp_path / "jsonl").write_text('{"c0": 7, "c1": 7}\n{"c0": 1, "c1": 1}\n')
    (tmp_path / "csv").write_text("c0,c1\n7,7\n1,1\n", "utf-16")
    for name, options in (("parquet", {}), ("jsonl", {}), ("csv", {"encoding": "UTF-16"})):
        (batch,) = kilter.Files(tmp_path / name, **options).scan(tmp_path / name)
        assert (batch.dense.tolist(), batch.labels.tolist()) == ([[7], [1]], [7, 1])
