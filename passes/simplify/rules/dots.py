"""Dots take views and exact widenings of their operands for free, and the smallest need no matrix unit."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hlo import dtypes
from hlo.builder import Builder
from hlo.dtypes import DType
from hlo.ir import Instruction
from hlo.passes.simplify.match import spread
from hlo.passes.simplify.rewriter import RuleSet
from hlo.passes.simplify.rules.converts import holds_every_value
from hlo.shape import array

RULES = RuleSet()

_FEW_ROWS = 4


class DotOperand(NamedTuple):
    """One side of a dot. The result has the batch dimensions, then each side's free ones."""

    value: Instruction
    batch: tuple[int, ...]
    contracting: tuple[int, ...]

    @property
    def free(self) -> list[int]:
        return [d for d in range(self.value.shape.rank) if d not in self.batch and d not in self.contracting]

    def sizes(self, dimensions: Sequence[int]) -> list[int]:
        return [self.value.dims[d] for d in dimensions]


def dot_operands(dot: Instruction) -> list[DotOperand]:
    attributes = dot.attributes
    return [
        DotOperand(x, attributes.get(f"{side}_batch_dims", ()), attributes.get(f"{side}_contracting_dims", ()))
        for x, side in zip(dot.operands, ("lhs", "rhs"))
    ]


def dot_like(build: Builder, dot: Instruction, lhs: DotOperand, rhs: DotOperand, swapped: bool = False) -> Instruction:
    """A dot with the type and precision of `dot`, on other operands."""
    attributes = {key: value for key, value in dot.attributes.items() if not key.endswith("_dims")}
    if swapped and "operand_precision" in attributes:
        attributes["operand_precision"] = attributes["operand_precision"][::-1]
    for side, operand in (("lhs", lhs), ("rhs", rhs)):
        numbers = {f"{side}_batch_dims": operand.batch, f"{side}_contracting_dims": operand.contracting}
        attributes |= {key: dimensions for key, dimensions in numbers.items() if dimensions}
    dims = lhs.sizes(lhs.batch) + lhs.sizes(lhs.free) + rhs.sizes(rhs.free)
    return build.op("dot", lhs.value, rhs.value, shape=array(dot.dtype, dims), **attributes)


def _sum_type(dot: Instruction) -> DType | None:
    """The type in which plain arithmetic computes what a dot does, if there is one."""
    if "algorithm" in dot.attributes or not (dot.dtype.is_float or dot.dtype.is_integer):
        return None
    wide = dtypes.F32 if dot.dtype.is_float and dot.dtype.bits < 32 else dot.dtype
    return wide if all(x.dtype is wide or holds_every_value(wide, x.dtype) for x in dot.operands) else None


@RULES.rounding("dot")
def outer_product(root: Instruction, build: Builder) -> Instruction | None:
    """A dot that sums one product -> multiply."""
    lhs, rhs = dot_operands(root)
    wide = _sum_type(root)
    if wide is None or math.prod(lhs.sizes(lhs.contracting)) != 1:
        return None
    factors = []
    for side, first_free in ((lhs, len(lhs.batch)), (rhs, len(lhs.batch) + len(lhs.free))):
        places = {d: n for n, d in enumerate(side.batch)} | {d: n for n, d in enumerate(side.free, first_free)}
        x = build.reshape(build.convert(side.value, wide), side.sizes(sorted(places)))
        factors.append(spread(build, x, root.dims, [places[d] for d in sorted(places)]))
    return build.convert(build.op("multiply", *factors), root.dtype)


@RULES.rounding("dot")
def inner_product(root: Instruction, build: Builder) -> Instruction | None:
    """A dot that uses each element once -> sum(x * y)"""
    lhs, rhs = dot_operands(root)
    wide = _sum_type(root)
    if wide is None or lhs.free or rhs.free:
        return None
    partner = dict(zip(lhs.batch + lhs.contracting, rhs.batch + rhs.contracting))
    y = build.transpose(rhs.value, [partner[d] for d in sorted(partner)])
    product = build.op("multiply", build.convert(lhs.value, wide), build.convert(y, wide))
    total = build.reduce("add", product, 0, sorted(lhs.contracting))
    return build.convert(build.transpose(total, [sorted(lhs.batch).index(d) for d in lhs.batch]), root.dtype)


@RULES.rounding("dot")
def dot_of_transpose(root: Instruction, build: Builder) -> Instruction | None:
    """dot(transpose(x), y) -> dot(x, y), transposed if the free dimensions of x are in another order."""
    if all(x.opcode != "transpose" for x in root.operands):
        return None
    sides = dot_operands(root)
    order = list(range(len(sides[0].batch)))
    for number, side in enumerate(sides):
        free = side.free
        if side.value.opcode == "transpose":
            source = side.value.attributes["dimensions"].__getitem__
            free = list(map(source, free))
            batch, contracting = tuple(map(source, side.batch)), tuple(map(source, side.contracting))
            sides[number] = DotOperand(side.value.operands[0], batch, contracting)
        order += [len(order) + sorted(free).index(d) for d in free]
    return build.transpose(dot_like(build, root, sides[0], sides[1]), order)


@RULES.rounding("dot")
def contraction_in_order(root: Instruction, build: Builder) -> Instruction | None:
    """Contracting dimensions that are out of order on both sides -> in the larger side's order.

    `einsum` lists them by their letters, and a kernel sums in the listed order.
    """
    sides = dot_operands(root)
    if any(list(side.contracting) == sorted(side.contracting) for side in sides):
        return None
    larger = max(sides, key=lambda side: side.value.shape.size).contracting
    order = [larger.index(dimension) for dimension in sorted(larger)]
    lhs, rhs = (side._replace(contracting=tuple(side.contracting[n] for n in order)) for side in sides)
    return dot_like(build, root, lhs, rhs)


@RULES.rounding("transpose")
def transpose_of_dot(root: Instruction, build: Builder) -> Instruction | None:
    """transpose(dot(x, y)) -> dot(y, x), where that makes the last dimension the last of the dot too."""
    (dot,), order = root.operands, root.attributes["dimensions"]
    if dot.opcode != "dot" or len(dot.users) != 1:
        return None
    lhs, rhs = dot_operands(dot)
    first_left, first_right = len(lhs.batch), len(lhs.batch) + len(lhs.free)
    if not rhs.free or not first_left <= order[-1] < first_right:
        return None
    swapped = [*range(first_left), *range(first_right, dot.shape.rank), *range(first_left, first_right)]
    return build.transpose(dot_like(build, dot, rhs, lhs, swapped=True), map(swapped.index, order))


@RULES.rounding("dot")
def dot_of_widened(root: Instruction, build: Builder) -> Instruction | None:
    """dot(f32(x), f32(y)) -> dot(x, y) with an f32 result, for 16-bit floats, whose products f32 holds."""
    if root.dtype is not dtypes.F32 or "algorithm" in root.attributes:
        return None
    if any(x.opcode != "convert" or x.dtype is not dtypes.F32 for x in root.operands):
        return None
    x, y = (operand.operands[0] for operand in root.operands)
    if x.dtype is not y.dtype or x.dtype not in (dtypes.BF16, dtypes.F16):
        return None
    return build.op("dot", x, y, shape=root.shape, **root.attributes)


def _without_repeats(side: DotOperand, build: Builder) -> tuple[DotOperand, int, int] | None:
    """If the operand repeats each matrix along a batch dimension: it without that, which dimension, and how often."""
    merged = side.value.operands[0] if side.value.opcode == "convert" else side.value
    repeated = merged.operands[0] if merged.opcode == "reshape" else merged
    if repeated.opcode != "broadcast" or not repeated.operands[0].dims:
        return None
    kept, wide, dims = repeated.attributes["dimensions"], repeated.dims, list(merged.dims)
    for (number, dim), copies in itertools.product(enumerate(side.batch), range(len(wide))):
        is_minor_part = math.prod(wide[: copies + 1]) == math.prod(dims[: dim + 1]) and dims[dim] % wide[copies] == 0
        if copies not in kept and wide[copies] > 1 and is_minor_part:
            dims[dim] //= wide[copies]
            once = spread(build, repeated.operands[0], [*wide[:copies], 1, *wide[copies + 1 :]], kept)
            return side._replace(value=build.convert(build.reshape(once, dims), side.value.dtype)), number, wide[copies]
    return None


@RULES.rounding("dot")
def dot_of_repeated_matrices(root: Instruction, build: Builder) -> Instruction | None:
    """dot(x, repeat(y)) -> dot(x, y), with the repeats as more rows of x, as for grouped heads in decoding.

    With few rows, reading `y` is all the time that it takes, and this reads it once.
    """
    sides = dot_operands(root)
    for own, other in ((1, 0), (0, 1)):
        rows = sides[other]
        if not root.shape.size or math.prod(rows.sizes(rows.free)) > _FEW_ROWS:
            continue
        if found := _without_repeats(sides[own], build):
            sides[own], number, repeats = found
            at, dims = rows.batch[number], rows.value.dims
            cut = build.reshape(rows.value, [*dims[:at], dims[at] // repeats, repeats, *dims[at + 1 :]])
            sides[other] = DotOperand(cut, *(tuple(d + (d > at) for d in each) for each in rows[1:]))
            product = dot_like(build, root, sides[0], sides[1])
            new = len(rows.batch) + other * len(sides[0].free) + sides[other].free.index(at + 1)
            order = [d for d in range(product.shape.rank) if d != new]
            order.insert(number + 1, new)
            return build.reshape(build.transpose(product, order), root.dims)
    return None
