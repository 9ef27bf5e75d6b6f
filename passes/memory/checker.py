"""Proves a buffer assignment right by running the schedule on a model of memory.

It shares no reasoning with alias analysis or liveness. A write destroys whatever it overlaps, and a read must find its
array intact at the address that the assignment gives. One trip proves a loop, as it must leave every array of the state
intact and where it found it.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from hlo.alignment import ALIGNMENT
from hlo.errors import InternalError
from hlo.ir import Computation, Instruction, branches
from hlo.passes.context import Context
from hlo.passes.memory.buffers import BufferAssignment
from hlo.passes.memory.place import Place
from hlo.passes.memory.sharing import Sharing, in_place_pairs
from hlo.shape import Shape


@dataclass(eq=False)
class _Array:
    maker: Instruction
    place: Place
    nbytes: int
    destroyer: Instruction | None = None
    written_at: int = 0  # counted in writes


_Tree: TypeAlias = "_Array | list[_Tree]"


def check_buffers(assignment: BufferAssignment, context: Context | None = None) -> None:
    """Raise `InternalError` unless every value stays intact until its last read and every result reaches its place."""
    _Checker(assignment, Sharing(context or Context())).check_entry()


class _Checker:
    def __init__(self, assignment: BufferAssignment, sharing: Sharing) -> None:
        self.assignment, self.sharing = assignment, sharing
        # For each memory that may be written: its size, and its intact arrays with their offsets, in order.
        self.sizes = {("arena", 0): assignment.arena_bytes}
        for number, (_, shape) in enumerate(assignment.module.result_shape.leaves()):
            self.sizes["result", number] = shape.nbytes
        self.intact: dict[tuple[str, int], tuple[list[int], list[_Array]]] = {key: ([], []) for key in self.sizes}
        self.destroyed: list[_Array] = []
        self.writes = 0

    def check_entry(self) -> None:
        entry = self.assignment.module.entry
        donated = dict(self.assignment.aliases)
        arguments, count = [], 0
        for parameter in entry.parameters:
            arrays = []
            for number, (_, shape) in enumerate(parameter.shape.leaves(), count):
                place = Place("result", donated[number]) if number in donated else Place("parameter", number)
                arrays.append(_Array(parameter, place, shape.nbytes))
                if number in donated:
                    self.write(arrays[-1])
            arguments.append(_nest(parameter.shape, iter(arrays)))
            count += len(arrays)
        results = _flat(self.run(entry, arguments))
        self.read(results, [Place("result", number) for number in range(len(results))], entry.root)

    def run(self, computation: Computation, arguments: list[_Tree]) -> _Tree:
        values = dict(zip(computation.parameters, arguments))
        for instruction in computation.instructions:
            if any(operand not in values for operand in instruction.operands):
                raise _fault(f"{instruction.describe()} is scheduled before its operand")
            if instruction.opcode != "parameter":
                values[instruction] = self.step(instruction, [values[operand] for operand in instruction.operands])
        return values[computation.root]

    def step(self, instruction: Instruction, operands: list[_Tree]) -> _Tree:
        match instruction.opcode, operands:
            case "tuple", _:
                return operands
            case "get-tuple-element", [list() as elements]:
                element: _Tree = elements[instruction.attributes["index"]]
                return element
            case "bitcast" | "opt-barrier", [operand]:
                return operand
        inputs = [_flat(operand) for operand in operands]
        for arrays, source in zip(inputs, instruction.operands):
            self.read(arrays, self.assignment.places(source), instruction)
        shapes = (shape for _, shape in instruction.shape.leaves())
        places = self.assignment.places(instruction)
        results = [_Array(instruction, place, shape.nbytes) for place, shape in zip(places, shapes, strict=True)]
        if instruction.opcode == "while":
            self.loop(instruction, inputs[0], results)
        elif instruction.opcode == "conditional":
            self.conditional(instruction, operands[1:], results)
        elif instruction.opcode != "constant":
            self.kernel(instruction, inputs, results)
        return _nest(instruction.shape, iter(results))

    def kernel(self, instruction: Instruction, inputs: list[list[_Array]], results: list[_Array]) -> None:
        scratch = self.assignment.scratch.get(instruction)
        written = results + ([_Array(instruction, scratch.place, scratch.nbytes)] if scratch else [])
        for array in written:
            self.write(array)
        self.read(written, [array.place for array in written], instruction)
        updates = in_place_pairs(instruction)
        for result, number in updates.items():
            if results[result].nbytes and results[result].place != inputs[number][0].place:
                raise _fault(f"{instruction.describe()} does not update its operand in place")
        starts = {(array.place, array.nbytes): result for result, array in enumerate(results)}
        for number, arrays in enumerate(inputs):
            for array in (array for array in arrays if array.destroyer):
                over = starts.get((array.place, array.nbytes))
                if over is None or not (updates.get(over) == number or self.sharing.allows(instruction, number, over)):
                    raise _fault(f"{instruction.describe()} overwrites %{array.maker.name} while it reads it")

    def loop(self, loop: Instruction, initial: list[_Array], results: list[_Array]) -> None:
        """Leaves in `results` the state's arrays. One that the body does not hand on unchanged is destroyed."""
        condition, body = loop.attributes["condition"], loop.attributes["body"]
        places = [array.place for array in results]
        self.read(initial, places, loop)
        state = _nest(loop.shape, iter(initial))
        self.read(_flat(self.run(condition, [state])), self.assignment.places(condition.root), loop)
        self.read(initial, places, loop)
        results[:] = _flat(self.run(body, [state]))
        self.read(results, places, body.root)
        # The first trip stands for the others only if arrays that began as one are still one.
        successors: dict[_Array, _Array] = {}
        for before, after in zip(initial, results):
            if before.nbytes and successors.setdefault(before, after) is not after:
                raise _fault(f"two arrays of the state of {loop.describe()} share memory")

    def conditional(self, conditional: Instruction, operands: list[_Tree], results: list[_Array]) -> None:
        """Each branch starts from the same memory. Afterwards, whatever any of them destroys is destroyed."""
        written: list[_Array] = []
        for branch, operand in zip(branches(conditional), operands):
            start, writes = len(self.destroyed), self.writes
            self.read(_flat(self.run(branch, [operand])), [array.place for array in results], branch.root)
            for array in [array for array in self.destroyed[start:] if array.written_at <= writes]:
                written.append(_Array(conditional, array.place, array.nbytes))
                array.destroyer = None
                self.write(array)
            del self.destroyed[start:]
        for array in (*written, *results):
            self.write(array)
        self.read(results, [array.place for array in results], conditional)

    def read(self, arrays: list[_Array], places: list[Place], reader: Instruction) -> None:
        for array, place in zip(arrays, places, strict=True):
            if array.nbytes and array.place != place:
                raise _fault(f"{reader.describe()} needs %{array.maker.name} at {place}, but it is at {array.place}")
            if array.destroyer:
                raise _fault(f"{array.destroyer.describe()} overwrites %{array.maker.name}, which %{reader.name} needs")

    def write(self, array: _Array) -> None:
        if not array.nbytes:
            return
        self.writes += 1
        array.written_at = array.written_at or self.writes
        space, number, low = array.place
        high = low + array.nbytes
        if low < 0 or low % ALIGNMENT or high > self.sizes.get((space, number), 0):
            raise _fault(f"{array.maker.describe()} may not write {array.nbytes} bytes at {array.place}")
        offsets, arrays = self.intact[space, number]
        first, last = bisect_right(offsets, low), bisect_left(offsets, high)
        if first and offsets[first - 1] + arrays[first - 1].nbytes > low:
            first -= 1
        for old in arrays[first:last]:
            if old is not array:
                old.destroyer = array.maker
                self.destroyed.append(old)
        offsets[first:last], arrays[first:last] = [low], [array]


def _flat(tree: _Tree) -> list[_Array]:
    return [array for element in tree for array in _flat(element)] if isinstance(tree, list) else [tree]


def _nest(shape: Shape, arrays: Iterator[_Array]) -> _Tree:
    return [_nest(element, arrays) for element in shape.elements] if shape.is_tuple else next(arrays)


def _fault(what: str) -> InternalError:
    return InternalError(f"the buffer assignment is wrong: {what}")
