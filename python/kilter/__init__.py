"""Fault-tolerant distributed training: kill any process, and get the same model.

`kilter.torch` trains PyTorch models. `kilter.Client` is the same on NumPy arrays. `kilter.load` opens
a model from `kilter train`, to predict with.
"""

from ._client import Client, Task
from ._errors import ConflictError, DataError, Error, JobFailedError, UnsupportedError, UsageError
from ._files import Batch, Files
from ._hash_seed import restart_if_training as _restart_if_training
from ._library import lib as _lib
from ._optimizer import Optimizer
from ._predictor import Predictor, load
from ._records import cloud_reader, recordio

__version__: str = _lib.kl_version().decode()
__all__ = [
    "Batch",
    "Client",
    "ConflictError",
    "DataError",
    "Error",
    "Files",
    "JobFailedError",
    "Optimizer",
    "Predictor",
    "Task",
    "UnsupportedError",
    "UsageError",
    "cloud_reader",
    "load",
    "recordio",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # tracebacks and pickles show the public name

_restart_if_training()
