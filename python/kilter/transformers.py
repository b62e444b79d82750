"""Hugging Face's Trainer, as a Kilter job.

    from kilter.transformers import Trainer  # in place of transformers.Trainer

Every worker runs the optimizer and the callbacks at each step. One worker logs, evaluates and saves, and the
others then get the trainer's state from it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers.integrations import deactivate_neftune
from transformers.trainer_utils import TrainOutput

from .torch._frameworks import TrainerJob, keeping_data, make_job, refuse, refuse_any
from .torch._packing import can_pack
from .torch._shared_calls import SharedCalls
from .torch._trainer_state import Attributes, CarriedValues, Owner

__all__ = ["Trainer"]

_COUNTERS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
_PLATEAU_SCHEDULERS = ("ReduceLROnPlateau", "GreedyLR")  # An evaluation steps these.
_CARRIED_REMEDY = (
    "a worker sees only some of the batches, so count by self.state.global_step, give the value to self.log, "
    "or keep it in a buffer of the model"
)


def _is_reporter(callback: Any) -> bool:
    """Whether a callback reports to an outside service, as those of `report_to` do."""
    return any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)


def _check_arguments(args: Any) -> None:
    refuse_any({"fp16": args.fp16}, "use bf16")
    refuse_any(
        {
            "deepspeed": args.deepspeed,
            "fsdp": args.fsdp,
            "parallelism_config": args.parallelism_config,
            "a process group of torchrun or accelerate": args.world_size > 1,
            "several GPUs in one process": args.n_gpu > 1,
        },
        "kilter run distributes the work, with the whole model and at most one GPU in each worker",
    )
    refuse_any(
        {
            "auto_find_batch_size": args.auto_find_batch_size,
            "enable_jit_checkpoint": args.enable_jit_checkpoint,
        },
        "a job keeps its settings, and saves itself",
    )
    refuse_any({"push_to_hub": args.push_to_hub}, "call trainer.push_to_hub() after training")
    refuse_any(
        {f"optim={args.optim.value}": "lomo" in args.optim.value or "layerwise" in args.optim.value},
        "it updates the weights during backward",
    )
    refuse_any(
        {f"optim={args.optim.value}": "schedule_free" in args.optim.value},
        "it changes the weights for an evaluation, which only one worker runs",
    )


class _LoopState:
    """What Trainer itself remembers from step to step, apart from the history of its log."""

    def __init__(self, trainer: Any):
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": {name: each for name, each in vars(trainer.state).items() if name != "log_history"},
            "control": dataclasses.asdict(trainer.control),
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(state["state"])
        vars(trainer.control).update(state["control"])
        vars(trainer).update(
            state["counters"], _tr_loss=state["counters"]["_tr_loss"].to(trainer.args.device)
        )


def _in_one_worker(name: str) -> Callable[..., Any]:
    """Overrides a method of transformers.Trainer that writes files or reports."""

    @functools.wraps(getattr(transformers.Trainer, name))
    def method(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        return self._once(getattr(super(Trainer, self), name), *args, **kwargs)

    return method


class Trainer(transformers.Trainer):
    """transformers.Trainer, with the same arguments. A step's gradient_accumulation_steps batches are shared
    among the workers of `kilter run`."""

    control: Any
    is_in_train: bool

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **kwargs: Any):
        if args is not None:  # Trainer acts on some of them at once, as by making a repository on the Hub.
            _check_arguments(args)
        of_subclass = set(vars(self))
        self._shared = SharedCalls()
        self._reporters: list[Any] = []  # They join the callbacks only while this worker reports for all.
        self._has_reported = self._owes_first_evaluation = False
        super().__init__(model, args, *others, **kwargs)
        _check_arguments(self.args)
        self._library_names = {*vars(self), *_COUNTERS, "_library_names"} - of_subclass

    save_model = _in_one_worker("save_model")
    save_state = _in_one_worker("save_state")
    save_metrics = _in_one_worker("save_metrics")
    create_model_card = _in_one_worker("create_model_card")
    push_to_hub = _in_one_worker("push_to_hub")

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Callbacks may add to the figures, which evaluate() then returns in every worker."""
        write = super().log
        logs.update(self._once(lambda: write(logs, *args, **kwargs) or logs) or {})

    @property
    def _has_plateau_scheduler(self) -> bool:
        return any(kind.__name__ in _PLATEAU_SCHEDULERS for kind in type(self.lr_scheduler).__mro__)

    def _once(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Of the log's history, which grows for as long as the job runs, only the new entries travel."""
        history, own = self.state.log_history, []
        known = len(history)

        def run() -> Any:
            with self._reporting():
                own.append(function(*args, **kwargs))
            return own[0] if can_pack(own[0]) else None, history[known:]

        result, history[known:] = self._shared.call(run) or (None, history[known:])
        return own[0] if own else result

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """A reporter begins its run in a worker only when that worker first has something to report."""
        handler, reporters, self._reporters = self.callback_handler, self._reporters, []
        others = handler.callbacks
        try:
            if reporters and not self._has_reported:
                self._has_reported, handler.callbacks = True, reporters
                handler.call_event("on_train_begin", self.args, self.state, self.control)
            handler.callbacks = [*reporters, *others]
            yield
        finally:
            handler.callbacks, self._reporters = others, reporters

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        refuse_any(
            {"resume_from_checkpoint": resume_from_checkpoint}, "run the same kilter command again to resume"
        )
        refuse_any({"hyperparameter_search": trial is not None}, "give each trial a run of its own")
        callbacks = self.callback_handler.callbacks
        self._shared = SharedCalls()
        self._reporters += filter(_is_reporter, callbacks)
        self.callback_handler.callbacks = [each for each in callbacks if not _is_reporter(each)]
        with self._shared.training():
            return super().train(ignore_keys_for_eval=ignore_keys_for_eval)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """eval_on_start comes before the job has begun, and waits for the first step."""
        if self._shared.job is None:
            self._owes_first_evaluation = True
            return {}
        return super()._evaluate(*args, **kwargs)

    def _maybe_log_save_evaluate(self, _: Any, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log or self.control.should_evaluate or self.control.should_save:
            self._once(super()._maybe_log_save_evaluate, self._tr_loss, *args, **kwargs)

    def _run_epoch(self, *, model: Any, train_dataloader: Any, steps_in_epoch: int, **loop: Any) -> None:
        """Runs all the epochs, since a worker may join the job in any of them."""
        own = Owner(self.__dict__, self._library_names)
        callbacks = self.callback_handler.callbacks
        callbacks = [each for each in callbacks if not isinstance(each, transformers.ProgressCallback)]
        attributes = Attributes(self.model, callbacks, [own], [self.lr_scheduler])
        state = [self.lr_scheduler, *attributes.parts, attributes, _LoopState(self), self.state.log_history]
        carried = CarriedValues(own, "compute_loss", _CARRIED_REMEDY)
        accumulation = self.args.gradient_accumulation_steps
        loader = getattr(train_dataloader, "base_dataloader", train_dataloader)
        job = make_job(
            self.model,
            self.optimizer.optimizer,
            loader,
            steps_in_epoch,
            ("gradient_accumulation_steps", accumulation),
            max_steps=self.state.max_steps,
            seed=self.args.seed,
            state=state,
        )
        self._shared.begin(job, self.model, self.optimizer.optimizer, state)
        ignored_keys, start_time = loop["ignore_keys_for_eval"], loop["start_time"]
        for step in job.steps():
            self._shared.step = step
            first = (step.number - 1) % math.ceil(steps_in_epoch / accumulation) * accumulation
            batches = min(accumulation, steps_in_epoch - first)
            if step.number == 1 and self._owes_first_evaluation:
                self._once(self._evaluate, None, ignored_keys, skip_scheduler=True)
            if step.epoch and not first:
                with keeping_data(loader):
                    self._signal("on_epoch_begin")
            self._signal("on_step_begin")
            self._compute_gradient(job, step, model, batches, carried)
            norm, rate = self._update(model)
            self.state.global_step, self.state.epoch = (
                step.number,
                step.epoch + (first + batches) / steps_in_epoch,
            )
            figures = (None, norm, model, None, step.epoch, ignored_keys, start_time)
            self._signal("on_step_end")
            self._maybe_log_save_evaluate(*figures, learning_rate=rate)
            if self.control.should_epoch_stop and not step.ends_epoch:
                refuse("a callback's should_epoch_stop", "a job's epochs are equally long")
            if step.ends_epoch or self.control.should_training_stop:
                with keeping_data(loader):
                    self._signal("on_epoch_end")
                self._maybe_log_save_evaluate(*figures, learning_rate=rate)
            if self.control.should_training_stop and not step.is_void:
                if self.args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
                    self._load_best_model()  # Within the last step, so that it is the job's model too.
                job.stop()
        self._shared.step, self.control.should_training_stop = None, True

    def _signal(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)

    def _compute_gradient(
        self, job: TrainerJob, step: Any, model: Any, batches: int, carried: CarriedValues
    ) -> None:
        self.current_gradient_accumulation_steps = batches
        items = None
        for inputs in step:
            # Trainer divides each batch's loss by the whole step's labels, if the loss takes their number.
            if items is None and self._get_num_items_in_batch([inputs], self.args.device) is not None:
                every = (
                    inputs if slot == job.slot else job.load_slot(step.number, slot)
                    for slot in range(batches)
                )
                items = self.get_batch_samples(every, batches, self.args.device)[1]
            with self._shared.alone(), carried.refusing():
                self._train_on(job, model, inputs, items, job.count_slot(step.number, job.slot))
        for _ in range(batches - 1):
            self._signal("on_substep_end")
        records = sum(job.count_slot(step.number, slot) for slot in range(batches))
        self.current_flos += step.figures.get("flos_per_record", 0) * records
        self.state.num_input_tokens_seen += round(step.figures.get("tokens_per_record", 0) * records)
        if math.isfinite(step.loss) or not self.args.logging_nan_inf_filter:
            self._tr_loss += step.loss
        else:
            self._tr_loss += self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)

    def _train_on(self, job: TrainerJob, model: Any, inputs: Any, items: Any, records: int) -> None:
        seen = self.state.num_input_tokens_seen
        self._track_num_input_tokens(inputs)
        tokens, self.state.num_input_tokens_seen = self.state.num_input_tokens_seen - seen, seen
        counts = {"flos_per_record": self.floating_point_ops(inputs), "tokens_per_record": tokens}
        job.log(**{name: count / records for name, count in counts.items() if count})
        self.accelerator.backward = lambda loss, **_: job.backward(loss, weight="sum")
        try:
            self.training_step(model, inputs, items)
        finally:
            del self.accelerator.backward

    def _update(self, model: Any) -> tuple[Any, float]:
        """Returns the gradient's norm and the learning rate, which the log shows."""
        norm = self._get_grad_norm(
            model, self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None
        )
        self._signal("on_pre_optimizer_step")
        self.optimizer.step()
        self._signal("on_optimizer_step")
        rate = self._get_learning_rate()
        if not self._has_plateau_scheduler:
            self.lr_scheduler.step()
        model.zero_grad()
        return norm, rate

    def _finalize_training(self, *args: Any) -> TrainOutput:
        """One worker logs the end and removes old checkpoints. Then all run on_train_end, from one state."""
        finalize, handler = super()._finalize_training, self.callback_handler
        handler.on_train_end = lambda *_, **__: self.control
        try:
            output = self._once(lambda: tuple(finalize(*args)))
        finally:
            del handler.on_train_end
        has_finalized, self.is_in_train = not self.is_in_train, True
        others = handler.callbacks
        handler.callbacks = [*self._reporters, *others] if self._has_reported else others
        self._signal("on_train_end")
        handler.callbacks, self.is_in_train = others, False
        if self.neftune_noise_alpha is not None and not has_finalized:
            deactivate_neftune(self.model, self.neftune_hook_handle, self.accelerator)
        return TrainOutput(*output)
