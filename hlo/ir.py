"""The graph: a module of computations, each a DAG of instructions that know their users.

Names are hints, which the printer makes unique. Every collection keeps insertion order, so output is deterministic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from hlo.dtypes import DType
from hlo.shape import Shape, ShapeIndex

T = TypeVar("T")

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


class Frame(NamedTuple):
    file: str
    line: int
    column: int = 0
    function: str = ""

    @property
    def is_in_library(self) -> bool:
        return any(folder in self.file for folder in _LIBRARY_FOLDERS)


class Metadata(NamedTuple):
    """Where an instruction came from. A rewrite hands it on to the instructions that it makes."""

    op_name: str = ""
    op_type: str = ""
    frames: tuple[Frame, ...] = ()  # innermost first

    @property
    def source(self) -> Frame | None:
        """The innermost frame in the user's own code, or else the innermost of all."""
        own = (frame for frame in self.frames if not frame.is_in_library)
        return next(own, self.frames[0] if self.frames else None)


NO_METADATA = Metadata()
CALLEE_LIST_KEYS = ("branch_computations", "called_computations")  # attributes that hold several computations


class Instruction:
    """One op. Change operands through `set_operands`, which keeps the `users` of each up to date."""

    __slots__ = ("attributes", "metadata", "name", "opcode", "operands", "shape", "users")

    def __init__(
        self,
        opcode: str,
        shape: Shape,
        operands: Iterable[Instruction] = (),
        attributes: dict[str, Any] | None = None,
        metadata: Metadata = NO_METADATA,
        name: str = "",
    ) -> None:
        self.opcode = opcode
        self.shape = shape
        self.operands = tuple(operands)
        self.attributes = {} if attributes is None else attributes
        self.metadata = metadata
        self.name = name or opcode
        self.users: dict[Instruction, None] = {}
        for operand in self.operands:
            operand.users[self] = None

    @property
    def dtype(self) -> DType:
        return self.shape.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self.shape.dims

    def set_operands(self, operands: Iterable[Instruction]) -> None:
        operands = tuple(operands)
        for operand in self.operands:
            operand.users.pop(self, None)
        self.operands = operands
        for operand in operands:
            operand.users[self] = None

    def callees(self) -> list[Computation]:
        found = [value for value in self.attributes.values() if type(value) is Computation]
        for key in CALLEE_LIST_KEYS:
            found += self.attributes.get(key, ())
        return found

    def clone(self, operands: Iterable[Instruction]) -> Instruction:
        """The same op on other operands. It shares the computations that it calls."""
        return Instruction(self.opcode, self.shape, operands, dict(self.attributes), self.metadata, self.name)

    def describe(self) -> str:
        """The instruction as an error message names it."""
        source = self.metadata.source
        return f"{self.opcode} %{self.name}" + (f" (from {source.file}:{source.line})" if source else "")

    def __repr__(self) -> str:
        return f"%{self.name} = {self.shape} {self.opcode}({', '.join('%' + o.name for o in self.operands)})"


class Computation:
    """A function. `instructions` is an ordered set, which is in execution order only in a scheduled module."""

    __slots__ = ("__weakref__", "instructions", "name", "parameters", "root")
    root: Instruction

    def __init__(self, name: str) -> None:
        self.name = name
        self.parameters: list[Instruction] = []
        self.instructions: dict[Instruction, None] = {}

    @property
    def results(self) -> tuple[Instruction, ...]:
        """The operands of a root that is a `tuple` op, and otherwise the root alone."""
        return self.root.operands if self.root.opcode == "tuple" else (self.root,)

    def add(self, instruction: Instruction) -> Instruction:
        self.instructions[instruction] = None
        return instruction

    def add_parameter(self, shape: Shape, name: str = "p") -> Instruction:
        parameter = self.add(Instruction("parameter", shape, (), {"number": len(self.parameters)}, name=name))
        self.parameters.append(parameter)
        return parameter

    def post_order(self) -> list[Instruction]:
        """Every instruction, dead ones too, after its operands. An order that is already valid is kept."""
        return post_order(self.instructions, lambda instruction: instruction.operands)

    def replace_uses(self, old: Instruction, new: Instruction) -> None:
        """Make the users of `old` (other than `new`), and the root, read `new`."""
        for user in list(old.users):
            if user is not new:
                user.operands = tuple([new if operand is old else operand for operand in user.operands])
                new.users[user] = old.users.pop(user)
        if self.root is old:
            self.root = new

    def replace(self, old: Instruction, new: Instruction) -> None:
        """`replace_uses`, then drop `old` and whatever only it needed."""
        self.replace_uses(old, new)
        self.remove_if_dead(old)

    def remove_if_dead(self, instruction: Instruction) -> None:
        """Drop an unused instruction, and in turn each operand that this leaves unused."""
        pending = [instruction]
        while pending:
            dead = pending.pop()
            if dead.users or dead is self.root or dead.opcode == "parameter" or dead not in self.instructions:
                continue
            if not has_side_effect(dead):
                pending.extend(dead.operands)
                dead.set_operands(())
                del self.instructions[dead]

    def inline(self, callee: Computation, arguments: Sequence[Instruction]) -> Instruction:
        """Copy the body of `callee` into this computation, and return the copy of its root."""
        copies = dict(zip(callee.parameters, arguments, strict=True))
        for instruction in callee.post_order():
            if instruction not in copies:
                copies[instruction] = self.add(instruction.clone(copies[o] for o in instruction.operands))
        return copies[callee.root]

    def clone(self) -> Computation:
        """A copy in the same order, which shares the computations that this one calls."""
        copy = Computation(self.name)
        copies: dict[Instruction, Instruction] = {}
        for instruction in self.post_order():
            copies[instruction] = copy.add(instruction.clone(copies[o] for o in instruction.operands))
        copy.parameters = [copies[parameter] for parameter in self.parameters]
        copy.root = copies[self.root]
        return copy

    def __repr__(self) -> str:
        return f"<computation {self.name}>"


class Alias(NamedTuple):
    """A donated parameter, whose buffer holds one of the results afterwards."""

    output: ShapeIndex
    parameter: int
    parameter_index: ShapeIndex = ()
    kind: str = "may-alias"


@dataclass(eq=False, repr=False)
class Module:
    """A whole program. `str(module)` is its HLO text.

    Callers lay arguments out as the entry's parameters state, and get results laid out as `result_shape` states.
    Other layouts mean nothing until layout assignment, except on the two sides of a `bitcast`.
    """

    name: str
    entry: Computation
    result_shape: Shape
    aliases: tuple[Alias, ...] = ()
    is_scheduled: bool = False
    attributes: dict[str, str] = field(default_factory=dict)  # the rest of the header, kept for printing

    def computations(self) -> list[Computation]:
        """Every computation that the entry reaches, each before its callers."""
        return post_order([self.entry], _callees)

    def clone(self) -> Module:
        copies: dict[Computation, Computation] = {}
        for computation in self.computations():
            copies[computation] = computation.clone()
            for instruction in copies[computation].instructions:
                for key, value in instruction.attributes.items():
                    if type(value) is Computation:
                        instruction.attributes[key] = copies[value]
                    elif key in CALLEE_LIST_KEYS:
                        instruction.attributes[key] = tuple(copies[branch] for branch in value)
        entry = copies[self.entry]
        return Module(self.name, entry, self.result_shape, self.aliases, self.is_scheduled, dict(self.attributes))

    def __str__(self) -> str:
        from hlo.text.printer import print_module

        return print_module(self)


def _callees(computation: Computation) -> Iterator[Computation]:
    for instruction in computation.instructions:
        if (attributes := instruction.attributes) and (
            Computation in map(type, attributes.values()) or not attributes.keys().isdisjoint(CALLEE_LIST_KEYS)
        ):  # every pass asks this of every instruction, so most must be dismissed quickly
            yield from instruction.callees()


def branches(conditional: Instruction) -> tuple[Computation, ...]:
    """The computations of a conditional, in the order of the operands that follow its selector."""
    attributes = conditional.attributes
    return attributes.get("branch_computations") or (attributes["true_computation"], attributes["false_computation"])


_EFFECTS = frozenset({"infeed", "outfeed", "send", "send-done", "recv", "recv-done", "rng"})


def has_side_effect(instruction: Instruction) -> bool:
    """Whether the instruction must be kept, unmerged, even when nothing reads it."""
    if instruction.opcode in ("call", "while", "conditional"):
        return any(has_side_effect(inner) for callee in instruction.callees() for inner in callee.instructions)
    return instruction.opcode in _EFFECTS or bool(instruction.attributes.get("custom_call_has_side_effect"))


def post_order(roots: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> list[T]:
    """The nodes of a DAG that `roots` reach, each after its inputs. It does not recurse."""
    order: list[T] = []
    seen: set[T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(inputs(root)))]
        while stack:
            node, remaining = stack[-1]
            for child in remaining:
                if child not in seen:
                    seen.add(child)
                    stack.append((child, iter(inputs(child))))
                    break
            else:
                order.append(node)
                stack.pop()
    return order
