"""The state of writing one kernel: the tile that a thread is on, and the local arrays that hold its values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from hlo import indexing
from hlo.backends.cpu.elementwise import memory_type
from hlo.backends.cpu.values import Values
from hlo.backends.cpu.writer import Writer, index
from hlo.dtypes import DType
from hlo.indexing import Expr, Var
from hlo.ir import post_order
from hlo.kernel.ir import Buffer, Compute, Node
from hlo.ops import OPS

CACHE_LINE = 64
_LARGEST_ON_STACK = 2048
_STACK_BYTES = 32 * 1024


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def cost(node: Node) -> int:
    """Roughly, the instructions that a vector of this node takes."""
    return max(1, OPS[node.opcode].flops) if isinstance(node, Compute) else 1


@dataclass(frozen=True)
class Span:
    """Consecutive steps of an axis: `extent` of them, but only `last` in the final tile. `count` says which, in C."""

    start: Expr
    extent: int
    last: int
    count: str
    varies: bool = False  # whether two tiles with one start may differ in their count

    @staticmethod
    def exact(start: Expr, extent: int) -> Span:
        return Span(start, extent, extent, str(extent))

    def from_zero(self) -> Span:
        return replace(self, start=indexing.ZERO)

    def tiles(self, extent: int) -> int:
        return -(-self.extent // extent)


@dataclass(frozen=True)
class Local:
    """An array that belongs to one thread, with an element for each point of a tile."""

    buffer: Buffer
    origin: Expr
    strides: Mapping[Var, int]
    padded: Var | None = None  # an axis along which there is room for whole vectors

    def address(self, positions: Mapping[Var, Expr]) -> Expr:
        return indexing.address([positions[axis] for axis in self.strides], list(self.strides.values())) + self.origin


@dataclass
class Frame:
    lanes: int
    vector_bytes: int
    workers: int
    strict: bool
    instructions: int  # roughly, those that the whole kernel runs
    order: Sequence[Var]  # the kernel's axes, with those that run along memory last
    pointers: dict[Buffer, str]
    spans: dict[Var, Span]
    out: Writer
    held: dict[Node, Local] = field(default_factory=dict)  # the values that have been computed for this tile
    declarations: list[str] = field(default_factory=list)  # of what lasts from one tile to the next
    local_bytes: int = 0
    stack_bytes: int = 0

    def values(self) -> Values:
        return Values(self.out, self.lanes, self.pointers)

    def ordered(self, axes: Iterable[Var]) -> list[Var]:
        return sorted(axes, key=self.order.index)

    def volume(self, axes: Iterable[Var]) -> int:
        return math.prod(self.spans[axis].extent for axis in axes)

    def starts(self) -> dict[Var, Expr]:
        return {axis: span.start for axis, span in self.spans.items()}

    def cone(self, roots: Iterable[Node]) -> list[Node]:
        """What computing `roots` takes, as far back as the values that are held."""
        return post_order(roots, lambda node: () if node in self.held else node.inputs)

    def allocate(self, dtype: DType, size: int) -> Buffer:
        name, kind, nbytes = self.out.name("local"), memory_type(dtype), round_up(size * dtype.itemsize, CACHE_LINE)
        if nbytes <= _LARGEST_ON_STACK and self.stack_bytes + nbytes <= _STACK_BYTES:
            self.declarations.append(f"_Alignas({CACHE_LINE}) {kind} {name}[{size}];")
            self.stack_bytes += nbytes
        else:
            self.declarations.append(f"{kind} *{name} = ({kind} *)(own + {self.local_bytes});")
            self.local_bytes += nbytes
        buffer = Buffer("scratch", -1 - len(self.pointers), dtype, size)
        self.pointers[buffer] = name
        return buffer

    def pitch(self, dtype: DType, extent: int) -> int:
        """A row's length in whole vectors, and not such that many rows fall in one set of the cache."""
        padded = round_up(extent, max(self.lanes, self.vector_bytes // max(dtype.itemsize, 4)))
        return padded + CACHE_LINE // dtype.itemsize if padded * dtype.itemsize % 1024 == 0 else padded

    def local(self, dtype: DType, *groups: Sequence[Var]) -> Local:
        """An array over some axes, major first. The axes of the last group are one row, and only rows are padded."""
        strides, size = {}, 1
        for number, group in enumerate(reversed(groups)):
            for axis in reversed(group):
                strides[axis], size = size, size * self.spans[axis].extent
            size = self.pitch(dtype, size) if group and not number else size
        origin = indexing.weighted_sum((self.spans[axis].start, -stride) for axis, stride in strides.items())
        return Local(self.allocate(dtype, size), origin, strides, groups[-1][0] if len(groups[-1]) == 1 else None)

    def local_over(self, dtype: DType, axes: Iterable[Var]) -> Local:
        ordered = self.ordered(axis for axis in axes if self.spans[axis].extent > 1)
        return self.local(dtype, ordered[:-1], ordered[-1:])

    def pointer(self, local: Local) -> str:
        """To the element at the start of the present spans."""
        return f"{self.pointers[local.buffer]} + ({index(local.address(self.starts()))})"

    def tile(self, whole: Span, number: Var, extent: int) -> Span:
        """Tile `number` of a span."""
        start = whole.start + number.expr * extent
        short = {size % extent for size in (whole.extent, whole.last)} - {0}
        if not short:
            return Span.exact(start, extent)
        count = self.out.let("int64_t", f"smaller({extent}, {whole.count} - {number} * {extent})", "n")
        # With two kinds of short tile, nothing is known of the count, and a last of 1 promises nothing.
        return Span(start, extent, 1 if len(short) > 1 else min(short), count)

    @contextmanager
    def in_tiles(self, axis: Var, extent: int) -> Iterator[Var]:
        """A loop over an axis, `extent` steps at a time."""
        whole = self.spans[axis]
        number = Var(self.out.name("j"), 0, whole.tiles(extent) - 1)
        with self.out.loop(number, ceiling(whole.count, extent)):
            self.spans[axis] = self.tile(whole, number, extent)
            yield number
        self.spans[axis] = whole

    @contextmanager
    def at_each(self, axes: Iterable[Var]) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in axes:
                if self.spans[axis].extent > 1:
                    loops.enter_context(self.in_tiles(axis, 1))
            yield


def ceiling(count: str, divisor: int) -> str:
    """C for `count / divisor`, rounded up."""
    if count.isdecimal():
        return str(-(-int(count) // divisor))
    return count if divisor == 1 else f"({count} + {divisor - 1}) / {divisor}"
