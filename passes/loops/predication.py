"""A choice between an array and a small update of it becomes an update that may change nothing.

`vmap` makes such choices of every `cond` and `while_loop`. As written, they copy the whole array on each trip.
"""

from __future__ import annotations

from hlo.builder import Builder
from hlo.ir import Computation, Instruction, Module
from hlo.kernel.lower.reductions import combiner_opcode
from hlo.kernel.lower.updates import is_unique, new_values, overwrites
from hlo.passes.fusion.outline import scheduled_computations
from hlo.passes.options import Options
from hlo.shape import array

_SPARSE = 8  # an array this many times as large as what is written to it is worth updating in place


def predicate_updates(module: Module, options: Options) -> bool:
    """Needs core HLO. Ensures that no loop of kernels selects between an array and a few small updates of it."""
    changed = False
    for computation in scheduled_computations(module):
        for op in computation.post_order() if computation is not module.entry else ():
            if op.opcode != "select" or op not in computation.instructions:
                continue
            for side in (1, 2):
                chain = _chain(op.operands[side], op.operands[3 - side])
                if chain and options.allows("predicate_update", op):
                    _rewrite(computation, op, chain, is_negated=side == 2)
                    changed = True
                    break
    return changed


def _chain(updated: Instruction, old: Instruction) -> list[Instruction]:
    """The updates and reshapes that lead from `old` to `updated`, if they write little and nothing else needs them."""
    chain, written, x = [], 0, updated
    while x is not old:
        is_update = x.opcode == "dynamic-update-slice" or (x.opcode == "scatter" and _can_be_predicated(x))
        if not (is_update or x.opcode == "reshape") or len(x.users) > 1:
            return []
        written += new_values(x)[0].shape.size if is_update else 0
        chain.append(x)
        x = x.operands[0]
    return chain[::-1] if 0 < _SPARSE * written < old.shape.size else []


def _can_be_predicated(scatter: Instruction) -> bool:
    if scatter.shape.is_tuple:
        return False
    is_sum = combiner_opcode(scatter.attributes["to_apply"]) == "add" and scatter.dtype.kind != "pred"
    return is_sum or overwrites(scatter) or is_unique(scatter)


def _rewrite(computation: Computation, select: Instruction, chain: list[Instruction], *, is_negated: bool) -> None:
    build = Builder(computation, select.metadata)
    predicate, x = select.operands[0], chain[0].operands[0]
    predicate = build.broadcast(predicate, select.dims, range(predicate.shape.rank))
    for op in chain:
        x = build.reshape(x, op.dims)
        if op.opcode != "reshape":
            taken = _window(build, build.reshape(predicate, op.dims), op)
            x = _predicated(build, op, x, build.op("not", taken) if is_negated else taken)
    computation.replace(select, x)


def _predicated(build: Builder, update: Instruction, x: Instruction, taken: Instruction) -> Instruction:
    """The update, made to `x` only where `taken` holds."""
    if update.opcode == "dynamic-update-slice":
        value = build.op("select", taken, update.operands[1], _window(build, x, update))
        return build.computation.add(update.clone([x, value, *update.operands[2:]]))
    _, indices, value = update.operands
    combiner = update.attributes["to_apply"]
    if combiner_opcode(combiner) == "add" and x.dtype.kind != "pred":
        idle = build.splat_like(value, -0.0 if x.dtype.is_float else 0)  # adding it changes no bit
    else:
        idle = _window(build, x, update)
        if not overwrites(update):
            value, combiner = _combined(build, combiner, idle, value), _second(x)
    scatter = update.clone([x, indices, build.op("select", taken, value, idle)])
    scatter.attributes["to_apply"] = combiner
    return build.computation.add(scatter)


def _window(build: Builder, x: Instruction, update: Instruction) -> Instruction:
    """The elements of `x` that the update's new values would land on."""
    dims, attributes = new_values(update)[0].dims, update.attributes
    if update.opcode == "dynamic-update-slice":
        return build.op("dynamic-slice", x, *update.operands[2:], dynamic_slice_sizes=dims)
    window, inserted = attributes.get("update_window_dims", ()), attributes.get("inserted_window_dims", ())
    batching = attributes.get("input_batching_dims", ())
    sizes = (dims[dim] for dim in window)
    return build.op(
        "gather",
        x,
        update.operands[1],
        offset_dims=window,
        collapsed_slice_dims=inserted,
        start_index_map=attributes.get("scatter_dims_to_operand_dims", ()),
        operand_batching_dims=batching,
        start_indices_batching_dims=attributes.get("scatter_indices_batching_dims", ()),
        index_vector_dim=attributes["index_vector_dim"],
        slice_sizes=tuple(1 if dim in (*inserted, *batching) else next(sizes) for dim in range(x.shape.rank)),
    )


def _combined(build: Builder, combiner: Computation, old: Instruction, new: Instruction) -> Instruction:
    """A plain combiner, applied to whole arrays."""
    values = dict(zip(combiner.parameters, (old, new)))
    for op in combiner.post_order():
        if op.opcode == "constant":
            values[op] = build.broadcast(build.computation.add(op.clone(())), old.dims, ())
        elif op not in values:
            operands = (values[operand] for operand in op.operands)
            values[op] = build.op(op.opcode, *operands, shape=array(op.dtype, old.dims), **op.attributes)
    return values[combiner.root]


def _second(like: Instruction) -> Computation:
    computation = Computation("overwrite")
    _, computation.root = (computation.add_parameter(array(like.dtype), name) for name in "xy")
    return computation
