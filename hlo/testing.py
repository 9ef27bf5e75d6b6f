"""Checks, for your own test suite, that a function gives the same results under `hlo_jit` as under JAX."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np

from hlo.backends.compile import resolve_backend
from hlo.comparison import default_tolerance, find_mismatch
from hlo.errors import ArgumentError
from hlo.evaluate import Array
from hlo.frontends.jax.jit import JitOptions, Jitted, with_options
from hlo.text.parser import parse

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
        tolerance = _default_tolerance(ours, args)
    actual = ours(*_copies(args))
    reference = _under_jax_jit(ours)
    difference = _difference(actual, reference(*_copies(args)), tolerance)
    if difference is None:
        return
    with jax.disable_jit():
        op_by_op = reference(*_copies(args))
    if _difference(actual, op_by_op, tolerance) is not None:
        raise AssertionError(f"hlo_jit and jax.jit disagree on {ours.__name__}: {difference}")


def _under_jax_jit(jitted: Jitted[Any]) -> Callable[..., Any]:
    """The plain function with the same static arguments. It is wrapped so that it shares no trace with ours."""
    plain = jitted._fn
    return jax.jit(functools.wraps(plain, updated=())(lambda *args: plain(*args)), **jitted._jax_options)


def _default_tolerance(jitted: Jitted[Any], args: tuple[Any, ...]) -> float:
    parts = jitted.lower(*args).survey().parts
    on_gpu = jax.default_backend() == "gpu"
    tolerances = (
        default_tolerance(parse(part.text), uses_tf32=on_gpu or resolve_backend(part.backend).startswith("triton"))
        for part in parts
    )
    return max(tolerances, default=0.0)


def _copies(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments that a call may donate. One with no arrays in it stays the same object, as it may be static."""

    def copy(argument: Any) -> Any:
        if not any(isinstance(leaf, _ARRAYS) for leaf in jax.tree.leaves(argument)):
            return argument
        return jax.tree.map(lambda leaf: jax.numpy.array(leaf) if isinstance(leaf, _ARRAYS) else leaf, argument)

    return tuple(map(copy, args))


def _difference(actual: Any, expected: Any, tolerance: float) -> str | None:
    structures: list[object] = [jax.tree.structure(actual), jax.tree.structure(expected)]
    if structures[0] != structures[1]:
        return f"the result is {structures[0]}, not {structures[1]}"
    for (path, leaf), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)):
        name, ours, theirs = f"result{jax.tree_util.keystr(path)}", _as_array(leaf), _as_array(wanted)
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{name} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        if (found := find_mismatch([ours], [theirs], tolerance)) is not None:
            return (
                f"{name} differs in {found.wrong} of {found.size} elements, with tolerance {tolerance:.2g}; the worst"
                f" is at {list(found.position)}: got {found.actual!s}, expected {found.expected!s}"
            )
    return None


def _as_array(leaf: Any) -> Array:
    if not isinstance(leaf, _ARRAYS):  # run op by op, a function can return a Python scalar
        leaf = jax.numpy.asarray(leaf)
    return np.asarray(jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf)
