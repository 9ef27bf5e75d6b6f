"""Any scatter, deterministically: sort the updates by where they go, fold each run, and write each place once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlo.dtypes import PRED
from hlo.ir import Computation, Instruction
from hlo.kernel.lower.ordered import Cumulative
from hlo.kernel.lower.reductions import identity_value, simple_combiner
from hlo.passes.expand.cumulative import scan
from hlo.passes.expand.expression import (
    Expr,
    counted_loop,
    index_type,
    make_tuple,
    one_or_tuple,
    scalar_computation,
    where,
)
from hlo.passes.expand.scalar_computations import apply_variadic
from hlo.passes.expand.sort_rows import sort_keys, sort_words, take
from hlo.passes.options import Options
from hlo.passes.simplify.ranges import dtype_range


class _Rows(NamedTuple):
    """A scatter in which each update is the start of one row of the target. A place past the last row is dropped."""

    targets: Sequence[Expr]
    places: Expr
    updates: Sequence[Expr]

    @property
    def nowhere(self) -> int:
        return self.targets[0].dims[0]

    def read(self, x: Expr, rows: Expr) -> Expr:
        window = self.updates[0].dims[1:]
        addressing = {"collapsed_slice_dims": (0,), "start_index_map": (0,), "index_vector_dim": 1}
        return x.apply("gather", rows, offset_dims=tuple(range(1, x.rank)), slice_sizes=(1, *window), **addressing)

    def write(self, places: Expr, values: Sequence[Expr]) -> list[Expr]:
        (first, *others), types = self.targets, [x.dtype for x in values] * 2
        return first.apply(
            "scatter",
            *others,
            places,
            *values,
            update_window_dims=tuple(range(1, first.rank)),
            inserted_window_dims=(0,),
            scatter_dims_to_operand_dims=(0,),
            index_vector_dim=1,
            unique_indices=True,
            to_apply=scalar_computation("overwrite", types, lambda *xs: one_or_tuple(xs[len(values) :])),
        ).elements()


def scatter_in_order(
    op: Instruction,
    targets: Sequence[Expr],
    indices: Expr,
    updates: Sequence[Expr],
    combiner: Computation,
    options: Options,
) -> list[Expr]:
    """The results of a scatter that has the dimension numbers of `op`."""
    rows, order = _as_rows(op, targets, indices, updates)
    (places,), sources = sort_keys(rows.places, options)
    rows = rows._replace(places=places, updates=[rows.read(x, sources) for x in rows.updates])
    if not any(old.users or old is combiner.root for old in combiner.parameters[: len(targets)]):
        written = rows.write(_last_of_each_run(rows), apply_variadic(combiner, [*rows.updates, *rows.updates]))
    elif opcode := simple_combiner(combiner):
        written = rows.write(_last_of_each_run(rows), [_running_totals(rows, opcode, options)])
    else:
        written = _fold_in_turn(rows, combiner, options)
    back = sorted(range(len(order)), key=order.__getitem__)
    return [x.reshape([targets[0].dims[dim] for dim in order]).transpose(back) for x in written]


def _as_rows(
    op: Instruction, targets: Sequence[Expr], indices: Expr, updates: Sequence[Expr]
) -> tuple[_Rows, list[int]]:
    """Also the order of the target's dimensions: first those that an index addresses, which number the rows."""
    get, dims, vector_dim = op.attributes.get, targets[0].dims, op.attributes["index_vector_dim"]
    mapped, batching = get("scatter_dims_to_operand_dims", ()), get("input_batching_dims", ())
    addressed = sorted((*mapped, *batching))
    others = [dim for dim in range(len(dims)) if dim not in addressed]
    kept = [dim for dim in range(len(dims)) if dim not in (*get("inserted_window_dims", ()), *batching)]
    window_dim = dict(zip(kept, get("update_window_dims", ())))
    window = [updates[0].dims[window_dim[dim]] if dim in window_dim else 1 for dim in range(len(dims))]
    batch_dims = [dim for dim in range(updates[0].rank) if dim not in window_dim.values()]

    count, batch = math.prod(dims[dim] for dim in addressed), [updates[0].dims[dim] for dim in batch_dims]
    dtype, space = index_type(count + 1), [*batch, *(window[dim] for dim in addressed)]
    place = indices.scalar(0, dtype).broadcast(space, ())
    lands = place.equals(0)
    for number, dim in enumerate(addressed):
        if dim in batching:
            along = get("scatter_indices_batching_dims", ())[batching.index(dim)]
            start = place.positions(along - (along > vector_dim), dtype)
        else:
            start = indices.at(vector_dim, mapped.index(dim)) if vector_dim < indices.rank else indices
            start = start.broadcast(space, range(len(batch)))
            lands &= (start >= 0) & (start <= min(dims[dim] - window[dim], dtype_range(start.dtype)[1]))
        place = place * dims[dim] + start.convert(dtype) + place.positions(len(batch) + number, dtype)

    order = [*addressed, *others]
    update_order = [*batch_dims, *(window_dim[dim] for dim in order if dim in window_dim)]
    rows = _Rows(
        [x.transpose(order).reshape([count, *(dims[dim] for dim in others)]) for x in targets],
        where(lands, place, count).reshape([math.prod(space)]),
        [x.transpose(update_order).reshape([math.prod(space), *(window[dim] for dim in others)]) for x in updates],
    )
    return rows, order


def _differs_from_neighbour(places: Expr, step: int) -> Expr:
    return places.differs(places.pad(-1, [(-step, step)]))


def _last_of_each_run(rows: _Rows) -> Expr:
    return where(_differs_from_neighbour(rows.places, 1), rows.places, rows.nowhere)


def _running_totals(rows: _Rows, opcode: str, options: Options) -> Expr:
    """A scan that starts afresh with each run, from what the target holds."""
    (target,), (values,) = rows.targets, rows.updates
    starts = _differs_from_neighbour(rows.places, -1).broadcast(values.dims, [0])
    values = where(starts, rows.read(target, rows.places).apply(opcode, values), values)

    def combine(started: Expr, total: Expr, starts: Expr, value: Expr) -> Expr:
        return make_tuple([started | starts, where(starts, value, total.apply(opcode, value))])

    combiner = scalar_computation("within_runs", [PRED, values.dtype] * 2, combine)
    initials = [starts.scalar(False), values.scalar(identity_value(opcode, values.dtype))]
    return scan([starts, values], initials, combiner, Cumulative(0, reverse=False), options)[1]


def _fold_in_turn(rows: _Rows, combiner: Computation, options: Options) -> list[Expr]:
    """For a combiner that may not be associative: all runs side by side, each one update at a time."""
    (count,), arrays = rows.places.dims, len(rows.targets)
    runs = min(count, rows.nowhere)
    position = rows.places.positions(0, index_type(2 * count))
    # The runs' starts, and then the end of the last. Dropped updates come after that, and count as a run.
    starts = sort_words(where(_differs_from_neighbour(rows.places, -1), position, count), options)
    starts = starts.pad(count, [(0, 1)])
    start, end = starts.slice(0, 0, runs), starts.slice(0, 1, runs + 1)
    places = where(start < count, take(rows.places, start), rows.nowhere)
    lengths = where(places < rows.nowhere, end - start, 0)

    def step(turn: Expr, start: Expr, lengths: Expr, *state: Expr) -> Sequence[Expr]:
        totals, updates = state[:arrays], state[arrays:]
        combined = apply_variadic(combiner, [*totals, *(rows.read(x, start + turn) for x in updates)])
        has_more = (lengths > turn).broadcast(totals[0].dims, [0])
        return start, lengths, *(where(has_more, new, old) for new, old in zip(combined, totals)), *updates

    state = [start, lengths, *(rows.read(x, places) for x in rows.targets), *rows.updates]
    totals = counted_loop(lengths.reduce("maximum", 0, [0]), state, step)[2 : 2 + arrays]
    return rows.write(places, totals)
