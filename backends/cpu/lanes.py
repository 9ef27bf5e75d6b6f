"""How an index differs from one lane of a vector to the next, and the C that accesses memory at it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlo import indexing
from hlo.backends.cpu.elementwise import bits_type
from hlo.backends.cpu.writer import all_hold, index
from hlo.indexing import Atom, Division, Expr, Var
from hlo.kernel.ir import Buffer, Indirect, Load, Store
from hlo.kernel.lower.graph import index_type

_EVERY_LANE = "splat(pred, -1)"
_WINDOW_VECTORS = 4  # loading and permuting more takes as long as a gather


@dataclass(frozen=True)
class Lanes:
    """The steps of a loop that one trip covers."""

    loop: Var
    lane: Var
    starts: tuple[Expr, ...]  # of each vector
    count: str | None = None  # how many lanes are in use, where that may not be all
    roomy: Collection[Buffer] = ()  # buffers with padding for the other lanes


def lane_stride(expr: Expr, loop: Var, lane: Var, start: Expr) -> int | None:
    """The change from one lane to the next, where that is constant."""
    if any(isinstance(variable, Indirect) and loop in variable.node.axes for variable in expr.variables):
        return None
    return expr.substitute({loop: start + lane.expr}).stride(lane)


class Window(NamedTuple):
    """A short stretch of an array that holds the elements of all lanes."""

    length: int
    below: int = 0  # where it starts, from the first lane's element
    is_fixed: bool = False  # it is the whole array


def window(address: Expr, buffer: Buffer, lane: Var, varying: Collection[Atom], width: int) -> Window | None:
    """`varying` are the variables that differ between lanes."""
    if all(variable == lane or variable not in varying for variable in address.variables):
        below, above = _spread(address, lane)
        length = -(-(above - below + 1) // width) * width
        if length <= _WINDOW_VECTORS * width and length < buffer.size:
            return Window(length, below)
    return Window(buffer.size, is_fixed=True) if buffer.size <= _WINDOW_VECTORS * width else None


def _spread(expr: Expr, lane: Var) -> tuple[int, int]:
    """Bounds on how far its value in any lane is from that in the first."""
    below = above = 0
    for atom, coefficient in expr.terms:
        low, high = (0, lane.high) if atom == lane else (0, 0)
        if isinstance(atom, Division) and lane in atom.variables:
            low, high = _spread(atom.base, lane)
            low, high = (-atom.high, atom.high) if atom.remainder else (low // atom.divisor, -(-high // atom.divisor))
        below += min(coefficient * low, coefficient * high)
        above += max(coefficient * low, coefficient * high)
    return below, above


def _fits_a_lane(expr: Expr) -> bool:
    """Whether 32 bits give its value. Sums and products may wrap on the way, but not dividends."""
    return all(part.low >= -(2**31) and part.high < 2**31 for part in (expr, *(x.base for x in expr.divisions())))


class Site:
    """A node's index expressions, for one of a trip's vectors."""

    def __init__(self, lanes: Lanes | None, copy: int, width: int, indices: Mapping[Indirect, str]) -> None:
        """`indices` names the vector of each index that is read from data."""
        self.lanes, self.width = lanes, width
        self.start = lanes.starts[copy] if lanes else indexing.ZERO
        self.vectors: dict[Atom, str] = {
            variable: f"convert(u32, {name})"
            for variable, name in indices.items()
            if lanes and lanes.loop in variable.node.axes
        }
        self.names: dict[Atom, str] = {
            variable: f"(int64_t){name}[{'lane' if variable in self.vectors else 0}]"
            for variable, name in indices.items()
        }
        self.vectors |= {lanes.lane: "lane_numbers(u32)"} if lanes else {}

    def at(self, expr: Expr, lane: int | None = None) -> Expr:
        if self.lanes is None:
            return expr
        return expr.substitute({self.lanes.loop: self.start + (self.lanes.lane.expr if lane is None else lane)})

    def stride(self, expr: Expr) -> int | None:
        return lane_stride(expr, self.lanes.loop, self.lanes.lane, self.start) if self.lanes else 0

    def scalar(self, expr: Expr, lane: int | None = None) -> str:
        return index(self.at(expr, lane), self.names)

    def vector(self, expr: Expr, kind: str) -> str:
        stride = self.stride(expr)
        if stride is None:
            placed = self.at(expr)
            if _fits_a_lane(placed):
                return f"convert({kind}, (s32)({self._by_lane(placed)}))"
            return f"lanewise({kind}, LANES, {self.scalar(expr)})"
        first = f"splat({kind}, {self.scalar(expr, 0)})"
        return f"({first} + lane_numbers({kind}) * splat({kind}, {stride}))" if stride else first

    def mask(self, expr: Expr) -> str:
        """The lanes in which it is not negative."""
        if self.at(expr).low >= 0:
            return _EVERY_LANE
        return f"convert(pred, {self.vector(expr, index_type(expr.low, expr.high).name)} >= 0)"

    def _by_lane(self, placed: Expr) -> str:
        """As a vector of u32."""
        shared, own = self._parted(placed)
        terms = [] if shared == indexing.ZERO and own.terms else [f"splat(u32, {index(shared, self.names)})"]
        for atom, coefficient in own.terms:
            if isinstance(atom, Division):
                term = f"({self._by_lane(atom.base)}) {'%' if atom.remainder else '/'} {atom.divisor}u"
            else:
                term = self.vectors[atom]
            terms.append(term if coefficient == 1 else f"{term} * {coefficient % 2**32}u")
        return " + ".join(terms)

    def _parted(self, placed: Expr) -> tuple[Expr, Expr]:
        """The terms that all lanes share, and the rest."""
        own = Expr(tuple(term for term in placed.terms if not term[0].variables.isdisjoint(self.vectors)), 0)
        return Expr(tuple(term for term in placed.terms if term not in own.terms), placed.offset), own

    def _in_use(self, guard: Iterable[Expr]) -> str:
        """The mask of the lanes that access memory, or nothing if all do."""
        assert self.lanes
        masks = [self.mask(expr) for expr in guard if self.at(expr).low < 0]
        masks += [f"convert(pred, lane_numbers(s32) < (int)({self.lanes.count}))"] if self.lanes.count else []
        return " & ".join(masks)

    def masked_load(self, access: Load | Store, pointer: str, guard: Iterable[Expr]) -> str:
        start = f"{pointer} + ({self.scalar(access.address, 0)})"
        return f"load{8 * access.dtype.itemsize}_where({start}, {self._in_use(guard) or _EVERY_LANE})"

    def gather(self, access: Load | Store, pointer: str, guard: Iterable[Expr]) -> str | None:
        """A load of elements that are not consecutive, unless their addresses are too large for a lane."""
        assert self.lanes
        address, bits, mask = self.at(access.address), 8 * access.dtype.itemsize, self._in_use(guard)
        if not _fits_a_lane(address):
            return None
        if near := window(address, access.buffer, self.lanes.lane, self.vectors, self.width):
            start = index(address.substitute({self.lanes.lane: indexing.ZERO}) + near.below, self.names)
            start = "0" if near.is_fixed else f"within({start}, {access.buffer.size - near.length})"
            value = f"pick{bits}({pointer}, {start}, {near.length}, {self._by_lane(address)})"
            kind = bits_type(access.dtype)
            return f"({value} & convert({kind}, {mask}))" if mask else value
        shared, own = self._parted(address)
        shared, own = shared + own.low, own - own.low  # the C compiler is told that nothing below the pointer is read
        if not _fits_a_lane(own):
            return None
        return f"gather{bits}({pointer} + ({index(shared, self.names)}), {self._by_lane(own)}, {mask or _EVERY_LANE})"

    def scatter(self, store: Store, pointer: str, guard: Iterable[Expr], bits: str) -> str | None:
        """A store whose addresses would take a division in each lane. They are worked out for all lanes at once."""
        shared, own = self._parted(self.at(store.address))
        if not self.lanes or not own.divisions() or not _fits_a_lane(own):
            return None
        arguments = f"{pointer} + ({index(shared, self.names)})", self._by_lane(own), self._in_use(guard) or _EVERY_LANE
        return f"scatter{8 * store.dtype.itemsize}({', '.join(arguments)}, {bits});"

    def holds(self, guard: Iterable[Expr]) -> str:
        return all_hold(map(self.at, guard), self.names)

    def separate(self, guard: Sequence[Expr]) -> tuple[str, list[Expr]]:
        """The part of a guard that is the same in every lane, as C, and the rest."""
        return self.holds(e for e in guard if self.stride(e) == 0), [e for e in guard if self.stride(e) != 0]

    def is_consecutive(self, access: Load | Store) -> bool:
        return self.stride(access.address) == 1 and all(self.stride(expr) is not None for expr in access.guard)

    def holds_throughout(self, guard: Sequence[Expr]) -> tuple[str, str]:
        """For a guard that is linear in the lane: that it holds in every lane, and that it may hold in some."""
        assert self.lanes
        last = self.lanes.lane.high
        ends = [(0, last) if (self.stride(expr) or 0) >= 0 else (last, 0) for expr in guard]
        least, most = ([self.at(expr, end[side]) for expr, end in zip(guard, ends)] for side in (0, 1))
        return all_hold(least, self.names), all_hold(most, self.names)

    def whole_access(self, verb: str, access: Load | Store, pointer: str, *value: str) -> str:
        assert self.lanes
        count = [] if self.lanes.count is None or access.buffer in self.lanes.roomy else [self.lanes.count]
        arguments = ", ".join([f"{pointer} + ({self.scalar(access.address, 0)})", *value, *count])
        return f"{verb}{8 * access.dtype.itemsize}{'_first' if count else ''}({arguments})"
