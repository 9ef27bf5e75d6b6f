"""An axis that stands for several dimensions follows their layout."""

import numpy as np
import pytest

import hlo
from hlo.backends.compile import compile_module
from hlo.kernel.analysis.accesses import contiguous_run
from hlo.kernel.lower.kernel import lower_fusion
from hlo.kernel.transform.renumbering import in_memory_order

# Each group of 16 channels is centred over its channels and places, with the channels minor in memory.
GROUP_NORM = """
HloModule groups
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[3,32,5,7]{LAYOUT} parameter(0)
  groups = f32[3,2,560] reshape(x)
  zero = f32[] constant(0)
  sums = f32[3,2] reduce(groups, zero), dimensions={2}, to_apply=add
  spread = f32[3,2,560] broadcast(sums), dimensions={0,1}
  centred = f32[3,2,560] subtract(groups, spread)
  ROOT y = f32[3,32,5,7]{LAYOUT} reshape(centred)
}
"""


def compiled(layout, backend="triton-interpreter"):
    return compile_module(hlo.parse(GROUP_NORM.replace("LAYOUT", layout)), backend)


def kernel_of(layout):
    (fusion,) = (op for op in compiled(layout).module.entry.instructions if op.opcode == "fusion")
    return lower_fusion(fusion)


def shortest_run(kernel):
    return min(max(contiguous_run(access, axis) for axis in kernel.axes) for access in kernel.accesses)


def test_a_scattered_reduction_becomes_contiguous():
    kernel = kernel_of("1,3,2,0")
    assert (shortest_run(kernel), shortest_run(in_memory_order(kernel))) == (1, 16)


def test_a_contiguous_one_stays():
    kernel = kernel_of("3,2,1,0")
    assert in_memory_order(kernel) is kernel


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", ["1,3,2,0", "1,2,3,0", "2,1,3,0"])
def test_result(layout, backend):
    x = np.random.default_rng(0).integers(-9, 9, (3, 32, 5, 7)).astype(np.float32)
    groups = x.reshape(3, 2, -1)
    np.testing.assert_array_equal(
        compiled(layout, backend)(x)[0], (groups - groups.sum(2, keepdims=True)).reshape(x.shape)
    )
