"""Scheduling: puts each computation's instructions in an order that keeps few bytes live at once."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from hlo.ir import Instruction, Module, has_side_effect, post_order
from hlo.passes.context import Context
from hlo.passes.memory.aliasing import Flow, Value, analyze
from hlo.passes.memory.ordering import predecessors
from hlo.passes.options import Options
from hlo.passes.simplify.calls import flatten_call_graph

Edges = dict[Instruction, list[Instruction]]

_FEW_READERS = 4  # waking every reader of a much-read value at each of its reads would be quadratic


def schedule(module: Module, options: Options) -> bool:
    """Ensures that `instructions` is in execution order, with each value's readers before whatever overwrites it.

    That needs copy insertion first: without it, orders that contradict each other are left unmet.
    """
    changed = flatten_call_graph(module, options) or not module.is_scheduled
    for computation in module.computations():  # those inside a kernel need only some valid order
        computation.instructions = dict.fromkeys(computation.post_order())
    for flow in analyze(module, options.context).walk():
        order = _best_order(flow, {})
        changed |= order != list(flow.computation.instructions)
        flow.computation.instructions = dict.fromkeys(order)
    module.is_scheduled = True
    return changed


def reschedule(module: Module, scratch_bytes: Mapping[Instruction, int], context: Context | None = None) -> None:
    """Lowers the peak of a scheduled module again, now that it is known what working space its kernels take."""
    for flow in analyze(module, context or Context()).walk():
        if any(map(scratch_bytes.get, flow.order)):
            flow.computation.instructions = dict.fromkeys(_best_order(flow, scratch_bytes))


def _best_order(flow: Flow, scratch_bytes: Mapping[Instruction, int]) -> list[Instruction]:
    """The program's own order is often good, and so is a depth-first one. Each may gain from freeing memory early."""
    extra = predecessors(flow)
    effects = [instruction for instruction in flow.order if has_side_effect(instruction)]
    for earlier, later in pairwise(effects):
        extra.setdefault(later, []).append(earlier)
    before = {i: list(dict.fromkeys((*i.operands, *extra.get(i, ())))) for i in flow.order}
    parameters = flow.computation.parameters
    written = post_order([*parameters, *flow.order], before.__getitem__)

    depths: dict[Instruction, int] = {}
    for instruction in written:
        depths[instruction] = (instruction in flow.defined) + max(
            map(depths.__getitem__, before[instruction]), default=0
        )
    # With the deepest operand first, a shallow one (such as a weight's cast) is made just before it is read.
    deepest_first = post_order(
        [*parameters, flow.computation.root, *flow.order], lambda i: sorted(before[i], key=lambda j: -depths[j])
    )
    usage = _Usage(flow, scratch_bytes)
    return min(written, usage.hasten(written, before), usage.hasten(deepest_first, before), key=usage.peak)


class _Usage:
    """The temporary buffers that each instruction makes and reads. A buffer is named by the start of its chain."""

    def __init__(self, flow: Flow, scratch_bytes: Mapping[Instruction, int], context: Context | None = None) -> None:
        self.scratch = {instruction: scratch_bytes.get(instruction, 0) for instruction in flow.order}
        self.made = dict.fromkeys(flow.order, 0)
        self.reads: dict[Instruction, list[Value]] = {instruction: [] for instruction in flow.order}
        self.readers: dict[Value, dict[Instruction, None]] = {}
        results = {result.origin for result in flow.results}
        for instruction, values in flow.defined.items():
            for value in values:
                origin = value.origin
                if origin not in results and origin.instruction.opcode not in ("parameter", "constant"):
                    # What nothing reads is freed by its maker.
                    self.readers.setdefault(origin, {}).update(value.readers or {instruction: None})
                    self.made[instruction] += value.nbytes if origin is value else 0
        for buffer, readers in self.readers.items():
            for reader in readers:
                self.reads[reader].append(buffer)

    def peak(self, order: list[Instruction]) -> int:
        unread = {buffer: len(readers) for buffer, readers in self.readers.items()}
        live = peak = 0
        for instruction in order:
            live += self.made[instruction]
            peak = max(peak, live + self.scratch[instruction])
            for buffer in self.reads[instruction]:
                unread[buffer] -= 1
                if not unread[buffer]:
                    live -= buffer.nbytes
        return peak

    def hasten(self, order: list[Instruction], before: Edges) -> list[Instruction]:
        """`order`, but an instruction runs as soon as it can if it makes no more than its share of what it reads.

        Sharing a buffer among its remaining readers lets a group of them run early when none frees it alone. Of those
        that can run at once, one that needs working space and leaves nothing behind goes first.
        """
        after: Edges = {instruction: [] for instruction in order}
        for instruction in sorted(order, key=lambda i: 0 if self.made[i] else -self.scratch[i]):
            for earlier in before[instruction]:
                after[earlier].append(instruction)
        waiting = {instruction: len(before[instruction]) for instruction in order}
        unread = {buffer: dict(readers) for buffer, readers in self.readers.items()}
        done: dict[Instruction, None] = {}
        for due in order:
            candidates = [due]
            while candidates:
                instruction = candidates.pop()
                if instruction in done or waiting[instruction]:
                    continue
                reads = self.reads[instruction]
                if instruction is not due and self.made[instruction] > sum(b.nbytes / len(unread[b]) for b in reads):
                    continue
                done[instruction] = None
                for later in reversed(after[instruction]):
                    waiting[later] -= 1
                    if not waiting[later]:
                        candidates.append(later)
                for buffer in reads:
                    del unread[buffer][instruction]
                    if len(unread[buffer]) <= _FEW_READERS:
                        candidates.extend(unread[buffer])
        return list(done)
