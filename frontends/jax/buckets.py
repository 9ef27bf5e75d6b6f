"""Pads arguments of changing length to a few sizes, so that a function is compiled only a few times."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hlo.errors import ArgumentError

Result = TypeVar("Result")


def pad_to_buckets(
    fn: Callable[..., Result], axes: Mapping[str, int], *, length: str = "length", sizes: Iterable[int] | None = None
) -> Callable[..., Result]:
    """Wrap a compiled function so that some axes are padded with zeros, and it is told their true length.

    `axes` maps the names of arguments (arrays or pytrees) to the axis to pad; all these axes have one length.
    `fn` must have a keyword parameter named by `length`, and use it to mask the padding. Results stay padded.
    `sizes` are the buckets: by default, the powers of two.
    """
    signature = inspect.signature(fn)
    for name in (*axes, length):
        if name not in signature.parameters:
            use = "for the true length, with which to mask the padding" if name == length else "to pad"
            raise ArgumentError(f"the function has no parameter {name!r} {use}")
    buckets = None if sizes is None else sorted(sizes)
    if not axes or buckets == []:
        raise ArgumentError("pad_to_buckets needs at least one axis and one size")
    visible = signature.replace(parameters=[p for p in signature.parameters.values() if p.name != length])

    @functools.wraps(fn, updated=())
    def padded(*args: Any, **kwargs: Any) -> Result:
        given = visible.bind(*args, **kwargs).arguments
        true_length = _common_length(given, axes)
        size = _bucket(true_length, buckets)
        for name in axes.keys() & given.keys():
            given[name] = jax.tree.map(functools.partial(_pad, axis=axes[name], size=size), given[name])
        call = inspect.BoundArguments(signature, {**given, length: np.int32(true_length)})
        return fn(*call.args, **call.kwargs)

    padded.__signature__ = visible  # type: ignore[attr-defined]
    return padded


def _common_length(arguments: Mapping[str, Any], axes: Mapping[str, int]) -> int:
    lengths: dict[int, str] = {}
    for name, axis in axes.items():
        for leaf in jax.tree.leaves(arguments.get(name)):
            if not -np.ndim(leaf) <= axis < np.ndim(leaf):
                raise ArgumentError(f"{name} has shape {np.shape(leaf)}, so it has no axis {axis} to pad")
            lengths.setdefault(np.shape(leaf)[axis], name)
    if len(lengths) != 1:
        found = ", ".join(f"{size} in {name}" for size, name in lengths.items()) or "no array"
        raise ArgumentError(f"the padded axes must have one length; found {found}")
    return next(iter(lengths))


def _bucket(length: int, buckets: list[int] | None) -> int:
    if buckets is None:
        return 1 << max(length - 1, 0).bit_length()
    if length > buckets[-1]:
        raise ArgumentError(f"the length is {length}, and the largest bucket is {buckets[-1]}")
    return next(size for size in buckets if size >= length)


def _pad(array: Any, axis: int, size: int) -> Any:
    """A NumPy array is padded on the host. For a JAX array, JAX compiles a small kernel for each length."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return (jnp if isinstance(array, jax.Array) else np).pad(array, widths)
