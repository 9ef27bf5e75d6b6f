"""Loop distribution for the gradient of a scan: products that no later trip needs become large ones after the loop.

The gradient of a recurrent network adds `h.T @ dy` to each weight's on every trip. Here the loop only stacks `dy`, for
a chunk of trips at a time, and one product sums over the chunk. The loop is left with its recurrence alone.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlo.builder import Builder
from hlo.ir import Instruction, Module, post_order
from hlo.kernel.loops.state import MAX_UNROLLED, Induction
from hlo.ops import ELEMENTWISE
from hlo.passes.loops.batching import as_row, dot_of_all_trips
from hlo.passes.loops.chunking import Chunk, Walk, row_walk
from hlo.passes.loops.motion import Invariants
from hlo.passes.loops.stacks import filled_stacks
from hlo.passes.loops.state import Loop, Slot, loops
from hlo.passes.loops.trip_count import induction_variable
from hlo.passes.options import Options
from hlo.passes.simplify.match import splat_value
from hlo.passes.simplify.rules.dots import DotOperand, dot_like, dot_operands
from hlo.passes.target import Target
from hlo.shape import array

_CHUNK_BYTES = 1 << 24
_SHORTEST_CHUNK = 4
_LINEAR = frozenset({"slice", "reshape", "transpose", "negate", "add"})


def distribute_loops(module: Module, options: Options) -> bool:
    """Ensures that no counted loop keeps a running sum of small products, memory permitting."""
    if options.strict:
        return False  # the larger product adds in another order
    changed = False
    for loop in loops(module):
        induction = induction_variable(loop.instruction)
        if induction is None or abs(induction.step) != 1 or not any(x.opcode == "dot" for x in loop.body.instructions):
            continue
        tail = _Tail(loop, induction)
        if tail.pays(options.target) and tail.length and options.allows("distribute_loop", loop.instruction):
            _Mover(tail).run()
            changed = True
    return changed


class _Tail:
    """What can leave a loop. Slots go by their numbers, which chunking keeps."""

    def __init__(self, loop: Loop, induction: Induction) -> None:
        self.loop, self.induction = loop, induction
        self.invariant = Invariants(loop, loop.body).instructions
        totals = {slot: terms for slot in loop.slots if (terms := _added_terms(loop, slot))}
        stacks = filled_stacks(loop)
        others = (slot.next for slot in loop.slots if slot.next and slot not in totals and slot not in stacks)
        self.recurrent = set(post_order(others, lambda x: x.operands))

        sums = {slot: [x for term in terms for x in self._sums(term)] for slot, terms in totals.items()}
        found = {slot: [x for x in each if x] for slot, each in sums.items() if all(each)}
        self.dots = list(dict.fromkeys(x for each in found.values() for x in each if x.opcode == "dot"))
        largest = max((side.shape.size for dot in self.dots for side in dot.operands), default=0)
        found = {slot: each for slot, each in found.items() if all(x.operands[0].shape.size <= largest for x in each)}
        self.dots = [dot for dot in self.dots if any(dot in each for each in found.values())]
        self.totals = {loop.slots.index(slot): totals[slot] for slot in found}
        summed = (x for each in found.values() for x in each)
        self.kept = dict.fromkeys(side for x in summed for side in x.operands[: 2 if x.opcode == "dot" else 1])
        self.rows = {
            x: (row.stack, walk)
            for x in self.kept
            if (row := as_row(x, self.invariant)) and (walk := row_walk(loop, induction, row.read))
        }
        self.outputs = {
            loop.slots.index(slot): (update.operands[1], walk)
            for slot, update in stacks.items()
            if self._is_product_of_kept(update.operands[1]) and (walk := row_walk(loop, induction, update))
        }

    def _sums(self, term: Instruction) -> Iterator[Instruction | None]:
        """The products and sums that the term is a linear function of, and None for anything else."""
        for x in post_order([term], lambda x: x.operands if _is_linear(x) else ()):
            if not _is_linear(x):
                is_sum = x.opcode == "dot" or (x.opcode == "reduce" and _is_plain_sum(x))
                varies = not any(side in self.invariant for side in x.operands[: 2 if x.opcode == "dot" else 1])
                yield x if is_sum and varies and x not in self.recurrent else None

    def _is_product_of_kept(self, row: Instruction) -> bool:
        """Whether it follows from products of weights with values that are stacked anyway, like an input's gradient."""

        def is_passed(x: Instruction) -> bool:
            return x not in self.kept and x not in self.invariant and (x.opcode in ELEMENTWISE or x.opcode == "reshape")

        ends = [x for x in post_order([row], lambda x: x.operands if is_passed(x) else ()) if not is_passed(x)]
        dots = [x for x in ends if x not in self.kept and x not in self.invariant]
        return bool(dots) and all(
            x.opcode == "dot"
            and x not in self.recurrent
            and any(side in self.kept for side in x.operands)
            and any(side in self.invariant for side in x.operands)
            for x in dots
        )

    def pays(self, target: Target) -> bool:
        """Each product is a launch and a pass over its total. A loop kernel keeps a small total in registers."""
        large = [dot for dot in self.dots if dot.shape.size > MAX_UNROLLED]
        saved = sum(target.launch_seconds + 2 * dot.shape.nbytes / target.bytes_per_second for dot in large)
        return saved > 2 * sum(x.shape.nbytes for x in self.kept if x not in self.rows) / target.bytes_per_second

    @property
    def length(self) -> int | None:
        """Of a chunk."""
        held = sum(x.shape.nbytes for x in (*self.kept, *(row for row, _ in self.outputs.values())))
        trips = self.induction.trips
        lengths = range(min(_CHUNK_BYTES // max(held, 1), trips), _SHORTEST_CHUNK - 1, -1)
        return next((length for length in lengths if trips % length == 0), None)


def _added_terms(loop: Loop, slot: Slot) -> list[Instruction]:
    """What each trip adds to the slot, if it is a sum of floats that nothing in the loop reads."""
    terms, x = [], next(iter(slot.readers), None)
    if x is None or len(slot.readers) > 1 or sum(other.next is slot.next for other in loop.slots) > 1:
        return []
    while x is not slot.next and len(x.users) == 1 and (user := next(iter(x.users))).opcode == "add":
        terms += [operand for operand in user.operands if operand is not x] or [x]
        x = user
    return terms if x is slot.next and len(x.users) == 1 and x.dtype.is_float else []


def _is_linear(x: Instruction) -> bool:
    """A sum in 16 bits stays in f32 for a whole chunk, so a narrowing is linear enough."""
    is_narrowing = x.opcode == "convert" and x.operands[0].dtype.is_float and x.operands[0].dtype.bits > x.dtype.bits
    return x.opcode in _LINEAR or is_narrowing


def _is_plain_sum(x: Instruction) -> bool:
    combiner = x.attributes["to_apply"]
    adds = combiner.root.opcode == "add" and set(combiner.root.operands) == set(combiner.parameters)
    return adds and splat_value(x.operands[1]) == 0


class _Mover:
    """Every array for a chunk has a first dimension for its trips, in the order of the stacks that the loop reads."""

    def __init__(self, tail: _Tail) -> None:
        assert tail.length
        self.tail, self.chunk = tail, Chunk(tail.loop, tail.induction, tail.length)
        self.loop, self.build = self.chunk.loop, self.chunk.loop.outside
        self.invariants = Invariants(self.loop, self.loop.body)
        self.step = next((walk.step for _, walk in (*tail.rows.values(), *tail.outputs.values())), 1)
        self.stacked = {x: self._stack(x) for x in tail.kept}
        self.summed: dict[Instruction, Instruction] = {}

    def run(self) -> None:
        build, slots, finals = self.build, self.loop.slots, {}
        for number, terms in self.tail.totals.items():
            finals[slots[number]] = slots[number].initial
            for term in terms:
                finals[slots[number]] = build.op("add", finals[slots[number]], self._over_trips(term))
        for number, (row, walk) in self.tail.outputs.items():
            rows = self._ordered(build.reshape(self._for_each_trip(row), (self.chunk.length, *row.dims[1:])), walk)
            finals[slots[number]] = build.op(
                "dynamic-update-slice", slots[number].initial, rows, *self.chunk.starts(walk, row.shape.rank)
            )
        for slot, final in finals.items():
            for result in slot.results:
                self.loop.parent.replace_uses(result, final)
            slots.remove(slot)
        self.loop.commit()

    def _ordered(self, rows: Instruction, walk: Walk) -> Instruction:
        return rows if walk.step == self.step else self.build.op("reverse", rows, dimensions=(0,))

    def _stack(self, x: Instruction) -> Instruction:
        build, dims = self.build, (self.chunk.length, *x.dims)
        if x in self.tail.rows:
            stack, walk = self.tail.rows[x]
            rows = self._ordered(self.chunk.window(self.invariants.outside(stack), walk), walk)
            return build.reshape(build.convert(rows, x.dtype), dims)
        slot, inside = Slot(build.splat(0, x.dtype, dims), None), Builder(self.loop.body, x.metadata)
        place = self.chunk.place(self.step, len(dims))
        row = inside.reshape(x, (1, *x.dims))
        slot.next = inside.op("dynamic-update-slice", self.loop.read(slot, self.loop.body), row, *place)
        return self.loop.add(slot)

    def _for_each_trip(self, row: Instruction) -> Instruction:
        build, stacked, length = self.build, self.stacked, self.chunk.length

        def needed(x: Instruction) -> tuple[Instruction, ...]:
            return () if x in stacked or x in self.tail.invariant or x.opcode == "dot" else tuple(x.operands)

        for x in (x for x in post_order([row], needed) if x not in stacked):
            dims = (length, *x.dims)
            if x in self.tail.invariant:
                stacked[x] = build.broadcast(self.invariants.outside(x), dims, range(1, len(dims)))
            elif x.opcode == "dot":
                number = int(x.operands[0] in self.tail.invariant)
                weights = self.invariants.outside(x.operands[1 - number])
                stacked[x] = dot_of_all_trips(build, x, number, stacked[x.operands[number]], weights)
            elif x.opcode == "reshape":
                stacked[x] = build.reshape(stacked[x.operands[0]], dims)
            else:  # the bounds of a clamp and the predicate of a select may be scalars
                operands = (stacked[operand] for operand in x.operands)
                operands = (build.broadcast(y, dims, range(y.shape.rank)) for y in operands)
                stacked[x] = build.op(x.opcode, *operands, shape=array(x.dtype, dims), **x.attributes)
        return stacked[row]

    def _over_trips(self, term: Instruction) -> Instruction:
        build, summed = self.build, self.summed
        for x in (x for x in post_order([term], lambda x: x.operands if _is_linear(x) else ()) if x not in summed):
            if x.opcode == "dot":
                left, right = (
                    DotOperand(self.stacked[side.value], _after_trips(side.batch), (0, *_after_trips(side.contracting)))
                    for side in dot_operands(x)
                )
                summed[x] = dot_like(build, x, left, right)
            elif x.opcode == "reduce":
                summed[x] = build.reduce(
                    "add", self.stacked[x.operands[0]], 0, (0, *_after_trips(x.attributes["dimensions"]))
                )
            else:
                summed[x] = self.loop.parent.add(x.clone(summed[operand] for operand in x.operands))
        return summed[term]


def _after_trips(dimensions: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dimension + 1 for dimension in dimensions)
