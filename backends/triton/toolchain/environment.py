"""The environment in which Triton compiles, and a fingerprint of all in it that decides a kernel's machine code."""

import importlib.metadata
import os
import re
import sys
from pathlib import Path

from hlo.backends.runtime import cache
from hlo.backends.runtime.launcher.driver import get_device, has_gpu
from hlo.errors import SetupError

_FIRST_DRIVER_OF_CUDA_13 = 13000
_READ_BY_TRITON = re.compile(r"(TRITON|PTXAS|NVPTX|LLVM|MLIR)_|DISABLE_(MMA|LLVM|PTXAS)|USE_IR_LOC|ALLOW_LHS_TMEM")
# Where Triton keeps its own files, which we do not use, and how it runs its own launches.
_IRRELEVANT = re.compile(r"TRITON_(CACHE_|REMOTE_CACHE|REDIS_|HOME$|DUMP_DIR$|PRINT_AUTOTUNING$|INTERPRET$)")


def worker_environment() -> dict[str, str]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("TRITON_INTERPRET", None)
    if has_gpu() and get_device(0).driver_version < _FIRST_DRIVER_OF_CUDA_13:
        # For newer GPUs Triton prefers a ptxas from CUDA 13, whose code this driver cannot load.
        environment.setdefault("TRITON_PTXAS_BLACKWELL_PATH", cuda_12_ptxas())
    return environment


def cuda_12_ptxas() -> str:
    """Each Triton that we support brings one."""
    return str(_triton().locate_file("triton/backends/nvidia/bin/ptxas"))


def fingerprint() -> str:
    settings = {
        name: _with_file(value) if name.endswith("_PATH") else value
        for name, value in sorted(worker_environment().items())
        if _READ_BY_TRITON.match(name) and not _IRRELEVANT.match(name)
    }
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return cache.key(_triton().version, repr(settings), *sources)


def _with_file(path: str) -> str:
    """A tool may be upgraded in place."""
    return f"{path} {os.path.getsize(path)} {os.path.getmtime(path)}" if os.path.isfile(path) else path


def _triton() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution("triton")
    except importlib.metadata.PackageNotFoundError:
        raise SetupError("GPU kernels need Triton, which runs on Linux: `pip install triton`.") from None
