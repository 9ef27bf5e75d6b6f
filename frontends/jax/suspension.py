"""Finds where a loop may have to stop for the host: at the branches of its conditionals that hold a callback."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr


class NotRareError(Exception):
    """The code always calls back, or does something else that rules out running it twice."""


@dataclass(eq=False)
class Site:
    """A branch that the host runs. Its jaxpr takes only the operands that are `used`."""

    jaxpr: Any
    used: list[bool]


@dataclass(eq=False)
class Block:
    """A closed jaxpr, with the blocks or sites inside each equation that needs rewriting, by its position."""

    jaxpr: Any
    inner: dict[int, Block | Loop | list[Block | Site]] = field(default_factory=dict)


@dataclass(eq=False)
class Loop:
    """A `while` or a `scan` that stands apart. Most have sites in their bodies."""

    equation: core.JaxprEqn
    body: Block
    stops: list[Site | Loop]  # all that are inside it, in the order of the source


@dataclass(frozen=True)
class Finder:
    """`kind_of` says what kind of hosted op an equation is, and `callee_of` gives the jaxpr that it only calls."""

    kind_of: Callable[[core.JaxprEqn], str | None]
    callee_of: Callable[[core.JaxprEqn], Any]
    stands_apart: Callable[[core.JaxprEqn], bool]

    def loop(self, equation: core.JaxprEqn) -> Loop:
        """Raises `NotRareError` unless every hosted op in the loop is in a branch with a callback."""
        test = equation.params.get("cond_jaxpr")
        if test is not None and (test.effects or any(map(self.stands_apart, test.eqns))):
            raise NotRareError
        _require_plain([*equation.invars, *equation.outvars])
        # XLA drops a pure callback whose result nothing reads, so it must not fire here either.
        body, _ = _pruned(equation.params["jaxpr" if test is None else "body_jaxpr"], keep_inputs=True)
        stops: list[Site | Loop] = []
        return Loop(equation, self._block(body, stops), stops)

    def _block(self, jaxpr: Any, stops: list[Site | Loop]) -> Block:
        block = Block(jaxpr)
        for position, equation in enumerate(jaxpr.eqns):
            name = equation.primitive.name
            if not self.stands_apart(equation):
                if any(isinstance(variable.aval, jax.ref.AbstractRef) for variable in equation.invars):
                    raise NotRareError
            elif (callee := self.callee_of(equation)) is not None:
                block.inner[position] = self._block(callee, stops)
            elif name in ("while", "scan"):
                block.inner[position] = loop = self.loop(equation)
                stops += [loop, *loop.stops] if loop.stops else []
            elif name == "cond":
                block.inner[position] = cases = [self._case(branch, stops) for branch in equation.params["branches"]]
                if all(isinstance(case, Site) for case in cases):
                    raise NotRareError
            elif name == "check":
                guarded = _when_failing(equation)
                passing, failing = guarded.eqns[-1].params["branches"]
                stops.append(site := Site(*_pruned(failing, keep_inputs=False)))
                block.inner[position] = Block(guarded, {len(guarded.eqns) - 1: [Block(passing), site]})
            else:
                raise NotRareError
        return block

    def _case(self, branch: Any, stops: list[Site | Loop]) -> Block | Site:
        """As little as possible goes to the host, so a conditional inside the branch is tried first."""
        found: list[Site | Loop] = []
        with suppress(NotRareError):
            block = self._block(branch, found)
            stops += found
            return block
        if not self._calls_back(branch):
            raise NotRareError
        site = Site(*_pruned(branch, keep_inputs=False))
        _require_plain([*site.jaxpr.jaxpr.invars, *site.jaxpr.jaxpr.outvars])
        stops.append(site)
        return site

    def _calls_back(self, jaxpr: Any) -> bool:
        return any(
            self.kind_of(equation) == "callback" or any(map(self._calls_back, core.jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )


def _when_failing(check: core.JaxprEqn) -> Any:
    """`checkify`'s check calls back in any case, but raises only if one of its flags is set."""

    def run(*operands: Any) -> None:
        check.primitive.bind(*operands, **check.params)

    def guarded(*operands: Any) -> tuple[()]:
        flags = [jnp.any(operand) for operand in operands if operand.dtype == bool]
        lax.cond(jnp.any(jnp.array(flags, bool)), run, lambda *_: None, *operands)
        return ()

    return jax.make_jaxpr(guarded)(*(atom.aval for atom in check.invars))


def _pruned(closed: Any, *, keep_inputs: bool) -> tuple[Any, list[bool]]:
    jaxpr, used = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=keep_inputs)
    return core.ClosedJaxpr(jaxpr, closed.consts), used


def _require_plain(atoms: list[Any]) -> None:
    """Values that can be kept from one run to the next: no tokens or references, and nothing under a `shard_map`."""
    for aval in (atom.aval for atom in atoms):
        if type(aval) is not jax.core.ShapedArray or aval.dtype == jax.dtypes.float0 or not aval.sharding.mesh.empty:
            raise NotRareError
