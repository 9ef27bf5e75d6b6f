"""One small function for each kind of GPU kernel, at a size that gets the tiles of a real model."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench.workloads import attend
from hlo.backends.compile import compile_text
from hlo.backends.triton.targets import target_for
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes.options import Options

BF16, F32, E4M3, E5M2 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn, jnp.float8_e5m2


def product(x, w):
    return jnp.matmul(x, w, preferred_element_type=F32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)


def gradient(function):
    return lambda *arrays: jax.vjp(function, *arrays)[1](arrays[0])


def decode(q, k, v):
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k) / 128), v)


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def casts(x, y):
    return x.astype(F32) * 3, x[::2] + x[1::2], jnp.where(x > 0, x, -x), y.astype(E4M3), x.max()


def oscillate(x):
    return lax.fori_loop(0, 20, lambda _, x: x + 0.1 * jnp.sin(x), x)


def irregular(x, rows):
    return jnp.sort(x), jnp.cumsum(x, 1), jnp.zeros_like(x).at[rows & 63].add(x[rows & 31])


causal = partial(attend, causal=True)

KINDS = {
    "rows and columns": (lambda x: (jax.nn.softmax(x), x.T + 1, x.sum(0)), (1024, 1000, F32)),
    "loop": (oscillate, (4096, F32)),
    "irregular": (irregular, (64, 128, F32), (100, jnp.int32)),
    "bf16 product": (lambda x, w: jax.nn.gelu(x @ w), (4096, 1024, BF16), (1024, 2048, BF16)),
    "tf32 product": (product, (2048, 1024, F32), (1024, 2048, F32)),
    "s8 product": (lambda x, w: product(x, w.T), (2048, 1024, jnp.int8), (2048, 1024, jnp.int8)),
    "f8 product": (lambda x, w: product(x, w.T), (2048, 1024, E4M3), (2048, 1024, E4M3)),
    "f8 casts": (casts, (1000, E4M3), (1000, F32)),
    "convolution": (convolve, (16, 32, 32, 64, BF16), (3, 3, 64, 128, BF16)),
    "attention": (causal, *[(2, 1024, 8, 128, BF16)] * 3),
    "attention's gradient": (gradient(causal), *[(2, 1024, 8, 128, BF16)] * 3),
    "decoding": (decode, (8, 4, 128, BF16), *[(8, 4096, 128, BF16)] * 2),
}


def arrays_for(kind):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, dims).astype(dtype) for *dims, dtype in KINDS[kind][1:]]


def compiled_for(kind, architecture, backend="triton"):
    function, *shapes = KINDS[kind]
    text = trace_to_hlo(function, *(jax.ShapeDtypeStruct(dims, dtype) for *dims, dtype in shapes))
    return compile_text(text, backend, Options(target=target_for(architecture), mode="fast-compile"))
