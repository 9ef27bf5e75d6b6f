"""Checks that the expansion passes have left nothing but core HLO."""

from hlo.ir import Instruction, Module
from hlo.ops import ELEMENTWISE
from hlo.passes.expand.core import KERNEL_OPCODES, STRUCTURE
from hlo.passes.expand.scalar_computations import is_plain
from hlo.routines import is_routine


def outside_core(module: Module) -> list[Instruction]:
    return [op for computation in module.computations() for op in computation.instructions if not _is_core(op)]


def _is_core(op: Instruction) -> bool:
    if op.opcode in STRUCTURE or is_routine(op):
        return True
    if any(leaf.dtype.is_complex or not leaf.size for value in (op, *op.operands) for _, leaf in value.shape.leaves()):
        return False
    if op.opcode in ELEMENTWISE and any(operand.dims != op.dims for operand in op.operands):
        return False
    return op.opcode in KERNEL_OPCODES and all(map(is_plain, op.callees()))
