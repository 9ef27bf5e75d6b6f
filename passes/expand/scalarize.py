"""Unrolls a computation on small arrays, with its calls and branches, into elementwise ops on scalars.

The value of an array is here a NumPy array of scalar expressions, which NumPy itself can move about.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlo.builder import Builder
from hlo.evaluate import Array, Value, evaluate_instruction, flatten, movement
from hlo.evaluate.linear import dot_matrices
from hlo.ir import Computation, Instruction, branches
from hlo.ops import ELEMENTWISE
from hlo.passes.expand.expression import Expr, make_tuple, where
from hlo.passes.simplify.dead_code import remove_unused
from hlo.passes.simplify.ranges import dtype_range
from hlo.shape import array

_LARGEST_UNROLLED_ARRAY = 256


def find_obstacle(computation: Computation) -> Instruction | None:
    """An instruction that cannot be unrolled into scalar code, if there is one."""
    for op in computation.instructions:
        is_known = op.opcode in _UNROLLED or op.opcode in ("parameter", *_MOVES)
        if not is_known or any(leaf.size > _LARGEST_UNROLLED_ARRAY for _, leaf in op.shape.leaves()):
            return op
        if found := next(filter(None, map(find_obstacle, op.callees())), None):
            return found
    return None


def scalarized(computation: Computation) -> Computation:
    """A plain computation that does the same. It needs one with no obstacle."""
    flat = Computation(computation.name)
    builder = Builder(flat, computation.root.metadata)
    arguments = [_boxed(Expr(builder, flat.add_parameter(p.shape, p.name))) for p in computation.parameters]
    results = [leaf.item() for leaf in flatten(_unroll(builder, computation, arguments))]
    flat.root = (make_tuple(results) if computation.root.shape.is_tuple else results[0]).instruction
    remove_unused(flat)
    return flat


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
        last = min(x.shape[dimension] - size, dtype_range(start.item().dtype)[1])
        windows = [x.take(range(first, first + size), dimension) for first in range(last + 1)]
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
