"""Large plain products go to OpenBLAS. It runs on one thread, and our own threads each give it a slab."""

import ctypes
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution

from hlo.backends.cpu.elementwise import memory_type
from hlo.backends.cpu.host import vector_bits
from hlo.backends.cpu.writer import settings, signature
from hlo.backends.matrices import as_matrices
from hlo.backends.runtime.program import Argument, Call, CCode, FusionCode, Matrix, Ref
from hlo.dtypes import F32, F64
from hlo.errors import SetupError
from hlo.kernel.ir import Dot, Kernel
from hlo.passes.options import Options

INCLUDE = '#include "blas.h"'
_SHORTEST_SIDE = 1024  # below this the generated product was mostly faster, in turns with the BLAS on AVX2
_NARROWEST_SLAB = 128  # each slab packs the whole of the other operand again
_LARGEST_INT = 2**31 - 1


def product(kernel: Kernel, name: str, options: Options) -> FusionCode | None:
    """The kernel as a call of the BLAS, if it is one large f32 or f64 product and nothing else."""
    store, dot = kernel.stores[0], kernel.stores[0].value
    if len(kernel.stores) > 1 or store.atomic or not isinstance(dot, Dot) or store.axes != dot.axes:
        return None
    found = next(as_matrices(dot, store), None) if dot.left.dtype in (F32, F64) else None
    if found is None:
        return None
    a, b, c = found.layouts
    sides = a.rows, a.columns, b.columns
    if min(sides) < _SHORTEST_SIDE or max(*sides, a.leading, b.leading, c.leading) > _LARGEST_INT:
        return None
    by_rows, length = c.rows >= c.columns, max(c.rows, c.columns)
    width = max(-(-length // -(-options.target.units // found.batches)), _NARROWEST_SLAB)
    slabs = -(-length // width)
    tiles, element = found.batches * slabs, memory_type(dot.dtype)
    workers = min(tiles, options.target.units)

    def operand(number: int, matrix: Matrix, is_cut: bool) -> str:
        step = (matrix.leading if by_rows != matrix.transposed else 1) if is_cut else 0
        start = f"{matrix.offset} + tile / {slabs} * {matrix.batch_stride} + first * {step}"
        return f"({element} *)arguments[{number}] + {start}, {matrix.leading}"

    forms = ", ".join("TRANSPOSED" if matrix.transposed else "AS_IS" for matrix in (a, b))
    sizes = f"count, {c.columns}" if by_rows else f"{c.rows}, count"
    source = f"""\
{settings(vector_bits(options.target) // 8, vector_bits(options.target) // 32)}
#include "kernel.h"
{INCLUDE}

{signature(name)} {{
  for (int64_t tile, end; claim(claimed, {tiles}, {workers}, &tile, &end);) {{
    for (; tile < end; ++tile) {{
      int64_t first = tile % {slabs} * {width}, count = smaller({width}, {length} - first);
      hlo_gemm_{dot.dtype}(ROW_MAJOR, {forms}, {sizes}, {a.columns},
                   1, {operand(0, a, by_rows)},
                   {operand(1, b, not by_rows)},
                   0, {operand(2, c, True)});
    }}
  }}
}}
"""
    accesses = found.left, found.right, store
    code = CCode(name, source, tuple(Argument(x.dtype.name, written=x is store) for x in accesses), workers)
    return FusionCode((Call(code, tuple(Ref(x.buffer.role, x.buffer.number) for x in accesses)),))


def link(kernels: ctypes.CDLL) -> None:
    """Fill in the addresses that blas.h declares."""
    for dtype, routine in ((F32, openblas().scipy_cblas_sgemm), (F64, openblas().scipy_cblas_dgemm)):
        ctypes.c_void_p.in_dll(kernels, f"hlo_gemm_{dtype}").value = ctypes.cast(routine, ctypes.c_void_p).value


@cache
def openblas() -> ctypes.CDLL:
    """Opened by path, as importing the package would make its symbols global, where SciPy could pick them up."""
    try:
        files = distribution("scipy-openblas32").files or []
    except PackageNotFoundError:
        raise SetupError("large matrix products on a CPU need OpenBLAS: pip install scipy-openblas32") from None
    library = ctypes.CDLL(str(next(file for file in files if file.name.startswith("libscipy_openblas")).locate()))
    library.scipy_openblas_set_num_threads(1)
    return library
