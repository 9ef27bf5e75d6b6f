"""Turns a loop fusion into a loop kernel: its stores, and whether its items are independent."""

from __future__ import annotations

from contextlib import suppress

from hlo.alignment import aligned
from hlo.indexing import ZERO, Expr, Var, address, delinearize, linearize
from hlo.ir import Instruction
from hlo.kernel.ir import AxisOp, Buffer, Compute, Dot, Kernel, Load, Node, Reduce, Refusal, Store, reachable
from hlo.kernel.loops import sums
from hlo.kernel.loops.ir import Carried, Final, LoopKernel, Reload, Repeat, check_reloads, statements
from hlo.kernel.loops.reader import Reader, State
from hlo.kernel.loops.state import Induction, loop_in, result_slots, updates_in_memory
from hlo.kernel.loops.stores import Array, reshaped
from hlo.kernel.loops.unrolling import Batch, Share
from hlo.kernel.lower.graph import Graph
from hlo.kernel.lower.reductions import fold

_MOST_TILED_PARTS = 16 << 20  # bytes


def lower_loop(
    fusion: Instruction,
    batch: tuple[int, ...],
    counters: dict[Instruction, Induction],
    *,
    strict: bool,
    exact: bool,
    prefer_registers: bool = False,
    tiled: bool = False,
) -> LoopKernel:
    """The kernel whose items are the `batch` dimensions. `counters` has those of its loops that are counted.

    With `exact`, every op rounds as it does under strict numerics. With `strict`, sums over the items stay in the loop.
    With `prefer_registers`, an array that is updated in part stays in memory only if registers cannot hold it.
    With `tiled`, an item's wide dimensions get axes, and the items must be independent.
    """
    loop, items = loop_in(fusion), Batch.of(batch, tiled=tiled)
    in_memory = {slot: changes for slot in result_slots(fusion) if (changes := updates_in_memory(loop, slot))}
    if prefer_registers:
        large = {slot: x for slot, x in in_memory.items() if not items.owns_little_of(loop.shape.elements[slot].dims)}
        if large.keys() == in_memory.keys():
            raise Refusal("its state is too large for registers")
        in_memory = large
    return _Builder(Reader(fusion, loop, items, counters, in_memory, exact), strict).kernel()


class _Builder:
    def __init__(self, reader: Reader, strict: bool) -> None:
        self.reader, self.graph, self.state, self.strict = reader, reader.graph, reader.outermost, strict
        self.items = reader.batch.axis
        self.stores: list[Store] = []  # those that end each trip
        self.sums: list[Kernel] = []
        self.scratch_bytes = 0

    def kernel(self) -> LoopKernel:
        reader, state = self.reader, self.state
        self.stores = reader.run(reader.trip(state))
        before = self._mirror_shared_registers()
        summed = self._defer_sums()
        loop = state.close(self.graph, self.stores, ZERO)
        after = [store for slot in reader.outputs for store in self._final_stores(slot, is_summed=slot in summed)]
        nodes = reachable([*before, loop, *after])
        tiled = reader.batch.tiles.axes if reader.batch.tiles else {}
        for node in nodes:
            is_sum = isinstance(node, Reduce | Dot) and (node.axis == self.items or node.axis in tiled)
            if isinstance(node, AxisOp) and not (is_sum or isinstance(node, Repeat)):
                raise Refusal("its body has a sort, a scan, a convolution or a large window")
        used = frozenset[Var]().union(*(node.axes for node in nodes), (x.axis for x in nodes if isinstance(x, AxisOp)))
        arrays = reader.outputs
        kernel = LoopKernel(
            self.items,
            tuple(before),
            loop,
            tuple(after),
            cooperates=self.items is not None and not self._is_independent(nodes),
            sums=tuple(self.sums),
            scratch_bytes=self.scratch_bytes,
            overwritten=frozenset(arrays[slot].buffer.number for slot in state.in_memory if self._covers(slot)),
            tiled=tuple(axis for axis in tiled if axis in used),
        )
        if kernel.tiled and kernel.cooperates:
            raise Refusal("its items are not independent")
        if any(isinstance(node, Reload) and node.axes & kernel.looped for node in nodes):
            raise Refusal("it sums along a long array that it also writes")
        if loop.writers:
            check_reloads(statements(kernel), {})
        return kernel

    def _mirror_shared_registers(self) -> list[Store]:
        """Keep in memory too the registers that other items read. Returns the stores of their first values."""
        state, first = self.state, []
        for slot, share in state.shares.items():
            if (array := self.reader.outputs.get(slot)) and array.read:
                first += self._store(slot, [state.initial[value] for value in state.carried[slot]])
                mirrors = self._store(slot, [state.following[value] for value in state.carried[slot]])
                array.written |= dict(zip(mirrors, share.indices()))
                self.stores += mirrors
        return first

    def _final_stores(self, slot: int, *, is_summed: bool) -> list[Store]:
        state, array = self.state, self.reader.outputs[slot]
        if slot in state.shares:
            finals = state.finals(self.graph, slot)
            return self._store_parts(finals, array, state.shares[slot]) if is_summed else self._store(slot, finals)
        if state.counting is None or slot != state.counting.slot:
            return []
        end = state.counting.start + state.counting.trips * state.counting.step
        return [array.store(self.graph, (), self.graph.constant(end, array.buffer.dtype))]

    def _store(self, slot: int, values: list[Node]) -> list[Store]:
        array = self.reader.outputs[slot]
        return [array.store(self.graph, at, x) for at, x in zip(self.state.shares[slot].indices(), values)]

    def _defer_sums(self) -> list[int]:
        """Give each item its own part of the slots that only add up sums over the items, and return those slots."""
        state, items = self.state, self.items
        reducing = sums.reading(state.following.values(), (), items)
        slots = [
            slot
            for slot, share in state.shares.items()
            if not share.batched and any(state.following[value] in reducing for value in state.carried[slot])
        ]
        totals = [value for slot in slots for value in state.carried[slot]]
        others = [x for value, x in state.following.items() if value not in totals]
        others += filter(None, [*self.stores, *(inner.loop for inner in state.writers), state.proceed])
        if not slots or items is None or self.strict or not set(totals).isdisjoint(reachable(others)):
            return []
        tiles = [state.shares[slot].tile for slot in slots for _ in state.carried[slot]]
        with suppress(Refusal):
            own: dict[Node, Node] = {
                value: self.graph.make(
                    Carried, value.dtype, state.trip.expr, items.expr + tile, len(state.initial) + number
                )
                for number, (value, tile) in enumerate(zip(totals, tiles))
            }
            for value, part in zip(totals, sums.parts(self.graph, [state.following[x] for x in totals], own, items)):
                state.initial[own[value]] = sums.first_item_only(self.graph, state.initial.pop(value), items)
                state.following[own[value]] = part
            state.carried |= {slot: [own[value] for value in state.carried[slot]] for slot in slots}
            return slots
        return []

    def _store_parts(self, parts: list[Node], array: Array, share: Share) -> list[Store]:
        """Put each item's parts of a sum in scratch, and add a kernel that totals them."""
        assert self.items is not None
        item, count, result, shape = self.items.expr, self.items.size, array.buffer, array.shape
        scratch = Buffer("scratch", self.scratch_bytes, result.dtype, count * shape.size)
        self.scratch_bytes += aligned(scratch.size * result.dtype.itemsize)
        if share.tiled and self.scratch_bytes > _MOST_TILED_PARTS:
            raise Refusal("the items' parts of a sum would take too much memory")

        def part(element: Expr) -> Expr:
            return item * shape.size + element if share.tiled else element * count + item

        graph, element = Graph(), Var("element", 0, shape.size - 1)
        total = fold(graph, "add", graph.load(scratch, part(element.expr), ()), [self.items])
        place = address(delinearize(element.expr, shape.dims), shape.strides)
        store = graph.make(Store, total.dtype, result, place, (), total, None)
        self.sums.append(Kernel.over([element, self.items], [store]))
        places = (part(linearize(index, share.dims)) for index in share.indices())
        return [self.graph.make(Store, x.dtype, scratch, at, (), x, None) for at, x in zip(places, parts)]

    def _covers(self, slot: int) -> bool:
        """Whether the trips write every element of an array that none of them reads."""
        array, state = self.reader.outputs[slot], self.state
        change, *others = updates_in_memory(state.instruction, slot)
        op = change.op
        if state.counting is None or array.read or others or change.cases or op.opcode != "dynamic-update-slice":
            return False
        whole, part, trip = op.dims, op.operands[1].dims, state.trip
        partial = [dim for dim in range(len(whole)) if whole[dim] != part[dim]]
        if len(partial) != 1 or part[partial[0]] != 1 or whole[partial[0]] != trip.size:
            return False
        row = reshaped(next(iter(array.written.values())), array.shape.dims, whole)[partial[0]]
        return row in (trip.expr, trip.high - trip.expr)

    def _is_independent(self, nodes: list[Node]) -> bool:
        """Whether CTAs can each run some of the items, never seeing the others."""
        states = dict.fromkeys(self.reader.states.values())
        tests: dict[Node | None, Node | None] = {
            state.loop: state.proceed for state in states if self._waits_for_all(state, nodes)
        }
        # The reductions over the items, and what is computed from those.
        across: set[Node] = {node for node in nodes if isinstance(node, Reduce) and node.axis == self.items}
        for node in nodes:
            if found := [x for x in node.inputs if x in across]:
                if isinstance(node, Compute) and node.opcode == "and":
                    across.add(node)
                elif found != [tests.get(node)]:
                    return False
        return all(self._is_private(array, nodes) for array in self.reader.outputs.values() if array.written)

    def _is_private(self, array: Array, nodes: list[Node]) -> bool:
        """Whether each item keeps to its own elements of an array, or all items write the same and none reads."""
        if all(self.items not in store.axes for store in array.written):
            return not any(isinstance(node, Load) and node.buffer == array.buffer for node in nodes)
        written, batch = list(array.written.values()), self.reader.batch
        batched = {dim: expr for dim, expr in enumerate(written[0]) if self.items in expr.variables}
        is_whole = [(array.shape.dims[dim], expr) for dim, expr in batched.items()] == list(
            zip(batch.dims, delinearize(batch.item, batch.dims))
        )
        return is_whole and all(index[dim] == x for index in [*written, *array.read] for dim, x in batched.items())

    def _waits_for_all(self, state: State, nodes: list[Node]) -> bool:
        """Whether it runs while any item wants to, and leaves the others as they are: `vmap` of a `while_loop`.

        It may also stop at a limit on trips. Their count differs between CTAs, so nothing may read it afterwards.
        """
        loop = state.loop
        if state.proceed is None or loop is None or loop.writers:
            return False
        tests = [x for x in _conjuncts(state.proceed) if isinstance(x, Reduce) and x.axis == self.items]
        if len(tests) != 1 or tests[0].combiner != "or":
            return False
        (wants,) = tests[0].operands
        moving = {old for old, new in zip(loop.carried, loop.following) if not _is_kept_unless(wants, old, new)}
        kept = (loop.carried[x.number] for x in nodes if isinstance(x, Final) and x.loop is loop)
        conditions = {store: x for array in self.reader.outputs.values() for store, x in array.conditions.items()}
        is_idle = all(wants in conditions.get(store, ()) for store in loop.stores)
        return is_idle and moving.isdisjoint([*kept, *reachable([wants])])


def _conjuncts(node: Node) -> list[Node]:
    is_and = isinstance(node, Compute) and node.opcode == "and"
    return [x for operand in node.inputs for x in _conjuncts(operand)] if is_and else [node]


def _is_kept_unless(wants: Node, old: Node, new: Node) -> bool:
    is_chosen = isinstance(new, Compute) and new.opcode == "select" and new.operands[::2] == (wants, old)
    return new is old or is_chosen or (old is wants and old in _conjuncts(new))
