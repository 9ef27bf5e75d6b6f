"""Which loops a nest has, and which of them runs along the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from hlo import indexing
from hlo.backends.cpu.frame import Frame, Span, ceiling, cost
from hlo.backends.cpu.lanes import Lanes, Window, lane_stride, window
from hlo.indexing import Expr, Var
from hlo.kernel.ir import Buffer, Indirect, Load, Node, Store

_PAGE_BYTES = 4096
_MISSED_COST = 8  # of a lane whose element is so far from the last that no prefetcher follows
_TRANSPOSED_COST = 4
_PERMUTED_COST = 3  # for each vector of a window
_MOST_TRANSPOSED = 1 << 18  # elements, so that the copy stays in the cache
_ACROSS_LANES_COST = 20


@dataclass(frozen=True, eq=False)
class Loop:
    variable: Var
    span: Span
    axis: Var
    is_whole: bool = True  # whether it covers the axis's span, rather than being one digit of it


def expressions(nodes: Iterable[Node]) -> list[Expr]:
    return list(dict.fromkeys(part for node in nodes for part in node.parts() if isinstance(part, Expr)))


def divisor_of(exprs: Iterable[Expr], variable: Var, sizes: Sequence[int], least: int) -> int | None:
    """The size of a low digit that would take a division out of the expressions, if `variable` were cut in two."""
    divisors = [
        division.divisor
        for expr in exprs
        for division in expr.divisions()
        if least <= division.divisor < variable.size
        and division.base.coefficient(variable) == 1
        and all(size % division.divisor == 0 for size in sizes)
        and (division.base - variable.expr) % division.divisor == indexing.ZERO
    ]
    return min(divisors, default=None)


def loops_over(frame: Frame, axes: Iterable[Var], exprs: Sequence[Expr]) -> tuple[list[Loop], dict[Var, Expr]]:
    """Loops that cover the spans of `axes`, major first, and each axis's position in terms of them."""
    loops, positions = [], frame.starts()

    def new_loop(axis: Var, span: Span, is_whole: bool) -> Loop:
        return Loop(Var(frame.out.name("i"), 0, span.extent - 1), span, axis, is_whole)

    for axis in frame.ordered(axis for axis in axes if frame.spans[axis].extent > 1):
        digits = [new_loop(axis, frame.spans[axis].from_zero(), True)]
        positions[axis] += digits[0].variable.expr
        while True:
            variable, span = digits[0].variable, digits[0].span
            placed = [expr.substitute({axis: positions[axis]}) for expr in exprs if expr.divisions()]
            low = divisor_of(placed, variable, (span.extent, span.last), frame.lanes)
            if low is None:
                break
            high = Span(indexing.ZERO, span.extent // low, span.last // low, ceiling(span.count, low))
            digits[:1] = new_loop(axis, high, False), new_loop(axis, Span.exact(indexing.ZERO, low), False)
            number = digits[0].variable.expr * low + digits[1].variable.expr
            positions[axis] = positions[axis].substitute({variable: number})
        loops += digits
    return loops, positions


def _any_vector(loop: Loop, lanes: int) -> tuple[Var, Expr]:
    """A lane, and the step at which its vector starts."""
    return Var("lane", 0, min(lanes, loop.span.extent) - 1), Var("vector", 0, loop.span.tiles(lanes) - 1).expr * lanes


def _lane_stride(access: Load | Store, loop: Loop, lanes: int) -> int | None:
    return lane_stride(access.address, loop.variable, *_any_vector(loop, lanes))


def _window(load: Load, loop: Loop, lanes: int) -> Window | None:
    lane, start = _any_vector(loop, lanes)
    address = load.address.substitute({loop.variable: start + lane.expr})
    indices = [v for v in address.variables if isinstance(v, Indirect) and loop.variable in v.node.axes]
    return window(address, load.buffer, lane, [lane, *indices], lanes)


def is_consecutive(access: Load | Store, loop: Loop, lanes: int) -> bool:
    return _lane_stride(access, loop, lanes) == 1


def transposable(load: Node, vector: Loop, loops: Sequence[Loop]) -> Loop | None:
    """The other loop that runs along memory, if a load is better copied, transposed, before the nest."""
    if not isinstance(load, Load) or load.guard or any(isinstance(v, Indirect) for v in load.address.variables):
        return None
    own = [loop for loop in loops if loop.variable in load.axes]
    if (load.address.stride(vector.variable) or 0) <= 1 or math.prod(o.span.extent for o in own) > _MOST_TRANSPOSED:
        return None
    least = 16 // load.dtype.itemsize
    along = (loop for loop in own if load.address.stride(loop.variable) == 1 and loop.span.extent >= least)
    return next(along, None) if vector.span.extent >= least else None


def choose_vector(nodes: Sequence[Node], loops: Sequence[Loop], reduced: Var | None, lanes: int) -> Loop | None:
    """The loop that gives the fewest instructions, or None if taking one element at a time does."""

    def instructions(node: Node, vector: Loop) -> int:
        if not isinstance(node, (Load, Store)) or vector.variable not in node.axes:
            return cost(node)
        if _lane_stride(node, vector, lanes) in (0, 1):
            return 1
        if transposable(node, vector, loops):
            return _TRANSPOSED_COST
        if isinstance(node, Load) and (near := _window(node, vector, lanes)):
            return 1 + _PERMUTED_COST * -(-near.length // lanes)
        is_large = node.buffer.size > _MOST_TRANSPOSED
        misses = is_large and abs(node.address.stride(vector.variable) or 0) * node.dtype.itemsize >= _PAGE_BYTES // 2
        return lanes * (_MISSED_COST if misses else 2)

    def per_point(vector: Loop | None) -> float:
        if vector is None:  # a sum of single elements waits for each addition
            return sum(cost(node) for node in nodes if node.axes) + (1 if reduced is None else 8)
        each = sum(instructions(node, vector) for node in nodes if node.axes) + 1
        finish = _ACROSS_LANES_COST if vector.axis == reduced else 0
        return (each * vector.span.tiles(lanes) + finish) / vector.span.extent

    return min([*reversed(loops), None], key=per_point)


def interior(nodes: Iterable[Node], loop: Loop) -> range:
    """The steps of a loop at which the guards that depend on it alone all hold, if those are most of them."""
    start, stop = 0, loop.span.extent
    for expr in (expr for node in nodes if isinstance(node, (Load, Store)) for expr in node.guard):
        if expr.variables == {loop.variable} and (stride := expr.stride(loop.variable)):
            start = max(start, -(expr.offset // stride)) if stride > 0 else start
            stop = min(stop, expr.offset // -stride + 1) if stride < 0 else stop
    return range(start, stop) if 2 * (stop - start) > loop.span.extent else range(loop.span.extent)


def vector_trips(
    frame: Frame, variable: Var, span: Span, unroll: int, roomy: Collection[Buffer] = (), inside: range | None = None
) -> Iterator[Lanes]:
    """Yields within a loop over `unroll` vectors at a time, and then within one over what is left.

    The first loop keeps to the steps `inside`, so that the ranges of its indices settle the guards.
    """
    out, width, step = frame.out, frame.lanes, frame.lanes * unroll
    lane, is_exact, vectors = Var("lane", 0, width - 1), span.count.isdecimal(), span.tiles(width)
    inside = inside if inside and is_exact else range(span.extent)
    skipped = -(-inside.start // width)
    whole = max(inside.stop - skipped * width, 0) // step
    trips = str(whole) if is_exact else f"{span.count} / {step}"
    if whole:
        trip = Var(out.name("k"), 0, whole - 1)
        first = span.start + skipped * width + trip.expr * step
        with out.loop(trip, trips):
            yield Lanes(variable, lane, tuple(first + at for at in range(0, step, width)))
    if whole * step == span.extent and span.last % step == 0:
        return
    done = whole * unroll
    trip = Var(out.name("k"), done if is_exact and not skipped else 0, vectors - 1)
    with out.loop(trip, ceiling(span.count, width), trip.low if is_exact else f"{trips} * {unroll}"):
        if skipped and done:
            out.line(f"if ({trip} == {skipped} && ({trip} += {done}) == {vectors}) break;")
        count = None
        if is_exact and trip.size == 1 and span.extent % width:
            count, lane = str(span.extent % width), Var("lane", 0, span.extent % width - 1)
        elif span.extent % width or span.last % width:
            count = out.let("int64_t", f"smaller(LANES, {span.count} - {trip} * LANES)", "n")
        yield Lanes(variable, lane, (span.start + trip.expr * width,), count, roomy)
