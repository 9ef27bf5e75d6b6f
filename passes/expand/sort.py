"""`sort`, as sorts of integer keys and positions. The other operands follow by a gather."""

from collections.abc import Sequence

from hlo.ir import Instruction, Module
from hlo.passes.expand.expression import Expr, index_type, one_or_tuple
from hlo.passes.expand.rewriting import expand
from hlo.passes.expand.scalar_computations import apply_to_arrays
from hlo.passes.expand.sort_keys import FloatWords, Key, find_keys, word_type
from hlo.passes.expand.sort_rows import order_by, sort_keys, sort_stably, sort_words, take
from hlo.passes.expand.top_k import group_size, least
from hlo.passes.options import Options
from hlo.passes.simplify.match import iota_dimension

Readers = dict[int, list[Instruction]]


def expand_sort(module: Module, options: Options) -> bool:
    """Needs: plain comparators. Ensures: every sort is along the last dimension, short enough for one kernel, and has
    no ties between elements that differ. The whole is always stable.
    """

    roots = {computation.root for computation in module.computations()}

    def sort(op: Instruction, *operands: Expr) -> Expr:
        (dimension,) = op.attributes["dimensions"]
        if operands[0].dims[dimension] > 1:
            rows = _sort_rows(op, [x.swap(dimension, -1) for x in operands], _readers(op, roots), options)
            operands = tuple(x.swap(dimension, -1) for x in rows)
        return one_or_tuple(operands)

    return expand(module, {"sort": sort})


def _readers(op: Instruction, roots: set[Instruction]) -> Readers | None:
    """The instructions that read each result that is read at all, or None if the results leave the computation."""
    if not op.shape.is_tuple:
        return None if op in roots else {0: list(op.users)}
    if op in roots or any(user.opcode != "get-tuple-element" for user in op.users):
        return None
    readers: Readers = {}
    for element in op.users:
        readers.setdefault(element.attributes["index"], []).extend([element] if element in roots else element.users)
    return readers


def _sort_rows(op: Instruction, rows: Sequence[Expr], readers: Readers | None, options: Options) -> list[Expr]:
    keys = find_keys(op.attributes["to_apply"])
    if keys is None:
        return _sort_by_comparator(op, rows, options)
    if len(keys) == 1 and (results := _sort_by_one_key(op, keys[0], rows, readers, options)):
        return results
    return _follow(op, rows, order_by([key.encoding.encode(key.of(rows)) for key in keys], options))


def _sort_by_one_key(
    op: Instruction, key: Key, rows: Sequence[Expr], readers: Readers | None, options: Options
) -> list[Expr] | None:
    """The shortcuts that one key allows, where one applies."""
    if readers and (ends := _sort_one_end(op, key, rows, readers, options)):
        return ends
    own = key.operand
    is_alone = own is not None and set(readers or range(len(rows))) == {own}
    if is_alone and (alone := _sort_alone(key, key.of(rows), options)):
        return [alone if number == own else x for number, x in enumerate(rows)]
    if own is None or not key.encoding.is_invertible(rows[own].dtype) or rows[own].dtype.bits > 32:
        return None
    (keys,), positions = sort_keys(key.encoding.encode(rows[own]), options)
    results = _follow(op, rows, positions)
    results[own] = key.encoding.decode(keys, rows[own].dtype)
    return results


def _follow(op: Instruction, rows: Sequence[Expr], positions: Expr) -> list[Expr]:
    (dimension,) = op.attributes["dimensions"]
    return [
        positions.convert(x.dtype) if iota_dimension(operand) == dimension else take(x, positions)
        for operand, x in zip(op.operands, rows)
    ]


def _sort_alone(key: Key, x: Expr, options: Options) -> Expr | None:
    """Without positions, which halves what the network carries."""
    if key.encoding.is_invertible(x.dtype):
        words = key.encoding.encode(x).convert(word_type(x.dtype.bits))
        return key.encoding.decode(sort_words(words, options), x.dtype)
    code = FloatWords(x.dtype, key.encoding.descending)
    if options.strict or x.dims[-1] > code.longest_row:  # strict numerics keep even a NaN's sign
        return None
    return code.decode(sort_words(code.encode(x), options))


def _sort_one_end(
    op: Instruction, key: Key, rows: Sequence[Expr], readers: Readers, options: Options
) -> list[Expr] | None:
    """A top-k, where only slices near one end are read. The rest of each row is left as zeros."""
    slices = [reader for of_result in readers.values() for reader in of_result]
    if not slices or any(reader.opcode != "slice" for reader in slices):
        return None
    (dimension,), length, last = op.attributes["dimensions"], rows[0].dims[-1], rows[0].rank - 1
    ranges = [reader.attributes["slice"][dimension] for reader in slices]
    head, tail = max(part.limit for part in ranges), length - min(part.start for part in ranges)
    count, x, encode = min(head, tail), key.of(rows), key.encoding.encode
    if not count or group_size(length, count, options.target) is None or not options.allows("sort_to_top_k", op):
        return None
    if head <= tail:
        positions, edges = least(x, encode, count, options).positions, (0, length - count)
    else:
        mirrored = least(x.apply("reverse", dimensions=(last,)), lambda y: ~encode(y), count, options).positions
        positions, edges = length - 1 - mirrored.apply("reverse", dimensions=(last,)), (length - count, 0)
    return [part.pad(0, [*[(0, 0)] * last, edges]) for part in _follow(op, rows, positions)]


def _sort_by_comparator(op: Instruction, rows: Sequence[Expr], options: Options) -> list[Expr]:
    comparator, length = op.attributes["to_apply"], rows[0].dims[-1]
    used = (parameter for parameter in comparator.parameters if parameter.users or parameter is comparator.root)
    compared = sorted({parameter.attributes["number"] // 2 for parameter in used}) or [0]

    def precedes(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
        pairs = dict(zip(compared, zip(left, right)))
        unused = left[0], right[0]
        return apply_to_arrays(comparator, [x for number in range(len(rows)) for x in pairs.get(number, unused)])

    start = rows[0].positions(-1, index_type(length + 1))
    values, positions = sort_stably([rows[number] for number in compared], precedes, options, start, length)
    carried = dict(zip(compared, values))
    return [carried.get(number, x) for number, x in enumerate(_follow(op, rows, positions))]
