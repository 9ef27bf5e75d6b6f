"""`hlo.compile`: from HLO to a function on NumPy arrays, without JAX."""

from hlo.backends.compile import compile_module
from hlo.backends.runtime.executable import Executable
from hlo.errors import ArgumentError
from hlo.frontends.settings import Settings
from hlo.ir import Module
from hlo.passes.options import Mode, Numerics
from hlo.text.parser import parse


def compile(
    module_or_text: Module | str,
    backend: str = "auto",
    optimize: bool = True,
    numerics: Numerics = "default",
    mode: Mode = "default",
) -> Executable:
    """Compile a module, which is not changed. The result takes arrays and returns a flat list of NumPy arrays."""
    options = Settings(backend, mode, numerics).options
    if not isinstance(module_or_text, Module | str):
        raise ArgumentError(f"hlo.compile takes HLO text or a Module, not {type(module_or_text).__name__}")
    module = parse(module_or_text) if isinstance(module_or_text, str) else module_or_text
    return compile_module(module, backend, options, optimize)
