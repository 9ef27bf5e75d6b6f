"""Questions that rules ask about instructions, and the canonical way to build a broadcast."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlo.builder import Builder
from hlo.ir import Instruction


def scalar_source(x: Instruction) -> Instruction | None:
    """The scalar that fills `x`, if `x` is one or is made by repeating one."""
    while x.shape.dims and x.opcode in ("broadcast", "reshape"):
        x = x.operands[0]
    return None if x.shape.dims or x.shape.is_tuple else x


def splat_value(x: Instruction) -> float | None:
    """The real constant that fills `x`, as a Python bool, int or float."""
    source = scalar_source(x)
    if source is None or source.opcode != "constant" or source.dtype.is_complex:
        return None
    literal = source.attributes.get("literal")
    return None if literal is None else literal.value.item()


def is_positive_zero(x: Instruction) -> bool:
    value = splat_value(x)
    return value is not None and value == 0 and math.copysign(1, value) > 0


def either_order(x: Instruction) -> Iterator[tuple[Instruction, Instruction]]:
    """The two operands of a commutative op, both ways round."""
    left, right = x.operands
    yield left, right
    yield right, left


class Broadcast(NamedTuple):
    source: Instruction
    dimensions: tuple[int, ...]  # where each dimension of the source is in the result


def as_broadcast(x: Instruction) -> Broadcast | None:
    """`x` as a broadcast, which a reshape also is if it only adds dimensions of size 1."""
    if x.opcode == "broadcast":
        return Broadcast(x.operands[0], x.attributes["dimensions"])
    if x.opcode != "reshape" or 0 in x.dims:
        return None
    source = x.operands[0]
    dimensions: list[int] = []
    for dimension, size in enumerate(x.dims):
        if len(dimensions) < len(source.dims) and size == source.dims[len(dimensions)]:
            dimensions.append(dimension)
    return Broadcast(source, tuple(dimensions)) if len(dimensions) == len(source.dims) else None


def iota_dimension(x: Instruction) -> int | None:
    """The dimension along which `x` counts up from zero, if it is an iota or a broadcast of one."""
    view = as_broadcast(x) or Broadcast(x, tuple(range(x.shape.rank)))
    return view.dimensions[view.source.attributes["iota_dimension"]] if view.source.opcode == "iota" else None


def spread(build: Builder, x: Instruction, dims: Sequence[int], dimensions: Sequence[int]) -> Instruction:
    """A broadcast in canonical form: its dimensions ascend, and it is a reshape if it repeats nothing."""
    x = build.transpose(x, sorted(range(len(dimensions)), key=dimensions.__getitem__))
    if math.prod(dims) == x.shape.size != 0:
        return build.reshape(x, dims)
    return build.broadcast(x, dims, sorted(dimensions))
