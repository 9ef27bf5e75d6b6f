"""Schedules for matrix-vector products, which take as long as reading the matrix once.

They come in long chains of a few microseconds each, so the first tile of the matrix is requested before anything else,
while the kernel that produces the vector is still running.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from hlo.backends.triton import cost
from hlo.backends.triton.schedule import pointwise
from hlo.backends.triton.schedule.plain import split_plan
from hlo.backends.triton.schedule.plan import (
    LINE_BYTES,
    SECTOR_BYTES,
    Offer,
    Plan,
    Schedule,
    Stage,
    Tiler,
    ceil_power,
    floor_power,
    is_costly,
)
from hlo.backends.triton.targets import GpuTarget
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import contiguous_run, element_bytes, matrix_operands, packing, traffic
from hlo.kernel.analysis.structure import analyse, points, work
from hlo.kernel.ir import Indirect, Kernel, Load, Reduce

_SMALLEST_MATRIX = 1 << 18  # bytes
_MOST_UNROLLED = 7  # trips; written out, their loads overlap with no gap, which gains llama_decode 2%
_WORTH_SPLITTING = 1 << 19  # bytes for one CTA
_WORTH_SPLITTING_PACKED = 1 << 16
_MOST_WORDS = 64  # of packed elements, in a thread's registers at once
_SHORTEST_RUN = 64


def _matrices(kernel: Kernel) -> tuple[list[Load], Var, Var] | None:
    """The large loads, the axis that they are summed along, and the other one."""
    if not kernel.axis_ops or not all(isinstance(node, Reduce) for node in kernel.axis_ops):
        return None
    main, structure = max(kernel.axis_ops, key=work), analyse(kernel)
    if structure.sequential != (main.axis,) or not main.axes or not matrix_operands(kernel):
        return None
    whole = [access for access in kernel.accesses if access.axes > main.axes]
    matrices = sorted((access for access in whole if isinstance(access, Load)), key=lambda load: -traffic(load))
    if len(matrices) < len(whole) or sum(map(traffic, matrices)) < _SMALLEST_MATRIX:
        return None
    vectors = [access for access in kernel.accesses if main.axis in access.axes and access not in whole]
    own = [axis for axis in structure.parallel if all(axis not in vector.axes for vector in vectors)]
    costly = sum(is_costly(node) for node in kernel.nodes if main.axis in node.axes)
    if not own or costly > 1:  # these tiles leave no registers for more
        return None
    across = max(own, key=lambda axis: (contiguous_run(matrices[0], axis), axis.size))
    if all(contiguous_run(matrices[0], axis) == 1 for axis in (main.axis, across)):  # as in a depthwise convolution
        return None
    return matrices, main.axis, across


def offers(kernel: Kernel, target: GpuTarget) -> Iterator[Offer]:
    found = _matrices(kernel)
    if found and not pointwise.has_short_sums(kernel, analyse(kernel)):
        seconds = cost.roofline_seconds(kernel, target) - target.load_seconds  # its first loads start early
        yield from (Offer(seconds, plan) for plan in _plans(kernel, target, found))


class _Shape(NamedTuple):
    results: int  # of one CTA
    warps: int
    per_thread: int  # elements of the matrices
    depth: float = math.inf  # the most that one trip sums
    splits: bool = False  # whether each trip has a CTA of its own


def _shapes(kernel: Kernel, target: GpuTarget, found: tuple[list[Load], Var, Var]) -> list[_Shape]:
    (matrix, *_), depth, _ = found
    size, packed = element_bytes(matrix), packing(matrix)
    share = floor_power(points(analyse(kernel).parallel) / (0.9 * target.units))  # with one CTA to a multiprocessor
    if contiguous_run(matrix, depth) > 1:
        usual = [_Shape(min(share, 4), 8, 32), _Shape(min(share, 8), 8, 64), _Shape(min(share, 4), 4, 64)]
        if packed and share >= 64:  # a row stays in one warp
            return [_Shape(8, 1, 64, 32 * packed[1]), _Shape(4, 1, 32, 32 * packed[1]), *usual]
        return usual
    if share * size >= LINE_BYTES:
        width = int(LINE_BYTES / size)
        usual = [_Shape(width, 16, 64), _Shape(width, 8, 64), _Shape(width // 2, 8, 32)]
    else:
        width = max(share, int(SECTOR_BYTES / size) // (2 if 4 * share * size <= SECTOR_BYTES else 1))
        usual = [_Shape(width, 16, 64), _Shape(width, 8, 64), _Shape(2 * width, 16, 64)]
    return [*_single_trips(kernel, found, share, packed[1]), *usual] if packed else usual


def _single_trips(kernel: Kernel, found: tuple[list[Load], Var, Var], share: int, per_word: int) -> Iterator[_Shape]:
    """For packed elements, which take as long to unpack as to read. A CTA asks for all its words before it waits."""
    matrices, depth, _ = found
    sector = int(SECTOR_BYTES / element_bytes(matrices[0]))
    column = len(matrices) * ceil_power(depth.size)  # elements behind one result
    narrow = min(max(share, per_word), floor_power(16 * 32 * _MOST_WORDS * per_word / column))
    widths = [narrow] if narrow >= per_word else []
    if depth in analyse(kernel).splittable:
        wider = [width for width in (sector, sector // 2, 4 * sector) if width > narrow]
        is_wasteful = narrow < sector and column * narrow * element_bytes(matrices[0]) >= _WORTH_SPLITTING_PACKED
        widths = [*wider[:1], *widths, *wider[1:]] if is_wasteful else [*widths, *wider]
    for warps, width in product((16, 8), widths):
        run = ceil_power(depth.size) * narrow // width
        if run >= _SHORTEST_RUN and column * narrow <= warps * 32 * _MOST_WORDS * per_word:
            yield _Shape(width, warps, _MOST_WORDS * per_word, run, splits=width > narrow)


def _plans(kernel: Kernel, target: GpuTarget, found: tuple[list[Load], Var, Var]) -> Iterator[Plan]:
    matrices, depth, across = found
    structure, size = analyse(kernel), element_bytes(matrices[0])
    early = tuple(load for load in matrices if not any(isinstance(v, Indirect) for v in _variables(load)))
    for width, warps, per_thread, depth_block, splits in _shapes(kernel, target, found):
        tiler = Tiler(kernel, floor_power(per_thread * 32 * warps / len(matrices)))
        tiler.fill(across, width)
        tiler.fill(depth, depth_block)
        later_trips = -(-depth.size // tiler.chosen[depth]) - 1
        unrolled = max(later_trips, 1) if later_trips <= _MOST_UNROLLED else 2
        schedule = Schedule(tiler.blocks(), structure.parallel, warps, unrolled=unrolled, early=early)
        runs = schedule.count(depth) if splits else target.units // schedule.ctas
        is_long = splits or depth.size * width * size > _WORTH_SPLITTING
        if runs > 1 and is_long and depth in structure.splittable:
            length = -(-schedule.count(depth) // runs) * schedule.block(depth)
            yield split_plan(kernel, depth, length, schedule, target)
        else:
            yield Plan((Stage(kernel, schedule),))


def _variables(load: Load) -> set[Var]:
    return {variable for expr in (load.address, *load.guard) for variable in expr.variables}
