"""Takes a slot's gradient, and finds the weight with which it enters the whole batch's."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, TypeAlias

import torch

from .._errors import UnsupportedError, UsageError
from ._loss_terms import Kind, Term, find_terms

Weight: TypeAlias = float | Literal["sum"]

_IGNORED_LABEL = -100
_TOLERANCE = 1e-2  # One sum of class weights may have been rounded to 16 bits, and another not.


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"the loss {what}, so the whole batch's gradient cannot be made from the slots'. Give job.backward "
        'what the loss was divided by, as weight=, or weight="sum" for a sum. weight=len(batch) averages the '
        "slots by their records, and Job(slots=1) needs no weight"
    )


def _given_term(weight: Any) -> Term:
    if isinstance(weight, str) and weight == "sum":
        return Term(Kind.SUM, "weight=")
    try:
        number = float(weight.detach() if isinstance(weight, torch.Tensor) else weight)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(f'weight must be one finite number, 0 or more, or "sum", not {weight!r}')
    return Term(Kind.MEAN, "weight=", number)


def _has_ignored_labels(batch: Any) -> bool:
    if isinstance(batch, torch.Tensor):
        return batch.dtype == torch.int64 and not batch.is_sparse and bool((batch == _IGNORED_LABEL).any())
    if isinstance(batch, Mapping):
        return any(map(_has_ignored_labels, batch.values()))
    return isinstance(batch, list | tuple) and any(map(_has_ignored_labels, batch))


def _trained_by(optimizer: Any) -> list[torch.Tensor]:
    if not hasattr(optimizer, "param_groups"):
        raise UsageError(f"optimizer= must be one of the job's optimizers, not {type(optimizer).__name__}")
    return [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]


class SlotLoss:
    """The losses that one slot has been given. They add up, and so they must share one weight."""

    def __init__(self) -> None:
        self.begin(None, 0, is_whole_batch=True)
        self._shares: dict[tuple[Any, ...], list[float]] = {}  # of each list of terms, when it was first seen

    def begin(self, batch: Any, records: int, is_whole_batch: bool) -> None:
        """If the slot is a whole update, any loss gives the right gradient."""
        self._batch, self._size, self._is_whole_batch = batch, records, is_whole_batch
        self._terms: list[Term] = []
        self._has_penalty = False
        self.calls = 0
        self.value = 0.0

    @property
    def records(self) -> int:
        """A slot that was given no loss is skipped, and its records do not count."""
        return self._size if self.calls else 0

    @property
    def weight(self) -> Weight:
        if not self._terms:
            return self.records
        return "sum" if self._terms[0].kind is Kind.SUM else self._terms[0].weight

    def backward(self, loss: torch.Tensor, weight: Any = None, optimizer: Any = None) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise UsageError(f"the loss must be a tensor of one number, the mean over the batch, not {given}")
        value = loss.item()
        if weight is not None:
            self._terms.append(_given_term(weight))
        elif not self._is_whole_batch or math.isnan(value):  # NaN may be the mean of no labels.
            terms = find_terms(loss, self._size)
            self._terms += [term for term in terms if term.kind is not Kind.PENALTY]
            self._has_penalty |= any(term.kind is Kind.PENALTY for term in terms)
        if not self._is_whole_batch:
            self._check_terms(optimizer)
        loss.backward(inputs=None if optimizer is None else _trained_by(optimizer))
        self.calls += 1
        self.value += value

    def _check_terms(self, optimizer: Any) -> None:
        kinds = {term.kind for term in self._terms}
        for term in self._terms:
            if term.kind is Kind.OTHER:
                _refuse(f"is not a mean over records (it has {term.description})")
        if Kind.HIDDEN in kinds and _has_ignored_labels(self._batch):
            _refuse(f"is hidden in compiled or custom code, and the batch has labels of {_IGNORED_LABEL}")
        if Kind.SUM in kinds and len(kinds) > 1:
            _refuse("adds a sum over records to a mean")
        if Kind.SUM in kinds and self._has_penalty:
            _refuse("adds a penalty to a sum over records, which would count it once for each slot")
        total = sum(term.weight for term in self._terms)
        if len(self._terms) < 2 or not total:
            return
        # The first term's weight serves for all of them only if they keep their proportions in every slot.
        names = [term.description for term in self._terms]
        shares = [term.weight / total for term in self._terms]
        usual = self._shares.setdefault((id(optimizer), *names), shares)
        if not all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in zip(shares, usual, strict=True)):
            counts = ", ".join(f"{term.description} over {term.weight:g}" for term in self._terms[:4])
            _refuse(f"adds up means whose counts vary apart from slot to slot ({counts})")
