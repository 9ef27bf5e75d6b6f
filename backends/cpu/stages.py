"""The work of one tile, as a sequence of loop nests that hand their results on in local arrays.

Every axis op is held in an array, and so is a value that would be costly to compute again. The rest are computed
in each nest that needs them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from hlo.backends.cpu.frame import Frame, Local, cost
from hlo.backends.cpu.nest import write_nest
from hlo.backends.cpu.ordered import write_ordered
from hlo.backends.cpu.products import sides_of, write_dot
from hlo.backends.cpu.skipping import live_stretch, masked_axis
from hlo.backends.cpu.writer import index
from hlo.indexing import Var
from hlo.ir import post_order
from hlo.kernel.analysis import nest
from hlo.kernel.ir import AxisOp, Dot, Kernel, Node, Pick, Reduce, Scan, Sort, Store

_WORTH_HOLDING = 12  # instructions, against a store and a load
_MOST_HELD = 1 << 20  # elements


@dataclass
class _Stage:
    """One dot, scan or sort; or stores and reductions that share a nest."""

    axes: frozenset[Var]
    axis_ops: list[AxisOp] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def inputs(self) -> list[Node]:
        return [source for node in (*self.axis_ops, *self.stores) for source in node.inputs]


def write_tile(frame: Frame, kernel: Kernel, tiled: Sequence[Var]) -> None:
    """`tiled` are the axes that have several tiles, the fastest last."""
    stages = _stages(kernel, tiled)
    masked = None if frame.strict else masked_axis(kernel)
    along = [number for number, stage in enumerate(stages) if masked and masked.axis in stage.axes]
    narrowed = along[-1] + 1 if along and not any(stage.stores for stage in stages[: along[-1]]) else 0
    with live_stretch(frame, masked) if masked and narrowed else nullcontext():
        for number in range(narrowed):
            _write(frame, kernel, stages[number], stages[number + 1 :], tiled)
    for number in range(narrowed, len(stages)):
        _write(frame, kernel, stages[number], stages[number + 1 :], tiled)


def _write(frame: Frame, kernel: Kernel, stage: _Stage, later: Sequence[_Stage], tiled: Sequence[Var]) -> None:
    _hold_broadcast_values(frame, stage.inputs, stage.axes)
    first = stage.axis_ops[0] if stage.axis_ops else None
    if isinstance(first, Dot):
        sides = sides_of(first, kernel, frame.lanes)
        _hold(frame, kernel, first, [write_dot(frame, first, sides, tiled[-1] if tiled else None)])
    elif isinstance(first, (Scan, Sort)):
        _hold(frame, kernel, first, write_ordered(frame, first))
    else:
        # What does not depend on a tiled axis is the same in each tile along it, so only the first stores it.
        repeats = [] if first else [index(frame.spans[axis].start) for axis in _lacking(kernel, stage.axes, tiled)]
        with frame.out.block(f"if ({' + '.join(repeats)} == 0)") if repeats else nullcontext():
            _write_stage(frame, kernel, stage, [] if repeats else later)


def _lacking(kernel: Kernel, axes: frozenset[Var], tiled: Sequence[Var]) -> list[Var]:
    """The tiled axes that something over `axes` does not depend on. A split axis moves with its part."""
    split = kernel.split
    return [axis for axis in tiled if axis not in (axes | {split.part} if split and split.axis in axes else axes)]


def _stages(kernel: Kernel, tiled: Sequence[Var]) -> list[_Stage]:
    """In rounds, each of which needs only the results of earlier ones. Dots go last, to use what the rest hold."""
    rounds = nest.rounds(kernel.nodes, lambda _: True, online={})  # a tile's values are held, so no sum need be online
    stages: dict[tuple[int, object], _Stage] = {}
    for node in kernel.nodes:
        if isinstance(node, AxisOp):
            axes = node.axes | {node.axis}
            shared = (node.axis, axes) if isinstance(node, Reduce) else node
            stages.setdefault((rounds[node], shared), _Stage(axes)).axis_ops.append(node)
    ordered = sorted(stages.items(), key=lambda item: (item[0][0], isinstance(item[0][1], Dot)))
    last: dict[frozenset[Var], _Stage] = {}
    for store in kernel.stores:
        hosts = (
            stage
            for (number, shared), stage in ordered
            if number >= rounds[store] and isinstance(shared, tuple) and stage.axes == store.axes
        )
        host = None if _lacking(kernel, store.axes, tiled) else next(hosts, None)
        (host or last.setdefault(store.axes, _Stage(store.axes))).stores.append(store)
    return [*(stage for _, stage in ordered), *last.values()]


def _write_stage(frame: Frame, kernel: Kernel, stage: _Stage, later: Sequence[_Stage]) -> None:
    reductions = {
        reduce: [frame.local_over(operand.dtype, reduce.axes) for operand in reduce.operands]
        for reduce in stage.axis_ops
        if isinstance(reduce, Reduce)
    }
    saves = {node: frame.local_over(node.dtype, node.axes) for node in _needed_again(frame, stage, later)}
    write_nest(frame, stage.axes, stage.stores, list(saves.items()), reductions)
    frame.held.update(saves)
    for reduce, results in reductions.items():
        _hold(frame, kernel, reduce, results)


def _hold(frame: Frame, kernel: Kernel, axis_op: AxisOp, results: Sequence[Local]) -> None:
    frame.held[axis_op] = results[0]
    picks = (node for node in kernel.nodes if isinstance(node, Pick) and node.source is axis_op)
    frame.held.update({pick: results[pick.number] for pick in picks})


def _is_worth_holding(frame: Frame, node: Node) -> bool:
    if node in frame.held or not 1 < frame.volume(node.axes) <= _MOST_HELD:
        return False
    return sum(cost(source) for source in frame.cone([node]) if source.axes == node.axes) >= _WORTH_HOLDING


def _needed_again(frame: Frame, stage: _Stage, later: Sequence[_Stage]) -> list[Node]:
    """The costly values of this stage that later ones would compute again."""
    own = set(frame.cone(stage.inputs))
    wanted = post_order(
        [source for other in later for source in other.inputs],
        lambda node: () if node in own or isinstance(node, AxisOp) else node.inputs,
    )
    return [node for node in wanted if node in own and node.axes == stage.axes and _is_worth_holding(frame, node)]


def _hold_broadcast_values(frame: Frame, inputs: Iterable[Node], axes: frozenset[Var]) -> None:
    """Gives a nest of its own to each costly value that a nest over `axes` would repeat, or compute in one lane."""
    inputs = list(inputs)
    edges = [(source, node.axes) for node in frame.cone(inputs) if node not in frame.held for source in node.inputs]
    for source, wider in (*edges, *((source, axes) for source in inputs)):
        if frame.volume(source.axes) < frame.volume(wider) and _is_worth_holding(frame, source):
            local = frame.local_over(source.dtype, source.axes)
            write_nest(frame, source.axes, saves=[(source, local)])
            frame.held[source] = local
