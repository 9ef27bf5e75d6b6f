"""What this machine's processor and C compiler can do."""

import os
import platform
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache

from hlo.backends.cpu import pocketfft
from hlo.backends.runtime import native
from hlo.errors import SetupError
from hlo.passes.target import Target

# For one core, from activation_chain, llama_decode and matmul in bench/.
_BYTES_PER_SECOND = 1.5e10
_MOST_BYTES_PER_SECOND = 1.0e11  # memory is shared, so it stops scaling
_VECTOR_OPS_PER_SECOND = 5.0e9
_LAUNCH_SECONDS = 2.0e-7
_CACHE_BYTES = 512 * 1024


@dataclass(frozen=True, kw_only=True)
class CpuTarget(Target):
    vector_bits: int


def vector_bits(target: Target) -> int:
    assert isinstance(target, CpuTarget), "options_for gives the C back end a CPU"
    return target.vector_bits


@cache
def available() -> bool:
    """Whether kernels and the launcher can be built. The first time that they cannot, a warning gives the remedy."""
    try:
        native.find_compiler("c")
        native.find_compiler("c++")
    except SetupError as error:
        warnings.warn(f"hlo-jit is using its slow interpreter: {error}", RuntimeWarning, stacklevel=2)
        return False
    return True


def tuning_flags() -> list[str]:
    """Flags that build for this very processor, unless `$CC` already names one."""
    if any(word.startswith(("-march=", "-mcpu=")) for word in native.find_compiler("c")):
        return []
    return ["-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"]


def features() -> str:
    """The compiler's predefined macros, which name its version and every feature of the processor that it uses."""
    return _macros((*native.find_compiler("c"), *tuning_flags()))


@cache
def _macros(command: tuple[str, ...]) -> str:
    done = subprocess.run([*command, "-dM", "-E", "-x", "c", os.devnull], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SetupError(f"{command[0]} failed; set $CC to a working gcc or clang. It said:\n{done.stderr[:2000]}")
    return "\n".join(sorted(done.stdout.splitlines()))


def host_target() -> CpuTarget:
    """This machine, within the process's CPU affinity. Without a compiler, code is for the narrowest vectors."""
    try:
        macros = features()
    except SetupError:
        macros = ""
    bits = 512 if "__AVX512VL__" in macros and "__AVX512BW__" in macros else 256 if "__AVX2__" in macros else 128
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cpu_target(cores, bits)


def cpu_target(cores: int, bits: int) -> CpuTarget:
    """A machine with vectors of so many bits, and this one's libraries."""
    ops = cores * _VECTOR_OPS_PER_SECOND * bits / 32
    bandwidth = min(cores * _BYTES_PER_SECOND, _MOST_BYTES_PER_SECOND)
    return CpuTarget(
        vector_bits=bits,
        libraries=("lapack", "pocketfft") if pocketfft.is_available() else ("lapack",),
        units=cores,
        bytes_per_second=bandwidth,
        ops_per_second=ops,
        matrix_flops_per_second=2 * ops,
        launch_seconds=_LAUNCH_SECONDS,
        local_bytes=_CACHE_BYTES,
        scans_any_row=True,
        has_cheap_steps=True,
    )
