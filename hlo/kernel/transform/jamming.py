"""Lets each position of a kernel make several results, where those share their loads or each need only some of them.

The copies are made in one graph, so what they have in common is computed once, and a condition on the unrolled digit
is decided. That serves sliding windows, interleaved or joined arrays, and the coordinates of a point.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise, product
from operator import and_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlo import indexing
from hlo.indexing import Atom, Division, Expr, Var
from hlo.kernel.analysis.accesses import contiguous_run, first_step
from hlo.kernel.analysis.structure import analyse, is_simple_along, points
from hlo.kernel.ir import Compute, Condition, Indirect, Kernel, Load, Node, Reduce, Store
from hlo.kernel.lower.graph import Graph
from hlo.kernel.lower.reductions import fold

_MOST_COPIES = 8
_MOST_PIECES = 4  # of a dimension, for its top digit
_MOST_TAPS = 9  # of a window that are written out
_MOST_STORES = 16
_MOST_AXIS_OPS = 16
_MOST_LOADS = 32  # in one position, unless it had more before; all may be in registers at once
_MOST_NODES_COPIED = 1600  # which bounds both the work here and the code
_SHORT_AXIS = 16
_MOST_NODES_WRITTEN_OUT = 600
_MOST_TOTALS = 32  # stores or reductions, once a short axis is written out
_LARGEST_WINDOW = 256
_MOST_SLIDING_LOADS = 3
_SAMPLES = 14
_WORTHWHILE = 0.6  # loads and nodes for each result, against those before
_NEARLY_AS_GOOD = 1.15
_COST_OF_GAPS = 3  # how many times fewer loads it takes to make up for stores of short runs
_FEWEST_POSITIONS = 1 << 14  # a smaller kernel takes as long as its launch in any form
_FEWEST_CTAS = 256  # positions that must be left to share out
_WHOLE_SECTORS = 16  # elements in a run, from which stores are as fast as contiguous ones


class Digit(NamedTuple):
    """`axis // step % base`."""

    axis: Var
    step: int
    base: int

    def others(self) -> tuple[Var, Var]:
        """Axes for the digits above it and below it."""
        above = self.axis.size // (self.step * self.base)
        return indexing.axis(f"{self.axis}_above", above), indexing.axis(f"{self.axis}_below", self.step)

    def positions(self, above: Any, below: Any) -> list[Any]:
        """The axis at each value of the digit, given the other digits as expressions or as arrays."""
        return [(above * self.base + value) * self.step + below for value in range(self.base)]


def jammed(kernel: Kernel) -> Kernel:
    """The kernel itself, unless this saves much work."""
    while digit := _best_digit(kernel):
        result = _jam(kernel, digit)
        if result is kernel or len(result.nodes) > _WORTHWHILE * digit.base * len(kernel.nodes):
            break
        kernel = result
    return kernel


def jammed_interleaving(kernel: Kernel) -> Kernel:
    """Where arrays are joined along a short minor dimension, each position makes all of it, and so chooses nothing."""
    pieces = [load for load in _plain_loads(kernel) if load.guard or any(load.address.divisions())]
    if kernel.axis_ops or len(pieces) < 2:
        return kernel
    for axis in (axis for axis in kernel.axes if all(store.address.coefficient(axis) == 1 for store in kernel.stores)):
        choices = [node.expr for node in kernel.nodes if isinstance(node, Condition) and axis in node.axes]
        digit = Digit(axis, 1, _bounds(pieces, axis)[1])
        if choices and digit.base <= _MOST_STORES and points(kernel.axes) >= _FEWEST_CTAS * digit.base:
            first = {axis: digit.others()[0].expr * digit.base}
            if not any(expr.substitute(first).variables for expr in choices):
                result = _jam(kernel, digit)
                return result if len(result.nodes) <= _MOST_NODES_COPIED else kernel
    return kernel


def has_gaps(kernel: Kernel) -> bool:
    """Whether a large store has only short runs of neighbouring elements, which others must fill in between."""
    runs = ((store, max((contiguous_run(store, axis) for axis in store.axes), default=1)) for store in kernel.stores)
    return any(run < _WHOLE_SECTORS and points(store.axes) >= _FEWEST_POSITIONS for store, run in runs)


def _sliding_axis(kernel: Kernel) -> Var | None:
    """The kernel's one summed axis, if an array slides along it as in a convolution."""
    axes = {node.axis for node in kernel.axis_ops}
    if len(axes) != 1 or any(axes <= store.axes for store in kernel.stores):
        return None
    (axis,) = axes
    slides = any(axis in load.axes and points(load.axes) >= 2 * load.buffer.size for load in _plain_loads(kernel))
    return axis if slides and is_simple_along(kernel, axis) else None


def jammed_window(kernel: Kernel, *, contract: bool) -> Kernel:
    """Also writes out the taps that neighbouring results share: all of a small window, or one of its dimensions.

    With `contract`, their sums take fused multiply-adds.
    """
    if (window := _sliding_axis(kernel)) is None:
        return kernel
    if window.size > _LARGEST_WINDOW:
        return _jammed_taps(kernel, window, contract)
    taps = [Digit(window, low, high // low) for low, high in pairwise(_bounds(_plain_loads(kernel), window))]
    options = []
    for digit in [Digit(window, 1, window.size)] if window.size <= _MOST_TAPS else taps:
        if 1 < digit.base <= _MOST_TAPS and window.size % (digit.step * digit.base) == 0:
            written = _written_out(kernel, digit, contract)
            if best := _best_digit(written):
                options.append((not _breaks_runs(written, best), best.base * digit.base, written, best))
    return _jam(*max(options, key=lambda option: option[:2])[2:]) if options else kernel


def short_axes(kernel: Kernel) -> list[Var]:
    """The reduced axes that `without_axis` can write out at a bearable length, the shortest first."""
    if not all(isinstance(node, Reduce) for node in kernel.axis_ops):
        return []

    def copies(nodes: Iterable[Node], axis: Var) -> int:
        return sum(axis.size if axis in node.axes else 1 for node in nodes)

    def fits(axis: Var) -> bool:
        along = [node for node in kernel.axis_ops if isinstance(node, Reduce) and node.axis == axis]
        return (
            all(isinstance(node.combiner, str) for node in along)
            and max(points(node.axes) for node in along) >= _FEWEST_POSITIONS
            and copies(kernel.nodes, axis) <= _MOST_NODES_WRITTEN_OUT
            and copies(kernel.stores, axis) <= _MOST_TOTALS
            and copies(set(kernel.axis_ops).difference(along), axis) <= _MOST_TOTALS
        )

    reduced = dict.fromkeys(node.axis for node in kernel.axis_ops)
    return sorted((axis for axis in reduced if axis.size <= _SHORT_AXIS and fits(axis)), key=lambda axis: axis.size)


def without_axis(kernel: Kernel, axis: Var, *, contract: bool) -> Kernel:
    """Each position goes through the whole of a reduced axis, such as a point's coordinates, by itself."""
    return _written_out(kernel, Digit(axis, 1, axis.size), contract)


def _jammed_taps(kernel: Kernel, summed: Var, contract: bool) -> Kernel:
    """For the gradient of a window's weights: each position makes a row of taps, from a run of neighbouring terms."""
    loads = [load for load in _plain_loads(kernel) if summed in load.axes]
    if len(loads) > _MOST_SLIDING_LOADS or len(kernel.axis_ops) > 1:
        return kernel
    runs = [
        Digit(summed, low, count)
        for low, high in pairwise(_bounds(loads, summed))
        if (count := max(n for n in range(1, _MOST_COPIES + 1) if high // low % n == 0)) > 2 and high % low == 0
    ]
    for run, taps in product(runs, _short_dimensions(kernel, loads)):
        is_small = run.base * taps.base * len(kernel.nodes) <= _MOST_NODES_COPIED
        if is_small and any(_overlaps(load, run, taps) for load in loads):
            return _jam(_written_out(kernel, run, contract), taps)
    return kernel


def _overlaps(load: Load, run: Digit, taps: Digit) -> bool:
    """Whether neighbouring terms read some of the same elements, for different taps."""
    stride, dilation = abs(_step(load, run)), abs(_step(load, taps))
    return 0 < stride < taps.base * dilation and stride % dilation == 0


def _short_dimensions(kernel: Kernel, loads: Sequence[Load]) -> list[Digit]:
    dimensions = ((axis, *ends) for axis in analyse(kernel).parallel for ends in pairwise(_bounds(loads, axis)))
    return [
        Digit(axis, low, high // low) for axis, low, high in dimensions if high % low == 0 and high <= _MOST_TAPS * low
    ]


def _step(access: Load | Store, digit: Digit) -> int:
    return first_step(access, digit.axis, digit.step)


def _written_out(kernel: Kernel, digit: Digit, contract: bool) -> Kernel:
    """Each step of the reductions takes in all values of the digit."""
    rest = Var(f"{digit.axis}_rest", 0, digit.axis.size // digit.base - 1)
    return _unrolled(kernel, digit, [rest], digit.positions(rest.expr // digit.step, rest.expr % digit.step), contract)


def _jam(kernel: Kernel, digit: Digit) -> Kernel:
    above, below = digit.others()
    return _unrolled(kernel, digit, [above, below], digit.positions(above.expr, below.expr), contract=False)


def _unrolled(kernel: Kernel, digit: Digit, left: Sequence[Var], positions: Sequence[Expr], contract: bool) -> Kernel:
    """A copy of the stores at each position, which is a function of the axes that are `left` of the digit's."""
    graph, left, totals = Graph(), [axis for axis in left if axis.size > 1], dict[Node, Node]()
    for node in (node for node in kernel.axis_ops if node.axis == digit.axis):
        assert isinstance(node, Reduce) and isinstance(node.combiner, str)
        terms = [graph.specialise(node.operands, {digit.axis: position}, totals)[0] for position in positions]
        start = [] if left else graph.rebuild(node.identities, {})
        total = reduce(partial(_combine, graph, node.combiner, contract), [*start, *terms])
        totals[node] = fold(graph, node.combiner, total, left[::-1])
    copies = (x for position in positions for x in graph.specialise(kernel.stores, {digit.axis: position}, totals))
    stores = dict.fromkeys(store for store in copies if isinstance(store, Store))
    axes = [new for old in kernel.axes for new in (left if old == digit.axis else [old])]
    return Kernel.over(axes, stores) if stores else kernel  # a scatter may turn out to be wholly out of bounds


def _combine(graph: Graph, combiner: str, contract: bool, total: Node, term: Node) -> Node:
    is_product = isinstance(term, Compute) and term.opcode == "multiply" and term.dtype.is_float
    if contract and is_product and combiner == "add":
        return graph.compute("fma", total.dtype, *term.inputs, total)
    return graph.compute(combiner, total.dtype, total, term)


def _free_axes(kernel: Kernel) -> list[Var]:
    """Those that CTAs can share out: the parallel ones, or with few of those, what a split would make so."""
    structure = analyse(kernel)
    splittable = structure.splittable if points(structure.parallel) < _FEWEST_CTAS else ()
    return [*structure.parallel, *(axis for axis in splittable if is_simple_along(kernel, axis))]


def _plain_loads(kernel: Kernel) -> list[Load]:
    """Those whose addresses say all that they depend on."""
    return [
        load
        for load in kernel.accesses
        if isinstance(load, Load)
        and not any(isinstance(v, Indirect) and v.node.axes for x in (load.address, *load.guard) for v in x.variables)
    ]


def _best_digit(kernel: Kernel) -> Digit | None:
    """The shortest digit that leaves nearly the fewest loads for each result."""
    if not all(isinstance(node, Reduce) for node in kernel.axis_ops):
        return None
    plain = _plain_loads(kernel)
    counts = Counter(load.buffer for load in plain)
    loads = [load for load in plain if load.guard or counts[load.buffer] > 1]  # a tile shares any other by itself
    if len(loads) < 2 or max(points(load.axes) for load in loads) < _FEWEST_POSITIONS:
        return None
    free = _free_axes(kernel)
    most = min(
        _MOST_STORES // len(kernel.stores),
        _MOST_AXIS_OPS // max(len(kernel.axis_ops), 1),
        points(free) // _FEWEST_CTAS,
        _MOST_NODES_COPIED // len(kernel.nodes),
    )
    shares: dict[Digit, float] = {}
    for axis in free if most > 1 else ():
        along = [load for load in loads if axis in load.axes]
        digits = [digit for digit in _digits(axis, _bounds(along, axis)) if digit.base <= most]
        if digits and 2 * len(along) >= max(len(loads), 4):
            for digit, left in zip(digits, _loads_left(along, digits)):
                if left <= min(_WORTHWHILE * digit.base * len(along), max(_MOST_LOADS, 1.5 * len(along))):
                    shares[digit] = (left + len(loads) - len(along)) / digit.base
    for digit in [digit for digit in shares if _breaks_runs(kernel, digit)]:
        shares[digit] *= _COST_OF_GAPS if digit.base <= _MOST_PIECES else math.inf
    fewest = min(shares.values(), default=0)
    good = (digit for digit, share in shares.items() if share <= _NEARLY_AS_GOOD * fewest < math.inf)
    return min(good, key=lambda digit: (digit.base, shares[digit]), default=None)


def _loads_left(loads: Sequence[Load], digits: Sequence[Digit]) -> Iterator[int]:
    """For each digit of one axis, how many different loads its copies make. Samples tell that faster than algebra."""
    random, axis = np.random.default_rng(0), digits[0].axis

    def sample(variable: Var) -> NDArray[np.int64]:
        return np.array([variable.low, variable.high, *random.integers(variable.low, variable.high + 1, _SAMPLES)])

    exprs = dict.fromkeys(expr for load in loads for expr in (load.address, *load.guard))
    values = {variable: sample(variable) for variable in sorted({v for x in exprs for v in x.variables}, key=str)}
    values[axis] = np.array([row for digit in digits for row in digit.positions(*map(sample, digit.others()))])
    known: dict[Atom, Any] = dict(values.items())
    at = {expr: _evaluate(expr, known) for expr in exprs}
    holds = {expr: at[expr] >= 0 for load in loads for expr in load.guard}
    copies: list[set[tuple[int, bytes]]] = [set() for _ in values[axis]]
    numbers: dict[object, int] = {}
    for load in loads:
        rows = np.empty_like(values[axis])
        rows[:] = np.where(reduce(and_, (holds[expr] for expr in load.guard), True), at[load.address], -1)
        number = numbers.setdefault(load.buffer, len(numbers))
        for copy, row, happens in zip(copies, rows, (rows.max(axis=1) >= 0).tolist()):
            if happens:
                copy.add((number, row.tobytes()))
    for start, stop in pairwise(accumulate((digit.base for digit in digits), initial=0)):
        yield len(set().union(*copies[start:stop]))


def _evaluate(expr: Expr, known: dict[Atom, Any]) -> Any:
    """Like `Expr.evaluate`, but each division joins the known values, as a kernel's addresses share most of them."""
    total = expr.offset
    for atom, coefficient in expr.terms:
        if atom not in known:
            assert isinstance(atom, Division)
            base = _evaluate(atom.base, known)
            known[atom] = base % atom.divisor if atom.remainder else base // atom.divisor
        total = total + coefficient * known[atom]
    return total


def _breaks_runs(kernel: Kernel, digit: Digit) -> bool:
    """What `has_gaps` would say after jamming by the digit, which is too costly to try for each digit."""
    return any(0 < abs(_step(store, digit)) < _WHOLE_SECTORS for store in kernel.stores)


def _bounds(loads: Iterable[Load], axis: Var) -> list[int]:
    """The steps along the axis at which the arrays' dimensions begin, and its size."""
    found = {1, axis.size}
    for division in (each for load in loads for expr in (load.address, *load.guard) for each in expr.divisions()):
        inner = [x.divisor for x in division.base.divisions() if not x.remainder and x.base.coefficient(axis) == 1]
        if division.base.coefficient(axis) == 1 or len(inner) == 1:
            found.add(division.divisor * (inner[0] if inner else 1))
    return sorted(bound for bound in found if axis.size % bound == 0)


def _digits(axis: Var, bounds: Sequence[int]) -> Iterator[Digit]:
    """The lowest and the highest digits of each dimension."""
    for low, high in pairwise(bounds):
        for count in range(2, _MOST_COPIES + 1):
            if axis.size % (low * count) == 0:
                yield Digit(axis, low, count)
            if high % count == 0 and high // count > low and count <= _MOST_PIECES:
                yield Digit(axis, high // count, count)
