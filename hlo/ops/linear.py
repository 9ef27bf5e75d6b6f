"""Shape rules of products, factorisations and Fourier transforms."""

from hlo import custom_calls, dtypes
from hlo.dtypes import DType
from hlo.ops.checks import Attributes, Operands, given_array, require, require_dimensions, without
from hlo.ops.reductions import window_positions
from hlo.ragged_dots import RaggedDims
from hlo.shape import Shape, array, tuple_of

_TRANSPOSES = ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")
_FFT_TYPES = ("FFT", "IFFT", "RFFT", "IRFFT")


def _product_type(operands: Operands, stated: Shape | None) -> DType:
    """A product may state any result type. Otherwise it has that of its wider operand."""
    if stated is not None:
        return given_array(stated).dtype
    return max((operand.dtype for operand in operands), key=lambda dtype: dtype.bits)


def dot(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    sides = []
    for side, shape in zip(("lhs", "rhs"), operands):
        batch = attributes.get(f"{side}_batch_dims", ())
        contracting = attributes.get(f"{side}_contracting_dims", ())
        named = (*batch, *contracting)
        require_dimensions(f"{side}_batch_dims with {side}_contracting_dims", named, shape.rank)
        dims = shape.dims
        sides.append(([dims[dim] for dim in batch], [dims[dim] for dim in contracting], without(dims, named)))
    (lhs_batch, lhs_contracted, lhs_free), (rhs_batch, rhs_contracted, rhs_free) = sides
    require(lhs_batch == rhs_batch, "the batch sizes {} and {} must be equal", lhs_batch, rhs_batch)
    require(
        lhs_contracted == rhs_contracted, "the contracted sizes {} and {} must be equal", lhs_contracted, rhs_contracted
    )
    return array(_product_type(operands, stated), lhs_batch + lhs_free + rhs_free)


def ragged_dot(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    (lhs, rhs, sizes), ragged = operands, attributes["lhs_ragged_dims"]
    require(len(ragged) == 1 and 0 <= ragged[0] < lhs.rank, "lhs_ragged_dims={} must be one dimension", ragged)
    require(sizes.dtype.is_integer and sizes.rank, "the groups' sizes must be a list of integers, not {}", sizes)
    dims = RaggedDims.of(attributes, lhs.rank, rhs.rank)
    require_dimensions("rhs_group_dims with the others", (*dims.batch[1], *dims.contracting[1], *dims.group), rhs.rank)
    plain = dot([lhs, rhs], attributes, stated)
    groups, outer = [rhs.dims[dim] for dim in dims.group], [lhs.dims[dim] for dim in dims.outer]
    wanted = [sizes.dims[-1]] * (dims.mode == "free")
    require(groups == wanted, "rhs_group_dims must have the sizes {}, not {}", wanted, groups)
    require(
        sizes.rank == 1 or list(sizes.dims[:-1]) == outer, "{} must be one list of sizes, or {} lists", sizes, outer
    )
    own = [lhs.dims[dim] for dim in (*dims.batch[0], *dims.free[0])] + [rhs.dims[dim] for dim in dims.free[1]]
    return array(plain.dtype, [sizes.dims[-1]] * (dims.mode == "contracting") + own)


def convolution(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    (image, kernel), labels, window = operands, attributes["dim_labels"], attributes.get("window", ())
    rank = len(labels.input_spatial) + 2
    require(image.rank == kernel.rank == rank, "dim_labels needs operands of rank {}, not {} and {}", rank, *operands)
    sizes = [kernel.dims[dim] for dim in labels.kernel_spatial]
    require([dim.size for dim in window] == sizes, "the window's size must be the kernel's, {}", sizes)

    feature_groups, batch_groups = attributes.get("feature_group_count", 1), attributes.get("batch_group_count", 1)
    batch, features = image.dims[labels.input_batch], image.dims[labels.input_feature]
    inputs, outputs = kernel.dims[labels.kernel_input_feature], kernel.dims[labels.kernel_output_feature]
    require(min(feature_groups, batch_groups) == 1, "one group count must be 1, and the other at least 1")
    require(
        features == inputs * feature_groups, "{} features are not {} groups of {}", features, feature_groups, inputs
    )
    require(outputs % (feature_groups * batch_groups) == 0, "the groups must divide the {} output features", outputs)
    require(batch % batch_groups == 0, "batch_group_count={} must divide the batch of {}", batch_groups, batch)

    dims = [0] * rank
    dims[labels.output_batch], dims[labels.output_feature] = batch // batch_groups, outputs
    positions = window_positions([image.dims[dim] for dim in labels.input_spatial], window)
    for dim, size in zip(labels.output_spatial, positions):
        dims[dim] = size
    return array(_product_type(operands, stated), dims)


def cholesky(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    _require_square(operands[0])
    return array(operands[0].dtype, operands[0].dims)


def triangular_solve(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    a, b = operands
    _require_square(a)
    transpose = attributes.get("transpose_a", "NO_TRANSPOSE")
    require(transpose in _TRANSPOSES, "transpose_a={} must be one of {}", transpose, _TRANSPOSES)
    shared = -2 if attributes.get("left_side") else -1
    fits = a.dtype is b.dtype and a.rank == b.rank and a.dims[:-2] == b.dims[:-2] and b.dims[shared] == a.dims[-1]
    require(fits, "the right-hand side {} does not fit the matrix {}", b, a)
    return array(b.dtype, b.dims)


def factorization(target: str, operands: Operands, stated: Shape) -> Shape:
    count = 2 if target == custom_calls.HOUSEHOLDER_PRODUCT else 1
    require(len(operands) == count, "{} takes {} operands, not {}", target, count, len(operands))
    a = operands[0]
    require(a.rank >= 2 and a.dtype.kind in ("float", "complex"), "{} takes inexact matrices, not {}", target, a)
    *batch, rows, columns = a.dims
    rank, real = min(rows, columns), dtypes.component(a.dtype)

    def each(dtype: DType, *dims: int) -> Shape:
        return array(dtype, (*batch, *dims))

    matrix = each(a.dtype, rows, columns)
    match target:
        case custom_calls.LU:
            return tuple_of([matrix, each(dtypes.S32, rank), each(dtypes.S32, rows)])
        case custom_calls.QR:
            return tuple_of([matrix, each(a.dtype, rank)])
        case custom_calls.HOUSEHOLDER_PRODUCT:
            scales = operands[1]
            fits = scales.dtype is a.dtype and scales.rank == a.rank - 1 and scales.dims[:-1] == a.dims[:-2]
            require(fits and scales.dims[-1] <= columns <= rows, "the scales {} do not fit the vectors {}", scales, a)
            return matrix
        case custom_calls.EIGH:
            _require_square(a)
            return tuple_of([matrix, each(real, rows)])
    if not stated.is_tuple:
        return each(real, rank)
    full = tuple_of([each(real, rank), each(a.dtype, rows, rows), each(a.dtype, columns, columns)])
    thin = tuple_of([each(real, rank), each(a.dtype, rows, rank), each(a.dtype, rank, columns)])
    return full if full.compatible(stated) else thin


def _require_square(shape: Shape) -> None:
    require(shape.rank >= 2 and shape.dims[-1] == shape.dims[-2], "{} must end in a square matrix", shape)


def fft(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    source, kind, lengths = operands[0], attributes["fft_type"], tuple(attributes["fft_length"])
    require(kind in _FFT_TYPES, "fft_type={} must be one of {}", kind, _FFT_TYPES)
    require(1 <= len(lengths) <= source.rank and min(lengths) >= 0, "fft_length={} does not fit {}", lengths, source)
    halved = (*lengths[:-1], lengths[-1] // 2 + 1 if lengths[-1] else 0)
    batch, transformed = source.dims[: -len(lengths)], source.dims[-len(lengths) :]
    require(transformed == (halved if kind == "IRFFT" else lengths), "fft_length={} does not fit {}", lengths, source)
    if kind == "RFFT":
        require(source.dtype in (dtypes.F32, dtypes.F64), "RFFT takes f32 or f64, not {}", source.dtype)
        return array(dtypes.C64 if source.dtype is dtypes.F32 else dtypes.C128, batch + halved)
    require(source.dtype.is_complex, "{} takes complex numbers, not {}", kind, source.dtype)
    return array(dtypes.component(source.dtype) if kind == "IRFFT" else source.dtype, batch + lengths)
