"""Ops that say nothing about values, and shorthands for other ops."""

from hlo import dtypes
from hlo.custom_calls import IDENTITY_TARGETS
from hlo.ir import Instruction, Module
from hlo.passes.expand.expression import Expr, one_or_tuple
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options


def remove_annotations(module: Module, options: Options) -> bool:
    """Ensures: no identity custom call, `add-dependency` or `get-dimension-size` of a static size."""
    return expand(
        module,
        {
            "add-dependency": lambda op, x, token: x,
            "custom-call": _identity_call,
            "get-dimension-size": _dimension_size,
        },
    )


def _identity_call(op: Instruction, *operands: Expr) -> Expr | None:
    if op.attributes["custom_call_target"] not in IDENTITY_TARGETS or not operands:
        return None
    op.attributes.pop("custom_call_has_side_effect", None)  # it only kept XLA from dropping the annotation
    return one_or_tuple(operands)


def _dimension_size(op: Instruction, x: Expr) -> Expr | None:
    return None if x.instruction.shape.dynamic else x.scalar(x.dims[op.attributes["dimensions"][0]], dtypes.S32)


def broadcast_scalar_operands(module: Module, options: Options) -> bool:
    """Ensures: every operand of a `clamp` or `select` has the dimensions of its result."""
    return expand(module, {"clamp": _with_full_operands, "select": _with_full_operands})


def _with_full_operands(op: Instruction, *operands: Expr) -> Expr | None:
    if all(operand.dims == op.dims for operand in operands):
        return None
    first, *others = (operands[1].like(operand) for operand in operands)
    return first.apply(op.opcode, *others)
