"""Checks, for your own test suite, that a function gives the same results under `hlo_jit` as under JAX."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np

from hlo.errors import ArgumentError
from hlo.frontends.jax.agreement import find_difference, tolerance_for
from hlo.frontends.jax.jit import JitOptions, Jitted, jax_jit, with_options
from hlo.frontends.jax.switch import suspended

__all__ = ["assert_equivalent"]

_ARRAYS = (jax.Array, np.ndarray)


def assert_equivalent(
    fn: Callable[..., Any], /, *args: Any, tolerance: float | None = None, **options: Unpack[JitOptions]
) -> None:
    """Raise `AssertionError` unless `hlo_jit(fn, **options)(*args)` agrees with JAX. No argument is donated away.

    The reference is `jax.jit`. Where the two differ, JAX run one op at a time decides, as `jax.jit` has rewrites of its
    own that change results. Structure, shapes, types, integers, NaN and infinities must be the same. A finite float
    may be off by `tolerance` times the sum of its own magnitude and the median magnitude in its array. The default
    suits the narrowest float type that the function uses.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise ArgumentError(f"tolerance must be a finite number that is not negative, not {tolerance!r}")
    ours = with_options(fn, options)
    if tolerance is None:
        tolerance = tolerance_for(ours.lower(*args).survey().parts)
    actual = ours(*_copies(args))
    reference = _under_jax_jit(ours)
    with suspended():
        difference = find_difference(actual, reference(*_copies(args)), tolerance)
    if difference is None:
        return
    with jax.disable_jit():
        op_by_op = reference(*_copies(args))
    if find_difference(actual, op_by_op, tolerance) is not None:
        raise AssertionError(f"hlo_jit and jax.jit disagree on {ours.__name__}: {difference}")


def _under_jax_jit(jitted: Jitted[Any]) -> Callable[..., Any]:
    """The plain function with the same static arguments. It is wrapped so that it shares no trace with ours."""
    plain = jitted._fn
    return jax_jit(functools.wraps(plain, updated=())(lambda *args: plain(*args)), **jitted._jax_options)


def _copies(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments that a call may donate. One with no arrays in it stays the same object, as it may be static."""

    def copy(argument: Any) -> Any:
        if not any(isinstance(leaf, _ARRAYS) for leaf in jax.tree.leaves(argument)):
            return argument
        return jax.tree.map(lambda leaf: jax.numpy.array(leaf) if isinstance(leaf, _ARRAYS) else leaf, argument)

    return tuple(map(copy, args))
