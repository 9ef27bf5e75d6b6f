"""The stages of compiling ahead of time: `f.trace(*args)`, then `.lower()`, then `.compile()`."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from hlo.backends.interface import platform_of
from hlo.errors import ArgumentError, UnsupportedError
from hlo.evaluate import Array
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax import saved
from hlo.frontends.jax.launch import as_stored
from hlo.frontends.jax.primitive import Survey

# Attributes that are JAX's own.
_SIGNATURE = frozenset({"args_info", "donate_argnums", "in_avals", "in_tree", "out_info", "out_tree"})
_PLACEMENT = frozenset({"input_formats", "input_shardings", "output_formats", "output_shardings", "runtime_executable"})


class MemoryAnalysis(NamedTuple):
    """For one device."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    temp_size_in_bytes: int
    alias_size_in_bytes: int  # of donated arguments that hold results
    host_argument_size_in_bytes: int
    host_output_size_in_bytes: int
    host_temp_size_in_bytes: int
    host_alias_size_in_bytes: int


class Traced:
    """A function traced for certain arguments. Its other attributes are those of JAX's trace of the plain function."""

    def __init__(
        self,
        traced: jax.stages.Traced,
        stage: Callable[[Survey], jax.stages.Traced],
        leaves: Callable[[], list[Any]],
        backend: str,
    ) -> None:
        self._traced = traced
        self._ours = stage, leaves, backend

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_traced"), name)

    def lower(self, **options: Any) -> Any:
        """With JAX's options, which name other platforms or serve `jax.export`, this is JAX's own plain lowering."""
        return self._traced.lower(**options) if any(options.values()) else Lowered(self._traced, *self._ours)


class Lowered:
    """A function traced for certain arguments, and ready to compile."""

    def __init__(
        self,
        traced: jax.stages.Traced,
        stage: Callable[[Survey], jax.stages.Traced],
        leaves: Callable[[], list[Any]],
        backend: str,
    ) -> None:
        self._traced = traced
        self._backend = backend
        self._stage = stage  # wraps the trace in a call of our primitive that reports to the survey
        self._leaves = leaves  # of the arguments that are not static

    def __getattr__(self, name: str) -> Any:
        if name not in _SIGNATURE:
            raise AttributeError(f"a lowering of hlo_jit has no attribute {name!r}")
        return getattr(self._traced, name)

    def cost_analysis(self) -> Any:
        """JAX's counts of the work in the plain function, before any optimisation."""
        return self._plain().cost_analysis()

    def compiler_ir(self, dialect: str | None = None) -> Any:
        """JAX's lowering of the plain function."""
        return self._plain().compiler_ir(dialect)

    def _plain(self) -> jax.stages.Lowered:
        platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
        # Naming the platform keeps `hlo.install` out.
        lowered: jax.stages.Lowered = self._traced.lower(lowering_platforms=(platform,))
        return lowered

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        """The unoptimised HLO, with source locations. With hosted ops, one module for each part between them."""
        if dialect not in (None, "hlo"):
            raise ArgumentError(f"hlo_jit lowers to 'hlo' only, not to {dialect!r}")
        return "\n// -----\n".join(part.text for part in self.survey().parts)

    def survey(self) -> Survey:
        """What would be compiled and what would be hosted. This needs no GPU, whatever the back end."""
        survey = Survey(dry=True)
        self._stage(survey).lower()
        return survey

    def inputs(self) -> list[Array] | None:
        """The arrays that the module of a whole function is called on, or None if some are behind references."""
        if _takes_references(self._traced):
            return None
        _, closed_over = jax_private.open_trace(self._traced)
        operands = compress([*closed_over, *self._leaves()], jax_private.live_inputs(self._traced))
        return [np.asarray(as_stored(operand)) for operand in operands]

    def compile(self, compiler_options: dict[str, Any] | None = None) -> Compiled:
        """`compiler_options` are XLA's, and reach only what it runs: collectives and other hosted ops."""
        survey = Survey(dry=False)
        return Compiled(self._traced, self._stage(survey).lower().compile(compiler_options), survey, self._backend)


class Compiled:
    """A function compiled for certain arguments. Call it without the static ones."""

    def __init__(self, traced: jax.stages.Traced, compiled: jax.stages.Compiled, survey: Survey, backend: str) -> None:
        self._traced = traced
        self._backend = backend
        self._compiled = compiled
        self._survey = survey

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in _SIGNATURE | _PLACEMENT:
            raise AttributeError(f"an executable of hlo_jit has no attribute {name!r}")
        return getattr(self._compiled, name)

    def cost_analysis(self) -> dict[str, float]:
        """The work of our kernels in one call on one device, under XLA's keys."""
        from hlo.frontends.report import build_report  # most programs never need to import it

        kernels = build_report(self._survey.parts, []).kernels
        return {
            "flops": float(sum(kernel.flops * kernel.calls for kernel in kernels)),
            "bytes accessed": float(sum(kernel.bytes * kernel.calls for kernel in kernels)),
        }

    def as_text(self) -> str:
        """The optimised HLO."""
        return "\n// -----\n".join(executable.text for executable in self._survey.executables)

    def memory_analysis(self) -> MemoryAnalysis:
        sizes: Any = self._compiled.memory_analysis()
        arenas = [executable.program.arena_bytes for executable in self._survey.executables if executable.program]
        analysis = MemoryAnalysis(*(getattr(sizes, name) for name in MemoryAnalysis._fields))
        if self._survey.is_whole:
            return analysis._replace(temp_size_in_bytes=max(arenas, default=0))
        # XLA's figure has the values that pass between the parts and, on a GPU, their arenas.
        is_on_cpu = all(platform_of(executable.backend) == "cpu" for executable in self._survey.executables)
        return analysis._replace(temp_size_in_bytes=analysis.temp_size_in_bytes + is_on_cpu * max(arenas, default=0))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file from which `hlo.load` makes a callable, without the function's source."""
        if reason := self._why_not_saved():
            raise UnsupportedError(f"{self._traced.fun_name} cannot be saved: {reason}")
        saved.save(path, self._traced, self._survey.executables[0], self._backend)

    def _why_not_saved(self) -> str | None:
        if self._survey.hosted:
            return f"it has the hosted op {self._survey.hosted[0]}"
        if _takes_references(self._traced):
            return "it takes or closes over a mutable reference"
        return None if self._survey.is_whole and self._survey.executables else "it is not one program of ours"


def _takes_references(traced: jax.stages.Traced) -> bool:
    """If so, JAX gives the module operands and results that the trace does not show."""
    jaxpr, _ = jax_private.open_trace(traced)
    return any(isinstance(aval, jax.ref.AbstractRef) for aval in jaxpr.in_avals)
