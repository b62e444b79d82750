"""A job that starts --from a parent of 20 million rows; the peer resumes a job with the same table."""

import time
from functools import partial
from pathlib import Path

from bench.job import KILTER, Failure, Job, family, peak_memory_bytes
from bench.measure import Bench, Figures, Row, Series, Target, ratios, scratch

ROW_BYTES = 8 + 16 * 4 + 16 * 4  # key, values and Adagrad's sums
FILL_STEPS = 100  # as in table_worker.c, where they are one epoch
SERVER_COUNTS = (1, 4)
MOST_SHARE = 1.5  # A hash table has spare room, so a server needs more than its rows' bytes.


def start(folder: Path, servers: int, rows: int, last_step: int, *flags: object) -> Job:
    sizes = ["--workers", 1, "--servers", servers, "--checkpoint-interval", "1h"]
    return Job("run", folder, *sizes, *flags, "--", KILTER.with_name("table_worker"), rows, last_step)


def make_parent(folder: Path, rows: int) -> None:
    """Leaves a finished job in `parent`, and in `stopped` one with the same table that has steps to go."""
    with start(folder / "stopped", 1, rows, FILL_STEPS) as job:
        job.until_status(lambda now: now.step >= FILL_STEPS, pause_seconds=0.1)
    with start(folder / "parent", 1, rows, 0) as job:
        job.wait()


def time_to_a_step(name: str, job: Job, step: int, servers: int, rows: int) -> Figures:
    """Until the job has committed `step`. It is then killed, so that it writes no checkpoint."""
    with job:
        status = job.until_status(lambda now: now.step >= step)
        seconds = time.monotonic() - job.started
        processes = {pid: peak_memory_bytes(pid) for pid in family(job.process.pid)}
        holders = [processes.pop(pid) for pid in status.pids("pserver")]
        job.process.kill()
    if len(holders) != servers or sum(holders) < rows * ROW_BYTES:
        raise Failure(f"{servers} servers cannot hold {rows} rows in {holders} bytes")
    return {
        f"{name} seconds {servers}": seconds,
        f"{name} share {servers}": max(holders) / (rows * ROW_BYTES / servers),
        f"{name} other {servers}": max(processes.values()) / 1e6,
    }


def resume(folder: Path, rows: int, servers: int) -> Figures:
    (folder / "stopped/status.json").unlink(missing_ok=True)  # The last run's has the awaited step already.
    job = start(folder / "stopped", servers, rows, FILL_STEPS + 1)
    return time_to_a_step("resumed", job, FILL_STEPS + 1, servers, rows)


def continue_from(parent: Path, rows: int, servers: int) -> Figures:
    with scratch() as folder:
        return time_to_a_step("child", start(folder, servers, rows, 1, "--from", parent), 1, servers, rows)


def tabulate(series: Series) -> list[Row]:
    rows = []
    for servers in SERVER_COUNTS:
        (ours, theirs), shares, others = (
            (series[f"child {what} {servers}"], series[f"resumed {what} {servers}"])
            for what in ("seconds", "share", "other")
        )
        rows += [
            Row(f"servers: {servers}; seconds to the first step", ours, theirs),
            Row("  times the resumed job's", ratios(ours, theirs), target=Target(1.5)),
            Row(
                "  largest server, times its share of the rows",
                *shares,
                target=Target(MOST_SHARE),
                is_check=True,
            ),
            Row("  largest other process, MB", *others, is_check=True),
        ]
    return rows


def run(bench: Bench) -> list[Row]:
    rows = 200_000 if bench.quick else 20_000_000
    with scratch() as folder:
        make_parent(folder, rows)
        runs = [
            partial(measure, where, rows, servers)
            for servers in SERVER_COUNTS
            for measure, where in ((resume, folder), (continue_from, folder / "parent"))
        ]
        return bench.repeat(runs, tabulate)
