"""The trips of a masked loop: blocks that need no mask, blocks on a mask's edge, and none of those that it hides."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping

from hlo.backends.triton.emit import trips
from hlo.backends.triton.emit.elementwise import literal
from hlo.backends.triton.emit.reductions import Accumulators
from hlo.backends.triton.emit.trips import Trips
from hlo.backends.triton.emit.writer import Value, Writer
from hlo.backends.triton.schedule.plan import ceil_power
from hlo.indexing import ZERO, Expr, Var
from hlo.kernel.analysis.masks import Mask, find_masks
from hlo.kernel.analysis.nest import Loop
from hlo.kernel.ir import Node, reachable

_CHECKED_AT_ONCE = 2048
Emit = Callable[[list[Node]], None]


def masked_trips(writer: Writer, loop: Loop, accumulators: Accumulators, emit: Emit) -> Iterator[Trips]:
    """Each is written before the next is asked for, as the last depends on what the others found."""
    axis, block = loop.axis, writer.schedule.block(loop.axis)
    masks, floors = find_masks(loop)
    if any(len(writer.tile_axes(shift.axes)) > 1 for shift in floors):
        masks = []
    if trips.extent(writer, axis) != axis.size or not (masks or axis.size % block):
        yield from trips.all_trips(writer, loop)
        return
    count = writer.schedule.count(axis)
    live_start, live_end, whole_start, whole_end = _bounds(writer, axis, masks)
    counter = Var(writer.fresh("trip"), 0, axis.size // block - 1)
    known = tuple((mask.condition, mask.live) for mask in masks)
    yield Trips(f"for {counter} in range({whole_start}, {whole_end}):", trips.cursor(writer, axis, counter.expr), known)
    is_stretch = masks and all(mask.condition.inputs for mask in masks)  # then it has a block at each end, at most
    yield _around(writer, axis, live_start, whole_start, whole_end, live_end, 1 if is_stretch else None)
    # A row whose every score is -inf is NaN however many blocks it takes in, unless a select follows the weights.
    floors = {shift: floor for shift, floor in floors.items() if floor > -math.inf or accumulators.selects_weights}
    if masks and floors:
        needed = _some_row_is_hidden(writer, loop, floors, accumulators, emit)
        start, end = (
            writer.assign(f"tl.where({needed}, {side})") for side in (f"{live_start}, 0", f"{live_end}, {count}")
        )
        yield _around(writer, axis, "0", start, end, str(count), stages=1)


def _around(writer: Writer, axis: Var, start: str, gap: str, resume: str, end: str, stages: int | None = None) -> Trips:
    """The blocks from `start` to `end`, but for those from `gap` to `resume`."""
    counter, number = (Var(writer.fresh(name), 0, writer.schedule.count(axis) - 1) for name in ("trip", "block"))
    width = writer.assign(f"{resume} - {gap}")
    header = trips.header(writer, counter, start, f"{end} - {width}", stages)
    first_line = f"{number} = {counter} + tl.where({counter} < {gap}, 0, {width})"
    return Trips(header, trips.cursor(writer, axis, number.expr), first_line=first_line)


def _bounds(writer: Writer, axis: Var, masks: list[Mask]) -> tuple[str, str, str, str]:
    """In blocks: where some of the tile's rows have work, and where all of them have nothing else."""
    size, block = axis.size, writer.schedule.block(axis)
    live: tuple[list[str], list[str]] = [], []  # where each mask starts, and where each ends
    whole: tuple[list[str], list[str]] = [], []
    for mask in masks:
        least, most = _extremes(writer, writer.here(mask.margin.substitute({axis: ZERO})))
        is_end = mask.margin.stride(axis) == -1
        live[is_end].append(f"{most} + 1" if is_end else f"-{most}")
        whole[is_end].append(f"{least} + 1" if is_end else f"-{least}")

    def limit(function: str, first: object, others: list[str]) -> str:
        text = f"tl.full((), {first}, tl.int32)" if isinstance(first, int) else str(first)
        for other in others:
            text = f"tl.{function}({text}, {other})"
        return text

    def blocks(starts: list[str], ends: list[str], outwards: bool) -> tuple[str, str]:
        start = limit("minimum", limit("maximum", 0, starts), [str(size)])
        end = limit("maximum", limit("minimum", size, ends), ["0"])
        up = f" + {block - 1}"
        return f"({start}{up * (not outwards)}) // {block}", f"({end}{up * outwards}) // {block}"

    start, end = blocks(*live, outwards=True)
    inner_start, inner_end = blocks(*whole, outwards=False)
    start = writer.assign(start)
    end = writer.assign(limit("maximum", end, [start]))
    inner_start = writer.assign(limit("minimum", inner_start, [end]))
    return start, end, inner_start, writer.assign(limit("maximum", inner_end, [inner_start]))


def _extremes(writer: Writer, expr: Expr) -> tuple[str, str]:
    """The least and the greatest value of an expression over the current tile."""
    lanes = [lane for lane in writer.lanes.values() if expr.stride(lane)]
    rest = expr.substitute(dict.fromkeys(lanes, ZERO))
    spread, value = expr - rest, writer.index(rest)
    least, most = (f"tl.{name}({value.text})" if value.axes else value.text for name in ("min", "max"))
    return writer.assign(f"tl.cast({least} + {spread.low}, tl.int32)"), writer.assign(
        f"tl.cast({most} + {spread.high}, tl.int32)"
    )


def _some_row_is_hidden(
    writer: Writer, loop: Loop, floors: Mapping[Node, float], accumulators: Accumulators, emit: Emit
) -> str:
    """Whether some row has no score above the fill. Its masked weights then count, as in the mean of all values."""
    axis, found = loop.axis, writer.fresh("hidden")

    def check(shift: Node, value: Value) -> str:
        low = writer.combine(f"~({{}} > {literal(floors[shift], shift.dtype)})", value)
        inside = writer.holds(writer.margins(shift.axes))
        low = (
            writer.combine("({} & {}).to(tl.int32)", low, inside) if inside else writer.combine("{}.to(tl.int32)", low)
        )
        return f"{found} |= " + (f"tl.max({low.text})" if low.axes else low.text)

    writer.line(f"{found} = tl.full((), 0, tl.int32)")
    for shift in floors:
        if axis not in shift.axes:
            writer.line(
                check(shift, accumulators.totals[shift][0] if shift in accumulators.totals else writer.values[shift])
            )
            continue
        with writer.narrowed(axis, 0, min(ceil_power(axis.size), _CHECKED_AT_ONCE)):
            counter = Var(writer.fresh("trip"), 0, writer.schedule.count(axis) - 1)
            with writer.scope(trips.header(writer, counter, 0, counter.size, 1), rebinds=axis):
                writer.cursors[axis] = trips.cursor(writer, axis, counter.expr)
                emit([node for node in reachable([shift]) if node not in writer.values])
                writer.line(check(shift, writer.values[shift]))
    return f"{found} > 0"
