"""Runs each model in a process of its own, and prints the table."""

import argparse
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from operator import attrgetter

from bench import processes
from bench.pytorch.trial import EAGER, GRAPHS, INDUCTOR, OURS, Plan, Row, job

_KERNELS_SHOWN = 30
_PEERS = {"eager": EAGER, "default": INDUCTOR, "reduce-overhead": GRAPHS}
_ROUNDING_OF_F32 = 1e-5  # an error below this is no fault, however exact eager PyTorch happens to be


def _speedup(row: Row) -> float | None:
    peers = [time for who, time in row.times_us.items() if who != OURS]
    return min(peers) / row.times_us[OURS] if peers else None


def _is_inaccurate(row: Row) -> bool:
    return EAGER in row.errors and not row.errors[OURS] <= max(2 * row.errors[EAGER], _ROUNDING_OF_F32)


def _render(row: Row) -> str:
    if row.failure:
        return f"{row.name:20}FAILED: {row.failure}"
    speedup = f"{_speedup(row):.2f} times the best peer" if _speedup(row) else ""
    lines = [f"{row.name:20}{speedup}{'  INACCURATE' * _is_inaccurate(row)}"]
    for who, time in row.times_us.items():
        error = f"{row.errors[who]:9.1e} error" if who in row.errors else ""
        peak = f"{row.peak_bytes[who] / 1e6:8.0f} MB at the peak" if who in row.peak_bytes else ""
        lines.append(f"    {who:16}{time:10.0f} us{row.first_call_seconds[who]:7.1f} s first call{error}{peak}")
    if row.profile:
        lines.append(f"    {sum(time for _, time, _ in row.profile):10.1f} us on the device, of which:")
        lines += [f"    {time:10.1f} us {calls:6} x  {name:.110}" for name, time, calls in row.profile[:_KERNELS_SHOWN]]
    return "\n".join(lines)


def run(names: Sequence[str], given: argparse.Namespace) -> int:
    peers = () if given.no_peers or given.quick else tuple(_PEERS[mode] for mode in given.torch or _PEERS)
    plan = Plan(
        options={"backend": given.backend, "mode": given.mode, "numerics": given.numerics},
        peers=peers,
        small=given.small,
        check=not (given.no_check or given.quick),
        profile=given.profile,
        warm=given.warm,
    )
    rows = []
    for row in processes.run([job(name, plan) for name in names], given.jobs, given.patience):
        rows.append(row)
        print(_render(row), flush=True)
        if given.json:
            given.json.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n", encoding="utf-8")
    if speedups := [speedup for row in rows if not _is_inaccurate(row) and (speedup := _speedup(row))]:
        mean, least = statistics.geometric_mean(speedups), min(speedups)
        device = next(row.device for row in rows if row.device)
        print(f"{device}; geometric mean speed-up {mean:.2f} over {len(speedups)} of {len(rows)}, least {least:.2f}")
    for title, figures in (("peak memory", attrgetter("peak_bytes")), ("first call", attrgetter("first_call_seconds"))):
        if ratios := {
            row.name: figures(row)[OURS] / figures(row)[INDUCTOR] for row in rows if INDUCTOR in figures(row)
        }:
            worst = max(ratios, key=ratios.__getitem__)
            print(f"{title} at most {ratios[worst]:.2f} times Inductor's, in {worst}")
    return int(any(row.failure or _is_inaccurate(row) for row in rows))
