"""Seven days of InstEval, each --from the day before; the peers are the whole week and the last day."""

import csv
import gzip
import os
import random
from pathlib import Path

from bench.job import Failure, Job
from bench.measure import Bench, Row, Target, scratch

DAYS = 7
FLAGS = ("--model", "deepfm", "--label", "y", "--categorical", "s,d,studage,lectage,service,dept")


def cut(folder: Path, most_rows: int | None) -> list[Path]:
    """Deals the ratings out at random to the days and to a test file, which comes last."""
    if "KILTER_TEST_DATA" not in os.environ:
        raise Failure("KILTER_TEST_DATA does not name the folder of public data sets")
    with gzip.open(Path(os.environ["KILTER_TEST_DATA"], "categorical/insteval.csv.gz"), "rt") as file:
        header, *rows = csv.reader(file)
    parts, draw = [[header] for _ in range(DAYS + 1)], random.Random(0)
    for *inputs, rating in rows[:most_rows]:
        draw.choice(parts).append([*inputs, str(int(int(rating) >= 4))])
    paths = [folder / f"{number}.csv" for number in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(part)
    return paths


def run(bench: Bench) -> list[Row]:
    """Each job runs once, since its score never varies."""
    with scratch() as folder:
        *days, test = cut(folder, 4000 if bench.quick else None)

        def train(name: str, *arguments: object) -> float:
            with Job("train", folder / name, *arguments, *FLAGS, "--test", test, "--workers", 1) as job:
                return 1000 * float(job.result()["test"]["auc"])

        week, last_day, daily = train("week", *days), train("last", days[-1]), train("day0", days[0])
        for day in range(1, DAYS):
            daily = train(f"day{day}", days[day], "--from", folder / f"day{day - 1}")
    return [
        Row("AUC in thousandths, and that of the week at once", [daily], [week]),
        Row("  the lead over it", [daily - week], target=Target(-10, is_floor=True)),
        Row("the same, and that of the last day alone", [daily], [last_day]),
        Row("  the lead over it", [daily - last_day], target=Target(0, is_floor=True)),
    ]
