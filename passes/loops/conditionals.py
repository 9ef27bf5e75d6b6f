"""Removes conditionals whose branch is known, or whose branches cost less than choosing between them."""

from hlo import dtypes
from hlo.builder import Builder
from hlo.ir import Instruction, Module, branches
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.loops.state import pure_instructions
from hlo.passes.options import Options
from hlo.passes.simplify.match import splat_value
from hlo.passes.simplify.rewriter import substitute
from hlo.passes.target import Target

_PLUMBING = frozenset({"parameter", "tuple", "get-tuple-element", "constant"})
_FUSIBLE = ELEMENTWISE | {"broadcast", "iota", "reshape", "slice", "dynamic-slice"}


def simplify_conditionals(module: Module, options: Options) -> bool:
    """Ensures that no conditional has a constant selector, one branch, or only branches that are nearly free."""
    changed = False
    for parent, conditional in pure_instructions(module, "conditional"):
        cases = list(zip(branches(conditional), conditional.operands[1:]))
        known = _known_branch(conditional)
        if known is not None and options.allows("remove_constant_conditional", conditional):
            result = parent.inline(cases[known][0], [cases[known][1]])
        elif _is_nearly_free(conditional, options.target) and options.allows("conditional_to_select", conditional):
            results = [parent.inline(branch, [argument]) for branch, argument in cases]
            result = _choose(Builder(parent, conditional.metadata), conditional.operands[0], results)
        else:
            continue
        substitute(parent, conditional, result)
        changed = True
    return changed


def _known_branch(conditional: Instruction) -> int | None:
    selector, count = conditional.operands[0], len(conditional.operands) - 1
    value = 0 if count == 1 else splat_value(selector)
    if value is None:
        return None
    if selector.dtype is dtypes.PRED:
        return int(not value)
    return int(value) if 0 <= value < count else count - 1


def _is_nearly_free(conditional: Instruction, target: Target) -> bool:
    """Whether running every branch, fused with the ops around it, is quicker than launching one more kernel."""
    if any(leaf.dtype is dtypes.TOKEN for _, leaf in conditional.shape.leaves()):
        return False
    work = [x for branch in branches(conditional) for x in branch.instructions if x.opcode not in _PLUMBING]
    if any(x.opcode not in _FUSIBLE for x in work):
        return False
    compute = sum(x.shape.size * OPS[x.opcode].flops for x in work) / target.ops_per_second
    traffic = sum(x.shape.nbytes for x in (conditional, *conditional.operands)) / target.bytes_per_second
    return compute + traffic <= target.launch_seconds


def _choose(build: Builder, selector: Instruction, results: list[Instruction]) -> Instruction:
    """The result that a conditional would give: by number, the last when out of range, or the first when true."""
    shape = results[0].shape
    if shape.is_tuple:
        columns = ([build.element(result, index) for result in results] for index in range(len(shape.elements)))
        return build.op("tuple", *(_choose(build, selector, column) for column in columns))
    chosen = results[-1]
    for number, result in enumerate(results[:-1]):
        taken = selector
        if selector.dtype is not dtypes.PRED:
            taken = build.compare("EQ", selector, build.splat_like(selector, number))
        chosen = build.op("select", build.broadcast(taken, shape.dims, ()), result, chosen)
    return chosen
