"""The order that reuse of memory imposes: a value's readers run before whatever overwrites it.

The module does not record these edges. They follow from alias analysis, and after copy insertion they have no cycle.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hlo.ir import Instruction, Module
from hlo.passes.context import Context
from hlo.passes.memory.aliasing import Flow, Site, Value, analyze


@dataclass(eq=False)
class Hazard:
    """`written` takes the memory of `read`, unless there are copies at `sites`."""

    read: Value
    written: Value
    sites: list[Site]
    is_possible: bool = True  # whether it can be ordered, along with the other possible ones

    def predecessors(self) -> list[Instruction]:
        return [i for i in (self.read.instruction, *self.read.readers) if i is not self.written.instruction]


def hazards(flow: Flow) -> list[Hazard]:
    """Every hazard of the flow. On each cycle that they would close, the cheapest to copy is marked impossible."""
    found = [
        Hazard(value, value.heirs[0], value.heirs[0].sites)
        for values in flow.defined.values()
        for value in values
        if value.heirs
    ]
    for number, home in flow.homes.items():
        origin = flow.results[number].origin
        if home.nbytes and origin.instruction.opcode not in ("parameter", "constant"):
            found.append(Hazard(home.last_heir(), origin, [flow.result_site(number)]))
    if found:
        _break_cycles(flow.order, found)
    return found


def predecessors(flow: Flow) -> dict[Instruction, list[Instruction]]:
    """What must end before each instruction starts, besides its operands."""
    edges: dict[Instruction, list[Instruction]] = {}
    for hazard in hazards(flow):
        if hazard.is_possible:
            edges.setdefault(hazard.written.instruction, []).extend(hazard.predecessors())
    return edges


def required_predecessors(module: Module, context: Context) -> dict[Instruction, list[Instruction]]:
    """`predecessors` over the whole module, for a pass that merges or moves instructions after copy insertion."""
    return {writer: before for flow in analyze(module, context).walk() for writer, before in predecessors(flow).items()}


def _break_cycles(order: list[Instruction], found: list[Hazard]) -> None:
    """A depth-first search over operands and hazards, which backs up to a hazard whenever it closes a cycle."""
    edges: dict[Instruction, list[tuple[Instruction, Hazard | None]]] = {
        instruction: [(operand, None) for operand in instruction.operands] for instruction in order
    }
    for found_hazard in found:
        edges[found_hazard.written.instruction] += [(reader, found_hazard) for reader in found_hazard.predecessors()]
    done: set[Instruction] = set()
    for start in order:
        path, depths = [start], {start: 0}
        while path:
            pending = edges[path[-1]]
            if not pending:
                done.add(path[-1])
                del depths[path.pop()]
                continue
            before, hazard = pending[-1]
            if before in done or (hazard is not None and not hazard.is_possible):
                pending.pop()
            elif before not in depths:
                depths[before] = len(path)
                path.append(before)
            else:
                depth, cheapest = min(_hazards_on(path, depths[before], edges), key=lambda pair: pair[1].read.nbytes)
                cheapest.is_possible = False
                while len(path) > depth + 1:
                    del depths[path.pop()]


def _hazards_on(
    path: list[Instruction], start: int, edges: dict[Instruction, list[tuple[Instruction, Hazard | None]]]
) -> Iterator[tuple[int, Hazard]]:
    """The hazards near the end of a cycle, with their depths. Looking at all of a long one would be quadratic."""
    seen = False
    for depth in range(len(path) - 1, start - 1, -1):
        hazard = edges[path[depth]][-1][1]
        if hazard is not None:
            seen = True
            yield depth, hazard
        if seen and len(path) - depth > 64:
            return
