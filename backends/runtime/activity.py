"""What a compilation has under way: its jobs in other threads and processes, and where its time goes.

The toolchains find it through a context variable. Whatever ends a compilation early, such as an interrupt, also
cancels its jobs and kills the compilers that they started.
"""

from __future__ import annotations

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache as memoize
from typing import Any, TypeVar

T = TypeVar("T")

_log = logging.getLogger("hlo")

_MOST_WORKERS = 16
_QUIET_SECONDS, _TICK_SECONDS = 2.0, 0.25
_ALLOCATIONS_PER_COLLECTION = 200_000  # Python's 700 makes it walk the whole heap, JAX's included, again and again


@dataclass
class CompileTime:
    """Phases add up to the time that the caller waited. Kernels are built side by side, so theirs do not."""

    phases: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, float] = field(default_factory=dict)  # the longest that a kernel of each name took to build

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    def __str__(self) -> str:
        def slowest(times: dict[str, float], count: int) -> str:
            return ", ".join(f"{name} {seconds:.2f}" for name, seconds in Counter(times).most_common(count))

        kernels = f"; slowest kernels: {slowest(self.kernels, 3)}" if self.kernels else ""
        return f"{self.seconds:.2f} s: {slowest(self.phases, 8)}{kernels}"


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_WORKERS)


@memoize
def _threads() -> ThreadPoolExecutor:
    """Shared by all compilations, so that together they start no more compilers than there are cores."""
    return ThreadPoolExecutor(worker_count(), "hlo-build")


os.register_at_fork(after_in_child=_threads.cache_clear)


def kill(process: subprocess.Popen[Any]) -> None:
    """It leads a process group, which holds what it started in turn, such as an assembler."""
    if process.poll() is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


class Activity:
    def __init__(self) -> None:
        self.time = CompileTime()
        self.status = "optimising"
        self.will_run = False  # if so, kernels may as well be built as soon as they are known
        self.jobs: dict[Hashable, Future[Any]] = {}
        self.is_stopped = False
        self._lap = time.perf_counter()
        self._stops: set[Callable[[], None]] = set()

    def lap(self, phase: str) -> None:
        """Charges the time since the last lap to a phase."""
        start, self._lap = self._lap, time.perf_counter()
        self.time.phases[phase] = self.time.phases.get(phase, 0) + self._lap - start

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase within another, which is not charged for it."""
        earlier, status = time.perf_counter() - self._lap, self.status
        self._lap, self.status = time.perf_counter(), name
        try:
            yield
        finally:
            self.lap(name)
            self._lap, self.status = self._lap - earlier, status

    def built(self, kernel: str, seconds: float) -> None:
        self.time.kernels[kernel] = max(seconds, self.time.kernels.get(kernel, 0))

    def start(self, key: Hashable, job: Callable[[], T]) -> Future[T]:
        """Runs a job in another thread, once for each key. A job must not wait for another."""
        if key not in self.jobs:
            self.jobs[key] = _threads().submit(copy_context().run, job)
        return self.jobs[key]

    def wait_for_builds(self, jobs: Sequence[Future[T]]) -> list[T]:
        results: list[T] = []
        with self.phase("building kernels"):
            for job in jobs:
                self.status = f"building kernels, {len(results)} of {len(jobs)}"
                results.append(job.result())
        return results

    @contextmanager
    def stopping_with(self, stop: Callable[[], None]) -> Iterator[None]:
        """For work in another process, which the function ends. Any thread may call it."""
        self._stops.add(stop)
        try:
            if self.is_stopped:
                stop()
            yield
        except BaseException:
            stop()
            raise
        finally:
            self._stops.discard(stop)

    def stop(self) -> None:
        self.is_stopped = True
        for job in self.jobs.values():
            job.cancel()
        for stop in list(self._stops):
            stop()


_current: ContextVar[Activity | None] = ContextVar("activity", default=None)


@contextmanager
def compiling(name: str = "", *, to_run: bool = False) -> Iterator[Activity]:
    """The activity of the compilation that this code is part of, or else a new one, which is logged if it is named."""
    activity = _current.get() or Activity()
    activity.will_run |= to_run
    if activity is _current.get():
        yield activity
        return
    token = _current.set(activity)
    try:
        with _showing_progress(activity), _collecting_seldom():
            yield activity
    except BaseException:
        activity.stop()
        raise
    finally:
        _current.reset(token)
    if name:
        _log.info("compiling %s took %s", name, activity.time)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    usual = gc.get_threshold()
    is_ours = 0 < usual[0] < _ALLOCATIONS_PER_COLLECTION  # and not another thread's doing, or the user's
    if is_ours:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, *usual[1:])
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(*usual)


@contextmanager
def _showing_progress(activity: Activity) -> Iterator[None]:
    """One line on a terminal, once the wait is long enough to wonder about."""
    terminal = sys.stderr
    if not (terminal and terminal.isatty()):
        yield
        return
    start, ended = time.monotonic(), threading.Event()

    def show() -> None:
        if ended.wait(_QUIET_SECONDS):
            return
        while not ended.is_set():
            line = f"hlo-jit: {activity.status}, {time.monotonic() - start:.0f} s"
            print(f"\r\x1b[K{line}", end="", file=terminal, flush=True)
            ended.wait(_TICK_SECONDS)
        print("\r\x1b[K", end="", file=terminal, flush=True)

    ticker = threading.Thread(target=show, name="hlo-progress", daemon=True)
    ticker.start()
    try:
        yield
    finally:
        ended.set()
        ticker.join()
