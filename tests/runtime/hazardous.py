"""Programs that lead Triton or ptxas into their known faults."""

from functools import partial

import jax.numpy as jnp

from bench.workloads import attend
from hlo.backends.runtime.program import Argument, TritonCode
from tests.runtime.kernel_kinds import BF16, F32


def stacked_with_product(x, w, stack):
    return x @ w, stack.at[1].set(x)


def less_row_sums(x, w):
    return jnp.matmul(x, w, preferred_element_type=F32) - x.astype(F32).sum(1, keepdims=True)


PROGRAMS = {
    "converted": (lambda x, w: x.astype(BF16) @ w, (8192, 4096, F32), (4096, 128, BF16)),
    "scaled": (lambda x, s, w: (x * s) @ w, (8192, 2048, BF16), (2048, BF16), (2048, 128, BF16)),
    "transposed": (lambda x, dy: x.T @ dy, (8192, 1536, F32), (8192, 384, F32)),
    "also stored": (stacked_with_product, (8192, 1024, BF16), (1024, 1024, BF16), (2, 8192, 1024, BF16)),
    "also summed": (less_row_sums, (65536, 1024, BF16), (1024, 128, BF16)),
    "unmasked": (partial(attend, causal=False), *[(4, 512, 4, 64, BF16)] * 3),
}

TWO_LAYOUTS = """
import triton
import triton.language as tl

@triton.jit
def kernel(transposed, plain, weights, out):
    rows, depth, columns = tl.arange(0, 128), tl.arange(0, 32), tl.arange(0, 16)
    right = weights + columns[:, None] * 32 + depth[None, :]
    total = tl.dot(tl.load(transposed + depth[:, None] * 128 + rows[None, :]).T, tl.load(right).T)
    total = tl.dot(tl.load(plain + rows[:, None] * 32 + depth[None, :]), tl.load(right + 512).T, total)
    total = tl.dot(tl.load(plain + 4096 + rows[:, None] * 32 + depth[None, :]), tl.load(right + 1024).T, total)
    tl.store(out + rows[:, None] * 16 + columns[None, :], total)
"""
TWO_LAYOUTS_CODE = TritonCode("kernel", TWO_LAYOUTS, (*[Argument("bf16")] * 3, Argument("f32", written=True)), 1)
