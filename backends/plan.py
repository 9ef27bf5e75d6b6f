"""From an optimised module to a `Program`: generates each fusion's kernels, assigns buffers, and lists the steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from hlo.alignment import ALIGNMENT
from hlo.backends.interface import Codes, KernelBackend
from hlo.backends.runtime.activity import compiling
from hlo.backends.runtime.executable import Executable, Signature, to_physical
from hlo.backends.runtime.program import Conditional, FusionCode, Launch, Program, Ref, Step, While, launches
from hlo.dtypes import PRED
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, Module, branches, post_order
from hlo.passes import pipeline
from hlo.passes.fusion.fission import substitute_form
from hlo.passes.loops.stacks import is_unread
from hlo.passes.loops.trip_count import trip_count
from hlo.passes.memory.buffers import BufferAssignment, assign_buffers
from hlo.passes.memory.checker import check_buffers
from hlo.passes.memory.place import Place
from hlo.passes.memory.scheduling import reschedule
from hlo.passes.memory.sharing import FORWARDING
from hlo.passes.options import Options
from hlo.passes.simplify.structure import kernel_key
from hlo.routines import is_routine
from hlo.text.printer import unique_names

T = TypeVar("T")

_NEEDS_NO_KERNEL = FORWARDING | {"parameter", "constant", "while", "conditional", "after-all"}
_USUAL_TRIPS = 16  # of a loop that depends on its data
_AFTER_SPLITTING = ("copy-insertion", "complex-copy-expander", "fusion-wrapper", "hlo-memory-scheduler")


def make_program(module: Module, backend: KernelBackend, options: Options) -> Program:
    """Changes the module to match the program: its order and names, and the fusions that measuring undid."""
    with compiling() as activity, activity.phase("generating kernels"):
        codes = generate_code(module, backend, options)
    _name_uniquely(module)
    reschedule(module, _scratch_bytes(codes), options.context)
    assignment = assign_buffers(module, _scratch_bytes(codes), options.context)
    check_buffers(assignment, options.context)
    signature = Signature.of(module)
    steps = tuple(_steps(module.entry, codes, assignment, backend))
    has_latch = any(_latch(assignment) in launch.arguments for launch in launches(steps))
    return Program(
        steps=steps,
        parameter_bytes=tuple(shape.nbytes for shape in signature.parameters),
        result_bytes=tuple(shape.nbytes for shape in signature.results),
        aliases=tuple(assignment.aliases),
        arena_bytes=assignment.arena_bytes + ALIGNMENT * has_latch,
        constants=_constants(assignment),
        scratch=tuple((op.name, size) for op, size in _scratch_bytes(codes).items() if size),
    )


def buffer_assignment(executable: Executable) -> BufferAssignment:
    """The assignment that `make_program` made."""
    module, sizes = executable.module, dict(executable.program.scratch if executable.program else ())
    running = (op for computation in _runs(module) for op in computation.instructions)
    return assign_buffers(module, {op: sizes[op.name] for op in running if op.name in sizes})


def generate_code(module: Module, backend: KernelBackend, options: Options) -> Codes:
    """The kernels of each fusion that runs. Equal fusions, as in a model's repeated layers, are generated once."""
    sites = _kernel_sites(module)
    uses = _uses(sites)
    codes = _by_key(backend.generate(uses, options))
    revision = backend.revise(uses, options)
    codes |= _by_key(revision.codes)
    if forms := _by_key(revision.forms):
        for op, site in sites.items():
            if site.key in forms:
                substitute_form(site.computation, op, forms[site.key])
        pipeline.run_passes(module, _AFTER_SPLITTING, options)
        sites = _kernel_sites(module)
        codes |= _by_key(backend.generate(_uses({op: s for op, s in sites.items() if s.key not in codes}), options))
    return {op: codes[site.key] for op, site in sites.items()}


class _Site(NamedTuple):
    computation: Computation
    key: Hashable
    runs: int


def _kernel_sites(module: Module) -> dict[Instruction, _Site]:
    sites = {}
    for computation, runs in _runs(module).items():
        for op in computation.instructions:
            if op.opcode in _NEEDS_NO_KERNEL or not op.shape.nbytes:
                continue
            if op.opcode != "fusion" and not is_routine(op):
                raise UnsupportedError(f"{op.describe()} has no kernel; the interpreter back end may run it")
            if is_routine(op) or not is_unread(op):
                sites[op] = _Site(computation, kernel_key(op), runs)
    return sites


def _runs(module: Module) -> dict[Computation, int]:
    """How many times each computation is expected to run, with callees first."""
    runs = dict.fromkeys(post_order([module.entry], _computations_run_by), 1)
    for computation in reversed(runs):
        for op in (op for op in computation.instructions if op.opcode in ("while", "conditional")):
            trips = (trip_count(op) or _USUAL_TRIPS) if op.opcode == "while" else 1
            runs.update((callee, trips * runs[computation]) for callee in op.callees() if callee in runs)
    return runs


def _uses(sites: Mapping[Instruction, _Site]) -> Counter[Instruction]:
    """How many times each distinct kernel runs, under the first instruction that needs it."""
    first: dict[Hashable, Instruction] = {}
    uses: Counter[Instruction] = Counter()
    for op, site in sites.items():
        uses[first.setdefault(site.key, op)] += site.runs
    return uses


def _by_key(values: Mapping[Instruction, T]) -> dict[Hashable, T]:
    return {kernel_key(op): value for op, value in values.items()}


def _name_uniquely(module: Module) -> None:
    """A launch knows its fusion by name, so the names must be those that the module's text has."""
    for instruction, name in unique_names(i for c in reversed(module.computations()) for i in c.instructions).items():
        instruction.name = name


def _scratch_bytes(codes: Codes) -> dict[Instruction, int]:
    return {fusion: code.scratch_bytes for fusion, code in codes.items()}


def _computations_run_by(computation: Computation) -> Iterator[Computation]:
    for instruction in computation.instructions:
        if instruction.opcode == "conditional":
            yield from branches(instruction)
        elif instruction.opcode == "while":
            yield instruction.attributes["body"]
            if trip_count(instruction) is None:
                yield instruction.attributes["condition"]


def _steps(
    computation: Computation, codes: Codes, assignment: BufferAssignment, backend: KernelBackend
) -> Iterator[Step]:
    for instruction in computation.instructions:
        if instruction in codes:
            yield from _launches(instruction, codes[instruction], assignment)
        elif instruction.opcode == "while":
            condition, trips = instruction.attributes["condition"], trip_count(instruction)
            test = tuple(_steps(condition, codes, assignment, backend)) if trips is None else ()
            body = tuple(_steps(instruction.attributes["body"], codes, assignment, backend))
            loop = While(test, assignment.places(condition.root)[0], body, trips)
            yield backend.rewrite_loop(loop, _latch(assignment)) or loop
        elif instruction.opcode == "conditional":
            selector = instruction.operands[0]
            steps = tuple(tuple(_steps(branch, codes, assignment, backend)) for branch in branches(instruction))
            yield Conditional(assignment.places(selector)[0], selector.dtype is PRED, steps)


def _latch(assignment: BufferAssignment) -> Place:
    return Place("arena", 0, assignment.arena_bytes)


def _launches(fusion: Instruction, code: FusionCode, assignment: BufferAssignment) -> Iterator[Launch]:
    results = list(zip(assignment.places(fusion), (shape.nbytes for _, shape in fusion.shape.leaves())))

    def span(ref: Ref) -> tuple[Place, int]:
        if ref.role == "result":
            return results[ref.number]
        if ref.role == "scratch":
            return assignment.scratch[fusion].place.plus(ref.number), code.scratch_bytes - ref.number
        operand = fusion.operands[ref.number]
        return assignment.places(operand)[0], operand.shape.nbytes

    for call in code.calls:
        spans = [span(ref) for ref in call.arguments]
        yield Launch(call.code, tuple(place for place, _ in spans), fusion.name, tuple(size for _, size in spans))


def _constants(assignment: BufferAssignment) -> bytes:
    pool = bytearray(assignment.constant_bytes)
    for (literal, shape), offset in assignment.constants.items():
        pool[offset : offset + shape.nbytes] = to_physical(literal.value, shape).tobytes()
    return bytes(pool)
