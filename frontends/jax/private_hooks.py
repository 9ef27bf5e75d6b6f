"""The private JAX names that the switch needs: where every `jax.jit` is lowered and first run, whoever made it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax._src import core, pjit, sharding_impls
from jax._src.interpreters import pxla
from jax.extend.core import ClosedJaxpr

from hlo.frontends.jax import private as jax_private

_JAX_FOLDER = f"{Path(jax.__file__).parent}/"
_WRAPPERS = tuple(_JAX_FOLDER + name for name in ("_src/pmap.py", "experimental/ode.py"))  # of a user's function

Lower = Callable[[Any], Any]


def intercept_lowering(hook: Callable[[Any, str, Lower], Any]) -> None:
    """From now on, `hook(jaxpr, name, lower)` lowers each outermost `jax.jit` that is to run in this process."""
    original: Any = pxla.lower_sharding_computation

    def intercepted(jaxpr: Any, api_name: str, name: str, *args: Any, **kwargs: Any) -> Any:
        def lower(replacement: Any) -> Any:
            return original(replacement, api_name, name, *args, **kwargs)

        if kwargs["lowering_platforms"] or kwargs["lowering_parameters"].for_export:
            return lower(jaxpr)
        return hook(jaxpr, name, lower)

    setattr(pxla, "lower_sharding_computation", intercepted)  # noqa: B010


def intercept_first_calls(hook: Callable[[Any, str, dict[str, Any], Sequence[Any]], None]) -> None:
    """From now on, `hook(jaxpr, name, options of jax.jit, arrays)` comes before each call that JAX has not cached."""
    original: Any = pjit._pjit_call_impl_python

    def stated(shardings: Sequence[Any]) -> list[Any]:
        return [None if isinstance(sharding, sharding_impls.UnspecifiedValue) else sharding for sharding in shardings]

    def intercepted(*arrays: Any, **params: Any) -> Any:
        options = {
            "in_shardings": tuple(stated(params["in_shardings"])),
            "out_shardings": stated(params["out_shardings"]),
            "donate_argnums": [number for number, is_donated in enumerate(params["donated_invars"]) if is_donated],
            "compiler_options": dict(params["compiler_options_kvs"]),
        }
        hook(params["jaxpr"], params["name"], options, arrays)
        return original(*arrays, **params)

    setattr(pjit, "_pjit_call_impl_python", intercepted)  # noqa: B010


def definition_of(jaxpr: Any) -> str:
    """Where the traced function is defined, as `file:line`, or else nothing."""
    return str(jaxpr.jaxpr.debug_info.func_src_info.partition(" at ")[2])


def is_jax_own(jaxpr: Any) -> bool:
    """Whether JAX defines the function, and every function that it calls, as for an op outside any `jax.jit`."""
    if not definition_of(jaxpr).startswith(_JAX_FOLDER) or definition_of(jaxpr).startswith(_WRAPPERS):
        return False
    return all(place.startswith(_JAX_FOLDER) for place in _inner_definitions(jaxpr.jaxpr, set()) if place)


def _inner_definitions(jaxpr: Any, seen: set[Any]) -> Iterator[str]:
    for inner in jax_private.inner_jaxprs(jaxpr):
        if inner not in seen:
            seen.add(inner)
            yield inner.debug_info.func_src_info.partition(" at ")[2]
            yield from _inner_definitions(inner, seen)


def retrace(jaxpr: Any, run: Callable[..., Sequence[Any]]) -> Any:
    """A jaxpr with the same inputs and names, which is `run(opened jaxpr, *its constants, *inputs)`."""
    opened, constants = jax_private.hoist_constants(jaxpr, {})
    traced = jax.make_jaxpr(partial(run, opened, *constants))(*jaxpr.in_avals)
    return ClosedJaxpr(traced.jaxpr.replace(debug_info=jaxpr.jaxpr.debug_info), traced.consts)


def run_jaxpr(jaxpr: Any, *arrays: Any) -> list[Any]:
    return list(core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arrays))
