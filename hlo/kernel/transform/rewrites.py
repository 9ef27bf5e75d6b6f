"""Rewrites of a kernel that change how it can be scheduled, and not what it computes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo.alignment import aligned
from hlo.dtypes import PRED, DType
from hlo.indexing import Var, linearize
from hlo.kernel.analysis.structure import downstream, exponential_of, online_sums, points
from hlo.kernel.ir import AxisOp, Buffer, Compute, Dot, Kernel, Node, Reduce, Split, Store
from hlo.kernel.lower.graph import Graph
from hlo.kernel.lower.reductions import fold, results_of


def cut(kernel: Kernel, axis: Var, sizes: Sequence[int]) -> tuple[Kernel, list[Var]]:
    """Replace an axis by several, major first, whose sizes multiply to its own.

    Any axis op along it must be a simple reduction that waits for no other.
    """
    assert math.prod(sizes) == axis.size
    graph, parts = Graph(), [Var(f"{axis}_{number}", 0, size - 1) for number, size in enumerate(sizes)]
    position = {axis: linearize([part.expr for part in parts], sizes)}
    totals: dict[Node, Node] = {}
    for node in (node for node in kernel.axis_ops if node.axis == axis):
        assert isinstance(node, Reduce) and isinstance(node.combiner, str)
        totals[node] = fold(graph, node.combiner, graph.rebuild(node.operands, position)[0], parts[::-1])
    axes = [new for old in kernel.axes for new in (parts if old == axis else [old])]
    return Kernel.over(axes, graph.rebuild(kernel.stores, position, totals), kernel.split), parts


def without_dots(kernel: Kernel) -> Kernel:
    """The kernel with plain sums of products, for no matrix unit."""
    while dot := next((node for node in kernel.axis_ops if isinstance(node, Dot)), None):
        graph = Graph()
        factors = (graph.convert(side, dot.dtype) for side in graph.rebuild(dot.inputs, {}))
        total = fold(graph, "add", graph.compute("multiply", dot.dtype, *factors), [dot.axis])
        kernel = Kernel.over(kernel.axes, graph.rebuild(kernel.stores, {}, {dot: total}))
    return kernel


def scratch_end(kernel: Kernel) -> int:
    """The first byte of scratch past all that the kernel uses."""
    return max((_end(buffer) for buffer in kernel.buffers if buffer.role == "scratch"), default=0)


def _end(buffer: Buffer) -> int:
    return buffer.number + aligned(buffer.size * buffer.dtype.itemsize)


def through_scratch(
    kernel: Kernel,
    node: Node,
    order: Sequence[Var],
    row_multiple: int = 1,
    dtype: DType | None = None,
    user: Node | None = None,
) -> tuple[Kernel, Kernel]:
    """A kernel that stores the node's values in scratch, perhaps rounded, and one that does the rest from there.

    `order` has the node's axes, major first. Rows are spaced to a multiple of `row_multiple` elements. With
    `user`, only that one reads the copy.
    """
    graph, sizes = Graph(), [axis.size for axis in order]
    sizes[-1] += -sizes[-1] % row_multiple
    buffer = Buffer("scratch", scratch_end(kernel), dtype or node.dtype, math.prod(sizes))
    place = linearize([axis.expr for axis in order], sizes)
    store = graph.make(Store, buffer.dtype, buffer, place, (), graph.convert(node, buffer.dtype), None)
    replacements = {node: graph.convert(graph.load(buffer, place, ()), node.dtype)}
    if user:
        others = [source for source in user.inputs if source is not node]
        replacements = {user: graph.rebuild([user], {}, dict(zip(others, graph.rebuild(others, {}))) | replacements)[0]}
    rest = graph.rebuild(kernel.stores, {}, replacements)
    return Kernel.over(kernel.axes, [store]), Kernel.over(kernel.axes, rest)


def _spill(graph: Graph, value: Node, axes: Sequence[Var], offset: int) -> tuple[Store, Node, int]:
    """A store of the value in scratch at `offset`, the load that reads it back, and the next free offset."""
    buffer = Buffer("scratch", offset, value.dtype, points(axes))
    place = linearize([axis.expr for axis in axes], [axis.size for axis in axes])
    return graph.make(Store, value.dtype, buffer, place, (), value, None), graph.load(buffer, place, ()), _end(buffer)


def first_pass(kernel: Kernel, axis: Var) -> tuple[Kernel, Kernel]:
    """A kernel that stores in scratch the reductions along `axis` that wait for no other, and one for the rest."""
    along = [node for node in kernel.axis_ops if isinstance(node, Reduce) and node.axis == axis]
    graph, later, offset = Graph(), downstream(kernel, along), scratch_end(kernel)
    stores, loads = [], dict[Node, Node]()
    for total in (node for node in along if node not in later):
        axes = [free for free in kernel.axes if free in total.axes]
        store, loads[total], offset = _spill(graph, total, axes, offset)
        stores.append(store)
    return Kernel.over(kernel.axes, stores), Kernel.over(kernel.axes, graph.rebuild(kernel.stores, {}, loads))


def split(kernel: Kernel, axis: Var, length: int) -> tuple[Kernel, Kernel, int]:
    """A kernel that reduces runs of `length` along a splittable axis into scratch, one that combines those partial
    results and does the rest, and the bytes of scratch."""
    earlier = max((other.text for other in kernel.axes if other.text.startswith("part")), key=len, default=None)
    name = f"{earlier}_again" if earlier else "part"
    graph, part = Graph(), Var(name, 0, -(-axis.size // length) - 1)
    along = [axis_op for axis_op in kernel.axis_ops if axis_op.axis == axis]
    later = downstream(kernel, along)
    first = [store for store in kernel.stores if store not in later]
    partials: dict[Node, list[Node]] = {}
    offset = scratch_end(kernel)
    for axis_op in along:
        axes = [part, *(free for free in kernel.axes if free in axis_op.axes)]
        for value in results_of(graph, axis_op) if isinstance(axis_op, Reduce) else (axis_op,):
            store, load, offset = _spill(graph, value, axes, offset)
            first.append(store)
            partials.setdefault(axis_op, []).append(load)
    totals: dict[Node, Node] = {}
    online = online_sums(kernel)
    for axis_op in along:
        values = partials[axis_op]
        if row_max := online.get(axis_op):
            values = [
                _rescaled(graph, exponential_of(kernel, row_max), values[0], partials[row_max][0], totals[row_max])
            ]
        totals[axis_op] = _combined(graph, axis_op, values, part)
    second = graph.rebuild([store for store in kernel.stores if store in later], {}, totals)
    return (
        Kernel.over((part, *kernel.axes), first, Split(axis, part, length)),
        Kernel.over((part, *kernel.axes), second),
        offset,
    )


def _combined(graph: Graph, axis_op: AxisOp, partials: Sequence[Node], part: Var) -> Node:
    if isinstance(axis_op, Dot):
        return fold(graph, "add", partials[0], [part])
    assert isinstance(axis_op, Reduce)
    return graph.make(Reduce, axis_op.dtype, part, tuple(partials), axis_op.identities, axis_op.combiner)


def _rescaled(graph: Graph, weight: Node | None, total: Node, own_row_max: Node, row_max: Node) -> Node:
    """A run's sum, relative to the overall maximum. A run of nothing but -inf adds nothing, unless all runs are so."""
    assert isinstance(weight, Compute)
    dtype = row_max.dtype
    is_row_max = graph.compute("compare", PRED, own_row_max, row_max, direction="EQ")
    drop = graph.compute(
        "select", dtype, is_row_max, graph.constant(0, dtype), graph.compute("subtract", dtype, own_row_max, row_max)
    )
    scale = graph.compute(weight.opcode, dtype, drop)
    is_empty = graph.compute("compare", PRED, scale, graph.constant(0, dtype), direction="EQ")
    scaled = graph.compute("multiply", total.dtype, total, graph.convert(scale, total.dtype))
    return graph.compute("select", total.dtype, is_empty, graph.constant(0, total.dtype), scaled)
