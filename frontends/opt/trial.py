"""Runs a module on a back end, and holds its results against a reference."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

from hlo.backends.compile import compile_in_place
from hlo.backends.diagnostics import describe_fault, is_our_fault
from hlo.backends.runtime.executable import Executable
from hlo.backends.runtime.launcher import has_gpu
from hlo.comparison import Mismatch, default_tolerance, find_mismatch
from hlo.errors import UnsupportedError
from hlo.evaluate import Array
from hlo.frontends.opt.job import Job
from hlo.frontends.opt.precision import Errors, errors_against_wider_run
from hlo.passes.fuel import Fuel
from hlo.text.parser import parse

INTERRUPTED = 130  # the exit status


class Failure(NamedTuple):
    kind: str  # equal for two failures that are likely to have one cause
    message: str


class Trial:
    """One module with its inputs. The reference is the module as it was read, with no optimisation."""

    def __init__(self, job: Job, inputs: Sequence[Array]) -> None:
        self.job = job
        self.inputs = inputs
        self.backend = job.runs_on()
        self.reference: str = job.flags.compare or "interpreter"
        self.errors: Errors | None = None  # from the last call of `mismatch`

    @cached_property
    def tolerance(self) -> float:
        if self.job.flags.tolerance is not None:
            return float(self.job.flags.tolerance)
        xla_on_gpu = "xla" in (self.backend, self.reference) and has_gpu()
        return default_tolerance(self.job.module, uses_tf32=self.backend.startswith("triton") or xla_on_gpu)

    @cached_property
    def expected(self) -> list[Array]:
        return _run(compile_in_place(self.job.module.clone(), self.reference, optimize=False), self.inputs)

    def results(self, fuel: Fuel | None = None) -> list[Array]:
        return _run(self.job.compile(self.backend, fuel), self.inputs)

    def mismatch(self, results: Sequence[Array]) -> Mismatch | None:
        """Unless a tolerance was given, it is none if wider floats show that the reference is the one to be off."""
        found, self.errors = find_mismatch(results, self.expected, self.tolerance), None
        if found and self.job.flags.tolerance is None:
            self.errors = errors_against_wider_run(self.job.module, self.inputs, results, self.expected, self.tolerance)
        return None if self.errors and self.errors.excused else found

    def failure(self, fuel: Fuel | None = None) -> Failure | None:
        """A wrong result, or a fault of the compiler. Any other error is raised."""
        try:
            results = self.results(fuel)
        except Exception as error:
            if not is_our_fault(error):
                raise
            raised_in = traceback.extract_tb(error.__traceback__)[-1].name
            return Failure(f"{type(error).__name__} in {raised_in}", describe_fault(error))
        mismatch = self.mismatch(results)
        return None if mismatch is None else Failure("mismatch", str(mismatch))


def _run(executable: Executable, inputs: Sequence[Array]) -> list[Array]:
    """Native code does not return for Ctrl-C, so it runs on another thread, and the process leaves without it."""
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_run_to_the_end, executable, inputs).result()
        except KeyboardInterrupt:
            for child in multiprocessing.active_children():
                child.kill()
            os._exit(INTERRUPTED)


def _run_to_the_end(executable: Executable, inputs: Sequence[Array]) -> list[Array]:
    if executable.backend != "xla":
        return executable(*inputs)
    # XLA aborts on some valid modules, so it gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_run_on_xla, executable.text, inputs).result()
        except BrokenExecutor:
            raise UnsupportedError("XLA crashed on this module; the interpreter can take its place") from None


def _run_on_xla(text: str, inputs: Sequence[Array]) -> list[Array]:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The parent may be using the GPU too.
    return compile_in_place(parse(text), "xla", optimize=False)(*inputs)
