"""Figures, shapes and source lines as a reader wants them."""

from collections.abc import Sequence
from pathlib import PurePath

from hlo.ir import Frame
from hlo.shape import Shape

_SHOWN_ELEMENTS = 3
_SHOWN_LINES = 4


def _scaled(value: float, units: Sequence[str]) -> str:
    step = 0
    while value >= 999.5 and step < len(units) - 1:
        value, step = value / 1000, step + 1
    return f"{value:.3g} {units[step]}".rstrip() if value < 999.5 else f"{value:.0f} {units[step]}"


def bytes_text(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def count_text(count: int) -> str:
    return _scaled(count, ("", "k", "M", "G", "T"))


def seconds_text(seconds: float) -> str:
    return _scaled(round(seconds * 1e9), ("ns", "us", "ms", "s"))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def shape_text(shape: Shape) -> str:
    """Without layouts, and with a long tuple cut short."""
    if not shape.is_tuple:
        return f"{shape.dtype}[{','.join(map(str, shape.dims))}]"
    rest = len(shape.elements) - _SHOWN_ELEMENTS
    return f"({', '.join([*map(shape_text, shape.elements[:_SHOWN_ELEMENTS]), *[f'{rest} more'] * (rest > 0)])})"


def sources_text(frames: Sequence[Frame]) -> str:
    """The first few, as `model.py:12,14 loss.py:3`."""
    lines: dict[str, list[str]] = {}
    for frame in frames[:_SHOWN_LINES]:
        lines.setdefault(frame.file, []).append(str(frame.line))
    places = [f"{PurePath(file).name}:{','.join(numbers)}" for file, numbers in lines.items()]
    return " ".join(places + ["..."] * (len(frames) > _SHOWN_LINES))


def scopes_text(scopes: Sequence[str]) -> str:
    return f"{scopes[0]} and {len(scopes) - 1} more" if len(scopes) > 1 else "".join(scopes)


def source_text(frame: Frame | None) -> str:
    return sources_text([frame] if frame else [])
