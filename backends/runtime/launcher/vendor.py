"""Finds NVIDIA's libraries, and describes calls of them to cublas.h, cudnn.h and functions.h."""

import struct
from functools import cache

from hlo import dtypes
from hlo.backends.runtime.launcher.wire import Writer
from hlo.backends.runtime.program import (
    ConvolutionCode,
    FftCode,
    Function,
    FunctionCode,
    Launch,
    LibraryCode,
    MatmulCode,
    Matrix,
)
from hlo.errors import SetupError

_CUBLAS_TYPES = {"f32": 0, "f64": 1, "f16": 2, "s8": 3, "s32": 10, "bf16": 14, "f8e4m3fn": 28}  # cudaDataType
_CUDNN_TYPES = {"f32": 0, "f16": 2, "bf16": 9}  # cudnnDataType_t
_COMPUTE_F32, _COMPUTE_F64, _COMPUTE_S32, _COMPUTE_TF32 = 68, 70, 72, 77
_CUFFT_NAMES = {0x29: "C2C", 0x2A: "R2C", 0x2C: "C2R", 0x69: "Z2Z", 0x6A: "D2Z", 0x6C: "Z2D"}
_PARAMETER_KINDS = (  # in the order of functions.h
    "value",
    "address",
    "scalar",  # the address of a number on the host, whose bits are the value
    "handle",
    "object",
    "workspace",
    "size",  # of the workspace
    "size_out",
    "host_workspace",
    "host_size",
    "host_size_out",
    "ignored_out",
)


class Installed:
    """The libraries for routines on this machine. Looking for one loads it, so that waits until it is of use."""

    def __contains__(self, library: object) -> bool:
        return library in ("cublas", "cufft", "cusolver") and path(library) is not None

    def __repr__(self) -> str:
        return "installed"


INSTALLED = Installed()


@cache
def path(library: str) -> str | None:
    try:
        from cuda import pathfinder

        found: str | None = pathfinder.load_nvidia_dynamic_lib(library).abs_path
    except (ImportError, RuntimeError, ValueError):
        return None
    return found


def write_call(out: Writer, launch: Launch) -> None:
    code = launch.code
    assert isinstance(code, LibraryCode)
    found = path(code.library)
    if found is None:
        raise SetupError(f"this program calls {code.library}, which is missing: `pip install 'hlo-jit[cuda]'`.")
    out.blob(code.library.encode())
    out.blob(found.encode())
    out.word(code.choice if isinstance(code, MatmulCode | ConvolutionCode) else 0, code.workspace_bytes)
    match code:
        case MatmulCode():
            _write_matmul(out, code, launch)
        case ConvolutionCode():
            _write_convolution(out, code, launch)
        case FunctionCode():
            out.each(launch.arguments, out.place)
            _write_function(out, code.function)
            _write_function(out, code.query or Function("", ()))
            out.blob(code.options.encode())
            out.word(code.size_unit, code.repeats)
        case FftCode():
            out.each(launch.arguments, out.place)
            out.words(code.lengths)
            out.word(code.batch, code.transform, 1 if code.inverse else -1)
            out.blob(f"cufftExec{_CUFFT_NAMES[code.transform]}".encode())


def _write_function(out: Writer, function: Function) -> None:
    out.blob(function.name.encode())
    out.each(function.parameters, lambda x: out.word(_PARAMETER_KINDS.index(x.kind), x.value, x.stride))


def _write_matmul(out: Writer, code: MatmulCode, launch: Launch) -> None:
    """The library is column-major, so it is asked for the transposed result, from the operands in reverse order."""
    types = [code.arguments[number].dtype for number in (0, 1, -2)]
    left, right, result = (
        launch.arguments[number].plus(matrix.offset * dtypes.BY_NAME[dtype].itemsize)
        for number, matrix, dtype in zip((0, 1, -2), code.matrices, types)
    )
    addend = launch.arguments[-3] if code.has_addend else result
    out.each([right, left, addend, result, launch.arguments[-1], *launch.arguments[2 : 2 + code.has_bias]], out.place)
    compute, scale, one = {
        "f64": (_COMPUTE_F64, "f64", struct.pack("=d", 1)),
        "s32": (_COMPUTE_S32, "s32", struct.pack("=q", 1)),
    }.get(types[2], (_COMPUTE_TF32 if code.tf32 else _COMPUTE_F32, "f32", struct.pack("=fi", 1, 0)))
    out.word(compute, _CUBLAS_TYPES[scale], code.batches, *struct.unpack("=q", one), code.has_bias, code.has_addend)
    out.each((1, 0, 2), lambda number: _write_matrix(out, code.matrices[number], types[number]))


def _write_matrix(out: Writer, matrix: Matrix, dtype: str) -> None:
    minor, major = (matrix.rows, matrix.columns) if matrix.transposed else (matrix.columns, matrix.rows)
    out.word(_CUBLAS_TYPES[dtype], matrix.transposed, minor, major, matrix.leading, matrix.batch_stride)


def _write_convolution(out: Writer, code: ConvolutionCode, launch: Launch) -> None:
    """The library takes at least two spatial dimensions."""
    lacking = max(2 - len(code.strides), 0)
    out.each(launch.arguments, out.place)
    out.word(_CUDNN_TYPES[code.arguments[0].dtype], [argument.written for argument in code.arguments].index(True))
    for dims in code.dims:
        out.words((*dims[:2], *[1] * lacking, *dims[2:]))
    for figures, neutral in ((code.strides, 1), (code.dilations, 1), (code.padding, 0)):
        out.words((*[neutral] * lacking, *figures))
