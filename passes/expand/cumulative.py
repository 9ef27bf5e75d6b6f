"""Long cumulative ops, as scans of blocks and a scan of the blocks' totals."""

import math
from collections.abc import Sequence

from hlo.attributes import PadDim
from hlo.builder import combiner as combiner_of
from hlo.dtypes import F32
from hlo.ir import Computation, Instruction, Module
from hlo.kernel.lower.graph import is_narrow
from hlo.kernel.lower.ordered import Cumulative, as_cumulative
from hlo.kernel.lower.reductions import identity_value, simple_combiner
from hlo.passes.expand.expression import Expr, make_tuple, one_or_tuple
from hlo.passes.expand.rewriting import expand
from hlo.passes.expand.scalar_computations import apply_variadic
from hlo.passes.options import Options

_TILE = 4096  # elements that one program scans in its registers
_COLUMNS = 32  # of those, how many neighbours in memory make a full-speed load


def expand_cumulative(module: Module, options: Options) -> bool:
    """Needs: plain combiners. Ensures: on a GPU, each cumulative `reduce-window` is short enough for one kernel."""

    def split(op: Instruction, *operands: Expr) -> Expr | None:
        along, count = as_cumulative(op), len(operands) // 2
        if along is None or _block(operands[0].dims, along, options) is None:
            return None
        return one_or_tuple(scan(operands[:count], operands[count:], op.attributes["to_apply"], along, options))

    return expand(module, {"reduce-window": split})


def scan(
    values: Sequence[Expr], initials: Sequence[Expr], combiner: Computation, along: Cumulative, options: Options
) -> list[Expr]:
    """Running totals. A combiner that is not a single op needs `initials` to be its identity, but need not commute."""
    dims, dimension, simple = values[0].dims, along.dimension, simple_combiner(combiner)
    if simple and is_narrow(values[0].dtype):
        wide = [values[0].convert(F32)], [initials[0].convert(F32)], combiner_of(simple, F32)
        return [scan(*wide, along, options)[0].convert(values[0].dtype)]
    block = _block(dims, along, options)
    if block is None:
        result = values[0].apply("reduce-window", *values[1:], *initials, window=along.window(dims), to_apply=combiner)
        return result.elements()

    fills = [values[0].scalar(identity_value(simple, values[0].dtype))] if simple else initials
    count, missing = -(-dims[dimension] // block), -dims[dimension] % block
    blocked = (*dims[:dimension], count, block, *dims[dimension + 1 :])
    blocks = [_pad(x, fill, dimension, 0, missing).reshape(blocked) for x, fill in zip(values, fills)]
    within = scan(blocks, fills, combiner, Cumulative(dimension + 1, along.reverse), options)
    if simple:  # reading the input again is less traffic than keeping `within`
        totals = [blocks[0].apply("reduce", *fills, dimensions=(dimension + 1,), to_apply=combiner)]
    else:
        totals = [x.at(dimension + 1, 0 if along.reverse else block - 1) for x in within]
    shift = -1 if along.reverse else 1
    shifted = [_pad(x, fill, dimension, shift, -shift) for x, fill in zip(totals, fills)]
    # The barrier keeps fusion from working the carries out again in every block's program.
    carries = make_tuple(scan(shifted, initials, combiner, along, options)).apply("opt-barrier").elements()
    carried = [x.repeat(dimension + 1, block) for x in carries]
    results = apply_variadic(combiner, [*within, *carried] if along.reverse else [*carried, *within])
    padded = (*dims[:dimension], count * block, *dims[dimension + 1 :])
    return [x.reshape(padded).slice(dimension, 0, dims[dimension]) for x in results]


def _block(dims: Sequence[int], along: Cumulative, options: Options) -> int | None:
    """The length of the blocks, or None if one kernel can scan the whole."""
    length, columns = dims[along.dimension], math.prod(dims[along.dimension + 1 :])
    longest = _TILE >> (min(columns, _COLUMNS) - 1).bit_length()
    has_many_rows = columns == 1 and math.prod(dims) >= length * options.target.units
    if length <= (4 * _TILE if has_many_rows else longest) or options.target.scans_any_row:
        return None
    # A length that divides the whole saves a pass to cut off the padding. Registers hold a power of two.
    divisors = [size for size in range(longest, longest // 8, -1) if length % size == 0]
    return max(divisors, key=lambda size: size / (1 << (size - 1).bit_length()), default=longest)


def _pad(x: Expr, fill: Expr, dimension: int, low: int, high: int) -> Expr:
    padding = tuple(PadDim(low, high) if dim == dimension else PadDim(0, 0) for dim in range(x.rank))
    return x.apply("pad", fill, padding=padding) if low or high else x
