"""Corners of JAX's own libraries, each beside `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ad_checkpoint, lax, random
from jax.experimental import checkify, ode, sparse, xla_metadata

from hlo import hlo_jit
from tests.frontends.support import assert_close, noise

pytestmark = pytest.mark.slow


def with_metadata(x):
    with xla_metadata.set_xla_metadata(note='say "custom-call(x)"'), jax.named_scope("a\nb"):
        return x + jnp.sin(x)


def with_checkpoint_policy(x):
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    fn = jax.checkpoint(lambda x: jnp.sin(ad_checkpoint.checkpoint_name(x @ x, "kept")).sum(), policy=policy)
    return jax.grad(fn)(x)


CORNERS = {
    "ragged_dot": lambda x: lax.ragged_dot(x, jnp.stack([x, 2 * x]), jnp.array([1, 3])),
    "unique": lambda x: jnp.unique(jnp.round(x), size=6, return_counts=True),
    "interp": lambda x: (jnp.interp(x[0], jnp.sort(x[1]), x[2]), jnp.histogram(x, 3), jnp.median(x)),
    "resize": lambda x: jax.image.resize(x, (7, 3), "cubic"),
    "choice": lambda x: random.choice(random.key(0), 16, (3,), False, jax.nn.softmax(x.ravel())),
    "rbg": lambda x: random.key_data(random.split(random.key(0, impl="rbg"))),
    "poisson": lambda x: random.poisson(random.key(0), x * x),
    "inverse": lambda x: (jnp.linalg.inv(x), jnp.linalg.slogdet(x), jnp.linalg.lstsq(x, x[0])[0]),
    "expm": lambda x: jax.scipy.linalg.expm(x / 4),
    "tridiagonal_solve": lambda x: lax.linalg.tridiagonal_solve(x[0].at[0].set(0), x[1] + 9, x[2].at[3].set(0), x),
    "odeint": jax.grad(lambda x: ode.odeint(lambda y, t: -y * t, x[0], jnp.arange(2.0), rtol=1e-5, atol=1e-5).sum()),
    "sparse": lambda x: sparse.BCOO.fromdense(jnp.triu(x), nse=10) @ x,
    "composite": lax.composite(jnp.tanh, name="my.tanh"),
    "metadata": with_metadata,
    "checkpoint policy": with_checkpoint_policy,
    "placement": lambda x: jax.device_put(x + 1) * lax.empty((0,), jnp.float32).size + lax.optimization_barrier(x),
    "dot algorithm": lambda x: lax.dot(x, x, precision=lax.DotAlgorithmPreset.F32_F32_F32),
    "attention": lambda x: jax.nn.dot_product_attention(*[x.reshape(1, 4, 2, 2)] * 3, is_causal=True),
    "scans": lambda x: (lax.cumlogsumexp(x, 1), lax.associative_scan(jnp.matmul, x.reshape(4, 2, 2))),
    "tokens": lambda x: (lax.after_all(lax.create_token()), x + 1)[1],
    "bits": lambda x: (x.view(jnp.uint8), jnp.packbits(x > 0), jnp.frexp(x)),
}


@pytest.mark.parametrize("name", CORNERS)
def test_same_as_jax(name):
    x = noise(4, 4) + 2 * np.eye(4, dtype=np.float32)
    with jax.default_matmul_precision("highest"):
        assert_close(hlo_jit(CORNERS[name])(x), jax.jit(CORNERS[name])(x), tolerance=1e-4)


@pytest.mark.parametrize(("x", "culprit"), [(4.0, None), (-1.0, "log"), (0.5, "sqrt")])
def test_checkify_reports_the_same_error(x, culprit):
    """Each trace numbers its checks afresh, so an error's code means something only beside its own messages."""
    checked = checkify.checkify(lambda x: jnp.sqrt(jnp.log(x)), checkify.float_checks)
    (error, value), (expected_error, expected) = (jit(checked)(np.float32([2, x])) for jit in (hlo_jit, jax.jit))
    assert error.get() == expected_error.get()
    assert culprit in error.get() if culprit else error.get() is None
    assert_close(value, expected)
