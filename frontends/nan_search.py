"""Finds the op that made a NaN in a module's result.

The module is run one op at a time. Beside each array goes an array of origins, which says for each NaN which op
made it. So a NaN that a `where` drops is never blamed, and neither is an infinity that does no harm.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hlo.evaluate import Array, Value, evaluate_instruction, flatten, unflatten
from hlo.evaluate.values import dtype_of
from hlo.ir import Computation, Frame, Instruction, Metadata, Module, branches
from hlo.ops import ELEMENTWISE

_CLEAN = 0  # the origin of an element that is not a NaN
_WRITTEN = 1  # of a NaN in a constant. The op that first picks it, or computes with it, takes the blame.

# Ops that only move the elements of their float operands, so that they can move origins in the same way.
_MOVING = frozenset(
    {"broadcast", "concatenate", "copy", "pad", "reshape", "reverse", "select", "slice", "transpose"}
    | {"dynamic-slice", "dynamic-update-slice", "gather"}
)
# Ops that combine some of their operands' elements into each of the result's, so that a NaN reaches only a part of it.
_COMBINING = frozenset({"convolution", "dot", "reduce", "reduce-window", "scatter"})


class _Tracked(NamedTuple):
    array: Array
    origins: Array | None  # None if there is no NaN


def find_nan(module: Module, arguments: Sequence[Array], upstream: str | None = None) -> str | None:
    """Where the first NaN of the results came from, or None if they hold none.

    `upstream` is what to say of a NaN in an argument, if the arguments are not the user's own.
    """
    search = _Search()
    tracked = [search.argument(number, array, upstream) for number, array in enumerate(arguments)]
    for result in _leaves(search.call(module.entry, tracked, ())):
        if result.origins is not None:
            return search.causes[_first(result.origins)]
    return None


def _is_inexact(array: Array) -> bool:
    return dtype_of(array).is_float or dtype_of(array).is_complex


def _nans(array: Array) -> Array | None:
    return mask if _is_inexact(array) and (mask := np.isnan(array)).any() else None


def _first(origins: Array) -> int:
    return int(origins[origins != _CLEAN][0])


def _leaves(value: Any) -> list[_Tracked]:
    return [value] if isinstance(value, _Tracked) else [leaf for element in value for leaf in _leaves(element)]


def _plain(value: Any) -> Value:
    return value.array if isinstance(value, _Tracked) else tuple(map(_plain, value))


class _Search:
    def __init__(self) -> None:
        self.causes = ["", "it is a constant of the program"]

    def argument(self, number: int, array: Array, upstream: str | None) -> _Tracked:
        if (nans := _nans(array)) is None:
            return _Tracked(array, None)
        self.causes.append(upstream or f"it was passed in, in input {number} ({dtype_of(array)}{list(array.shape)})")
        return _Tracked(array, np.where(nans, len(self.causes) - 1, _CLEAN))

    def call(self, computation: Computation, arguments: Sequence[Any], callers: tuple[Frame, ...]) -> Any:
        values = dict(zip(computation.parameters, arguments, strict=True))
        unread = {instruction: len(instruction.users) for instruction in computation.instructions}
        for instruction in computation.post_order():
            if instruction.opcode != "parameter":
                operands = [values[operand] for operand in instruction.operands]
                values[instruction] = self._apply(instruction, operands, (*instruction.metadata.frames, *callers))
            for operand in dict.fromkeys(instruction.operands):
                unread[operand] -= 1
                if not unread[operand] and operand is not computation.root:
                    del values[operand]
        return values[computation.root]

    def _apply(self, instruction: Instruction, operands: list[Any], frames: tuple[Frame, ...]) -> Any:
        attributes = instruction.attributes
        match instruction.opcode:
            case "tuple":
                return tuple(operands)
            case "get-tuple-element":
                return operands[0][attributes["index"]]
            case "opt-barrier":
                return operands[0]
            case "call":
                return self.call(attributes["to_apply"], operands, frames)
            case "while":
                state = operands[0]
                while self.call(attributes["condition"], [state], frames).array:
                    state = self.call(attributes["body"], [state], frames)
                return state
            case "conditional":
                selector, choices = operands[0].array, branches(instruction)
                number = int(not selector) if selector.dtype == bool else int(selector)
                number = number if 0 <= number < len(choices) else len(choices) - 1
                return self.call(choices[number], [operands[1 + number]], frames)
        arrays = flatten(evaluate_instruction(instruction, list(map(_plain, operands))))
        inputs = _leaves(operands)
        tracked = (_Tracked(array, self._origins(instruction, array, inputs, frames)) for array in arrays)
        return unflatten(instruction.shape, tracked)  # type: ignore[arg-type]

    def _origins(
        self, instruction: Instruction, result: Array, inputs: list[_Tracked], frames: tuple[Frame, ...]
    ) -> Array | None:
        if (nans := _nans(result)) is None:
            return None
        if instruction.opcode == "constant":
            return np.where(nans, _WRITTEN, _CLEAN)
        origins = np.where(nans, _inherited(instruction, inputs), _CLEAN)
        if instruction.opcode in _MOVING and instruction.opcode != "select":
            return origins
        own = nans & (origins <= _WRITTEN)
        if own.any():
            self.causes.append(_describe(instruction, inputs, tuple(np.argwhere(own)[0]), frames))
            origins = np.where(own, len(self.causes) - 1, origins)
        return origins


def _inherited(instruction: Instruction, inputs: list[_Tracked]) -> Any:
    """For each element of the result, the origin of a NaN that it is made from."""
    if instruction.opcode in _MOVING:
        return evaluate_instruction(instruction, list(map(_to_move, inputs)))
    tainted = [x.origins for x in inputs if x.origins is not None]
    if not tainted:
        return _CLEAN
    if instruction.opcode in _COMBINING and not instruction.shape.is_tuple:
        return _combined(instruction, inputs, tainted)
    if instruction.opcode not in ELEMENTWISE:
        return _first(tainted[0])
    inherited: Any = _CLEAN
    for origins in tainted:
        inherited = np.where(inherited <= _WRITTEN, origins, inherited)
    return inherited


def _to_move(x: _Tracked) -> Array:
    """The origins of an operand that holds values; an operand that holds indices or choices stays as it is."""
    if not _is_inexact(x.array):
        return x.array
    return np.full(x.array.shape, _CLEAN) if x.origins is None else x.origins


def _combined(instruction: Instruction, inputs: list[_Tracked], tainted: list[Array]) -> Array:
    """Runs the op on the NaNs of one origin at a time, to see where they land. What is a NaN with none is its own."""
    inherited = np.full(instruction.dims, _first(tainted[0]))
    present = {int(origin) for origins in tainted for origin in np.unique(origins)}
    for origin in sorted(present | {_CLEAN}, reverse=True):
        (result,) = flatten(evaluate_instruction(instruction, [_keeping(origin, x) for x in inputs]))
        inherited[np.isnan(result)] = origin
    return inherited


def _keeping(origin: int, x: _Tracked) -> Array:
    """The array, with a one in place of each NaN of another origin."""
    if x.origins is None:
        return x.array
    return np.where(np.isin(x.origins, (_CLEAN, origin)), x.array, np.ones((), x.array.dtype))


def _describe(
    instruction: Instruction, inputs: list[_Tracked], index: tuple[int, ...], frames: tuple[Frame, ...]
) -> str:
    text = f"it arose in {instruction.opcode}"
    if instruction.opcode in ELEMENTWISE:
        text += f"({', '.join(str(x.array[index] if x.array.ndim else x.array) for x in inputs)})"
    if index:
        text += f", at index {list(map(int, index))} of {instruction.shape.dtype}{list(instruction.dims)}"
    if source := Metadata(frames=frames).source:
        text += f", from {source.file}:{source.line} in {source.function}"
    return text + (f" ({instruction.metadata.op_name})" if instruction.metadata.op_name else "")
