"""Scatters that no kernel can do as they stand, as ones that have atomics or unique indices."""

from collections.abc import Sequence
from math import copysign, nan

from hlo.builder import combiner as combiner_of
from hlo.dtypes import F32, PRED, S32
from hlo.ir import Computation, Instruction, Module
from hlo.kernel.lower.reductions import simple_combiner
from hlo.kernel.lower.updates import is_direct
from hlo.passes.expand.expression import Expr, one_or_tuple, where
from hlo.passes.expand.rewriting import expand
from hlo.passes.expand.scatter_sorted import scatter_in_order
from hlo.passes.expand.sort_keys import Encoding
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import discard

_MOST_TARGET_PER_UPDATE = 64  # past this, converting the target there and back costs more than sorting the updates
_SMALL_TARGET = 1 << 20  # converting this many elements costs no more than a launch
_TOTAL = Encoding(total=True, descending=False)


def expand_scatter(module: Module, options: Options) -> bool:
    """Needs: plain combiners. Ensures: every scatter is direct, and under strict numerics, deterministic."""

    def scatter(op: Instruction, *operands: Expr) -> Expr | None:
        if is_direct(op, options):
            return None
        count = len(operands) // 2
        targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
        opcodes = _separate_ops(op.attributes["to_apply"])
        if opcodes is None:
            return one_or_tuple(scatter_in_order(op, targets, indices, updates, op.attributes["to_apply"], options))
        return one_or_tuple([_with_op(op, *parts, indices, options) for parts in zip(opcodes, targets, updates)])

    return expand(module, {"scatter": scatter})


def _separate_ops(combiner: Computation) -> Sequence[str] | None:
    """For each array, the associative op or subtraction that combines it, if none looks at the others."""
    count = len(combiner.parameters) // 2
    opcodes = []
    for number, result in enumerate(combiner.root.operands if count > 1 else [combiner.root]):
        part = Computation("part")
        part.parameters, part.root = combiner.parameters[number::count], result
        subtracts = result.opcode == "subtract" and list(result.operands) == part.parameters
        opcode = ("xor" if result.dtype is PRED else "subtract") if subtracts else simple_combiner(part)
        if opcode is None:
            return None
        opcodes.append(opcode)
    return opcodes


def _with_op(op: Instruction, opcode: str, target: Expr, update: Expr, indices: Expr, options: Options) -> Expr:
    if opcode == "subtract":
        opcode, update = "add", -update
    dtype = target.dtype

    def scatter(target: Expr, update: Expr) -> Expr:
        attributes = op.attributes | {"to_apply": combiner_of(opcode, target.dtype)}
        return target.apply("scatter", indices, update, **attributes)

    if is_direct((plain := scatter(target, update)).instruction, options):
        return plain
    discard(plain.builder.computation, plain.instruction)
    if target.instruction.shape.size <= max(_SMALL_TARGET, _MOST_TARGET_PER_UPDATE * update.instruction.shape.size):
        if dtype.is_float and opcode in ("maximum", "minimum"):
            keys = scatter(_ordered_integers(target, opcode), _ordered_integers(update, opcode))
            return _TOTAL.decode(keys, dtype if dtype.bits > 32 else F32).convert(dtype)
        if not dtype.is_float and opcode != "multiply":
            return scatter(target.convert(S32), update.convert(S32)).convert(dtype)
    return scatter_in_order(op, [target], indices, [update], combiner_of(opcode, dtype), options)[0]


def _ordered_integers(x: Expr, opcode: str) -> Expr:
    """Integers on which `opcode` picks what it would of the floats. A NaN must win, so it goes to that end."""
    x = x if x.dtype.bits > 32 else x.convert(F32)
    return _TOTAL.encode(where(x.differs(x), copysign(nan, 1 if opcode == "maximum" else -1), x))
