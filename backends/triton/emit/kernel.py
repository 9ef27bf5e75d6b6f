"""Writes the body of a Triton kernel from the kernel IR and a schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hlo.backends.triton.emit import access, assembly, elementwise, ordered, reductions, skipping, trips
from hlo.backends.triton.emit.reductions import Accumulators
from hlo.backends.triton.emit.writer import Helpers, Value, Writer
from hlo.backends.triton.schedule.plan import Schedule
from hlo.dtypes import PRED, U32
from hlo.indexing import ZERO, Expr, Var, delinearize
from hlo.kernel.analysis.nest import Loop, nest
from hlo.kernel.ir import (
    AxisOp,
    Compute,
    Condition,
    Constant,
    Dot,
    IndexValue,
    Kernel,
    Load,
    Node,
    Pick,
    Reduce,
    Scan,
    Sort,
    Store,
    reachable,
)
from hlo.kernel.loops.ir import Moved, Reload

_SMALL_TILE_PER_WARP = 256  # elements; fitted to lstm_scan


def _bit_field(writer: Writer, node: Compute) -> tuple[Node, ...]:
    """The operands of `x & mask ^ bits` where the last two follow from positions alone, as in unpacking a word."""
    if node.opcode != "xor" or node.dtype is not U32:
        return ()
    masked, bits = node.operands
    if not isinstance(masked, Compute) or masked.opcode != "and" or any(x not in writer.values for x in masked.inputs):
        return ()
    is_fixed = all(isinstance(x, Compute | Constant | IndexValue) for x in reachable([masked.operands[1], bits]))
    return (*masked.operands, bits) if is_fixed else ()


def _compute(writer: Writer, node: Compute) -> Value:
    field = _bit_field(writer, node)
    operands = [writer.values[operand] for operand in field or node.operands]
    orders = {value.axes for value in operands if value.axes}
    axes = orders.pop() if len(orders) == 1 else writer.tile_axes(axis for order in orders for axis in order)
    names = [writer.assign(writer.aligned(value, axes)) for value in operands]
    if field:
        return Value(writer.assign(assembly.masked_xor(*names)), axes)
    return Value(writer.assign(elementwise.compute(node, names, writer.assign, writer.helpers.machine)), axes)


def _index_value(writer: Writer, node: IndexValue) -> Value:
    return writer.combine(f"tl.cast({{}}, {elementwise.TYPES[node.dtype]})", writer.index(writer.here(node.expr)))


def _condition(writer: Writer, node: Condition) -> Value:
    return writer.holds([writer.here(node.expr)]) or Value(writer.assign(elementwise.literal(True, PRED)))


def _moved(writer: Writer, node: Moved) -> Value:
    source = writer.values[node.source]
    if node.is_free:
        names = {old: new for old, position in zip(node.old, node.positions) for new in position.variables}
        return Value(source.text, tuple(names.get(axis, axis) for axis in source.axes))
    (old,), (position,), axes = node.old, node.positions, writer.tile_axes(node.axes)
    places = writer.index(writer.here(position))
    new = next(axis for axis in places.axes if axis not in writer.schedule.grid)
    places = writer.combine(f"tl.minimum(tl.maximum({{}}, 0), {old.size - 1})", places)
    tile = writer.broadcast(source, tuple(old if axis == new else axis for axis in axes))
    return Value(writer.assign(f"tl.gather({tile}, {writer.broadcast(places, axes)}, {axes.index(new)})"), axes)


# How each kind of node gets its value.
EMITTERS: dict[type[Node], Callable[[Writer, Any], Value]] = {
    Constant: lambda writer, node: Value(writer.assign(elementwise.constant(node), "c")),
    IndexValue: _index_value,
    Condition: _condition,
    Compute: _compute,
    Load: access.load,
    Reload: access.load,
    Moved: _moved,
    Reduce: reductions.reduce,
    Dot: reductions.dot,
    Scan: ordered.scan,
    Sort: ordered.sort,
    Pick: reductions.pick,
}


def emit(kernel: Kernel, schedule: Schedule, helpers: Helpers) -> Writer:
    """Lines that read the variable `cta`, and pointers under the names in the writer's `arguments`."""
    writer = Writer(kernel, schedule, helpers)
    for lane in writer.lanes.values():
        writer.line(f"{lane} = tl.arange(0, {lane.size})")
    shares = f"for tile in tl.range(cta, {schedule.ctas}, {schedule.persistent}, flatten=True):"
    with writer.scope(shares if schedule.persistent else None):
        for axis, number in zip(schedule.grid, _block_numbers(writer)):
            writer.cursors[axis] = trips.cursor(writer, axis, number)
        inside = [axis for axis in kernel.axes if axis not in schedule.grid]
        looped = [axis for axis in inside if schedule.block(axis) < trips.extent(writer, axis)]
        writer.cursors |= {axis: trips.cursor(writer, axis, ZERO) for axis in inside if axis not in looped}
        _read_early(writer, looped)
        block = nest(kernel, looped)
        writer.later_reads.update(
            node for s in block if isinstance(s, Loop) for node in _inside(s) if isinstance(node, Load)
        )
        products, epilogue = _around_products(block, schedule)
        statements(writer, products)
        for _ in _pieces(writer, products):
            statements(writer, epilogue)
    return writer


def _read_early(writer: Writer, looped: Sequence[Var]) -> None:
    with writer.scope(None):
        writer.cursors |= {axis: trips.cursor(writer, axis, ZERO) for axis in looped if writer.schedule.early}
        for load in writer.schedule.early:
            writer.first_tiles[load] = access.load(writer, load)
            writer.early_lines = len(writer.lines)
    writer.values |= {load: tile for load, tile in writer.first_tiles.items() if load.axes.isdisjoint(looped)}


def _around_products(block: Sequence[Node | Loop], schedule: Schedule) -> tuple[list[Node | Loop], list[Node | Loop]]:
    """The loops over matrix products with what they need, and the rest, which would take registers from them."""
    loops = [s for s in block if isinstance(s, Loop) and any(isinstance(node, Dot) for node in s.axis_ops)]
    if len(loops) != sum(isinstance(statement, Loop) for statement in block):
        return [], list(block)
    needed = {*loops, *reachable(node for loop in loops for node in _inside(loop))}
    tile = max((math.prod(map(schedule.block, dot.axes)) for loop in loops for dot in loop.axis_ops), default=0)
    if loops and tile <= _SMALL_TILE_PER_WARP * schedule.num_warps:
        # A small tile has registers to spare and mostly waits for memory, so the other loads wait alongside its own.
        totals = {node for loop in loops for node in loop.axis_ops}
        sources = (reachable([s]) for s in block if isinstance(s, Load))
        needed.update(node for nodes in sources if totals.isdisjoint(nodes) for node in nodes)
    return [s for s in block if s in needed], [s for s in block if s not in needed]


def _inside(loop: Loop) -> list[Node]:
    return [node for s in loop.body for node in (_inside(s) if isinstance(s, Loop) else [s])]


def _pieces(writer: Writer, products: Sequence[Node | Loop]) -> Iterator[None]:
    """Narrows the writer to each run of the products' last dimension in turn."""
    schedule = writer.schedule
    if schedule.pieces == 1:
        yield
        return
    totals = [node for loop in products if isinstance(loop, Loop) for node in loop.axis_ops]
    rows, columns = writer.values[totals[0]].axes
    runs = {node: [writer.values[node].text] for node in totals}
    width = schedule.block(columns)
    while width * schedule.pieces > schedule.block(columns):
        width //= 2
        for node, tiles in runs.items():
            runs[node] = [half for tile in tiles for half in _halves(writer, tile, schedule.block(rows), width)]
    for number in range(schedule.pieces):
        with writer.narrowed(columns, number * width, width):
            writer.values |= {node: Value(tiles[number], (rows, columns)) for node, tiles in runs.items()}
            yield


def _halves(writer: Writer, tile: str, rows: int, width: int) -> list[str]:
    names = [writer.fresh("v"), writer.fresh("v")]
    writer.line(f"{', '.join(names)} = tl.split(tl.permute(tl.reshape({tile}, [{rows}, 2, {width}]), (0, 2, 1)))")
    return names


def _block_numbers(writer: Writer) -> list[Expr]:
    """The CTA's block along each axis of the grid."""
    schedule = writer.schedule
    counts = [schedule.count(axis) for axis in schedule.grid]
    cta = Var("tile" if schedule.persistent else "cta", 0, schedule.ctas - 1).expr
    cta = schedule.ctas - 1 - cta if schedule.descending else cta
    group = min(schedule.group, counts[-2]) if len(counts) > 1 and counts[-1] > 1 else 1
    if group == 1:
        numbers = [writer.index(number).text for number in delinearize(cta, counts)]
    else:
        # Neighbouring CTAs then share operands in the cache. The last group may be shorter.
        *outer, inner = delinearize(cta, [*counts[:-2], counts[-2] * counts[-1]])
        first, within = inner // (group * counts[-1]) * group, inner % (group * counts[-1])
        top, rest = writer.index(first).text, writer.index(within).text
        height = writer.assign(f"tl.minimum({counts[-2]} - {top}, {group})") if counts[-2] % group else group
        numbers = [
            *(writer.index(number).text for number in outer),
            f"{top} + {rest} % {height}",
            f"{rest} // {height}",
        ]
    return [writer.scalar(number, 0, count - 1) if count > 1 else ZERO for number, count in zip(numbers, counts)]


def statements(writer: Writer, block: Sequence[Node | Loop], accumulators: Accumulators | None = None) -> None:
    has_waited = False
    for statement in block:
        if isinstance(statement, Loop):
            _loop(writer, statement)
        elif isinstance(statement, Store):
            if not has_waited and _has_idle_threads(writer, statement):
                writer.line("tl.debug_barrier()")
                has_waited = True
            access.store(writer, statement)
        elif isinstance(statement, AxisOp) and accumulators and statement in accumulators.totals:
            accumulators.step(statement)
        elif statement not in writer.values:
            writer.values[statement] = EMITTERS[type(statement)](writer, statement)


def _has_idle_threads(writer: Writer, store: Store) -> bool:
    """Threads repeat the loads of a small tile, and a result may overwrite an operand that another result needs."""
    if math.prod(map(writer.schedule.block, store.axes)) >= 32 * writer.schedule.num_warps:
        return False
    sums = (node for node in writer.kernel.axis_ops if node.axes | {node.axis} == store.axes)
    has_twin = any(other is not store and other.axes == store.axes for other in writer.kernel.stores)
    return has_twin or not set(reachable([store])).issuperset(sums)


def _loop(writer: Writer, loop: Loop) -> None:
    accumulators = Accumulators(writer, loop)
    writer.rereads |= {node for node in loop.body if writer.later_reads[node] > 1}
    writer.later_reads.subtract(loop.body)
    stretches = trips.all_trips(writer, loop)
    if writer.schedule.skips:
        stretches = skipping.masked_trips(writer, loop, accumulators, lambda nodes: statements(writer, nodes))
    for header, cursor, known, first_line in stretches:
        with writer.scope(header, rebinds=loop.axis):
            if first_line:
                writer.line(first_line)
            writer.cursors[loop.axis] = cursor
            writer.values |= writer.first_tiles if header == trips.FIRST else {}
            for condition, value in known:
                writer.values[condition] = Value(writer.assign(elementwise.literal(value, PRED)))
            statements(writer, loop.body, accumulators)
    accumulators.finish()
