"""Sorts a module's arrays into classes that must have one layout, and says what touches each class."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from hlo.ir import Computation, Instruction, Module, branches
from hlo.passes.fusion import kinds
from hlo.passes.layout.views import Layout, view_steps
from hlo.passes.memory.sharing import in_place_pairs
from hlo.routines import is_routine
from hlo.shape import Shape, tuple_of

_TRIPS = 16  # how much more a kernel counts inside a loop


class LayoutClass:
    """Arrays that are updated in place, carried round a loop or handed through a conditional are one class."""

    __slots__ = ("kernels", "layout", "parent", "shape", "views")

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.parent = self
        self.layout: Layout | None = None
        self.kernels: list[KernelUse] = []
        self.views: list[View] = []

    def find(self) -> LayoutClass:
        found = self
        while found.parent is not found:
            found.parent = found.parent.parent
            found = found.parent
        return found


class KernelUse(NamedTuple):
    instruction: Instruction
    arrays: list[LayoutClass]  # of its operands and then its results
    weight: int


class View(NamedTuple):
    computation: Computation
    instruction: Instruction
    steps: list[Instruction]
    operand: LayoutClass
    result: LayoutClass
    weight: int


_Tree: TypeAlias = "LayoutClass | list[_Tree]"


class Classes:
    def __init__(self, module: Module) -> None:
        self._trees: dict[Instruction, _Tree] = {}
        self._computing: list[tuple[Computation, Instruction, int]] = []
        self._visit(module.entry, [_fresh(parameter.shape) for parameter in module.entry.parameters], 1)
        self.views: list[View] = []
        self.bitcasts: list[Instruction] = []
        self.loop_kernels: list[Instruction] = []
        self.routines: list[Instruction] = []
        for computation, instruction, weight in self._computing:
            arrays = [array for x in (*instruction.operands, instruction) for array in self.of(x)]
            if instruction.opcode == "bitcast":
                self.bitcasts.append(instruction)
            elif instruction.opcode == "fusion" and kinds.kind_of(instruction) is kinds.LOOP:
                self.loop_kernels.append(instruction)
            elif is_routine(instruction):
                self.routines.append(instruction)
            elif (steps := view_steps(instruction)) is not None:
                self.views.append(View(computation, instruction, steps, arrays[0], arrays[1], weight))
                for array in arrays:
                    array.views.append(self.views[-1])
            else:
                use = KernelUse(instruction, arrays, weight)
                for array in dict.fromkeys(arrays):
                    array.kernels.append(use)

    def of(self, instruction: Instruction) -> list[LayoutClass]:
        """The class of each array of the instruction's result."""
        return list(_flat(self._trees[instruction]))

    def __iter__(self) -> Iterator[LayoutClass]:
        """Producers first."""
        made = (self.of(instruction) for _, instruction, _ in self._computing)
        return iter(dict.fromkeys(array for arrays in made for array in arrays))

    def apply(self) -> None:
        """Give every instruction the layouts of its classes."""
        for instruction, tree in self._trees.items():
            instruction.shape = _laid_out(instruction.shape, tree)

    def _visit(self, computation: Computation, arguments: list[_Tree], weight: int) -> _Tree:
        trees = self._trees
        trees.update(zip(computation.parameters, arguments))
        for instruction in computation.post_order():
            operands = [trees[operand] for operand in instruction.operands]
            match instruction.opcode, operands:
                case "parameter", _:
                    pass
                case "tuple", _:
                    trees[instruction] = operands
                case "get-tuple-element", [list() as elements]:
                    trees[instruction] = elements[instruction.attributes["index"]]
                case "opt-barrier", [operand]:
                    trees[instruction] = operand
                case "while", [state]:
                    trees[instruction] = state
                    self._visit(instruction.attributes["condition"], operands, weight * _TRIPS)
                    _unite(state, self._visit(instruction.attributes["body"], operands, weight * _TRIPS))
                case "conditional", _:
                    trees[instruction] = _fresh(instruction.shape)
                    for branch, operand in zip(branches(instruction), operands[1:]):
                        _unite(trees[instruction], self._visit(branch, [operand], weight))
                case _:
                    trees[instruction] = _fresh(instruction.shape)
                    self._computing.append((computation, instruction, weight))
                    for result, target in in_place_pairs(instruction).items():
                        _unite(operands[target], self.of(instruction)[result])
        return trees[computation.root]


def _fresh(shape: Shape) -> _Tree:
    return [_fresh(element) for element in shape.elements] if shape.is_tuple else LayoutClass(shape)


def _flat(tree: _Tree) -> Iterator[LayoutClass]:
    if isinstance(tree, list):
        for element in tree:
            yield from _flat(element)
    else:
        yield tree.find()


def _unite(first: _Tree, second: _Tree) -> None:
    for kept, joined in zip(_flat(first), _flat(second)):
        joined.parent = kept


def _laid_out(shape: Shape, tree: _Tree) -> Shape:
    if isinstance(tree, list):
        return tuple_of(map(_laid_out, shape.elements, tree))
    layout = tree.find().layout
    return shape if layout is None or layout == shape.layout else shape.with_layout(layout)
