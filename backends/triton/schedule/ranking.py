"""Every family of schedules offers its plans for a kernel, each with an estimate, and one ranking orders them."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter

from hlo.backends.triton.schedule import attention, batch_sums, matrix, plain, pointwise, vector
from hlo.backends.triton.schedule.plan import Offer, Plan
from hlo.backends.triton.targets import GpuTarget
from hlo.kernel.ir import Kernel
from hlo.kernel.transform.jamming import has_gaps, jammed, jammed_window
from hlo.kernel.transform.rewrites import without_dots

# Gives its offers, the likeliest first, or none if it does not serve the kernel.
Family = Callable[[Kernel, GpuTarget], Iterable[Offer]]

FAMILIES: tuple[Family, ...] = (batch_sums.offers, matrix.offers, attention.offers, vector.offers, plain.offers)

_SECONDS = attrgetter("seconds")


def plans(kernel: Kernel, target: GpuTarget, *, strict: bool) -> Iterator[Plan]:
    """Ways to run the kernel, the likeliest first."""
    forms = _forms(kernel, strict)
    by_form = [_ranked([filter(_tiles_dots, family(form, target)) for family in FAMILIES]) for form in forms]
    # The first form was chosen for what the estimates do not see: how its loads and stores fall on memory.
    offers = chain(*(islice(offers, 1) for offers in by_form), *by_form)
    first = next(offers, None)
    if first is None:
        return plain.plans(without_dots(kernel), target)
    return (offer.plan for offer in chain([first], offers))


def _ranked(families: list[Iterator[Offer]]) -> Iterator[Offer]:
    """Each family's best comes before any runner-up, as estimates err more between families than within one."""
    best = sorted((offer for offers in families for offer in islice(offers, 1)), key=_SECONDS)
    yield from best
    yield from heapq.merge(*families, key=_SECONDS)


def _forms(kernel: Kernel, strict: bool) -> tuple[Kernel, ...]:
    """The kernel as it is, and jammed if that shares loads, the likelier first."""
    wider = kernel if kernel.dots else jammed(jammed_window(kernel, contract=not strict))
    if wider is kernel:
        return (kernel,)
    return (kernel, wider) if pointwise.is_light(kernel) and has_gaps(wider) else (wider, kernel)


def _tiles_dots(offer: Offer) -> bool:
    """Whether each product's tile runs along one axis of each side. Unlike batches may allow no such plan."""
    return all(
        sum(schedule.block(axis) > 1 for axis in axes) == count
        for kernel, schedule in offer.plan.stages
        for dot in kernel.dots
        for axes, count in ((dot.axes & dot.left.axes, 1), (dot.axes & dot.right.axes, 1), (dot.axes, 2))
    )
