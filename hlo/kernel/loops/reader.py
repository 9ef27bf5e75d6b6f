"""Lowers the values inside a loop fusion: its state, the loops and conditionals nested in it, and small tables."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field

from hlo.dtypes import PRED, S32
from hlo.indexing import ZERO, Expr, Index, Var, address, linearize
from hlo.ir import Computation, Instruction, branches, post_order
from hlo.kernel.ir import Buffer, Constant, Guard, Indirect, Node, Refusal, Results, Store
from hlo.kernel.loops.ir import Carried, Final, Reload, Repeat
from hlo.kernel.loops.state import MAX_UNROLLED, Induction, following, reads_slot, result_slots, updates_in_memory
from hlo.kernel.loops.unrolling import Batch, Share, choose
from hlo.kernel.lower.graph import Graph, tighten
from hlo.kernel.lower.kernel import RULES, Driver
from hlo.kernel.lower.region import Lowering, Region, Request, Rule, Steps
from hlo.shape import Shape, ShapeIndex

_MAX_STEPS = 20_000  # of lowering; far more than a kernel that is small enough to keep takes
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

    def close(self, graph: Graph, stores: tuple[Store, ...], within: Expr) -> Repeat:
        carried = tuple(self.initial)
        lists = carried, tuple(self.initial.values()), tuple(self.following[value] for value in carried)
        self.loop = graph.make(Repeat, PRED, self.trip, *lists, self.proceed, stores, within)
        return self.loop

    def finals(self, graph: Graph, slot: int) -> list[Node]:
        assert self.loop is not None
        return [graph.make(Final, x.dtype, self.loop, self.loop.carried.index(x)) for x in self.carried[slot]]


class _Graph(Graph):
    def __init__(self, trip: Expr) -> None:
        super().__init__()
        self._trip = trip

    def load(self, buffer: Buffer, address: Expr, guard: Guard) -> Node:
        if buffer.role != "result":
            return super().load(buffer, address, guard)
        return self.make(Reload, buffer.dtype, buffer, address, guard, self._trip)


class Reader(Driver):
    """Only the outermost loop has arrays in memory, as those are the fusion's results."""

    def __init__(
        self, fusion: Instruction, loop: Instruction, batch: Batch, counters: dict[Instruction, Induction], exact: bool
    ) -> None:
        self.batch = batch
        self.states: dict[Instruction, State] = {}  # by the loop, and by the parameters of its computations
        self.arguments: dict[Instruction, Instruction] = {}  # for the parameters of branches
        self.enclosing: dict[Instruction, State] = {}
        self.outputs = {
            slot: (Buffer("result", number, shape.dtype, shape.size), shape)
            for number, (slot, shape) in enumerate(zip(result_slots(fusion), fusion.shape.elements))
        }
        self.in_memory = {slot: chain for slot in self.outputs if (chain := updates_in_memory(loop, slot))}
        self.reloaded: dict[int, list[Index]] = {}  # what is read of each slot through memory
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
        inputs = {parameter: operand.shape for parameter, operand in zip(body.parameters, fusion.operands)}
        region = Region(members, inputs, (), fusion.shape.elements, strict=exact)
        super().__init__(Lowering(region, _Graph(self.outermost.trip.expr)), _MAX_STEPS)
        self.graph = self.lowering.graph

    def _declare(self, loop: Instruction, parent: Computation, counting: Induction | None) -> None:
        state = State(loop, Var(f"trip{len(self.states) // 3}", 0, counting.trips - 1 if counting else 1), counting)
        for key in (loop, *(callee.parameters[0] for callee in loop.callees())):
            self.states[key] = state
        if parent.parameters and parent.parameters[0] in self.states:
            self.enclosing[loop] = self.states[parent.parameters[0]]

    def rule(self, op: Instruction) -> Rule:
        if op.opcode in _PLUMBING:
            return lambda _, op, index, guard: self._element(op, (), index, guard)
        if op.opcode == "scatter":
            return self.batch.scatter
        usual = super().rule(op)
        return {"reduce": self.batch.reduce, "dot": self.batch.dot, "concatenate": _by_cases}.get(op.opcode, usual)

    def leaf(self, op: Instruction, index: Index, guard: Guard) -> Node | None:
        if op.opcode != "constant" or op.shape.size > MAX_UNROLLED:
            return super().leaf(op, index, guard)
        table = [self.graph.make(Constant, op.dtype, x.tobytes()) for x in op.attributes["literal"].value.reshape(-1)]
        return choose(self.graph, table, linearize(index, op.dims))

    def trip(self, state: State) -> Generator[Request, Node, None]:
        """Work out a loop's registers, their first and next values, and its test."""
        loop = state.instruction
        for slot, shape in enumerate(loop.shape.elements):
            is_counter = state.counting is not None and slot == state.counting.slot
            in_memory = state is self.outermost and slot in self.in_memory
            if shape.size and not (is_counter or in_memory or reads_slot(loop, following(loop, slot), slot)):
                yield from self._carry(state, slot, shape)
        for slot, share in state.shares.items():
            for carried, index in zip(state.carried[slot], share.indices()):
                state.following[carried] = yield Request(following(loop, slot), index, ())
        if state.counting is None:
            state.proceed = yield Request(loop.attributes["condition"].root, (), ())

    def _carry(self, state: State, slot: int, shape: Shape) -> Generator[Request, Node, None]:
        share = state.shares[slot] = self.batch.share(shape.dims)
        item = self.batch.item if share.batched else ZERO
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
        value = yield Request(op, index, guard)
        return value.values[path[0]] if isinstance(value, Results) else value

    def _state(self, state: State, slot: int, index: Index, guard: Guard, *, ended: bool) -> Steps:
        loop, counting = state.instruction, state.counting
        if counting is not None and slot == counting.slot:
            trips = ZERO + counting.trips if ended else state.trip.expr
            return self.graph.index_value(trips * counting.step + counting.start, loop.shape.elements[slot].dtype)
        if reads_slot(loop, following(loop, slot), slot):
            return (yield from self._element(loop.operands[0], (slot,), index, guard))
        if ended and state.loop is None:
            yield from self.trip(state)
            state.close(self.graph, (), self.enclosing[loop].trip.expr)
        position = state.shares[slot].position(index) if slot in state.shares else None
        if position is not None:
            return choose(self.graph, state.finals(self.graph, slot) if ended else state.carried[slot], position)
        if state is not self.outermost:
            raise Refusal("the items of an inner loop read one another's state")
        buffer, shape = self.outputs[slot]
        self.reloaded.setdefault(slot, []).append(index)
        return self.graph.load(buffer, address(index, shape.strides), guard)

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
