"""The part of the GPU's cost model that is for kernels that run a whole loop."""

from __future__ import annotations

from hlo.kernel.ir import Constant, Node, Reduce, Refusal
from hlo.kernel.loops.ir import LoopKernel
from hlo.passes.target import Target

_MAX_NODES = 4000  # which Triton takes five seconds to compile
_MAX_COOPERATING_ITEMS = 8192
_MAX_COOPERATING_NODES, _MAX_COOPERATING_REGISTERS = 2000, 256  # a thread may then have several items
_TRIP_CYCLES = 1200  # of the least that a loop of kernels takes, as does a heat equation on 8,192 points
_MAX_REGISTERS = 320  # a kernel that spills much takes half a minute to compile
_THREADS = 512  # of a CTA whose items cooperate
_LANES = 128
_REDUCTION_CYCLES = 150
_RELOAD_CYCLES = 500


def trip_cycles(kernel: LoopKernel, target: Target) -> float:
    """Raises `Refusal` for a loop that is faster as separate kernels."""
    fits = not kernel.cooperates or (kernel.items is not None and kernel.items.size <= _MAX_COOPERATING_ITEMS)
    most = (_MAX_COOPERATING_NODES, _MAX_COOPERATING_REGISTERS) if kernel.cooperates else (_MAX_NODES, _MAX_REGISTERS)
    is_small = len(kernel.nodes) <= most[0] and _registers(kernel) <= most[1]
    # As separate kernels, each reduction, each test of the data and each inner loop would take launches of its own.
    pauses = sum(isinstance(node, Reduce) for node in kernel.nodes) + len(kernel.loops) + bool(kernel.loop.proceed)
    cycles = _cycles(kernel)
    if not (fits and is_small) or (kernel.cooperates and cycles > _TRIP_CYCLES * pauses):
        raise Refusal("a trip has so much to do that it is faster as separate kernels")
    return cycles


def _inside(kernel: LoopKernel) -> set[Node]:
    trips = {loop.axis for loop in kernel.loops}
    return {node for node in kernel.nodes if not trips.isdisjoint(node.axes)}


def _registers(kernel: LoopKernel) -> int:
    """How many values a thread holds for the whole loop: the state, and what is worked out before it."""
    inside = _inside(kernel)
    hoisted = {x for node in inside for x in node.inputs if x not in inside and not isinstance(x, Constant)}
    each = -(-kernel.items.size // _THREADS) if kernel.items and kernel.cooperates else 1
    return sum(each if kernel.items in node.axes else 1 for node in (*hoisted, *kernel.loop.carried))


def _cycles(kernel: LoopKernel) -> int:
    """Roughly what one trip takes on one multiprocessor."""
    inside = _inside(kernel)
    if not kernel.cooperates or kernel.items is None:
        return len(inside)
    work = sum(-(-kernel.items.size // _LANES) if kernel.items in node.axes else 1 for node in inside)
    return work + _REDUCTION_CYCLES * sum(isinstance(node, Reduce) for node in inside) + _RELOAD_CYCLES * kernel.reloads
