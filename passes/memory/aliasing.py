"""Alias analysis: the arrays behind each instruction, and which of them overwrite which.

A `Value` is one array from the instruction that makes it to its last reader; tuples, bitcasts and barriers only rename
values. Three things make a value take another's memory: an update in place, a loop's changing state, and a
conditional's result that some branch derives in place from an operand. Such values form a chain, which has one buffer.

A computation's result may also have a *home*: the parameter in whose buffer it must end up. Loop state, donated
parameters and those results of conditionals have one. A parameter may be overwritten only if it is a home.

The analysis describes what the module asks for. Copy insertion makes that possible.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from hlo.ir import Computation, Instruction, Module, branches
from hlo.passes.context import Context
from hlo.passes.memory.sharing import FORWARDING, Sharing, in_place_pairs
from hlo.shape import Shape, ShapeIndex


class Site(NamedTuple):
    """Somewhere to put a copy: on one array of an operand, or of the computation's result if there is no user."""

    computation: Computation
    user: Instruction | None
    operand: int
    path: ShapeIndex


class Value:
    __slots__ = ("heirs", "index", "instruction", "nbytes", "number", "origin", "previous", "readers", "shape", "sites")

    def __init__(self, instruction: Instruction, number: int, index: ShapeIndex, shape: Shape) -> None:
        self.instruction = instruction
        self.number = number  # among the arrays of the instruction's result
        self.index = index
        self.shape = shape
        self.nbytes = shape.nbytes
        self.readers: dict[Instruction, None] = {}
        self.origin = self  # the start of its chain
        self.previous: Value | None = None  # what it overwrites
        self.heirs: list[Value] = []  # what overwrites it; after copy insertion, at most one
        self.sites: list[Site] = []  # the copies that would keep it from overwriting `previous`

    def overwrites(self, previous: Value, sites: list[Site]) -> None:
        if self.nbytes:
            self.previous, self.origin, self.sites = previous, previous.origin, sites
            previous.heirs.append(self)

    def last_heir(self) -> Value:
        value = self
        while value.heirs:
            value = value.heirs[0]
        return value

    def __str__(self) -> str:
        return f"%{self.instruction.name}" + (f"{{{','.join(map(str, self.index))}}}" if self.index else "")


Tree: TypeAlias = "Value | tuple[Tree, ...]"


def leaves(tree: Tree) -> list[Value]:
    if isinstance(tree, Value):
        return [tree]
    return [value for element in tree for value in leaves(element)]


@dataclass(eq=False)
class Flow:
    """The values of one computation: the entry, a loop's body or condition, or a branch."""

    computation: Computation
    order: list[Instruction]
    sharing: Sharing
    values: dict[Instruction, Tree] = field(default_factory=dict)
    defined: dict[Instruction, list[Value]] = field(default_factory=dict)  # has no key for an op that only renames
    parameters: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    result_indices: list[ShapeIndex] = field(default_factory=list)
    homes: dict[int, Value] = field(default_factory=dict)  # by the result's number
    nested: dict[Instruction, list[Flow]] = field(default_factory=dict)  # a loop's condition and body, or branches
    initial_state: dict[Instruction, Counter[Value]] = field(default_factory=dict)  # of each loop
    is_condition: bool = False  # its result is read wherever it lies; any other is written where the caller says

    def result_site(self, number: int) -> Site:
        return Site(self.computation, None, 0, self.result_indices[number])

    def can_write_over(self, read: Value, written: Value) -> bool:
        """Whether the instruction that makes `written` may put it where `read` lies, if nothing reads that later."""
        writer = written.instruction
        if writer is read.instruction:
            return False
        if writer not in read.readers or (writer.opcode == "conditional" and written.previous is read):
            return True
        if writer.opcode == "while":
            return self.initial_state[writer][read] == 1
        target = written.sites[0].operand if written.previous is read else None
        return writer.opcode != "conditional" and all(
            number == target or self.sharing.allows(writer, number, written.number)
            for number, operand in enumerate(writer.operands)
            if read in leaves(self.values[operand])
        )

    def walk(self) -> Iterator[Flow]:
        """This flow and those inside it, each before those that it calls."""
        yield self
        for flows in self.nested.values():
            for flow in flows:
                yield from flow.walk()


def analyze(module: Module, context: Context) -> Flow:
    """The entry's flow. No two loops or conditionals may share a computation."""
    flow = _analyze(module.entry, Sharing(context))
    results = {index: number for number, index in enumerate(flow.result_indices)}
    parameters = {(value.instruction.attributes["number"], value.index): value for value in flow.parameters}
    for alias in module.aliases:
        flow.homes[results[alias.output]] = parameters[alias.parameter, alias.parameter_index]
    return flow


def _analyze(computation: Computation, sharing: Sharing) -> Flow:
    flow = Flow(computation, computation.post_order(), sharing)
    values = flow.values
    for instruction in flow.order:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "get-tuple-element":
            elements = values[operands[0]]
            assert isinstance(elements, tuple)
            values[instruction] = elements[instruction.attributes["index"]]
        elif opcode == "tuple":
            values[instruction] = tuple([values[operand] for operand in operands])
        elif opcode in FORWARDING:
            values[instruction] = values[operands[0]]
        else:
            _define(flow, instruction)
    flow.parameters = [value for parameter in computation.parameters for value in flow.defined[parameter]]
    flow.results = leaves(values[computation.root])
    flow.result_indices = [index for index, _ in computation.root.shape.leaves()]
    return flow


def _define(flow: Flow, instruction: Instruction) -> None:
    for operand in instruction.operands:
        for value in leaves(flow.values[operand]):
            value.readers[instruction] = None
    results = [Value(instruction, number, *leaf) for number, leaf in enumerate(instruction.shape.leaves())]
    if instruction.opcode == "while":
        _link_loop(flow, instruction, results)
    elif instruction.opcode == "conditional":
        _link_conditional(flow, instruction, results)
    else:
        for result, number in in_place_pairs(instruction).items():
            (target,) = leaves(flow.values[instruction.operands[number]])
            results[result].overwrites(target, [Site(flow.computation, instruction, number, ())])
    flow.defined[instruction] = [value for value in results if value.instruction is instruction]
    flow.values[instruction] = _nest(instruction.shape, iter(results))


def _nest(shape: Shape, values: Iterator[Value]) -> Tree:
    return tuple([_nest(element, values) for element in shape.elements]) if shape.is_tuple else next(values)


def _link_loop(flow: Flow, loop: Instruction, results: list[Value]) -> None:
    condition, body = (_analyze(loop.attributes[key], flow.sharing) for key in ("condition", "body"))
    flow.nested[loop] = [condition, body]
    condition.is_condition = True
    body.homes = dict(enumerate(body.parameters))
    state = leaves(flow.values[loop.operands[0]])
    flow.initial_state[loop] = Counter(state)
    for number, initial in enumerate(state):
        if body.results[number] is body.parameters[number]:
            results[number] = initial  # invariant state is only read, so it stays where it is
        else:
            results[number].overwrites(initial, [Site(flow.computation, loop, 0, results[number].index)])


def _link_conditional(flow: Flow, conditional: Instruction, results: list[Value]) -> None:
    """Tie each result to the operand, if any, that the first such branch updates in place or passes through."""
    flows = flow.nested[conditional] = [_analyze(branch, flow.sharing) for branch in branches(conditional)]
    taken = set(leaves(flow.values[conditional.operands[0]]))
    arguments: list[dict[Value, Value]] = []  # for each branch, from its parameters to the caller's values
    parameters: list[dict[Value, Value]] = []  # and back
    for branch, operand in zip(flows, conditional.operands[1:]):
        arguments.append(dict(zip(branch.parameters, leaves(flow.values[operand]))))
        parameters.append({argument: parameter for parameter, argument in arguments[-1].items()})
        # A branch does not know that two of its parameters are one array, so it may overwrite neither.
        taken.update(outer for inner, outer in arguments[-1].items() if parameters[-1][outer] is not inner)
    for number, result in enumerate(results):
        sources = (bound.get(branch.results[number].origin) for branch, bound in zip(flows, arguments))
        target = next((source for source in sources if source is not None and source not in taken), None)
        if target is None:
            continue
        taken.add(target)
        sites = []
        for branch, bound in zip(flows, parameters):
            if target in bound:
                branch.homes[number] = bound[target]
                if branch.results[number].origin is bound[target]:
                    sites += _detaching_sites(branch, number)
        result.overwrites(target, sites)


def _detaching_sites(branch: Flow, number: int) -> list[Site]:
    """The copies that would take a branch's result out of the buffer of the parameter that it comes from."""
    value, sites = branch.results[number], [branch.result_site(number)]
    while value.previous is not None:
        value, sites = value.previous, value.sites
    return sites
