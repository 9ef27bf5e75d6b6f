"""How a kernel's axes map to CTAs, loops and tiles."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hlo.indexing import Var
from hlo.kernel.analysis.accesses import contiguous_run, traffic
from hlo.kernel.ir import Compute, Kernel, Load, Node, Store
from hlo.ops import OPS

VECTOR_BYTES = 16  # a thread's widest load
SECTOR_BYTES = 32  # the least that memory delivers
LINE_BYTES = 128  # a cache line, the run from which memory is at full speed


@dataclass(frozen=True)
class Schedule:
    """An axis in `grid` is spread over CTAs. Any other is looped over, unless its block covers it."""

    blocks: Mapping[Var, int]  # powers of two, in the order of a tile's dimensions; an axis left out has a block of 1
    grid: tuple[Var, ...]  # slowest first
    num_warps: int = 4
    num_stages: int = 1
    unrolled: int = 1  # trips of a loop that are written out together
    whole_tiles: bool = False  # loads in loops repeat along the axes that they lack, so that threads exchange nothing
    is_scalar: bool = False  # no access takes a vector, so that neighbouring threads have neighbouring positions
    group: int = 1  # CTAs go down this many blocks of the grid's last axis but one before they move along the last
    tma: bool = False  # whether the operands of dots are read through tensor maps, where their addresses allow
    tma_results: bool = False  # and whether results are written through them
    persistent: int = 0  # if set, only this many CTAs are launched, and each goes through its share of the grid
    pieces: int = 1  # after its loops, a CTA with products finishes a tile in this many runs of its last dimension
    early: tuple[Load, ...] = ()  # their first tiles are read before all else, and before waiting for earlier kernels
    in_registers: tuple[Load, ...] = ()  # the matrix units take these A operands from there, not from shared memory
    skips: bool = False  # whether loops leave out the blocks that a mask hides, and mask only where they must
    descending: bool = False  # whether CTAs take the grid from its end

    def block(self, axis: Var) -> int:
        return self.blocks.get(axis, 1)

    def count(self, axis: Var) -> int:
        return -(-axis.size // self.block(axis))

    @property
    def ctas(self) -> int:
        return math.prod(map(self.count, self.grid))


class Stage(NamedTuple):
    kernel: Kernel
    schedule: Schedule


class Plan(NamedTuple):
    """One way to run a kernel: a launch, or more where reductions are split."""

    stages: tuple[Stage, ...]
    scratch_bytes: int = 0
    preparing: int = 0  # how many stages at the start only copy an operand into a better layout


class Offer(NamedTuple):
    seconds: float  # an estimate
    plan: Plan


def ceil_power(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


def floor_power(size: float) -> int:
    return 1 << (max(int(size), 1).bit_length() - 1)


def is_costly(node: Node) -> bool:
    """Whether the op is a long routine, of which every element in a thread's registers gets its own copy."""
    return isinstance(node, Compute) and OPS[node.opcode].flops > 4


def instructions(node: Node) -> float:
    """About how many each of a thread's elements takes."""
    return OPS[node.opcode].flops * (4 if node.dtype.bits > 32 else 1) if isinstance(node, Compute) else 2


def large_accesses(kernel: Kernel) -> list[Load | Store]:
    """The accesses that decide the kernel's speed, the largest first."""
    accesses = sorted(kernel.accesses, key=lambda access: -traffic(access))
    return [access for access in accesses if traffic(access) * 8 >= traffic(accesses[0])]


def fast_axes(kernel: Kernel) -> list[Var]:
    """The axes along which large accesses are contiguous."""
    fast = []
    for access in large_accesses(kernel):
        along = [axis for axis in kernel.axes if axis in access.address.variables and contiguous_run(access, axis) > 1]
        fast += [max(along, key=lambda axis: contiguous_run(access, axis))] if along else []
    return list(dict.fromkeys(fast))


class Tiler:
    """Gives axes their blocks one at a time, so that no value's tile outgrows a budget."""

    def __init__(self, kernel: Kernel, budget: int) -> None:
        self.kernel, self.budget = kernel, budget
        self.shapes = {node.axes for node in kernel.nodes} | {c.axes | {c.axis} for c in kernel.axis_ops}
        self.chosen: dict[Var, int] = {}

    def tile(self, containing: Var | None = None) -> int:
        shapes = (axes for axes in self.shapes if containing is None or containing in axes)
        return max((math.prod(self.chosen.get(axis, 1) for axis in axes) for axes in shapes), default=1)

    def room(self, axis: Var) -> int:
        """The block that the budget leaves for an axis even if the tile covers all the others."""
        return self.budget // math.prod(ceil_power(other.size) for other in self.kernel.axes if other != axis)

    def fix(self, axis: Var, block: int) -> None:
        self.chosen.setdefault(axis, block)

    def fill(self, axis: Var, limit: float = math.inf) -> None:
        self.fix(axis, floor_power(min(ceil_power(axis.size), limit, self.budget // self.tile(axis))))

    def blocks(self) -> dict[Var, int]:
        return {axis: self.chosen[axis] for axis in self.kernel.axes if self.chosen.get(axis, 1) > 1}
