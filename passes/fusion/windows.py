"""Turns a stack of overlapping windows of one array into a gather, which a kernel can read where it needs it.

As a concatenation, each element would test every window, so the stack would be stored: many times the array's size.
"""

from collections.abc import Iterator
from itertools import accumulate
from operator import add

from hlo.builder import Builder
from hlo.dtypes import S32
from hlo.ir import Instruction, Module
from hlo.passes.fusion.outline import scheduled_computations
from hlo.passes.options import Options

_LEAST_GROWTH = 8  # a kernel takes a shorter stack as it is

Start = tuple[int, ...]


def gather_stacked_windows(module: Module, options: Options) -> bool:
    """Ensures that no concatenation stacks windows of one array into many times its size."""
    changed = False
    for computation in scheduled_computations(module):
        for op in [op for op in computation.instructions if op.opcode == "concatenate"]:
            if (found := _windows(op)) and options.allows("gather_windows", op):
                computation.replace(op, _gathered(Builder(computation, op.metadata), op, *found))
                changed = True
    return changed


def _gathered(build: Builder, stack: Instruction, source: Instruction, starts: list[Start]) -> Instruction:
    dims = tuple(dim for dim in range(stack.shape.rank) if dim not in stack.attributes["dimensions"])
    return build.op(
        "gather",
        source,
        build.constant(starts, S32),
        offset_dims=dims,
        collapsed_slice_dims=(),
        start_index_map=tuple(range(len(dims))),
        index_vector_dim=1,
        slice_sizes=tuple(stack.dims[dim] for dim in dims),
    )


def _windows(stack: Instruction) -> tuple[Instruction, list[Start]] | None:
    """The array that they are all cut from, and where each begins."""
    (dim,) = stack.attributes["dimensions"]
    sizes = stack.dims[:dim] + stack.dims[dim + 1 :]
    if not sizes or any(part.opcode != "reshape" or part.operands[0].dims != sizes for part in stack.operands):
        return None
    cuts = [_cut(part.operands[0]) for part in stack.operands]
    source = max((whole for whole, _ in cuts), key=lambda whole: whole.shape.size)
    if not 0 < _LEAST_GROWTH * source.shape.size <= stack.shape.size or max(source.dims) >= 2**31:
        return None
    places = _places(source)
    if any(whole not in places for whole, _ in cuts):
        return None
    return source, [tuple(map(add, places[whole], start)) for whole, start in cuts]


def _cut(window: Instruction) -> tuple[Instruction, Start]:
    if window.opcode == "slice" and all(each.stride == 1 for each in window.attributes["slice"]):
        return window.operands[0], tuple(each.start for each in window.attributes["slice"])
    return window, (0,) * window.shape.rank


def _places(source: Instruction) -> dict[Instruction, Start]:
    """Where each array that it is padded or joined from lies in it. A window inside one has become a slice of that."""
    places = {source: (0,) * source.shape.rank}
    pending = [source]
    while pending:
        whole = pending.pop()
        for part, start in _parts(whole):
            if part not in places:
                places[part] = tuple(map(add, places[whole], start))
                pending.append(part)
    return places


def _parts(whole: Instruction) -> Iterator[tuple[Instruction, Start]]:
    if whole.opcode == "concatenate":
        (dim,) = whole.attributes["dimensions"]
        for part, first in zip(whole.operands, accumulate((x.dims[dim] for x in whole.operands), initial=0)):
            yield part, tuple(first * (each == dim) for each in range(whole.shape.rank))
    elif whole.opcode == "pad":
        padding = whole.attributes["padding"]
        if all(min(pad.low, pad.high) >= 0 and not pad.interior for pad in padding):
            yield whole.operands[0], tuple(pad.low for pad in padding)
