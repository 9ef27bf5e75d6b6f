"""The gradient of a scan recomputes cheap values, instead of keeping them from every trip of the forward loop.

JAX stacks all that the backward loop needs: several arrays for one activation, and the weights of each attention.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo.builder import Builder
from hlo.ir import Instruction, Module, has_side_effect, post_order
from hlo.kernel.lower.arithmetic import DISCONTINUOUS
from hlo.kernel.lower.products import contracted_dims
from hlo.kernel.lower.reductions import simple_combiner
from hlo.kernel.lower.views import STATIC_VIEWS
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.attention.region import MOVES
from hlo.passes.fusion.outline import round_alike
from hlo.passes.loops.stacks import filled_stacks
from hlo.passes.loops.state import Loop, Slot, as_loop, loops
from hlo.passes.options import Options

_SMALLEST_ROW = 1 << 20  # bytes; a loop over smaller ones waits for its launches and not for memory
_MOST_KEPT = 0.6  # of its bytes, in new stacks: a 16-bit array and a statistic of each row, say, for one in f32
_MOST_OPS = 80  # for each element
_DEEPEST_DOT = 256
_LEAST_GROWTH = 4  # of a product that is recomputed, against its operands


class _Stack(NamedTuple):
    """An array of which every trip fills one row."""

    whole: Instruction  # after the loop
    views: list[Instruction]  # the value that is kept, then the reshapes and transposes that make it a row


def recompute_stacks(module: Module, options: Options) -> bool:
    """Ensures that no later loop reads a large stacked value that follows cheaply from others, or from far less."""
    if options.strict or not options.target.favours_recomputation:
        return False
    changed = False
    for forward in loops(module):
        stacks = _stacks(forward)
        users = (user for stack in stacks.values() if _is_large(stack) for user in stack.whole.users)
        later = (loop for user in users if user.opcode == "tuple" for loop in user.users if loop.opcode == "while")
        readers = (as_loop(forward.parent, loop) for loop in later if not has_side_effect(loop))
        if backward := next(filter(None, readers), None):
            changed |= _Recomputer(forward, backward, stacks).run(options)
    return changed


def _is_large(stack: _Stack) -> bool:
    return stack.views[0].shape.nbytes >= _SMALLEST_ROW


def _stacks(loop: Loop) -> dict[Slot, _Stack]:
    """Those that are read after the loop, and that each trip writes at the same position."""
    updates = {slot: update for slot, update in filled_stacks(loop).items() if len(slot.results) == 1}
    first = next(iter(updates.values()), None)
    return {
        slot: _Stack(slot.results[0], post_order(update.operands[1:2], lambda op: op.operands * (op.opcode in MOVES)))
        for slot, update in updates.items()
        if first and update.operands[2] is first.operands[2] and not loop.escapes
    }


class _Recomputer:
    def __init__(self, forward: Loop, backward: Loop, stacks: dict[Slot, _Stack]) -> None:
        self.forward, self.backward, self.stacks = forward, backward, stacks
        self.kept: dict[Instruction, _Stack] = {}
        self.copies: dict[Instruction, dict[Instruction, Instruction]] = {}  # by the position that they are read at

    def run(self, options: Options) -> bool:
        order = {op: number for number, op in enumerate(self.forward.body.post_order())}
        dropped = []
        for slot, stack in sorted(self.stacks.items(), key=lambda item: order[item[1].views[0]]):
            rows = self._rows_read(stack) if _is_large(stack) else None
            leaves = self._leaves(stack.views[0], rows) if rows else None
            if rows and leaves is not None and options.allows("recompute", stack.views[0]):
                for leaf in sorted(leaves, key=order.__getitem__):
                    self._keep(leaf, slot)
                for row in rows:
                    self.backward.replace_inside(self.backward.body, row, self._copy(stack.views[-1], row.operands[1]))
                dropped.append(slot)
            else:
                self.kept.setdefault(stack.views[0], stack)
        if dropped:
            wholes = {self.stacks[slot].whole for slot in dropped}
            self.backward.slots = [slot for slot in self.backward.slots if slot.initial not in wholes]
            self.forward.slots = [slot for slot in self.forward.slots if slot not in dropped]
            self.backward.commit()
            self.forward.commit()
        return bool(dropped)

    def _rows_read(self, stack: _Stack) -> list[Instruction] | None:
        """The backward loop's slices of the stack, if nothing else uses it."""
        backward, start = self.backward, self.backward.instruction.operands[0]
        slots = [slot for slot in backward.slots if slot.initial is stack.whole]
        is_private = list(stack.whole.users) == [start] and len(start.users) == 1 and not backward.escapes
        if not is_private or not all(slot.is_invariant and not slot.results for slot in slots):
            return None
        readers = {reader for slot in slots for reader in slot.readers}
        rows = [op for op in backward.body.post_order() if op is not backward.body.root and readers & {*op.operands}]
        are_in_body = all(reader in backward.body.instructions for reader in readers)
        is_handed_on = any(slot.next in readers for slot in backward.slots)
        are_rows = all(row.opcode == "dynamic-slice" and row.dims == stack.views[-1].dims for row in rows)
        return rows if are_rows and are_in_body and not is_handed_on else None

    def _is_at_hand(self, op: Instruction) -> bool:
        slot = self.forward.slot_of.get(op)
        return op in self.kept or (slot is not None and slot.is_invariant)

    def _leaves(self, value: Instruction, rows: list[Instruction]) -> frozenset[Instruction] | None:
        """The fewest bytes that must be stacked as well for `value` to be recomputed, if that pays."""
        takes_dots = not _are_compared(rows)  # a recomputed product may differ in its last bit

        def sources(op: Instruction) -> tuple[Instruction, ...]:
            return op.operands if not self._is_at_hand(op) and _is_cheap(op, takes_dots) else ()

        needs: dict[Instruction, frozenset[Instruction]] = {}
        for op in post_order([value], sources):
            needs[op] = frozenset[Instruction]().union(*(needs[source] for source in sources(op)))
            # Attention is fused again only if it has its own maximum.
            is_dearer = _bytes(needs[op]) > op.shape.nbytes and op.opcode != "reduce"
            if not self._is_at_hand(op) and (is_dearer or not _is_cheap(op, takes_dots)):
                needs[op] = frozenset([op])
        members = post_order([value], lambda op: () if op in needs[value] else sources(op))
        ops = sum(OPS[op.opcode].flops * op.shape.size for op in members if sources(op) and op not in needs[value])
        pays = _bytes(needs[value]) <= _MOST_KEPT * value.shape.nbytes and ops <= _MOST_OPS * value.shape.size
        return needs[value] if pays else None

    def _keep(self, value: Instruction, like: Slot) -> None:
        assert like.next
        forward, position = self.forward, like.next.operands[2]
        build = Builder(forward.body, value.metadata)
        slot = Slot(forward.outside.splat(0, value.dtype, (like.initial.dims[0], *value.dims)), None)
        row, starts = build.reshape(value, (1, *value.dims)), [build.constant(0, position.dtype)] * value.shape.rank
        slot.next = build.op("dynamic-update-slice", forward.read(slot, forward.body), row, position, *starts)
        self.kept[value] = _Stack(forward.add(slot), [value, row])

    def _copy(self, value: Instruction, position: Instruction) -> Instruction:
        """What `value` was on the trip that wrote this position, in the backward loop."""
        backward, copies = self.backward, self.copies.setdefault(position, {})
        for op in post_order([value], lambda op: () if op in copies or self._is_at_hand(op) else op.operands):
            if op in copies:
                continue
            if op in self.kept:
                copies[op] = self._read(self.kept[op], position)
            elif op in self.forward.slot_of:
                copies[op] = backward.carry(self.forward.slot_of[op].initial, backward.body)
            else:
                copies[op] = backward.body.add(op.clone(copies[operand] for operand in op.operands))
                round_alike(op, op, copies[op])
        return copies[value]

    def _read(self, stack: _Stack, position: Instruction) -> Instruction:
        build, row = Builder(self.backward.body, stack.views[0].metadata), stack.views[-1]
        starts = [build.constant(0, position.dtype)] * (row.shape.rank - 1)
        whole = self.backward.carry(stack.whole, self.backward.body)
        value = build.op("dynamic-slice", whole, position, *starts, dynamic_slice_sizes=row.dims)
        for view in reversed(stack.views[1:]):
            order = view.attributes.get("dimensions", ())
            value = build.reshape(build.transpose(value, map(order.index, range(len(order)))), view.operands[0].dims)
        return value


def _bytes(values: frozenset[Instruction]) -> int:
    return sum(value.shape.nbytes for value in values)


def _is_cheap(op: Instruction, takes_dots: bool) -> bool:
    if op.opcode == "dot":
        grows = op.shape.size >= _LEAST_GROWTH * max(operand.shape.size for operand in op.operands)
        return takes_dots and grows and math.prod(contracted_dims(op)) <= _DEEPEST_DOT
    if op.opcode == "reduce":
        is_maximum = not op.shape.is_tuple and simple_combiner(op.attributes["to_apply"]) == "maximum"
        return takes_dots and is_maximum and any(user.opcode == "subtract" for user in op.operands[0].users)
    jumps = op.opcode in DISCONTINUOUS and op.operands[0].dtype.is_float
    return op.opcode in ("constant", "iota") or (op.opcode in ELEMENTWISE | STATIC_VIEWS and not jumps)


def _are_compared(rows: list[Instruction]) -> bool:
    following = post_order(rows, lambda op: (user for user in op.users if user.opcode in ELEMENTWISE | STATIC_VIEWS))
    return any(op.opcode in DISCONTINUOUS for op in following)
