"""The pass: one kernel for the forward sums, and one for each sum of the gradient, which recomputes the scores."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import islice, takewhile

from hlo.ir import Computation, Instruction, Module, post_order
from hlo.kernel.ir import Refusal
from hlo.kernel.lower import lower
from hlo.kernel.region import Region
from hlo.kernel.views import STATIC_VIEWS
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.attention import region, shift
from hlo.passes.attention.region import MOVES, Scores
from hlo.passes.attention.sinks import Sinks, Sum
from hlo.passes.attention.widen import widen
from hlo.passes.fusion import reasons
from hlo.passes.fusion.groups import free_instructions
from hlo.passes.fusion.outline import outline, scheduled_computations
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import remove_dead_code

_CHEAP_MASK_OPS = 24  # a mask that heads share is stored if it takes more than this
_LOAD_OPS = 8
_SMALLEST_PLANE = 64  # rows; a mask with fewer is small enough to store


def fuse_attention(module: Module, options: Options) -> bool:
    """Needs core HLO. Puts each `dot`, elementwise ops, softmax, `dot`, and its gradient, in fusions of their own."""
    changed = False
    for computation in scheduled_computations(module):
        order = {op: number for number, op in enumerate(computation.post_order())}
        free: set[Instruction] | None = None
        for peak in [op for op in order if op.opcode == "reduce"]:
            try:
                scores = _fusible_scores(computation, peak, options)
            except Refusal as refusal:
                reasons.record_missed_attention(peak, str(refusal))
                changed = True
                continue
            if scores:
                free = free or free_instructions((op for op in order if op in computation.instructions), ())
                _Attention(computation, order, free).fuse(scores)
                changed = True
    if changed:
        remove_dead_code(module, options)
    return changed


def _fusible_scores(computation: Computation, peak: Instruction, options: Options) -> Scores | None:
    weight = region.weight_of(peak) if peak in computation.instructions else None
    scores = region.find(peak, weight) if weight else None
    if scores and options.strict:
        raise Refusal("strict numerics allow no online softmax")
    if not (weight and scores and options.allows("attention", peak)):
        return None
    if shift.drop_shift_gradient(computation, scores):
        scores = region.find(peak, weight)
    if scores and shift.comparisons_with_peak(scores):
        raise Refusal("it looks for the scores that equal their maximum, which recomputed ones might not")
    if scores and region.is_compared_with_itself(scores):
        raise Refusal("it compares its scores with a value taken from them, which recomputed ones might just miss")
    return scores


class _Attention:
    def __init__(self, computation: Computation, order: dict[Instruction, int], free: Collection[Instruction]) -> None:
        self.computation, self.order, self.free = computation, order, free
        self._costs: dict[Instruction, float] = {}

    def fuse(self, found: Scores) -> None:
        self.start = self.order[found.peak]
        scores = region.find(*widen(self.computation, found))
        assert scores, "widening keeps the structure"
        self.scores = scores
        sinks = Sinks(self.computation, scores, lambda op: self._reaches([scores.peak], op))
        old, count = scores.sinks(), len(self.computation.instructions)
        sinks.rewrite()
        added = len(self.computation.instructions) - count
        for op in [*old, *islice(reversed(self.computation.instructions), added)]:
            self.computation.remove_if_dead(op)
        self._number_new()
        along_rows = sinks.along_rows
        while along_rows:  # the gradients of keys and values share their scores
            first, *along_rows = along_rows
            second = next((other for other in along_rows if self._can_share(first, other)), None)
            self._outline([first, second] if second else [first])
            along_rows = [other for other in along_rows if other is not second]
        for lone in (*sinks.along_keys, *sinks.reductions):
            self._outline([lone])
        statistics = [op for op in (scores.peak, *sinks.totals) if op in self.computation.instructions]
        self._outline(sinks.online, statistics)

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

    def _can_share(self, *sums: Sum) -> bool:
        members, roots = self._members(sums, ()), [one.stored for one in sums]
        inputs = _inputs(members)
        if any(self._reaches(roots, op) for op in inputs):
            return False
        try:
            lower(Region(members, {op: op.shape for op in inputs}, roots, [root.shape for root in roots]))
        except Refusal:
            return False
        return True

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
            if op in own or op in self.scores.index or op in self.free or op.opcode in STATIC_VIEWS:
                return True
            if op.opcode not in ELEMENTWISE or feeds_dot:
                return op.opcode == "constant" and op.shape.size == 1
            return self._is_recomputed(op) or self._reaches(own, op)

        read: set[Instruction] = set()  # views of what dots read straight from memory
        return dict.fromkeys(post_order([*(one.stored for one in sums), *statistics], inside))

    def _is_recomputed(self, op: Instruction) -> bool:
        """Whether a value beside the scores is better computed in the kernel than stored."""
        if op.shape.size == self.scores.weight.shape.size:
            return True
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


def _inputs(members: Collection[Instruction]) -> list[Instruction]:
    return list(dict.fromkeys(operand for op in members for operand in op.operands if operand not in members))
