"""What runs around the parts of a function that has hosted ops: those ops, and the loops that hold them.

It is given as HLO in which a custom call to `part N` stands for that part. Its memory is an estimate: each value is
held from the op that makes it to its last reader, and a loop updates its state in place.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hlo.frontends.report.analysis import Analysis
from hlo.frontends.report.graph import bodies_of
from hlo.frontends.report.memory import Lifetime, Step, Timeline, Value, bytes_at_each_step
from hlo.frontends.report.origins import value_name
from hlo.frontends.report.units import shape_text
from hlo.ir import Computation, Frame, Instruction, Module, branches
from hlo.passes.loops.trip_count import trip_count

_PART = re.compile(r"part (\d+)")
_SHARES_ITS_OPERAND = ("bitcast", "reshape", "broadcast", "opt-barrier", "dynamic-update-slice")


@dataclass(eq=False)
class _Array:
    value: Value
    start: int
    end: int
    space: str = "arena"


class Surroundings:
    """`runs` says how often each part runs. A loop of unknown length counts once, and so does every branch."""

    def __init__(self, module: Module, parts: Sequence[Analysis]) -> None:
        self.runs: Counter[int] = Counter()
        self.timeline = Timeline()
        self._parts = parts
        self._arrays: list[_Array] = []
        self._arenas: dict[int, int] = {}  # by the step at which a part starts

        arguments = [self._make(parameter, None, "parameter") for parameter in module.entry.parameters]
        for array in self._run(module.entry, arguments, 1, (), None):
            array.space = "result" if array.space == "arena" else array.space
        self.timeline.steps = self.timeline.steps or [Step(module.entry.root, ())]
        steps = len(self.timeline.steps)
        own = [
            Lifetime(a.value, a.start, a.end if a.space == "arena" else steps - 1, a.space == "arena", a.space)
            for a in self._arrays
            if a.value.bytes and a.start < steps
        ]
        self.timeline.lifetimes += own
        temporary = bytes_at_each_step((each for each in own if each.is_temporary), steps)
        self.temp_bytes = max(live + self._arenas.get(step, 0) for step, live in enumerate(temporary))

    def _run(
        self,
        computation: Computation,
        arguments: Sequence[list[_Array]],
        runs: int,
        inside: tuple[Instruction, ...],
        caller: Frame | None,
    ) -> list[_Array]:
        """The arrays of the result, flattened."""
        values = dict(zip(computation.parameters, arguments))
        for op in computation.post_order():
            if op not in values:
                values[op] = self._apply(
                    op, [values[o] for o in op.operands], runs, inside, op.metadata.source or caller
                )
        return values[computation.root]

    def _apply(
        self,
        op: Instruction,
        operands: list[list[_Array]],
        runs: int,
        inside: tuple[Instruction, ...],
        source: Frame | None,
    ) -> list[_Array]:
        flat = [array for operand in operands for array in operand]
        match op.opcode:
            case "tuple":
                return flat
            case "get-tuple-element":
                counts = [len(list(element.leaves())) for element in op.operands[0].shape.elements]
                first = sum(counts[: op.attributes["index"]])
                return flat[first : first + counts[op.attributes["index"]]]
            case "constant":
                return self._make(op, source, "constants")
            case "call":
                return self._run(op.attributes["to_apply"], operands, runs, inside, source)
            case "while":
                return self._loop(op, flat, runs, (*inside, op), source)
            case opcode if opcode in _SHARES_ITS_OPERAND:
                return operands[0]
        results = self._make(op, source)
        if op.opcode == "conditional":
            for branch, operand in zip(branches(op), operands[1:]):
                made = len(self._arrays)
                returned = self._run(branch, [operand], runs, (*inside, op), source)
                self._arrays[made:] = [array for array in self._arrays[made:] if array not in returned]
        elif part := _PART.fullmatch(str(op.attributes.get("custom_call_target"))):
            self._call(int(part[1]), runs, inside)
        else:
            self.timeline.steps.append(Step(op, inside))
        self._keep([*flat, *results])
        return results

    def _loop(
        self, loop: Instruction, initial: list[_Array], runs: int, inside: tuple[Instruction, ...], source: Frame | None
    ) -> list[_Array]:
        state, trips = self._make(loop, source), trip_count(loop)
        runs *= 1 if trips is None else trips
        _, updated = [self._run(body, [state], runs, inside, source) for body in bodies_of(loop)]
        # What the body hands round unchanged, or updates in place, takes no more memory than it did before the loop.
        results = [
            old if new is own and old.value.bytes == own.value.bytes else own
            for old, own, new in zip(initial, state, updated)
        ]
        self._arrays = [array for array in self._arrays if array in results or array not in state]
        self._keep([*results, *updated])
        return results

    def _call(self, number: int, runs: int, inside: tuple[Instruction, ...]) -> None:
        part = self._parts[number]
        self.runs[number] += runs
        self._arenas[len(self.timeline.steps)] = part.temp_bytes
        self.timeline.append(
            [Step(step.instruction, (*inside, *step.inside)) for step in part.timeline.steps],
            [each for each in part.timeline.lifetimes if each.space in ("arena", "constants")],
        )

    def _make(self, op: Instruction, source: Frame | None, space: str = "arena") -> list[_Array]:
        start = len(self.timeline.steps) if space == "arena" else 0
        values = [Value(value_name(op), shape_text(leaf), leaf.nbytes, source) for _, leaf in op.shape.leaves()]
        if part := _PART.fullmatch(str(op.attributes.get("custom_call_target"))):
            values = self._parts[int(part[1])].results
        arrays = [_Array(value, start, start, space) for value in values]
        self._arrays += arrays
        return arrays

    def _keep(self, arrays: Sequence[_Array]) -> None:
        for array in arrays:
            array.end = max(array.end, len(self.timeline.steps) - 1)
