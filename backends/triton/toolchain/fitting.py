"""Whether compiled kernels suit a GPU. What a kernel needs is known for sure only once it is compiled."""

from collections.abc import Iterable
from itertools import islice

from hlo.backends.runtime.binary import Binary
from hlo.backends.runtime.program import FusionCode, TritonCode
from hlo.backends.triton.targets import GpuTarget
from hlo.backends.triton.toolchain import build

# Of spill stores in a thread's code. The H100's fastest tiles have up to about half of this, outside their main loops.
MOST_SPILL_BYTES = 512
_MOST_TRIED_FOR_SPILLS = 4  # a kernel that spills is also slow to compile, so the search is short


def spill_bytes(code: FusionCode, target: GpuTarget) -> int | None:
    """Of its worst kernel; or None if one does not compile, or needs more shared memory than there is."""
    kernels = [call.code for call in code.calls if isinstance(call.code, TritonCode)]
    outcomes = build.try_build(kernels, target.architecture)
    fitting = [each for each in outcomes if isinstance(each, Binary) and each.shared_bytes <= target.local_bytes]
    return max((each.spill_bytes for each in fitting), default=0) if len(fitting) == len(kernels) else None


def best_fit(candidates: Iterable[FusionCode], target: GpuTarget) -> FusionCode | None:
    """The first that fits and does not spill badly; failing that, the one of the first few that spills least."""
    measured = ((spill_bytes(code, target), code) for code in candidates)
    spilling = []
    for spilled, code in islice(((n, code) for n, code in measured if n is not None), _MOST_TRIED_FOR_SPILLS):
        if spilled <= MOST_SPILL_BYTES:
            return code
        spilling.append((spilled, code))
    return min(spilling, key=lambda pair: pair[0])[1] if spilling else None
