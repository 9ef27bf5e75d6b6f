"""How a kernel is cut into tiles that fit a core's cache, and how many threads share them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hlo.backends.cpu.frame import cost, round_up
from hlo.backends.cpu.loops import divisor_of, expressions
from hlo.backends.cpu.products import kept_bytes, sides_of
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import contiguous_run, traffic
from hlo.kernel.analysis.structure import analyse, points, separable_axes, shares_out_all, work
from hlo.kernel.ir import AxisOp, Compute, Dot, Indirect, Kernel, Load, Store
from hlo.kernel.loops.ir import LoopKernel
from hlo.kernel.transform.rewrites import cut
from hlo.ops import OPS
from hlo.passes.target import Target

_INSTRUCTIONS_FOR_A_THREAD = 20_000  # fewer take about as long as handing them over; from conjugate_gradient
_TILE_POINTS = 16384
_REVISITED_POINTS = 4096  # for a kernel that passes over its tile more than once; from softmax
_TRANSPOSED_EXTENT = 64
_LONGEST_RUN = 4096  # elements along memory: enough for the hardware to prefetch, and few enough to stay in the cache
_SHORTEST_RUN = 32
_DOT_ROWS, _DOT_COLUMNS = 96, 512  # from matmul
_ROWS_AT_ONCE = 6  # in the innermost loop of a product
_MOST_PARTIALS = 1 << 21
_SHORTEST_ROW, _SHORTEST_GATHERED_ROW = 8, 3
_CHEAP_FLOPS = 4
_SHORTEST_SPLIT = 64
_USUAL_TRIPS = 16
LONGEST_SUM = 1 << 16  # beyond this, partial sums are more accurate and need smaller local arrays


@dataclass(frozen=True)
class Tiling:
    extents: Mapping[Var, int]  # of the axes that have several tiles, the one that changes fastest last
    workers: int

    @property
    def tiles(self) -> int:
        return _tiles(self.extents)


def _tiles(extents: Mapping[Var, int]) -> int:
    return math.prod(-(-axis.size // extent) for axis, extent in extents.items())


def _points(kernel: Kernel, axes: frozenset[Var]) -> int:
    """How many times a value over these axes is computed."""
    split = kernel.split
    return points(axes - {split.part} if split and split.axis in axes else axes)


def _domain(axis_op: AxisOp) -> frozenset[Var]:
    return axis_op.axes | {axis_op.axis}


def instructions(kernel: Kernel, lanes: int) -> int:
    """Roughly, the vector instructions that the whole kernel takes."""
    along = sum(work(node) * (10 * lanes if node.keeps_axis else 1) for node in kernel.axis_ops)
    return (sum(cost(node) * _points(kernel, node.axes) for node in kernel.nodes) + along) // lanes


def _workers(kernel: Kernel, target: Target, lanes: int) -> int:
    return max(1, min(target.units, instructions(kernel, lanes) // _INSTRUCTIONS_FOR_A_THREAD))


def without_divisions(kernel: Kernel, lanes: int) -> Kernel:
    """Cuts axes where the addresses do. A dot is faster with its rows on one axis, and leaves this to its nests."""
    whole = {c.axis for c in kernel.axis_ops}.union(*[c.axes for c in kernel.axis_ops if isinstance(c, Dot)])
    pending = [axis for axis in kernel.axes if axis not in whole]
    least = _shortest_row(kernel, lanes)
    while pending:
        axis = pending.pop()
        if low := divisor_of(expressions(kernel.nodes), axis, [axis.size], least):
            kernel, parts = cut(kernel, axis, [axis.size // low, low])
            pending += parts
    return kernel


def _shortest_row(kernel: Kernel, lanes: int) -> int:
    """With little arithmetic, a short row is better read into part of a vector than lane by lane into a whole one."""
    if any(isinstance(x, Compute) and OPS[x.opcode].flops > _CHEAP_FLOPS for x in kernel.nodes):
        return lanes
    loads = (access for access in kernel.accesses if isinstance(access, Load))
    gathers = any(isinstance(v, Indirect) and v.node.axes for load in loads for v in load.address.variables)
    return min(lanes, _SHORTEST_GATHERED_ROW if gathers else _SHORTEST_ROW)


def traffic_along(kernel: Kernel, axis: Var) -> int:
    """The bytes of the accesses that run along memory as the axis advances."""
    return sum(traffic(access) for access in kernel.accesses if contiguous_run(access, axis) > 1)


def _tileable(kernel: Kernel) -> list[Var]:
    """The axes along which tiles neither repeat much work nor write to the same place."""
    apart = [axis for axis in separable_axes(kernel) if all(_keeps_apart(store, axis) for store in kernel.stores)]
    return [axis for axis in apart if not kernel.split or axis != kernel.split.part]


def _keeps_apart(store: Store, axis: Var) -> bool:
    """Whether stores at different positions along the axis have different addresses, whatever the data says."""
    address = store.address
    if not store.atomic and not any(isinstance(v, Indirect) and v.node.axes for v in address.variables):
        return True
    stride = address.stride(axis)
    if not stride or stride < 0:
        return False
    others = [(atom, abs(coefficient)) for atom, coefficient in address.terms if atom != axis]
    below = sum((atom.high - atom.low) * coefficient for atom, coefficient in others if coefficient < stride)
    above = math.gcd(*(coefficient for _, coefficient in others if coefficient >= stride))
    return below < stride and (not above or above >= stride * axis.size)


def choose_split(kernel: Kernel, target: Target, lanes: int) -> tuple[Var, int] | None:
    """A reduced axis to cut into runs, and their length, where the tiles would else be too few or too large."""
    axes = (axis for axis in analyse(kernel).splittable if shares_out_all(kernel, axis))
    axis = max(axes, key=lambda axis: axis.size, default=None)
    if axis is None or axis.size < _SHORTEST_SPLIT or any(store.atomic for store in kernel.stores):
        return None
    along = [axis_op for axis_op in kernel.axis_ops if axis_op.axis == axis]
    workers, tileable = _workers(kernel, target, lanes), _tileable(kernel)
    within_rows = [axis_op for axis_op in kernel.axis_ops if axis in axis_op.axes]
    if any(isinstance(axis_op, Dot) for axis_op in along):
        is_narrow = points(tileable) < workers * _DOT_ROWS * _SHORTEST_RUN
        length = round_up(-(-axis.size // workers), 256) if is_narrow else axis.size
    elif within_rows:
        return _revisited_run(kernel, axis, along, within_rows, workers)
    else:
        runs = {
            free: _LONGEST_RUN // 2 for free in tileable if traffic_along(kernel, free) > traffic_along(kernel, axis)
        }
        tiles = math.prod(max(1, free.size // runs.get(free, 1)) for free in tileable)
        parts = 1 if workers == 1 or tiles >= (1 if runs else 2) * workers else 2 * workers
        length = min(LONGEST_SUM, max(_SHORTEST_RUN, -(-axis.size // parts)))
    length = _whole_rows(kernel, axis, length, lanes)
    return (axis, length) if length < axis.size else None


def _revisited_run(
    kernel: Kernel, axis: Var, along: Sequence[AxisOp], within_rows: Sequence[AxisOp], workers: int
) -> tuple[Var, int] | None:
    """A run whose rows are passed over several times: short, to stay in the cache, but worth what each run costs."""
    width = max(map(work, within_rows)) // axis.size
    repeated = sum(work(axis_op) for axis_op in kernel.axis_ops if axis not in _domain(axis_op))
    partials = max(points(axis_op.axes) for axis_op in along)
    length = max(4 * _REVISITED_POINTS, 8 * repeated, _SHORTEST_RUN * partials) // width
    length = max(length, axis.size * partials // _MOST_PARTIALS, 1)
    if any(isinstance(axis_op, Dot) for axis_op in within_rows):
        length = max(length, _DOT_COLUMNS if _tileable(kernel) else _DOT_ROWS)
    length = min(length, -(-axis.size // workers))
    if axis == max(kernel.axes, key=lambda one: traffic_along(kernel, one)):
        length = round_up(length, _SHORTEST_RUN)
    return (axis, length) if length < axis.size else None


def _whole_rows(kernel: Kernel, axis: Var, length: int, lanes: int) -> int:
    """A length near the given one at which nests can still cut the axis where the addresses do."""
    row = divisor_of(expressions(kernel.nodes), axis, [axis.size], lanes)
    return round_up(length, row if row and row <= length else _SHORTEST_RUN)


def choose_tiling(kernel: Kernel, target: Target, lanes: int) -> Tiling:
    workers, tileable = _workers(kernel, target, lanes), _tileable(kernel)
    dots = kernel.dots
    fixed = {kernel.split.part: 1} if kernel.split else {}
    wanted = -(-workers // _tiles(fixed))
    extents = (
        _for_dot(kernel, max(dots, key=work), tileable, wanted, lanes) if dots else _plain(kernel, tileable, wanted)
    )
    extents = {axis: extent for axis, extent in (fixed | extents).items() if extent < axis.size}
    return Tiling(extents, min(workers, _tiles(extents)))


def _even(axis: Var, most: int, multiple: int = 1) -> int:
    """An extent of at most about `most` that cuts the axis into tiles of nearly one size."""
    tiles = -(-axis.size // max(most, 1))
    return min(axis.size, round_up(-(-axis.size // tiles), multiple))


def _plain(kernel: Kernel, tileable: list[Var], workers: int) -> dict[Var, int]:
    along = {axis: traffic_along(kernel, axis) for axis in kernel.axes}
    running = [axis for axis in kernel.axes if along[axis] and 8 * along[axis] >= max(along.values())]
    run = _LONGEST_RUN if len(running) == 1 else _TRANSPOSED_EXTENT
    multiple = {axis: _SHORTEST_RUN if axis in running else 1 for axis in tileable}
    extents = {axis: _even(axis, run if axis in running else 1, multiple[axis]) for axis in tileable}
    domains = [*map(_domain, kernel.axis_ops), *(store.axes for store in kernel.stores)]
    whole = {axis: axis.size for axis in kernel.axes}
    whole |= {kernel.split.axis: kernel.split.length, kernel.split.part: 1} if kernel.split else {}
    budget = _REVISITED_POINTS if kernel.axis_ops else _TILE_POINTS
    for axis in sorted(tileable, key=along.__getitem__)[::-1]:
        room = budget // max(math.prod(extents.get(a, whole[a]) for a in domain) for domain in domains)
        extents[axis] = _even(axis, extents[axis] * room, multiple[axis]) if room > 1 else extents[axis]
    for axis in sorted(tileable, key=along.__getitem__) if workers > 1 else ():
        # Cutting a run along memory is a loss, so it is done only to give every thread a tile, or an equal share.
        tiles = _tiles(extents)
        if tiles < 4 * workers and (axis not in running or tiles % workers):
            others = tiles // _tiles({axis: extents[axis]})
            pieces = -(-(round_up(tiles, workers) if axis in running else 4 * workers) // others)
            extents[axis] = _even(axis, -(-axis.size // pieces), multiple[axis])
    return extents


def _for_dot(kernel: Kernel, dot: Dot, tileable: list[Var], workers: int, lanes: int) -> dict[Var, int]:
    """Rows change fastest, so that a thread packs the B operand once for many tiles."""
    sides = sides_of(dot, kernel, lanes)
    rows, columns = ([axis for axis in tileable if axis in own] for own in (sides.rows, sides.columns))
    extents = {axis: 1 for axis in tileable if axis not in (*rows, *columns)}
    depth = kernel.split.length if kernel.split and kernel.split.axis == dot.axis else dot.axis.size
    height = _DOT_ROWS if points(rows) > 2 * _DOT_ROWS else 2 * _DOT_ROWS
    kept = kept_bytes(workers) // (depth * dot.dtype.itemsize) if points(rows) > height else 0
    width = min(_DOT_COLUMNS, kept) if kept >= 128 else _DOT_COLUMNS // 2
    if work(dot) // points(extents) < 4 * _TILE_POINTS:  # small products go several to a tile
        for axis in list(extents)[-1:]:
            extents[axis] = _even(axis, min(4 * _TILE_POINTS * points(extents) // work(dot), axis.size // workers))
    row = divisor_of(expressions(kernel.nodes), rows[-1], [rows[-1].size], lanes) if rows else None
    while True:
        chosen = (
            extents
            | _filled(columns, width, 2 * lanes)
            | _filled(rows, height, row if row and row <= height else _ROWS_AT_ONCE)
        )
        tiles = _tiles(chosen)
        if workers == 1 or tiles >= 4 * workers or tiles % workers == 0:
            return chosen
        tall, wide = (math.prod(chosen[axis] for axis in axes) for axes in (rows, columns))
        if wide > max(tall, 2 * lanes):
            width = min(width, wide) - 2 * lanes
        elif tall > _ROWS_AT_ONCE:
            height = min(height, tall) - _ROWS_AT_ONCE
        else:
            return chosen
        if min(width, height) <= 0:
            return chosen


def _filled(axes: list[Var], most: int, multiple: int) -> dict[Var, int]:
    """Extents that multiply to about `most`, with the minor axes whole."""
    extents = {}
    for axis in reversed(axes):
        extents[axis] = _even(axis, most, multiple if axis is axes[-1] else 1)
        most //= extents[axis]
    return dict(reversed(extents.items()))


def loop_tiling(kernel: LoopKernel, target: Target, lanes: int, items_at_once: int) -> Tiling:
    """A loop whose trips depend on the data is taken to make a few."""
    trips = max(loop.axis.size if loop.proceed is None else _USUAL_TRIPS for loop in kernel.loops)
    each = sum(map(cost, kernel.nodes)) * trips
    items = kernel.items
    workers = min(target.units, each * items.size // lanes // _INSTRUCTIONS_FOR_A_THREAD) if items else 1
    if items is None or workers < 2 or items.size <= items_at_once:
        return Tiling({}, 1)
    extents = {items: _even(items, items.size // (8 * workers), items_at_once)}
    return Tiling(extents, min(workers, _tiles(extents)))
