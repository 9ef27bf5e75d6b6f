"""Other forms of one fusion's computation, as several smaller fusions, for a back end to time against it.

Each form is what fusion makes of the fusion's body when the cost model must also refuse some kind of kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from hlo import marks
from hlo.ir import Computation, Instruction, Module
from hlo.kernel.analysis.accesses import is_direct_load
from hlo.kernel.analysis.structure import downstream
from hlo.kernel.ir import Compute, Kernel, Node, Refusal
from hlo.ops import ELEMENTWISE
from hlo.passes.context import Context
from hlo.passes.fusion.outline import rounding_can_differ
from hlo.passes.fusion.priority import fuse
from hlo.passes.fusion.wrap import wrap
from hlo.passes.layout.assignment import assign_layouts
from hlo.passes.options import Options
from hlo.passes.simplify.layouts import reset_layouts
from hlo.passes.simplify.structure import computation_key
from hlo.passes.target import Target

Restriction = Callable[[Kernel, Kernel], bool]  # whether a kernel may be a piece of the whole


def _converted(node: Node) -> Node:
    while isinstance(node, Compute) and node.opcode == "convert":
        node = node.operands[0]
    return node


def _product_and_epilogue(kernel: Kernel, whole: Kernel) -> bool:
    """A product reads its operands straight from memory, and only elementwise ops follow it."""
    sides = (_converted(side) for dot in kernel.dots for side in dot.inputs)
    return not kernel.dots or (len(kernel.axis_ops) == 1 and all(map(is_direct_load, sides)))


def _product_alone(kernel: Kernel, whole: Kernel) -> bool:
    """As a library takes it."""
    is_bare = all(_converted(store.value) in kernel.dots for store in kernel.stores)
    return not kernel.dots or (is_bare and _product_and_epilogue(kernel, whole))


def _one_pass(kernel: Kernel, whole: Kernel) -> bool:
    """Reductions share a kernel only if they are alike, and nothing in it waits for them and then goes on."""
    later = downstream(kernel, kernel.axis_ops)
    spaces = {(op.axis, op.axes) for op in kernel.axis_ops}
    goes_on = any(op in later for op in kernel.axis_ops) or any(
        store in later and not store.axes <= axes for store in kernel.stores for _, axes in spaces
    )
    return len(spaces) <= 1 and not goes_on and _product_and_epilogue(kernel, whole)


def _one_result(kernel: Kernel, whole: Kernel) -> bool:
    return len({store.buffer for store in kernel.stores}) == 1 and _one_pass(kernel, whole)


def _a_third(kernel: Kernel, whole: Kernel) -> bool:
    """For a kernel with more live values than there are registers."""
    return 3 * len(kernel.nodes) <= len(whole.nodes)


_WITH_PRODUCTS: tuple[Restriction, ...] = (_product_and_epilogue, _product_alone, _one_pass)
_WITHOUT_PRODUCTS: tuple[Restriction, ...] = (_one_pass, _one_result, _a_third)


def split_forms(fusion: Instruction, options: Options) -> Iterator[Module]:
    """Fused and laid-out modules that take the plain fusion's operands and give its result, the least split first."""
    whole, seen = options.context.kernel(fusion, strict=options.strict), set()
    for restriction in _WITH_PRODUCTS if whole.dots else _WITHOUT_PRODUCTS:
        form = _unfused(fusion, options)
        fragile = _fragile_names(form.entry)
        fuse(form, _restricted(options, restriction, whole))
        if len(pieces(form)) < 2 or any(x.name in fragile for p in pieces(form) for x in p.attributes["calls"].results):
            continue
        assign_layouts(form, options)
        wrap(form, options)
        if (key := computation_key(form.entry)) not in seen:
            seen.add(key)
            yield form


def pieces(form: Module) -> list[Instruction]:
    return [op for op in form.entry.instructions if op.opcode == "fusion"]


def _unfused(fusion: Instruction, options: Options) -> Module:
    form = Module(fusion.name, fusion.attributes["calls"], fusion.shape).clone()
    for parameter, operand in zip(form.entry.parameters, fusion.operands, strict=True):
        parameter.shape = operand.shape
    for number, op in enumerate(form.entry.instructions):
        op.name = f"{op.name}.{number}"
    reset_layouts(form, options)
    return form


def _restricted(options: Options, restriction: Restriction, whole: Kernel) -> Options:
    def seconds(kernel: Kernel, target: Target) -> float:
        if not restriction(kernel, whole):
            raise Refusal("one kernel was measured to be slower")
        return options.cost.kernel_seconds(kernel, target)

    return replace(options, cost=options.cost._replace(kernel_seconds=seconds), context=Context())


def _fragile_names(body: Computation) -> set[str]:
    """The values that must stay out of memory, where they would be rounded.

    Another fusion may hold a copy of them that is not, and the copies of a value must agree to the bit. No product has
    copies.
    """
    return {
        op.name
        for op in body.instructions
        if op.opcode in ELEMENTWISE and rounding_can_differ(op) and not marks.SHARED.is_on(op)
        if len(op.users) == 1 and all(user.opcode in ELEMENTWISE for user in op.users)
    }


def substitute_form(computation: Computation, fusion: Instruction, form: Module) -> None:
    """Put the form's pieces in the fusion's place. Copies and the schedule are then due again."""
    root = computation.inline(form.clone().entry, fusion.operands)
    for user in [user for user in fusion.users if user.opcode == "get-tuple-element" and root.opcode == "tuple"]:
        computation.replace(user, root.operands[user.attributes["index"]])
    if fusion in computation.instructions:
        computation.replace(fusion, root)
    computation.remove_if_dead(root)
