"""`hlo.explain`: what the compiler makes of a function."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from hlo.backends.triton.targets import target_named
from hlo.errors import ArgumentError
from hlo.frontends.jax.jit import JitOptions, with_options
from hlo.frontends.jax.observation import observe, surroundings_of
from hlo.frontends.report import Report, build_report


def explain(
    fn: Callable[..., Any], *, profile: bool = False, target: str | None = None, **options: Unpack[JitOptions]
) -> Callable[..., Report]:
    """A function that takes `fn`'s arguments, or `jax.ShapeDtypeStruct`s, and reports on the compiled program.

    The options are `hlo_jit`'s. If `fn` is already under `hlo_jit`, they are laid over its own.
    `profile=True` also runs the function and times it and its kernels.
    `target`, such as "sm_80", compiles for that GPU, which need not be in this machine.
    """
    gpu = None if target is None else target_named(target)
    if gpu and (profile or options.get("backend", "auto") not in ("auto", "triton")):
        raise ArgumentError("target compiles for a GPU that may not be here, so it takes no profile or other back end")
    if gpu:
        options["backend"] = "triton"
    jitted = with_options(fn, options)

    def report(*args: Any, **kwargs: Any) -> Report:
        survey = jitted.lower(*args, **kwargs).survey()
        around = None if survey.is_whole else surroundings_of(jitted, args, kwargs)
        run = partial(observe, jitted, args, kwargs) if profile else None
        parts = [replace(part, options=replace(part.options, target=gpu)) if gpu else part for part in survey.parts]
        return build_report(parts, survey.hosted, around, run)

    return report
