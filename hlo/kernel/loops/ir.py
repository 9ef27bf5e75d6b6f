"""What the kernel IR gains for loops.

A loop kernel has at most one parallel axis, its *items*. Whatever else an array has is unrolled, so each item's state
is a list of scalars. In a *tiled* kernel wide dimensions get axes too, and the state is a list of tiles. Each loop has
an axis for its trips, which tells a value inside it from one that can be hoisted.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hlo.indexing import Expr, Var
from hlo.kernel.analysis.nest import Loop, nest_of
from hlo.kernel.ir import AxisOp, Buffer, Compute, Constant, Kernel, Load, Node, Refusal, Store, axes_of, reachable
from hlo.ops import OPS

UNKNOWN_TRIPS = 8  # what estimates suppose of an inner loop that is not counted
MAX_RESIDENT = 256  # a longer axis is looped over, so it can be summed along but not kept in the state


@dataclass(eq=False, repr=False)
class Carried(Node):
    """A scalar or a tile of a loop's state, as a trip starts. `item` has all the axes along which it differs."""

    trip: Expr
    item: Expr
    number: int


@dataclass(eq=False, repr=False)
class Moved(Node):
    """`source` at `positions` along its axes `old`. Each position runs along one axis."""

    source: Node
    old: tuple[Var, ...]
    positions: tuple[Expr, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes = self.source.axes.difference(self.old) | axes_of(self.positions)

    @property
    def is_free(self) -> bool:
        """Whether it only gives the axes other names."""
        pairs = zip(self.old, (position.atom for position in self.positions))
        return all(type(new) is Var and new.size == old.size for old, new in pairs)


@dataclass(eq=False, repr=False)
class Reload(Load):
    """A load from an array that the loop writes.

    It sees the array as `trip` starts, or as the inner loop `after` left it during that trip.
    """

    trip: Expr
    after: Repeat | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes = axes_of([self.address, *self.guard, self.trip])

    def parts(self) -> Iterator[Node | Expr]:
        return iter((*super().parts(), self.trip, *filter(None, [self.after])))


@dataclass(eq=False, repr=False)
class Repeat(AxisOp):
    """A loop. Each trip computes `following`, does `stores` in order, and then gives `carried` its new values."""

    carried: tuple[Node, ...]
    initial: tuple[Node, ...]
    following: tuple[Node, ...]
    proceed: Node | None  # tested before each trip; without it there is one trip for each value of the axis
    stores: tuple[Store, ...]
    within: Expr  # the enclosing loop's trip: a loop that might not end must not be hoisted
    writers: tuple[Repeat, ...] = ()  # the inner loops that write memory, which run before `stores`
    after: tuple[Repeat, ...] = ()  # the loops that write the same arrays earlier in the enclosing trip
    on_entry: tuple[Store, ...] = ()  # the enclosing trip's stores that come between those and this loop

    @cached_property
    def all_stores(self) -> tuple[Store, ...]:
        return (*self.on_entry, *(store for inner in self.writers for store in inner.all_stores), *self.stores)


@dataclass(eq=False, repr=False)
class Final(Node):
    """A scalar of the state, once its loop has ended."""

    loop: Repeat
    number: int

    def __post_init__(self) -> None:
        super().__post_init__()
        own = self.loop.carried[self.number]
        assert isinstance(own, Carried)
        self.axes = self.loop.within.variables | own.item.variables


@dataclass(eq=False)
class LoopKernel:
    """`before`, the loop and `after`, in that order.

    A `Reduce` along the items covers those of one CTA. That is all of them if the kernel `cooperates`; otherwise
    it only tells the CTA when its own items have all finished.
    """

    items: Var | None
    before: tuple[Store, ...]
    loop: Repeat
    after: tuple[Store, ...]
    cooperates: bool  # items read one another's values, so one CTA must run them all
    sums: tuple[Kernel, ...] = ()  # these run afterwards, and add up the items' parts of a sum from scratch
    scratch_bytes: int = 0
    overwritten: frozenset[int] = frozenset()  # the results whose initial values are never read and never left
    tiled: tuple[Var, ...] = ()  # the axes of an item's wide dimensions

    @cached_property
    def looped(self) -> frozenset[Var]:
        return frozenset(axis for axis in self.tiled if axis.size > MAX_RESIDENT)

    @cached_property
    def nodes(self) -> list[Node]:
        return reachable([*self.before, self.loop, *self.after])

    @cached_property
    def loops(self) -> list[Repeat]:
        return [node for node in self.nodes if isinstance(node, Repeat)]

    @cached_property
    def inside(self) -> dict[Node, int]:
        """What is computed again on each trip of some loop, and how often in one trip of the outermost."""
        times = {self.loop.axis: 1}
        for loop in reversed(self.loops):  # the outer ones first
            if loop is not self.loop:
                outer = max((times.get(axis, 1) for axis in loop.within.variables), default=1)
                times[loop.axis] = outer * (UNKNOWN_TRIPS if loop.proceed else loop.axis.size)
        repeated = times.keys() | self.looped
        nodes = (node for node in self.nodes if not repeated.isdisjoint(node.axes))
        return {node: max(times.get(axis, 1) for axis in node.axes) for node in nodes}

    @cached_property
    def ops_in_a_trip(self) -> int:
        """For one item of a kernel that is not tiled."""
        return sum(OPS[node.opcode].flops * times for node, times in self.inside.items() if isinstance(node, Compute))

    @property
    def is_counted(self) -> bool:
        """Whether it ends after the same trips whatever the data."""
        return all(loop.proceed is None for loop in self.loops)

    @cached_property
    def hoisted(self) -> set[Node]:
        """What is computed before the loop, and held all through it."""
        return {x for node in self.inside for x in node.inputs if x not in self.inside and not isinstance(x, Constant)}

    @cached_property
    def flat(self) -> Kernel:
        """The same axes, stores and buffers, for code that knows nothing of loops."""
        return Kernel((*filter(None, [self.items]), *self.tiled), (*self.before, *self.loop.all_stores, *self.after))

    @cached_property
    def reloads(self) -> bool:
        return any(isinstance(node, Reload) for node in self.nodes)


class Trips(NamedTuple):
    """A loop's statements: those that its test needs, and then the rest, but for its stores."""

    loop: Repeat
    test: list[Statement]
    body: list[Statement]


Statement = Node | Trips | Loop


def statements(kernel: LoopKernel) -> list[Statement]:
    """The kernel in order, with each value in the outermost loop that it depends on."""
    opened, looped = frozenset(kernel.flat.axes) - kernel.looped, [x for x in kernel.tiled if x in kernel.looped]
    done: set[Node] = set()
    found = [*_scope(kernel.before, opened, looped, done), *kernel.before]
    return [*found, *_scope([kernel.loop, *kernel.after], opened, looped, done), *kernel.after]


def _scope(targets: Iterable[Node], opened: frozenset[Var], looped: list[Var], done: set[Node]) -> list[Statement]:
    found: list[Statement] = []
    nodes = [node for node in _writers_last(reachable(targets), opened) if node.axes <= opened]
    for node in nodes:
        if node in done or isinstance(node, Store | Carried):
            continue
        if isinstance(node, AxisOp) and node.axis in looped:  # the other sums that are ready share its loop
            sums = (x for x in nodes if isinstance(x, AxisOp) and x.axis == node.axis and x not in done)
            ready = [x for x in sums if done.issuperset(y for y in reachable([x]) if isinstance(y, Repeat))]
            found += nest_of(ready, looped, done)
            continue
        done.add(node)
        if isinstance(node, Repeat):
            inside, known = opened | {node.axis}, set(done)
            test = _scope([node.proceed] if node.proceed else [], inside, looped, known)
            body = _scope([*node.following, *node.writers, *node.stores], inside, looped, known)
            found.append(Trips(node, test, body))
        else:
            found.append(node)
    return found


def _writers_last(nodes: list[Node], opened: frozenset[Var]) -> list[Node]:
    """Each loop that writes memory waits for all that does not need it, which may read what it overwrites."""
    stages: dict[Node, int] = {}
    writers = 0
    for node in nodes:
        stages[node] = max((stages[x] for x in node.inputs), default=0)
        if isinstance(node, Repeat) and node.axes <= opened and node.all_stores:
            stages[node] = writers = writers + 1
    return sorted(nodes, key=stages.__getitem__) if writers else nodes


def check_reloads(block: Iterable[Statement], seen: dict[Buffer, tuple[Expr, Repeat | None]]) -> None:
    """Refuses a block in which a load comes too late. `seen` has what a load of each array would find at its start."""
    for statement in block:
        if isinstance(statement, Trips):
            loop = statement.loop
            written = [store.buffer for store in loop.all_stores]
            check_reloads([*statement.test, *statement.body], seen | dict.fromkeys(written, (loop.axis.expr, None)))
            seen = seen | dict.fromkeys(written, (loop.within, loop))
        elif isinstance(statement, Reload) and seen[statement.buffer] != (statement.trip, statement.after):
            raise Refusal("it reads an array that an inner loop has already overwritten")
