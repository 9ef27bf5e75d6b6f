"""Whether the result of a function under `hlo_jit` is what JAX gives."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from hlo.backends.compile import resolve_backend
from hlo.comparison import default_tolerance, find_mismatch
from hlo.evaluate import Array
from hlo.frontends.jax.launch import as_stored
from hlo.frontends.jax.primitive import Part
from hlo.text.parser import parse


def tolerance_for(parts: Iterable[Part]) -> float:
    on_gpu = jax.default_backend() == "gpu"
    tolerances = (
        default_tolerance(parse(part.text), uses_tf32=on_gpu or resolve_backend(part.backend).startswith("triton"))
        for part in parts
    )
    return max(tolerances, default=0.0)


def find_difference(actual: Any, expected: Any, tolerance: float) -> str | None:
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
    if not isinstance(leaf, jax.Array | np.ndarray):  # run op by op, a function can return a Python scalar
        leaf = jax.numpy.asarray(leaf)
    leaf = as_stored(leaf)
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:  # each process checks its own shards
        return np.stack([np.asarray(shard.data) for shard in leaf.addressable_shards])
    return np.asarray(leaf)
