"""Turns a loop fusion into a loop kernel: its stores, and whether its items are independent."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress

from hlo.alignment import aligned
from hlo.indexing import ZERO, Expr, Index, Var, address, delinearize
from hlo.ir import Instruction
from hlo.kernel.ir import AxisOp, Buffer, Compute, Kernel, Load, Node, Reduce, Refusal, Store, reachable
from hlo.kernel.loops import sums
from hlo.kernel.loops.ir import Carried, LoopKernel, Repeat
from hlo.kernel.loops.reader import Reader, State
from hlo.kernel.loops.state import Induction, loop_in
from hlo.kernel.loops.unrolling import Batch
from hlo.kernel.lower import updates
from hlo.kernel.lower.graph import Graph
from hlo.kernel.lower.reductions import fold
from hlo.kernel.lower.region import Request
from hlo.kernel.lower.views import index_at
from hlo.shape import Shape


def lower_loop(
    fusion: Instruction, batch: tuple[int, ...], counters: dict[Instruction, Induction], *, strict: bool, exact: bool
) -> LoopKernel:
    """The kernel whose items are the `batch` dimensions. `counters` has those of its loops that are counted.

    With `exact`, every op rounds as it does under strict numerics. With `strict`, sums over the items stay in the loop.
    """
    loop = loop_in(fusion)
    return _Builder(Reader(fusion, loop, Batch.of(batch), counters, exact), strict).kernel()


class _Builder:
    def __init__(self, reader: Reader, strict: bool) -> None:
        self.reader, self.graph, self.state, self.strict = reader, reader.graph, reader.outermost, strict
        self.items = reader.batch.axis
        self.stores: dict[int, list[Store]] = {}  # what each trip writes, by slot
        self.sums: list[Kernel] = []
        self.scratch_bytes = 0

    def kernel(self) -> LoopKernel:
        reader, state = self.reader, self.state
        reader.run(reader.trip(state))
        for slot, chain in reader.in_memory.items():
            self.stores[slot] = reader.run(self._updates(slot, chain))
        before = self._mirror_shared_registers()
        summed = self._defer_sums()
        loop = state.close(self.graph, tuple(store for stores in self.stores.values() for store in stores), ZERO)
        after = [store for slot in reader.outputs for store in self._final_stores(slot, is_summed=slot in summed)]
        nodes = reachable([*before, loop, *after])
        for node in nodes:
            is_ours = isinstance(node, Repeat) or (isinstance(node, Reduce) and node.axis == self.items)
            if isinstance(node, AxisOp) and not is_ours:
                raise Refusal("its body has a sort, a scan, a convolution or a large window")
        return LoopKernel(
            self.items,
            tuple(before),
            loop,
            tuple(after),
            cooperates=self.items is not None and not self._is_independent(nodes),
            sums=tuple(self.sums),
            scratch_bytes=self.scratch_bytes,
            overwritten=frozenset(reader.outputs[slot][0].number for slot in reader.in_memory if self._covers(slot)),
        )

    def _mirror_shared_registers(self) -> list[Store]:
        """Keep in memory too the registers that other items read. Returns the stores of their first values."""
        state, first = self.state, []
        for slot in sorted(self.reader.reloaded.keys() & state.shares.keys()):
            first += self._store(slot, [state.initial[value] for value in state.carried[slot]])
            self.stores[slot] = self._store(slot, [state.following[value] for value in state.carried[slot]])
        return first

    def _final_stores(self, slot: int, *, is_summed: bool) -> list[Store]:
        state, (buffer, shape) = self.state, self.reader.outputs[slot]
        if slot in state.shares:
            finals = state.finals(self.graph, slot)
            return self._store_parts(finals, buffer, shape) if is_summed else self._store(slot, finals)
        if state.counting is None or slot != state.counting.slot:
            return []
        end = state.counting.start + state.counting.trips * state.counting.step
        return [self._one_store(buffer, (), shape, self.graph.constant(end, buffer.dtype))]

    def _updates(self, slot: int, chain: list[Instruction]) -> Generator[Request, Node, list[Store]]:
        stores = []
        for op in chain:
            rule = updates.scatter if op.opcode == "scatter" else updates.update_slice
            for index in self.reader.batch.share(updates.new_values(op)[0].dims).indices():
                stores += yield from rule(self.reader.lowering, op, index, [self.reader.outputs[slot]])
        return stores

    def _store(self, slot: int, values: list[Node]) -> list[Store]:
        buffer, shape = self.reader.outputs[slot]
        return [self._one_store(buffer, at, shape, x) for at, x in zip(self.state.shares[slot].indices(), values)]

    def _one_store(self, buffer: Buffer, index: Index, shape: Shape, value: Node) -> Store:
        return self.graph.make(Store, buffer.dtype, buffer, address(index, shape.strides), (), value, None)

    def _defer_sums(self) -> list[int]:
        """Give each item its own part of the slots that only add up sums over the items, and return those slots."""
        state, items = self.state, self.items
        reducing = sums.reading(state.following.values(), ())
        slots = [
            slot
            for slot, share in state.shares.items()
            if not share.batched and any(state.following[value] in reducing for value in state.carried[slot])
        ]
        totals = [value for slot in slots for value in state.carried[slot]]
        others = [x for value, x in state.following.items() if value not in totals]
        others += [store for stores in self.stores.values() for store in stores] + list(filter(None, [state.proceed]))
        if not slots or items is None or self.strict or not set(totals).isdisjoint(reachable(others)):
            return []
        with suppress(Refusal):
            own: dict[Node, Node] = {
                value: self.graph.make(Carried, value.dtype, state.trip.expr, items.expr, len(state.initial) + number)
                for number, value in enumerate(totals)
            }
            for value, part in zip(totals, sums.parts(self.graph, [state.following[x] for x in totals], own, items)):
                state.initial[own[value]] = sums.first_item_only(self.graph, state.initial.pop(value), items)
                state.following[own[value]] = part
            state.carried |= {slot: [own[value] for value in state.carried[slot]] for slot in slots}
            return slots
        return []

    def _store_parts(self, parts: list[Node], result: Buffer, shape: Shape) -> list[Store]:
        """Put each item's parts of a sum in scratch, and add a kernel that totals them."""
        assert self.items is not None
        item, count = self.items.expr, self.items.size
        scratch = Buffer("scratch", self.scratch_bytes, result.dtype, count * len(parts))
        self.scratch_bytes += aligned(scratch.size * result.dtype.itemsize)
        graph, element = Graph(), Var("element", 0, len(parts) - 1)
        total = fold(graph, "add", graph.load(scratch, element.expr * count + item, ()), [self.items])
        place = address(delinearize(element.expr, shape.dims), shape.strides)
        store = graph.make(Store, total.dtype, result, place, (), total, None)
        self.sums.append(Kernel.over([element, self.items], [store]))
        return [self.graph.make(Store, x.dtype, scratch, item + count * n, (), x, None) for n, x in enumerate(parts)]

    def _covers(self, slot: int) -> bool:
        """Whether the trips write every element of an array that none of them reads."""
        chain, stores, state = self.reader.in_memory[slot], self.stores[slot], self.state
        if (
            state.counting is None
            or slot in self.reader.reloaded
            or [op.opcode for op in chain] != ["dynamic-update-slice"]
        ):
            return False
        whole, part, trip = chain[0].dims, chain[0].operands[1].dims, state.trip
        partial = [dim for dim in range(len(whole)) if whole[dim] != part[dim]]
        if len(partial) != 1 or part[partial[0]] != 1 or whole[partial[0]] != trip.size:
            return False
        row = index_at(stores[0].address, self.reader.outputs[slot][1])[partial[0]]
        return row in (trip.expr, trip.high - trip.expr)

    def _is_independent(self, nodes: list[Node]) -> bool:
        """Whether CTAs can each run some of the items, never seeing the others."""
        loops = [state for state in dict.fromkeys(self.reader.states.values()) if _waits_for_all(state)]
        for node in nodes:
            tests = [state.proceed for state in loops if state.loop is node]
            if any(isinstance(x, Reduce) and (x not in tests or node.inputs.count(x) > 1) for x in node.inputs):
                return False
        return all(self._is_private(slot, nodes) for slot in self.stores)

    def _is_private(self, slot: int, nodes: list[Node]) -> bool:
        """Whether each item keeps to its own elements of an array, or all items write the same and none reads."""
        buffer, shape = self.reader.outputs[slot]
        written = [index_at(_at_origin(store, self.items), shape) for store in self.stores[slot]]
        if all(self.items not in store.axes for store in self.stores[slot]):
            return not any(isinstance(node, Load) and node.buffer == buffer for node in nodes)
        batched = {dim: expr for dim, expr in enumerate(written[0]) if self.items in expr.variables}
        batch = self.reader.batch
        is_whole = [(shape.dims[dim], expr) for dim, expr in batched.items()] == list(
            zip(batch.dims, delinearize(batch.item, batch.dims))
        )
        indices = [*written, *self.reader.reloaded.get(slot, ())]
        return is_whole and all(index[dim] == expr for index in indices for dim, expr in batched.items())


def _at_origin(store: Store, items: Var | None) -> Expr:
    """The address for the first trip and the first of the positions that are read from data."""
    movable = (variable for variable in store.address.variables if variable != items)
    return store.address.substitute(dict.fromkeys(movable, ZERO))


def _waits_for_all(state: State) -> bool:
    """Whether the loop runs while any item wants to, and leaves the others as they are: `vmap` of a `while_loop`."""
    test = state.proceed
    if not isinstance(test, Reduce) or test.combiner != "or" or state.loop is None or state.loop.stores:
        return False
    return all(
        new is old
        or (isinstance(new, Compute) and new.opcode == "select" and new.operands[::2] == (*test.operands, old))
        for old, new in zip(state.loop.carried, state.loop.following)
    )
