"""Decides which values cross a cut, and which a later part computes again.

A cheap op costs nothing inside a kernel, but storing its result does. So a part's inputs are a minimum cut, by bytes,
of the cheap ops that lead to it. The scores of an attention are always computed again, as its fused kernels do.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from hlo.ir import Instruction, post_order
from hlo.ops import ELEMENTWISE
from hlo.passes.cuts.grouping import inputs_of

_VIEWS = frozenset({"broadcast", "convert", "copy", "reshape", "reverse", "slice", "transpose"})
_CHEAP = (ELEMENTWISE | _VIEWS | {"dynamic-slice", "iota"}) - {"xor"}  # random bits are a long chain of `xor`
_WIDEST_HEAD = 256
_UNLIMITED = 1 << 30  # the solver counts in 32 bits


class Crossings:
    """For one computation. `parts` gives the part that each of our ops belongs to."""

    def __init__(self, parts: Mapping[Instruction, int]) -> None:
        self._parts = parts
        self._scores = {op for dot in parts if dot.opcode == "dot" for op in self._scores_of(dot)}
        self._repeatable = ({op for op in parts if op.opcode in _CHEAP} | self._scores) - _compared(parts)

    def inputs_for(self, needed: Sequence[Instruction], stored: Collection[Instruction]) -> set[Instruction]:
        """The values from which to get those `needed` from outside a part. Some are `stored` for others anyway."""
        cone = post_order(needed, lambda op: inputs_of(op) if op in self._repeatable else ())
        if self._repeatable.isdisjoint(cone):
            return set(needed)
        unit = 1 + 4 * sum(op.shape.nbytes for op in cone if op not in self._repeatable) // _UNLIMITED
        # Each value is an edge from the node 2n to the node 2n + 1.
        node = {op: 2 * number for number, op in enumerate(cone)}
        source, sink = 2 * len(cone), 2 * len(cone) + 1
        edges = {(node[op] + 1, sink): _UNLIMITED for op in needed}
        for op in cone:
            moves = 2 if op in self._parts and op not in stored else 1  # written and read, or only read
            capacity = min(1 + moves * op.shape.nbytes // unit, _UNLIMITED)
            edges[node[op], node[op] + 1] = _UNLIMITED if op in self._scores and op in self._repeatable else capacity
            starts = [node[x] + 1 for x in inputs_of(op)] if op in self._repeatable else [source]
            edges.update({(start, node[op]): _UNLIMITED for start in starts})
        inside = _sink_side(edges, source, sink)
        return {op for op in cone if node[op] + 1 in inside and node[op] not in inside}

    def _scores_of(self, dot: Instruction) -> Sequence[Instruction]:
        """The dot and what its part makes of it before the next product, if that is a softmax."""
        depth = math.prod(dot.operands[0].dims[dim] for dim in dot.attributes.get("lhs_contracting_dims", ()))
        if depth > _WIDEST_HEAD or any(dot.shape.size < operand.shape.size for operand in dot.operands):
            return ()

        def is_inside(op: Instruction) -> bool:
            is_cheap = op.opcode in _CHEAP or (op.opcode == "reduce" and not op.shape.is_tuple)
            return is_cheap and self._parts.get(op) == self._parts[dot]

        region = post_order([dot], lambda op: filter(is_inside, op.users))
        readers = {user.opcode for op in region if op.shape.size == dot.shape.size for user in op.users}
        if not {"exponential", "reduce", "dot"} <= readers:
            return ()
        # The gradient's own ops also read another product, and are not part of it.
        members: dict[Instruction, None] = {dot: None}
        for op in reversed(region[:-1]):
            if not any(x.opcode == "dot" and x is not dot for x in op.operands) and any(
                x in members for x in op.operands
            ):
                members[op] = None
        return list(members)


def _compared(ops: Collection[Instruction]) -> set[Instruction]:
    """Floats that are compared with one another, as with their maximum. A second copy might differ in the last bit."""

    def origin(op: Instruction) -> Instruction:
        while op.opcode in _VIEWS:
            op = op.operands[0]
        return op

    pairs = (list(map(origin, op.operands)) for op in ops if op.opcode == "compare" and op.operands[0].dtype.is_float)
    return {side for pair in pairs if all(side.opcode != "constant" for side in pair) for side in pair}


def _sink_side(edges: Mapping[tuple[int, int], int], source: int, sink: int) -> set[int]:
    """The nodes past the minimum cut that is nearest to the sink, which repeats the least work."""
    from scipy.sparse import csgraph, csr_array  # slow to import, and most programs have no cut

    starts, ends = np.array(list(edges), np.int32).T
    capacities = csr_array((np.array(list(edges.values()), np.int32), (starts, ends)), shape=(sink + 1, sink + 1))
    has_room = (capacities - csgraph.maximum_flow(capacities, source, sink).flow) > 0
    return set(csgraph.breadth_first_order(has_room.T.tocsr(), sink, return_predecessors=False).tolist())
