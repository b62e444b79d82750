"""`auto` on links of 200 Mbit/s between namespaces; the peer is the best fixed strategy."""

import json
import os
import random
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import network
from bench.job import KILTER, Command, Failure
from bench.measure import Bench, Row, Series, Target, ratios, scratch
from bench.subjects.straggler import SLOW_KILTER

ROWS = ("dense", "table", "mixed")
FIXED = ["ps", "ps-balanced", "partitioned-ps", "uneven-partitioned-ps"]
FIXED += ["allreduce", "partitioned-allreduce", "parallax"]
WORKERS, MEGABITS, RECORDS = 8, 200, 20_000
LEAST_SECONDS, LEAST_STEPS = 1, 3
WARM_STEPS = 10  # the master goes by the speeds of the last 8


@dataclass(frozen=True)
class Case:
    name: str
    servers: int
    is_categorical: bool
    flags: Sequence[object]


# The dense workers compute ten times slower, by sleeping. Otherwise one alone is faster than any strategy.
CASES = [
    Case("dense, 1 server", 1, False, ["--model", "mlp", "--hidden", "384,384", "--batch-size", 1024]),
    Case("table-heavy, 8 servers", 8, True, ["--model", "fm", "--dim", 64, "--batch-size", 512]),
    Case("mixed, 4 servers", 4, True, ["--model", "deepfm", "--hidden", "256,128", "--batch-size", 512]),
]


def write_data(path: Path, is_categorical: bool) -> Path:
    draw = random.Random(0).randrange
    prefix = "v" if is_categorical else ""
    rows = ([*(f"{prefix}{draw(2000)}" for _ in range(26)), str(draw(2))] for _ in range(RECORDS))
    path.write_text("".join(",".join(row) + "\n" for row in [[f"c{n}" for n in range(27)], *rows]))
    return path


def ask(command: str, folder: Path) -> dict[str, Any]:
    answer = subprocess.run([KILTER, command, folder, "--json"], capture_output=True, check=False)
    return dict(json.loads(answer.stdout or "{}"))


def has_settled(folder: Path, strategy: str, links: int) -> bool | None:
    plan, status = ask("plan", folder), ask("status", folder)
    if not plan or plan["workers"] < WORKERS or status["moving"] or status["step"] < WARM_STEPS:
        return None
    was_timed = f"with {status['strategy']} (measured)" in plan["reason"] and len(plan["links"]) == links
    return True if strategy != "auto" or was_timed else None


def time_steps(master: Command, folder: Path) -> float:
    """Seconds for each, from one commit to a later one."""

    def next_commit() -> tuple[int, float]:
        step = ask("status", folder)["step"]
        return master.until(
            lambda: (now, time.monotonic()) if (now := ask("status", folder)["step"]) > step else None, 0.002
        )

    first, start = last, end = next_commit()
    while last - first < LEAST_STEPS or end - start < LEAST_SECONDS:
        time.sleep(LEAST_SECONDS / 2)
        last, end = next_commit()
    return (end - start) / (last - first)


def train(hosts: list[network.Host], case: Case, data: Path, strategy: str) -> tuple[float, str]:
    """Milliseconds for a step, and the strategy in use."""
    with scratch() as folder, ExitStack() as running:

        def start(host: network.Host, *words: object) -> Command:
            program = SLOW_KILTER if words[0] == "worker" and not case.is_categorical else KILTER
            command = Command(
                host.command(program, *words, "--out", folder), {**os.environ, "KILTER_TLS": "off"}
            )
            running.enter_context(command)
            running.callback(command.process.kill)
            return command

        pinned = ["--servers", case.servers] if case.servers > 1 else []
        master = start(
            hosts[0],
            "master",
            "--listen",
            hosts[0].address,
            "--workers",
            WORKERS,
            "--strategy",
            strategy,
            *pinned,
        )
        for host in hosts[1 : 1 + WORKERS]:
            start(host, "worker", data, *case.flags, "--slots", WORKERS, "--epochs", 1000)
        for host in hosts[1 + WORKERS :][: case.servers]:
            start(host, "pserver", "--listen", host.address)
        master.until(lambda: has_settled(folder, strategy, WORKERS + case.servers), 0.1)
        return 1000 * time_steps(master, folder), ask("status", folder)["strategy"]


def compare(bench: Bench, hosts: list[network.Host], case: Case, data: Path) -> list[Row]:
    once = {name: train(hosts, case, data, name)[0] for name in (FIXED[3:5] if bench.quick else FIXED)}
    best, chosen = min(once, key=once.__getitem__), set()

    def auto() -> dict[str, float]:
        milliseconds, strategy = train(hosts, case, data, "auto")
        chosen.add(strategy)
        return {"auto": milliseconds}

    def tabulate(series: Series) -> list[Row]:
        return [
            Row(f"{case.name}: ms a step", series["auto"], series["best"]),
            Row(
                f"  {', '.join(sorted(chosen))} / {best}",
                ratios(series["auto"], series["best"]),
                target=Target(1.1),
            ),
            *(Row(f"  ms with {name}", [], [ms], is_check=True) for name, ms in once.items()),
        ]

    return bench.repeat([auto, lambda: {"best": train(hosts, case, data, best)[0]}], tabulate)


def run(bench: Bench) -> list[Row]:
    if reason := network.why_not("tc"):
        raise Failure(reason)
    rows = []
    with network.Network() as net, net.switch.entered(), scratch() as folder:
        hosts = [net.switch, *(net.host(f"host-{n}", MEGABITS) for n in range(2 * WORKERS))]
        for case in (case for row, case in zip(ROWS, CASES, strict=True) if bench.wants(row)):
            rows += compare(bench, hosts, case, write_data(folder / "data.csv", case.is_categorical))
    return rows
