"""Finds a loop's test already answered by a flag in its state, which is how Equinox's loops run under `vmap`.

Such a loop keeps a flag for each item, `flag = flag & wants(new)`, moves the item on with `where(flag, new, old)`, and
runs while any item `wants(state)`. If the flag starts as `wants(state)`, the two stay equal. Testing the flag makes it
plain that an item which has finished never changes, so that groups of items may stop by themselves in a loop kernel.
"""

from __future__ import annotations

from functools import cache

from hlo.dtypes import PRED
from hlo.ir import Instruction, Module, post_order
from hlo.ops.table import OPS
from hlo.passes.loops.state import Loop, Slot, loops
from hlo.passes.options import Options
from hlo.passes.simplify.match import as_broadcast, either_order
from hlo.passes.simplify.structure import attributes_key, computation_key

_MAX_TEST = 200  # instructions, which bounds the recursion

View = tuple[Instruction, tuple[int, ...]]  # an array, and which dimension of a larger one each of its own is


def reuse_flags(module: Module, options: Options) -> bool:
    """Runs before the simplifier, which would rewrite each of the three copies of the test in its own way."""
    changed = False
    for loop in loops(module):
        tests = [op for op in loop.condition.instructions if op.opcode == "reduce" and op.shape.dims == ()]
        for test in (op for op in tests if len(op.operands) == 2 and op.dtype is PRED):
            wants = _plain(test.operands[0])
            flags = (slot for slot in loop.slots if slot.initial.shape == wants.shape and _tracks(loop, slot, wants))
            flag = None if wants in loop.slot_of else next(flags, None)
            if flag and options.allows("reuse_flag", loop.instruction):
                test.set_operands([loop.read(flag, loop.condition), test.operands[1]])
                loop.commit()
                changed = True
                break
    return changed


def _tracks(loop: Loop, flag: Slot, wants: Instruction) -> bool:
    if flag.next is None or (update := _plain(flag.next)).opcode != "and":
        return False
    ops = post_order([wants], lambda op: () if op in loop.slot_of else tuple(map(_plain, op.operands)))
    read = [loop.slot_of[op] for op in ops if op in loop.slot_of and not loop.slot_of[op].is_invariant]
    fresh = {slot: new for slot in read if (new := _chosen_by(loop, flag, slot))}
    return (
        len(ops) <= _MAX_TEST
        and all(slot in fresh for slot in read)
        and _keeps_items_apart(loop, ops, wants.dims)
        and _equal(loop, wants, {}, flag.initial)
        and any(
            loop.slot_of.get(_plain(old)) is flag and _equal(loop, wants, fresh, new)
            for old, new in either_order(update)
        )
    )


def _chosen_by(loop: Loop, flag: Slot, slot: Slot) -> Instruction | None:
    """`new`, if the slot becomes `where(flag, new, old)` and its leading dimensions are the flag's."""
    if slot.next is None or (update := _plain(slot.next)).opcode != "select":
        return None
    (mask, dimensions), new, old = _source(*_whole(update.operands[0])), *map(_plain, update.operands[1:])
    is_chosen = loop.slot_of.get(mask) is flag and dimensions == _whole(mask)[1] and loop.slot_of.get(old) is slot
    return new if is_chosen else None


def _keeps_items_apart(loop: Loop, ops: list[Instruction], batch: tuple[int, ...]) -> bool:
    """Whether each item's test reads only its own part of what changes. `ops` has each op after its operands."""
    varying, rank = {op for op in ops if op in loop.slot_of and not loop.slot_of[op].is_invariant}, len(batch)
    for op in ops:
        reads = [_plain(operand) in varying for operand in op.operands]
        if not any(reads):
            continue
        varying.add(op)
        match op.opcode:
            case "broadcast" | "transpose":
                is_apart = op.attributes["dimensions"][:rank] == tuple(range(rank))
            case "reduce" | "concatenate":
                is_apart = not op.shape.is_tuple and all(dim >= rank for dim in op.attributes["dimensions"])
            case "gather":
                is_apart = (
                    not reads[0] and min([op.attributes["index_vector_dim"], *op.attributes["offset_dims"]]) >= rank
                )
            case _:
                is_apart = op.opcode in ("reshape", "slice") or OPS[op.opcode].elementwise
        if not is_apart or op.dims[:rank] != batch:
            return False
    return True


def _equal(loop: Loop, wants: Instruction, state: dict[Slot, Instruction], value: Instruction) -> bool:
    """Whether `value` is what `wants` gives for `state`, in which a missing slot has its initial value.

    `vmap` leaves out the batch until a value needs it, so the two may differ in where they broadcast.
    """

    def resolved(view: View) -> View:
        x, dimensions = _source(*view)
        slot = loop.slot_of.get(x)
        if slot and (slot.is_invariant or x in loop.condition.instructions):
            return resolved((state.get(slot, slot.initial), dimensions))
        return x, dimensions

    @cache
    def same(first: View, second: View) -> bool:
        (x, x_at), (y, y_at) = resolved(first), resolved(second)
        if x is y:
            return x_at == y_at
        if x.operands and x not in loop.condition.instructions:
            return False
        kinds = [(z.opcode, len(z.operands), attributes_key(z, computation_key)) for z in (x, y)]
        if kinds[0] != kinds[1] or x.shape.is_tuple or x.dtype is not y.dtype or x.opcode == "parameter":
            return False
        pairs = zip(x.operands, y.operands)
        if OPS[x.opcode].elementwise:
            return all(same((a, x_at[: a.shape.rank]), (b, y_at[: b.shape.rank])) for a, b in pairs)
        return (x.dims, x_at) == (y.dims, y_at) and all(
            a.shape == b.shape and same(*map(_whole, (a, b))) for a, b in pairs
        )

    return same(_whole(wants), _whole(value))


def _whole(x: Instruction) -> View:
    return x, tuple(range(x.shape.rank))


def _source(x: Instruction, dimensions: tuple[int, ...]) -> View:
    while view := as_broadcast(x := _plain(x)):
        x, dimensions = view.source, tuple(dimensions[dim] for dim in view.dimensions)
    return x, dimensions


def _plain(x: Instruction) -> Instruction:
    """Past the tuples that inlined calls leave."""
    while x.opcode == "get-tuple-element" and (whole := _plain(x.operands[0])).opcode == "tuple":
        x = whole.operands[x.attributes["index"]]
    return x
