"""Removes the 4-bit types. Arrays stay packed in parameters, results and the state of loops, and are unpacked by the
ops that read them, which fusion then takes into the kernel that needs the values."""

from __future__ import annotations

import numpy as np

from hlo.builder import Builder
from hlo.dtypes import BF16, F4E2M1FN, S4, U4, U8, DType, integer
from hlo.ir import Computation, Instruction, Module
from hlo.passes.expand import nibbles
from hlo.passes.expand.bitcast_convert import reinterpret
from hlo.passes.expand.expression import Expr, where
from hlo.passes.expand.nibbles import WIDE, decode, encode
from hlo.passes.fusion.outline import scheduled_computations
from hlo.passes.options import Options
from hlo.shape import Shape, tuple_of

_HOLD = frozenset({"parameter", "tuple", "get-tuple-element", "while", "conditional", "opt-barrier", "custom-call"})
# These only move elements, or hand them to a scalar computation. All other operands are indices or predicates.
_MOVE = frozenset(
    {"broadcast", "reshape", "transpose", "slice", "reverse", "pad", "concatenate", "copy", "select", "gather"}
    | {"dynamic-slice", "dynamic-update-slice", "scatter", "reduce", "reduce-window", "sort", "map"}
    | {"select-and-scatter"}
)
_ON_BITS = frozenset({"popcnt", "count-leading-zeros", "shift-right-logical"})


def has_four_bit_types(module: Module) -> bool:
    return any(_is_narrow(op.shape) for computation in module.computations() for op in computation.instructions)


def pack_four_bit_types(module: Module, options: Options) -> bool:
    """Needs no calls or fusions. Ensures that no type has four bits; parameters and results become packed words."""
    if not has_four_bit_types(module):
        return False
    launched = set(scheduled_computations(module))
    for computation in module.computations():
        _Rewriter(computation, is_scalar=computation not in launched).run()
    module.result_shape = _stored(module.result_shape, packed=True)
    return True


def _is_narrow(shape: Shape) -> bool:
    return any(map(_is_narrow, shape.elements)) if shape.is_tuple else shape.dtype in WIDE


def _stored(shape: Shape, *, packed: bool) -> Shape:
    if shape.is_tuple:
        return tuple_of(_stored(element, packed=packed) for element in shape.elements)
    if shape.dtype not in WIDE:
        return shape
    return nibbles.packed_shape(shape.dims) if packed else shape.with_dtype(U8)


class _Rewriter:
    """Builds the computation anew. In a scalar one, such as a combiner, nothing is packed."""

    def __init__(self, computation: Computation, *, is_scalar: bool) -> None:
        self.computation, self.is_scalar = computation, is_scalar
        self.build = Builder(computation)
        self.new: dict[Instruction, Instruction] = {}
        self.packed: set[Instruction] = set()  # the old instructions whose new ones hold words, and not codes

    def run(self) -> None:
        computation, order = self.computation, self.computation.post_order()
        computation.instructions = {}
        for op in order:
            self.build.metadata = op.metadata
            self.new[op] = self._rewrite(op)
        computation.parameters = [self.new[parameter] for parameter in computation.parameters]
        computation.root = self._held(computation.root).instruction

    def _rewrite(self, op: Instruction) -> Instruction:
        if not any(_is_narrow(x.shape) for x in (op, *op.operands)):
            return self.computation.add(op.clone(self.new[operand] for operand in op.operands))
        is_from_codes = op.opcode == "get-tuple-element" and op.operands[0] not in self.packed
        if op.opcode in _HOLD and not (self.is_scalar or is_from_codes):
            self.packed.add(op)
            return self._like(op, [self._held(operand) for operand in op.operands], _stored(op.shape, packed=True))
        if op.opcode == "dynamic-update-slice" and (words := self._update_of_rows(op)):
            self.packed.add(op)
            return words
        if op.opcode in _HOLD | _MOVE:
            indices = _index_operands(op)
            operands = [self._value(x) if n in indices else self._codes(x) for n, x in enumerate(op.operands)]
            return self._like(op, operands, _stored(op.shape, packed=False))
        return self._arithmetic(op).instruction

    def _update_of_rows(self, op: Instruction) -> Instruction | None:
        """An update of whole rows, as of a quantised cache, stays one that can be made in place."""
        target, update, *starts = op.operands
        if target not in self.packed or not op.dims or op.dims[-1] % 2 or update.dims[-1] != op.dims[-1]:
            return None
        operands = [self._held(target), self._held(update), *map(self._value, starts)]
        return self._like(op, operands, operands[0].instruction.shape)

    def _arithmetic(self, op: Instruction) -> Expr:
        if op.opcode == "constant":
            return Expr(self.build, self.build.constant(op.attributes["literal"].value.view(np.uint8) & 15, U8))
        if op.opcode == "bitcast-convert":
            return self._reinterpreted(op)
        if op.opcode == "convert":
            (x,) = op.operands
            return encode(self._value(x), op.dtype) if op.dtype in WIDE else self._value(x, op.dtype)
        operands = [self._value(x, _operand_type(op, x)) for x in op.operands]
        if op.opcode in _ON_BITS:
            operands[0] = self._codes(op.operands[0]).convert(operands[0].dtype)
        result = Expr(self.build, self._like(op, operands, op.shape.with_dtype(WIDE.get(op.dtype, op.dtype))))
        if op.opcode == "count-leading-zeros":
            result -= 4
        if op.opcode == "shift-right-arithmetic" and op.dtype is U4:  # the top bit counts as a sign
            shift = operands[1].minimum(3)
            result = where(operands[0] > 7, (operands[0] | 0xF0) >> shift, result)
        return encode(result, op.dtype) if op.dtype in WIDE else result

    def _reinterpreted(self, op: Instruction) -> Expr:
        (x,) = op.operands
        if x.dtype in WIDE and op.dtype in WIDE:
            return self._codes(x)
        if op.dtype in WIDE:
            words = self._value(x).bitcast_convert(integer(x.dtype.bits, signed=False))
            return nibbles.split(words).convert(U8)
        return reinterpret(nibbles.join(self._codes(x), integer(op.dtype.bits, signed=False)), op.dtype)

    def _like(self, op: Instruction, operands: list[Expr], shape: Shape) -> Instruction:
        new = op.clone(operand.instruction for operand in operands)
        new.shape = shape
        return self.computation.add(new)

    def _held(self, op: Instruction) -> Expr:
        """As a tuple, a loop or the caller takes it."""
        x = Expr(self.build, self.new[op])
        if self.is_scalar or op in self.packed or not _is_narrow(op.shape):
            return x
        if not op.shape.is_tuple:
            return nibbles.pack(x)
        parts = [nibbles.pack(y) if old.dtype in WIDE else y for y, old in zip(x.elements(), op.shape.elements)]
        return parts[0].apply("tuple", *parts[1:])

    def _codes(self, op: Instruction) -> Expr:
        x = Expr(self.build, self.new[op])
        return nibbles.unpack(x, op.dims) if op in self.packed and op.dtype in WIDE else x

    def _value(self, op: Instruction, dtype: DType | None = None) -> Expr:
        fills_words = bool(op.dims) and op.dims[-1] % 2 == 0
        if op in self.packed and op.dtype in (S4, U4) and dtype and dtype.is_float and fills_words:
            return nibbles.decode_words(Expr(self.build, self.new[op]), op.dtype, dtype).reshape(op.dims)
        codes = self._codes(op)
        return decode(codes, op.dtype, dtype or WIDE[op.dtype]) if op.dtype in WIDE else codes


def _operand_type(op: Instruction, operand: Instruction) -> DType | None:
    """A product with floats takes its 4-bit side as floats that the matrix units have."""
    if op.opcode not in ("dot", "ragged-dot", "convolution"):
        return None
    floats = [x.dtype for x in op.operands if x.dtype.is_float and x.dtype.bits > 8]
    return floats[0] if floats else BF16 if operand.dtype is F4E2M1FN else None


def _index_operands(op: Instruction) -> range:
    count = len(op.operands)
    first = {"gather": 1, "dynamic-slice": 1, "dynamic-update-slice": 2}.get(op.opcode, count)
    return range(count // 2, count // 2 + 1) if op.opcode == "scatter" else range(first, count)
