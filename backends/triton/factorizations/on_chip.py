"""Fills in the template of an on-chip routine: its tile, its type and its sizes."""

from string import Template
from typing import Any

import numpy as np

from hlo.backends.runtime.program import Argument, Call, FusionCode, Ref, TritonCode
from hlo.backends.triton import IMPORTS
from hlo.backends.triton.factorizations import templates
from hlo.backends.triton.targets import GpuTarget
from hlo.dtypes import F32, DType
from hlo.ir import Instruction
from hlo.passes.expand.matrices.methods import padded
from hlo.passes.expand.matrices.rolled import MOST_SWEEPS
from hlo.routines import routine_name

_WARP_BYTES = 4096  # of the tile. A matrix within this needs no barrier
_LEAST_TILE, _BUSY_TILE = 128, 256  # elements for a warp, with a small batch and with one that fills the GPU
_RESIDENT_WARPS = 32
_SOLVE_TILE = 1024
_UNROLLED_LOADS = 8

# Each routine's template, and the names of its operands and results.
_KERNELS = {
    "cholesky": (templates.CHOLESKY, "matrix factor"),
    "solve": (templates.SOLVE, "matrix right solution"),
    "lu": (templates.LU, "matrix factors pivots order"),
    "qr": (templates.QR, "matrix factors scales"),
    "householder_product": (templates.HOUSEHOLDER_PRODUCT, "matrix scales product"),
    "eigh": (templates.EIGH, "matrix values vectors"),
    "orthogonalize": (templates.ORTHOGONALIZE, "matrix values orthogonal vectors"),
}


def generate(op: Instruction, target: GpuTarget) -> FusionCode:
    name, a, results = routine_name(op), op.operands[0], op.shape.elements
    body, names = _KERNELS[name]
    batch, rows, columns = a.dims
    fields: dict[str, Any] = {"rank": op.operands[1].dims[-1] if name == "householder_product" else min(rows, columns)}
    height, width = padded(rows), padded(columns)
    if name == "solve":
        columns = op.operands[1].shape.size // (batch * rows)
        width = min(padded(columns), max(_SOLVE_TILE // height, 1))
        fields |= _solve_fields(op, rows, columns)
        body = body.replace("$division", "" if op.attributes["unit_diagonal"] else templates.DIVISION)
    slabs = -(-columns // width)
    is_busy = batch * slabs * height * width >= _BUSY_TILE * _RESIDENT_WARPS * target.units
    items = min(max((_BUSY_TILE if is_busy else _LEAST_TILE) // (height * width), 1), padded(batch))
    arguments = (
        *(Argument(x.dtype.name) for x in op.operands),
        *(Argument(x.dtype.name, written=True) for x in results),
    )
    starts_early = target.has_dependent_launch
    fields |= _type_fields(a.dtype, rows) | {
        "name": f"on_chip_{name}",
        "parameters": ", ".join(names.split()[: len(arguments)]),
        "wait": "gdc_wait(); gdc_launch_dependents()" if starts_early else "",
        "index": "tl.int32" if (batch + items) * height * max(height, slabs * width) < 2**31 else "tl.int64",
        "most_sweeps": MOST_SWEEPS,
    }
    sizes = {"batch": batch, "rows": rows, "columns": columns, "height": height, "width": width}
    lines = (line for line in body.splitlines() if len(results) > 1 or not line.endswith("# V"))
    helpers = templates.HELPERS + templates.JACOBI_HELPERS * ("partner_of" in body)
    text = IMPORTS + helpers + templates.PROLOGUE + "".join(f"{line.removesuffix('  # V')}\n" for line in lines)
    source = Template(text).substitute(fields, items=items, slabs=slabs, **sizes)
    warps = max(height * width * a.dtype.itemsize // _WARP_BYTES, 1)
    code = TritonCode(fields["name"], source, arguments, -(-batch // items) * slabs, warps, 1, True, starts_early)
    return FusionCode((Call(code, arrays_of(op)),))


def arrays_of(op: Instruction) -> tuple[Ref, ...]:
    operands = (Ref("operand", number) for number in range(len(op.operands)))
    return (*operands, *(Ref("result", number) for number in range(len(op.shape.elements))))


def _type_fields(dtype: DType, rows: int) -> dict[str, Any]:
    limits = np.finfo(dtype.numpy)
    return {
        "type": f"tl.float{dtype.bits}",
        "bits": f"tl.int{dtype.bits}",
        "exponent_mask": hex(((1 << limits.nexp) - 1) << limits.nmant),
        "tiny": float(limits.tiny),
        "huge": float(1 / limits.tiny),
        "epsilon": float(limits.eps),
        "tolerance": 2 * float(limits.eps) * rows**0.5,
        # Triton's plain operations on f32 are approximate.
        "divide": "tl.div_rn" if dtype is F32 else "tl.fdiv",
        "root": "tl.sqrt_rn" if dtype is F32 else "tl.sqrt",
    }


def _solve_fields(op: Instruction, rows: int, columns: int) -> dict[str, Any]:
    """A system on the right is the transpose of one on the left."""
    left = op.attributes["left_side"]
    swapped = (op.attributes["transpose_a"] != "NO_TRANSPOSE") == left
    forwards = op.attributes["lower"] != swapped
    return {
        "row_stride": columns if left else 1,
        "column_stride": 1 if left else rows,
        "down": 1 if swapped else rows,
        "along": rows if swapped else 1,
        "k": "step" if forwards else f"{rows - 1} - step",
        "is_later": f"(row > k) & (row < {rows})" if forwards else "row < k",
        "unrolling": min(rows, _UNROLLED_LOADS),
    }
