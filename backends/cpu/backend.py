"""The record of the back end that generates C."""

from hlo.backends.cpu import build, cost
from hlo.backends.cpu.generate import generate
from hlo.backends.cpu.host import host_target
from hlo.backends.interface import CacheEntry, KernelBackend, register
from hlo.backends.runtime.launcher import LoadedProgram, cpu
from hlo.backends.runtime.program import CCode, Code, Program
from hlo.passes.target import Target


def _kernels(program: Program) -> list[CCode]:
    return [code for code in program.codes if isinstance(code, CCode)]


def _build(program: Program, target: Target, now: bool) -> list[CacheEntry]:
    kernels = _kernels(program)
    if kernels and now:
        build.load(kernels)
    return build.cache_entries(kernels) if kernels else []


def load(program: Program, device: int = 0) -> LoadedProgram:
    kernels = _kernels(program)
    addresses = build.load(kernels) if kernels else []
    return LoadedProgram(program, cpu.describe(program, dict[Code, int](zip(kernels, addresses))), None)


register(
    KernelBackend(
        name="cpu",
        target=host_target,
        cost=cost.MODEL,
        generate=lambda uses, options: {fusion: generate(fusion, options) for fusion in uses},
        build=_build,
        load=lambda program: load(program).run,
        platform="cpu",
        load_native=load,
    )
)
