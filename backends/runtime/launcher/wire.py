"""The bytes in which a program is handed to the native launcher. They are never stored, so they have no version."""

import struct
from collections.abc import Callable, Collection
from typing import TypeVar

from hlo.backends.runtime.program import Place, Program

T = TypeVar("T")


class Slots:
    """Numbers a run's buffers: the caller's parameters, results and arena, and then the launcher's own."""

    def __init__(self, program: Program) -> None:
        self._first_result = len(program.parameter_bytes)
        self._aliases = dict(program.aliases)
        self.arena = self._first_result + len(program.result_bytes)
        self.constants = self.arena + 1
        self.counters = self.arena + 2

    def of(self, place: Place) -> int:
        """A donated parameter has its result's number, so different numbers are never the same written memory."""
        match place.space:
            case "parameter" if place.number not in self._aliases:
                return place.number
            case "parameter":
                return self._first_result + self._aliases[place.number]
            case "result":
                return self._first_result + place.number
            case "arena":
                return self.arena
            case "constants":
                return self.constants


class Writer:
    """The other half of `Reader` in program.h. It starts with what both launchers read first."""

    def __init__(self, program: Program) -> None:
        self.slots = Slots(program)
        self._parts: list[bytes] = []
        self.word(self.slots.arena + 1)
        self.blob(program.constants)

    def word(self, *values: int) -> None:
        self._parts.append(struct.pack(f"={len(values)}q", *values))

    def words(self, values: Collection[int]) -> None:
        self.word(len(values), *values)

    def blob(self, data: bytes) -> None:
        self.word(len(data))
        self._parts.append(data)

    def place(self, place: Place) -> None:
        self.word(self.slots.of(place), place.offset)

    def each(self, items: Collection[T], write: Callable[[T], None]) -> None:
        self.word(len(items))
        for item in items:
            write(item)

    def finish(self) -> bytes:
        return b"".join(self._parts)
