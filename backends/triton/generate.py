"""From a fusion to Triton modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from hlo.alignment import aligned
from hlo.backends.runtime.program import FusionCode
from hlo.backends.triton.emit import loops
from hlo.backends.triton.emit.launches import Part, alone, together
from hlo.backends.triton.schedule import attention, batch_sums, matrix, plain, pointwise, vector
from hlo.backends.triton.schedule.plan import Plan, Stage
from hlo.ir import Instruction
from hlo.kernel.analysis.accesses import traffic
from hlo.kernel.analysis.naming import kernel_name
from hlo.kernel.analysis.sharing import is_packed, parts
from hlo.kernel.analysis.structure import analyse
from hlo.kernel.ir import Dot, Kernel
from hlo.kernel.loops.state import loop_in
from hlo.kernel.lower.kernel import lower_fusion
from hlo.kernel.transform.jamming import has_gaps, jammed, jammed_window
from hlo.kernel.transform.rewrites import without_dots
from hlo.passes.loops.fusion import loop_kernel
from hlo.passes.options import Options, Target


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
    if is_packed(fusion):
        return _packed(fusion, options)
    if loop_in(fusion):
        return [_loop(fusion, options)]
    kernel, name = lower_fusion(fusion, strict=options.strict), kernel_name(fusion)
    return (_code_of(plan, name, options) for plan in _plans(kernel, options))


def _plans(kernel: Kernel, options: Options) -> Iterator[Plan]:
    if any(isinstance(node, Dot) for node in kernel.axis_ops):
        tiled = filter(_has_matrix_tiles, _with_dots(kernel, options.target))
        first = next(tiled, None)
        return chain([first], tiled) if first else plain.plans(without_dots(kernel), options.target)
    wider = jammed(jammed_window(kernel, contract=not options.strict))
    if wider is kernel:
        return _without_dots(kernel, options)
    forms = (kernel, wider) if pointwise.is_light(kernel) and has_gaps(wider) else (wider, kernel)
    return _best_of_each_first(*(_without_dots(form, options) for form in forms))


def _has_matrix_tiles(plan: Plan) -> bool:
    """Whether each product's tile runs along one axis of each side. Unlike batches may allow no such plan."""
    return all(
        sum(schedule.block(axis) > 1 for axis in axes) == count
        for kernel, schedule in plan.stages
        for dot in kernel.axis_ops
        if isinstance(dot, Dot)
        for axes, count in ((dot.axes & dot.left.axes, 1), (dot.axes & dot.right.axes, 1), (dot.axes, 2))
    )


def _best_of_each_first(*kinds: Iterator[Plan]) -> Iterator[Plan]:
    return chain(*(islice(plans, 1) for plans in kinds), *kinds)


def _with_dots(kernel: Kernel, target: Target) -> Iterator[Plan]:
    if batch_sums.applies(kernel):
        return batch_sums.plans(kernel, target)
    if attention.applies(kernel):
        return attention.plans(kernel, target)
    if not attention.also_applies(kernel):
        return matrix.plans(kernel, target)
    kinds = (attention, matrix) if attention.is_masked(kernel) else (matrix, attention)
    return _best_of_each_first(*(kind.plans(kernel, target) for kind in kinds))


def _without_dots(kernel: Kernel, options: Options) -> Iterator[Plan]:
    is_vector = vector.applies(kernel) and not pointwise.has_short_sums(kernel, analyse(kernel))
    return (vector.plans if is_vector else plain.plans)(kernel, options.target)


def plain_code(kernel: Kernel, name: str, options: Options) -> FusionCode:
    """The likeliest code for a kernel that has no matrix product."""
    return _code_of(next(plain.plans(kernel, options.target)), name, options)


def _code_of(plan: Plan, name: str, options: Options) -> FusionCode:
    suffixes = ["_pack"] * plan.preparing + [""] + ["_combine"] * len(plan.stages)
    calls = (alone(stage, name + suffix, options) for stage, suffix in zip(plan.stages, suffixes))
    return FusionCode(tuple(calls), plan.scratch_bytes)


def _loop(fusion: Instruction, options: Options) -> FusionCode:
    kernel, name = loop_kernel(fusion, options), kernel_name(fusion)
    stage = Stage(kernel.flat, loops.schedule_of(kernel, options.target))
    calls = [alone(stage, name, options, partial(loops.emit, kernel))]
    for total in kernel.sums:
        calls += _code_of(next(plain.plans(total, options.target, packed=True)), f"{name}_sum", options).calls
    return FusionCode(tuple(calls), kernel.scratch_bytes)


def _packed(fusion: Instruction, options: Options) -> Iterator[FusionCode]:
    """The parts' first launches become one, and so do their second ones."""
    members, name = list(parts(fusion)), kernel_name(fusion)
    kernels = [lower_fusion(part, strict=options.strict) for part, _, _ in members]
    if any(op.opcode == "dot" for op in members[0][0].attributes["calls"].instructions):
        choices = _side_by_side(kernels, options)
    else:
        choices = iter([[next(plain.plans(kernel, options.target, packed=True)) for kernel in kernels]])
    for plans in choices:
        launches: dict[int, list[Part]] = {}
        offset = 0
        for plan, (_, operands, results) in zip(plans, members):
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
