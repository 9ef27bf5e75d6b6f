"""`map`, and combiners or comparators that are not plain elementwise code."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlo.builder import Builder
from hlo.errors import UnsupportedError
from hlo.evaluate import Array, Value, evaluate_instruction, flatten, movement
from hlo.evaluate.linear import dot_matrices
from hlo.ir import Computation, Instruction, Module, branches
from hlo.ops import ELEMENTWISE
from hlo.passes.expand.expression import Expr, counted_loop, inlined, make_tuple, where
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import remove_unused
from hlo.shape import array

_TAKE_SCALAR_COMPUTATIONS = ("map", "reduce", "reduce-window", "scatter", "sort")
_LARGEST_UNROLLED_ARRAY = 256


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
        if (obstacle := _obstacle(callee)) is None:
            op.attributes["to_apply"], changed = _flattened(callee), True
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
        return *(x.set_at(0, row, new.element(k) if count > 1 else new) for k, x in enumerate(totals)), *inputs

    totals = [initial.broadcast([rows], ()) for initial in operands[count:]]
    inputs = [x.transpose([*reduced, *kept]).reshape([size]) for x in operands[:count]]
    results = [total.reshape(dims) for total in counted_loop(size, [*totals, *inputs], step)[:count]]
    return make_tuple(results) if count > 1 else results[0]


def _obstacle(computation: Computation) -> Instruction | None:
    """An instruction that cannot be unrolled into scalar code, if there is one."""
    for op in computation.instructions:
        is_known = op.opcode in _UNROLLED or op.opcode in ("parameter", *_MOVES)
        if not is_known or any(leaf.size > _LARGEST_UNROLLED_ARRAY for _, leaf in op.shape.leaves()):
            return op
        if found := next(filter(None, map(_obstacle, op.callees())), None):
            return found
    return None


def _flattened(computation: Computation) -> Computation:
    flat = Computation(computation.name)
    builder = Builder(flat, computation.root.metadata)
    arguments = [_boxed(Expr(builder, flat.add_parameter(p.shape, p.name))) for p in computation.parameters]
    results = [leaf.item() for leaf in flatten(_unroll(builder, computation, arguments))]
    flat.root = (make_tuple(results) if computation.root.shape.is_tuple else results[0]).instruction
    remove_unused(flat)
    return flat


# From here on, the value of an array is a NumPy array of scalar expressions, which NumPy itself can move about.


def _boxed(scalar: Any) -> Array:
    return np.asarray(scalar, object)


def _each(function: Callable[..., Expr], *arrays: Array) -> Array:
    return _boxed(np.frompyfunc(function, len(arrays), 1)(*arrays))


def _unroll(builder: Builder, computation: Computation, arguments: Sequence[Value]) -> Value:
    values = dict(zip(computation.parameters, arguments))
    for op in computation.post_order():
        operands = [values[operand] for operand in op.operands]
        if op.opcode in _MOVES:
            values[op] = movement.RULES[op.opcode](op, *operands)
        elif op.opcode != "parameter":
            values[op] = _UNROLLED[op.opcode](builder, op, *operands)
    return values[computation.root]


def _elementwise(builder: Builder, op: Instruction, *operands: Array) -> Array:
    return _each(lambda x, *others: x.apply(op.opcode, *others, shape=array(op.dtype), **op.attributes), *operands)


def _known(builder: Builder, op: Instruction) -> Array:
    value = evaluate_instruction(op, [])
    positions = np.arange(value.size).reshape(value.shape)
    return _each(lambda position: Expr(builder, builder.constant(value.flat[position], op.dtype)), positions)


def _choose(condition: Expr, x: Value, y: Value) -> Value:
    if isinstance(x, tuple):
        return tuple(_choose(condition, *pair) for pair in zip(x, y))
    return _each(lambda a, b: where(condition, a, b), x, y)


def _conditional(builder: Builder, op: Instruction, selector: Array, *arguments: Value) -> Value:
    *others, result = (_unroll(builder, branch, [argument]) for branch, argument in zip(branches(op), arguments))
    index = selector.item()
    for number, value in enumerate(others):
        result = _choose(index if index.dtype.kind == "pred" else index.equals(number), value, result)
    return result


def _dynamic_slice(builder: Builder, op: Instruction, x: Array, *starts: Array) -> Array:
    for dimension, (start, size) in enumerate(zip(starts, op.dims)):
        windows = [x.take(range(first, first + size), dimension) for first in range(x.shape[dimension] - size + 1)]
        x = windows[0]
        for first, window in enumerate(windows[1:]):
            x = _choose(start.item() > first, window, x)
    return x


def _reduce(builder: Builder, op: Instruction, *operands: Array) -> Value:
    count, reduced = len(operands) // 2, sorted(op.attributes["dimensions"])
    inputs = [np.moveaxis(x, reduced, range(len(reduced))) for x in operands[:count]]
    totals = [np.full(inputs[0].shape[len(reduced) :], initial) for initial in operands[count:]]
    for index in np.ndindex(inputs[0].shape):
        place = index[len(reduced) :]
        arguments = [*(_boxed(total[place]) for total in totals), *(_boxed(x[index]) for x in inputs)]
        for total, value in zip(totals, flatten(_unroll(builder, op.attributes["to_apply"], arguments))):
            total[place] = value.item()
    return tuple(totals) if count > 1 else totals[0]


def _dot(builder: Builder, op: Instruction, *operands: Array) -> Array:
    lhs, rhs = dot_matrices(op, *(_each(lambda scalar: scalar.convert(op.dtype), x) for x in operands))
    products = (_each(Expr.__mul__, lhs[:, :, k, None], rhs[:, None, k]) for k in range(lhs.shape[2]))
    return functools.reduce(functools.partial(_each, Expr.__add__), products).reshape(op.dims)


def _map(builder: Builder, op: Instruction, *operands: Array) -> Array:
    return _each(lambda *xs: _unroll(builder, op.attributes["to_apply"], [_boxed(x) for x in xs]).item(), *operands)


def _call(builder: Builder, op: Instruction, *operands: Value) -> Value:
    return _unroll(builder, op.callees()[0], operands)


_MOVES = frozenset(
    {"broadcast", "concatenate", "copy", "pad", "reshape", "reverse", "slice", "transpose"}
    | {"tuple", "get-tuple-element", "opt-barrier"}
)

_UNROLLED: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "call": _call,
    "conditional": _conditional,
    "constant": _known,
    "dot": _dot,
    "dynamic-slice": _dynamic_slice,
    "fusion": _call,
    "iota": _known,
    "map": _map,
    "reduce": _reduce,
}
