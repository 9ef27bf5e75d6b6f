"""The `scan` op, which JAX emits for a cumulative sum when it lowers for a GPU."""

from collections.abc import Sequence

from hlo.builder import combiner
from hlo.dtypes import DType
from hlo.ir import Instruction, Module
from hlo.kernel.lower.ordered import Cumulative
from hlo.kernel.lower.reductions import identity_value
from hlo.passes.expand.expression import Expr, counted_loop, inlined, make_tuple
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options


def expand_scan_op(module: Module, options: Options) -> bool:
    """Ensures: no `scan`. A running sum, product or extreme becomes a `reduce-window`, and any other a loop."""
    return expand(module, {"scan": lambda op, *operands: _cumulative(op, *operands) or _loop(op, *operands)})


def _identity(opcode: str, dtype: DType) -> float | None:
    if opcode == "add":
        return -0.0
    has_extremes = dtype.is_integer or (dtype.is_float and dtype.bits >= 16)  # some f8 types lack an infinity
    if opcode == "multiply" or (opcode in ("maximum", "minimum") and has_extremes):
        return identity_value(opcode, dtype)
    return None


def _cumulative(op: Instruction, x: Expr, *carries: Expr) -> Expr | None:
    body, (dimension,) = op.attributes["to_apply"], op.attributes["dimensions"]
    if not op.attributes.get("is_associative") or len(carries) != 1 or not x.dims[dimension]:
        return None
    if body.root.opcode != "tuple" or len(body.root.operands) != 2 or op.attributes["num_carries"] != 1:
        return None
    output, carry = body.root.operands
    identity = _identity(output.opcode, x.dtype)
    if output is not carry or set(output.operands) != set(body.parameters) or identity is None:
        return None
    length, backwards = x.dims[dimension], op.attributes.get("is_reverse", False)
    window = Cumulative(dimension, backwards).window(x.dims)
    totals = x.apply("reduce-window", x.scalar(identity), window=window, to_apply=combiner(output.opcode, x.dtype))
    totals = totals.apply(output.opcode, carries[0].repeat(dimension, length))
    return make_tuple([totals, totals.at(dimension, 0 if backwards else length - 1)])


def _loop(op: Instruction, *operands: Expr) -> Expr:
    body, (dimension,), carried = (op.attributes[key] for key in ("to_apply", "dimensions", "num_carries"))
    shapes = op.shape.elements or (op.shape,)
    read, written, length = len(operands) - carried, len(shapes) - carried, operands[0].dims[dimension]

    def step(i: Expr, *state: Expr) -> Sequence[Expr]:
        inputs, outputs, carries = state[:read], state[read : read + written], state[read + written :]
        i = length - 1 - i if op.attributes.get("is_reverse") else i
        new = inlined(body, [*(x.at(dimension, i) for x in inputs), *carries])
        values = [new.element(number) for number in range(len(shapes))] if body.root.shape.is_tuple else [new]
        return *inputs, *(x.set_at(dimension, i, value) for x, value in zip(outputs, values)), *values[written:]

    outputs = [operands[0].scalar(0, shape.dtype).broadcast(shape.dims, ()) for shape in shapes[:written]]
    state = [*operands[:read], *outputs, *operands[read:]]
    results = (counted_loop(length, state, step) if length else state)[read:]
    return make_tuple(results) if op.shape.is_tuple else results[0]
