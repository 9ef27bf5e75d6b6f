"""How a trip of a loop changes an array of its state, where that is by updates alone.

The updates may be under a conditional or a select, in an inner loop, or made through a reshape.
"""

from __future__ import annotations

from typing import NamedTuple

from hlo.ir import Instruction, branches
from hlo.kernel.lower.updates import is_unique, new_values, overwrites

_MAX_FORKS = 48  # selects and conditionals that one array passes through


class Case(NamedTuple):
    """One branch of a conditional. Of a select, case 0 is where the predicate holds."""

    fork: Instruction
    number: int


class Change(NamedTuple):
    """An update, or an inner loop that makes `inner` changes to its `slot`. It happens if all of `cases` are taken."""

    op: Instruction
    cases: tuple[Case, ...] = ()
    slot: int = 0
    inner: tuple[Change, ...] = ()


Changes = tuple[Change, ...]
_Source = tuple[Instruction, tuple[int, ...]]  # an instruction, and the path to an array in its result


def changes_of(loop: Instruction, slot: int, *, on_any_path: bool = False) -> Changes | None:
    """What one trip does to the slot, in order. None if a trip may replace the whole array.

    With `on_any_path`, a branch of a conditional that replaces it is overlooked if another does not.
    """
    body = loop.attributes["body"]
    return _Tracer((body.parameters[0], (slot,)), on_any_path).trace((body.root, (slot,)))


def updates_among(changes: Changes) -> list[Instruction]:
    """The dynamic-update-slices and scatters, those of inner loops too."""
    return [op for change in changes for op in (updates_among(change.inner) if change.inner else [change.op])]


def touched(changes: Changes) -> int:
    """The elements that the largest of the updates writes."""
    return max((new_values(op)[0].shape.size for op in updates_among(changes)), default=0)


def is_write_only(change: Change) -> bool:
    """Whether the update takes no notice of what it replaces."""
    return change.op.opcode == "dynamic-update-slice" or overwrites(change.op)


def may_collide(change: Change) -> bool:
    """Whether two elements of the update can land in one place."""
    return change.op.opcode == "scatter" and not is_unique(change.op)


class _Tracer:
    def __init__(self, origin: _Source, on_any_path: bool) -> None:
        self.on_any_path = on_any_path
        self.known: dict[_Source, Changes | None] = {origin: ()}
        self.arguments: dict[Instruction, Instruction] = {}  # for the parameters of branches
        self.forks = 0

    def trace(self, source: _Source) -> Changes | None:
        """The changes that lead from the origin to `source`."""
        later: list[Change] = []
        while (source := self._resolved(*source)) not in self.known:
            op, path = source
            if op.opcode in ("select", "conditional"):
                self.known[source] = self._fork(op, path)
            elif op.opcode in ("dynamic-update-slice", "scatter") and not path:
                later.append(Change(op))
                source = op.operands[0], ()
            elif op.opcode == "while" and len(path) == 1:
                inner = changes_of(op, path[0], on_any_path=self.on_any_path)
                if inner is None:
                    return None
                later += [Change(op, (), path[0], inner)] if inner else []
                source = op.operands[0], path
            else:
                return None
        earlier = self.known[source]
        return None if earlier is None else (*earlier, *reversed(later))

    def _resolved(self, op: Instruction, path: tuple[int, ...]) -> _Source:
        """Past all that leaves each element at its row-major position."""
        while True:
            if op.opcode == "tuple":
                op, path = op.operands[path[0]], path[1:]
            elif op.opcode == "get-tuple-element":
                op, path = op.operands[0], (op.attributes["index"], *path)
            elif op.opcode in ("reshape", "opt-barrier") or op in self.arguments:
                op = self.arguments.get(op) or op.operands[0]
            else:
                return op, path

    def _fork(self, op: Instruction, path: tuple[int, ...]) -> Changes | None:
        """What all cases have in common, and then the rest of each under its own condition."""
        self.forks += 1
        if self.forks > _MAX_FORKS:
            return None
        sides = list(op.operands[1:])
        if op.opcode == "conditional":
            self.arguments |= {branch.parameters[0]: operand for branch, operand in zip(branches(op), sides)}
            sides = [branch.root for branch in branches(op)]
        traced = {number: found for number, side in enumerate(sides) if (found := self.trace((side, path))) is not None}
        if not traced or (len(traced) < len(sides) and not (self.on_any_path and op.opcode == "conditional")):
            return None
        first, common = next(iter(traced.values())), 0
        while common < len(first) and all(side[common : common + 1] == (first[common],) for side in traced.values()):
            common += 1
        own = [
            change._replace(cases=(Case(op, number), *change.cases))
            for number, side in traced.items()
            for change in side[common:]
        ]
        # Sides that share an update after they have parted would double the list at each fork.
        return (*first[:common], *own) if len({(x.op, x.slot) for x in own}) == len(own) else None
