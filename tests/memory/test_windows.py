"""A stack of overlapping windows is read in place."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo

BACKENDS = ["cpu", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


def around(x, mode, axis=0, stride=1):
    padded, (height, width) = jnp.pad(x, 2, mode), (size // stride for size in x.shape)
    corners = itertools.product(range(5), range(4, -1, -1))
    windows = [padded[i::stride, j::stride][:height, :width] for i, j in corners]
    return jnp.stack(windows, axis)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "mode, axis, stride",
    [("constant", 0, 1), ("reflect", 2, 1), ("wrap", 1, 1), ("edge", 0, 1), ("constant", 0, 2)],
)
def test_each_window_is_the_right_one(backend, mode, axis, stride):
    x = np.arange(30 * 34, dtype=np.int32).reshape(30, 34)
    got = hlo.hlo_jit(lambda x: around(x, mode, axis, stride), backend=backend)(x)
    np.testing.assert_array_equal(got, around(x, mode, axis, stride))


@pytest.mark.parametrize("backend", ["cpu", "triton-interpreter"])
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_the_stack_is_not_stored(backend, mode):
    def smooth(x):
        windows = around(x, mode)
        weights = jnp.exp(-jnp.square(windows - x))
        return (weights * windows).sum(0) / weights.sum(0)

    x = jax.ShapeDtypeStruct((1000, 1500), jnp.float32)
    assert hlo.explain(smooth, backend=backend)(x).temp_bytes < 3 * 4 * x.size
