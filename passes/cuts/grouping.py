"""Decides which part of a computation each of our ops belongs to.

An op's stage is the number of cuts that it has to wait for, so there are as few stages as can be, and work that does
not need a collective never waits for it. A stage with much traffic is then divided, by the depth of its matrix
products, so that its first gradients can be reduced, and its last weights gathered, while it runs.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from hlo.ir import Instruction
from hlo.passes.cuts.collectives import COLLECTIVES

BUCKET_BYTES = 32 << 20  # of collectives for each part: enough to reach a link's bandwidth

HEAVY = frozenset({"dot", "convolution", "ragged-dot", "while"})
_SMALL_BYTES = 256


class _Rank(NamedTuple):
    stage: int
    depth: int


def is_glue(op: Instruction) -> bool:
    """Whether the op belongs to no part, as each reader has its own copy."""
    return op.opcode in ("tuple", "constant")


def values_in(op: Instruction) -> Iterator[Instruction]:
    if op.opcode == "tuple":
        yield from inputs_of(op)
    elif op.opcode != "constant":
        yield op


def inputs_of(op: Instruction) -> Iterator[Instruction]:
    for operand in op.operands:
        yield from values_in(operand)


def assign_parts(
    order: Sequence[Instruction], root: Instruction, outer: Collection[Instruction]
) -> dict[Instruction, int]:
    """A number for each op of `order` that is not in `outer`. Parts can run in the order of their numbers."""
    ranks: dict[Instruction, _Rank] = {}
    for op in order:
        inputs = list(inputs_of(op))
        stage = max((ranks[x].stage + (op in outer and x not in outer) for x in inputs), default=0)
        ranks[op] = _Rank(stage, max((ranks[x].depth for x in inputs), default=0) + (op.opcode in HEAVY))
    ours = {op: rank for op, rank in ranks.items() if op not in outer}
    _delay_light_ops(order, root, ours)
    numbers = _number_parts(order, ours)
    return {op: numbers[rank] for op, rank in ours.items()}


def _light_ops(ours: Collection[Instruction]) -> set[Instruction]:
    """Ops such as masks, random bits and casts of weights, for which nothing large of ours has to be kept."""
    light: set[Instruction] = set()
    for op in ours:
        large = [x for x in inputs_of(op) if x not in light and x.shape.nbytes > _SMALL_BYTES]
        if not large or (
            op.opcode not in HEAVY and all(x not in ours and x.shape.nbytes <= 2 * op.shape.nbytes for x in large)
        ):
            light.add(op)
    return light


def _delay_light_ops(order: Sequence[Instruction], root: Instruction, ours: dict[Instruction, _Rank]) -> None:
    """Each moves to its first reader. For a hosted reader, that is where the reader's last input is made."""
    light = _light_ops(ours)
    deadlines: dict[Instruction, _Rank] = {}

    def needed_at(values: Sequence[Instruction], rank: _Rank | None) -> None:
        for x in filter(ours.__contains__, values):
            latest = rank or max(ours[other] for other in values if other in ours)
            deadlines[x] = min(deadlines.get(x, latest), latest)

    results = [x for x in values_in(root) if x in ours]
    needed_at(results, max(map(ours.__getitem__, results), default=None))
    for op in reversed(order):
        if op in light and op in deadlines:
            ours[op] = max(ours[op], deadlines[op])
        needed_at(list(inputs_of(op)), ours.get(op))
    for op in ours:
        if op.opcode == "get-tuple-element":  # only arrays pass between parts
            ours[op] = ours[op.operands[0]]


def _number_parts(order: Sequence[Instruction], ours: dict[Instruction, _Rank]) -> dict[_Rank, int]:
    arriving: Counter[_Rank] = Counter()
    leaving: Counter[_Rank] = Counter()
    for op in order:
        if op.opcode in COLLECTIVES and op.operands:
            if readers := [ours[user] for user in op.users if user in ours]:
                arriving[min(readers)] += op.shape.nbytes
            for x in filter(ours.__contains__, op.operands):
                leaving[ours[x]] += x.shape.nbytes
    ranks = sorted(set(ours.values()))
    numbers = dict.fromkeys(ranks[:1], 0)
    traffic = 0
    for previous, rank in zip(ranks, ranks[1:]):  # noqa: RUF007
        traffic += arriving[previous] + leaving[previous]
        # Nothing arrives or leaves between the two products of an attention, so it is never divided.
        is_due = traffic >= BUCKET_BYTES and bool(arriving[rank] or leaving[previous])
        is_new = is_due or rank.stage != previous.stage
        numbers[rank] = numbers[previous] + is_new
        traffic = 0 if is_new else traffic
    return numbers
