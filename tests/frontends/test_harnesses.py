"""JAX's own harnesses for its primitives, sampled evenly across their groups, beside `jax.jit`."""

import itertools
import os
import random
import re
from collections import defaultdict
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo import hlo_jit

pytestmark = pytest.mark.slow

FULL_SAMPLE = 1000
SAMPLE = FULL_SAMPLE if os.environ["HLO_TEST_PROFILE"] == "long" else 200
SHARD = 50

# Cases that may differ from `jax.jit` or be refused, and why.
EXPLAINED = {
    "approx_top_k_.*float16_16_256": "values tie, and the order of equal values is left open",
    "sort_multiple_arrays.*isstable_False": "the order of equal keys in an unstable sort is left open",
    "reduce_gen_add_scalar_shape_int32.*dimensions_1_": "we add an initial value of 3 once; XLA on a GPU, three times",
    "igammac_dtypes_lhs_float32": "rounding: on a GPU, jax.jit is further from SciPy's float64 result than we are",
}


LINEAR_ALGEBRA = ("cholesky", "custom_linear_solve", "eigh", "fft", "lu", "qr", "svd", "triangular_solve")


@cache
def sample():
    """One case of each group in turn, in a fixed order. Those that JAX does not implement here are left out."""
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    groups, shuffler = defaultdict(list), random.Random(0)
    for harness in shuffler.sample(sorted(all_harnesses, key=str), len(all_harnesses)):
        if harness.filter(jax.default_backend()):
            groups[harness.group_name].append(harness)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*groups.values()))
    return list(itertools.islice(filter(None, turns), FULL_SAMPLE))


def is_explained(harness):
    return any(re.match(pattern, harness.fullname) for pattern in EXPLAINED)


def assert_matches(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if jax.dtypes.issubdtype(want.dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return np.testing.assert_array_equal(got, want)
    # The two sides sum in different orders, so an error is measured against the largest element too.
    tolerance = float(jnp.finfo(want.dtype).eps) * (2 if want.dtype.itemsize <= 2 else 100)
    got, want = np.asarray(got).astype(np.complex128), np.asarray(want).astype(np.complex128)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(
        got,
        want,
        rtol=tolerance,
        atol=tolerance * min(scale, 10 * np.median(np.abs(np.nan_to_num(want)))) if want.size else 0,
    )


def without_arbitrary_parts(harness, result):
    """Singular vectors and eigenvectors have any phase, so what they multiply back to is compared instead."""
    if harness.group_name == "cholesky":  # the bare primitive leaves anything in the other triangle
        return result[..., *np.tril_indices(result.shape[-1])]
    if harness.group_name == "qr":  # R's zeros go apart, as they would be its median element
        q, r = result
        return q, r[..., *np.triu_indices(r.shape[-2], m=r.shape[-1])], jnp.tril(r, -1)
    if harness.group_name == "eigh":
        u, values, vh = *result, result[0].conj().mT
    elif harness.group_name == "svd" and len(result) == 3:
        values, u, vh = result
    else:
        return result
    rank = values.shape[-1]
    identities = (x.conj().mT @ x + 1 for x in (u, vh.mT))  # an error is measured against the median element
    return values, (u[..., :rank] * values[..., None, :]) @ vh[..., :rank, :], *identities


def check(harness, **options):
    arguments = harness.dyn_args_maker(np.random.RandomState(0))
    with jax.default_matmul_precision("highest"):
        expected, actual = jax.jit(harness.dyn_fun)(*arguments), hlo_jit(harness.dyn_fun, **options)(*arguments)
        expected, actual = (without_arbitrary_parts(harness, result) for result in (expected, actual))
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_matches(*pair)


def check_all(harnesses, **options):
    failures = []
    for harness in harnesses:
        try:
            check(harness, **options)
        except Exception as error:
            if not is_explained(harness):
                failures.append(f"{harness}: {type(error).__name__} {' '.join(str(error).split()):.400}")
    assert not failures, "\n".join(failures)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", range(0, SAMPLE, SHARD))
def test_harnesses_match_jax(start):
    check_all(sample()[start : start + SHARD])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", LINEAR_ALGEBRA)
def test_every_harness_of_linear_algebra_is_uncut(group):
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    harnesses = [each for each in all_harnesses if each.group_name == group and each.filter(jax.default_backend())]
    assert harnesses
    check_all(harnesses, fullgraph=True)


def test_at_most_one_case_in_a_hundred_needs_explaining():
    assert len(sample()) == FULL_SAMPLE
    assert sum(map(is_explained, sample())) <= FULL_SAMPLE // 100
