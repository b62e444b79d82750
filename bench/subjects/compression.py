"""The MLP with 16-bit gradients, 3 epochs, 5 seeds; the peer is the same job without."""

from statistics import mean

from bench import mlp
from bench.job import written_bytes
from bench.measure import Bench, Row, Target, ratios, scratch

LAYOUT = "--workers=1", "--strategy=ps", "--transport=tcp"  # one push a step, however slots are dealt
HALF = 0.505  # heads and heartbeats do not shrink


def train(form: str, epochs: int, seed: int) -> tuple[float, float]:
    """Megabytes that the worker sends in a step, and the test accuracy in percent."""
    flags = *mlp.TEST, "--compress", form, "--seed", seed, *LAYOUT
    with scratch() as folder, mlp.train(folder, epochs, *flags) as job:
        late = job.until_status(lambda status: status.step > 0.7 * status.total_steps, pause_seconds=0.1)
        return written_bytes(late.pids("worker")) / late.step / 1e6, 100 * job.result()["test"]["accuracy"]


def run(bench: Bench) -> list[Row]:
    epochs, seeds = (2, 1) if bench.quick else (3, 5)
    plain_bytes, plain_accuracy = zip(*(train("none", epochs, seed) for seed in range(seeds)), strict=True)
    rows = []
    for form in "bf16", "bf16-feedback":
        sent, accuracy = zip(*(train(form, epochs, seed) for seed in range(seeds)), strict=True)
        cost = mean(plain_accuracy) - mean(accuracy)
        rows += [
            Row(f"{form}: MB that the worker sends in a step", sent, plain_bytes),
            Row("  times the peer's", ratios(sent, plain_bytes), target=Target(HALF)),
            Row("  test accuracy, %", accuracy, plain_accuracy, is_check=True),
            Row("  points lost, in the mean", [cost], target=Target(0.3)),
        ]
    return rows
