"""`map`, and combiners or comparators that are not plain elementwise code."""

import math
from collections.abc import Sequence

from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, Module
from hlo.ops import ELEMENTWISE
from hlo.passes.expand.expression import Expr, counted_loop, inlined, one_or_tuple
from hlo.passes.expand.rewriting import expand
from hlo.passes.expand.scalarize import find_obstacle, scalarized
from hlo.passes.options import Options
from hlo.shape import array

_TAKE_SCALAR_COMPUTATIONS = ("map", "reduce", "reduce-window", "scatter", "sort")


def is_plain(computation: Computation) -> bool:
    """Whether there are only elementwise ops on scalars, and perhaps a flat tuple as the root."""
    return all(
        (instruction.opcode in ELEMENTWISE or instruction.opcode in ("parameter", "constant")) and not instruction.dims
        for instruction in computation.instructions
        if instruction is not computation.root or instruction.opcode != "tuple"
    )


def apply_to_arrays(computation: Computation, arguments: Sequence[Expr]) -> Expr:
    """A computation from scalars to one scalar, applied at every position of `arguments`."""
    first = arguments[0]
    if not is_plain(computation):
        return first.apply("map", *arguments[1:], dimensions=tuple(range(first.rank)), to_apply=computation)
    return apply_variadic(computation, arguments)[0]


def apply_variadic(computation: Computation, arguments: Sequence[Expr]) -> list[Expr]:
    """The results of a plain computation, applied at every position of `arguments`."""
    first, root, values = arguments[0], computation.root, dict(zip(computation.parameters, arguments))
    for op in computation.post_order():
        if op.opcode == "constant":
            values[op] = first.like(Expr(first.builder, first.builder.op("constant", shape=op.shape, **op.attributes)))
        elif op.opcode not in ("parameter", "tuple"):
            head, *others = (values[operand] for operand in op.operands)
            values[op] = head.apply(op.opcode, *others, shape=array(op.dtype, first.dims), **op.attributes)
    return [values[result] for result in (root.operands if root.opcode == "tuple" else [root])]


def flatten_combiners(module: Module, options: Options) -> bool:
    """Ensures: the scalar computations of every op but `map` are plain.

    Branches become selects, and small arrays become their elements. A `reduce` whose combiner holds a loop becomes a
    loop itself. Any other op with such a computation is refused.
    """
    changed = False

    def flatten_callee(op: Instruction, *operands: Expr) -> Expr | None:
        nonlocal changed
        callee = op.attributes["to_apply"]
        if is_plain(callee):
            return None
        if (obstacle := find_obstacle(callee)) is None:
            op.attributes["to_apply"], changed = scalarized(callee), True
        elif op.opcode == "reduce":
            return _reduce_in_a_loop(op, operands)
        elif op.opcode != "map":
            raise UnsupportedError(
                f"cannot compile {op.describe()}: its scalar computation holds {obstacle.describe()}."
                " Only the interpreter runs this, with optimisation off"
            )
        return None

    return expand(module, dict.fromkeys(_TAKE_SCALAR_COMPUTATIONS, flatten_callee)) or changed


def inline_maps(module: Module, options: Options) -> bool:
    """Ensures: no `map`. One whose computation is not plain becomes a loop over its elements."""
    return expand(module, {"map": _inline_map})


def _inline_map(op: Instruction, *operands: Expr) -> Expr:
    callee = op.attributes["to_apply"]
    if is_plain(callee):
        return apply_to_arrays(callee, operands)

    def step(i: Expr, result: Expr, *inputs: Expr) -> Sequence[Expr]:
        return result.set_at(0, i, inlined(callee, [x.at(0, i) for x in inputs])), *inputs

    flat = [x.reshape([op.shape.size]) for x in operands]
    return counted_loop(op.shape.size, [flat[0].like(flat[0].scalar(0, op.dtype)), *flat], step)[0].reshape(op.dims)


def _reduce_in_a_loop(op: Instruction, operands: Sequence[Expr]) -> Expr:
    count, reduced = len(operands) // 2, sorted(op.attributes["dimensions"])
    kept = [dim for dim in range(operands[0].rank) if dim not in reduced]
    dims = [operands[0].dims[dim] for dim in kept]
    size, rows = math.prod(operands[0].dims), math.prod(dims)

    def step(i: Expr, *state: Expr) -> Sequence[Expr]:
        totals, inputs, row = state[:count], state[count:], i % rows
        new = inlined(op.attributes["to_apply"], [*(x.at(0, row) for x in totals), *(x.at(0, i) for x in inputs)])
        return *(x.set_at(0, row, value) for x, value in zip(totals, new.elements())), *inputs

    totals = [initial.broadcast([rows], ()) for initial in operands[count:]]
    inputs = [x.transpose([*reduced, *kept]).reshape([size]) for x in operands[:count]]
    return one_or_tuple([total.reshape(dims) for total in counted_loop(size, [*totals, *inputs], step)[:count]])
