"""The process in which Triton compiles: one JSON request a line in, one JSON reply a line out. See `build`.

It runs as a script and imports next to nothing of ours, so that it starts quickly. Then it forks the workers.
"""

import contextlib
import errno
import gc
import io
import json
import linecache
import math
import os
import re
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import triton
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler.compiler import ASTSource, make_backend

from hlo.backends.triton.toolchain import faults, forking, front_end, hazards, repairs

_LEAST_FREE_BYTES = 1 << 20
_MANY_ACCESSES = 80  # coalescing takes a second for this many, and ten for 300
# Where a GPU has no instructions for f8, our kernels only move its bits.
_OPTIONS = {"enable_reflect_ftz": False, "sanitize_overflow": False, "supported_fp8_dtypes": ("fp8e4nv", "fp8e5")}
_TENSOR_MEMORY_COLUMNS = 512  # that a multiprocessor has, from sm_100 on


def _define(name: str, source: str) -> Any:
    filename = f"{name}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # Triton reads it back
    namespace: dict[str, Any] = {"__name__": "kernel"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def _versions(architecture: int) -> dict[str, faults.Version]:
    texts = {"Triton": triton.__version__, "ptxas": get_ptxas(architecture).version}
    return {tool: (int(text.split(".")[0]), int(text.split(".")[1])) for tool, text in texts.items()}


def _check(cubin: bytes) -> dict[str, Any]:
    """A check that cannot read the code would pass anything, so such code is refused."""
    lines = hazards.disassemble(cubin, triton.knobs.nvidia.nvdisasm.path)
    if unknown := hazards.unreadable(lines):
        raise ValueError(f"our check of its wgmma code cannot read {unknown}; try another release of Triton")
    if found := hazards.find(lines):
        raise ValueError(f"its machine code overwrites an operand of the matrix units, in `{found[0]}`")
    return {}


def _needs_no_coalescing(ttir: str, warps: int) -> bool:
    """With one element a thread there are no vectors to form.

    The pass still decides which dimension of a tile runs along a warp, which is worth its time in a short kernel.
    """
    shapes = [list(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<(\d+(?:x\d+)*)x", ttir))]
    is_long = len(re.findall(r"tt\.(?:load|store) ", ttir)) >= _MANY_ACCESSES
    return all(math.prod(shape) <= 32 * warps and (len(shape) == 1 or is_long) for shape in shapes)


@contextlib.contextmanager
def _without_coalescing() -> Iterator[None]:
    """That pass walks the whole kernel for each access, which takes minutes if a loop kernel has hundreds."""
    usual, passes.ttgpuir.add_coalesce = passes.ttgpuir.add_coalesce, lambda _: None
    try:
        yield
    finally:
        passes.ttgpuir.add_coalesce = usual


def _run_stages(request: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `triton.compile` does, without its own cache, whose key takes a second to compute in each process."""
    function = _define(request["name"], request["source"])
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(request["signature"]) if kind.startswith("*")}
    source = ASTSource(function, dict(zip(function.arg_names, request["signature"], strict=True)), attrs=aligned)
    target = GPUTarget("cuda", request["sm"], 32)
    backend = make_backend(target)
    options = backend.parse_options({**request["options"], **_OPTIONS})
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    metadata = {"target": target, **options.__dict__}
    outputs: dict[str, Any] = {}
    for stage, lower in stages.items():
        is_by_lane = stage == "ttgir" and _needs_no_coalescing(str(module), options.num_warps)
        with _without_coalescing() if is_by_lane else contextlib.nullcontext():
            module = lower(module, metadata)
        if stage == "ptx":
            module = faults.repair(module, outputs["ttgir"], _versions(request["sm"]))
        outputs[stage] = str(module) if stage == "ttgir" else module  # later stages change it in place
    return outputs, metadata


def _compile(request: dict[str, Any]) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as log:
        outputs, metadata = _run_stages(request)
    if metadata["global_scratch_size"]:
        raise ValueError("it needs scratch memory of Triton's own; pass descriptors as arguments")
    if (columns := metadata.get("tmem_size") or 0) > _TENSOR_MEMORY_COLUMNS:
        raise ValueError(f"it needs {columns} columns of tensor memory, and there are {_TENSOR_MEMORY_COLUMNS}")
    if repairs.unknown_products(outputs["ptx"]):
        raise ValueError("its PTX has a wgmma in a form that our repairs do not know; try another release of Triton")
    return {
        "needs_check": repairs.reads_registers(outputs["ptx"]),
        "name": metadata["name"],
        "cubin": outputs["cubin"].hex(),
        "ptx": outputs["ptx"],
        "threads": 32 * metadata["num_warps"],
        "shared_bytes": metadata["shared"],
        "registers": max(map(int, re.findall(r"Used (\d+) registers", log.getvalue()))),
        "spill_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", log.getvalue()))),
        "tensor_maps": [
            [TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]], form["elem_size"], form["swizzle"], form["block_size"]]
            for form in metadata.get("tensordesc_meta") or ()
        ],
    }


def _describe(error: BaseException) -> str:
    """Triton wraps the real complaint in one error for each enclosing call."""
    cause = error.__cause__
    return f"{type(error).__name__}: {error}" + (f"\n{_describe(cause)}" if cause else "")


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    """What MLIR prints, which can be the whole module, goes into the reply in part and never to the user's terminal."""
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        os.dup2(printed.fileno(), 1)
        os.dup2(printed.fileno(), 2)
        try:
            return _check(bytes.fromhex(request["check"])) if "check" in request else _compile(request)
        except Exception as error:
            # When ptxas finds no room for its output, it says only that it could not write.
            if shutil.disk_usage(tempfile.gettempdir()).free < _LEAST_FREE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            printed.seek(0)
            return {
                "error": "\n".join([_describe(error), *(line[:500].rstrip() for line in printed if "error:" in line)])
            }


def _work(connection: socket.socket) -> None:
    requests = connection.makefile("rb")
    while select.select([connection], [], [], forking.IDLE_SECONDS)[0] and (line := requests.readline()):
        try:
            reply = _answer(json.loads(line))
        except OSError as error:
            reply = {"error": str(error), "is_setup": True}
        connection.sendall(json.dumps(reply).encode() + b"\n")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    front_end.streamline()
    triton.knobs.nvidia.dump_ptxas_log = True
    triton.knobs.compilation.disable_line_info = True
    # This pass moves a reduction out of a loop even if the loop combines its results in another way: a sum of maxima.
    assert passes.ttgpuir.add_optimize_thread_locality
    passes.ttgpuir.add_optimize_thread_locality = lambda manager: None
    gc.freeze()  # so that the workers' collectors leave the pages that they share alone
    forking.fork_workers(socket.socket(fileno=sys.stdin.fileno()), _work)
    os._exit(0)  # an orderly exit from Triton is slow, and the caller waits for it


if __name__ == "__main__":
    main()
