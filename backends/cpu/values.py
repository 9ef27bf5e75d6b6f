"""The C for a kernel's values and stores, a few vectors at a time.

Every value is a vector. One that does not depend on the vectorised loop has the same number in each lane.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hlo.backends.cpu import elementwise
from hlo.backends.cpu.elementwise import bits_type, from_bits, to_bits, vector_type
from hlo.backends.cpu.lanes import Lanes, Site
from hlo.backends.cpu.writer import Writer
from hlo.dtypes import DType
from hlo.indexing import Expr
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

    def _site(self, node: Node, copy: int) -> Site:
        exprs = (part for part in node.parts() if isinstance(part, Expr))
        indices = [variable for expr in exprs for variable in expr.variables if isinstance(variable, Indirect)]
        names = {variable: self.name(variable.node, copy) for variable in indices}
        return Site(self.lanes if self.varies(node) else None, copy, self.width, names)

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
        site, kind, function = self._site(store, copy), vector_type(store.dtype), as_function(combiner, store)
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
        site = self._site(node, copy)
        if isinstance(node, IndexValue):
            return site.vector(node.expr, vector_type(node.dtype))
        return site.mask(node.expr)

    def read(self, access: Load | Store, copy: int) -> str:
        site, kind = self._site(access, copy), bits_type(access.dtype)
        pointer, (shared, guard) = self.pointers[access.buffer], site.separate(access.guard)
        element = f"{pointer}[{site.scalar(access.address)}]"
        element = f"{holds} ? {element} : 0" if (holds := site.holds(guard)) else element
        if site.lanes is None:
            bits = f"splat({kind}, {element})"
        elif site.is_consecutive(access):
            whole = site.whole_access("load", access, pointer)
            everywhere, somewhere = site.holds_throughout(guard)
            bits = site.masked_load(access, pointer, guard)
            bits = f"{somewhere} ? {bits} : ({kind}){{0}}" if somewhere else bits
            bits = f"({everywhere} ? {whole} : {bits})" if everywhere else whole
        else:
            bits = site.gather(access, pointer, guard) or f"lanewise({kind}, {site.lanes.count or 'LANES'}, {element})"
        return from_bits(access.dtype, f"({shared} ? {bits} : ({kind}){{0}})" if shared else bits)

    def write(self, store: Store, value: str, copy: int = 0) -> None:
        """Puts `value` where the store says."""
        site, bits = self._site(store, copy), to_bits(store.dtype, value)
        pointer, (shared, guard) = self.pointers[store.buffer], site.separate(store.guard)
        text = f"{_only_if(site.holds(guard))}{pointer}[{site.scalar(store.address)}] = ({bits})"
        text = f"each_lane({site.lanes.count or 'LANES'}) {text}[lane];" if site.lanes else f"{text}[0];"
        if site.is_consecutive(store):
            whole, (everywhere, _) = site.whole_access("store", store, pointer, bits), site.holds_throughout(guard)
            text = f"{{ if ({everywhere}) {whole}; else {text} }}" if everywhere else f"{whole};"
        else:
            text = site.scatter(store, pointer, guard, bits) or text
        self.out.line(f"{_only_if(shared)}{text}")

    def address_of(self, access: Load | Store) -> str:
        """As an integer, since it may be out of bounds."""
        offset = self._site(access, 0).scalar(access.address, 0)
        return f"(uintptr_t){self.pointers[access.buffer]} + ({offset}) * {access.dtype.itemsize}"


def _only_if(condition: str) -> str:
    return f"if ({condition}) " if condition else ""
