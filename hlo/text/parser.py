"""Reads HLO text, as JAX and XLA print it and as people write it."""

import difflib
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

from hlo import limits
from hlo.errors import ArgumentError, LimitError, ParseError, VerifyError
from hlo.ir import CALLEE_LIST_KEYS, NO_METADATA, Computation, Instruction, Metadata, Module
from hlo.ops import OPS, infer_shape
from hlo.shape import Shape
from hlo.text import foreign
from hlo.text.attributes import CALLEE_KEYS, SYNTAX, read_verbatim
from hlo.text.cursor import NAME, SPACE, Cursor, token
from hlo.text.header import KEY, read_header
from hlo.text.literals import read_literal
from hlo.text.metadata import MetadataReader
from hlo.text.shapes import ShapeReader
from hlo.verifier import verify_boundary, verify_calls, verify_instruction

T = TypeVar("T")

_ENTRY = token(r"ENTRY(?![\w.\-])")
_DEFINITION = token(rf"(ROOT(?![\w.\-]){SPACE})?%?({NAME}){SPACE}=")
_OPCODE = token(rf"([a-z][a-z0-9\-]*+){SPACE}\(")
_PLAIN_OPERANDS = token(rf"((?:%?{NAME}, )*+%?{NAME})\)")
SEPARATOR_LINE = re.compile(r"^[ \t]*// ?-{5,}[ \t]*\r?$", re.MULTILINE)
_ELIDED = token(r"\{\s*\.\.\.\s*\}")


def parse(text: str, filename: str = "<text>", *, first_line: int = 1) -> Module:
    """The verified module that HLO or StableHLO text spells. Errors count the lines of `filename` from `first_line`."""
    if not isinstance(text, str):
        raise ArgumentError(f"HLO text must be a str, not {type(text).__name__}")
    if len(text) > limits.FILE_BYTES:
        raise LimitError(f"{filename} is past the limit of {limits.FILE_BYTES:,} bytes")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    cursor = Cursor(text, filename, first_line)
    try:
        if foreign.is_mlir_text(text, cursor.position):
            converted = foreign.to_hlo_text(text.encode(errors="replace"), "mlir", filename, first_line)
            cursor = Cursor(converted, f"{filename} (as HLO)")
        return _Parser(cursor).module()
    except ParseError as error:
        if not SEPARATOR_LINE.search(text):
            raise
        hint = "If '// -----' parts several modules here, read them one by one, as hlo-opt --split-input-file does."
        raise ParseError(f"{error}\n{hint}") from None


class _Parser:
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.shapes = ShapeReader(cursor)
        self.metadata = MetadataReader(cursor)
        self.computations: dict[str, Computation] = {}
        self.computation = Computation("")  # the one being read
        self.scope: dict[str, Instruction] = {}

    def module(self) -> Module:
        cursor = self.cursor
        start, header = cursor.position, read_header(cursor, self.shapes)
        self.metadata.read_tables()
        entry = self.read_computations()
        try:
            module = header.module_of(entry)
            verify_calls(module)
            verify_boundary(module)
        except (VerifyError, LimitError) as error:
            raise cursor.error(str(error), start, type(error)) from None
        return module

    def read_computations(self) -> Computation:
        """Returns the entry: the one so marked, or else the last."""
        cursor, entry = self.cursor, None
        if _DEFINITION.match(cursor.text, cursor.position):
            return self.read_body("main", lambda: cursor.at_end)
        while not (cursor.at_end and self.computations):
            start, is_entry = cursor.position, cursor.match(_ENTRY)
            if is_entry and entry:
                raise cursor.error(f"expected one ENTRY, but %{entry.name} is already marked so", start)
            name = cursor.name("a computation")
            if name in self.computations:
                raise cursor.error(f"the computation %{name} is defined twice", start)
            self.computations[name] = self.read_computation(name)
            if is_entry:
                entry = self.computation
            self.metadata.read_tables()
        return entry or self.computation

    def read_computation(self, name: str) -> Computation:
        cursor = self.cursor
        if cursor.at("("):  # The signature repeats what the body says.
            for _ in cursor.each("(", ")"):
                cursor.name("a parameter's name")
                cursor.expect(":")
                self.shapes.read()
            cursor.expect("->")
            self.shapes.read()
        cursor.expect("{")
        computation = self.read_body(name, lambda: cursor.at("}"))
        cursor.expect("}")
        while cursor.match(KEY):
            read_verbatim(cursor)
        return computation

    def read_body(self, name: str, is_over: Callable[[], bool]) -> Computation:
        cursor, start, root = self.cursor, self.cursor.position, None
        computation = self.computation = Computation(name)
        scope = self.scope = {}
        while definition := cursor.match(_DEFINITION):
            is_root, label = definition.groups()
            if label in scope:
                raise cursor.error(f"%{label} is defined twice in %{name}", definition.start(2))
            if is_root and root:
                raise cursor.error(f"expected one ROOT, but %{root.name} is already marked so", definition.start())
            last = scope[label] = self.read_instruction(label, self.shapes.read_if_present(), definition.start(2))
            if is_root:
                root = last
        if not scope or not is_over():
            raise cursor.expected("an instruction ('name = shape opcode(operands)')" + ", or '}'" * bool(scope))
        computation.root = root or last
        computation.parameters.sort(key=lambda parameter: parameter.attributes["number"])
        for number, parameter in enumerate(computation.parameters):
            if parameter.attributes["number"] != number:
                raise cursor.error(f"expected %{name} to have parameter({number}) once, as numbers run from 0", start)
        return computation

    def read_instruction(self, name: str, shape: Shape | None, start: int, depth: int = 0) -> Instruction:
        cursor = self.cursor
        found = cursor.need(_OPCODE, "an opcode and '('" if shape else "a shape, such as f32[2,3]")
        if found[1] not in OPS:
            raise cursor.error(f"expected an opcode, found {found[1][:40]!r}{_suggest(found[1], OPS)}", found.start())
        opcode = OPS[found[1]].name
        operands: list[Instruction] = []
        attributes: dict[str, Any] = {}
        if opcode == "parameter":
            attributes["number"] = cursor.integer()
            cursor.expect(")")
        elif opcode == "constant":
            if shape is None:
                raise cursor.error("expected the constant's shape", found.start())
            opcode, operands, attributes = self.read_constant(name, shape)
            cursor.expect(")")
        else:
            operands = self.read_operands(depth)
        metadata = self.read_attributes(attributes)
        if opcode in ("compare", "topk"):
            _normalise(attributes)
        try:
            if shape is None:
                shape = infer_shape(opcode, [operand.shape for operand in operands], attributes)
                self.shapes.check_inferred(shape, start)
            instruction = Instruction(opcode, shape, operands, attributes, metadata, name)
            verify_instruction(instruction)
        except VerifyError as error:
            message = str(error) if shape else f"{opcode} %{name}: {error}"
            raise cursor.error(message, start, VerifyError) from None
        if opcode == "parameter":
            self.computation.parameters.append(instruction)
        return self.computation.add(instruction)

    def read_constant(self, name: str, shape: Shape) -> tuple[str, list[Instruction], dict[str, Any]]:
        """The opcode, operands and attributes of a constant. Our literals are arrays, so a tuple is taken apart."""
        cursor = self.cursor
        if cursor.match(_ELIDED):
            return "elided-constant", [], {"stands_for": name}  # which keeps two of them from being merged
        if not shape.is_tuple:
            return "constant", [], {"literal": read_literal(cursor, shape)}
        cursor.expect("(")
        elements = []
        for number, element in enumerate(shape.elements):
            opcode, operands, attributes = self.read_constant(f"{name}.{number}", element)
            elements.append(self.computation.add(Instruction(opcode, element, operands, attributes, name=name)))
            cursor.take(",")
        cursor.expect(")")
        return "tuple", elements, {}

    def read_operands(self, depth: int) -> list[Instruction]:
        cursor, scope = self.cursor, self.scope
        if plain := cursor.match(_PLAIN_OPERANDS):
            try:
                return [scope[name] for name in plain[1].replace("%", "").split(", ")]
            except KeyError:
                cursor.position = plain.start()  # Read them one by one, to point at the unknown name.
        operands: list[Instruction] = []
        while not cursor.take(")"):
            if operands and not cursor.take(","):
                raise cursor.expected("',' or ')'")
            operands.append(self.read_operand(depth))
        return operands

    def read_operand(self, depth: int) -> Instruction:
        """A name, or a whole instruction written in place; either may follow a shape."""
        cursor, start = self.cursor, self.cursor.position
        shape = self.shapes.read_if_present()
        if nested := _OPCODE.match(cursor.text, cursor.position):
            if depth >= limits.NESTING:
                raise cursor.error(f"instructions nest deeper than the limit of {limits.NESTING}", kind=LimitError)
            return self.read_instruction(nested[1], shape, start, depth + 1)
        name = cursor.name("an operand")
        operand = self.defined(name, self.scope, "an instruction", start)
        if shape is not None and not shape.compatible(operand.shape):
            raise cursor.error(f"the operand %{name} is {operand.shape}, not {shape}", start, VerifyError)
        return operand

    def read_attributes(self, attributes: dict[str, Any]) -> Metadata:
        cursor, metadata = self.cursor, NO_METADATA
        while found := cursor.match(KEY):
            key = found[1]
            if key == "metadata":
                metadata = self.metadata.read()
            elif key in attributes:
                raise cursor.error(f"the attribute {key} is given twice", found.start(1))
            elif key in CALLEE_KEYS:
                attributes[key] = self.read_callee()
            elif key in CALLEE_LIST_KEYS:
                attributes[key] = cursor.items("{", "}", self.read_callee)
            elif key == "control-predecessors":
                read_verbatim(cursor)  # They order writes to buffers, which we assign afresh.
            elif key in SYNTAX:
                attributes[key] = SYNTAX[key].read(cursor)
            elif hint := _misspelling(key):
                raise cursor.error(f"expected an attribute, found {key!r}{hint}", found.start(1))
            else:
                attributes[key] = read_verbatim(cursor)
        return metadata

    def read_callee(self) -> Computation:
        start = self.cursor.position
        return self.defined(self.cursor.name("a computation's name"), self.computations, "a computation", start)

    def defined(self, name: str, table: dict[str, T], what: str, position: int) -> T:
        if name not in table:
            raise self.cursor.error(f"expected {what} defined above, found {name[:100]!r}", position)
        return table[name]


def _normalise(attributes: dict[str, Any]) -> None:
    """Settle what releases of XLA spell differently on a compare or a topk, and drop what is only the default."""
    if attributes.get("is_stable"):
        del attributes["is_stable"]
    if attributes.pop("type", None) == "TOTALORDER":
        attributes["order"] = "TOTAL"
    elif attributes.get("order") == "PARTIAL":
        del attributes["order"]


@lru_cache(maxsize=256)
def _misspelling(key: str) -> str:
    """We carry attributes that we do not know, but a slip such as `is_stabel` must not change a result in silence."""
    return _suggest(key, [*SYNTAX, *sorted(CALLEE_KEYS)], likeness=0.85)


def _suggest(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    close = difflib.get_close_matches(word[:40].lower(), list(known), 1, likeness)
    return f" (did you mean {close[0]}?)" if close else ""
