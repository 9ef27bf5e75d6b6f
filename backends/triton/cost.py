"""The GPU's cost model, which fusion, the ranking of schedules and tuning all use.

A kernel takes the larger of its memory and arithmetic times, on the multiprocessors that it can keep busy. Where that
is too coarse, `schedule/ranking.py` refines it by what the schedules can offer.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from hlo.backends.triton.targets import GpuTarget, as_gpu
from hlo.dtypes import F32
from hlo.indexing import Var
from hlo.ir import Instruction
from hlo.kernel.analysis.accesses import bytes_moved, contiguous_run, matrix_operands, traffic
from hlo.kernel.analysis.structure import (
    Structure,
    analyse,
    downstream,
    mostly_stores,
    outer_sum,
    own_axes,
    points,
    shares_out_all,
    work,
)
from hlo.kernel.ir import AxisOp, Buffer, Compute, Dot, Kernel, Load, Node, Refusal, Sort, Store, reachable
from hlo.kernel.loops.ir import LoopKernel
from hlo.kernel.transform.jamming import jammed
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.fusion import kinds
from hlo.passes.options import Options
from hlo.passes.target import Target

_RESIDENT_POINTS = 16384  # what one CTA can keep in registers
_CACHED_ROW = 1 << 16  # elements; a second pass over a longer row comes from memory again
_CROSSING_POINTS = 1024  # a tile that holds both a whole row and another axis
_RESIDENT_BESIDE_DOT = 256  # the widest accumulator
_MOST_TILES_IN_TURN = 8  # of a matrix kernel, in a loop that is not its sum
_MOST_AXIS_OPS = 16
_MOST_TO_COMPILE = 2500  # axis ops times nodes; Triton's layout passes take seconds beyond that
_RUN = 4096  # elements; the least of its longest reduction that a split gives a CTA
_OVERLAP = 4  # windows that read one element, from which sharing their loads matters
_DOT_TILE = 128
_VALUES_PER_THREAD = 32  # a value that lacks a parallel axis is computed again for about this many results
_LARGE_VALUE = 1 << 18  # elements; a smaller one is mostly a vector, which the schedules for thin products share
_JAMMED = 4  # results to a position, such as a point's coordinates, which share a value whatever the tile
_DIVISION_OPS = 3
_CACHED_LOAD_OPS = 3  # for an element that is read again, at an address that a tile cannot tell is the same
# How much slower the matrix units run when an operand passes through registers on the left, and on the right.
_COMPUTED_OPERAND = (1.35, 1.7)


def seconds(kernel: Kernel, target: GpuTarget) -> float:
    """Raises `Refusal` for a kernel that no schedule would run well."""
    if len(kernel.axis_ops) > _MOST_AXIS_OPS or len(kernel.axis_ops) * len(kernel.nodes) > _MOST_TO_COMPILE:
        raise Refusal("the kernel would take too long to compile")
    structure = analyse(kernel)
    # The back end jams other kernels too, but few merges hang on that.
    wider = jammed(kernel) if structure.parallel and kernel.axis_ops else kernel
    before, after = (sum(map(work, form.axis_ops)) for form in (kernel, wider))
    if wider is not kernel and before <= _MOST_AXIS_OPS * after:  # no more copies than that can share a reduction
        kernel, structure = wider, analyse(wider)
    dots = kernel.dots
    if points(structure.resident) > _RESIDENT_POINTS and any(not c.keeps_axis for c in kernel.axis_ops):
        raise Refusal("it reduces along two long axes at once")
    if points(structure.resident) > _CROSSING_POINTS and _reads_both_ways(kernel, structure.resident[0]):
        raise Refusal("it would read one array along both its rows and its columns, and a tile is one row")
    memory = (bytes_moved(kernel) + _repeated_products(kernel)) / target.bytes_per_second
    if dots:
        return _with_dots(kernel, structure, dots, memory, target)
    if len({node.axis for node in kernel.axis_ops}) > 1 and any(map(_slides, kernel.axis_ops)):
        raise Refusal("neighbouring windows would no longer share their loads")
    arithmetic = _ops(kernel, structure, _rows_at_once(kernel)) / target.ops_per_second

    # One unit draws more than its share of the bandwidth, but must read a long row again for each pass over it.
    again = [axis for axis in structure.sequential if axis.size > _CACHED_ROW and axis not in structure.splittable]
    share = 1.5 if again else 2.5

    def spread_over(ctas: float) -> float:
        return max(memory / min(1, share * ctas / target.units), arithmetic / min(1, ctas / target.units))

    if not kernel.axis_ops:
        return target.launch_seconds + max(memory, arithmetic)
    largest, main = max(kernel.accesses, key=traffic), max(kernel.axis_ops, key=work)

    def shared_out(axes: set[Var]) -> float:
        # A CTA takes several columns, to read whole memory transactions.
        columns = 16 if any(contiguous_run(largest, axis) > 1 for axis in axes) else 1
        if main.axis in axes and main.axes.difference(axes, structure.resident, structure.splittable):
            columns = _RUN  # and goes through all the rows
        return spread_over(max(points(axes) / columns, 1)) + _reread_bytes(kernel, axes) / target.unit_bytes_per_second

    # A schedule splits only the largest reduction, and gives a CTA at least a tile of that. It splits no sort.
    axes = [axis for axis in (outer_sum(main, structure), main.axis) if axis and axis in structure.splittable]
    may_split = not mostly_stores(kernel) and not any(isinstance(node, Sort) for node in kernel.axis_ops)
    splittable = takewhile(lambda axis: may_split and shares_out_all(kernel, axis), axes)
    split = [2 * target.launch_seconds + shared_out({*structure.parallel, axis}) for axis in splittable]
    return min([target.launch_seconds + shared_out({*structure.parallel}), *split])


def _slides(axis_op: AxisOp) -> bool:
    """Whether it sums a window at most places of a large array, as a depthwise convolution does."""
    return any(
        axis_op.axis in load.address.variables
        and points(load.axes) >= _OVERLAP * load.buffer.size
        and points(load.axes - {axis_op.axis}) * _OVERLAP >= load.buffer.size
        and any(contiguous_run(load, axis) > 1 for axis in axis_op.axes)
        for load in reachable([axis_op])
        if isinstance(load, Load) and traffic(load) > _CACHED_ROW
    )


def _reads_both_ways(kernel: Kernel, axis: Var) -> bool:
    large = (x for x in kernel.accesses if axis in x.axes and traffic(x) > _CACHED_ROW)
    ways = {(x.buffer, contiguous_run(x, axis) > 1) for x in large if points(x.axes) >= x.buffer.size}
    return len(ways) > len({buffer for buffer, _ in ways})


def _reread_bytes(kernel: Kernel, spread: set[Var]) -> int:
    """Of the arrays that every CTA needs whole."""
    whole = (load for load in kernel.accesses if spread and isinstance(load, Load) and spread.isdisjoint(load.axes))
    return sum(map(traffic, whole))


def _rows_at_once(kernel: Kernel) -> int:
    """For how many results a value that lacks a parallel axis is computed. A scan's or a sort's row fills the tile."""
    rows = {axis_op.axis for axis_op in kernel.axis_ops if axis_op.keeps_axis}
    if not rows:
        return _VALUES_PER_THREAD
    if sum(isinstance(axis_op, Sort) for axis_op in kernel.axis_ops) > 1:
        raise Refusal("two sorting networks in one kernel would take too long to compile")
    crossing = [c for c in kernel.axis_ops if not rows.isdisjoint(c.axes - {c.axis})]
    if any(points((rows & c.axes) | {c.axis}) > _CROSSING_POINTS for c in crossing):
        raise Refusal("it would work across the rows of a scan or a sort, which must stay whole")
    return min(max(_CROSSING_POINTS // points(rows), 1), _VALUES_PER_THREAD)


def _passes(axis_op: AxisOp) -> float:
    """How many simple ops each element takes."""
    levels = math.log2(axis_op.axis.size) if axis_op.keeps_axis else 1
    return levels * (4 if axis_op.bitonic else 2 * levels) if isinstance(axis_op, Sort) else levels


def _repeated_products(kernel: Kernel) -> int:
    """The further bytes where one product is computed at several indices, which no cache makes cheap."""
    read: Counter[Buffer] = Counter()
    for load in matrix_operands(kernel):
        read[load.buffer] += traffic(load)
    return sum(max(total - buffer.size * buffer.dtype.itemsize, 0) for buffer, total in read.items())


def _ops(kernel: Kernel, structure: Structure, tile: int) -> float:
    """Simple ops, counting those that CTAs repeat."""
    total, divisions = 0.0, set()
    has_dot = bool(kernel.dots)
    summed = set() if has_dot else {node.axis for node in kernel.axis_ops}
    beside_sums = min(tile, _rows_beside_sums(kernel, structure)) if summed else tile
    for node in kernel.nodes:
        size = work(node) if isinstance(node, AxisOp) else points(node.axes)
        rows = beside_sums if size > _LARGE_VALUE else tile
        if isinstance(node, Compute):
            each = OPS[node.opcode].flops
            each = min(each, 4) if node.attribute("approximate") else each
            total += each * size * _repeats(node, structure, rows)
        elif isinstance(node, AxisOp) and not isinstance(node, Dot):
            # A repeated reduction reads its operands again too.
            total += size * (_repeats(node, structure, rows) * 16 - 15) * _passes(node)
        elif isinstance(node, (Load, Store)):
            divisions.update(node.address.divisions())
            if not summed.isdisjoint(node.axes) and points(node.axes) > 2 * node.buffer.size:
                total += _CACHED_LOAD_OPS * points(node.axes)
    return total + sum(points(division.variables) for division in divisions) * _DIVISION_OPS / 4


def _rows_beside_sums(kernel: Kernel, structure: Structure) -> int:
    """How many results a tile has room for, once it has taken all that it can of the largest reduction."""
    main = max(kernel.axis_ops, key=work)
    return max(_RUN // points({main.axis, *main.axes}.difference(structure.parallel)), _JAMMED)


def _repeats(node: Node, structure: Structure, tile: int) -> int:
    return -(-points(axis for axis in structure.parallel if axis not in node.axes) // tile)


def _with_dots(kernel: Kernel, structure: Structure, dots: Sequence[Dot], memory: float, target: Target) -> float:
    after = downstream(kernel, dots)
    if any(dot in after for dot in dots):
        raise Refusal("one matrix product would feed another")
    wide = [axis for axis in structure.sequential if any(axis in dot.axes for dot in dots)]
    splittable = [axis for axis in structure.splittable if shares_out_all(kernel, axis)]
    tiled = own_axes(kernel, max(dots, key=work))
    spread = next((axis for axis in tiled if axis in splittable and axis.size > _RESIDENT_BESIDE_DOT), None)
    if points(axis for axis in wide if axis != spread) > _RESIDENT_BESIDE_DOT:
        raise Refusal("a row of the matrix product is too long to reduce in registers")
    if points(axis for axis in wide if axis not in tiled) > _MOST_TILES_IN_TURN:
        raise Refusal("each CTA would go through a batch of matrix products, one after the other")
    if any(axis_op.keeps_axis for axis_op in kernel.axis_ops) or any(store.atomic for store in kernel.stores):
        raise Refusal("a matrix kernel takes no scan, sort or atomic update")
    if any(len(dot.axes) > 2 and not dot.axes.isdisjoint(structure.resident) for dot in dots):
        raise Refusal("a tile of its matrix product would have more than two dimensions")
    if any(dot.axes != dots[0].axes for dot in dots):
        raise Refusal("its matrix products have different shapes")
    if any(x.axes > dots[0].axes and points(x.axes - dots[0].axes) > _MOST_TILES_IN_TURN for x in kernel.stores):
        raise Refusal("its matrix product would be spread over a far larger result, by the product's few CTAs")
    matrix = sum(
        2 * work(dot) * _repeats(dot, structure, _DOT_TILE) * precision_slowdown(dot) * _operand_slowdown(dot)
        for dot in dots
    )
    shares_operand = len({side for dot in dots for side in dot.inputs}) < 2 * len(dots)
    matrix *= 1 + (len(dots) - 1) ** 2 * (0.03 if shares_operand else 0.1)  # more accumulators mean smaller tiles
    operands = {side for dot in dots for side in dot.inputs}
    epilogue = sum(traffic(access) for access in kernel.accesses if access not in operands) / target.bytes_per_second
    busy = matrix / target.matrix_flops_per_second + _ops(kernel, structure, _DOT_TILE) / target.ops_per_second
    ctas = points(structure.parallel) * (spread.size if spread else 1) / (16 if wide and not spread else 1024)
    can_split = len({dot.axis for dot in dots}) == 1 and dots[0].axis in splittable and not spread
    utilisation = 1 if can_split else min(1, max(ctas, 1) / target.units)
    return target.launch_seconds * (2 if spread else 1) + max(memory, busy + epilogue / 2) / utilisation


def _operand_slowdown(dot: Dot) -> float:
    return math.prod(cost for side, cost in zip(dot.inputs, _COMPUTED_OPERAND) if not isinstance(side, Load))


_F32_SLOWDOWNS = {"default": 2, "bf16x3": 6, "bf16x6": 10, "tf32x3": 12}


def precision_slowdown(dot: Dot) -> float:
    """How much longer a product takes than one of 16-bit floats."""
    if dot.dtype.bits > 32 or dot.precision == "highest":
        return 16
    return _F32_SLOWDOWNS[dot.precision] if dot.left.dtype is F32 else 1


def roofline_seconds(kernel: Kernel, target: Target, most_ops: float = math.inf) -> float:
    """The least that any schedule could take: one launch, and the memory or the arithmetic units at their full rate."""
    matrix = sum(2 * work(dot) * precision_slowdown(dot) for dot in kernel.dots) / target.matrix_flops_per_second
    ops = sum(OPS[node.opcode].flops * points(node.axes) for node in kernel.nodes if isinstance(node, Compute))
    return target.launch_seconds + max(
        bytes_moved(kernel) / target.bytes_per_second, matrix, min(ops, most_ops) / target.ops_per_second
    )


def least_seconds(fusion: Instruction, options: Options) -> float:
    """The roofline of a plain fusion's computation, which its kernel's exceeds if that does some work repeatedly."""
    body = fusion.attributes["calls"].instructions
    ops = sum(OPS[op.opcode].flops * op.shape.size for op in body if op.opcode in ELEMENTWISE)
    return roofline_seconds(options.context.kernel(fusion, strict=options.strict), options.target, ops)


def fusion_seconds(fusion: Instruction, options: Options) -> float:
    """The roofline of a fusion of any kind."""
    lowered, target = kinds.lowered(fusion, options), as_gpu(options.target)
    if isinstance(lowered, kinds.Pack):
        parts = (roofline_seconds(member.kernel, target) - target.launch_seconds for member in lowered.members)
        return target.launch_seconds + sum(parts)
    return roofline_seconds(lowered.flat if isinstance(lowered, LoopKernel) else lowered, target)
