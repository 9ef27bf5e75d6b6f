"""How many times a counted loop runs."""

import re

from hlo.attributes import Verbatim
from hlo.ir import Computation, Instruction, Module
from hlo.kernel.loops.state import Induction
from hlo.passes.options import Options
from hlo.passes.simplify.match import splat_value
from hlo.passes.simplify.ranges import dtype_range
from hlo.passes.simplify.rules.conditions import MIRRORED


def induction_variable(loop: Instruction) -> Induction | None:
    """The counter of a loop that is not yet fused, if its start, step and limit are constant and it never wraps."""
    test = loop.attributes["condition"].root
    if test.opcode != "compare" or not test.operands[0].dtype.is_integer:
        return None
    left, right = test.operands
    direction = test.attributes["direction"]
    return _count(loop, left, direction, right) or _count(loop, right, MIRRORED[direction], left)


def _count(loop: Instruction, counter: Instruction, direction: str, bound: Instruction) -> Induction | None:
    body: Computation = loop.attributes["body"]
    slot = slot_read_by(counter)
    if slot is None or loop.operands[0].opcode != "tuple" or body.root.opcode != "tuple":
        return None
    start, limit = splat_value(loop.operands[0].operands[slot]), _constant(loop, bound)
    step = step_of(loop, body.root.operands[slot], slot)
    if start is None or limit is None or not step:
        return None
    trips = _trips(int(start), direction, limit, step)
    low, high = dtype_range(counter.dtype)
    if trips is None or not low <= start + trips * step <= high:
        return None
    return Induction(slot, int(start), step, trips)


def slot_read_by(x: Instruction) -> int | None:
    """The element of the state that an instruction of a body or a condition is, if it is one."""
    is_state = x.opcode == "get-tuple-element" and x.operands[0].opcode == "parameter"
    return x.attributes["index"] if is_state else None


def _constant(loop: Instruction, x: Instruction) -> int | None:
    """The value of a constant in the loop, or of one that the state hands round unchanged."""
    slot = slot_read_by(x)
    if slot is not None and slot_read_by(loop.attributes["body"].root.operands[slot]) == slot:
        x = loop.operands[0].operands[slot]
    value = splat_value(x)
    return None if value is None else int(value)


def step_of(loop: Instruction, update: Instruction, slot: int) -> int | None:
    """The constant that `update` adds to a slot of the loop's state, if that is all that it does."""
    if update.opcode not in ("add", "subtract"):
        return None
    left, right = update.operands
    if update.opcode == "add" and slot_read_by(right) == slot:
        left, right = right, left
    step = _constant(loop, right) if slot_read_by(left) == slot else None
    return step if step is None or update.opcode == "add" else -step


def _trips(start: int, direction: str, limit: int, step: int) -> int | None:
    if direction in ("GT", "GE"):
        return _trips(-start, MIRRORED[direction], -limit, -step)
    if direction == "EQ":
        return int(start == limit)
    if direction == "NE":
        trips, missed = divmod(limit - start, step)
        return None if missed or trips < 0 else trips
    distance = limit - start + (direction == "LE")
    if distance <= 0:
        return 0
    return -(-distance // step) if step > 0 else None


_ANNOTATION = re.compile(r'\{"known_trip_count":\{"n":"(\d+)"\}\}')  # as XLA writes it


def trip_count(loop: Instruction) -> int | None:
    """How many times the body runs, if that is known. After fusion it is known only from the loop's annotation."""
    config = loop.attributes.get("backend_config")
    if config is not None and (match := _ANNOTATION.fullmatch(config.text)):
        return int(match[1])
    return _derived_trip_count(loop)


def _derived_trip_count(loop: Instruction) -> int | None:
    if splat_value(loop.attributes["condition"].root) == 0:
        return 0
    induction = induction_variable(loop)
    return None if induction is None else induction.trips


def set_trip_count(loop: Instruction, trips: int) -> None:
    loop.attributes["backend_config"] = Verbatim(f'{{"known_trip_count":{{"n":"{trips}"}}}}')


def annotate_trip_counts(module: Module, options: Options) -> bool:
    """Ensures that a loop has `known_trip_count` exactly if we can derive it. The input's own are not trusted."""
    changed = False
    for computation in module.computations():
        for loop in computation.instructions:
            if loop.opcode == "while":
                before = loop.attributes.pop("backend_config", None)
                if (trips := _derived_trip_count(loop)) is not None:
                    set_trip_count(loop, trips)
                changed |= before != loop.attributes.get("backend_config")
    return changed
