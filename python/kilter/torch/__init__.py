"""Trains a PyTorch model on any number of workers, any of which may die.

    job = kilter.torch.Job(model, optimizer, dataset, batch_size=256, epochs=5)
    for step in job.steps():
        for x, y in step:
            job.backward(loss_fn(model(x), y))
        optimizer.step()

The number of threads decides the bits of PyTorch's sums, those made before the job too. So importing this
module sets it to $KILTER_THREADS, which `kilter run --threads` gives each worker, and without that or
$OMP_NUM_THREADS to the same default of 1.
"""

import os as _os

import torch as _torch

from .._errors import UsageError as _UsageError
from ._embedding import Embedding, EmbeddingBag, load
from ._job import Job
from ._queue import QueueDataset
from ._shards import Shards
from ._steps import Step

__all__ = ["Embedding", "EmbeddingBag", "Job", "QueueDataset", "Shards", "Step", "load"]

for _name in __all__:
    globals()[_name].__module__ = __name__

if _threads := _os.environ.get("KILTER_THREADS"):
    if not _threads.isdecimal() or not int(_threads):
        raise _UsageError(f"KILTER_THREADS must be a whole number above 0, not '{_threads}'")
    _torch.set_num_threads(int(_threads))
elif not _os.environ.get("OMP_NUM_THREADS"):
    _torch.set_num_threads(1)
