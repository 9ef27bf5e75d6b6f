"""The C for a kernel's values and stores, a few vectors at a time.

Every value is a vector. One that does not depend on the vectorised loop has the same number in each lane.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hlo import indexing
from hlo.backends.cpu import elementwise
from hlo.backends.cpu.elementwise import bits_type, from_bits, to_bits, vector_type
from hlo.backends.cpu.writer import Writer, all_hold, index
from hlo.dtypes import DType
from hlo.indexing import Atom, Expr, Var
from hlo.kernel.ir import (
    Buffer,
    Compute,
    Condition,
    Constant,
    Function,
    IndexValue,
    Indirect,
    Load,
    Node,
    Store,
    reachable,
)
from hlo.kernel.lower.arithmetic import as_function
from hlo.kernel.lower.graph import index_type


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


@dataclass
class Values:
    """The values that are in scope, each with one name, or a name for each vector of `lanes`."""

    out: Writer
    width: int  # the lanes in a vector
    pointers: Mapping[Buffer, str]
    lanes: Lanes | None = None
    names: dict[Node, Sequence[str]] = field(default_factory=dict)

    def inner(self, lanes: Lanes | None = None) -> Values:
        return replace(self, lanes=lanes or self.lanes, names=dict(self.names))

    @property
    def copies(self) -> range:
        return range(len(self.lanes.starts) if self.lanes else 1)

    def name(self, node: Node, copy: int = 0) -> str:
        names = self.names[node]
        return names[copy % len(names)]

    def varies(self, node: Node) -> bool:
        return self.lanes is not None and self.lanes.loop in node.axes

    def copies_of(self, node: Node) -> range:
        return self.copies if self.varies(node) else range(1)

    def compute(self, nodes: Iterable[Node]) -> None:
        """Each node must come after its inputs. The vectors are interleaved, so that their latencies overlap."""
        for node in nodes:
            if node not in self.names:
                kind = vector_type(node.dtype)
                self.names[node] = [self.out.let(kind, self._value(node, copy)) for copy in self.copies_of(node)]

    def call(self, function: Function, arguments: Sequence[str]) -> list[str]:
        names = dict(zip(function.parameters, arguments, strict=True))
        for node in reachable(function.results):
            if isinstance(node, Constant):
                names[node] = self.out.let(vector_type(node.dtype), elementwise.constant(node))
            elif isinstance(node, Compute):
                value = elementwise.compute(node, [names[operand] for operand in node.operands], True, self.out)
                names[node] = self.out.let(vector_type(node.dtype), value)
        return [names[result] for result in function.results]

    def in_use(self, dtype: DType, value: str, otherwise: str) -> str:
        """`value`, but `otherwise` in the lanes that are past the loop's end."""
        if self.lanes is None or self.lanes.count is None:
            return value
        mask = f"lane_numbers(s32) < (int){self.lanes.count}"
        return self.out.let(vector_type(dtype), elementwise.select(dtype, mask, value, otherwise))

    def across_lanes(self, function: Function, totals: Sequence[Sequence[str]]) -> Sequence[str]:
        """Combines a power of two of vectors, and then their lanes. Every lane gets the result."""
        while len(totals) > 1:
            totals = [self.call(function, [*left, *right]) for left, right in zip(totals[::2], totals[1::2])]
        (names,), width = totals, self.width
        while width := width // 2:
            others = [
                self.out.let(vector_type(result.dtype), f"shuffle({name}, lane ^ {width})")
                for result, name in zip(function.results, names)
            ]
            names = self.call(function, [*names, *others])
        return names

    def store(self, store: Store) -> None:
        for copy in self.copies_of(store):
            value = self.name(store.value, copy)
            if store.atomic:
                self._update(store, store.atomic, value, copy)
            else:
                self.write(store, value, copy)

    def _update(self, store: Store, combiner: str, value: str, copy: int) -> None:
        """No other thread has these elements, but two lanes may, unless they are consecutive."""
        site, kind, function = _Site(self, store, copy), vector_type(store.dtype), as_function(combiner, store)
        if site.lanes is None or site.is_consecutive(store):
            self.write(store, self.call(function, [self.out.let(kind, self.read(store, copy)), value])[0], copy)
            return
        element = f"{self.pointers[store.buffer]}[{site.scalar(store.address)}]"
        with self.out.block(f"each_lane({site.lanes.count or 'LANES'}) {_only_if(site.holds(store.guard))}".rstrip()):
            old = self.out.let(kind, from_bits(store.dtype, f"splat({bits_type(store.dtype)}, {element})"))
            (new,) = self.call(function, [old, self.out.let(kind, f"splat({kind}, {value}[lane])")])
            self.out.line(f"{element} = ({to_bits(store.dtype, new)})[0];")

    def _value(self, node: Node, copy: int) -> str:
        if isinstance(node, Compute):
            operands = [self.name(operand, copy) for operand in node.operands]
            return elementwise.compute(node, operands, self.varies(node), self.out)
        if isinstance(node, Constant):
            return elementwise.constant(node)
        if isinstance(node, Load):
            return self.read(node, copy)
        assert isinstance(node, (IndexValue, Condition)), node
        site = _Site(self, node, copy)
        if isinstance(node, IndexValue):
            return site.vector(node.expr, vector_type(node.dtype))
        return site.mask(node.expr)

    def read(self, access: Load | Store, copy: int) -> str:
        site, kind = _Site(self, access, copy), bits_type(access.dtype)
        pointer, (shared, guard) = self.pointers[access.buffer], site.separate(access.guard)
        element = f"{pointer}[{site.scalar(access.address)}]"
        element = f"{holds} ? {element} : 0" if (holds := site.holds(guard)) else element
        if site.lanes is None:
            bits = f"splat({kind}, {element})"
        elif holds or site.lanes.count:
            bits = f"lanewise({kind}, {site.lanes.count or 'LANES'}, {element})"
        else:
            bits = f"unrolled({kind}, {element})"
        if site.is_consecutive(access):
            whole = site.whole_access("load", access, pointer)
            everywhere, somewhere = site.holds_throughout(guard)
            bits = site.masked_load(access, pointer, guard)
            bits = f"{somewhere} ? {bits} : ({kind}){{0}}" if somewhere else bits
            bits = f"({everywhere} ? {whole} : {bits})" if everywhere else whole
        return from_bits(access.dtype, f"({shared} ? {bits} : ({kind}){{0}})" if shared else bits)

    def write(self, store: Store, value: str, copy: int = 0) -> None:
        """Puts `value` where the store says."""
        site, bits = _Site(self, store, copy), to_bits(store.dtype, value)
        pointer, (shared, guard) = self.pointers[store.buffer], site.separate(store.guard)
        text = f"{_only_if(site.holds(guard))}{pointer}[{site.scalar(store.address)}] = ({bits})"
        text = f"each_lane({site.lanes.count or 'LANES'}) {text}[lane];" if site.lanes else f"{text}[0];"
        if site.is_consecutive(store):
            whole, (everywhere, _) = site.whole_access("store", store, pointer, bits), site.holds_throughout(guard)
            text = f"{{ if ({everywhere}) {whole}; else {text} }}" if everywhere else f"{whole};"
        self.out.line(f"{_only_if(shared)}{text}")

    def address_of(self, access: Load | Store) -> str:
        """As an integer, since it may be out of bounds."""
        offset = _Site(self, access, 0).scalar(access.address, 0)
        return f"(uintptr_t){self.pointers[access.buffer]} + ({offset}) * {access.dtype.itemsize}"


def _only_if(condition: str) -> str:
    return f"if ({condition}) " if condition else ""


class _Site:
    """A node's index expressions, for one of a trip's vectors."""

    def __init__(self, values: Values, node: Node, copy: int) -> None:
        self.lanes = values.lanes if values.varies(node) else None
        self.start = self.lanes.starts[copy] if self.lanes else indexing.ZERO
        self.names: dict[Atom, str] = {
            variable: f"(int64_t){values.name(variable.node, copy)}[{'lane' if values.varies(variable.node) else 0}]"
            for part in node.parts()
            if isinstance(part, Expr)
            for variable in part.variables
            if isinstance(variable, Indirect)
        }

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
            return f"unrolled({kind}, {self.scalar(expr)})"
        first = f"splat({kind}, {self.scalar(expr, 0)})"
        return f"({first} + lane_numbers({kind}) * splat({kind}, {stride}))" if stride else first

    def mask(self, expr: Expr) -> str:
        """The lanes in which it is not negative."""
        if self.at(expr).low >= 0:
            return "splat(pred, -1)"
        return f"convert(pred, {self.vector(expr, index_type(expr.low, expr.high).name)} >= 0)"

    def masked_load(self, access: Load | Store, pointer: str, guard: Iterable[Expr]) -> str:
        assert self.lanes
        masks = list(map(self.mask, guard))
        masks += [f"convert(pred, lane_numbers(s32) < (int)({self.lanes.count}))"] if self.lanes.count else []
        start = f"{pointer} + ({self.scalar(access.address, 0)})"
        return f"load{8 * access.dtype.itemsize}_where({start}, {' & '.join(masks)})"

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
