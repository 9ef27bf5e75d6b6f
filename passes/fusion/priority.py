"""Fusion from one priority queue, ranked by the time that each merge saves."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from hlo.ir import Computation, Instruction, Module
from hlo.kernel.ir import Refusal
from hlo.kernel.lower.products import is_thin
from hlo.kernel.lower.updates import update_of
from hlo.passes.context import Context
from hlo.passes.fusion import reasons
from hlo.passes.fusion.concatenations import MOST_BRANCHES, branches, holds_too_much
from hlo.passes.fusion.estimator import Estimator
from hlo.passes.fusion.groups import IN_BETWEEN, MAX_MEMBERS, Group, Groups, Reordering
from hlo.passes.fusion.outline import outline, scheduled_computations, targets_of
from hlo.passes.fusion.ties import reads_at_several_indices
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import discard, remove_unused

_MAX_ARRAYS = 64  # operands and results of a merged kernel
_MAX_COPIES = 12  # consumers that one producer is copied into
_SIBLINGS = 3  # readers of one array, on either side, that a group is tried with
_SLOWER = "the fused kernel would be slower than the separate ones"
_TIED = "its sums are compared with a value taken from them, which recomputed ones might just miss"
_NEGLIGIBLE = 64  # two kernels that share less than one part in this many of their bytes are left to packing
_LARGE_WEIGHTS = 1 << 20  # bytes
_SMALL_PRODUCT = 1 << 12  # elements; products of operands this small may share a kernel whatever their shapes
_SLIGHT_LAUNCHES, _SLIGHT_SECONDS = 2, 4e-6  # a gain below either is within the error of the cost model
_TIE = 1.02  # gains within this factor count as equal
_AFTER_ITS_PRODUCER = 0.9  # of a move's gain, for its place in the queue
_STALE = 1.5  # a slight move whose groups have grown by this factor goes back into the queue
_MOST_REFUSALS = 3
_MOST_BETWEEN = 3  # groups on the way from one of a pair to the other, which join their merge
_BRIDGED = 5  # times as long as those take, the merge must promise to save
_COPIED_OPS_PER_LAUNCH = 200  # as long to compile as a few kernels, and as long to run in one thread as a launch


def fuse(module: Module, options: Options) -> bool:
    """Needs core HLO. Afterwards every instruction that computes is inside a fusion."""
    estimator, changed = Estimator(options), False
    for computation in scheduled_computations(module):
        groups = Groups(computation, options)
        estimator.budget.grant(len(groups.order))
        # A producer that has become a second result of some kernel can no longer be recomputed where it is needed,
        # so the merges that leave nothing in memory go first.
        queue = _Queue(groups, estimator)
        queue.drain(pairs=False)
        queue.drain(pairs=True)
        changed |= _rewrite(computation, groups, options.context)
    return changed


class _Plan(NamedTuple):
    old: Sequence[Group]
    new: Sequence[Group]  # in the places of the last of `old`
    reordering: Reordering | None = None


class _Verdict(NamedTuple):
    """What came of a move when it was last weighed. Its groups may have grown since, but it seldom matters."""

    shortfall: float = 0  # of its gain, against the optimistic one
    refusals: int = 0


_Move = tuple[Group, ...]
_Rank = tuple[int, float]  # a tier, and the order within it; the least goes first
_WORTHY, _SLIGHT, _RETRIED = range(3)


class _Queue:
    """A move is one group, to be copied into all its consumers, or a pair, to become one.

    Moves enter with an optimistic gain, and get their true one only when they reach the front. Weighing a move means
    lowering its kernels, so the order also keeps that work near n log n. Moves that save little more than a launch go
    smallest first, as in building a Huffman tree, and those that were refused wait until their neighbours settle.
    """

    def __init__(self, groups: Groups, estimator: Estimator) -> None:
        self.groups, self.estimator, self.pairs = groups, estimator, False
        self.absorbed: dict[tuple[Group, Group], Group] = {}  # a consumer, with a copy of its producer in it
        self.refused: set[_Move] = set()
        self.verdicts: dict[Hashable, _Verdict] = {}
        self.target = estimator.options.target
        self.slight = max(_SLIGHT_LAUNCHES * self.target.launch_seconds, _SLIGHT_SECONDS)
        self.heap: list[tuple[_Rank, int, float, _Move]] = []
        self.counter = itertools.count()
        self.queued: set[_Move] = set()

    def drain(self, *, pairs: bool) -> None:
        self.pairs = pairs
        for group in self.groups:
            self._offer_around(group)
        while self.heap:
            rank, _, hoped, move = heapq.heappop(self.heap)
            self.queued.discard(move)
            if any(group.is_replaced for group in move):
                continue
            involved = move if len(move) == 2 else (*self.groups.consumers(*move), *move)
            if involved in self.refused:
                continue
            if rank[0] == _SLIGHT and _size(involved, move) > _STALE * rank[1]:
                self._offer(move, hoped)
            elif weighed := self._weigh(move, involved, hoped):
                plan, gain = weighed
                if rank[0] == _WORTHY and self.heap and self.heap[0][0] < (_WORTHY, -gain * _TIE * self._weight(move)):
                    self._offer(move, hoped)
                elif self.estimator.options.allows("fuse", move[0].roots[0]):
                    self._apply(plan)

    def _weigh(self, move: _Move, involved: _Move, hoped: float) -> tuple[_Plan, float] | None:
        """The move's plan and the time that it saves, unless it is refused."""
        key = self._identity(move)
        try:
            if self.estimator.budget.is_spent(essential=len(move) == 1 and len(involved) == 2):
                raise Refusal(reasons.OVER_BUDGET)
            plan = self._copy_into_consumers(*move, hoped) if len(move) == 1 else self._merge(move, hoped)
            gain = sum(map(self.estimator.seconds, plan.old)) - sum(map(self.estimator.seconds, plan.new))
            if gain <= 0:
                raise Refusal(_SLOWER)
        except Refusal as refusal:
            self.refused.add(involved)
            self.verdicts[key] = _Verdict(0, self.verdicts.get(key, _Verdict()).refusals + 1)
            if len(move) == 1 or move[1] in self.groups.consumers(move[0]):
                move[0].refusals[str(refusal)] = None
            return None
        self.verdicts[key] = _Verdict(hoped - gain)
        return plan, gain

    def _identity(self, move: _Move) -> Hashable:
        """What a move still has in common with an earlier one, after other merges have replaced its groups."""
        return *(group.roots[-1] for group in move), len(self.groups.consumers(move[0])), self.pairs

    def _offer(self, move: _Move, hoped: float) -> None:
        if move in self.queued:
            return
        verdict = self.verdicts.get(self._identity(move), _Verdict())
        gain = hoped - verdict.shortfall
        if verdict.refusals >= _MOST_REFUSALS:
            return
        if verdict.refusals:
            rank: _Rank = _RETRIED + verdict.refusals, -gain
        elif gain > self.slight:
            rank = _WORTHY, -gain * self._weight(move)
        else:
            rank = _SLIGHT, _size(move if len(move) == 2 else self._around(*move), move)
        self.queued.add(move)
        heapq.heappush(self.heap, (rank, next(self.counter), hoped, move))

    def _weight(self, move: _Move) -> float:
        """A group is not copied just ahead of a producer that only it reads, which would then be copied or stored."""
        if len(move) == 2 or len(self.groups.consumers(*move)) == 1:
            return 1
        waiting = (group for group in self.groups.producers(*move) if (group,) in self.queued and not group.products)
        return _AFTER_ITS_PRODUCER if any(len(self.groups.consumers(group)) == 1 for group in waiting) else 1

    def _around(self, producer: Group) -> _Move:
        """Its consumers and itself. An epilogue counts its product too, so as to join that before it is copied."""
        consumers = self.groups.consumers(producer)
        sources = self.groups.producers(producer) if len(consumers) > 1 else ()
        products = (group for group in sources if group.products and len(self.groups.consumers(group)) == 1)
        return (*products, *consumers, producer)

    def _offer_around(self, group: Group) -> None:
        if not group.fusible:
            return
        for producer in (group, *self.groups.producers(group)):
            consumers = self.groups.consumers(producer) if producer.fusible else []
            if 0 < len(consumers) <= _MAX_COPIES and all(consumer.fusible for consumer in consumers):
                stored = sum(root.shape.nbytes for root in producer.roots)
                self._offer((producer,), self._saving(stored * (1 + len(consumers))))
        for other in self._neighbours(group) if self.pairs else ():
            self._offer_pair(*sorted((group, other), key=lambda one: one.position))

    def _offer_pair(self, first: Group, last: Group) -> None:
        consumers = self.groups.consumers(first)
        if consumers == [last] and self.groups.computation.root not in first.roots and len(first.roots) == 1:
            return  # the same as copying `first` into its consumers
        shared = {*first.inputs, *first.roots}.intersection(last.inputs)
        if len(consumers) > _MAX_COPIES and len(shared) < len(last.inputs):
            return  # they would all have to wait for the operands of `last`
        if last not in consumers and self.target.packs_kernels and _read_other_weights(first, last):
            return  # packed, they share a launch too, and each keeps its own tiles and CTAs
        saved = sum(value.shape.nbytes * (1 + (value in first.roots)) for value in shared)
        largest = max(first.nbytes, last.nbytes)
        if saved * _NEGLIGIBLE >= largest or self._saving(largest) <= 3 * self.target.launch_seconds:
            self._offer((first, last), self._saving(saved))

    def _saving(self, nbytes: int) -> float:
        return self.target.launch_seconds + nbytes / self.target.bytes_per_second

    def _neighbours(self, group: Group) -> Iterator[Group]:
        found = [*self.groups.producers(group), *self.groups.consumers(group)[:_MAX_COPIES]]
        for value in group.inputs:
            readers = self.groups.readers[value]
            if value.shape.size > 1 and len(readers) <= 10 * _MAX_COPIES:
                ordered = sorted(readers, key=lambda reader: reader.position)
                own = ordered.index(group)
                found += ordered[max(own - _SIBLINGS, 0) : own + _SIBLINGS + 1]
        return (other for other in dict.fromkeys(found) if other.fusible and other is not group)

    def _copy_into_consumers(self, producer: Group, hoped: float) -> _Plan:
        consumers = self.groups.consumers(producer)
        fusible = [consumer for consumer in consumers if consumer.fusible]
        if not fusible or any(self.groups.is_needed_outside(root, fusible) for root in producer.roots):
            raise Refusal("it is needed in memory")
        if len(consumers) > 1 and producer.products:
            raise Refusal("its matrix product would be computed more than once")
        if len(consumers) > 1 and not self.groups.tied.isdisjoint(producer.members):
            raise Refusal(_TIED)
        unweighed = [consumer for consumer in consumers if (producer, consumer) not in self.absorbed]
        for consumer in unweighed:
            self.absorbed[producer, consumer] = self._form(consumer.roots, producer, consumer)
        plan = _Plan([producer, *consumers], [self.absorbed[producer, consumer] for consumer in consumers])
        copied = sum(map(self._ops, plan.new)) - sum(map(self._ops, plan.old))
        if copied * self.target.launch_seconds > _COPIED_OPS_PER_LAUNCH * hoped:
            raise Refusal("its copies would be too much code for the time that they save")
        seconds = self.estimator.seconds
        spare = seconds(producer)
        for consumer in sorted(consumers, key=lambda one: (one in unweighed, not one.products, len(one.members))):
            spare -= max(seconds(self.absorbed[producer, consumer]) - seconds(consumer), 0)
            if spare < -seconds(producer):  # the other consumers cannot win that back
                raise Refusal(_SLOWER)
        return plan

    def _ops(self, group: Group) -> int:
        return len(group.members) - len(self.groups.free.intersection(group.members))

    def _merge(self, pair: _Move, hoped: float) -> _Plan:
        first, last = sorted(pair, key=lambda group: group.position)
        _require_like_products(first, last)
        between, reordering = self._between(first, last, hoped)
        parts = [first, *between, last]
        roots = [root for part in parts for root in part.roots if self.groups.is_needed_outside(root, parts)]
        if any(update_of(root) and root in part.inputs for root in roots for part in parts[1:]):
            raise Refusal("it is updated in place, and must be whole before it is read")
        return _Plan(parts, [self._form(roots, *parts)], reordering)

    def _between(self, first: Group, last: Group, hoped: float) -> tuple[list[Group], Reordering]:
        """A merge that saves much takes along a few short kernels on the way, such as one that scales each row's sum.

        By themselves those gain too little from joining either side.
        """
        try:
            return [], self.groups.reordering(first, last)
        except Refusal:
            if hoped < _BRIDGED * self.target.launch_seconds:
                raise
        between, reordering = self.groups.paths(first, last)
        are_plain = len(between) <= _MOST_BETWEEN and all(group.fusible and not group.products for group in between)
        if not are_plain or _BRIDGED * sum(map(self.estimator.seconds, between)) > hoped:
            raise Refusal(IN_BETWEEN)
        return between, reordering

    def _form(self, roots: Sequence[Instruction], *parts: Group) -> Group:
        if not roots or sum(len(part.members) for part in parts) > MAX_MEMBERS:
            raise Refusal("the kernel would be too large")
        _require_like_products(parts[0], parts[-1])
        pool, loaded = {op for part in parts for op in part.members}, {x for part in parts for x in part.inputs}
        group = self.groups.form(roots, pool, loaded)
        self.estimator.budget.spend_on_forming(group)
        if len(group.inputs) + len(roots) > _MAX_ARRAYS:
            raise Refusal("the kernel would have too many operands")
        if (concatenated := branches(group.members)) > MOST_BRANCHES:
            raise Refusal("the kernel would choose among too many concatenated arrays")
        if concatenated and holds_too_much(group.members, (x for x in group.inputs if self._is_made_for(x, parts))):
            raise Refusal("the arrays that it reduces and joins would all be in memory at once")
        if reads_at_several_indices(group.members, self.groups.tied):
            raise Refusal(_TIED)
        targets = targets_of(roots)
        if len(set(targets)) < len(targets):
            raise Refusal("two results would update one array")
        for update in filter(None, map(self.groups.pinned.get, group.members)):
            if update not in group.members and self.groups.order[group.roots[-1]] > self.groups.order[update]:
                raise Refusal("it must be read before its source is updated in place")
        return group

    def _is_made_for(self, value: Instruction, parts: Sequence[Group]) -> bool:
        """Whether it could be computed just before they run, and be freed after."""
        maker = self.groups.producer[value]
        return maker.fusible and len(maker.roots) == 1 and not self.groups.is_needed_outside(value, parts)

    def _apply(self, plan: _Plan) -> None:
        places = plan.old[-len(plan.new) :]
        for group in plan.old:
            self.groups.remove(group)
        for group, place in zip(plan.new, places):
            self.groups.add(group, place.position)
        if moves := plan.reordering:
            self.groups.move_after([*moves.before, *plan.new, *moves.after], moves.position)
        for group in plan.new:
            self._offer_around(group)


def _size(involved: _Move, move: _Move) -> int:
    """Roughly the instructions that weighing the move lowers."""
    return sum(len(group.members) for group in involved) + (len(involved) - 2) * len(move[0].members)


def _read_other_weights(one: Group, other: Group) -> bool:
    """Whether both are thin products, each of a large matrix that the other does not read."""
    weights = [max(group.inputs, key=lambda value: value.shape.nbytes) for group in (one, other) if group.products]
    are_large = len(set(weights)) == 2 and min(value.shape.nbytes for value in weights) >= _LARGE_WEIGHTS
    return are_large and all(map(is_thin, (*one.products, *other.products)))


def _require_like_products(one: Group, other: Group) -> None:
    """A quick refusal, which saves lowering most pairs of neighbours in a model."""
    pairs = [(a, b) for a in one.products for b in other.products]
    if any(
        a.shape.size != b.shape.size and max(o.shape.size for o in (*a.operands, *b.operands)) > _SMALL_PRODUCT
        for a, b in pairs
    ):
        raise Refusal("its matrix products have different shapes")


def _rewrite(computation: Computation, groups: Groups, context: Context) -> bool:
    """Replace each fusible group by a fusion."""
    fusible = [group for group in groups if group.fusible]
    replacements: dict[Instruction, Instruction] = {}
    for group in fusible:
        fusion, results = outline(computation, group.members, group.roots)
        reasons.record(fusion, list(group.refusals), context)
        replacements.update(zip(group.roots, results))
    computation.root = replacements.get(computation.root, computation.root)
    fused = {member for group in fusible for member in group.members if member.opcode != "constant"}
    for op in list(computation.instructions):
        if op in fused:
            discard(computation, op)
        else:
            op.set_operands(replacements.get(operand, operand) for operand in op.operands)
    remove_unused(computation)
    return bool(fusible)
