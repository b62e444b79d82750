"""What job.steps() and job.batches() share: slots, their losses and figures, and evaluations."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from .._client import Client, Task
from .._errors import UsageError
from .._library import logger
from .._model import ModelFile
from ._arithmetic import arithmetic_digest
from ._data import Loader
from ._generators import (
    Generator,
    find_generators,
    is_internal,
    keeping_states,
    seed_generators,
    seed_own_generators,
)
from ._losses import SlotLoss
from ._parent import keep_changes
from ._stateless import loop_frames, variables_of

_MOST_SKIPPED_AT_FIRST = 64  # A loop that gives no loss for so many slots has forgotten job.backward.

AnyClient = TypeVar("AnyClient", bound=Client)


@dataclasses.dataclass
class Plan:
    """What a Job was given."""

    model: nn.Module
    optimizers: list[Any]
    loader: Loader
    prefetch: int
    evaluate: Callable[[nn.Module], Any] | None
    settings: dict[str, Any]  # for the Client
    loaded: ModelFile | None  # The file that the model's tables were loaded from.

    def describe_build(self) -> str:
        devices = {parameter.device for parameter in self.model.parameters() if parameter.is_cuda}
        hardware = [
            f"{torch.backends.cpu.get_cpu_capability()} (arithmetic {arithmetic_digest()})",
            *sorted(map(torch.cuda.get_device_name, devices)),
        ]
        return f"torch {torch.__version__}, {', '.join(hardware)}, threads: {torch.get_num_threads()}"

    def open(self, kind: type[AnyClient]) -> AnyClient:
        client = kind(self.loader.size, build=self.describe_build(), **self.settings)
        self.loader.declare(client)
        return client

    def keep_changes(self, client: Client, plain_names: bool) -> None:
        if self.loaded is not None:
            keep_changes(client, self.model, self.loaded, plain_names)


@contextlib.contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """For code that only one worker runs, and that may call model.eval()."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


class Loop:
    client: Client

    def __init__(self, plan: Plan):
        self._plan = plan
        self.task: Task | None = None  # The slot, the evaluation or the step that is under way.
        self._loss = SlotLoss()
        self._has_loss, self._skipped_slots = False, 0
        self._generators: list[Generator] = []

    def _taking_generators(self, registered: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Enter it as the script's loop begins. Its generators are seeded, and put back at the end.

        Those in the job's state keep their own streams.
        """
        # A generator's place in the list decides its seed, so the nearest come first.
        roots: list[list[Any]] = [
            list(map(vars, self._plan.model.modules())),
            *([variables_of(each)] for each in loop_frames()),
        ]
        found = dict.fromkeys(each for root in roots for each in find_generators(root, is_internal))
        kept = find_generators(registered, is_internal)
        self._generators = [each for each in found if each not in kept]
        return keeping_states(self._generators)

    def _seed(self, seed: int) -> None:
        seed_generators(seed & 0xFFFFFFFF)
        seed_own_generators(self._generators, ~seed)  # The data set's get the seed itself.

    def declare(self) -> None:
        """Makes a new client, for a loop that begins or resumes."""
        raise NotImplementedError

    def backward(self, loss: torch.Tensor, weight: Any, optimizer: Any) -> None:
        self._loss.backward(loss, weight, optimizer)
        self._has_loss = True

    def log(self, figures: Mapping[str, Any]) -> None:
        numbers = {}
        for name, value in figures.items():
            try:
                numbers[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise UsageError(f"the figure '{name}' must be one number, not {value!r}") from None
        self._send_figures(numbers)

    def _send_figures(self, figures: dict[str, float]) -> None:
        self.client.log(**figures)

    def _begin_slot(self, task: Task, batch: Any, records: int) -> None:
        self._loss.begin(batch, records, self.client.slots == 1 or self._plan.settings["mode"] == "async")
        self._seed(task.seed)

    def _check_backward(self, task: Task) -> None:
        """Tells a slot that the loop skips from a loop that lacks job.backward."""
        if self._loss.calls:
            return
        self._skipped_slots += 1
        most = min(_MOST_SKIPPED_AT_FIRST, self.client.steps * self.client.slots)
        has_gradients = any(each.grad is not None for each in self._plan.model.parameters())
        if has_gradients or (not self._has_loss and self._skipped_slots >= most):
            raise UsageError("every batch needs job.backward(loss), in place of loss.backward()")
        if self._skipped_slots == 1:
            logger.warning("kilter: a slot of step %d got no job.backward, and is skipped", task.step)

    def _evaluate(self, task: Task) -> None:
        model, evaluate = self._plan.model, self._plan.evaluate
        assert evaluate is not None
        self._seed(task.seed)
        with keeping_modes(model), torch.no_grad():
            model.eval()
            figures = evaluate(model)
        if figures is not None:
            name = self._plan.settings["monitor"] or "score"
            self.log(figures if isinstance(figures, Mapping) else {name: figures})
