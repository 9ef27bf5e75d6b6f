"""Reductions that need not look at every element."""

import math

from hlo import dtypes
from hlo.builder import Builder
from hlo.ir import Instruction
from hlo.kernel.lower.reductions import combiner_opcode
from hlo.passes.simplify.match import as_broadcast, is_positive_zero, spread
from hlo.passes.simplify.rewriter import RuleSet

RULES = RuleSet()

_IDEMPOTENT = ("maximum", "minimum", "and", "or")


def _opcode(reduce: Instruction) -> str | None:
    return None if reduce.shape.is_tuple else combiner_opcode(reduce.attributes["to_apply"])


def is_plain_sum(x: Instruction) -> bool:
    """Whether `x` is a reduction that adds up from 0."""
    return x.opcode == "reduce" and _opcode(x) == "add" and is_positive_zero(x.operands[1])


def _reduce_like(root: Instruction, build: Builder, x: Instruction, dimensions: list[int]) -> Instruction:
    return build.op("reduce", x, root.operands[1], dimensions=tuple(dimensions), to_apply=root.attributes["to_apply"])


@RULES.rounding("reduce")
def sum_of_one_element(root: Instruction, build: Builder) -> Instruction | None:
    """A sum over dimensions of size 1 -> reshape."""
    x = root.operands[0]
    return build.reshape(x, root.dims) if x.shape.size == root.shape.size and is_plain_sum(root) else None


@RULES.exact("reduce")
def reduce_of_one_element(root: Instruction, build: Builder) -> Instruction | None:
    """A reduction over dimensions of size 1 -> its op on the element and the initial value."""
    x = root.operands[0]
    opcode = _opcode(root)
    if opcode is None or x.shape.size != root.shape.size:
        return None
    return build.op(opcode, build.reshape(x, root.dims), spread(build, root.operands[1], root.dims, ()))


@RULES.rounding("reduce")
def total_of_rearranged(root: Instruction, build: Builder) -> Instruction | None:
    """A reduction to a scalar does not mind how its elements are arranged."""
    x = root.operands[0]
    if root.dims or x.opcode not in ("reshape", "transpose", "reverse") or _opcode(root) is None:
        return None
    return _reduce_like(root, build, x.operands[0], list(range(x.operands[0].shape.rank)))


def _reduce_source(root: Instruction, build: Builder, source: Instruction, dimensions: tuple[int, ...]) -> Instruction:
    """The reduction of a broadcast's source, broadcast to the shape of `root`."""
    reduced = root.attributes["dimensions"]
    kept = [d for d in range(root.operands[0].shape.rank) if d not in reduced]
    small = _reduce_like(root, build, source, [n for n, d in enumerate(dimensions) if d in reduced])
    return spread(build, small, root.dims, [kept.index(d) for d in dimensions if d not in reduced])


def _repeats(root: Instruction, dimensions: tuple[int, ...]) -> int:
    """How many times a reduction meets each element of the source of the broadcast that it reads."""
    return math.prod(root.operands[0].dims[d] for d in root.attributes["dimensions"] if d not in dimensions)


@RULES.exact("reduce")
def reduce_of_broadcast(root: Instruction, build: Builder) -> Instruction | None:
    """reduce(broadcast(x)) -> broadcast(reduce(x)), unless the repeats count, as they do in a sum."""
    view = as_broadcast(root.operands[0])
    if view is None or root.shape.is_tuple:
        return None
    repeats = _repeats(root, view.dimensions)
    if repeats == 1 or (repeats and _opcode(root) in _IDEMPOTENT):
        return _reduce_source(root, build, *view)
    return None


@RULES.rounding("reduce")
def sum_of_repeats(root: Instruction, build: Builder) -> Instruction | None:
    """sum(broadcast(x)) -> sum(x) * n"""
    view = as_broadcast(root.operands[0])
    if view is None or not is_plain_sum(root) or root.dtype not in (dtypes.S32, dtypes.S64, dtypes.F32, dtypes.F64):
        return None  # a narrower float would round n itself
    repeats = _repeats(root, view.dimensions)
    if not repeats:
        return None
    return build.op("multiply", _reduce_source(root, build, *view), build.splat_like(root, repeats))


@RULES.exact("reduce")
def sum_of_negation(root: Instruction, build: Builder) -> Instruction | None:
    """sum(-x) -> 0 - sum(x), which is never -0.0 either."""
    x = root.operands[0]
    if x.opcode != "negate" or not is_plain_sum(root):
        return None
    total = _reduce_like(root, build, x.operands[0], root.attributes["dimensions"])
    return build.op("subtract", build.splat_like(root, 0), total)
