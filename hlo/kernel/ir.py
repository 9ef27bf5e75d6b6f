"""The kernel IR: stores, and a DAG of scalar values that are functions of the kernel's axes.

A kernel says what to compute and nothing of how. Each store happens once for every value of the axes that it
depends on. An `AxisOp` looks along a whole axis; that axis is local to it, so the same axis may also be free
further out. Which axes are spread over CTAs, looped over or held in registers is a back end's choice.

Arithmetic is on f32, f64, integers and pred. Narrower floats are only moved, converted, compared in total order or
multiplied by a `Dot`, so every rounding is explicit, and so is every fused multiply-add.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cache, cached_property, wraps
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from hlo.dtypes import DType
from hlo.errors import UnsupportedError
from hlo.indexing import Expr, Var
from hlo.ir import post_order

T = TypeVar("T")
Guard = tuple[Expr, ...]  # holds where every expression is at least zero


class Refusal(UnsupportedError):
    """These instructions cannot be one kernel. The message says why."""


class Buffer(NamedTuple):
    """An array in memory. `number` counts a fusion's operands or results; for scratch it is an offset in bytes."""

    role: Literal["operand", "result", "scratch"]
    number: int
    dtype: DType
    size: int


@dataclass(eq=False, repr=False)
class Node:
    """Make nodes with `Graph.make`, which keeps one of each. `inputs` and `axes` are derived from the fields."""

    dtype: DType
    inputs: tuple[Node, ...] = field(init=False)  # every node that this one reads, through its indices too
    axes: frozenset[Var] = field(init=False)  # the axes that its value depends on

    def __post_init__(self) -> None:
        inputs: list[Node] = []
        axes: set[Var] = set()
        for part in self.parts():
            if isinstance(part, Node):
                inputs.append(part)
                continue
            axes |= part.variables
            if from_data := [variable for variable in part.variables if isinstance(variable, Indirect)]:
                inputs += [variable.node for variable in sorted(from_data, key=str)]
                axes.difference_update(from_data)
        self.inputs = tuple(inputs)
        self.axes = frozenset(axes).union(*[node.axes for node in inputs])

    def arguments(self) -> list[Any]:
        """The values of the fields, as the constructor takes them."""
        kind: Any = type(self)
        return [getattr(self, name) for name in _field_names(kind)]

    def parts(self) -> Iterator[Node | Expr]:
        for value in self.arguments():
            for item in value if type(value) is tuple else (value,):
                if isinstance(item, (Node, Expr)):
                    yield item


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(item.name for item in fields(kind) if item.init)


class Indirect(Var):
    """An index that is read from data: the value of an s32 or s64 node, already clamped to the range."""

    __slots__ = ("node",)

    def __init__(self, name: str, low: int, high: int, node: Node) -> None:
        super().__init__(name, low, high)
        self.node = node


@dataclass(eq=False, repr=False)
class Constant(Node):
    bits: bytes

    @property
    def value(self) -> Any:
        """As a NumPy scalar."""
        return np.frombuffer(self.bits, self.dtype.numpy)[0]


@dataclass(eq=False, repr=False)
class IndexValue(Node):
    """An index expression as an s32 or s64 value."""

    expr: Expr


@dataclass(eq=False, repr=False)
class Condition(Node):
    """The pred `expr >= 0`."""

    expr: Expr


@dataclass(eq=False, repr=False)
class Load(Node):
    """The element at `address`, or zero where the guard fails."""

    buffer: Buffer
    address: Expr
    guard: Guard

    def parts(self) -> Iterator[Node | Expr]:
        return iter((self.address, *self.guard))


@dataclass(eq=False, repr=False)
class Compute(Node):
    """An elementwise op of HLO.

    `attributes` are HLO's, as sorted pairs. One more, `approximate`, says that the result is soon rounded to 16 bits
    or fewer, so that a relative error of 2**-20 is good enough. Another, `exact`, is on the conversion of an f32 that
    16 bits can hold.
    """

    opcode: str
    operands: tuple[Node, ...]
    attributes: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        self.inputs, self.axes = self.operands, self.operands[0].axes
        for operand in self.operands:
            if not operand.axes <= self.axes:
                self.axes |= operand.axes

    def parts(self) -> Iterator[Node | Expr]:
        return iter(self.operands)

    def attribute(self, name: str, default: Any = None) -> Any:
        return dict(self.attributes).get(name, default)


@dataclass(eq=False, repr=False)
class Argument(Node):
    """A parameter of a `Function`."""

    number: int


@dataclass(eq=False, repr=False)
class Function:
    """A function of scalars, such as a combiner: only `Argument`, `Constant` and `Compute` nodes."""

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]


@dataclass(eq=False, repr=False)
class AxisOp(Node):
    """A node that reads its inputs along the whole of `axis`."""

    axis: Var
    keeps_axis: ClassVar[bool] = False  # a scan or a sort has a value at each position, and needs the axis resident

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes = self.axes | {self.axis} if self.keeps_axis else self.axes - {self.axis}


@dataclass(eq=False, repr=False)
class Reduce(AxisOp):
    """Combines `operands` along the axis, in any order. `identities` are mixed in, any number of times.

    The combiner is add, multiply, maximum, minimum, and, or or xor, or else a function of two lists of values.
    With several operands, read the results through `Pick`.
    """

    operands: tuple[Node, ...]
    identities: tuple[Node, ...]
    combiner: str | Function


# Of f32 operands: TF32, the sum of 3 or 6 products of their TF32 or bf16 pieces, or all bits.
# The matrix units sum f8 operands with few bits: by default in short runs, and with "fast" from end to end.
Precision = Literal["default", "tf32x3", "bf16x3", "bf16x6", "highest", "fast"]


@dataclass(eq=False, repr=False)
class Dot(AxisOp):
    """The sum of `left * right` along the axis, for the matrix units. Each side has an axis that the other lacks."""

    left: Node
    right: Node
    precision: Precision


@dataclass(eq=False, repr=False)
class Scan(AxisOp):
    """At each position, `operands` combined up to and including it; with `reverse`, from it to the end.

    The combiner is as for `Reduce`, but need not commute: its first arguments come from the earlier positions.
    """

    keeps_axis: ClassVar[bool] = True
    operands: tuple[Node, ...]
    identities: tuple[Node, ...]
    combiner: str | Function
    reverse: bool


@dataclass(eq=False, repr=False)
class Sort(AxisOp):
    """`operands` in order along the axis. Elements that tie may come in any order.

    `precedes` takes two lists of values. Without it there is one operand, an s32 or s64, which is to ascend.
    """

    keeps_axis: ClassVar[bool] = True
    operands: tuple[Node, ...]
    precedes: Function | None
    bitonic: bool


@dataclass(eq=False, repr=False)
class Pick(Node):
    """One result of a node that has several."""

    source: Node
    number: int


@dataclass(eq=False, repr=False)
class Results(Node):
    """The value of a tuple-shaped instruction during lowering. No kernel holds one."""

    values: tuple[Node, ...]


@dataclass(eq=False, repr=False)
class Store(Node):
    """Writes where the guard holds. `atomic` is a combiner's name where several positions may share an address."""

    buffer: Buffer
    address: Expr
    guard: Guard
    value: Node
    atomic: str | None = None
    once_for: tuple[Expr, ...] = ()  # an atomic's positions, which all count even if nothing else tells them apart


class Split(NamedTuple):
    """`axis` is cut into runs of `length`, and axis ops along it cover only run number `part`."""

    axis: Var
    part: Var
    length: int


@dataclass(eq=False)
class Kernel:
    axes: tuple[Var, ...]  # from major to minor, by and large; none has size 1
    stores: tuple[Store, ...]
    split: Split | None = None  # its `part` is among the axes
    analyses: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def over(axes: Iterable[Var], stores: Iterable[Node], split: Split | None = None) -> Kernel:
        """A kernel with those of `axes` that its stores use."""
        kernel = Kernel((), tuple(store for store in stores if isinstance(store, Store)), split)
        used = {axis_op.axis for axis_op in kernel.axis_ops}.union(*[node.axes for node in kernel.nodes])
        kernel.axes = tuple(axis for axis in axes if axis in used)
        return kernel

    @cached_property
    def nodes(self) -> list[Node]:
        """Stores too, each after its inputs."""
        return reachable(self.stores)

    @cached_property
    def axis_ops(self) -> list[AxisOp]:
        return [node for node in self.nodes if isinstance(node, AxisOp)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [node for node in self.nodes if isinstance(node, Dot)]

    @cached_property
    def accesses(self) -> list[Load | Store]:
        return [node for node in self.nodes if isinstance(node, (Load, Store))]

    @cached_property
    def buffers(self) -> list[Buffer]:
        """In order of first use, so that kernels that differ only in the order of their operands are equal."""
        return list(dict.fromkeys(access.buffer for access in self.accesses))

    def __str__(self) -> str:
        names = {node: f"v{number}" for number, node in enumerate(self.nodes)}

        def show(value: Any) -> str:
            if isinstance(value, Buffer):
                return f"{value.role}{value.number}"
            if type(value) is tuple:
                return f"({', '.join(map(show, value))})"
            return "function" if isinstance(value, Function) else names.get(value) or str(value)

        lines = ["axes " + ", ".join(f"{axis} < {axis.size}" for axis in self.axes)]
        for node, name in names.items():
            shown = [node.value] if isinstance(node, Constant) else node.arguments()[1:]
            arguments = " ".join(show(value) for value in shown if value is not None and show(value) != "()")
            lines.append(f"{name}: {node.dtype} = {type(node).__name__.lower()} {arguments}")
        return "\n".join(lines)


def once_per_kernel(analysis: Callable[[Kernel], T]) -> Callable[[Kernel], T]:
    """Keeps an analysis's result with the kernel, which never changes."""

    @wraps(analysis)
    def cached(kernel: Kernel) -> T:
        if analysis not in kernel.analyses:
            kernel.analyses[analysis] = analysis(kernel)
        result: T = kernel.analyses[analysis]
        return result

    return cached


def reachable(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they read, each after its inputs."""
    return post_order(roots, lambda node: node.inputs)


def axes_of(exprs: Iterable[Expr]) -> frozenset[Var]:
    """The axes that index expressions depend on, through data too."""
    axes: set[Var] = set()
    for expr in exprs:
        for variable in expr.variables:
            axes |= variable.node.axes if isinstance(variable, Indirect) else variable.variables
    return frozenset(axes)
