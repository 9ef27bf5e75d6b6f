"""`--reduce`: shrinks a failing module while it still fails in the same way.

A value that is cut away becomes a parameter, and its input is the value that it had. So what is left computes on the
same numbers, and a fault that depends on them survives.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlo.backends.runtime.executable import Signature
from hlo.builder import Builder
from hlo.errors import HloError
from hlo.evaluate import Array, Value, evaluate_instruction, flatten, unflatten
from hlo.frontends.opt.job import Job
from hlo.frontends.opt.trial import Failure, Trial
from hlo.frontends.random_inputs import random_inputs
from hlo.ir import Computation, Instruction, Module, branches, post_order


class Reduced(NamedTuple):
    module: Module
    failure: Failure
    inputs: Sequence[Array] | None  # None if it fails on the seeded random ones too


def reduce(trial: Trial) -> Reduced:
    failure = trial.failure()
    if failure is None:
        raise HloError(f"{trial.backend} and {trial.reference} agree, so there is nothing to reduce")
    reducer = _Reducer(trial, failure)
    steps, idle = itertools.cycle((reducer.shorten, reducer.cut, reducer.open_calls)), 0
    while idle < 3:
        step, idle = next(steps), idle + 1
        while step():
            idle = 1
    module, inputs = reducer.trial.job.module, reducer.trial.inputs
    seeded = reducer.accept(module, random_inputs(Signature.of(module).parameters, trial.job.flags.seed))
    return Reduced(module, reducer.failure, None if seeded else inputs)


class _Reducer:
    def __init__(self, trial: Trial, failure: Failure) -> None:
        self.trial = trial
        self.failure = failure
        self.values = _values(trial)

    @property
    def entry(self) -> Computation:
        return self.trial.job.module.entry

    def accept(self, module: Module, inputs: Sequence[Array]) -> bool:
        """Go on from this module if it fails as the first one did."""
        trial = type(self.trial)(Job(module, self.trial.job.flags), inputs)
        trial.tolerance = self.trial.tolerance
        try:
            failure = trial.failure()
        except HloError:  # The back end or the reference refuses this candidate.
            return False
        if failure is None or failure.kind != self.failure.kind:
            return False
        self.trial, self.failure, self.values = trial, failure, _values(trial)
        return True

    def shorten(self) -> bool:
        """Return only some of the values: the first half, the second half, and so on down to single ones."""
        root = self.entry.root
        inner = [i for i in _live([root], set()) if i is not root and i.opcode != "parameter"]
        size = len(self.entry.instructions)
        for chunk in _chunks(inner):
            members = set(chunk)
            ends = [instruction for instruction in chunk if members.isdisjoint(instruction.users)]
            if len(_live(ends, set())) + (len(ends) > 1) < size and self._try(ends, set()):
                return True
        return False

    def cut(self) -> bool:
        """Turn values into parameters, and drop what is then unused."""
        root = self.entry.root
        live = _live([root], set())
        if len(live) < len(self.entry.instructions) and self._try([root], set()):
            return True
        inner = [i for i in live if i is not root and i.opcode != "parameter"]
        return any(self._try([root], set(chunk)) for chunk in _chunks(inner))

    def open_calls(self) -> bool:
        """Put the body of a call, a fusion, a loop or a branch in its place."""
        for position, caller in enumerate(self.entry.post_order()):
            for choice in range(len(_bodies(caller))):
                module = self.trial.job.module.clone()
                copy = module.entry.post_order()[position]
                callee, arguments = _bodies(copy)[choice]
                module.entry.replace(copy, module.entry.inline(callee, arguments))
                module.is_scheduled = False
                if self.accept(module, self.trial.inputs):
                    return True
        return False

    def _try(self, roots: Sequence[Instruction], cuts: set[Instruction]) -> bool:
        original = self.trial.job.module
        builder = Builder(Computation(self.entry.name))
        copies: dict[Instruction, Instruction] = {}
        inputs: list[Array] = []
        for instruction in _live(roots, cuts):
            if instruction in cuts or instruction.opcode == "parameter":
                copies[instruction] = builder.computation.add_parameter(instruction.shape, instruction.name)
                inputs += flatten(self.values[instruction])
            else:
                copies[instruction] = builder.computation.add(
                    instruction.clone(copies[o] for o in instruction.operands)
                )
        root = copies[roots[0]] if len(roots) == 1 else builder.op("tuple", *(copies[root] for root in roots))
        builder.computation.root = root
        module = Module(original.name, builder.computation, root.shape)
        if list(roots) == [self.entry.root]:
            module.result_shape = original.result_shape
            module.aliases = tuple(
                alias._replace(parameter=copies[parameter].attributes["number"])
                for alias in original.aliases
                if (parameter := self.entry.parameters[alias.parameter]) in copies
            )
        return self.accept(module, inputs)


def _values(trial: Trial) -> dict[Instruction, Value]:
    entry, inputs = trial.job.module.entry, iter(trial.inputs)
    values = {parameter: unflatten(parameter.shape, inputs) for parameter in entry.parameters}
    for instruction in entry.post_order():
        if instruction not in values:
            values[instruction] = evaluate_instruction(instruction, [values[o] for o in instruction.operands])
    return values


def _live(roots: Sequence[Instruction], cuts: set[Instruction]) -> list[Instruction]:
    return post_order(roots, lambda instruction: () if instruction in cuts else instruction.operands)


def _bodies(caller: Instruction) -> list[tuple[Computation, Sequence[Instruction]]]:
    if caller.opcode == "conditional":
        return [(branch, [operand]) for branch, operand in zip(branches(caller), caller.operands[1:])]
    key = {"call": "to_apply", "fusion": "calls", "while": "body"}.get(caller.opcode)
    return [(caller.attributes[key], caller.operands)] if key else []


def _chunks(items: Sequence[Instruction]) -> Iterator[Sequence[Instruction]]:
    """The whole, then its halves, then its quarters, down to single items."""
    size = len(items)
    while size:
        yield from (items[start : start + size] for start in range(0, len(items), size))
        size = (size + 1) // 2 if size > 1 else 0
