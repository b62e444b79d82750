"""Scripts whose job is in a bucket."""

import json
import subprocess
import sys

import pytest
from jobs import KILTER

from bench import s3

pytest.importorskip("torch")

SCRIPT = """
import json, os, sys
import torch
import kilter.torch

torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
data = torch.utils.data.TensorDataset(torch.randn(64, 3), torch.randn(64, 1))
job = kilter.torch.Job(model, optimizer, data, batch_size=16, epochs=2, **json.loads(sys.argv[1]))
if sys.argv[2] == "steps":
    for step in job.steps():
        for x, y in step:
            job.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
    os.write(1, f"\\nonce by {job.once(os.getpid)}\\n".encode())
else:
    for x, y in job.batches():
        job.backward(torch.nn.functional.mse_loss(model(x), y))
print("weights", model.weight.tolist(), job.result["steps"])
"""


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    if reason := s3.why_not():
        pytest.skip(reason)
    with s3.Minio(tmp_path / "s3") as server:
        made = server.make_bucket()
        for name, value in {
            **made.environment,
            "XDG_CACHE_HOME": str(tmp_path),
            "PYTHONHASHSEED": "0",
        }.items():
            monkeypatch.setenv(name, value)
        yield made


def test_a_script_trains_in_a_bucket_and_its_workers_agree_there_after_the_loop(bucket, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(loop, *prefix, **settings):
        words = [*prefix, sys.executable, "train.py", json.dumps(settings), loop]
        done = subprocess.run(words, capture_output=True, text=True, check=False, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("batches", out="local")
    assert run("batches", out=f"{bucket.url}/first").endswith(" 8\n")
    assert bucket.get("first/model.safetensors") == (tmp_path / "local/model.safetensors").read_bytes()
    parent = f"{bucket.url}/first/model.safetensors"
    output = run("steps", KILTER, "run", "--workers=2", f"--out={bucket.url}/second", "--", start_from=parent)
    (once,) = [key for key in bucket.keys("second/once/") if ".lock/" in key]
    assert f"once by {json.loads(bucket.get(once))['pid']}" in output
    assert not (tmp_path / "s3:").exists()
