"""Large jobs, over TCP: 64 workers and 8 servers, a master of up to 1,024 workers, and a job that is idle."""

import os
import resource
import time
from functools import partial

from bench import steps
from bench.job import KILTER, Command, Failure, cpu_seconds, family
from bench.measure import Bench, Figures, Row, Series, Target, ratios, scratch

ROWS = ("processes", "master", "idle")
WORKERS, SERVERS = 64, 8
CROWDS = (16, 128, 1024)
SETTLE_SECONDS = 2  # after which processes take themselves for idle


def processes(count: int) -> Figures:
    flags = ["--workers", WORKERS, "--min-workers", WORKERS, "--servers", SERVERS, "--transport=tcp"]
    with scratch() as folder, steps.start(folder, *flags, steps=count, floats=1 << 18, slots=WORKERS) as job:
        result = job.result()
        servers = len(list(max((folder / "checkpoints").iterdir()).glob("server-*.bin")))
    workers = sum(worker["slots"] > 0 for worker in result["workers"])
    if (workers, servers) != (WORKERS, SERVERS) or result["recoveries"]:
        raise Failure(f"{workers} workers and {servers} servers took part, with {result['recoveries']}")
    return {"step": 1000 * result["train_seconds"] / count}


def crowd(workers: int, slots: int) -> Figures:
    """All on one core, so that no process polls for another and counts that as work."""
    launch = ["taskset", "-c", min(os.sched_getaffinity(0)), "env", "KILTER_TRANSPORT=tcp"]
    with (
        scratch() as folder,
        Command([*launch, KILTER, "master", "--out", folder, "--min-workers", workers]) as master,
        Command([*launch, KILTER, "pserver", "--out", folder]) as server,
    ):
        pids = master.process.pid, server.process.pid
        with Command(
            [*launch, KILTER.with_name("fake_workers"), folder, workers, slots // workers, *pids]
        ) as run:
            result = run.result()
        server.process.kill()
        master.process.kill()
    if result["fewest_slots"] < slots // workers - 1:
        raise Failure(f"one of {workers} workers had only {result['fewest_slots']} slots")
    return {f"{role} {workers}": result[f"{role}_us"] / workers for role in ("master", "server")}


def tabulate_crowds(series: Series) -> list[Row]:
    rows = [
        Row(f"{workers} workers: the {role}'s CPU µs a step, for each", series[f"{role} {workers}"])
        for role in ("server", "master")
        for workers in CROWDS
    ]
    growth = ratios(series[f"master {CROWDS[-1]}"], series[f"master {CROWDS[0]}"])
    return [*rows, Row(f"  times that of {CROWDS[0]}, pair by pair (1 is linear)", growth, target=Target(1))]


def idle(seconds: float) -> Figures:
    """It waits for a third worker."""
    with scratch() as folder, steps.start(folder, "--workers=2", "--min-workers=3", steps=1, floats=1) as job:
        job.until(lambda: next(folder.glob("checkpoints/*/manifest.json"), None))
        job.until_status(lambda now: len(now.pids("worker")) == 2)
        time.sleep(SETTLE_SECONDS)
        pids = family(job.process.pid)
        before, started = sum(map(cpu_seconds, pids)), time.monotonic()
        time.sleep(seconds)
        return {"idle": 100 * (sum(map(cpu_seconds, pids)) - before) / (time.monotonic() - started)}


def run(bench: Bench) -> list[Row]:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    rows = []
    if bench.wants("processes"):
        name = f"{WORKERS} workers, {SERVERS} servers, 1 MiB: ms a step"
        run_once = partial(processes, 3 if bench.quick else 20)
        rows += bench.repeat([run_once], lambda series: [Row(name, series["step"])])
    if bench.wants("master"):
        runs = [partial(crowd, workers, 2048 if bench.quick else 16384) for workers in CROWDS]
        rows += bench.repeat(runs, tabulate_crowds)
    if bench.wants("idle"):
        name = "an idle job of 2 workers: % of a core"
        run_once = partial(idle, 1 if bench.quick else 3)
        rows += bench.repeat([run_once], lambda series: [Row(name, series["idle"], target=Target(1))])
    return rows
