"""Lowering of dot and convolution. Both are a sum of products along one axis; only their indices differ."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, F64, PRED, S8, S32, DType
from hlo.indexing import ZERO, Expr, Index, Var
from hlo.ir import Instruction
from hlo.kernel.ir import Compute, Dot, Guard, Node, Precision
from hlo.kernel.lower.arithmetic import rounded
from hlo.kernel.lower.graph import Graph, is_narrow
from hlo.kernel.lower.reductions import axes_along, fold, inner_index, window_source
from hlo.kernel.lower.region import Lowering, Request, Rule, Steps
from hlo.kernel.lower.views import guarded

SIDES = ("lhs", "rhs")
_MATRIX_TYPES = frozenset({F8E4M3FN, F8E5M2, F16, BF16, F32, F64, S8})
_ALGORITHMS: dict[str, Precision] = {  # any other takes all bits
    **dict.fromkeys(("unset", "dot_tf32_tf32_f32", "dot_f16_f16_f16", "dot_f16_f16_f32"), "default"),
    **dict.fromkeys(("dot_bf16_bf16_bf16", "dot_bf16_bf16_f32"), "default"),
    "dot_tf32_tf32_f32_x3": "tf32x3",
    "dot_bf16_bf16_f32_x3": "bf16x3",
    "dot_bf16_bf16_f32_x6": "bf16x6",
    "dot_any_f8_any_f8_f32_fast_accum": "fast",
}
EXACT_BELOW = 2**19  # products in a dot so small that TF32 would save no time
_FEW_ROWS = 32
_SHORTEST_DOT = 8  # a shorter sum would mostly multiply the matrix unit's padding


def dot_dims(dot: Instruction, side: int) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The batch, free and contracting dimensions of one operand."""
    batch = dot.attributes.get(f"{SIDES[side]}_batch_dims", ())
    contracting = dot.attributes.get(f"{SIDES[side]}_contracting_dims", ())
    free = [dim for dim in range(dot.operands[side].shape.rank) if dim not in batch and dim not in contracting]
    return batch, free, contracting


def contracted_dims(dot: Instruction) -> list[int]:
    return [dot.operands[0].dims[dim] for dim in dot_dims(dot, 0)[2]]


def free_size(dot: Instruction, side: int) -> int:
    """The rows of a dot, or its columns."""
    return math.prod(dot.operands[side].dims[dim] for dim in dot_dims(dot, side)[1])


def is_thin(dot: Instruction) -> bool:
    """Whether it multiplies so few rows by one matrix that it takes as long as reading that."""
    if dot.opcode != "dot" or dot.attributes.get("lhs_batch_dims"):
        return False
    return min(operand.shape.size for operand in dot.operands) <= _FEW_ROWS * math.prod(contracted_dims(dot))


def _arranged(dims: Sequence[int], exprs: Sequence[Expr]) -> Index:
    by_dim = dict(zip(dims, exprs, strict=True))
    return tuple(by_dim[dim] for dim in range(len(dims)))


def dot_operand_index(dot: Instruction, side: int, index: Index, inner: Index) -> Index:
    batch, free, contracting = dot_dims(dot, side)
    own = index[len(index) - len(free) :] if side else index[len(batch) : len(batch) + len(free)]
    return _arranged((*batch, *free, *contracting), (*index[: len(batch)], *own, *inner))


def window_and_features(convolution: Instruction) -> list[int]:
    """What a convolution sums over. Features are minor, so that a tile lies at one position of the window."""
    labels, kernel = convolution.attributes["dim_labels"], convolution.operands[1]
    return [kernel.dims[dim] for dim in (*labels.kernel_spatial, labels.kernel_input_feature)]


def group_count(convolution: Instruction) -> int:
    attributes = convolution.attributes
    return int(attributes.get("feature_group_count", 1) * attributes.get("batch_group_count", 1))


def total_type(op: Instruction) -> DType:
    """The type in which a dot or a convolution adds up its products."""
    if not op.dtype.is_float:
        return op.dtype
    return F64 if any(x.dtype is F64 for x in (op, *op.operands)) else F32


def multiply_and_add(total: DType) -> tuple[str, str]:
    return ("and", "or") if total is PRED else ("multiply", "add")


def is_fast(op: Instruction) -> bool:
    """Whether a dot or a convolution asks for no more precision than the matrix units have."""
    return _asked_precision(op) in ("default", "fast")


def _asked_precision(op: Instruction) -> Precision:
    """On a GPU, `high` means TF32 just as `default` does."""
    if "highest" in op.attributes.get("operand_precision", ()):
        return "highest"
    return _ALGORITHMS.get(op.attributes.get("algorithm", "unset"), "highest")


def _precision(lowering: Lowering, op: Instruction, products: int) -> Precision:
    return "highest" if lowering.region.strict or products < EXACT_BELOW else _asked_precision(op)


def _unwidened(node: Node) -> Node:
    """The narrow value that `node` is an exact copy of, or `node`."""
    if isinstance(node, Compute) and node.opcode == "convert":
        source = node.operands[0]
        if (node.dtype is F32 and is_narrow(source.dtype)) or (node.dtype is S32 and source.dtype is S8):
            return source
    return node


def _matrix_operands(graph: Graph, left: Node, right: Node, total: DType) -> tuple[Node, Node] | None:
    """Both sides in one type that the matrix units take and that loses nothing."""
    for a, b in ((_unwidened(left), _unwidened(right)), (left, right)):
        if (
            a.dtype is b.dtype
            and a.dtype in _MATRIX_TYPES
            and total is (S32 if a.dtype is S8 else F64 if a.dtype is F64 else F32)
        ):
            return a, b
    if not total.is_float:
        return None
    narrow = [side.dtype for side in (left, right) if side.dtype.bits > 8]
    common = narrow[0] if total is F32 and narrow in ([F16], [BF16]) else F16 if total is F32 and not narrow else total
    return graph.convert(left, common), graph.convert(right, common)


def sum_of_products(
    lowering: Lowering, op: Instruction, left: Node, right: Node, axes: Sequence[Var], *, may_tile: bool = True
) -> Node:
    graph, axes = lowering.graph, sorted(axes, key=lambda axis: axis.size < _SHORTEST_DOT)
    total = total_type(op)
    is_matrix = may_tile and bool(axes) and axes[0].size >= _SHORTEST_DOT and axes[0] in left.axes & right.axes
    is_matrix = is_matrix and bool(left.axes - right.axes - {*axes} and right.axes - left.axes - {*axes})
    if is_matrix and (sides := _matrix_operands(graph, left, right, total)):
        precision = _precision(lowering, op, op.shape.size * math.prod(axis.size for axis in axes))
        is_asked_for = precision in ("default", "fast") and all(operand.dtype.bits == 8 for operand in op.operands)
        if sides[0].dtype in (F8E4M3FN, F8E5M2) and not is_asked_for:  # the matrix units sum those with 14 bits
            sides = graph.convert(sides[0], F16), graph.convert(sides[1], F16)
        applies = sides[0].dtype in ((F8E4M3FN, F8E5M2) if precision == "fast" else (F32,))
        dot = graph.make(Dot, total, axes[0], *sides, precision if applies else "default")
        return rounded(lowering, op, fold(graph, "add", dot, axes[1:]))
    multiply, add = multiply_and_add(total)
    product = graph.compute(multiply, total, graph.convert(left, total), graph.convert(right, total))
    return rounded(lowering, op, fold(graph, add, product, axes))


def _dot(lowering: Lowering, dot: Instruction, index: Index, guard: Guard) -> Steps:
    inner = inner_index(lowering, dot, index, guard, contracted_dims(dot))
    left = yield Request(dot.operands[0], dot_operand_index(dot, 0, index, inner), guard)
    right = yield Request(dot.operands[1], dot_operand_index(dot, 1, index, inner), guard)
    return sum_of_products(lowering, dot, left, right, axes_along(lowering, inner))


def _convolution(lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
    (image, kernel), labels, window = op.operands, op.attributes["dim_labels"], op.attributes.get("window", ())
    inner = inner_index(lowering, op, index, guard, window_and_features(op))
    *offset, feature = inner
    batch, output_feature = index[labels.output_batch], index[labels.output_feature]
    groups = group_count(op)
    group = output_feature // (op.dims[labels.output_feature] // groups) if groups > 1 else ZERO
    if op.attributes.get("batch_group_count", 1) > 1:
        batch, image_feature = batch + group * op.dims[labels.output_batch], feature
    else:
        image_feature = feature + group * kernel.dims[labels.kernel_input_feature]
    position = [index[dim] for dim in labels.output_spatial]
    source, inside = window_source(position, offset, window, [image.dims[dim] for dim in labels.input_spatial])
    image_index = _arranged(
        (labels.input_batch, labels.input_feature, *labels.input_spatial), (batch, image_feature, *source)
    )
    left = yield from guarded(
        lowering, Request(image, image_index, guard), inside, lowering.graph.constant(0, image.dtype)
    )
    taps = [dim.size - 1 - within if dim.reversed else within for within, dim in zip(offset, window)]
    kernel_dims = (labels.kernel_input_feature, labels.kernel_output_feature, *labels.kernel_spatial)
    right = yield Request(kernel, _arranged(kernel_dims, (feature, output_feature, *taps)), guard)
    return sum_of_products(lowering, op, left, right, axes_along(lowering, inner))


RULES: dict[str, Rule] = {"dot": _dot, "convolution": _convolution}
