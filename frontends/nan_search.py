"""Finds the op that made a NaN in a module's result, and the infinity that led to it.

The module is run one op at a time. Beside each array go two arrays of origins, which say for each NaN and for each
infinity which op made it. So a NaN that a `where` drops is never blamed, and neither is an infinity that does no harm.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hlo.evaluate import Array, Value, evaluate_instruction, flatten, unflatten
from hlo.evaluate.values import dtype_of
from hlo.ir import Computation, Frame, Instruction, Metadata, Module, branches
from hlo.ops import ELEMENTWISE

_CLEAN = 0  # the origin of an ordinary element
_WRITTEN = 1  # of one in a constant. The op that first picks it, or computes with it, takes the blame.
_MOST_CALLERS = 8

# Ops that only move the elements of their float operands, so that they can move origins in the same way.
_MOVING = frozenset(
    {"broadcast", "concatenate", "copy", "pad", "reshape", "reverse", "select", "slice", "transpose"}
    | {"dynamic-slice", "dynamic-update-slice", "gather"}
)
# Ops that combine some of their operands' elements into each of the result's, so that a NaN reaches only a part of it.
_COMBINING = frozenset({"convolution", "dot", "reduce", "reduce-window", "scatter"})
_SPECIAL = (np.isnan, np.isinf)


class _Tracked(NamedTuple):
    array: Array
    origins: dict[np.ufunc, Array]  # by the test for each kind of special value that it holds


class _Place(NamedTuple):
    frames: tuple[Frame, ...] = ()  # innermost first
    trips: tuple[str, ...] = ()  # of the loops around it, innermost first


def find_nan(module: Module, arguments: Sequence[Array], upstream: str | None = None) -> str | None:
    """Where the first NaN of the results came from, or None if they hold none.

    `upstream` is what to say of a NaN in an argument, if the arguments are not the user's own.
    """
    search = _Search()
    names = [parameter.metadata.op_name or f"input {n}" for n, parameter in enumerate(module.entry.parameters)]
    tracked = [search.argument(name, array, upstream) for name, array in zip(names, arguments, strict=True)]
    for result in _leaves(search.call(module.entry, tracked, _Place())):
        if np.isnan in result.origins:
            return search.causes[_first(result.origins[np.isnan])]
    return None


def _is_inexact(array: Array) -> bool:
    return dtype_of(array).is_float or dtype_of(array).is_complex


def _special(array: Array) -> dict[np.ufunc, Array]:
    """A mask for each kind of special value that the array holds."""
    return {kind: mask for kind in _SPECIAL if _is_inexact(array) and (mask := kind(array)).any()}


def _first(origins: Array) -> int:
    return int(origins[origins != _CLEAN][0])


def _leaves(value: Any) -> list[_Tracked]:
    return [value] if isinstance(value, _Tracked) else [leaf for element in value for leaf in _leaves(element)]


def _plain(value: Any) -> Value:
    return value.array if isinstance(value, _Tracked) else tuple(map(_plain, value))


class _Search:
    def __init__(self) -> None:
        self.causes = ["", "it is a constant of the program"]

    def argument(self, name: str, array: Array, upstream: str | None) -> _Tracked:
        self.causes.append(upstream or f"it was passed in, in {name} ({dtype_of(array)}{list(array.shape)})")
        masks = _special(array)
        return _Tracked(array, {kind: np.where(mask, len(self.causes) - 1, _CLEAN) for kind, mask in masks.items()})

    def call(self, computation: Computation, arguments: Sequence[Any], caller: _Place) -> Any:
        values = dict(zip(computation.parameters, arguments, strict=True))
        unread = {instruction: len(instruction.users) for instruction in computation.instructions}
        for instruction in computation.post_order():
            if instruction.opcode != "parameter":
                operands = [values[operand] for operand in instruction.operands]
                place = _Place((*instruction.metadata.frames, *caller.frames), caller.trips)
                values[instruction] = self._apply(instruction, operands, place)
            for operand in dict.fromkeys(instruction.operands):
                unread[operand] -= 1
                if not unread[operand] and operand is not computation.root:
                    del values[operand]
        return values[computation.root]

    def _apply(self, instruction: Instruction, operands: list[Any], place: _Place) -> Any:
        attributes = instruction.attributes
        match instruction.opcode:
            case "tuple":
                return tuple(operands)
            case "get-tuple-element":
                return operands[0][attributes["index"]]
            case "opt-barrier":
                return operands[0]
            case "call":
                return self.call(attributes["to_apply"], operands, place)
            case "while":
                return self._loop(instruction, operands[0], place)
            case "conditional":
                selector, choices = operands[0].array, branches(instruction)
                number = int(not selector) if selector.dtype == bool else int(selector)
                number = number if 0 <= number < len(choices) else len(choices) - 1
                return self.call(choices[number], [operands[1 + number]], place)
        arrays = flatten(evaluate_instruction(instruction, list(map(_plain, operands))))
        inputs = _leaves(operands)
        tracked = (
            _Tracked(x, {kind: self._origins(instruction, kind, at, inputs, place) for kind, at in _special(x).items()})
            for x in arrays
        )
        return unflatten(instruction.shape, tracked)  # type: ignore[arg-type]

    def _loop(self, loop: Instruction, state: Any, place: _Place) -> Any:
        source, trip = Metadata(frames=place.frames).source, 0
        name = f"the loop at {source.file}:{source.line}" if source else f"the loop %{loop.name}"
        while self.call(loop.attributes["condition"], [state], place).array:
            trips = (f"trip {trip} (from 0) of {name}", *place.trips)
            state, trip = self.call(loop.attributes["body"], [state], place._replace(trips=trips)), trip + 1
        return state

    def _origins(self, op: Instruction, kind: np.ufunc, mask: Array, inputs: list[_Tracked], place: _Place) -> Array:
        if op.opcode == "constant":
            return np.where(mask, _WRITTEN, _CLEAN)
        origins = np.where(mask, _inherited(op, kind, inputs), _CLEAN)
        if op.opcode in _MOVING and op.opcode != "select":
            return origins
        own = mask & (origins <= _WRITTEN)
        if own.any():
            index = tuple(np.argwhere(own)[0])
            cause = _describe(op, inputs, index, place)
            if kind is np.isnan and (infinity := _infinity_behind(op, inputs, index)):
                cause += f". It needed an infinity: {self.causes[infinity]}"
            self.causes.append(cause)
            origins = np.where(own, len(self.causes) - 1, origins)
        return origins


def _inherited(instruction: Instruction, kind: np.ufunc, inputs: list[_Tracked]) -> Any:
    """For each element of the result, the origin of a special value of this kind that it is made from."""
    if instruction.opcode in _MOVING:
        return evaluate_instruction(instruction, [_to_move(x, kind) for x in inputs])
    tainted = [x.origins[kind] for x in inputs if kind in x.origins]
    if not tainted:
        return _CLEAN
    if instruction.opcode in _COMBINING and not instruction.shape.is_tuple:
        return _combined(instruction, kind, inputs, tainted)
    if instruction.opcode not in ELEMENTWISE:
        return _first(tainted[0])
    inherited: Any = _CLEAN
    for origins in tainted:
        inherited = np.where(inherited <= _WRITTEN, origins, inherited)
    return inherited


def _to_move(x: _Tracked, kind: np.ufunc) -> Array:
    """The origins of an operand that holds values; an operand that holds indices or choices stays as it is."""
    if not _is_inexact(x.array):
        return x.array
    return x.origins[kind] if kind in x.origins else np.full(x.array.shape, _CLEAN)


def _combined(instruction: Instruction, kind: np.ufunc, inputs: list[_Tracked], tainted: list[Array]) -> Array:
    """Runs the op on the special values of one origin at a time, to see where they land. What needs none is its own."""
    inherited = np.full(instruction.dims, _first(tainted[0]))
    present = _present(tainted)
    for origin in sorted(present | {_CLEAN}, reverse=True):
        inherited[kind(_without(instruction, kind, present - {origin}, inputs))] = origin
    return inherited


def _present(tainted: Sequence[Array]) -> set[int]:
    return {int(origin) for origins in tainted for origin in np.unique(origins)} - {_CLEAN}


def _without(instruction: Instruction, kind: np.ufunc, dropped: set[int], inputs: list[_Tracked]) -> Array:
    """The op's first result, with a one in place of each special value from those origins."""
    operands = [
        np.where(np.isin(origins[kind], [*dropped]), np.ones((), array.dtype), array) if kind in origins else array
        for array, origins in inputs
    ]
    return flatten(evaluate_instruction(instruction, operands))[0]


def _infinity_behind(instruction: Instruction, inputs: list[_Tracked], index: tuple[int, ...]) -> int | None:
    """The origin of the earliest infinity without which the NaN at this index would not arise."""
    if instruction.shape.is_tuple or any(operand.shape.is_tuple for operand in instruction.operands):
        return None
    present = sorted(_present([x.origins[np.isinf] for x in inputs if np.isinf in x.origins]))
    return next((n for n in present if not np.isnan(_without(instruction, np.isinf, {n}, inputs)[index])), None)


def _describe(instruction: Instruction, inputs: list[_Tracked], index: tuple[int, ...], place: _Place) -> str:
    text = f"it arose in {instruction.opcode}"
    if instruction.opcode in ELEMENTWISE:
        text += f"({', '.join(str(x.array[index] if x.array.ndim else x.array) for x in inputs)})"
    if index and not instruction.shape.is_tuple:
        text += f", at index {list(map(int, index))} of {instruction.shape.dtype}{list(instruction.dims)}"
    # A called computation's frames repeat those of its call.
    stack = list(dict.fromkeys(f"{frame.file}:{frame.line} in {frame.function}" for frame in _own(place.frames)))
    text += "".join(f", {'called from' if n else 'from'} {frame}" for n, frame in enumerate(stack[:_MOST_CALLERS]))
    text += f" ({instruction.metadata.op_name})" if instruction.metadata.op_name else ""
    return text + "".join(f", on {trip}" for trip in place.trips)


def _own(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Those in the user's own code, or else the innermost."""
    return [frame for frame in frames if not frame.is_in_library] or frames[:1]
