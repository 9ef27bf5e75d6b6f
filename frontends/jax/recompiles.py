"""Says why a function is compiled again: a log line each time, and one warning if it keeps happening."""

import inspect
import logging
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

WARN_AT = 8  # compilations of one function
_REMEMBERED = 32  # signatures, among which the nearest to a new one is looked for

_logger = logging.getLogger("hlo")


class RecompileWarning(UserWarning):
    """One function has been compiled many times."""


class _Signature(NamedTuple):
    arguments: dict[str, dict[str, str]]  # for each, what there is to say of it, by what that is about
    settings: dict[str, str]

    def distance(self, other: "_Signature") -> tuple[int, int]:
        return len(_changed(self.arguments, other.arguments)), len(_changed(self.settings, other.settings))


class History:
    """Counts the signatures that one function has been traced for."""

    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        self.count = 0
        self._name = name
        self._fn = fn
        self._recent: deque[_Signature] = deque(maxlen=_REMEMBERED)

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = _describe(self._fn, args, kwargs)
        if not self.count:  # its caches may have been cleared
            self._recent.clear()
        self.count += 1
        if self.count > 1:
            change = _difference(min(self._recent, key=signature.distance), signature)
            _logger.info("recompiling %s: %s", self._name, change)
            if self.count == WARN_AT:
                warnings.warn(
                    f"{self._name} has been compiled {WARN_AT} times; the last time because {change}. "
                    "Pass a changing value as an array, and pad a changing shape with hlo.pad_to_buckets.",
                    RecompileWarning,
                    stacklevel=depth_of_caller(),
                )
        self._recent.appendleft(signature)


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


def _describe(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Signature:
    """The type of each array and the value of each static argument, by its path; then the argument's structure."""
    arguments = {}
    for name, argument in _name_arguments(fn, args, kwargs).items():
        paths, structure = jax.tree.flatten_with_path(argument)
        leaves = {name + jax.tree_util.keystr(path): _describe_leaf(leaf) for path, leaf in paths}
        arguments[name] = leaves | {f"the structure of {name}": str(structure)}
    return _Signature(arguments, {name: repr(value) for name, value in jax.config.values.items()})


def _describe_leaf(leaf: Any) -> str:
    if not isinstance(leaf, jax.core.Tracer):
        return repr(leaf)
    aval = jax.typeof(leaf)
    text = str(aval.str_short(short_dtypes=True)).lstrip("~")
    return f"weak {text}" if getattr(aval, "weak_type", False) else text


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name in after | before if before.get(name) != after.get(name)]


def _difference(before: _Signature, after: _Signature) -> str:
    """The first change in each argument; or if there is none, each change in JAX's settings."""

    def change(name: str, old: dict[str, str], new: dict[str, str]) -> str:
        return f"{name} changed from {old.get(name, 'absent'):.200} to {new.get(name, 'absent'):.200}"

    names = _changed(before.arguments, after.arguments)
    pairs = [(before.arguments.get(name, {}), after.arguments.get(name, {})) for name in names]
    changes = [change(_changed(*pair)[0], *pair) for pair in pairs]
    changes = changes or [change(n, before.settings, after.settings) for n in _changed(before.settings, after.settings)]
    return ", and ".join(changes[:3]) or "the arguments are placed or passed in another way"
