"""Lowering of elementwise ops: where narrow floats round, and where a multiply and an add contract.

By default a value skips its rounding only on the way to its one user. A value with several users always rounds,
so that copies of it in different kernels agree to the bit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlo import marks
from hlo.dtypes import F32
from hlo.indexing import Index
from hlo.ir import Computation, Instruction
from hlo.kernel.ir import Argument, Compute, Constant, Function, Guard, Node, Refusal
from hlo.kernel.lower.graph import Graph, is_narrow
from hlo.kernel.lower.region import Lowering, Request, Rule, Steps
from hlo.ops import ELEMENTWISE

LN2 = math.log(2)
_MOVE_BITS = frozenset({"select", "bitcast-convert", "convert"})
# These jump at some values, so they see their operands rounded, as the source says.
DISCONTINUOUS = frozenset(
    {"compare", "is-finite", "floor", "ceil", "round-nearest-afz", "round-nearest-even", "remainder", "sign"}
    | {"reduce-precision", "power", "atan2"}
)
_TAKES_UNROUNDED = ELEMENTWISE - _MOVE_BITS - DISCONTINUOUS
_APPROXIMABLE = frozenset({"exponential", "exp2", "log", "tanh", "logistic", "erf", "rsqrt"})
_ATTRIBUTES = ("direction", "order", "exponent_bits", "mantissa_bits")


def apply(graph: Graph, op: Instruction, operands: Sequence[Node], *, approximate: bool = False) -> Node:
    """One elementwise op. Arithmetic on narrow floats gives an f32 that has yet to be rounded."""
    if op.opcode == "convert" and marks.EXACT.is_on(op) and operands[0].dtype is F32 and is_narrow(op.dtype):
        return graph.make(Compute, op.dtype, "convert", (operands[0],), (("exact", True),))
    if op.opcode == "convert":
        return graph.convert(operands[0], op.dtype)
    attributes = {key: op.attributes[key] for key in _ATTRIBUTES if key in op.attributes}
    if op.opcode in _MOVE_BITS:
        return graph.compute(op.opcode, op.dtype, *operands)
    if attributes.get("order") == "TOTAL":  # widening may lose a NaN's sign
        return graph.compute(op.opcode, op.dtype, *operands, **attributes)
    if approximate and (op.opcode in _APPROXIMABLE or _ends_logistic(graph, op, operands)):
        attributes["approximate"] = True
    return graph.compute(op.opcode, F32 if is_narrow(op.dtype) else op.dtype, *map(graph.widen, operands), **attributes)


def _ends_logistic(graph: Graph, op: Instruction, operands: Sequence[Node]) -> bool:
    """Whether it is the division in `1 / (1 + exp(x))`, JAX's form of that function, with an approximate `exp`."""
    if op.opcode != "divide" or not (isinstance(total := operands[1], Compute) and total.opcode == "add"):
        return False
    one = graph.constant(1, F32)
    return graph.widen(operands[0]) is one and any(
        a is one and isinstance(b, Compute) and b.opcode == "exponential" and b.attribute("approximate")
        for a, b in (total.operands, total.operands[::-1])
    )


def rounded(lowering: Lowering, op: Instruction, value: Node) -> Node:
    """`value` in the type of `op`, unless its one user can take it as it is."""
    if value.dtype is F32 and is_narrow(op.dtype) and op.dtype.bits == 16 and _has_one_user(lowering, op):
        (user,) = op.users
        if user.opcode in _TAKES_UNROUNDED:
            return value
    return lowering.graph.convert(value, op.dtype)


def call(graph: Graph, computation: Computation, arguments: Sequence[Node]) -> tuple[Node, ...]:
    """The results of a scalar computation, such as a combiner."""
    values = dict(zip(computation.parameters, arguments, strict=True))
    for op in computation.post_order():
        if op.opcode == "constant" and not op.dims:
            values[op] = graph.make(Constant, op.dtype, op.attributes["literal"].value.tobytes())
        elif op.opcode in ELEMENTWISE:
            values[op] = graph.convert(apply(graph, op, [values[operand] for operand in op.operands]), op.dtype)
        elif op.opcode != "parameter" and not (op.opcode == "tuple" and op is computation.root):
            raise Refusal(f"a kernel cannot hold {op.describe()} in the scalar computation %{computation.name}")
    return tuple(values[result] for result in computation.results)


def function_of(graph: Graph, computation: Computation) -> Function:
    parameters = tuple(graph.make(Argument, p.dtype, number) for number, p in enumerate(computation.parameters))
    return Function(parameters, call(graph, computation, parameters))


def as_function(combiner: str | Function, like: Node) -> Function:
    """An axis op's combiner, which may be only an op's name, for values of that node's type."""
    if isinstance(combiner, Function):
        return combiner
    graph, dtype = Graph(), like.dtype
    x, y = (graph.make(Argument, dtype, number) for number in range(2))
    wide = graph.compute(combiner, graph.widen(x).dtype, graph.widen(x), graph.widen(y))
    return Function((x, y), (graph.convert(wide, dtype),))


def _has_one_user(lowering: Lowering, op: Instruction) -> bool:
    return not lowering.region.strict and not lowering.is_shared(op)


def _product(lowering: Lowering, op: Instruction, value: Node) -> tuple[Node, ...] | None:
    """The factors of a product that may be absorbed by its user."""
    is_product = op.opcode == "multiply" and op in lowering.region.members and _has_one_user(lowering, op)
    return value.operands if is_product and isinstance(value, Compute) and value.opcode == "multiply" else None


def _contract(lowering: Lowering, op: Instruction, operands: Sequence[Node]) -> Node | None:
    """a * b + c -> fma(a, b, c), and exp(x * ln 2) -> exp2(x)."""
    graph = lowering.graph
    for side, operand in enumerate(op.operands):
        factors = _product(lowering, operand, operands[side])
        if factors is None:
            continue
        a, b = factors
        if op.opcode == "exponential":
            is_base_two = isinstance(b, Constant) and b.dtype is F32 and b.value == np.float32(LN2)
            return graph.compute("exp2", F32, a, approximate=True) if is_base_two else None
        if op.operands[0] is op.operands[1]:
            return None
        c = graph.widen(operands[1 - side])
        if op.opcode == "subtract":
            a, c = (graph.compute("negate", a.dtype, a), c) if side else (a, graph.compute("negate", c.dtype, c))
        return graph.compute("fma", a.dtype, a, b, c)
    return None


def _elementwise(lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
    operands = []
    for operand in op.operands:
        operands.append((yield Request(operand, index, guard) if operand.dims else Request(operand, (), ())))
    return value_of(lowering, op, operands)


def value_of(lowering: Lowering, op: Instruction, operands: Sequence[Node]) -> Node:
    """An elementwise op of the region, given its operands' values."""
    dtype = op.shape.dtype
    if not dtype.is_float and not op.attributes and op.opcode != "convert" and not operands[0].dtype.is_float:
        return lowering.graph.compute(op.opcode, dtype, *operands)  # most of a random number generator
    value = None
    if dtype.is_float and op.opcode in ("add", "subtract", "exponential"):
        value = _contract(lowering, op, operands)
    is_marked = marks.APPROXIMATE.is_on(op)
    approximate = (is_narrow(op.dtype) or is_marked) and not lowering.region.strict
    return rounded(lowering, op, value or apply(lowering.graph, op, operands, approximate=approximate))


RULES: dict[str, Rule] = dict.fromkeys(sorted(ELEMENTWISE), _elementwise)
