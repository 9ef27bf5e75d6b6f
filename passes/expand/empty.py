"""Arrays with no elements, which kernels are never given."""

import numpy as np

from hlo.builder import Builder
from hlo.ir import Instruction, Module, has_side_effect
from hlo.passes.expand.expression import Expr, concatenate, make_tuple
from hlo.passes.expand.rewriting import Expansion, expand
from hlo.passes.options import Options
from hlo.passes.simplify.rewriter import substitute
from hlo.shape import Shape

_STRUCTURAL = frozenset({"parameter", "constant", "tuple", "while", "conditional", "call", "opt-barrier"})


def eliminate_empty_arrays(module: Module, options: Options) -> bool:
    """Ensures: an empty array is a parameter or a constant, and only tuples and control flow take one."""
    changed = False
    for computation in module.computations():
        for instruction in computation.post_order():
            if instruction in computation.instructions and _computes_nothing(instruction):
                zeros = _zeros(Builder(computation, instruction.metadata), instruction.shape)
                substitute(computation, instruction, zeros)
                changed = True
    return expand(module, {opcode: _if_empty(rule) for opcode, rule in _WITH_EMPTY_OPERAND.items()}) or changed


def _is_empty(shape: Shape) -> bool:
    return 0 in shape.dims or (bool(shape.elements) and all(map(_is_empty, shape.elements)))


def _computes_nothing(instruction: Instruction) -> bool:
    return _is_empty(instruction.shape) and instruction.opcode not in _STRUCTURAL and not has_side_effect(instruction)


def _zeros(builder: Builder, shape: Shape) -> Instruction:
    if shape.is_tuple:
        return builder.op("tuple", *(_zeros(builder, element) for element in shape.elements))
    if shape.size:
        return builder.splat(0, shape.dtype, shape.dims)
    return builder.constant(np.zeros(shape.dims), shape.dtype)


def _if_empty(rule: Expansion) -> Expansion:
    return lambda op, *operands: rule(op, *operands) if any(0 in operand.dims for operand in operands) else None


def _zero(op: Instruction, x: Expr, *others: Expr) -> Expr:
    return Expr(x.builder, _zeros(x.builder, op.shape))


def _initial_values(op: Instruction, *operands: Expr) -> Expr:
    initials = operands[len(operands) // 2 :]
    results = [x.convert(leaf.dtype).broadcast(leaf.dims, ()) for x, (_, leaf) in zip(initials, op.shape.leaves())]
    return make_tuple(results) if op.shape.is_tuple else results[0]


def _index_new_dimension(op: Instruction, indices: Expr, collapsed: str, batching: str, index_map: str) -> Expr:
    """Turn indices of no components into zeros that index a new leading dimension of the operand."""
    attributes = op.attributes
    attributes[collapsed] = (0, *(dim + 1 for dim in attributes.get(collapsed, ())))
    attributes[index_map] = (0,)
    if batching in attributes:
        attributes[batching] = tuple(dim + 1 for dim in attributes[batching])
    return indices.scalar(0).broadcast([max(size, 1) for size in indices.dims], ())


def _gather(op: Instruction, x: Expr, indices: Expr) -> Expr:
    if 0 in x.dims:
        return _zero(op, x)
    indices = _index_new_dimension(op, indices, "collapsed_slice_dims", "operand_batching_dims", "start_index_map")
    attributes = {**op.attributes, "slice_sizes": (1, *op.attributes.get("slice_sizes", ()))}
    return x.repeat(0, 1).apply("gather", indices, shape=op.shape, **attributes)


def _scatter(op: Instruction, *operands: Expr) -> Expr:
    count = len(operands) // 2
    targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    results = list(targets)
    if 0 not in updates[0].dims:
        names = ("inserted_window_dims", "input_batching_dims", "scatter_dims_to_operand_dims")
        indices = _index_new_dimension(op, indices, *names)
        first, *others = (target.repeat(0, 1) for target in targets)
        new = first.apply("scatter", *others, indices, *updates, **op.attributes)
        results = [x.reshape(targets[0].dims) for x in new.elements()]
    return make_tuple(results) if op.shape.is_tuple else results[0]


_WITH_EMPTY_OPERAND: dict[str, Expansion] = {
    "concatenate": lambda op, *xs: concatenate([x for x in xs if 0 not in x.dims], op.attributes["dimensions"][0]),
    "convolution": _zero,
    "dot": _zero,
    "dynamic-update-slice": lambda op, x, *others: x,
    "fft": _zero,
    "gather": _gather,
    "pad": lambda op, x, fill: fill.broadcast(op.dims, ()),
    "reduce": _initial_values,
    "reduce-window": _initial_values,
    "scatter": _scatter,
    "select-and-scatter": lambda op, x, source, initial: initial.broadcast(op.dims, ()),
}
