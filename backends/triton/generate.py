"""From a fusion to Triton modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from hlo.alignment import aligned
from hlo.backends.runtime.program import FusionCode
from hlo.backends.triton.emit import loops
from hlo.backends.triton.emit.launches import Part, alone, together
from hlo.backends.triton.schedule import plain, ranking
from hlo.backends.triton.schedule.loops import schedules as loop_schedules
from hlo.backends.triton.schedule.plan import Plan, Schedule, Stage
from hlo.backends.triton.targets import gpu_of
from hlo.ir import Instruction
from hlo.kernel.analysis.accesses import traffic
from hlo.kernel.ir import Kernel
from hlo.kernel.loops.ir import LoopKernel
from hlo.passes.fusion import kinds
from hlo.passes.options import Options


def generate(fusion: Instruction, options: Options) -> FusionCode:
    """The code that the cost model expects to be fastest."""
    return next(candidates(fusion, options))


def candidates(fusion: Instruction, options: Options) -> Iterator[FusionCode]:
    """Different codes for one fusion, for tuning to choose from, the likeliest first."""
    seen = set()
    for code in _codes(fusion, options):
        if code not in seen:
            seen.add(code)
            yield code


def _codes(fusion: Instruction, options: Options) -> Iterable[FusionCode]:
    name, lowered = kinds.kernel_name(fusion), kinds.lowered(fusion, options)
    if isinstance(lowered, kinds.Pack):
        return _packed(lowered, name, options)
    if isinstance(lowered, LoopKernel):
        return (_loop(lowered, each, name, options) for each in loop_schedules(lowered, gpu_of(options)))
    return (_code_of(plan, name, options) for plan in _plans(lowered, options))


def _plans(kernel: Kernel, options: Options) -> Iterator[Plan]:
    return ranking.plans(kernel, gpu_of(options), strict=options.strict)


def plain_code(kernel: Kernel, name: str, options: Options) -> FusionCode:
    """The likeliest code for a kernel that has no matrix product."""
    return _code_of(next(plain.plans(kernel, gpu_of(options))), name, options)


def _code_of(plan: Plan, name: str, options: Options) -> FusionCode:
    suffixes = ["_pack"] * plan.preparing + [""] + ["_combine"] * len(plan.stages)
    calls = (alone(stage, name + suffix, options) for stage, suffix in zip(plan.stages, suffixes))
    return FusionCode(tuple(calls), plan.scratch_bytes)


def _loop(kernel: LoopKernel, schedule: Schedule, name: str, options: Options) -> FusionCode:
    calls = [alone(Stage(kernel.flat, schedule), name, options, partial(loops.emit, kernel))]
    for total in kernel.sums:
        calls += _code_of(next(plain.plans(total, gpu_of(options), packed=True)), f"{name}_sum", options).calls
    return FusionCode(tuple(calls), kernel.scratch_bytes)


def _packed(pack: kinds.Pack, name: str, options: Options) -> Iterator[FusionCode]:
    """The parts' first launches become one, and so do their second ones."""
    kernels = [member.kernel for member in pack.members]
    if pack.has_products:
        choices = _side_by_side(kernels, options)
    else:
        choices = iter([[next(plain.plans(kernel, gpu_of(options), packed=True)) for kernel in kernels]])
    for plans in choices:
        launches: dict[int, list[Part]] = {}
        offset = 0
        for plan, (_, operands, results) in zip(plans, pack.members):
            for number, stage in enumerate(plan.stages):
                launches.setdefault(number, []).append(Part(stage, operands, results, offset))
            offset += aligned(plan.scratch_bytes)
        calls = (together(each, name + "_combine" * bool(number), options) for number, each in launches.items())
        yield FusionCode(tuple(calls), offset)


def _side_by_side(kernels: Sequence[Kernel], options: Options) -> Iterator[Sequence[Plan]]:
    """A plan for each, made for its share of the machine and for the whole of it by turns."""
    sizes = [sum({access.buffer: traffic(access) for access in kernel.accesses}.values()) for kernel in kernels]
    shares = (replace(options, target=options.target.share(size / sum(sizes))) for size in sizes)
    shared = map(_plans, kernels, shares)
    return chain.from_iterable(zip(zip(*shared), zip(*(_plans(kernel, options) for kernel in kernels))))
