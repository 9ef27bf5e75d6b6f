"""The native launcher: one call runs a whole `Program`, on a GPU or on the CPU, from XLA or from Python.

It is given machine code, and knows no back end. `backends.interface.load_native` builds a program and loads it.
"""

from hlo.backends.runtime.launcher.driver import has_gpu
from hlo.backends.runtime.launcher.loaded import LoadedProgram
from hlo.backends.runtime.launcher.timing import KernelTime, Profile, profile

__all__ = ["KernelTime", "LoadedProgram", "Profile", "has_gpu", "profile"]
