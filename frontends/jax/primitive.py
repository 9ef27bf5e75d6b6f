"""The JAX primitive that holds a jaxpr for us to compile.

Transforms turn it into more calls of itself, so the compiler runs last, in its lowering rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from hlo.backends.compile import compile_text
from hlo.backends.runtime import cache
from hlo.backends.runtime.activity import compiling
from hlo.backends.runtime.executable import Executable, Signature
from hlo.backends.runtime.launcher import library
from hlo.backends.triton.targets import gpu_target
from hlo.errors import UnsupportedError
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax import private_sharding
from hlo.frontends.jax.hosted import HOSTED_NAMES, Hosted, Splitter, hosted_op
from hlo.frontends.jax.launch import avals_of, backend_for, gpu_of, launch_p, lower_launch, lower_visit, platform_of
from hlo.frontends.jax.nans import lower_hosted_check, lower_part_check
from hlo.frontends.jax.placement import warn_of_inner_layouts, warn_of_offloading, with_result_layouts
from hlo.frontends.jax.sharded import lower_sharded
from hlo.frontends.settings import Settings
from hlo.ir import Alias, Module
from hlo.passes.cuts.cut import PART_TARGET, cut_module
from hlo.passes.options import Options
from hlo.text.metadata import without_locations
from hlo.text.parser import parse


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
    results = call_p.bind(*operands, call_jaxpr=jaxpr, name=name, settings=settings, survey=survey)
    return with_result_layouts(jaxpr, results)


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

    if cut_by is None:
        warn_of_inner_layouts(call_jaxpr, name)
    is_dry = survey is not None and survey.dry
    with compiling("" if is_dry else name, to_run=True):
        if platform == "cuda" and settings.backend in ("auto", "triton") and not is_dry:
            library.start_building("cuda")  # while JAX lowers the function
        return _Lowering(context, name, settings, survey, cut_by).lower(call_jaxpr, operands)


mlir.register_lowering(call_p, _lower_call, cacheable=False)


class _Lowering:
    """One call of our primitive, as launches of our parts and whatever XLA has to run between them."""

    def __init__(
        self,
        context: mlir.LoweringRuleContext,
        name: str,
        settings: Settings,
        survey: Survey | None,
        cut_by: Splitter | None,
    ) -> None:
        self._context, self._name, self._settings, self._survey = context, name, settings, survey
        self._platform, self._gpu = platform_of(context), gpu_of(context)
        self._devices = private_sharding.device_count(context)
        self._is_part = cut_by is not None
        self._hosted = list(cut_by.hosted) if cut_by else []
        params = {"name": name, "settings": settings, "survey": survey}
        splitter: Splitter = Splitter(
            self._platform, self._devices, lambda jaxpr: (call_p, {"call_jaxpr": jaxpr, "cut_by": splitter, **params})
        )
        self._splitter = splitter
        self._host = jax_private.Host(context, HOSTED_NAMES, splitter.is_hosted, [])

    def lower(self, jaxpr: Any, operands: Sequence[Any]) -> Sequence[Any]:
        context = self._context
        is_sharded = jax_private.is_partitioned_automatically(context)
        if is_sharded and not private_sharding.is_inside_shard_map(context):
            return self._lower_sharded(jaxpr, operands) if context.avals_out or jaxpr.effects else []
        if self._splitter.needs_split(jaxpr):
            return self._lower_split(jaxpr, operands)
        if not context.avals_out:
            return []
        if is_sharded:
            _refuse_sharded_operands(context, operands, self._name)
        text = jax_private.jaxpr_to_hlo(jaxpr, self._name, self._host)
        donations = _donations(context, operands)
        if self._host.met:  # inside the lowering of another primitive, or a collective of one device
            return self._check_results(self._lower_cut(context, operands, parse(text), donations))
        aliases = (Alias((result,) if len(context.avals_out) > 1 else (), number) for number, result in donations)
        return self._lower_part(context, operands, text, tuple(aliases))

    def _lower_split(self, jaxpr: Any, operands: Sequence[Any]) -> Sequence[Any]:
        context, split = self._context, self._splitter.split(jaxpr)
        self._add_hosted(self._splitter.hosted)
        results: Sequence[Any] = jax_private.lower_inline(context, split, operands, self._name)
        if self._settings.debug_nans:
            unchecked = _not_from_parts(split)
            checked = context.replace(avals_in=list(compress(context.avals_out, unchecked)))
            lower_hosted_check(checked, list(compress(results, unchecked)), self._name, self._hosted)
        return results

    def _lower_sharded(self, jaxpr: Any, operands: Sequence[Any]) -> Sequence[Any]:
        context = self._context
        if self._survey:
            self._survey.is_whole = False
        if self._platform != "cpu":
            warn_of_offloading(jaxpr, self._name)
        whole = jax_private.jaxpr_to_stablehlo(jaxpr, self._name, self._host)
        ordered = jax_private.tokens_of(context, jaxpr.effects)
        return self._check_results(lower_sharded(context, operands, whole, ordered, self._name, self._lower_cut))

    def _lower_cut(
        self,
        context: mlir.LoweringRuleContext,
        operands: Sequence[Any],
        module: Module,
        donations: Sequence[tuple[int, int]],
    ) -> Sequence[Any]:
        """Emit one device's module, which may hold hosted ops."""
        cut = cut_module(module, self._settings.options, self._devices, donations)

        def lower_part(number: int, inputs: Sequence[Any]) -> Sequence[Any]:
            part = cut.parts[number]
            parameters, results = map(avals_of, Signature.of(part))
            own = context.replace(avals_in=parameters, avals_out=results, tokens_out=None)
            return self._lower_part(own, inputs, str(part), part.aliases)

        if cut.outer is None:
            return lower_part(0, operands) if context.avals_out else []
        self._add_hosted(list(map(hosted_op, cut.hosted)))
        return private_sharding.lower_hlo(context, str(cut.outer), operands, PART_TARGET, lower_part)

    def _add_hosted(self, hosted: Sequence[Hosted]) -> None:
        if self._settings.fullgraph and hosted:
            listed = "".join(f"\n  {op}" for op in hosted)
            raise UnsupportedError(f"{self._name} has fullgraph=True, but these ops need JAX's runtime:{listed}")
        self._hosted += hosted
        if self._survey:
            self._survey.hosted += hosted
            self._survey.is_whole = False

    def _check_results(self, results: Sequence[Any]) -> Sequence[Any]:
        if self._settings.debug_nans and self._hosted and not self._is_part:
            checked = self._context.replace(avals_in=self._context.avals_out, tokens_out=None)
            lower_hosted_check(checked, results, self._name, self._hosted)
        return results

    def _lower_part(
        self, context: mlir.LoweringRuleContext, operands: Sequence[Any], text: str, aliases: tuple[Alias, ...]
    ) -> Sequence[Any]:
        settings, survey = self._settings, self._survey
        backend, options = backend_for(settings.backend, self._platform), settings.options
        if self._gpu and backend == "triton":
            options = replace(options, target=gpu_target(self._gpu))
        part = Part(text, backend, options, () if settings.debug_nans else aliases)
        if survey:
            survey.parts.append(part)
            if survey.dry:
                target = f"part {len(survey.parts) - 1}"  # a report finds the part by this name
                return list(jax.ffi.ffi_lowering(target, skip_ffi_layout_processing=True)(context, *operands))
        # Of the ranks that share a cache, one tunes and builds, and the others then find its work.
        with cache.exclusive(cache.key(without_locations(text))) if jax.process_count() > 1 else nullcontext():
            executable = part.compile()
            parameters, outputs = map(avals_of, executable.signature)
            if survey:
                survey.executables.append(executable)
                if survey.watcher:
                    watched = context.replace(avals_in=parameters, avals_out=[])
                    lower_visit(watched, *operands, visitor=partial(survey.watcher, len(survey.parts) - 1))
            results = list(lower_launch(context, *operands, executable=executable, device=self._gpu))
        if settings.debug_nans:
            checked = context.replace(avals_in=[*parameters, *outputs])
            lower_part_check(checked, operands, results, self._name, text, self._hosted)
        return results


def _not_from_parts(split: Any) -> list[bool]:
    """For each result of a split jaxpr, whether it is an array that no call of our primitive gives."""
    ours = {id(variable) for equation in split.eqns if equation.primitive is call_p for variable in equation.outvars}
    return [id(atom) not in ours and isinstance(atom.aval, jax.core.ShapedArray) for atom in split.jaxpr.outvars]


def _donations(context: mlir.LoweringRuleContext, operands: Sequence[Any]) -> list[tuple[int, int]]:
    """JAX's own pairs of donated argument and result. With any other pairs, XLA would add copies."""
    results = context.avals_out
    pairs = []
    for number, (operand, aval) in enumerate(zip(operands, context.avals_in)):
        target = jax_private.donated_to(operand)
        if target is None or target >= len(results) or operands.index(operand) != number:
            continue
        if _same_memory(aval, results[target]):
            pairs.append((number, target))
    return pairs


def _same_memory(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and first.dtype == second.dtype)


def _refuse_sharded_operands(context: mlir.LoweringRuleContext, operands: Sequence[Any], name: str) -> None:
    """XLA would gather a sharded operand without a word. Only its partitioner knows which they are, so ask it."""

    def refuse(sharding: jax.sharding.Sharding) -> None:
        if not sharding.is_fully_replicated:
            raise UnsupportedError(
                f"{name} computes on an array that is split across devices ({sharding}). hlo_jit cannot "
                "partition it inside a shard_map of only some axes. Put hlo_jit outside the shard_map."
            )

    def inspect(*arrays: Any) -> tuple[()]:
        for array in arrays:
            jax.debug.inspect_array_sharding(array, callback=refuse)
        return ()

    mlir.lower_fun(inspect)(context.replace(avals_out=[]), *operands)
