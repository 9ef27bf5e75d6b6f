"""Runs each workload in a process of its own, so that one failure loses one row and memory is given back.

Several compile at once. While one is measured the others are suspended, and their clocks with them.
"""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar
from unittest import mock

import psutil
from filelock import FileLock

Row = TypeVar("Row", covariant=True)

_CACHES = ("HLO_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_SETTLING_SECONDS = 3  # for a while after a process has gone, the GPU's driver slows the others' calls
_SPAWN = multiprocessing.get_context("spawn")


class Trial(Protocol[Row]):
    def prepare(self) -> None: ...

    def measure(self) -> Row: ...


@dataclass(frozen=True)
class Job(Generic[Row]):
    name: str
    trial: Callable[[], Trial[Row]]
    failed: Callable[..., Row]  # given the name, and the reason as `failure`
    is_cold: bool  # whether it starts from empty caches


def lock(purpose: str) -> FileLock:
    """Shared by all of this user's runs of the bench."""
    stem = os.environ.get("HLO_BENCH_LOCK") or Path(tempfile.gettempdir(), f"hlo-bench-{os.getuid()}.lock")
    return FileLock(f"{stem}.{purpose}")


def run(jobs: Iterable[Job[Row]], at_once: int, patience: float) -> Iterator[Row]:
    """The rows, in the order in which they are ready. Preparing and measuring may each take `patience` seconds."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    queue, workers = deque(jobs), list[_Worker[Row]]()
    suspended_seconds = _SPAWN.RawValue("d")
    try:
        while queue or workers:
            while queue and len(workers) < at_once:
                workers.append(_Worker(queue.popleft(), suspended_seconds, patience))
            time.sleep(_SETTLING_SECONDS if at_once > 1 else 0)
            wait([worker.pipe for worker in workers], min(worker.seconds_left() for worker in workers))
            ready = [worker for worker in workers if worker.pipe.poll() or not worker.seconds_left()]
            for worker in ready:
                row = worker.failure()
                if row is None:
                    with lock("timing"), _alone(worker.family(), suspended_seconds):
                        row = worker.measure()
                yield row
            for worker in ready:
                workers.remove(worker)
                worker.stop()
    finally:
        for worker in workers:
            worker.stop()


def _signal(processes: Iterable[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)


@contextmanager
def _alone(family: list[psutil.Process], suspended_seconds: Any) -> Iterator[None]:
    others = set(psutil.Process().children(recursive=True)).difference(family)
    start = time.perf_counter()
    try:
        _signal(others, psutil.Process.suspend)
        yield
    finally:
        suspended_seconds.value += time.perf_counter() - start
        _signal(others, psutil.Process.resume)


class _Worker(Generic[Row]):
    def __init__(self, job: Job[Row], suspended_seconds: Any, patience: float) -> None:
        self._job, self._suspended_seconds, self._patience = job, suspended_seconds, patience
        self._deadline = self._now() + patience
        self.pipe, theirs = _SPAWN.Pipe()
        self._cache = tempfile.TemporaryDirectory(prefix="hlo-bench-", ignore_cleanup_errors=True)
        self._process = _SPAWN.Process(target=_work, args=(job, self._cache.name, suspended_seconds, theirs))
        self._process.start()
        theirs.close()

    def _now(self) -> float:
        return float(time.perf_counter() - self._suspended_seconds.value)

    def seconds_left(self) -> float:
        return max(self._deadline - self._now(), 0)

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)]
        return []

    def failure(self) -> Row | None:
        """None if it is prepared."""
        return self._receive(0, "compiling")

    def measure(self) -> Row:
        with suppress(ConnectionError):
            self.pipe.send(None)
        row = self._receive(self._patience, "running")
        assert row is not None
        return row

    def _receive(self, seconds: float, doing: str) -> Row | None:
        if not self.pipe.poll(seconds):
            self.stop()
            return self._job.failed(self._job.name, failure=f"it was still {doing} when --patience ran out")
        try:
            row: Row | None = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return self._job.failed(self._job.name, failure=f"the process died with status {self._process.exitcode}")
        return row

    def stop(self) -> None:
        if self._process.is_alive():
            _signal(self.family(), psutil.Process.kill)  # an orderly exit from CUDA takes seconds
        self._process.join()
        self._cache.cleanup()


def _work(job: Job[Any], cache: str, suspended_seconds: Any, pipe: Connection) -> None:
    """Sends None when it is prepared and waits for its turn; then sends its row, and waits to be stopped."""
    if job.is_cold:
        os.environ.update(dict.fromkeys(_CACHES, cache))
    clock = time.perf_counter
    try:
        with mock.patch("time.perf_counter", lambda: clock() - suspended_seconds.value):
            trial = job.trial()
            trial.prepare()
        pipe.send(None)
        pipe.recv()
        pipe.send(trial.measure())
    except Exception as error:
        print(f"{job.name}: {traceback.format_exc(limit=-8)}", file=sys.stderr, flush=True)
        pipe.send(job.failed(job.name, failure=f"{type(error).__name__}: {error}".splitlines()[0]))
    with suppress(EOFError):
        pipe.recv()
