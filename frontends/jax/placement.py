"""Requests for where a value lies: in host memory, or in a certain layout. We honour them, or say that we do not."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental.layout import with_layout_constraint
from jax.extend import core

from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax.recompiles import depth_of_caller
from hlo.ir import Frame, Metadata


class PlacementWarning(UserWarning):
    """A value does not lie where the program asked. Results are not affected."""


def is_on_host(aval: Any) -> bool:
    return getattr(aval, "memory_space", None) is jax.memory.Space.Host


def touches_host_memory(equation: core.JaxprEqn) -> bool:
    return any(is_on_host(atom.aval) for atom in (*equation.invars, *equation.outvars))


def _result_layouts(jaxpr: Any) -> dict[Any, Any]:
    """JAX gives a result the layout of a constraint that directly makes it."""
    layouts = {}
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("layout_constraint", "sharding_constraint") and equation.params["layout"]:
            layouts[equation.outvars[0]] = equation.params["layout"]
    return {atom: layouts[atom] for atom in jaxpr.jaxpr.outvars if isinstance(atom, core.Var) and atom in layouts}


def with_result_layouts(jaxpr: Any, results: Sequence[Any]) -> list[Any]:
    """Repeat the constraints on a call's results outside it, where JAX looks for them."""
    layouts = _result_layouts(jaxpr)
    return [
        with_layout_constraint(result, layouts[atom]) if isinstance(atom, core.Var) and atom in layouts else result
        for atom, result in zip(jaxpr.jaxpr.outvars, results)
    ]


def warn_of_inner_layouts(jaxpr: Any, name: str) -> None:
    honoured = _result_layouts(jaxpr)
    for equation in _equations(jaxpr.jaxpr, set()):
        if equation.primitive.name == "layout_constraint" and equation.outvars[0] not in honoured:
            _warn(f"{name} ignores with_layout_constraint", equation, "hlo-jit lays out all but its results itself")
            return


def warn_of_offloading(jaxpr: Any, name: str) -> None:
    """For a sharded program, in which only arguments and results can lie in host memory."""
    results = {atom for atom in jaxpr.jaxpr.outvars if isinstance(atom, core.Var)}
    for equation in _equations(jaxpr.jaxpr, set()):
        if equation.primitive.name == "device_put" and any(
            is_on_host(x.aval) and x not in results for x in equation.outvars
        ):
            reason = "in a sharded program, only arguments and results are offloaded"
            _warn(f"{name} keeps on the device a value that is sent to host memory", equation, reason)
            return


def _equations(jaxpr: Any, seen: set[Any]) -> Iterator[core.JaxprEqn]:
    yield from jaxpr.eqns
    for inner in jax_private.inner_jaxprs(jaxpr):
        if inner not in seen:
            seen.add(inner)
            yield from _equations(inner, seen)


def _warn(what: str, equation: core.JaxprEqn, reason: str) -> None:
    frames = tuple(Frame(frame.file_name, frame.start_line) for frame in jax_private.user_frames(equation))
    source = Metadata(frames=frames).source
    place = f" at {source.file}:{source.line}" if source else ""
    warnings.warn(f"{what}{place}: {reason}.", PlacementWarning, stacklevel=depth_of_caller())
