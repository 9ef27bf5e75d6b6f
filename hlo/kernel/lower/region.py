"""A group of HLO instructions that is to be one kernel, and the state of turning it into one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo import indexing, marks
from hlo.indexing import ZERO, Expr, Index, Var
from hlo.ir import Instruction
from hlo.kernel.ir import Guard, Node, axes_of
from hlo.kernel.lower.graph import Graph
from hlo.shape import Shape


@dataclass(frozen=True)
class Region:
    members: Collection[Instruction]  # each after its operands
    inputs: Mapping[Instruction, Shape]  # in operand order, with the layout that each has in memory
    roots: Sequence[Instruction]
    results: Sequence[Shape]
    strict: bool = False


def region_of(fusion: Instruction, *, strict: bool = False) -> Region:
    body = fusion.attributes["calls"]
    members = dict.fromkeys(i for i in body.post_order() if i.opcode not in ("parameter", "tuple"))
    inputs = {parameter: operand.shape for parameter, operand in zip(body.parameters, fusion.operands, strict=True)}
    return Region(members, inputs, body.results, fusion.shape.elements or (fusion.shape,), strict)


class Request(NamedTuple):
    """A rule's question: the value of `instruction` at `index`. The index is in range wherever the guard holds."""

    instruction: Instruction
    position: Index
    guard: Guard


Steps = Generator[Request, Node, Node]  # a rule yields requests and returns its value, so nothing recurses


@dataclass
class Lowering:
    region: Region
    graph: Graph = field(default_factory=Graph)
    axes: list[Var] = field(default_factory=list)
    bound: list[Var] = field(default_factory=list)  # the axes that something has been reduced along
    homes: dict[Instruction, Index] = field(default_factory=dict)  # indices that reach each element exactly once
    inner: dict[Instruction, Index] = field(default_factory=dict)  # at its home, what an op reduces over
    partly_reduced: list[Index] = field(default_factory=list)  # inner indices that take only a part of some axis
    cuts: dict[int, int] = field(default_factory=dict)  # by the number of an axis to be made as two, its minor size

    def new_axis(self, size: int, *, bound: bool = False) -> Expr:
        if size == 1:
            return ZERO
        if minor := self.cuts.pop(len(self.axes), 0):
            return self.new_axis(size // minor, bound=bound) * minor + self.new_axis(minor, bound=bound)
        self.axes.append(indexing.axis(f"x{len(self.axes)}", size))
        if bound:
            self.bound.append(self.axes[-1])
        return self.axes[-1].expr

    def spare_axis(self, size: int, used: Iterable[Expr], *, bound: bool) -> Expr:
        """An axis that `used` does not depend on. Reusing one lets two ops share their loads."""
        taken = axes_of(used)
        for axis in (*self.bound, *self.axes):
            if axis.size == size and axis not in taken:
                if bound and axis not in self.bound:
                    self.bound.append(axis)
                return axis.expr
        return self.new_axis(size, bound=bound)

    def is_shared(self, instruction: Instruction) -> bool:
        return len(instruction.users) != 1 or marks.SHARED.is_on(instruction) or instruction in self.region.roots


Rule = Callable[[Lowering, Instruction, Index, Guard], Steps]
