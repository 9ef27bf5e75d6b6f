"""One program that fills a fusion's operands, runs each candidate, compares their results and times them.

Nothing but a few figures crosses between the host and the device.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlo.alignment import aligned
from hlo.backends.runtime.launcher import timing
from hlo.backends.runtime.program import Argument, Code, FusionCode, Launch, Place, Program, Ref, TritonCode
from hlo.backends.triton.loading import load
from hlo.dtypes import component
from hlo.errors import OutOfMemoryError
from hlo.indexing import ZERO
from hlo.ir import Instruction
from hlo.kernel.ir import Condition, Indirect, Kernel, Load, Store, reachable
from hlo.passes.fusion import kinds
from hlo.passes.fusion.kinds import in_place_pairs
from hlo.passes.options import Options
from hlo.shape import Shape

_BLOCK = 2048
_ROUNDS = 3  # the candidates take turns, as the clock drifts with heat
_MOST_ROUNDS = 12
_STEADY = 1.2
_COLD_BYTES = 96e6  # of copies of the parameters to go through, which is more than the L2 cache holds
_MOST_REPEATS = 12
_TOLERANCE = 1e-2  # of the norm of a result
_FIGURES = 4  # of a comparison: the squared error, the squared norm, and the counts of unlike and of shared NaNs

_SOURCE = f"""\
import triton
import triton.language as tl


@triton.jit
def block(size):
    index = tl.program_id(0).to(tl.int64) * {_BLOCK} + tl.arange(0, {_BLOCK})
    return index, index < tl.load(size)


# Floats are multiples of 1/512 within a half of zero, so that sums of products are exact in any order.
@triton.jit
def fill(size, out):
    index, inside = block(size)
    bits = (index + tl.load(size + 1)).to(tl.uint32) * 0x2C1B3C6D
    mixed = (bits ^ (bits >> 15)) * 0x297A2D39
    bits = (mixed >> 24).to(tl.int32)
    if out.dtype.element_ty.is_floating():
        values = (bits - tl.load(size + 2)).to(tl.float32) * (1 / 512)
    elif out.dtype.element_ty == tl.int1:
        values = bits & 7 != 0
    else:
        values = (mixed >> 1).to(tl.int64) % tl.load(size + 3)
    tl.store(out + index, values.to(out.dtype.element_ty), inside)


@triton.jit
def poison(size, out):
    index, inside = block(size)
    tl.store(out + index, 255, inside)


@triton.jit
def compare(size, expected, actual, figures):
    index, inside = block(size)
    a = tl.load(expected + index, inside).to(tl.float32)
    b = tl.load(actual + index, inside).to(tl.float32)
    ordinary = inside & (tl.abs(a) < 1e15) & (tl.abs(b) < 1e15)
    unlike = inside & ((a != a) != (b != b))
    tl.atomic_add(figures, tl.sum(tl.where(ordinary, (a - b) * (a - b), 0.0)), sem="relaxed")
    tl.atomic_add(figures + 1, tl.sum(tl.where(ordinary, a * a, 0.0)), sem="relaxed")
    tl.atomic_add(figures + 2, tl.sum(unlike.to(tl.float32)), sem="relaxed")
    tl.atomic_add(figures + 3, tl.sum((inside & (a != a) & (b != b)).to(tl.float32)), sem="relaxed")
"""


class Outcome(NamedTuple):
    seconds: float
    agrees: bool  # with the first candidate
    has_nans: bool = False  # in places where the first has them too


class _Array(NamedTuple):
    place: Place
    dtype: str
    size: int


def _helper(name: str, dtype: str, count: int = 1) -> TritonCode:
    arguments = {
        "fill": (Argument(dtype, written=True),),
        "poison": (Argument("u8", written=True),),
        "compare": (Argument(dtype), Argument(dtype), Argument("f32", written=True)),
    }
    return TritonCode(name, _SOURCE, (Argument("s64"), *arguments[name]), math.ceil(count / _BLOCK))


def _overlapping(code: Code) -> Code:
    """The launcher cannot see that a trial's operands were filled long before, and would not start this early."""
    return replace(code, arguments=tuple(replace(argument, early=False) for argument in code.arguments))


def _is_disturbed(rounds: NDArray[np.int64]) -> bool:
    """Whether some candidate's best time stands alone, as when other processes take turns on the device."""
    best, second = np.sort(rounds, axis=0)[:2]
    return bool((second > _STEADY * best).any())


def index_limits(fusion: Instruction, options: Options) -> dict[int, int]:
    """For each operand that holds indices, how many places they pick from. Small ones would all hit the cache."""
    lowered, limits = kinds.lowered(fusion, options), dict[int, int]()
    for node in lowered.nodes if isinstance(lowered, Kernel) else ():
        expr = node.address if isinstance(node, Load | Store) else node.expr if isinstance(node, Condition) else ZERO
        for index in (variable for variable in expr.variables if isinstance(variable, Indirect)):
            loads = (node for node in reachable([index.node]) if isinstance(node, Load) and node.dtype.is_integer)
            for number in (node.buffer.number for node in loads):
                limits[number] = max(index.high + 1, limits.get(number, 1))
    return limits


def time_each(codes: Mapping[Instruction, FusionCode], options: Options, device: int) -> dict[Instruction, float]:
    """The seconds of each fusion's code, from one program that runs them all. There are none if memory is short."""
    if not codes:
        return {}
    constants: list[int] = []
    trials = [
        Trial(fusion, [code], cold=False, limits=index_limits(fusion, options), constants=constants)
        for fusion, code in codes.items()
    ]
    steps = tuple(step for number, trial in enumerate(trials) for step in trial.timed_once(2 + number))
    size, arena_bytes = timing.RECORD_BYTES * (2 + len(trials)), max(trial.arena_bytes for trial in trials)
    program = Program(steps, (size,), (size,), ((0, 0),), arena_bytes, np.array(constants, np.int64).tobytes())
    try:
        loaded = load(program, device, checked=False)
        runs = [loaded.run([np.zeros(size, np.uint8)])[0].view(np.int64) for _ in range(2)]
    except OutOfMemoryError:
        return {}
    nanoseconds = np.min(runs, axis=0).reshape(-1, timing.RECORD_WORDS)[2:, 0]
    return {fusion: 1e-9 * float(time) for fusion, time in zip(codes, nanoseconds)}


class Trial:
    """With `cold`, each repeat reads its own copy of the operands that are parameters, as a large model would."""

    def __init__(
        self,
        fusion: Instruction,
        candidates: Sequence[FusionCode],
        cold: bool,
        signed: bool = True,
        limits: Mapping[int, int] | None = None,
        constants: list[int] | None = None,
    ) -> None:
        """`limits` are from `index_limits`. Trials that are to run in one program share their `constants`."""
        self._limits = limits or {}
        self._fusion, self._candidates, self._signed = fusion, candidates, signed
        self.arena_bytes = 0
        self._constants = [] if constants is None else constants
        self._leaves = [shape for _, shape in fusion.shape.leaves()]
        self._updated = in_place_pairs(fusion)
        varied = {operand for operand in fusion.operands if cold and operand.opcode == "parameter"}
        varied_bytes = sum(operand.shape.nbytes for operand in varied)
        moved = fusion.shape.nbytes + sum(operand.shape.nbytes for operand in fusion.operands)
        self._repeats = min(max(2, math.ceil(4 * _COLD_BYTES / moved)), _MOST_REPEATS)
        copies = min(math.ceil(_COLD_BYTES / varied_bytes), self._repeats) if varied_bytes else 1
        self._operands = [
            [self._array(operand.shape) for _ in range(copies if operand in varied else 1)]
            for operand in fusion.operands
        ]
        self._expected, self._actual = ([self._array(shape) for shape in self._leaves] for _ in range(2))
        self._scratch = self._allocate(max(candidate.scratch_bytes for candidate in candidates))

    @staticmethod
    def helpers(candidates: Iterable[FusionCode]) -> list[TritonCode]:
        """The kernels that trials of these are likely to need, so that they can be compiled alongside."""
        arguments = [
            argument for candidate in candidates for call in candidate.calls for argument in call.code.arguments
        ]
        fills_and_compares = (
            _helper("compare" if argument.written else "fill", argument.dtype) for argument in arguments
        )
        return (
            list(dict.fromkeys([timing.TRITON_STAMP, _helper("poison", "u8"), *fills_and_compares]))
            if arguments
            else []
        )

    def program(self) -> Program:
        """Its two donated parameters start as zeros, and take the timings and the comparisons."""
        steps = (*self._checks(), *self._timings())
        sizes = (
            timing.RECORD_BYTES * (2 + _ROUNDS * len(self._candidates)),
            4 * _FIGURES * len(self._leaves) * len(self._candidates),
        )
        constants = np.array(self._constants, np.int64).tobytes()
        return Program(steps, sizes, sizes, ((0, 0), (1, 1)), self.arena_bytes, constants)

    def run(self, device: int) -> list[Outcome]:
        program = self.program()
        loaded, rounds = load(program, device, checked=False), np.zeros((0, len(self._candidates)), np.int64)
        while not len(rounds) or (len(rounds) < _MOST_ROUNDS and _is_disturbed(rounds)):
            records, figures = loaded.run([np.zeros(size, np.uint8) for size in program.parameter_bytes])
            more = records.view(np.int64).reshape(-1, timing.RECORD_WORDS)[2:, 0].reshape(_ROUNDS, -1)
            rounds = np.concatenate([rounds, more])
        return [
            Outcome(1e-9 * float(total) / self._repeats, *verdict)
            for total, verdict in zip(rounds.min(axis=0), self.verdicts(figures.view(np.float32)))
        ]

    def verdicts(self, figures: NDArray[np.float32]) -> list[tuple[bool, bool]]:
        """For each candidate, whether it agrees and whether it has NaNs."""
        error, norm, unlike, nans = np.moveaxis(figures.reshape(len(self._candidates), -1, _FIGURES), -1, 0)
        agrees = (error <= _TOLERANCE**2 * norm) & (unlike == 0)
        return [(bool(agreeing.all()), bool(counts.any())) for agreeing, counts in zip(agrees, nans)]

    def timed_once(self, record: int) -> Iterator[Launch]:
        """The first candidate, once to warm the caches and once into that record."""
        yield from self._fills()
        for stamp in (1, record):
            yield from self._launches(self._candidates[0], self._actual, 0)
            yield timing.stamp("cuda", 0, stamp)

    def _fills(self) -> Iterator[Launch]:
        for seed, copies in enumerate(self._operands):
            yield from (self._call("fill", array, seed=seed) for array in copies)

    def _checks(self) -> Iterator[Launch]:
        yield from self._fills()
        for number, candidate in enumerate(self._candidates):
            results = self._actual if number else self._expected
            for leaf, (array, shape) in enumerate(zip(results, self._leaves)):
                if leaf in self._updated:
                    yield self._call("fill", array, seed=self._updated[leaf])
                else:
                    yield self._call("poison", _Array(array.place, "u8", shape.nbytes))
            yield from self._launches(candidate, results, 0)
            for leaf, (expected, actual) in enumerate(zip(self._expected, self._actual) if number else ()):
                figures = Place("result", 1, 4 * _FIGURES * (number * len(self._leaves) + leaf))
                yield self._call("compare", expected, actual.place, figures)

    def _timings(self) -> Iterator[Launch]:
        yield timing.stamp("cuda", 0, 1)
        for turn, candidate in enumerate([*self._candidates] * _ROUNDS):
            for repeat in range(self._repeats):
                yield from self._launches(candidate, self._actual, repeat)
            yield timing.stamp("cuda", 0, 2 + turn)

    def _launches(self, candidate: FusionCode, results: Sequence[_Array], repeat: int) -> Iterator[Launch]:
        def place(ref: Ref) -> Place:
            if ref.role == "scratch":
                return self._scratch.plus(ref.number)
            choices = self._operands[ref.number] if ref.role == "operand" else [results[ref.number]]
            return choices[repeat % len(choices)].place

        return (
            Launch(_overlapping(call.code), tuple(map(place, call.arguments)), self._fusion.name)
            for call in candidate.calls
        )

    def _call(self, name: str, array: _Array, *others: Place, seed: int = 0) -> Launch:
        size = Place("constants", 0, 8 * len(self._constants))
        self._constants += [array.size, seed * 1_000_003, 128 if self._signed else -1, self._limits.get(seed, 128)]
        return Launch(_helper(name, array.dtype, array.size), (size, array.place, *others), name)

    def _array(self, shape: Shape) -> _Array:
        part = component(shape.dtype)
        return _Array(self._allocate(shape.nbytes), part.name, shape.nbytes // part.itemsize)

    def _allocate(self, size: int) -> Place:
        place = Place("arena", 0, self.arena_bytes)
        self.arena_bytes += aligned(size)
        return place
