"""Programs that between them take every path of the C generator, with short tiles and partial vectors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hlo.backends.compile import compile_module
from hlo.backends.cpu.host import cpu_target, host_target
from hlo.backends.runtime.executable import Executable
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.ir import Module
from hlo.passes.options import Options
from hlo.text.parser import parse

Shapes = list[tuple[int, ...]]


def rows_and_columns(x):
    centred = x - x.mean(1, keepdims=True)
    return centred, (centred * x).sum(0)


def stencil(x):
    padded = jnp.pad(x, 1)
    y = 4 * x - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]
    return y, (x * y).sum()


def tally(x):
    places = (x * 9).astype(int)
    return lax.fori_loop(0, len(x), lambda i, counts: counts.at[places[i]].add(i).at[i].max(3), jnp.zeros(len(x), int))


def attention(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), q @ k.mT / 8, -jnp.inf)) @ v


def segment_sum(table, edges):
    senders, receivers = (edges * 1024 + 1500).astype(jnp.int32)  # some are out of range
    return jax.ops.segment_sum(table[senders], receivers, len(table))


def collatz(x):
    def steps(start):
        def step(state):
            return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

        return lax.while_loop(lambda state: state[0] > 1, step, (start, 0))[1]

    return jax.vmap(steps)((x * x * 99).astype(jnp.int32))


def transposed(dtype):
    return lambda x: lax.optimization_barrier((x * 9).astype(dtype)).T.astype(jnp.float32)


def narrow_products(x, w):
    x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    return [lax.dot(*pair, preferred_element_type=jnp.float32) for pair in ((x, w), (x.T, x[:, :35]))]


def channels_last(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


PROGRAMS: dict[str, tuple[Callable[..., Any], Shapes]] = {
    "bias": (lambda x, b: jnp.tanh(x + b), [(301, 203), (203,)]),
    "costly_broadcast": (lambda x, a, b: x * jnp.sin(a)[:, None] + jnp.exp(b), [(301, 203), (301,), (203,)]),
    "concatenate": (lambda x, y: jnp.concatenate([jnp.exp(x), y[:, ::-1]], 1) * 2, [(67, 45), (67, 30)]),
    "transpose": (lambda x: x.transpose(0, 2, 1) * 2, [(3, 131, 205)]),
    "transpose_bytes": (transposed(jnp.int8), [(83, 150)]),
    "transpose_halves": (transposed(jnp.bfloat16), [(83, 150)]),
    "softmax": (jax.nn.softmax, [(37, 2051)]),
    "short_rows": (jax.nn.log_softmax, [(9001, 5)]),
    "column_softmax": (lambda x: jax.nn.softmax(x, 1), [(3, 61, 301)]),
    "long_sum": (lambda x: jnp.exp(x - x.max()).sum(), [(200_003,)]),
    "long_narrow_columns": (lambda x: x - x.mean(0), [(9001, 11)]),
    "long_rows": (lambda x: x - x.mean(1, keepdims=True), [(3, 70_001)]),
    "batch_norm_loss": (lambda x: (jnp.tanh(x - x.mean(0)) ** 2).mean(0).max(), [(3001, 75)]),
    "outer_axes": (lambda x: x.sum((0, 2)), [(21, 37, 50)]),
    "argmax": (lambda x: (x.argmax(0), x.argmax(1)), [(203, 1001)]),
    "rows_and_columns": (rows_and_columns, [(301, 1003)]),
    "stencil": (stencil, [(401, 203)]),
    "matrix_vector": (lambda x, w: x @ w, [(1001,), (1001, 517)]),
    "product": (lambda x, w, b: jax.nn.relu(x @ w + b), [(203, 531), (531, 563), (563,)]),
    "transposed_product": (lambda x, w: x.T @ w.T, [(301, 203), (139, 301)]),
    "deep_product": (lambda x, w: x.T @ w, [(5003, 11), (5003, 19)]),
    "narrow_product": (narrow_products, [(203, 531), (531, 77)]),
    "thin_product": (lambda x, w: x @ w, [(1001, 50), (50, 3)]),
    "small_products": (lambda x, w: x @ w, [(203, 9, 10), (203, 10, 17)]),
    "tiny_products": (lambda x, w: x @ w, [(1001, 3, 3), (1001, 3, 3)]),
    "integer_product": (
        lambda x, w: lax.dot(*((9 * a).astype("int8") for a in (x, w)), preferred_element_type="int32"),
        [(33, 50), (50, 21)],
    ),
    "few_rows_by_a_transpose": (lambda x, w: jnp.tanh(x @ w.T / 32), [(3, 1024), (301, 1024)]),
    "chained_products": (lambda x, v, w: jnp.tanh(x @ v / 8) @ w, [(203, 61), (61, 300), (300, 21)]),
    "attention": (attention, [(2, 301, 40)] * 3),
    "attention_gradient": (jax.grad(lambda *qkv: (attention(*qkv) ** 2).sum(), (0, 1, 2)), [(2, 203, 24)] * 3),
    "channels_last": (channels_last, [(2, 13, 21, 24), (3, 3, 24, 19)]),
    "channels_first": (lambda x, w: lax.conv(x, w, (1, 1), "SAME"), [(2, 5, 13, 21), (19, 5, 3, 3)]),
    "segment_sum": (segment_sum, [(3001, 100), (2, 5003)]),
    "histogram": (lambda x: jnp.zeros(50, int).at[(x * 10 + 25).astype(int)].add(1), [(10_007,)]),
    "cumulative": (lambda x: (x.cumsum(1), lax.cummax(x, 0, reverse=True)), [(37, 1003)]),
    "sort": (lambda x: (jnp.sort(x), jnp.argsort(x, 0)), [(53, 1501)]),
    "sort_by_three_keys": (lambda x: lax.sort(tuple(jnp.round(x)), num_keys=3), [(3, 2, 301)]),
    "counted_loop": (lambda x: lax.scan(lambda s, row: (jnp.sin(s) / 2 + row, s), x[0], x), [(50, 1003)]),
    "coordinates": (lambda x: (x[:, 1:3] * x[:, :1], jnp.pad(x[::-1, 0], 1), x.T[:2] + x[0, :2, None]), [(1003, 3)]),
    "integer_loop": (tally, [(301,)]),
    "mapped_while": (collatz, [(1003,)]),
}


def problem(name: str) -> tuple[Module, list[np.ndarray]]:
    fn, shapes = PROGRAMS[name]
    random = np.random.default_rng(0)
    arguments = [random.standard_normal(shape, np.float32) for shape in shapes]
    return parse(trace_to_hlo(fn, *arguments)), arguments


def compiled(module: Module, *, threads: int, vector_bits: int | None = None) -> Executable:
    """For a machine that need not be this one: code for any number of threads and any vector width runs anywhere."""
    target = cpu_target(threads, vector_bits or host_target().vector_bits)
    return compile_module(module, "cpu", Options(target=target))
