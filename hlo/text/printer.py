"""Prints HLO text that both our parser and XLA's read."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hlo import dtypes
from hlo.attributes import Verbatim
from hlo.ir import CALLEE_LIST_KEYS, NO_METADATA, Computation, Instruction, Metadata, Module
from hlo.shape import Shape
from hlo.text.attributes import CALLEE_KEYS, SYNTAX
from hlo.text.cursor import NAME
from hlo.text.header import print_header
from hlo.text.literals import print_literal
from hlo.text.metadata import MetadataPrinter

Named = TypeVar("Named", Instruction, Computation)

_LEGAL = re.compile(f"(?!__(?!xla_)){NAME}")
_RESERVED = {*dtypes.BY_NAME, "HloModule", "ENTRY", "ROOT", "true", "false", "inf", "nan"} - {"tuple"}
_NUMBER_SUFFIX = re.compile(r"\.[0-9]+$")

# Lists that XLA's parser wants even when they are empty.
_ALWAYS_PRINTED = {
    "gather": ("offset_dims", "collapsed_slice_dims"),
    "scatter": ("update_window_dims", "inserted_window_dims"),
}


def print_module(module: Module, *, metadata: bool = True) -> str:
    computations = module.computations()
    frames = MetadataPrinter()
    printer = Printer(computations, frames.print if metadata else None)
    bodies = [
        "ENTRY " * (computation is module.entry) + printer.computation(computation) for computation in computations
    ]
    return "\n\n".join([print_header(module, legal_name(module.name)), *frames.tables(), *bodies]) + "\n"


def legal_name(name: str) -> str:
    if name in _RESERVED:
        return f"{name}_"
    if _LEGAL.fullmatch(name):
        return name
    name = re.sub(r"[^A-Za-z0-9_.\-]", "_", name)
    return name if _LEGAL.fullmatch(name) else f"a{name}"


def unique_names(items: Iterable[Named]) -> dict[Named, str]:
    """The names as printed. The first to bear a name keeps it, and the others get a free number."""
    names = {item: legal_name(item.name) for item in items}
    wanted = set(names.values())
    if len(wanted) == len(names):
        return names
    given: set[str] = set()
    counters: dict[str, int] = {}
    for item, name in names.items():
        if name in given:
            stem = _NUMBER_SUFFIX.sub("", name)
            while name in wanted:
                counters[stem] = counters.get(stem, 0) + 1
                name = f"{stem}.{counters[stem]}"
            names[item] = name
        given.add(name)
    return names


class Printer:
    """Prints any of `computations`, which must include all that they call."""

    def __init__(self, computations: Iterable[Computation], print_metadata: Callable[[Metadata], str] | None) -> None:
        self.names = unique_names(computations)
        self._print_metadata = print_metadata
        self._shapes: dict[Shape, str] = {}

    def computation(self, computation: Computation) -> str:
        lines = "".join(f"  {line}\n" for line in self.lines(computation).values())
        return f"%{self.names[computation]} {{\n{lines}}}"

    def lines(self, computation: Computation) -> dict[Instruction, str]:
        names = unique_names(computation.post_order())
        return {
            instruction: "ROOT " * (instruction is computation.root) + self._instruction(instruction, names)
            for instruction in names
        }

    def _instruction(self, instruction: Instruction, names: dict[Instruction, str]) -> str:
        opcode, attributes = instruction.opcode, dict(instruction.attributes)
        if opcode == "parameter":
            inside = str(attributes.pop("number"))
        elif opcode == "constant":
            inside = print_literal(attributes.pop("literal"), instruction.dtype)
        elif opcode == "elided-constant":
            opcode, inside, attributes = "constant", "{...}", {}
        else:
            inside = ", ".join([f"%{names[operand]}" for operand in instruction.operands])
        for key in _ALWAYS_PRINTED.get(opcode, ()):
            attributes.setdefault(key, ())
        shape = self._shapes.get(instruction.shape) or self._shapes.setdefault(
            instruction.shape, str(instruction.shape)
        )
        fields = [f"%{names[instruction]} = {shape} {opcode}({inside})"]
        fields += [self._attribute(key, value) for key, value in attributes.items()]
        if self._print_metadata and instruction.metadata != NO_METADATA:
            fields.append(f"metadata={self._print_metadata(instruction.metadata)}")
        return ", ".join(fields)

    def _attribute(self, key: str, value: Any) -> str:
        if type(value) is Verbatim:
            return f"{key}={value.text}"
        if key in CALLEE_KEYS:
            return f"{key}=%{self.names[value]}"
        if key in CALLEE_LIST_KEYS:
            return f"{key}={{{', '.join(f'%{self.names[callee]}' for callee in value)}}}"
        if (key, value) == ("order", "TOTAL"):
            return "type=TOTALORDER"  # the spelling that every supported XLA reads
        return f"{key}={SYNTAX[key].print(value)}"
