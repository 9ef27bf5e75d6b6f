"""Random JAX functions, as source text, so that a failing one can be read and pasted."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import jax
import numpy as np

from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.text.parser import parse
from tests.properties.generator import Case

# Each takes arrays of one shape, and gives another of that shape. `i` holds integers, some of them out of range.
_EXPRESSIONS = (
    "{a} + {b}",
    "{a} * {b} - 0.5",
    "{a} / (1 + {b} ** 2)",
    "jnp.tanh({a})",
    "jax.nn.gelu({a})",
    "jax.nn.silu({a}) * {b}",
    "jax.nn.relu({a} - {b})",
    "jnp.where({a} > 0.3, {b}, -{a})",
    "jnp.clip({a}, -1, 1) + jnp.floor({b})",
    "{a}.astype(jnp.bfloat16).astype({a}.dtype)",
    "{a} - {b}.mean({axis}, keepdims=True)",
    "{a} * {b}.max({axis}, keepdims=True)",
    "{a} + {b}.sum() / {b}.size",
    "jax.nn.softmax({a}, {axis})",
    "jax.nn.log_softmax({a}, {axis})",
    "jax.nn.standardize({a}, {axis}, epsilon=0.1)",
    "{a} @ {b}.T @ {a} / {a}.size",
    "jnp.einsum('ij,ik,lk->lj', {a}, {b}, {a}) / {a}.size",
    "jax.nn.softmax(jnp.where(jnp.tri(len({a}), dtype=bool), {a} @ {b}.T / 4, -jnp.inf)) @ {b}",
    "jax.nn.dot_product_attention({a}[:, None], {b}[:, None], x[:, None], is_causal=bool({axis}))[:, 0]",
    "jax.nn.softmax(jnp.where(i @ i.T % 3 > 0, jnp.tanh({a} @ {b}.T / 8), -1e30)) @ y",
    "{a} * jax.nn.logsumexp({b}, {axis}, keepdims=True)",
    "{a} * lax.rsqrt(({a} ** 2).mean({axis}, keepdims=True) + 0.1) * {b}[0]",
    "{a} + lax.top_k({b}, 1)[0]",
    "jax.ops.segment_sum({a}[i[:, 0]] * {b}[:, :1], i[:, -1], len(i))",
    "jnp.roll({a}, 1, {axis}) + jnp.flip({b}, {axis})",
    "{a}.T.reshape({a}.shape)",
    "jnp.pad({a}, 1)[2:, :-2] + jnp.tril({b})",
    "jnp.concatenate([{a}[:, 1:], 2 * {b}[:, :1]], 1)",
    "jnp.cumsum({a}, {axis})",
    "jnp.sort({a}, {axis})",
    "jax.nn.one_hot({a}.argmax(1), {a}.shape[1]) * {b}",
    "{a}[i[:, 0]]",
    "{a} * jnp.take_along_axis({b}, i[:, :1] % i.shape[1], 1)",
    "{a} + {b}[jnp.arange(len(i)), i[:, 0]][:, None]",
    "{a}.at[i[:, 0]].add({b})",
    "{a}.at[i[0, 0]].set({b}[0])",
    "lax.dynamic_update_slice({a}, {b}[:1], (i[0, 0], 0))",
    "lax.conv({a}[None, None], jnp.ones((1, 1, 3, 3)) / 8, (1, 1), 'SAME')[0, 0]",
    "lax.reduce_window({a}, 0.0, lax.add, (2, 2), (1, 1), 'SAME')",
    "lax.scan(lambda h, row: (jnp.tanh(h + row @ ({b}.T @ {b}) / {b}.size),) * 2, {b}[0], {a})[1]",
    "lax.scan(lambda h, row: (h / 2 + row, h), {b}[0], {a}, reverse=True)[1]",
    "lax.fori_loop(0, 3, lambda n, h: jnp.sin(h) + n * {b}, {a})",
    "lax.cond(i[0, 0] > 1, lambda: {a} @ {a}.T @ {b} / {a}.size, lambda: -{b})",
    "jax.checkpoint(lambda h: jnp.sin(h) * h)({a})",
    "jax.vmap(lambda u, v: u * jnp.dot(u, v) / len(u))({a}, {b})",
    "jnp.where(jax.random.bernoulli(jax.random.key(7), 0.8, {a}.shape), {a} / 0.8, 0)",
)
_TRANSFORMS = (
    "body",
    "jax.value_and_grad(lambda x, y, i: (body(x, y, i) * y).sum(), (0, 1))",
    "lambda x, y, i: jax.jvp(lambda x: body(x, y, i), (x,), (y,))",
    "lambda x, y, i: jax.vmap(body, (0, None, 0))(jnp.stack([x, y]), y, jnp.stack([i, i + 1]))",
)


class Function(NamedTuple):
    source: str  # defines `fn`
    shape: tuple[int, int]

    def __repr__(self) -> str:
        return f"on arrays of shape {self.shape}:\n{self.source}"

    def load(self) -> Callable[..., Any]:
        names = {"jax": jax, "jnp": jax.numpy, "lax": jax.lax}
        exec(self.source, names)
        return names["fn"]

    def arguments(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        x, y = rng.standard_normal((2, *self.shape), np.float32)
        return [x, y, rng.integers(-2, self.shape[0] + 2, self.shape, np.int32)]

    def as_case(self) -> Case:
        arguments = self.arguments()
        return Case(parse(trace_to_hlo(self.load(), *arguments)), arguments)


def generate_function(random: Random, extents: Sequence[int] = (2, 3, 1, 8, 17, 32, 70)) -> Function:
    names, lines = ["x", "y"], ["def body(x, y, i):"]
    for number in range(random.randint(1, 6)):
        expression = random.choice(_EXPRESSIONS).format(a=names[-1], b=random.choice(names), axis=random.randint(0, 1))
        names.append(f"v{number}")
        lines.append(f"    {names[-1]} = {expression}")
    lines += [f"    return {names[-1]}", f"fn = {random.choice(_TRANSFORMS)}"]
    rows, columns = (random.choice(extents) for _ in range(2))
    return Function("\n".join(lines), (rows, columns))
