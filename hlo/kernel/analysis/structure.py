"""Facts about a kernel: which axes are parallel or can be split, which sums run online, and how it walks memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hlo.indexing import Var
from hlo.kernel.ir import AxisOp, Compute, Constant, Dot, Kernel, Node, Reduce, Store, once_per_kernel

LEAST_REDUCED_RUN = 32  # of a product's rows or columns, for a tile to run along
_FEW_ROWS = 128
_MOST_REPEATS = 16
_SHORT_LOOP = 16384  # elements


@dataclass(frozen=True)
class Structure:
    parallel: tuple[Var, ...]  # CTAs may share these out
    sequential: tuple[Var, ...]  # one CTA covers each of these, in a loop or at once
    resident: tuple[Var, ...]  # sequential axes that a loop cannot serve, or only by repeating other loops
    splittable: tuple[Var, ...]  # sequential axes that `transform.split` can make parallel


def points(axes: Iterable[Var]) -> int:
    return math.prod([axis.size for axis in axes])


def work(axis_op: AxisOp) -> int:
    return points(axis_op.axes | {axis_op.axis})


@once_per_kernel
def analyse(kernel: Kernel) -> Structure:
    """An axis is parallel unless it is reduced, or the largest axis op would be repeated along it to little gain."""
    axis_ops = kernel.axis_ops
    if not axis_ops:
        return Structure(kernel.axes, (), (), ())
    bound = {axis_op.axis for axis_op in axis_ops}
    main = max(axis_ops, key=lambda axis_op: (isinstance(axis_op, Dot), work(axis_op)))
    parallel = tuple(axis for axis in kernel.axes if axis not in bound and axis in main.axes)
    if main.keeps_axis and points(parallel) < _FEW_ROWS and mostly_stores(kernel):  # as in a scan of a broadcast
        parallel = tuple(axis for axis in kernel.axes if axis not in bound)
    sequential = tuple(axis for axis in kernel.axes if axis not in parallel)
    crossings = {(axis_op.axis, free) for axis_op in axis_ops for free in axis_op.axes}
    resident = {axis_op.axis for axis_op in axis_ops if axis_op.keeps_axis}
    numbers = {axis: number for number, axis in enumerate(sequential)}
    for a, b in crossings:
        if (b, a) in crossings and numbers.get(a, -1) > numbers.get(b, len(numbers)):
            resident.add(min(a, b, key=lambda axis: axis.size))
    candidates = [] if kernel.split else [axis for axis in sequential if axis in bound and axis not in resident]
    splittable = tuple(axis for axis in candidates if _can_split(kernel, axis))
    return Structure(parallel, sequential, tuple(axis for axis in sequential if axis in resident), splittable)


def crowds_ctas(form: Kernel, kernel: Kernel) -> bool:
    """Whether this form of the kernel gives a CTA far more to do than the kernel itself.

    Another axis op may have become the largest, whose CTAs each repeat a long one. Or no axis may be left to share out.
    """

    def total(each: Kernel) -> int:
        parallel = analyse(each).parallel
        return sum(work(node) * points(axis for axis in parallel if axis not in node.axes) for node in each.axis_ops)

    before, after = (bool(analyse(each).parallel + analyse(each).splittable) for each in (kernel, form))
    return (before and not after) or total(form) > _MOST_REPEATS * total(kernel)


def outer_sum(main: AxisOp, structure: Structure) -> Var | None:
    """The longest axis along which the results of `main` are reduced in turn, if a split can share it out."""
    return max((axis for axis in structure.splittable if axis in main.axes), key=lambda axis: axis.size, default=None)


def mostly_stores(kernel: Kernel) -> bool:
    """Whether it writes far more than it reduces. A schedule follows the reductions, and would leave that to few."""
    return max(points(store.axes) for store in kernel.stores) > 16 * max(map(work, kernel.axis_ops))


def own_axes(kernel: Kernel, dot: Dot) -> tuple[Var, Var]:
    """The axis of each side that its tile runs along. One that is reduced later would otherwise take a loop."""
    reduced = {node.axis for node in kernel.axis_ops if node.axis.size >= LEAST_REDUCED_RUN}
    left, right = (
        [a for a in kernel.axes if a in x.axes and a not in y.axes] for x, y in (dot.inputs, dot.inputs[::-1])
    )
    rows, columns = (max(axes, key=lambda axis: (axis in reduced, axis.size)) for axes in (left, right))
    return rows, columns


def separable_axes(kernel: Kernel) -> list[Var]:
    """The parallel axes along which CTAs would repeat only a small part of the axis ops' work."""
    heaviest = max(map(work, kernel.axis_ops), default=0)
    return [
        axis
        for axis in analyse(kernel).parallel
        if 16 * sum(work(axis_op) for axis_op in kernel.axis_ops if axis not in axis_op.axes) <= heaviest
    ]


def downstream(kernel: Kernel, sources: Iterable[Node]) -> set[Node]:
    """The nodes that read one of `sources`, however indirectly."""
    sources, found = set(sources), set[Node]()
    for node in kernel.nodes:
        if not (found.isdisjoint(node.inputs) and sources.isdisjoint(node.inputs)):
            found.add(node)
    return found


def shares_out_all(kernel: Kernel, axis: Var) -> bool:
    """Whether a split along the axis leaves no other long loop, which every run would repeat in full."""
    later = downstream(kernel, (node for node in kernel.axis_ops if node.axis == axis))
    spaces = [node.axes | {node.axis} for node in kernel.axis_ops if node not in later]
    spaces += [store.axes for store in kernel.stores if store not in later]
    return all(axis in space or points(space.difference(analyse(kernel).parallel)) <= _SHORT_LOOP for space in spaces)


def is_simple_along(kernel: Kernel, axis: Var) -> bool:
    """Whether its reductions each have one plain combiner, and wait for no other along it."""
    along = [node for node in kernel.axis_ops if node.axis == axis]
    later = downstream(kernel, along)
    return all(isinstance(node, Reduce) and isinstance(node.combiner, str) and node not in later for node in along)


def _can_split(kernel: Kernel, axis: Var) -> bool:
    """Whether nothing goes back along the axis once it has been reduced."""
    along = [axis_op for axis_op in kernel.axis_ops if axis_op.axis == axis]
    if not all(isinstance(axis_op, (Reduce, Dot)) for axis_op in along):
        return False
    online = online_sums(kernel)
    for source in along:
        for node in downstream(kernel, [source]):
            returns = (node in along and online.get(node) is not source) or (
                isinstance(node, Store) and axis in node.axes
            )
            if returns:
                return False
    return True


@once_per_kernel
def online_sums(kernel: Kernel) -> dict[Node, Reduce]:
    """The sums of `exp(x - max(x)) * w`, each with its maximum.

    Such a sum can share a loop with the maximum, if it is rescaled whenever the running maximum grows.
    """
    sums: dict[Node, Reduce] = {}
    for row_max in kernel.axis_ops:
        if not (isinstance(row_max, Reduce) and row_max.combiner == "maximum" and row_max.dtype.is_float):
            continue
        weight = exponential_of(kernel, row_max)
        if weight is None:
            continue
        tainted, linear = downstream(kernel, [row_max]) | {row_max}, {weight}
        for node in kernel.nodes:
            if node in tainted and _is_linear(node, linear, tainted):
                if isinstance(node, AxisOp):
                    sums |= {node: row_max} if node.axis == row_max.axis and row_max.axes <= node.axes else {}
                else:
                    linear.add(node)
    return sums


def exponential_of(kernel: Kernel, row_max: Reduce) -> Node | None:
    """The node `exp(x - row_max)` or `exp2(x - row_max)`, where `row_max` is the maximum of `x`."""
    for node in kernel.nodes:
        if isinstance(node, Compute) and node.opcode in ("exponential", "exp2"):
            (shifted,) = node.operands
            if isinstance(shifted, Compute) and (shifted.opcode, shifted.operands) == (
                "subtract",
                (*row_max.operands, row_max),
            ):
                return node
    return None


def _is_linear(node: Node, linear: set[Node], tainted: set[Node]) -> bool:
    """Whether scaling the `linear` nodes scales this one."""
    if isinstance(node, Dot) or (isinstance(node, Compute) and node.opcode == "multiply"):
        a, b = node.inputs
        return (a in linear and b not in tainted) or (b in linear and a not in tainted)
    if isinstance(node, Reduce):
        return node.combiner == "add" and node.operands[0] in linear
    if not isinstance(node, Compute) or not node.dtype.is_float:
        return False
    first, *others = node.operands
    if node.opcode == "select":
        return first not in tainted and all(
            side in linear or (isinstance(side, Constant) and side.value == 0) for side in others
        )
    return node.opcode in ("convert", "negate", "divide") and first in linear and tainted.isdisjoint(others)
