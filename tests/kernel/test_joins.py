"""A kernel whose result is a join of arrays of about one size stores each of them by itself."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, lax

import hlo
from hlo.backends.compile import compile_module
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.lower.kernel import lower_fusion
from hlo.passes import pipeline
from hlo.passes.context import Context
from hlo.passes.memory.buffers import assign_buffers
from hlo.passes.memory.sharing import Sharing
from tests.options import for_h100

BACKENDS = ["triton-interpreter", "cpu", pytest.param("triton", marks=pytest.mark.gpu)]
# The operands' dimensions, the joined dimension, the result's layout, and how many stores that makes if it is settled.
JOINS = {
    "columns": ([(5, 40), (5, 47), (5, 33)], 1, "{1,0}", 3),
    "rows": ([(3, 20), (4, 20)], 0, "{1,0}", 2),
    "middle, transposed": ([(6, 9, 5), (6, 8, 5)], 1, "{0,2,1}", None),
    "middle": ([(6, 9, 5), (6, 8, 5)], 1, "{2,1,0}", 2),
    "flat": ([(300,), (257,)], 0, "{0}", 2),
    "short": ([(2,), (1,), (7,)], 0, "{0}", 3),
    "scalars": ([(1, 1), (1, 1)], 1, "{1,0}", 2),
    "short rows": ([(1, 3), (2, 3)], 0, "{1,0}", 2),
    "uneven": ([(5, 40), (5, 400)], 1, "{1,0}", 1),
    "interleaved": ([(50, 1), (50, 1)], 1, "{1,0}", 1),
}


def join(name):
    operands, dim, layout, _ = JOINS[name]
    dims = [sum(sizes) if each == dim else sizes[0] for each, sizes in enumerate(zip(*operands))]
    lines = [
        f"p{n} = s32{list(sizes)} parameter({n})  q{n} = s32{list(sizes)} negate(p{n})"
        for n, sizes in enumerate(operands)
    ]
    parts = ", ".join(f"q{n}" for n in range(len(operands)))
    return hlo.parse("\n".join([*lines, f"ROOT j = s32{dims}{layout} concatenate({parts}), dimensions={{{dim}}}"]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", JOINS)
def test_each_element_lands_in_its_place(name, backend):
    operands, dim, _, stores = JOINS[name]
    rng = np.random.default_rng(0)
    arrays = [rng.integers(1, 1 << 20, dims, np.int32) for dims in operands]
    executable = compile_module(join(name), backend)
    np.testing.assert_array_equal(executable(*arrays)[0], -np.concatenate(arrays, dim))
    if stores:
        assert len(lower_fusion(executable.module.entry.root).stores) == stores


def test_a_join_does_not_overwrite_what_another_of_its_stores_reads():
    module = hlo.parse("""
        body {
          x = f32[4,128] parameter(0)  y = f32[4,64] parameter(1)
          s = f32[4,64] slice(x), slice={[0:4],[0:64]}
          ROOT j = f32[4,128] concatenate(y, s), dimensions={1}
        }
        ENTRY main {
          x = f32[4,128] parameter(0)  y = f32[4,64] parameter(1)
          ROOT f = f32[4,128] fusion(x, y), kind=kLoop, calls=body
        }""")
    assert not Sharing(Context()).allows(module.entry.root, 0, 0)


def test_large_arrays_whose_reductions_are_joined_are_in_memory_one_at_a_time():
    def features(x, filters):
        return jnp.concatenate([lax.conv(x, w, (1,), "SAME").max(-1) for w in filters], axis=1)

    x, filters = ShapeDtypeStruct((20_000, 16, 20), "f4"), [ShapeDtypeStruct((64, 16, n), "f4") for n in (2, 3, 4, 5)]
    module = hlo.parse(trace_to_hlo(features, x, filters))
    pipeline.optimize(module, for_h100())
    assert assign_buffers(module).arena_bytes < 1.5 * 4 * 20_000 * 64 * 20
