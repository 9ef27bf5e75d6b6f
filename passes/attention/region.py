"""The instructions that are as large as attention's scores, and those that reduce them.

Each has an index in two variables, `ROW` and `KEY`, so the order and grouping of dimensions do not matter.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hlo.dtypes import F64
from hlo.indexing import Division, Expr, Index, Var
from hlo.ir import Instruction, post_order
from hlo.kernel.ir import Refusal
from hlo.kernel.lower import views
from hlo.kernel.lower.products import dot_dims, free_size
from hlo.kernel.lower.reductions import simple_combiner
from hlo.ops import ELEMENTWISE
from hlo.passes.simplify.match import splat_value

MOVES = frozenset({"transpose", "reshape"})
_SAME_SIZE = ELEMENTWISE | MOVES
FEW_ROWS = 16  # one tile, as in decoding
_MAX_INSTRUCTIONS = 200  # the rewrites recurse over these

Placed = tuple[Instruction, Index]  # an array, and where it is read for one row and key


@dataclass
class Scores:
    row: Var
    key: Var
    index: dict[Instruction, Index] = field(default_factory=dict)  # the dots that make scores, and all that follows

    def consumers(self) -> list[Instruction]:
        """The row reductions of the scores, and their products with arrays that are not scores."""
        users = dict.fromkeys(user for op in self.index for user in op.users if user not in self.index)
        return [user for user in users if self.is_row_reduction(user) or self.side(user) is not None]

    def side_inputs(self) -> list[Instruction]:
        """The arrays in memory that have an element for each score, such as the saved input of an activation."""
        reached = post_order(list(self.index), _same_size_operands)
        is_free = _SAME_SIZE | {"broadcast", "iota"}
        return [op for op in reached if op not in self.index and op.opcode not in is_free]

    def is_row_reduction(self, op: Instruction) -> bool:
        if op.opcode != "reduce" or op.shape.is_tuple or not simple_combiner(op.attributes["to_apply"]):
            return False
        kept = self.kept(op)
        return op.operands[0] in self.index and op.shape.size == self.row.size and self.key not in variables_of(kept)

    def sums_over_batch(self) -> list[Instruction]:
        """The sums over some dimensions of the batch, such as the gradient of a bias that examples share."""
        batch = set.intersection(*(batch for batch, _ in self._source_parts()))
        return [op for op, summed in self._sums() if summed <= batch]

    def sums_over_rows(self) -> list[Instruction]:
        """The sums of each column of each matrix of scores."""
        return [op for op, summed in self._sums() if all(summed == rows for _, rows in self._source_parts())]

    def sums_of_whole_rows(self) -> list[Instruction]:
        """The sums of several rows together, such as a loss."""
        keys = {op: {e for e in self.index[op.operands[0]] if self.key in e.variables} for op, _ in self._sums()}
        return [
            op
            for op, summed in self._sums()
            if op.dtype.is_float and keys[op] < summed and variables_of(keys[op]) == {self.key}
        ]

    def takes_whole_matrices(self, dot: Instruction) -> bool:
        """Whether a product of the scores leaves their rows and keys out of its batch, and sums all of one of them."""
        batch, _, summed = ({expr for expr in part if expr.terms} for part in self.parts(dot, self.side(dot) or 0))
        along_keys = self.key in variables_of(summed)
        return all(batch <= own and (along_keys or summed >= rows) for own, rows in self._source_parts())

    def has_tiles(self) -> bool:
        """Whether some product reads the scores, and a tile of rows and keys suits all that make or read them."""
        sums = [self.parts(op, self.side(op) or 0) for op in self.consumers() if op.opcode == "dot"]
        sources = [op for op in self.index if op.opcode == "dot"]
        if not sums or any(self.key in variables_of(batch) for batch, _ in self._source_parts()):
            return False
        along_rows = [set(summed) for _, _, summed in sums if self.row in variables_of(summed)]
        if any(rows and summed <= batch for summed in along_rows for batch, rows in self._source_parts()):
            return False
        has_whole_keys = all(self.key.size in (free_size(op, 0), free_size(op, 1)) for op in sources)
        return has_whole_keys or len(along_rows) < len(sums)

    def _sums(self) -> Iterator[tuple[Instruction, set[Expr]]]:
        for op in dict.fromkeys(user for score in self.index for user in score.users if user.opcode == "reduce"):
            if not op.shape.is_tuple and is_sum(op) and (index := self.index.get(op.operands[0])):
                yield op, {index[dim] for dim in op.attributes["dimensions"] if index[dim].terms}

    def _source_parts(self) -> Iterator[tuple[set[Expr], set[Expr]]]:
        """For each dot that makes scores, the indices of its batch and of its rows."""
        for dot in (op for op in self.index if op.opcode == "dot"):
            index, rank = self.index[dot], len(dot_dims(dot, 0)[0])
            yield set(index[:rank]), {expr for expr in index[rank:] if self.row in expr.variables}

    def kept(self, reduce: Instruction) -> Index:
        index = self.index.get(reduce.operands[0], ())
        return tuple(expr for dim, expr in enumerate(index) if dim not in reduce.attributes["dimensions"])

    def side(self, op: Instruction) -> int | None:
        """Which operand of a dot is scores, if the dot sums along keys alone or along rows alone."""
        sides = [side for side, operand in enumerate(op.operands) if operand in self.index]
        if op.opcode != "dot" or len(sides) != 1 or not op.dtype.is_float or op.dtype is F64:
            return None
        batch, free, summed = self.parts(op, sides[0])
        along_keys = variables_of(summed) == {self.key} and self.key not in variables_of(batch + free)
        along_rows = variables_of(summed) == {self.row} and variables_of(free) >= {self.key}
        return sides[0] if along_keys or along_rows else None

    def parts(self, dot: Instruction, side: int) -> list[list[Expr]]:
        """The batch, free and contracting parts of the index of a dot's operand."""
        return [[self.index[dot.operands[side]][dim] for dim in dims] for dims in dot_dims(dot, side)]


def variables_of(exprs: Iterable[Expr]) -> set[Var]:
    return {variable for expr in exprs for variable in expr.variables}


def is_compared_with_itself(scores: Scores) -> bool:
    """Whether scores meet a value taken from them, such as a row's k-th largest, in `x >= t` or `x - t >= 0`."""
    sides: list[Instruction] = []
    for compare in (op for op in scores.index if op.opcode == "compare" and op.operands[0] is not op.operands[1]):
        for side in compare.operands:
            while side in scores.index and len(side.operands) == 1:
                side = side.operands[0]
            sides += side.operands if side in scores.index and side.opcode == "subtract" else [side]
    thresholds = [side for side in sides if side not in scores.index]
    return any(
        op in scores.index for op in post_order(thresholds, lambda op: () if op in scores.index else op.operands)
    )


def constant_of(op: Instruction) -> float | None:
    value = splat_value(op)
    return None if value is None or not op.dtype.is_float else float(value)


def is_moderate(factor: float) -> bool:
    """Whether a constant factor is far enough from the ends of f32 to be moved or merged with another."""
    return 1e-30 < abs(factor) < 1e30


def is_sum(reduce: Instruction) -> bool:
    return simple_combiner(reduce.attributes["to_apply"]) == "add" and splat_value(reduce.operands[1]) == 0


def source_of(scores: Scores, op: Instruction, index: Index) -> Placed:
    """What a chain of broadcasts and moves reads, and where."""
    while (op.opcode in MOVES or op.opcode == "broadcast") and op not in scores.index:
        op, index = op.operands[0], views.operand_index(op, index)
    return op, index


def unmoved(op: Instruction) -> Instruction:
    while op.opcode in MOVES:
        op = op.operands[0]
    return op


def _same_size_operands(op: Instruction) -> list[Instruction]:
    return [o for o in op.operands if o.shape.size == op.shape.size] if op.opcode in _SAME_SIZE else []


def comes_from_a_dot(op: Instruction, known_not_to: set[Instruction]) -> bool:
    """Whether a path of elementwise ops and moves leads from a dot to `op`. If not, what was searched joins the set.

    The nearest operands go first, as such a path may run back through every layer of a residual network.
    """
    found, seen = [op], {op}
    for node in found:
        if node.opcode == "dot" and node.dtype.is_float:
            return True
        further = [x for x in dict.fromkeys(_same_size_operands(node)) if x not in seen and x not in known_not_to]
        found += further
        seen.update(further)
    known_not_to |= seen
    return False


def spread(scores: Scores, logits: Instruction, start: Index) -> None:
    """Gives an index to all that follows from `logits` elementwise, and to the dots that join in."""
    without_dots: set[Instruction] = set()
    pending = [(logits, start)]
    while pending:
        op, index = pending.pop()
        if scores.index.get(op, index) != index:
            raise Refusal("it reads its scores in two different orders")
        if op in scores.index:
            continue
        scores.index[op] = index
        if len(scores.index) > _MAX_INSTRUCTIONS:
            raise Refusal(f"more than {_MAX_INSTRUCTIONS} instructions are as large as its scores")
        for operand in _same_size_operands(op):
            if (operand in scores.index or comes_from_a_dot(operand, without_dots)) and not _reads(operand, scores):
                pending.append((operand, views.operand_index(op, index) if op.opcode in MOVES else index))
        for user in op.users:
            if user.opcode in _SAME_SIZE and user.shape.size == op.shape.size:
                pending.append((user, views.result_index(user, index) if user.opcode in MOVES else index))


def _reads(op: Instruction, scores: Scores) -> bool:
    """Whether `op` is a product of the scores that happens to be as large as they are."""
    return op.opcode == "dot" and any(operand in scores.index for operand in op.operands)


def digit_stride(expr: Expr) -> int | None:
    """The place value of an expression that is one digit of a variable, `v // stride % size`."""
    atom = expr.atom
    if isinstance(atom, Division) and atom.remainder:
        atom = atom.base.atom
    if isinstance(atom, Division):
        return atom.divisor if not atom.remainder and isinstance(atom.base.atom, Var) else None
    return 1 if atom or not expr.terms else None
