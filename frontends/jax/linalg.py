"""JAX's factorisations and FFTs: how they reach HLO, and which of them we compile."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from hlo import custom_calls, dtypes
from hlo.backends.interface import backend_named
from hlo.passes.expand.matrices.methods import Method, choose, fft_library
from hlo.passes.target import Target

# By primitive. `qr` is a `geqrf` and a `householder_product`, unless it pivots.
_PROBLEMS = {"cholesky": "cholesky", "lu": "lu", "eigh": "eigh", "svd": "svd"} | dict.fromkeys(
    ("qr", "geqrf", "householder_product"), "qr"
)


def is_compiled(equation: core.JaxprEqn, platform: str) -> bool:
    """Whether this is a factorisation or FFT for which we have more than the slow loops that need no library."""
    name, params = equation.primitive.name, equation.params
    if name == "fft":
        return fft_library(_target(platform)) is not None
    if name not in _PROBLEMS or params.get("pivoting") or not _has_default_algorithm(params):
        return False
    matrix: Any = equation.invars[0].aval
    rows, columns = matrix.shape[-2:]
    if params.get("subset_by_index") not in (None, (0, min(rows, columns))):
        return False
    dtype = dtypes.BY_NUMPY[np.dtype(matrix.dtype)]
    return choose(_PROBLEMS[name], dtype, rows, columns, _target(platform)) is not Method.ROLLED


def _has_default_algorithm(params: dict[str, Any]) -> bool:
    return params.get("algorithm") in (None, lax.linalg.SvdAlgorithm.DEFAULT)


def _target(platform: str) -> Target:
    return backend_named("cpu" if platform == "cpu" else "triton").target()


def _lower(
    target: str, context: mlir.LoweringRuleContext, a: Any, *, lower: bool | None = None, **_: Any
) -> Sequence[Any]:
    types = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in context.avals_out]
    config = "" if lower is None else str(int(lower))
    return list(stablehlo.CustomCallOp(types, [a], target, backend_config=ir.StringAttr.get(config)).results)


def _reflect(a: Any, scales: Any, c: Any, *, left: bool, transpose: bool) -> Any:
    """Applies Q, or Qᴴ, with no loop over its reflectors: Q = I - V (I + D U)⁻¹ D Vᴴ.

    D has the scales on its diagonal, and U is the part of Vᴴ V above the diagonal.
    """
    if not left:
        return _reflect(a, scales, c.conj().mT, left=True, transpose=not transpose).conj().mT
    product, count = partial(jnp.matmul, precision="highest"), scales.shape[-1]
    v = jnp.tril(a[..., :count], -1) + lax.broadcast(jnp.eye(a.shape[-2], count, dtype=a.dtype), a.shape[:-2])
    scales = (scales.conj() if transpose else scales)[..., None]
    system, weights = (scales * product(v.conj().mT, x) for x in (v, c))
    weights = lax.linalg.triangular_solve(system, weights, left_side=True, lower=transpose, unit_diagonal=True)
    return c - product(v, weights)


# The other primitives have generic lowerings that serve.
LOWERINGS = (
    (lax.linalg.lu_p, partial(_lower, custom_calls.LU)),
    (lax.linalg.eigh_p, partial(_lower, custom_calls.EIGH)),
    (lax.linalg.svd_p, partial(_lower, custom_calls.SVD)),
    (lax.linalg.ormqr_p, mlir.lower_fun(_reflect, multiple_results=False)),
)
