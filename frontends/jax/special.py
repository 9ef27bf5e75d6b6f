"""JAX functions that we lower in fewer operations than JAX does, to the same accuracy."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

# log(erfc(z) * exp(z * z) / t) in powers of t = 2 / (2 + z), the highest first: a least-squares fit, good to 1e-6.
_ERFC = (-0.187746122, 0.75127995, -1.00028086, 0.348866373, -0.0389567018, 0.393678367, 0.998638988, -1.26548064)


def narrow_erfc(x: Any) -> Any:
    """For 16-bit floats, as in an exact GELU. JAX's three polynomials and two divisions outlast a matrix product."""
    wide = x.astype(jnp.float32)
    z = lax.abs(wide)
    with set_xla_metadata(approximate="true"):
        root = lax.rsqrt(z * 0.5 + 1)
    t = root * root
    power = t * _ERFC[0] + _ERFC[1]
    for coefficient in _ERFC[2:]:
        power = power * t + coefficient
    power = power - z * z
    with set_xla_metadata(approximate="true"):
        decay = lax.exp(power)
    tail = t * decay
    return lax.select(wide < 0, 2 - tail, tail).astype(x.dtype)
