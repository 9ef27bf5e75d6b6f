"""The native launcher: one call runs a whole `Program`, on a GPU or on the CPU, from XLA or from Python."""

from hlo.backends.runtime.launcher.driver import get_device
from hlo.backends.runtime.launcher.library import Platform
from hlo.backends.runtime.launcher.loaded import LoadedProgram
from hlo.backends.runtime.launcher.timing import KernelTime, Profile, profile
from hlo.backends.runtime.program import Program
from hlo.errors import SetupError
from hlo.passes.options import Target

__all__ = ["KernelTime", "LoadedProgram", "Profile", "gpu_target", "has_gpu", "load", "profile"]


def load(program: Program, device: int = 0, platform: Platform | None = None) -> LoadedProgram:
    """Builds the kernels. `platform` follows from them, so it matters only for a program that has none."""
    return LoadedProgram(program, device, platform)


def gpu_target(device: int = 0) -> Target:
    return get_device(device).target


def has_gpu() -> bool:
    try:
        get_device(0)
    except SetupError:
        return False
    return True
