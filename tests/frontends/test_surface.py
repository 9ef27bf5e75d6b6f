"""`hlo_jit` has what `jax.jit` has, but for the gaps that are listed here."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify

from hlo import hlo_jit
from hlo.frontends.jax.jit import JitOptions
from tests.frontends.support import assert_close, noise

X = noise(4, 4)

GAPS = {
    "function": set(),
    "traced": set(),
    "lowered": set(),
    "compiled": {"call"},  # a static method, which JAX's own `__call__` uses
    # These describe XLA's machine code and its buffer assignment.
    "memory": {
        "generated_code_size_in_bytes",
        "host_generated_code_size_in_bytes",
        "indefinite_allocations",
        "peak_memory_in_bytes",
        "peak_unpadded_heap_bytes",
        "total_allocation_bytes",
        "serialized_buffer_assignment_proto",
    },
}


def stages(jit):
    function = jit(lambda x: jnp.tanh(x) @ x, donate_argnums=0)
    traced = function.trace(X)
    compiled = traced.lower().compile()
    return dict(zip(GAPS, (function, traced, traced.lower(), compiled, compiled.memory_analysis())))


def test_every_attribute_is_there_or_is_listed():
    ours, theirs = stages(hlo_jit), stages(jax.jit)
    for stage, gaps in GAPS.items():
        public = {name for name in dir(theirs[stage]) if not name.startswith("_") and hasattr(theirs[stage], name)}
        assert {name for name in public if not hasattr(ours[stage], name)} == gaps & public, stage
    assert set(inspect.signature(jax.jit).parameters) - set(JitOptions.__annotations__) == {"fun"}


def test_the_attributes_agree():
    ours, theirs = stages(hlo_jit), stages(jax.jit)
    assert str(ours["traced"].jaxpr) == str(theirs["traced"].jaxpr)
    assert ours["lowered"].cost_analysis() == theirs["lowered"].cost_analysis()
    for name in ("input_shardings", "output_shardings", "donate_argnums", "out_tree"):
        assert getattr(ours["compiled"], name) == getattr(theirs["compiled"], name)
    assert ours["memory"].alias_size_in_bytes == theirs["memory"].alias_size_in_bytes == X.nbytes


def test_cost_analysis_counts_a_product():
    square = jax.ShapeDtypeStruct((128, 128), jnp.float32)
    cost = hlo_jit(jnp.matmul).lower(square, square).compile().cost_analysis()
    assert cost["flops"] == pytest.approx(2 * 128**3, rel=0.05)
    assert cost["bytes accessed"] >= 3 * 4 * 128**2


def test_checkify_outside():
    def fn(x):
        checkify.check(x.sum() > 0, "the sum is {}", x.sum())
        return jnp.log(x)

    checked = checkify.checkify(hlo_jit(fn), checkify.all_checks)
    error, value = checked(np.float32([1, 2]))
    assert error.get() is None
    assert_close(value, np.log(np.float32([1, 2])))
    assert "the sum is -3" in checked(np.float32([-1, -2]))[0].get()
    assert "nan" in checked(np.float32([-1, 2]))[0].get()


def test_export_gives_plain_stablehlo():
    fn = hlo_jit(lambda x: jnp.tanh(x) * 2)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), jnp.float32)
    for exportable in (fn, jax.jit(lambda x: fn(x))):
        exported = jax.export.export(exportable, platforms=("cpu", "cuda"))(rows)
        assert "stablehlo.tanh" in exported.mlir_module()
        assert_close(exported.call(X), np.tanh(X) * 2)


def test_it_can_stand_in_for_jax_jit(monkeypatch):
    monkeypatch.setattr(jax, "jit", hlo_jit)
    assert_close(jax.jit(lambda x: x * 2)(X), X * 2)


@pytest.mark.filterwarnings("error")
def test_an_update_that_would_be_lost_is_a_warning():
    def step(model):
        model.bias[...] += 1

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match=r"step updates a Linear in place.*hlo.install"):
        hlo_jit(step)(model)
    assert_close(hlo_jit(lambda model: step(model) or model)(model).bias[...], np.ones(2, np.float32))
