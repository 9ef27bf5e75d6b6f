"""Lowering of the roots that update a buffer in place: dynamic-update-slice and scatter."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Protocol

from hlo.dtypes import BF16, F16, F32, F64, S32, S64, U32, U64
from hlo.indexing import ZERO, Expr, Index, address
from hlo.ir import Instruction
from hlo.kernel.ir import Buffer, Guard, Node, Store
from hlo.kernel.lower.arithmetic import call
from hlo.kernel.lower.graph import tighten
from hlo.kernel.lower.reductions import simple_combiner
from hlo.kernel.lower.region import Lowering, Request
from hlo.kernel.lower.views import clamped_starts, index_vector
from hlo.shape import Shape

Stores = Generator[Request, Node, list[Store]]
_ATOMIC_INTEGERS = frozenset({S32, U32, S64, U64})


class _Options(Protocol):
    """What is read here of the passes' options, which `hlo` may not import."""

    @property
    def strict(self) -> bool: ...


def update_of(root: Instruction) -> tuple[Instruction, int] | None:
    """The op that gives `root` by updating one of its operands, and that operand's number."""
    if root.opcode == "get-tuple-element" and root.operands[0].opcode == "scatter":
        return root.operands[0], root.attributes["index"]
    return (root, 0) if root.opcode in ("dynamic-update-slice", "scatter") else None


def new_values(update: Instruction) -> Sequence[Instruction]:
    """The operands that hold what an update writes. Its kernel runs over their elements."""
    return update.operands[len(update.operands) // 2 + 1 :] if update.opcode == "scatter" else update.operands[1:2]


def is_unique(scatter: Instruction) -> bool:
    """Whether no two updates can land on one element."""
    attributes, indices = scatter.attributes, scatter.operands[len(scatter.operands) // 2]
    apart = (attributes["index_vector_dim"], *attributes.get("scatter_indices_batching_dims", ()))
    return bool(attributes.get("unique_indices")) or all(
        size == 1 for dim, size in enumerate(indices.dims) if dim not in apart
    )


def overwrites(scatter: Instruction) -> bool:
    combiner = scatter.attributes["to_apply"]
    return len(combiner.parameters) == 2 and combiner.root is combiner.parameters[1]


def is_direct(scatter: Instruction, options: _Options) -> bool:
    """Whether one kernel can do the scatter as it stands."""
    if is_unique(scatter):
        return True
    combiner = simple_combiner(scatter.attributes["to_apply"])
    if scatter.dtype in _ATOMIC_INTEGERS and combiner not in (None, "multiply"):
        return True
    # Float atomics add in any order, and racing writes leave any one of the values.
    return not options.strict and (
        overwrites(scatter) or (combiner == "add" and scatter.dtype in (F16, BF16, F32, F64))
    )


def update_slice(lowering: Lowering, op: Instruction, index: Index, outputs: Sequence[tuple[Buffer, Shape]]) -> Stores:
    ((buffer, shape),), (target, update, *starts) = outputs, op.operands
    origin = yield from clamped_starts(lowering, starts, target.dims, update.dims)
    place = address([expr + start for expr, start in zip(index, origin)], shape.strides)
    return [lowering.graph.make(Store, buffer.dtype, buffer, place, (), (yield Request(update, index, ())), None)]


def scatter(lowering: Lowering, op: Instruction, index: Index, outputs: Sequence[tuple[Buffer, Shape]]) -> Stores:
    graph = lowering.graph
    target, guard = yield from scatter_target(lowering, op, index)
    values = []
    for update in new_values(op):
        values.append((yield Request(update, index, ())))
    places = [(buffer, address(target, shape.strides), guard) for buffer, shape in outputs]
    atomic = None
    if is_unique(op):
        values = list(call(graph, op.attributes["to_apply"], [*(graph.load(*place) for place in places), *values]))
    elif not overwrites(op):
        atomic = simple_combiner(op.attributes["to_apply"])
        assert atomic, "scatters that are not direct are expanded before fusion"
    positions = index if atomic else ()
    return [graph.make(Store, x.dtype, *place, x, atomic, positions) for place, x in zip(places, values, strict=True)]


def scatter_target(lowering: Lowering, op: Instruction, index: Index) -> Generator[Request, Node, tuple[Index, Guard]]:
    """The element that the update at `index` goes to, and the guard that drops a window that is out of bounds."""
    attributes, operand, indices = op.attributes, op.operands[0], op.operands[len(op.operands) // 2]
    window_dims, vector_dim = attributes.get("update_window_dims", ()), attributes["index_vector_dim"]
    batching = attributes.get("input_batching_dims", ())
    dropped = (*attributes.get("inserted_window_dims", ()), *batching)
    batch = [expr for dim, expr in enumerate(index) if dim not in window_dims]
    windowed = dict(zip((dim for dim in range(operand.shape.rank) if dim not in dropped), window_dims))
    target = [index[windowed[dim]] if dim in windowed else ZERO for dim in range(operand.shape.rank)]
    for dim, indices_dim in zip(batching, attributes.get("scatter_indices_batching_dims", ())):
        target[dim] = batch[indices_dim - (indices_dim > vector_dim)]
    guard: list[Expr] = []
    for component, dim in enumerate(attributes.get("scatter_dims_to_operand_dims", ())):
        slack = operand.dims[dim] - (op.operands[-1].dims[windowed[dim]] if dim in windowed else 1)
        value = yield Request(indices, index_vector(batch, indices, vector_dim, component), ())
        start = lowering.graph.clamped_index(value, -1, slack + 1)
        target[dim] += start
        guard += start, slack - start
    return tuple(target), tighten(guard)
