"""Each precision that JAX can ask of a product takes the path that it names, and is as accurate as that path."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from tests.runtime.kernel_kinds import E4M3, F32, causal

# The precision, what the matrix units are then given, and the bits that a product of large matrices keeps.
PATHS = [
    ("tensorfloat32", "tf32", 10),
    ("TF32_TF32_F32", "tf32", 10),
    ("BF16_BF16_F32", None, 8),
    ("BF16_BF16_F32_X3", "bf16x3", 16),
    ("BF16_BF16_F32_X6", "bf16x6", 18),
    ("TF32_TF32_F32_X3", "tf32x3", 18),
    ("highest", "ieee", 20),
]


def kernels(function, *shapes, dtype=F32, **options):
    arguments = (jax.ShapeDtypeStruct(dims, dtype) for dims in shapes)
    return hlo.explain(function, target="sm_90", **options)(*arguments).kernels


def product(precision):
    return lambda x, w: jnp.dot(x, w.T, precision=precision, preferred_element_type=F32)


def dots_in(kernels):
    return [line for kernel in kernels for line in kernel.code.splitlines() if "tl.dot(" in line]


@pytest.mark.parametrize(("precision", "path", "_"), PATHS)
def test_a_precision_takes_its_own_path(precision, path, _):
    (dot,) = dots_in(kernels(product(precision), (1024, 1024), (1024, 1024)))
    assert re.findall(r'input_precision="(\w+)"', dot) == [path] * bool(path)


@pytest.mark.parametrize("precision", ["BF16_BF16_F32", "BF16_BF16_F32_X3"])
def test_strict_numerics_keep_all_bits(precision):
    (dot,) = dots_in(kernels(product(precision), (1024, 1024), (1024, 1024), numerics="strict"))
    assert '"ieee"' in dot


def test_tensorfloat32_keeps_the_tuned_attention():
    shapes = [(2, 1024, 4, 64)] * 3
    with jax.default_matmul_precision("tensorfloat32"):
        asked = kernels(causal, *shapes)
    assert [kernel.code for kernel in asked] == [kernel.code for kernel in kernels(causal, *shapes)]


@pytest.mark.parametrize(("precision", "in_runs"), [(None, True), ("ANY_F8_ANY_F8_F32_FAST_ACCUM", False)])
def test_fast_f8_accumulation_never_leaves_the_matrix_units(precision, in_runs):
    found = kernels(product(precision), (1024, 1024), (1024, 1024), dtype=E4M3)
    (dot,) = dots_in(found)
    assert ("max_num_imprecise_acc" in dot) == in_runs and "tl.float16" not in found[0].code


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "_", "bits"), PATHS)
def test_a_precision_keeps_its_bits_and_its_infinities(precision, _, bits):
    x, w = np.random.default_rng(0).normal(size=(2, 512, 512)).astype(F32)
    x[0, 0] = np.inf
    got = np.asarray(hlo.hlo_jit(product(precision), backend="triton", mode="fast-compile")(x, w))
    expected = x.astype(np.float64) @ w.T
    np.testing.assert_array_equal(got[0], expected[0])
    assert np.linalg.norm(got[1:] - expected[1:]) < 2.0**-bits * np.linalg.norm(expected[1:])


@pytest.mark.gpu
def test_fast_f8_accumulation_is_right():
    x, w = np.random.default_rng(0).integers(-2, 3, (2, 512, 1024)).astype(E4M3)
    got = hlo.hlo_jit(product("ANY_F8_ANY_F8_F32_FAST_ACCUM"), backend="triton", mode="fast-compile")(x, w)
    np.testing.assert_array_equal(got, x.astype(F32) @ w.astype(F32).T)
