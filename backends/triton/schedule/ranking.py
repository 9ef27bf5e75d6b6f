"""Every family of schedules offers its plans for a kernel, each with an estimate, and one ranking orders them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter

from hlo.backends.triton import cost
from hlo.backends.triton.loop_cost import trip_seconds
from hlo.backends.triton.schedule import attention, batch_sums, matrix, plain, pointwise, vector
from hlo.backends.triton.schedule.coalescing import with_scalar_accesses
from hlo.backends.triton.schedule.plan import Offer, Plan, Schedule, instructions, large_accesses
from hlo.backends.triton.schedule.repacking import after_copies, repack_tables
from hlo.backends.triton.targets import GpuTarget, as_gpu
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import contiguous_run, is_direct_load
from hlo.kernel.analysis.structure import crowds_ctas, own_axes, work
from hlo.kernel.ir import Kernel, Load, Node, Refusal
from hlo.kernel.transform.jamming import has_gaps, jammed, jammed_window, short_axes, without_axis
from hlo.kernel.transform.renumbering import in_memory_order
from hlo.kernel.transform.rewrites import without_dots
from hlo.passes.target import CostModel, Target

# Gives its offers, the likeliest first, or none if it does not serve the kernel.
Family = Callable[[Kernel, GpuTarget], Iterable[Offer]]

_SECONDS = attrgetter("seconds")
_SUMS_SLOWDOWN = 2  # against the cost model, of a product that threads work out by themselves
_MODELS_DIFFER = 1.4  # by up to this, without either being wrong; and layouts are yet to be chosen
_MOST_INSTRUCTIONS = 10_000  # of a runner-up. Building takes seconds at this size, and over a minute at four times it
_TINY_SIDE = 4  # of a product, whose tiles would be mostly padding
_WORTH_WRITING_OUT = 1 << 20  # terms
_LEAST_REUSE = 8  # terms for each element of an array
_WORTH_ASKING = 4  # launches; asking the schedules about a shorter kernel gains too little for the time that it takes


def _as_sums(kernel: Kernel, target: GpuTarget) -> tuple[float, Kernel] | None:
    """Its time and form without the matrix units, if its products are tiny and would mostly multiply padding."""
    arithmetic = _SUMS_SLOWDOWN * sum(map(work, kernel.dots)) / target.ops_per_second
    if kernel.dots and arithmetic < cost.roofline_seconds(kernel, target) - target.launch_seconds:
        sums = in_memory_order(without_dots(kernel))
        with suppress(Refusal):
            return _SUMS_SLOWDOWN * cost.seconds(sums, target), sums
    return None


def _offers_without_matrix_units(kernel: Kernel, target: GpuTarget) -> Iterator[Offer]:
    if found := _as_sums(kernel, target):
        yield from (Offer(found[0], plan) for plan in plain.plans(found[1], target))


FAMILIES: tuple[Family, ...] = (
    *(batch_sums.offers, matrix.offers, attention.offers, vector.offers, plain.offers),
    _offers_without_matrix_units,
)


def kernel_seconds(kernel: Kernel, target: Target) -> float:
    """For fusion. What surrounds a product can force poor tiles on it, which only the schedules know."""
    gpu = as_gpu(target)
    seconds = cost.seconds(kernel, gpu)
    is_bare = len(kernel.axis_ops) == 1 and all(isinstance(side, Load) for dot in kernel.dots for side in dot.inputs)
    is_short = seconds < _WORTH_ASKING * gpu.launch_seconds
    if not kernel.dots or is_bare or (is_short and not matrix.side_work(kernel)):
        return seconds
    is_tiny = all(min(axis.size for axis in own_axes(kernel, dot)) <= _TINY_SIDE for dot in kernel.dots)
    if is_tiny and (sums := _as_sums(kernel, gpu)):
        return max(seconds, sums[0] / _MODELS_DIFFER)
    tiled = matrix.rough_seconds(kernel, gpu, enough=_MODELS_DIFFER * seconds) or 0
    if tiled <= _MODELS_DIFFER * seconds:
        return seconds
    sums = _as_sums(kernel, gpu)
    return max(seconds, min(tiled, sums[0] if sums else tiled) / _MODELS_DIFFER)


COST_MODEL = CostModel(kernel_seconds, trip_seconds)


def plans(kernel: Kernel, target: GpuTarget, *, strict: bool) -> Iterator[Plan]:
    """Ways to run the kernel, the likeliest first."""
    kernel = in_memory_order(kernel) if kernel.axis_ops and not kernel.dots else kernel
    by_form = [_offers(form, target) for form in _forms(kernel, strict)]
    copies, rest = repack_tables(kernel)
    if copies:
        repacked = _offers(_forms(rest, strict)[0], target)
        by_form.insert(0, (Offer(seconds, after_copies(copies, plan, target)) for seconds, plan in repacked))
    # The first form was chosen for what the estimates do not see: how its loads and stores fall on memory.
    offers = chain(with_scalar_accesses(chain(*(islice(offers, 1) for offers in by_form)), target), *by_form)
    first = next(offers, None)
    if first is None:
        return plain.plans(without_dots(kernel), target)
    budget = max(_MOST_INSTRUCTIONS, _instructions(first.plan))
    return (offer.plan for offer in chain([first], offers) if _instructions(offer.plan) <= budget)


def _instructions(plan: Plan) -> int:
    """About how many its longest kernel has. Each of a thread's elements gets its own copy of every op."""

    def copies(node: Node, schedule: Schedule) -> int:
        return schedule.unrolled * -(-math.prod(map(schedule.block, node.axes)) // (32 * schedule.num_warps))

    return int(
        max(sum(instructions(x) * copies(x, schedule) for x in kernel.nodes) for kernel, schedule in plan.stages)
    )


def _offers(kernel: Kernel, target: GpuTarget) -> Iterator[Offer]:
    """Each family's best comes before any runner-up, as estimates err more between families than within one."""
    families = [
        (_with_starts(offer, target) for offer in family(kernel, target) if _tiles_dots(offer)) for family in FAMILIES
    ]
    best = sorted((offer for offers in families for offer in islice(offers, 1)), key=_SECONDS)
    yield from best
    yield from heapq.merge(*families, key=_SECONDS)


def _with_starts(offer: Offer, target: GpuTarget) -> Offer:
    """No plan is done before its last CTA has started, however little each has to do."""
    ctas = sum(schedule.persistent or schedule.ctas for _, schedule in offer.plan.stages)
    return offer._replace(seconds=max(offer.seconds, ctas * target.cta_seconds))


def _forms(kernel: Kernel, strict: bool) -> tuple[Kernel, ...]:
    """The kernel as it is, and jammed or else with a short axis written out if that may pay, the likelier first."""
    wider = kernel if kernel.dots else jammed(jammed_window(kernel, contract=not strict))
    if wider is not kernel and not crowds_ctas(wider, kernel):
        return (kernel, wider) if pointwise.is_light(kernel) and has_gaps(wider) else (wider, kernel)
    axes = short_axes(kernel)
    if not axes or max(map(work, kernel.axis_ops)) < _WORTH_WRITING_OUT:
        return (kernel,)
    written = without_axis(kernel, axes[0], contract=not strict)
    if crowds_ctas(written, kernel):
        return (kernel,)
    return (written, kernel) if _takes_lanes_in_vain(kernel, axes[0]) else (kernel, written)


def _takes_lanes_in_vain(kernel: Kernel, axis: Var) -> bool:
    """Whether threads would share the axis, and exchange values along it, only for arrays that the cache holds."""
    along = [access for access in large_accesses(kernel) if contiguous_run(access, axis) > 1]
    most = max(map(work, kernel.axis_ops))
    return bool(along) and all(is_direct_load(x) and _LEAST_REUSE * x.buffer.size <= most for x in along)


def _tiles_dots(offer: Offer) -> bool:
    """Whether each product's tile runs along one axis of each side. Unlike batches may allow no such plan."""
    return all(
        sum(schedule.block(axis) > 1 for axis in axes) == count
        for kernel, schedule in offer.plan.stages
        for dot in kernel.dots
        for axes, count in ((dot.axes & dot.left.axes, 1), (dot.axes & dot.right.axes, 1), (dot.axes, 2))
    )
