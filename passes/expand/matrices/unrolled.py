"""Factorisations of a few rows, written out entry by entry. They are elementwise over the batch, so they fuse."""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations

from hlo import dtypes
from hlo.passes.expand.expression import Expr, counted_loop, stack, where
from hlo.passes.expand.linear_algebra import conjugate, real_part
from hlo.passes.expand.matrices.scalars import binade, nan_where, over, reflector, rotation, size_of, squared, total

Entries = list[list[Expr]]  # by row, then by column. Each has the dimensions of the batch


def _entries(a: Expr) -> Entries:
    return [[row.at(-1, j) for j in range(a.dims[-1])] for row in (a.at(-2, i) for i in range(a.dims[-2]))]


def _matrix(entries: Entries) -> Expr:
    flat = stack(_flat(entries), -1)
    return flat.reshape((*flat.dims[:-1], len(entries), len(entries[0])))


def _flat(entries: Entries) -> list[Expr]:
    return [x for row in entries for x in row]


def _rows(flat: Sequence[Expr], width: int) -> Entries:
    return [list(flat[start : start + width]) for start in range(0, len(flat), width)]


def _transposed(entries: Entries) -> Entries:
    return [list(column) for column in zip(*entries)]


def _identity(like: Expr, rows: int, columns: int) -> Entries:
    zero, one = like.like(0), like.like(1)
    return [[one if i == j else zero for j in range(columns)] for i in range(rows)]


def _swap_if(condition: Expr, first: list[Expr], second: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    pairs = list(zip(first, second))
    return [where(condition, y, x) for x, y in pairs], [where(condition, x, y) for x, y in pairs]


def cholesky(a: Expr) -> Expr:
    x, size = _entries(a), a.dims[-1]
    zero = x[0][0].like(0)
    for j in range(size):
        square = real_part(x[j][j])
        pivot = square.apply("sqrt")
        x[j][j:] = [pivot.convert(a.dtype), *[zero] * (size - j - 1)]
        for i in range(j + 1, size):
            x[i][j] = over(x[i][j], pivot)
            for k in range(j + 1, i + 1):
                x[i][k] = x[i][k] - x[i][j] * conjugate(x[k][j])
    # A pivot that is not positive makes every later one NaN or negative.
    failed = ~(square > 0)
    return _matrix([[nan_where(failed, y) if j <= i else y for j, y in enumerate(row)] for i, row in enumerate(x)])


def lu(a: Expr) -> Sequence[Expr]:
    x, pivots = _entries(a), []
    numbers = [x[0][0].like(a.scalar(i, dtypes.S32)) for i in range(len(x))]
    x = [[*row, number] for row, number in zip(x, numbers)]  # each row takes its number along
    for k in range(min(a.dims[-2:])):
        chosen, largest = numbers[k], size_of(x[k][k])
        for i in range(k + 1, len(x)):
            size = size_of(x[i][k])
            chosen, largest = where(size > largest, numbers[i], chosen), where(size > largest, size, largest)
        pivots.append(chosen)
        for i in range(k + 1, len(x)):
            x[k], x[i] = _swap_if(chosen.equals(i), x[k], x[i])
        divisor = where(largest.equals(0), 1, x[k][k])
        for row in x[k + 1 :]:
            row[k] = row[k] / divisor
            row[k + 1 : -1] = [own - row[k] * above for own, above in zip(row[k + 1 : -1], x[k][k + 1 :])]
    return _matrix([row[:-1] for row in x]), stack(pivots, -1), stack([row[-1] for row in x], -1)


def _reflected(column: list[Expr], tail: list[Expr], scale: Expr) -> list[Expr]:
    """(I - scale v vᴴ) column, where v is zeros, a one, and `tail`."""
    k = len(column) - len(tail) - 1
    weight = scale * total([column[k], *(conjugate(v) * x for v, x in zip(tail, column[k + 1 :]))])
    return [*column[:k], column[k] - weight, *(x - v * weight for v, x in zip(tail, column[k + 1 :]))]


def qr(a: Expr) -> Sequence[Expr]:
    columns, scales = _transposed(_entries(a)), []
    for k in range(min(a.dims[-2:])):
        first, *rest = columns[k][k:]
        unit = binade(reduce(Expr.maximum, map(size_of, columns[k][k:])))
        head, scale, divisor = reflector(first, total([squared(over(x, unit)) for x in rest] or [unit.like(0)]), unit)
        tail = [x / divisor for x in rest]
        columns[k][k:] = [head, *tail]
        columns[k + 1 :] = [_reflected(column, tail, conjugate(scale)) for column in columns[k + 1 :]]
        scales.append(scale)
    return _matrix(_transposed(columns)), stack(scales, -1)


def householder_product(a: Expr, scales: Expr) -> Expr:
    vectors = _transposed(_entries(a))
    columns = _identity(vectors[0][0], a.dims[-1], a.dims[-2])
    for k in reversed(range(scales.dims[-1])):
        columns[k:] = [_reflected(column, vectors[k][k + 1 :], scales.at(-1, k)) for column in columns[k:]]
    return _matrix(_transposed(columns))


def _sweeps(a: Expr) -> int:
    """Jacobi's method converges quadratically, so a fixed count serves, and no item of a batch waits for another."""
    return 2 if a.dims[-1] <= 2 else a.dims[-1] + (2 if dtypes.component(a.dtype) is dtypes.F32 else 4)


def _sorted(rows: Entries, descending: bool) -> Entries:
    """By each row's first entry."""
    for i, j in combinations(range(len(rows)), 2):
        rows[i], rows[j] = _swap_if(
            rows[i][0] < rows[j][0] if descending else rows[i][0] > rows[j][0], rows[i], rows[j]
        )
    return rows


def _is_not_finite(values: Sequence[Expr]) -> Expr:
    return ~reduce(Expr.__and__, (x.apply("is-finite") for x in values))


def eigh(a: Expr, with_vectors: bool) -> Sequence[Expr]:
    x, size = _entries(a), a.dims[-1]
    pairs = list(combinations(range(size), 2))

    def sweep(_: Expr, *state: Expr) -> Sequence[Expr]:
        values, upper = list(state[:size]), dict(zip(pairs, state[size:]))
        vectors = _rows(state[size + len(pairs) :], size)
        for p, q in pairs:
            turn = rotation(values[p], values[q], upper[p, q])
            values[p], values[q], upper[p, q] = values[p] - turn.shift, values[q] + turn.shift, upper[p, q].like(0)
            for k in (k for k in range(size) if k not in (p, q)):
                old = [upper[k, j] if k < j else conjugate(upper[j, k]) for j in (p, q)]
                for j, new in ((p, turn.first(*old)), (q, turn.second(*old))):
                    upper[min(k, j), max(k, j)] = new if k < j else conjugate(new)
            for row in vectors:
                row[p], row[q] = turn.first(row[p], row[q]), turn.second(row[p], row[q])
        return [*values, *upper.values(), *_flat(vectors)]

    state = [*(real_part(x[i][i]) for i in range(size)), *(conjugate(x[q][p]) for p, q in pairs)]
    state = counted_loop(_sweeps(a), state + _flat(_identity(x[0][0], size * with_vectors, size)), sweep)
    vectors = _rows(state[size + len(pairs) :], size)
    values, *vectors = _transposed(_sorted(_transposed([state[:size], *vectors]), descending=False))
    failed = _is_not_finite(values)
    return [nan_where(failed, y) for y in (stack(values, -1), *([_matrix(vectors)] if with_vectors else []))]


def orthogonalize(a: Expr, with_vectors: bool) -> Sequence[Expr]:
    x, (height, width) = _entries(a), a.dims[-2:]

    def sweep(_: Expr, *state: Expr) -> Sequence[Expr]:
        rows = _rows(state, width)
        for p, q in combinations(range(width), 2):
            norms = (total([squared(row[j]) for row in rows[:height]]) for j in (p, q))
            turn = rotation(next(norms), next(norms), total([conjugate(row[p]) * row[q] for row in rows[:height]]))
            for row in rows:
                row[p], row[q] = turn.first(row[p], row[q]), turn.second(row[p], row[q])
        return _flat(rows)

    unit = binade(reduce(Expr.maximum, map(size_of, _flat(x))))
    state = [over(y, unit) for y in _flat(x)] + _flat(_identity(x[0][0], width * with_vectors, width))
    rows = _rows(counted_loop(_sweeps(a), state, sweep), width)
    values = [total([squared(row[j]) for row in rows[:height]]).apply("sqrt") * unit for j in range(width)]
    values, *rows = _transposed(_sorted(_transposed([values, *rows]), descending=True))
    results = [stack(values, -1), *([_matrix(rows[:height]), _matrix(rows[height:])] if with_vectors else [])]
    failed = _is_not_finite(values)
    return [nan_where(failed, y) for y in results]
