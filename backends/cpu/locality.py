"""Help for the loads of a nest that the caches would serve badly: transposed copies, and prefetching."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from hlo import indexing
from hlo.backends.cpu.frame import Frame
from hlo.backends.cpu.loops import Loop, is_consecutive, transposable
from hlo.backends.cpu.values import Values
from hlo.backends.cpu.writer import index
from hlo.kernel.ir import Indirect, Load, Node, Store, reachable
from hlo.kernel.lower.graph import Graph

_PREFETCHED_BYTES = 1 << 20  # a smaller array stays in the cache
_ROWS_AHEAD = 8  # from graph_message_passing


def transposed_copies(frame: Frame, nodes: Iterable[Node], loops: Sequence[Loop], vector: Loop) -> dict[Node, Load]:
    """Copies what each load reads that would take its lanes from as many cache lines. Gives loads of the copies."""
    copies: dict[Node, Load] = {}
    for load in nodes:
        along = transposable(load, vector, loops)
        if along is None or not isinstance(load, Load):
            continue
        others = [loop for loop in loops if loop.variable in load.axes and loop not in (vector, along)]
        rows = [loop.variable for loop in (*others, along)]
        row = indexing.linearize([variable.expr for variable in rows], [variable.size for variable in rows])
        pitch = frame.pitch(load.dtype, vector.span.extent)
        copy = Load(
            load.dtype, frame.allocate(load.dtype, (row.high + 1) * pitch), row * pitch + vector.variable.expr, ()
        )
        corner = {vector.variable: indexing.ZERO, along.variable: indexing.ZERO}
        target, source = (f"{frame.pointers[a.buffer]} + ({index(a.address.substitute(corner))})" for a in (copy, load))
        sizes = load.address.stride(vector.variable), vector.span.count, along.span.count, load.dtype.itemsize
        with ExitStack() as blocks:
            for loop in others:
                blocks.enter_context(frame.out.loop(loop.variable, loop.span.count))
            frame.out.line(f"hlo_transpose({target}, {pitch}, {source}, {', '.join(map(str, sizes))});")
        copies[load] = copy
    return copies


def prefetch_rows(values: Values, nodes: Iterable[Node], rows: Loop, along: Loop) -> None:
    """Hardware cannot foresee which row of a large array the data will pick."""
    places = [
        Load(node.dtype, node.buffer, node.address, ())
        for node in nodes
        if isinstance(node, (Load, Store))
        and node.buffer.size * node.dtype.itemsize > _PREFETCHED_BYTES
        and is_consecutive(node, along, values.width)
        and any(isinstance(v, Indirect) and rows.variable in v.node.axes for v in node.address.variables)
    ]
    if not places or rows.span.extent <= _ROWS_AHEAD:
        return
    later = {rows.variable: rows.variable.expr + _ROWS_AHEAD, along.variable: indexing.ZERO}
    with values.out.block(f"if ({rows.variable} + {_ROWS_AHEAD} < {rows.span.count})"):
        ahead = values.inner()
        for place in Graph().rebuild(places, later):
            assert isinstance(place, Load)
            ahead.compute(reachable(place.inputs))
            values.out.line(f"prefetch({ahead.address_of(place)}, {along.span.extent * place.dtype.itemsize});")
