"""`select-and-scatter`, the gradient of pooling, without atomics."""

import itertools
import math
from collections.abc import Sequence

from hlo.attributes import WindowDim
from hlo.dtypes import DType
from hlo.ir import Computation, Instruction, Module
from hlo.passes.expand.expression import Expr, flat_positions, index_type, make_tuple, scalar_computation, where
from hlo.passes.expand.rewriting import expand
from hlo.passes.expand.scalar_computations import apply_to_arrays
from hlo.passes.options import Options

MOST_OVERLAPPING_WINDOWS = 32  # past this, one scatter is less work than asking every window
_NOTHING = -1  # the position that padding has


def expand_select_and_scatter(module: Module, options: Options) -> bool:
    """Ensures: no `select-and-scatter`.

    A `reduce-window` finds the position that each window selects. Each element of the result then asks the few windows
    that cover it whether it was selected, which is elementwise.
    """
    return expand(module, {"select-and-scatter": _expand})


def _expand(op: Instruction, x: Expr, source: Expr, initial: Expr) -> Expr:
    window = op.attributes.get("window", ())
    positions = flat_positions(x, index_type(math.prod(x.dims)))
    choose = _chooser(op.attributes["select"], x.dtype, positions.dtype)
    starts = x.scalar(0), positions.scalar(_NOTHING)
    chosen = x.apply("reduce-window", positions, *starts, window=window, to_apply=choose).element(1)

    result = initial.broadcast(x.dims, ())
    overlaps = [-(-dim.size // dim.stride) for dim in window]
    is_dilated = any(dim.base_dilation > 1 or dim.window_dilation > 1 for dim in window)
    if is_dilated or math.prod(overlaps) > MOST_OVERLAPPING_WINDOWS:
        return _scatter(result, chosen, source, op.attributes["scatter"])
    for lags in itertools.product(*(reversed(range(count)) for count in overlaps)):
        was_selected = spread(chosen, _NOTHING, window, lags, x.dims).equals(positions)
        combined = apply_to_arrays(op.attributes["scatter"], [result, spread(source, 0, window, lags, x.dims)])
        result = where(was_selected, combined, result)
    return result


def _chooser(select: Computation, dtype: DType, position_type: DType) -> Computation:
    """A combiner of (value, position) that shows `select` the earlier element first, in whichever order they come."""

    def choose(x: Expr, i: Expr, y: Expr, j: Expr) -> Expr:
        in_order = i < j
        keeps_earlier = apply_to_arrays(select, [where(in_order, x, y), where(in_order, y, x)])
        keeps_x = j.equals(_NOTHING) | (i.differs(_NOTHING) & keeps_earlier.equals(in_order))
        return make_tuple([where(keeps_x, x, y), where(keeps_x, i, j)])

    return scalar_computation("choose", [dtype, position_type] * 2, choose)


def spread(x: Expr, fill: int, window: Sequence[WindowDim], lags: Sequence[int], dims: Sequence[int]) -> Expr:
    """For each input element, `x` at the window that comes `lags` before the last one to start at or before it."""
    interleaved = [size for extent, dim in zip(x.dims, window) for size in (extent, dim.stride)]
    stretched = [extent * dim.stride for extent, dim in zip(x.dims, window)]
    repeated = x.broadcast(interleaved, range(0, len(interleaved), 2)).reshape(stretched)
    lows = [lag * dim.stride - dim.pad_low for lag, dim in zip(lags, window)]
    edges = [(low, size - low - have) for low, size, have in zip(lows, dims, stretched)]
    return repeated.pad(fill, edges) if any(map(any, edges)) else repeated


def _scatter(target: Expr, places: Expr, source: Expr, combiner: Computation) -> Expr:
    return (
        target.reshape([math.prod(target.dims)])
        .apply(
            "scatter",
            places,
            source,
            update_window_dims=(),
            inserted_window_dims=(0,),
            scatter_dims_to_operand_dims=(0,),
            index_vector_dim=places.rank,
            to_apply=combiner,
        )
        .reshape(target.dims)
    )
