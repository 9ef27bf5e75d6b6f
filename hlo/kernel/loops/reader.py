"""Lowers the values inside a loop fusion: its state, the loops and conditionals nested in it, and small tables."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from hlo.dtypes import PRED, S32
from hlo.indexing import ZERO, Expr, Index, Var, address, linearize
from hlo.ir import Computation, Instruction, branches, post_order
from hlo.kernel.ir import Buffer, Constant, Guard, Indirect, Node, Refusal, Results, Store
from hlo.kernel.loops.changes import Change, Changes
from hlo.kernel.loops.ir import Carried, Final, Reload, Repeat
from hlo.kernel.loops.matrices import Matrices
from hlo.kernel.loops.state import MAX_UNROLLED, Induction, following, reads_slot, result_slots
from hlo.kernel.loops.stores import Array, lower_change, reshaped
from hlo.kernel.loops.unrolling import Batch, Share, choose
from hlo.kernel.lower.graph import Graph, tighten
from hlo.kernel.lower.kernel import RULES, Driver
from hlo.kernel.lower.region import Lowering, Region, Request, Rule, Steps
from hlo.routines import is_routine
from hlo.shape import Shape, ShapeIndex

_MAX_STEPS = 20_000  # of lowering; far more than a kernel that is small enough to keep takes
_MAX_NODES_MADE = 20_000  # likewise; one step of a product makes a node for each term
_PLUMBING = frozenset({"get-tuple-element", "parameter", "opt-barrier", "conditional"})


@dataclass(eq=False)
class State:
    """One loop as it is lowered. A slot that is in none of these is invariant."""

    instruction: Instruction
    trip: Var
    counting: Induction | None
    shares: dict[int, Share] = field(default_factory=dict)  # of the slots that are in registers
    carried: dict[int, list[Node]] = field(default_factory=dict)
    initial: dict[Node, Node] = field(default_factory=dict)  # by the carried value
    following: dict[Node, Node] = field(default_factory=dict)
    proceed: Node | None = None
    loop: Repeat | None = None
    in_memory: dict[int, Array] = field(default_factory=dict)
    on_entry: list[tuple[Change, Array]] = field(default_factory=list)  # see `Repeat` for these four
    at_end: list[tuple[Change, Array]] = field(default_factory=list)
    writers: list[State] = field(default_factory=list)
    after: list[State] = field(default_factory=list)

    def close(self, graph: Graph, stores: Sequence[Store], within: Expr, on_entry: Sequence[Store] = ()) -> Repeat:
        carried = tuple(self.initial)
        lists = carried, tuple(self.initial.values()), tuple(self.following[value] for value in carried)
        others = (tuple(dict.fromkeys(state.loop for state in group)) for group in (self.writers, self.after))
        self.loop = graph.make(
            Repeat, PRED, self.trip, *lists, self.proceed, tuple(stores), within, *others, tuple(on_entry)
        )
        return self.loop

    def finals(self, graph: Graph, slot: int) -> list[Node]:
        assert self.loop is not None
        return [graph.make(Final, x.dtype, self.loop, self.loop.carried.index(x)) for x in self.carried[slot]]


class Reader(Driver):
    """Only the fusion's results can be in memory: slots of the outermost loop, which may lend them to inner loops."""

    def __init__(
        self,
        fusion: Instruction,
        loop: Instruction,
        batch: Batch,
        counters: dict[Instruction, Induction],
        in_memory: dict[int, Changes],
        exact: bool,
    ) -> None:
        self.batch = batch
        self.states: dict[Instruction, State] = {}  # by the loop, and by the parameters of its computations
        self.arguments: dict[Instruction, Instruction] = {}  # for the parameters of branches
        self.enclosing: dict[Instruction, State] = {}
        self.outputs = {
            slot: Array(Buffer("result", number, shape.dtype, shape.size), shape)
            for number, (slot, shape) in enumerate(zip(result_slots(fusion), fusion.shape.elements))
        }
        members: dict[Instruction, None] = {}
        body = fusion.attributes["calls"]
        for computation in reversed(post_order([body], _control_flow_in)):
            members |= computation.instructions
            for op in computation.instructions:
                if op.opcode == "while":
                    self._declare(op, computation, counters.get(op))
                elif op.opcode == "conditional":
                    self.arguments |= {c.parameters[0]: operand for c, operand in zip(branches(op), op.operands[1:])}
        self.outermost = self.states[loop]
        for slot, changes in in_memory.items():
            self._keep_in_memory(self.outermost, slot, changes, self.outputs[slot])
        inputs = {parameter: operand.shape for parameter, operand in zip(body.parameters, fusion.operands)}
        region = Region(members, inputs, (), fusion.shape.elements, strict=exact)
        super().__init__(Lowering(region), _MAX_STEPS)
        self.graph = self.lowering.graph
        self.matrices = Matrices(self.graph)

    def _declare(self, loop: Instruction, parent: Computation, counting: Induction | None) -> None:
        state = State(loop, Var(f"trip{len(self.states) // 3}", 0, counting.trips - 1 if counting else 1), counting)
        for key in (loop, *(callee.parameters[0] for callee in loop.callees())):
            self.states[key] = state
        if parent.parameters and parent.parameters[0] in self.states:
            self.enclosing[loop] = self.states[parent.parameters[0]]

    def _keep_in_memory(self, state: State, slot: int, changes: Changes, array: Array) -> None:
        """A store waits for the end of its trip, or for the next inner loop that has the array."""
        state.in_memory[slot] = array
        waiting: list[tuple[Change, Array]] = []
        previous: list[State] = []
        for change in changes:
            if not change.inner:
                waiting.append((change, array))
                continue
            if change.cases:
                raise Refusal("an inner loop updates an array that may have to keep its old value")
            inner = self.states[change.op]
            inner.on_entry += waiting
            inner.after += previous
            state.writers.append(inner)
            self._keep_in_memory(inner, change.slot, change.inner, array)
            waiting, previous = [], [inner]
        state.at_end += waiting

    def rule(self, op: Instruction) -> Rule:
        rule, tiles = self._rule(op), self.batch.tiles
        if tiles is None or op.shape.is_tuple:
            return rule
        return lambda lowering, *asked: tiles.along_first_axis(self.graph, Request(*asked)) or rule(lowering, *asked)

    def _rule(self, op: Instruction) -> Rule:
        if op.opcode in _PLUMBING:
            return lambda _, op, index, guard: self._element(op, (), index, guard)
        if op.opcode == "scatter":
            return self.batch.scatter
        if op.opcode == "dot" and self.graph.size > _MAX_NODES_MADE:
            raise Refusal("its matrix products have too many terms to write out")
        usual = super().rule(op)
        return {"reduce": self.batch.reduce, "dot": self.batch.dot, "concatenate": _by_cases}.get(op.opcode, usual)

    def leaf(self, op: Instruction, index: Index, guard: Guard) -> Node | None:
        if op.opcode != "constant" or op.shape.size > MAX_UNROLLED:
            return super().leaf(op, index, guard)
        table = [self.graph.make(Constant, op.dtype, x.tobytes()) for x in op.attributes["literal"].value.reshape(-1)]
        return choose(self.graph, table, linearize(index, op.dims))

    def trip(self, state: State) -> Generator[Request, Node, list[Store]]:
        """Work out a loop's registers, their first and next values, and its test. Returns the trip's last stores."""
        loop = state.instruction
        for slot, shape in enumerate(loop.shape.elements):
            is_counter = state.counting is not None and slot == state.counting.slot
            in_memory = slot in state.in_memory
            if shape.size and not (is_counter or in_memory or reads_slot(loop, following(loop, slot), slot)):
                yield from self._carry(state, slot, shape)
        for slot, share in state.shares.items():
            for carried, index in zip(state.carried[slot], share.indices()):
                state.following[carried] = yield Request(following(loop, slot), index, ())
        if state.counting is None:
            state.proceed = yield Request(loop.attributes["condition"].root, (), ())
        for inner in state.writers:
            yield from self._inner_loop(inner)
        return (yield from self._stores(state.at_end))

    def _stores(self, changes: list[tuple[Change, Array]]) -> Generator[Request, Node, list[Store]]:
        stores: list[Store] = []
        for change, array in changes:
            stores += yield from lower_change(self.lowering, self.batch, change, array)
        return stores

    def _inner_loop(self, state: State) -> Generator[Request, Node, None]:
        if state.loop is not None:
            return
        for earlier in state.after:
            yield from self._inner_loop(earlier)
        on_entry = yield from self._stores(state.on_entry)
        stores = yield from self.trip(state)
        state.close(self.graph, stores, self.enclosing[state.instruction].trip.expr, on_entry)

    def _carry(self, state: State, slot: int, shape: Shape) -> Generator[Request, Node, None]:
        share = state.shares[slot] = self.batch.share(shape.dims)
        item = share.tile + (self.batch.item if share.batched else ZERO)
        for index in share.indices():
            carried = self.graph.make(Carried, shape.dtype, state.trip.expr, item, len(state.initial))
            state.carried.setdefault(slot, []).append(carried)
            state.initial[carried] = yield from self._element(state.instruction.operands[0], (slot,), index, ())

    def _element(self, op: Instruction, path: ShapeIndex, index: Index, guard: Guard) -> Steps:
        """The value of the array at `path` in the result of `op`."""
        while op.opcode in ("get-tuple-element", "tuple", "opt-barrier") or op in self.arguments:
            if op.opcode == "tuple":
                op, path = op.operands[path[0]], path[1:]
            elif op.opcode == "get-tuple-element":
                op, path = op.operands[0], (op.attributes["index"], *path)
            else:
                op = self.arguments.get(op) or op.operands[0]
        if op in self.states:
            return (yield from self._state(self.states[op], path[0], index, guard, ended=op.opcode == "while"))
        if op.opcode == "conditional":
            return (yield from self._conditional(op, path, index, guard))
        if is_routine(op):
            return (yield from self.matrices.element(op, path[0], index, guard))
        value = yield Request(op, index, guard)
        return value.values[path[0]] if isinstance(value, Results) else value

    def _state(self, state: State, slot: int, index: Index, guard: Guard, *, ended: bool) -> Steps:
        loop, counting = state.instruction, state.counting
        if counting is not None and slot == counting.slot:
            trips = ZERO + counting.trips if ended else state.trip.expr
            return self.graph.index_value(trips * counting.step + counting.start, loop.shape.elements[slot].dtype)
        if reads_slot(loop, following(loop, slot), slot):
            return (yield from self._element(loop.operands[0], (slot,), index, guard))
        if ended:
            yield from self._inner_loop(state)
        position = state.shares[slot].position(index) if slot in state.shares else None
        if position is not None:
            values = state.finals(self.graph, slot) if ended else state.carried[slot]
            if tiles := self.batch.tiles:
                moves = {axis: index[dim] for dim, axis in state.shares[slot].tiled.items()}
                values = [tiles.moved(self.graph, value, moves) for value in values]
            return choose(self.graph, values, position)
        if self.batch.tiles and slot in state.shares:
            raise Refusal("its items read one another's state")
        array = self.outputs[slot] if state is self.outermost else state.in_memory.get(slot)
        if array is None:
            raise Refusal("the items of an inner loop read one another's state")
        index = reshaped(index, loop.shape.elements[slot].dims, array.shape.dims)
        array.read.append(index)
        when = (self.enclosing[loop].trip.expr, state.loop) if ended else (state.trip.expr, None)
        place = address(index, array.shape.strides)
        return self.graph.make(Reload, array.buffer.dtype, array.buffer, place, guard, *when)

    def _conditional(self, op: Instruction, path: ShapeIndex, index: Index, guard: Guard) -> Steps:
        """Every branch is computed, as items may differ in which they take."""
        selector = yield Request(op.operands[0], (), ())
        *earlier, last = branches(op)
        chosen = yield from self._element(last.root, path, index, guard)
        for number, branch in enumerate(earlier):
            taken = selector
            if selector.dtype is not PRED:
                taken = self.graph.compute("compare", PRED, selector, self.graph.constant(number, S32), direction="EQ")
            value = yield from self._element(branch.root, path, index, guard)
            chosen = self.graph.compute("select", value.dtype, taken, value, chosen)
        return chosen


def _by_cases(lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
    """A concatenation at an index from data, with each case apart: only then is it plain whose elements it reads."""
    variables = sorted({variable for expr in index for variable in expr.variables}, key=str)
    case = next((x for x in variables if isinstance(x, Indirect) and x.size <= MAX_UNROLLED), None)
    if case is None:
        return (yield from RULES[op.opcode](lowering, op, index, guard))
    values = []
    for value in range(case.low, case.high + 1):
        position, inside = (tuple(expr.substitute({case: ZERO + value}) for expr in part) for part in (index, guard))
        values.append((yield Request(op, position, tighten(inside))))
    return choose(lowering.graph, values, case.expr - case.low)


def _control_flow_in(computation: Computation) -> list[Computation]:
    return [
        callee for op in computation.instructions if op.opcode in ("while", "conditional") for callee in op.callees()
    ]
