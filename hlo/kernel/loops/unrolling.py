"""Each item's share of an array, and reductions, dots and scatters over it: along an axis, or else term by term."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from hlo.dtypes import F32
from hlo.indexing import ZERO, Expr, Index, Var, constant, delinearize, linearize
from hlo.ir import Instruction
from hlo.kernel.ir import Guard, Node, Refusal, axes_of
from hlo.kernel.loops.ir import MAX_RESIDENT
from hlo.kernel.loops.state import MAX_UNROLLED
from hlo.kernel.loops.tiles import WIDE, Tiles
from hlo.kernel.lower import products, reductions, updates
from hlo.kernel.lower.arithmetic import call, rounded
from hlo.kernel.lower.graph import Graph, tighten
from hlo.kernel.lower.region import Lowering, Request, Steps

_MOST_NODES = 6000  # far more than a kernel that is worth keeping has


@dataclass(frozen=True)
class Share:
    """The elements of an array that one item has: all of them, if the array lacks the batch's dimensions."""

    dims: tuple[int, ...]
    batched: dict[int, Expr]  # the item's index in the dimensions that are the batch's
    tiled: dict[int, Var] = field(default_factory=dict)  # the axes of the dimensions that are not unrolled

    def __post_init__(self) -> None:
        if math.prod(self.dims[dim] for dim in self._own()) > MAX_UNROLLED:
            raise Refusal(f"an item would have more than {MAX_UNROLLED} elements of an array of {list(self.dims)}")

    @property
    def tile(self) -> Expr:
        """Has all the axes of a tile."""
        return sum((axis.expr for axis in self.tiled.values()), ZERO)

    def indices(self) -> Iterator[Index]:
        own = self._own()
        for position in itertools.product(*(range(self.dims[dim]) for dim in own)):
            by_dim = self.batched | dict(zip(own, map(constant, position)))
            by_dim |= {dim: axis.expr for dim, axis in self.tiled.items()}
            yield tuple(by_dim[dim] for dim in range(len(self.dims)))

    def position(self, index: Index) -> Expr | None:
        """Which of `indices` this is, or None if it may be another item's."""
        if any(index[dim] != expr for dim, expr in self.batched.items()):
            return None
        return linearize([index[dim] for dim in self._own()], [self.dims[dim] for dim in self._own()])

    def _own(self) -> list[int]:
        return [dim for dim in range(len(self.dims)) if dim not in self.batched and dim not in self.tiled]


@dataclass(frozen=True)
class Batch:
    dims: tuple[int, ...]
    axis: Var | None
    tiles: Tiles | None = None

    @staticmethod
    def of(dims: tuple[int, ...], *, tiled: bool = False) -> Batch:
        return Batch(dims, Var("item", 0, math.prod(dims) - 1) if dims else None, Tiles() if tiled else None)

    @property
    def item(self) -> Expr:
        return self.axis.expr if self.axis else ZERO

    def share(self, dims: Sequence[int]) -> Share:
        batched = self._batched(dims)
        wide = [dim for dim, size in enumerate(dims) if dim not in batched and WIDE <= size <= MAX_RESIDENT]
        return Share(tuple(dims), batched, self._axes(dims, wide, ()))

    def _batched(self, dims: Sequence[int]) -> dict[int, Expr]:
        real = [dim for dim, size in enumerate(dims) if size > 1]
        runs = (real[start : start + len(self.dims)] for start in range(len(real)))
        found = next((run for run in runs if tuple(dims[dim] for dim in run) == self.dims), [])
        return dict(zip(found, delinearize(self.item, self.dims)))

    def _axes(self, dims: Sequence[int], wide: Sequence[int], taken: Collection[Var]) -> dict[int, Var]:
        axes: dict[int, Var] = {}
        if self.tiles:
            for dim in wide:
                axes[dim] = self.tiles.axis(dims[dim], {*taken, *axes.values()})
        return axes

    def owns_little_of(self, dims: Sequence[int]) -> bool:
        """Whether each item has its own part of such an array, and registers can hold that."""
        with suppress(Refusal):
            return bool(self.share(dims).batched) or self.axis is None
        return False

    def reduce(self, lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
        graph, count = lowering.graph, len(op.operands) // 2
        combiner = reductions.simple_combiner(op.attributes["to_apply"])
        terms, guard = self._terms(reductions.reduced_dims(op), index, guard, may_span=combiner is not None)
        totals = yield from reductions.initial_values(op)
        rows: list[list[Node]] = []
        for inner in terms.indices():
            rows.append([])
            for operand in op.operands[:count]:
                rows[-1].append((yield Request(operand, reductions.reduced_operand_index(op, index, inner), guard)))
        if terms.tiled and not terms.batched:
            return reductions.combine(graph, op, rows[0], totals, _shortest_first(terms))
        if combiner is None:
            for row in rows:
                totals = list(call(graph, op.attributes["to_apply"], [*totals, *row]))
            return reductions.together(graph, op, totals)
        total, start = _tree(graph, combiner, [graph.widen(value) for (value,) in rows]), graph.widen(totals[0])
        if terms.batched and self.axis:
            total = reductions.fold(graph, combiner, total, [*_shortest_first(terms), self.axis])
        if start is not reductions.identity(graph, combiner, total.dtype) or (combiner == "add" and not terms.batched):
            total = graph.compute(combiner, total.dtype, total, start)  # adding zero clears a negative zero
        return graph.convert(total, op.dtype)

    def dot(self, lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
        graph, dtype = lowering.graph, products.total_type(op)
        multiply, add = products.multiply_and_add(dtype)
        terms, guard = self._terms(products.contracted_dims(op), index, guard, may_span=True)
        if terms.batched and terms.tiled:
            raise Refusal("a product sums its items together")
        if graph.size > _MOST_NODES:
            raise Refusal("its body is too large")
        total = graph.constant(0, dtype)
        for inner in terms.indices():
            left = yield Request(op.operands[0], products.dot_operand_index(op, 0, index, inner), guard)
            right = yield Request(op.operands[1], products.dot_operand_index(op, 1, index, inner), guard)
            if axes := _shortest_first(terms):
                may_tile = dtype is F32 and self._are_matrices(left, right, axes)
                return products.sum_of_products(lowering, op, left, right, axes, may_tile=may_tile)
            sides = graph.convert(left, dtype), graph.convert(right, dtype)
            if dtype.is_float:
                total = graph.compute("fma", dtype, *sides, total)
            else:
                total = graph.compute(add, dtype, graph.compute(multiply, dtype, *sides), total)
        if terms.batched and self.axis:
            total = reductions.fold(graph, add, total, [self.axis])
        return rounded(lowering, op, total)

    def _are_matrices(self, left: Node, right: Node, summed: Sequence[Var]) -> bool:
        """Whether each has one axis of its own in a tile. Both may have the items besides."""
        assert self.tiles is not None
        rows, columns = ((side.axes & self.tiles.axes.keys()) - {*summed} for side in (left, right))
        if len(summed) > 1 or rows & columns or min(left.dtype.bits, right.dtype.bits) < 16:
            return False
        counts = sorted((len(own), self.axis in side.axes) for own, side in ((rows, left), (columns, right)))
        return counts == [(0, True), (1, False)] or len(rows) == len(columns) == 1

    def scatter(self, lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
        """As a value: each update in turn is combined with the element if it lands there."""
        if op.shape.is_tuple:
            raise Refusal("its body has a scatter of several arrays")
        graph, update = lowering.graph, op.operands[2]
        value = yield Request(op.operands[0], index, guard)
        share = self.share(update.dims)
        if share.tiled:
            raise Refusal("its body scatters wide rows into an array that is in registers")
        for position in share.indices():
            target, inside = yield from updates.scatter_target(lowering, op, position)
            if not set(share.batched.values()) <= {at for at, wanted in zip(target, index) if at == wanted}:
                raise Refusal("an item scatters into the elements of others")
            lands = tighten(
                [*inside, *(gap for at, wanted in zip(target, index) for gap in (at - wanted, wanted - at))]
            )
            if all(expr.high >= 0 for expr in lands):
                (combined,) = call(graph, op.attributes["to_apply"], [value, (yield Request(update, position, ()))])
                value = graph.where(lands, combined, value)
        return value

    def _terms(self, dims: Sequence[int], index: Index, guard: Guard, *, may_span: bool) -> tuple[Share, Guard]:
        """The terms that one item combines. A result that all items share may have its terms spread among them."""
        batched = {}
        if may_span and self.axis not in axes_of(index):
            batched, guard = self._batched(dims), tuple(expr for expr in guard if self.axis not in axes_of([expr]))
        own = [dim for dim, size in enumerate(dims) if dim not in batched and size > 1]
        is_wide = any(dims[dim] >= WIDE for dim in own) or math.prod(dims[dim] for dim in own) > MAX_UNROLLED
        return Share(tuple(dims), batched, self._axes(dims, own * is_wide, axes_of([*index, *guard]))), guard


def _shortest_first(terms: Share) -> list[Var]:
    return sorted(terms.tiled.values(), key=lambda axis: axis.size)


def _tree(graph: Graph, combiner: str, values: list[Node]) -> Node:
    """Pairwise, as a chain would make each trip wait for every term in turn."""
    while len(values) > 1:
        pairs = [graph.compute(combiner, x.dtype, x, y) for x, y in zip(values[::2], values[1::2])]
        values = pairs + values[2 * len(pairs) :]
    return values[0]


def choose(graph: Graph, values: Sequence[Node], position: Expr) -> Node:
    """`values[position]`. A position that is out of range, as under a guard that fails, gives one of them."""
    first = min(max(position.low, 0), len(values) - 1)
    chosen = values[first]
    for number in range(first + 1, min(position.high + 1, len(values))):
        chosen = graph.compute("select", chosen.dtype, graph.condition(position - number), values[number], chosen)
    return chosen
