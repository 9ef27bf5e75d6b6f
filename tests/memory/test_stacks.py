"""What a scan stacks: cheap values are recomputed for its gradient, and outputs are not cleared first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from bench.workloads import attend, layer_norm
from hlo.backends.compile import compile_module
from hlo.backends.runtime.program import Launch
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes import pipeline
from hlo.passes.loops import fusion, recomputation, stacks
from hlo.verifier import verify
from tests.options import for_h100

BACKENDS = ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]
TRIPS, ROWS, WIDTH = 3, 72, 16


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(recomputation, "_SMALLEST_ROW", 0)
    monkeypatch.setattr(stacks, "_SMALLEST", 0)
    monkeypatch.setattr(fusion, "_MAX_DEPTH", 0)


def attention(x, w):
    q, k, v = ((x @ part).reshape(1, ROWS, 2, -1) for part in (w, w.T, w[::-1]))
    return x + attend(q, k, v, causal=True).reshape(x.shape)


def largest(x, w):
    """The gradient finds the maximum by equality, in the forward loop."""
    y = jnp.tanh(x @ w) * 0.3 + 0.1
    return y / y.max(0)


LAYERS = {
    "gelu": lambda x, w: x + jax.nn.gelu(x @ w),
    "norm": lambda x, w: layer_norm(x, 1.5, 0.5) @ w,
    "transposed": lambda x, w: jax.nn.silu((x @ w).T).T * jnp.cos(x),
    "attention": attention,
    "largest": largest,
}


def gradient(name, reverse=False):
    def loss(x, weights):
        y, _ = lax.scan(lambda x, w: (LAYERS[name](x, w), None), x, weights, reverse=reverse)
        return jnp.sin(y.astype(jnp.float32)).sum()

    return jax.grad(loss, (0, 1))


def arguments(dtype=np.float32):
    rng = np.random.default_rng(0)
    return rng.normal(size=(ROWS, WIDTH)).astype(dtype), (rng.normal(size=(TRIPS, WIDTH, WIDTH)) / 4).astype(dtype)


def stacked_sizes(name, **options):
    module = hlo.parse(trace_to_hlo(gradient(name), *arguments()))
    pipeline.simplify(module, for_h100(**options))
    verify(module)
    forward = next(op for op in module.entry.post_order() if op.opcode == "while")
    return [shape.size // TRIPS for shape in forward.shape.elements if shape.dims[:1] == (TRIPS,)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_is_that_of_jax(name, reverse, backend):
    got = hlo.hlo_jit(gradient(name, reverse), backend=backend)(*arguments())
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(gradient(name, reverse))(*arguments())
    for a, b in zip(got, expected, strict=True):
        assert np.linalg.norm(a - b) < 1e-4 * np.linalg.norm(b)


def test_an_activation_keeps_only_its_argument():
    assert stacked_sizes("gelu").count(ROWS * WIDTH) == 2  # and the layer's input
    assert stacked_sizes("gelu", numerics="strict").count(ROWS * WIDTH) > 4


def test_attention_keeps_no_weights():
    assert max(stacked_sizes("attention")) == ROWS * WIDTH


def test_values_that_the_backward_loop_compares_round_as_they_did():
    @jax.custom_vjp
    def peak(x):
        return (x * 0.3 * x + 0.1).max(0)

    def forward(x):
        y = x * 0.3 * x + 0.1
        return y.max(0), (x, y, y.max(0))

    peak.defvjp(forward, lambda kept, dy: ((kept[1] == kept[2]) * dy + 0 * kept[0],))
    fn = jax.grad(lambda xs: lax.map(peak, xs).sum().astype(jnp.float32))
    xs = np.random.default_rng(0).normal(size=(TRIPS, ROWS, WIDTH)).astype(jnp.bfloat16)
    assert hlo.hlo_jit(fn, backend="triton-interpreter")(xs).sum(1).min() >= 1


def rows_written(trips, reads_back=False):
    def fn(x):
        def step(i, out):
            return out.at[i].set(x * i + (out[2] if reads_back else 0))

        return lax.fori_loop(0, trips, step, jnp.full((5, *x.shape), 7.0))

    return fn


def scanned(x):
    return lax.scan(lambda x, _: (2 * x, x + 1), x, length=5, reverse=True)[1]


@pytest.mark.parametrize("backend", [*BACKENDS, "cpu"])
@pytest.mark.parametrize(("fn", "fills"), [(scanned, 0), (rows_written(4), 1), (rows_written(5, reads_back=True), 1)])
def test_only_an_array_that_is_wholly_overwritten_goes_uncleared(fn, fills, backend):
    x = np.arange(1 << 17, dtype=np.float32)
    executable = compile_module(hlo.parse(trace_to_hlo(fn, x)), backend)
    launches = [step for step in executable.program.steps if isinstance(step, Launch)]
    assert sum("fill" in launch.code.name and 5 * x.nbytes in launch.sizes for launch in launches) == fills
    np.testing.assert_array_equal(executable(x)[0], fn(x))


def test_a_mark_in_the_input_is_not_trusted():
    text = (
        'one = f32[] constant(1)  ROOT x = f32[99] broadcast(one), dimensions={}, frontend_attributes={unread="true"}'
    )
    np.testing.assert_array_equal(hlo.compile(text, backend="triton-interpreter")()[0], np.ones(99))
