"""The vector forms of the elementary functions, against extended precision."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import erf

import hlo
from tests.cpu.programs import compiled

FUNCTIONS = {
    "cosine": np.cos,
    "erf": lambda x: erf(x.astype(np.float64)),
    "exp2": np.exp2,
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "log": np.log,
    "log-plus-one": np.log1p,
    "log2": np.log2,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "sine": np.sin,
    "tanh": np.tanh,
}
MOST_ULPS = 3


def samples(dtype):
    random = np.random.default_rng(0)
    scaled = [random.standard_normal(10_000) * scale for scale in (1e-3, 0.3, 1, 4, 40, 400, 1e6)]
    near_zeros = np.arange(-2000, 2000) * np.pi / 2
    info = np.finfo(dtype)
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, -info.max, info.tiny, info.smallest_subnormal]
    any_bits = np.frombuffer(random.bytes(20_000 * info.bits // 8), dtype)
    return np.concatenate([np.concatenate([*scaled, near_zeros, edges]).astype(dtype), any_bits])


@pytest.mark.parametrize("vector_bits", [None, 128])
@pytest.mark.parametrize("name", ["f32", "f64"])
def test_accuracy(name, vector_bits):
    x = samples(np.dtype(f"float{name[1:]}"))
    shape = f"{name}[{x.size}]"
    body = "".join(f"y{number} = {shape} {opcode}(x)\n" for number, opcode in enumerate(FUNCTIONS))
    results = ", ".join(f"y{number}" for number in range(len(FUNCTIONS)))
    text = (
        f"main {{ x = {shape} parameter(0)\n{body} ROOT r = ({', '.join([shape] * len(FUNCTIONS))}) tuple({results}) }}"
    )
    for (opcode, function), got in zip(
        FUNCTIONS.items(), compiled(hlo.parse(text), threads=1, vector_bits=vector_bits)(x)
    ):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.longdouble))
            nearest = exact.astype(x.dtype)
            ulps = np.abs(got - exact) / np.spacing(np.abs(nearest))
        is_finite, is_zero = np.isfinite(nearest), exact == 0
        assert ulps[is_finite].max() <= MOST_ULPS, opcode
        np.testing.assert_array_equal(got[~is_finite], nearest[~is_finite], opcode)
        np.testing.assert_array_equal(np.signbit(got[is_zero]), np.signbit(nearest[is_zero]), opcode)


@pytest.mark.parametrize("vector_bits", [None, 128])
@pytest.mark.parametrize("name", ["f32", "f64"])
def test_a_remainder_is_exact(name, vector_bits):
    spread = samples(np.dtype(f"float{name[1:]}"))
    periods = spread[10_000:50_000]
    multiples = periods * np.arange(len(periods), dtype=spread.dtype)  # whose quotients round either way
    x = np.concatenate([spread, multiples, np.nextafter(multiples, 0), np.nextafter(periods, 0)])
    y = np.concatenate([np.roll(spread, 1), periods, periods, periods])
    shape = f"{name}[{x.size}]"
    text = f"main {{ x = {shape} parameter(0)\n y = {shape} parameter(1)\n ROOT r = {shape} remainder(x, y) }}"
    (got,) = compiled(hlo.parse(text), threads=1, vector_bits=vector_bits)(x, y)
    with np.errstate(all="ignore"):
        exact = np.fmod(x, y)
    np.testing.assert_array_equal(got, exact)
    np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("vector_bits", [None, 128])
def test_accuracy_of_atan2(vector_bits):
    spread, edges = samples(np.dtype(np.float32)), np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3e38])
    y = np.concatenate([spread, spread, np.repeat(edges, len(edges))])
    x = np.concatenate([np.roll(spread, 1), spread[::-1], np.tile(edges, len(edges))])
    shape = f"f32[{x.size}]"
    text = f"main {{ y = {shape} parameter(0)\n x = {shape} parameter(1)\n ROOT r = {shape} atan2(y, x) }}"
    (got,) = compiled(hlo.parse(text), threads=1, vector_bits=vector_bits)(y, x)
    with np.errstate(all="ignore"):
        exact = np.arctan2(y.astype(np.float64), x.astype(np.float64))
        ulps = np.abs(got - exact) / np.spacing(np.abs(exact).astype(np.float32))
    is_number = ~np.isnan(exact)
    assert ulps[is_number].max() <= MOST_ULPS
    np.testing.assert_array_equal(np.isnan(got), ~is_number)
    np.testing.assert_array_equal(np.signbit(got[is_number]), np.signbit(exact[is_number]))


@pytest.mark.parametrize("vector_bits", [None, 128])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("f16", np.float16),
        ("bf16", ml_dtypes.bfloat16),
        ("f8e4m3fn", ml_dtypes.float8_e4m3fn),
        ("f8e5m2", ml_dtypes.float8_e5m2),
    ],
)
def test_every_narrow_float_and_every_tie_between_two(name, dtype, vector_bits):
    size = np.dtype(dtype).itemsize
    narrow = np.arange(1 << 8 * size).astype(f"u{size}").view(dtype)
    with np.errstate(all="ignore"):
        widened = narrow.astype(np.float32)
        ties = widened / 2 + np.roll(widened, 1) / 2
        wide = np.concatenate([widened, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), widened * 1.07])
        expected = widened, wide.astype(dtype).astype(np.float32)
    text = f"""main {{
      narrow = {name}[{narrow.size}] parameter(0)
      wide = f32[{wide.size}] parameter(1)
      up = f32[{narrow.size}] convert(narrow)
      down = {name}[{wide.size}] convert(wide)
      ROOT r = (f32[{narrow.size}], {name}[{wide.size}]) tuple(up, down) }}"""
    for got, want in zip(compiled(hlo.parse(text), threads=1, vector_bits=vector_bits)(narrow, wide), expected):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(got.astype(np.float32), want)


def test_integers_become_doubles_that_fill_two_registers():
    text = """main {
      x = s32[37] parameter(0)
      y = f32[37] parameter(1)
      bounded = f32[37] tanh(y)
      sign = s32[37] convert(bounded)
      signed = s32[37] multiply(x, sign)
      ROOT wide = f64[37] convert(signed)
    }"""
    run = compiled(hlo.parse(text), threads=1, vector_bits=512)
    assert all("LANES 16" in code.source for code in run.program.codes)
    x = np.linspace(1 - 2**31, 2**31 - 1, 37).astype(np.int32)
    np.testing.assert_array_equal(run(x, np.full(37, -99, np.float32))[0], -x.astype(np.float64), strict=True)


@pytest.mark.parametrize("name", ["f32", "f64"])
@pytest.mark.parametrize("opcode", ["sine", "cosine", "tanh", "erf", "logistic"])
def test_a_bounded_function_never_passes_one(opcode, name):
    """Or `sqrt(1 - y * y)` and `asin(y)` would be NaN."""
    dtype = np.dtype(f"float{name[1:]}")
    near_peaks = np.arange(-40, 40)[:, None] * np.pi / 2 + np.linspace(-4, 4, 4001) * np.finfo(dtype).eps ** 0.5
    x = np.concatenate([near_peaks.ravel(), np.linspace(0, 40, 200_000)]).astype(dtype)
    text = f"main {{ x = {name}[{x.size}] parameter(0)\n ROOT y = {name}[{x.size}] {opcode}(x) }}"
    assert np.abs(compiled(hlo.parse(text), threads=1)(x)[0]).max() == 1
