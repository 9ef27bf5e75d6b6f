"""A scan that multiplies each of its inputs by the same weights does better with one large product before it."""

from collections.abc import Container
from typing import NamedTuple

from hlo.builder import Builder
from hlo.ir import Instruction, Module
from hlo.passes.loops.chunking import chunk_loop, row_walk
from hlo.passes.loops.motion import Invariants
from hlo.passes.loops.state import Loop, loops
from hlo.passes.loops.trip_count import induction_variable, trip_count
from hlo.passes.options import Options
from hlo.passes.simplify.rules.dots import DotOperand, dot_like, dot_operands

# The products of all steps are kept while the loop runs. A longer loop goes in chunks, whose products stay in cache.
_MAX_STACKED_BYTES = 1 << 25
_CHUNK_BYTES = 1 << 24
_SHORTEST_CHUNK = 8


class _Row(NamedTuple):
    """`stack[position]`, perhaps converted and reshaped."""

    stack: Instruction
    position: Instruction
    read: Instruction  # the dynamic slice


def batch_dots(module: Module, options: Options) -> bool:
    """Ensures that no counted loop multiplies a row of an invariant array by an invariant array, memory permitting."""
    if options.strict:
        return False  # the larger product may add in another order
    changed = False
    for loop in loops(module):
        trips = trip_count(loop.instruction)
        if trips is None:
            continue
        chunk, trips = _chunked(loop, trips, options)
        invariants = Invariants(chunk, chunk.body)
        rows = _rows(chunk, invariants)
        if sum(_batch(chunk, invariants, dot, row, trips, options) for dot, row in rows.items()) or chunk is not loop:
            chunk.commit()
            changed = True
    return changed


def _rows(loop: Loop, invariants: Invariants) -> dict[Instruction, _Row]:
    """The dots that have one invariant side, and a row of an invariant array as the other."""
    rows = {}
    for dot in (x for x in loop.body.instructions if x.opcode == "dot"):
        varying = [side for side in dot.operands if side not in invariants.instructions]
        if len(varying) == 1 and (row := as_row(varying[0], invariants.instructions)):
            rows[dot] = row
    return rows


def _chunked(loop: Loop, trips: int, options: Options) -> tuple[Loop, int]:
    """The loop itself or, if its products would take too much memory, a loop over one chunk; and its trips."""
    induction = induction_variable(loop.instruction)
    if induction is None:
        return loop, trips
    found = _rows(loop, Invariants(loop, loop.body))
    walks = {row.read: walk for row in found.values() if (walk := row_walk(loop, induction, row.read))}
    longest = _CHUNK_BYTES // max(sum(dot.shape.nbytes for dot, row in found.items() if row.read in walks), 1)
    lengths = range(longest, _SHORTEST_CHUNK - 1, -1) if walks and trips > longest else ()
    length = next((length for length in lengths if trips % length == 0), None)
    if length is None or not options.allows("chunk_loop", loop.instruction):
        return loop, trips
    return chunk_loop(loop, induction, walks, length), length


def _batch(loop: Loop, invariants: Invariants, dot: Instruction, row: _Row, trips: int, options: Options) -> bool:
    if row.stack.dims[0] > trips or row.stack.dims[0] * dot.shape.nbytes > _MAX_STACKED_BYTES:
        return False
    if not options.allows("batch_dot_of_loop", dot):
        return False
    number, outside = int(dot.operands[0] in invariants.instructions), Builder(loop.parent, dot.metadata)
    step, weights = dot.operands[number], invariants.outside(dot.operands[1 - number])
    stack = outside.reshape(outside.convert(invariants.outside(row.stack), step.dtype), (row.stack.dims[0], *step.dims))
    products = dot_of_all_trips(outside, dot, number, stack, weights)

    inside = Builder(loop.body, dot.metadata)
    starts = [row.position] + [inside.constant(0, row.position.dtype)] * dot.shape.rank
    product = inside.op("dynamic-slice", loop.carry(products, loop.body), *starts, dynamic_slice_sizes=(1, *dot.dims))
    loop.replace_inside(loop.body, dot, inside.reshape(product, dot.dims))
    return True


def dot_of_all_trips(
    build: Builder, dot: Instruction, number: int, stack: Instruction, weights: Instruction
) -> Instruction:
    """The dot with each row of `stack` as its operand of that number and `weights` as the other, stacked likewise."""
    sides = dot_operands(dot)
    step, fixed = sides[number], sides[1 - number]
    sides[number] = DotOperand(stack, tuple(d + 1 for d in step.batch), tuple(d + 1 for d in step.contracting))
    sides[1 - number] = fixed._replace(value=weights)
    products = dot_like(build, dot, sides[0], sides[1])
    axis = len(step.batch) + (len(fixed.free) if number else 0)
    return build.transpose(products, [axis, *(d for d in range(products.shape.rank) if d != axis)])


def as_row(x: Instruction, invariant: Container[Instruction]) -> _Row | None:
    if x.opcode == "convert":
        x = x.operands[0]
    if x.opcode == "reshape":
        x = x.operands[0]
    if x.opcode != "dynamic-slice" or x.operands[0] not in invariant or not x.dims:
        return None
    stack, position = x.operands[:2]
    return _Row(stack, position, x) if x.dims == (1, *stack.dims[1:]) else None
