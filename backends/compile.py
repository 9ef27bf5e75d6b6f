"""From a module to an executable: picks the back end, runs the passes that it needs, and generates code."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hlo.backends.diagnostics import Dump, is_dumping, saving_reproducer
from hlo.backends.runtime import cache
from hlo.backends.runtime.executable import Executable, Signature, Source
from hlo.backends.support import require_supported
from hlo.errors import ArgumentError
from hlo.ir import Alias, Module
from hlo.passes import pipeline
from hlo.passes.fuel import Fuel
from hlo.passes.manager import Observer
from hlo.passes.options import Options
from hlo.text.metadata import without_locations
from hlo.text.printer import unique_names

KERNEL_BACKENDS = ("triton", "triton-interpreter", "cpu")
BACKENDS = ("auto", *KERNEL_BACKENDS, "interpreter", "xla")


def compile_module(
    module: Module, backend: str = "auto", options: Options | None = None, optimize: bool = True
) -> Executable:
    """Compile a copy of `module`. This needs no GPU, whatever the back end."""
    with saving_reproducer(lambda: module, backend, options or Options()):
        return compile_in_place(module.clone(), backend, options, optimize)


def compile_in_place(
    module: Module,
    backend: str,
    options: Options | None = None,
    optimize: bool = True,
    observer: Observer | None = None,
) -> Executable:
    """Compile `module` itself, so that an observer can look at it after each pass."""
    backend = resolve_backend(backend)
    require_supported(module, backend)
    options = options_for(backend, options or Options())
    dump = Dump(module, observer) if is_dumping() else None
    executable = _compile(module, backend, options, optimize, dump or observer)
    if dump:
        dump.finish(executable.program)
    return executable


def _compile(module: Module, backend: str, options: Options, optimize: bool, observer: Observer | None) -> Executable:
    signature = Signature.of(module)
    if backend not in KERNEL_BACKENDS:
        if optimize:
            # XLA aborts on our fusions and bitcasts.
            (pipeline.simplify if backend == "xla" else pipeline.optimize)(module, options, observer)
        return Executable(module, signature, backend, options)

    from hlo.backends.plan import make_program

    # Kernels need expansion, layouts and buffers in any case. With no fuel, the passes do nothing else.
    pipeline.optimize(module, options if optimize else replace(options, fuel=Fuel(0)), observer)
    _name_uniquely(module)
    return Executable(module, signature, backend, options, make_program(module, options))


def compile_text(
    text: str, backend: str = "auto", options: Options | None = None, aliases: tuple[Alias, ...] = ()
) -> Executable:
    """Compile through the disk cache. An executable that is found there is neither parsed nor optimised again.

    Source locations are no part of its key: they change with any edit, and with what JAX happened to trace earlier.
    """
    from hlo.backends.runtime import serialize

    backend = resolve_backend(backend)
    options = options_for(backend, options or Options())
    source, settings = Source(text, aliases), (backend, repr(options), _machine(backend), repr(aliases))
    name = cache.key(serialize.release(), *settings, without_locations(text))
    stored = cache.read("executable", name) if options.fuel is None and not is_dumping() else None
    if stored and (restored := serialize.restore(stored, options)):
        return restored if restored.source == source else _relocated(restored, source)
    module = source.module()
    with saving_reproducer(source.module, backend, options):
        executable = compile_in_place(module, backend, options)
    executable.source = source
    if options.fuel is None:
        cache.write("executable", name, serialize.to_bytes(executable, machine_code=False))
    return executable


def _relocated(stored: Executable, source: Source) -> Executable:
    """The same program. Its optimised module, which a report reads locations from, is made again if that is wanted."""

    def module() -> Module:
        return compile_in_place(source.module(), stored.backend, stored.options).module

    executable = Executable(module, stored.signature, stored.backend, stored.options, stored.program)
    executable.source = source
    return executable


def _machine(backend: str) -> str:
    """What decides the generated code, besides the compiler's source and its options."""
    if backend != "triton":
        return np.__version__  # folds constants
    from hlo.backends.runtime.launcher import has_gpu
    from hlo.backends.triton.toolchain.build import toolchain

    return f"{np.__version__} {toolchain()} {'tuned' if has_gpu() else 'untuned'}"


def _name_uniquely(module: Module) -> None:
    """A launch knows its fusion by name, so the names must be those that the module's text has."""
    for instruction, name in unique_names(i for c in reversed(module.computations()) for i in c.instructions).items():
        instruction.name = name


def resolve_backend(backend: str) -> str:
    """Check a back end's name, and say what `auto` stands for on this machine."""
    if backend not in BACKENDS:
        raise ArgumentError(f"there is no back end {backend!r}; the back ends are {', '.join(BACKENDS)}")
    if backend != "auto":
        return backend
    from hlo.backends.runtime.launcher import has_gpu

    return "triton" if has_gpu() else host_backend()


def host_backend() -> str:
    """What `auto` stands for on a CPU."""
    from hlo.backends.cpu import available

    return "cpu" if available() else "interpreter"


def options_for(backend: str, options: Options) -> Options:
    """Replace the default target by the machine that the back end runs on. A target that was chosen is kept."""
    if backend == "cpu" and options.target.platform != "cpu":
        from hlo.backends.cpu import host_target

        return replace(options, target=host_target())
    if backend.startswith("triton") and options.target.platform != "gpu":
        raise ArgumentError(f"the {backend} back end cannot compile for a {options.target.platform} target")
    if backend == "triton" and options.target is Options().target:
        from hlo.backends.runtime.launcher import gpu_target, has_gpu

        return replace(options, target=gpu_target()) if has_gpu() else options
    return options
