"""What a report needs to know of a call as JAX makes it: what runs around our parts, their operands, and the time."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlo import dtypes
from hlo.evaluate import Array
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax.jit import Jitted
from hlo.frontends.jax.primitive import Survey
from hlo.frontends.random_inputs import random_inputs
from hlo.frontends.report import Observed
from hlo.ir import Module
from hlo.shape import array
from hlo.text.parser import parse

_TIMED_CALLS = 5


def surroundings_of(jitted: Jitted[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Module:
    """The module that JAX's runtime runs, with a custom call in place of each part."""
    return parse(_surveyed(jitted, Survey(dry=True)).lower(*args, **kwargs).as_text("hlo", debug_info=True))


def observe(jitted: Jitted[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Observed:
    """Calls the function, with random values for bare shapes. Donated arguments and references stay as they were."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    leaves = [_random(x, seed) if isinstance(x, jax.ShapeDtypeStruct) else x for seed, x in enumerate(leaves)]
    args, kwargs = jax.tree.unflatten(tree, leaves)
    traced = jitted._traceable.trace(*args, **kwargs)
    donates = any(info.donated for info in jax.tree.leaves(traced.args_info))
    references = [x for x in (*leaves, *jax_private.open_trace(traced)[1]) if isinstance(x, jax.Ref)]

    def seconds_for(function: Callable[..., Any]) -> float:
        copies = [jnp.copy(x) if donates and isinstance(x, jax.Array) else x for x in leaves]
        own_args, own_kwargs = jax.tree.unflatten(tree, jax.block_until_ready(copies))
        with _restored(references):
            start = time.perf_counter()
            jax.block_until_ready(function(*own_args, **own_kwargs))
            jax.effects_barrier()
            return time.perf_counter() - start

    arguments: dict[int, list[Array]] = {}
    runs: Counter[int] = Counter()

    def watch(part: int, *arrays: Array) -> None:
        runs[part] += 1
        if part not in arguments:
            arguments[part] = list(map(np.array, arrays))

    survey = Survey(dry=False, watcher=watch)
    seconds_for(_surveyed(jitted, survey))
    if survey.is_whole:
        return Observed(arguments)
    plain = _surveyed(jitted, None)
    times = [seconds_for(plain) for _ in range(1 + _TIMED_CALLS)]
    return Observed(arguments, runs, statistics.median(times[1:]))


def _surveyed(jitted: Jitted[Any], survey: Survey | None) -> Any:
    return jitted._around_call(None, survey)


@contextmanager
def _restored(references: list[Any]) -> Iterator[None]:
    values = [jnp.copy(reference[...]) for reference in references]
    try:
        yield
    finally:
        for reference, value in zip(references, values):
            reference[...] = value


def _random(shape: jax.ShapeDtypeStruct, seed: int) -> Any:
    if jax.dtypes.issubdtype(shape.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(seed, impl=shape.dtype._impl), shape.shape)
    dtype = dtypes.from_numpy(shape.dtype)
    assert dtype
    return jax.device_put(random_inputs([array(dtype, shape.shape)], seed)[0], shape.sharding)
