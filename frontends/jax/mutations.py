"""Warns when a function updates an object among its arguments, as under `nnx.jit`, and the update would be lost."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from hlo.frontends.jax.recompiles import depth_of_caller


class LostUpdateWarning(UserWarning):
    """A function changed its own copy of an argument, and did not return the new value."""


def watching_arguments(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        objects = jax.tree.leaves((args, kwargs), is_leaf=lambda node: type(node) not in (tuple, list, dict))
        before = [(node, jax.tree.leaves(node)) for node in objects]
        result = fn(*args, **kwargs)
        returned = set(map(id, jax.tree.leaves(result)))
        for node, leaves in before:
            known = set(map(id, leaves))
            new = {id(leaf) for leaf in jax.tree.leaves(node) if isinstance(leaf, jax.core.Tracer)} - known
            if new - returned:
                warnings.warn(
                    f"{name} updates a {type(node).__name__} in place and does not return it, so the caller will not "
                    "see the update, just as under jax.jit. Keep the library's own decorator, such as nnx.jit, and "
                    "call hlo.install().",
                    LostUpdateWarning,
                    stacklevel=depth_of_caller(),
                )
                break
        return result

    watched.__name__ = name
    return watched
