"""Addresses, as buffer assignment gives them out."""

from typing import Literal, NamedTuple


class Place(NamedTuple):
    """An address at run time. Parameters and results are numbered as flat lists of arrays."""

    space: Literal["parameter", "result", "arena", "constants"]
    number: int  # which parameter or result; otherwise 0
    offset: int = 0

    def plus(self, offset: int) -> "Place":
        return Place(self.space, self.number, self.offset + offset)

    def __str__(self) -> str:
        return f"{self.space}{self.number if self.space in ('parameter', 'result') else ''}+{self.offset}"
