"""The text of one Triton kernel as it is written: lines, tiles of values, and index arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from hlo.backends.runtime.program import TensorMap
from hlo.backends.triton.emit import elementwise
from hlo.backends.triton.schedule.plan import Schedule
from hlo.indexing import Atom, Division, Expr, Var
from hlo.kernel.ir import Argument, Buffer, Compute, Constant, Function, Indirect, Kernel, Node, reachable

Axes = tuple[Var, ...]


class Value(NamedTuple):
    """A variable that holds a tile with one dimension for each axis, or a scalar."""

    text: str
    axes: Axes = ()


class Cursor(NamedTuple):
    """Where the current tile is along one axis. Its lanes are past the end wherever `margin` is negative."""

    position: Expr
    margin: Expr | None = None


class Helpers:
    """The small `@triton.jit` functions that a module's kernel calls, such as combiners."""

    def __init__(self, machine: elementwise.Machine) -> None:
        self.machine = machine
        self.names: dict[str, str] = {}

    def define(self, parameters: Sequence[str], lines: Sequence[str]) -> str:
        text = f"({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
        return self.names.setdefault(text, f"helper{len(self.names)}")

    def source(self) -> str:
        return "".join(f"@triton.jit\ndef {name}{text}\n\n" for text, name in self.names.items())


class Writer:
    def __init__(self, kernel: Kernel, schedule: Schedule, helpers: Helpers) -> None:
        self.kernel, self.schedule, self.helpers = kernel, schedule, helpers
        self.lines: list[str] = []
        self.arguments: dict[tuple[Buffer, TensorMap | None], str] = {}
        self.cursors: dict[Var, Cursor] = {}
        self.values: dict[Node, Value] = {}
        self.first_tiles: dict[Node, Value] = {}  # of the schedule's early loads
        self.rounded: set[Node] = set()  # loads that the copy engine rounds to TF32
        self.dot_sides: dict[tuple[Node, Node], str] = {}  # by product and operand, those made ready before a loop
        self.early_lines = 0  # how many lines may run before earlier kernels have ended
        self.rereads: set[object] = set()  # loads that are in several loops
        self.later_reads: Counter[object] = Counter()  # in how many loops after the current one
        self.lanes = {axis: Var(f"{axis}_lane", 0, block - 1) for axis, block in schedule.blocks.items()}
        self._indices: dict[str, Value] = {lane.text: Value(lane.text, (axis,)) for axis, lane in self.lanes.items()}
        self._depth = self._names = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def assign(self, expression: str, prefix: str = "v") -> str:
        if expression.isidentifier():
            return expression
        name = self.fresh(prefix)
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def scope(self, header: str | None, *, rebinds: Var | None = None) -> Iterator[None]:
        """A block, whose values are forgotten after it. Inside, values along `rebinds` are computed anew."""
        saved = self.values, self.cursors, self._indices
        self.values = {node: value for node, value in self.values.items() if rebinds not in node.axes}
        self.cursors = dict(self.cursors)
        # An index that was read from data is named after its node, which may now have another value.
        self._indices = {text: value for text, value in self._indices.items() if "at" not in text}
        if header:
            self.line(header)
        self._depth += bool(header)
        written = len(self.lines)
        yield
        if header and len(self.lines) == written:  # as in a loop that changes nothing but its counter
            self.line("pass")
        self._depth -= bool(header)
        self.values, self.cursors, self._indices = saved

    @contextmanager
    def narrowed(self, axis: Var, start: int, width: int) -> Iterator[None]:
        """A scope whose tiles have only a run of the current lanes along `axis`."""
        schedule, lanes = self.schedule, self.lanes
        lane = Var(self.assign(f"tl.arange(0, {width})", "lane"), 0, width - 1)
        with self.scope(None, rebinds=axis):
            self.schedule = replace(schedule, blocks={**schedule.blocks, axis: width})
            self.lanes = {**lanes, axis: lane}
            self._indices[lane.text] = Value(lane.text, (axis,))
            if axis in self.cursors:
                position = self.cursors[axis].position.substitute({lanes[axis]: lane.expr + start})
                self.cursors[axis] = Cursor(position, axis.size - 1 - position)
            yield
        self.schedule, self.lanes = schedule, lanes

    def argument(self, buffer: Buffer, tensor_map: TensorMap | None = None) -> str:
        return self.arguments.setdefault((buffer, tensor_map), f"p{len(self.arguments)}")

    def tile_axes(self, axes: Iterable[Var]) -> Axes:
        axes = set(axes)
        return tuple(axis for axis in self.schedule.blocks if axis in axes)

    def shape(self, axes: Axes) -> str:
        return str([self.schedule.block(axis) for axis in axes])

    def aligned(self, value: Value, axes: Axes) -> str:
        """The value with a dimension, perhaps of size 1, for each of `axes`, in that order."""
        text, order = value.text, tuple(axis for axis in axes if axis in value.axes)
        if order != value.axes:
            text = f"tl.permute({text}, {tuple(value.axes.index(axis) for axis in order)})"
        if order and order != axes:
            text += f"[{', '.join(':' if axis in order else 'None' for axis in axes)}]"
        return text

    def broadcast(self, value: Value, axes: Axes) -> str:
        text = self.aligned(value, axes)
        return text if len(value.axes) == len(axes) else f"tl.broadcast_to({text}, {self.shape(axes)})"

    def combine(self, template: str, *values: Value, axes: Axes | None = None, prefix: str = "v") -> Value:
        """A new value from an elementwise expression of others."""
        own = {axis for value in values for axis in value.axes}
        axes = tuple(axis for axis in axes or self.tile_axes(own) if axis in own)
        return Value(self.assign(template.format(*(self.aligned(value, axes) for value in values)), prefix), axes)

    def here(self, expr: Expr) -> Expr:
        """A function of the kernel's axes, as one of the current tile's blocks and lanes."""
        return expr.substitute({axis: cursor.position for axis, cursor in self.cursors.items()})

    def scalar(self, expression: str, low: int, high: int) -> Expr:
        """A run-time integer in a known range."""
        return Var(self.assign(expression, "n"), low, high).expr

    def index(self, expr: Expr) -> Value:
        """The value of an expression that `here` gave. It is computed in 64 bits if any part could need them."""
        if not expr.terms:
            return Value(f"tl.full((), {expr.offset}, tl.int{64 if is_wide(expr) else 32})")
        if expr.text not in self._indices:
            sums: dict[Axes, list[str]] = {(): []}
            for atom, coefficient in expr.terms:
                value = self._atom(atom)
                text = f"tl.cast({value.text}, tl.int64)" if is_wide(expr) else value.text
                sums.setdefault(value.axes, []).append(text if coefficient == 1 else f"{text} * {coefficient}")
            sums[()] += [str(expr.offset)] if expr.offset else []
            parts = [
                Value(f"({' + '.join(sum_)})" if axes and len(sums) > 2 else " + ".join(sum_), axes)
                for axes, sum_ in sums.items()
                if sum_
            ]
            self._indices[expr.text] = self.combine(" + ".join(["{}"] * len(parts)), *parts, prefix="i")
        return self._indices[expr.text]

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Indirect):
            return self.values[atom.node]
        if isinstance(atom, Division) and atom.text not in self._indices:
            base = self.index(atom.base)
            self._indices[atom.text] = self.combine(
                f"{{}} {'%' if atom.remainder else '//'} {atom.divisor}", base, prefix="i"
            )
        return self._indices.get(atom.text, Value(atom.text))

    def holds(self, conditions: Iterable[Expr]) -> Value | None:
        """Where every expression is at least zero; None if that is everywhere."""
        parts = []
        for expr in dict.fromkeys(expr for expr in conditions if expr.low < 0):
            key = f"{expr.text} >= 0"
            if key not in self._indices:
                flipped = bool(expr.terms) and all(coefficient < 0 for _, coefficient in expr.terms)
                side = (expr - expr.offset) * (-1 if flipped else 1)
                test = f"{{}} < {expr.offset + 1}" if flipped else f"{{}} >= {-expr.offset}"
                self._indices[key] = self.combine(test, self.index(side), prefix="m")
            parts.append(self._indices[key])
        return self.combine(" & ".join(["{}"] * len(parts)), *parts, prefix="m") if parts else None

    def margins(self, axes: Iterable[Var]) -> list[Expr]:
        """The conditions that keep these axes' lanes in range."""
        axes = set(axes)
        return [cursor.margin for axis, cursor in self.cursors.items() if axis in axes and cursor.margin is not None]

    def function(self, function: Function) -> str:
        """The name of a helper that computes a scalar function."""
        lines: list[str] = []

        def assign(expression: str) -> str:
            lines.append(f"t{len(lines)} = {expression}")
            return f"t{len(lines) - 1}"

        names = {parameter: f"a{number}" for number, parameter in enumerate(function.parameters)}
        for node in reachable(function.results):
            if isinstance(node, Constant):
                names[node] = assign(elementwise.constant(node))
            elif isinstance(node, Compute):
                operands = [names[operand] for operand in node.operands]
                names[node] = assign(elementwise.compute(node, operands, assign, self.helpers.machine))
            else:
                assert isinstance(node, Argument)
        lines.append(f"return {', '.join(names[result] for result in function.results)}")
        return self.helpers.define([names[parameter] for parameter in function.parameters], lines)


def is_wide(expr: Expr) -> bool:
    return abs(expr.offset) + sum(abs(c) * max(-atom.low, atom.high) for atom, c in expr.terms) >= 2**31 - 1
