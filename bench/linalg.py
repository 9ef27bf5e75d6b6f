"""Cholesky, solve, QR and `eigh`: batches at 3, 8, 32 and 128 rows, and one matrix of 4,096."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.workloads import Workload

_GPU_BATCHES = {3: 65536, 8: 16384, 32: 4096, 128: 256, 4096: 1}
_SMALL_BATCH, _SMALL_ROWS = 1 / 16, 512


def _eigh(a: jax.Array) -> Any:
    """An eigenvector's sign is arbitrary, so the vectors are read through their squares."""
    values, vectors = jnp.linalg.eigh(a)
    return values, (vectors * vectors * values[..., None, :]).sum(-1)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cholesky": jnp.linalg.cholesky,
    "solve": jnp.linalg.solve,
    "qr": jnp.linalg.qr,
    "eigh": _eigh,
}


def _build(name: str, rows: int, full: bool) -> Workload:
    batch = _GPU_BATCHES[rows]
    if not full:
        batch, rows = max(int(batch * _SMALL_BATCH), 1), min(rows, _SMALL_ROWS)
    elif name == "qr":
        batch = min(batch, 1024)  # on a GPU, `jax.jit` forms each Q by a call of its own
    random = np.random.default_rng(0)
    noise = random.uniform(-1, 1, (batch, rows, rows)).astype(np.float32) / np.float32(rows**0.5)
    a = noise + noise.swapaxes(1, 2) + 4 * np.eye(rows, dtype=np.float32)
    right = [random.standard_normal((batch, rows, 1), np.float32)] if name == "solve" else []
    return Workload(_FUNCTIONS[name], tuple(map(jnp.asarray, (a, *right))))


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    f"linalg_{name}_{rows}": partial(_build, name, rows) for name in _FUNCTIONS for rows in _GPU_BATCHES
}
