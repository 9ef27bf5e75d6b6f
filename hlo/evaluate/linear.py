"""Products, factorisations and Fourier transforms."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hlo.evaluate.elementwise import multiply
from hlo.evaluate.movement import along
from hlo.evaluate.values import SHORT_FOLD, Array, Value, convert, native, widen, widest
from hlo.evaluate.windows import taps
from hlo.ir import Instruction
from hlo.ragged_dots import RaggedDims


def _factors(op: Instruction, *operands: Array) -> list[Array]:
    return [convert(x, widest(op.dtype)) for x in operands]


def _grouped(x: Array, *groups: Sequence[int]) -> Array:
    """`x` with one dimension for each group of its own."""
    sizes = [math.prod(x.shape[dim] for dim in group) for group in groups]
    return x.transpose([dim for group in groups for dim in group]).reshape(sizes)


def dot_matrices(dot: Instruction, lhs: Array, rhs: Array) -> tuple[Array, Array]:
    """The operands of a dot as two stacks of matrices to multiply."""
    matrices = []
    for side, x in (("lhs", lhs), ("rhs", rhs)):
        batch = dot.attributes.get(f"{side}_batch_dims", ())
        contracting = dot.attributes.get(f"{side}_contracting_dims", ())
        free = [dim for dim in range(x.ndim) if dim not in (*batch, *contracting)]
        matrices.append(_grouped(x, batch, free, contracting))
    return matrices[0], matrices[1].swapaxes(1, 2)


def _dot(op: Instruction, lhs: Array, rhs: Array) -> Array:
    lhs, rhs = dot_matrices(op, lhs, rhs)
    is_exact_in_result = all(np.can_cast(x.dtype, op.dtype.numpy) for x in (lhs, rhs))
    if lhs.shape[-1] > SHORT_FOLD or not is_exact_in_result:
        return convert(np.matmul(*_factors(op, lhs, rhs)), op.dtype).reshape(op.dims)
    lhs, rhs = (native(convert(x, op.dtype)) for x in (lhs, rhs))
    total = np.zeros((*lhs.shape[:2], rhs.shape[2]), lhs.dtype)
    for k in range(lhs.shape[-1]):
        total += multiply(lhs[:, :, k, None], rhs[:, None, k])
    return convert(total, op.dtype).reshape(op.dims)


def _ragged_dot(op: Instruction, lhs: Array, rhs: Array, sizes: Array) -> Array:
    """A row in no group gives zeros. A negative size counts as zero."""
    dims = RaggedDims.of(op.attributes, lhs.ndim, rhs.ndim)
    if dims.mode == "batch":
        return _dot(op, lhs, rhs)
    outer, length, groups = [lhs.shape[dim] for dim in dims.outer], lhs.shape[dims.ragged], sizes.shape[-1]
    ends = np.broadcast_to(sizes.astype(float).clip(0).cumsum(-1), (*outer, groups))
    owners = (ends[..., None, :] <= np.arange(length)[:, None]).sum(-1)
    walked = [lhs.shape[dim] for dim in dims.walked]
    owners = np.broadcast_to(owners.reshape(owners.shape + (1,) * (len(walked) - owners.ndim)), walked)
    owners = _grouped(owners, range(len(dims.batch[0])), range(len(dims.batch[0]), len(walked)))
    lhs, rhs = _factors(op, lhs, rhs)
    lhs = _grouped(lhs, dims.batch[0], dims.free[0], dims.contracting[0])
    rhs = _grouped(rhs, dims.batch[1], dims.group, dims.contracting[1], dims.free[1])
    result = np.zeros((groups if dims.mode == "contracting" else 1, *lhs.shape[:2], rhs.shape[-1]), lhs.dtype)
    for item, group in np.ndindex(len(lhs), groups):
        own = owners[item] == group
        if dims.mode == "free":
            result[0, item, own] = lhs[item, own] @ rhs[item, group]
        else:
            result[group, item] = lhs[item][:, own] @ rhs[item, 0, own]
    return convert(result, op.dtype).reshape(op.dims)


def _convolution(op: Instruction, x: Array, kernel: Array) -> Array:
    labels, window = op.attributes["dim_labels"], op.attributes.get("window", ())
    feature_groups, batch_groups = (op.attributes.get(f"{kind}_group_count", 1) for kind in ("feature", "batch"))
    groups = feature_groups * batch_groups
    output_order = (*labels.output_spatial, labels.output_batch, labels.output_feature)
    *spatial, batch, features = (op.dims[dim] for dim in output_order)
    x, kernel = _factors(op, x, kernel)

    # Everything becomes [*spatial, group, row, column], so that each tap is a batch of matrix products.
    kernel = kernel.transpose(*labels.kernel_spatial, labels.kernel_input_feature, labels.kernel_output_feature)
    kernel = np.flip(kernel, tuple(number for number, dim in enumerate(window) if dim.reversed))
    kernel = kernel.reshape(*kernel.shape[:-1], groups, features // groups).swapaxes(-2, -3)
    x = x.transpose(*labels.input_spatial, labels.input_batch, labels.input_feature)
    input_spatial, depth = x.shape[:-2], kernel.shape[-2]
    x = x.reshape(*input_spatial, batch_groups, batch, feature_groups, depth).swapaxes(-2, -3)
    x = x.reshape(*input_spatial, groups, batch, depth)

    total = np.zeros((*spatial, groups, batch, features // groups), x.dtype)
    for tap in taps(window, input_spatial, spatial):
        total[tap.outputs] += x[tap.inputs] @ kernel[tap.offset]
    result = total.swapaxes(-2, -3).reshape(*spatial, batch, features)
    return convert(along(result, output_order, result.ndim), op.dtype)


def cholesky(x: Array, lower: bool) -> Array:
    """The other triangle is zero, and a matrix that is not positive definite gives NaN everywhere."""
    matrix = widen(x) if lower else widen(x).swapaxes(-1, -2)
    factor, failed = np.zeros_like(matrix), np.zeros(x.shape[:-2], bool)
    for j in range(x.shape[-1]):
        column = matrix[..., j:, j] - (factor[..., j:, :j] @ factor[..., j, :j, None].conj())[..., 0]
        pivot = np.sqrt(column[..., :1].real)
        failed |= ~(pivot[..., 0] > 0)
        factor[..., j:, j] = np.concatenate([pivot, column[..., 1:] / pivot], axis=-1)
    factor[failed] = np.nan
    return factor if lower else factor.swapaxes(-1, -2)


def triangular_solve(attributes: Mapping[str, Any], a: Array, b: Array) -> Array:
    get = attributes.get
    a, b, mode, left = widen(a), widen(b), get("transpose_a", "NO_TRANSPOSE"), get("left_side", False)
    # x a = b is the transpose of aᵀ xᵀ = bᵀ.
    transposed = (mode != "NO_TRANSPOSE") == left
    a = a.conj() if mode == "ADJOINT" else a
    a = a.swapaxes(-1, -2) if transposed else a
    x = np.array(b if left else b.swapaxes(-1, -2))
    size, lower = a.shape[-1], get("lower", False) != transposed
    for i in range(size) if lower else reversed(range(size)):
        known = slice(0, i) if lower else slice(i + 1, size)
        x[..., i, :] -= (a[..., i : i + 1, known] @ x[..., known, :])[..., 0, :]
        if not get("unit_diagonal", False):
            x[..., i, :] /= a[..., i, i, None]
    return x if left else x.swapaxes(-1, -2)


def _fft(op: Instruction, x: Array) -> Array:
    transform = getattr(np.fft, op.attributes["fft_type"].lower() + "n")
    lengths = op.attributes["fft_length"]
    if x.size == 0 or op.shape.size == 0:
        return np.zeros(op.dims, op.dtype.numpy)
    return convert(transform(widen(x), lengths, range(-len(lengths), 0)), op.dtype)


RULES: dict[str, Callable[..., Value]] = {
    "cholesky": lambda op, x: convert(cholesky(x, op.attributes.get("lower", False)), op.dtype),
    "convolution": _convolution,
    "dot": _dot,
    "fft": _fft,
    "triangular-solve": lambda op, a, b: convert(triangular_solve(op.attributes, a, b), op.dtype),
    "ragged-dot": _ragged_dot,
}
