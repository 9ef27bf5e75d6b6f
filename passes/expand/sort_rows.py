"""Sorts along the last dimension, built from the sorts that one kernel can do.

On a GPU, a long row is sorted in blocks, and then pairs of runs are merged until one is left. Each tile of a merge
is independent: a search finds which parts of the two runs it holds, and a bitonic network merges those.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlo import marks
from hlo.dtypes import S32
from hlo.passes.expand.expression import Expr, index_type, make_tuple, scalar_computation, where
from hlo.passes.expand.sort_keys import word_type
from hlo.passes.options import Options
from hlo.passes.simplify.ranges import dtype_range

Precedes = Callable[[Sequence[Expr], Sequence[Expr]], Expr]

_WORDS_BLOCK = 4096  # twice this sorts 2**22 numbers 4% sooner, and compiles 50% longer
_COMPARATOR_BLOCK = 512  # Triton takes time that grows with the square of the size of a network
_PROBE_BITS = 5
_PROBES = 1 << _PROBE_BITS  # in each round of a search: a warp's worth


def _ascending(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    return left[0] < right[0]


def take(x: Expr, positions: Expr) -> Expr:
    """The elements at `positions` in each row of `x`. A row's positions may span several dimensions."""
    last = x.rank - 1
    return x.apply(
        "gather",
        positions,
        offset_dims=(),
        collapsed_slice_dims=(last,),
        start_index_map=(last,),
        operand_batching_dims=tuple(range(last)),
        start_indices_batching_dims=tuple(range(last)),
        index_vector_dim=positions.rank,
        slice_sizes=(1,) * x.rank,
    )


def sort_words(words: Expr, options: Options) -> Expr:
    """Signed integers in ascending order."""
    length, block = words.dims[-1], _block(words.dims[-1], _WORDS_BLOCK, options)
    (words,) = _sort([pad_rows(words, dtype_range(words.dtype)[1], block)], _ascending, block)
    return words.slice(-1, 0, length)


class Sorted(NamedTuple):
    values: Sequence[Expr]
    positions: Expr  # where each came from


def sort_keys(keys: Expr, options: Options, positions: Expr | None = None, limit: int | None = None) -> Sorted:
    """Signed integers in ascending order. Ties go by `positions`, which are distinct and under `limit`."""
    limit = limit or keys.dims[-1]
    if positions is None:
        positions = keys.positions(-1, index_type(limit))
    shift = (limit - 1).bit_length()
    if keys.dtype.bits + shift > 64:
        return sort_stably([keys], _ascending, options, positions, limit)
    word = word_type(keys.dtype.bits + shift)
    shift = word.bits - keys.dtype.bits  # a whole register for each half, where there are two
    words = sort_words((keys.convert(word) << shift) | positions.convert(word), options)
    keys = words.apply("shift-right-arithmetic", words.like(shift)).convert(keys.dtype)
    return Sorted([keys], (words & ((1 << shift) - 1)).convert(positions.dtype))


def order_by(keys: Sequence[Expr], options: Options) -> Expr:
    """The positions of a stable sort by several signed integers: one sort of words for each, from the last."""
    digits = []
    for key in keys:
        is_wide = key.dtype.bits > S32.bits
        digits += [(key >> 32).convert(S32), key.convert(S32) ^ dtype_range(S32)[0]] if is_wide else [key]
    order = sort_keys(digits[-1], options).positions
    for digit in reversed(digits[:-1]):
        order = take(order, sort_keys(take(digit, order), options).positions)
    return order


def sort_stably(values: Sequence[Expr], precedes: Precedes, options: Options, positions: Expr, limit: int) -> Sorted:
    """Rows of `values` in any order. Ties go by `positions`, which are distinct and under `limit`."""
    length = positions.dims[-1]
    block = _block(length, _COMPARATOR_BLOCK, options)

    def strictly_precedes(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
        first, i, j = precedes(left[:-1], right[:-1]), left[-1], right[-1]
        by_position = first.equals(precedes(right[:-1], left[:-1]))
        if length % block:
            by_position |= i.maximum(j) >= limit
        return where(by_position, i < j, first)

    padded = [*(pad_rows(x, 0, block) for x in values), pad_rows(positions, limit, block)]
    *values, positions = (x.slice(-1, 0, length) for x in _sort(padded, strictly_precedes, block))
    return Sorted(values, positions)


def pad_rows(x: Expr, fill: int, multiple: int) -> Expr:
    missing = -x.dims[-1] % multiple
    return x.pad(fill, [*[(0, 0)] * (x.rank - 1), (0, missing)]) if missing else x


def _block(length: int, longest: int, options: Options) -> int:
    """How much of a row one kernel sorts."""
    return length if options.target.scans_any_row else min(length, longest)


def _sort(values: Sequence[Expr], precedes: Precedes, block: int) -> Sequence[Expr]:
    dims = values[0].dims
    if dims[-1] == block:
        return _network(values, precedes, bitonic=False)
    rows = math.prod(dims[:-1])
    values = _network([x.reshape([rows, dims[-1] // block, block]) for x in values], precedes, bitonic=False)
    for level in range((dims[-1] // block - 1).bit_length()):
        values = _merge([x.reshape([rows, dims[-1]]) for x in values], precedes, block << level, block)
    return [x.reshape(dims) for x in values]


def _network(values: Sequence[Expr], precedes: Precedes, *, bitonic: bool) -> Sequence[Expr]:
    types = [x.dtype for x in values for _ in range(2)]
    comparator = scalar_computation("precedes", types, lambda *pairs: precedes(pairs[::2], pairs[1::2]))
    result = values[0].apply("sort", *values[1:], dimensions=(values[0].rank - 1,), to_apply=comparator)
    if bitonic:
        marks.BITONIC.set(result.instruction)
    return result.elements()


def _merge(values: Sequence[Expr], precedes: Precedes, run_length: int, tile: int) -> Sequence[Expr]:
    """Merges each pair of sorted runs. The result has one row for each tile."""
    rows, length = values[0].dims
    # Behind the barrier, the levels of one sort are the same few kernels, and fusion need not try to join them.
    hidden = make_tuple([*values, values[0].scalar(run_length, index_type(3 * length))]).apply("opt-barrier")
    *values, run = hidden.elements()
    run = run.broadcast([rows, length // tile], ())
    start = run.positions(1, run.dtype) * tile
    before = start & (2 * run - 1)  # how much of the pair's result comes before the tile
    first = start - before
    second, end = (first + run).minimum(length), (first + 2 * run).minimum(length)

    # Of what comes before the tile, `taken` is from the first run. Each round narrows down how much that is.
    taken, most, step = (before - (end - second)).maximum(0), before.minimum(second - first), run
    for _ in range(-(-(run_length.bit_length() - 1) // _PROBE_BITS)):
        step = (step >> _PROBE_BITS).maximum(1)
        stride = step.repeat(2, _PROBES)
        probe = (taken - 1).repeat(2, _PROBES) + (stride.positions(2, run.dtype) + 1) * stride
        own, rival = first.repeat(2, _PROBES) + probe, (second + before - 1).repeat(2, _PROBES) - probe
        is_passed = precedes([take(x, rival) for x in values], [take(x, own) for x in values])
        is_taken = (probe < most.repeat(2, _PROBES)) & ~is_passed
        taken = taken + is_taken.convert(taken.dtype).reduce("add", 0, [2]) * step

    taken_next = where(start + tile < end, taken.pad(0, [(0, 0), (-1, 1)]), second - first)
    rising, count = (first + taken).repeat(2, tile), (taken_next - taken).repeat(2, tile)
    falling = (second + before - taken + (tile - 1)).repeat(2, tile)
    offset = rising.positions(2, rising.dtype)
    source = where(offset < count, rising + offset, falling - offset)
    return _network([take(x, source) for x in values], precedes, bitonic=True)
