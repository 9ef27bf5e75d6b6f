"""Renumbers a kernel's axes so that neighbouring positions touch neighbouring memory.

An axis that stands for several dimensions counts through them in their logical order, whatever layouts were chosen
later. The results of a kernel, and the terms of a reduction, may come in any order.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo.indexing import Atom, Division, Expr, Var, delinearize, weighted_sum
from hlo.kernel.analysis.accesses import contiguous_run, traffic
from hlo.kernel.ir import Kernel, Load, Store
from hlo.kernel.lower.graph import Graph

_SECTOR_BYTES = 32  # the least that memory delivers
_LEAST_GAIN = 1.25


class _Digit(NamedTuple):
    """`axis // place % size`, which moves an address by `stride`."""

    place: int
    size: int
    stride: int


def in_memory_order(kernel: Kernel) -> Kernel:
    """The kernel itself, unless another numbering wastes clearly less of what memory delivers."""
    ordered = {axis_op.axis for axis_op in kernel.axis_ops if axis_op.keeps_axis}
    for axis in () if kernel.split else [axis for axis in kernel.axes if axis not in ordered]:
        scattered = [access for access in kernel.accesses if axis in access.axes and _waste(access) > 1]
        position = _position(max(scattered, key=traffic).address, axis) if scattered else None
        if position:
            renumbered = Kernel.over(kernel.axes, Graph().rebuild(kernel.stores, {axis: position}))
            kernel = renumbered if _LEAST_GAIN * _fetched_bytes(renumbered) < _fetched_bytes(kernel) else kernel
    return kernel


def _waste(access: Load | Store) -> float:
    run = max((contiguous_run(access, axis) for axis in access.axes), default=1)
    return max(_SECTOR_BYTES / (run * access.dtype.itemsize), 1)


def _fetched_bytes(kernel: Kernel) -> float:
    return sum(traffic(access) * _waste(access) for access in kernel.accesses)


def _position(address: Expr, axis: Var) -> Expr | None:
    """The axis's old value in terms of a new one, whose digits go from the longest stride to the shortest."""
    found = [_digit(atom, stride, axis) for atom, stride in address.terms if axis in atom.variables]
    digits = sorted(digit for digit in found if digit)
    places = [math.prod(digit.size for digit in digits[:count]) for count in range(len(digits) + 1)]
    if len(digits) < max(len(found), 2) or places != [*(digit.place for digit in digits), axis.size]:
        return None
    digits.sort(key=lambda digit: -abs(digit.stride))
    values = delinearize(axis.expr, [digit.size for digit in digits])
    return weighted_sum(zip(values, (digit.place for digit in digits)))


def _digit(atom: Atom, stride: int, axis: Var) -> _Digit | None:
    quotient = atom.base.atom if isinstance(atom, Division) and atom.remainder else atom
    if quotient == axis:
        return _Digit(1, atom.high + 1, stride)
    if isinstance(quotient, Division) and not quotient.remainder and quotient.base.atom == axis:
        return _Digit(quotient.divisor, atom.high + 1, stride)
    return None
