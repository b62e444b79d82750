"""Translates torch.optim's optimizers and schedulers into each step's settings for the servers."""

import collections
import contextlib
import copy
import inspect
import math
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import optim

from .._client import Client, Task
from .._errors import UnsupportedError, UsageError
from .._optimizer import Optimizer

Settings = dict[str, float]

# For each class, Kilter's kind and the keys of a parameter group that decide the result.
_ADAM = "lr betas eps weight_decay amsgrad maximize"
_KINDS = {
    optim.SGD: ("sgd", "lr momentum dampening weight_decay nesterov maximize"),
    optim.Adagrad: ("adagrad", "lr lr_decay eps weight_decay initial_accumulator_value maximize"),
    optim.Adadelta: ("adadelta", "lr rho eps weight_decay maximize"),
    optim.Adam: ("adam", _ADAM),
    optim.AdamW: ("adamw", _ADAM),
    optim.SparseAdam: ("adam", "lr betas eps maximize"),
    optim.RMSprop: ("rmsprop", "lr momentum alpha eps centered weight_decay maximize"),
}
_RENAMED = {"alpha": "rho", "initial_accumulator_value": "initial_accumulator"}

_USE_STEPS = "In job.steps() the script runs its own optimizer and schedulers, of any kind"
_HORIZONS = ("step_size", "milestones", "T_max", "T_0")  # These say when a scheduler acts, in its own steps.
_COLLAPSED = 1e-3  # of the highest rate

_SNAPSHOT_TICKS = 1024  # a rollback replays at most this many steps of a scheduler
_ROUNDING_ERROR = 1e-12  # A schedule that ends at 0 may miss it by this much.
_COMPARED_TICKS = 256  # workers compare this much of their schedules


def as_list(one_or_many: Any) -> list[Any]:
    if one_or_many is None:
        return []
    return list(one_or_many) if isinstance(one_or_many, list | tuple) else [one_or_many]


def check_kind(optimizer: Any, remedy: str) -> None:
    if type(optimizer) not in _KINDS:
        known = ", ".join(kind.__name__ for kind in _KINDS)
        raise UnsupportedError(
            f"the optimizer {type(optimizer).__name__} is not supported by the servers, which run "
            f"{known}. {remedy}"
        )


def _check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    check_kind(optimizer, _USE_STEPS)
    if any("momentum_buffer" in state or state.get("step", 0) for state in optimizer.state.values()):
        raise UnsupportedError(f"this {name} has taken steps, and a job cannot start from its state")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise UnsupportedError(f"this {name} has step hooks, which the servers cannot run. {_USE_STEPS}")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UnsupportedError(f"{name}(differentiable=True) is not supported")


def _nested(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _nested(part)


def _check_scheduler(scheduler: Any, optimizers: list[Any]) -> None:
    for part in _nested(scheduler):
        if isinstance(part, optim.lr_scheduler.ReduceLROnPlateau):
            raise UnsupportedError(
                f"ReduceLROnPlateau is not supported: a schedule must follow the step alone. {_USE_STEPS}"
            )
    if getattr(scheduler, "optimizer", None) not in optimizers:
        raise UsageError(f"the scheduler ({type(scheduler).__name__}) is not one of the job's optimizer")
    try:
        inspect.signature(scheduler.step).bind()
    except (AttributeError, TypeError):
        raise UnsupportedError(
            f"the scheduler {type(scheduler).__name__} is not supported, since the job calls step() with no "
            "arguments: use one of torch.optim.lr_scheduler, such as LambdaLR or CosineAnnealingLR. "
            + _USE_STEPS
        ) from None


def _refuse_step(*_: object) -> NoReturn:
    raise UsageError(
        "remove optimizer.step() from the loop: job.backward(loss) takes its place. " + _USE_STEPS
    )


class Group:
    """A parameter group of a torch optimizer."""

    def __init__(self, optimizer: Any, index: int):
        self._optimizer, self._index = optimizer, index
        kind, keys = _KINDS[type(optimizer)]
        self._keys = keys.split()
        self.parameters: list[Any] = list(self.options["params"])
        self.is_sparse_adam = type(optimizer) is optim.SparseAdam
        if kind in ("adam", "adamw") and "decoupled_weight_decay" in self.options:
            kind = "adamw" if self.options["decoupled_weight_decay"] else "adam"
        self._kind = kind
        self._uses_own_accumulator = False
        self._declare(self.settings())
        self.used = False

    def _declare(self, settings: Settings) -> None:
        self.declared_settings = settings
        self.declared = Optimizer(self._kind, **settings)
        # torch moves every row by its momentum at every step, which a table does not.
        self.moves_absent_rows = self._kind == "sgd" and settings["momentum"] != 0

    def use_own_accumulator(self) -> None:
        self._uses_own_accumulator = True
        self._declare(self.settings())

    def allow_for_momentum(self) -> None:
        """Has the servers keep a velocity if the schedule has just raised the momentum from 0.

        With dampening, torch's first step with a momentum is unlike the servers', so that stays refused.
        """
        momentum = self.settings().get("momentum")
        if momentum and not self.declared_settings["momentum"] and not self.options.get("dampening"):
            self._declare({**self.declared_settings, "momentum": momentum})

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = self._optimizer.param_groups[self._index]
        return options

    def settings(self) -> Settings:
        options, settings = self.options, {}
        for key in self._keys:
            if key == "betas":
                settings["beta1"], settings["beta2"] = map(float, options[key])
            else:
                settings[_RENAMED.get(key, key)] = float(options[key])
        if (
            "initial_accumulator" in settings and not self._uses_own_accumulator
        ):  # torch ignores a group's own
            settings["initial_accumulator"] = float(self._optimizer.defaults["initial_accumulator_value"])
        settings = {key: 0.0 if -_ROUNDING_ERROR < value < 0 else value for key, value in settings.items()}
        if "dampening" in settings and not settings["momentum"]:
            settings["dampening"] = settings["nesterov"] = 0.0  # torch ignores them
        return settings

    def tune(self, client: Client, step: int, settings: Settings) -> None:
        if self.is_sparse_adam:  # Adam, but for adding eps before the bias correction
            settings = {**settings, "eps": settings["eps"] / math.sqrt(1 - settings["beta2"] ** step)}
        if self.used and settings != self.declared_settings:
            client.tune(self.declared, **settings)


class Optimizers:
    """The job's optimizers with their schedulers, which it winds to whatever step it is given."""

    def __init__(self, optimizer: Any, scheduler: Any, interval: str | None):
        self._optimizers, self._schedulers = as_list(optimizer), as_list(scheduler)
        if interval not in (None, "step", "epoch"):
            raise UsageError(f"scheduler_interval must be 'step' or 'epoch', not {interval!r}")
        for each in self._optimizers:
            _check_optimizer(each)
        for each in self._schedulers:
            _check_scheduler(each, self._optimizers)
        self._parts = [part for each in self._schedulers for part in _nested(each)]
        self._per_epoch, self._is_interval_given = interval == "epoch", interval is not None
        self.groups = [Group(each, i) for each in self._optimizers for i in range(len(each.param_groups))]
        self._tick = 0  # calls of each scheduler's step() so far
        self._snapshots = [self._snapshot()]
        # In async mode the slots are at different steps, and a worker goes to and fro between them.
        self._recent: collections.deque[tuple[int, Any]] = collections.deque(maxlen=0)
        self._note()

    @property
    def all(self) -> list[Any]:
        return self._optimizers

    def _note(self) -> None:
        self._settings, self._counts = self._read(), self._count()

    def _read(self) -> list[Settings]:
        return [group.settings() for group in self.groups]

    def _count(self) -> list[int]:
        """These show an added group, and a scheduler's step that has changed no setting yet."""
        groups = [len(optimizer.param_groups) for optimizer in self._optimizers]
        return groups + [getattr(part, "last_epoch", 0) for part in self._parts]

    def _snapshot(self) -> Any:
        options = [{k: v for k, v in group.options.items() if k != "params"} for group in self.groups]
        return copy.deepcopy((options, [scheduler.state_dict() for scheduler in self._schedulers]))

    def _restore(self, tick: int, snapshot: Any) -> None:
        options, states = copy.deepcopy(snapshot)
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        for group, values in zip(self.groups, options, strict=True):
            group.options.update(values)
        self._tick = tick
        self._note()

    def _wind(self, tick: int) -> None:
        if tick == self._tick or not self._schedulers:
            return
        number = min(tick // _SNAPSHOT_TICKS, len(self._snapshots) - 1)
        known = [(number * _SNAPSHOT_TICKS, self._snapshots[number]), *self._recent]
        nearest, snapshot = max((each for each in known if each[0] <= tick), key=lambda each: each[0])
        if not nearest <= self._tick < tick:
            self._restore(nearest, snapshot)
        for optimizer in self._optimizers:
            optimizer._opt_called = True  # or a scheduler warns that it was stepped first
        while self._tick < tick:
            for scheduler in self._schedulers:
                scheduler.step()
            self._tick += 1
            if self._tick == len(self._snapshots) * _SNAPSHOT_TICKS:
                self._snapshots.append(self._snapshot())
        if self._recent.maxlen:
            self._recent.append((tick, self._snapshot()))
        self._note()

    def follow_stored_accumulators(self, spec: dict[str, Any]) -> None:
        """Kilter 0.1 took a group's own initial_accumulator_value, and its jobs resume only that way."""
        key = "initial_accumulator"
        stored = collections.Counter(group[key] for group in spec.get("groups", ()) if key in group)
        if stored - collections.Counter(group.declared_settings.get(key) for group in self.groups):
            for group in self.groups:
                if key in group.declared_settings:
                    group.use_own_accumulator()
            self._note()

    def declare(self, client: Client, is_async: bool) -> None:
        """Makes the schedule part of the job. Functions cannot be compared, so its first values are: as
        factors, and however long the job is, so that another rate or batch size is named as that."""
        if not self._schedulers:
            return
        checksum = 0
        with contextlib.suppress(Exception):  # the schedule has ended; if too soon, the job will meet that
            for tick in range(_COMPARED_TICKS):
                self._wind(tick)
                for group in self.groups:
                    group.allow_for_momentum()
                    factor = float(group.options["lr"]) / (float(group.options.get("initial_lr", 1)) or 1)
                    checksum = zlib.crc32(f"{factor:.5g} ".encode(), checksum)
        self._restore(0, self._snapshots[0])
        self._recent = collections.deque(maxlen=2 * client.slots if is_async else 0)
        parts = ", ".join(map(describe_scheduler, self._parts))
        interval = "epoch" if self._per_epoch else "step"
        client.add_setting("scheduler", f"{parts} by {interval}, values {checksum:08x}")

    def check_schedule(self, steps: int, epochs: int) -> None:
        """Refuses a schedule that was plainly forgotten, or that was plainly written for epochs."""
        stepped = [each.optimizer for each in self._schedulers]
        for optimizer in self._optimizers:
            if optimizer not in stepped and any("initial_lr" in group for group in optimizer.param_groups):
                raise UnsupportedError(
                    f"a scheduler was made for this {type(optimizer).__name__}, and nothing would step it: "
                    f"give it to Job as scheduler=. {_USE_STEPS}"
                )
        if self._is_interval_given or not self._schedulers or steps < 2 * epochs:
            return
        horizons = [getattr(part, key) for part in self._parts for key in _HORIZONS if hasattr(part, key)]
        latest = [each if isinstance(each, int | float) else max(each, default=math.inf) for each in horizons]
        if any(each <= epochs for each in latest) or self._collapses(
            min(steps // 2, _COMPARED_TICKS), epochs
        ):
            raise UnsupportedError(
                f"the schedule of {', '.join(map(describe_scheduler, self._parts))} looks meant for epochs, "
                f"but a job steps it after each of its {steps} steps: give scheduler_interval='epoch', or "
                f"'step' if that is meant. {_USE_STEPS}"
            )

    def _collapses(self, ticks: int, epochs: int) -> bool:
        """Whether the rate falls to nearly nothing within `ticks`, or to 0 in as many as there are epochs."""
        rates = []
        with contextlib.suppress(Exception):  # The schedule has ended, which the job will meet.
            for tick in range(ticks):
                self._wind(tick)
                rates.append(max(float(group.options["lr"]) for group in self.groups))
        self._restore(0, self._snapshots[0])
        self._recent.clear()
        if len(rates) < 2 or max(rates[len(rates) * 3 // 4 :]) >= _COLLAPSED * max(rates):
            return False
        return min(rates[1:]) > 0 or (
            epochs < len(rates) and rates[epochs] <= _ROUNDING_ERROR < rates[epochs - 1]
        )

    def guard(self) -> list[Any]:
        """Makes optimizer.step() raise, until the handles are removed."""
        return [optimizer.register_step_pre_hook(_refuse_step) for optimizer in self._optimizers]

    def begin(self, task: Task) -> None:
        self._wind(task.epoch if self._per_epoch else task.step - 1)

    def tune(self, client: Client, task: Task) -> None:
        if self._read() != self._settings or self._count() != self._counts:
            raise UnsupportedError(
                "the loop changed the optimizer's param_groups, by hand or with scheduler.step(): "
                "give Job a scheduler, such as LambdaLR, and it steps that itself. " + _USE_STEPS
            )
        for group, settings in zip(self.groups, self._settings, strict=True):
            group.tune(client, task.step, settings)


def describe_scheduler(scheduler: Any) -> str:
    numbers = [
        f"{key}={value if isinstance(value, int | float) else sorted(value)}"
        for key, value in vars(scheduler).items()
        if key != "last_epoch"
        and ((isinstance(value, int | float) and key[0] != "_") or key in ("milestones", "_milestones"))
    ]
    return f"{type(scheduler).__name__}({', '.join(numbers)})"
