"""Indexing two tables as Parquet; the peer is Kilter on the same tables as TSV."""

import json
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench.job import KILTER, ROOT, Failure
from bench.measure import Bench, Figures, Row, Series, Target, ratios, scratch
from bench.subjects import clicks

# pyarrow finds the types itself, and writes with its defaults: dictionaries and Snappy.
CONVERT = """
import sys
sys.path.append(sys.argv[1])
import pyarrow.csv, pyarrow.parquet
names = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names[14:], "string"))
read = pyarrow.csv.ReadOptions(column_names=None if open(sys.argv[2]).read(5) == "label" else names)
options = read, pyarrow.csv.ParseOptions(delimiter="\\t"), text
pyarrow.parquet.write_table(pyarrow.csv.read_csv(sys.argv[2], *options), sys.argv[3])
"""


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def index(who: str, path: Path, rows: int) -> Figures:
    """`data stats` makes the pass that indexing makes, less writing the cache, which is the same for both."""
    started, cpu = time.monotonic(), cpu_seconds()
    command: list[str | Path] = [KILTER, "data", "stats", "--json", "--label=label", path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.monotonic() - started
    if done.returncode or json.loads(done.stdout)["records"] != rows:
        raise Failure(f"{path.name} did not give {rows} records: {done.stderr}")
    return {f"{who} speed": rows / seconds / 1000, f"{who} cpu": 1000 * (cpu_seconds() - cpu)}


def write_measurements(path: Path, rows: int) -> None:
    """A label and 20 real numbers, with all their digits, as pandas writes them."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        print("label", *(f"x{i}" for i in range(20)), sep="\t", file=file)
        for row in rng.normal(size=(rows, 20)).tolist():
            print(int(row[0] > 0), *row, sep="\t", file=file)


def tabulate(table: str, series: Series) -> list[Row]:
    ours, theirs = series["parquet speed"], series["tsv speed"]
    return [
        Row(f"{table}: thousand rows a second", ours, theirs),
        Row("  times the TSV's, pair by pair", ratios(ours, theirs), target=Target(1.5, is_floor=True)),
        Row("  CPU time, ms", series["parquet cpu"], series["tsv cpu"]),
    ]


def compare(bench: Bench, table: str, tsv: Path, rows: int, tools: str) -> list[Row]:
    parquet = tsv.with_suffix(".parquet")
    subprocess.run([sys.executable, "-c", CONVERT, tools, tsv, parquet], check=True)
    runs = [partial(index, "parquet", parquet, rows), partial(index, "tsv", tsv, rows)]
    return bench.repeat(runs, partial(tabulate, table))


def install_tools() -> str:
    """Gives the folder that holds pyarrow."""
    script = ROOT / "scripts/parquet-tools"
    if subprocess.run([script], check=False).returncode:
        raise Failure("pyarrow could not be installed")
    return subprocess.run([script, "--where"], capture_output=True, text=True, check=True).stdout.strip()


def run(bench: Bench) -> list[Row]:
    rows, tools = 100_000 if bench.quick else 1_000_000, install_tools()
    with scratch() as data:
        clicks.generate(data, rows)
        write_measurements(data / "reals.tsv", rows // 2)
        return [
            *compare(bench, "Criteo's shape", data / "train.tsv", rows, tools),
            *compare(bench, "20 real numbers", data / "reals.tsv", rows // 2, tools),
        ]
