"""Schedules for kernels in which one matrix product feeds another, or is reduced along a long axis."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

from hlo.backends.triton import cost
from hlo.backends.triton.schedule import batch_sums, tensor_maps
from hlo.backends.triton.schedule.plain import split_plan
from hlo.backends.triton.schedule.plan import Offer, Plan, Schedule, ceil_power
from hlo.backends.triton.schedule.repacking import after_copies, repack
from hlo.backends.triton.targets import AttentionTile, GpuTarget
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import contiguous_run, is_tf32, only_feeds_tf32
from hlo.kernel.analysis.structure import analyse, downstream, own_axes, points
from hlo.kernel.ir import Condition, Dot, Kernel, Load, Node
from hlo.kernel.transform.rewrites import cut

_WIDEST_HEAD = 256  # a wider one is looped over
_SHORTEST_TILED = 64
_WORTH_COPYING = 192  # rows that share the keys
_TOTALS_PER_WARP = 6144  # three quarters of its registers
# Elements. A product that the matrix units do not take has three axes, and with a larger tile compiles for minutes.
_LARGEST_TILE = 1 << 16
_LONG_LOOP = 1 << 12  # columns; partial sums are small beside them, so a split may fill the machine three times over
_EFFICIENCY = 0.5  # of the roofline
_FULL_UNIT = 3  # CTAs that keep a multiprocessor busy
_LIVE_BLOCKS = 0.5  # the share that a mask leaves, as a causal one does
_SHORTEST_RUN = 128  # of columns, in a split


# So few rows, as in decoding, only stream the keys. That takes many CTAs, or else many tiles in flight for each.
_FEW_ROWS = 16
_STREAMING_TILES = (AttentionTile(16, 64, 4, 3, together=4), AttentionTile(16, 256, 8, 3))
_SMALL_TILES = (
    AttentionTile(64, 64, 4, 2),
    AttentionTile(64, 32, 4, 2),
    AttentionTile(32, 32, 4, 2),
    AttentionTile(16, 16, 4, 1),
)


def is_chained(kernel: Kernel) -> bool:
    """Whether a product feeds another or a long reduction that cannot be split, which no other family serves."""
    dots = kernel.dots
    if not downstream(kernel, dots).isdisjoint(dots):
        return True
    structure = analyse(kernel)
    stuck = (axis for axis in structure.sequential if axis not in structure.splittable and axis.size > _WIDEST_HEAD)
    return any(axis in dot.axes for axis in stuck for dot in dots)


def _is_reduced_along_columns(kernel: Kernel) -> bool:
    """Whether short products are only reduced along one long axis, which a matrix schedule would split."""
    dots, structure = kernel.dots, analyse(kernel)
    looped = set(structure.sequential).difference(dot.axis for dot in dots)
    if len(looped) != 1 or any(dot.axis.size > _WIDEST_HEAD // 2 or dot.axes != dots[0].axes for dot in dots):
        return False
    (columns,) = looped
    is_reduced = columns.size > _WIDEST_HEAD and all(columns not in store.axes for store in kernel.stores)
    return is_reduced and all(columns in own_axes(kernel, dot) for dot in dots) and not structure.resident


def _is_masked(kernel: Kernel) -> bool:
    return any(isinstance(node, Condition) for node in kernel.nodes)


def offers(kernel: Kernel, target: GpuTarget) -> Iterator[Offer]:
    if kernel.dots and not batch_sums.applies(kernel) and (is_chained(kernel) or _is_reduced_along_columns(kernel)):
        seconds = cost.roofline_seconds(kernel, target) * (_LIVE_BLOCKS if _is_masked(kernel) else 1) / _EFFICIENCY
        yield from (Offer(seconds, plan) for plan in _plans_of_each_form(kernel, target))


def _plans_of_each_form(kernel: Kernel, target: GpuTarget) -> Iterator[Plan]:
    kernel = _with_plain_rows(kernel)
    copies, repacked = _with_sums_minor(kernel)
    forms: list[Iterable[Plan]] = [_plans(kernel, target)]
    if copies:
        is_first = _score_axes(kernel)[0].size >= _WORTH_COPYING
        forms.insert(0 if is_first else 1, (after_copies(copies, plan, target) for plan in _plans(repacked, target)))
    return filter(None, chain.from_iterable(zip_longest(*forms)))


def _with_sums_minor(kernel: Kernel) -> tuple[list[Kernel], Kernel]:
    """Copies of the TF32 operands that each CTA would transpose on every trip, and the kernel that reads them."""
    copies: list[Kernel] = []
    rows, columns = _score_axes(kernel)
    while rows.size > _FEW_ROWS:
        dots = (node for node in kernel.axis_ops if isinstance(node, Dot) and is_tf32(node) and node.axis == columns)
        sides = ((dot, side) for dot in dots for side in dot.inputs if isinstance(side, Load) and rows not in side.axes)
        transposed = next(((dot, side) for dot, side in sides if contiguous_run(side, columns) == 1), None)
        if transposed is None:
            break
        copy, kernel = repack(kernel, *transposed, for_all=False)
        copies.append(copy)
    return copies, kernel


def _plans(kernel: Kernel, target: GpuTarget) -> Iterator[Plan]:
    dots = kernel.dots
    structure, (rows, columns) = analyse(kernel), _score_axes(kernel)
    others = [axis for axis in kernel.axes if axis not in (rows, columns)]
    features = [axis for axis in others if axis in structure.sequential or _is_own_axis(kernel, axis)]
    heads = {axis: max(ceil_power(axis.size), 16) if axis.size <= _WIDEST_HEAD else 128 for axis in features}
    width = max(heads.values(), default=16) * max(dot.left.dtype.itemsize for dot in dots) // 2
    is_plain = all(dot.precision in ("default", "fast") for dot in dots)
    tiles = target.attention_tiles.get((min(max(len(dots), 2), 4), max(width, 64)), ()) if is_plain else ()
    tiles = _STREAMING_TILES if tiles and rows.size <= _FEW_ROWS else tiles
    grid = tuple(sorted(structure.parallel, key=lambda axis: axis == rows))
    is_long = columns.size >= _LONG_LOOP and rows.size > _FEW_ROWS and not _is_masked(kernel)  # a split skips nothing
    options: list[tuple[Schedule, int]] = []
    for tile in (*tiles, *_SMALL_TILES):
        blocks = {
            axis: max(min(ceil_power(axis.size), block), 16) for axis, block in zip((rows, columns), tile)
        } | heads
        schedule = Schedule(
            blocks,
            grid,
            tile.warps if blocks[rows] == tile.rows else 4,
            tile.stages,
            tma=target.has_tma and target.multiplies_from_shared and blocks[rows] >= 64,
            in_registers=_shared_by_trips(dots, rows, columns) if tile.holds else (),
            skips=True,
            descending=_later_rows_do_more(kernel, rows),
        )
        totals = sum(math.prod(map(schedule.block, dot.axes)) for dot in dots if dot.axis == columns)
        largest = max(math.prod(map(schedule.block, node.axes)) for node in kernel.nodes)
        has_registers = totals <= _TOTALS_PER_WARP * schedule.num_warps and largest <= _LARGEST_TILE
        fits = has_registers and _shared_bytes(kernel, schedule, columns) <= target.local_bytes
        if fits or tile is _SMALL_TILES[-1]:
            options += (
                [(schedule, max(tile.together, 3 * is_long))] if tile not in _SMALL_TILES or len(options) < 2 else []
            )
    for schedule, together in options:
        most = columns.size // max(schedule.block(columns), _SHORTEST_RUN) if columns in structure.splittable else 1
        streaming, filling = (min(count * target.units // schedule.ctas, most) for count in (together, _FULL_UNIT))
        runs = streaming if streaming > 2 else 1  # few rows against many keys, as in decoding
        is_better = filling > runs and _seconds(kernel, schedule, filling, target) < _seconds(
            kernel, schedule, runs, target
        )
        for count in (filling, runs) if is_better and rows.size > _FEW_ROWS else (runs,):
            yield split_plan(
                kernel, columns, -(-schedule.count(columns) // count) * schedule.block(columns), schedule, target
            )


def _seconds(kernel: Kernel, schedule: Schedule, runs: int, target: GpuTarget) -> float:
    """With each row's columns split into `runs`. A lone CTA leaves half of its multiprocessor waiting."""
    busy = (cost.roofline_seconds(kernel, target) - target.launch_seconds) / _EFFICIENCY
    each = schedule.ctas * runs / target.units
    share = min(each, 1) * min(max(each, 1) + 1, _FULL_UNIT + 1) / (_FULL_UNIT + 1)
    if runs == 1:
        return busy * (_LIVE_BLOCKS if _is_masked(kernel) else 1) / share
    partials = 4 * runs * sum(points(store.axes) for store in kernel.stores)
    return busy / share + 2 * target.launch_seconds + 2 * partials / target.bytes_per_second


def _score_axes(kernel: Kernel) -> tuple[Var, Var]:
    """The axis of the scores that CTAs share out, and the one that each loops along."""
    first = next(node for node in kernel.axis_ops if isinstance(node, Dot))
    after = downstream(kernel, [first])
    columns = next(c.axis for c in kernel.axis_ops if c in after and c.axis in first.axes)
    with_columns, without = first.inputs if columns in first.left.axes else first.inputs[::-1]
    own = (axis for axis in kernel.axes if axis in without.axes - with_columns.axes)
    dots = kernel.dots
    shared = {axis for dot in dots for axis in dot.left.axes & dot.right.axes}  # no tile runs along a batch
    return max(own, key=lambda axis: (axis not in shared, axis.size)), columns


def _shared_by_trips(dots: list[Dot], rows: Var, columns: Var) -> tuple[Load, ...]:
    sides = dict.fromkeys(side for dot in dots if columns in dot.axes for side in dot.inputs)
    return tuple(
        x for x in sides if isinstance(x, Load) and rows in x.axes and columns not in x.axes and x.dtype.bits == 16
    )


def _is_own_axis(kernel: Kernel, axis: Var) -> bool:
    """Whether it is the only axis that one side of a later product has and the other lacks."""
    dots = kernel.dots
    return any(a.axes - b.axes == {axis} for dot in dots for a, b in (dot.inputs, dot.inputs[::-1]))


def _with_plain_rows(kernel: Kernel) -> Kernel:
    """Where the rows are positions and heads together, parts them, so that a tile lies within one head."""
    rows, _ = _score_axes(kernel)
    divisors = {d.divisor for access in kernel.accesses for d in access.address.divisions() if d.base.atom == rows}
    minor = min(divisors, default=1)
    if (
        minor == 1
        or rows.size % minor
        or max(minor, rows.size // minor) < _SHORTEST_TILED
        or rows not in analyse(kernel).parallel
    ):
        return kernel
    return cut(kernel, rows, [rows.size // minor, minor])[0]


def _later_rows_do_more(kernel: Kernel, rows: Var) -> bool:
    """If so they start first, so that the last CTAs to run are short ones."""
    return sum(node.expr.coefficient(rows) for node in kernel.nodes if isinstance(node, Condition)) > 0


def _shared_bytes(kernel: Kernel, schedule: Schedule, columns: Var) -> int:
    """The tiles that the pipeline stages, and those that the matrix units read from shared memory."""
    total = 0
    sides = {side for node in kernel.axis_ops if isinstance(node, Dot) for side in node.inputs}
    for node in kernel.nodes:
        size = math.prod(map(schedule.block, node.axes)) * node.dtype.itemsize
        if isinstance(node, Load) and (columns in node.axes or node in sides):
            total += size * (schedule.num_stages if columns in node.axes else 1)
        if node in sides and node.dtype.bits != 16 and not _is_ready(kernel, schedule, node):  # it is laid out anew
            total += size * (2 if isinstance(node, Load) else 1)
    return total + 1024


def _is_ready(kernel: Kernel, schedule: Schedule, side: Node) -> bool:
    """Whether the copy engine delivers a TF32 operand just as the matrix units take it."""
    if not (schedule.tma and isinstance(side, Load) and only_feeds_tf32(kernel, side)):
        return False
    is_minor = all(contiguous_run(side, dot.axis) > 1 for dot in kernel.axis_ops if side in dot.inputs)
    return is_minor and tensor_maps.tensor_map(side, schedule) is not None
