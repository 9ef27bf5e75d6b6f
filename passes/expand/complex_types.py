"""Replaces every complex array by two real ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from hlo import dtypes
from hlo.builder import Builder, combiner
from hlo.dtypes import DType
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, Module
from hlo.kernel.lower.reductions import combiner_opcode
from hlo.passes.expand import complex_math
from hlo.passes.expand.complex_math import Complex
from hlo.passes.expand.expression import Expr, make_tuple, stack
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import remove_unused
from hlo.passes.simplify.layouts import as_logical_ops
from hlo.shape import Shape, array, tuple_of

# A Complex for a complex array, and an Expr for anything else. Inside an HLO tuple, a complex array is a nested pair.
Value: TypeAlias = Any

_CARRIERS = ("tuple", "get-tuple-element", "while", "conditional", "call", "fusion", "opt-barrier", "copy")
_VIEWS = ("broadcast", "reshape", "reverse", "slice", "transpose")
_MOVES = (*_VIEWS, "concatenate", "dynamic-slice", "dynamic-update-slice", "gather", "pad")
_VARIADIC = ("reduce", "reduce-window", "scatter", "sort")


def expand_complex(module: Module, options: Options) -> bool:
    """Needs: no `fft`, `cholesky`, `triangular-solve` or `select-and-scatter` on complex numbers.

    Ensures: the only complex arrays are the entry's parameters and results. Each meets the rest of the program through
    a `bitcast` to or from a row-major real array whose last dimension holds the two parts.
    """
    if all(_is_expanded(module, computation) for computation in module.computations()):
        return False
    module.entry = _Expander(module).entry()
    module.is_scheduled = False
    return True


def _has_complex(shape: Shape) -> bool:
    return shape.dtype.is_complex or any(map(_has_complex, shape.elements))


def _touches_complex(op: Instruction) -> bool:
    return _has_complex(op.shape) or any(_has_complex(operand.shape) for operand in op.operands)


def _is_expanded(module: Module, computation: Computation) -> bool:
    touching = [op for op in computation.instructions if _has_complex(op.shape)]
    if computation is not module.entry:
        return not touching
    return all((_is_argument(op) and op is not computation.root) or _is_result(op) for op in touching)


def _is_argument(op: Instruction) -> bool:
    is_source = op.opcode == "parameter" or (op.opcode == "get-tuple-element" and _is_argument(op.operands[0]))
    return is_source and all(map(_reads_argument, op.users))


def _reads_argument(user: Instruction) -> bool:
    return user.opcode == "get-tuple-element" or (user.opcode == "bitcast" and not user.dtype.is_complex)


def _is_result(op: Instruction) -> bool:
    is_packed = op.opcode in ("tuple", "constant") or (op.opcode == "bitcast" and not op.operands[0].dtype.is_complex)
    return is_packed and all(user.opcode == "tuple" for user in op.users)


def _real_shape(shape: Shape) -> Shape:
    if shape.dtype.is_complex:
        return tuple_of([array(dtypes.component(shape.dtype), shape.dims)] * 2)
    return tuple_of(map(_real_shape, shape.elements)) if shape.is_tuple else shape


def _packed(value: Value) -> Expr:
    return make_tuple(value) if isinstance(value, Complex) else value


def _unpacked(x: Expr, shape: Shape) -> Value:
    return Complex(x.element(0), x.element(1)) if shape.dtype.is_complex else x


def _parts(values: Sequence[Value]) -> list[Expr]:
    return [part for value in values for part in (value if isinstance(value, Complex) else [value])]


def _grouped(parts: Iterator[Expr], types: Sequence[DType]) -> list[Value]:
    return [Complex(next(parts), next(parts)) if dtype.is_complex else next(parts) for dtype in types]


def _to_memory(value: Complex, shape: Shape) -> Expr:
    return stack([part.transpose(shape.layout[::-1]) for part in value], -1)


def _memory_shape(shape: Shape) -> Shape:
    return array(dtypes.component(shape.dtype), (*(shape.dims[dim] for dim in shape.layout[::-1]), 2))


def _from_memory(memory: Expr, shape: Shape) -> Complex:
    return Complex(*(memory.at(-1, part).transpose(np.argsort(shape.layout[::-1]).tolist()) for part in range(2)))


def _constant(builder: Builder, value: Any, dtype: DType) -> Complex:
    return Complex(
        *(Expr(builder, builder.constant(part, dtypes.component(dtype))) for part in (value.real, value.imag))
    )


def _import(x: Expr, shape: Shape) -> Value:
    """The value of one of the entry's parameters."""
    if not _has_complex(shape):
        return x
    if shape.is_tuple:
        return make_tuple([_packed(_import(x.element(k), element)) for k, element in enumerate(shape.elements)])
    if not shape.size:
        return _constant(x.builder, np.zeros(shape.dims), shape.dtype)
    return _from_memory(x.apply("bitcast", shape=_memory_shape(shape)), shape)


def _export(value: Value, shape: Shape) -> Expr:
    """One of the entry's results."""
    if shape.is_tuple and _has_complex(shape):
        return make_tuple([_export(_unpacked(value.element(k), leaf), leaf) for k, leaf in enumerate(shape.elements)])
    if not shape.dtype.is_complex:
        return _packed(value)
    if not shape.size:
        return Expr(value.real.builder, value.real.builder.constant(np.zeros(shape.dims), shape.dtype))
    return _to_memory(value, shape).apply("bitcast", shape=shape)


def _convert(value: Value, dtype: DType) -> Value:
    if not isinstance(value, Complex):
        real = value.convert(dtypes.component(dtype))
        return Complex(real, real.like(0)) if dtype.is_complex else real
    if dtype.is_complex:
        return value.convert(dtypes.component(dtype))
    return ~value.is_zero if dtype is dtypes.PRED else value.real.convert(dtype)


def _same_bits(value: Value, source: Shape, target: Shape) -> Value:
    """A `bitcast`, between arrays laid out as the two shapes say."""
    memory = _to_memory(value, source) if source.dtype.is_complex else value.transpose(source.layout[::-1])
    real_target = _memory_shape(target) if target.dtype.is_complex else target
    result = Expr(memory.builder, as_logical_ops(memory.instruction, real_target, memory.builder))
    return _from_memory(result, target) if target.dtype.is_complex else result


def bitcast_as_logical_ops(op: Instruction, x: Expr) -> Expr:
    """A `bitcast` between any two types, without ops that read a layout."""
    value = _same_bits(
        Complex(x.apply("real"), x.apply("imag")) if x.dtype.is_complex else x, op.operands[0].shape, op.shape
    )
    result: Expr = value.real.apply("complex", value.imag) if op.dtype.is_complex else value
    return result


def _product(op: Instruction, x: Value, y: Value) -> Value:
    """A dot or convolution is linear in each operand."""
    dtype = dtypes.component(op.dtype)

    def product(a: Expr, b: Expr) -> Expr:
        return a.convert(dtype).apply(op.opcode, b.convert(dtype), shape=array(dtype, op.dims), **op.attributes)

    if not isinstance(x, Complex):
        return y.each(lambda b: product(x, b)) if isinstance(y, Complex) else _convert(product(x, y), op.dtype)
    return complex_math.multiply(x, y, product) if isinstance(y, Complex) else x.each(lambda a: product(a, y))


def _each_part(op: Instruction, operands: Sequence[Value], **attributes: Any) -> Complex:
    """The same op on the real parts and on the imaginary parts. Real operands, such as indices, go to both."""
    shape = array(dtypes.component(op.dtype), op.dims)
    sides = ([x[side] if isinstance(x, Complex) else x for x in operands] for side in range(2))
    return Complex(*(x.apply(op.opcode, *others, shape=shape, **op.attributes | attributes) for x, *others in sides))


class _Expander:
    """Builds a new computation for each one in which complex numbers appear."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.functions: dict[Computation, Computation] = {}

    def entry(self) -> Computation:
        old, new = self.module.entry, Computation(self.module.entry.name)
        arguments = [_import(self._parameter(new, p, p.shape), p.shape) for p in old.parameters]
        return _finish(new, _export(self._body(old, new, arguments), self.module.result_shape))

    def _function(self, old: Computation) -> Computation:
        """The callee of a loop, branch or call."""
        if old not in self.functions:
            new = Computation(old.name)
            arguments = [_unpacked(self._parameter(new, p, _real_shape(p.shape)), p.shape) for p in old.parameters]
            self.functions[old] = _finish(new, _packed(self._body(old, new, arguments)))
        return self.functions[old]

    def _scalar_function(self, old: Computation, *, interleaved: bool = False, part: int | None = None) -> Computation:
        """A combiner or map with a parameter and a result for each part. A comparator's two sides alternate."""
        new, width = Computation(old.name), 2 if interleaved else 1
        arguments: list[Value] = []
        for group in (old.parameters[first : first + width] for first in range(0, len(old.parameters), width)):
            dtype = group[0].dtype
            parts = [self._parameter(new, p, array(dtypes.component(dtype))) for p in group * (1 + dtype.is_complex)]
            arguments += (_grouped(iter(parts[side::width]), [dtype])[0] for side in range(width))
        result, shape = self._body(old, new, arguments), old.root.shape
        values = [_unpacked(result.element(k), leaf) for k, leaf in enumerate(shape.elements)] or [result]
        parts = _parts(values)
        return _finish(new, make_tuple(parts) if len(parts) > 1 and part is None else parts[part or 0])

    @staticmethod
    def _parameter(computation: Computation, like: Instruction, shape: Shape) -> Expr:
        parameter = computation.add_parameter(shape, like.name)
        parameter.metadata = like.metadata
        return Expr(Builder(computation, like.metadata), parameter)

    def _body(self, old: Computation, new: Computation, arguments: Sequence[Value]) -> Value:
        values = dict(zip(old.parameters, arguments))
        for op in old.post_order():
            if op.opcode != "parameter":
                builder = Builder(new, op.metadata)
                values[op] = self._instruction(builder, op, [_rebound(values[x], builder) for x in op.operands])
        return values[old.root]

    def _instruction(self, builder: Builder, op: Instruction, operands: list[Value]) -> Value:
        if op.opcode in _CARRIERS or not _touches_complex(op):
            return self._carry(builder, op, operands)
        if op.opcode == "constant":
            return _constant(builder, op.attributes["literal"].value, op.dtype)
        if op.opcode == "iota":
            return _convert(Expr(builder, builder.iota(op.dims, op.attributes["iota_dimension"])), op.dtype)
        if op.opcode == "convert":
            return _convert(operands[0], op.dtype)
        if op.opcode == "compare":
            return complex_math.compare(op.attributes["direction"], *operands)
        if op.opcode in complex_math.RULES:
            return complex_math.RULES[op.opcode](*operands)
        if op.opcode in _MOVES:
            return _each_part(op, operands)
        if op.opcode in ("dot", "convolution"):
            return _product(op, *operands)
        if op.opcode == "bitcast":
            return _same_bits(operands[0], op.operands[0].shape, op.shape)
        if op.opcode == "bitcast-convert":
            return _same_bits(operands[0], *(array(x.dtype, x.dims) for x in (op.operands[0], op)))
        if op.opcode in _VARIADIC:
            return self._variadic(op, operands)
        if op.opcode == "map":
            return self._map(op, operands)
        raise UnsupportedError(f"cannot compile {op.describe()} on complex numbers")

    def _carry(self, builder: Builder, op: Instruction, operands: list[Value]) -> Value:
        """An op that takes no interest in element types, though its callees may."""
        if op.opcode == "copy" and _has_complex(op.shape):
            return operands[0]
        if op.opcode == "get-tuple-element" and _touches_complex(op):
            return _unpacked(operands[0].element(op.attributes["index"]), op.shape)
        inputs = [_packed(x).instruction for x in operands]
        if op.opcode == "bitcast" and inputs[0].shape != op.operands[0].shape:
            inputs = [builder.op("copy", *inputs, shape=op.operands[0].shape)]
        copy = builder.computation.add(op.clone(inputs))
        copy.shape = _real_shape(op.shape)
        for key, value in op.attributes.items():
            if isinstance(value, Computation):
                copy.attributes[key] = self._function(value)
            elif key == "branch_computations":
                copy.attributes[key] = tuple(map(self._function, value))
        return _unpacked(Expr(builder, copy), op.shape)

    def _variadic(self, op: Instruction, operands: list[Value]) -> Value:
        callee = op.attributes["to_apply"]
        if op.opcode != "sort" and combiner_opcode(callee) == "add":
            return _each_part(op, operands, to_apply=combiner("add", dtypes.component(op.dtype)))
        first, *others = _parts(operands)
        to_apply = self._scalar_function(callee, interleaved=op.opcode == "sort")
        new = first.apply(op.opcode, *others, **op.attributes | {"to_apply": to_apply})
        parts = (new.element(number) for number in range(len(new.instruction.shape.elements)))
        values = _grouped(parts, [leaf.dtype for _, leaf in op.shape.leaves()])
        return make_tuple([_packed(value) for value in values]) if op.shape.is_tuple else values[0]

    def _map(self, op: Instruction, operands: list[Value]) -> Value:
        first, *others = _parts(operands)
        callees = (self._scalar_function(op.attributes["to_apply"], part=part) for part in range(2))
        parts = (first.apply("map", *others, **op.attributes | {"to_apply": callee}) for callee in callees)
        return _grouped(parts, [op.dtype])[0]


def _rebound(value: Value, builder: Builder) -> Value:
    """The same value, but what is computed from it takes the metadata of `builder`."""
    if isinstance(value, Complex):
        return value.each(lambda part: Expr(builder, part.instruction))
    return Expr(builder, value.instruction)


def _finish(computation: Computation, root: Expr) -> Computation:
    computation.root = root.instruction
    remove_unused(computation)
    return computation
