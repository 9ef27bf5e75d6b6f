"""Lowering of a root that joins arrays of about one size: each has a store of its own, and all share the axes.

As a value, a join would compute every one of its operands at each position, and then select.
"""

from __future__ import annotations

import math

from hlo.indexing import ZERO, address, delinearize
from hlo.kernel.ir import Buffer, Store
from hlo.kernel.lower.graph import tighten
from hlo.kernel.lower.place import is_hero, spread_over
from hlo.kernel.lower.region import Lowering, Region, Request
from hlo.kernel.lower.updates import Stores

_SHORTEST_RUN = 32  # elements; stores of shorter pieces would each fill only part of a cache line
_MOST_IDLE = 1.5  # positions for each element, as the longest operand decides them


def is_even_join(region: Region) -> bool:
    (root, *others), shape = region.roots, region.results[0]
    if others or root.opcode != "concatenate" or root not in region.members or any(map(is_hero, region.members)):
        return False
    (dim,) = root.attributes["dimensions"]
    sizes: list[int] = [operand.dims[dim] * shape.strides[dim] for operand in root.operands]
    if max(sizes) < _SHORTEST_RUN and sum(sizes) == shape.size:  # a few short pieces, each stored once
        return min(sizes) > 0
    return min(sizes) >= _SHORTEST_RUN and max(sizes) * len(sizes) <= _MOST_IDLE * sum(sizes)


def stores(lowering: Lowering) -> Stores:
    (root,), (shape,) = lowering.region.roots, lowering.region.results
    (dim,) = root.attributes["dimensions"]
    order = shape.layout[::-1]
    outer, inner = order[: order.index(dim)], order[order.index(dim) :]
    index = list(spread_over(lowering, root.dims, [outer]))
    sizes = [max(operand.dims[each] for operand in root.operands) for each in inner]
    run = lowering.new_axis(math.prod(sizes))
    for each, expr in zip(inner, delinearize(run, sizes)):
        index[each] = expr
    buffer, made, start = Buffer("result", 0, shape.dtype, shape.size), [], ZERO
    for operand in root.operands:
        length = operand.dims[dim] * shape.strides[dim]
        guard = tighten([length - 1 - run])
        value = yield Request(operand, tuple(index), guard)
        made.append(
            lowering.graph.make(Store, shape.dtype, buffer, start + address(index, shape.strides), guard, value, None)
        )
        start += length
    return made
