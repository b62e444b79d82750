"""Lightning's Trainer, as a Kilter job.

    from kilter.lightning import Trainer  # in place of lightning.Trainer

Every worker runs the optimizer and the hooks at each step. One worker validates, logs and saves, and the
others then get the trainer's state from it.
"""

from ._trainer import Trainer

__all__ = ["Trainer"]

Trainer.__module__ = __name__
