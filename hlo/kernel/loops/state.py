"""What the HLO of a loop fusion says about its state.

A loop fusion's body is one `while` over a flat tuple, made of parameters and splats. Its results are the elements of
the state that change, of which a scalar may be left out.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from hlo.ir import Instruction
from hlo.kernel.loops.changes import Changes, changes_of, touched, updates_among
from hlo.kernel.lower.updates import new_values

MAX_UNROLLED = 64  # elements of one array, or terms of one sum, that an item has
_MOST_IN_TILES = 1 << 14  # elements of one array, which a whole CTA holds for one item
_MAX_SELECTED = 8  # an update to one of up to this many places is a select between registers


class Induction(NamedTuple):
    """The element of the state that the condition tests. On trip n, counting from 0, it is `start + n * step`."""

    slot: int
    start: int
    step: int
    trips: int


def loop_in(fusion: Instruction) -> Instruction:
    """The `while` of a loop fusion."""
    loop: Instruction = fusion.attributes["calls"].root.operands[0].operands[0]
    return loop


def result_slots(fusion: Instruction) -> list[int]:
    return [result.attributes["index"] for result in fusion.attributes["calls"].root.operands]


def reads_slot(loop: Instruction, x: Instruction, slot: int) -> bool:
    is_element = x.opcode == "get-tuple-element" and x.attributes["index"] == slot
    return is_element and x.operands[0] is loop.attributes["body"].parameters[0]


def following(loop: Instruction, slot: int) -> Instruction:
    value: Instruction = loop.attributes["body"].root.operands[slot]
    return value


def updates_in_memory(loop: Instruction, slot: int) -> Changes:
    """The changes to an array that each trip changes only in part, if it is too large for registers or never read."""
    changes, size = changes_of(loop, slot) or (), loop.shape.elements[slot].size
    places = 1 if size > MAX_UNROLLED and _is_only_written(loop, slot) else _MAX_SELECTED
    return changes if size > places * touched(changes) else ()


def _is_only_written(loop: Instruction, slot: int) -> bool:
    """As the stacked results of a `scan` are."""
    update, (tested,) = following(loop, slot), loop.attributes["condition"].parameters
    if update.opcode != "dynamic-update-slice" or not reads_slot(loop, update.operands[0], slot):
        return False
    is_tested = any(user.attributes.get("index", slot) == slot for user in tested.users)
    return len(update.operands[0].users) == len(update.users) == 1 and not is_tested


def updated_operands(fusion: Instruction, loop: Instruction) -> dict[int, int]:
    """For each result that the loop updates in memory, the operand that it starts as. Others are wholly overwritten."""
    initial = loop.operands[0].operands
    return {
        result: initial[slot].attributes["number"]
        for result, slot in enumerate(result_slots(fusion))
        if initial[slot].opcode == "parameter" and updates_in_memory(loop, slot)
    }


def batch_candidates(loop: Instruction, *, tiled: bool) -> list[tuple[int, ...]]:
    """The dimensions that might be the items: runs of those of the largest array that a trip writes, largest first.

    With tiles that array may be a total that all items share, so the next largest is tried too.
    """
    written = []
    for slot in range(len(loop.shape.elements)):
        if not reads_slot(loop, following(loop, slot), slot):
            updates = updates_among(updates_in_memory(loop, slot))
            written += [new_values(op)[0] for op in updates] or [following(loop, slot)]
    shapes = dict.fromkeys(tuple(size for size in x.dims if size > 1) for x in written)
    found: dict[tuple[int, ...], None] = {}
    for dims in sorted(shapes, key=math.prod, reverse=True)[: 2 if tiled else 1]:
        runs = (dims[start:stop] for start, stop in itertools.combinations(range(len(dims) + 1), 2))
        most = _MOST_IN_TILES if tiled else MAX_UNROLLED
        found |= dict.fromkeys(run for run in (*runs, ()) if math.prod(dims) <= most * math.prod(run))
    return sorted(found, key=lambda run: -math.prod(run))
