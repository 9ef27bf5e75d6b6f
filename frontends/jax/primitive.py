"""The JAX primitive that holds a jaxpr for us to compile.

Transforms turn it into more calls of itself, so the compiler runs last, in its lowering rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from hlo.backends.compile import compile_text
from hlo.backends.runtime.executable import Executable
from hlo.errors import UnsupportedError
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax.hosted import Hosted, Splitter
from hlo.frontends.jax.launch import avals_of, backend_for, launch_p, lower_launch, lower_visit, platform_of
from hlo.frontends.jax.nans import lower_hosted_check, lower_part_check
from hlo.frontends.settings import Settings
from hlo.ir import Alias
from hlo.passes.options import Options


@dataclass(frozen=True)
class Part:
    """A stretch of a function that has no hosted op, ready to compile. Most functions are one part."""

    text: str
    backend: str
    options: Options
    aliases: tuple[Alias, ...]

    def compile(self) -> Executable:
        return compile_text(self.text, self.backend, self.options, self.aliases)


@dataclass(eq=False)
class Survey:
    """Collects what lowering finds. A dry one compiles nothing, and the lowered module is not to be run."""

    dry: bool
    parts: list[Part] = field(default_factory=list)
    executables: list[Executable] = field(default_factory=list)
    hosted: list[Hosted] = field(default_factory=list)
    is_whole: bool = True  # whether the function is at most one part, with nothing of JAX's around it
    watcher: Callable[..., None] | None = None  # is given a part's number and operands each time that the part runs


call_p = Primitive("hlo_call")
jax_private.register_call_rules(call_p)


def bind_call(jaxpr: Any, *operands: Any, name: str, settings: Settings, survey: Survey | None) -> list[Any]:
    """Call a jaxpr that has no constants."""
    return list(call_p.bind(*operands, call_jaxpr=jaxpr, name=name, settings=settings, survey=survey))


def is_only_calls(jaxpr: Any) -> bool:
    """Whether a jaxpr leaves nothing more for us to compile, like that of a function under `hlo_jit`."""
    return all(equation.primitive.name in (call_p.name, launch_p.name, "layout_constraint") for equation in jaxpr.eqns)


def _lower_call(
    context: mlir.LoweringRuleContext,
    *operands: Any,
    call_jaxpr: Any,
    name: str,
    settings: Settings,
    survey: Survey | None,
    cut_by: Splitter | None = None,  # if the jaxpr is one part of a function
) -> Any:
    if jax_private.is_exporting(context):  # an export must run where we are not installed
        return jax_private.lower_inline(context, call_jaxpr, operands, name)
    platform = platform_of(context)
    if platform == jax_private.NEUTRAL:  # inside another `hlo_jit`, whose settings hold
        return jax_private.lower_inline(context, call_jaxpr, operands, name)

    params = {"name": name, "settings": settings, "survey": survey}
    splitter: Splitter = Splitter(platform, lambda jaxpr: (call_p, {"call_jaxpr": jaxpr, "cut_by": splitter, **params}))
    if splitter.needs_split(call_jaxpr):
        split = splitter.split(call_jaxpr)
        if settings.fullgraph and splitter.hosted:
            listed = "".join(f"\n  {op}" for op in splitter.hosted)
            raise UnsupportedError(f"{name} has fullgraph=True, but these ops need JAX's runtime:{listed}")
        if survey:
            survey.hosted += splitter.hosted
            survey.is_whole = False
        results = jax_private.lower_inline(context, split, operands, name)
        if settings.debug_nans:
            unchecked = _not_from_parts(split)
            checked = context.replace(avals_in=list(compress(context.avals_out, unchecked)))
            lower_hosted_check(checked, list(compress(results, unchecked)), name, splitter.hosted)
        return results

    if not context.avals_out:
        return []
    if jax_private.is_partitioned_automatically(context):
        _refuse_sharded_operands(context, operands, name)
    text = jax_private.jaxpr_to_hlo(call_jaxpr, name, context.module_context.axis_context)
    aliases = () if settings.debug_nans else _aliases(context, operands)
    part = Part(text, backend_for(settings.backend, platform), settings.options, aliases)
    if survey:
        survey.parts.append(part)
        if survey.dry:
            target = f"part {len(survey.parts) - 1}"  # a report finds the part by this name
            return jax.ffi.ffi_lowering(target, skip_ffi_layout_processing=True)(context, *operands)
    executable = part.compile()
    if survey:
        survey.executables.append(executable)
        if survey.watcher:
            watched = context.replace(avals_in=avals_of(executable.signature.parameters), avals_out=[])
            lower_visit(watched, *operands, visitor=partial(survey.watcher, len(survey.parts) - 1))
    results = lower_launch(context, *operands, executable=executable)
    if settings.debug_nans:
        parameters, outputs = map(avals_of, executable.signature)
        checked = context.replace(avals_in=[*parameters, *outputs])
        lower_part_check(checked, operands, results, name, text, cut_by.hosted if cut_by else ())
    return results


mlir.register_lowering(call_p, _lower_call, cacheable=False)


def _not_from_parts(split: Any) -> list[bool]:
    """For each result of a split jaxpr, whether it is an array that no call of our primitive gives."""
    ours = {id(variable) for equation in split.eqns if equation.primitive is call_p for variable in equation.outvars}
    return [id(atom) not in ours and isinstance(atom.aval, jax.core.ShapedArray) for atom in split.jaxpr.outvars]


def _aliases(context: mlir.LoweringRuleContext, operands: Sequence[Any]) -> tuple[Alias, ...]:
    """JAX's own pairs of donated argument and result. With any other pairs, XLA would add copies."""
    results = context.avals_out
    aliases = []
    for number, (operand, aval) in enumerate(zip(operands, context.avals_in)):
        target = jax_private.donated_to(operand)
        if target is None or target >= len(results) or operands.index(operand) != number:
            continue
        if _same_memory(aval, results[target]):
            aliases.append(Alias((target,) if len(results) > 1 else (), number))
    return tuple(aliases)


def _same_memory(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and first.dtype == second.dtype)


def _refuse_sharded_operands(context: mlir.LoweringRuleContext, operands: Sequence[Any], name: str) -> None:
    """XLA would gather a sharded operand without a word. Only its partitioner knows which they are, so ask it."""

    def refuse(sharding: jax.sharding.Sharding) -> None:
        if not sharding.is_fully_replicated:
            raise UnsupportedError(
                f"{name} computes on an array that is split across devices ({sharding}), and hlo_jit does not "
                "partition automatically. Put the computation inside jax.shard_map, or replicate the array."
            )

    def inspect(*arrays: Any) -> tuple[()]:
        for array in arrays:
            jax.debug.inspect_array_sharding(array, callback=refuse)
        return ()

    mlir.lower_fun(inspect)(context.replace(avals_out=[]), *operands)
