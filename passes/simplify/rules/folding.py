"""Constant folding. Kernels compute splats and iotas for free, so what comes cheaply from those is never stored."""

import numpy as np

from hlo.builder import Builder
from hlo.evaluate import Value, evaluate_instruction
from hlo.ir import Instruction
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.simplify.match import spread
from hlo.passes.simplify.rewriter import RuleSet

RULES = RuleSet()

_MAX_ELEMENTS = 1 << 16  # in any operand or result of a fold: beyond it, a kernel is quicker than the evaluator
_MAX_GROWN_ELEMENTS = 1 << 10  # in a result that is larger than the constants that it replaces
_MAX_FREE_FLOPS = 4
_MAX_TABLE_OPS = 32

_TABLE_OPS = ("constant", "iota", "broadcast", "reshape", "slice")
_REARRANGING = ("reshape", "transpose", "slice", "reverse", "pad", "concatenate", "gather", "dynamic-slice")


@RULES.exact(*sorted(ELEMENTWISE), *_REARRANGING, "dynamic-update-slice", "reduce")
def fold_constants(root: Instruction, build: Builder) -> Instruction | None:
    """An op on constants -> its value."""
    stored = 0
    for operand in root.operands:
        leaf = _leaf(operand)
        if leaf is None or operand.shape.size > _MAX_ELEMENTS:
            return None
        if leaf.opcode == "constant" and leaf.dims:
            stored += leaf.shape.size
    limit = min(max(stored, _MAX_GROWN_ELEMENTS), _MAX_ELEMENTS)
    if root.shape.is_tuple or (root.dims and (not stored or root.shape.size > limit)):
        return None
    return build.constant(_value(root), root.dtype)


@RULES.exact(*(opcode for opcode in sorted(ELEMENTWISE) if OPS[opcode].flops > _MAX_FREE_FLOPS))
def fold_costly_table(root: Instruction, build: Builder) -> Instruction | None:
    """A division or a library function of a short iota, as in `linspace` -> its value, which is quicker to read."""
    if not root.dtype.is_float or not 1 < root.shape.size <= _MAX_GROWN_ELEMENTS:
        return None
    pending, steps, has_iota = [root], 0, False
    while pending:
        x, steps = pending.pop(), steps + 1
        is_plain = x.opcode in ELEMENTWISE or x.opcode in _TABLE_OPS
        if steps > _MAX_TABLE_OPS or not is_plain or x.shape.size > _MAX_ELEMENTS:
            return None
        has_iota |= x.opcode == "iota"
        pending += x.operands
    return build.constant(_value(root), root.dtype) if has_iota else None


def _leaf(x: Instruction) -> Instruction | None:
    """The constant or iota that `x` is, or repeats."""
    if x.opcode in ("broadcast", "reshape"):
        x = x.operands[0]
    return x if x.opcode == "iota" or "literal" in x.attributes else None


def _value(x: Instruction) -> Value:
    return evaluate_instruction(x, [_value(operand) for operand in x.operands])


@RULES.exact("constant")
def uniform_constant(root: Instruction, build: Builder) -> Instruction | None:
    """{3, 3, 3} -> broadcast(3)"""
    if not root.dims or not root.shape.size or "literal" not in root.attributes:
        return None
    value = np.ascontiguousarray(root.attributes["literal"].value).reshape(-1)
    bits = value.view(np.uint8).reshape(value.size, -1)
    if (bits[-1] != bits[0]).any() or (bits != bits[0]).any():
        return None
    return spread(build, build.constant(value[0], root.dtype), root.dims, ())


@RULES.exact("constant")
def counting_constant(root: Instruction, build: Builder) -> Instruction | None:
    """{0, 1, 2} -> iota"""
    if root.shape.rank != 1 or root.shape.size < 2 or not root.dtype.is_integer or "literal" not in root.attributes:
        return None
    is_iota = np.array_equal(root.attributes["literal"].value, np.arange(root.shape.size))
    return build.iota(root.dims, 0, root.dtype) if is_iota else None
