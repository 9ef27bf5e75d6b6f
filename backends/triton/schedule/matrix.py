"""Schedules for kernels that hold matrix products along one level: tiles, stages, and split sums.

Every tile that fits is given a time by a small model of one multiprocessor, and tuning tries the best few.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from hlo.backends.triton import cost
from hlo.backends.triton.schedule import attention, batch_sums, tensor_maps
from hlo.backends.triton.schedule.plain import split_plan
from hlo.backends.triton.schedule.plan import (
    LINE_BYTES,
    VECTOR_BYTES,
    Offer,
    Plan,
    Schedule,
    Stage,
    Tiler,
    ceil_power,
    floor_power,
    instructions,
    is_costly,
)
from hlo.backends.triton.schedule.repacking import after_copies, flattened_outer_product_axis, repack
from hlo.backends.triton.targets import GpuTarget
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import (
    contiguous_run,
    element_bytes,
    is_f8,
    is_tf32,
    only_feeds_tf32,
    traffic,
    unmasked,
)
from hlo.kernel.analysis.structure import analyse, own_axes, points, work
from hlo.kernel.ir import AxisOp, Compute, Kernel, Load, Node, Store, reachable
from hlo.kernel.transform.rewrites import cut
from hlo.ops import OPS


class Tile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int


_TILES = (
    Tile(128, 256, 128, 8),
    Tile(256, 128, 128, 8),
    Tile(128, 128, 128, 4),
    Tile(128, 128, 128, 8),
    Tile(256, 64, 128, 8),
    Tile(128, 64, 128, 4),
    Tile(64, 128, 128, 4),
    Tile(64, 64, 128, 4),
    Tile(64, 64, 256, 4),
    Tile(64, 32, 256, 4),
    Tile(32, 64, 256, 4),
    Tile(64, 16, 256, 4),
    Tile(64, 8, 256, 4),  # spreads the few rows of a recurrent step over more CTAs (lstm_scan)
    Tile(32, 32, 256, 4),
    Tile(16, 64, 256, 4),
    Tile(16, 32, 512, 4),
    Tile(16, 16, 512, 4),
    Tile(16, 64, 128, 8),
    Tile(16, 16, 64, 4),
)
_TYPICAL_TILES = (_TILES[0], _TILES[3], _TILES[6], _TILES[7], _TILES[14], _TILES[-1])
_WIDEST_ROW = 256  # a longer axis that is reduced after the product is spread over CTAs
_ACCUMULATOR_BYTES_PER_WARP = 16384  # half of its registers
_SPARE_BYTES_PER_WARP = 8192  # of registers, beside the accumulators
_ELEMENTS_PER_WARP = 512  # of a tile that is no product's
_MOST_COSTLY_OPS = 128  # in one thread's epilogue; several times that takes minutes to compile
_UNROLLED_SIDE_LOOP = 16  # trips, whose loads the toolchain starts together
_MOST_REPACKED = 4
_PANELS_IN_CACHE = 6  # one group's A operands take at most this part of the L2 cache
_MOST_STAGES = 5
_MOST_CANDIDATES = 24

# Fitted to bf16 products on an H100, from 16,384 x 512 x 512 to 8,192 x 50,304 x 768.
_TRIP_SECONDS = 0.06e-6  # that the matrix units idle on each trip of a CTA that has its multiprocessor to itself
_THROUGH_REGISTERS = 1.5  # how much longer a product takes if its A operand is computed or transposed there
_COMPUTED_B = 1.7  # and if its B operand is, which must then go back into shared memory
_BANK_CONFLICTS = 2.5  # and in plain arithmetic, if the threads read B from shared memory across its rows
_RESTAGED = 2.0  # in TF32 that also stops the rest of a trip from overlapping (jraph_graphnet_f32)
_POINTER_COST = 0.25  # the share of a trip that goes on addresses without the copy engine, if nothing overlaps it


class _Option(NamedTuple):
    seconds: float
    schedule: Schedule
    runs: int  # how many CTAs share one sum
    product: _Product


def offers(kernel: Kernel, target: GpuTarget) -> Iterator[Offer]:
    if not _applies(kernel):
        return
    products = [_Product(kernel, target)]
    products += _swapped(products[0])
    products += [repacked for product in products for repacked in _repacked(product)]
    options = [option for product in products for tile in _TILES for option in product.options(tile)]
    for rank, option in enumerate(_varied(options)):
        yield Offer(option.seconds, option.product.plan(option))
        if rank == 0 and (stored := _with_outer_product_stored(products[0])):
            yield Offer(option.seconds, stored.product.plan(stored))
    yield Offer(math.inf, products[0].plan(products[0].last_resort()))


def rough_seconds(kernel: Kernel, target: GpuTarget, enough: float) -> float | None:
    """About the best offer's estimate, from a small part of the search, which stops at one of `enough` seconds."""
    least = math.inf
    products = [_Product(kernel, target)] if _applies(kernel) else []
    for product in chain(products, *map(_repacked, products)):
        for option in chain.from_iterable(map(product.options, _TYPICAL_TILES)):
            if (least := min(least, option.seconds)) <= enough:
                return least
    return least if math.isfinite(least) else None


def side_work(kernel: Kernel) -> list[Node]:
    """The nodes that run far along axes that no product has, as when an operand is pooled first."""
    own = {axis for dot in kernel.dots for axis in (dot.axis, *dot.axes)}
    return [node for node in kernel.nodes if points(node.axes - own) > _UNROLLED_SIDE_LOOP]


def _applies(kernel: Kernel) -> bool:
    return bool(kernel.dots) and not batch_sums.applies(kernel) and not attention.is_chained(kernel)


def _swapped(product: _Product) -> list[_Product]:
    """The transposed product, if that spares the larger TF32 operand a copy: only A is transposed in registers."""
    kernel, rows, columns = product.kernel, product.rows, product.columns
    is_transposed = all(isinstance(side, Load) and contiguous_run(side, product.depth) == 1 for side in product.sides)
    if not (is_tf32(product.main) and is_transposed and columns.size > rows.size):
        return []
    axes = tuple({rows: columns, columns: rows}.get(axis, axis) for axis in kernel.axes)
    return [_Product(Kernel(axes, kernel.stores), product.target)]


def _repacked(product: _Product) -> Iterator[_Product]:
    """The same work after operands that the matrix units read slowly are copied into a better layout."""
    while True:
        slow = [side for side in product.sides if product.read_costs[side] > 1 and _is_compact(side)]
        if is_tf32(product.main):  # the copy is rounded, which would not do for any other use
            slow = [side for side in slow if only_feeds_tf32(product.kernel, side)]
        if not slow or len(product.preparation) == _MOST_REPACKED:
            return
        side = min(slow, key=lambda side: points(side.axes))
        copy, rest = repack(product.kernel, product.main, side, for_all=True)
        product = _Product(rest, product.target, (*product.preparation, copy))
        yield product


def _is_compact(side: Node) -> bool:
    """Whether a copy would be about the size of what it is made from, unlike the windows of a convolution."""
    sources = reachable([side])
    read = sum(node.buffer.size for node in sources if isinstance(node, Load))
    return points(side.axes) <= 2 * read and not any(isinstance(node, AxisOp) for node in sources)


def _with_outer_product_stored(product: _Product) -> _Option | None:
    """For a side that is an outer product, as in a bilinear form. The model misses how slowly its factors load where
    tiles straddle their rows, so only a race can tell whether to store it."""
    for side in product.sides:
        axis, width = flattened_outer_product_axis(side) or (None, 1)
        is_usable = not is_tf32(product.main) or only_feeds_tf32(product.kernel, side)
        if axis and axis in (product.rows, product.columns, product.depth) and is_usable:
            minor = axis if side.dtype.bits == 16 else None  # which the matrix units take in either order
            copy, rest = repack(product.kernel, product.main, side, for_all=True, minor=minor)
            stored = _Product(rest, product.target, (cut(copy, axis, [axis.size // width, width])[0],))
            options = (option for x in (stored, *_repacked(stored)) for tile in _TILES for option in x.options(tile))
            return min(options, key=lambda option: option.seconds, default=None)
    return None


def _varied(options: list[_Option]) -> Iterator[_Option]:
    """Fastest first, but one that is much like an earlier one waits, as the model is likely wrong about both."""
    for _ in range(min(len(options), _MOST_CANDIDATES)):
        best = min(options, key=lambda option: option.seconds)
        yield best
        options = [
            option._replace(seconds=1.1 * option.seconds) if _kind(option) == _kind(best) else option
            for option in options
            if option is not best
        ]


def _kind(option: _Option) -> object:
    return sorted(option.schedule.blocks.values()), option.schedule.persistent


@dataclass
class _Product:
    kernel: Kernel
    target: GpuTarget
    preparation: tuple[Kernel, ...] = ()

    def __post_init__(self) -> None:
        kernel = self.kernel
        self.structure = analyse(kernel)
        self.dots = kernel.dots
        self.main = max(self.dots, key=work)
        self.depth = self.main.axis
        self.rows, self.columns = sorted(own_axes(kernel, self.main), key=kernel.axes.index)
        splittable = (axis for axis in (self.rows, self.columns) if axis in self.structure.splittable)
        self.spread = next((axis for axis in splittable if axis.size > _WIDEST_ROW), None)
        self.has_other_loops = not {self.rows, self.columns, self.depth}.issuperset(self.structure.sequential)
        self.sides = list(dict.fromkeys(unmasked(side) for dot in self.dots for side in dot.inputs))
        # The batch of a ragged product shares out one sum, in stretches whose bounds are known only at run time.
        self.is_ragged = all(unmasked(side) is not side for side in self.main.inputs)
        self.shares = points(self.main.axes - {self.rows, self.columns}) if self.is_ragged else 1
        feeding = reachable(self.sides)
        self.side_work = side_work(kernel)
        self.side_ops = sum(instructions(node) * points(node.axes) for node in self.side_work)
        self.loads = [node for node in feeding if isinstance(node, Load) and self.depth in node.axes]
        after = [node for node in kernel.nodes if {self.rows, self.columns} <= node.axes]
        self.epilogue_ops = sum(min(OPS[node.opcode].flops, 8) for node in after if isinstance(node, Compute))
        self.epilogue_accesses = [node for node in after if isinstance(node, (Load, Store))]
        self.costly_ops = sum(is_costly(x) and not x.attribute("approximate") for x in after if isinstance(x, Compute))
        self.read_costs = {side: self._read_cost(side) for side in self.sides}
        self.restages_b = is_tf32(self.main) and any(self.read_costs[side] == _COMPUTED_B for side in self.sides)
        self.runs_along = {load: {axis: contiguous_run(load, axis) for axis in load.axes} for load in self.loads}
        self.loading: dict[object, tuple[float, float]] = {}
        self.memory_seconds = sum(map(traffic, kernel.accesses)) / self.target.bytes_per_second

    def plan(self, option: _Option) -> Plan:
        schedule = option.schedule
        if self.spread:
            own = split_plan(self.kernel, self.spread, schedule.block(self.spread), schedule, self.target)
        elif option.runs > 1:
            length = self._trips(schedule, option.runs) * schedule.block(self.depth)
            own = split_plan(self.kernel, self.depth, length, schedule, self.target)
        else:
            own = Plan((Stage(self.kernel, schedule),))
        return after_copies(self.preparation, own, self.target)

    def last_resort(self) -> _Option:
        """Fits whatever the kernel loads."""
        return _Option(math.inf, Schedule(self._blocks(Tile(16, 16, 64, 8)), self.structure.parallel, 8), 1, self)

    def options(self, tile: Tile) -> Iterator[_Option]:
        transposed = tuple(x for x in self.sides if isinstance(x, Load) and self.read_costs[x] == _THROUGH_REGISTERS)
        base = Schedule(self._blocks(tile), self.structure.parallel, tile.warps, in_registers=transposed)
        base = replace(base, group=self._group(base), skips=self.is_ragged)
        if self._accumulator_bytes(base) > tile.warps * _ACCUMULATOR_BYTES_PER_WARP // self._register_cost():
            return
        is_plain = self.main.left.dtype.bits == 16 and all(self.read_costs[side] == 1 for side in self.sides)
        if tile.columns < 16 and not (is_plain and all(self._waste(load, base) == 1 for load in self.loads)):
            return
        copying = sum(
            self.target.launch_seconds + sum(map(traffic, copy.accesses)) / (0.8 * self.target.bytes_per_second)
            for copy in self.preparation
        )
        for runs in self._runs(base):
            if runs == 1 and self._per_thread(base) * self.costly_ops > max(_MOST_COSTLY_OPS, 8 * self.costly_ops):
                continue
            for schedule, together in self._styles(base, runs):
                yield _Option(copying + self._seconds(schedule, runs, together), schedule, runs, self)

    def _read_cost(self, side: Node) -> float:
        """How much slower a large product runs for how this operand reaches the matrix units."""
        # Without the copy engine, which has no guards, a TF32 operand is rounded in registers.
        is_mapped = all(isinstance(other, Load) and not other.guard for other in self.sides)
        if not isinstance(side, Load) or (is_tf32(self.main) and not is_mapped and side.buffer.role != "scratch"):
            return _THROUGH_REGISTERS if self.rows in side.axes else _COMPUTED_B
        size = side.dtype.itemsize
        along = [axis for axis in (self.depth, self.rows, self.columns) if contiguous_run(side, axis) > 1]
        steps = (side.address.offset, *(step for _, step in side.address.terms if abs(step) != 1))
        if not along or any(step * size % VECTOR_BYTES for step in steps):
            return 2.2
        if self.main.precision == "highest" and size == 4:  # a warp's threads lie along the columns
            return 1.0 if self.rows in side.axes or self.columns in along else _BANK_CONFLICTS
        # The fastest units transpose only 16-bit operands on the way in.
        if size not in (1, 4) or self.main.precision == "highest" or self.depth in along:
            return 1.0
        return _THROUGH_REGISTERS if self.rows in side.axes and is_tf32(self.main) else 3.0

    def _blocks(self, tile: Tile) -> dict[Var, int]:
        structure, tiler = self.structure, Tiler(self.kernel, tile.rows * tile.columns)
        whole = (axis for axis in (self.rows, self.columns) if axis in structure.sequential and axis != self.spread)
        for axis in (*structure.resident, *whole):
            tiler.fix(axis, max(ceil_power(axis.size), 16))
        for axis, block in ((self.rows, tile.rows), (self.columns, tile.columns)):
            tiler.fix(axis, max(min(ceil_power(axis.size), block, tiler.budget // tiler.tile(axis)), min(block, 16)))
        for dot in self.dots:
            size = dot.left.dtype.itemsize
            tiler.fix(dot.axis, max(min(ceil_power(dot.axis.size), tile.depth_bytes // size), 32 if size == 1 else 16))
        # A narrow product leaves registers to spare only as far as its own tile is small.
        tiler.budget = min(tiler.budget, max(tiler.tile(), _ELEMENTS_PER_WARP * tile.warps))
        for axis in structure.sequential:
            if all(axis not in dot.axes for dot in self.dots):
                tiler.fill(axis)
        return tiler.blocks()

    def _group(self, schedule: Schedule) -> int:
        """B is read from memory once for each group of rows, whose tiles of A stay in the L2 cache."""
        panel = schedule.block(self.rows) * self.depth.size * self.main.left.dtype.itemsize
        return min(max(floor_power(floor_power(self.target.l2_bytes / _PANELS_IN_CACHE) / panel), 8), 32)

    def _register_cost(self) -> int:
        """Products that do not run on the fastest units keep their operands in registers too."""
        return 4 if any(dot.precision not in ("default", "fast") or dot.dtype.bits > 32 for dot in self.dots) else 1

    def _accumulator_bytes(self, schedule: Schedule) -> int:
        totals = (node for node in self.kernel.axis_ops if node in self.dots or self.main.axes <= node.axes)
        partial_sums = (dot for dot in self.dots if is_f8(dot) and dot.precision != "fast")
        return sum(_elements(total, schedule) * total.dtype.itemsize for total in (*totals, *partial_sums))

    def _per_thread(self, schedule: Schedule) -> int:
        return schedule.block(self.rows) * schedule.block(self.columns) // (32 * schedule.num_warps)

    def _pieces(self, schedule: Schedule, runs: int) -> int:
        """Enough that what follows the product finds room in registers beside the accumulators."""
        # Only the products' own totals can be cut into pieces, and not a sum of one side's rows that shares their loop.
        others = (node for node in self.kernel.axis_ops if node not in self.dots)
        needs_whole = any(node.axis in (self.columns, self.depth) for node in others)
        if needs_whole or self.has_other_loops or len(schedule.blocks) != 3 or self._trips(schedule, runs) == 1:
            return 1
        is_light = runs > 1 or (self.epilogue_ops <= 12 and len(self.epilogue_accesses) <= 1)
        pieces = max(self._per_thread(schedule) // (64 if is_light else 32), 1)
        return min(pieces, max(schedule.block(self.columns) // 32, 1))

    def _tiles(self, schedule: Schedule) -> int:
        return schedule.ctas * (schedule.count(self.spread) if self.spread else 1)

    def _trips(self, schedule: Schedule, runs: int) -> int:
        return -(-schedule.count(self.depth) // (runs * self.shares))

    def _runs(self, schedule: Schedule) -> list[int]:
        """Into how many runs the sum might be split, so as to fill the machine once or twice over."""
        is_only_sum = all(dot.axis == self.depth for dot in self.dots)  # the kernel that combines runs takes no product
        if self.spread or self.is_ragged or not is_only_sum or self.depth not in self.structure.splittable:
            return [1]
        fills = (times * self.target.units // schedule.ctas for times in (1, 2, 3))
        return sorted({1, *(max(min(runs, schedule.count(self.depth) // 4), 1) for runs in fills)})

    def _styles(self, base: Schedule, runs: int) -> Iterator[tuple[Schedule, int]]:
        """Schedules for one tile, each with the number of its CTAs that a multiprocessor holds at once."""
        stage = int(sum(_elements(load, base) * element_bytes(load) for load in self.loads))
        # An operand that is computed, or that the matrix units need in another order, is staged once more.
        staged = sum(_elements(side, base) * side.dtype.itemsize for side in self.sides if self.read_costs[side] > 1)
        staged *= 2 if self.main.precision in ("tf32x3", "bf16x3", "bf16x6") else 1
        if is_f8(self.main) and not self.target.has_f8:  # both sides are widened to f16
            staged += sum(2 * _elements(side, base) for side in self.sides)
        tiles, trips = self._tiles(base) * runs, self._trips(base, runs)
        is_large = trips > 1 and base.block(self.rows) >= 64 and base.block(self.columns) >= 16
        mappable = (side in self.loads and tensor_maps.tensor_map(side, base) for side in self.sides)
        tma = self.target.has_tma and is_large and all(mappable)
        base = replace(base, tma=tma, tma_results=tma, pieces=self._pieces(base, runs))
        registers = self._accumulator_bytes(base) + _SPARE_BYTES_PER_WARP * base.num_warps
        for together in (1, 2, 3):
            stages = min((self.target.local_bytes // together - 2048 - staged) // max(stage, 1), _MOST_STAGES)
            is_used = together == 1 or tiles > (together - 1) * self.target.units
            if is_used and stages >= min(trips, 3) and together * registers <= self.target.register_bytes:
                yield replace(base, num_stages=max(min(stages, trips), 1)), together
        may_persist = tma and not staged and tiles > self.target.units and self._register_cost() == 1
        if may_persist and (persistent := self._persistent(base, runs, stage)):
            yield persistent, 1

    def _persistent(self, base: Schedule, runs: int, stage_bytes: int) -> Schedule | None:
        """The next tile's operands load while this one is finished, so the epilogue needs room of its own."""
        # Triton no longer overlaps the products if there are several. With a reduction after one, this schedule took
        # 0.9 to 4 times as long as the others in 25 races on an H100.
        if len(self.kernel.axis_ops) > 1 or self.is_ragged or self.has_other_loops or len(base.blocks) != 3:
            return None
        pieces = max(base.pieces, 2) if base.block(self.columns) >= 128 else 1
        room = base.block(self.rows) * base.block(self.columns) // pieces * max(2, self._epilogue_bytes(runs))
        stages = min((self.target.local_bytes - 2048 - room) // stage_bytes, _MOST_STAGES)
        return replace(base, num_stages=stages, persistent=self.target.units, pieces=pieces) if stages >= 3 else None

    def _epilogue_bytes(self, runs: int) -> int:
        """For each element of the product."""
        return 4 * len(self.dots) if runs > 1 else sum(access.dtype.itemsize for access in self.epilogue_accesses)

    def _waste(self, load: Load, schedule: Schedule) -> float:
        """How much longer a tile takes to read if its rows are shorter than a cache line."""
        run = max(min(run, schedule.block(axis)) for axis, run in self.runs_along[load].items()) * element_bytes(load)
        return 1.0 if run >= LINE_BYTES else 1.35 if run >= LINE_BYTES // 2 else 1.6

    def _loading(self, schedule: Schedule) -> tuple[float, float]:
        """The bytes of a trip and the seconds of all memory traffic, with their waste. Only the blocks matter."""
        blocks = tuple(schedule.blocks.items())
        if blocks not in self.loading:
            waste = {load: self._waste(load, schedule) for load in self.loads}
            loaded = sum(_elements(load, schedule) * element_bytes(load) * waste[load] for load in self.loads)
            self.loading[blocks] = loaded, self.memory_seconds * waste[max(waste, key=traffic)] if waste else 0
        return self.loading[blocks]

    def _side_trips(self, schedule: Schedule, runs: int) -> int:
        """Each of them waits for its loads, as only the products' own loop is pipelined."""
        trips = {axis: schedule.count(axis) for axis in self.structure.sequential if axis != self.spread}
        trips[self.depth] = self._trips(schedule, runs)
        return max((math.prod(trips.get(axis, 1) for axis in x.axes) for x in self.side_work), default=0)

    def _seconds(self, schedule: Schedule, runs: int, together: int) -> float:
        target, tile = self.target, schedule.block(self.rows) * schedule.block(self.columns)
        flops = sum(
            2 * _elements(dot, schedule) * schedule.block(dot.axis) * cost.precision_slowdown(dot) for dot in self.dots
        )
        flops *= 1 if schedule.block(self.rows) >= 16 * schedule.num_warps else 2  # too few rows for the fastest units
        loaded, memory = self._loading(schedule)
        flops *= math.prod(self.read_costs[unmasked(side)] for side in self.main.inputs)
        flops *= 16 if tile < 128 * schedule.num_warps else 1  # warps that have no tile of their own repeat the work
        trip = max(
            flops * target.units / (1.15 * target.matrix_flops_per_second) + _TRIP_SECONDS / together,
            loaded / target.unit_bytes_per_second,
            target.load_seconds / (together * max(schedule.num_stages - 1, 1)),
        ) * (1 if schedule.tma else 1 + _POINTER_COST / together**2)
        trip *= _RESTAGED if self.restages_b else 1
        ops, moved = 0 if runs > 1 else self.epilogue_ops, self._epilogue_bytes(runs)
        finish = tile * (ops * target.units / target.ops_per_second + moved / target.unit_bytes_per_second)
        finish *= 1.3 if schedule.num_warps * together < 8 else 1
        idle = finish if schedule.persistent else (finish + 2 * target.load_seconds) / together**0.5
        idle += self._side_trips(schedule, runs) * target.load_seconds / together
        waves = math.ceil(self._tiles(schedule) * runs / target.units)
        seconds = math.hypot(waves * (self._trips(schedule, runs) * trip + idle), memory / 2)
        partials = (4 * runs + self._epilogue_bytes(1)) * sum(points(dot.axes) for dot in self.dots)
        combine = 0.5 * target.launch_seconds + 1.5 * partials / target.bytes_per_second if runs > 1 else 0
        side = self.side_ops / target.ops_per_second * max(target.units / (self._tiles(schedule) * runs), 1)
        return max(seconds, memory, side) + combine + seconds / 100


def _elements(node: Node, schedule: Schedule) -> int:
    return math.prod(map(schedule.block, node.axes))
