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
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache as memoize
from pathlib import Path
from typing import Any

from hlo.backends.runtime import cache, native
from hlo.backends.runtime.binary import Binary, TensorMapFormat
from hlo.backends.runtime.program import TritonCode
from hlo.backends.triton.toolchain import environment
from hlo.errors import InternalError

_WORKER = Path(__file__).with_name("worker.py")
_MAX_WORKERS = 16  # each takes about 250 MB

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


def try_build(
    codes: Sequence[TritonCode], architecture: int, on_done: Callable[[int, int], None] | None = None
) -> list[Binary | InternalError]:
    """Each kernel's binary, or why it has none. `on_done` is told how many of how many have been compiled."""
    requests = {code: _request(code, architecture) for code in dict.fromkeys(codes)}
    entries = {request: cache.read("triton", _key(request)) for request in requests.values()}
    missing = sorted((request for request, entry in entries.items() if entry is None), key=len, reverse=True)
    threads = ThreadPoolExecutor(worker_count())
    try:
        for done, (request, entry) in enumerate(zip(missing, threads.map(_compile, missing)), 1):
            entries[request] = entry
            if on_done:
                on_done(done, len(missing))
    finally:
        threads.shutdown(cancel_futures=True)
    outcomes = {code: _decode(code, entries[request] or b"") for code, request in requests.items()}
    return [outcomes[code] for code in codes]


def cache_entries(codes: Sequence[TritonCode], architecture: int) -> list[tuple[str, str]]:
    """The kind and name of each kernel's entry in the disk cache."""
    return [("triton", _key(_request(code, architecture))) for code in codes]


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_WORKERS)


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
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)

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
        self.process.kill()
        with suppress(BrokenPipeError), self.process:  # closes the pipes and reaps it
            pass


_idle: queue.LifoQueue[_Worker] = queue.LifoQueue()


@atexit.register
def _stop_workers() -> None:
    while not _idle.empty():
        _idle.get().stop()


os.register_at_fork(after_in_child=lambda: _idle.queue.clear())  # the pipes are the parent's


def _ask_a_worker(request: str) -> dict[str, Any]:
    with suppress(queue.Empty):
        worker = _idle.get_nowait()
        if reply := worker.ask(request):
            _idle.put(worker)
            return reply
        worker.stop()  # it had left, or it crashed: a fresh one tells which
    worker = _Worker()
    if reply := worker.ask(request):
        _idle.put(worker)
        return reply
    worker.stop()
    return {"error": f"the compiler's process ended with status {worker.process.returncode}"}


def _compile(request: str) -> bytes:
    reply = _ask_a_worker(request)
    if reply.get("is_setup"):
        raise native.no_temporary_files(reply["error"])
    if "error" in reply:
        return cache.pack(reply)
    cubin, ptx = bytes.fromhex(reply.pop("cubin")), zlib.compress(reply.pop("ptx").encode(), 1)
    entry = cache.pack(reply, cubin, ptx)
    cache.write("triton", _key(request), entry)
    return entry
