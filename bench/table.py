"""Rows as text."""

import statistics
from collections import Counter
from collections.abc import Sequence

from bench.trial import JAX, OURS, Row
from hlo.backends.runtime.activity import CompileTime

_KERNELS_SHOWN = 25
_COLUMNS = {
    "workload": -32,
    "us": 10,
    "jax.jit us": 11,
    "speed-up": 9,
    "target": 7,
    "of floor": 9,
    "kernels": 8,
    "temp MB": 8,
    "jit's MB": 9,
    "compile s": 10,
    "jit's s": 8,
    "error": 8,
    "jit's": 8,
}


def _line(cells: Sequence[str]) -> str:
    return "".join(cell.ljust(-w) if w < 0 else cell.rjust(w) for cell, w in zip(cells, _COLUMNS.values(), strict=True))


def _number(value: float | None, style: str, scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, style)


def header() -> str:
    return _line(list(_COLUMNS))


def render(row: Row) -> str:
    if row.failure:
        return f"{row.name:32}FAILED: {row.failure}"
    cells = [
        row.name,
        *(_number(row.times_us.get(who), ".1f") for who in (OURS, JAX)),
        "~" * row.speedup_is_from_record + _number(row.speedup, ".2f"),
        _number(row.target, ".2f"),
        _number(row.floor_us, ".0%", 1 / row.times_us[OURS]),
        _number(row.kernels, ".0f"),
        *(_number(row.temp_bytes.get(who), ".0f", 1e-6) for who in (OURS, JAX)),
        *(_number(row.compile_seconds.get(who), ".1f") for who in (OURS, JAX)),
        *(_number(row.errors.get(who), ".1e") for who in (OURS, JAX)),
    ]
    notes = [f"{who} {us:.1f} us" for who, us in row.times_us.items() if who not in (OURS, JAX)]
    if "warm" in row.compile_seconds:
        notes.append(f"warm start {row.compile_seconds['warm']:.1f} s")
    if row.hosted:
        notes.append(f"hosts {' '.join(row.hosted)}")
    if _is_slow_to_compile(row):
        notes.insert(0, "slow first call")
    if row.accurate is False:
        notes.insert(0, "INACCURATE")
    elif _misses_target(row):
        notes.insert(0, "below target")
    return "\n".join([f"{_line(cells)}  {', '.join(notes)}".rstrip(), *_phases(row), *_profile(row)])


def _misses_target(row: Row) -> bool:
    return row.speedup is not None and row.target is not None and row.speedup < row.target


def _is_slow_to_compile(row: Row) -> bool:
    return row.compile_limit is not None and row.compile_seconds[OURS] > row.compile_limit


def _phases(row: Row) -> list[str]:
    is_wanted = row.device_us is not None or row.hosted or _is_slow_to_compile(row)
    return [f"    first call: {CompileTime(row.phases, row.slowest_builds)}"] if is_wanted else []


def _profile(row: Row) -> list[str]:
    if row.device_us is None:
        return []
    times: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for kernel in row.profile:
        times[kernel["name"]] = times.get(kernel["name"], 0) + kernel["us"]
        calls[kernel["name"]] += kernel["calls"]
    slowest = sorted(times, key=lambda name: -times[name])[:_KERNELS_SHOWN]
    lines = [f"    {times[name]:10.1f} us {calls[name]:6} x  {name}" for name in slowest]
    return [f"    {row.device_us:10.1f} us on the device, of which:", *lines]


def summary(rows: Sequence[Row]) -> str:
    counted = [row.speedup for row in rows if row.speedup and row.accurate is not False]
    parts = [next((row.device for row in rows if row.device), "no device")]
    if counted:
        mean = statistics.geometric_mean(counted)
        parts.append(f"geometric mean speed-up {mean:.2f} over {len(counted)} of {len(rows)}, least {min(counted):.2f}")
    parts.append(f"{sum(map(_misses_target, rows))} below target")
    if ratios := [row.compile_seconds[OURS] / row.compile_seconds[JAX] for row in rows if row.compile_limit]:
        mean, slow = statistics.geometric_mean(ratios), sum(map(_is_slow_to_compile, rows))
        parts.append(f"first calls take {mean:.2f} times jax.jit's, at most {max(ratios):.2f}, and {slow} are too slow")
    if any(row.speedup_is_from_record for row in rows):
        parts.append("~ is against the time of jax.jit that targets.tsv records for an H100")
    if any(row.accurate is None and not row.failure for row in rows):
        parts.append("accuracy not checked")
    return "; ".join(parts)
