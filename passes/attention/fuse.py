"""The pass: one kernel for the forward sums, and one for each sum of the gradient, which recomputes the scores."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, takewhile

from hlo import marks
from hlo.ir import Computation, Instruction, Module, post_order
from hlo.kernel.analysis.structure import analyse, points
from hlo.kernel.ir import Kernel, Refusal
from hlo.kernel.lower.kernel import lower
from hlo.kernel.lower.products import contracted_dims, free_size
from hlo.kernel.lower.region import Region
from hlo.kernel.lower.views import STATIC_VIEWS
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.attention import chains, region, shift, softmax
from hlo.passes.attention.cost import Proposal
from hlo.passes.attention.region import MOVES, Scores
from hlo.passes.attention.softmax import Softmax
from hlo.passes.attention.sums import ScoreSums, Sum
from hlo.passes.attention.widen import widen, widen_after
from hlo.passes.fusion.groups import free_instructions
from hlo.passes.fusion.outline import outline, scheduled_computations
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import remove_dead_code

_CHEAP_MASK_OPS = 24  # a mask that heads share is stored if it takes more than this
_STREAMED = ELEMENTWISE | MOVES | {"gather"}
_JOINING = frozenset({"gather", "reduce", "concatenate"})  # stored for these kernels, but fused with other readers
_LONG_STREAM = 1 << 12  # elements of one head's keys
_LOAD_OPS = 8
_MOST_PRODUCTS = 2  # whose totals share the registers of one kernel
_LARGEST_GROUP = 8  # of matrices that one CTA may go through in turn
_LONGEST_PASS = 4  # times the number of rows that CTAs share out
_SMALLEST_PLANE = 64  # rows; a mask with fewer is small enough to store


def fuse_attention(module: Module, options: Options) -> bool:
    """Needs core HLO. Puts each `dot`, elementwise ops, softmax, `dot`, and its gradient, in fusions of their own.

    With matrix units it then does the same where there is no softmax.
    """
    changed = False
    for computation in scheduled_computations(module):
        attention = _Attention(computation, options)
        row_maxima, dots = ([op for op in attention.order if op.opcode == opcode] for opcode in ("reduce", "dot"))
        for row_max in row_maxima:
            try:
                scores = _fusible_scores(computation, row_max, options)
            except Refusal as refusal:
                options.context.refuse(marks.NOT_ATTENTION, row_max, str(refusal))
                changed = True
                continue
            if scores:
                attention.fuse_softmax(scores)
                changed = True
        for dot in dots if options.target.has_matrix_units and not options.strict else ():
            chain = chains.find(dot, options.target) if dot in computation.instructions else None
            if chain and options.allows("attention", dot):
                attention.fuse_chain(dot, chain)
                changed = True
    if changed:
        remove_dead_code(module, options)
    return changed


def _fusible_scores(computation: Computation, row_max: Instruction, options: Options) -> Softmax | None:
    weight = softmax.weight_of(row_max) if row_max in computation.instructions else None
    scores = softmax.find(row_max, weight) if weight else None
    if scores and options.strict:
        raise Refusal("strict numerics allow no online softmax")
    if not (weight and scores and _is_worthwhile(scores, options) and options.allows("attention", row_max)):
        return None
    if shift.drop_shift_gradient(computation, scores):
        scores = softmax.find(row_max, weight)
    if scores and shift.comparisons_with_row_max(scores):
        raise Refusal("it looks for the scores that equal their maximum, which recomputed ones might not")
    if scores and region.is_compared_with_itself(scores):
        raise Refusal("it compares its scores with a value taken from them, which recomputed ones might just miss")
    return scores


def _is_worthwhile(scores: Softmax, options: Options) -> bool:
    """Only attention's refusal is reported: nobody expects a classifier to be fused."""
    is_attention = softmax.is_divided(scores)
    if Proposal.of(scores).suits_softmax(options.target, is_attention=is_attention):
        return True
    if is_attention:
        raise Refusal("at these sizes and on this machine, its scores are cheaper to store than to recompute")
    return False


class _Attention:
    def __init__(self, computation: Computation, options: Options) -> None:
        self.computation, self.options = computation, options
        self.order = {op: number for number, op in enumerate(computation.post_order())}
        self.free: Collection[Instruction] = ()
        self._costs: dict[Instruction, float] = {}

    def fuse_softmax(self, found: Softmax) -> None:
        self._begin(found.row_max)
        scores = softmax.find(*widen(self.computation, found))
        assert scores, "widening keeps the structure"
        score_sums = self._rewritten(scores, [scores.row_max])
        self._outline_all(score_sums.along_rows, score_sums.along_keys, *([lone] for lone in score_sums.reductions))
        statistics = [op for op in (scores.row_max, *score_sums.totals) if op in self.computation.instructions]
        self._outline(score_sums.online, statistics)

    def fuse_chain(self, dot: Instruction, scores: Scores) -> None:
        self._begin(min(scores.index, key=lambda op: self.order.get(op, math.inf)))
        if chains.has_exponential_total(scores):
            statistics = [op for op in scores.consumers() if op.opcode == "reduce"]
            widen_after(self.computation, scores, {op for op in scores.index if not self._reaches(statistics, op)})
        chains.sum_rows_first(self.computation, chains.scores_of(dot))
        score_sums = self._rewritten(chains.scores_of(dot), [])
        self._outline_all(score_sums.along_rows, [*score_sums.along_keys, *score_sums.reductions])

    def _begin(self, first: Instruction) -> None:
        self.start = self.order[first]
        self.free = self.free or free_instructions((op for op in self.order if op in self.computation.instructions), ())

    def _rewritten(self, scores: Scores, row_maxima: Collection[Instruction]) -> ScoreSums:
        self.scores = scores
        score_sums = ScoreSums(self.computation, scores, lambda op: bool(row_maxima) and self._reaches(row_maxima, op))
        old, count = scores.consumers(), len(self.computation.instructions)
        score_sums.rewrite()
        added = len(self.computation.instructions) - count
        for op in [*old, *islice(reversed(self.computation.instructions), added)]:
            self.computation.remove_if_dead(op)
        self._number_new()
        return score_sums

    def _outline_all(self, along_rows: Sequence[Sum], *others: Sequence[Sum]) -> None:
        """Sums of one kind share their scores where they can, as the gradients of keys and values do."""
        columns = [Sum(op, op) for op in self.scores.sums_over_rows()]
        over_batch = [[Sum(op, op)] for op in self.scores.sums_over_batch() if self.options.target.has_matrix_units]
        for waiting in ([*along_rows, *columns], *others, *filter(self._is_tiled, over_batch)):
            while waiting:
                group = list(waiting[:1])
                for other in waiting[1:]:
                    group += [other] if self._can_share(group, other) else []
                waiting = [other for other in waiting if other not in group]
                self._outline(group)

    def _reaches(self, sources: Collection[Instruction], op: Instruction) -> bool:
        start = min(self.order.get(source, self.start) for source in sources)

        def operands(node: Instruction) -> list[Instruction]:
            return [] if node in sources else [o for o in node.operands if self.order.get(o, math.inf) >= start]

        return any(node in sources for node in post_order([op], operands))

    def _number_new(self) -> None:
        """Keep `order` such that no instruction's number is below an operand's, which is what bounds each search."""
        new = list(takewhile(lambda op: op not in self.order, reversed(self.computation.instructions)))
        for op in post_order(new, lambda node: (o for o in node.operands if o not in self.order)):
            self.order[op] = max((self.order[operand] for operand in op.operands), default=0)
        while new:
            op = new.pop()
            for user in op.users:
                if self.order.get(user, math.inf) < self.order[op]:
                    self.order[user] = self.order[op]
                    new.append(user)

    def _can_share(self, group: Sequence[Sum], other: Sum) -> bool:
        sums = [*group, other]
        members = self._members(sums, ())
        if other.op.opcode == "dot" and sum(one.op.opcode == "dot" for one in group) == _MOST_PRODUCTS:
            return False
        if other.op.opcode != "dot" and _dot_count(members) > _dot_count(self._members(group, ())):
            return False
        stored = [one.stored for one in sums]
        return not any(self._reaches(stored, op) for op in _inputs(members)) and self._is_tiled(sums)

    def _is_tiled(self, sums: Sequence[Sum]) -> bool:
        """Whether they make one kernel, in which the matrix units take all products or none."""
        members, roots = self._members(sums, ()), [one.stored for one in sums]
        inputs = {op: op.shape for op in _inputs(members)}
        try:
            kernel = lower(Region(members, inputs, roots, [root.shape for root in roots]))
        except Refusal:
            return False
        if len(sums) > 1 and _leaves_few_ctas(kernel):
            return False
        tiled = len(kernel.dots)
        return tiled >= _dot_count(members) or (not tiled and sums[0].op.opcode == "dot")

    def _outline(self, sums: Sequence[Sum], statistics: Sequence[Instruction] = ()) -> None:
        """Fuse `sums` with `statistics`, which are stored too if anything else needs them."""
        members, stored = self._members(sums, statistics), [one.stored for one in sums]
        ends = {*stored, *statistics}

        def is_needed(op: Instruction) -> bool:
            followers = post_order([op], lambda node: (u for u in node.users if u in members and u not in ends))
            return any(node is self.computation.root or any(u not in members for u in node.users) for node in followers)

        roots = [*stored, *filter(is_needed, statistics)]
        if not roots:
            return
        _, results = outline(self.computation, members, roots)
        for root, result in zip(roots, results):
            self.computation.replace_uses(root, result)
        for root in roots:
            self.computation.remove_if_dead(root)
        self._number_new()

    def _members(self, sums: Sequence[Sum], statistics: Sequence[Instruction]) -> dict[Instruction, None]:
        """The sums, what leads from them to the stored values, and the scores that they read."""
        own = {*statistics, *(one.op for one in sums)}

        def inside(op: Instruction) -> list[Instruction]:
            found = [operand for operand in op.operands if is_member(operand, op.opcode == "dot" or op in read)]
            read.update(o for o in found if (op.opcode == "dot" or op in read) and o not in self.scores.index)
            return found

        def is_member(op: Instruction, feeds_dot: bool) -> bool:
            if op in own or op in self.scores.index or op in self.free or op in streamed or op.opcode in STATIC_VIEWS:
                return True
            if op.opcode not in ELEMENTWISE or feeds_dot:
                return op.opcode == "constant" and op.shape.size == 1
            return self._is_recomputed(op) or self._reaches(own, op)

        dots = (op for op in (*self.scores.index, *own) if op.opcode == "dot" and op in self.computation.instructions)
        streamed = {op for dot in dots for op in self._streamed(dot)}
        read: set[Instruction] = set()  # views of what dots read straight from memory
        return dict.fromkeys(post_order([*(one.stored for one in sums), *statistics], inside))

    def _streamed(self, dot: Instruction) -> Iterator[Instruction]:
        """What makes the keys or values of a few rows, which are read just once: a paged or a quantised cache, say."""
        for side, operand in enumerate(dot.operands):
            is_long = free_size(dot, side) * math.prod(contracted_dims(dot)) >= _LONG_STREAM
            if operand not in self.scores.index and free_size(dot, 1 - side) <= region.FEW_ROWS and is_long:

                def makers(op: Instruction, size: int = operand.shape.size) -> list[Instruction]:
                    alone = (o for o in op.operands if len(o.users) == 1 and o.shape.size == size)
                    return [o for o in alone if o.opcode in _STREAMED and o not in self.scores.index]

                yield from post_order([dot], makers)[:-1]

    def _is_recomputed(self, op: Instruction) -> bool:
        """Whether a value beside the scores is better computed in the kernel than stored."""
        if op.shape.size == self.scores.row.size * self.scores.key.size:
            return not _condenses(op)
        return (
            op.shape.size >= _SMALLEST_PLANE * self.scores.key.size
            and self._cost(op) <= _CHEAP_MASK_OPS
            and op.shape.size != self.scores.row.size
        )

    def _cost(self, op: Instruction) -> float:
        def operands(node: Instruction) -> list[Instruction]:
            is_open = node.opcode in ELEMENTWISE or node.opcode in MOVES
            return list(node.operands) if is_open and node not in self._costs else []

        for node in post_order([op], operands):
            own = OPS[node.opcode].flops if node.opcode in ELEMENTWISE or node.opcode in STATIC_VIEWS else _LOAD_OPS
            self._costs.setdefault(node, own + sum(self._costs[operand] for operand in operands(node)))
        return self._costs[op]


def _condenses(op: Instruction) -> bool:
    """Whether it is smaller than the arrays that would be stored for it alone, such as its gathered factors."""

    def own_operands(node: Instruction) -> list[Instruction]:
        is_open = node.opcode in ELEMENTWISE or node.opcode in STATIC_VIEWS
        return [x for x in node.operands if x.shape.size >= op.shape.size] if is_open else []

    ops = set(post_order([op], own_operands))
    has_other_readers = any(not ops.issuperset(x.users) for x in ops if x is not op and x.opcode != "broadcast")
    return not has_other_readers and sum(x.shape.nbytes for x in ops if x.opcode in _JOINING) > op.shape.nbytes


def _leaves_few_ctas(kernel: Kernel) -> bool:
    """Whether it sums over a batch of products, or makes several passes along an axis far longer than the rest."""
    structure = analyse(kernel)
    batch = {axis for dot in kernel.dots for axis in dot.axes & dot.left.axes & dot.right.axes}
    stuck = (axis for axis in structure.sequential if axis not in structure.splittable)
    return any(node.axis in batch and node.axis.size > _LARGEST_GROUP for node in kernel.axis_ops) or any(
        axis.size > _LONGEST_PASS * points(structure.parallel) for axis in stuck if axis.size > _LONG_STREAM
    )


def _dot_count(members: Collection[Instruction]) -> int:
    return sum(op.opcode == "dot" for op in members)


def _inputs(members: Collection[Instruction]) -> list[Instruction]:
    return list(dict.fromkeys(operand for op in members for operand in op.operands if operand not in members))
