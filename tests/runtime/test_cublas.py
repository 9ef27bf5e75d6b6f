"""Products by cuBLASLt, launched directly and inside graphs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo import dtypes
from hlo.backends.runtime.program import Argument, Launch, MatmulCode, Matrix, While
from tests.runtime.programs import arena, load, parameter, program, result
from tests.runtime.test_ffi import jitted

pytestmark = pytest.mark.gpu

BATCHES, M, N, K = 3, 48, 80, 32


def product(operands, output, left_transposed, right_transposed):
    matrices = (
        Matrix(M, K, M if left_transposed else K, left_transposed, M * K),
        Matrix(K, N, K if right_transposed else N, right_transposed, K * N),
        Matrix(M, N, N, False, M * N),
    )
    arguments = (Argument(operands), Argument(operands), Argument(output, True), Argument("u8", True))
    code = MatmulCode("matmul", arguments, matrices, BATCHES, False, 1 << 20)
    return Launch(code, (parameter(0), parameter(1), result(0), arena(0)), "dot")


@pytest.mark.parametrize(
    ("operands", "output", "left_transposed", "right_transposed"),
    [
        ("bf16", "bf16", False, False),
        ("bf16", "f32", True, False),
        ("f16", "f16", False, True),
        ("f32", "f32", True, True),
        ("f64", "f64", False, False),
        ("s8", "s32", False, True),
        ("f8e4m3fn", "f32", False, True),
    ],
)
def test_types_and_transposes(operands, output, left_transposed, right_transposed):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-2, 3, (BATCHES, M, K)), rng.integers(-2, 3, (BATCHES, K, N))
    arrays = [
        np.ascontiguousarray(x.mT if transposed else x).astype(dtypes.BY_NAME[operands].numpy)
        for x, transposed in ((a, left_transposed), (b, right_transposed))
    ]
    expected = (a @ b).astype(dtypes.BY_NAME[output].numpy)
    steps = [product(operands, output, left_transposed, right_transposed)]
    (got,) = load(program(steps, [x.nbytes for x in arrays], [expected.nbytes], 1 << 20)).run(arrays)
    np.testing.assert_array_equal(got.view(expected.dtype).astype(int), expected.ravel().astype(int))


@pytest.mark.parametrize("trips", [5, 1100], ids=["unrolled", "while-node"])
def test_products_in_a_graph_follow_their_buffers(trips):
    loop = While((), arena(0), (product("bf16", "f32", False, False),), trips)
    loaded = load(program([loop], [2 * BATCHES * M * K, 2 * BATCHES * K * N], [4 * BATCHES * M * N], 1 << 20))
    function = jitted(loaded, jax.ShapeDtypeStruct((BATCHES, M, N), np.float32))
    b = jnp.ones((BATCHES, K, N), jnp.bfloat16)
    for i, got in enumerate([function(jnp.full((BATCHES, M, K), i, jnp.bfloat16), b) for i in range(10)]):
        np.testing.assert_array_equal(got, K * i)
