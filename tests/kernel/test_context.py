"""One compilation lowers each distinct fusion once, keeps its refusals, and checks the end of each stage."""

import jax
import jax.numpy as jnp
import pytest

import hlo
from hlo import marks
from hlo.backends.compile import compile_module
from hlo.errors import InternalError
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes import context, pipeline
from hlo.passes.simplify.structure import kernel_key
from tests.options import for_h100

SQUARE = jax.ShapeDtypeStruct((512, 512), jnp.float32)


def layers(x, w):
    for _ in range(4):
        x = jax.nn.softmax(x @ w)
    return x


@pytest.mark.parametrize("backend", ["cpu", "triton-interpreter"])
def test_no_fusion_is_lowered_twice(backend, monkeypatch):
    keys, lower = [], context.lower_fusion
    monkeypatch.setattr(context, "lower_fusion", lambda op, **k: (keys.append(kernel_key(op)), lower(op, **k))[1])
    compile_module(hlo.parse(trace_to_hlo(layers, SQUARE, SQUARE)), backend)
    assert keys and len(keys) == len(set(keys))


def test_a_loop_that_is_not_one_kernel_says_why():
    module = hlo.parse(trace_to_hlo(lambda x: jax.lax.fori_loop(0, 99, lambda _, x: jnp.sort(x @ x), x), SQUARE))
    options = for_h100()
    pipeline.optimize(module, options)
    (reason,) = (refused.reason for refused in options.context.refusals if refused.mark is marks.NOT_LOOP_KERNEL)
    assert reason and f'not_loop_kernel="{reason}"' in str(module)


def test_a_stage_that_breaks_its_promise_is_named(monkeypatch):
    monkeypatch.setattr(pipeline, "FUSE", [])
    with pytest.raises(InternalError, match=r"the stage fuse .* left sine"):
        pipeline.optimize(hlo.parse("x = f32[4] parameter(0)\ny = f32[4] sine(x)"), for_h100())
