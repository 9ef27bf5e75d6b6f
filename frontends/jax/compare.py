"""`python -m hlo --compare`: runs one call of a function under `jax.jit` and under `hlo_jit`, beside the real one.

The program must not notice. So these runs get copies of what they would change, and leave out prints and callbacks.
"""

import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hlo.frontends.jax import private_hooks
from hlo.frontends.jax.agreement import find_difference, tolerance_for
from hlo.frontends.jax.hosted import map_bodies
from hlo.frontends.jax.jit import Jitted
from hlo.frontends.report.units import seconds_text
from hlo.frontends.settings import Settings

_EFFECTFUL = ("debug_print", "debug_callback", "io_callback", "buffer_callback", "ffi_call")
_SECONDS = 0.2  # of timed calls for each side
_FEWEST_CALLS, _MOST_CALLS = 3, 100
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_NOISE_SPREAD = 4  # how much larger one sample of rounding noise may be than another


class _HasEffectError(Exception):
    """The function cannot be run again without the program noticing."""


def compare_call(jaxpr: Any, settings: Settings, options: dict[str, Any], arrays: Sequence[Any]) -> Sequence[str]:
    """As text: `jax.jit`'s time, ours, their ratio, and whether the results agree."""
    try:
        return _compare(_without_effects(jaxpr), settings, options, arrays)
    except _HasEffectError as error:
        return "", "", "", f"not compared: {error}"
    except Exception as error:  # the program's own call comes next, and raises whatever is the program's fault
        return "", "", "", f"not compared: {type(error).__name__}: {' '.join(str(error).split()):.200}"


def _compare(jaxpr: Any, settings: Settings, options: dict[str, Any], arrays: Sequence[Any]) -> Sequence[str]:
    if any(isinstance(constant, jax.Ref) for constant in jaxpr.consts):
        raise _HasEffectError("it closes over a mutable reference")

    def function(*arguments: Any) -> list[Any]:
        return private_hooks.run_jaxpr(jaxpr, *arguments)

    ours, theirs, donated = Jitted(function, settings, options), jax.jit(function, **options), options["donate_argnums"]
    expected, actual = (_outcome(fn, _fresh(arrays, donated)) for fn in (theirs, ours))
    tolerance = tolerance_for(ours.lower(*arrays).survey().parts)
    difference = find_difference(actual, expected, tolerance)
    if difference and jax.process_count() == 1:  # other processes might not make this call
        nudged = _outcome(theirs, _fresh([_nudged(array) for array in arrays], donated))
        difference = _difference_beyond_noise(actual, expected, nudged, tolerance)
        del nudged
    del expected, actual
    before, after = _time([theirs, ours], arrays, donated)
    return seconds_text(before), seconds_text(after), f"{before / after:.2f}", difference or "agree"


def _is_float(array: Any) -> bool:
    return not isinstance(array, jax.Ref) and str(getattr(array, "dtype", None)) in _FLOATS


def _nudged(array: Any) -> Any:
    """With each float one step nearer to zero."""
    return jnp.nextafter(array, jnp.zeros_like(array)) if _is_float(array) else array


def _difference_beyond_noise(actual: list[Any], expected: list[Any], nudged: list[Any], tolerance: float) -> str:
    """Sets aside results that are all rounding noise, such as the gradient of a bias before a normalisation.

    Such a result is no larger, on either side, than what the last bit of the arguments changes in it under `jax.jit`.
    """
    kept, noisy = list(actual), []
    for number, (ours, theirs, moved) in enumerate(zip(actual, expected, nudged, strict=True)):
        if _is_float(theirs) and find_difference(ours, theirs, tolerance):
            size = jnp.maximum(abs(ours), abs(theirs)).max()
            if size <= _NOISE_SPREAD * abs(moved - theirs).max() < jnp.inf:
                kept[number] = theirs
                noisy.append(f"result[{number}]")
    verdict = f"agree, apart from {', '.join(noisy)}: only rounding noise, under jax.jit too"
    return find_difference(kept, expected, tolerance) or verdict


def _outcome(fn: Callable[..., list[Any]], arguments: Sequence[Any]) -> list[Any]:
    return [*fn(*arguments), *(argument[...] for argument in arguments if isinstance(argument, jax.Ref))]


def _fresh(arrays: Sequence[Any], donated: Collection[int]) -> list[Any]:
    def fresh(number: int, array: Any) -> Any:
        if isinstance(array, jax.Ref):
            return jax.new_ref(array[...])
        return jnp.copy(array) if number in donated and isinstance(array, jax.Array) else array

    return [fresh(number, array) for number, array in enumerate(arrays)]


def _time(functions: Sequence[Callable[..., Any]], arrays: Sequence[Any], donated: Collection[int]) -> list[float]:
    """The median time of a call of each. They take turns, so that a change in the machine's load affects both."""
    times: list[list[float]] = [[] for _ in functions]
    for count in range(1, _MOST_CALLS + 1):
        for fn, taken in zip(functions, times):
            arguments = _fresh(arrays, donated)
            jax.block_until_ready([argument for argument in arguments if isinstance(argument, jax.Array)])
            start = time.perf_counter()
            jax.block_until_ready(fn(*arguments))
            taken.append(time.perf_counter() - start)
        # Processes that share collectives must all make the same number of calls.
        if count >= _FEWEST_CALLS and (jax.process_count() > 1 or max(map(sum, times)) > _SECONDS):
            break
    return [statistics.median(taken) for taken in times]


def _without_effects(jaxpr: Any) -> Any:
    equations = []
    for equation in jaxpr.eqns:
        if not (equation.effects and equation.primitive.name in _EFFECTFUL):
            equations.append(map_bodies(equation, _without_effects) if equation.effects else equation)
        elif equation.outvars:
            raise _HasEffectError(f"it needs the result of {equation.primitive.name}, which must run only once")
    if isinstance(jaxpr, jax.extend.core.ClosedJaxpr):
        return jax.extend.core.ClosedJaxpr(jaxpr.jaxpr.replace(eqns=equations), jaxpr.consts)
    return jaxpr.replace(eqns=equations)
