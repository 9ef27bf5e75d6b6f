"""Says why a function is compiled again: a log line each time, and one warning if it keeps happening."""

import inspect
import logging
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import jax

WARN_AT = 8  # compilations of one function

_logger = logging.getLogger("hlo")


class RecompileWarning(UserWarning):
    """One function has been compiled many times."""


class History:
    """Counts the signatures that one function has been traced for."""

    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        self.count = 0
        self._name = name
        self._fn = fn
        self._last: dict[str, str] = {}

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = _describe(self._fn, args, kwargs)
        self.count += 1
        if self.count > 1:
            change = _difference(self._last, signature)
            _logger.info("recompiling %s: %s", self._name, change)
            if self.count == WARN_AT:
                warnings.warn(
                    f"{self._name} has been compiled {WARN_AT} times; the last time because {change}. "
                    "Pass a changing value as an array, and pad a changing shape with hlo.pad_to_buckets.",
                    RecompileWarning,
                    stacklevel=depth_of_caller(),
                )
        self._last = signature


def depth_of_caller() -> int:
    """The stack level of the nearest frame that is neither ours nor JAX's."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return next((depth for depth, package in enumerate(packages) if package not in ("hlo", "jax")), 1)


def _name_arguments(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # a built-in has no signature; for a wrong call, JAX raises the error
        return {"args": args, **kwargs}


def _describe(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """The type of each array and the value of each static argument, by its path; then each argument's structure."""
    leaves, structures = {}, {}
    for name, argument in _name_arguments(fn, args, kwargs).items():
        paths, structure = jax.tree.flatten_with_path(argument)
        structures[f"the structure of {name}"] = str(structure)
        for path, leaf in paths:
            leaves[name + jax.tree_util.keystr(path)] = _describe_leaf(leaf)
    return leaves | structures


def _describe_leaf(leaf: Any) -> str:
    if not isinstance(leaf, jax.core.Tracer):
        return repr(leaf)
    aval = jax.typeof(leaf)
    text = str(aval.str_short(short_dtypes=True)).lstrip("~")
    return f"weak {text}" if getattr(aval, "weak_type", False) else text


def _difference(before: dict[str, str], after: dict[str, str]) -> str:
    changed = [name for name in after | before if before.get(name) != after.get(name)]
    if not changed:
        return "a setting of JAX, or the way that the arguments are passed, changed"
    name = changed[0]
    return f"{name} changed from {before.get(name, 'absent'):.200} to {after.get(name, 'absent'):.200}"
