"""The part of the GPU's cost model that is for kernels that run a whole loop."""

from __future__ import annotations

from hlo.backends.triton.schedule import loops
from hlo.backends.triton.schedule.plan import ceil_power
from hlo.backends.triton.targets import as_gpu
from hlo.kernel.ir import Reduce, Refusal
from hlo.kernel.loops.ir import LoopKernel
from hlo.passes.target import Target

_MAX_NODES = 4000  # which Triton takes five seconds to compile
_MAX_REGISTERS = 320  # a kernel that spills much takes half a minute to compile
_MAX_WIDE_NODES, _MAX_WIDE_REGISTERS = 2000, 256  # where a thread may have several elements of each value
_THREADS = 512  # of a CTA whose items cooperate
_LANES = 128
_COOPERATING_OP_CYCLES = 3  # with its share of the addresses
_REDUCTION_CYCLES = 450
_RELOAD_CYCLES = 1500


def trip_seconds(kernel: LoopKernel, target: Target) -> float:
    is_wide = kernel.cooperates or kernel.tiled
    if len(kernel.nodes) > (_MAX_WIDE_NODES if is_wide else _MAX_NODES):
        raise Refusal("its body is too large")
    if kernel.tiled:
        if not (choices := loops.tiled_choices(kernel, as_gpu(target))):
            raise Refusal("its state and its weights do not fit on one multiprocessor")
        return choices[0].trip_seconds
    if _registers(kernel) > (_MAX_WIDE_REGISTERS if is_wide else _MAX_REGISTERS):
        raise Refusal("its state is too large for registers")
    items = kernel.items.size if kernel.items else 1
    if kernel.cooperates:
        return _cooperating_cycles(kernel, items) * loops.CYCLE_SECONDS
    return kernel.ops_in_a_trip * max(loops.CYCLE_SECONDS, items / target.ops_per_second)


def _registers(kernel: LoopKernel) -> int:
    """How many values a thread holds for the whole loop: the state, and what is worked out before it."""
    each = -(-kernel.items.size // _THREADS) if kernel.items and kernel.cooperates else 1
    return sum(each if kernel.items in node.axes else 1 for node in (*kernel.hoisted, *kernel.loop.carried))


def _cooperating_cycles(kernel: LoopKernel, items: int) -> int:
    """All the items are on one multiprocessor."""
    cycles = _RELOAD_CYCLES * kernel.reloads
    for node, times in kernel.inside.items():
        each = _COOPERATING_OP_CYCLES * (max(ceil_power(items) // _LANES, 1) if kernel.items in node.axes else 1)
        cycles += times * (each + _REDUCTION_CYCLES * isinstance(node, Reduce))
    return cycles
