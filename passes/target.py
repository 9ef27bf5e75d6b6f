"""What passes may know of the machine: its rates, its capabilities, and what a kernel would cost on it.

A back end supplies both records. It subclasses `Target` for the figures that only its own schedules need.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from hlo.kernel.analysis.accesses import bytes_moved
from hlo.kernel.ir import Kernel, Refusal
from hlo.kernel.loops.ir import LoopKernel


@dataclass(frozen=True, kw_only=True)
class Target:
    """Rates are for the whole machine."""

    units: int  # multiprocessors or cores
    bytes_per_second: float
    ops_per_second: float  # simple f32 elementwise ops
    matrix_flops_per_second: float  # on floats of `matrix_bits`
    launch_seconds: float  # what one more kernel costs
    local_bytes: int  # shared memory for one CTA, or a core's own cache
    matrix_bits: int = 32  # narrower operands are widened to this

    has_matrix_units: bool = False  # products run in tiles, so their layouts matter and they can be chained on chip
    has_atomics: bool = False  # a scatter runs in parallel, so updates of one place contend
    packs_kernels: bool = False  # independent kernels can share a launch
    scans_any_row: bool = False  # one kernel can scan or sort a row of any length
    has_cheap_steps: bool = False  # a long chain of small dependent steps leaves little of the machine idle
    favours_recomputation: bool = False  # cheap values are computed again faster than they are read
    factorizes_on_chip: bool = False  # it has the on-chip routines of `hlo.routines`
    libraries: Container[str] = frozenset()  # that its library routines may call

    def share(self, fraction: float) -> Self:
        """What one kernel has of the machine while others run beside it."""
        units = max(round(fraction * self.units), 1)
        return replace(
            self,
            units=units,
            bytes_per_second=self.bytes_per_second * units / self.units,
            ops_per_second=self.ops_per_second * units / self.units,
            matrix_flops_per_second=self.matrix_flops_per_second * units / self.units,
        )


class CostModel(NamedTuple):
    """Each function raises `Refusal` for a kernel that the back end would not run well."""

    kernel_seconds: Callable[[Kernel, Target], float]
    trip_seconds: Callable[[LoopKernel, Target], float]  # of the outermost loop in a loop kernel


def _memory_seconds(kernel: Kernel, target: Target) -> float:
    return target.launch_seconds + bytes_moved(kernel) / target.bytes_per_second


def _no_loop_kernels(kernel: LoopKernel, target: Target) -> float:
    raise Refusal("this back end runs no loop as one kernel")


# What `Options` holds until a back end has been chosen: no capabilities, and only memory and launches cost anything.
GENERIC = Target(
    units=1,
    bytes_per_second=1e10,
    ops_per_second=1e10,
    matrix_flops_per_second=1e10,
    launch_seconds=1e-6,
    local_bytes=1 << 18,
)
MEMORY_BOUND = CostModel(_memory_seconds, _no_loop_kernels)
