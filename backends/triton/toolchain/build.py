"""Triton source to PTX and machine code, with no GPU.

Triton compiles in worker processes. They run in parallel, a crash in one becomes an error here, and this process
need not import Triton at all.
"""

import dataclasses
import json
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache as memoize
from functools import partial
from typing import Any

from hlo.backends.runtime import cache, native
from hlo.backends.runtime.activity import Activity, compiling
from hlo.backends.runtime.activity import worker_count as worker_count
from hlo.backends.runtime.binary import Binary, TensorMapFormat
from hlo.backends.runtime.program import TritonCode
from hlo.backends.triton.toolchain import environment, workers
from hlo.errors import InternalError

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


def build(codes: Sequence[TritonCode], architecture: int = 90, *, checked: bool = True) -> list[Binary]:
    binaries = []
    for outcome in try_build(codes, architecture, checked=checked):
        if isinstance(outcome, InternalError):
            raise outcome
        binaries.append(outcome)
    return binaries


def try_build(codes: Sequence[TritonCode], architecture: int, *, checked: bool = True) -> list[Binary | InternalError]:
    """Each kernel's binary, or why it has none.

    The check for `hazards` takes half as long as a build, so tuning leaves it until a candidate has won.
    """
    with compiling() as activity:
        jobs = start_checks(codes, architecture) if checked else start(codes, architecture)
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


def start_checks(codes: Sequence[TritonCode], architecture: int) -> dict[TritonCode, Future[bytes]]:
    """Waits for the kernels to be built, and begins to check those that need it."""
    with compiling() as activity:
        jobs = start(codes, architecture)
        for code, entry in zip(list(jobs), activity.wait_for_builds(list(jobs.values()))):
            if cache.unpack(entry)[0].get("needs_check"):
                request = _request(code, architecture)
                jobs[code] = activity.start(("check", request), partial(_checked, entry, request, activity))
    return jobs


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
    del header["needs_check"]
    binary = Binary(cubin=blobs[0], compressed_ptx=blobs[1], **header)
    return dataclasses.replace(binary, tensor_maps=tuple(TensorMapFormat(*form) for form in binary.tensor_maps))


def _entry(name: str, request: str, activity: Activity) -> bytes:
    if entry := cache.read("triton", _key(request)):
        return entry
    began = time.perf_counter()
    reply = _ask(request, activity)
    activity.built(name, time.perf_counter() - began)
    if "error" in reply:
        return cache.pack(reply)
    cubin, ptx = bytes.fromhex(reply.pop("cubin")), zlib.compress(reply.pop("ptx").encode(), 1)
    entry = cache.pack(reply, cubin, ptx)
    cache.write("triton", _key(request), entry)
    return entry


def _checked(entry: bytes, request: str, activity: Activity) -> bytes:
    header, blobs = cache.unpack(entry)
    reply = _ask(json.dumps({"check": blobs[0].hex()}), activity)
    if "error" in reply:
        return cache.pack(reply)
    entry = cache.pack(header | {"needs_check": False}, *blobs)
    cache.write("triton", _key(request), entry)
    return entry


def _ask(request: str, activity: Activity) -> dict[str, Any]:
    reply = workers.ask(request, activity)
    if reply.get("is_setup"):
        raise native.no_temporary_files(reply["error"])
    return reply
