"""Dead code elimination."""

from hlo.ir import Computation, Instruction, Module
from hlo.passes.options import Options


def remove_dead_code(module: Module, options: Options) -> bool:
    """Ensures that every instruction is a parameter, has a side effect, or is needed by a root or by one that has."""
    changed = False
    for computation in module.computations():
        changed |= remove_unused(computation)
    return changed


def remove_unused(computation: Computation) -> bool:
    """Drop the dead code of one computation, and say whether it had any."""
    before = len(computation.instructions)
    for instruction in [instruction for instruction in computation.instructions if not instruction.users]:
        computation.remove_if_dead(instruction)
    return len(computation.instructions) != before


def discard(computation: Computation, instruction: Instruction) -> None:
    """Drop an instruction whatever its side effects, and keep its operands even if nothing else reads them."""
    instruction.set_operands(())
    del computation.instructions[instruction]
