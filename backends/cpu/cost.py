"""How long a kernel would take on a CPU.

A thread keeps what a tile needs in its cache, so rows of any width can be reduced and products can be chained. What
limits fusion here is having enough tiles for the cores, and repeating little between them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from hlo.backends.cpu.host import vector_bits
from hlo.backends.cpu.tiling import LONGEST_SUM, choose_tiling
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import bytes_moved, contiguous_run, traffic
from hlo.kernel.analysis.structure import analyse, points, separable_axes, shares_out_all, work
from hlo.kernel.ir import AxisOp, Compute, Dot, Kernel, Load, Node, Refusal, Store
from hlo.kernel.loops.ir import LoopKernel
from hlo.ops import OPS
from hlo.passes.target import CostModel, Target

_SHARED_CACHE_BYTES = 8 << 20  # a kernel that moves less finds its arrays in the last-level cache
_CACHE_SPEEDUP = 2
_SERIAL_OPS = 160_000  # a kernel with fewer runs on one thread
_ACROSS_TILE = 256  # a value that lacks a tiled axis is computed again for about this many results
_TILE_ROWS = 96
_FEWEST_ROWS = 24  # with fewer, packing the other side of a product takes about as long as multiplying by it
_MOST_NODES = 2000  # the C compiler's time grows faster than a function's length
_MOST_LOOP_NODES = 600  # a launch costs a CPU little, so there is less to gain than on a GPU


def seconds(kernel: Kernel, target: Target) -> float:
    """Raises `Refusal` for a kernel that should not be made."""
    if len(kernel.nodes) > _MOST_NODES and len(kernel.stores) > 1:
        raise Refusal("the kernel would take too long to compile")
    tiled, nbytes = separable_axes(kernel), bytes_moved(kernel)
    dots = kernel.dots
    ops = sum(_ops(node) * -(-points(set(tiled) - node.axes) // _ACROSS_TILE) for node in kernel.nodes)
    if thin := _thin_tiles(kernel, target):
        ops += sum(_repeated_ops(node, thin) for node in kernel.nodes)
    flops = sum(2 * work(dot) * max(_idle_lanes(dot, thin), 1) for dot in dots)
    bandwidth = target.bytes_per_second * (_CACHE_SPEEDUP if nbytes < _SHARED_CACHE_BYTES else 1)
    # A core overlaps little of its arithmetic with its waits for memory, so the times add.
    alone = target.units * (ops / target.ops_per_second + flops / target.matrix_flops_per_second + nbytes / bandwidth)
    if ops + flops / 2 < _SERIAL_OPS:
        return target.launch_seconds + alone / target.units
    tiles = float(points(tiled))
    splittable = [axis for axis in analyse(kernel).splittable if shares_out_all(kernel, axis)]
    if any(axis.size > LONGEST_SUM and axis not in splittable for axis in analyse(kernel).splittable):
        raise Refusal("a long sum must be split to stay accurate, and each run would repeat its other work")
    if dots:
        cut = {*tiled, *sorted(splittable, key=lambda axis: axis.size)[-1:]}
        if max(points(dot.axes - cut) for dot in dots) * _TILE_ROWS * 4 > 8 * target.local_bytes:
            raise Refusal("a tile of the matrix product would not stay in the cache until it is used")
        tiles /= _FEWEST_ROWS
    elif any(contiguous_run(max(kernel.accesses, key=traffic), axis) > 1 for axis in tiled):
        tiles /= 32
    if any(store.atomic for store in kernel.stores):
        tiles = min(tiles, max(1, points(set(tiled) & kernel.stores[0].address.variables) / 32))
    elif splittable:
        tiles *= max(1, max(axis.size for axis in splittable) / 32)
    return target.launch_seconds + alone / min(max(tiles, 1), target.units)


def _thin_tiles(kernel: Kernel, target: Target) -> dict[Var, int]:
    """Short extents that suit the largest product, as along its batch, but may not suit the others."""
    if len(kernel.dots) < 2:
        return {}
    extents = choose_tiling(kernel, target, vector_bits(target) // 32).extents
    return {axis: extent for axis, extent in extents.items() if extent < _FEWEST_ROWS}


def _repeated_ops(node: Node, thin: Mapping[Var, int]) -> float:
    """What it takes to compute a value again, or to pack an operand again, in each tile along an axis that it lacks."""

    def repeats(value: Node) -> int:
        return math.prod(-(-axis.size // extent) for axis, extent in thin.items() if axis not in value.axes) - 1

    if isinstance(node, Dot):
        return sum(2 * points(side.axes) * repeats(side) for side in node.inputs)
    return _ops(node) * repeats(node)


def _idle_lanes(dot: Dot, thin: Mapping[Var, int]) -> float:
    """How many times longer a product takes because a tile has few of its rows or columns."""
    sides = (dot.axes - side.axes for side in dot.inputs)
    return max(min(points(own), _FEWEST_ROWS) / math.prod(thin.get(axis, axis.size) for axis in own) for own in sides)


def _ops(node: Node) -> float:
    if isinstance(node, Dot):
        return 2 * (points(node.left.axes) + points(node.right.axes))  # packing
    if isinstance(node, AxisOp):
        return work(node) * (8 * math.log2(node.axis.size) if node.keeps_axis else 1)
    if isinstance(node, Compute):
        return OPS[node.opcode].flops * points(node.axes)
    if isinstance(node, (Load, Store)):
        is_scattered = node.axes and all(contiguous_run(node, axis) == 1 for axis in node.axes)
        return points(node.axes) * (8 if is_scattered else 1 + len(node.guard))
    return 0


def trip_seconds(kernel: LoopKernel, target: Target) -> float:
    if kernel.cooperates:
        raise Refusal("its items are not independent")
    if len(kernel.nodes) > _MOST_LOOP_NODES:
        raise Refusal("its body is too large")
    return kernel.ops_in_a_trip * (kernel.items.size if kernel.items else 1) / target.ops_per_second


MODEL = CostModel(seconds, trip_seconds)
