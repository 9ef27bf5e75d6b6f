"""Loop fusion: a whole `while` becomes one kernel, where its state fits in registers and that is faster."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from hlo import marks
from hlo.builder import Builder
from hlo.dtypes import S32, S64
from hlo.ir import Computation, Instruction, Module, has_side_effect
from hlo.kernel.ir import Refusal
from hlo.kernel.loops.changes import changes_of, touched
from hlo.kernel.loops.ir import LoopKernel
from hlo.kernel.loops.lower import lower_loop
from hlo.kernel.loops.state import batch_candidates, following, loop_in, reads_slot, updates_in_memory
from hlo.passes.loops.cost import separate_seconds
from hlo.passes.loops.trip_count import induction_variable
from hlo.passes.options import Options
from hlo.passes.simplify.match import splat_value
from hlo.passes.target import Target
from hlo.shape import tuple_of

LOOP_KIND = "loop"

_MAX_INSTRUCTIONS = 3000
_MAX_DEPTH = 6
_LAUNCHES_IN_A_TRIP = 4  # of a small loop of kernels with a branch
_OPS_TO_KEEP_AN_ELEMENT = 16  # its index is compared with each update's, and every branch is computed


def fuse_loops(module: Module, options: Options) -> bool:
    """Needs core HLO. Outer loops are tried first, and take the loops and conditionals inside them along."""
    changed, pending = False, [module.entry]
    for computation in pending:
        for op in [op for op in computation.instructions if op.opcode in ("while", "conditional")]:
            earlier_refusal = marks.NOT_LOOP_KERNEL.of(op)
            if op.opcode == "while" and _fuse(computation, op, options):
                changed = True
            else:
                changed |= marks.NOT_LOOP_KERNEL.of(op) != earlier_refusal
                pending += op.callees()
    return changed


def loop_kernel(fusion: Instruction, options: Options) -> LoopKernel:
    """The kernel of a loop fusion. Raises `Refusal` if it has none."""
    return options.context.once(("loop", options.target, options.strict), fusion, lambda: _cheapest(fusion, options))


def _cheapest(fusion: Instruction, options: Options) -> LoopKernel:
    outermost = loop_in(fusion)
    loops = _nest(outermost)
    counters = {}
    for loop in loops:
        found = induction_variable(loop)
        if found and 1 < found.trips < 2**31 and loop.shape.elements[found.slot].dtype in (S32, S64):
            counters[loop] = found
    # Under `vmap` the test and the body each work out which items go on, and must agree to the bit.
    is_mapped = any(loop.attributes["condition"].root.opcode == "reduce" for loop in loops)
    lower = partial(lower_loop, fusion, counters=counters, strict=options.strict, exact=options.strict or is_mapped)
    seconds: dict[LoopKernel, float] = {}
    reason = "its state is too large for registers"
    for batch, prefer_registers in itertools.product(batch_candidates(outermost, tiled=False), (False, True)):
        try:
            kernel = lower(batch, prefer_registers=prefer_registers)
        except Refusal as refusal:
            reason = reason if prefer_registers else str(refusal)
            continue
        try:
            seconds[kernel] = options.cost.trip_seconds(kernel, options.target)
        except Refusal as refusal:
            reason = str(refusal)
        if not kernel.cooperates:
            break  # the others have fewer items, each with more to do
    if options.target.has_matrix_units and all(kernel.cooperates for kernel in seconds) and _has_sums(loops):
        for batch in batch_candidates(outermost, tiled=True):
            with suppress(Refusal):
                kernel = lower(batch, tiled=True)
                seconds[kernel] = options.cost.trip_seconds(kernel, options.target)
    if not seconds:
        raise Refusal(reason)
    if min(seconds.values()) > separate_seconds(outermost, options.target):
        raise Refusal("a trip has so much to do that it is faster as separate kernels")
    return min(seconds, key=seconds.__getitem__)


def _has_sums(loops: list[Instruction]) -> bool:
    """Without any, tiles would gain nothing on an item for each element."""
    return any(op.opcode in ("dot", "reduce") for loop in loops for body in loop.callees() for op in body.instructions)


def _nest(outermost: Instruction) -> list[Instruction]:
    """The loop and those inside it, if all have the form that a kernel needs."""
    loops, size = [], 0
    pending = [(outermost, 1, True)]
    for op, depth, always_runs in pending:
        size += sum(len(callee.instructions) for callee in op.callees())
        if size > _MAX_INSTRUCTIONS or depth > _MAX_DEPTH:
            raise Refusal("its body is too large")
        if op.opcode == "while":
            is_built = op.operands[0].opcode == op.attributes["body"].root.opcode == "tuple"
            if not is_built or any(element.is_tuple for element in op.shape.elements):
                raise Refusal("its state is not a flat tuple")
            if not always_runs:
                raise Refusal("it has a loop in a branch, and a kernel would run every branch")
            loops.append(op)
        inside = (inner for callee in op.callees() for inner in callee.instructions)
        pending += [(x, depth + 1, op.opcode == "while") for x in inside if x.opcode in ("while", "conditional")]
    return loops


def _needless_seconds(loop: Instruction, slots: list[int], target: Target) -> float:
    """What a kernel spends on a trip in rewriting whole arrays, of which separate kernels might touch only a part."""
    elements = 0
    for slot in slots:
        changes = None if updates_in_memory(loop, slot) else changes_of(loop, slot, on_any_path=True)
        elements += 0 if changes is None else loop.shape.elements[slot].size - touched(changes)
    return _OPS_TO_KEEP_AN_ELEMENT * elements / target.ops_per_second


def _results(computation: Computation, loop: Instruction) -> list[int]:
    """The slots that change, but for an unread count of trips in a loop whose items may stop at different times."""
    slots = [slot for slot in range(len(loop.shape.elements)) if not reads_slot(loop, following(loop, slot), slot)]
    if induction_variable(loop) or loop is computation.root or any(x.opcode != "get-tuple-element" for x in loop.users):
        return slots
    read = {user.attributes["index"] for user in loop.users}
    return [slot for slot in slots if slot in read or loop.shape.elements[slot].dims]


def _fuse(computation: Computation, loop: Instruction, options: Options) -> bool:
    try:
        _nest(loop)
        slots = _results(computation, loop)
        if has_side_effect(loop) or not any(loop.shape.elements[slot].nbytes for slot in slots):
            return False
        if _needless_seconds(loop, slots, options.target) > _LAUNCHES_IN_A_TRIP * options.target.launch_seconds:
            raise Refusal("it would rewrite the whole of an array that a branch may change only in part")
        trial = _outline(loop, slots, ())
        try:
            kernel = loop_kernel(trial, options)
        finally:
            trial.set_operands(())
    except Refusal as refusal:
        options.context.refuse(marks.NOT_LOOP_KERNEL, loop, str(refusal))
        return False
    if not options.allows("fuse_loop", loop):
        return False
    fusion = computation.add(_outline(loop, slots, [slots[result] for result in kernel.overwritten]))
    build = Builder(computation, loop.metadata)
    finals = list(loop.operands[0].operands)
    for result, slot in enumerate(slots):
        finals[slot] = build.element(fusion, result)
    whole = build.op("tuple", *finals)
    for user in [user for user in loop.users if user.opcode == "get-tuple-element"]:
        computation.replace(user, finals[user.attributes["index"]])
    if loop in computation.instructions:
        computation.replace(loop, whole)
    computation.remove_if_dead(whole)
    return True


def _outline(loop: Instruction, slots: list[int], overwritten: Collection[int]) -> Instruction:
    """A fusion of the loop, whose results are `slots`. What is `overwritten` needs no initial value."""
    body = Computation("fused_while")
    build = Builder(body, loop.metadata)
    operands, initial = [], []
    for slot, value in enumerate(loop.operands[0].operands):
        splat = 0 if slot in overwritten else None if updates_in_memory(loop, slot) else splat_value(value)
        if splat is None:
            operands.append(value)
        initial.append(
            body.add_parameter(value.shape, value.name)
            if splat is None
            else build.splat(splat, value.dtype, value.dims)
        )
    inner = body.add(loop.clone([build.op("tuple", *initial)]))
    marks.NOT_LOOP_KERNEL.clear(inner)
    body.root = build.op("tuple", *(build.element(inner, slot) for slot in slots))
    shape = tuple_of(loop.shape.elements[slot] for slot in slots)
    fusion = Instruction("fusion", shape, operands, {"kind": "kCustom", "calls": body}, loop.metadata, "while_fusion")
    marks.FUSION_KIND.set(fusion, LOOP_KIND)
    return fusion
