"""Hands a program of Triton kernels to the native launcher."""

from hlo.backends.runtime.binary import Binary
from hlo.backends.runtime.launcher import LoadedProgram, cuda
from hlo.backends.runtime.launcher.driver import get_device
from hlo.backends.runtime.program import Code, Program, TritonCode
from hlo.backends.triton.toolchain import build


def kernels_of(program: Program) -> list[TritonCode]:
    return [code for code in program.codes if isinstance(code, TritonCode)]


def load(program: Program, ordinal: int = 0, *, checked: bool = True) -> LoadedProgram:
    device, kernels = get_device(ordinal), kernels_of(program)
    binaries = build.build(kernels, device.architecture, checked=checked)
    return LoadedProgram(program, cuda.describe(program, device, dict[Code, Binary](zip(kernels, binaries))), device)
