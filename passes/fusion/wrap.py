"""Gives a kernel to each instruction that was added after fusion, such as a copy that buffer reuse needs."""

from hlo.ir import Module
from hlo.passes.fusion.outline import is_fusible, outline, scheduled_computations
from hlo.passes.options import Options


def wrap(module: Module, options: Options) -> bool:
    """Put each instruction that computes, and is in no fusion, in one of its own."""
    changed = False
    for computation in scheduled_computations(module):
        for op in list(computation.instructions):
            if is_fusible(op) and op.opcode not in ("constant", "get-tuple-element") and not op.shape.is_tuple:
                scalars = [o for o in dict.fromkeys(op.operands) if o.opcode == "constant" and o.shape.size == 1]
                computation.replace(op, outline(computation, [*scalars, op], [op])[0])
                changed = True
    return changed
