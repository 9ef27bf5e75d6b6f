"""Hosted ops stay with JAX's runtime, in order, and everything around them is ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import mlir

import hlo
from hlo import hlo_jit
from tests.frontends.support import assert_close, noise

X = noise(4, 4) + 3 * np.eye(4, dtype=np.float32)


def double_on_host(x):
    return jax.pure_callback(lambda x: np.asarray(x) * 2, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def in_control_flow(x):
    def step(carry, row):
        return lax.cond(row[0] > 0, lambda: jnp.tanh(double_on_host(carry)), lambda: jnp.tanh(carry)) + row, carry

    carry, history = lax.scan(step, x[0], x)
    return lax.while_loop(lambda y: jnp.sum(y * y) < 500, lambda y: double_on_host(y + jnp.tanh(y)), carry), history


def in_checkpoint(x):
    inner = jax.jit(lambda y: jnp.linalg.eigvals(y * X + (y * X).T).real.sum() + y)
    return jax.grad(jax.checkpoint(lambda y: jnp.tanh(inner(inner(y) / 9) / 9).sum()))(x)


CASES = {
    "callback": (lambda x: jnp.tanh(double_on_host(jnp.tanh(x))), ["pure_callback"]),
    "tridiagonal": (lambda x: jnp.tanh(lax.linalg.tridiagonal(jnp.tanh(x + x.T))[1]), ["tridiagonal"]),
    "chosen algorithm": (lambda x: jnp.tanh(lax.linalg.svd(x, algorithm=lax.linalg.SvdAlgorithm.QR)[1]), ["svd"]),
    "control flow": (in_control_flow, ["pure_callback"] * 2),
    "checkpoint": (in_checkpoint, ["eig"] * 2),
    "nested": (lambda x: jnp.tanh(hlo_jit(double_on_host)(x)), ["pure_callback"]),
}


@pytest.mark.parametrize("case", CASES)
def test_hosted_ops_are_listed_and_the_rest_is_ours(case):
    fn, names = CASES[case]
    assert_close(hlo_jit(fn)(X), jax.jit(fn)(X), tolerance=1e-4)
    lowered = hlo_jit(fn).lower(X)
    hosted = lowered.survey().hosted
    assert [op.name for op in hosted] == names
    assert {op.source.file for op in hosted} == {__file__}
    assert " tanh(" not in lowered.compile()._compiled.as_text()


def test_a_cut_keeps_the_barrier_of_a_checkpoint():
    """Without it XLA would merge the second computation with the first, and keep what that stores."""
    assert "optimization_barrier" in jax.jit(hlo_jit(in_checkpoint)).lower(X).as_text()


def test_an_op_inside_the_lowering_of_another_primitive_is_found():
    def spectrum(x):
        return jnp.tanh(jnp.sort(jnp.abs(jnp.linalg.eigvals(x))))

    primitive = core.Primitive("spectrum")
    primitive.def_abstract_eval(lambda x: x.update(shape=x.shape[1:]))
    mlir.register_lowering(primitive, mlir.lower_fun(spectrum, multiple_results=False))
    assert [op.name for op in hlo.explain(primitive.bind)(X).hosted] == ["eig"]
    assert_close(hlo_jit(lambda x: primitive.bind(x * 0.5))(X), spectrum(X * 0.5))


def test_order_is_kept(capsys):
    def fn(x):
        jax.debug.print("first {}", x * 2, ordered=True)
        jax.debug.print("second {}", x, ordered=True)
        x = lax.fori_loop(0, 2, lambda i, x: (jax.debug.print("step {}", i, ordered=True), x + 1)[1], x)
        jax.debug.print("last {}", x, ordered=True)

    hlo_jit(fn)(1)
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == ["first 2", "second 1", "step 0", "step 1", "last 3"]


def test_an_effect_with_no_result_still_happens_under_grad():
    seen = []

    def fn(x):
        jax.debug.callback(lambda y: seen.append(float(y)), x * 2)
        return x * x

    assert jax.grad(hlo_jit(fn))(3.0) == 6
    hlo_jit(lambda x: io_callback(lambda y: seen.append(float(y)), None, x + 1, ordered=True))(1.0)
    jax.effects_barrier()
    assert seen == [6, 2]


def test_fullgraph_names_the_op_and_its_line():
    line = double_on_host.__code__.co_firstlineno + 1
    with pytest.raises(hlo.HloError, match=rf"(?s)fullgraph=True.*pure_callback \(callback\) at .*hosted.py:{line}"):
        hlo_jit(double_on_host, fullgraph=True)(X)


def test_platform_dependent_takes_the_real_platform():
    def fn(x):
        return lax.platform_dependent(x, cpu=lambda x: x + 1, cuda=lambda x: x + 2, default=lambda x: x + 3)

    assert hlo_jit(fn, fullgraph=True)(1) == jax.jit(fn)(1)
