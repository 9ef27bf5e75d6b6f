"""Facts about a kernel: which axes are parallel or can be split, which sums run online, and how it walks memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hlo.indexing import Var
from hlo.kernel.ir import Collective, Compute, Constant, Dot, Kernel, Node, Reduce, Store


@dataclass(frozen=True)
class Structure:
    parallel: tuple[Var, ...]  # programs may share these out
    sequential: tuple[Var, ...]  # one program covers each of these, in a loop or at once
    resident: tuple[Var, ...]  # sequential axes that a loop cannot serve, or only by repeating other loops
    splittable: tuple[Var, ...]  # sequential axes that `transform.split` can make parallel


def points(axes: Iterable[Var]) -> int:
    return math.prod(axis.size for axis in axes)


def work(collective: Collective) -> int:
    return points(collective.axes | {collective.axis})


def analyse(kernel: Kernel) -> Structure:
    """An axis is parallel unless it is reduced, or the largest collective would be repeated along it."""
    collectives = kernel.collectives
    if not collectives:
        return Structure(kernel.axes, (), (), ())
    bound = {collective.axis for collective in collectives}
    main = max(collectives, key=lambda collective: (isinstance(collective, Dot), work(collective)))
    parallel = tuple(axis for axis in kernel.axes if axis not in bound and axis in main.axes)
    sequential = tuple(axis for axis in kernel.axes if axis not in parallel)
    crossings = {(collective.axis, free) for collective in collectives for free in collective.axes}
    resident = {collective.axis for collective in collectives if collective.keeps_axis}
    for number, a in enumerate(sequential):
        for b in sequential[:number]:
            if (a, b) in crossings and (b, a) in crossings:
                resident.add(min(a, b, key=lambda axis: axis.size))
    candidates = [] if kernel.split else [axis for axis in sequential if axis in bound and axis not in resident]
    splittable = tuple(axis for axis in candidates if _can_split(kernel, axis))
    return Structure(parallel, sequential, tuple(axis for axis in sequential if axis in resident), splittable)


def outer_sum(main: Collective, structure: Structure) -> Var | None:
    """The longest axis along which the results of `main` are reduced in turn, if a split can share it out."""
    return max((axis for axis in structure.splittable if axis in main.axes), key=lambda axis: axis.size, default=None)


def mostly_stores(kernel: Kernel) -> bool:
    """Whether it writes far more than it reduces. A schedule follows the reductions, and would leave that to few."""
    return max(points(store.axes) for store in kernel.stores) > 16 * max(map(work, kernel.collectives))


def own_axes(kernel: Kernel, dot: Dot) -> tuple[Var, Var]:
    """The axis of each side that its tile runs along."""
    left, right = (
        [a for a in kernel.axes if a in x.axes and a not in y.axes] for x, y in (dot.inputs, dot.inputs[::-1])
    )
    return max(left, key=lambda axis: axis.size), max(right, key=lambda axis: axis.size)


def separable_axes(kernel: Kernel) -> list[Var]:
    """The parallel axes along which programs would repeat only a small part of the collectives' work."""
    heaviest = max(map(work, kernel.collectives), default=0)
    return [
        axis
        for axis in analyse(kernel).parallel
        if 16 * sum(work(collective) for collective in kernel.collectives if axis not in collective.axes) <= heaviest
    ]


def downstream(kernel: Kernel, sources: Iterable[Node]) -> set[Node]:
    """The nodes that read one of `sources`, however indirectly."""
    sources, found = set(sources), set[Node]()
    for node in kernel.nodes:
        if any(source in found or source in sources for source in node.inputs):
            found.add(node)
    return found


def is_simple_along(kernel: Kernel, axis: Var) -> bool:
    """Whether its reductions each have one plain combiner, and wait for no other along it."""
    along = [node for node in kernel.collectives if node.axis == axis]
    later = downstream(kernel, along)
    return all(isinstance(node, Reduce) and isinstance(node.combiner, str) and node not in later for node in along)


def _can_split(kernel: Kernel, axis: Var) -> bool:
    """Whether nothing goes back along the axis once it has been reduced."""
    along = [collective for collective in kernel.collectives if collective.axis == axis]
    if not all(isinstance(collective, (Reduce, Dot)) for collective in along):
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


def online_sums(kernel: Kernel) -> dict[Node, Reduce]:
    """The sums of `exp(x - max(x)) * w`, each with its maximum.

    Such a sum can share a loop with the maximum, if it is rescaled whenever the running maximum grows.
    """
    sums: dict[Node, Reduce] = {}
    for peak in kernel.collectives:
        if not (isinstance(peak, Reduce) and peak.combiner == "maximum" and peak.dtype.is_float):
            continue
        weight = exponential_of(kernel, peak)
        if weight is None:
            continue
        tainted, linear = downstream(kernel, [peak]) | {peak}, {weight}
        for node in kernel.nodes:
            if node in tainted and _is_linear(node, linear, tainted):
                if isinstance(node, Collective):
                    sums |= {node: peak} if node.axis == peak.axis and peak.axes <= node.axes else {}
                else:
                    linear.add(node)
    return sums


def exponential_of(kernel: Kernel, peak: Reduce) -> Node | None:
    """The node `exp(x - peak)` or `exp2(x - peak)`, where `peak` is the maximum of `x`."""
    for node in kernel.nodes:
        if isinstance(node, Compute) and node.opcode in ("exponential", "exp2"):
            (shifted,) = node.operands
            if isinstance(shifted, Compute) and (shifted.opcode, shifted.operands) == (
                "subtract",
                (*peak.operands, peak),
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
