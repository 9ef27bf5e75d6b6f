"""Programs that are hard on memory keep their results through the whole pipeline, in real kernels."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlo import hlo_jit
from hlo.backends.compile import compile_module
from hlo.evaluate import evaluate, flatten
from hlo.passes.loops import fusion
from tests.memory.programs import random_arguments, random_module

LONG = pytest.mark.long


@pytest.mark.parametrize("in_kernel", [True, False], ids=["loops-in-kernels", "loops-of-kernels"])
@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("cpu", range(12)),
        ("triton-interpreter", range(12, 18)),
        pytest.param("cpu", range(100, 400), marks=LONG),
        pytest.param("triton-interpreter", range(400, 500), marks=LONG),
        pytest.param("triton", range(12), marks=pytest.mark.gpu),
    ],
)
def test_random_programs(backend, seeds, in_kernel, monkeypatch):
    if not in_kernel:
        monkeypatch.setattr(fusion, "_MAX_DEPTH", 0)
    for seed in seeds:
        module = random_module(seed)
        arguments = random_arguments(module, seed)
        expected = flatten(evaluate(module.entry, arguments))
        np.testing.assert_array_equal(compile_module(module, backend)(*arguments), expected, f"seed {seed}")


READ_THEIR_TARGETS = {
    "indices": lambda x: x.at[x[::-1]].add(1),
    "pointer jumping": lambda x: x.at[x].min(x[x]),
    "shift": lambda x: lax.dynamic_update_slice(x, x[:-700], (x[0] % 2 + 699,)),
    "in a loop": lambda x: lax.fori_loop(0, 3, lambda i, y: y.at[i].set(x[2 - i] + y[i]), x),
}


@pytest.mark.parametrize("backend", ["triton-interpreter", "cpu", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", READ_THEIR_TARGETS)
def test_an_update_that_reads_its_target_sees_the_old_values_beside_another_kernel(name, backend):
    def fn(x, other):
        return READ_THEIR_TARGETS[name](x), other * 2

    x, other = np.random.default_rng(0).permutation(3000).astype(np.int32), np.arange(5.0, dtype=np.float32)
    for donated in ((), (0,)):
        got, _ = hlo_jit(fn, backend=backend, donate_argnums=donated)(jnp.array(x), other)
        np.testing.assert_array_equal(got, fn(jnp.array(x), other)[0])


def momentum_with_norms(velocity, gradient):
    new = 2 * velocity + gradient
    return new, (new * velocity).sum(), abs(velocity).max()


@pytest.mark.parametrize("backend", ["triton-interpreter", "cpu", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [20, 3001, 300_001])
def test_an_update_is_made_in_place_while_its_norms_are_taken(size, backend):
    arrays = np.random.default_rng(0).integers(-3, 4, (2, size)).astype(np.float32)
    function = hlo_jit(momentum_with_norms, backend=backend, donate_argnums=0)
    (part,) = function.lower(*arrays).survey().parts
    assert not any("copy" in code.name for code in part.compile().program.codes)
    for got, wanted in zip(function(jnp.array(arrays[0]), arrays[1]), momentum_with_norms(*arrays), strict=True):
        np.testing.assert_array_equal(got, wanted)
