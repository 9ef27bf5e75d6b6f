"""`llama_decode` with every matrix quantised, and a scale for each of its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bench import workloads
from bench.workloads import Workload


@jax.tree_util.register_dataclass
@dataclass
class Quantized:
    values: Any
    scales: Any

    @staticmethod
    def of(matrix: Any, dtype: Any, largest: int, summed: int) -> "Quantized":
        scales = jnp.abs(matrix).max(summed) / largest
        values = matrix / jnp.expand_dims(scales, summed)
        return Quantized((values.round() if jnp.issubdtype(dtype, jnp.integer) else values).astype(dtype), scales)

    def __rmatmul__(self, x: Any) -> Any:
        return x @ self.values.astype(x.dtype) * self.scales

    def __matmul__(self, x: Any) -> Any:
        return self.values.astype(x.dtype) @ x * self.scales

    def __getitem__(self, row: Any) -> Any:
        return self.values[row].astype(self.scales.dtype) * self.scales[row]


def _decode(dtype: Any, largest: int, full: bool) -> Workload:
    plain = workloads.llama_decode(full)
    cache, params, *rest = plain.args
    layers = jax.tree.map(lambda w: Quantized.of(w, dtype, largest, 0) if w.ndim == 2 else w, params["layers"])
    params = params | {"layers": layers, "tokens": Quantized.of(params["tokens"], dtype, largest, 1)}
    return Workload(plain.fn, (cache, params, *rest), carries=True)


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    "llama_decode_int8": partial(_decode, jnp.int8, 126),
    "llama_decode_int4": partial(_decode, jnp.int4, 7),
    "llama_decode_fp4": partial(_decode, jnp.float4_e2m1fn, 6),
}
