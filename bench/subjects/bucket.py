"""A job in a bucket with 30 ms added to each request, beside one in a folder; and writing a model of 2 GB."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

from bench import s3
from bench.job import KILTER, ROOT, Command, Failure, Job, family, peak_memory_bytes
from bench.measure import Bench, Figures, Row, Series, Target, ratios, scratch
from bench.subjects import clicks, parquet

ROWS = ("speed", "requests", "model")
DELAY_SECONDS, DAYS, EPOCHS = 0.03, 4, 3
FLAGS = ["--label=label", "--model=deepfm", "--valid=none", "--workers=2", "--json"]
MODEL_ROW_BYTES = 8 + 16 * 4  # as in table_worker.c
CHUNK = "GET .*kilter-segments/"


def write_days(folder: Path, rows: int) -> None:
    """Leaves the clicks in folder/clicks as Parquet, with a folder for each day."""
    tools = parquet.install_tools()
    clicks.generate(folder, rows)
    lines = (folder / "train.tsv").read_text().splitlines(keepends=True)
    for day in range(DAYS):
        path = folder / f"clicks/date=2026-01-0{day + 1}/part-0.parquet"
        path.parent.mkdir(parents=True)
        (folder / "day.tsv").write_text("".join(lines[day::DAYS]))
        subprocess.run([sys.executable, "-c", parquet.CONVERT, tools, folder / "day.tsv", path], check=True)


def start(data: str | Path, out: str | Path, epochs: int) -> Command:
    return Command([KILTER, "train", f"{data}/clicks/date=*/", *FLAGS, f"--epochs={epochs}", "--out", out])


def new_job_url(bucket: s3.Bucket) -> str:
    return f"{bucket.url}/jobs/{time.monotonic_ns()}"


def train(who: str, data: Path, bucket: s3.Bucket, models: set[str]) -> Figures:
    with scratch() as folder:
        remote = who == "bucket"
        with start(bucket.url if remote else data, new_job_url(bucket) if remote else folder, EPOCHS) as job:
            result, seconds = job.result(), time.monotonic() - job.started
    models.add(result["model_sha256"])
    if len(models) > 1 or sum(worker["slots"] > 0 for worker in result["workers"]) != 2:
        raise Failure(f"the models differ ({models}), or not both workers trained: {result['workers']}")
    return {f"{who} speed": result["samples"] / result["train_seconds"] / 1000, f"{who} seconds": seconds}


def tabulate(series: Series) -> list[Row]:
    ours, theirs = series["bucket speed"], series["folder speed"]
    return [
        Row("training: thousand samples a second", ours, theirs),
        Row("  times the folder's, pair by pair", ratios(ours, theirs), target=Target(0.9, is_floor=True)),
        Row("the whole command, seconds", series["bucket seconds"], series["folder seconds"], is_check=True),
    ]


def count_requests(bucket: s3.Bucket, proxy: s3.Proxy, seconds: float) -> list[Row]:
    proxy.requests.clear()
    with start(bucket.url, new_job_url(bucket), 1000) as job:
        job.until(lambda: any(request.matches(CHUNK) for request in proxy.requests) or None, 0.2)
        time.sleep(seconds / 4)  # by when every process has joined
        proxy.requests.clear()
        time.sleep(seconds)
        others = [request for request in proxy.requests if not request.matches(f"{CHUNK}|checkpoints")]
        if job.process.poll() is not None:
            raise job.failure("ended too soon")
    return [Row("requests a second, beside data and checkpoints", [len(others) / seconds], target=Target(5))]


def measure_bucket(bench: Bench) -> list[Row]:
    if subprocess.run([ROOT / "scripts/s3-tools"], check=False).returncode:
        raise Failure("MinIO could not be installed")
    with scratch() as data, s3.Minio(data / "minio") as server, s3.Proxy(server.address) as proxy:
        write_days(data, 50_000 if bench.quick else 400_000)
        bucket, rows = server.make_bucket(), []
        for path in data.glob("clicks/*/*"):
            bucket.put(str(path.relative_to(data)), path.read_bytes())
        proxy.delay_s = DELAY_SECONDS
        with mock.patch.dict(os.environ, bucket.environment, AWS_ENDPOINT_URL=proxy.endpoint):
            if bench.wants("speed"):
                models: set[str] = set()
                rows += bench.repeat(
                    [partial(train, who, data, bucket, models) for who in ("bucket", "folder")], tabulate
                )
            if bench.wants("requests"):
                rows += count_requests(bucket, proxy, 2 if bench.quick else 12)
    return rows


def command_of(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1]
    except (OSError, IndexError):
        return ""


def measure_model(rows: int) -> list[Row]:
    """The master writes the model. The supervisor is the only other process that reads it."""
    flags = ["--workers=1", "--servers=1", "--checkpoint-interval=1h"]
    peaks = {"master": 0, "run": 0}
    with (
        scratch() as folder,
        Job("run", folder, *flags, "--", KILTER.with_name("table_worker"), rows, 0) as job,
    ):

        def watch() -> int | None:
            for pid in family(job.process.pid):
                if (role := command_of(pid)) in peaks:
                    peaks[role] = max(peaks[role], peak_memory_bytes(pid))
            return job.process.poll()

        job.until(watch, 0.1)
        job.wait()
        size = (folder / "model.safetensors").stat().st_size
    if size < rows * MODEL_ROW_BYTES or not all(peaks.values()):
        raise Failure(f"a model of {size} bytes was written, with peaks of {peaks}")
    return [
        Row(
            f"a model of {size / 1e6:,.0f} MB: the master's peak memory, MB",
            [peaks["master"] / 1e6],
            target=Target(200),
        ),
        Row("  the supervisor's", [peaks["run"] / 1e6], target=Target(200)),
    ]


def run(bench: Bench) -> list[Row]:
    rows = measure_bucket(bench) if bench.wants("speed") or bench.wants("requests") else []
    return rows + (measure_model(1_000_000 if bench.quick else 28_000_000) if bench.wants("model") else [])
