"""Runs a computation one instruction at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlo.custom_calls import IDENTITY_TARGETS
from hlo.errors import UnsupportedError
from hlo.evaluate import batch_norm, elementwise, factorizations, linear, movement, reductions, sorting
from hlo.evaluate.random_bits import rng_bit_generator
from hlo.evaluate.values import Array, Call, Value, flatten, one_or_tuple
from hlo.ir import Computation, Instruction, branches, post_order


def _while(call: Call, op: Instruction, state: Value) -> Value:
    while call(op.attributes["condition"], [state]):
        state = call(op.attributes["body"], [state])
    return state


def _conditional(call: Call, op: Instruction, selector: Array, *arguments: Value) -> Value:
    number = int(not selector) if selector.dtype == bool else int(selector)
    if not 0 <= number < len(arguments):
        number = -1
    return call(branches(op)[number], [arguments[number]])


def _scan(call: Call, op: Instruction, *operands: Array) -> Value:
    (dimension,), carried = op.attributes["dimensions"], op.attributes["num_carries"]
    inputs, carries = operands[: len(operands) - carried], list(operands[len(operands) - carried :])
    shapes = op.shape.elements or (op.shape,)
    outputs = [np.empty(shape.dims, shape.dtype.numpy) for shape in shapes[: len(shapes) - carried]]
    for position in range(inputs[0].shape[dimension])[:: -1 if op.attributes.get("is_reverse") else 1]:
        index: Any = (*[slice(None)] * dimension, position, ...)
        results = flatten(call(op.attributes["to_apply"], [*(x[index] for x in inputs), *carries]))
        for output, result in zip(outputs, results):
            output[index] = result
        carries = results[len(outputs) :]
    return one_or_tuple([*outputs, *carries])


def _custom_call(op: Instruction, *operands: Array) -> Value:
    if op.attributes["custom_call_target"] in IDENTITY_TARGETS:
        return one_or_tuple(operands)
    return factorizations.evaluate_call(op, *operands)


_RULES: dict[str, Callable[..., Value]] = {
    **elementwise.RULES,
    **movement.RULES,
    **linear.RULES,
    **batch_norm.RULES,
    "custom-call": _custom_call,
    "rng-bit-generator": rng_bit_generator,
    "topk": lambda op, x: sorting.top_k(x, op.attributes["k"], largest=op.attributes.get("largest", True)),
}

_CONTROL_FLOW: dict[str, Callable[..., Value]] = {
    "call": lambda call, op, *operands: call(op.attributes["to_apply"], operands),
    "conditional": _conditional,
    "fusion": lambda call, op, *operands: call(op.attributes["calls"], operands),
    "scan": _scan,
    "while": _while,
}
_CALLING_RULES = _CONTROL_FLOW | reductions.RULES | {"sort": sorting.sort}

OPCODES = frozenset({"parameter", *_RULES, *_CALLING_RULES})


def is_defined(instruction: Instruction) -> bool:
    """Whether the instruction has a meaning here. The computations that it calls are not looked at."""
    if instruction.opcode == "custom-call":
        target = instruction.attributes["custom_call_target"]
        return target in IDENTITY_TARGETS or target in factorizations.RULES
    return instruction.opcode in OPCODES


def evaluate(computation: Computation, arguments: Sequence[Value]) -> Value:
    """The value of the computation's root. Arguments are never changed."""
    with np.errstate(all="ignore"):
        return _Evaluator().call(computation, arguments)


def evaluate_instruction(instruction: Instruction, operand_values: Sequence[Value]) -> Value:
    """The value of one instruction other than a parameter."""
    with np.errstate(all="ignore"):
        return _Evaluator().apply(instruction, operand_values)


_Step = tuple[Instruction, list[Instruction]]  # an instruction, and the values that are dead once it has run


class _Evaluator:
    """Remembers the order of each computation, which a loop needs many times."""

    def __init__(self) -> None:
        self.schedules: dict[Computation, list[_Step]] = {}

    def call(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        if computation not in self.schedules:
            self.schedules[computation] = _schedule(computation)
        values = dict(zip(computation.parameters, arguments, strict=True))
        for instruction, dead in self.schedules[computation]:
            values[instruction] = self.apply(instruction, [values[operand] for operand in instruction.operands])
            for operand in dead:
                del values[operand]
        return values[computation.root]

    def apply(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        if not is_defined(instruction):
            raise UnsupportedError(f"the interpreter cannot run {instruction.describe()}")
        if instruction.opcode in _CALLING_RULES:
            return _CALLING_RULES[instruction.opcode](self.call, instruction, *operands)
        return _RULES[instruction.opcode](instruction, *operands)


def _schedule(computation: Computation) -> list[_Step]:
    live = post_order([computation.root], lambda instruction: instruction.operands)
    steps: dict[Instruction, list[Instruction]] = {step: [] for step in live if step.opcode != "parameter"}
    last_users = {operand: step for step in steps for operand in step.operands}
    for operand, step in last_users.items():
        steps[step].append(operand)
    return list(steps.items())
