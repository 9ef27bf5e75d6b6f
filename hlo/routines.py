"""Routines: custom calls that stay in the optimised module, and that a back end runs whole, as it does a fusion.

A routine's arrays are real and row-major, and their first dimension is the batch. Its result is a tuple.

An *on-chip* routine is one GPU kernel of ours that keeps each matrix in registers. A *library* routine has LAPACK's
name and conventions: a matrix is column-major, so its shape is [batch, columns, rows], and the first result overwrites
an operand. A complex array has one more dimension, for the two parts, and its routine has `type=complex`.
"""

import math

from hlo.attributes import Verbatim
from hlo.ir import Instruction

ON_CHIP = "__onchip$"
LIBRARY = "__library$"

# The operand that each library routine overwrites. An FFT has none, unless it returns the operand that it spoils.
_OVERWRITTEN = {"trsm": 1}


def _target(op: Instruction) -> str:
    target: str = op.attributes["custom_call_target"] if op.opcode == "custom-call" else ""
    return target


def is_routine(op: Instruction) -> bool:
    return _target(op).startswith((ON_CHIP, LIBRARY))


def is_library_call(op: Instruction) -> bool:
    return _target(op).startswith(LIBRARY)


def routine_name(op: Instruction) -> str:
    return _target(op).partition("$")[2]


def is_complex(op: Instruction) -> bool:
    return op.attributes.get("type") == "complex"


def volume(op: Instruction) -> int:
    """The multiply-adds for one item of the batch, but for a small factor that depends on the routine."""
    if routine_name(op) == "fft":
        size = math.prod(op.attributes["fft_length"])
        return size * (size - 1).bit_length()
    rows, columns = op.operands[routine_name(op) in ("trsm", "solve")].dims[1:3]
    return rows * columns * min(op.operands[0].dims[1:3])


def in_place_pairs(op: Instruction) -> dict[int, int]:
    """For each result that overwrites an operand, the number of that operand."""
    if not is_library_call(op) or (routine_name(op) == "fft" and len(op.shape.elements) == 1):
        return {}
    return {0: _OVERWRITTEN.get(routine_name(op), 0)}


def may_run_in_place(op: Instruction) -> bool:
    """Whether its one result may lie where its one operand does, as between complex arrays an FFT's may."""
    return routine_name(op) == "fft" and op.attributes["fft_type"] in ("FFT", "IFFT")


def reads_lower_triangle(eigh: Instruction) -> bool:
    return not eigh.attributes.get("backend_config", Verbatim("1")).text.strip('"').startswith("0")
