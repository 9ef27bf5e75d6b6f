"""Reductions and dots: over one resident tile, or accumulated over the trips of a loop."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, nan, prod

from hlo.backends.triton.emit import assembly, elementwise
from hlo.backends.triton.emit.elementwise import TYPES, literal
from hlo.backends.triton.emit.writer import Axes, Value, Writer
from hlo.dtypes import F32
from hlo.kernel.analysis.accesses import is_f8, is_tf32, unmasked
from hlo.kernel.analysis.nest import Loop
from hlo.kernel.analysis.structure import downstream, exponential_of
from hlo.kernel.ir import AxisOp, Compute, Dot, Function, Load, Node, Pick, Reduce, Scan
from hlo.kernel.lower.arithmetic import as_function
from hlo.kernel.lower.graph import is_narrow

_PRECISIONS = {"default": "tf32", "tf32x3": "tf32x3", "bf16x3": "bf16x3", "bf16x6": "bf16x6", "highest": "ieee"}
_NARROW_TERMS = 128  # f8 products that the matrix units sum in their own few bits, before that joins a sum in f32
_LAG = 6  # how far a shift may fall behind the running maximum. The weights then still fit an f16


def pack(values: Sequence[Value]) -> Value:
    """Several results as one `Value`, which `pick` takes apart."""
    return Value(", ".join(value.text for value in values), values[0].axes)


def pick(writer: Writer, node: Pick) -> Value:
    source = writer.values[node.source]
    return Value(source.text.split(", ")[node.number], source.axes)


def reduce(writer: Writer, node: Reduce) -> Value:
    axes = writer.tile_axes(node.axes | {node.axis})
    totals = _across_lanes(writer, node, masked_operands(writer, node, axes), axes)
    if isinstance(node.combiner, Function):
        # There may be no spare lane to bring in the initial values, which for a maximum need not be an identity.
        starts = [writer.broadcast(writer.values[start], totals[0].axes) for start in node.identities]
        arguments = ", ".join([*starts, *(total.text for total in totals)])
        totals = [Value(writer.fresh("v"), total.axes) for total in totals]
        writer.line(f"{pack(totals).text} = {writer.function(node.combiner)}({arguments})")
        totals = [Value(writer.assign(_with_shape(writer, total)), total.axes) for total in totals]
    return pack(totals)


def _with_shape(writer: Writer, value: Value) -> str:
    """A combiner's result is a scalar if it is a constant."""
    return f"tl.broadcast_to({value.text}, {writer.shape(value.axes)})" if value.axes else value.text


def dot(writer: Writer, node: Dot, accumulator: str | None = None) -> Value:
    axes = writer.tile_axes(node.axes)
    first, second = (node.left, node.right) if axes[0] in node.left.axes else (node.right, node.left)
    sides = dot_side(writer, node, first), dot_side(writer, node, second)
    options = f', input_precision="{_PRECISIONS[node.precision]}"' if node.left.dtype.name == "f32" else ""
    if is_f8(node) and writer.helpers.machine.has_f8 and node.precision != "fast":
        options += f", max_num_imprecise_acc={min(writer.schedule.block(node.axis), _NARROW_TERMS)}"
    arguments = ", ".join([*sides, *filter(None, [accumulator])])
    return Value(writer.assign(f"tl.dot({arguments}{options}, out_dtype={TYPES[node.dtype]})"), axes)


def dot_side(writer: Writer, node: Dot, side: Node) -> str:
    """An operand's tile as the matrix units take it."""
    if (node, side) in writer.dot_sides:
        return writer.dot_sides[node, side]
    rows, columns = writer.tile_axes(node.axes)
    value, axes = writer.values[side], (rows, node.axis) if rows in side.axes else (node.axis, columns)
    if not isinstance(side, Load) and (inside := writer.holds(writer.margins([node.axis]))):
        value = writer.combine(f"tl.where({{}}, {{}}, {literal(0, side.dtype)})", inside, value)
    tile = writer.broadcast(value, axes)
    if is_f8(node) and not writer.helpers.machine.has_f8:
        return writer.assign(elementwise.f8_to_f16(tile, side.dtype, writer.assign))
    # The matrix units truncate, which makes every product a little too small. A copy in scratch is rounded already.
    source = unmasked(side)
    is_rounded = source in writer.rounded or (isinstance(source, Load) and source.buffer.role == "scratch")
    return writer.assign(assembly.nearest_tf32(tile)) if is_tf32(node) and not is_rounded else tile


def masked_operands(writer: Writer, node: Reduce | Scan, axes: Axes) -> list[str]:
    """Whole tiles of the operands, with the identity in lanes that are past the end."""
    inside, tiles = writer.holds(writer.margins([node.axis])), []
    for operand, identity in zip(node.operands, node.identities):
        value = writer.values[operand]
        if inside:
            value = writer.combine("tl.where({}, {}, {})", inside, value, writer.values[identity])
        tiles.append(writer.assign(writer.broadcast(value, axes)))
    return tiles


def _exact_factors(writer: Writer, node: Reduce) -> Sequence[Node]:
    """The factors of a sum's terms, if they are 16-bit floats, so that a fused multiply-add rounds no differently."""
    term = node.operands[0]
    is_product = (
        node.combiner == "add" and node.dtype is F32 and isinstance(term, Compute) and term.opcode == "multiply"
    )
    if not is_product or writer.holds(writer.margins([node.axis])):
        return ()
    are_narrow = all(
        isinstance(x, Compute) and x.opcode == "convert" and (is_narrow(x.inputs[0].dtype) or x.attribute("exact"))
        for x in term.inputs
    )
    return term.inputs if are_narrow else ()


def _across_lanes(writer: Writer, node: Reduce, tiles: Sequence[str], axes: Axes) -> list[Value]:
    kept = tuple(axis for axis in axes if axis != node.axis)
    if kept == axes:
        return [Value(tile, kept) for tile in tiles]
    if node.combiner == "add" and node.dtype.bits >= 32:
        terms = tiles[0]
        if node.dtype is F32 and len(axes) > 2 and axes[1] == node.axis:
            # Triton would turn such a sum of products into a TF32 dot. This hides it, and LLVM folds it away.
            terms = f"tl.fma({terms}, {literal(1, F32)}, {literal(-0.0, F32)})"
        return [Value(writer.assign(f"tl.sum({terms}, {axes.index(node.axis)})"), kept)]
    names = [writer.fresh("v") for _ in tiles]
    operands = f"({', '.join(tiles)})" if len(tiles) > 1 else tiles[0]
    helper = writer.function(as_function(node.combiner, node))
    writer.line(f"{', '.join(names)} = tl.reduce({operands}, {axes.index(node.axis)}, {helper})")
    return [Value(name, kept) for name in names]


class Accumulators:
    """The running values of one loop's axis ops."""

    def __init__(self, writer: Writer, loop: Loop) -> None:
        self.writer, self.loop = writer, loop
        self.row_maxima = set(loop.online.values())
        # Where a select follows the weights, a row of nothing but -inf may be zero rather than NaN.
        weighted = downstream(writer.kernel, self.row_maxima) if self.row_maxima else set()
        self.selects_weights = any(isinstance(s, Compute) and s.opcode == "select" and s in weighted for s in loop.body)
        self.scales: dict[Node, Value] = {}
        self.totals: dict[Node, list[Value]] = {}
        # Beside a dot there are no registers to spare. Otherwise lanes combine once, after the loop.
        has_dot = bool(writer.kernel.dots)
        for node in loop.axis_ops:
            keeps_lanes = not has_dot and node not in self.row_maxima
            axes = writer.tile_axes(node.axes | {node.axis} if keeps_lanes else node.axes)
            starts = (
                [writer.values[x] for x in node.identities]
                if isinstance(node, Reduce)
                else [Value(literal(0, node.dtype))]
            )
            self.totals[node] = [Value(writer.fresh("total"), axes) for _ in starts]
            for total, start in zip(self.totals[node], starts):
                writer.line(f"{total.text} = {writer.broadcast(start, axes)}")
        # Rescaling a product's totals is a fifth of attention's arithmetic, and is seldom needed if the shift may lag.
        self.lagging: dict[Node, Value] = {}
        for total_of, row_max in loop.online.items():
            if isinstance(total_of, Dot) and total_of.dtype is row_max.dtype is F32 and not self.selects_weights:
                self.lagging[row_max] = Value(writer.fresh("shift"), self.totals[row_max][0].axes)
                writer.line(f"{self.lagging[row_max].text} = {self.totals[row_max][0].text}")

    def step(self, node: AxisOp) -> None:
        """Take in the values of the current trip."""
        writer, totals = self.writer, self.totals[node]
        old = list(totals)
        if row_max := self.loop.online.get(node):
            old = [self._scaled(node, row_max)]
        if isinstance(node, Dot):
            writer.line(f"{totals[0].text} = {dot(writer, node, old[0].text).text}")
            return
        assert isinstance(node, Reduce)
        axes = writer.tile_axes(node.axes | {node.axis})
        if totals[0].axes == axes and (factors := _exact_factors(writer, node)):
            sides = ", ".join(writer.broadcast(writer.values[factor], axes) for factor in factors)
            writer.line(f"{totals[0].text} = tl.fma({sides}, {old[0].text})")
            return
        new = masked_operands(writer, node, axes)
        if totals[0].axes != axes:
            new = [value.text for value in _across_lanes(writer, node, new, axes)]
        function = as_function(node.combiner, node)
        operands = [*(value.text for value in old), *new]
        if isinstance(node.combiner, Function):
            results = [writer.fresh("v") for _ in totals]
            writer.line(f"{', '.join(results)} = {writer.function(function)}({', '.join(operands)})")
            results = [_with_shape(writer, Value(name, totals[0].axes)) for name in results]
        else:
            assert isinstance(function.results[0], Compute)
            results = [writer.assign(elementwise.compute(function.results[0], operands, writer.assign))]
        if node in self.row_maxima:
            self._rescale(node, Value(results[0], totals[0].axes))
        for total, result in zip(totals, results):
            writer.line(f"{total.text} = {result}")

    def _scaled(self, node: AxisOp, row_max: Reduce) -> Value:
        """The total so far, relative to the current trip's shift."""
        writer, total, scale = self.writer, self.totals[node][0], self.scales[row_max]
        per_thread = prod(map(writer.schedule.block, total.axes)) // (32 * writer.schedule.num_warps)
        if isinstance(node, Dot) and node.dtype is F32 and row_max in self.lagging and per_thread >= 16:
            product = assembly.scaled_unless_one(total.text, writer.broadcast(scale, total.axes), per_thread)
            return Value(writer.assign(product), total.axes)
        scaled = f"{{0}} * {{1}}.to({TYPES[node.dtype]})"
        template = f"tl.where({{1}} == 0, {literal(0, node.dtype)}, {scaled})" if self.selects_weights else scaled
        return writer.combine(template, total, scale)

    def _rescale(self, row_max: Reduce, new: Value) -> None:
        """Until a row has a score above -inf, shifting it by zero keeps its sums at zero.

        With a select they are left to become NaN, as the source has it, and the first finite score clears them.
        """
        writer, old = self.writer, self.lagging.get(row_max, self.totals[row_max][0])
        if row_max in self.lagging:
            new = writer.combine(f"tl.where({{1}} - {{0}} <= {_LAG}, {{0}}, {{1}})", old, new)
        if self.selects_weights:
            shift, drop = new, self._drop(row_max, old, new)
        else:
            shift = writer.combine(
                f"tl.where({{0}} == {literal(-inf, row_max.dtype)}, {literal(0, row_max.dtype)}, {{0}})", new
            )
            drop = writer.combine("{} - {}", old, shift)
        self.scales[row_max], writer.values[row_max] = self._exponential(row_max, drop), shift
        if row_max in self.lagging:
            writer.line(f"{old.text} = {new.text}")

    def _drop(self, row_max: Reduce, old: Value, new: Value) -> Value:
        return self.writer.combine(f"tl.where({{0}} == {{1}}, {literal(0, row_max.dtype)}, {{0}} - {{1}})", old, new)

    def _exponential(self, row_max: Reduce, x: Value) -> Value:
        """In the base that the weights have."""
        weight = exponential_of(self.writer.kernel, row_max)
        assert isinstance(weight, Compute)
        return Value(self.writer.assign(elementwise.compute(weight, [x.text], self.writer.assign)), x.axes)

    def finish(self) -> None:
        writer = self.writer
        for node, totals in self.totals.items():
            if isinstance(node, Reduce):
                totals = _across_lanes(writer, node, [total.text for total in totals], totals[0].axes)
            row_max = self.loop.online.get(node)
            if row_max and row_max in self.lagging:
                behind = self._exponential(row_max, self._drop(row_max, self.lagging[row_max], self.totals[row_max][0]))
                totals = [writer.combine(f"{{}} * {{}}.to({TYPES[node.dtype]})", totals[0], behind)]
            if row_max and not self.selects_weights:  # exp(-inf - -inf) is NaN
                template = f"tl.where({{}} == {literal(-inf, row_max.dtype)}, {literal(nan, node.dtype)}, {{}})"
                totals = [writer.combine(template, self.totals[row_max][0], totals[0])]
            writer.values[node] = pack(totals)
