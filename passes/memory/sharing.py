"""Which results of one instruction must, or may, take an operand's memory."""

from hlo.ir import Instruction
from hlo.kernel.analysis import sharing
from hlo.kernel.loops.state import loop_in, updated_operands
from hlo.ops import ELEMENTWISE

# These only rename their operands' arrays.
FORWARDING = frozenset({"tuple", "get-tuple-element", "bitcast", "opt-barrier"})


def in_place_pairs(instruction: Instruction) -> dict[int, int]:
    """For each result that is an update of an operand, the number of that operand."""
    if instruction.opcode == "fusion":
        loop = loop_in(instruction)
        return updated_operands(instruction, loop) if loop else sharing.in_place_pairs(instruction)
    if instruction.opcode == "dynamic-update-slice":
        return {0: 0}
    if instruction.opcode == "scatter":
        return {number: number for number in range(len(instruction.operands) // 2)}
    return {}


def may_share(instruction: Instruction, operand: int, result: int) -> bool:
    """Whether the instruction is still right when that result starts at the same address as that operand."""
    if instruction.opcode == "fusion":
        return loop_in(instruction) is None and sharing.may_share(instruction, operand, result)
    read, written = instruction.operands[operand].shape, instruction.shape
    return (instruction.opcode in ELEMENTWISE or instruction.opcode == "copy") and (
        not read.is_tuple and read.with_dtype(written.dtype) == written and read.nbytes == written.nbytes
    )
