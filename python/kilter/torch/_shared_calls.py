"""A trainer's calls with outside effects, which one worker makes for all."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ._frameworks import TrainerJob, refuse
from ._packing import can_pack
from ._state import has_state_dict
from ._stateless import checksums
from ._trainer_state import fingerprint


class _Settings:
    """What a hook may set in the model and its optimizer, apart from the weights.

    A module's whole numbers are left out, since they often give the size of a cache that is one worker's own.
    """

    def __init__(self, model: nn.Module, optimizer: Any):
        self._optimizer, self._modules = optimizer, list(model.modules())
        self._parameters = list(model.parameters())

    def state_dict(self) -> dict[Any, Any]:
        state: dict[Any, Any] = {"trained": [each.requires_grad for each in self._parameters]}
        for number, group in enumerate(self._optimizer.param_groups):
            state |= {("option", number, name): each for name, each in group.items() if name != "params"}
        for number, module in enumerate(self._modules):
            for name, value in vars(module).items():
                if isinstance(value, bool | float):
                    state["attribute", number, name] = value
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    state["buffer", number, name] = buffer
        return state

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        for key, value in state.items():
            match key:
                case "trained":
                    for parameter, is_trained in zip(self._parameters, value, strict=True):
                        parameter.requires_grad = is_trained
                case "option", number, name:
                    self._optimizer.param_groups[number][name] = value
                case "attribute", number, name:
                    vars(self._modules[number])[name] = value
                case "buffer", number, name if (own := self._modules[number].get_buffer(name)) is not value:
                    own.detach().copy_(value)

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        groups = self._optimizer.param_groups
        trained: list[torch.Tensor] = [each for each in self._parameters if each.requires_grad]
        before = checksums(trained), len(groups)
        yield
        if (checksums(trained), len(groups)) != before:
            refuse(
                "a change to the weights or the optimizer's groups in a hook that evaluates, logs or saves",
                "only one worker runs those, so make it at the end of a step, of an epoch or of training",
            )


class SharedCalls:
    """Runs a function in one worker, and gives the others its result and what it changed."""

    def __init__(self) -> None:
        self.job: TrainerJob | None = None
        self.step: Any = None
        self._parts: list[Any] = []
        self._is_alone = False

    def begin(self, job: TrainerJob, model: nn.Module, optimizer: Any, state: list[Any]) -> None:
        self.job, self._settings = job, _Settings(model, optimizer)
        self._parts = [*filter(has_state_dict, state), self._settings]

    @contextmanager
    def training(self) -> Iterator[None]:
        """After a failure there is no job to ask, so what the script then saves is saved directly."""
        try:
            yield
        except BaseException:
            self._parts = []
            raise
        finally:
            self.step = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a trainer or of a callback belongs to no job."""
        return SharedCalls, ()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For code that the other workers do not run, whose calls are therefore made directly."""
        earlier, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = earlier

    def _run(self, function: Callable[[], Any]) -> tuple[Any, list[dict[Any, Any]]]:
        """Only the changes travel, since a callback may hold more than job.once can carry."""
        before = [{key: fingerprint(each) for key, each in part.state_dict().items()} for part in self._parts]
        with self.alone(), self._settings.keeping_weights():
            result = function()
        changes = [
            {key: each for key, each in part.state_dict().items() if fingerprint(each) != known.get(key)}
            for part, known in zip(self._parts, before, strict=True)
        ]
        # job.once is about to put the buffers back.
        changes[-1] = {key: each.clone() if key[0] == "buffer" else each for key, each in changes[-1].items()}
        return result if can_pack(result) else None, changes

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.job is None or not self._parts or self._is_alone:
            return function(*args, **kwargs)
        # A new master may ask this worker again, whose callbacks must not count the event twice.
        shared = self.job.once(functools.cache(lambda: self._run(lambda: function(*args, **kwargs))))
        if self.step is not None and self.step.is_void:  # The job is about to restore all the state.
            return None
        result, changes = shared
        for part, changed in zip(self._parts, changes, strict=True):
            if changed:
                part.load_state_dict({**part.state_dict(), **changed})
        return result

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self.call, function)
