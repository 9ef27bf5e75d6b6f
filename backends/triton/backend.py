"""The records of the two back ends that generate Triton: one for a GPU, and one for Triton's interpreter."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from hlo.backends.interface import CacheEntry, Codes, KernelBackend, Runner, register
from hlo.backends.runtime.launcher import has_gpu, library
from hlo.backends.runtime.program import Program
from hlo.backends.triton import generate, loading, targets
from hlo.backends.triton.factorizations import on_chip
from hlo.backends.triton.libraries import solvers
from hlo.backends.triton.schedule import ranking
from hlo.backends.triton.speculation import speculate
from hlo.backends.triton.toolchain import build, workers
from hlo.backends.triton.tuning.choose import choose
from hlo.backends.triton.tuning.splitting import revise
from hlo.ir import Instruction
from hlo.passes.options import Options
from hlo.passes.target import Target
from hlo.routines import is_library_call, is_routine


def _fusions(uses: Mapping[Instruction, int]) -> dict[Instruction, int]:
    return {op: count for op, count in uses.items() if not is_routine(op)}


def _prepare() -> None:
    library.start_building("cuda")
    workers.warm_up()


def _generate(uses: Mapping[Instruction, int], options: Options) -> Codes:
    codes = choose(_fusions(uses), generate.candidates, options)
    for op in filter(is_routine, uses):
        codes[op] = solvers.generate(op) if is_library_call(op) else on_chip.generate(op, targets.gpu_of(options))
    return codes


def _build(program: Program, target: Target, now: bool) -> list[CacheEntry]:
    kernels, architecture = loading.kernels_of(program), targets.as_gpu(target).architecture
    if now:
        build.build(kernels, architecture)
    return build.cache_entries(kernels, architecture)


def _interpreted(program: Program) -> Runner:
    from hlo.backends.triton.interpreter.run import interpret  # it imports Triton

    return partial(interpret, program)


_INTERPRETED = KernelBackend(
    name="triton-interpreter",
    target=lambda: targets.H100,
    cost=ranking.COST_MODEL,
    generate=_generate,
    load=_interpreted,
    rewrite_loop=speculate,
)
register(_INTERPRETED)
register(
    replace(
        _INTERPRETED,
        name="triton",
        target=targets.default_target,
        revise=lambda uses, options: revise(_fusions(uses), generate.candidates, options),
        prepare=_prepare,
        build=_build,
        load=lambda program: loading.load(program).run,
        platform="cuda",
        load_native=loading.load,
        toolchain=lambda: f"{build.toolchain()} {'tuned' if has_gpu() else 'untuned'}",
    )
)
