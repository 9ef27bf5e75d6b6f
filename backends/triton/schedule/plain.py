"""Schedules for kernels without a matrix product: reductions, scans and sorts, and splits of long ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from hlo.backends.triton import cost
from hlo.backends.triton.schedule import pointwise
from hlo.backends.triton.schedule.plan import (
    SECTOR_BYTES,
    Offer,
    Plan,
    Schedule,
    Stage,
    Tiler,
    ceil_power,
    fast_axes,
    floor_power,
    instructions,
    is_costly,
    large_accesses,
)
from hlo.backends.triton.targets import GpuTarget
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import contiguous_run, traffic
from hlo.kernel.analysis.liveness import held_at_axis_ops
from hlo.kernel.analysis.structure import (
    Structure,
    analyse,
    crowds_ctas,
    downstream,
    is_simple_along,
    mostly_stores,
    outer_sum,
    points,
    work,
)
from hlo.kernel.ir import AxisOp, Kernel, Load, Node, Reduce, Scan, Sort, Store, reachable
from hlo.kernel.transform.rewrites import cut, first_pass, scratch_end, split

_CROWDED_NODES = 64
_MANY_TOTALS = 5  # each takes a register for each of a thread's elements, so large tiles would spill
_MOST_PIPELINED = 8  # accesses; with more, the addresses of the later trips spill
_MOST_HELD = 200  # registers; a kernel that holds more spills, and takes seconds to compile
_MOST_WARPS_WITH_ALL_REGISTERS = 8
_REDUCTION_TILE = 4096
_SMALL_TILE = 1024
_SMALLEST_TILE = 256
_LONGEST_RESIDENT_ROW = 16384
_SORTED_PER_WARP = 1024
_WORTH_CUTTING = 1 << 23  # elements
_LEAST_SHARING = 16  # uses of each element of an outer product's factor
_MOST_CTAS = 1 << 14  # that a split makes; more would only take longer to start
_LONG_ROW = 512  # elements; a tile takes several shorter rows anyway
_ROW_FOR_ONE_THREAD = 8
_FEW_RESULTS = 1 << 16  # with a thread for each, about enough to hide the latency of its loads
_MUCH_ARITHMETIC = 16  # instructions of library functions, for each term
_LEAST_TRIPS = 4
_PADDED = 1.25  # lanes for each element of a row, from which idle ones slow a kernel with much arithmetic
_L1_BYTES = 1 << 18
_CACHED_BYTES = 1 << 21  # partial sums this small are in the L2 cache, where only latency counts
_WORTH_SPLITTING = 1 << 14  # elements for one CTA, past which a second launch costs less than the wait
_PLAIN_TERM = 16  # instructions; a term that takes more counts as several elements towards that
_SHORTEST_RUN = 8  # of a split, so that what is left to combine shrinks
_SLOW_COMBINING = 4  # launches
_WORTH_A_LAUNCH_A_PASS = 1 << 15  # elements for one CTA, if part of the machine stands idle
_WORTH_TUNING = 1 << 25  # bytes or terms; the tile of a smaller kernel matters less than the time to compile another


def offers(kernel: Kernel, target: GpuTarget) -> Iterator[Offer]:
    if not kernel.dots:
        seconds = cost.roofline_seconds(kernel, target)
        yield from (Offer(seconds, plan) for plan in plans(kernel, target))


def plans(kernel: Kernel, target: GpuTarget, *, packed: bool = False) -> Iterator[Plan]:
    """Ways to run a kernel that has no dot, the likeliest first. A packed one is one launch with four warps."""
    if not kernel.axis_ops:
        yield Plan((pointwise.stage(kernel, target, kernel.axes),))
        if sum(map(traffic, kernel.accesses)) >= _WORTH_TUNING:
            yield from (Plan((stage,)) for stage in pointwise.other_stages(kernel, target))
        return
    cuts = [] if packed else list(_cuts(kernel))
    if likeliest := next(
        (cut for axis, cut in cuts if _is_outer_product(kernel, axis) or _uncovers_runs(kernel, cut)), None
    ):
        yield next(_reductions(likeliest, target, packed=False))
    usual = _reductions(kernel, target, packed=packed)
    yield next(usual)
    if sharing := next((cut for _, cut in cuts if 2 * _costly_work(cut) < _costly_work(kernel)), None):
        yield next(_reductions(sharing, target, packed=False))
    yield from usual


def _cuts(kernel: Kernel) -> Iterator[tuple[Var, Kernel]]:
    """The kernel with an axis cut in two, wherever some load follows only its major part or only its minor part."""
    main = max(kernel.axis_ops, key=work)
    if work(main) < _WORTH_CUTTING:
        return
    for axis in (axis for axis in reversed(kernel.axes) if axis in main.axes | {main.axis}):
        if is_simple_along(kernel, axis):
            for width in (width for width in sorted(_widths(kernel, axis)) if axis.size % width == 0):
                form = cut(kernel, axis, [axis.size // width, width])[0]
                if not crowds_ctas(form, kernel):
                    yield axis, form


def _widths(kernel: Kernel, axis: Var) -> set[int]:
    loads = (load for load in kernel.accesses if isinstance(load, Load))
    return {d.divisor for load in loads for d in load.address.divisions() if d.base.atom == axis}


def _is_outer_product(kernel: Kernel, axis: Var) -> bool:
    loads = (load for load in kernel.accesses if isinstance(load, Load) and axis in load.axes)
    are_shared = all(points(load.axes) >= _LEAST_SHARING * load.buffer.size for load in loads)
    return (
        are_shared and len(_widths(kernel, axis)) == 1 and all(is_simple_along(kernel, c.axis) for c in kernel.axis_ops)
    )


def _uncovers_runs(kernel: Kernel, cut: Kernel) -> bool:
    """Whether only the cut has an axis along which the largest array is contiguous."""
    before, after = (large_accesses(each)[0] for each in (kernel, cut))
    has_runs = [any(contiguous_run(access, axis) > 1 for axis in access.axes) for access in (before, after)]
    return has_runs == [False, True]


def _costly_work(kernel: Kernel) -> float:
    return sum(instructions(node) * points(node.axes) for node in kernel.nodes if is_costly(node))


def _work_along(kernel: Kernel, axis: Var) -> float:
    return sum(instructions(node) * points(node.axes) for node in kernel.nodes if axis in node.axes)


def _reductions(kernel: Kernel, target: GpuTarget, *, packed: bool) -> Iterator[Plan]:
    structure = analyse(kernel)
    if not packed and any(isinstance(node, Sort) for node in kernel.axis_ops):
        yield _sorting(kernel, structure, target)
        return
    if pointwise.has_short_sums(kernel, structure):
        yield Plan((pointwise.stage(kernel, target, structure.parallel),))
    first, *others = _choices(kernel, structure)
    plan = _reduction(kernel, structure, target, first, packed=packed)
    if not packed and (axis := _axis_of_long_passes(kernel, structure, plan.stages[0].schedule, target)):
        apart = _pass_by_pass(kernel, axis, target)
        yield from (apart, plan) if 2 * plan.stages[0].schedule.ctas <= target.units else (plan, apart)
    else:
        yield plan
    if max(sum(map(traffic, kernel.accesses)), sum(map(work, kernel.axis_ops))) >= _WORTH_TUNING:
        if not structure.resident and points(structure.sequential) <= _ROW_FOR_ONE_THREAD:
            yield Plan((pointwise.stage(kernel, target, structure.parallel),))
        elif pointwise.has_short_sums(kernel, structure, least_results=_FEW_RESULTS):
            yield Plan((pointwise.stage(kernel, target, structure.parallel, scale=1 / 8),))
        yield from (_reduction(kernel, structure, target, choice, packed=packed) for choice in others)


def _axis_of_long_passes(kernel: Kernel, structure: Structure, schedule: Schedule, target: GpuTarget) -> Var | None:
    """One that a few CTAs each go along several times: as for a batch norm with its channels minor, or for long sums
    that are reduced further, along short axes."""
    main = max(kernel.axis_ops, key=work)
    if structure.resident or schedule.ctas >= target.units or work(main) <= _WORTH_A_LAUNCH_A_PASS * schedule.ctas:
        return None
    outer = (axis for axis in structure.sequential if axis in main.axes and axis.size > main.axis.size)
    axis = next((axis for axis in (main.axis, *outer) if _has_passes(kernel, axis)), None)
    is_reduced = any(isinstance(node, Reduce) and node.axis in main.axes for node in downstream(kernel, [main]))
    axis = axis or (main.axis if is_reduced and main.axis.size >= 32 else None)
    return axis if axis and _has_plain_reductions(kernel) and not _has_extremum_of_sums(kernel, axis) else None


def _has_plain_reductions(kernel: Kernel) -> bool:
    return all(isinstance(node, Reduce) and len(node.operands) == 1 for node in kernel.axis_ops)


def _has_extremum_of_sums(kernel: Kernel, stored: Var) -> bool:
    """A later launch would add those sums up again, perhaps in another order, and none might equal the extremum.

    The sums along `stored` go from launch to launch through memory.
    """
    reductions = [node for node in kernel.axis_ops if isinstance(node, Reduce)]
    extrema = (node for node in reductions if node.combiner in ("maximum", "minimum"))
    repeated = (node for node in reductions if node.axis != stored)
    sums = {node for node in repeated if node.combiner in ("add", "multiply") and node.dtype.is_float}
    return any(node.axis in x.axes for node in extrema for x in sums.intersection(reachable([node])))


def _has_passes(kernel: Kernel, axis: Var) -> bool:
    return any(node.axis == axis for node in kernel.axis_ops) and axis not in analyse(kernel).splittable


def _pass_by_pass(kernel: Kernel, axis: Var, target: GpuTarget) -> Plan:
    """With a launch for each pass, every one of them can be split."""
    totals, others = first_pass(kernel, axis)
    first = next(plans(totals, target))
    if _has_passes(others, axis):
        rest = _pass_by_pass(others, axis, target)
    elif others.axis_ops and mostly_stores(others):
        rest = _pass_by_pass(others, others.axis_ops[0].axis, target)
    else:
        rest = next(plans(others, target))
    return Plan((*first.stages, *rest.stages), max(scratch_end(totals), first.scratch_bytes, rest.scratch_bytes))


def split_plan(kernel: Kernel, axis: Var, length: int, schedule: Schedule, target: GpuTarget) -> Plan:
    """`schedule` on runs of `length`, a multiple of the axis's block, and then a kernel that combines the runs."""
    if length >= axis.size:
        return Plan((Stage(kernel, schedule),))
    partial, combine, scratch = split(kernel, axis, length)
    assert partial.split
    first = Stage(partial, replace(schedule, grid=(partial.split.part, *schedule.grid)))
    rest = _combining(combine, partial.split.part, target)
    return Plan((first, *rest.stages), max(scratch, rest.scratch_bytes))


def _combining(kernel: Kernel, part: Var, target: GpuTarget) -> Plan:
    """The runs of a split are added at once, unless that leaves a few CTAs with too much to move."""
    structure, moved = analyse(kernel), sum(map(traffic, kernel.accesses))
    later = tuple(axis for axis in structure.splittable if axis != part and moved > 16 * _WORTH_SPLITTING)
    plan = _reduction(kernel, replace(structure, splittable=later), target, _Choice(), packed=False)
    seconds = moved / (plan.stages[0].schedule.ctas * target.unit_bytes_per_second)
    if seconds < _SLOW_COMBINING * target.launch_seconds or part not in structure.splittable:
        return plan
    if mostly_stores(kernel):
        return _pass_by_pass(kernel, part, target) if _has_plain_reductions(kernel) else plan
    return _reduction(kernel, replace(structure, splittable=(part,)), target, _Choice(), packed=False)


class _Choice(NamedTuple):
    tile: int = _REDUCTION_TILE
    per_thread: int = 16
    stages: int = 1
    least_warps: int = 4
    warps_per_unit: int = 32  # how many a split aims to keep on each multiprocessor
    least_rows: int = 1  # that a CTA takes together
    snug: int = 0  # if set, a row takes trips of at most this many elements, so that few lanes are past its end


def _choices(kernel: Kernel, structure: Structure) -> list[_Choice]:
    """The likeliest first, by layer_norm_grad and cross_entropy_grad on an H100."""
    main = max(kernel.axis_ops, key=work)
    if structure.resident and structure.splittable:  # rows and columns at once, which takes many registers
        one_warp = _Choice(tile=1024, per_thread=32, stages=3, least_warps=1, warps_per_unit=8)  # needs no barriers
        wider = _Choice(tile=1024, stages=3, least_warps=2, warps_per_unit=12)
        if points(structure.resident) > 1024:
            return [wider, wider._replace(per_thread=8)]
        if all(_LEAST_SHARING * points(x.axes) <= work(main) for x in kernel.accesses):  # no stream to pipeline
            return [_Choice(tile=2048), _Choice(tile=1024, per_thread=8), one_warp._replace(stages=1)]
        return [one_warp, wider]
    if main.axis.size > _LONGEST_RESIDENT_ROW and main.axis not in structure.splittable:
        rows = [_Choice(tile=8192), _Choice(per_thread=32, stages=3), _Choice(tile=16384)]
        largest = large_accesses(kernel)[0]
        run = contiguous_run(largest, main.axis) * largest.dtype.itemsize
        if largest.dtype.itemsize < run < SECTOR_BYTES:  # rows lie between each other's pieces, as in a group norm
            rows += [_Choice(tile=8192, least_rows=4), _Choice(tile=8192, least_rows=2)]
        return rows
    pipelined = [_Choice(per_thread=32, stages=3)] if len(kernel.accesses) <= _MOST_PIPELINED else []
    usual = [_Choice(), *pipelined, _Choice(tile=8192)]
    whole = _shared_by_rows(kernel, main, lambda access: main.axes.isdisjoint(access.axes))
    if whole > _L1_BYTES and main.axis in structure.splittable and points(main.axes) >= _LEAST_SHARING:
        usual.insert(0, _Choice(least_rows=16))
    elif _shared_by_rows(kernel, main, lambda access: points(access.axes) >= _LEAST_SHARING * access.buffer.size):
        usual.insert(1, _Choice(least_rows=16))
    is_bound_by_arithmetic = _costly_work(kernel) >= _MUCH_ARITHMETIC * work(main)
    is_padded = _PADDED * main.axis.size < ceil_power(main.axis.size) <= _SMALL_TILE
    if is_padded and main.axis in structure.splittable and (_costly_work(kernel) or not pointwise.is_light(kernel)):
        usual.insert(0 if is_bound_by_arithmetic else 1, _Choice(tile=_SMALL_TILE, per_thread=8, snug=_SMALL_TILE))
    if is_bound_by_arithmetic and main.axis in structure.splittable and _suits_a_warp_for_many_rows(kernel, main):
        usual.insert(0, _Choice(tile=2 * _SMALL_TILE, snug=32))
    if pointwise.is_light(kernel):
        return usual
    # Every value of a tile takes registers, so a kernel with many does better with fewer elements to a thread.
    # In a scan, though, each element takes a step for every warp.
    small = _Choice(tile=_SMALL_TILE, per_thread=8 if any(isinstance(x, Scan) for x in kernel.axis_ops) else 4)
    is_crowded = sum(node.axes == main.axes | {main.axis} for node in kernel.nodes) > _CROWDED_NODES
    if is_crowded and sum(node.axis == main.axis for node in kernel.axis_ops) >= _MANY_TOTALS:
        return [small, small._replace(tile=512), small._replace(per_thread=8)]
    usual.insert(0 if is_crowded else 1 if is_bound_by_arithmetic else len(usual), small)
    return usual


def _suits_a_warp_for_many_rows(kernel: Kernel, main: AxisOp) -> bool:
    """Whether rows are many and share their loads. The more rows a thread has, the less each pays for those loads and
    for what is computed from them alone. And a row that stays in one warp is added up without a barrier."""
    along = [access for access in kernel.accesses if main.axis in access.axes]
    return (
        points(main.axes) >= _FEW_RESULTS
        and main.axis.size >= _LEAST_TRIPS * 32
        and all(_LEAST_SHARING * points(access.axes) <= work(main) for access in along)
    )


def _shared_by_rows(kernel: Kernel, main: AxisOp, is_shared: Callable[[Load | Store], bool]) -> int:
    """The bytes that rows share, if they are most of what a CTA with one row would read, as for pairwise distances."""
    along = [access for access in kernel.accesses if main.axis in access.axes]
    shared = [*filter(is_shared, along)]
    is_most = 3 * sum(x.dtype.itemsize for x in shared) >= 2 * sum(x.dtype.itemsize for x in along)
    return sum(map(traffic, shared)) if is_most and main.axis.size >= _LONG_ROW else 0


def _reduction(kernel: Kernel, structure: Structure, target: GpuTarget, choice: _Choice, *, packed: bool) -> Plan:
    main = max(kernel.axis_ops, key=work)
    # Rows that are summed only at the very end are as good as parallel.
    outer = None if packed else outer_sum(main, structure)
    if outer and (inner := _split_inside(kernel, structure, outer, main.axis, target)):
        plan = _reduction(kernel, inner, target, choice, packed=packed)
        if len(plan.stages) > 1:
            return plan
    spread = [*structure.parallel, *([outer] if outer else [])]
    can_split = main.axis in structure.splittable and not outer and not packed
    if can_split and not pointwise.is_light(kernel):  # a few full tiles would leave most of the machine idle
        choice = choice._replace(tile=min(choice.tile, max(floor_power(work(main) / target.units), _SMALL_TILE)))
    tiler, fast = Tiler(kernel, choice.tile), fast_axes(kernel)
    for axis in structure.resident:
        tiler.fix(axis, ceil_power(axis.size))
    for axis in spread[-1:] if choice.least_rows > 1 else ():
        tiler.fill(axis, choice.least_rows)
    if choice.snug:
        tiler.fill(main.axis, pointwise.snug_block(main.axis.size, min(choice.snug, choice.tile), least=8))
    for axis in fast[:2]:
        if axis in spread:
            width = max(256 // large_accesses(kernel)[0].dtype.itemsize, tiler.room(axis) // 2)
            least = 16 if traffic(large_accesses(kernel)[0]) > _CACHED_BYTES else 4  # whole memory transactions
            will_split = can_split and all(other.size <= main.axis.size for other in structure.sequential)
            tiler.fill(axis, width if will_split else min(width, max(points(spread) / target.units, least)))
        elif len(fast) > 1 and fast[1] in spread and points(spread) > target.units:
            tiler.fill(axis, 128)
        elif axis.size <= _LONGEST_RESIDENT_ROW and axis not in structure.splittable and tiler.tile(axis) == 1:
            tiler.fix(axis, ceil_power(axis.size))  # several passes over it need only one read
    for axis in (main.axis, *structure.sequential):
        if axis != outer:
            tiler.fill(axis)
    tiler.budget = choice.tile if choice.snug else choice.tile // 2
    for axis in reversed(spread):
        left = points(spread) / math.prod(tiler.chosen.get(other, 1) for other in spread)
        tiler.fill(axis, left / (2 * target.units))
    warps = 4 if packed else min(max(floor_power(tiler.tile() / (32 * choice.per_thread)), choice.least_warps), 32)
    while not packed and warps < _MOST_WARPS_WITH_ALL_REGISTERS and _held(kernel, tiler.blocks(), warps) > _MOST_HELD:
        warps *= 2
    has_loop = any(tiler.chosen.get(axis, 1) < axis.size for axis in structure.sequential)
    blocks = _with_rows_in_warps(kernel, structure, tiler.blocks())
    schedule = Schedule(blocks, structure.parallel, warps, choice.stages if has_loop else 1)
    if choice.tile > _SMALLEST_TILE and _in_a_trip(kernel, schedule) > _MOST_HELD:
        return _reduction(kernel, structure, target, choice._replace(tile=choice.tile // 2), packed=packed)
    wanted = target.units * max(choice.warps_per_unit // warps, 1) // schedule.ctas  # runs that would fill the machine
    if outer:
        has_wide_partials = any(c.axis == outer and points(c.axes) > 16 for c in kernel.axis_ops)
        runs = wanted if has_wide_partials else _MOST_CTAS // schedule.ctas
        trips = -(-schedule.count(outer) // max(runs, 1))
        return split_plan(kernel, outer, trips * schedule.block(outer), schedule, target)
    each = max(work(main), _work_along(kernel, main.axis) / _PLAIN_TERM) // schedule.ctas
    if can_split and wanted * warps >= 32 and each > _WORTH_SPLITTING:
        trips = max(-(-schedule.count(main.axis) // wanted), _SHORTEST_RUN // schedule.block(main.axis))
        return split_plan(kernel, main.axis, trips * schedule.block(main.axis), schedule, target)
    return Plan((Stage(kernel, schedule),))


def _with_rows_in_warps(kernel: Kernel, structure: Structure, blocks: dict[Var, int]) -> dict[Var, int]:
    """Where no load decides, a warp lies along a tile's last dimension. Rows that fit in one then need no barrier."""
    if len(structure.resident) != 1 or structure.resident[0].size > 32:
        return blocks
    (row,) = structure.resident
    if any(isinstance(x, Load) and row in x.axes and len(x.axes.intersection(blocks)) > 1 for x in kernel.accesses):
        return blocks
    return dict(sorted(blocks.items(), key=lambda item: item[0] == row))


def _held(kernel: Kernel, blocks: dict[Var, int], warps: int) -> float:
    """The registers of a thread that outlast a reduction."""
    if len(kernel.axis_ops) == 1:
        return 0
    return held_at_axis_ops(kernel.nodes, lambda node: _registers(node, node.axes, blocks, warps))


def _in_a_trip(kernel: Kernel, schedule: Schedule) -> float:
    """The registers of a thread for a loop's totals, and for its loads, which the assembler starts all at once."""
    blocks, warps = schedule.blocks, schedule.num_warps
    looped = [node for node in kernel.axis_ops if schedule.count(node.axis) > 1]
    totals = sum(_registers(node, node.axes | {node.axis}, blocks, warps) for node in looped)
    loads = (load for load in reachable(looped) if isinstance(load, Load) and load.dtype.bits >= 32)
    return totals and totals + max(sum(_registers(load, load.axes, blocks, warps) for load in loads), totals / 2)


def _registers(node: Node, axes: Iterable[Var], blocks: Mapping[Var, int], warps: int) -> int:
    return -(-math.prod(blocks.get(axis, 1) for axis in axes) // (32 * warps)) * -(-node.dtype.bits // 32)


def _split_inside(kernel: Kernel, structure: Structure, outer: Var, inner: Var, target: GpuTarget) -> Structure | None:
    """For a few long sums that are then added up: the structure of the first kernel, if those sums are split."""
    later = downstream(kernel, (node for node in kernel.axis_ops if node.axis == inner))
    is_last = all(node in later for node in kernel.axis_ops if node.axis == outer)
    if not is_last or inner not in structure.splittable or outer.size >= min(inner.size, 16 * target.units):
        return None
    sequential = tuple(axis for axis in structure.sequential if axis != outer)
    return replace(structure, parallel=(*structure.parallel, outer), sequential=sequential, splittable=(inner,))


def _sorting(kernel: Kernel, structure: Structure, target: GpuTarget) -> Plan:
    """Steps of a network between warps are the slowest, so it has few, unless the machine would be left idle."""
    choice = _Choice(tile=2 * _SORTED_PER_WARP if fast_axes(kernel)[:1] == [*structure.resident] else _REDUCTION_TILE)
    (stage,) = _reduction(kernel, structure, target, choice, packed=True).stages
    sorts = [node for node in kernel.axis_ops if isinstance(node, Sort)]
    tile = max(math.prod(map(stage.schedule.block, node.axes)) for node in sorts)
    # A network is unrolled, and must fit the instruction cache: each thread takes fewer elements that are wider.
    words = max(sum(-(-x.dtype.bits // 32) for x in node.operands) * (2 if node.precedes else 1) for node in sorts)
    wanted = max(tile * words / _SORTED_PER_WARP, 16 * target.units / stage.schedule.ctas)
    return Plan((Stage(kernel, replace(stage.schedule, num_warps=floor_power(min(wanted, tile / 64, 16)))),))
