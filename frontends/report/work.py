"""What a fusion does: its kind, the bytes that it must move, its arithmetic, and the lines that it came from.

These are counts on the HLO, so they say what a perfect kernel would do, whichever back end generates it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hlo.ir import Computation, Frame, Instruction
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.loops.trip_count import trip_count
from hlo.passes.target import Target

_PRODUCTS = ("dot", "convolution")
_READS_NO_MORE_THAN_IT_GIVES = ELEMENTWISE | {
    *("bitcast", "broadcast", "concatenate", "copy", "dynamic-slice", "gather"),
    *("pad", "reshape", "reverse", "slice", "transpose"),
}

# A kernel is of the first kind whose op it holds.
_KINDS = {
    "while": "loop",
    "convolution": "convolution",
    "dot": "matmul",
    "sort": "sort",
    "topk": "sort",
    "scatter": "scatter",
    "reduce-window": "window",
    "reduce": "reduction",
    "dynamic-update-slice": "update",
    "gather": "gather",
}


class Work(NamedTuple):
    bytes: int
    flops: int
    floor_seconds: float  # the roofline: the time that the slower of memory and arithmetic needs


def work_of(fusion: Instruction, target: Target) -> Work:
    flops, seconds = 0, 0.0
    for instruction, repeats in _members(fusion):
        count = repeats * _flops(instruction)
        flops += count
        seconds += count / _rate(instruction, target)
    moved = sum(_bytes_read(fusion)) + _bytes_written(fusion)
    return Work(moved, flops, max(seconds, moved / target.bytes_per_second))


def kind_of(fusion: Instruction) -> str:
    if sum(member.opcode == "fusion" for member in _body(fusion).instructions) > 1:
        return "packed"
    opcodes = {instruction.opcode for instruction, _ in _members(fusion)}
    if _is_attention(_body(fusion)):
        return "attention"
    plain = "elementwise" if ELEMENTWISE & opcodes or "iota" in opcodes else "copy" if fusion.operands else "fill"
    return next((kind for opcode, kind in _KINDS.items() if opcode in opcodes), plain)


def _is_attention(body: Computation) -> bool:
    """Whether a path leads from a product through an exponential to another product."""
    path = (("dot",), ("exponential", "exp2"), ("dot",), ())
    passed: dict[Instruction, int] = {}
    for instruction in body.post_order():
        before = max((passed[operand] for operand in instruction.operands), default=0)
        passed[instruction] = before + (instruction.opcode in path[before])
    return not path[max(passed.values())]


def sources_of(fusion: Instruction) -> tuple[Frame, ...]:
    """The user's lines, those that do the most arithmetic first."""
    weights: Counter[Frame] = Counter()
    for instruction, repeats in [*_members(fusion), (fusion, 0)]:
        if source := instruction.metadata.source:
            weights[source._replace(column=0)] += repeats * _flops(instruction)
    return tuple(frame for frame, _ in weights.most_common())


def source_of(instruction: Instruction, result: int = 0) -> Frame | None:
    """The line that gives one of an instruction's results."""
    if instruction.opcode != "fusion":
        return instruction.metadata.source
    root = instruction.attributes["calls"].root
    maker, number = (root.operands[result], 0) if root.opcode == "tuple" else (root, result)
    if maker.opcode == "get-tuple-element":
        maker, number = maker.operands[0], maker.attributes["index"]
    return source_of(maker, number) or next(iter(sources_of(instruction)), None)


def _body(fusion: Instruction) -> Computation:
    body: Computation = fusion.attributes["calls"]
    return body


def _members(caller: Instruction, repeats: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction inside, with how often it runs. A loop of unknown length counts once."""
    for callee in caller.callees():
        for instruction in callee.instructions:
            yield instruction, repeats
            if instruction.opcode in ("fusion", "conditional"):
                yield from _members(instruction, repeats)
            elif instruction.opcode == "while":
                yield from _members(instruction, repeats * (trip_count(instruction) or 1))


def _flops(instruction: Instruction) -> int:
    opcode, attributes, operands = instruction.opcode, instruction.attributes, instruction.operands
    size = next((leaf.size for _, leaf in instruction.shape.leaves()), 0)
    if opcode == "dot":
        return 2 * size * math.prod(operands[0].dims[dim] for dim in attributes.get("lhs_contracting_dims", ()))
    if opcode == "convolution":
        features = operands[1].dims[attributes["dim_labels"].kernel_output_feature]
        return 2 * size * operands[1].shape.size // max(features, 1)
    if opcode == "reduce":
        return operands[0].shape.size
    if opcode == "reduce-window":
        return size * math.prod(dim.size for dim in attributes.get("window", ()))
    if opcode == "scatter":
        return operands[-1].shape.size
    return size if opcode in ELEMENTWISE and opcode != "convert" and OPS[opcode].flops else 0


def _rate(instruction: Instruction, target: Target) -> float:
    if instruction.opcode not in _PRODUCTS:
        return target.ops_per_second
    bits = max(operand.dtype.bits for operand in instruction.operands)
    return target.matrix_flops_per_second * target.matrix_bits / (bits if target.has_matrix_units else max(bits, 32))


def _bytes_read(fusion: Instruction) -> list[int]:
    """For each operand. A slice or a gather reads only what it takes, and an update does not read its target."""
    body = _body(fusion)
    wanted: Counter[Instruction] = Counter()  # elements
    for instruction in reversed(body.post_order()):
        is_result = instruction is body.root or instruction.shape.is_tuple
        own = math.inf if is_result else min(wanted[instruction], instruction.shape.size)
        reads = [operand.shape.size for operand in instruction.operands]
        if instruction.opcode in _READS_NO_MORE_THAN_IT_GIVES:
            reads = [int(min(own, instruction.shape.size, size)) for size in reads]
        elif instruction.opcode == "dynamic-update-slice":
            reads[0] = 0
        elif instruction.opcode == "scatter":
            reads[: len(reads) // 2] = reads[len(reads) // 2 + 1 :]
        elif instruction.opcode == "fusion":
            reads = [n // max(o.dtype.itemsize, 1) for n, o in zip(_bytes_read(instruction), instruction.operands)]
        for operand, count in zip(instruction.operands, reads):
            wanted[operand] += count
    return [min(wanted[p] * p.dtype.itemsize, p.shape.nbytes) for p in body.parameters]


def _bytes_written(instruction: Instruction) -> int:
    operands = instruction.operands
    match instruction.opcode:
        case "fusion":
            return _bytes_written(_body(instruction).root)
        case "tuple":
            writers = (o.operands[0] if o.opcode == "get-tuple-element" else o for o in operands)
            return sum(map(_bytes_written, dict.fromkeys(writers)))
        case "dynamic-update-slice":
            return operands[1].shape.nbytes
        case "scatter":
            return min(
                sum(update.shape.nbytes for update in operands[len(operands) // 2 + 1 :]), instruction.shape.nbytes
            )
    return instruction.shape.nbytes
