"""Unrolls counted loops of kernels a few times, so that most trips need neither a copy nor a kernel for the counter."""

from __future__ import annotations

from hlo.builder import Builder
from hlo.ir import Computation, Instruction, Module
from hlo.passes.loops.trip_count import set_trip_count, slot_read_by, trip_count
from hlo.passes.memory.aliasing import Flow, analyze
from hlo.passes.memory.copy_insertion import copies_results
from hlo.passes.options import Options
from hlo.passes.simplify.match import splat_value

_FEW_KERNELS = 8  # in a trip, so that one more for the counter matters
_COUNTED_TOGETHER = 8


def unroll_loops(module: Module, options: Options) -> bool:
    """Needs a fused module. The copies of the body share its kernels, so nothing more is compiled.

    A kernel that reads all of the old state cannot write the new one over it, so one trip ends with a copy. Two trips
    go from one buffer to another and back instead.
    """
    changed = False
    for flow in analyze(module, options.context).walk():
        for loop, inner in flow.nested.items():
            factor = _factor(loop, inner[1]) if loop.opcode == "while" else 1
            if factor > 1 and options.allows("unroll_loop", loop):
                _unroll(flow.computation, loop, factor)
                changed = True
    return changed


def _factor(loop: Instruction, body: Flow) -> int:
    trips = trip_count(loop) or 0
    if body.nested or body.computation.root.opcode != "tuple":
        return 1
    if sum(op.opcode == "fusion" for op in body.order) <= _FEW_KERNELS and trips >= 4 * _COUNTED_TOGETHER:
        return _COUNTED_TOGETHER
    return 2 if trips >= 4 and copies_results(body) else 1


def _unroll(parent: Computation, loop: Instruction, factor: int) -> None:
    """The trips that are left over go first, so the condition still holds as it is."""
    old = loop.attributes["body"]
    rounds, extra = divmod(trip_count(loop) or 0, factor)
    (initial,) = loop.operands
    loop.set_operands([_repeat(parent, old, initial, extra)])
    parent.remove_if_dead(initial)
    body = loop.attributes["body"] = Computation(old.name)
    body.root = body.add_parameter(loop.shape, old.parameters[0].name)
    body.root = _repeat(body, old, body.root, factor)
    set_trip_count(loop, rounds)


def _repeat(computation: Computation, body: Computation, state: Instruction, times: int) -> Instruction:
    if not times:
        return state
    build, known = Builder(computation), set(computation.instructions)
    values = [build.element(state, slot) for slot in range(len(state.shape.elements))]
    counts = {
        slot: _count(build, values[slot], step, times)
        for slot, following in enumerate(body.root.operands)
        if (step := _step(following, slot)) is not None
    }
    for trip in range(times):
        copies = {body.parameters[0]: build.op("tuple", *values)}
        for op in body.post_order():
            if op.opcode == "get-tuple-element":
                copies[op] = build.element(copies[op.operands[0]], op.attributes["index"])
            elif op not in copies:
                copies[op] = computation.add(op.clone(copies[operand] for operand in op.operands))
        values = [counts[slot][trip] if slot in counts else copies[x] for slot, x in enumerate(body.root.operands)]
    result = build.op("tuple", *values)
    for op in [op for op in computation.instructions if op not in known and op is not result]:
        computation.remove_if_dead(op)
    return result


def _step(following: Instruction, slot: int) -> int | None:
    """The constant that a kernel of its own adds to an integer of the state."""
    if following.opcode != "fusion" or following.dims or not following.dtype.is_integer or len(following.operands) != 1:
        return None
    (old,), added = following.operands, following.attributes["calls"].root
    if slot_read_by(old) != slot or added.opcode != "add" or added.operands[0].opcode != "parameter":
        return None
    step = splat_value(added.operands[1])
    return None if step is None else int(step)


def _count(build: Builder, counter: Instruction, step: int, times: int) -> list[Instruction]:
    """The counter's next values, all from one kernel."""
    body = Computation("fused_add")
    inner, values = Builder(body), [body.add_parameter(counter.shape)]
    increment = inner.constant(step, counter.dtype)
    for _ in range(times):
        values.append(inner.op("add", values[-1], increment))
    body.root = inner.op("tuple", *values[1:])
    fusion = build.op("fusion", counter, shape=body.root.shape, kind="kLoop", calls=body)
    fusion.name = "count_fusion"
    return [build.element(fusion, number) for number in range(times)]
