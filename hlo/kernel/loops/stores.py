"""Lowers the changes that a loop makes to an array in memory into stores."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from hlo.dtypes import PRED, S32
from hlo.indexing import ZERO, Expr, Index, address, delinearize, linearize
from hlo.ir import Instruction, branches
from hlo.kernel.ir import Buffer, Guard, Node, Refusal, Store
from hlo.kernel.loops.changes import Case, Change, is_write_only, may_collide
from hlo.kernel.loops.unrolling import Batch
from hlo.kernel.lower import updates
from hlo.kernel.lower.arithmetic import call
from hlo.kernel.lower.graph import Graph, tighten
from hlo.kernel.lower.region import Lowering, Request, Steps
from hlo.kernel.lower.views import clamped_starts
from hlo.shape import Shape


def reshaped(index: Index, old: Sequence[int], new: Sequence[int]) -> Index:
    return index if tuple(old) == tuple(new) else delinearize(linearize(index, old), new)


@dataclass(eq=False)
class Array:
    """A result of the fusion that the loop reads or writes in memory."""

    buffer: Buffer
    shape: Shape
    read: list[Index] = field(default_factory=list)
    written: dict[Store, Index] = field(default_factory=dict)
    conditions: dict[Store, list[Node]] = field(default_factory=dict)  # predicates without which a store does nothing

    def store(self, graph: Graph, index: Index, value: Node, guard: Guard = ()) -> Store:
        return graph.make(Store, self.buffer.dtype, self.buffer, address(index, self.shape.strides), guard, value, None)


def lower_change(
    lowering: Lowering, batch: Batch, change: Change, array: Array
) -> Generator[Request, Node, list[Store]]:
    """A store for each element of one item's share of an update. What it combines with is read as a value."""
    graph, op = lowering.graph, change.op
    update = updates.new_values(op)[0]
    share = batch.share(update.dims)
    if may_collide(change) and not _keeps_items_apart(op, {*share.batched, *share.tiled}):
        raise Refusal("the items scatter into one another's elements")
    stores: list[Store] = []
    earlier: list[tuple[Index, Guard, Node]] = []
    for position in share.indices():
        target, guard = yield from _target(lowering, op, position)
        value = yield Request(update, position, ())
        if not is_write_only(change):
            old = yield Request(op.operands[0], target, guard)
            for other, inside, combined in earlier if may_collide(change) else ():
                old = _if_same(graph, other, target, inside, combined, old)
            (value,) = call(graph, op.attributes["to_apply"], [old, value])
            earlier.append((target, guard, value))
        index, conditions = reshaped(target, op.dims, array.shape.dims), []
        for case in change.cases:
            conditions.append((yield from _is_taken(graph, case, index, guard, array)))
        guard = tighten([*guard, *(graph.indirect(graph.convert(x, S32), 0, 1).expr - 1 for x in conditions)])
        stores.append(array.store(graph, index, value, guard))
        array.written[stores[-1]], array.conditions[stores[-1]] = index, conditions
    return stores


def _keeps_items_apart(scatter: Instruction, batched: set[int]) -> bool:
    """Whether the updates that differ along these dimensions go to different elements."""
    attributes = scatter.attributes
    window = attributes.get("update_window_dims", ())
    rows = [dim for dim in range(scatter.operands[2].shape.rank) if dim not in window]
    apart = {
        rows[dim - (dim > attributes["index_vector_dim"])]
        for dim in attributes.get("scatter_indices_batching_dims", ())
    }
    dropped = (*attributes.get("inserted_window_dims", ()), *attributes.get("input_batching_dims", ()))
    kept = [dim for dim in range(scatter.shape.rank) if dim not in dropped]
    apart |= {own for own, dim in zip(window, kept) if scatter.operands[2].dims[own] == scatter.dims[dim]}
    return batched <= apart


def _target(lowering: Lowering, op: Instruction, position: Index) -> Generator[Request, Node, tuple[Index, Guard]]:
    if op.opcode == "dynamic-update-slice":
        origin = yield from clamped_starts(lowering, op.operands[2:], op.dims, op.operands[1].dims)
        return tuple(expr + start for expr, start in zip(position, origin)), ()
    target, guard = yield from updates.scatter_target(lowering, op, position)
    # A window that spans its dimension starts at zero or is dropped. Saying so shows whose elements they are.
    pinned = {x: ZERO for expr in guard for x in expr.variables if expr == x.expr and expr * -1 in guard}
    return tuple(expr.substitute(pinned) for expr in target), guard


def _if_same(graph: Graph, first: Index, second: Index, guard: Guard, same: Node, different: Node) -> Node:
    gaps: list[Expr] = [gap for a, b in zip(first, second) for gap in (a - b, b - a)]
    lands = tighten([*guard, *gaps])
    return graph.where(lands, same, different) if all(expr.high >= 0 for expr in lands) else different


def _is_taken(graph: Graph, case: Case, index: Index, guard: Guard, array: Array) -> Steps:
    fork, number = case
    selector = fork.operands[0]
    if selector.dims:
        chosen = yield Request(selector, reshaped(index, array.shape.dims, selector.dims), guard)
    else:
        chosen = yield Request(selector, (), ())
    if chosen.dtype is PRED:
        return graph.compute("not", PRED, chosen) if number else chosen

    def compare(direction: str, value: int) -> Node:
        return graph.compute("compare", PRED, chosen, graph.constant(value, S32), direction=direction)

    if number < len(branches(fork)) - 1:
        return compare("EQ", number)
    return graph.compute("or", PRED, compare("LT", 0), compare("GE", number))
