"""Random spellings of attention, whose sizes often coincide, against JAX. Each must compile for a GPU too."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.compile import compile_module
from hlo.frontends.jax.tracing import trace_to_hlo
from tests.attention.programs import by_hand, normal

SCORE_FUNCTIONS = [
    lambda s, bias, i, j: s * 0.3,
    lambda s, bias, i, j: s + bias,
    lambda s, bias, i, j: jnp.where(i >= j, s / 3, -1e30),
    lambda s, bias, i, j: jnp.where((j <= i) & (bias > -1), s, jnp.finfo(s.dtype).min),
    lambda s, bias, i, j: 5 * jnp.tanh(s / 5) - 0.1 * jnp.abs(i - j),
    lambda s, bias, i, j: s * bias[..., :1] + s.mean(-1, keepdims=True),
]
SOFTMAXES = [
    jax.nn.softmax,
    by_hand,
    lambda s: jnp.exp(jax.nn.log_softmax(s)),
    lambda s: jax.nn.softmax(s.reshape(-1, s.shape[-1])).reshape(s.shape),
    lambda s: jax.nn.softmax(s.swapaxes(0, -1), axis=0).swapaxes(0, -1),
    lambda s: jax.nn.softmax(s) * jax.nn.sigmoid(s.max(-1, keepdims=True)),
    lambda s: jax.nn.softmax(s) - 0.5 * jax.nn.softmax(-s),
    lambda s: jax.nn.softmax(s) ** 2,
]
TRANSFORMS = [
    lambda f: f,
    lambda f: jax.value_and_grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2)),
    lambda f: jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 3)),
    lambda f: jax.grad(lambda *xs: jax.checkpoint(f)(*xs).sum(), (1, 2)),
    lambda f: lambda *xs: jax.jvp(f, xs, xs),
]


def spelling(seed):
    rng = random.Random(seed)
    sizes = {letter: rng.choice([1, 2, 3] if letter in "bgr" else [1, 8, 8, 20]) for letter in "bgrqkde"}
    q, k, v, y = ("".join(rng.sample(letters, len(letters))) for letters in ("bgrqd", "bgkd", "bgke", "bgrqe"))
    rows = "".join(rng.sample("bgr", 3)) + "qk"
    score, softmax, transform = map(rng.choice, (SCORE_FUNCTIONS, SOFTMAXES, TRANSFORMS))

    def attend(queries, keys, values, bias):
        scores = jnp.einsum(f"{q},{k}->{rows}", queries, keys)
        weights = softmax(score(scores, bias, jnp.arange(sizes["q"])[:, None], jnp.arange(sizes["k"])))
        return jnp.einsum(f"{rows},{v}->{y}", weights, values)

    shapes = ([sizes[letter] for letter in letters] for letters in (q, k, v, rows[rng.choice([0, 3]) :]))
    return transform(attend), [normal(number, *shape, dtype=jnp.float32) for number, shape in enumerate(shapes)]


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("triton-interpreter", marks=pytest.mark.long)])
@pytest.mark.parametrize("seed", [pytest.param(s, marks=pytest.mark.long if s >= 12 else ()) for s in range(120)])
def test_spelling(seed, backend):
    fn, args = spelling(seed)
    module = hlo.parse(trace_to_hlo(fn, *args))
    compile_module(module, "triton")
    expected = hlo.compile(module, backend="interpreter", optimize=False)(*args)
    for got, want in zip(hlo.compile(module, backend=backend)(*args), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=2e-4 * max(np.abs(want).max(), 1))
