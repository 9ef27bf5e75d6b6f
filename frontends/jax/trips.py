"""A `while` or a `scan` equation, one trip at a time.

The state of a `scan` is its counter, its carry and its stacked results. That of a `while` is its carry.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

Arrays = list[Any]


def choose(predicate: Any, when_set: Any, otherwise: Any) -> Any:
    """The predicate has the leading dimensions of the arrays, or none."""
    if when_set is otherwise:
        return otherwise
    spread = lax.broadcast_in_dim(predicate, jnp.shape(otherwise), range(jnp.ndim(predicate)))
    return jnp.where(spread, when_set, otherwise)


def zeros(avals: Sequence[Any]) -> Arrays:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]


def state_avals(equation: core.JaxprEqn) -> list[Any]:
    counter = [jax.core.ShapedArray((), jnp.dtype(jnp.int32))] if equation.primitive.name == "scan" else []
    return [*counter, *(variable.aval for variable in equation.outvars)]


@dataclass
class While:
    params: dict[str, Any]
    test_constants: Arrays
    constants: Arrays
    first: Arrays
    stacks = 0

    def wants_trip(self, state: Arrays) -> Any:
        """Under `vmap`, one answer for each item."""
        return core.jaxpr_as_fun(self.params["cond_jaxpr"])(*self.test_constants, *state)[0]

    def arguments(self, state: Arrays) -> Arrays:
        return [*self.constants, *state]

    def following(self, state: Arrays, results: Arrays) -> Arrays:
        return results

    def results(self, state: Arrays) -> Arrays:
        return state


@dataclass
class Scan:
    params: dict[str, Any]
    constants: Arrays
    inputs: Arrays
    first: Arrays
    stacks: int  # the last arrays of the state, of which a trip writes one row and reads none

    def wants_trip(self, state: Arrays) -> Any:
        return state[0] < self.params["length"]

    def arguments(self, state: Arrays) -> Arrays:
        rows = (
            lax.dynamic_index_in_dim(x, self._row(state), 0, False, allow_negative_indices=False) for x in self.inputs
        )
        return [*self.constants, *state[1 : len(state) - self.stacks], *rows]

    def following(self, state: Arrays, results: Arrays) -> Arrays:
        carried, row = len(results) - self.stacks, self._row(state)
        pairs = zip(state[1 + carried :], results[carried:], strict=True)
        stacks = (lax.dynamic_update_index_in_dim(stack, y, row, 0, allow_negative_indices=False) for stack, y in pairs)
        return [state[0] + 1, *results[:carried], *stacks]

    def results(self, state: Arrays) -> Arrays:
        return state[1:]

    def _row(self, state: Arrays) -> Any:
        return self.params["length"] - 1 - state[0] if self.params["reverse"] else state[0]


def trips_of(equation: core.JaxprEqn, operands: Sequence[Any]) -> While | Scan:
    params, rest = equation.params, list(operands)

    def take(count: int) -> Arrays:
        return [rest.pop(0) for _ in range(count)]

    if equation.primitive.name == "while":
        return While(params, take(params["cond_nconsts"]), take(params["body_nconsts"]), rest)
    if "ft_in" in params:  # JAX 0.11
        constants, carry, rest = map(list, params["ft_in"].update(rest).unpack())
    else:
        constants, carry = take(params["num_consts"]), take(params["num_carry"])
    stacks = zeros([variable.aval for variable in equation.outvars[len(carry) :]])
    return Scan(params, constants, rest, [jnp.int32(0), *carry, *stacks], len(stacks))
