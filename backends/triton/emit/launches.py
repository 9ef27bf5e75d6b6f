"""The Triton module of one launch, which runs one kernel or several side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hlo.backends.runtime.program import Argument, Call, Ref, TensorMap, TritonCode
from hlo.backends.triton import IMPORTS
from hlo.backends.triton.emit import functions
from hlo.backends.triton.emit.elementwise import Machine
from hlo.backends.triton.emit.kernel import emit
from hlo.backends.triton.emit.writer import Helpers, Writer
from hlo.backends.triton.schedule.plan import Stage
from hlo.backends.triton.targets import gpu_of
from hlo.kernel.ir import Buffer, Store
from hlo.passes.options import Options

_WAIT = "gdc_wait(); gdc_launch_dependents()"


class Part(NamedTuple):
    """One of the kernels that share a launch, with what its buffers are in the whole."""

    stage: Stage
    operands: Sequence[int]
    results: Sequence[int]
    scratch_offset: int

    def ref(self, buffer: Buffer) -> Ref:
        if buffer.role == "scratch":
            return Ref("scratch", self.scratch_offset + buffer.number)
        return Ref(buffer.role, (self.operands if buffer.role == "operand" else self.results)[buffer.number])


class _Body(NamedTuple):
    """Lines that read the variable `cta`, and the arguments as `p0`, `p1` and so on."""

    lines: tuple[str, ...]
    arguments: tuple[Argument, ...]
    ctas: int


def alone(stage: Stage, name: str, options: Options, write: Callable[..., Writer] = emit) -> Call:
    helpers = Helpers(Machine(gpu_of(options).has_f8, options.strict))
    body, buffers = _body(write(*stage, helpers), options)
    parameters = (f"p{number}" for number in range(len(buffers)))
    source = _source(name, parameters, ["cta = tl.program_id(0)", *body.lines], helpers)
    code = _code(name, source, body.arguments, body.ctas, stage.schedule.num_warps, stage.schedule.num_stages, options)
    return Call(code, tuple(Ref(buffer.role, buffer.number) for buffer in buffers))


def together(parts: Sequence[Part], name: str, options: Options) -> Call:
    """One range of CTAs for each part, all with the first one's warps and the shortest pipeline.

    Parts with the same code share it, and pick their pointers.
    """
    warps, stages = parts[0].stage.schedule.num_warps, min(part.stage.schedule.num_stages for part in parts)
    helpers = Helpers(Machine(gpu_of(options).has_f8, options.strict))
    numbers: dict[tuple[Ref, str, TensorMap | None], int] = {}
    arguments: list[Argument] = []
    kinds: dict[tuple[_Body, tuple[int, ...]], list[list[int]]] = {}
    for part in parts:
        schedule = replace(part.stage.schedule, num_warps=warps, num_stages=stages)
        body, buffers = _body(emit(part.stage.kernel, schedule, helpers), options)
        own = []
        for buffer, argument in zip(buffers, body.arguments):
            own.append(numbers.setdefault((part.ref(buffer), argument.dtype, argument.tensor_map), len(numbers)))
            if own[-1] == len(arguments):
                arguments.append(argument)
            elif argument.early:
                arguments[own[-1]] = argument
        descriptors = tuple(number for number in own if arguments[number].tensor_map)  # no CTA can pick those
        kinds.setdefault((body, descriptors), []).append(own)
    lines, ctas = ["launched = tl.program_id(0)"], 0
    for (body, _), members in kinds.items():
        lines += _branch(body, members, ctas)
        ctas += body.ctas * len(members)
    source = _source(name, (f"a{number}" for number in numbers.values()), lines, helpers)
    return Call(_code(name, source, tuple(arguments), ctas, warps, stages, options), tuple(key[0] for key in numbers))


def _branch(body: _Body, members: Sequence[Sequence[int]], start: int) -> list[str]:
    each = body.ctas
    lines = [f"member = (launched - {start}) // {each}", f"cta = (launched - {start}) % {each}"]
    for number, choices in enumerate(zip(*members)):
        lines.append(f"p{number} = a{choices[0]}")
        others = ((member, choice) for member, choice in enumerate(choices) if choice != choices[0])
        lines += [f"p{number} = tl.where(member == {member}, a{choice}, p{number})" for member, choice in others]
    header = f"if (launched >= {start}) & (launched < {start + each * len(members)}):"
    return [header, *(f"    {line}" for line in (*lines, *body.lines))]


def _body(writer: Writer, options: Options) -> tuple[_Body, list[Buffer]]:
    schedule, lines = writer.schedule, list(writer.lines)
    written = {access.buffer for access in writer.kernel.accesses if isinstance(access, Store)}
    early = {load.buffer for load in schedule.early}
    arguments = tuple(
        Argument(buffer.dtype.name, buffer in written, tensor_map, early=buffer in early)
        for buffer, tensor_map in writer.arguments
    )
    if _overlaps(options):
        lines.insert(writer.early_lines, _WAIT)
    body = _Body(tuple(lines), arguments, schedule.persistent or schedule.ctas)
    return body, [buffer for buffer, _ in writer.arguments]


def _overlaps(options: Options) -> bool:
    return gpu_of(options).has_dependent_launch


def _source(name: str, parameters: Iterable[str], lines: Sequence[str], helpers: Helpers) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    text = f"{helpers.source()}@triton.jit\ndef {name}({', '.join(parameters)}):\n{body}"
    return IMPORTS + functions.definitions(text) + text


def _code(
    name: str, source: str, arguments: tuple[Argument, ...], ctas: int, warps: int, stages: int, options: Options
) -> TritonCode:
    # The kernel IR states each fused multiply-add, so Triton must form no others.
    return TritonCode(name, source, arguments, ctas, warps, stages, contract=False, dependent_launch=_overlaps(options))
