"""One pass of `logistic` over a million Criteo-shaped rows of text; the peer is Vowpal Wabbit."""

import os
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench import zipf
from bench.job import KILTER, ROOT, Command, Failure, Job
from bench.measure import Bench, Figures, Row, Series, Target, ratios, scratch

COUNTS, TEST_ROWS, CHUNK_ROWS = 13, 100_000, 50_000
# The rates of both are the best of a few on the held-out rows.
FLAGS = ["--batch-size", 16384, "--slots", 2, "--schedule", "constant", "--lr", 0.02, "--table-lr", 0.1]
PEER_FLAGS = ["--bit_precision=24", "--learning_rate=0.5"]
LINES = {
    "tsv": "\t".join(["%d", *["%.3g"] * COUNTS, *["%08x"] * zipf.FIELDS]) + "\n",
    "vw": " ".join(["%d |i", *[f"{j}:%.3g" for j in range(COUNTS)], "|c", *["%08x"] * zipf.FIELDS]) + "\n",
}


def generate(folder: Path, rows: int) -> None:
    """Writes train and test in both formats: 13 logarithms of counts, and 26 fields of 10 to a million hashed
    categories. A logistic model draws the labels."""
    rng, total = np.random.default_rng(0), rows + TEST_ROWS
    counts = np.log1p(rng.geometric(0.05, (total, COUNTS)))
    logits = (counts - 2.6) @ rng.normal(0, 0.1, COUNTS) - 1
    ids = np.empty((total, zipf.FIELDS), np.uint32)
    for field, size in enumerate(np.geomspace(10, 1e6, zipf.FIELDS).astype(int)):
        ranks = zipf.ranks(rng, size, total)
        logits += rng.normal(0, 0.3, size)[ranks]
        ids[:, field] = (ranks * zipf.FIELDS + field) * zipf.SCATTER % 2**32
    labels = np.where(rng.random(total) < 1 / (1 + np.exp(-logits)), 1, -1)
    for start in range(0, total, CHUNK_ROWS):
        columns = (array[start : start + CHUNK_ROWS].tolist() for array in (labels, counts, ids))
        records = [(label, *numbers, *keys) for label, numbers, keys in zip(*columns, strict=True)]
        for suffix, line in LINES.items():
            with (folder / f"{'train' if start < rows else 'test'}.{suffix}").open("a") as file:
                file.writelines(line % record for record in records)
                file.flush()
                os.fsync(file.fileno())  # or the disk would still be busy in the first run


def figures(who: str, rows: int, samples: int, seconds: float, loss: float) -> Figures:
    if samples != rows:
        raise Failure(f"{who} trained on {samples} rows of {rows}")
    return {f"{who} speed": rows / seconds / 1000, f"{who} loss": 1000 * loss}


def held_out_loss(folder: Path, test: Path) -> float:
    predict = subprocess.run([KILTER, "predict", folder, test], capture_output=True, check=False)
    if predict.returncode:
        raise Failure(predict.stderr.decode())
    chances = np.array(predict.stdout.split(), float)
    clicked = np.array([line.startswith("1") for line in test.read_text().splitlines()])
    return float(-np.log(np.where(clicked, chances, 1 - chances)).mean())


def kilter(data: Path, rows: int) -> Figures:
    flags = ["--model", "logistic", "--epochs", 1, *FLAGS]
    with scratch() as folder, Job("train", folder, data / "train.tsv", *flags) as job:
        samples, seconds = job.result()["samples"], time.monotonic() - job.started
        return figures("kilter", rows, samples, seconds, held_out_loss(folder, data / "test.tsv"))


def peer(python: str, data: Path, rows: int) -> Figures:
    script, files = ROOT / "bench/peers/vw_logistic.py", [data / "train.vw", data / "test.vw"]
    with scratch() as folder, Command([python, script, *files, folder / "model", *PEER_FLAGS]) as command:
        result = command.result()
    return figures("peer", rows, result["samples"], result["seconds"], result["logloss"])


def tabulate(series: Series) -> list[Row]:
    ours, theirs = series["kilter speed"], series["peer speed"]
    our_loss, their_loss = series["kilter loss"], series["peer loss"]
    return [
        Row("thousand rows a second", ours, theirs),
        Row("  times the peer's, pair by pair", ratios(ours, theirs), target=Target(3, is_floor=True)),
        Row("held-out log loss, thousandths", our_loss, their_loss, is_check=True),
        Row("  times the peer's", ratios(our_loss, their_loss), target=Target(1), is_check=True),
    ]


def peer_python() -> str:
    """Gives the Python that has Vowpal Wabbit, or nothing."""
    found = subprocess.run([ROOT / "scripts/vw-env"], stdout=subprocess.PIPE, text=True, check=False)
    if found.returncode:
        print("  Vowpal Wabbit is left out: it is not installed")
    return "" if found.returncode else found.stdout.strip()


def run(bench: Bench) -> list[Row]:
    rows, python = 100_000 if bench.quick else 1_000_000, peer_python()
    with scratch() as data:
        generate(data, rows)
        peers = [partial(peer, python, data, rows)] if python else []
        return bench.repeat([partial(kilter, data, rows), *peers], tabulate)
