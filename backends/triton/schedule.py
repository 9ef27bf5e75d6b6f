"""How a kernel's axes map to programs, loops and tiles, and that choice for kernels without a matrix product."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from hlo.indexing import Division, Var
from hlo.kernel.accesses import contiguous_run, traffic
from hlo.kernel.ir import Indirect, Kernel, Load, Reduce, Store
from hlo.kernel.ordered import Sort
from hlo.kernel.structure import Structure, analyse, downstream, points, work
from hlo.kernel.transform import cut, first_pass, scratch_end, split
from hlo.passes.options import Target

_POINTWISE_TILE = 1024  # eight elements a thread
_PROGRAM_BYTES = 8192  # an H100 starts one program in 1.2 ns, so a light one must move this much to keep up
_LIGHT_NODES, _CROWDED_NODES = 24, 64
_STORES_AT_FULL_TILE = 4  # stores come last, so all their values are in registers at once
_ACCESSES_AT_FULL_TILE = 32  # and the assembler starts all loads early
_MOST_UNROLLED = 9  # trips of a short sum, such as a row of a window
_REDUCTION_TILE = 4096
_LONGEST_RESIDENT_ROW = 16384
_SORTED_PER_WARP = 1024
_LARGE_OUTER_PRODUCT = 1 << 23  # elements
_LEAST_SHARING = 16  # uses of each element of an outer product's factor
_MOST_PROGRAMS = 1 << 14  # that a split makes; more would only take longer to start
_SHORT_SUM = 256
_ROW_FOR_ONE_THREAD = 8
_MANY_RESULTS = 1 << 19  # enough to keep every multiprocessor's loads in flight
_CACHED_BYTES = 1 << 21  # partial sums this small are in the L2 cache, where only latency counts
_WORTH_SPLITTING = 1 << 14  # elements for one program, past which a second launch costs less than the wait
_WORTH_A_LAUNCH_A_PASS = 1 << 18  # elements for one program, if seven eighths of the machine stand idle
_WORTH_TUNING = 1 << 25  # bytes or terms; the tile of a smaller kernel matters less than the time to compile another


@dataclass(frozen=True)
class Schedule:
    """An axis in `grid` is spread over programs. Any other is looped over, unless its block covers it."""

    blocks: Mapping[Var, int]  # powers of two, in the order of a tile's dimensions; an axis left out has a block of 1
    grid: tuple[Var, ...]  # slowest first
    num_warps: int = 4
    num_stages: int = 1
    unrolled: int = 1  # trips of a loop that are written out together
    whole_tiles: bool = False  # loads in loops repeat along the axes that they lack, so that threads exchange nothing
    group: int = 1  # programs go down this many blocks of the grid's last axis but one before they move along the last
    tma: bool = False  # whether the operands of dots are read through tensor maps, where their addresses allow
    tma_results: bool = False  # and whether results are written through them
    persistent: int = 0  # if set, only this many programs are launched, and each goes through its share of the grid
    pieces: int = 1  # after its loops, a program with products finishes a tile in this many runs of its last dimension
    early: tuple[Load, ...] = ()  # their first tiles are read before all else, and before waiting for earlier kernels
    in_registers: tuple[Load, ...] = ()  # the matrix units take these left sides from there, not from shared memory
    skips: bool = False  # whether loops leave out the blocks that a mask hides, and mask only where they must
    descending: bool = False  # whether programs take the grid from its end

    def block(self, axis: Var) -> int:
        return self.blocks.get(axis, 1)

    def count(self, axis: Var) -> int:
        return -(-axis.size // self.block(axis))

    @property
    def programs(self) -> int:
        return math.prod(map(self.count, self.grid))


class Stage(NamedTuple):
    kernel: Kernel
    schedule: Schedule


class Plan(NamedTuple):
    """One way to run a kernel: a launch, or more where reductions are split."""

    stages: tuple[Stage, ...]
    scratch_bytes: int = 0
    preparing: int = 0  # how many stages at the start only copy an operand into a better layout


def ceil_power(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


def floor_power(size: float) -> int:
    return 1 << (max(int(size), 1).bit_length() - 1)


def plans(kernel: Kernel, target: Target, *, packed: bool = False) -> Iterator[Plan]:
    """Ways to run a kernel that has no dot, the likeliest first. A packed one is one launch with four warps."""
    if not kernel.collectives:
        yield Plan((_pointwise(kernel, target, kernel.axes),))
        return
    if not packed and (factored := _as_outer_product(kernel)):
        yield next(_reductions(factored, target, packed=False))
    yield from _reductions(kernel, target, packed=packed)


def _as_outer_product(kernel: Kernel) -> Kernel | None:
    """The kernel with an axis cut in two, if some loads follow only its major part and others only its minor part."""
    later = downstream(kernel, kernel.collectives)
    if not all(isinstance(c, Reduce) and isinstance(c.combiner, str) and c not in later for c in kernel.collectives):
        return None
    main = max(kernel.collectives, key=work)
    for axis in (axis for axis in reversed(kernel.axes) if axis in main.axes | {main.axis}):
        loads = [load for load in kernel.accesses if isinstance(load, Load) and axis in load.axes]
        if work(main) < _LARGE_OUTER_PRODUCT or any(
            points(load.axes) < _LEAST_SHARING * load.buffer.size for load in loads
        ):
            continue
        widths = {d.divisor for load in loads for d in load.address.divisions() if d.base.atom == axis}
        if len(widths) == 1 and axis.size % (width := widths.pop()) == 0:
            return cut(kernel, axis, [axis.size // width, width])[0]
    return None


def _reductions(kernel: Kernel, target: Target, *, packed: bool) -> Iterator[Plan]:
    structure = analyse(kernel)
    if not packed and any(isinstance(node, Sort) for node in kernel.collectives):
        yield _sorting(kernel, structure, target)
        return
    if has_short_sums(kernel, structure):
        yield Plan((_pointwise(kernel, target, structure.parallel),))
    first, *others = _choices(kernel, structure)
    plan = _reduction(kernel, structure, target, first, packed=packed)
    if not packed and _has_few_long_passes(plan, structure, target):
        yield _pass_by_pass(kernel, target)
    yield plan
    if max(sum(map(traffic, kernel.accesses)), *map(work, kernel.collectives)) >= _WORTH_TUNING:
        if not structure.resident and points(structure.sequential) <= _ROW_FOR_ONE_THREAD:
            yield Plan((_pointwise(kernel, target, structure.parallel),))
        yield from (_reduction(kernel, structure, target, choice, packed=packed) for choice in others)


def _has_few_long_passes(plan: Plan, structure: Structure, target: Target) -> bool:
    """Whether a few programs each go along one long axis several times, as for a batch norm with its channels minor."""
    kernel, schedule = plan.stages[0]
    if structure.splittable or len(structure.sequential) != 1 or 8 * schedule.programs > target.units:
        return False
    is_plain = all(isinstance(node, Reduce) and len(node.operands) == 1 for node in kernel.collectives)
    return is_plain and max(map(work, kernel.collectives)) > _WORTH_A_LAUNCH_A_PASS * schedule.programs


def _pass_by_pass(kernel: Kernel, target: Target) -> Plan:
    """With a launch for each pass, every one of them can be split."""
    parts = first_pass(kernel, kernel.collectives[0].axis)
    first, rest = (next(plans(part, target)) for part in parts)
    return Plan((*first.stages, *rest.stages), max(scratch_end(parts[0]), first.scratch_bytes, rest.scratch_bytes))


def split_plan(kernel: Kernel, axis: Var, length: int, schedule: Schedule, target: Target) -> Plan:
    """`schedule` on runs of `length`, a multiple of the axis's block, and then a kernel that combines the runs."""
    if length >= axis.size:
        return Plan((Stage(kernel, schedule),))
    partial, combine, scratch = split(kernel, axis, length)
    assert partial.split
    first = Stage(partial, replace(schedule, grid=(partial.split.part, *schedule.grid)))
    # The runs are few enough to add at once. An axis that is summed after them may still need sharing out.
    structure, is_large = analyse(combine), sum(map(traffic, combine.accesses)) > 16 * _WORTH_SPLITTING
    splittable = tuple(a for a in structure.splittable if is_large and a in kernel.axes)
    rest = _reduction(combine, replace(structure, splittable=splittable), target, _Choice(), packed=False)
    return Plan((first, *rest.stages), max(scratch, rest.scratch_bytes))


def large_accesses(kernel: Kernel) -> list[Load | Store]:
    """The accesses that decide the kernel's speed, the largest first."""
    accesses = sorted(kernel.accesses, key=lambda access: -traffic(access))
    return [access for access in accesses if traffic(access) * 8 >= traffic(accesses[0])]


def fast_axes(kernel: Kernel) -> list[Var]:
    """The axes along which large accesses are contiguous."""
    fast = []
    for access in large_accesses(kernel):
        along = [axis for axis in kernel.axes if axis in access.address.variables and contiguous_run(access, axis) > 1]
        fast += [max(along, key=lambda axis: contiguous_run(access, axis))] if along else []
    return list(dict.fromkeys(fast))


class Tiler:
    """Gives axes their blocks one at a time, so that no value's tile outgrows a budget."""

    def __init__(self, kernel: Kernel, budget: int) -> None:
        self.kernel, self.budget = kernel, budget
        self.shapes = {node.axes for node in kernel.nodes} | {c.axes | {c.axis} for c in kernel.collectives}
        self.chosen: dict[Var, int] = {}

    def tile(self, containing: Var | None = None) -> int:
        shapes = (axes for axes in self.shapes if containing is None or containing in axes)
        return max((math.prod(self.chosen.get(axis, 1) for axis in axes) for axes in shapes), default=1)

    def fix(self, axis: Var, block: int) -> None:
        self.chosen.setdefault(axis, block)

    def fill(self, axis: Var, limit: float = math.inf) -> None:
        self.fix(axis, floor_power(min(ceil_power(axis.size), limit, self.budget // self.tile(axis))))

    def blocks(self) -> dict[Var, int]:
        return {axis: self.chosen[axis] for axis in self.kernel.axes if self.chosen.get(axis, 1) > 1}


def _snug(size: int, limit: int) -> int:
    """The largest block, down to 32, that wastes little of the last tile."""
    block = min(ceil_power(size), limit)
    while block > 32 and -size % block * 8 > size:
        block //= 2
    return block


def has_short_sums(kernel: Kernel, structure: Structure) -> bool:
    """Whether there are so many results, side by side in memory, that each thread had best make its own sums."""
    is_short = not structure.resident and points(structure.sequential) <= _SHORT_SUM
    results = points(structure.parallel) * max(Counter(store.buffer for store in kernel.stores).values())
    return is_short and results >= _MANY_RESULTS and set(fast_axes(kernel)) <= set(structure.parallel)


def is_light(kernel: Kernel) -> bool:
    return len(kernel.nodes) < _LIGHT_NODES


def _pointwise(kernel: Kernel, target: Target, grid: tuple[Var, ...]) -> Stage:
    """Tiles the axes of `grid`. Any other is looped over, one step at a time."""
    if len(kernel.axes) == 1 and (sizes := _inner_dims(kernel)):
        kernel, _ = cut(kernel, kernel.axes[0], sizes)
        grid = kernel.axes
    fast = [axis for axis in fast_axes(kernel) if axis in grid][:2]
    moved = sum(map(traffic, kernel.accesses)) / points(grid)
    full = 4 * _POINTWISE_TILE if len(fast) > 1 else ceil_power(int(_PROGRAM_BYTES / moved)) if is_light(kernel) else 0
    full = min(max(full, _POINTWISE_TILE), 4 * _POINTWISE_TILE)
    crowding = len(kernel.stores) / _STORES_AT_FULL_TILE, len(kernel.accesses) / _ACCESSES_AT_FULL_TILE
    full //= ceil_power(math.ceil(max(crowding)))
    budget = max(min(floor_power(points(grid) / target.units), full), 128)
    tiler = Tiler(kernel, budget)
    if len(fast) > 1:
        narrow, wide = sorted(fast, key=lambda axis: axis.size)
        tiler.fill(narrow, math.isqrt(tiler.budget))
        tiler.fill(wide)
    elif fast and _revisits_rows(kernel):
        # Rows that are picked at random stay in the cache if one narrow slab of columns is done at a time.
        tiler.fill(fast[0], 128 // large_accesses(kernel)[0].dtype.itemsize)
        grid = (fast[0], *(axis for axis in grid if axis != fast[0]))
    elif fast:
        tiler.fill(fast[0], _snug(fast[0].size, budget))
    for axis in reversed(grid):
        tiler.fill(axis)
    looped = [axis.size for axis in kernel.axes if axis not in grid]
    most = _MOST_UNROLLED if len(looped) == 1 and is_light(kernel) else 1
    unrolled = max(count for count in range(1, most + 1) if math.prod(looped) % count == 0)
    return Stage(kernel, Schedule(tiler.blocks(), grid, unrolled=unrolled, whole_tiles=bool(looped)))


def _revisits_rows(kernel: Kernel) -> bool:
    return len(kernel.axes) > 1 and any(
        any(isinstance(variable, Indirect) for variable in access.address.variables)
        and points(access.axes) >= 2 * access.buffer.size
        for access in large_accesses(kernel)
    )


def _inner_dims(kernel: Kernel) -> list[int] | None:
    """How to cut a flat axis: around the dimension that a transposed access is contiguous along, or else into rows."""
    (axis,) = kernel.axes
    for access in large_accesses(kernel):
        for atom, coefficient in access.address.terms if contiguous_run(access, axis) == 1 else ():
            if abs(coefficient) == 1 and isinstance(atom, Division):
                quotient = atom.base.atom if atom.remainder else atom
                if isinstance(quotient, Division) and not quotient.remainder and quotient.base.atom == axis:
                    inner = (atom.high + 1) * quotient.divisor
                    if axis.size % inner == 0:
                        return [axis.size // inner, atom.high + 1, quotient.divisor]
    divisions = (division for access in kernel.accesses for division in access.address.divisions())
    width = min((division.divisor for division in divisions if division.base.atom == axis), default=1)
    return [axis.size // width, width] if width % 32 == 0 and axis.size % width == 0 else None


class _Choice(NamedTuple):
    tile: int = _REDUCTION_TILE
    per_thread: int = 16
    stages: int = 1
    least_warps: int = 4
    warps_per_unit: int = 32  # how many a split aims to keep on each multiprocessor


def _choices(kernel: Kernel, structure: Structure) -> list[_Choice]:
    """The likeliest first, by layer_norm_grad and cross_entropy_grad on an H100."""
    main = max(kernel.collectives, key=work)
    if structure.resident and structure.splittable:  # rows and columns at once, which takes many registers
        one_warp = _Choice(tile=1024, per_thread=32, stages=3, least_warps=1, warps_per_unit=8)  # needs no barriers
        wider = _Choice(tile=1024, stages=3, least_warps=2, warps_per_unit=12)
        return [one_warp, wider] if points(structure.resident) <= 1024 else [wider, wider._replace(per_thread=8)]
    if main.axis.size > _LONGEST_RESIDENT_ROW and main.axis not in structure.splittable:
        return [_Choice(tile=8192), _Choice(per_thread=32, stages=3), _Choice(tile=16384)]
    usual = [_Choice(), _Choice(per_thread=32, stages=3), _Choice(tile=8192)]
    if is_light(kernel):
        return usual
    # Every value of a tile takes registers, so a kernel with many does better with fewer elements to a thread.
    small = _Choice(tile=1024, per_thread=4)
    is_crowded = sum(node.axes == main.axes | {main.axis} for node in kernel.nodes) > _CROWDED_NODES
    return [small, *usual] if is_crowded else [*usual, small]


def _reduction(kernel: Kernel, structure: Structure, target: Target, choice: _Choice, *, packed: bool) -> Plan:
    main = max(kernel.collectives, key=work)
    # Rows that are summed only at the very end are as good as parallel.
    outer = next((axis for axis in structure.splittable if axis in main.axes and not packed), None)
    if outer and (inner := _split_inside(kernel, structure, outer, main.axis, target)):
        plan = _reduction(kernel, inner, target, choice, packed=packed)
        if len(plan.stages) > 1:
            return plan
    spread = [*structure.parallel, *([outer] if outer else [])]
    can_split = main.axis in structure.splittable and not outer and not packed
    tiler, fast = Tiler(kernel, choice.tile), fast_axes(kernel)
    for axis in structure.resident:
        tiler.fix(axis, ceil_power(axis.size))
    for axis in fast[:2]:
        if axis in spread:
            width = 256 // large_accesses(kernel)[0].dtype.itemsize
            least = 16 if traffic(large_accesses(kernel)[0]) > _CACHED_BYTES else 4  # whole memory transactions
            tiler.fill(axis, width if can_split else min(width, max(points(spread) / target.units, least)))
        elif len(fast) > 1 and fast[1] in spread and points(spread) > target.units:
            tiler.fill(axis, 128)
        elif axis.size <= _LONGEST_RESIDENT_ROW and axis not in structure.splittable and tiler.tile(axis) == 1:
            tiler.fix(axis, ceil_power(axis.size))  # several passes over it need only one read
    for axis in (main.axis, *structure.sequential):
        if axis != outer:
            tiler.fill(axis)
    tiler.budget = choice.tile // 2
    for axis in reversed(spread):
        rows = points(spread) / math.prod(tiler.chosen.get(other, 1) for other in spread)
        tiler.fill(axis, rows / (2 * target.units))
    warps = 4 if packed else min(max(floor_power(tiler.tile() / (32 * choice.per_thread)), choice.least_warps), 32)
    schedule = Schedule(tiler.blocks(), structure.parallel, warps, choice.stages)
    wanted = (
        target.units * max(choice.warps_per_unit // warps, 1) // schedule.programs
    )  # runs that would fill the machine
    if outer:
        has_wide_partials = any(c.axis == outer and points(c.axes) > 16 for c in kernel.collectives)
        runs = wanted if has_wide_partials else _MOST_PROGRAMS // schedule.programs
        trips = -(-schedule.count(outer) // max(runs, 1))
        return split_plan(kernel, outer, trips * schedule.block(outer), schedule, target)
    each = work(main) // schedule.programs
    if can_split and wanted * warps >= 32 and each > _WORTH_SPLITTING:
        trips = -(-schedule.count(main.axis) // wanted)
        return split_plan(kernel, main.axis, trips * schedule.block(main.axis), schedule, target)
    return Plan((Stage(kernel, schedule),))


def _split_inside(kernel: Kernel, structure: Structure, outer: Var, inner: Var, target: Target) -> Structure | None:
    """For a few long sums that are then added up: the structure of the first kernel, if those sums are split."""
    later = downstream(kernel, (node for node in kernel.collectives if node.axis == inner))
    is_last = all(node in later for node in kernel.collectives if node.axis == outer)
    if not is_last or inner not in structure.splittable or outer.size >= min(inner.size, 16 * target.units):
        return None
    sequential = tuple(axis for axis in structure.sequential if axis != outer)
    return replace(structure, parallel=(*structure.parallel, outer), sequential=sequential, splittable=(inner,))


def _sorting(kernel: Kernel, structure: Structure, target: Target) -> Plan:
    """Steps of a network between warps are the slowest, so it has few, unless the machine would be left idle."""
    choice = _Choice(tile=2 * _SORTED_PER_WARP if fast_axes(kernel)[:1] == [*structure.resident] else _REDUCTION_TILE)
    (stage,) = _reduction(kernel, structure, target, choice, packed=True).stages
    sorts = [node for node in kernel.collectives if isinstance(node, Sort)]
    tile = max(math.prod(map(stage.schedule.block, node.axes)) for node in sorts)
    # A network is unrolled, and must fit the instruction cache: each thread takes fewer elements that are wider.
    words = max(sum(-(-x.dtype.bits // 32) for x in node.operands) * (2 if node.precedes else 1) for node in sorts)
    wanted = max(tile * words / _SORTED_PER_WARP, 16 * target.units / stage.schedule.programs)
    return Plan((Stage(kernel, replace(stage.schedule, num_warps=floor_power(min(wanted, tile / 64, 16)))),))
