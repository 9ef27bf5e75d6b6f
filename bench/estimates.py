"""The cost model against measured kernels: how far off it is for each kind, and the fusions where it is worst.

python -m bench @real @assorted --quick --profile --json rows.json
python -m bench.estimates rows.json
"""

import argparse
import json
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hlo.ir import Instruction
from hlo.kernel.ir import Kernel, Refusal
from hlo.passes.fusion import kinds
from hlo.passes.options import Options

_SHORTEST_US = 5  # a shorter kernel's time is mostly its launch


class Sample(NamedTuple):
    """One fusion, with its times for one call."""

    program: str
    fusion: str
    kind: str
    measured_us: float
    estimate_us: float
    share: float  # of its program's time

    @property
    def ratio(self) -> float:
        return self.measured_us / self.estimate_us


def estimate_us(fusion: Instruction, options: Options) -> float | None:
    """What fusion expected one call to take. Loops, packs and attention are not made by that estimate."""
    lowered = kinds.lowered(fusion, options) if fusion.opcode == "fusion" else None
    try:
        return 1e6 * options.cost.kernel_seconds(lowered, options.target) if isinstance(lowered, Kernel) else None
    except Refusal:
        return None


def samples(row: dict[str, Any]) -> Iterator[Sample]:
    launches: dict[str, list[dict[str, Any]]] = {}
    for launch in row["profile"]:
        launches.setdefault(launch["instruction"], []).append(launch)
    total = sum(launch["us"] for launch in row["profile"])
    for name, own in launches.items():
        spent, calls = sum(launch["us"] for launch in own), own[0]["calls"]
        if own[0].get("estimate_us") and calls and spent >= _SHORTEST_US * calls:
            yield Sample(row["name"], name, own[0]["kind"], spent / calls, own[0]["estimate_us"], spent / total)


def report(found: Iterable[Sample], worst: int) -> Iterator[str]:
    found = list(found)
    yield "measured time over estimate, by kind: count, median, and the lowest and highest tenth"
    for kind in sorted({sample.kind for sample in found}):
        ratios = sorted(sample.ratio for sample in found if sample.kind == kind)
        low, high = ratios[len(ratios) // 10], ratios[-1 - len(ratios) // 10]
        yield f"  {kind:16} {len(ratios):5} {statistics.median(ratios):6.2f} {low:6.2f} {high:6.2f}"
    yield "the worst, by the share of their program's time that the estimate missed"
    for sample in sorted(found, key=lambda sample: sample.share * (1 / sample.ratio - 1))[:worst]:
        times = f"{sample.measured_us:9.1f} us against {sample.estimate_us:8.1f}"
        yield f"  {sample.program:28} {sample.fusion:28} {times} {sample.share:5.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="rows from the bench, with --profile")
    parser.add_argument("--worst", type=int, default=20, help="how many fusions to list")
    flags = parser.parse_args()
    rows = (row for file in flags.files for row in json.loads(file.read_text()))
    print(*report((sample for row in rows for sample in samples(row)), flags.worst), sep="\n")


if __name__ == "__main__":
    main()
