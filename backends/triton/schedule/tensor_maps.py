"""Which tiles the copy engine (TMA) can move, and the maps that describe them to it."""

from __future__ import annotations

from hlo.backends.runtime.program import TensorMap
from hlo.backends.triton.schedule.plan import Schedule
from hlo.indexing import Atom, Expr, Var
from hlo.kernel.analysis.accesses import contiguous_run
from hlo.kernel.ir import Indirect, Load, Store, axes_of

_ALIGNMENT = 16  # bytes
_MOST_DIMENSIONS = 5
_LARGEST_BOX = 256


def memory_order(access: Load | Store, schedule: Schedule) -> tuple[Var, ...]:
    """The axes of the access's tile, with the contiguous one last."""
    tiled = (axis for axis in schedule.blocks if axis in access.axes)
    return tuple(sorted(tiled, key=lambda axis: contiguous_run(access, axis)))


def tensor_map(access: Load | Store, schedule: Schedule) -> tuple[TensorMap, list[Atom]] | None:
    """A map, and the address's term for each of its dimensions. Past an edge it reads zero or writes nothing."""
    address, size, order = access.address, access.dtype.itemsize, memory_order(access, schedule)
    from_data = axes_of(variable.expr for variable in address.variables if isinstance(variable, Indirect))
    if access.guard or len(order) != 2 or not from_data.isdisjoint(order) or any(a.low < 0 for a, _ in address.terms):
        return None
    tiled = [atom for axis in order if (atom := _running_term(address, axis, schedule.block(axis)))]
    atoms = [atom for atom, _ in address.terms if atom not in tiled] + tiled
    if len(tiled) < 2 or len(atoms) > _MOST_DIMENSIONS or max(atom.high for atom in atoms) >= 2**31:
        return None
    strides = tuple(map(address.coefficient, atoms))
    block = (1,) * (len(atoms) - 2) + tuple(map(schedule.block, order))
    if strides[-1] != 1 or min(strides) <= 0 or address.offset < 0 or max(block) > _LARGEST_BOX:
        return None
    if access.dtype.kind == "pred" or any(n * size % _ALIGNMENT for n in (address.offset, block[-1], *strides[:-1])):
        return None
    return TensorMap(address.offset, tuple(atom.high + 1 for atom in atoms), strides, block), atoms


def _running_term(address: Expr, axis: Var, block: int) -> Atom | None:
    """The one term that counts up along a block of the axis while all others stay the same."""
    divisions = [division for division in address.divisions() if division.base.coefficient(axis)]
    if any(division.base.atom != axis or division.divisor % block or axis.size % block for division in divisions):
        return None
    running: list[Atom] = [axis, *(division for division in divisions if division.remainder)]
    nested = (outer.base.coefficient(atom) for outer in address.divisions() for atom in running[1:])
    terms = [atom for atom, _ in address.terms if atom in running]
    return terms[0] if len(terms) == 1 and not any(nested) else None
