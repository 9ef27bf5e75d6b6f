"""The first few elements of each row, without sorting the row."""

from collections.abc import Callable

from hlo.dtypes import S32
from hlo.ir import Instruction, Module
from hlo.passes.expand.expression import Expr, index_type, make_tuple, where
from hlo.passes.expand.rewriting import expand
from hlo.passes.expand.sort_keys import Encoding
from hlo.passes.expand.sort_rows import Sorted, pad_rows, sort_keys, take
from hlo.passes.options import Options
from hlo.passes.simplify.ranges import dtype_range
from hlo.passes.target import Target

_SHORT_ROW = 1024  # sorting this many takes about as long as one more kernel
_SHORTEST_GROUPED = 96
_GROUP_SIZES = (32, 16, 8)


def expand_top_k(module: Module, options: Options) -> bool:
    """Ensures: no `topk`. The sorts that replace it need no more expanding."""

    def top_k(op: Instruction, x: Expr) -> Expr:
        encoding = Encoding(total=True, descending=op.attributes.get("largest", True))
        if not op.attributes["k"]:
            return make_tuple([x.slice(-1, 0, 0), x.positions(-1).slice(-1, 0, 0)])
        (keys,), positions = least(x, encoding.encode, op.attributes["k"], options)
        return make_tuple([encoding.decode(keys, x.dtype), positions.convert(S32)])

    return expand(module, {"topk": top_k})


def group_size(length: int, count: int, target: Target) -> int | None:
    """How to group a row to find its `count` least elements, if that is quicker than sorting it."""
    if target.has_cheap_steps:  # then all that matters is how many elements are sorted
        size = min(_GROUP_SIZES, key=lambda size: length // size + size * count)
        return size if length > 2 * size * count and length >= _SHORTEST_GROUPED else None
    size = next((size for size in _GROUP_SIZES if size * count <= _SHORT_ROW), _GROUP_SIZES[-1])
    return size if length > max(_SHORT_ROW, 2 * size * count) else None


def least(x: Expr, encode: Callable[[Expr], Expr], count: int, options: Options) -> Sorted:
    """The start of a stable sort of `encode(x)`.

    The least `count` elements are all in the `count` groups whose own least elements are least, so only those groups
    are sorted.
    """
    *batch, length = x.dims
    keys, size = encode(x), group_size(length, count, options.target)
    if size is None:
        (keys,), positions = sort_keys(keys, options)
    else:
        greatest = dtype_range(keys.dtype)[1]
        keys = pad_rows(keys, greatest, size)
        limit = keys.dims[-1]
        minima = keys.reshape([*batch, limit // size, size]).reduce("minimum", greatest, [-1])
        groups = least(minima, lambda same: same, count, options).positions.convert(index_type(limit)).repeat(-1, size)
        positions = (groups * size + groups.positions(-1, groups.dtype)).reshape([*batch, count * size])
        keys = where(positions < length, encode(take(x, positions)), greatest)
        (keys,), positions = sort_keys(keys, options, positions, limit)
    return Sorted([keys.slice(-1, 0, count)], positions.slice(-1, 0, count))
