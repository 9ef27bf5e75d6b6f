"""Runs each workload in a process of its own, so that one failure loses one row and memory is given back."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from filelock import FileLock

from bench import suite
from bench.trial import Plan, Row, Trial


def run(names: Sequence[str], plan: Plan, jobs: int, patience: float) -> Iterator[Row]:
    """Prepare `jobs` workloads at once, then measure each while the others wait. A step may take `patience` seconds.

    None ends before all are measured: for a while after a process has gone, the driver slows the others' calls.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    lock = FileLock(os.environ.get("HLO_BENCH_LOCK") or Path(tempfile.gettempdir(), f"hlo-bench-{os.getuid()}.lock"))
    for first in range(0, len(names), jobs):
        workers = [_Worker(name, plan) for name in names[first : first + jobs]]
        try:
            deadline = time.monotonic() + patience
            failures = [worker.prepared(deadline) for worker in workers]
            for worker, failure in zip(workers, failures):
                with lock:
                    row = failure or worker.measure(patience)
                yield row
        finally:
            for worker in workers:
                worker.stop()


class _Worker:
    def __init__(self, name: str, plan: Plan) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = name
        self._pipe, theirs = context.Pipe()
        self._cache = tempfile.TemporaryDirectory(prefix="hlo-bench-", ignore_cleanup_errors=True)
        cache = self._cache.name if name in suite.FIRST_CALLS and not plan.warm else None
        self._process = context.Process(target=_work, args=(name, plan, cache, theirs))
        self._process.start()
        theirs.close()

    def prepared(self, deadline: float) -> Row | None:
        """A row only if it failed."""
        if self._pipe.poll(max(deadline - time.monotonic(), 0)):
            return self._receive()
        self.stop()
        return Row(self._name, failure="it was still compiling when --patience ran out")

    def _receive(self) -> Row | None:
        try:
            row: Row | None = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return Row(self._name, failure=f"the process died with status {self._process.exitcode}")
        return row

    def measure(self, patience: float) -> Row:
        self._pipe.send(None)
        if not self._pipe.poll(patience):
            self.stop()
            return Row(self._name, failure="it was still running when --patience ran out")
        row = self._receive()
        assert row is not None
        return row

    def stop(self) -> None:
        self._process.kill()  # an orderly exit from CUDA takes seconds
        self._process.join()
        self._cache.cleanup()


def _work(name: str, plan: Plan, cache: str | None, pipe: Connection) -> None:
    """Sends None when it is prepared and waits for its turn; then sends its row."""
    if cache:
        os.environ["HLO_CACHE_DIR"] = cache
    try:
        trial = Trial(name, plan)
        trial.prepare()
        pipe.send(None)
        pipe.recv()
        pipe.send(trial.measure())
    except Exception as error:
        print(f"{name}: {traceback.format_exc(limit=-8)}", file=sys.stderr, flush=True)
        pipe.send(Row(name, failure=f"{type(error).__name__}: {error}".splitlines()[0]))
