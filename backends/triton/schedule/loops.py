"""Schedules for kernels that run a whole loop, and what a trip takes under each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from hlo.backends.triton.schedule.plan import Schedule, ceil_power
from hlo.backends.triton.targets import GpuTarget
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import is_tf32
from hlo.kernel.analysis.liveness import held_at_axis_ops
from hlo.kernel.ir import AxisOp, Compute, Constant, Dot, Load, Node, Reduce, Store
from hlo.kernel.loops.ir import LoopKernel, Moved, Reload, Repeat
from hlo.ops import OPS

_WARP = 32
_MAX_WARPS = 16
_SCHEDULERS = 4  # of a multiprocessor, each of which issues one warp's instruction a cycle
CYCLE_SECONDS = 0.57e-9
_ITEMS_AND_WARPS = [(items, warps) for items in (1, 2, 4, 8, 16, 32, 64, 128) for warps in (1, 2, 4, 8, 16)]
_LEAST_DOT_BLOCK = 16
_GROUP_ROWS = 64  # with this many items, four warps multiply together and read the weights once
_LOOPED_BLOCK = 128
_THREAD_REGISTERS, _MOST_REGISTERS = 224, 288  # a kernel that needs more than the first spills
_MOST_CANDIDATES = 4

_DEPENDENT_CYCLES = 3  # from one simple op to the next that needs it, with what else a warp has to do meanwhile
_EXCHANGE_CYCLES = 150  # of a reduction, a product or a gather, in which threads wait for one another
_EXCHANGE_OPS = 30
_LOAD_CYCLES = 300  # of one that cannot start a trip ahead
_TRIP_CYCLES = 300  # to bring a trip's inputs and outputs into the layouts that they need
_SHARED_BYTES_A_CYCLE = 128
_CAUTION = 1.5  # a trip can take three times its estimate, and tuning never races it against separate kernels
_PRODUCTS_A_CYCLE = 512  # of 16-bit floats, from the few warps of one CTA


class Choice(NamedTuple):
    trip_seconds: float
    schedule: Schedule


def schedules(kernel: LoopKernel, target: GpuTarget) -> list[Schedule]:
    """The likeliest first."""
    if kernel.tiled:
        return [choice.schedule for choice in tiled_choices(kernel, target)[:_MOST_CANDIDATES]]
    return [_lane_for_each_item(kernel, target)]


def _lane_for_each_item(kernel: LoopKernel, target: GpuTarget) -> Schedule:
    """A trip waits on the one before it, so independent items are spread over as many warps as possible."""
    items = kernel.items
    if items is None:
        return Schedule({}, (), num_warps=1)
    if kernel.cooperates:
        block = ceil_power(items.size)
        return Schedule({items: block}, (items,), num_warps=min(max(block // _WARP, 1), _MAX_WARPS))
    # Where items finish at different times, a CTA lasts as long as its slowest.
    warps = 4 if kernel.is_counted and items.size >= 16 * _WARP * target.units else 1
    return Schedule({items: min(warps * _WARP, ceil_power(items.size))}, (items,), num_warps=warps)


def tiled_choices(kernel: LoopKernel, target: GpuTarget) -> list[Choice]:
    """Those under which the state and the weights stay on chip, the fastest first."""
    choices = (_Trip(kernel, schedule, target).choice() for schedule in _tilings(kernel))
    return sorted(filter(None, choices), key=lambda choice: choice.trip_seconds)


def _tilings(kernel: LoopKernel) -> Iterator[Schedule]:
    items, dots = kernel.items, kernel.flat.dots
    in_dots = {axis for dot in dots for side in dot.inputs for axis in side.axes}
    blocks = {
        axis: _LOOPED_BLOCK
        if axis in kernel.looped
        else max(ceil_power(axis.size), _LEAST_DOT_BLOCK * (axis in in_dots))
        for axis in kernel.tiled
    }
    # A product has the items as its rows, or else it is of one item's own matrices.
    sides = {sum(items in side.axes for side in dot.inputs) for dot in dots}
    own = any(items in dot.axes and len(dot.axes & blocks.keys()) == 2 for dot in dots)
    least = _LEAST_DOT_BLOCK if any(items in dot.axes and len(dot.axes & blocks.keys()) == 1 for dot in dots) else 1
    most = 1 if own or 2 in sides or items is None else max(ceil_power(items.size), least)
    for count, warps in _ITEMS_AND_WARPS:
        if least <= count <= most:
            yield Schedule(({items: count} if items and count > 1 else {}) | blocks, (items,) if items else (), warps)


def _space(node: Node) -> frozenset[Var]:
    return node.axes | {node.axis} if isinstance(node, AxisOp) else node.axes


def _ops(node: Node) -> float:
    """For one element, outside the matrix units."""
    if isinstance(node, Compute):
        return OPS[node.opcode].flops * (2 if node.dtype.bits > 32 else 1)
    if isinstance(node, Dot):
        return 2 if node.precision == "highest" else 0
    return 0 if isinstance(node, Repeat | Constant) or (isinstance(node, Moved) and node.is_free) else 1


def _matrix_cycles(node: Node) -> float:
    """For one product of two elements."""
    if not isinstance(node, Dot) or node.precision == "highest":
        return 0
    return (1 if node.left.dtype.bits < 32 else 2 if is_tf32(node) else 12) / _PRODUCTS_A_CYCLE


class _Trip:
    """What a trip takes under one schedule, by the layouts that Triton gives to chained products.

    A warp takes at least 16 items by 8 columns, and all warps lie along one of the two. Any left over repeat the work.
    """

    def __init__(self, kernel: LoopKernel, schedule: Schedule, target: GpuTarget) -> None:
        self.kernel, self.schedule, self.target = kernel, schedule, target
        self.dots = [node for node in kernel.inside if isinstance(node, Dot)]
        self.weights = {side for dot in self.dots for side in dot.inputs} & kernel.hoisted
        self.rows = schedule.block(kernel.items) if kernel.items else 1
        columns = [self._elements(dot.axes) // self.rows for dot in self.dots if kernel.items in dot.axes]
        self.has_rows = self.rows > 1 and bool(columns)
        self.in_groups = target.multiplies_from_shared and self.rows >= _GROUP_ROWS and schedule.num_warps >= 4
        self.along_rows = self.has_rows and (self.in_groups or self.rows >= min(columns))
        self.row_warps = min(schedule.num_warps, self.rows // _LEAST_DOT_BLOCK) if self.along_rows else 1

    def choice(self) -> Choice | None:
        kernel, schedule, target = self.kernel, self.schedule, self.target
        registers, shared, threads = self._registers(), self._shared_bytes(), _WARP * schedule.num_warps
        by_registers = target.register_bytes // (4 * threads * min(registers, _THREAD_REGISTERS))
        together = min(by_registers, target.local_bytes // max(shared, 1), target.threads_per_unit // threads, 32)
        if registers > _MOST_REGISTERS or not together:
            return None
        weights = sum(map(self._bytes, self.weights)) * (1 if self.in_groups else self.row_warps)
        issued = waited = weights / _SHARED_BYTES_A_CYCLE
        for node, trips in kernel.inside.items():
            times = trips * math.prod(map(schedule.count, _space(node) & kernel.looped))
            elements = self._elements(_space(node))
            each = _ops(node) * self._per_thread(_space(node))
            issued += times * (each * schedule.num_warps / _SCHEDULERS + _matrix_cycles(node) * elements)
            waited += times * max(each, _DEPENDENT_CYCLES * _ops(node))
            if isinstance(node, Dot | Reduce) or (isinstance(node, Moved) and not node.is_free):
                waited += times * (_EXCHANGE_CYCLES + _matrix_cycles(node) * elements)
                issued += times * _EXCHANGE_OPS * schedule.num_warps / _SCHEDULERS
            elif isinstance(node, Load | Store):
                issued += times * self._bytes(node) / target.unit_bytes_per_second / CYCLE_SECONDS
                waited += times * (_LOAD_CYCLES if node.axes & kernel.looped or isinstance(node, Reload) else 0)
        on_a_unit = -(-schedule.ctas // target.units)
        cycles = math.hypot(issued * on_a_unit, (waited + _TRIP_CYCLES) * -(-on_a_unit // together))
        return Choice(_CAUTION * max(registers / _THREAD_REGISTERS, 1) * cycles * CYCLE_SECONDS, schedule)

    def _elements(self, axes: frozenset[Var]) -> int:
        return math.prod(map(self.schedule.block, axes))

    def _bytes(self, node: Node) -> int:
        return self._elements(node.axes) * node.dtype.itemsize

    def _per_thread(self, axes: frozenset[Var]) -> float:
        elements = self._elements(axes)
        if not self.has_rows or (self.kernel.items not in axes and len(axes & {*self.kernel.tiled}) != 1):
            return max(elements / (_WARP * self.schedule.num_warps), 1)
        rows = self.rows if self.kernel.items in axes else 1
        column_warps = 1 if self.along_rows else self.schedule.num_warps
        return max(rows / 8 / self.row_warps, 1) * (
            max(elements / rows / 4 / column_warps, 2) if elements > rows else 1
        )

    def _registers(self) -> int:
        """Of a thread. Elementwise ops pass each element on by itself, but a product needs its tiles whole."""

        def words(node: Node) -> float:
            return self._per_thread(node.axes) * (2 if node.dtype.bits > 32 else 1)

        kernel = self.kernel
        held = [value for loop in kernel.loops for value in loop.carried]
        held += [side for dot in self.dots if dot.precision != "default" for side in self.weights & {*dot.inputs}]
        whole = [x for dot in self.dots for x in (dot, *dot.inputs) if x not in self.weights]
        working = max(3 * max(map(words, whole), default=0), max(map(words, kernel.inside), default=0))
        working = max(working, held_at_axis_ops(kernel.inside, words))
        fixed = sum(map(words, kernel.hoisted - self.weights)) / 2  # to spill one of these costs only a load
        return math.ceil(sum(map(words, held)) + fixed + working + 32)

    def _shared_bytes(self) -> int:
        """The weights stay there, and other operands pass through."""
        passing = (self._bytes(side) for dot in self.dots for side in dot.inputs if side not in self.weights)
        return sum(map(self._bytes, self.weights)) + 2 * max(passing, default=0)
