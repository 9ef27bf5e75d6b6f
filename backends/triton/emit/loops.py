"""Writes a loop kernel in Triton: a lane for each item, and a variable for each scalar or tile of the state."""

from __future__ import annotations

from collections.abc import Sequence

from hlo.backends.triton.emit import access
from hlo.backends.triton.emit.elementwise import literal
from hlo.backends.triton.emit.kernel import statements as write
from hlo.backends.triton.emit.reductions import dot_side
from hlo.backends.triton.emit.trips import cursor
from hlo.backends.triton.emit.writer import Cursor, Helpers, Value, Writer
from hlo.backends.triton.schedule.plan import Schedule
from hlo.dtypes import PRED
from hlo.indexing import ZERO, Expr, Var
from hlo.kernel.analysis.nest import Loop
from hlo.kernel.ir import Kernel, Load, Node, Store, reachable
from hlo.kernel.loops.ir import Carried, Final, LoopKernel, Reload, Statement, Trips, statements

_UNROLLED_NODES = 400  # trips are unrolled up to this size, so that their loads wait for memory together
_MAX_UNROLL = 16


def emit(kernel: LoopKernel, flat: Kernel, schedule: Schedule, helpers: Helpers) -> Writer:
    writer = Writer(flat, schedule, helpers)
    for lane in writer.lanes.values():
        writer.line(f"{lane} = tl.arange(0, {lane.size})")
    for axis in flat.axes:
        if axis not in kernel.looped:
            block = Var("cta", 0, schedule.ctas - 1).expr if axis == kernel.items else ZERO
            writer.cursors[axis] = cursor(writer, axis, block)
    _Emitter(writer, kernel).block(statements(kernel))
    return writer


class _Emitter:
    def __init__(self, writer: Writer, kernel: LoopKernel) -> None:
        self.writer, self.kernel = writer, kernel
        stores = writer.kernel.stores
        overwrites = bool(kernel.tiled) and len({store.buffer for store in stores}) < len(stores)
        self.is_ordered = kernel.reloads or kernel.cooperates or overwrites  # one thread's store matters to another

    def block(self, block: Sequence[Statement]) -> None:
        writer = self.writer
        for statement in block:
            if isinstance(statement, Trips):
                self._loop(statement)
            elif isinstance(statement, Store):
                access.store(writer, statement)
            elif isinstance(statement, Final):
                writer.values[statement] = writer.values[statement.loop.carried[statement.number]]
            else:
                write(writer, [statement])

    def _loop(self, trips: Trips) -> None:
        writer, loop = self.writer, trips.loop
        if loop is self.kernel.loop:
            self._prepare_weights()
        state: dict[Node, Value] = {}
        for carried, initial in zip(loop.carried, loop.initial):
            state[carried] = Value(writer.fresh("state"), writer.tile_axes(carried.axes))
            writer.line(f"{state[carried].text} = {writer.broadcast(writer.values[initial], state[carried].axes)}")
        writer.values |= state
        self._stores(loop.on_entry)
        self._barrier(loop.all_stores)
        if loop.proceed is None:
            (self._prefetching if self.kernel.tiled else self._counted)(trips)
        else:
            going = writer.fresh("going")
            writer.line(f"{going} = {literal(True, PRED)}")
            with writer.scope(f"while {going}:"):
                self.block(trips.test)
                writer.line(f"{going} = {writer.values[loop.proceed].text}")
                with writer.scope(f"if {going}:"):
                    self._trip(trips)
            self._barrier(loop.stores)

    def _prepare_weights(self) -> None:
        """Triton moves an operand to where the matrix units read it as soon as it is made, which must be just once."""
        writer = self.writer
        for dot in writer.kernel.dots:
            for side in dot.inputs:
                if dot in self.kernel.inside and side in writer.values:
                    writer.dot_sides[dot, side] = writer.assign(dot_side(writer, dot, side))

    def _counted(self, trips: Trips) -> None:
        count, early = trips.loop.axis.size, _known_ahead(trips.body)
        unroll = min(_MAX_UNROLL, _UNROLLED_NODES // max(len(trips.body), 1), count)
        if unroll < 2 or not any(isinstance(node, Load) for node in early):
            unroll = 1
        self._rounds(trips, early, 0, count // unroll, unroll)
        if count % unroll:
            self._rounds(trips, [], count - count % unroll, count % unroll, 1)

    def _prefetching(self, trips: Trips) -> None:
        """Each trip starts the next one's loads. Unrolled, a body of tiles would spill and be slow to compile."""
        writer, axis, early = self.writer, trips.loop.axis, _known_ahead(trips.body)
        loads = [node for node in early if isinstance(node, Load)]
        needed = set(reachable(loads))

        def fetch(position: Expr) -> list[Value]:
            with writer.scope(None):
                writer.cursors[axis] = Cursor(position)
                self.block([node for node in early if node in needed])
                return [writer.values[load] for load in loads]

        ahead = [Value(writer.assign(f"({tile.text})", "ahead"), tile.axes) for tile in fetch(ZERO)]
        number = Var(writer.fresh("round"), 0, axis.high)
        with writer.scope(f"for {number} in range({axis.size}):"):
            following = fetch(writer.scalar(f"tl.minimum({number} + 1, {axis.high})", 0, axis.high)) if loads else []
            writer.cursors[axis] = Cursor(number.expr)
            writer.values |= dict(zip(loads, ahead))
            self._trip(trips)
            for old, new in zip(ahead, following):
                writer.line(f"{old.text} = {new.text}")

    def _rounds(self, trips: Trips, early: list[Node], first: int, rounds: int, unroll: int) -> None:
        writer, axis = self.writer, trips.loop.axis
        number = Var(writer.fresh("round"), 0, rounds - 1)
        with writer.scope(f"for {number} in range({rounds}):" if rounds > 1 else None):
            positions: list[Expr] = [number.expr * unroll + (first + copy) for copy in range(unroll)]
            ahead = []
            for position in positions:
                with writer.scope(None):
                    writer.cursors[axis] = Cursor(position)
                    self.block(early)
                    ahead.append(writer.values)
            for position, values in zip(positions, ahead):
                with writer.scope(None):
                    writer.cursors[axis], writer.values = Cursor(position), values
                    self._trip(trips)

    def _trip(self, trips: Trips) -> None:
        writer, loop = self.writer, trips.loop
        self.block(trips.body)
        self._stores(loop.stores)
        self._barrier(loop.stores)
        state = [writer.values[carried] for carried in loop.carried]
        following = [writer.broadcast(writer.values[x], old.axes) for x, old in zip(loop.following, state)]
        if state:
            writer.line(f"{', '.join(old.text for old in state)} = {', '.join(following)}")

    def _stores(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self._barrier(stores)
            access.store(self.writer, store)

    def _barrier(self, stores: Sequence[Store]) -> None:
        if stores and self.is_ordered:
            self.writer.line("tl.debug_barrier()")


def _known_ahead(body: Sequence[Statement]) -> list[Node]:
    """The values of a trip that do not depend on the trips before it."""
    inside = {statement.loop if isinstance(statement, Trips) else statement for statement in body}
    inside.update(node for statement in body if isinstance(statement, Loop) for node in statement.axis_ops)
    found: dict[Node, None] = {}
    for node in body:
        if not isinstance(node, Trips | Loop | Reload | Carried) and all(
            x in found or not (x in inside or isinstance(x, Carried)) for x in node.inputs
        ):
            found[node] = None
    return list(found)
