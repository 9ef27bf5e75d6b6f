"""Our own PTX for division, square root and tanh, which only a GPU runs: the interpreter stands NumPy in for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo

pytestmark = pytest.mark.gpu

INFO = np.finfo(np.float32)
COUNT = 1 << 24


def any_floats(seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(4 * COUNT), np.float32)


def edges():
    """Every power of two with the floats around it, and a few short fractions, of both signs."""
    powers = np.ldexp(np.float32(1), np.arange(-149, 128))
    with np.errstate(over="ignore"):
        near = [np.nextafter(powers, 0), np.nextafter(powers, np.inf), *(powers * n for n in (1, 1.25, 1.5, 1.75))]
    sizes = np.concatenate([*near, [INFO.max, np.nextafter(INFO.max, 0), np.inf, np.nan]]).astype(np.float32)
    return np.concatenate([sizes, -sizes])


def same_bits(got, wanted):
    return (np.asarray(got).view(np.uint32) == wanted.view(np.uint32)) | (np.isnan(got) & np.isnan(wanted))


@pytest.mark.parametrize("numerics", ["default", "strict"])
def test_a_quotient_is_the_nearest_float(numerics):
    pairs = [(any_floats(0), any_floats(1)), [x.ravel() for x in np.meshgrid(edges(), edges())]]
    x, y = (np.concatenate(sides) for sides in zip(*pairs))
    got = np.asarray(hlo.hlo_jit(jax.lax.div, backend="triton", numerics=numerics)(x, y))
    with np.errstate(all="ignore"):
        wanted, exact = x / y, x.astype(np.float64) / y
        is_tie = (np.abs(exact) < INFO.tiny) & (np.abs(got - exact) == np.abs(wanted - exact))
    is_allowed = is_tie & (np.signbit(got) == np.signbit(wanted)) & (numerics == "default")
    wrong = ~(same_bits(got, wanted) | is_allowed)
    assert not wrong.any(), (x[wrong], y[wrong], got[wrong])


def test_every_square_root_is_correctly_rounded():
    """A root's digits depend on the fraction and on the exponent's parity, so two binades hold every case."""
    every = np.arange(0x3F800000, 0x40800000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every, any_floats(2), edges()])
    with np.errstate(all="ignore"):
        assert same_bits(hlo.hlo_jit(jnp.sqrt, backend="triton")(x), np.sqrt(x)).all()


def test_tanh_is_within_three_ulps():
    x = np.concatenate([np.linspace(-10, 10, COUNT, dtype=np.float32), any_floats(3), edges()])
    got = np.asarray(hlo.hlo_jit(jnp.tanh, backend="triton")(x))
    with np.errstate(all="ignore"):
        exact = np.tanh(x.astype(np.float64))
    is_number = ~np.isnan(x)
    got, exact = got[is_number], exact[is_number]
    assert (np.abs(got - exact) / np.spacing(np.abs(exact).astype(np.float32))).max() <= 3
    assert (np.signbit(got) == np.signbit(exact)).all() and np.abs(got).max() == 1
    assert np.isnan(hlo.hlo_jit(jnp.tanh, backend="triton")(np.float32("nan")))
