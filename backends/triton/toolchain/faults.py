"""The known faults of Triton and ptxas that would give wrong results, each with its repair and its reproducer.

A repair that changes a kernel signs its PTX, so a test can see that it still finds its pattern under each release.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from hlo.backends.triton.toolchain import repairs

Version = tuple[int, int]


class Fault(NamedTuple):
    name: str  # also that of its reproducer in tests/runtime/test_faults.py
    tool: Literal["Triton", "ptxas"]
    seen_in: str
    description: str
    repair: Callable[[str, str], str] | None  # from the PTX and the TTGIR; None where our code avoids the fault
    # Only for a fault that `hazards` would still find: the first release whose code is left as it is.
    repaired_before: Version | None = None


FAULTS = (  # in the order in which they are repaired
    Fault(
        "dropped negation",
        "ptxas",
        "12.8, 12.9",
        "a negation is dropped before an integer minimum or maximum",
        lambda ptx, _: repairs.without_negations(ptx),
    ),
    Fault(
        "lost constant",
        "ptxas",
        "12.8, 12.9",
        "a sum of two pairs of 16-bit integers, as of small indices, loses its constant term",
        lambda ptx, _: repairs.without_packed_integers(ptx),
    ),
    Fault(
        "unwritten descriptor",
        "ptxas",
        "12.8",
        "where tiles of two layouts take turns at one address, the second is read through an unwritten register",
        lambda ptx, _: repairs.with_descriptors_apart(ptx),
    ),
    Fault(
        "missing barrier",
        "Triton",
        "3.6",
        "one group of four warps overwrites shared memory that another's product still reads",
        lambda ptx, _: repairs.with_barriers(ptx),
    ),
    Fault(
        "missing buffer",
        "Triton",
        "3.6",
        "if a loop reads a product's operand for something else too, a later trip's copy overwrites it too early",
        lambda ptx, ttgir: repairs.with_whole_waits(ptx) if repairs.lacks_a_buffer(ttgir) else ptx,
    ),
    Fault(
        "registers in flight",
        "Triton",
        "3.6",
        "a loop's next trip overwrites registers that a matrix product still reads",
        lambda ptx, _: repairs.with_whole_waits(ptx) if repairs.reads_registers(ptx) else ptx,
    ),
    Fault(
        "reused registers",
        "ptxas",
        "12.8, 12.9",
        "the registers of an operand that all trips of a loop share are reused inside the loop",
        lambda ptx, _: repairs.with_held_a_operands_kept(ptx),
        repaired_before=(13, 0),
    ),
    Fault(
        "lost f8 byte",
        "ptxas",
        "12.8",
        "a packed conversion to f8 loses a byte, so we convert with integer arithmetic",
        None,
    ),
    Fault(
        "sum of maxima",
        "Triton",
        "3.6",
        "its thread-locality pass mistakes a sum of maxima for one reduction, so it is switched off",
        None,
    ),
)


def signature(fault: Fault) -> str:
    return f"// repaired: {fault.name}\n"


def repair(ptx: str, ttgir: str, versions: dict[str, Version]) -> str:
    """`versions` has that of each tool."""
    for fault in FAULTS:
        is_fixed = fault.repaired_before and versions[fault.tool] >= fault.repaired_before
        if fault.repair and not is_fixed and (repaired := fault.repair(ptx, ttgir)) != ptx:
            ptx = f"{repaired}\n{signature(fault)}"
    return ptx
