"""Which results of one instruction must, or may, take an operand's memory."""

from hlo import routines
from hlo.ir import Instruction
from hlo.ops import ELEMENTWISE
from hlo.passes.context import Context
from hlo.passes.fusion import kinds

# These only rename their operands' arrays.
FORWARDING = frozenset({"tuple", "get-tuple-element", "bitcast", "opt-barrier"})


def in_place_pairs(instruction: Instruction) -> dict[int, int]:
    """For each result that is an update of an operand, the number of that operand."""
    if instruction.opcode == "fusion":
        return kinds.in_place_pairs(instruction)
    if instruction.opcode == "custom-call":
        return routines.in_place_pairs(instruction)
    if instruction.opcode == "dynamic-update-slice":
        return {0: 0}
    if instruction.opcode == "scatter":
        return {number: number for number in range(len(instruction.operands) // 2)}
    return {}


class Sharing:
    """Answers for one analysis of a module, during which no instruction may change."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pairs: dict[Instruction, kinds.Pairs] = {}

    def allows(self, instruction: Instruction, operand: int, result: int) -> bool:
        """Whether the instruction is still right when that result starts at the same address as that operand."""
        if instruction.opcode == "fusion":
            if instruction not in self._pairs:
                self._pairs[instruction] = kinds.shareable_pairs(instruction, self._context)
            return (operand, result) in self._pairs[instruction]
        if routines.is_library_call(instruction):
            return routines.may_run_in_place(instruction)
        read, written = instruction.operands[operand].shape, instruction.shape
        return (instruction.opcode in ELEMENTWISE or instruction.opcode == "copy") and (
            not read.is_tuple and read.with_dtype(written.dtype) == written and read.nbytes == written.nbytes
        )
