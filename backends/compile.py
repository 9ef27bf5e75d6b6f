"""From a module to an executable: picks the back end, runs the passes that it needs, and generates code."""

from __future__ import annotations

import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hlo.backends.diagnostics import Dump, is_dumping, saving_reproducer
from hlo.backends.interface import Backend, KernelBackend, backend_named
from hlo.backends.plan import make_program
from hlo.backends.runtime import cache, serialize
from hlo.backends.runtime.activity import Activity, compiling
from hlo.backends.runtime.executable import Executable, Signature, Source
from hlo.backends.runtime.launcher import has_gpu
from hlo.backends.support import require_supported
from hlo.errors import ArgumentError
from hlo.ir import Alias, Module
from hlo.passes import pipeline
from hlo.passes.context import Context
from hlo.passes.expand.four_bits import has_four_bit_types, pack_four_bit_types
from hlo.passes.fuel import Fuel
from hlo.passes.manager import Observer, PassManager
from hlo.passes.memo import Memo
from hlo.passes.options import Options
from hlo.passes.target import GENERIC
from hlo.text.metadata import without_locations

_log = logging.getLogger("hlo")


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
    with compiling(module.name) as activity:
        watcher = _timing(activity, dump or observer)
        executable = _compile(module, backend_named(backend), options, optimize, watcher, activity)
    if dump:
        dump.finish(executable.program)
    return executable


def _timing(activity: Activity, observer: Observer | None) -> Observer:
    passes = itertools.count(1)

    def observe(name: str, seconds: float, changed: bool) -> None:
        activity.lap(name)
        activity.status = f"optimising, {next(passes)} passes done"
        if observer:
            observer(name, seconds, changed)

    return observe


def _compile(
    module: Module, backend: Backend, options: Options, optimize: bool, observer: Observer, activity: Activity
) -> Executable:
    signature, program = Signature.of(module), None
    if isinstance(backend, KernelBackend):
        if activity.will_run:
            backend.prepare()
        if has_four_bit_types(module):  # it changes the module's boundary, so it is no stage of the pipeline
            PassManager(module, options, observer).run({**pipeline.NORMALIZE, "4-bit-packing": pack_four_bit_types})
        # Kernels need expansion, layouts and buffers in any case. With no fuel, the passes do nothing else.
        pipeline.optimize(module, options if optimize else replace(options, fuel=Fuel(0)), observer)
        with activity.phase("assigning buffers"):
            program = make_program(module, backend, options)
    elif optimize:
        pipeline.run_stages(module, options, observer, last=backend.last_stage)
    for refused in options.context.refusals:
        _log.debug("%s: %s, as %s", refused.mark.key, refused.instruction, refused.reason)
    return Executable(module, signature, backend.name, replace(options, context=Context()), program)


def compile_text(
    text: str, backend: str = "auto", options: Options | None = None, aliases: tuple[Alias, ...] = ()
) -> Executable:
    """Compile through the disk cache. An executable that is found there is neither parsed nor optimised again.

    Source locations are no part of its key: they change with any edit, and with what JAX happened to trace earlier.
    """
    backend = resolve_backend(backend)
    options = options_for(backend, options or Options())
    source, settings = Source(text, aliases), (backend, repr(options), _machine(backend), repr(aliases))
    name = cache.key(serialize.release(), *settings, without_locations(text))
    with compiling() as activity:
        activity.lap("lowering to HLO")
        stored = cache.read("executable", name) if options.fuel is None and not is_dumping() else None
        restored = serialize.restore(stored, options) if stored else None
        activity.lap("disk cache")
        if restored:
            return restored if restored.source == source else _relocated(restored, source)
        module = source.module()
        activity.lap("parsing")
        with saving_reproducer(source.module, backend, options), _memo_of(module.name, settings) as memo:
            executable = compile_in_place(module, backend, replace(options, context=Context(memo)))
        executable.source = source
        if options.fuel is None:
            cache.write("executable", name, serialize.to_bytes(executable, machine_code=False))
            activity.lap("disk cache")
    return executable


@contextmanager
def _memo_of(function: str, settings: tuple[str, ...]) -> Iterator[Memo]:
    """What the last compilation of a function of this name left. This one's takes its place."""
    name = cache.key(serialize.release(), *settings, function)
    memo = Memo(json.loads(cache.read("memo", name) or "{}"))
    yield memo
    if memo.used:
        cache.write("memo", name, json.dumps(memo.used).encode())


def _relocated(stored: Executable, source: Source) -> Executable:
    """The same program. Its optimised module, which a report reads locations from, is made again if that is wanted."""

    def module() -> Module:
        return compile_in_place(source.module(), stored.backend, stored.options).module

    executable = Executable(module, stored.signature, stored.backend, stored.options, stored.program)
    executable.source = source
    return executable


def from_bytes(data: bytes, backend: str | None = None) -> Executable:
    """A saved executable, for `backend` if one is given. One for another machine or release is compiled again."""
    saved = serialize.read(data)
    backend = resolve_backend(backend or saved.backend)
    options = options_for(backend, Options(numerics=saved.numerics, mode=saved.mode))
    is_ours = (saved.release, saved.backend, saved.target) == (serialize.release(), backend, repr(options.target))
    if is_ours and (executable := serialize.restore(data, options)):
        return executable
    return compile_text(saved.source.text, backend, options, saved.source.aliases)


def _machine(name: str) -> str:
    """What decides the generated code, besides the compiler's source and its options. NumPy folds constants."""
    backend = backend_named(name)
    return f"{np.__version__} {backend.toolchain() if isinstance(backend, KernelBackend) else ''}"


def resolve_backend(backend: str) -> str:
    """Check a back end's name, and say what `auto` stands for on this machine."""
    if backend == "auto":
        return "triton" if has_gpu() else host_backend()
    return backend_named(backend).name


def host_backend() -> str:
    """What `auto` stands for on a CPU."""
    from hlo.backends.cpu import available

    return "cpu" if available() else "interpreter"


def options_for(backend: str, options: Options) -> Options:
    """The options of one compilation: the back end's cost model, a new context, and a target unless one was chosen."""
    found, target = backend_named(backend), options.target
    if target is GENERIC:
        target = found.target()
    elif isinstance(found, KernelBackend) and not isinstance(target, type(found.target())):
        raise ArgumentError(f"the {backend} back end cannot compile for a {type(target).__name__}")
    return replace(options, target=target, cost=found.cost, context=Context(options.context.memo))
