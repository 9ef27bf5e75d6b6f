"""On-chip routines inside a loop kernel, where each item factorises or solves its own matrix entry by entry."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence

from hlo.dtypes import PRED, S32
from hlo.indexing import Expr, Index, constant, linearize
from hlo.ir import Instruction
from hlo.kernel.ir import Guard, Node, Refusal
from hlo.kernel.loops.state import MAX_UNROLLED
from hlo.kernel.loops.unrolling import choose
from hlo.kernel.lower.graph import Graph
from hlo.kernel.lower.region import Request, Steps
from hlo.routines import ON_CHIP

Entries = list[list[Node]]  # by row, then by column
Work = Generator[Request, Node, list[Entries]]  # gives each result


class Matrices:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[tuple[Instruction, Expr, Guard], list[Entries]] = {}

    def element(self, op: Instruction, result: int, index: Index, guard: Guard) -> Steps:
        rules = {f"{ON_CHIP}cholesky": self._cholesky, f"{ON_CHIP}lu": self._lu, f"{ON_CHIP}solve": self._solve}
        rule, key = rules.get(op.attributes["custom_call_target"]), (op, index[0], guard)
        if rule is None or any(math.prod(x.dims[1:]) > MAX_UNROLLED for x in op.operands):
            raise Refusal(f"a kernel cannot read from {op.describe()}")
        if key not in self._known:
            self._known[key] = yield from rule(*key)
        entries = [x for row in self._known[key][result] for x in row]
        return choose(self._graph, entries, linearize(index[1:], op.shape.elements[result].dims[1:]))

    def _cholesky(self, op: Instruction, item: Expr, guard: Guard) -> Work:
        (a,), graph = op.operands, self._graph
        zero, size = graph.constant(0, a.dtype), a.dims[1]
        x = [[zero] * size for _ in range(size)]
        for j in range(size):
            square = self._less((yield _entry(a, item, j, j, guard)), x[j][:j], x[j][:j])
            x[j][j] = graph.compute("sqrt", a.dtype, square)
            for i in range(j + 1, size):
                x[i][j] = self._over(self._less((yield _entry(a, item, i, j, guard)), x[i][:j], x[j][:j]), x[j][j])
        # A pivot that is not positive makes every later one NaN or negative.
        is_definite, nan = self._is("GT", square, zero), graph.constant(math.nan, a.dtype)
        return [[[y if y is zero else self._where(is_definite, y, nan) for y in row] for row in x]]

    def _solve(self, op: Instruction, item: Expr, guard: Guard) -> Work:
        """A system on the right is the transpose of one on the left."""
        (a, b), left = op.operands, op.attributes["left_side"]
        swapped = (op.attributes["transpose_a"] != "NO_TRANSPOSE") == left
        order = list(range(a.dims[1]))[:: 1 if op.attributes["lower"] != swapped else -1]
        columns: list[dict[int, Node]] = [{} for _ in range(b.dims[2 if left else 1])]
        for step, i in enumerate(order):
            row = []
            for k in order[: step + (not op.attributes["unit_diagonal"])]:
                row.append((yield _entry(a, item, *((k, i) if swapped else (i, k)), guard)))
            for j, x in enumerate(columns):
                rest = self._less((yield _entry(b, item, *((i, j) if left else (j, i)), guard)), row, [*x.values()])
                x[i] = rest if op.attributes["unit_diagonal"] else self._over(rest, row[-1])
        entries = [[x[i] for i in sorted(x)] for x in columns]
        return [list(map(list, zip(*entries))) if left else entries]

    def _lu(self, op: Instruction, item: Expr, guard: Guard) -> Work:
        (a,), graph = op.operands, self._graph
        (rows, columns), x, pivots = a.dims[1:], list[list[Node]](), []
        for i in range(rows):
            x.append([])
            for j in range(columns):
                x[i].append((yield _entry(a, item, i, j, guard)))
            x[i].append(graph.constant(i, S32))  # each row takes its number along
        for k in range(min(rows, columns)):
            chosen, largest = graph.constant(k, S32), graph.compute("abs", a.dtype, x[k][k])
            for i in range(k + 1, rows):
                wins = self._is("GT", size := graph.compute("abs", a.dtype, x[i][k]), largest)
                chosen, largest = self._where(wins, graph.constant(i, S32), chosen), self._where(wins, size, largest)
            pivots.append(chosen)
            for i in range(k + 1, rows):
                swaps, pairs = self._is("EQ", chosen, graph.constant(i, S32)), list(zip(x[k], x[i]))
                x[k], x[i] = ([self._where(swaps, *pair[::way]) for pair in pairs] for way in (-1, 1))
            is_zero = self._is("EQ", largest, graph.constant(0, a.dtype))
            divisor = self._where(is_zero, graph.constant(1, a.dtype), x[k][k])
            for row in x[k + 1 :]:
                row[k] = graph.compute("divide", a.dtype, row[k], divisor)  # a denormal pivot has no reciprocal
                row[k + 1 : -1] = [self._less(row[j], [row[k]], [x[k][j]]) for j in range(k + 1, columns)]
        return [[row[:-1] for row in x], [pivots], [[row[-1] for row in x]]]

    def _less(self, total: Node, first: Sequence[Node], second: Sequence[Node]) -> Node:
        for x, y in zip(first, second):
            total = self._graph.compute("fma", total.dtype, self._graph.compute("negate", x.dtype, x), y, total)
        return total

    def _over(self, x: Node, divisor: Node) -> Node:
        """By a reciprocal that a whole row shares, as OpenBLAS does it."""
        reciprocal = self._graph.compute("divide", x.dtype, self._graph.constant(1, x.dtype), divisor)
        return self._graph.compute("multiply", x.dtype, x, reciprocal)

    def _is(self, direction: str, x: Node, y: Node) -> Node:
        return self._graph.compute("compare", PRED, x, y, direction=direction)

    def _where(self, condition: Node, x: Node, y: Node) -> Node:
        return self._graph.compute("select", x.dtype, condition, x, y)


def _entry(matrices: Instruction, item: Expr, row: int, column: int, guard: Guard) -> Request:
    return Request(matrices, (item, constant(row), constant(column)), guard)
