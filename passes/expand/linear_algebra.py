"""`cholesky` and `triangular-solve`, as loops over rows and matrix products."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hlo import dtypes
from hlo.ir import Instruction, Module
from hlo.passes.expand.expression import Expr, concatenate, counted_loop, either, stack, where
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options

_LARGEST_UNROLLED = 8  # a system this small becomes elementwise code
_BLOCK = 128  # a larger system is halved, so that most of its work is in matrix products
_LEAST_BACKWARD_ERROR, _MOST_BACKWARD_ERROR = 8, 16  # allowed, in epsilons

_BlockSolver = Callable[[int, Expr, Expr], Expr]  # takes a diagonal block's number, the block and its right-hand side


def expand_cholesky(module: Module, options: Options) -> bool:
    """Ensures: no `cholesky`. The unused triangle is zero; a matrix that is not positive definite gives NaN."""
    return expand(module, {"cholesky": _cholesky})


def expand_triangular_solve(module: Module, options: Options) -> bool:
    """Ensures: no `triangular-solve`. The unused triangle never affects the result."""
    return expand(module, {"triangular-solve": partial(_triangular_solve, options)})


def at_least_f32(x: Expr) -> Expr:
    return x.convert(dtypes.F32) if x.dtype.bits < 32 else x


def conjugate(x: Expr) -> Expr:
    return x.apply("real").apply("complex", -x.apply("imag")) if x.dtype.is_complex else x


def real_part(x: Expr) -> Expr:
    return x.apply("real") if x.dtype.is_complex else x


def matrix_product(x: Expr, y: Expr) -> Expr:
    """Over the last two dimensions, at full precision."""
    dimensions = dict.fromkeys(("lhs_batch_dims", "rhs_batch_dims"), tuple(range(x.rank - 2))) if x.rank > 2 else {}
    dimensions |= {"lhs_contracting_dims": (x.rank - 1,), "rhs_contracting_dims": (x.rank - 2,)}
    return x.apply("dot", y, operand_precision=("highest", "highest"), **dimensions)


def _cholesky(op: Instruction, x: Expr) -> Expr:
    size = x.dims[-1]

    def step(j: Expr, matrix: Expr, factor: Expr) -> Sequence[Expr]:
        """Makes row j of the upper factor. Its later rows are still zero, so they add nothing to the sum."""
        done = (factor * conjugate(factor.at(-1, j)).repeat(-1, size)).reduce("add", 0, [-2])
        row = matrix.at(-2, j) - done
        pivot = real_part(row.at(-1, j)).apply("sqrt").convert(row.dtype).repeat(-1, size)
        columns = row.positions(-1)
        return matrix, factor.set_at(-2, j, where(columns > j, row / pivot, where(columns.equals(j), pivot, 0)))

    lower = op.attributes.get("lower", False)
    matrix = at_least_f32(x.swap(-1, -2) if lower else x)
    _, factor = counted_loop(size, [matrix, matrix.like(0)], step)
    bad_pivot = factor.positions(-1).equals(factor.positions(-2)) & ~(real_part(factor) > 0)
    failed = bad_pivot.reduce("or", False, [-2, -1]).broadcast(x.dims, range(x.rank - 2))
    factor = where(failed, np.nan, factor).convert(op.dtype)
    return factor.swap(-1, -2) if lower else factor


def _triangular_solve(options: Options, op: Instruction, a: Expr, b: Expr) -> Expr:
    get = op.attributes.get
    mode = get("transpose_a", "NO_TRANSPOSE")
    a, b = at_least_f32(conjugate(a) if mode == "ADJOINT" else a), at_least_f32(b)
    solve = partial(_solve_lower, options, get("unit_diagonal", False))
    return _as_lower(solve, a, b, get("left_side", False), get("lower", False), mode != "NO_TRANSPOSE").convert(
        op.dtype
    )


def solve_unrolled(a: Expr, b: Expr, *, left: bool, lower: bool, transposed: bool, unit_diagonal: bool) -> Expr:
    return _as_lower(partial(_unrolled, unit_diagonal=unit_diagonal), a, b, left, lower, transposed)


def _as_lower(solve: Callable[[Expr, Expr], Expr], a: Expr, b: Expr, left: bool, lower: bool, transposed: bool) -> Expr:
    """A system on the right is the transpose of one on the left, and an upper one is a lower one read backwards."""
    swapped, rows = transposed == left, a.rank - 2
    a, b = a.swap(-1, -2) if swapped else a, b if left else b.swap(-1, -2)
    if lower != swapped:
        x = solve(a, b)
    else:
        a, b = a.apply("reverse", dimensions=(rows, rows + 1)), b.apply("reverse", dimensions=(rows,))
        x = solve(a, b).apply("reverse", dimensions=(rows,))
    return x if left else x.swap(-1, -2)


def _solve_lower(options: Options, unit_diagonal: bool, a: Expr, b: Expr) -> Expr:
    if a.dims[-1] <= _LARGEST_UNROLLED:
        return _unrolled(a, b, unit_diagonal)
    if options.target.has_cheap_steps:
        return _by_blocks(a, b, 0, lambda _, block, rows: _substitute(block, rows, unit_diagonal))
    # Substitution has a step for each row, which a GPU is slow at. It is kept for when the quick way fails: on an
    # ill-conditioned system, or when a product spreads an infinity or NaN to earlier rows.
    row, column = a.positions(-2), a.positions(-1)
    a = where(row > column, a, where(row.equals(column), a.like(1) if unit_diagonal else a, 0))
    x = _with_inverses(a, b)
    return either(_solves(a, x, b), [x, a, b], lambda x, a, b: x, lambda x, a, b: _substitute(a, b, unit_diagonal))


def _solves(a: Expr, x: Expr, b: Expr) -> Expr:
    """Whether `x` is the exact solution for a matrix whose every element is within rounding of that of `a`."""
    limits = np.finfo(a.dtype.numpy)
    # The residual's own rounding grows with the square root of the length of its sums.
    epsilons = np.clip(np.sqrt(a.dims[-1]) / 2, _LEAST_BACKWARD_ERROR, _MOST_BACKWARD_ERROR)
    allowed = matrix_product(abs(a), abs(x)) * float(epsilons * limits.eps) + float(limits.tiny)
    return ((abs(b - matrix_product(a, x)) <= allowed) & allowed.apply("is-finite")).reduce("and", True, range(x.rank))


def _unrolled(a: Expr, b: Expr, unit_diagonal: bool) -> Expr:
    solved: list[Expr] = []
    for i in range(a.dims[-1]):
        row, coefficients = b.at(-2, i), a.at(-2, i).repeat(-1, b.dims[-1])
        for k, known in enumerate(solved):
            row = row - coefficients.at(-2, k) * known
        solved.append(row if unit_diagonal else row / coefficients.at(-2, i))
    return stack(solved, -2)


def _by_blocks(a: Expr, b: Expr, first_block: int, solve_block: _BlockSolver) -> Expr:
    size = a.dims[-1]
    if size <= _BLOCK:
        return solve_block(first_block, a, b)
    blocks = -(-size // (2 * _BLOCK))
    half = blocks * _BLOCK
    below = a.slice(-2, half, size)
    top = _by_blocks(_corner(a, 0, half), b.slice(-2, 0, half), first_block, solve_block)
    rest = b.slice(-2, half, size) - matrix_product(below.slice(-1, 0, half), top)
    return concatenate([top, _by_blocks(_corner(a, half, size), rest, first_block + blocks, solve_block)], -2)


def _corner(a: Expr, start: int, limit: int) -> Expr:
    return a.slice(-2, start, limit).slice(-1, start, limit)


def _with_inverses(a: Expr, b: Expr) -> Expr:
    """Inverts all diagonal blocks at once. One step of refinement wins back the accuracy that an inverse loses."""
    size = a.dims[-1]
    side = min(size, _BLOCK)
    padded = a.pad(0, [(0, 0)] * (a.rank - 2) + [(0, -size % side)] * 2)
    row, column = padded.positions(-2), padded.positions(-1)
    triangle = where(row.equals(column) & (row >= size), 1, padded)
    blocks = stack([_corner(triangle, start, start + side) for start in range(0, size, side)], 0)
    inverses = _invert_lower(blocks)

    def solve_block(number: int, _: Expr, rows: Expr) -> Expr:
        block, inverse = (_corner(x.at(0, number), 0, rows.dims[-2]) for x in (blocks, inverses))
        x = matrix_product(inverse, rows)
        return x + matrix_product(inverse, rows - matrix_product(block, x))

    return _by_blocks(a, b, 0, solve_block)


def _invert_lower(a: Expr) -> Expr:
    """If X inverts the diagonal blocks of one size and C joins them in pairs, X - XCX inverts the pairs."""
    row, column = a.positions(-2), a.positions(-1)
    inverse = where(row.equals(column), 1 / a, 0)
    for level in range((a.dims[-1] - 1).bit_length()):
        joins = where(((row ^ column) >> level).equals(1), a, 0)
        inverse = inverse - matrix_product(inverse, matrix_product(joins, inverse))
    return inverse


def _substitute(a: Expr, b: Expr, unit_diagonal: bool) -> Expr:
    def step(i: Expr, a: Expr, x: Expr) -> Sequence[Expr]:
        """The rows of `x` before i hold the solution, and the others still hold the right-hand side."""
        coefficients, width = a.at(-2, i), x.dims[-1]
        row = x.at(-2, i) - where(x.positions(-2) < i, coefficients.repeat(-1, width) * x, 0).reduce("add", 0, [-2])
        return a, x.set_at(-2, i, row if unit_diagonal else row / coefficients.at(-1, i).repeat(-1, width))

    return counted_loop(a.dims[-1], [a, b], step)[1]
