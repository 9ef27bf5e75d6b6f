"""Triton source to PTX and machine code, with no GPU.

Triton compiles in worker processes. They run in parallel, a crash in one becomes an error here, and this process
need not import Triton at all.
"""

import atexit
import dataclasses
import json
import os
import queue
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache as memoize
from functools import partial
from pathlib import Path
from typing import Any

from hlo.backends.runtime import cache, native
from hlo.backends.runtime.activity import Activity, compiling, kill
from hlo.backends.runtime.activity import worker_count as worker_count
from hlo.backends.runtime.binary import Binary, TensorMapFormat
from hlo.backends.runtime.program import TritonCode
from hlo.backends.triton.toolchain import environment
from hlo.errors import InternalError

_WORKER = Path(__file__).with_name("worker.py")

# Triton's names for the types in memory.
TRITON_TYPES = {
    "pred": "i1",
    **{f"s{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    "bf16": "bf16",
    "f8e4m3fn": "fp8e4nv",
    "f8e5m2": "fp8e5",
}


def build(codes: Sequence[TritonCode], architecture: int = 90) -> list[Binary]:
    binaries = []
    for outcome in try_build(codes, architecture):
        if isinstance(outcome, InternalError):
            raise outcome
        binaries.append(outcome)
    return binaries


def try_build(codes: Sequence[TritonCode], architecture: int) -> list[Binary | InternalError]:
    """Each kernel's binary, or why it has none."""
    with compiling() as activity:
        jobs = start(codes, architecture)
        entries = activity.wait_for_builds(list(jobs.values()))
    outcomes = {code: _decode(code, entry) for code, entry in zip(jobs, entries)}
    return [outcomes[code] for code in codes]


def start(codes: Sequence[TritonCode], architecture: int) -> dict[TritonCode, Future[bytes]]:
    """Begins to build, the longest first. The compilation that this is part of can get on with other work."""
    jobs = {}
    with compiling() as activity:
        for code in sorted(dict.fromkeys(codes), key=lambda code: -len(code.source)):
            request = _request(code, architecture)
            jobs[code] = activity.start(request, partial(_entry, code.name, request, activity))
    return jobs


def warm_up(count: int) -> None:
    """Starts workers, so that they import Triton while the passes run."""
    for _ in range(min(count, worker_count()) - sum(worker.process.poll() is None for worker in list(_idle.queue))):
        _idle.put(_Worker())


def cache_entries(codes: Sequence[TritonCode], architecture: int) -> list[tuple[str, str]]:
    """The kind and name of each kernel's entry in the disk cache."""
    return [("triton", _key(_request(code, architecture))) for code in codes]


@memoize
def toolchain() -> str:
    """Everything besides a kernel's own description that decides its machine code."""
    return environment.fingerprint()


def _key(request: str) -> str:
    return cache.key(toolchain(), request)


def _request(code: TritonCode, architecture: int) -> str:
    signature = [
        f"tensordesc<{TRITON_TYPES[argument.dtype]}{list(argument.tensor_map.block)}>"
        if argument.tensor_map
        else f"*{TRITON_TYPES[argument.dtype]}"
        for argument in code.arguments
    ]
    options = {"num_warps": code.num_warps, "num_stages": code.num_stages, "enable_fp_fusion": code.contract}
    return json.dumps(
        {"name": code.name, "source": code.source, "signature": signature, "options": options, "sm": architecture}
    )


def _decode(code: TritonCode, entry: bytes) -> Binary | InternalError:
    header, blobs = cache.unpack(entry)
    if "error" in header:
        return InternalError(f"Triton could not compile the kernel {code.name}: {header['error']}")
    binary = Binary(cubin=blobs[0], compressed_ptx=blobs[1], **header)
    return dataclasses.replace(binary, tensor_maps=tuple(TensorMapFormat(*form) for form in binary.tensor_maps))


class _Worker:
    """A process that answers one request at a time, and leaves when it has been idle for a while."""

    def __init__(self) -> None:
        command, variables = [sys.executable, "-P", str(_WORKER)], environment.worker_environment()
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, process_group=0)

    def ask(self, request: str) -> dict[str, Any] | None:
        """The reply, or None if the process has ended."""
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(request.encode() + b"\n")
            self.process.stdin.flush()
            reply: dict[str, Any] = json.loads(self.process.stdout.readline())
        except (BrokenPipeError, ValueError):
            return None
        return reply

    def stop(self) -> None:
        kill(self.process)
        with suppress(BrokenPipeError), self.process:  # closes the pipes and reaps it
            pass


_idle: queue.LifoQueue[_Worker] = queue.LifoQueue()


@atexit.register
def stop_workers() -> None:
    while not _idle.empty():
        _idle.get().stop()


os.register_at_fork(after_in_child=lambda: _idle.queue.clear())  # the pipes are the parent's


def _ask_a_worker(request: str, activity: Activity) -> dict[str, Any]:
    for worker in _workers_to_try():
        with activity.using(worker.process):
            reply = worker.ask(request)
        if reply and not activity.is_stopped:
            _idle.put(worker)
            return reply
        worker.stop()
        if activity.is_stopped:
            break
    return {"error": f"the compiler's process ended with status {worker.process.returncode}"}


def _workers_to_try() -> Iterator[_Worker]:
    """If an idle one does not answer, it had left or it crashed: a fresh one tells which."""
    with suppress(queue.Empty):
        while (worker := _idle.get_nowait()).process.poll() is not None:
            worker.stop()
        yield worker
    yield _Worker()


def _entry(name: str, request: str, activity: Activity) -> bytes:
    if entry := cache.read("triton", _key(request)):
        return entry
    began = time.perf_counter()
    reply = _ask_a_worker(request, activity)
    activity.built(name, time.perf_counter() - began)
    if reply.get("is_setup"):
        raise native.no_temporary_files(reply["error"])
    if "error" in reply:
        return cache.pack(reply)
    cubin, ptx = bytes.fromhex(reply.pop("cubin")), zlib.compress(reply.pop("ptx").encode(), 1)
    entry = cache.pack(reply, cubin, ptx)
    cache.write("triton", _key(request), entry)
    return entry
