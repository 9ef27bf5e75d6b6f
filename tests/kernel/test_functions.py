"""Our own PTX for f32 functions, on a GPU and emulated. Triton's interpreter stands NumPy in for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.triton.emit.functions import BLOCKS
from tests.kernel import ptx

INFO = np.finfo(np.float32)
COUNTS = {"emulator": 1 << 16, "gpu": 1 << 24}
everywhere = pytest.mark.parametrize("where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])


def run(where, name, fn, *arrays):
    if where == "gpu":
        return np.asarray(hlo.hlo_jit(fn, backend="triton")(*arrays))
    bits = ptx.run(BLOCKS[name], *(x.ravel() for x in np.broadcast_arrays(*arrays)))
    if BLOCKS[name].gives_pairs:
        return bits.view(np.float32).reshape(-1, 2).T
    return bits.astype(np.uint32).view(np.float32).reshape(arrays[0].shape)


def any_floats(seed, where):
    return np.frombuffer(np.random.default_rng(seed).bytes(4 * COUNTS[where]), np.float32)


def edges():
    """Every power of two with the floats around it, and a few short fractions, of both signs."""
    powers = np.ldexp(np.float32(1), np.arange(-149, 128))
    with np.errstate(over="ignore"):
        near = [np.nextafter(powers, 0), np.nextafter(powers, np.inf), *(powers * n for n in (1, 1.25, 1.5, 1.75))]
    sizes = np.concatenate([*near, [INFO.max, np.nextafter(INFO.max, 0), np.inf, np.nan]]).astype(np.float32)
    return np.concatenate([sizes, -sizes])


def same_bits(got, wanted):
    return (np.asarray(got).view(np.uint32) == wanted.view(np.uint32)) | (np.isnan(got) & np.isnan(wanted))


def ulps(got, exact):
    """The most that any number is off by. NaNs and signs must be right."""
    is_number = ~np.isnan(exact)
    assert (np.isnan(got) != is_number).all()
    got, exact = got[is_number], exact[is_number]
    assert (np.signbit(got) == np.signbit(exact)).all() and np.abs(got).max() == 1
    return (np.abs(got - exact) / np.spacing(np.abs(exact).astype(np.float32))).max()


def rows_and_divisors(where):
    random = any_floats(0, where).reshape(-1, 64)
    yield random, any_floats(1, where)[: len(random), None]
    divisors = edges() if where == "gpu" else np.concatenate([edges()[::37], edges()[:1], edges()[-4:]])
    yield np.tile(edges(), (len(divisors), 1)), divisors[:, None]


@everywhere
def test_a_quotient_is_the_nearest_float_whether_or_not_its_divisor_is_shared(where):
    for x, divisors in rows_and_divisors(where):
        y = np.broadcast_to(divisors, x.shape).copy()
        got = run(where, "DIVIDE", jnp.divide, x, y)
        with np.errstate(all="ignore"):
            wanted, exact = x / y, x.astype(np.float64) / y
            is_tie = (np.abs(exact) < INFO.tiny) & (np.abs(got - exact) == np.abs(wanted - exact))
        wrong = ~(same_bits(got, wanted) | (is_tie & (np.signbit(got) == np.signbit(wanted))))
        assert not wrong.any(), (x[wrong], y[wrong], got[wrong])
        unlike = ~same_bits(run(where, "DIVIDE_BY_SHARED", jnp.divide, x, divisors), got)
        assert not unlike.any(), (x[unlike], y[unlike], got[unlike])


@pytest.mark.gpu
def test_a_strict_quotient_is_the_nearest_float_even_at_a_tie():
    for x, y in rows_and_divisors("gpu"):
        with np.errstate(all="ignore"):
            assert same_bits(hlo.hlo_jit(jnp.divide, backend="triton", numerics="strict")(x, y), x / y).all()


@everywhere
def test_every_square_root_is_correctly_rounded(where):
    """A root's digits depend on the fraction and on the exponent's parity, so two binades hold every case."""
    every = np.arange(0x3F800000, 0x40800000, COUNTS["gpu"] // COUNTS[where], dtype=np.uint32).view(np.float32)
    x = np.concatenate([every, any_floats(2, where), edges()])
    with np.errstate(all="ignore"):
        assert same_bits(run(where, "SQRT", jnp.sqrt, x), np.sqrt(x)).all()


@everywhere
def test_tanh_is_within_three_ulps(where):
    x = np.concatenate([np.linspace(-10, 10, COUNTS[where], dtype=np.float32), any_floats(3, where), edges()])
    with np.errstate(all="ignore"):
        assert ulps(run(where, "TANH", jnp.tanh, x), np.tanh(x.astype(np.float64))) <= 3


@everywhere
def test_sine_and_cosine_are_within_two_ulps(where):
    near_zeros = np.arange(100_000) * (np.pi / 2)
    x = np.concatenate([np.linspace(-20, 20, COUNTS[where]), near_zeros]).astype(np.float32)
    x = np.concatenate([x, any_floats(4, where), edges()])
    results = run(where, "SINCOS", lambda x: (jnp.sin(x), jnp.cos(x)), x)
    with np.errstate(all="ignore"):
        for got, function in zip(results, (np.sin, np.cos), strict=True):
            assert ulps(got, function(x.astype(np.float64))) <= 2


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(), (3,), (5, 300)])
def test_threads_with_fewer_angles_than_share_a_branch(backend, shape):
    x = np.geomspace(2, 1e30, np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)
    got = hlo.hlo_jit(lambda x: jax.lax.sin(x) - 2 * jax.lax.cos(x), backend=backend)(x)
    np.testing.assert_allclose(got, np.sin(x.astype(float)) - 2 * np.cos(x.astype(float)), atol=1e-6)
