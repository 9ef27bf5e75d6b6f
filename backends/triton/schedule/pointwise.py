"""Schedules in which each thread makes its results by itself: elementwise kernels, and short sums."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from hlo.backends.triton.schedule.plan import (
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
from hlo.indexing import Division, Var
from hlo.kernel.analysis.accesses import contiguous_run, traffic
from hlo.kernel.analysis.structure import Structure, points
from hlo.kernel.ir import Indirect, Kernel
from hlo.kernel.transform.rewrites import cut

_POINTWISE_TILE = 1024  # eight elements a thread
_CTA_BYTES = 8192  # an H100 starts one CTA in 1.2 ns, so a light one must move this much to keep up
_LIGHT_NODES = 24
_STORES_AT_FULL_TILE = 4  # stores come last, so all their values are in registers at once
_ACCESSES_AT_FULL_TILE = 32  # and the assembler starts all loads early
_COSTLY_INSTRUCTIONS_AT_FULL_TILE = 256  # more copies of such routines only spill, and take long to build
_MANY_ACCESSES = 80  # with one element a thread, such a kernel is spared Triton's slowest pass
_THREADS = 128
_MOST_UNROLLED = 9  # trips of a short sum, such as a row of a window
_SHORT_ROW = 8
_SHORT_SUM = 256
_MANY_RESULTS = 1 << 19  # enough to keep every multiprocessor's loads in flight


def is_light(kernel: Kernel) -> bool:
    return len(kernel.nodes) < _LIGHT_NODES


def has_short_sums(kernel: Kernel, structure: Structure, least_results: int = _MANY_RESULTS) -> bool:
    """Whether there are so many results, side by side in memory, that each thread had best make its own sums."""
    nests = ({*node.axes, node.axis}.difference(structure.parallel) for node in kernel.axis_ops)
    stored = (store.axes.difference(structure.parallel) for store in kernel.stores)
    is_short = not structure.resident and max(map(points, (*nests, *stored))) <= _SHORT_SUM
    results = points(structure.parallel) * max(Counter(store.buffer for store in kernel.stores).values())
    return is_short and results >= least_results and set(fast_axes(kernel)) <= set(structure.parallel)


def other_stages(kernel: Kernel, target: GpuTarget) -> Iterator[Stage]:
    """For tuning an elementwise kernel that is more than a plain stream: longer runs, and fewer values to a thread."""
    if len(kernel.axes) > 1 or not is_light(kernel):
        yield stage(kernel, target, kernel.axes, long_runs=True)
        yield stage(kernel, target, kernel.axes, scale=1 / 4)
        yield stage(kernel, target, kernel.axes, scale=2, long_runs=True)


def stage(
    kernel: Kernel, target: GpuTarget, grid: tuple[Var, ...], *, scale: float = 1, long_runs: bool = False
) -> Stage:
    """Tiles the axes of `grid`. Any other is looped over, one step at a time.

    `scale` is on the usual tile. With `long_runs` it follows memory as far as it can, though threads then stand idle.
    """
    if len(kernel.axes) == 1 and (sizes := _inner_dims(kernel)):
        kernel, _ = cut(kernel, kernel.axes[0], sizes)
        grid = kernel.axes
    rows = [axis for axis in grid if _is_atomic_row(kernel, axis)]
    fast = [axis for axis in fast_axes(kernel) if axis in grid and axis not in rows][:2]
    moved = sum(map(traffic, kernel.accesses)) / points(grid)
    full = 4 * _POINTWISE_TILE if len(fast) > 1 else ceil_power(int(_CTA_BYTES / moved)) if is_light(kernel) else 0
    full = min(max(full, _POINTWISE_TILE), 4 * _POINTWISE_TILE)
    crowding = len(kernel.stores) / _STORES_AT_FULL_TILE, len(kernel.accesses) / _ACCESSES_AT_FULL_TILE
    code = sum(instructions(node) for node in kernel.nodes if is_costly(node) and node.axes.issuperset(fast or grid))
    full //= ceil_power(math.ceil(max(*crowding, code / _COSTLY_INSTRUCTIONS_AT_FULL_TILE)))
    if len(kernel.accesses) >= _MANY_ACCESSES:
        full = _THREADS
    budget = max(min(floor_power(points(grid) / target.units), floor_power(scale * full)), _THREADS)
    tiler = Tiler(kernel, budget)
    for axis in rows:
        tiler.fill(axis)
    if len(fast) > 1:
        narrow, wide = sorted(fast, key=lambda axis: axis.size)
        tiler.fill(narrow, math.isqrt(tiler.budget))
        tiler.fill(wide)
    elif fast and _revisits_rows(kernel):
        # Rows that are picked at random stay in the cache if one narrow slab of columns is done at a time.
        tiler.fill(fast[0], max(128 // large_accesses(kernel)[0].dtype.itemsize, tiler.room(fast[0])))
        grid = (fast[0], *(axis for axis in grid if axis != fast[0]))
    elif fast:
        tiler.fill(fast[0], budget if long_runs else snug_block(fast[0].size, budget))
    for axis in reversed(grid):
        tiler.fill(axis)
    looped = [axis.size for axis in kernel.axes if axis not in grid]
    most = _MOST_UNROLLED if len(looped) == 1 and is_light(kernel) else 1
    unrolled = max(count for count in range(1, most + 1) if math.prod(looped) % count == 0)
    return Stage(kernel, Schedule(tiler.blocks(), grid, unrolled=unrolled, whole_tiles=bool(looped)))


def _is_atomic_row(kernel: Kernel, axis: Var) -> bool:
    """Whether atomic updates go to a few neighbours along it. Those of one warp to one sector count as one."""
    return any(store.atomic and contiguous_run(store, axis) == axis.size <= _SHORT_ROW for store in kernel.stores)


def snug_block(size: int, limit: int, least: int = 32) -> int:
    """The largest block, down to `least`, that wastes little of the last tile."""
    block = min(ceil_power(size), limit)
    while block > least and -size % block * 8 > size:
        block //= 2
    return block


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
    return (
        [axis.size // width, width]
        if (width % 32 == 0 or width >= _POINTWISE_TILE) and axis.size % width == 0
        else None
    )
