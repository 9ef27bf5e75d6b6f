"""Dots whose algorithm names a narrower type than their operands have."""

import math

from hlo.dtypes import BF16, F32
from hlo.ir import Instruction, Module
from hlo.kernel.lower.products import EXACT_BELOW, contracted_dims
from hlo.passes.expand.expression import Expr
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options


def convert_dot_operands(module: Module, options: Options) -> bool:
    """Rounds the f32 operands of a large `BF16_BF16_F32` dot to bf16, so that it is an ordinary dot of those."""

    def expansion(op: Instruction, lhs: Expr, rhs: Expr) -> Expr | None:
        if op.attributes.get("algorithm") != "dot_bf16_bf16_f32" or F32 not in (lhs.dtype, rhs.dtype):
            return None
        if op.shape.size * math.prod(contracted_dims(op)) < EXACT_BELOW or not options.allows("dot-in-bf16", op):
            return None
        build = lhs.builder
        operands = (build.convert(side.instruction, BF16) for side in (lhs, rhs))
        attributes = {key: value for key, value in op.attributes.items() if key != "algorithm"}
        return Expr(build, build.op("dot", *operands, shape=op.shape, **attributes))

    return options.target.has_matrix_units and not options.strict and expand(module, {"dot": expansion})
