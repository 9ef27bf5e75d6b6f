"""Splits a program into what the host does: graphs to launch, and the library calls that a graph cannot hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from hlo.backends.runtime.launcher.graph import Node, Planner
from hlo.backends.runtime.program import Conditional, Launch, LibraryCode, Place, Step, While, launches

DIRECT_LAUNCHES = 1  # a launch takes the host 3.3 µs, and so does a whole graph; one kernel is spared making the graph


class Kind(IntEnum):
    """cuda.cc has the same numbers."""

    GRAPH = 0
    DIRECT = 1
    REPEAT = 2
    WHILE = 3
    IF = 4
    SWITCH = 5


class Stage(NamedTuple):
    kind: Kind
    number: int = 0  # which graph, or how many trips
    tested: Place = Place("arena", 0)
    sequences: tuple[list[Stage], ...] = ()


class Stages:
    def __init__(self, planner: Planner, steps: Sequence[Step]) -> None:
        self._planner = planner
        self.graphs: list[list[Node]] = []
        self.main = list(self._stages(steps))

    def _stages(self, steps: Sequence[Step]) -> Iterator[Stage]:
        for is_capturable, group in groupby(steps, _is_capturable):
            run = list(group)
            yield from [self._graph(run)] if is_capturable else map(self._on_host, run)

    def _graph(self, steps: Sequence[Step]) -> Stage:
        nodes = self._planner.plan(steps)
        is_direct = len(nodes) <= DIRECT_LAUNCHES and all(isinstance(node.action, Launch) for node in nodes)
        return self._add(Kind.DIRECT if is_direct else Kind.GRAPH, nodes)

    def _add(self, kind: Kind, nodes: list[Node]) -> Stage:
        self.graphs.append(nodes)
        return Stage(kind, len(self.graphs) - 1)

    def _on_host(self, step: Step) -> Stage:
        def each(*sequences: Sequence[Step]) -> tuple[list[Stage], ...]:
            return tuple(list(self._stages(steps)) for steps in sequences)

        match step:
            case Launch():
                return self._add(Kind.DIRECT, [Node(step, (), False)])
            case While(trip_count=int(trips)):
                return Stage(Kind.REPEAT, trips, sequences=each(step.body))
            case While():
                return Stage(Kind.WHILE, 0, step.predicate, each(step.condition, step.body))
            case Conditional():
                return Stage(Kind.IF if step.is_pred else Kind.SWITCH, 0, step.selector, each(*step.branches))


def _is_capturable(step: Step) -> bool:
    return all(launch.code.capturable for launch in launches([step]) if isinstance(launch.code, LibraryCode))
