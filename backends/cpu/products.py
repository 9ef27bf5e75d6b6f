"""A `Dot` over one tile: its operands are computed into packed arrays, a block of the depth at a time, and multiplied.

Packing is an ordinary loop nest, so any view, convert or arithmetic on an operand costs no extra pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from hlo import indexing
from hlo.backends.cpu.frame import Frame, Local, round_up
from hlo.backends.cpu.nest import write_nest
from hlo.backends.cpu.writer import index
from hlo.dtypes import BF16
from hlo.indexing import Expr, Var
from hlo.kernel.analysis.accesses import contiguous_run
from hlo.kernel.analysis.structure import points
from hlo.kernel.ir import Dot, Indirect, Kernel, Load, Node, Store, reachable

_DEPTH = 256  # a panel of the B operand, 16 or 32 KB, stays in the first-level cache while the rows go by
_KEPT_BYTES, _KEPT_IN_ALL = 8 << 20, 64 << 20


def kept_bytes(workers: int) -> int:
    """The most of a packed B operand that a thread keeps from one tile to the next."""
    return min(_KEPT_BYTES, _KEPT_IN_ALL // workers)


class Sides(NamedTuple):
    """The B operand is the one whose own axes, the columns, lie along the lanes."""

    left: Node
    right: Node
    rows: frozenset[Var]
    columns: frozenset[Var]


def sides_of(dot: Dot, kernel: Kernel, lanes: int) -> Sides:
    def preference(sides: Sides) -> tuple[int, bool, bool, int]:
        loads = [node for node in reachable([sides.right]) if isinstance(node, Load)]
        edges = (division for load in loads for expr in load.guard for division in expr.divisions())
        is_plain = all(division.variables.isdisjoint(sides.columns) for division in edges)  # unlike a padded image
        is_stored = any(contiguous_run(store, axis) > 1 for store in kernel.stores for axis in sides.columns)
        latest = max(map(kernel.axes.index, sides.columns), default=-1)
        return min(points(sides.columns), lanes - 1), is_plain, is_stored, latest

    orders = (dot.left, dot.right), (dot.right, dot.left)
    sides = max((Sides(a, b, dot.axes - b.axes, dot.axes - a.axes) for a, b in orders), key=preference)
    if _transposes_for_few_rows(dot, sides, lanes):
        return Sides(sides.right, sides.left, sides.columns, sides.rows)
    return sides


def _transposes_for_few_rows(dot: Dot, sides: Sides, lanes: int) -> bool:
    """Whether packing a wide B operand would cost more than the product, as for `x @ w.T` in a decoding step."""
    loads = [x for x in reachable([sides.right]) if isinstance(x, Load) and x.axes == sides.right.axes]
    is_transposed = bool(loads) and all(contiguous_run(load, dot.axis) >= min(lanes, dot.axis.size) for load in loads)
    return is_transposed and points(sides.rows) <= 2 * lanes and points(sides.columns) >= 16 * lanes


@dataclass(frozen=True)
class _Panels(Local):
    """The B operand, cut into panels `width` columns wide. Each is `pitch` elements long, and depth is major in it."""

    column: Expr = indexing.ZERO
    width: int = 1
    pitch: int = 0

    def address(self, positions: Mapping[Var, Expr]) -> Expr:
        column = self.column.substitute(positions)
        return super().address(positions) + column // self.width * self.pitch + column % self.width


def write_dot(frame: Frame, dot: Dot, sides: Sides, fastest: Var | None) -> Local:
    """`fastest` is the axis along which one tile follows another."""
    rows, columns = (_moving(frame, axes) for axes in (sides.rows, sides.columns))
    batch = _moving(frame, dot.axes - sides.rows - sides.columns)
    result = frame.local(dot.dtype, batch, rows, columns)
    whole = frame.spans[dot.axis]
    depth = round_up(-(-whole.extent // whole.tiles(_DEPTH)), frame.lanes)
    depth = min(depth, whole.extent)
    packed_bytes = whole.extent * frame.volume(columns) * dot.dtype.itemsize
    is_shared = fastest is not None and fastest not in sides.right.axes and not batch
    is_kept = is_shared and packed_bytes <= kept_bytes(frame.workers)
    stale = _staleness(frame, sides.right) if is_kept else None
    with frame.at_each(batch), frame.in_tiles(dot.axis, depth) as block:
        right = _panels(frame, dot, columns, block if is_kept else None)
        with frame.out.block(f"if ({stale})") if stale else nullcontext():
            write_nest(frame, [dot.axis, *columns], saves=[(sides.right, right)])
        left, left_row, left_step = _left(frame, dot, sides.left, rows, frame.volume(columns) <= right.width)
        fields = {
            "result": frame.pointer(result),
            "left": left,
            "right": frame.pointer(right),
            "rows": _count(frame, rows),
            "columns": _count(frame, columns),
            "depth": frame.spans[dot.axis].count,
            "result_row": result.strides[rows[-1]] if rows else 0,
            "left_row": left_row,
            "left_step": left_step,
            "panel": right.pitch,
            "accumulate": f"{block} > 0",
        }
        frame.out.line(
            f"hlo_multiply_{BF16 if dot.left.dtype is BF16 and not frame.strict else dot.dtype}(&(Product){{"
        )
        for name, value in fields.items():
            frame.out.line(f"  .{name} = {value},")
        frame.out.line("});")
    return result


def _moving(frame: Frame, axes: frozenset[Var]) -> list[Var]:
    return frame.ordered(axis for axis in axes if frame.spans[axis].extent > 1)


def _count(frame: Frame, axes: list[Var]) -> str:
    """Where a minor axis is in its short last tile, the product also covers elements that nothing reads."""
    return f"{frame.spans[axes[0]].count} * {frame.volume(axes[1:])}" if axes else "1"


def _staleness(frame: Frame, node: Node) -> str:
    """The name of a flag that says whether the node's tile is another than last time."""
    axes = frame.ordered(node.axes)
    key = index(indexing.linearize([frame.spans[axis].start for axis in axes], [axis.size for axis in axes]))
    for axis in (axis for axis in axes if frame.spans[axis].varies):
        key = f"({key}) * {axis.size + 1} + {frame.spans[axis].count}"
    packed = frame.out.name("packed")
    frame.declarations.append(f"int64_t {packed} = -1;")
    stale = frame.out.let("int", f"{packed} != {key}", "stale")
    frame.out.line(f"{packed} = {key};")
    return stale


def _panels(frame: Frame, dot: Dot, columns: list[Var], block: Var | None) -> _Panels:
    """Room for the present block of the depth, or with `block`, for each of them."""
    width, depth = 2 * frame.vector_bytes // dot.dtype.itemsize, frame.spans[dot.axis]
    pitch = (depth.extent + 1) * width  # the odd row keeps the panels in different sets of the cache
    size = -(-frame.volume(columns) // width) * pitch
    origin = depth.start * -width + (block.expr * size if block else 0)
    offsets = [axis.expr - frame.spans[axis].start for axis in columns]
    column = indexing.linearize(offsets, [frame.spans[axis].extent for axis in columns])
    buffer = frame.allocate(dot.dtype, size * (block.size if block else 1))
    return _Panels(buffer, origin, {dot.axis: width}, columns[0] if len(columns) == 1 else None, column, width, pitch)


def _left(frame: Frame, dot: Dot, node: Node, rows: list[Var], is_read_once: bool) -> tuple[str, int, int]:
    """A pointer to the A operand, and its strides along rows and depth."""
    held, row = frame.held.get(node), rows[-1] if rows else dot.axis
    if node.dtype is dot.dtype and len(rows) <= 1:
        if held and held.strides.get(dot.axis) == 1:
            return frame.pointer(held), held.strides.get(row, 0), 1
        if not held and isinstance(node, Load) and (stride := _usable_row_stride(node, row, dot.axis, is_read_once)):
            return f"{frame.pointers[node.buffer]} + ({index(node.address.substitute(frame.starts()))})", stride, 1
    if _runs_along(frame, node, row) > _runs_along(frame, node, dot.axis):
        local = frame.local(dot.dtype, [dot.axis], rows)
    else:
        local = frame.local(dot.dtype, rows, [dot.axis])
    write_nest(frame, [*rows, dot.axis], saves=[(node, local)])
    return frame.pointer(local), local.strides[row], local.strides[dot.axis]


def _usable_row_stride(load: Load, row: Var, depth: Var, is_read_once: bool) -> int | None:
    """The stride of a matrix that can be read where it is. Rows that are read again must not crowd a cache set."""
    if load.guard or load.address.stride(depth) != 1 or any(isinstance(v, Indirect) for v in load.address.variables):
        return None
    stride = load.address.stride(row)
    return stride if stride and (is_read_once or stride * load.dtype.itemsize % 4096) else None


def _runs_along(frame: Frame, node: Node, axis: Var) -> int:
    """How many of the arrays that a node reads lie along the axis."""
    cone = [source for source in frame.cone([node]) if len(source.axes) == len(node.axes)]
    return sum(
        frame.held[source].strides.get(axis) == 1
        if source in frame.held
        else isinstance(source, (Load, Store)) and contiguous_run(source, axis) > 1
        for source in cone
    )
