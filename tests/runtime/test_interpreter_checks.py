"""The Triton interpreter exposes what would be silent on a GPU."""

import jax
import numpy as np
import pytest
import triton.language as tl

from hlo.backends.runtime.program import Launch
from hlo.backends.triton.interpreter.run import interpret
from hlo.errors import InternalError
from tests.runtime.programs import arena, parameter, program, result, triton_code

X = np.array([1e-40, 1, 2, 3], np.float32)


def run(body):
    code = triton_code(f"i = tl.arange(0, 4)\n{body}", x="f32", scratch="f32!", out="f32!")
    launch = Launch(code, (parameter(0), arena(256), result(0)), "fusion.7", (16, 16, 16))
    return interpret(program([launch], [16], [16], 1024), [X])[0].view(np.float32)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("tl.load(x + i + 1)", "load of 4 bytes at offset 16 of argument 0"),
        ("tl.load(scratch + i - 1, i < 2)", "offset -4 of argument 1"),
        ("tl.store(scratch + 4, 1.0)", "store of 4 bytes at offset 16 of argument 1"),
        ("tl.atomic_add(out + (i.to(tl.int64) << 55), 1.0)", "out of bounds"),
        ("tl.store(x + i, 1.0)", "not marked written"),
    ],
)
def test_a_bad_access_names_the_fusion_and_the_line(body, complaint):
    original = tl.load
    with pytest.raises(InternalError, match=f"fusion.7.*{complaint}") as error:
        run(body)
    assert body in str(error.value)
    assert tl.load is original


def test_unwritten_memory_is_poison():
    assert np.isnan(run("tl.store(out + i, tl.load(scratch + i), i < 2)")).all()


def test_a_host_callback_keeps_denormals():
    with jax.default_device(jax.devices("cpu")[0]):
        doubled = jax.jit(lambda: jax.pure_callback(lambda: run("tl.store(out + i, 2 * tl.load(x + i))"), X))()
    np.testing.assert_array_equal(np.asarray(doubled).view(np.uint32), (2 * X).view(np.uint32))
