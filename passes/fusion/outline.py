"""Moves groups of instructions into fusions."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hlo import marks
from hlo.builder import Builder
from hlo.ir import Computation, Instruction, Module, post_order
from hlo.kernel.lower.graph import is_narrow
from hlo.kernel.lower.kernel import RULES
from hlo.kernel.lower.updates import update_of
from hlo.ops import ELEMENTWISE, OPS
from hlo.shape import tuple_of

_CONTROL_FLOW = ("while", "conditional", "call")
_COMBINING = ("convolution", "dot", "sort", "scatter", "reduce", "reduce-window")
_HEROES = (*_COMBINING, "dynamic-update-slice", "gather")  # the first that a fusion has gives it its name


def scheduled_computations(module: Module) -> list[Computation]:
    """The entry and the bodies of its control flow: the computations whose instructions are launched."""
    return post_order(
        [module.entry],
        lambda computation: (
            callee for op in computation.instructions if op.opcode in _CONTROL_FLOW for callee in op.callees()
        ),
    )


def is_fusible(op: Instruction) -> bool:
    """Whether a kernel can compute the instruction."""
    if op.opcode == "get-tuple-element":
        return op.operands[0].opcode != "get-tuple-element" and is_fusible(op.operands[0])
    if op.opcode == "constant":
        return op.shape.size == 1
    is_plumbing = op.opcode == "bitcast" or (op.opcode == "copy" and (op.shape.is_tuple or not op.shape.size))
    return not is_plumbing and (op.opcode in RULES or op.opcode in ("iota", "scatter"))


def targets_of(roots: Sequence[Instruction]) -> list[Instruction]:
    """The arrays that these roots update in place."""
    return [update[0].operands[update[1]] for update in map(update_of, roots) if update]


def outline(
    computation: Computation, members: Collection[Instruction], roots: Sequence[Instruction]
) -> tuple[Instruction, list[Instruction]]:
    """Add a fusion that computes `roots` from copies of `members`, which are in post order.

    Returns the fusion, and the instruction that stands for each root. Nothing uses them yet.
    """
    hero = _hero(members, roots)
    body = Computation(f"fused_{hero.opcode.replace('-', '_')}")
    operands: list[Instruction] = []
    copies: dict[Instruction, Instruction] = {}

    def parameter(operand: Instruction) -> Instruction:
        operands.append(operand)
        return body.add_parameter(operand.shape, operand.name)

    updated = {update for update in map(update_of, roots) if update}
    for member in members:
        inner = []
        for number, operand in enumerate(member.operands):
            if (member, number) in updated:
                inner.append(parameter(operand))  # its own, even if the array is read too
                continue
            if operand not in copies:
                copies[operand] = parameter(operand)
            inner.append(copies[operand])
        copies[member] = body.add(member.clone(inner))
        round_alike(member, copies[member])
    results = [copies[root] for root in roots]
    body.root = results[0] if len(roots) == 1 else Builder(body).op("tuple", *results)
    builder = Builder(computation, hero.metadata)
    shape = roots[0].shape if len(roots) == 1 else tuple_of(root.shape for root in roots)
    kind = "kInput" if hero.opcode in _COMBINING else "kLoop"
    fusion = builder.op("fusion", *operands, shape=shape, kind=kind, calls=body)
    fusion.name = f"{hero.opcode.replace('-', '_')}_fusion"
    return fusion, [fusion] if len(roots) == 1 else [builder.element(fusion, n) for n in range(len(roots))]


def round_alike(op: Instruction, *copies: Instruction) -> None:
    """If `op` has several users, marks its copies to round as it would, however few users they have."""
    if len(op.users) > 1 and rounding_can_differ(op):
        for copy in copies:
            marks.SHARED.set(copy)


def rounding_can_differ(op: Instruction) -> bool:
    """Whether the value may stay in f32, or join a multiply-add, on the way to its one user."""
    if op.opcode in ("convert", "select"):
        return False
    may_stay_wide = is_narrow(op.dtype) and (op.opcode in ELEMENTWISE or op.opcode in ("dot", "convolution"))
    return may_stay_wide or (op.opcode == "multiply" and op.dtype.is_float)


def _hero(members: Collection[Instruction], roots: Sequence[Instruction]) -> Instruction:
    """The instruction that the fusion is named after."""
    for opcode in _HEROES:
        if found := next((member for member in members if member.opcode == opcode), None):
            return found
    return max([roots[0], *members], key=lambda op: OPS[op.opcode].flops)
