"""Finding where a NaN arose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo import hlo_jit
from tests.frontends.support import assert_close

X = np.float32([[1, -1, 2], [4, 0, -3]])


def masked_softmax(x):
    return jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))


def two_suspects(x):
    harmless = jnp.log(x)
    guilty = jnp.sqrt(x - 2)
    return jnp.where(x > 0, harmless + guilty, 0).T.sum(0)


def in_a_loop(x):
    def step(i, x):
        return x / (2.0 - i) * x

    return lax.fori_loop(0, 4, step, x)


def normalised(x):
    return x / x.sum(1, keepdims=True)


def overflowing(x):
    harmless = jnp.where(x < -2, jnp.inf, 0)
    weights = jnp.exp(x * 50)
    return normalised(weights + harmless)[0]


def out_of_bounds(x):
    return x.at[jnp.array([0, 5])].get(mode="fill") + 1


def line_of(fn, offset):
    return rf"test_nans.py:{fn.__code__.co_firstlineno + offset}\b"


@pytest.mark.parametrize(
    ("fn", "argument", "message"),
    [
        (two_suspects, X, r"sqrt\(-1.0\), at index \[0, 0\].*" + line_of(two_suspects, 2)),
        (in_a_loop, X, r"divide\(0.0, 0.0\).*" + line_of(in_a_loop, 2)),
        (masked_softmax, -np.abs(X), r"subtract\(-inf, -inf\).*" + line_of(masked_softmax, 1)),
        (out_of_bounds, X, "select.*" + line_of(out_of_bounds, 1)),
        (lambda pixels: jnp.exp(pixels), np.float32([1, np.nan]), "passed in, in pixels"),
        (in_a_loop, X, r"on trip 2 \(from 0\) of the loop at .*" + line_of(in_a_loop, 4)),
        (overflowing, X, line_of(normalised, 1) + " in normalised, called from .*" + line_of(overflowing, 3)),
        (overflowing, X, r"divide\(inf, inf\).*infinity: it arose in exponential.*" + line_of(overflowing, 2)),
        (masked_softmax, -np.abs(X), r"infinity: it arose in select\(False, .*" + line_of(masked_softmax, 1)),
        (lambda x: x @ x.T, np.float32([[np.inf, 1], [0, 1]]), "arose in dot.*infinity: it was passed in, in x"),
    ],
)
def test_the_op_and_line_are_named(fn, argument, message):
    with pytest.raises(hlo.HloError, match=message) as caught:
        hlo_jit(fn, debug_nans=True, donate_argnums=0 if fn is in_a_loop else ())(jnp.array(argument))
    assert isinstance(caught.value, FloatingPointError)


def test_masking_is_no_false_alarm():
    def fn(x):
        return masked_softmax(x), jnp.where(x > 0, jnp.log(x), 0)

    assert_close(hlo_jit(fn, debug_nans=True)(X), jax.jit(fn)(X))


def test_jax_debug_nans():
    fn = hlo_jit(lambda x: jnp.log(x) + 1)
    with jax.debug_nans():
        assert fn(1.0) == 1
        with pytest.raises(FloatingPointError, match="encountered in log"):
            fn(-1.0)


COMBINATIONS = {
    "dot": lambda y: y @ jnp.ones((3, 2)),
    "sum": lambda y: y.sum(1),
    "window": lambda y: lax.reduce_window(y, 0.0, lax.add, (1, 2), (1, 1), "VALID"),
    "convolution": lambda y: lax.conv(y[:, None], jnp.ones((1, 1, 2)), (1,), "VALID"),
    "scatter": lambda y: jnp.zeros((2, 3)).at[jnp.array([0, 1])].add(y),
}


@pytest.mark.parametrize("case", COMBINATIONS)
def test_a_nan_in_a_dropped_row_is_not_blamed(case):
    def fn(x):
        return COMBINATIONS[case](jnp.log(x) + jnp.sqrt(3 - x))[1]

    with pytest.raises(hlo.HloError, match=r"arose in sqrt\(-1.0\)"):
        hlo_jit(fn, debug_nans=True)(np.float32([[-1, 1, 1], [1, 4, 1]]))


def test_a_sum_can_make_one_nan_and_inherit_another():
    with pytest.raises(hlo.HloError, match=r"arose in reduce, at index \[1\]"):
        hlo_jit(lambda x: jnp.log(x).sum(1)[1], debug_nans=True)(np.float32([[-1, 1], [0, np.inf]]))


def spoil_on_host(x):
    return jax.pure_callback(lambda x: np.asarray(x) * np.float32(np.nan), x, x)


def logs_beside_a_callback(x):
    return lax.fori_loop(0, 2, lambda _, y: jnp.log(jax.pure_callback(np.asarray, y, y)), x)


FROM_THE_CALLBACK = r"came out of pure_callback \(callback\) at .*" + line_of(spoil_on_host, 1)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (spoil_on_host, FROM_THE_CALLBACK),
        (lambda x: spoil_on_host(x + 1) * 2, FROM_THE_CALLBACK),
        (lambda x: lax.fori_loop(0, 2, lambda _, y: spoil_on_host(y), x), FROM_THE_CALLBACK),
        (lambda x: jnp.linalg.cholesky(x[:, :2] - 9).sum(), "arose in cholesky"),
        (logs_beside_a_callback, r"arose in log\(-1.0\).*" + line_of(logs_beside_a_callback, 1)),
    ],
)
def test_beside_hosted_ops(fn, message):
    with pytest.raises(hlo.HloError, match=message):
        hlo_jit(fn, debug_nans=True)(X)


def test_hosted_ops_are_no_false_alarm():
    def fn(x, key):
        jax.debug.callback(lambda _: None, x, ordered=True)
        return jax.pure_callback(np.sin, x, x + 1), x, key, 1.0

    assert_close(hlo_jit(fn, debug_nans=True)(X, jax.random.key(0)), jax.jit(fn)(X, jax.random.key(0)))
