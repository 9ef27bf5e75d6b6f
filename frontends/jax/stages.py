"""The stages of compiling ahead of time: `f.lower(*args)`, and then `.compile()`."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from hlo.errors import ArgumentError, UnsupportedError
from hlo.evaluate import Array
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax import saved
from hlo.frontends.jax.launch import as_stored
from hlo.frontends.jax.primitive import Survey


class MemoryAnalysis(NamedTuple):
    argument_size_in_bytes: int
    output_size_in_bytes: int
    temp_size_in_bytes: int


class Lowered:
    """A function traced for certain arguments."""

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
        self.args_info = traced.args_info
        self.out_info = traced.out_info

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

    def compile(self) -> Compiled:
        survey = Survey(dry=False)
        return Compiled(self._traced, self._stage(survey).lower().compile(), survey, self._backend)


class Compiled:
    """A function compiled for certain arguments. Call it without the static ones."""

    def __init__(self, traced: jax.stages.Traced, compiled: jax.stages.Compiled, survey: Survey, backend: str) -> None:
        self._traced = traced
        self._backend = backend
        self._compiled = compiled
        self._survey = survey

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def as_text(self) -> str:
        """The optimised HLO."""
        return "\n// -----\n".join(executable.text for executable in self._survey.executables)

    def memory_analysis(self) -> MemoryAnalysis:
        sizes: Any = self._compiled.memory_analysis()
        arenas = [executable.program.arena_bytes for executable in self._survey.executables if executable.program]
        return MemoryAnalysis(sizes.argument_size_in_bytes, sizes.output_size_in_bytes, max(arenas, default=0))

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
