"""Why a large intermediate reaches memory."""

from collections.abc import Sequence

from hlo import marks
from hlo.ir import Instruction
from hlo.passes.context import Context

LARGE_BYTES = 1 << 20
OVER_BUDGET = "fusion had spent its budget of compile time"


def record(fusion: Instruction, refusals: Sequence[str], context: Context) -> None:
    if refusals and fusion.shape.nbytes >= LARGE_BYTES:
        context.refuse(marks.NOT_FUSED, fusion, "; ".join(refusals[-2:]))
    elif OVER_BUDGET in refusals:
        context.refuse(marks.NOT_FUSED, fusion, OVER_BUDGET)


def why_not_fused(fusion: Instruction) -> str | None:
    """Why the fusion's result was not merged into its consumers, if that was tried."""
    return marks.NOT_FUSED.of(fusion)


def why_not_attention(fusion: Instruction) -> str | None:
    """Why a softmax between two matrix products, part of which is in this fusion, did not become one kernel."""
    return next(filter(None, map(marks.NOT_ATTENTION.of, fusion.attributes["calls"].instructions)), None)
