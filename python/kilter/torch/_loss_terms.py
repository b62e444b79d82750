"""Reads from a loss's autograd graph what its terms are, and what each was divided by.

Only the top of the graph is read: the sums, differences and multiples of single numbers, down to the
reductions that made those numbers from the slot's records.
"""

import enum
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

Node = Any  # of autograd, whose classes have no names in Python

_REDUCTION_MEAN, _REDUCTION_SUM = 1, 2  # These are at::Reduction's values.
_MOST_STACKED = 32  # A longer vector is not searched for a stack of losses.
_RESHAPES = {
    "Alias",
    "Clone",
    "Reshape",
    "ReshapeAlias",
    "Squeeze",
    "ToCopy",
    "Unsqueeze",
    "UnsafeView",
    "View",
}
_LINEAR = {"Add", "Sub", "Rsub", "Neg", *_RESHAPES}
_REDUCTIONS = {"Mean", "Sum", "Nansum"}
_NONLINEAR = {
    *("Abs", "Clamp", "ClampMax", "ClampMin", "Exp", "Log", "Log10", "Log1P", "Log2", "Pow", "Reciprocal"),
    *("Relu", "Rsqrt", "Sigmoid", "Softplus", "Sqrt", "Tanh", "Maximum", "Minimum"),
    *("Amax", "Amin", "LinalgVectorNorm", "Logsumexp", "Max", "Median", "Min", "Norm", "Std", "Var"),
}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Where", "MseLoss"}
# A graph with one of these has met the records, though all of the node's inputs may have gradients.
_MEETS_RECORDS = re.compile(
    "Embedding|Index|Gather|Take|MaskedSelect|Expand|Repeat|NllLoss|Convolution|Addmm|^$"
)


class Kind(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    HIDDEN = enum.auto()  # by torch.compile or an autograd.Function
    PENALTY = enum.auto()  # It comes from the weights alone, and so is the same in every slot.
    OTHER = enum.auto()  # It is not a mean over records, and has no weight that can be seen.


class Term(NamedTuple):
    kind: Kind
    description: str
    weight: float = 0.0  # of a mean


class _Divisors(NamedTuple):
    """What lies between a term and the whole loss."""

    counted: float | None = None  # The product of the tensors that it is divided by, such as mask.sum().
    numbers: tuple[float, ...] = ()  # It is divided by these, each of which may be a count or a constant.
    inverses: tuple[float, ...] = ()  # It is multiplied by the inverses of these.


@functools.cache
def _operation_of(name: str) -> str:
    found = re.fullmatch(r"(\w+)Backward\d", name)
    return found[1] if found else ""


def _operation(node: Node) -> str:
    """The node's operation, such as "Mean". It is empty for one that is not PyTorch's own."""
    return _operation_of(type(node).__name__)


def _inputs(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def _shape(node: Node) -> list[int]:
    return list(node._input_metadata[0].shape)


def _is_penalty(top: Node) -> bool:
    """Whether a value comes from the weights alone, and so is the same in every slot."""
    stack, seen = [top], {top}
    while stack:
        node = stack.pop()
        if hasattr(node, "variable"):
            continue
        operation, inputs = _operation(node), _inputs(node)
        if _MEETS_RECORDS.search(operation):
            return False
        if len(inputs) < len(node.next_functions):
            keeps_size = math.prod(_shape(node)) <= math.prod(_shape(inputs[0]))
            if operation not in _ELEMENTWISE or not keeps_size:
                return False
        stack.extend(each for each in inputs if each not in seen)
        seen.update(inputs)
    return True


def _is_python_number(value: Any) -> bool:
    """Autograd saves a number as a tensor, which differs from others only in yielding to any type."""
    if not isinstance(value, torch.Tensor):
        return True
    narrow = {torch.int64: torch.int8, torch.float64: torch.float16}.get(value.dtype)
    return narrow is not None and torch.result_type(value, torch.empty((), dtype=narrow)) == narrow


def _scaled(node: Node, divisors: _Divisors) -> tuple[Node, _Divisors] | None:
    """The operand that a product or quotient merely scales, with the scale noted."""
    left, right = [*(each for each, _ in node.next_functions), None][:2]
    is_quotient = _operation(node) == "Div"
    if left is not None and right is not None:
        if _is_penalty(right):
            return left, divisors
        return (right, divisors) if not is_quotient and _is_penalty(left) else None
    if is_quotient and left is None:
        return None
    saved = node._saved_other if right is None else node._saved_self
    value, operand = abs(float(saved)), left if right is None else right
    if not is_quotient:
        return operand, divisors._replace(inverses=(*divisors.inverses, 1 / value if value else 0))
    if _is_python_number(saved):
        return operand, divisors._replace(numbers=(*divisors.numbers, value))
    return operand, divisors._replace(counted=value * (1 if divisors.counted is None else divisors.counted))


def _mean(description: str, count: float, divisors: _Divisors) -> Term:
    return Term(Kind.MEAN, description, count * (1 if divisors.counted is None else divisors.counted))


def _sum(description: str, counts: set[float], divisors: _Divisors) -> Term:
    """A sum is a mean if it is divided by a tensor, or by one of the `counts` of what it adds up."""
    if divisors.counted is not None:
        return Term(Kind.MEAN, description, divisors.counted)
    for number in sorted(divisors.numbers, reverse=True):
        if number in counts:
            return Term(Kind.MEAN, description, number)
    for inverse in divisors.inverses:
        if inverse > 2 and any(math.isclose(inverse, count, rel_tol=1e-6) for count in counts):
            return Term(Kind.MEAN, description, round(inverse))
    for number in divisors.numbers:
        if number not in (1, 2):
            return Term(Kind.OTHER, f"a sum divided by {number:g}, which may be a count or a constant")
    return Term(Kind.SUM, description)


def _counts(shape: list[int], records: int) -> set[float]:
    size = math.prod(shape)
    return {records, size, *shape[:1], *(size // axis for axis in (*shape[1:2], *shape[-1:]) if axis)} - {
        1
    } | ({1} if records == 1 else set())


def _torch_loss(node: Node, records: int, divisors: _Divisors) -> Term:
    operation, shape = _operation(node), _shape(_inputs(node)[0])
    if operation.startswith("NllLoss"):
        count = float(node._saved_total_weight)
    elif operation.endswith("MarginLoss") and operation != "SoftMarginLoss":
        count = math.prod(shape[:-1])
    else:
        count = node._saved_self.numel()
    if node._saved_reduction == _REDUCTION_MEAN:
        return _mean(operation, count, divisors)
    return _sum(operation, {count, *_counts(shape, records)}, divisors)


def _reduction_of_records(node: Node, records: int) -> Node:
    """In x.mean(0).sum(), it is the mean that reduces the records."""
    shape, inner = list(node._saved_self_sym_sizes), node
    while len(inputs := _inputs(inner)) == 1 and _shape(inner := inputs[0]) == shape:
        if _operation(inner) in ("Mean", "Sum") and hasattr(inner, "_saved_dim"):
            takes_records = 0 in inner._saved_dim and inner._saved_self_sym_sizes[0] == records
            is_ambiguous = records in shape and _operation(node) == "Mean"
            return inner if takes_records and not is_ambiguous else node
    return node


def _reduction(node: Node, records: int, divisors: _Divisors) -> Term:
    if _operation(node) != "Nansum":
        node = _reduction_of_records(node, records)
    shape = _shape(_inputs(node)[0])
    if _operation(node) == "Mean":
        return _mean("Mean", math.prod(shape), divisors)
    term = _sum("Sum", _counts(shape, records), divisors)
    if term.kind is Kind.SUM and all(axis % records for axis in shape):
        return Term(Kind.OTHER, f"a sum over the shape {shape}, where the slot has {records} records")
    return term


def _stacked(node: Node) -> tuple[list[Node], list[Node]]:
    """The losses of a stack that may have been weighed, and the penalties that were added to it."""
    penalties: list[Node] = []
    while _operation(node) in ("Add", "Mul", "Div") and math.prod(_shape(node)) <= _MOST_STACKED:
        operation, inputs = _operation(node), _inputs(node)
        losses = [each for each in inputs if not _is_penalty(each)]
        # A divisor without a gradient may hold counts.
        if len(losses) != 1 or (operation == "Div" and (len(inputs) == 1 or losses[0] is not inputs[0])):
            break
        node = losses[0]
        for penalty in inputs if operation == "Add" else ():
            if penalty is not node:
                while below := _inputs(penalty):  # Its weight stands for it, as it need not be one number.
                    penalty = below[0]
                penalties.append(penalty)
    return _inputs(node) if _operation(node) == "Stack" else [], penalties


def _parts(node: Node, records: int) -> list[Node]:
    """The single numbers that a node adds up, if that is all that it does."""
    operation, inputs = _operation(node), _inputs(node)
    if operation in _LINEAR:
        return inputs
    if operation not in _REDUCTIONS:
        return []
    size = math.prod(_shape(inputs[0]))
    if size == 1 < records and _operation(inputs[0]) in {"Mul", "Div", *_LINEAR, *_REDUCTIONS}:
        return inputs
    if size == records:
        return []
    stacked, penalties = _stacked(inputs[0])
    return [*stacked, *penalties] if size == len(stacked) else []


def _leaves(top: Node, records: int) -> Iterator[tuple[Node, _Divisors]]:
    stack = [(top, _Divisors())]
    while stack:
        node, divisors = stack.pop()
        if parts := _parts(node, records):
            stack.extend((part, divisors) for part in reversed(parts))
        elif _operation(node) in ("Mul", "Div") and (operand := _scaled(node, divisors)):
            stack.append(operand)
        else:
            yield node, divisors


def _term(node: Node, records: int, divisors: _Divisors) -> Term:
    operation = _operation(node)
    if operation in _REDUCTIONS:
        return _reduction(node, records, divisors)
    if getattr(node, "_saved_reduction", None) in (_REDUCTION_MEAN, _REDUCTION_SUM):
        return _torch_loss(node, records, divisors)
    if records > 1 and (operation in _NONLINEAR or operation in ("Mul", "Div")):
        return Term(Kind.OTHER, f"the result of {operation.lower()}, applied to the slot as a whole")
    return Term(Kind.MEAN if operation else Kind.HIDDEN, operation or type(node).__name__, records)


def _may_be_count(inverse: float) -> bool:
    """Whether a factor is 1/n, and lacks the few digits of a constant such as 0.01."""
    is_whole = 2 < inverse < math.inf and math.isclose(inverse, round(inverse), rel_tol=1e-6)
    return is_whole and not math.isclose(1 / inverse, float(f"{1 / inverse:.3g}"), rel_tol=1e-6)


def find_terms(loss: torch.Tensor, records: int) -> list[Term]:
    """The loss's graph must not have been freed yet."""
    leaves = list(_leaves(loss.grad_fn, records)) if loss.grad_fn else []
    if len(leaves) >= records > 2 and sum(records in each.numbers for _, each in leaves) >= records:
        return [Term(Kind.MEAN, "a loop over the records", records)]
    terms = [_term(node, records, divisors) for node, divisors in leaves]
    if len(terms) == 1 and terms[0].kind is Kind.MEAN:  # Any weights give the right mean of a penalty.
        return terms
    # Label smoothing has such a factor too, but on only one of its two sums.
    if terms and all(term.kind is Kind.SUM for term in terms) and not _is_penalty(loss.grad_fn):
        for inverse in filter(_may_be_count, leaves[0][1].inverses):
            if all(inverse in divisors.inverses for _, divisors in leaves):
                return [Term(Kind.OTHER, f"a sum times 1/{inverse:g}, which may be a count or a constant")]
    penalty = Term(Kind.PENALTY, "a penalty")
    return [penalty if _is_penalty(node) else term for term, (node, _) in zip(terms, leaves, strict=True)]
