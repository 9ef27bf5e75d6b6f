"""Systems on which multiplying by inverted blocks goes wrong, so that a GPU has to substitute after all."""

from functools import partial

import numpy as np
import pytest
import scipy.linalg
from jax import lax

from hlo import parse
from hlo.evaluate import Array
from hlo.frontends.jax.tracing import trace_to_hlo
from tests.semantics.backends import ON_GPU, run
from tests.semantics.programs import noise, well_conditioned

pytestmark = pytest.mark.parametrize("backend", ["interpreter", ON_GPU])


def solve(a: Array, b: Array, backend: str) -> Array:
    text = trace_to_hlo(partial(lax.linalg.triangular_solve, left_side=True, lower=True), a, b)
    return run(parse(text), backend, [a, b])[0]


def test_a_zero_pivot_spoils_only_the_rows_from_its_own(backend: str) -> None:
    a, b = well_conditioned(11, 11), noise(11, 2)
    a[7, 7], a[0, 5] = 0, np.nan
    x = solve(a, b, backend)
    np.testing.assert_allclose(x[:7], np.linalg.solve(np.tril(a[:7, :7]), b[:7]), atol=1e-6)
    assert not np.isfinite(x[7:]).any()


def gaussian_process(seed: int, jitter: float) -> tuple[Array, Array]:
    points = np.sort(np.random.default_rng(seed).uniform(0, 10, 300))
    a = np.linalg.cholesky(np.exp(-((points[:, None] - points) ** 2)) + jitter * np.eye(300)).astype(np.float32)
    return a, a @ noise(300, 4)


def test_inverses_that_are_only_just_too_poor_are_not_used(backend: str) -> None:
    for seed in range(8):
        a, b = gaussian_process(seed, 1e-8)
        x = solve(a, b, backend).astype(np.float64)
        assert (abs(b - a @ x) <= 12 * np.finfo(np.float32).eps * (abs(a) @ abs(x))).all()


@pytest.mark.parametrize("jitter", [1e-2, 1e-5, 1e-8])
def test_an_ill_conditioned_system_is_solved_as_well_as_by_lapack(backend: str, jitter: float) -> None:
    a, b = gaussian_process(0, jitter)
    exact = scipy.linalg.solve_triangular(a.astype(np.float64), b, lower=True)
    lapack_error = abs(scipy.linalg.solve_triangular(a, b, lower=True) - exact).max()
    assert abs(solve(a, b, backend) - exact).max() <= 4 * lapack_error
