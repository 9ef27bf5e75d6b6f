"""Finds the weights that a loop multiplies by so often that it pays to copy them into a better layout first.

A trip of a recurrent network gives each CTA a few columns of the weights. With the summed dimension minor those
are long runs of memory, and otherwise a short piece of every row.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlo.ir import Instruction
from hlo.passes.context import Context
from hlo.passes.layout.views import Layout
from hlo.passes.layout.walks import walk_of
from hlo.passes.loops.trip_count import trip_count
from hlo.passes.memory.sharing import in_place_pairs
from hlo.shape import row_major

_FEWEST_TRIPS = 16
_MAX_BYTES = 12 << 20  # for one loop; larger weights stream from memory at full speed in either layout


def transposed_weights(loop: Instruction, context: Context) -> Iterator[tuple[int, Layout]]:
    """Each such slot of the loop's state, with its layout."""
    body, room = loop.attributes["body"], _MAX_BYTES
    is_taken_apart = bool(loop.users) and all(user.opcode == "get-tuple-element" for user in loop.users)
    if (trip_count(loop) or 0) < _FEWEST_TRIPS or body.root.opcode != "tuple" or not is_taken_apart:
        return
    used = {user.attributes["index"] for user in loop.users}
    for slot, value in enumerate(body.root.operands):
        if slot in used or value.shape.nbytes > room or not _is_only_read_by_kernels(loop, slot):
            continue
        summed = {dim for user in value.users if user is not body.root for dim in _summed_dims(user, value, context)}
        if len(summed) == 1 and (minor := summed.pop()) != value.shape.rank - 1:
            room -= value.shape.nbytes
            yield slot, (minor, *(dim for dim in row_major(value.shape.rank) if dim != minor))


def _is_only_read_by_kernels(loop: Instruction, slot: int) -> bool:
    """Then nothing else has a say in its layout."""
    body = loop.attributes["body"]
    value = body.root.operands[slot]
    readers = [user for callee in loop.callees() for user in callee.parameters[0].users]
    if [x for x in readers if x.attributes.get("index", slot) == slot] != [value] or value.shape.rank != 2:
        return False
    return body.root.operands.count(value) == 1 and all(
        user.opcode == "fusion" and all(user.operands[n] is not value for n in in_place_pairs(user).values())
        for user in value.users
        if user is not body.root
    )


def _summed_dims(fusion: Instruction, value: Instruction, context: Context) -> Iterator[int]:
    """The dimensions of an operand that the fusion's matrix products sum over, or else its last."""
    walk = walk_of(fusion, context)
    for access in walk.accesses:
        if access.array < len(fusion.operands) and fusion.operands[access.array] is value:
            paces = enumerate(access.paces)
            yield next((dim for dim, pace in paces if pace and pace.axis in walk.summed_axes), value.shape.rank - 1)
