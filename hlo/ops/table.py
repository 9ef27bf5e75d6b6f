"""One row for each opcode of HLO."""

from dataclasses import dataclass

from hlo.dtypes import Kind
from hlo.errors import VerifyError
from hlo.ops import compound, elementwise, indexed, linear, movement, reductions, structure
from hlo.ops.checks import Attributes, Operands, Rule, as_stated
from hlo.shape import Shape

Kinds = frozenset[Kind]
INTEGER: Kinds = frozenset({"signed", "unsigned"})
FLOAT: Kinds = frozenset({"float"})
BITS: Kinds = INTEGER | {"pred"}
INEXACT: Kinds = FLOAT | {"complex"}
NUMBER: Kinds = INTEGER | INEXACT
ARRAY: Kinds = NUMBER | {"pred"}
ANY: Kinds = ARRAY | {"other"}  # tuples and tokens too


@dataclass(frozen=True)
class OpDef:
    name: str
    arity: int
    shape: Rule
    kinds: Kinds = ARRAY  # of the operands' element types
    required: tuple[str, ...] = ()  # attributes
    variadic: bool = False  # `arity` is then the least number of operands
    elementwise: bool = False
    flops: int = 0  # the rough cost of one element, in simple f32 ops
    commutative: bool = False


def _map(
    name: str,
    arity: int,
    kinds: Kinds,
    flops: int = 1,
    shape: Rule = elementwise.same,
    required: tuple[str, ...] = (),
    commutative: bool = False,
) -> OpDef:
    return OpDef(name, arity, shape, kinds, required, elementwise=True, flops=flops, commutative=commutative)


# We read and print these, and take their stated shape on trust.
_UNCHECKED = """
    all-gather all-gather-done all-gather-start all-reduce all-reduce-done all-reduce-start all-to-all all-to-all-done
    all-to-all-start async-done async-start async-update call-done call-start collective-broadcast collective-permute
    collective-permute-done collective-permute-start collective-reduce copy-done copy-start custom-call-done
    custom-call-start dynamic-reshape fusion-done fusion-start infeed outfeed ragged-all-to-all recv
    recv-done reduce-scatter reduce-scatter-done reduce-scatter-start rng rng-get-and-update-state scaled-dot send
    send-done set-dimension-size stochastic-convert
"""

_ROWS = (
    _map("abs", 1, NUMBER, shape=elementwise.component),
    _map("acos", 1, INEXACT, 30),
    _map("acosh", 1, INEXACT, 40),
    _map("asin", 1, INEXACT, 30),
    _map("asinh", 1, INEXACT, 40),
    _map("atanh", 1, INEXACT, 40),
    _map("cbrt", 1, INEXACT, 25),
    _map("ceil", 1, FLOAT),
    _map("cosh", 1, INEXACT, 25),
    _map("cosine", 1, INEXACT, 25),
    _map("count-leading-zeros", 1, INTEGER),
    _map("erf", 1, FLOAT, 20),
    _map("exp2", 1, INEXACT, 6),
    _map("exponential", 1, INEXACT, 8),
    _map("exponential-minus-one", 1, INEXACT, 20),
    _map("floor", 1, FLOAT),
    _map("imag", 1, INEXACT, 0, elementwise.component),
    _map("is-finite", 1, FLOAT, 1, elementwise.predicate),
    _map("log", 1, INEXACT, 20),
    _map("log-plus-one", 1, INEXACT, 25),
    _map("log2", 1, INEXACT, 20),
    _map("logistic", 1, INEXACT, 16),
    _map("negate", 1, NUMBER),
    _map("not", 1, BITS),
    _map("popcnt", 1, INTEGER),
    _map("real", 1, INEXACT, 0, elementwise.component),
    _map("round-nearest-afz", 1, FLOAT, 3),
    _map("round-nearest-even", 1, FLOAT),
    _map("rsqrt", 1, INEXACT, 4),
    _map("sign", 1, NUMBER, 3),
    _map("sine", 1, INEXACT, 25),
    _map("sinh", 1, INEXACT, 25),
    _map("sqrt", 1, INEXACT, 8),
    _map("tan", 1, INEXACT, 35),
    _map("tanh", 1, INEXACT, 16),
    _map("add", 2, ARRAY, commutative=True),
    _map("and", 2, BITS, commutative=True),
    _map("atan2", 2, INEXACT, 40),
    _map("compare", 2, ARRAY, 1, elementwise.compare, ("direction",)),
    _map("complex", 2, FLOAT, 0, elementwise.make_complex),
    _map("divide", 2, NUMBER, 8),
    _map("maximum", 2, ARRAY, commutative=True),
    _map("minimum", 2, ARRAY, commutative=True),
    _map("mulhi", 2, INTEGER, 2, commutative=True),
    _map("multiply", 2, ARRAY, commutative=True),
    _map("or", 2, BITS, commutative=True),
    _map("power", 2, NUMBER, 60),
    _map("remainder", 2, INTEGER | FLOAT, 20),
    _map("shift-left", 2, INTEGER),
    _map("shift-right-arithmetic", 2, INTEGER),
    _map("shift-right-logical", 2, INTEGER),
    _map("subtract", 2, ARRAY),
    _map("xor", 2, BITS, commutative=True),
    _map("clamp", 3, ARRAY, 2, elementwise.clamp),
    _map("fma", 3, NUMBER),
    _map("select", 3, ARRAY, 1, elementwise.select),
    _map("bitcast-convert", 1, ARRAY, 0, elementwise.bitcast_convert),
    _map("convert", 1, ARRAY, 1, elementwise.convert),
    _map("reduce-precision", 1, FLOAT, 6, elementwise.reduce_precision, ("exponent_bits", "mantissa_bits")),
    OpDef("parameter", 0, as_stated, required=("number",)),
    OpDef("constant", 0, movement.constant, required=("literal",)),
    OpDef("elided-constant", 0, as_stated),  # ours, for the `constant({...})` of a dump
    OpDef("iota", 0, movement.iota, required=("iota_dimension",), flops=1),
    OpDef("bitcast", 1, movement.bitcast),
    OpDef("broadcast", 1, movement.broadcast, required=("dimensions",)),
    OpDef("concatenate", 1, movement.concatenate, required=("dimensions",), variadic=True),
    OpDef("copy", 1, movement.copy, ANY),
    OpDef("dynamic-slice", 1, movement.dynamic_slice, required=("dynamic_slice_sizes",), variadic=True),
    OpDef("dynamic-update-slice", 2, movement.dynamic_update_slice, variadic=True),
    OpDef("pad", 2, movement.pad, required=("padding",)),
    OpDef("reshape", 1, movement.reshape),
    OpDef("reverse", 1, movement.reverse, required=("dimensions",)),
    OpDef("slice", 1, movement.static_slice, required=("slice",)),
    OpDef("transpose", 1, movement.transpose, required=("dimensions",)),
    OpDef("gather", 2, indexed.gather, required=("start_index_map", "index_vector_dim", "slice_sizes")),
    OpDef(
        "scatter",
        3,
        indexed.scatter,
        required=("scatter_dims_to_operand_dims", "index_vector_dim", "to_apply"),
        variadic=True,
        flops=1,
    ),
    OpDef("map", 1, reductions.scalar_map, required=("to_apply",), variadic=True, flops=1),
    OpDef("reduce", 2, reductions.reduce, required=("dimensions", "to_apply"), variadic=True, flops=1),
    OpDef("reduce-window", 2, reductions.reduce_window, required=("to_apply",), variadic=True, flops=1),
    OpDef("select-and-scatter", 3, reductions.select_and_scatter, required=("select", "scatter"), flops=1),
    OpDef("sort", 1, reductions.sort, required=("dimensions", "to_apply"), variadic=True, flops=1),
    OpDef("topk", 1, reductions.topk, required=("k",), flops=1),
    OpDef("scan", 1, compound.scan, required=("dimensions", "num_carries", "to_apply"), variadic=True, flops=1),
    OpDef("batch-norm-grad", 5, compound.batch_norm_grad, FLOAT, ("epsilon", "feature_index"), flops=10),
    OpDef("batch-norm-inference", 5, compound.batch_norm_inference, FLOAT, ("epsilon", "feature_index"), flops=3),
    OpDef("batch-norm-training", 3, compound.batch_norm_training, FLOAT, ("epsilon", "feature_index"), flops=6),
    OpDef("cholesky", 1, linear.cholesky, INEXACT, flops=2),
    OpDef("convolution", 2, linear.convolution, required=("dim_labels",), flops=2),
    OpDef("dot", 2, linear.dot, flops=2),
    OpDef("fft", 1, linear.fft, INEXACT, ("fft_type", "fft_length"), flops=5),
    OpDef("ragged-dot", 3, linear.ragged_dot, required=("lhs_ragged_dims",), flops=2),
    OpDef("triangular-solve", 2, linear.triangular_solve, INEXACT, flops=2),
    OpDef("tuple", 0, structure.make_tuple, ANY, variadic=True),
    OpDef("get-tuple-element", 1, structure.get_tuple_element, ANY, ("index",)),
    OpDef("call", 0, structure.call, ANY, ("to_apply",), variadic=True),
    OpDef("fusion", 0, structure.fusion, ANY, ("kind", "calls"), variadic=True),
    OpDef("while", 1, structure.while_loop, ANY, ("condition", "body")),
    OpDef("conditional", 2, structure.conditional, ANY, variadic=True),
    OpDef("custom-call", 0, structure.custom_call, ANY, ("custom_call_target",), variadic=True),
    OpDef("opt-barrier", 1, structure.first_operand, ANY),
    OpDef("domain", 1, structure.first_operand, ANY),
    OpDef("add-dependency", 2, structure.first_operand, ANY),
    OpDef("after-all", 0, structure.token, ANY, variadic=True),
    OpDef("get-dimension-size", 1, structure.dimension_size, required=("dimensions",)),
    OpDef("partition-id", 0, structure.device_number),
    OpDef("replica-id", 0, structure.device_number),
    OpDef("rng-bit-generator", 1, structure.rng_bit_generator, INTEGER, ("algorithm",), flops=50),
    *(OpDef(name, 0, as_stated, ANY, variadic=True) for name in _UNCHECKED.split()),
)

OPS: dict[str, OpDef] = {row.name: row for row in _ROWS}
ELEMENTWISE: frozenset[str] = frozenset(row.name for row in _ROWS if row.elementwise)


def infer_shape(opcode: str, operands: Operands, attributes: Attributes, stated: Shape | None = None) -> Shape:
    """The shape of an op's result, or `VerifyError` if the op breaks its rule.

    A new array is row-major; tuples, calls and loops hand on the layouts that they are given. Ops such as `convert`
    and `broadcast` read what their operands leave open from `stated`.
    """
    op = OPS.get(opcode)
    if op is None:
        raise VerifyError(f"there is no opcode {opcode!r}")
    if len(operands) != op.arity and not (op.variadic and len(operands) > op.arity):
        wanted = f"{'at least ' * op.variadic}{op.arity} operand{'s' * (op.arity != 1)}"
        raise VerifyError(f"{opcode} takes {wanted}, not {len(operands)}")
    for operand in operands:
        if operand.dtype.kind not in op.kinds:
            raise VerifyError(f"{opcode} does not take an operand of {operand}")
    for key in op.required:
        if key not in attributes:
            raise VerifyError(f"{opcode} needs the attribute {key}")
    return op.shape(operands, attributes, stated)
