"""What a compilation is asked for, the machine that it is for, and its context."""

from dataclasses import dataclass, field
from typing import Literal

from hlo.ir import Instruction
from hlo.passes.context import Context
from hlo.passes.fuel import Fuel
from hlo.passes.target import GENERIC, MEMORY_BOUND, CostModel, Target

Numerics = Literal["default", "strict"]
Mode = Literal["default", "fast-compile", "max-autotune"]


@dataclass(frozen=True)
class Options:
    """`backends.compile.options_for` fills in a back end's target and cost model."""

    target: Target = GENERIC
    numerics: Numerics = "default"
    mode: Mode = "default"
    fuel: Fuel | None = field(default=None, compare=False, repr=False)
    cost: CostModel = field(default=MEMORY_BOUND, compare=False, repr=False)
    context: Context = field(default_factory=Context, compare=False, repr=False)

    @property
    def strict(self) -> bool:
        return self.numerics == "strict"

    def allows(self, rewrite: str, instruction: Instruction) -> bool:
        """Ask just before each rewrite that the program would also run without."""
        return self.fuel is None or self.fuel.spend(rewrite, instruction)
