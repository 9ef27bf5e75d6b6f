"""Copies of a product's operands as the matrix units read them fastest: aligned, and with the right axis minor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hlo.backends.triton.schedule.plain import plans
from hlo.backends.triton.schedule.plan import LINE_BYTES, VECTOR_BYTES, Plan
from hlo.backends.triton.targets import GpuTarget
from hlo.dtypes import F32
from hlo.kernel.analysis.accesses import is_tf32, unmasked
from hlo.kernel.analysis.structure import own_axes
from hlo.kernel.ir import Dot, Kernel, Node
from hlo.kernel.lower.graph import Graph
from hlo.kernel.transform.rewrites import scratch_end, through_scratch


def repack(kernel: Kernel, dot: Dot, side: Node, *, for_all: bool) -> tuple[Kernel, Kernel]:
    """A kernel that copies one side of `dot`, and the rest. The copy serves that product alone, or all users."""
    own = own_axes(kernel, dot)[side in (dot.right, unmasked(dot.right))]
    minor = own if dot.precision == "highest" else dot.axis  # plain arithmetic shares out the results, not the sum
    order = sorted((axis for axis in kernel.axes if axis in side.axes), key=lambda axis: axis == minor)
    size = side.dtype.itemsize
    spacing = LINE_BYTES if minor.size * size > 4 * LINE_BYTES else VECTOR_BYTES
    copy, rest = through_scratch(kernel, side, order, spacing // size, user=None if for_all else dot)
    if is_tf32(dot):
        (store,) = copy.stores
        value = Graph().compute("reduce-precision", F32, store.value, exponent_bits=8, mantissa_bits=10)
        copy = Kernel(copy.axes, (replace(store, value=value),))
    return copy, rest


def after_copies(copies: Sequence[Kernel], own: Plan, target: GpuTarget) -> Plan:
    stages = [stage for copy in copies for stage in next(plans(copy, target)).stages]
    return Plan((*stages, *own.stages), max([own.scratch_bytes, *map(scratch_end, copies)]), len(stages))
