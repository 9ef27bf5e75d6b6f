"""How a kernel walks its arrays, and what it loses when their layouts do not suit that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from hlo.convolutions import RESULT, as_layer
from hlo.errors import UnsupportedError
from hlo.indexing import Division, Expr, Var, delinearize
from hlo.ir import Computation, Instruction, post_order
from hlo.kernel.analysis.structure import analyse, points
from hlo.kernel.ir import Compute, Indirect, Kernel, Load, Store, reachable
from hlo.ops import ELEMENTWISE
from hlo.passes.context import Context
from hlo.passes.layout.views import Layout, significant
from hlo.shape import Shape, row_major

# Costs are in bytes moved. A tiled transpose wastes about half as much again; scattered elements waste whole sectors.
_TRANSPOSED = 0.5
_TRANSPOSED_IN_PASSES = 5.0  # a row no longer stays on chip, so each pass reads and transposes it again
_LONG_ROW, _MANY_PASSES = 4096, 3
_SCATTERED = 4.0
_SCATTERED_ATOMICS = 8.0  # no L1 cache helps, but a warp's updates of one sector count as one
_CACHE_SPEEDUP = 4  # over memory, for a small array that a kernel reads again and again
_MISALIGNED = 2.0  # a large matrix whose rows are not whole vectors is copied before the matrix units read it
_LINE_BYTES, _SECTOR_BYTES, _VECTOR_BYTES = 128, 32, 16
_WORTH_ALIGNING = 4 << 20  # bytes


class Pace(NamedTuple):
    """An index that moves on once in every `period` steps of an axis."""

    axis: Var
    period: int


class Access(NamedTuple):
    array: int  # among the operands and then the results
    shape: Shape
    paces: tuple[Pace | None, ...]  # of each dimension; None where it is constant or read from data
    nbytes: int  # that it moves; it may come to each element many times
    indirect: frozenset[int] = frozenset()  # the dimensions whose index is read from data
    is_atomic: bool = False

    def run_bytes(self, stored: Sequence[int]) -> int:
        """How much lies side by side at each index that is read from data."""
        inner = takewhile(lambda dim: dim not in self.indirect, stored)
        return math.prod(self.shape.dims[dim] for dim in inner) * self.shape.dtype.itemsize


@dataclass
class Walk:
    accesses: list[Access]
    tile_axes: frozenset[Var] | None  # the axes of a matrix kernel's tiles, along any of which it reads equally well
    summed_axes: frozenset[Var] = frozenset()  # those of them that it sums along
    has_long_passes: bool = False  # whether it goes several times along rows that are too long to share a tile

    def cost(self, layouts: Sequence[Layout | None], has_matrix_units: bool) -> float:
        """The bytes wasted under these layouts of the operands and results. An undecided one wastes nothing."""
        cost, minors = 0.0, []
        for access in self.accesses:
            layout, shape = layouts[access.array], access.shape
            if layout is None or not (stored := significant(layout, shape.dims)):
                continue
            pace = access.paces[stored[0]]
            in_tile = pace is not None and (
                self.tile_axes is None or (pace.axis in self.tile_axes and pace.period == 1)
            )
            is_short = shape.dims[stored[0]] * shape.dtype.itemsize < _SECTOR_BYTES
            if not in_tile or (is_short and stored[0] != max(stored)):
                cost += (_SCATTERED_ATOMICS if access.is_atomic else _SCATTERED) * access.nbytes
            else:
                if access.indirect:
                    cost += _SCATTERED * access.nbytes * max(1 - access.run_bytes(stored) / _LINE_BYTES, 0)
                minors.append((pace, access))
                if has_matrix_units and self.tile_axes and is_misaligned(shape, stored[0]):
                    cost += _MISALIGNED * shape.nbytes
        if self.tile_axes is not None:
            return cost
        # The kernel runs fastest along one pace, and transposes what moves at that pace in another dimension.
        transposed = (
            sum(x.nbytes for pace, x in minors if pace != fastest and (fastest in x.paces or x.indirect))
            for fastest, widest in minors
            if widest.shape.size == max(access.shape.size for _, access in minors)
        )
        return cost + (_TRANSPOSED_IN_PASSES if self.has_long_passes else _TRANSPOSED) * min(transposed, default=0)


def is_misaligned(shape: Shape, minor: int) -> bool:
    return shape.nbytes >= _WORTH_ALIGNING and shape.dims[minor] * shape.dtype.itemsize % _VECTOR_BYTES != 0


def _array_shapes(instruction: Instruction) -> list[Shape]:
    return [leaf for x in (*instruction.operands, instruction) for _, leaf in x.shape.leaves()]


def walk_of(instruction: Instruction, context: Context) -> Walk:
    """Read off the addresses of the kernel that the instruction is, or would be alone."""
    shapes = _array_shapes(instruction)
    if not instruction.shape.nbytes:  # the copy of an empty array has no kernel
        return _row_major_walk(shapes)
    try:
        kernel = context.kernel(instruction if instruction.opcode == "fusion" else _wrapped(instruction))
    except UnsupportedError:
        return _row_major_walk(shapes)
    accesses, channels = [], _channels(instruction)
    dots = kernel.dots
    for node in kernel.accesses:
        array = node.buffer.number + (len(instruction.operands) if node.buffer.role == "result" else 0)
        shape = shapes[array]
        if node.buffer.role != "scratch" and node.address.terms:
            major_first = shape.layout[::-1]
            stored = delinearize(node.address, [shape.dims[dim] for dim in major_first])
            # A step along an axis that also changes an index read from data may land anywhere.
            jumps = _jumps(node.address)
            paces = [_pace(stored[major_first.index(dim)]) for dim in range(shape.rank)]
            if dots and array in channels:
                paces = [Pace(dots[0].axis, 1) if dim == channels[array] else None for dim in range(shape.rank)]
            steady = tuple(None if p and any(p.axis == x and p.period in at for x, at in jumps) else p for p in paces)
            indirect = frozenset(dim for dim, index in zip(major_first, stored) if _jumps(index))
            touched = points(node.axes) * shape.dtype.itemsize
            moved = touched if indirect else max(shape.nbytes, 0 if dots else touched // _CACHE_SPEEDUP)
            is_atomic = isinstance(node, Store) and bool(node.atomic)
            accesses.append(Access(array, shape, steady, moved, indirect, is_atomic))
    tile_axes = frozenset(axis for dot in dots for axis in (dot.axis, *(dot.left.axes ^ dot.right.axes)))
    summed = frozenset(dot.axis for dot in dots)
    return Walk(list(dict.fromkeys(accesses)), tile_axes or None, summed, _has_long_passes(kernel))


def _has_long_passes(kernel: Kernel) -> bool:
    long = (op for op in kernel.axis_ops if op.axis.size > _LONG_ROW and op.axis not in analyse(kernel).splittable)
    reading = (any(isinstance(x, Load) and x.axes >= op.axes | {op.axis} for x in reachable([op])) for op in long)
    return sum(reading) >= _MANY_PASSES


def _channels(fusion: Instruction) -> dict[int, int]:
    """The channels of each array that a convolution slides over. Only along those are its tiles aligned.

    What it gives counts too, so that the elementwise kernels between two layers have nothing to transpose.
    """
    channels: dict[int, int] = {}
    for op in fusion.attributes["calls"].instructions if fusion.opcode == "fusion" else ():
        layer = as_layer(op) if op.opcode == "convolution" else None
        for role in (layer.image, layer.output) if layer else ():
            if role.array == RESULT:
                alike = (array for array, shape in enumerate(_array_shapes(fusion)) if shape.dims == op.dims)
                channels = dict.fromkeys(alike, role.dims[1]) | channels
            sources = post_order(op.operands[role.array :][:1], lambda x: x.operands if x.opcode in ELEMENTWISE else ())
            channels |= {x.attributes["number"]: role.dims[1] for x in sources if x.opcode == "parameter" and x.dims}
    return channels


def _wrapped(instruction: Instruction) -> Instruction:
    body = Computation(instruction.name)
    body.root = body.add(instruction.clone(body.add_parameter(operand.shape) for operand in instruction.operands))
    operands = [Instruction("parameter", operand.shape) for operand in instruction.operands]
    return Instruction("fusion", instruction.shape, operands, {"kind": "kLoop", "calls": body})


def _row_major_walk(shapes: Sequence[Shape]) -> Walk:
    """For an op that we cannot see into: only the last dimension of each array is walked well."""
    pace, accesses = Pace(Var("last", 0, 1), 1), []
    for array, shape in enumerate(shapes):
        last = significant(row_major(shape.rank), shape.dims)[:1]
        paces = tuple(pace if dim in last else None for dim in range(shape.rank))
        accesses.append(Access(array, shape, paces, shape.nbytes))
    return Walk(accesses, None)


def _jumps(index: Expr) -> list[tuple[Var, range]]:
    """The paces at which a part of the index is read from data anew, as periods along each axis."""
    found = []
    for node in reachable([variable.node for variable in index.variables if isinstance(variable, Indirect)]):
        if isinstance(node, Load):
            digits = ((_pace(atom.expr), atom.high + 1) for atom, _ in node.address.terms)
            found += [(pace.axis, range(pace.period, pace.period * base)) for pace, base in digits if pace]
        elif not isinstance(node, Compute):
            found += [(axis, range(axis.size)) for axis in node.axes]
    return found


def _pace(index: Expr) -> Pace | None:
    """The pace of the term that moves the index by the least."""
    terms = [(atom, abs(coefficient)) for atom, coefficient in index.terms if not isinstance(atom, Indirect)]
    if not terms:
        return None
    atom, _ = min(terms, key=lambda term: (term[1], term[0].low - term[0].high))
    if isinstance(atom, Var):
        return Pace(atom, 1)
    assert isinstance(atom, Division)
    inner = _pace(atom.base)
    return inner if inner is None or atom.remainder else Pace(inner.axis, inner.period * atom.divisor)
