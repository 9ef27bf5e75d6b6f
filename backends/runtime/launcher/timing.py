"""How long a program and each of its kernels take on the device.

Kernels are timed where they run, loops included: a copy of the program has a tiny kernel after each launch that reads
the device's clock and adds the time since the last reading to that launch's total.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlo.backends.runtime.launcher.library import Platform
from hlo.backends.runtime.launcher.loaded import LoadedProgram
from hlo.backends.runtime.program import (
    Argument,
    CCode,
    Code,
    Conditional,
    Launch,
    Place,
    Program,
    Step,
    TritonCode,
    While,
)

Load = Callable[[Program], LoadedProgram]

RECORD_WORDS = 2  # nanoseconds and calls
RECORD_BYTES = 8 * RECORD_WORDS
_LOOP_SECONDS = 0.02
_LOOPS = 5
_STAMPED_RUNS = 5

_STAMP_ARGUMENTS = (Argument("s64", written=True), Argument("s64", written=True))
_TRITON_SOURCE = """\
import triton
import triton.language as tl


@triton.jit
def stamp(clock, record):
    now = tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, is_pure=False, pack=1)
    total = tl.load(record) + now - tl.load(clock)
    calls = tl.load(record + 1) + 1
    tl.debug_barrier()
    tl.store(record, total)
    tl.store(record + 1, calls)
    tl.store(clock, now)
"""
_C_SOURCE = """\
#define _POSIX_C_SOURCE 200809L
#include <stdint.h>
#include <time.h>

void stamp(void *const *arguments, int64_t begin, int64_t end) {
  int64_t *clock = arguments[0], *record = arguments[1];
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
  record[0] += now - *clock;
  record[1] += 1;
  *clock = now;
}
"""
TRITON_STAMP = TritonCode("stamp", _TRITON_SOURCE, _STAMP_ARGUMENTS, 1, num_warps=1)
_STAMPS: dict[Platform, Code] = {
    "cuda": TRITON_STAMP,
    "cpu": CCode("stamp", _C_SOURCE, _STAMP_ARGUMENTS, 1),
}


class KernelTime(NamedTuple):
    instruction: str
    name: str
    seconds: float  # of all its calls in one run
    calls: int


@dataclass(frozen=True)
class Profile:
    seconds: float  # of one run. Kernels overlap there and are timed alone, so theirs may add up to more
    kernels: tuple[KernelTime, ...]  # in the order of `launches(program.steps)`


def profile(program: Program, arrays: Sequence[NDArray[Any]], load: Load) -> Profile:
    loaded = load(program)
    return Profile(time_program(loaded, arrays), time_kernels(program, arrays, loaded.platform, load))


def time_program(loaded: LoadedProgram, arrays: Sequence[NDArray[Any]]) -> float:
    """The median of a few loops of back-to-back runs; or of single runs, if each would change the next one's input."""
    with loaded.session(arrays) as session:

        def seconds_each(runs: int) -> float:
            session.reset()
            session.wait()
            start = time.perf_counter()
            for _ in range(runs):
                session.launch()
            session.wait()
            return (time.perf_counter() - start) / runs

        seconds_each(1)  # loads the kernels
        runs = 1 if loaded.program.aliases else max(1, round(_LOOP_SECONDS / seconds_each(1)))
        return statistics.median(seconds_each(runs) for _ in range(_LOOPS))


def time_kernels(
    program: Program, arrays: Sequence[NDArray[Any]], platform: Platform, load: Load
) -> tuple[KernelTime, ...]:
    stamper = _Stamper(program, platform)
    stamped = stamper.program()
    records = np.zeros(stamped.result_bytes[-1], np.uint8)
    totals = []
    with load(stamped).session([*arrays, records]) as session:
        for _ in range(_STAMPED_RUNS):
            session.reset()
            session.launch()
            totals.append(session.result(len(program.result_bytes)).view(np.int64).reshape(-1, RECORD_WORDS).copy())
    runs = np.stack(totals)
    nanoseconds, calls = runs[..., 0].min(axis=0), runs[0, :, 1]
    own_cost = nanoseconds[_Stamper.BASELINE] / calls[_Stamper.BASELINE]
    return tuple(
        KernelTime(launch.instruction, launch.code.name, 1e-9 * max(0.0, float(total - count * own_cost)), int(count))
        for launch, total, count in zip(stamper.timed, nanoseconds[_Stamper.FIRST :], calls[_Stamper.FIRST :])
    )


def stamp(platform: Platform, result: int, record: int) -> Launch:
    """Adds the time since the last stamp to a record in that result. Record 0 holds the clock."""
    return Launch(_STAMPS[platform], (Place("result", result), Place("result", result, RECORD_BYTES * record)), "stamp")


class _Stamper:
    """Adds the stamps, and one more donated parameter for their records."""

    UNTIMED, BASELINE, FIRST = 1, 2, 3  # BASELINE times a stamp that follows another

    def __init__(self, program: Program, platform: Platform) -> None:
        self._original = program
        self._platform = platform
        self.timed: list[Launch] = []

    def program(self) -> Program:
        original = self._original
        warm_up, baseline = [self._stamp(self.UNTIMED)] * 4, [self._stamp(self.BASELINE)] * 8
        steps = (*warm_up, *baseline, *self._steps(original.steps))
        size = RECORD_BYTES * (self.FIRST + len(self.timed))
        return dataclasses.replace(
            original,
            steps=steps,
            parameter_bytes=(*original.parameter_bytes, size),
            result_bytes=(*original.result_bytes, size),
            aliases=(*original.aliases, (len(original.parameter_bytes), len(original.result_bytes))),
        )

    def _stamp(self, record: int) -> Launch:
        return stamp(self._platform, len(self._original.result_bytes), record)

    def _steps(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        stamped: list[Step] = [self._stamp(self.UNTIMED)]
        for step in steps:
            match step:
                case Launch():
                    stamped += [step, self._stamp(self.FIRST + len(self.timed))]
                    self.timed.append(step)
                    continue
                case While():
                    step = dataclasses.replace(step, condition=self._steps(step.condition), body=self._steps(step.body))
                case Conditional():
                    step = dataclasses.replace(step, branches=tuple(map(self._steps, step.branches)))
            stamped += [step, self._stamp(self.UNTIMED)]
        return tuple(stamped)
