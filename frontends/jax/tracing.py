"""From a JAX function to HLO text."""

from collections.abc import Callable
from typing import Any

import jax

from hlo.frontends.jax import private as jax_private


def trace_to_hlo(fn: Callable[..., Any], *args: Any) -> str:
    """The unoptimised HLO of `fn`, with one parameter for each leaf of `args`, which may be `ShapeDtypeStruct`s."""
    traced = jax.jit(fn).trace(*args)
    return jax_private.jaxpr_to_hlo(traced.lojax.jaxpr, traced.fun_name)
