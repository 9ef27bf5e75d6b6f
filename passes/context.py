"""What one compilation has worked out so far. Only its `memo` outlives the compilation."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from hlo.ir import Instruction
from hlo.kernel.ir import Kernel, Refusal
from hlo.kernel.lower.kernel import lower_fusion
from hlo.marks import Label
from hlo.passes.memo import Memo
from hlo.passes.simplify.structure import kernel_key

T = TypeVar("T")


class Refused(NamedTuple):
    """An optimisation that was tried and not made."""

    mark: Label  # which one
    instruction: str  # as an error message names it
    reason: str


class Context:
    """Results are kept by a fusion's structure, shapes and layouts. So equal fusions, as in a model's repeated layers,
    share them, and a fusion that a pass has changed never gets stale ones.
    """

    def __init__(self, memo: Memo | None = None) -> None:
        self.memo = memo
        self.refusals: list[Refused] = []
        self._results: dict[Hashable, dict[Hashable, Any]] = {}

    def once(self, analysis: Hashable, fusion: Instruction, work_out: Callable[[], T]) -> T:
        """The result of the named analysis of a fusion. A `Refusal` is remembered too."""
        results = self._results.setdefault(kernel_key(fusion), {})
        if analysis not in results:
            try:
                results[analysis] = work_out()
            except Refusal as refusal:
                results[analysis] = refusal
        result: T = results[analysis]
        if isinstance(result, Refusal):
            raise result
        return result

    def kernel(self, fusion: Instruction, *, strict: bool = False) -> Kernel:
        """The kernel IR of a fusion that holds neither a loop nor other fusions."""
        return self.once(("kernel", strict), fusion, lambda: lower_fusion(fusion, strict=strict))

    def record_time(self, fusion: Instruction, seconds: float) -> None:
        self._results.setdefault(kernel_key(fusion), {})["seconds"] = seconds

    def measured(self, fusion: Instruction) -> float | None:
        """The seconds that the fusion's chosen kernels took on the device, if they were timed."""
        return self._results.get(kernel_key(fusion), {}).get("seconds")

    def record_build_failure(self, fusion: Instruction) -> None:
        self._results.setdefault(kernel_key(fusion), {})["failed to build"] = True

    def failed_to_build(self, fusion: Instruction) -> bool:
        """Whether the toolchain built none of the fusion's candidates."""
        return "failed to build" in self._results.get(kernel_key(fusion), {})

    def refuse(self, mark: Label, op: Instruction, reason: str) -> None:
        """Record why. The mark carries the reason into dumps and stored executables, where reports read it."""
        self.refusals.append(Refused(mark, op.describe(), reason))
        mark.set(op, reason)
