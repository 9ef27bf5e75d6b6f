"""Scatters of many updates into a small array, such as a histogram, spread over several copies of it."""

import math

from hlo.dtypes import S32
from hlo.ir import Instruction, Module
from hlo.kernel.lower.reductions import identity_value, simple_combiner
from hlo.kernel.lower.updates import is_unique
from hlo.passes.expand.expression import Expr, concatenate, flat_positions, index_type
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options
from hlo.passes.simplify.match import is_positive_zero

_SPREAD_BYTES = 1 << 18  # atomics on one cache line take turns, and this many lines keep the whole L2 cache busy
_FEWEST_UPDATES = 1 << 16  # fewer wait less than the launch that adds the copies up
_UPDATES_PER_PLACE = 8  # in each copy, so that those cost little to fill and to read
_FEWEST_COPIES = 4
_RUN = 1024  # neighbouring updates share a copy, as one program makes them


def spread_crowded_scatters(module: Module, options: Options) -> bool:
    """Needs: every scatter is direct. On a GPU, gives atomic updates more places to go, and combines those after."""
    if not options.target.has_atomics:
        return False

    def spread(op: Instruction, target: Expr, indices: Expr, updates: Expr, *_: Expr) -> Expr | None:
        combiner = simple_combiner(op.attributes["to_apply"])
        if not combiner or is_unique(op) or (op.dtype.is_float and not is_positive_zero(target.instruction)):
            return None  # adding the zero of an untouched place would lose a target's negative zero
        count = math.prod(updates.dims)
        copies = min(_SPREAD_BYTES // op.shape.nbytes, count // (_UPDATES_PER_PLACE * op.shape.size), count // _RUN)
        if count < _FEWEST_UPDATES or copies < _FEWEST_COPIES or not options.allows("spread-scatter", op):
            return None
        start = identity_value(combiner, op.dtype)
        totals = _scatter_to_copies(op, target.scalar(start).broadcast((copies, *op.dims), ()), indices, updates)
        return target.apply(combiner, totals.reduce(combiner, start, [0]))

    return expand(module, {"scatter": spread})


def _scatter_to_copies(op: Instruction, copies: Expr, indices: Expr, updates: Expr) -> Expr:
    """The scatter with one more index, in front, that picks the copy."""
    attributes, vector_dim = op.attributes, op.attributes["index_vector_dim"]
    dims = [*indices.dims[:vector_dim], 1, *indices.dims[vector_dim + 1 :]]
    indices = indices.reshape(dims) if vector_dim == indices.rank else indices
    dtype = S32 if indices.dtype.bits < 32 else indices.dtype
    window = math.prod(updates.dims[dim] for dim in attributes.get("update_window_dims", ()))
    positions = flat_positions(indices.scalar(0).broadcast(dims, ()), index_type(math.prod(dims)))
    runs = positions.apply("divide", positions.like(max(_RUN // window, 1)))
    picks = runs.apply("remainder", runs.like(copies.dims[0])).convert(dtype)

    def shifted(name: str) -> tuple[int, ...]:
        return tuple(dim + 1 for dim in attributes.get(name, ()))

    changed = {name: (0, *shifted(name)) for name in ("inserted_window_dims", "scatter_dims_to_operand_dims")}
    changed |= {"input_batching_dims": batching} if (batching := shifted("input_batching_dims")) else {}
    kept = {name: value for name, value in attributes.items() if name != "indices_are_sorted"}
    return copies.apply("scatter", concatenate([picks, indices.convert(dtype)], vector_dim), updates, **kept | changed)
