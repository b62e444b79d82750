"""Test AUC on real tables, given only --label; the peers are scikit-learn and LightGBM."""

import hashlib
import json
import os
import resource
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from bench.job import KILTER, ROOT, Command, Failure
from bench.measure import Bench, Row, Target, scratch
from bench.tables import HALVES, Table

ROWS = tuple(HALVES)
MODELS = ("logistic", "deepfm")
OTHER_MODELS = ("fm", "mlp")  # They are held only against a constant.


@dataclass(frozen=True)
class Run:
    auc: float
    logloss: float
    seconds: float
    cpu_seconds: float


def prepare(tables: list[Table]) -> Path:
    """Gives the folder of the tables and the peers' scores. They are kept until their recipes change."""
    recipes = ("bench/tables.py", "bench/peers/tabular.py", "scripts/quality-env")
    version = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in recipes)).hexdigest()[:12]
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "kilter", f"tables-{version}")
    if missing := [table.name for table in tables if not (folder / table.name / "peers.json").exists()]:
        found = subprocess.run([ROOT / "scripts/quality-env"], stdout=subprocess.PIPE, text=True, check=False)
        if found.returncode:
            raise Failure("the peers could not be installed")
        with Command([found.stdout.strip(), "-m", "bench.peers.tabular", folder, *missing]) as command:
            command.wait()
    return folder


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(kilter: Path | str, data: Path, table: Table, model: str) -> Run:
    flags = ["--label", table.label, "--model", model, "--test", data / "test.csv", "--json"]
    cpu_before = children_cpu_seconds()
    with scratch() as out, Command([kilter, "train", data / "train.csv", *flags, "--out", out]) as job:
        test, seconds = job.result()["test"], time.monotonic() - job.started
    return Run(test["auc"], test["logloss"], seconds, children_cpu_seconds() - cpu_before)


def compare(half: str, tables: list[Table], folder: Path, runs: dict[tuple[str, str], Run]) -> list[Row]:
    rows, leads, losses, wins = [], [], [], 0
    for table in tables:
        peers = json.loads((folder / table.name / "peers.json").read_text())
        for model, peer in zip(MODELS, ("sklearn", "lightgbm"), strict=True):
            ours = runs[table.name, model]
            rows.append(Row(f"{table.name}: {model}, {peer}", [1000 * ours.auc], [1000 * peers[peer]]))
            leads.append(1000 * (ours.auc - peers["sklearn"]))
        losses += [
            100 * runs[table.name, model].logloss / peers["constant"] for model in MODELS + OTHER_MODELS
        ]
        wins += runs[table.name, "deepfm"].auc >= peers["lightgbm"]
    return [
        Row(f"the {half} half, AUC in thousandths", []),
        *rows,
        Row("  the least lead over scikit-learn", [min(leads)], target=Target(-10, is_floor=True)),
        Row("  tables where deepfm is at LightGBM or above", [wins], target=Target(len(tables) / 2, True)),
        Row("  the worst log loss, % of a constant's", [max(losses)], target=Target(102)),
    ]


def compare_times(runs: list[Run], older: list[Run]) -> list[Row]:
    rows = []
    for name, field in (("seconds", "seconds"), ("CPU seconds", "cpu_seconds")):
        ours, theirs = (sum(getattr(one, field) for one in some) for some in (runs, older))
        rows.append(Row(f"{name} of logistic and deepfm, and before", [ours], [theirs] if older else []))
        if older:
            rows.append(Row("  times the older build's", [ours / theirs], target=Target(2)))
    return rows


def run(bench: Bench) -> list[Row]:
    """Each job runs once, as its scores never vary. $KILTER_OLDER_BIN names a build to time beside it."""
    older_kilter, has_files = os.environ.get("KILTER_OLDER_BIN"), "KILTER_TEST_DATA" in os.environ
    if not has_files:
        print("  The tables of KILTER_TEST_DATA are left out: it is not set")
    rows: list[Row] = []
    runs: dict[tuple[str, str], Run] = {}
    older: list[Run] = []
    for half in filter(bench.wants, ("open",) if bench.quick else HALVES):
        tables = [table for table in HALVES[half] if has_files or "::" in table.source]
        tables = tables[:1] if bench.quick else tables
        folder = prepare(tables)
        for table in tables:
            for model in MODELS + OTHER_MODELS:
                runs[table.name, model] = train(KILTER, folder / table.name, table, model)
                if older_kilter and model in MODELS:
                    older.append(train(older_kilter, folder / table.name, table, model))
        rows += compare(half, tables, folder, runs)
    return rows + compare_times([one for (_, model), one in runs.items() if model in MODELS], older)
