"""`hlo.compile`: from HLO to a function on NumPy arrays, without JAX; or from a `torch.export` program."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, overload

from hlo.backends.compile import compile_module
from hlo.backends.runtime.executable import Executable
from hlo.errors import ArgumentError
from hlo.frontends.settings import Settings
from hlo.ir import Module
from hlo.passes.options import Mode, Numerics
from hlo.text.parser import parse

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from hlo.frontends.torch.exported import CompiledProgram


@overload
def compile(
    module_or_text: Module | str, backend: str = ..., optimize: bool = ..., numerics: Numerics = ..., mode: Mode = ...
) -> Executable: ...
@overload
def compile(
    module_or_text: ExportedProgram, backend: str = ..., *, numerics: Numerics = ..., mode: Mode = ...
) -> CompiledProgram: ...
def compile(
    module_or_text: Any,
    backend: str = "auto",
    optimize: bool = True,
    numerics: Numerics = "default",
    mode: Mode = "default",
) -> Executable | CompiledProgram:
    """Compile a module, which is not changed. The result takes arrays and returns a flat list of NumPy arrays.

    From a program of `torch.export`, the result is called as the exported module was, and can be saved.
    """
    options = Settings(backend, mode, numerics).options
    if (export := sys.modules.get("torch.export")) and isinstance(module_or_text, export.ExportedProgram):
        from hlo.frontends.torch.exported import CompiledProgram
        from hlo.frontends.torch.parts import TorchSettings

        if not optimize:
            raise ArgumentError("a program from torch.export is always optimised")
        return CompiledProgram(module_or_text, TorchSettings(backend, mode, numerics))
    if not isinstance(module_or_text, Module | str):
        raise ArgumentError(f"hlo.compile takes HLO text or a Module, not {type(module_or_text).__name__}")
    module = parse(module_or_text) if isinstance(module_or_text, str) else module_or_text
    return compile_module(module, backend, options, optimize)
