"""Schedules for short products that are summed over their batch, as for the gradient of attention's bias.

A CTA keeps one tile of the total, and makes that tile of each matrix in turn.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlo.backends.triton import cost
from hlo.backends.triton.schedule.plain import split_plan
from hlo.backends.triton.schedule.plan import Offer, Plan, Schedule, Stage, ceil_power
from hlo.backends.triton.targets import GpuTarget
from hlo.indexing import Var
from hlo.kernel.analysis.structure import analyse, downstream, own_axes
from hlo.kernel.ir import Kernel

_DEEPEST_BYTES = 512  # of a row of an operand
_SHORTEST_RUN = 8  # of the batch, in a split
_TOGETHER = 4  # CTAs on a multiprocessor that a split aims for
_TILES = ((64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 3), (32, 32, 4, 2), (16, 16, 4, 1))  # with warps and stages


def _batch(kernel: Kernel) -> list[Var]:
    """The axes that are summed over, if the kernel is of this kind."""
    dots, structure = kernel.dots, analyse(kernel)
    tiled = set(own_axes(kernel, dots[0]))
    are_alike = all(dot.axes == dots[0].axes and set(own_axes(kernel, dot)) == tiled for dot in dots)
    are_short = all(dot.axis.size * dot.left.dtype.itemsize <= _DEEPEST_BYTES for dot in dots)
    batch = [axis for axis in structure.sequential if all(axis != dot.axis for dot in dots)]
    is_plain = tiled <= {*structure.parallel} and dots[0].axes >= {*batch} and not structure.resident
    return batch if are_alike and are_short and is_plain and downstream(kernel, dots).isdisjoint(dots) else []


def applies(kernel: Kernel) -> bool:
    return bool(_batch(kernel))


def offers(kernel: Kernel, target: GpuTarget) -> Iterator[Offer]:
    if kernel.dots and applies(kernel):
        seconds = cost.roofline_seconds(kernel, target)
        yield from (Offer(seconds, plan) for plan in _plans(kernel, target))


def _plans(kernel: Kernel, target: GpuTarget) -> Iterator[Plan]:
    dots, structure = kernel.dots, analyse(kernel)
    tiled = sorted(own_axes(kernel, dots[0]), key=kernel.axes.index)
    depths = {dot.axis: max(ceil_power(dot.axis.size), 32 if dot.left.dtype.bits == 8 else 16) for dot in dots}
    depth_bytes = sum(depths[dot.axis] * dot.left.dtype.itemsize for dot in dots)
    longest = max(_batch(kernel), key=lambda axis: axis.size)
    for rows, columns, warps, stages in _TILES:
        if (rows + columns) * depth_bytes * (stages + 1) > target.local_bytes and stages > 1:
            continue
        blocks = {axis: max(min(ceil_power(axis.size), block), 16) for axis, block in zip(tiled, (rows, columns))}
        tma = target.has_tma and blocks[tiled[0]] >= 64
        schedule = Schedule(blocks | depths, structure.parallel, warps, stages, tma=tma)
        runs = min(_TOGETHER * target.units // schedule.ctas, longest.size // _SHORTEST_RUN)
        if runs > 1 and longest in structure.splittable:
            yield split_plan(kernel, longest, -(-longest.size // runs), schedule, target)
        else:
            yield Plan((Stage(kernel, schedule),))
