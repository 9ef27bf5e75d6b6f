"""Keeps a loop on the device although it holds callbacks, if those are under conditions.

The loop is rewritten to stop when it reaches such a branch, a *site*, and to keep the branch's operands. JAX runs the
branch and starts the loop again, with the branch's results as an *answer*. The interrupted trip is then made again from
its start: a site that is done gives its answer, and an inner loop goes on from its saved state. So the loop is compiled
once, and callbacks run in the order of the source, each as soon as it is reached.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from hlo.frontends.jax.suspension import Block, Finder, Loop, NotRareError, Site
from hlo.frontends.jax.trips import Arrays, Scan, While, choose, state_avals, trips_of, zeros


class Progress(NamedTuple):
    """Each list has an entry for each site and each inner loop."""

    halted: Any  # a site waits for the host, and nothing computed since then counts
    waiting: Arrays
    done: Arrays  # on this trip, the site was answered or the loop was entered
    saved: list[Arrays]  # the site's operands, or the loop's state


_Carry = tuple[Arrays, Progress, dict[int, Arrays]]


class Resumer:
    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._drivers: set[core.JaxprEqn] = set()  # they call back under a condition too, but are for JAX to run

    def rewrite(self, equation: core.JaxprEqn) -> Any:
        """For a `while` or `scan` that can do so, a closed jaxpr that visits the host only when a callback fires."""
        if equation.primitive.name not in ("while", "scan") or equation in self._drivers:
            return None
        try:
            loop = self._finder.loop(equation)
        except NotRareError:
            return None
        jaxpr = jax.make_jaxpr(partial(_drive, loop, self._finder))(*(atom.aval for atom in equation.invars))
        self._drivers.update(jaxpr.eqns)
        return jaxpr


def _drive(loop: Loop, finder: Finder, *operands: Any) -> Arrays:
    """The loop that JAX runs. It has one trip, and one more for each callback that fires."""
    sites = {number: stop for number, stop in enumerate(loop.stops) if isinstance(stop, Site)}
    trips = trips_of(loop.equation, operands)
    if not sites:
        return _Run(loop, {}, finder).without_sites(loop, trips, False)

    def run_and_answer(carry: _Carry) -> _Carry:
        state, progress, answers = carry
        done = [was_done | waits for was_done, waits in zip(progress.done, progress.waiting)]
        progress = Progress(False, [False] * len(done), done, progress.saved)
        run = _Run(loop, answers, finder)
        state, progress = run.trips(loop, trips, state, progress)
        return state, progress, _answer(sites, progress, answers, one_at_most=run.replays)

    unset = [False] * len(loop.stops)
    saved = [zeros(x.jaxpr.in_avals if isinstance(x, Site) else state_avals(x.equation)) for x in loop.stops]
    answers = {number: zeros(site.jaxpr.out_avals) for number, site in sites.items()}
    start = trips.first, Progress(True, unset, unset, saved), answers
    state, _, _ = lax.while_loop(lambda carry: carry[1].halted, run_and_answer, start)
    return trips.results(state)


def _answer(
    sites: dict[int, Site], progress: Progress, answers: dict[int, Arrays], *, one_at_most: bool
) -> dict[int, Arrays]:
    def serve(number: int) -> dict[int, Arrays]:
        return answers | {number: core.jaxpr_as_fun(sites[number].jaxpr)(*progress.saved[number])}

    if one_at_most:
        case = sum(case * progress.waiting[number] for case, number in enumerate(sites, start=1))
        served: dict[int, Arrays] = lax.switch(case, [lambda: answers, *(partial(serve, number) for number in sites)])
        return served
    for number in sites:
        lax.cond(progress.waiting[number], partial(serve, number), lambda: answers)
    return answers


class _Run:
    """Traces the loop without its callbacks."""

    def __init__(self, loop: Loop, answers: dict[int, Arrays], finder: Finder) -> None:
        self.finder = finder
        self.numbers = {stop: number for number, stop in enumerate(loop.stops)}
        self.answers = answers
        # If no site has results and none can be reached twice in a trip, the trip is finished before the loop stops.
        self.replays = any(isinstance(stop, Loop) or stop.jaxpr.out_avals for stop in loop.stops)

    def trips(self, loop: Loop, trips: While | Scan, state: Arrays, progress: Progress) -> tuple[Arrays, Progress]:
        """Run the loop from `state` until it ends or halts."""
        inside = {self.numbers[stop] for stop in loop.stops}

        def wants_trip(carry: tuple[Arrays, Progress]) -> Any:
            return trips.wants_trip(carry[0]) & ~carry[1].halted

        def trip(carry: tuple[Arrays, Progress]) -> tuple[Arrays, Progress]:
            old, progress = carry
            results, progress = self._block(loop.body, trips.arguments(old), progress._replace(halted=False))
            new = _where_active(wants_trip(carry), trips.following(old, results), old)
            if not self.replays:
                return new, progress
            done = [flag & progress.halted if n in inside else flag for n, flag in enumerate(progress.done)]
            return _either(progress.halted, old, new, new[len(new) - trips.stacks :]), progress._replace(done=done)

        final: tuple[Arrays, Progress] = lax.while_loop(lambda x: jnp.any(wants_trip(x)), trip, (state, progress))
        return final

    def without_sites(self, loop: Loop, trips: While | Scan, halted: Any) -> Arrays:
        """A loop that is rewritten only to open the calls in it, such as `lax.platform_dependent`."""

        def wants_trip(state: Arrays) -> Any:
            return trips.wants_trip(state) & (isinstance(trips, Scan) or jnp.logical_not(halted))

        def trip(old: Arrays) -> Arrays:
            results, _ = self._block(loop.body, trips.arguments(old), Progress(halted, [], [], []))
            return _where_active(wants_trip(old), trips.following(old, results), old)

        return trips.results(lax.while_loop(lambda state: jnp.any(wants_trip(state)), trip, trips.first))

    def _block(self, block: Block, arguments: Sequence[Any], progress: Progress) -> tuple[Arrays, Progress]:
        def step(position: int, equation: core.JaxprEqn, operands: Arrays) -> Arrays:
            nonlocal progress
            inner = block.inner.get(position)
            if inner is None:
                return _unless(progress.halted if self.replays else False, equation, operands, self.finder)
            if isinstance(inner, Loop):
                results, progress = self._inner_loop(inner, operands, progress)
            elif isinstance(inner, Block):
                results, progress = self._block(inner, operands[len(operands) - len(inner.jaxpr.in_avals) :], progress)
            else:
                results, progress = self._branch(inner, operands, progress)
            return results

        return _interpret(block.jaxpr, arguments, step), progress

    def _branch(self, cases: list[Block | Site], operands: Arrays, progress: Progress) -> tuple[Arrays, Progress]:
        runs = [partial(self._case, case, operands[1:], progress) for case in cases]
        chosen: tuple[Arrays, Progress] = lax.switch(operands[0], runs)
        return chosen

    def _case(self, case: Block | Site, operands: Arrays, progress: Progress) -> tuple[Arrays, Progress]:
        if isinstance(case, Block):
            return self._block(case, operands, progress)
        number = self.numbers[case]
        asks = ~jnp.logical_or(progress.done[number], progress.halted) if self.replays else True
        waiting = _with(progress.waiting, number, asks)
        saved = _with(progress.saved, number, list(compress(operands, case.used)))
        return self.answers[number], Progress(jnp.logical_or(progress.halted, asks), waiting, progress.done, saved)

    def _inner_loop(self, loop: Loop, operands: Arrays, progress: Progress) -> tuple[Arrays, Progress]:
        trips = trips_of(loop.equation, operands)
        if not loop.stops:
            return self.without_sites(loop, trips, progress.halted), progress
        number = self.numbers[loop]
        entered, saved = progress.done[number], progress.saved[number]
        state = _either(entered, saved, trips.first, saved[len(saved) - trips.stacks :])
        done = _with(progress.done, number, entered | jnp.logical_not(progress.halted))
        inner = progress._replace(done=done, saved=_with(progress.saved, number, []))
        state, inner = self.trips(loop, trips, state, inner)
        return trips.results(state), inner._replace(saved=_with(inner.saved, number, state))


def _where_active(active: Any, new: Arrays, old: Arrays) -> Arrays:
    """Under `vmap`, the items that have finished keep their state."""
    return [choose(active, *pair) for pair in zip(new, old)] if active.ndim else new


def _either(predicate: Any, when_set: Arrays, otherwise: Arrays, stacks: Arrays) -> Arrays:
    """One of two states. A scan's stacks need no choice, as their rows from the counter on are yet to be written."""
    return [*(choose(predicate, *pair) for pair in zip(when_set[: len(when_set) - len(stacks)], otherwise)), *stacks]


def _interpret(closed: Any, arguments: Sequence[Any], step: Callable[[int, core.JaxprEqn, Arrays], Arrays]) -> Arrays:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> Arrays:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for position, equation in enumerate(jaxpr.eqns):
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
            values.update(zip(equation.outvars, step(position, equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _bind(equation: core.JaxprEqn, operands: Arrays) -> Arrays:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def _unless(halted: Any, equation: core.JaxprEqn, operands: Arrays, finder: Finder) -> Arrays:
    """An equation without sites. After a halt its operands mean nothing, and on those a `while` might never end."""
    if halted is False or not _holds_while(equation):
        return _bind(equation, operands)
    if equation.primitive.name == "while":
        params, count = equation.params, equation.params["cond_nconsts"]
        test = jax.make_jaxpr(lambda stop, *rest: [core.jaxpr_as_fun(params["cond_jaxpr"])(*rest)[0] & ~stop])
        changed = {"cond_jaxpr": test(halted, *params["cond_jaxpr"].in_avals), "cond_nconsts": count + 1}
        return _bind(equation.replace(params=params | changed), [halted, *operands])
    if (callee := finder.callee_of(equation)) is not None:
        arguments = operands[len(operands) - len(callee.in_avals) :]
        return _interpret(callee, arguments, lambda _, inner, values: _unless(halted, inner, values, finder))
    nothing = partial(zeros, [variable.aval for variable in equation.outvars])
    return list(lax.cond(halted, nothing, partial(_bind, equation, operands)))


def _holds_while(equation: core.JaxprEqn) -> bool:
    inside = (inner for jaxpr in core.jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    return equation.primitive.name == "while" or any(map(_holds_while, inside))


def _with(items: Arrays, number: int, item: Any) -> Arrays:
    return [*items[:number], item, *items[number + 1 :]]
