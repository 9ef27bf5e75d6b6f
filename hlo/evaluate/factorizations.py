"""The custom calls that factorise matrices, and the routines that they become. LAPACK computes them, in doubles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hlo import custom_calls, routines
from hlo.evaluate import linear
from hlo.evaluate.values import Array, Value, convert, one_or_tuple, widen
from hlo.ir import Instruction

Rule = Callable[..., Sequence[Array]]  # takes the instruction, and one item of the batch of each operand


def _lapack(name: str, *arrays: Array) -> Any:
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, arrays)(*arrays)


def _lu(op: Instruction, a: Array) -> Sequence[Array]:
    factors, pivots, _ = _lapack("getrf", a)
    order = np.arange(len(a))
    for step, row in enumerate(pivots):
        order[[step, row]] = order[[row, step]]
    return factors, pivots, order


def _qr(op: Instruction, a: Array) -> Sequence[Array]:
    factors, scales, *_ = _lapack("geqrf", a)
    return factors, scales


def _householder_product(op: Instruction, a: Array, scales: Array) -> Sequence[Array]:
    return [_lapack("orgqr", a, scales)[0] if len(scales) else np.eye(*a.shape)]


def _eigh(op: Instruction, a: Array) -> Sequence[Array]:
    lower = routines.reads_lower_triangle(op)
    if not np.isfinite(np.tril(a) if lower else np.triu(a)).all():
        return np.full(a.shape, np.nan), np.full(len(a), np.nan)
    values, vectors = np.linalg.eigh(a, "L" if lower else "U")
    return vectors, values


def _svd(a: Array, full: bool) -> Sequence[Array]:
    is_finite = np.isfinite(a).all()
    u, values, vh = np.linalg.svd(a if is_finite else np.zeros_like(a), full)
    return [x if is_finite else x * np.nan for x in (values, u, vh)]


def _stated_svd(op: Instruction, a: Array) -> Sequence[Array]:
    return _svd(a, all(x.dims[-1] == x.dims[-2] for x in op.shape.elements[1:]))


def _orthogonalize(op: Instruction, a: Array) -> Sequence[Array]:
    values, u, vh = _svd(a, False)
    return values, u * values, vh.conj().T


def _potrf(op: Instruction, a: Array) -> Sequence[Array]:
    factor = linear.cholesky(a, lower=True)
    return factor, np.asarray(np.isnan(factor).any())


def _getrf(op: Instruction, a: Array) -> Sequence[Array]:
    factors, pivots, order = _lu(op, a)
    return factors, pivots + 1, order


def _syevd(op: Instruction, a: Array) -> Sequence[Array]:
    return *_eigh(op, a), np.zeros(())


def _gesvd(op: Instruction, a: Array) -> Sequence[Array]:
    values, u, vh = _svd(a, op.attributes["kind"] == "full")
    return a, values, np.zeros(()), u, vh if routines.routine_name(op) == "gesvd" else vh.conj().T


def _fft(op: Instruction, x: Array) -> Sequence[Array]:
    """Unscaled in both directions."""
    kind, lengths = op.attributes["fft_type"], op.attributes["fft_length"]
    transform = getattr(np.fft, kind.lower() + "n")
    y = transform(x, lengths, range(x.ndim), "forward" if kind.startswith("I") else "backward")
    return [x, y][-len(op.shape.elements) :]


def _solve(op: Instruction, a: Array, b: Array) -> Sequence[Array]:
    return [linear.triangular_solve(op.attributes, a, b)]


def _in_library_form(rule: Rule, op: Instruction, *operands: Array) -> Sequence[Array]:
    is_fft = routines.routine_name(op) == "fft"
    if routines.is_complex(op) and op.attributes.get("fft_type") != "RFFT":
        operands = tuple(np.ascontiguousarray(x).view(np.complex128)[..., 0] for x in operands)
    results = []
    for result, shape in zip(rule(op, *(x if is_fft else x.T for x in operands)), op.shape.elements):
        result = np.asarray(result) if is_fft else np.asarray(result).T
        results.append(np.stack([result.real, result.imag], -1) if result.ndim + 1 < shape.rank else result)
    return results


_ON_CHIP: dict[str, Rule] = {
    "cholesky": lambda op, a: [np.tril(linear.cholesky(a, lower=True))],
    "solve": _solve,
    "lu": _lu,
    "qr": _qr,
    "householder_product": _householder_product,
    "eigh": lambda op, a: _eigh(op, a)[::-1],
    "orthogonalize": _orthogonalize,
}
_LIBRARY: dict[str, Rule] = {
    "potrf": _potrf,
    "trsm": _solve,
    "getrf": _getrf,
    "geqrf": _qr,
    "orgqr": _householder_product,
    "syevd": _syevd,
    "syevj": _syevd,
    "gesvd": _gesvd,
    "gesvdj": _gesvd,
    "fft": _fft,
}
RULES: dict[str, Rule] = {
    custom_calls.LU: _lu,
    custom_calls.QR: _qr,
    custom_calls.HOUSEHOLDER_PRODUCT: _householder_product,
    custom_calls.EIGH: _eigh,
    custom_calls.SVD: _stated_svd,
    **{routines.ON_CHIP + name: rule for name, rule in _ON_CHIP.items()},
    **{routines.LIBRARY + name: partial(_in_library_form, rule) for name, rule in _LIBRARY.items()},
}


def evaluate_call(op: Instruction, *operands: Array) -> Value:
    rule = RULES[op.attributes["custom_call_target"]]
    batch = operands[0].shape[:1] if routines.is_routine(op) else operands[0].shape[:-2]
    results = [np.zeros(shape.dims, shape.dtype.numpy) for _, shape in op.shape.leaves()]
    for item in np.ndindex(batch) if operands[0].size else ():
        for result, value, (_, shape) in zip(results, rule(op, *(widen(x[item]) for x in operands)), op.shape.leaves()):
            result[item] = convert(value, shape.dtype)
    return tuple(results) if op.shape.is_tuple else one_or_tuple(results)
