"""Has a job's workers write one log between them."""

import contextlib
import csv
import os
import tempfile
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter

from .._bucket import BucketPath, path_of
from .._local import is_supervised, supervised_folder
from ..torch._shared_calls import SharedCalls


class _SharedCsv(ExperimentWriter):
    """Lightning's writer deletes the file that it finds, and takes itself for the only one."""

    def _check_log_dir_exists(self) -> None:
        pass

    def save(self) -> None:
        if self.metrics and self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])
        super().save()


def _agreed_version(path: Path | BucketPath, own: int) -> int:
    """Each worker would take the next free version_N. The first one's number stands for the whole job."""
    if isinstance(path, BucketPath):
        with BucketPath(f"{path}.lock").locked():
            with contextlib.suppress(FileNotFoundError):
                return int(path.read_bytes())
            path.write_bytes(str(own).encode())
            return own
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        print(own, file=draft, flush=True)
        os.link(draft.name, path)
    return int(path.read_text())


def _share_writes(logger: Any, shared: SharedCalls) -> None:
    """Callbacks such as LearningRateMonitor write to a logger directly."""
    write = logger.log_metrics

    def write_and_save(*args: Any, **kwargs: Any) -> None:
        write(*args, **kwargs)
        logger.save()

    logger.log_metrics = shared.wrap(write_and_save)


def share_loggers(trainer: Any, shared: SharedCalls) -> None:
    folder = supervised_folder() if is_supervised() else None
    if folder is None:
        return
    for number, logger in enumerate(trainer.loggers):
        if isinstance(logger, CSVLogger | TensorBoardLogger) and logger._version is None:
            logger._version = _agreed_version(
                path_of(folder) / f"lightning-logger-{number}", int(logger.version)
            )
        if isinstance(logger, CSVLogger):
            logger._experiment = _SharedCsv(logger.log_dir)
        _share_writes(logger, shared)
    connector = trainer._logger_connector
    write = connector.log_metrics

    def log_metrics(metrics: Any, step: int | None = None) -> None:
        if metrics and trainer.loggers:
            shared.call(write, metrics, step)

    connector.log_metrics = log_metrics
