"""The sums that must be computed only once, as their values meet one of themselves.

Each kernel adds up in its own order. If `d` were computed twice, `d == d.min()` might hold nowhere, and `d - d.min()`
might be negative.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import reduce
from operator import or_

from hlo.ir import Instruction
from hlo.kernel.lower.reductions import simple_combiner
from hlo.kernel.lower.views import STATIC_VIEWS
from hlo.ops import ELEMENTWISE

_REDUCTIONS = ("reduce", "reduce-window")
_PASSED_ON = ELEMENTWISE | STATIC_VIEWS | {"pad", "concatenate", "get-tuple-element"}
_INDEXED = frozenset({"gather", "dynamic-slice"})


def _is_sum(op: Instruction) -> bool:
    if op.opcode in _REDUCTIONS and simple_combiner(op.attributes["to_apply"]) in ("add", "multiply"):
        return op.dtype.is_float
    return op.opcode in ("dot", "convolution") and op.dtype.is_float


def _is_extremum(op: Instruction) -> bool:
    """Whether it may choose among its operands' elements, as a maximum or a sort does."""
    if op.opcode in (*_REDUCTIONS, "scatter"):
        return simple_combiner(op.attributes["to_apply"]) in ("maximum", "minimum", None)
    return op.opcode == "sort"


def tied_sums(order: Iterable[Instruction]) -> set[Instruction]:
    """`order` has operands first. An exponential shrugs off a last bit, so a softmax ties nothing."""
    sums: list[Instruction] = []
    # For each value, as bits: the sums that reach it one element at a time, by way of an extremum, and by an index.
    direct, chosen, picked = (dict[Instruction, int]() for _ in range(3))
    tied = 0
    for op in order:
        own, by_extremum, by_index = (
            reduce(or_, (bits.get(x, 0) for x in op.operands), 0) for bits in (direct, chosen, picked)
        )
        if _is_sum(op):
            direct[op] = 1 << len(sums)
            sums.append(op)
        elif op.opcode in _PASSED_ON:
            direct[op], chosen[op], picked[op] = own, by_extremum, by_index
        elif op.opcode in _INDEXED:
            direct[op], chosen[op], picked[op] = own, by_extremum, by_index | direct.get(op.operands[0], 0)
        elif _is_extremum(op):
            chosen[op] = own | by_extremum
        is_difference = op.opcode == "subtract" and any(user.opcode != "exponential" for user in op.users)
        if op.opcode == "compare" or is_difference:
            for one, other in (op.operands, op.operands[::-1]):
                taken = chosen.get(other, 0) | (0 if is_difference else picked.get(other, 0))
                tied |= direct.get(one, 0) & taken if one is not other else 0
    return {op for number, op in enumerate(sums) if tied >> number & 1}


def reads_at_several_indices(members: Collection[Instruction], tied: set[Instruction]) -> bool:
    """Whether one kernel would compute a tied sum anew for each window or index. `members` have operands first."""
    reached = tied.intersection(members)
    for op in members if reached else ():
        if not reached.isdisjoint(op.operands):
            is_indexed = op.opcode in _INDEXED and op.operands[0] in reached
            if is_indexed or (op.opcode == "reduce-window" and _is_extremum(op)):
                return True
            reached |= {op} if op.opcode in _PASSED_ON else set()
    return False
