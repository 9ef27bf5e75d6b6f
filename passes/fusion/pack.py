"""Packs small independent kernels into one launch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from hlo import marks
from hlo.builder import Builder
from hlo.ir import Computation, Instruction, Module, post_order
from hlo.kernel.lower.products import is_thin
from hlo.kernel.lower.views import RULES as VIEWS
from hlo.ops import ELEMENTWISE
from hlo.passes.fusion.kinds import PACK, in_place_pairs
from hlo.passes.fusion.outline import scheduled_computations
from hlo.passes.loops.stacks import is_unread
from hlo.passes.memory.ordering import required_predecessors
from hlo.passes.options import Options
from hlo.shape import Shape, tuple_of

_SMALL_LAUNCHES = 16  # a kernel is small if it takes less time than this many launches
_SMALL_REDUCTION = 1 << 13  # elements; a larger one needs a schedule of its own
_MAX_ARRAYS = 320  # pointers that one launch takes
_MAX_KINDS = 12  # different kernels in one launch, which compile one after the other
_MAX_INSTRUCTIONS = 1500  # in those together; Triton's time grows with the square of a kernel's length
_MAX_ACCESSES = 112  # and with the cube of its loads and stores
_MAX_TEMPORARY_BYTES = 16 << 20  # the parts' arrays are all live at once
_WORTH_DELAYING = 1 << 18  # bytes that may stay live so that a last step can wait for others
_PLAIN = ELEMENTWISE | set(VIEWS) | {"parameter", "constant", "iota", "tuple", "get-tuple-element", "scatter"}
_BESIDE_THIN_PRODUCTS = _PLAIN | {"dot", "reduce"}
_MOST_PRODUCTS = 4  # in one launch; each has its own tiles to compile


def pack(module: Module, options: Options) -> bool:
    """Merge small fusions that are at the same depth of the graph, and so independent, into packs."""
    if not options.target.packs_kernels:
        return False
    changed, earlier = False, required_predecessors(module, options.context)
    limit = _SMALL_LAUNCHES * options.target.launch_seconds * options.target.bytes_per_second
    for computation in scheduled_computations(module):
        levels: dict[int, list[Instruction]] = {}
        for op, level in _levels(computation, earlier).items():
            if op.opcode == "fusion" and not is_unread(op):
                levels.setdefault(level, []).append(op)
        for _, fusions in sorted(levels.items()):
            small = [fusion for fusion in fusions if _is_small(fusion, limit)]
            for alike in (small, *_thin_products(fusions, limit / 2)):
                for batch in _batches(computation, alike, options):
                    if len(batch) > 1 and options.allows("pack", batch[0]):
                        _pack(computation, batch)
                        changed = True
    return changed


def _levels(computation: Computation, earlier: Mapping[Instruction, Sequence[Instruction]]) -> dict[Instruction, int]:
    """How many kernels must run before each instruction. Small kernels that nothing waits for come last."""

    def before(op: Instruction) -> list[Instruction]:
        return [*op.operands, *earlier.get(op, ())]

    levels: dict[Instruction, int] = {}
    awaited: set[Instruction] = set()
    for op in post_order(computation.instructions, before):
        launches = op.opcode in ("fusion", "while", "conditional")
        levels[op] = launches + max((levels[other] for other in before(op)), default=0)
        awaited.update(earlier.get(op, ()))
    last = max(levels.values())
    for op in levels:
        is_tiny = op.opcode == "fusion" and sum(operand.shape.nbytes for operand in op.operands) <= _WORTH_DELAYING
        if is_tiny and op not in awaited and _is_only_returned(computation, op, awaited):
            levels[op] = last
    return levels


def _is_only_returned(computation: Computation, op: Instruction, awaited: Collection[Instruction] = ()) -> bool:
    root = computation.root
    readers = [r for user in op.users for r in (user.users if user.opcode == "get-tuple-element" else (user,))]
    return (
        root.opcode == "tuple" and all(reader is root for reader in readers) and not any(u in awaited for u in op.users)
    )


def _is_small(fusion: Instruction, limit: float) -> bool:
    body = fusion.attributes["calls"].instructions
    if any(
        op.opcode not in _PLAIN and (op.opcode != "reduce" or op.operands[0].shape.size > _SMALL_REDUCTION)
        for op in body
    ):
        return False
    computed = [op for op in body if op.opcode not in ("parameter", "tuple", "dynamic-update-slice", "scatter")]
    updates = [
        op.operands[1 if op.opcode != "scatter" else -1]
        for op in body
        if op.opcode in ("dynamic-update-slice", "scatter")
    ]
    elements = max(op.shape.size for op in (*computed, *updates))
    arrays = [*(operand.shape for operand in fusion.operands), *(shape for _, shape in fusion.shape.leaves())]
    return len(arrays) <= _MAX_ARRAYS // 2 and sum(min(s.size, elements) * s.dtype.itemsize for s in arrays) <= limit


def _thin_products(fusions: Sequence[Instruction], limit: float) -> list[list[Instruction]]:
    """Brief products of the same few rows with different weights, such as the queries, keys and values in decoding."""
    groups: dict[frozenset[Instruction], list[Instruction]] = {}
    for fusion in fusions:
        body = fusion.attributes["calls"].instructions
        dots = [op for op in body if op.opcode == "dot"]
        if not dots or any(op.opcode not in _BESIDE_THIN_PRODUCTS for op in body):
            continue
        sides = [sorted(dot.operands, key=lambda side: side.shape.size) for dot in dots]
        sources = [op for op in post_order(sides[0][:1], lambda op: op.operands) if op.opcode == "parameter"]
        if all(map(is_thin, dots)) and sources and sum(weights.shape.nbytes for _, weights in sides) <= limit:
            groups.setdefault(frozenset(fusion.operands[op.attributes["number"]] for op in sources), []).append(fusion)
    return [group[n : n + _MOST_PRODUCTS] for group in groups.values() for n in range(0, len(group), _MOST_PRODUCTS)]


def _batches(computation: Computation, fusions: Sequence[Instruction], options: Options) -> Iterator[list[Instruction]]:
    batch: list[Instruction] = []
    kinds: dict[tuple[Shape, tuple[str, ...]], int] = {}  # the loads and stores of each
    updated: set[Instruction] = set()
    read: set[Instruction] = set()
    arrays = temporary = 0
    for fusion in sorted(
        fusions, key=lambda fusion: (fusion.shape.nbytes, len(fusion.attributes["calls"].instructions))
    ):
        kind = fusion.shape, tuple(op.opcode for op in fusion.attributes["calls"].instructions)
        targets = {fusion.operands[number] for number in in_place_pairs(fusion).values()}
        own_arrays = len(fusion.operands) + (len(fusion.shape.elements) or 1)
        own_bytes = sum(o.shape.nbytes for o in fusion.operands if o.opcode != "parameter" and o not in targets)
        own_bytes += 0 if targets or _is_only_returned(computation, fusion) else fusion.shape.nbytes
        is_full = arrays + own_arrays > _MAX_ARRAYS or temporary + own_bytes > _MAX_TEMPORARY_BYTES
        is_full |= kind not in kinds and sum(len(opcodes) for _, opcodes in (*kinds, kind)) > _MAX_INSTRUCTIONS
        accesses = kinds.get(kind) or len(options.context.kernel(fusion, strict=options.strict).accesses)
        is_full |= kind not in kinds and sum(kinds.values()) + accesses > _MAX_ACCESSES
        if (
            is_full
            or len(kinds.keys() | {kind}) > _MAX_KINDS
            or targets & read
            or not updated.isdisjoint(fusion.operands)
        ):
            yield batch
            batch, kinds, updated, read, arrays, temporary = [], {}, set(), set(), 0, 0
        batch.append(fusion)
        kinds[kind] = accesses
        updated |= targets
        read.update(fusion.operands)
        arrays, temporary = arrays + own_arrays, temporary + own_bytes
    yield batch


def _pack(computation: Computation, fusions: Sequence[Instruction]) -> None:
    body, results = Computation("packed"), []
    inner = Builder(body)
    operands: list[Instruction] = []
    shared: dict[Instruction, Instruction] = {}

    def parameter(operand: Instruction, *, is_target: bool) -> Instruction:
        """An update's target has its own, so that it alone can become a copy if the array is read too."""
        if operand in shared and not is_target:
            return shared[operand]
        operands.append(operand)
        new = body.add_parameter(operand.shape, operand.name)
        return new if is_target else shared.setdefault(operand, new)

    for fusion in fusions:
        targets = set(in_place_pairs(fusion).values())
        part = body.add(fusion.clone([parameter(x, is_target=n in targets) for n, x in enumerate(fusion.operands)]))
        results += [inner.element(part, n) for n in range(len(part.shape.elements))] or [part]
    body.root = inner.op("tuple", *results)
    outer = Builder(computation, fusions[0].metadata)
    packed = outer.op("fusion", *operands, shape=tuple_of(r.shape for r in results), kind="kCustom", calls=body)
    packed.name = "packed_fusion"
    marks.FUSION_KIND.set(packed, PACK.name)
    elements = (outer.element(packed, number) for number in range(len(results)))
    replacements: dict[Instruction, Instruction] = {}
    for fusion in fusions:
        if fusion.shape.is_tuple:
            own = [next(elements) for _ in fusion.shape.elements]
            replacements |= {x: own[x.attributes["index"]] for x in fusion.users if x.opcode == "get-tuple-element"}
            replacements[fusion] = outer.op("tuple", *own)
        else:
            replacements[fusion] = next(elements)
    _replace_all(computation, replacements)


def _replace_all(computation: Computation, replacements: Mapping[Instruction, Instruction]) -> None:
    """Each user changes once. One replacement at a time would be quadratic in the size of a large root tuple."""
    for user in dict.fromkeys(user for old in replacements for user in old.users if user not in replacements):
        user.set_operands(replacements.get(operand, operand) for operand in user.operands)
    computation.root = replacements.get(computation.root, computation.root)
    for op in (*replacements, *replacements.values()):
        computation.remove_if_dead(op)
