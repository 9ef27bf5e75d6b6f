"""Scans and sorts: the kernel nodes that have a value at each position of their axis, and their forms in core HLO."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import NamedTuple

from hlo import marks
from hlo.attributes import WindowDim
from hlo.dtypes import S32, S64
from hlo.indexing import Index, Var
from hlo.ir import Instruction
from hlo.kernel.ir import Function, Guard, Node, Refusal, Scan, Sort, axes_of
from hlo.kernel.lower import reductions
from hlo.kernel.lower.arithmetic import function_of
from hlo.kernel.lower.reductions import identity, results_of, simple_combiner, together
from hlo.kernel.lower.region import Lowering, Request, Rule, Steps

_LONGEST_UNROLLED_SCAN = 8  # as plain elementwise code, which fuses with anything and adds in order


class Cumulative(NamedTuple):
    dimension: int
    reverse: bool

    def window(self, dims: tuple[int, ...]) -> tuple[WindowDim, ...]:
        size = dims[self.dimension]
        along = WindowDim(size, pad_high=size - 1) if self.reverse else WindowDim(size, pad_low=size - 1)
        return tuple(along if dimension == self.dimension else WindowDim(1) for dimension in range(len(dims)))


def as_cumulative(instruction: Instruction) -> Cumulative | None:
    """The scan that a `reduce-window` is, if its windows are the prefixes or suffixes of a long dimension."""
    if instruction.opcode != "reduce-window":
        return None
    window, dims = instruction.attributes.get("window", ()), instruction.operands[0].dims
    dimension = next((dimension for dimension, dim in enumerate(window) if dim.size > _LONGEST_UNROLLED_SCAN), None)
    if dimension is None:
        return None
    scan = Cumulative(dimension, reverse=window[dimension].pad_high > 0)
    return scan if scan.window(dims) == tuple(window) else None


def ordered_dimension(instruction: Instruction) -> int | None:
    """The dimension that an instruction sorts or scans, if it does."""
    if instruction.opcode == "sort":
        return int(instruction.attributes["dimensions"][0])
    scan = as_cumulative(instruction)
    return scan.dimension if scan else None


def _rows(
    lowering: Lowering, op: Instruction, operands: Sequence[Instruction], index: Index, guard: Guard
) -> Generator[Request, Node, tuple[Var, tuple[Node, ...]]]:
    """The axis that runs along each row, and the operands' values."""
    dimension = ordered_dimension(op)
    assert dimension is not None
    axis = next((axis for axis in lowering.axes if axis.expr == index[dimension]), None)
    across = axes_of((*index[:dimension], *index[dimension + 1 :], *guard))
    if axis is None or axis in across or axis.size != operands[0].dims[dimension]:
        raise Refusal(f"it would not read whole rows of {op.describe()}, each in order")
    values = []
    for operand in operands:
        values.append((yield Request(operand, index, guard)))
    return axis, tuple(values)


def _sort(lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
    graph, comparator = lowering.graph, op.attributes["to_apply"]
    if op.operands[0].dims[op.attributes["dimensions"][0]] == 1:  # such a row has no axis, and is in order
        unmoved = []
        for operand in op.operands:
            unmoved.append((yield Request(operand, index, guard)))
        return together(graph, op, unmoved)
    axis, values = yield from _rows(lowering, op, op.operands, index, guard)
    root, precedes = comparator.root, None
    ascends = root.attributes.get("direction") == "LT" and list(root.operands) == comparator.parameters
    if not (ascends and op.dtype in (S32, S64)):
        function = function_of(graph, comparator)
        precedes = Function((*function.parameters[::2], *function.parameters[1::2]), function.results)
    bitonic = marks.BITONIC.is_on(op)
    return together(graph, op, results_of(graph, graph.make(Sort, values[0].dtype, axis, values, precedes, bitonic)))


def _reduce_window(lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
    along, graph, computation = as_cumulative(op), lowering.graph, op.attributes["to_apply"]
    if along is None:
        return (yield from reductions.RULES["reduce-window"](lowering, op, index, guard))
    initials = yield from reductions.initial_values(op)
    axis, values = yield from _rows(lowering, op, op.operands[: len(initials)], index, guard)
    if simple := simple_combiner(computation):
        value, start = graph.widen(values[0]), graph.widen(initials[0])
        neutral = identity(graph, simple, value.dtype)
        total: Node = graph.make(Scan, value.dtype, axis, (value,), (neutral,), simple, along.reverse)
        if start is not neutral or (simple == "add" and value.dtype.is_float):  # 0 + -0 is 0
            total = graph.compute(simple, total.dtype, total, start)
        return graph.convert(total, op.dtype)
    combiner = function_of(graph, computation)
    scan = graph.make(Scan, values[0].dtype, axis, values, tuple(initials), combiner, along.reverse)
    return together(graph, op, results_of(graph, scan))


RULES: dict[str, Rule] = {"sort": _sort, "reduce-window": _reduce_window}
