"""Library routines on a CPU, as calls of LAPACK.

Our threads share out a batch, and each calls an OpenBLAS that runs on one thread. A few large matrices go one at a time
to SciPy's LAPACK instead, which has threads of its own.
"""

from __future__ import annotations

import ctypes
import importlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from hlo.alignment import ALIGNMENT
from hlo.backends.cpu import small_matrices
from hlo.backends.cpu.blas import openblas
from hlo.backends.cpu.host import vector_bits
from hlo.backends.cpu.writer import settings, signature
from hlo.backends.runtime.program import Argument, Call, CCode, FusionCode, Ref
from hlo.dtypes import F32, F64, S32
from hlo.errors import SetupError
from hlo.ir import Instruction
from hlo.passes.options import Options
from hlo.passes.target import Target
from hlo.routines import is_complex, routine_name, volume

_C_TYPES = {F32: "float", F64: "double", S32: "int"}
_SYMBOL = re.compile(r"\bhlo_lapack_(serial|threaded)_(\w+)")
_THREADED_WORK = 1 << 22  # the volume of one item, below which LAPACK's own threads gain nothing
_WORKER_WORK = 1 << 15  # less than this is not worth waking a thread
_CALL_WORK = 1 << 10  # what a call costs however small its matrix
_PANEL = 64  # no blocked routine uses wider ones


def generate(op: Instruction, options: Options) -> FusionCode:
    if code := small_matrices.generate(op, options.target):
        return code
    kernel = _Kernel(op, options.target)
    _ROUTINES[routine_name(op)](kernel)
    return kernel.finish()


def link(kernels: ctypes.CDLL, source: str) -> None:
    """Fill in the address of each function that the source calls."""
    for flavour, name in set(_SYMBOL.findall(source)):
        ctypes.c_void_p.in_dll(kernels, f"hlo_lapack_{flavour}_{name}").value = _address(flavour, name)


def _address(flavour: str, name: str) -> int | None:
    if flavour == "serial":
        with suppress(SetupError):  # SciPy's serves for both
            return ctypes.cast(openblas()[f"scipy_{name}_"], ctypes.c_void_p).value
    module = importlib.import_module(f"scipy.linalg.cython_{'blas' if name.endswith('trsm') else 'lapack'}")
    capsule, api = module.__pyx_capi__[name], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    address: int = pointer_of(capsule, name_of(capsule))
    return address


class _Kernel:
    """The C for one item of the batch, in which `in0`, `out0` and so on point to that item of each array."""

    def __init__(self, op: Instruction, target: Target) -> None:
        self.op, self._target = op, target
        self.is_complex, matrix = is_complex(op), op.shape.elements[0]
        self.batch, self.columns, self.rows = matrix.dims[:3]
        self.rank = min(self.rows, self.columns)
        self.real = _C_TYPES[matrix.dtype]
        self._letter = ("sd", "cz")[self.is_complex][matrix.dtype is not F32]
        self._real_bytes = matrix.dtype.itemsize
        work = volume(op)
        self._is_threaded = work >= _THREADED_WORK and self.batch < target.units
        useful = max(self.batch * (work + _CALL_WORK) // _WORKER_WORK, 1)
        self._workers = 1 if self._is_threaded else min(self.batch, target.units, useful)
        self._worker_bytes = 0
        self._symbol = ""
        self.lines: list[str] = []

    def room(self, count: int, kind: str = "element") -> str:
        """Working space for `count` of the matrix's elements, or of reals or of integers."""
        size = count * {"element": self._real_bytes * (1 + self.is_complex), "real": self._real_bytes, "int": 4}[kind]
        start, self._worker_bytes = self._worker_bytes, self._worker_bytes + size + -size % ALIGNMENT
        return f"room + {start}"

    def call(self, name: str, *values: int | str) -> None:
        """Fortran takes numbers by address, and the length of each string after all the other arguments."""
        self._symbol = f"hlo_lapack_{'threaded' if self._is_threaded else 'serial'}_{self._letter}{name}"
        arguments = [f"&(int){{{value}}}" if isinstance(value, int) else value for value in values]
        lengths = ["1" for argument in arguments if argument.startswith('"')]
        types = ", ".join(["const void *"] * len(arguments) + ["int64_t"] * len(lengths))
        self.lines.append(f"((void (*)({types})){self._symbol})({', '.join(arguments + lengths)});")

    def finish(self) -> FusionCode:
        op, name = self.op, f"lapack_{routine_name(self.op)}"
        arrays = [
            *((f"in{n}", Ref("operand", n), x.shape) for n, x in enumerate(op.operands)),
            *((f"out{n}", Ref("result", n), x) for n, x in enumerate(op.shape.elements)),
        ]
        pointers = [
            f"{_C_TYPES[shape.dtype]} *{array} = ({_C_TYPES[shape.dtype]} *)arguments[{number}]"
            f" + item * {shape.size // self.batch};"
            for number, (array, _, shape) in enumerate(arrays)
        ]
        body = "\n      ".join([*pointers, *self.lines])
        source = f"""\
{settings(vector_bits(self._target) // 8, vector_bits(self._target) // 32)}
#include "kernel.h"

void *{self._symbol};

{signature(name)} {{
  char *room = (char *)arguments[{len(arrays)}] + worker * {self._worker_bytes};
  int status;
  for (int64_t item, end; claim(claimed, {self.batch}, {self._workers}, &item, &end);) {{
    for (; item < end; ++item) {{
      {body}
    }}
  }}
}}
"""
        arguments = [Argument(shape.dtype.name, written=ref.role == "result") for _, ref, shape in arrays]
        code = CCode(name, source, (*arguments, Argument("u8", written=True)), self._workers)
        refs = (*(ref for _, ref, _ in arrays), Ref("scratch", 0))
        return FusionCode((Call(code, refs),), max(self._workers * self._worker_bytes, ALIGNMENT))


def _text(letter: str) -> str:
    return f'"{letter}"'


def _potrf(kernel: _Kernel) -> None:
    kernel.call("potrf", _text("L"), kernel.rows, "out0", kernel.rows, "out1")


def _trsm(kernel: _Kernel) -> None:
    attributes, size = kernel.op.attributes, kernel.op.operands[0].dims[1]
    flags = (
        "L" if attributes["left_side"] else "R",
        "L" if attributes["lower"] else "U",
        "N" if attributes["transpose_a"] == "NO_TRANSPOSE" else "T",
        "U" if attributes["unit_diagonal"] else "N",
    )
    one = f"({kernel.real}[]){{1, 0}}"
    kernel.call("trsm", *map(_text, flags), kernel.rows, kernel.columns, one, "in0", size, "out0", kernel.rows)


def _getrf(kernel: _Kernel) -> None:
    kernel.call("getrf", kernel.rows, kernel.columns, "out0", kernel.rows, "out1", "&status")
    kernel.lines += [
        f"for (int i = 0; i < {kernel.rows}; ++i) out2[i] = i;",
        f"for (int k = 0; k < {kernel.rank}; ++k) {{",
        "  int moved = out2[k];",
        "  out2[k] = out2[out1[k] - 1];",
        "  out2[out1[k] - 1] = moved;",
        "}",
    ]


def _work(kernel: _Kernel, count: int, kind: str = "element") -> Sequence[int | str]:
    return kernel.room(count, kind), min(count, 2**31 - 1)


def _geqrf(kernel: _Kernel) -> None:
    m, n = kernel.rows, kernel.columns
    kernel.call("geqrf", m, n, "out0", m, "out1", *_work(kernel, n * _PANEL), "&status")


def _orgqr(kernel: _Kernel) -> None:
    m, n, k = kernel.rows, kernel.columns, kernel.op.operands[1].dims[1]
    name = "ungqr" if kernel.is_complex else "orgqr"
    kernel.call(name, m, n, k, "out0", m, "in1", *_work(kernel, n * _PANEL), "&status")


def _call_if_finite(kernel: _Kernel, status: str, lower: bool, name: str, *values: int | str) -> None:
    """An iteration may never end on a NaN, or may stop the process."""
    parts = 1 + kernel.is_complex
    height = kernel.rows * parts
    kernel.lines += [
        f"*{status} = 0;",
        f"for (int64_t j = 0; j < {kernel.columns}; ++j)",
        f"  for (int64_t i = j * {parts * lower}; i < {height}; ++i)",
        f"    *{status} |= !__builtin_isfinite(out0[j * {height} + i]);",
        f"if (*{status}) continue;",
    ]
    kernel.call(name, *values, status)


def _syevd(kernel: _Kernel) -> None:
    n, with_vectors = kernel.rows, kernel.op.attributes["kind"] != "values"
    square = n * n * with_vectors
    head = _text("V" if with_vectors else "N"), _text("L"), n, "out0", n, "out1"
    # Beyond the least that LAPACK states, the extra lets it apply its reflectors by blocks.
    rooms = [_work(kernel, 2 * square + (6 + _PANEL) * n + 2 * _PANEL**2)]
    rooms += [_work(kernel, 2 * square + 5 * n + 1, "real")] if kernel.is_complex else []
    rooms += [_work(kernel, 5 * n + 3, "int")]
    name = "heevd" if kernel.is_complex else "syevd"
    _call_if_finite(kernel, "out2", True, name, *head, *(value for room in rooms for value in room))


def _gesvd(kernel: _Kernel) -> None:
    m, n, k, kind = kernel.rows, kernel.columns, kernel.rank, kernel.op.attributes["kind"]
    job, square = {"values": "N", "thin": "S", "full": "A"}[kind], k * k * (kind != "values")
    u, vh = ("room", "room") if kind == "values" else ("out3", "out4")
    head = _text(job), m, n, "out0", m, "out1", u, m, vh, n if kind == "full" else k
    work = _work(kernel, 4 * square + 7 * k + (m + n) * _PANEL + 2 * _PANEL**2)
    reals = [kernel.room(5 * square + 2 * m * n + 7 * k, "real")] if kernel.is_complex else []
    _call_if_finite(kernel, "out2", False, "gesdd", *head, *work, *reals, kernel.room(8 * k, "int"))


_ROUTINES: dict[str, Callable[[_Kernel], None]] = {
    "potrf": _potrf,
    "trsm": _trsm,
    "getrf": _getrf,
    "geqrf": _geqrf,
    "orgqr": _orgqr,
    "syevd": _syevd,
    "gesvd": _gesvd,
}
