"""Scores with no plain softmax: a short product that goes through elementwise ops into other short products.

That is attention with a sigmoid, a decay or a sink, a kernel method, or a narrow network with a wide hidden layer.
"""

from __future__ import annotations

import math

from hlo.builder import Builder
from hlo.dtypes import F32, F64
from hlo.indexing import Var, delinearize
from hlo.ir import Computation, Instruction
from hlo.kernel.ir import Refusal
from hlo.kernel.lower.products import contracted_dims, dot_dims, free_size
from hlo.passes.attention.cost import Proposal
from hlo.passes.attention.region import Scores, is_compared_with_itself, is_sum, spread, unmoved
from hlo.passes.target import Target


def find(dot: Instruction, target: Target) -> Scores | None:
    """The scores that start at `dot`, if none of them need reach memory and that is a gain."""
    length = min(free_size(dot, 0), free_size(dot, 1))
    sizes = dot.shape.size, free_size(dot, 0), free_size(dot, 1), dot.operands[0].dtype.itemsize
    at_best = Proposal(*sizes, depths=(math.prod(contracted_dims(dot)),), widths=(1,))
    if not at_best.is_faster(target):
        return None
    try:
        scores = scores_of(dot)
    except Refusal:
        return None
    consumers = scores.consumers()
    sources, sums = ([op for op in ops if op.opcode == "dot"] for ops in (scores.index, consumers))
    if not sums or any(op.dtype is F64 for op in scores.index) or not all(op.dtype.is_float for op in sources):
        return None
    allowed = {
        *scores.index,
        *consumers,
        *scores.sums_over_batch(),
        *scores.sums_over_rows(),
        *scores.sums_of_whole_rows(),
    }
    if not all(op.users and allowed.issuperset(op.users) for op in scores.index) or is_compared_with_itself(scores):
        return None
    # A recomputed score may be a last bit above its row's maximum, which only an exponential shrugs off.
    if not (has_exponential_total(scores) or all(is_sum(op) for op in consumers if op.opcode == "reduce")):
        return None
    has_tiles = all(min(free_size(op, 0), free_size(op, 1)) >= length for op in sources)
    has_tiles = has_tiles and all(map(scores.takes_whole_matrices, sums))
    return scores if has_tiles and Proposal.of(scores).is_faster(target) else None


def scores_of(dot: Instruction) -> Scores:
    """The keys are the dot's last dimensions."""
    keys, cut = free_size(dot, 1), dot.shape.rank - len(dot_dims(dot, 1)[1])
    scores = Scores(Var("row", 0, dot.shape.size // keys - 1), Var("key", 0, keys - 1))
    spread(scores, dot, (*delinearize(scores.row.expr, dot.dims[:cut]), *delinearize(scores.key.expr, dot.dims[cut:])))
    return scores


def sum_rows_first(computation: Computation, scores: Scores) -> None:
    """Makes each sum of several rows a sum of the rows' totals, which a kernel can take beside its product."""
    for op in scores.sums_of_whole_rows():
        build, (terms, _) = Builder(computation, op.metadata), op.operands
        keys = [dim for dim, expr in enumerate(scores.index[terms]) if scores.key in expr.variables]
        others = [dim for dim in range(terms.shape.rank) if dim not in keys]
        totals = build.reduce("add", build.convert(terms, F32), 0, keys)
        whole = build.reduce("add", totals, 0, (others.index(d) for d in op.attributes["dimensions"] if d in others))
        computation.replace(op, build.convert(whole, op.dtype))


def has_exponential_total(scores: Scores) -> bool:
    """Whether it is a softmax after all, with no shift or with another than the maximum."""
    terms = (unmoved(op.operands[0]) for op in scores.consumers() if op.opcode == "reduce" and is_sum(op))
    return any((term.operands[0] if term.opcode == "convert" else term).opcode == "exponential" for term in terms)
