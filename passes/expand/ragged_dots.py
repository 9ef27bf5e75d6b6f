"""`ragged-dot` as grouped products, which multiply each row by its own group's matrix alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from hlo.builder import Builder
from hlo.dtypes import S32, DType
from hlo.ir import Computation, Instruction, Module
from hlo.kernel.lower.products import total_type
from hlo.passes.expand.expression import Expr, concatenate, where
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options
from hlo.ragged_dots import RaggedDims
from hlo.shape import array

_TILE_ROWS = (16, 32, 64, 128)
_TILES_TO_A_GROUP = 2  # at least, on average: each group's last tile is half empty


def expand_ragged_dots(module: Module, options: Options) -> bool:
    """Ensures: a `ragged-dot` that is left contracts the rows of two real matrices, which have several rows a group."""
    return expand(module, {"ragged-dot": _expansion})


def remove_ragged_dots(module: Module) -> None:
    """For XLA, which lacks the op on a CPU."""
    expand(module, {"ragged-dot": partial(_expansion, may_skip=False)})


def fuse_ragged_dots(module: Module, options: Options) -> bool:
    """Needs core HLO. Each `ragged-dot` becomes a fusion whose kernel skips the rows of the other groups."""

    def fused(op: Instruction, lhs: Expr, rhs: Expr, sizes: Expr) -> Expr:
        operands = [lhs, rhs, *_bounds(sizes, lhs.dims[0])]
        body = Computation("fused_ragged_dot")
        x, y, *bounds = (
            Expr(Builder(body, op.metadata), body.add_parameter(operand.instruction.shape)) for operand in operands
        )
        # A bound that is read as an index has a known range, so that the mask is one that back ends can skip by.
        places = Expr(x.builder, x.builder.iota([x.dims[0] + 1], 0))
        body.root = _masked_products(op, op.dtype, x, y, *(_rows(places, bound) for bound in bounds)).instruction
        return lhs.apply("fusion", *operands[1:], shape=op.shape, kind="kOutput", calls=body)

    return expand(module, {"ragged-dot": fused})


def _expansion(op: Instruction, lhs: Expr, rhs: Expr, sizes: Expr, *, may_skip: bool = True) -> Expr | None:
    dims = RaggedDims.of(op.attributes, lhs.rank, rhs.rank)
    if dims.mode == "batch":
        numbers = {
            key: value for key, value in op.attributes.items() if key.endswith(("batch_dims", "contracting_dims"))
        }
        return lhs.apply("dot", rhs, shape=op.shape, **numbers, **_precision(op))
    if not all(x.shape.size for x in (op, *op.operands)):
        return lhs.scalar(0, op.dtype).broadcast(op.dims, ())
    # Every run of the ragged dimension becomes a stretch of the rows of one matrix, with groups of its own.
    runs, groups = math.prod(lhs.dims[dim] for dim in dims.outer), sizes.dims[-1]
    length = math.prod(lhs.dims[dim] for dim in dims.walked) // runs
    is_plain = lhs.rank == rhs.rank == 2 and sizes.rank == 1 and dims.contracting == ((0,), (0,))
    skips = may_skip and dims.mode == "contracting" and op.dtype.kind != "complex" and length > max(_TILE_ROWS)
    if is_plain and skips:
        return None
    sizes = sizes.repeat(0, runs) if sizes.rank == 1 else sizes.reshape([runs, groups])
    starts, ends = (x * (length // lhs.dims[dims.ragged]) for x in _bounds(sizes, lhs.dims[dims.ragged]))
    starts, ends = ((x + x.positions(0) * length).reshape([runs * groups]) for x in (starts, ends))
    batch = math.prod(lhs.dims[dim] for dim in dims.batch[0])
    if dims.mode == "free":
        rows = _merged(lhs, dims.walked, dims.contracting[0])
        matrices = _merged(rhs, (*dims.batch[1], *dims.group), dims.contracting[1], dims.free[1])
        number = starts.positions(0)
        owners = number / (runs // batch * groups) * groups + number % groups
        return _tiled_products(op, rows, matrices, starts, ends, owners).reshape(op.dims)
    x, y = _merged(lhs, dims.walked, dims.free[0]), _merged(rhs, (*dims.batch[1], *dims.contracting[1]), dims.free[1])
    dtype = op.dtype if runs == batch else total_type(op)
    parts = (
        _summed_rows(op, dtype, x, y, starts, ends, runs) if skips else _masked_products(op, dtype, x, y, starts, ends)
    )
    parts = parts.reshape([batch, runs // batch, groups, x.dims[1] * y.dims[1]])
    return parts.reduce("add", 0, [1]).convert(op.dtype).swap(0, 1).reshape(op.dims)


def _bounds(sizes: Expr, length: int) -> tuple[Expr, Expr]:
    """Where each group starts and ends. Groups that reach past the end are cut short."""
    if sizes.dtype.bits > 32 or (sizes.dtype.kind == "unsigned" and sizes.dtype.bits == 32):
        sizes = sizes.maximum(0).minimum(length)
    table = sizes.convert(S32).maximum(0).minimum(length).repeat(-2, sizes.dims[-1])
    earlier, own = table.positions(-1), table.positions(-2)
    starts, ends = (where(counts, table, 0).reduce("add", 0, [-1]) for counts in (earlier < own, earlier <= own))
    return starts.minimum(length), ends.minimum(length)


def _tiled_products(op: Instruction, rows: Expr, matrices: Expr, starts: Expr, ends: Expr, owners: Expr) -> Expr:
    """Cuts each group into tiles of rows, and makes a batch of products of a tile and its group's matrix.

    A group's last tile runs on into the rows of the next, and those results are never read.
    """
    count, groups = rows.dims[0], starts.dims[0]
    fitting = [size for size in _TILE_ROWS if size * groups * _TILES_TO_A_GROUP <= count]
    height = min(max(fitting, default=min(_TILE_ROWS)), count)
    most = min(groups, count) + (count - min(groups, count)) // height
    first_tiles, last_tiles = _bounds((ends - starts + (height - 1)) / height, most)

    def top(tile: Expr, group: Expr) -> Expr:
        return (_rows(starts, group) + (tile - _rows(first_tiles, group)) * height).minimum(count - height)

    tile, group = _group_of_each(most, last_tiles)
    tiles = _rows(rows, top(tile, group), height)
    numbers = {"lhs_contracting_dims": (2,), "rhs_contracting_dims": (1,)}
    products = _batched_dot(op, op.dtype, tiles, _rows(matrices, _rows(owners, group)), matrices.dims[2], **numbers)

    row, group = _group_of_each(count, ends)
    start = _rows(starts, group)
    tile = _rows(first_tiles, group) + (row - start).maximum(0) / height
    results = _rows(products.reshape([most * height, matrices.dims[2]]), tile * height + row - top(tile, group))
    return where(((start <= row) & (row < _rows(ends, group))).repeat(1, results.dims[1]), results, 0)


def _group_of_each(count: int, ends: Expr) -> tuple[Expr, Expr]:
    """The numbers below `count`, and for each the first group that ends after it, or else the last."""
    table = ends.repeat(0, count)
    group = (table <= table.positions(0)).convert(S32).reduce("add", 0, [1]).minimum(ends.dims[0] - 1)
    return group.positions(0), group


def _summed_rows(op: Instruction, dtype: DType, x: Expr, y: Expr, starts: Expr, ends: Expr, runs: int) -> Expr:
    """A plain `ragged-dot`. If there are several runs, a further group takes the rows that each has left over."""
    sizes = (ends - starts).reshape([runs, starts.dims[0] // runs])
    groups = sizes.dims[1]
    if runs > 1:
        sizes = concatenate([sizes, (x.dims[0] // runs - sizes.reduce("add", 0, [1])).repeat(1, 1)], 1)
    numbers = {"lhs_contracting_dims": (0,), "rhs_contracting_dims": (0,), "lhs_ragged_dims": (0,)}
    flat = sizes.reshape([math.prod(sizes.dims)])
    shape = array(dtype, (*flat.dims, x.dims[1], y.dims[1]))
    parts = x.apply("ragged-dot", y, flat, shape=shape, **numbers, **_precision(op))
    return parts.reshape([*sizes.dims, *shape.dims[1:]]).slice(1, 0, groups)


def _masked_products(op: Instruction, dtype: DType, x: Expr, y: Expr, starts: Expr, ends: Expr) -> Expr:
    """For each group, `x.T @ y` with all other rows taken as zero."""

    def masked(side: Expr) -> Expr:
        copies = side.repeat(0, starts.dims[0])
        start, end = (bound.broadcast(copies.dims, [0]) for bound in (starts, ends))
        return where((start <= copies.positions(1)) & (copies.positions(1) < end), copies, 0)

    numbers = {"lhs_contracting_dims": (1,), "rhs_contracting_dims": (1,)}
    return _batched_dot(op, dtype, masked(x), masked(y), y.dims[1], **numbers)


def _batched_dot(op: Instruction, dtype: DType, x: Expr, y: Expr, columns: int, **numbers: tuple[int]) -> Expr:
    shape = array(dtype, (x.dims[0], x.dims[3 - numbers["lhs_contracting_dims"][0]], columns))
    return x.apply("dot", y, shape=shape, lhs_batch_dims=(0,), rhs_batch_dims=(0,), **numbers, **_precision(op))


def _precision(op: Instruction) -> dict[str, Any]:
    return {key: value for key, value in op.attributes.items() if key in ("operand_precision", "algorithm")}


def _merged(x: Expr, *groups: Sequence[int]) -> Expr:
    """`x` with one dimension for each group of its own."""
    sizes = [math.prod(x.dims[dim] for dim in group) for group in groups]
    return x.transpose(dim for group in groups for dim in group).reshape(sizes)


def _rows(x: Expr, indices: Expr, run: int | None = None) -> Expr:
    """`x[i]` for each of a list of indices, or `x[i : i + run]`."""
    return x.apply(
        "gather",
        indices,
        offset_dims=tuple(range(1, x.rank + bool(run))),
        collapsed_slice_dims=() if run else (0,),
        start_index_map=(0,),
        index_vector_dim=1,
        slice_sizes=(run or 1, *x.dims[1:]),
    )
