"""A whole `while` loop as one kernel: a lane for each item, and a variable for each scalar of the state."""

from __future__ import annotations

from collections.abc import Sequence

from hlo.backends.cpu.elementwise import vector_type
from hlo.backends.cpu.frame import Frame
from hlo.backends.cpu.loops import vector_trips
from hlo.backends.cpu.values import Values
from hlo.kernel.ir import Node, Reduce, Store
from hlo.kernel.loops.ir import Final, LoopKernel, Statement, Trips, statements
from hlo.kernel.lower.arithmetic import as_function

_INTERLEAVED_NODES = 400  # beyond this a trip has enough independent work of its own, and compiles slowly


def vectors_at_once(kernel: LoopKernel, lanes: int) -> int:
    """Each trip waits for the last, so several vectors of items go together to keep the core busy."""
    most = min(_INTERLEAVED_NODES // len(kernel.nodes), kernel.items.size // lanes if kernel.items else 1)
    return 4 if most >= 4 else 2 if most >= 2 else 1


def write_loop(frame: Frame, kernel: LoopKernel) -> None:
    assert not kernel.cooperates, "on a CPU such a loop is left as separate kernels"
    values, block = frame.values(), statements(kernel)
    if kernel.items is None:
        _write(values, block)
        return
    for lanes in vector_trips(frame, kernel.items, frame.spans[kernel.items], vectors_at_once(kernel, frame.lanes)):
        _write(values.inner(lanes), block)


def _write(values: Values, block: Sequence[Statement]) -> None:
    for statement in block:
        if isinstance(statement, Trips):
            _trips(values, statement)
        elif isinstance(statement, Store):
            values.store(statement)
        elif isinstance(statement, Final):
            values.names[statement] = values.names[statement.loop.carried[statement.number]]
        elif isinstance(statement, Reduce):
            values.names[statement] = _over_items(values, statement)
        else:
            assert isinstance(statement, Node), "only a tiled kernel loops over an axis"
            values.compute([statement])


def _over_items(values: Values, reduce: Reduce) -> Sequence[str]:
    """Whether any of the items in hand wants another trip."""
    (operand,), (identity,) = reduce.operands, reduce.identities
    names = [values.in_use(reduce.dtype, values.name(operand, copy), values.name(identity)) for copy in values.copies]
    return values.across_lanes(as_function(reduce.combiner, reduce), [[name] for name in names])


def _trips(values: Values, trips: Trips) -> None:
    out, loop = values.out, trips.loop
    _write(values, loop.on_entry)
    for carried, initial in zip(loop.carried, loop.initial):
        kind = vector_type(carried.dtype)
        values.names[carried] = [
            out.let(kind, values.name(initial, copy), "state") for copy in values.copies_of(carried)
        ]
    with out.block("for (;;)") if loop.proceed else out.loop(loop.axis, loop.axis.size):
        inside = values.inner()
        if loop.proceed:
            _write(inside, trips.test)
            out.line(f"if (!{inside.name(loop.proceed)}[0]) break;")
        _write(inside, [*trips.body, *loop.stores])
        updates = [
            (name, out.let(vector_type(carried.dtype), inside.name(following, copy)))
            for carried, following in zip(loop.carried, loop.following)
            for copy, name in enumerate(values.names[carried])
        ]
        for name, new in updates:
            out.line(f"{name} = {new};")
