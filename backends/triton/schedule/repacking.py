"""Copies of a kernel's operands in the layout that it reads fastest: aligned, and with the right axis minor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hlo.backends.triton.schedule.plain import plans
from hlo.backends.triton.schedule.plan import LINE_BYTES, VECTOR_BYTES, Plan, fast_axes
from hlo.backends.triton.targets import GpuTarget
from hlo.dtypes import F32
from hlo.indexing import Var
from hlo.kernel.analysis.accesses import contiguous_run, is_direct_load, is_tf32, unmasked
from hlo.kernel.analysis.structure import own_axes, points, work
from hlo.kernel.ir import AxisOp, Dot, Kernel, Load, Node, reachable
from hlo.kernel.lower.graph import Graph
from hlo.kernel.transform.rewrites import scratch_end, through_scratch

_WORTH_A_COPY = 1 << 25  # terms
_LEAST_READS = 256  # of each element of a table
_MOST_TABLES = 2


def repack(kernel: Kernel, dot: Dot, side: Node, *, for_all: bool, minor: Var | None = None) -> tuple[Kernel, Kernel]:
    """A kernel that copies one side of `dot`, and the rest. The copy serves that product alone, or all users."""
    own = own_axes(kernel, dot)[side in (dot.right, unmasked(dot.right))]
    # Plain arithmetic shares out the results, not the sum.
    minor = minor or (own if dot.precision == "highest" else dot.axis)
    order = sorted((axis for axis in kernel.axes if axis in side.axes), key=lambda axis: axis == minor)
    size = side.dtype.itemsize
    spacing = LINE_BYTES if minor.size * size > 4 * LINE_BYTES else VECTOR_BYTES
    copy, rest = through_scratch(kernel, side, order, spacing // size, user=None if for_all else dot)
    if is_tf32(dot):
        (store,) = copy.stores
        value = Graph().compute("reduce-precision", F32, store.value, exponent_bits=8, mantissa_bits=10)
        copy = Kernel(copy.axes, (replace(store, value=value),))
    return copy, rest


def flattened_outer_product_axis(side: Node) -> tuple[Var, int] | None:
    """An axis of which one of the side's loads follows only the major part, and another only the minor part.

    It comes with the size of the minor part.
    """
    sources, majors, minors = reachable([side]), set(), set()
    for load in (node for node in sources if isinstance(node, Load)):
        divisions = load.address.divisions()
        major, minor = ({(d.base.atom, d.divisor) for d in divisions if d.remainder == r} for r in (False, True))
        majors |= major - minor
        minors |= minor - major
    found = [(axis, width) for axis, width in majors & minors if isinstance(axis, Var) and axis.size % width == 0]
    return found[0] if len(found) == 1 and not any(isinstance(node, AxisOp) for node in sources) else None


def repack_tables(kernel: Kernel) -> tuple[list[Kernel], Kernel]:
    """Kernels that copy the small arrays which a long sum reads again and again across the grain, and the rest.

    The weights of a depthwise convolution are such, if its channels are minor in the image alone.
    """
    copies: list[Kernel] = []
    main = max(kernel.axis_ops, key=work, default=None)
    if main is None or kernel.dots or work(main) < _WORTH_A_COPY or not (fast := fast_axes(kernel)):
        return copies, kernel

    def is_table(load: Load) -> bool:
        is_direct = not load.guard and is_direct_load(load)
        is_across = {fast[0], main.axis} <= load.axes and contiguous_run(load, fast[0]) == 1
        return (
            is_direct and is_across and load.buffer.role == "operand" and _LEAST_READS * points(load.axes) <= work(main)
        )

    for _ in range(_MOST_TABLES):
        if table := next((x for x in kernel.accesses if isinstance(x, Load) and is_table(x)), None):
            order = sorted((axis for axis in kernel.axes if axis in table.axes), key=lambda axis: axis == fast[0])
            copy, kernel = through_scratch(kernel, table, order)
            copies.append(copy)
    return copies, kernel


def after_copies(copies: Sequence[Kernel], own: Plan, target: GpuTarget) -> Plan:
    stages = [stage for copy in copies for stage in next(plans(copy, target)).stages]
    return Plan((*stages, *own.stages), max([own.scratch_bytes, *map(scratch_end, copies)]), len(stages))
