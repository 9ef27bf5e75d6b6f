"""The record of the back end that generates C."""

from collections.abc import Iterable, Mapping

from hlo.backends.cpu import build, cost, fft, lapack
from hlo.backends.cpu.generate import generate
from hlo.backends.cpu.host import host_target
from hlo.backends.interface import CacheEntry, Codes, KernelBackend, register
from hlo.backends.runtime.launcher import LoadedProgram, cpu, library
from hlo.backends.runtime.program import CCode, Code, FusionCode, Program
from hlo.backends.runtime.serialize import code_as_json, code_from_json
from hlo.ir import Instruction
from hlo.passes.options import Options
from hlo.passes.simplify.structure import kernel_key
from hlo.passes.target import Target
from hlo.routines import is_routine, routine_name


def _generate(uses: Mapping[Instruction, int], options: Options) -> Codes:
    def generate_one(op: Instruction) -> FusionCode:
        if is_routine(op):
            return fft.generate(op, options) if routine_name(op) == "fft" else lapack.generate(op, options)
        if memo := options.context.memo:
            return code_from_json(memo.recall(("code", kernel_key(op)), lambda: code_as_json(generate(op, options))))
        return generate(op, options)

    return dict(zip(uses, build.building_meanwhile(map(generate_one, uses)), strict=True))


def _kernels(program: Program) -> list[CCode]:
    return [code for code in program.codes if isinstance(code, CCode)]


def _build(program: Program, target: Target, now: bool) -> Iterable[CacheEntry]:
    kernels = _kernels(program)
    if kernels and now:
        build.load(kernels)
    return build.cache_entries(kernels) if kernels else []


def load(program: Program, device: int = 0) -> LoadedProgram:
    kernels = _kernels(program)
    addresses, libraries = build.load(kernels) if kernels else ([], [])
    return LoadedProgram(program, cpu.describe(program, dict[Code, int](zip(kernels, addresses))), None, libraries)


register(
    KernelBackend(
        name="cpu",
        target=host_target,
        cost=cost.MODEL,
        prepare=lambda: library.start_building("cpu"),
        generate=_generate,
        build=_build,
        load=lambda program: load(program).run,
        platform="cpu",
        load_native=load,
    )
)
