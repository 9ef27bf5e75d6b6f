"""What a loop nest does at each point, in terms of its loops and of the local arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from hlo.backends.cpu.frame import Frame, Local
from hlo.indexing import Expr, Var
from hlo.kernel.ir import Compute, Function, Node, Reduce, Store, reachable
from hlo.kernel.lower.arithmetic import as_function
from hlo.kernel.lower.graph import Graph


@dataclass(frozen=True)
class Reduction:
    results: Sequence[Store]  # each has an operand as its value, and says where that operand's total goes
    identities: Sequence[Node]
    function: Function
    contracts: bool  # whether it is a sum that may take in a product without rounding it

    @property
    def terms(self) -> Sequence[Node]:
        """What it takes in at each point: its operands, or the two factors of a product."""
        first = self.results[0].value
        is_product = self.contracts and isinstance(first, Compute) and first.opcode == "multiply"
        return first.inputs if is_product else [result.value for result in self.results]


@dataclass(frozen=True)
class Body:
    stores: Sequence[Store]
    reductions: Sequence[Reduction]

    @staticmethod
    def at(
        frame: Frame,
        positions: Mapping[Var, Expr],
        stores: Sequence[Store],
        saves: Sequence[tuple[Node, Local]],
        reduces: Mapping[Reduce, Sequence[Local]],
    ) -> Body:
        """With `positions` for the kernel's axes, and loads in place of the values that the frame holds."""
        graph = Graph()
        wanted = [*stores, *(node for node, _ in saves), *(node for reduce in reduces for node in reduce.inputs)]
        held = ((node, frame.held[node]) for node in frame.cone(wanted) if node in frame.held)
        loads = {node: graph.load(local.buffer, local.address(positions), ()) for node, local in held}
        placed = dict(zip(wanted, graph.rebuild(wanted, positions, loads)))

        def save(node: Node, local: Local) -> Store:
            value = graph.convert(placed[node], local.buffer.dtype)
            return graph.make(Store, value.dtype, local.buffer, local.address(positions), (), value, None)

        reductions = [
            Reduction(
                list(map(save, reduce.operands, into)),
                [placed[identity] for identity in reduce.identities],
                as_function(reduce.combiner, reduce),
                contracts=reduce.combiner == "add" and reduce.dtype.is_float and not frame.strict,
            )
            for reduce, into in reduces.items()
        ]
        return Body([*(cast(Store, placed[store]) for store in stores), *(save(*pair) for pair in saves)], reductions)

    def _roots(self) -> Iterator[Node]:
        yield from self.stores
        for reduction in self.reductions:
            yield from (*reduction.results, *reduction.identities)

    @cached_property
    def nodes(self) -> list[Node]:
        """Stores too."""
        return reachable(self._roots())

    @cached_property
    def values(self) -> list[Node]:
        """The nodes that need a variable."""
        stored = (source for store in self.stores for source in store.inputs)
        return reachable([*stored, *(node for one in self.reductions for node in (*one.identities, *one.terms))])

    def rebuilt(self, variables: Mapping[Var, Expr], replacements: Mapping[Node, Node] | None = None) -> Body:
        copies = dict(zip(self._roots(), Graph().rebuild(self._roots(), variables, replacements)))

        def stores(old: Sequence[Store]) -> list[Store]:
            return [cast(Store, copies[store]) for store in old]

        reductions = [
            Reduction(stores(one.results), [copies[node] for node in one.identities], one.function, one.contracts)
            for one in self.reductions
        ]
        return Body(stores(self.stores), reductions)
