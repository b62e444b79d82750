"""`kilter logs` and `kilter page` of a job that is not on a cluster."""

import os
import signal
import subprocess

from jobs import COUNTING, KILTER, pids, status, wait_for
from watching import url_of


def kilter(*words):
    return subprocess.run([KILTER, *map(str, words)], capture_output=True, text=True, check=False)


def test_logs_gives_each_line_with_its_source_and_as_text(spawn, out):
    script = r'seq 300000; printf "\033[2J\n"; exec "$0"'
    job = spawn(KILTER, "run", "--out", out, "--quiet", "--workers", 1, "--", "sh", "-c", script, COUNTING)
    assert job.wait() == 0
    lines = kilter("logs", out, "--role=worker").stdout.splitlines()
    assert lines[:300000] == [f"[worker-1] {n + 1}" for n in range(300000)]
    assert "[2J" in lines[300000] and lines[300000].isprintable()
    for tail in 1, 200000, 400000:
        assert kilter("logs", out, "--role=worker", "--tail", tail).stdout.splitlines() == lines[-tail:]
    assert "has no such output" in kilter("logs", out, "--role=pserver").stderr
    assert "holds no job" in kilter("logs", out / "logs").stderr
    assert "the job is done, and serves no page" in kilter("page", out).stderr


def test_logs_reads_a_job_in_a_bucket(spawn, bucket, monkeypatch, tmp_path):
    url = f"s3://{bucket.name}/job"
    job = spawn(
        KILTER, "run", "--out", url, "--workers", 1, "--", "sh", "-c", 'echo hello; exec "$0"', COUNTING
    )
    assert job.wait() == 0
    assert "[worker-1] hello\n" in kilter("logs", url).stdout
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-machine"))
    assert f"[worker-1@{os.uname().nodename}] hello\n" in kilter("logs", url).stdout


def test_recoveries_are_counted_over_a_jobs_life(count, out, gate):
    gate.hold_after(20)
    job = count("--workers", 2)
    gate.advance(out, 20)
    assert kilter("page", out).stdout.strip() == url_of(out)
    os.kill(pids(out, "worker")[0], signal.SIGKILL)
    gate.advance(out, 30)
    wait_for(lambda: status(out)["recoveries"], "the recovery")
    job.popen.send_signal(signal.SIGINT)
    job.wait()
    gate.open()
    assert [recovery["role"] for recovery in count().result()["recoveries"]] == ["worker"]
