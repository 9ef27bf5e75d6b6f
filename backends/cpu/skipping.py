"""Narrows attention's key axis, for each tile, to the stretch that its masks leave live."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from hlo.backends.cpu.frame import Frame, Span
from hlo.backends.cpu.nest import write_nest
from hlo.dtypes import F32, F64, S64
from hlo.indexing import ZERO, Var
from hlo.kernel.analysis.masks import Mask, find_masks
from hlo.kernel.analysis.nest import Loop, nest
from hlo.kernel.ir import AxisOp, Kernel, Node, reachable
from hlo.kernel.lower.graph import Graph

_BLOCK = 64  # the stretch starts and ends at multiples of this, so that its vectors and panels are whole
_C_TYPES = {S64: "int64_t", F32: "float", F64: "double"}


class MaskedAxis(NamedTuple):
    axis: Var
    masks: list[Mask]
    floors: Mapping[Node, float]  # what each row maximum must exceed for the masked weights to vanish


def masked_axis(kernel: Kernel) -> MaskedAxis | None:
    """An axis of a product's result that is only summed over, with the masks under which those sums gain nothing."""
    summed = (op.axis for op in kernel.axis_ops if op in kernel.dots or any(op.axis in dot.axes for dot in kernel.dots))
    for axis in dict.fromkeys(summed):
        if kernel.split or axis.size <= _BLOCK or any(axis in store.axes for store in kernel.stores):
            continue
        found = [find_masks(loop) for loop in nest(kernel, [axis]) if isinstance(loop, Loop)]
        masks = [mask for mask in found[0].masks if all(mask in other.masks for other in found)]
        masks = [mask for mask in masks if not any(map(_needs_axis_op, mask.condition.inputs))]
        floors = dict(sorted((pair for each in found for pair in each.floors.items()), key=lambda pair: pair[1]))
        if masks and not any(axis in shift.axes and _needs_axis_op(shift) for shift in floors):
            return MaskedAxis(axis, masks, floors)
    return None


def _needs_axis_op(node: Node) -> bool:
    return any(isinstance(source, AxisOp) for source in reachable([node]))


@contextmanager
def live_stretch(frame: Frame, masked: MaskedAxis) -> Iterator[None]:
    """What is written inside covers only the live stretch, and must store nothing.

    It runs again over the whole axis if some row turns out to be wholly masked, as that row's weights then all count.
    """
    axis, out, whole = masked.axis, frame.out, frame.spans[masked.axis]
    start, end = _bounds(frame, masked)
    known = {shift: floor for shift, floor in masked.floors.items() if not _needs_axis_op(shift)}
    is_whole = _some_row_is_hidden(frame, known)
    with out.block(f"for (;; {is_whole} = 1)"):
        out.line(f"if ({is_whole}) {start} = 0, {end} = {axis.size};")
        count = out.let("int64_t", f"{end} - {start}", "n")
        frame.spans[axis] = Span(Var(start, 0, axis.size - 1).expr, axis.size, 1, count, varies=True)
        yield
        frame.spans[axis] = whole
        hidden = _some_row_is_hidden(frame, {s: floor for s, floor in masked.floors.items() if s not in known})
        out.line(f"if ({is_whole} || !{hidden}) break;")


def _some_row_is_hidden(frame: Frame, floors: Mapping[Node, float]) -> str:
    hidden = frame.out.let("int", "0", "hidden")
    for shift, floor in floors.items():
        with _each_value(frame, shift) as value:
            frame.out.line(f"{hidden} |= !({value} > {'-__builtin_inf()' if floor == -math.inf else floor});")
    return hidden


def _bounds(frame: Frame, masked: MaskedAxis) -> tuple[str, str]:
    """Variables for the start and the end of the steps at which some row of the tile is live. It is never empty."""
    axis, out = masked.axis, frame.out
    start, end = out.let("int64_t", "0", "start"), out.let("int64_t", str(axis.size), "end")
    for mask in masked.masks:
        rest, most = mask.margin.substitute({axis: ZERO}), out.let("int64_t", "-INT64_MAX", "most")
        with _each_value(frame, Graph().index_value(rest, S64)) as value:
            out.line(f"if ({value} > {most}) {most} = {value};")
        if mask.margin.stride(axis) == -1:
            out.line(f"{end} = smaller({end}, {most} + 1);")
        else:
            out.line(f"if (-{most} > {start}) {start} = -{most};")
    out.line(f"{start} = smaller({start}, {axis.size - 1}) / {_BLOCK} * {_BLOCK};")
    out.line(f"{end} = {end} > {start} ? {end} + {_BLOCK - 1} : {start} + {_BLOCK};")
    out.line(f"{end} = smaller({end} / {_BLOCK} * {_BLOCK}, {axis.size});")
    return start, end


@contextmanager
def _each_value(frame: Frame, node: Node) -> Iterator[str]:
    """Yields, within loops over the tile, a variable with one of the node's values."""
    local = frame.local_over(node.dtype, node.axes)
    write_nest(frame, node.axes, saves=[(node, local)])
    with frame.at_each(frame.ordered(node.axes)):
        value = frame.out.let(_C_TYPES[node.dtype], "0")
        frame.out.line(f"__builtin_memcpy(&{value}, {frame.pointer(local)}, sizeof {value});")
        yield value
