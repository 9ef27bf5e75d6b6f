"""A computation as a DAG of groups, each of which will be one kernel, and the first grouping."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from hlo.builder import Builder
from hlo.ir import Computation, Instruction, post_order
from hlo.kernel.ir import Refusal
from hlo.kernel.lower.updates import new_values, update_of
from hlo.kernel.lower.views import ONE_TO_ONE, STATIC_VIEWS
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.fusion.concatenations import MOST_BRANCHES, branches
from hlo.passes.fusion.outline import is_fusible, targets_of
from hlo.passes.fusion.ties import tied_sums
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import discard
from hlo.passes.target import Target

IN_BETWEEN = "another kernel must run between the two"
MAX_MEMBERS = 1000  # bounds the time that one kernel takes to compile
_CHEAP_TABLE_OPS = 24  # a mask or table that is computed from iotas in this many ops is never stored
_FREE_CHAIN = 64  # bounds how often a long chain of views is copied
_SEARCH_STEPS = 60  # a merge whose cycle check takes more is refused, which keeps the pass linear
_READS_EACH_ONCE = ELEMENTWISE | ONE_TO_ONE | {"slice", "dynamic-slice", "reduce"}
_ABSORBED = ELEMENTWISE | STATIC_VIEWS | {"pad", "concatenate", "gather", "dynamic-slice"}

Position = tuple[int, ...]  # sorts topologically; it grows longer to fit a group in between two others


@dataclass(eq=False)
class Group:
    """`roots` reach memory. Other members may be in several groups. One that is not `fusible` is a lone instruction."""

    roots: list[Instruction]
    members: dict[Instruction, None]
    inputs: list[Instruction]
    position: Position = ()
    fusible: bool = True
    seconds: float | None = None
    is_replaced: bool = False
    refusals: dict[str, None] = field(default_factory=dict)  # why it did not merge with its consumers

    @cached_property
    def nbytes(self) -> int:
        """Roughly what it moves. Of an array that it slices or updates, as a scan's trip does, only that part."""
        sizes = {value: value.shape.nbytes for value in (*self.inputs, *self.roots)}
        for op in self.members:
            if op.opcode in ("dynamic-slice", "dynamic-update-slice", "scatter"):
                part = (op if op.opcode == "dynamic-slice" else new_values(op)[0]).shape.nbytes
                sizes |= {value: part for value in (op, op.operands[0]) if value in sizes}
        return sum(sizes.values())

    @cached_property
    def products(self) -> list[Instruction]:
        return [member for member in self.members if member.opcode in ("dot", "convolution")]


class Reordering(NamedTuple):
    """The groups that must move to `position`, on either side of a merged one."""

    position: Position
    before: list[Group]
    after: list[Group]


class Groups:
    """Views, splats and widening converts are free: they belong to no group, and every reader has its own copy."""

    def __init__(self, computation: Computation, options: Options) -> None:
        _unpack_results(computation)
        self.computation = computation
        self.order = {op: number for number, op in enumerate(computation.post_order())}
        self.pinned = _pinned_reads(self.order, options.target)
        self.tied = tied_sums(self.order)
        self.free = free_instructions(self.order, self.pinned)
        self.producer: dict[Instruction, Group] = {}
        self.readers: dict[Instruction, dict[Group, None]] = {op: {} for op in self.order}
        self._moves = 0
        for anchor, members in self._first_grouping(options).items():
            if members is None:
                group = Group([anchor], {anchor: None}, list(dict.fromkeys(anchor.operands)), fusible=False)
            else:
                group = self.form(list(anchor.users) if anchor.shape.is_tuple else [anchor], members)
            self.add(group, (self.order[anchor],))

    def __iter__(self) -> Iterator[Group]:
        return iter(sorted(dict.fromkeys(self.producer.values()), key=lambda group: group.position))

    def form(
        self, roots: Sequence[Instruction], pool: Collection[Instruction], loaded: Collection[Instruction] = ()
    ) -> Group:
        """The group that computes `roots` from what it needs of `pool` and of the free instructions.

        A free one that is already `loaded` stays an input: what it is made from may no longer be in memory.
        """
        targets = targets_of(roots)
        if any(target in pool for target in targets):
            raise Refusal("an array must be in memory before it is updated in place")
        members, inputs, pending = set(roots), set(), list(roots)
        while pending:
            for operand in pending.pop().operands:
                if operand in targets or not (operand in pool or (operand in self.free and operand not in loaded)):
                    inputs.add(operand)
                elif operand not in members:
                    members.add(operand)
                    pending.append(operand)
        position = self.order.__getitem__
        group = Group(
            sorted(roots, key=position), dict.fromkeys(sorted(members, key=position)), sorted(inputs, key=position)
        )
        if loaded:
            _require_no_copy(group)
        return group

    def add(self, group: Group, position: Position) -> None:
        group.position = position
        self.producer.update(dict.fromkeys(group.roots, group))
        for value in group.inputs:
            self.readers[value][group] = None

    def remove(self, group: Group) -> None:
        group.is_replaced = True
        for root in group.roots:
            del self.producer[root]
        for value in group.inputs:
            del self.readers[value][group]

    def consumers(self, group: Group) -> list[Group]:
        if len(group.roots) == 1:  # the quick way matters for an array with thousands of readers
            return list(self.readers[group.roots[0]])
        return list(dict.fromkeys(chain.from_iterable(self.readers[root] for root in group.roots)))

    def producers(self, group: Group) -> list[Group]:
        return list(dict.fromkeys(self.producer[value] for value in group.inputs))

    def is_needed_outside(self, root: Instruction, inside: Collection[Group]) -> bool:
        is_updated_with_others = root.opcode == "get-tuple-element" and update_of(root) is not None
        return (
            root is self.computation.root or is_updated_with_others or any(r not in inside for r in self.readers[root])
        )

    def reordering(self, first: Group, last: Group) -> Reordering:
        """How the two can come to stand together. Refuses if `last` needs another group that needs `first`."""
        for start, end, neighbours in ((last, first, self.producers), (first, last, self.consumers)):
            found: dict[Group, None] = {}
            pending = [start]
            while pending and len(found) <= _SEARCH_STEPS:
                group = pending.pop()
                for other in neighbours(group):
                    if other is end and group is not start:
                        raise Refusal(IN_BETWEEN)
                    if first.position < other.position < last.position and other not in found:
                        found[other] = None
                        pending.append(other)
            if not pending:
                moved = sorted(found, key=lambda group: group.position)
                return Reordering(end.position, *((moved, []) if end is first else ([], moved)))
        raise Refusal(IN_BETWEEN)

    def paths(self, first: Group, last: Group) -> tuple[list[Group], Reordering]:
        """The groups that need `first` and that `last` needs, in order, and how all of them can stand together."""
        found: dict[Group, None] = {}
        pending = [last]
        while pending:
            new = [other for other in self.producers(pending.pop()) if first.position < other.position]
            pending += (other for other in new if other not in found)
            found |= dict.fromkeys(new)
            if len(found) > _SEARCH_STEPS:
                raise Refusal(IN_BETWEEN)
        between, before = [first], list[Group]()
        for group in sorted(found, key=lambda group: group.position):
            (between if any(other in between for other in self.producers(group)) else before).append(group)
        return between[1:], Reordering(first.position, before, [])

    def move_after(self, groups: Iterable[Group], position: Position) -> None:
        self._moves += 1
        for number, group in enumerate(groups):
            group.position = (*position, -self._moves, number)

    def _first_grouping(self, options: Options) -> dict[Instruction, set[Instruction] | None]:
        """Joins each instruction to its users' group where they all read each of its elements once, at one index.

        That is always a gain, and it leaves the cost model a graph that is many times smaller.
        """
        groups: dict[Instruction, set[Instruction] | None] = {}
        # How an instruction's operands are read: by which group, and through which view (None: some other way).
        reads: dict[Instruction, set[tuple[Instruction, Instruction] | None]] = {}
        stored = {self.computation.root}
        for op in reversed(self.order):
            if not is_fusible(op) or (op.opcode == "constant" and op in stored):
                groups[op], reads[op] = None, {None}
                stored.update(op.operands)
                continue
            if op.opcode == "get-tuple-element":
                reads[op] = {None}
                continue
            ways = {way for user in op.users for way in reads[user]}
            way = next(iter(ways)) if len(ways) == 1 else None
            group = groups[way[0]] if way else None
            joins = group is not None and len(group) < MAX_MEMBERS and op.opcode in _ABSORBED and op not in self.pinned
            if joins and op.opcode == "concatenate":
                joins = branches([op, *(group or ())]) <= MOST_BRANCHES
            if op in stored or not (op in self.free or (joins and options.allows("fuse", op))):
                groups[op], way = {op, *op.users} if op.shape.is_tuple else {op}, (op, op)
                way = None if op in self.free and any(is_fusible(user) for user in op.users) else way
            elif group is not None and op not in self.free:
                group.add(op)
            if way and op.opcode not in ELEMENTWISE:
                way = (way[0], op) if op.opcode in _READS_EACH_ONCE else None
            reads[op] = {way}
            if op.opcode in ("dynamic-update-slice", "scatter"):
                stored.update(op.operands[: len(op.shape.elements) or 1])
        return groups


def _unpack_results(computation: Computation) -> None:
    """Give each op with several results one get-tuple-element for each, and no other user."""
    for op in list(computation.instructions):
        if op.shape.is_tuple and op.opcode != "get-tuple-element" and is_fusible(op):
            builder, users = Builder(computation, op.metadata), list(op.users)
            elements = [builder.element(op, number) for number in range(len(op.shape.elements))]
            whole = builder.op("tuple", *elements)
            for user in users:
                if user.opcode == "get-tuple-element":
                    computation.replace(user, elements[user.attributes["index"]])
                else:
                    user.set_operands(whole if operand is op else operand for operand in user.operands)
            if computation.root is op:
                computation.root = whole
            if not whole.users and computation.root is not whole:
                discard(computation, whole)


def _reshapes_of(x: Instruction) -> list[Instruction]:
    """The array in each of its shapes. As bitcasts, they will share its memory."""
    while x.opcode == "reshape":
        x = x.operands[0]
    return post_order([x], lambda view: (user for user in view.users if user.opcode == "reshape"))


def _require_no_copy(group: Group) -> None:
    """Refuses a merged group that would cost a copy of an array which is updated in place through a reshape."""
    for target in targets_of(group.roots):
        if any(view is not target and view in group.inputs for view in _reshapes_of(target)):
            raise Refusal("it would read, in another shape, the array that it updates in place")
    for root in group.roots if len(group.roots) > 1 else ():
        views = _reshapes_of(root) if root.opcode == "reshape" else ()
        users = [user for view in views for user in view.users]
        if (
            views
            and views[-1] not in group.members
            and (update_of(views[-1]) or not set(views).isdisjoint(targets_of(users)))
        ):
            raise Refusal("by itself, a reshape of an array that is updated in place moves nothing")


def _pinned_reads(order: Iterable[Instruction], target: Target) -> dict[Instruction, Instruction]:
    """Small reads of a large array that is also updated in place, each with the update.

    A copy of such a read in a kernel that runs after the update would cost a copy of the whole array.
    """
    pinned = {}
    negligible = target.launch_seconds * target.bytes_per_second / target.units  # bytes: copied as a kernel starts
    for op in order:
        if op.opcode in ("dynamic-update-slice", "scatter") and op.operands[0].shape.nbytes > negligible:
            for user in (user for view in _reshapes_of(op.operands[0]) for user in view.users):
                if (
                    user.opcode in ("slice", "dynamic-slice", "gather")
                    and user.shape.nbytes * 2 <= op.operands[0].shape.nbytes
                ):
                    pinned[user] = op
    return pinned


def free_instructions(order: Iterable[Instruction], pinned: Collection[Instruction]) -> set[Instruction]:
    tables: dict[Instruction, int] = {}  # values that read no memory, and the ops that each takes
    chain: dict[Instruction, int] = {}
    for op in order:
        if not is_fusible(op) or op in pinned:
            continue
        is_view = op.opcode in STATIC_VIEWS or op.opcode == "dynamic-slice"
        if (is_view or op.opcode in ELEMENTWISE or not op.operands) and all(o in tables for o in op.operands):
            ops = OPS[op.opcode].flops + sum(tables[operand] for operand in op.operands)
            tables |= {op: ops} if ops <= _CHEAP_TABLE_OPS else {}
        widens = op.opcode == "convert" and op.dtype.bits > op.operands[0].dtype.bits
        length = 1 + max((chain.get(operand, 0) for operand in op.operands), default=0)
        if (is_view or widens or op in tables) and length <= _FREE_CHAIN:
            chain[op] = length
    return set(chain)
