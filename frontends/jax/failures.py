"""Turns an error of JAX's runtime into one of ours, where we know more than it says."""

import re
from collections.abc import Callable, Sequence

import jax

from hlo import errors
from hlo.frontends.jax.primitive import Part

_OURS = {name: kind for name, kind in vars(errors).items() if name.endswith("Error")}
_RAISED = re.compile(rf"^(?:hlo\.errors\.)?({'|'.join(_OURS)}): (.*)", re.MULTILINE)


class OutOfMemoryError(errors.OutOfMemoryError, jax.errors.JaxRuntimeError):  # type: ignore[misc]
    """The device had no room for a call's results and temporary values."""


def explain_failure(error: Exception, parts: Callable[[], Sequence[Part]]) -> errors.HloError | None:
    """A clearer error, if there is one. `parts` is asked only when memory ran out."""
    if isinstance(error, errors.HloError):
        return None
    if raised := _RAISED.search(str(error)):  # what a callback raises crosses XLA as text
        ours: errors.HloError = _OURS[raised[1]](raised[2])
        return ours
    if "RESOURCE_EXHAUSTED" in str(error):
        return OutOfMemoryError(f"{error}\n{_describe_memory(parts())}")
    return None


def _describe_memory(parts: Sequence[Part]) -> str:
    from hlo.frontends.report import build_report  # most programs never need to import it
    from hlo.frontends.report.units import bytes_text

    report = build_report(parts, [])
    lines = [
        f"The call needs {bytes_text(report.peak_bytes)} at its peak, and {bytes_text(report.temp_bytes)} for "
        "temporary values. The largest buffers at the peak:"
    ]
    for value in report.largest_values:
        place = f" from {value.source.file}:{value.source.line}" if value.source else ""
        lines.append(f"{bytes_text(value.bytes):>10}  {value.shape} {value.name}{place}")
    return "\n".join(lines)
