"""What a fusion does: its kind, the bytes that it must move, and its arithmetic.

These are counts on the HLO, so they say what a perfect kernel would do, whichever back end generates it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlo.ir import Computation, Instruction
from hlo.kernel.lower.ordered import as_cumulative
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.loops.trip_count import trip_count
from hlo.passes.target import Target
from hlo.routines import is_routine, routine_name, volume

_PRODUCTS = ("dot", "convolution")
_SUMS = (*_PRODUCTS, "reduce")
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


class Arithmetic(NamedTuple):
    flops: int
    seconds: float  # at the machine's peak rates


def arithmetic_of(fusion: Instruction, target: Target, late: Sequence[int] = ()) -> tuple[Arithmetic, Arithmetic]:
    """That of the main launch, and what leads from the last sums to the `late` results, which another one writes."""
    if is_routine(fusion):
        count = 2 * fusion.operands[0].dims[0] * volume(fusion) // (1 if routine_name(fusion) == "fft" else 6)
        return Arithmetic(count, count / target.ops_per_second), Arithmetic(0, 0.0)
    epilogue = _epilogue(_body(fusion), late)
    flops, seconds = [0, 0], [0.0, 0.0]
    wanted = _elements_wanted(_body(fusion))
    for instruction, repeats in members(fusion):
        count = repeats * flops_of(instruction)
        if instruction in wanted:
            count = _part_of(count, instruction, wanted[instruction])
        flops[instruction in epilogue] += count
        seconds[instruction in epilogue] += count / _rate(instruction, target)
    return Arithmetic(flops[0], seconds[0]), Arithmetic(flops[1], seconds[1])


def _epilogue(body: Computation, late: Sequence[int]) -> set[Instruction]:
    order, after = body.post_order(), set[Instruction]()
    for op in order:
        if any(operand.opcode in _SUMS or operand in after for operand in op.operands):
            after.add(op)
    is_tuple = body.root.opcode == "tuple"
    early = {op for number, op in enumerate(body.root.operands) if number not in late} if is_tuple else set()
    for op in reversed(order):
        if op.opcode in _SUMS or op in early or any(user not in after for user in op.users):
            after.discard(op)
    return after


def kind_of(fusion: Instruction) -> str:
    if is_routine(fusion):
        return "fft" if routine_name(fusion) == "fft" else "linear algebra"
    if sum(member.opcode == "fusion" for member in _body(fusion).instructions) > 1:
        return "packed"
    opcodes = {instruction.opcode for instruction, _ in members(fusion)}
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


def _body(fusion: Instruction) -> Computation:
    body: Computation = fusion.attributes["calls"]
    return body


def members(caller: Instruction, repeats: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction inside, with how often it runs. A loop of unknown length counts once."""
    for callee in caller.callees():
        for instruction in callee.instructions:
            yield instruction, repeats
            if instruction.opcode in ("fusion", "conditional"):
                yield from members(instruction, repeats)
            elif instruction.opcode == "while":
                yield from members(instruction, repeats * (trip_count(instruction) or 1))


def flops_of(instruction: Instruction) -> int:
    opcode, attributes, operands = instruction.opcode, instruction.attributes, instruction.operands
    size = next((leaf.size for _, leaf in instruction.shape.leaves()), 0)
    if opcode == "dot":
        return 2 * size * math.prod(operands[0].dims[dim] for dim in attributes.get("lhs_contracting_dims", ()))
    if opcode == "convolution":
        features = operands[1].dims[attributes["dim_labels"].kernel_output_feature]
        holes = math.prod(dim.base_dilation for dim in attributes.get("window", ()))  # which meet only zeros
        return 2 * size * operands[1].shape.size // max(features * holes, 1)
    if opcode == "reduce":
        return operands[0].shape.size
    if opcode == "reduce-window":
        window = attributes.get("window", ())
        holes = math.prod(dim.base_dilation for dim in window)
        return size if as_cumulative(instruction) else size * math.prod(dim.size for dim in window) // holes
    if opcode == "scatter":
        return operands[-1].shape.size
    return size if opcode in ELEMENTWISE and opcode != "convert" and OPS[opcode].flops else 0


def _rate(instruction: Instruction, target: Target) -> float:
    if instruction.opcode not in _PRODUCTS:
        return target.ops_per_second
    bits = max(operand.dtype.bits for operand in instruction.operands)
    return target.matrix_flops_per_second * target.matrix_bits / (bits if target.has_matrix_units else max(bits, 32))


def bytes_read(fusion: Instruction) -> list[int]:
    """For each operand. A slice or a gather reads only what it takes, and an update in place skips its target."""
    if is_routine(fusion):
        return [operand.shape.nbytes for operand in fusion.operands]
    wanted = _elements_wanted(_body(fusion))
    return [min(wanted[p] * p.dtype.itemsize, p.shape.nbytes) for p in _body(fusion).parameters]


def _part_of(total: int, op: Instruction, wanted: int) -> int:
    """What is left of a count over the whole op when only some of its elements are computed."""
    return total if op.shape.is_tuple or wanted >= op.shape.size else -(-total * wanted // op.shape.size)


def _elements_wanted(body: Computation) -> Counter[Instruction]:
    """How many elements of each op its users read, with repeats."""
    wanted: Counter[Instruction] = Counter()
    stored = {body.root}  # as in `bytes_written`
    for instruction in reversed(body.post_order()):
        if instruction in stored and instruction.opcode in ("tuple", "bitcast", "reshape", "dynamic-update-slice"):
            stored.update(instruction.operands if instruction.opcode == "tuple" else instruction.operands[:1])
        is_result = instruction is body.root or instruction.shape.is_tuple
        own = math.inf if is_result else min(wanted[instruction], instruction.shape.size)
        reads = [operand.shape.size for operand in instruction.operands]
        if instruction.opcode in _READS_NO_MORE_THAN_IT_GIVES:
            reads = [int(min(own, instruction.shape.size, size)) for size in reads]
        elif instruction.opcode == "reduce" and not is_result:
            reads = [_part_of(size, instruction, wanted[instruction]) for size in reads]
        elif instruction.opcode == "dynamic-update-slice":
            reads[0] = 0 if instruction in stored else int(own)
        elif instruction.opcode == "scatter":
            reads[: len(reads) // 2] = reads[len(reads) // 2 + 1 :]
        elif instruction.opcode == "fusion":
            reads = [n // max(o.dtype.itemsize, 1) for n, o in zip(bytes_read(instruction), instruction.operands)]
        for operand, count in zip(instruction.operands, reads):
            wanted[operand] += count
    return wanted


def bytes_written(instruction: Instruction) -> list[int]:
    """For each array of the result. An update writes only what it changes."""
    operands = instruction.operands
    sizes = [leaf.nbytes for _, leaf in instruction.shape.leaves()]
    match instruction.opcode:
        case "fusion":
            return bytes_written(_body(instruction).root)
        case "tuple":
            return [size for operand in operands for size in bytes_written(operand)]
        case "get-tuple-element" if operands[0].opcode in ("fusion", "scatter"):
            return [bytes_written(operands[0])[instruction.attributes["index"]]]
        case "bitcast" | "reshape":
            return bytes_written(operands[0])
        case "dynamic-update-slice":
            earlier = bytes_written(operands[0])[0] if operands[0].opcode == instruction.opcode else 0
            return [min(earlier + operands[1].shape.nbytes, *sizes)]
        case "scatter":
            return [min(update.shape.nbytes, size) for update, size in zip(operands[len(sizes) + 1 :], sizes)]
    return sizes
