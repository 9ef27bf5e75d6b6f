"""Recompilation is counted and explained, and buckets bound it."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo import hlo_jit
from hlo.frontends.jax.recompiles import WARN_AT


def test_each_recompilation_names_what_changed(caplog):
    @hlo_jit(static_argnames="mode", backend="interpreter")
    def step(state, mode):
        return state["w"] + 1

    with caplog.at_level(logging.INFO, "hlo"):
        for w, mode in [(np.ones(2), "a"), (np.ones(2), "a"), (np.ones(3), "a"), (np.ones(3), "b")]:
            step({"w": w}, mode)
    assert [message for message in caplog.messages if "recompiling" in message] == [
        "recompiling step: state['w'] changed from f32[2] to f32[3]",
        "recompiling step: mode changed from 'a' to 'b'",
    ]
    assert (step.cache_info().hits, step.cache_info().misses) == (1, 3)


def test_a_recompilation_is_compared_with_the_nearest_signature(caplog):
    step = hlo_jit(lambda x, mode: x @ x, static_argnames="mode", backend="interpreter")
    step(np.ones(2), "a"), step(np.ones(3), "a")
    with caplog.at_level(logging.INFO, "hlo"):
        step(np.ones(2), "b")
        with jax.default_matmul_precision("highest"):
            step(np.ones(3), "a")
    assert [message.partition(": ")[2] for message in caplog.messages if "recompiling" in message] == [
        "mode changed from 'a' to 'b'",
        "jax_default_matmul_precision changed from None to 'highest'",
    ]


def test_one_warning_when_a_function_keeps_recompiling():
    fn = hlo_jit(lambda x: x + 1, backend="interpreter")
    with pytest.warns(UserWarning, match=rf"compiled {WARN_AT} times.*x changed.*pad_to_buckets") as caught:
        for size in range(WARN_AT + 2):
            fn(np.ones(size))
    assert [warning.filename for warning in caught] == [__file__]


def mean(x, weights, length):
    return jnp.sum(jnp.where(jnp.arange(len(x)) < length, (x + 1) * weights["w"][0], 0)) / length


def test_buckets_hand_over_the_true_length():
    compiled = hlo_jit(mean, backend="interpreter")
    padded = hlo.pad_to_buckets(compiled, {"x": 0, "weights": -1})
    for size in range(3, 9):
        x = np.arange(size, dtype=np.float32)
        assert padded(x, weights={"w": jnp.ones((1, size))}) == pytest.approx(x.mean() + 1)
    assert compiled.cache_info().misses == 2


def test_buckets_refuse_what_could_go_wrong_silently():
    with pytest.raises(hlo.HloError, match="no parameter 'length'"):
        hlo.pad_to_buckets(hlo_jit(lambda x: x.mean()), {"x": 0})
    padded = hlo.pad_to_buckets(hlo_jit(mean), {"x": 0, "weights": 1}, sizes=[4])
    with pytest.raises(hlo.HloError, match="3 in x, 2 in weights"):
        padded(np.ones(3), {"w": np.ones((1, 2))})
    with pytest.raises(hlo.HloError, match="largest bucket is 4"):
        padded(np.ones(5), {"w": np.ones((1, 5))})
    with pytest.raises(hlo.HloError, match="no axis 1"):
        padded(np.ones(3), {"w": np.ones(3)})
