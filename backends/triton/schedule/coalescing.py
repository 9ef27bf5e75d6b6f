"""When a kernel had better read and write no vectors.

Triton gives each thread as long a run of a tile as the widest vector access of that shape takes. Any other load of that
shape then finds the threads of a warp a whole run apart, and the L1 cache serves only one line in a cycle.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hlo.backends.triton import cost
from hlo.backends.triton.schedule.plan import LINE_BYTES, VECTOR_BYTES, Offer, Schedule, Stage
from hlo.backends.triton.targets import GpuTarget
from hlo.indexing import Expr, Var
from hlo.kernel.analysis.accesses import first_step, packing
from hlo.kernel.analysis.structure import points
from hlo.kernel.ir import Indirect, Load, Store, axes_of

Access = Load | Store

_WARP = 32
_OPS_PER_CYCLE = 128  # of a multiprocessor
_SHORTEST = 2  # launches; a shorter kernel has too little to gain
_CLEAR_GAIN = 0.7  # of the cache's time; single elements take more instructions, which that time leaves out
_DOUBTFUL = 0.8  # rooflines that the cache takes, from which tuning tries both ways
_LIKELY = 4  # and from which it begins with single elements


def with_scalar_accesses(offers: Iterable[Offer], target: GpuTarget) -> Iterator[Offer]:
    """Where vector accesses would leave the cache as the bottleneck, an offer is joined by one without."""
    for offer in offers:
        plan, number = offer.plan, offer.plan.preparing
        kernel, schedule = stage = plan.stages[number]
        scalar = Stage(kernel, replace(schedule, is_scalar=True))
        roofline = cost.roofline_seconds(kernel, target)
        seconds = 0 if kernel.dots or roofline < _SHORTEST * target.launch_seconds else _cache_seconds(stage, target)
        if seconds <= _DOUBTFUL * roofline or _cache_seconds(scalar, target) > _CLEAR_GAIN * seconds:
            yield offer
            continue
        other = offer._replace(plan=plan._replace(stages=(*plan.stages[:number], scalar, *plan.stages[number + 1 :])))
        yield from (offer, other) if seconds < _LIKELY * roofline else (other, offer)


def _cache_seconds(stage: Stage, target: GpuTarget) -> float:
    tiles: dict[tuple[Var, ...], list[Access]] = {}
    for access in stage.kernel.accesses:
        if not packing(access):
            tiles.setdefault(tuple(axis for axis in stage.schedule.blocks if axis in access.axes), []).append(access)
    cycles = sum(_cycles(accesses, axes, stage) for axes, accesses in tiles.items() if axes)
    return cycles * _OPS_PER_CYCLE / target.ops_per_second


def _cycles(accesses: Sequence[Access], axes: Sequence[Var], stage: Stage) -> float:
    """For the accesses of one shape of tile, by the lines that the first warp's first instruction touches."""
    kernel, schedule = stage
    fast = max(reversed(axes), key=lambda axis: max(_vector(access, axis) for access in accesses))
    widest = max(_vector(access, fast) for access in accesses)
    run = 1 if schedule.is_scalar else min(widest, _room(axes, fast, schedule))
    order = [*(axis for axis in axes if axis != fast), fast]
    blocks = [schedule.block(axis) for axis in order]
    lanes = dict(zip(order, np.unravel_index(np.arange(_WARP) * run % math.prod(blocks), blocks)))
    part = {kernel.split.part} if kernel.split else set()
    cycles = 0.0
    for access in accesses:
        at = {variable: np.minimum(lanes.get(variable, 0), variable.high) for variable in access.address.variables}
        lines = len(np.unique(np.asarray(access.address.evaluate(at)) * access.dtype.itemsize // LINE_BYTES))
        repeats = math.prod(schedule.count(axis) for axis in schedule.grid if axis not in access.axes | part)
        cycles += lines * repeats * points(access.axes) / (_WARP * min(_vector(access, fast), run))
    return cycles


def _room(axes: Sequence[Var], fast: Var, schedule: Schedule) -> int:
    """The longest run that leaves no thread idle."""
    return min(max(math.prod(map(schedule.block, axes)) // (_WARP * schedule.num_warps), 1), schedule.block(fast))


def _vector(access: Access, axis: Var) -> int:
    """How many neighbours along the axis one aligned instruction can read."""
    at_random = axes_of(variable.expr for variable in access.address.variables if isinstance(variable, Indirect))
    if axis in at_random or first_step(access, axis) != 1:
        return 1

    def offsets(expr: Expr) -> list[int]:
        return [expr.offset, *(step for atom, step in expr.terms if step != 1 or axis not in atom.variables)]

    digits = (division for division in access.address.divisions() if division.base.coefficient(axis))
    bounds = (bound for digit in digits for bound in (digit.divisor, *offsets(digit.base)))
    return math.gcd(VECTOR_BYTES // access.dtype.itemsize, *offsets(access.address), *bounds)
