"""The loop that most expansion passes share."""

from collections.abc import Callable, Mapping

from hlo.builder import Builder
from hlo.ir import Module
from hlo.passes.expand.expression import Expr
from hlo.passes.simplify.rewriter import substitute

# Takes an instruction and its operands, and gives its replacement, or None to leave it alone.
Expansion = Callable[..., Expr | None]


def expand(module: Module, expansions: Mapping[str, Expansion]) -> bool:
    """Replace each instruction whose opcode has an expansion. Callees come before their callers."""
    changed = False
    for computation in module.computations():
        if not any(instruction.opcode in expansions for instruction in computation.instructions):
            continue
        for instruction in computation.post_order():
            if instruction.opcode in expansions and instruction in computation.instructions:
                builder = Builder(computation, instruction.metadata)
                operands = (Expr(builder, operand) for operand in instruction.operands)
                if (new := expansions[instruction.opcode](instruction, *operands)) is not None:
                    substitute(computation, instruction, new.instruction)
                    changed = True
    return changed
