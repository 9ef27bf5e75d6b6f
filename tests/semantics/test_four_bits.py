"""4-bit arrays give the oracle's values, and a product reads them packed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo import hlo_jit
from hlo.backends.compile import compile_module
from hlo.backends.triton.schedule import ranking, vector
from hlo.backends.triton.toolchain.build import build
from hlo.backends.triton.toolchain.fitting import MOST_SPILL_BYTES
from hlo.frontends.jax.tracing import trace_to_hlo

BACKENDS = ["cpu", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]
TYPES = [jnp.int4, jnp.uint4, jnp.float4_e2m1fn]


def codes(dtype, *shape):
    return np.random.default_rng(sum(shape)).integers(0, 16, shape, np.uint8).view(dtype)


def whole_numbers(*shape):
    """Every sum of their products is exact."""
    return np.random.default_rng(0).integers(-2, 3, shape).astype(jnp.bfloat16)


def product(x, w):
    return jnp.matmul(x, w.astype(x.dtype), preferred_element_type=jnp.float32)


def assert_same(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(np.asarray(got).astype(float), np.asarray(want).astype(float))


def assert_as_oracle(text, backend, *args):
    assert_same(hlo.compile(text, backend)(*args), hlo.compile(text, "interpreter", optimize=False)(*args))


@pytest.mark.parametrize("dtype", TYPES)
def test_jax_packs_as_we_do(dtype):
    def fn(arrays):
        return [(x.astype(jnp.float32), x.T, (x.astype(jnp.float32) / 2).astype(dtype)) for x in arrays]

    arrays = [codes(dtype, *shape) for shape in [(), (3, 5), (2, 3), (3, 6), (2, 16), (0, 4)]]
    assert_same(hlo_jit(fn, fullgraph=True)(arrays), jax.jit(fn)(arrays))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_products(backend, dtype):
    def fn(x, w, v, bytes_):
        return product(x[0], w), product(x[0], v.T), product(x, w), product(x, v.T), product(x, bytes_)

    args = whole_numbers(20, 200), codes(dtype, 200, 136), codes(dtype, 72, 200), codes(dtype, 200, 70)
    assert_as_oracle(trace_to_hlo(fn, *args), backend, *args)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_stay_packed(backend):
    def fn(x, layers, v):
        x = lax.scan(lambda x, w: (jnp.sign(product(x, w)).astype(x.dtype), None), x, layers)[0]
        return product(x, v.T)

    args = whole_numbers(1024), codes(jnp.int4, 3, 1024, 1024), codes(jnp.int4, 512, 1024)
    text = trace_to_hlo(fn, *args)
    assert hlo.compile(text, backend).program.arena_bytes < 1 << 17
    assert_as_oracle(text, backend, *args)


@pytest.mark.parametrize("choice", range(3))
@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("depth, width", [(1100, 520), (9000, 72)])
def test_each_single_trip_over_the_weights(monkeypatch, backend, choice, depth, width):
    offers = vector.offers
    monkeypatch.setattr(ranking, "FAMILIES", [lambda *given: list(offers(*given))[choice:][:1]])
    args = whole_numbers(depth), codes(jnp.int4, depth, width)
    text = trace_to_hlo(product, *args)
    executable = compile_module(hlo.parse(text), backend)
    assert "for " not in executable.program.steps[0].code.source
    assert_same(executable(*args), hlo.compile(text, "interpreter", optimize=False)(*args))


def test_a_warp_reads_words_along_the_rows():
    """Across them, it would fetch a sector for each word, and then take five shuffles for each of its many sums."""
    shapes = jax.ShapeDtypeStruct((2048,), jnp.bfloat16), jax.ShapeDtypeStruct((2048, 8192), jnp.int4)
    (step,) = compile_module(hlo.parse(trace_to_hlo(product, *shapes)), "triton-interpreter").program.steps
    (binary,) = build([step.code])
    assert binary.ptx.count("shfl.sync") < 64 and binary.spill_bytes <= MOST_SPILL_BYTES


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_moves_and_control_flow(backend, dtype):
    def fn(x, at, wide):
        def step(i, cache):
            return lax.cond(i > 0, lambda: lax.dynamic_update_slice(cache, x[i][None, ::-1], (at[i], 0)), lambda: cache)

        bits = lax.bitcast_convert_type(x.reshape(5, 4, 2), jnp.uint8)
        moved = x[at], x.at[at[1], 2].set(x[0, 0]), jnp.concatenate([x, x[:1]]), jnp.where(at[0] > 0, x, x[::-1])
        return lax.fori_loop(0, 3, step, x), moved, bits, lax.bitcast_convert_type(bits + 1, dtype), wide.astype(dtype)

    wide = np.float32([*np.arange(-80, 80) / 8, 99, -99, np.inf, -np.inf, np.nan, -0.0])
    args = codes(dtype, 5, 8), np.int32([4, 0, 2]), wide
    assert_as_oracle(trace_to_hlo(fn, *args), backend, *args)


INTEGER_OPS = "add subtract multiply divide remainder maximum xor shift-left shift-right-logical shift-right-arithmetic"


@pytest.mark.parametrize(("name", "dtype"), list(zip(("s4", "u4", "f4e2m1fn"), TYPES)))
@pytest.mark.parametrize("backend", BACKENDS)
def test_arithmetic_on_every_pair(backend, name, dtype):
    is_float = dtype is jnp.float4_e2m1fn
    binary = ("add subtract multiply maximum" if is_float else INTEGER_OPS).split()
    unary = ("negate abs" if is_float else "negate not popcnt count-leading-zeros").split()
    lines = [f"{name}[16,16] {op}(x, y)" for op in binary] + [f"{name}[16,16] {op}(x)" for op in unary]
    lines += ["pred[16,16] compare(x, y), direction=LT", "s8[16,16] convert(x)", "pred[16,16] convert(x)"]
    lines += [f"{name}[16] reduce(x, zero), dimensions={{0}}, to_apply=larger"]
    lines += [
        f"{'f32' if is_float else 's32'}[16,16] dot(x, y), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}"
    ]
    text = f"""HloModule pairs
    larger {{
      a = {name}[] parameter(0)
      b = {name}[] parameter(1)
      ROOT c = {name}[] maximum(a, b)
    }}
    ENTRY main {{
      x = {name}[16,16] parameter(0)
      y = {name}[16,16] transpose(x), dimensions={{1,0}}
      zero = {name}[] constant(0)
      {" ".join(f"r{n} = {line}" for n, line in enumerate(lines))}
      ROOT all = ({", ".join(line.split()[0] for line in lines)}) tuple({", ".join(f"r{n}" for n in range(len(lines)))})
    }}"""
    assert_as_oracle(text, backend, np.tile(np.arange(16, dtype=np.uint8), (16, 1)).view(dtype))
