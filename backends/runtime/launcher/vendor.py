"""Finds NVIDIA's libraries, and describes calls of them to cublas.h and cudnn.h."""

import struct
from functools import cache

from hlo import dtypes
from hlo.backends.runtime.launcher.wire import Writer
from hlo.backends.runtime.program import ConvolutionCode, Launch, LibraryCode, MatmulCode, Matrix
from hlo.errors import SetupError

_CUBLAS_TYPES = {"f32": 0, "f64": 1, "f16": 2, "s8": 3, "s32": 10, "bf16": 14, "f8e4m3fn": 28}  # cudaDataType
_CUDNN_TYPES = {"f32": 0, "f16": 2, "bf16": 9}  # cudnnDataType_t
_COMPUTE_F32, _COMPUTE_F64, _COMPUTE_S32, _COMPUTE_TF32 = 68, 70, 72, 77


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
        raise SetupError(
            f"this program was tuned to call {code.library}, which is missing: `pip install 'hlo-jit[cuda]'`."
        )
    out.blob(code.library.encode())
    out.blob(found.encode())
    out.word(code.choice, code.workspace_bytes)
    if isinstance(code, MatmulCode):
        _write_matmul(out, code, launch)
    else:
        _write_convolution(out, code, launch)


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
