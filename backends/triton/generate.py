"""From a fusion to Triton modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from hlo.backends.program import Argument, Call, FusionCode, Ref, TensorMap, TritonCode
from hlo.backends.triton import IMPORTS, attention, loops, matrix, schedule, vector
from hlo.backends.triton.emit import emit
from hlo.backends.triton.schedule import Plan, Stage
from hlo.backends.triton.writer import Helpers, Writer
from hlo.ir import Instruction
from hlo.kernel.ir import Buffer, Dot, Kernel, Store
from hlo.kernel.loops.state import loop_in
from hlo.kernel.lower import lower_fusion
from hlo.kernel.naming import kernel_name
from hlo.kernel.sharing import is_packed, parts
from hlo.kernel.structure import analyse
from hlo.passes.loops.fusion import loop_kernel
from hlo.passes.options import Options

_FIRST_WITH_DEPENDENT_LAUNCH = 90
_WAIT = "gdc_wait(); gdc_launch_dependents()"


def generate(fusion: Instruction, options: Options) -> FusionCode:
    """The code that the cost model expects to be fastest."""
    return next(candidates(fusion, options))


def candidates(fusion: Instruction, options: Options) -> Iterator[FusionCode]:
    """Different codes for one fusion, for tuning to choose from, the likeliest first."""
    if is_packed(fusion):
        yield _packed(fusion, options)
        return
    if loop_in(fusion):
        yield _loop(fusion, options)
        return
    kernel, seen = lower_fusion(fusion, strict=options.strict), set()
    for plan in _plans(kernel, options):
        code = _code_of(plan, kernel_name(fusion), options)
        if code not in seen:
            seen.add(code)
            yield code


def _plans(kernel: Kernel, options: Options) -> Iterator[Plan]:
    if any(isinstance(node, Dot) for node in kernel.collectives):
        return (attention.plans if attention.applies(kernel) else matrix.plans)(kernel, options.target)
    is_vector = vector.applies(kernel) and not schedule.has_short_sums(kernel, analyse(kernel))
    return (vector.plans if is_vector else schedule.plans)(kernel, options.target)


def plain_code(kernel: Kernel, name: str, options: Options) -> FusionCode:
    """The likeliest code for a kernel that has no matrix product."""
    return _code_of(next(schedule.plans(kernel, options.target)), name, options)


def _code_of(plan: Plan, name: str, options: Options) -> FusionCode:
    suffixes = ["_pack"] * plan.preparing + [""] + ["_combine"] * len(plan.stages)
    calls = (_call(stage, name + suffix, options) for stage, suffix in zip(plan.stages, suffixes))
    return FusionCode(tuple(calls), plan.scratch_bytes)


def _loop(fusion: Instruction, options: Options) -> FusionCode:
    kernel, name = loop_kernel(fusion, options), kernel_name(fusion)
    calls = [
        _call(Stage(kernel.flat, loops.schedule_of(kernel, options.target)), name, options, partial(loops.emit, kernel))
    ]
    for total in kernel.sums:
        calls += _code_of(next(schedule.plans(total, options.target, packed=True)), f"{name}_sum", options).calls
    return FusionCode(tuple(calls), kernel.scratch_bytes)


def _call(stage: Stage, name: str, options: Options, write: Callable[..., Writer] = emit) -> Call:
    helpers = Helpers()
    writer = write(*stage, helpers)
    early = {load.buffer for load in stage.schedule.early}
    arguments = tuple(replace(_argument(stage.kernel, *key), early=key[0] in early) for key in writer.arguments)
    lines = ["program = tl.program_id(0)", *writer.lines]
    lines.insert(writer.early_lines + 1 if early else 0, _WAIT)
    code = _module(name, writer.arguments.values(), arguments, lines, helpers, stage.schedule, options)
    return Call(code, tuple(Ref(buffer.role, buffer.number) for buffer, _ in writer.arguments))


def _argument(kernel: Kernel, buffer: Buffer, tensor_map: TensorMap | None) -> Argument:
    written = any(isinstance(access, Store) and access.buffer == buffer for access in kernel.accesses)
    return Argument(buffer.dtype.name, written, tensor_map)


def _module(
    name: str,
    parameters: Iterable[str],
    arguments: tuple[Argument, ...],
    lines: Sequence[str],
    helpers: Helpers,
    shape: schedule.Schedule,
    options: Options,
    programs: int | None = None,
) -> TritonCode:
    overlaps = options.target.architecture >= _FIRST_WITH_DEPENDENT_LAUNCH
    body = "".join(f"    {line}\n" for line in lines if overlaps or line != _WAIT)
    source = f"{IMPORTS}{helpers.source()}@triton.jit\ndef {name}({', '.join(parameters)}):\n{body}"
    # The kernel IR states each fused multiply-add, so Triton must form no others.
    return TritonCode(
        name,
        source,
        arguments,
        programs or shape.persistent or shape.programs,
        shape.num_warps,
        shape.num_stages,
        False,
        overlaps,
    )


def _packed(fusion: Instruction, options: Options) -> FusionCode:
    """One range of programs for each part. Parts with the same code share it, and pick their pointers."""
    helpers = Helpers()
    names: dict[Ref, str] = {}
    arguments: list[Argument] = []
    kinds: dict[tuple[tuple[str, ...], int, tuple[Argument, ...]], list[list[str]]] = {}
    for part, operands, results in parts(fusion):
        (stage,) = next(schedule.plans(lower_fusion(part, strict=options.strict), options.target, packed=True)).stages
        writer, pointers = emit(*stage, helpers), []
        own = tuple(_argument(stage.kernel, *key) for key in writer.arguments)
        for (buffer, _), argument in zip(writer.arguments, own):
            ref = Ref(buffer.role, (operands if buffer.role == "operand" else results)[buffer.number])
            if ref not in names:
                names[ref] = f"a{len(names)}"
                arguments.append(argument)
            pointers.append(names[ref])
        kinds.setdefault((tuple(writer.lines), stage.schedule.programs, own), []).append(pointers)
    lines, start = [_WAIT, "launched = tl.program_id(0)"], 0
    for (body, each, _), members in kinds.items():
        end = start + each * len(members)
        branch = [f"member = (launched - {start}) // {each}", f"program = (launched - {start}) % {each}"]
        for number, choices in enumerate(zip(*members)):
            branch.append(f"p{number} = {choices[0]}")
            others = ((member, choice) for member, choice in enumerate(choices) if choice != choices[0])
            branch += [f"p{number} = tl.where(member == {member}, {choice}, p{number})" for member, choice in others]
        lines += [f"if (launched >= {start}) & (launched < {end}):", *(f"    {line}" for line in (*branch, *body))]
        start = end
    code = _module(
        kernel_name(fusion), names.values(), tuple(arguments), lines, helpers, stage.schedule, options, start
    )
    return FusionCode((Call(code, tuple(names)),))
