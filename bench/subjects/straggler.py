"""The MLP job with 2 replicas and one worker, alone and beside a second that is ten times slower."""

from functools import partial

from bench import mlp
from bench.job import KILTER, Command, Failure
from bench.measure import Bench, Figures, Row, Series, Target, ratios, scratch

SLOW_KILTER = KILTER.parent / "slow_kilter"


def alone(epochs: int) -> Figures:
    with scratch() as folder, mlp.replicated(folder, epochs, workers=1) as job:
        return {"alone": job.result()["train_seconds"]}


def with_straggler(epochs: int) -> Figures:
    """--min-workers makes sure that it is there for every step."""
    if not SLOW_KILTER.exists():
        raise Failure(f"{SLOW_KILTER} is missing: `make bench` builds it")
    with scratch() as folder, mlp.replicated(folder, epochs, "--min-workers", 2, workers=1) as job:
        job.until_status(lambda status: status.pids("worker"))
        words = [SLOW_KILTER, "worker", "--out", folder, *mlp.recipe(epochs)]
        with Command(words) as straggler:
            result = job.result()
    slots = {worker["pid"]: worker["slots"] for worker in result["workers"]}
    return {
        "both": result["train_seconds"],
        "share": 100 * slots[straggler.process.pid] / sum(slots.values()),
    }


def tabulate(series: Series) -> list[Row]:
    return [
        Row("alone: seconds", series["alone"]),
        Row("beside the slow worker", series["both"]),
        Row("  times alone, pair by pair", ratios(series["both"], series["alone"]), target=Target(1.1)),
        Row("  % of the slots that it committed", series["share"]),
    ]


def run(bench: Bench) -> list[Row]:
    epochs = 1 if bench.quick else 2
    return bench.repeat([partial(alone, epochs), partial(with_straggler, epochs)], tabulate)
