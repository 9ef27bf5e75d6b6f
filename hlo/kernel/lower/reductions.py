"""Lowering of reduce and reduce-window."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Sequence

import numpy as np
from ml_dtypes import iinfo

from hlo.attributes import WindowDim
from hlo.dtypes import PRED, DType
from hlo.indexing import Expr, Index, Var, constant, delinearize
from hlo.ir import Computation, Instruction
from hlo.kernel.ir import Compute, Function, Guard, IndexValue, Node, Pick, Reduce, Results, Scan, Sort, axes_of
from hlo.kernel.lower.arithmetic import call, function_of
from hlo.kernel.lower.graph import Graph, tighten
from hlo.kernel.lower.region import Lowering, Request, Rule, Steps
from hlo.kernel.lower.views import unpadded

_ON_PRED = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_SIMPLE = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})
_UNROLLED_WINDOW = 32  # pooling windows become plain elementwise code


def combiner_opcode(computation: Computation) -> str | None:
    """The opcode, if the computation is one associative op of its two parameters."""
    return computation.root.opcode if simple_combiner(computation) else None


def simple_combiner(computation: Computation) -> str | None:
    """As `combiner_opcode`, but with an op on `pred` named as the logic that it is."""
    simple = _simple_combiners(computation)
    return simple[0] if simple and computation.root.opcode != "tuple" else None


def _simple_combiners(computation: Computation) -> list[str] | None:
    """The ops' names, if each result is one associative op of its own two parameters."""
    results = computation.results
    pairs = [set(computation.parameters[number :: len(results)]) for number in range(len(results))]
    if all(op.opcode in _SIMPLE and len(pair) == 2 and set(op.operands) == pair for op, pair in zip(results, pairs)):
        return [_ON_PRED.get(op.opcode, op.opcode) if op.dtype is PRED else op.opcode for op in results]
    return None


def identity(graph: Graph, combiner: str, dtype: DType) -> Node:
    return graph.constant(identity_value(combiner, dtype), dtype)


def identity_value(combiner: str, dtype: DType) -> float:
    if combiner in ("maximum", "minimum"):
        lowest, highest = (-np.inf, np.inf) if dtype.is_float else (iinfo(dtype.numpy).min, iinfo(dtype.numpy).max)
        return lowest if combiner == "maximum" else highest
    return {"multiply": 1, "and": -1}.get(combiner, 0)


def inner_index(lowering: Lowering, op: Instruction, index: Index, guard: Guard, dims: Sequence[int]) -> Index:
    """An index that runs over the dimensions that `op` reduces, when its result is wanted at `index`."""
    placed = lowering.inner.get(op)
    if placed is not None and lowering.homes[op] == index and axes_of(placed).isdisjoint(axes_of(guard)):
        return placed
    return delinearize(lowering.spare_axis(math.prod(dims), index + guard, bound=True), dims)


def axes_along(lowering: Lowering, inner: Index) -> list[Var]:
    """The axes of an inner index, from minor to major."""
    used = axes_of(inner)
    return [axis for axis in reversed(lowering.axes) if axis in used]


def fold(graph: Graph, combiner: str, value: Node, axes: Sequence[Var]) -> Node:
    for axis in axes:
        value = graph.make(Reduce, value.dtype, axis, (value,), (identity(graph, combiner, value.dtype),), combiner)
    return value


def reduced_operand_index(op: Instruction, index: Index, inner: Index) -> Index:
    kept, reduced, dims = iter(index), iter(inner), op.attributes["dimensions"]
    return tuple(next(reduced if dim in dims else kept) for dim in range(op.operands[0].shape.rank))


def reduced_dims(op: Instruction) -> list[int]:
    return [op.operands[0].dims[dim] for dim in sorted(op.attributes["dimensions"])]


def window_source(
    index: Sequence[Expr], offset: Sequence[Expr], window: Sequence[WindowDim], sizes: Sequence[int]
) -> tuple[Index, Guard]:
    """The input element at one offset of the window for output position `index`, and where there is one."""
    sources = [
        unpadded(at * dim.stride + within * dim.window_dilation, size, dim.pad_low, dim.base_dilation)
        for at, within, dim, size in zip(index, offset, window, sizes, strict=True)
    ]
    return tuple(source for source, _ in sources), tuple(expr for _, inside in sources for expr in inside)


def _in_position_order(graph: Graph, function: Function, position: int) -> Function:
    """The same combiner, given the operand with the lower position first. JAX's argmax needs that for two NaNs."""
    count = len(function.results)
    left, right = function.parameters[:count], function.parameters[count:]
    ordered = graph.compute("compare", PRED, left[position], right[position], direction="LE")
    swapped = {
        own: graph.compute("select", own.dtype, ordered, own, other) for own, other in zip(left + right, right + left)
    }
    return Function(function.parameters, tuple(graph.rebuild(function.results, {}, swapped)))


def _is_position(node: Node) -> bool:
    converted = isinstance(node, Compute) and node.opcode == "convert"
    return node.dtype.is_integer and isinstance(node.inputs[0] if converted else node, IndexValue)


def combine(
    graph: Graph, op: Instruction, values: Sequence[Node], initials: Sequence[Node], axes: Sequence[Var]
) -> Node:
    computation = op.attributes["to_apply"]
    if combiners := _simple_combiners(computation):
        totals = []
        for simple, value, initial in zip(combiners, values, initials):
            total, start = fold(graph, simple, graph.widen(value), axes), graph.widen(initial)
            if start is not identity(graph, simple, total.dtype) or (not axes and simple == "add"):
                total = graph.compute(simple, total.dtype, total, start)
            totals.append(graph.convert(total, initial.dtype))
        return together(graph, op, totals)
    if not axes:
        return together(graph, op, call(graph, computation, [*initials, *values]))
    function = function_of(graph, computation)
    if len(values) > 1 and (positions := [number for number, value in enumerate(values) if _is_position(value)]):
        function = _in_position_order(graph, function, positions[0])
    for axis in axes:
        reduce = graph.make(Reduce, values[0].dtype, axis, tuple(values), tuple(initials), function)
        values = results_of(graph, reduce)
    return together(graph, op, values)


def results_of(graph: Graph, node: Reduce | Scan | Sort) -> tuple[Node, ...]:
    if len(node.operands) == 1:
        return (node,)
    return tuple(graph.make(Pick, operand.dtype, node, number) for number, operand in enumerate(node.operands))


def together(graph: Graph, op: Instruction, values: Sequence[Node]) -> Node:
    return graph.make(Results, op.dtype, tuple(values)) if op.shape.is_tuple else values[0]


def initial_values(op: Instruction) -> Generator[Request, Node, list[Node]]:
    initials = []
    for operand in op.operands[len(op.operands) // 2 :]:
        initials.append((yield Request(operand, (), ())))
    return initials


def _reduce(lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
    initials = yield from initial_values(op)
    inner = inner_index(lowering, op, index, guard, reduced_dims(op))
    values = []
    for operand in op.operands[: len(initials)]:
        values.append((yield Request(operand, reduced_operand_index(op, index, inner), guard)))
    return combine(lowering.graph, op, values, initials, axes_along(lowering, inner))


def _reduce_window(lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
    """Padding and holes add nothing, as in XLA."""
    graph, window, computation = lowering.graph, op.attributes.get("window", ()), op.attributes["to_apply"]
    initials = yield from initial_values(op)
    simple, sizes = simple_combiner(computation), [dim.size for dim in window]

    def elements(offset: Index) -> Generator[Request, Node, tuple[list[Node], Guard]]:
        source, inside = window_source(index, offset, window, op.operands[0].dims)
        inside, values = tighten(inside), []
        for operand in op.operands[: len(initials)]:
            values.append((yield Request(operand, source, tighten(guard + inside))))
        return values, inside

    if math.prod(sizes) > _UNROLLED_WINDOW:
        inner = inner_index(lowering, op, index, guard, sizes)
        values, inside = yield from elements(inner)
        fills = [identity(graph, simple, graph.widen(values[0]).dtype)] if simple else initials
        values = [graph.where(inside, graph.convert(value, fill.dtype), fill) for value, fill in zip(values, fills)]
        return combine(graph, op, values, initials, axes_along(lowering, inner))
    totals = [graph.widen(initials[0])] if simple else initials
    for offset in itertools.product(*map(range, sizes)):
        values, inside = yield from elements(tuple(map(constant, offset)))
        if simple:
            combined: Sequence[Node] = [graph.compute(simple, totals[0].dtype, totals[0], graph.widen(values[0]))]
        else:
            combined = call(graph, computation, [*totals, *values])
        totals = [graph.where(inside, new, old) for new, old in zip(combined, totals)]
    return together(graph, op, [graph.convert(total, start.dtype) for total, start in zip(totals, initials)])


RULES: dict[str, Rule] = {"reduce": _reduce, "reduce-window": _reduce_window}
