"""`ragged_dot` and its gradients give JAX's values, and multiply a row by one group's matrix alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo.errors import VerifyError
from hlo.frontends.jax.tracing import trace_to_hlo

BACKENDS = ["interpreter", "cpu", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


def whole_numbers(*shape, dtype=np.float32):
    """Every sum of their products is exact."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def with_gradients(x, w, sizes, dy):
    y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return y, *pull_back(dy)


def assert_same(actual, expected):
    for got, want in zip(actual, jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(got.astype(complex), np.asarray(want).astype(complex), strict=True)


@pytest.mark.parametrize(
    ("backend", "rows", "dtype"),
    [
        ("interpreter", 30, np.float32),
        ("xla", 200, np.float32),
        ("cpu", 3, np.complex64),
        ("cpu", 700, np.float32),
        ("triton-interpreter", 300, jnp.bfloat16),
        pytest.param("triton", 700, np.float32, marks=pytest.mark.gpu),
        pytest.param("triton", 1100, jnp.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_any_sizes_of_groups(backend, rows, dtype):
    x, w, dy = (whole_numbers(*shape, dtype=dtype) for shape in [(rows, 24), (4, 24, 32), (rows, 32)])
    compiled = hlo.compile(trace_to_hlo(with_gradients, x, w, np.zeros(4, np.int32), dy), backend)
    for sizes in ([1, 0, rows - 2, 1], [rows // 4 + 1] * 4, [0, rows // 2, 0, 0]):
        args = x, w, np.int32(sizes), dy
        assert_same(compiled(*args), jax.jit(with_gradients)(*args))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_stays_in_its_group(backend):
    x, w, dy, sizes = whole_numbers(200, 16), whole_numbers(2, 16, 16), whole_numbers(200, 16), np.int32([70, 100])
    compiled = hlo.compile(trace_to_hlo(with_gradients, x, w, sizes, dy), backend)
    y, dx, dw = compiled(x, w, sizes, dy)
    x[70:], w[1], dy[70:] = np.nan, np.nan, np.nan
    y[70:170], dx[70:170], dw[1] = np.nan, np.nan, np.nan
    assert_same(compiled(x, w, sizes, dy), (y, dx, dw))


# The dimension numbers, the ragged and the group dimensions, and the shapes of the operands and the sizes.
GENERAL = [
    ((([1], [3]), ([4], [0])), 2, [2], (2, 5, 9, 3, 2), (2, 4, 3, 5), (2, 2, 3)),
    ((([2], [1]), ([0], [2])), 1, [0], (2, 40, 5), (3, 5, 2, 4), (3,)),
    ((([3, 1, 4], [0, 2, 1]), ([0], [3])), 1, [], (2, 70, 5, 3, 2), (3, 2, 70, 2, 4), (2, 3, 3)),
    ((([1], [1]), ([], [])), 1, [], (5, 150), (4, 150), (3,)),
    ((([1], [0]), ([], [])), 1, [], (5, 9), (9, 4), (3,)),
    ((([2], [1]), ([0], [0])), 0, [], (6, 3, 5), (6, 5, 4), (3,)),
]


@pytest.mark.parametrize("backend", ["interpreter", "cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def test_every_kind_of_dimension(backend):
    def fn(cases):
        numbers = (lax.RaggedDotDimensionNumbers(dot, [ragged], group) for dot, ragged, group, *_ in GENERAL)
        return [lax.ragged_dot_general(*case, each) for case, each in zip(cases, numbers)]

    random = np.random.default_rng(0)
    cases = [
        (whole_numbers(*x), whole_numbers(*y), random.integers(0, x[ragged] // 2, sizes, np.int32))
        for _, ragged, _, x, y, sizes in GENERAL
    ]
    with jax.default_device(jax.devices("cpu")[0]):  # on a GPU, `jax.jit` fails to compile this function
        expected = jax.jit(fn)(cases)
    assert_same(hlo.compile(trace_to_hlo(fn, cases), backend)(*jax.tree.leaves(cases)), expected)


def test_no_array_has_a_copy_for_each_group():
    shapes = [(4096, 256), (16, 256, 256), (4096, 256)]
    x, w, dy = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    text = trace_to_hlo(with_gradients, x, w, np.zeros(16, np.int32), dy)
    assert hlo.compile(text, "triton-interpreter").program.arena_bytes < 4 * x.size * 2


def test_the_groups_must_match_the_sizes():
    with pytest.raises(VerifyError, match="rhs_group_dims must have the sizes"):
        hlo.parse("""main { x = f32[4,2] parameter(0) w = f32[3,2,2] parameter(1) s = s32[2] parameter(2)
          y = f32[4,2] ragged-dot(x, w, s), lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0},
            rhs_group_dims={0} }""")
