"""Reads and prints `metadata={...}`, and the tables of Python stack frames that it refers to."""

import re
from collections.abc import Hashable
from typing import TypeVar

from hlo import limits
from hlo.ir import Frame, Metadata
from hlo.text.cursor import INTEGER, NAME, STRING, Cursor, quote, token, unquote

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)

_TABLE_NAME = "(FileNames|FunctionNames|FileLocations|StackFrames)"
_TABLE = token(rf"{_TABLE_NAME}\b")
_ROW = token(f"({INTEGER})")
_RECORD = token(rf'\{{((?:[^"{{}}]++|{STRING}|\{{(?:[^"{{}}]++|{STRING})*+\}})*+)\}}')
_FIELD = re.compile(rf"({NAME})(?:\s*+=\s*+(?:({STRING})|({INTEGER})))?|{STRING}")
_PRINTED = re.compile(rf', metadata=\{{(?:[^"{{}}]++|{STRING})*+\}}|^{_TABLE_NAME}\n(?:\d+ .*\n)*+', re.MULTILINE)


def without_locations(text: str) -> str:
    """Text as XLA prints it, less what says only where each instruction came from."""
    return _PRINTED.sub("", text)


class MetadataReader:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._stacks: dict[int, tuple[Frame, ...]] = {0: ()}
        self._known: dict[str, Metadata] = {}

    def read_tables(self) -> None:
        cursor = self._cursor
        names: dict[str, dict[int, str]] = {"FileNames": {}, "FunctionNames": {}}
        locations: dict[int, Frame] = {}
        while table := cursor.match(_TABLE):
            while row := cursor.match(_ROW):
                number, start = int(row[1]), row.start()
                if table[1] in names:
                    names[table[1]][number] = cursor.string()
                    continue
                _, fields = _fields(cursor.need(_RECORD, "a record in braces")[1])
                if table[1] == "FileLocations":
                    file = self._row(names["FileNames"], fields.get("file_name_id", 0), start)
                    function = self._row(names["FunctionNames"], fields.get("function_name_id", 0), start)
                    locations[number] = Frame(file, fields.get("line", 0), fields.get("column", 0), function)
                else:
                    frame = self._row(locations, fields.get("file_location_id", 0), start)
                    # XLA prints a parent's number plus one.
                    callers = self._row(self._stacks, max(fields.get("parent_frame_id", 0) - 1, 0), start)
                    self._stacks[number] = (frame, *callers[: limits.FRAMES - 1])

    def _row(self, table: dict[int, T], number: int, position: int) -> T:
        if number not in table:
            raise self._cursor.error(f"this row refers to row {number}, which does not come before it", position)
        return table[number]

    def read(self) -> Metadata:
        text = self._cursor.need(_RECORD, "metadata in braces")[1]
        metadata = self._known.get(text)
        if metadata is None:
            strings, numbers = _fields(text)
            # An excerpt of a dump keeps its frame numbers but not their table.
            frames = self._stacks.get(numbers.get("stack_frame_id", 0), ())
            if not frames and "source_file" in strings:
                frames = (
                    Frame(strings["source_file"], numbers.get("source_line", 0), numbers.get("source_column", 0)),
                )
            metadata = self._known[text] = Metadata(strings.get("op_name", ""), strings.get("op_type", ""), frames)
        return metadata


def _fields(text: str) -> tuple[dict[str, str], dict[str, int]]:
    strings, numbers = {}, {}
    for key, string, number in _FIELD.findall(text):
        if string:
            strings[key] = unquote(string)
        elif number:
            numbers[key] = int(number)
    return strings, numbers


class MetadataPrinter:
    """Numbers the frames of the metadata that it prints, so `tables` comes last."""

    def __init__(self) -> None:
        self._frames: dict[tuple[Frame, int], int] = {}  # by location and parent
        self._printed: dict[Metadata, str] = {}

    def print(self, metadata: Metadata) -> str:
        text = self._printed.get(metadata)
        if text is None:
            stack = 0
            for frame in reversed(metadata.frames):
                stack = _number(self._frames, (frame, stack))
            names = (("op_type", metadata.op_type), ("op_name", metadata.op_name))
            fields = [f"{key}={quote(value)}" for key, value in names if value]
            if stack:
                fields.append(f"stack_frame_id={stack}")
            text = self._printed[metadata] = f"{{{' '.join(fields)}}}"
        return text

    def tables(self) -> list[str]:
        if not self._frames:
            return []
        files: dict[str, int] = {}
        functions: dict[str, int] = {}
        locations: dict[Frame, int] = {}
        stacks = [
            f"{{file_location_id={_number(locations, frame)} parent_frame_id={parent + 1}}}"
            for frame, parent in self._frames
        ]
        places = [
            f"{{file_name_id={_number(files, file)} function_name_id={_number(functions, function)} "
            f"line={line} end_line={line} column={column} end_column={column}}}"
            for file, line, column, function in locations
        ]
        tables = {
            "FileNames": list(map(quote, files)),
            "FunctionNames": list(map(quote, functions)),
            "FileLocations": places,
            "StackFrames": stacks,
        }
        return [
            "\n".join([title, *(f"{number} {row}" for number, row in enumerate(rows, 1))])
            for title, rows in tables.items()
        ]


def _number(table: dict[Key, int], key: Key) -> int:
    return table.setdefault(key, len(table) + 1)
