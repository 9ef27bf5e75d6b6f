"""Triton's interpreter, with our shim, computes what a GPU does."""

import ml_dtypes
import numpy as np
import pytest

from hlo import dtypes
from hlo.backends.runtime.program import Launch
from tests.runtime.programs import descriptor_matmul, parameter, program, result, triton_code

BF16 = ml_dtypes.bfloat16


def apply(runner, body, x, dtype=None, helpers="", programs=1):
    """Runs `body`, which sees the array as `x` and its indices as `i`, and leaves its result in `y`."""
    dtype = np.dtype(dtype or x.dtype)
    text = f"i = tl.arange(0, {x.size})\nx = tl.load(source + i)\n{body}\ntl.store(out + i, y)"
    names = dtypes.from_numpy(x.dtype).name, dtypes.from_numpy(dtype).name
    code = triton_code(text, programs, helpers, source=names[0], out=names[1] + "!")
    described = program([Launch(code, (parameter(0), result(0)), "test")], [x.nbytes], [x.size * dtype.itemsize])
    return runner.run(described, [x])[0].view(dtype)


def assert_same_bits(actual, expected):
    expected = np.asarray(expected, actual.dtype)
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
    numbers = ~np.isnan(expected.astype(np.float64))
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def test_bf16_rounds_to_nearest_even_and_computes(triton_runner):
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1.999, -1e-40, 3.4e38, np.nan, -0.0, 2.5], np.float32)
    assert_same_bits(apply(triton_runner, "y = x.to(tl.bfloat16)", x, BF16), x.astype(BF16))
    narrow = x.astype(BF16)
    with np.errstate(all="ignore"):
        expected = np.where(narrow < BF16(2), narrow * BF16(3), narrow)
    assert_same_bits(apply(triton_runner, "y = tl.where(x < 2, x * 3, x)", narrow), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "largest"), [("e4nv", ml_dtypes.float8_e4m3fn, 448), ("e5", ml_dtypes.float8_e5m2, 57344)]
)
def test_f8_conversion_saturates(triton_runner, name, dtype, largest):
    x = np.array([1.0625, 1.1875, 0.003, -0.0, 1e6, -np.inf, np.nan, 30], np.float32)
    got = apply(triton_runner, f"y = x.to(tl.float8{name}).to(tl.float32)", x)
    assert_same_bits(got, np.clip(x, -largest, largest).astype(dtype))


def test_minimum_and_maximum_order_zeros_and_follow_the_nan_rule(triton_runner):
    x = np.array([-0.0, 0.0, np.nan, -1], np.float32)
    assert_same_bits(apply(triton_runner, "y = tl.maximum(x, 0.0)", x), [0, 0, 0, 0])
    body = "y = tl.minimum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)"
    assert_same_bits(apply(triton_runner, body, x), [-0.0, 0, np.nan, -1])


def test_libdevice_keeps_denormals(triton_runner):
    x = np.array([1e-40, -1e-41, 0.5, 2.5], np.float32)
    assert_same_bits(apply(triton_runner, "y = libdevice.floor(x) + libdevice.round(x)", x), [0, -1, 1, 5])
    np.testing.assert_allclose(apply(triton_runner, "y = libdevice.expm1(x)", x), np.expm1(x), rtol=1e-6)
    bits = np.array([0, 1, -1, 1 << 20], np.int32)
    assert list(apply(triton_runner, "y = libdevice.clz(x) + 100 * libdevice.popc(x)", bits)) == [32, 131, 3200, 111]


def test_integer_edges(triton_runner):
    x = np.array([-7, 7, -(2**31), 2**31 - 1], np.int32)
    assert list(apply(triton_runner, "y = x // 2", x)) == [-3, 3, -(2**30), 2**30 - 1]
    assert list(apply(triton_runner, "y = (~x.to(tl.uint32) >> 30).to(tl.int32) + (x >> 31)", x)) == [-1, 3, 0, 2]
    assert list(apply(triton_runner, "y = x > 0", x, np.bool_)) == [False, True, False, True]
    assert list(apply(triton_runner, "y = tl.where(x, 3, 4)", x > 0, np.int32)) == [4, 3, 4, 3]


def test_loop_with_a_run_time_bound_has_a_tensor_for_its_counter(triton_runner):
    body = "y = x\nfor k in range(tl.load(source)):\n    y += (k.to(tl.int64) // -2).to(tl.int32)\n"
    body += "n = 0\nwhile n < tl.load(source + 1):\n    n += 3\ny += n"
    assert list(apply(triton_runner, body, np.array([4, 10], np.int32))) == [14, 20]


def test_reductions_and_scans_with_combiners(triton_runner):
    helpers = """
        @triton.jit
        def first_largest(a, i, b, j):
            take = (a > b) | ((a == b) & (i < j))
            return tl.where(take, a, b), tl.where(take, i, j)

        @triton.jit
        def last_positive(a, b):
            return tl.where(b > 0, b, a)
    """
    x = np.array([3, 0, 9, 0, 0, 9, 1, 0], np.int32)

    def run(body):
        return list(apply(triton_runner, body, x, helpers=helpers))

    assert run("v, k = tl.reduce((x, i), 0, first_largest)\ny = 0 * x + 10 * v + k") == [92] * 8
    assert run("y = tl.associative_scan(x, 0, last_positive)") == [3, 3, 9, 9, 9, 9, 1, 1]
    assert run("y = tl.associative_scan(x, 0, last_positive, reverse=True)") == [3, 9, 9, 9, 9, 9, 1, 0]
    rows = "m = tl.reshape(x, [2, 4])\ny = tl.reshape(tl.cumsum(m, 1) + tl.max(m, 0)[None, :] + tl.sum(m), [8])"
    assert run(rows) == list((x.reshape(2, 4).cumsum(1) + x.reshape(2, 4).max(0) + 22).ravel())
    assert run("y = tl.sort(x) + tl.argmax(x, 0)") == sorted(x + 2)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int32])
def test_atomics_with_repeated_addresses(triton_runner, dtype):
    name = dtypes.from_numpy(np.dtype(dtype)).name
    body = "i = tl.arange(0, 32)\ntl.atomic_add(total + i % 3, tl.load(source + i), i < 30, sem='relaxed')"
    launch = Launch(triton_code(body, 2, source=name, total=name + "!"), (parameter(0), result(0)), "test")
    x, start = (np.arange(32) % 5).astype(dtype), np.ones(4, dtype)
    (total,) = triton_runner.run(
        program([launch], [x.nbytes, start.nbytes], [start.nbytes], aliases=[(1, 0)]), [x, start]
    )
    assert list(total.view(dtype)) == [41, 41, 41, 1]


def test_bf16_product_through_descriptors(triton_runner):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (100, 72)), rng.integers(-3, 4, (72, 200))
    (got,) = triton_runner.run(descriptor_matmul(100, 200, 72), [a.astype(BF16), b.astype(BF16)])
    np.testing.assert_array_equal(got.view(BF16).reshape(100, 200).astype(int), a @ b)


def test_more_than_4_kb_of_parameters(triton_runner):
    count = 600
    body = f"tl.store(out, tl.load(p0) + tl.load(p{count - 1}))"
    code = triton_code(body, out="s32!", **{f"p{i}": "s32" for i in range(count)})
    described = program([Launch(code, (result(0), *map(parameter, range(count))), "test")] * 5, [4] * count, [4])
    assert triton_runner.run(described, [np.int32(i + 1) for i in range(count)])[0].view(np.int32) == count + 1
