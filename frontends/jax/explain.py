"""`hlo.explain`: what the compiler makes of a function."""

from collections.abc import Callable
from typing import Any, Unpack

import jax

from hlo.frontends.jax.jit import JitOptions, with_options
from hlo.frontends.report import Report, build_report


def explain(fn: Callable[..., Any], *, profile: bool = False, **options: Unpack[JitOptions]) -> Callable[..., Report]:
    """A function that takes `fn`'s arguments, or `jax.ShapeDtypeStruct`s, and reports on the compiled program.

    The options are `hlo_jit`'s. If `fn` is already under `hlo_jit`, they are laid over its own.
    `profile=True` also runs the kernels and times them.
    """
    jitted = with_options(fn, options)

    def report(*args: Any, **kwargs: Any) -> Report:
        lowered = jitted.lower(*args, **kwargs)
        survey = lowered.survey()
        has_values = not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs)))
        inputs = lowered.inputs() if profile and has_values and survey.is_whole else None
        return build_report(survey.parts, survey.hosted, profile, inputs)

    return report
