"""Has a checkpoint that is saved again, after a failure, replace the first one.

Lightning would take that for another run's, and add -v1 to the name. last.ckpt would then stay as it was.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from .._bucket import path_of
from .._local import supervised_folder
from ..torch._shared_calls import SharedCalls


def _is_taken(callback: Any, folder: str, path: Any, trainer: Any) -> bool:
    """The callback's own list goes back with the job, and the notes in the job's folder do not."""
    name = hashlib.sha256(f"{callback.state_key} {path}".encode()).hexdigest()[:32]
    note = path_of(folder) / "lightning-checkpoints" / name
    if type(callback).file_exists(callback, path, trainer):
        if name in callback._names_in_use:
            return True
        try:
            note.read_bytes()
        except FileNotFoundError:
            return True
    elif isinstance(note, Path):
        note.parent.mkdir(exist_ok=True)
    note.write_bytes(str(path).encode())
    callback._names_in_use.append(name)
    return False


def share_checkpoints(trainer: Any, shared: SharedCalls) -> None:
    for callback in trainer.callbacks:
        if isinstance(callback, ModelCheckpoint):
            for name in "_save_topk_checkpoint", "_save_last_checkpoint":
                setattr(callback, name, shared.wrap(getattr(callback, name)))
            if folder := supervised_folder():
                vars(callback).update(
                    _names_in_use=[], file_exists=functools.partial(_is_taken, callback, folder)
                )
