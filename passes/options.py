"""What a compilation is asked for, and the machine that it is for."""

from dataclasses import dataclass, field, replace
from typing import Literal

from hlo.ir import Instruction
from hlo.passes.fuel import Fuel

Numerics = Literal["default", "strict"]
Mode = Literal["default", "fast-compile", "max-autotune"]


@dataclass(frozen=True)
class Target:
    """The figures that cost models and schedules need. Rates are for the whole machine."""

    platform: Literal["gpu", "cpu"]
    architecture: int  # CUDA's compute capability times ten; on a CPU, the bits in a vector
    units: int  # multiprocessors or cores
    bytes_per_second: float
    ops_per_second: float  # simple f32 elementwise ops
    matrix_flops_per_second: float  # on 16-bit floats for a GPU, on f32 for a CPU
    launch_seconds: float  # what one more kernel costs
    local_bytes: int  # shared memory for one program, or a core's own cache
    device: int | None = None  # the GPU of this machine that these figures are from, on which kernels can be tuned

    def share(self, fraction: float) -> "Target":
        """What one kernel has of the machine while others run beside it."""
        units = max(round(fraction * self.units), 1)
        return replace(
            self,
            units=units,
            bytes_per_second=self.bytes_per_second * units / self.units,
            ops_per_second=self.ops_per_second * units / self.units,
            matrix_flops_per_second=self.matrix_flops_per_second * units / self.units,
        )


H100 = Target("gpu", 90, 132, 3.0e12, 3.0e13, 7.0e14, 2.0e-6, 227 * 1024)


@dataclass(frozen=True)
class Options:
    target: Target = H100
    numerics: Numerics = "default"
    mode: Mode = "default"
    fuel: Fuel | None = field(default=None, compare=False, repr=False)

    @property
    def strict(self) -> bool:
        return self.numerics == "strict"

    def allows(self, rewrite: str, instruction: Instruction) -> bool:
        """Ask just before each rewrite that the program would also run without."""
        return self.fuel is None or self.fuel.spend(rewrite, instruction)
