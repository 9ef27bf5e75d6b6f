"""What each pass changed."""

from collections import Counter
from typing import NamedTuple

from hlo.ir import Module
from hlo.text.printer import Printer

_SHOWN_LINES = 200  # each way, for one pass: enough to see what it does, and it keeps a model's page small
_SHOWN_COLUMNS = 500


class PassChange(NamedTuple):
    name: str
    seconds: float
    instructions: int  # afterwards
    opcodes: dict[str, int]  # how the number of each changed
    removed: list[str]
    added: list[str]
    omitted: int  # changed lines that are not listed


class PassHistory:
    """Give `record` the module after each pass."""

    def __init__(self, module: Module) -> None:
        self.changes: list[PassChange] = []
        self._lines, self._opcodes = _snapshot(module)

    def record(self, module: Module, name: str, seconds: float, changed: bool) -> None:
        lines, opcodes = _snapshot(module) if changed else (self._lines, self._opcodes)
        removed, added = list((self._lines - lines).elements()), list((lines - self._lines).elements())
        growth = {opcode: opcodes[opcode] - self._opcodes[opcode] for opcode in self._opcodes | opcodes}
        growth = dict(sorted(((o, n) for o, n in growth.items() if n), key=lambda item: -abs(item[1])))
        omitted = max(len(removed) - _SHOWN_LINES, 0) + max(len(added) - _SHOWN_LINES, 0)
        before, after = ([_shorten(line) for line in side[:_SHOWN_LINES]] for side in (removed, added))
        self.changes.append(PassChange(name, seconds, opcodes.total(), growth, before, after, omitted))
        self._lines, self._opcodes = lines, opcodes


def _shorten(line: str) -> str:
    return line if len(line) <= _SHOWN_COLUMNS else f"{line[:_SHOWN_COLUMNS]} ..."


def _snapshot(module: Module) -> tuple[Counter[str], Counter[str]]:
    computations = module.computations()
    printer = Printer(computations, None)
    lines = Counter(line for computation in reversed(computations) for line in printer.lines(computation).values())
    return lines, Counter(member.opcode for computation in computations for member in computation.instructions)
