"""How long a job is, when it is evaluated, and when it stops early."""

import re

from ._errors import UsageError
from ._library import kl_job, text, whole

_HIGHER_IS_BETTER = {"acc", "accuracy", "auc", "auroc", "f1", "precision", "recall", "iou", "ndcg", "r2"}


def set_length(job: kl_job, epochs: int | None, max_steps: int | None) -> None:
    if epochs is None and max_steps is None:
        raise UsageError("say how long the job is: give epochs, max_steps or both")
    if epochs is not None:
        job.epochs = whole("epochs", epochs, 32, least=1)
    if max_steps is not None:
        job.max_steps = whole("max_steps", max_steps, 64, least=1)


def set_evaluation(job: kl_job, every: int | None, slots: int | None) -> None:
    if every is not None:
        job.evaluate_every = whole("evaluate_every", every, 64, least=1)
    if slots is not None:
        job.evaluation_slots, job.evaluate = whole("evaluation_slots", slots, 32, least=1), True


def set_monitor(job: kl_job, monitor: str | None, mode: str | None, patience: int | None) -> None:
    if mode not in (None, "min", "max"):
        raise UsageError(f"monitor_mode must be 'min' or 'max', not {mode!r}")
    if patience is not None:
        job.patience = whole("patience", patience, 32, least=1)
    if monitor is None and patience is None and mode is None:
        return
    monitor = "loss" if monitor is None else monitor
    if not isinstance(monitor, str):
        raise UsageError(f"monitor must be the name of a figure, not {type(monitor).__name__}")
    # By the default mode, such a job would silently end with its worst model.
    if mode is None and re.split(r"[\W_]+", monitor.lower().partition("@")[0])[-1] in _HIGHER_IS_BETTER:
        raise UsageError(f"the lowest '{monitor}' would count as the best: give monitor_mode='max', or 'min'")
    job.monitor, job.monitor_max = text(monitor), mode == "max"
