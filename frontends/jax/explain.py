"""`hlo.explain`: what the compiler makes of a function."""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from hlo.frontends.jax.jit import JitOptions, with_options
from hlo.frontends.jax.observation import observe, surroundings_of
from hlo.frontends.report import Report, build_report


def explain(fn: Callable[..., Any], *, profile: bool = False, **options: Unpack[JitOptions]) -> Callable[..., Report]:
    """A function that takes `fn`'s arguments, or `jax.ShapeDtypeStruct`s, and reports on the compiled program.

    The options are `hlo_jit`'s. If `fn` is already under `hlo_jit`, they are laid over its own.
    `profile=True` also runs the function and times it and its kernels.
    """
    jitted = with_options(fn, options)

    def report(*args: Any, **kwargs: Any) -> Report:
        survey = jitted.lower(*args, **kwargs).survey()
        around = None if survey.is_whole else surroundings_of(jitted, args, kwargs)
        run = partial(observe, jitted, args, kwargs) if profile else None
        return build_report(survey.parts, survey.hosted, around, run)

    return report
