"""What a trip of a loop takes as separate kernels, which a kernel for the whole loop has to beat."""

from __future__ import annotations

import math

from hlo.ir import Computation, Instruction
from hlo.kernel.loops.ir import UNKNOWN_TRIPS
from hlo.kernel.lower.products import contracted_dims
from hlo.ops import OPS
from hlo.passes.loops.trip_count import trip_count
from hlo.passes.target import Target

_EFFICIENCY = 0.5  # against the roofline, of the short kernels in a loop
_OPS_IN_A_KERNEL = 100  # a long body is cut for other reasons too, and its ops wait for one another
_ROUTINE_LAUNCHES = 2
_ENDS_A_KERNEL = frozenset({"dot", "reduce", "scatter", "while", "conditional", "custom-call"})


def separate_seconds(loop: Instruction, target: Target) -> float:
    test = 0 if trip_count(loop) else target.launch_seconds
    return test + sum(_seconds(callee, target) for callee in loop.callees())


def _seconds(computation: Computation, target: Target) -> float:
    """A product has a kernel to itself. Reductions share one unless one needs another."""
    order = computation.post_order()
    depth: dict[Instruction, int] = {}
    for op in order:
        depth[op] = max(map(depth.__getitem__, op.operands), default=0) + (op.opcode in _ENDS_A_KERNEL)
    launches = max(depth[computation.root], sum(op.opcode == "dot" for op in order), computation.root.shape.is_tuple)
    launches += len(order) // _OPS_IN_A_KERNEL
    return launches * target.launch_seconds + sum(_work_seconds(op, target) for op in order)


def _work_seconds(op: Instruction, target: Target) -> float:
    if op.opcode == "while":
        return (trip_count(op) or UNKNOWN_TRIPS) * separate_seconds(op, target)
    if op.opcode == "custom-call":  # a factorisation, whose steps wait for one another
        return _ROUTINE_LAUNCHES * target.launch_seconds
    if op.opcode == "conditional":
        return target.launch_seconds + max(_seconds(branch, target) for branch in op.callees())
    if op.opcode == "dot":
        slowdown = max(op.operands[0].dtype.bits / target.matrix_bits, 1)
        arithmetic = 2 * op.shape.size * math.prod(contracted_dims(op)) * slowdown / target.matrix_flops_per_second
        return max(arithmetic, sum(x.shape.nbytes for x in (op, *op.operands)) / target.bytes_per_second) / _EFFICIENCY
    if op.opcode != "reduce" and not OPS[op.opcode].elementwise:
        return 0
    return OPS[op.opcode].flops * op.operands[0].shape.size / (_EFFICIENCY * target.ops_per_second)
