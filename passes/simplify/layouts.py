"""Removes the layouts that an already optimised input has, so that layout assignment starts afresh."""

from hlo.builder import Builder
from hlo.ir import Instruction, Module
from hlo.passes.options import Options
from hlo.passes.simplify.rewriter import substitute
from hlo.shape import Shape, row_major, tuple_of


def decompose_bitcasts(module: Module, options: Options) -> bool:
    """Ensures that the only bitcasts left are those between a complex array and its parts."""
    changed = False
    for computation in module.computations():
        bitcasts = [instruction for instruction in computation.post_order() if instruction.opcode == "bitcast"]
        for bitcast in reversed(bitcasts):  # users first, while each still sees the layout of its operand
            source = bitcast.operands[0]
            if bitcast not in computation.instructions or bitcast.dtype.is_complex != source.dtype.is_complex:
                continue
            build = Builder(computation, bitcast.metadata)
            stored = build.transpose(source, reversed(source.shape.layout))
            substitute(computation, bitcast, as_logical_ops(stored, bitcast.shape, build))
            changed = True
    return changed


def as_logical_ops(x: Instruction, target: Shape, build: Builder) -> Instruction:
    """The array of the target's shape and layout that has the bytes of `x` in row-major order. Both are real."""
    if x.dtype is not target.dtype:
        ratio = target.dtype.itemsize // x.dtype.itemsize
        x = build.reshape(x, (x.shape.size // ratio, ratio) if ratio > 1 else (x.shape.size,))
        pieces = x.dtype.itemsize // target.dtype.itemsize
        dims = (x.dims[0], pieces) if pieces > 1 else x.dims[:1]
        x = build.op("bitcast-convert", x, shape=Shape(target.dtype, dims, row_major(len(dims))))
    major_first = target.layout[::-1]
    x = build.reshape(x, [target.dims[dimension] for dimension in major_first])
    return build.transpose(x, map(major_first.index, range(len(major_first))))


def reset_layouts(module: Module, options: Options) -> bool:
    """Ensures that arrays are row-major, but for the entry's parameters and the two sides of a bitcast."""
    changed = module.is_scheduled
    module.is_scheduled = False
    for computation in module.computations():
        stated = set(computation.parameters if computation is module.entry else ())
        for instruction in computation.instructions:
            shape = instruction.shape
            plain = _row_major(shape)
            if plain == shape or instruction in stated or instruction.opcode == "bitcast":
                continue
            if not any(user.opcode == "bitcast" for user in instruction.users):
                instruction.shape, changed = plain, True
    return changed


def _row_major(shape: Shape) -> Shape:
    if shape.is_tuple:
        return tuple_of(map(_row_major, shape.elements))
    return Shape(shape.dtype, shape.dims, row_major(len(shape.dims)), dynamic=shape.dynamic)
