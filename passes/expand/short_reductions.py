"""Reductions along a last dimension of a few elements, such as a point's coordinates, as elementwise arithmetic."""

from functools import reduce

from hlo.ir import Instruction, Module
from hlo.kernel.lower.reductions import simple_combiner
from hlo.passes.expand.expression import Expr
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options

_MOST_TERMS = 4
_FEWEST_RESULTS = 1 << 12  # a smaller reduction costs nothing in either form


def expand_short_reductions(module: Module, options: Options) -> bool:
    """Writes out a reduction of 32 bits or more over at most four terms, so that no threads exchange values."""

    def expansion(op: Instruction, x: Expr, start: Expr, *_: Expr) -> Expr | None:
        combiner, last = simple_combiner(op.attributes["to_apply"]), x.rank - 1
        if not combiner or op.attributes["dimensions"] != (last,) or x.dims[last] > _MOST_TERMS:
            return None
        if op.dtype.bits < 32 or op.shape.size < _FEWEST_RESULTS or not options.allows("short-reduce", op):
            return None
        terms = (x.at(last, term) for term in range(x.dims[last]))
        return reduce(lambda total, term: total.apply(combiner, term), terms, start.broadcast(op.dims, ()))

    return expand(module, {"reduce": expansion})
