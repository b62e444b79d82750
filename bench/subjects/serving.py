"""`kilter serve` beside an empty handler, and `kilter predict` beside Vowpal Wabbit, on Criteo-like rows."""

import json
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from bench.job import KILTER, ROOT, Command, Failure, Job, read_bytes_field
from bench.measure import Bench, Figures, Row, Series, Target, ratios, scratch
from bench.subjects import clicks

ROWS = ("requests", "swaps", "predict")
LOAD = KILTER.parent / "http_load"
CONNECTIONS, BODIES, LOAD_SECONDS, SWAPS, WARM_SWAPS = 8, 20_000, 2, 20, 2


def train(folder: Path, data: Path, *flags: object) -> None:
    with Job("train", folder, data, "--epochs", 1, "--valid", "none", *flags) as job:
        job.result()


def write_bodies(rows: Path, out: Path) -> None:
    """Each is one held-out row in JSON, with a tensor for each of its 39 columns."""
    with rows.open() as lines, out.open("w") as file:
        for line in islice(lines, BODIES):
            cells = line.split()[1:]
            numbers = [(f"I{i + 1}", "FP64", float(cell)) for i, cell in enumerate(cells[: clicks.COUNTS])]
            names = [(f"C{i + 1}", "BYTES", cell) for i, cell in enumerate(cells[clicks.COUNTS :])]
            inputs = [{"name": n, "datatype": t, "shape": [1], "data": [v]} for n, t, v in numbers + names]
            print(json.dumps({"inputs": inputs}, separators=(",", ":")), file=file)


def port_of(server: Command) -> int:
    return server.until(lambda: urlsplit(server.printed().strip()).port)


def under_load(port: int, bodies: Path, meanwhile: Callable[[], None]) -> dict[str, Any]:
    with Command([LOAD, port, bodies, CONNECTIONS]) as load:
        meanwhile()
        load.process.send_signal(signal.SIGTERM)
        return load.result()


def requests(who: str, port: int, bodies: Path) -> Figures:
    result = under_load(port, bodies, partial(time.sleep, LOAD_SECONDS))
    if result["failed"]:
        raise Failure(f"{result['failed']} requests failed")
    return {f"{who} rate": result["requests"] / result["seconds"], f"{who} p99": result["p99_us"] / 1000}


def tabulate_requests(series: Series) -> list[Row]:
    rates, delays = series["kilter rate"], series["kilter p99"]
    return [
        Row(
            "single-row requests a second; an empty handler",
            rates,
            series["empty rate"],
            Target(10_000, True),
        ),
        Row("  99th percentile, ms", delays, series["empty p99"], Target(2)),
    ]


def loads_of(port: int) -> int:
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        return next(int(line.split()[1]) for line in reply if line.startswith(b"kilter_model_loads_total"))


def swaps(server: Command, link: Path, jobs: list[Path], bodies: Path) -> list[Row]:
    """Memory is the server's own, without the pages of the mapped model, which belong to the file cache."""
    port, memory = port_of(server), []

    def swap() -> None:
        for turn in range(1, WARM_SWAPS + SWAPS + 1):
            before = loads_of(port)
            link.with_name("next").symlink_to(jobs[turn % 2])
            link.with_name("next").rename(link)
            server.until(lambda before=before: loads_of(port) > before or None)  # type: ignore[misc]
            memory.append(read_bytes_field(f"/proc/{server.process.pid}/status", "RssAnon") / 2**20)

    result = under_load(port, bodies, swap)
    if (loads := loads_of(port)) <= WARM_SWAPS + SWAPS or result["requests"] < CONNECTIONS * loads:
        raise Failure(f"only {loads} models were loaded, under {result['requests']} requests")
    return [
        Row(f"failed requests in {SWAPS} swaps of the model", [result["failed"]], target=Target(0)),
        Row("  requests a second meanwhile", [result["requests"] / result["seconds"]]),
        Row("  99th percentile, ms", [result["p99_us"] / 1000]),
        Row("  the slowest, ms", [result["max_us"] / 1000]),
        Row("  the model's file, MiB", [(link / "model.safetensors").stat().st_size / 2**20]),
        Row("  the server's own memory before them, MiB", [memory[WARM_SWAPS - 1]]),
        Row("  and after them", [memory[-1]], target=Target(round(memory[WARM_SWAPS - 1] + 1, 1))),
    ]


def serve(bench: Bench, data: Path) -> list[Row]:
    jobs, link, bodies, rows = [data / "first", data / "second"], data / "current", data / "bodies", []
    train(jobs[0], data / "train.tsv", "--model", "deepfm")
    write_bodies(data / "test.tsv", bodies)
    link.symlink_to(jobs[0])
    with Command([KILTER, "serve", link, "--listen", "127.0.0.1:0"]) as server, Command([LOAD]) as empty:
        if bench.wants("requests"):
            runs = [
                partial(requests, who, port_of(each), bodies)
                for who, each in (("kilter", server), ("empty", empty))
            ]
            rows += bench.repeat(runs, tabulate_requests)
        if bench.wants("swaps"):
            train(jobs[1], data / "test.tsv", "--from", jobs[0])
            rows += swaps(server, link, jobs, bodies)
    return rows


def speed(who: str, rows: int, out: Path, seconds: float) -> Figures:
    if (lines := out.read_bytes().count(b"\n")) != rows:
        raise Failure(f"{who} predicted {lines} rows of {rows}")
    out.unlink()
    return {who: rows / seconds / 1000}


def predict_kilter(data: Path, rows: int) -> Figures:
    with (data / "out").open("w") as out:
        started = time.monotonic()
        subprocess.run(
            [KILTER, "predict", data / "logistic", data / "train.tsv"],
            stdout=out,
            stderr=subprocess.DEVNULL,
            check=False,
        )
    return speed("kilter", rows, data / "out", time.monotonic() - started)


def predict_peer(python: str, data: Path, rows: int) -> Figures:
    with Command(
        [python, ROOT / "bench/peers/vw_predict.py", data / "model.vw", data / "train.vw", data / "out"]
    ) as peer:
        return speed("peer", rows, data / "out", peer.result()["seconds"])


def tabulate_predict(series: Series) -> list[Row]:
    return [
        Row("predict with logistic, thousand rows a second", series["kilter"], series["peer"]),
        Row(
            "  times the peer's, pair by pair",
            ratios(series["kilter"], series["peer"]),
            target=Target(3, True),
        ),
    ]


def predict(bench: Bench, data: Path, rows: int) -> list[Row]:
    train(data / "logistic", data / "train.tsv", "--model", "logistic", *clicks.FLAGS)
    runs = [partial(predict_kilter, data, rows)]
    if python := clicks.peer_python():
        files = [data / "train.vw", data / "test.vw", data / "model.vw"]
        with Command([python, ROOT / "bench/peers/vw_logistic.py", *files, *clicks.PEER_FLAGS]) as peer:
            peer.result()
        runs.append(partial(predict_peer, python, data, rows))
    return bench.repeat(runs, tabulate_predict)


def run(bench: Bench) -> list[Row]:
    rows = 100_000 if bench.quick else 1_000_000
    with scratch() as data:
        clicks.generate(data, rows)
        served = serve(bench, data) if bench.wants("requests") or bench.wants("swaps") else []
        return served + (predict(bench, data, rows) if bench.wants("predict") else [])
