"""Runs a scheduled module one op at a time, in poisoned memory, at the addresses of its buffer assignment."""

import numpy as np

from hlo.backends.runtime.executable import Signature, from_physical, to_physical
from hlo.evaluate import evaluate_instruction, flatten
from hlo.ir import Computation, Instruction, branches
from hlo.passes.memory.buffers import BufferAssignment
from hlo.passes.memory.place import Place
from hlo.passes.memory.sharing import FORWARDING
from hlo.shape import Shape


def simulate(assignment: BufferAssignment, arguments: list[np.ndarray]) -> list[np.ndarray]:
    signature = Signature.of(assignment.module)
    sizes = {("arena", 0): assignment.arena_bytes, ("constants", 0): assignment.constant_bytes}
    sizes |= {("parameter", number): shape.nbytes for number, shape in enumerate(signature.parameters)}
    sizes |= {("result", number): shape.nbytes for number, shape in enumerate(signature.results)}
    memory = {key: np.full(size, 0xA5, np.uint8) for key, size in sizes.items()}

    def span(place: Place, shape: Shape) -> np.ndarray:
        return memory[place.space, place.number][place.offset : place.offset + shape.nbytes]

    def load(instruction: Instruction) -> np.ndarray:
        return from_physical(span(assignment.places(instruction)[0], instruction.shape), instruction.shape).copy()

    def store(place: Place, shape: Shape, value: np.ndarray) -> None:
        span(place, shape)[:] = to_physical(value, shape).view(np.uint8)

    def run(computation: Computation) -> Instruction:
        for instruction in computation.instructions:
            if instruction.opcode == "while":
                while load(run(instruction.attributes["condition"])):
                    run(instruction.attributes["body"])
            elif instruction.opcode == "conditional":
                run(branches(instruction)[min(int(load(instruction.operands[0])), len(branches(instruction)) - 1)])
            elif instruction.opcode not in FORWARDING and instruction.opcode != "parameter":
                values = flatten(evaluate_instruction(instruction, [load(x) for x in instruction.operands]))
                for place, (_, shape), value in zip(assignment.places(instruction), instruction.shape.leaves(), values):
                    store(place, shape, value)
        return computation.root

    donated = dict(assignment.aliases)
    for number, (shape, argument) in enumerate(zip(signature.parameters, arguments)):
        store(Place("result", donated[number]) if number in donated else Place("parameter", number), shape, argument)
        memory["parameter", number].flags.writeable = False
    run(assignment.module.entry)
    return [from_physical(memory["result", number], shape) for number, shape in enumerate(signature.results)]
