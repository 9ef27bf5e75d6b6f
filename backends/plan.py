"""From an optimised module to a `Program`: generates each fusion's kernels, assigns buffers, and lists the steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator

from hlo.alignment import ALIGNMENT
from hlo.backends.interface import Codes, KernelBackend, kernel_backend
from hlo.backends.runtime.executable import Executable, Signature, to_physical
from hlo.backends.runtime.program import Conditional, FusionCode, Launch, Program, Ref, Step, While, launches
from hlo.dtypes import PRED
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, Module, branches, post_order
from hlo.passes.loops.stacks import is_unread
from hlo.passes.loops.trip_count import trip_count
from hlo.passes.memory.buffers import BufferAssignment, assign_buffers
from hlo.passes.memory.checker import check_buffers
from hlo.passes.memory.place import Place
from hlo.passes.memory.scheduling import reschedule
from hlo.passes.memory.sharing import FORWARDING
from hlo.passes.options import Options
from hlo.passes.simplify.structure import kernel_key

_NEEDS_NO_KERNEL = FORWARDING | {"parameter", "constant", "while", "conditional", "after-all"}


def make_program(module: Module, backend: KernelBackend, options: Options) -> Program:
    """May change the module's order, to that of the program."""
    codes = generate_code(module, backend, options)
    reschedule(module, _scratch_bytes(codes), options.context)
    assignment = place_buffers(module, codes, options)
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
    )


def buffer_assignment(executable: Executable) -> BufferAssignment:
    """The assignment that `make_program` made."""
    module, backend, options = executable.module, kernel_backend(executable.backend), executable.options
    return place_buffers(module, generate_code(module, backend, options), options)


def generate_code(module: Module, backend: KernelBackend, options: Options) -> Codes:
    """The kernels of each fusion that runs. Equal fusions, as in a model's repeated layers, are generated once."""
    representatives: dict[Instruction, Instruction] = {}
    known: dict[Hashable, Instruction] = {}
    for computation in post_order([module.entry], _computations_run_by):
        for instruction in computation.instructions:
            if instruction.opcode in _NEEDS_NO_KERNEL or not instruction.shape.nbytes:
                continue
            if instruction.opcode != "fusion":
                raise UnsupportedError(f"{instruction.describe()} has no kernel; the interpreter back end may run it")
            if not is_unread(instruction):
                representatives[instruction] = known.setdefault(kernel_key(instruction), instruction)
    codes = backend.generate(Counter(representatives.values()), options)
    return {fusion: codes[representative] for fusion, representative in representatives.items()}


def place_buffers(module: Module, codes: Codes, options: Options) -> BufferAssignment:
    assignment = assign_buffers(module, _scratch_bytes(codes), options.context)
    check_buffers(assignment, options.context)
    return assignment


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
