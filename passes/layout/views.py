"""Instructions that only rearrange an array, and the layouts under which they move nothing."""

from __future__ import annotations

from collections.abc import Sequence

from hlo.ir import Instruction
from hlo.shape import row_major

Layout = tuple[int, ...]  # from minor to major


def view_steps(instruction: Instruction) -> list[Instruction] | None:
    """The transposes, reshapes and copies that an instruction consists of, first to last, if that is all it does."""
    if len(instruction.operands) != 1 or instruction.shape.is_tuple or not instruction.shape.nbytes:
        return None
    if instruction.opcode != "fusion":
        return [instruction] if instruction.opcode in _VIEWS else None
    steps, step = [], instruction.attributes["calls"].root
    while step.opcode in _VIEWS:
        steps.append(step)
        step = step.operands[0]
    return steps[::-1] if step.opcode == "parameter" else None


_VIEWS = ("transpose", "reshape", "copy")


def result_layout(steps: Sequence[Instruction], layout: Layout | None) -> Layout | None:
    """The layout under which a view's result is the same bytes as its operand, if there is one."""
    for step in steps:
        if layout is not None and step.opcode == "transpose":
            layout = tuple(map(step.attributes["dimensions"].index, layout))
        elif layout is not None and step.opcode == "reshape":
            layout = _reshaped(step.operands[0].dims, step.dims, layout)
    return layout


def operand_layout(steps: Sequence[Instruction], layout: Layout | None) -> Layout | None:
    """The inverse of `result_layout`."""
    for step in reversed(steps):
        if layout is not None and step.opcode == "transpose":
            layout = tuple(step.attributes["dimensions"][dim] for dim in layout)
        elif layout is not None and step.opcode == "reshape":
            layout = _reshaped(step.dims, step.operands[0].dims, layout)
    return layout


def significant(layout: Layout, dims: Sequence[int]) -> Layout:
    """Without the dimensions of size one, whose position makes no difference."""
    return tuple(dim for dim in layout if dims[dim] != 1)


def _reshaped(old: Sequence[int], new: Sequence[int], layout: Layout) -> Layout | None:
    """A reshape regroups runs of dimensions. Each run must lie together and in order, but the runs may be in any."""
    old_runs, new_runs = _runs(old, new), _runs(new, old)
    position, stored = 0, significant(layout, old)
    result: list[int] = []
    while position < len(stored):
        number = next((n for n, run in enumerate(old_runs) if stored[position : position + len(run)] == run), None)
        if number is None:
            return None
        result += new_runs[number]
        position += len(old_runs[number])
    if result == sorted(result, reverse=True):
        return row_major(len(new))
    return (*result, *(dim for dim in row_major(len(new)) if new[dim] == 1))


def _runs(dims: Sequence[int], other: Sequence[int]) -> list[Layout]:
    """The dimensions from last to first, cut wherever `other` also has a boundary."""
    boundaries, size = set(), 1
    for length in reversed(other):
        size *= length
        boundaries.add(size)
    runs, run, size = [], [], 1
    for dim in significant(row_major(len(dims)), dims):
        run.append(dim)
        size *= dims[dim]
        if size in boundaries:
            runs.append(tuple(run))
            run = []
    return runs
