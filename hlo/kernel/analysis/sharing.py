"""The parts of a packed fusion, and which of a fusion's results must, or may, have the memory of an operand."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from weakref import WeakKeyDictionary

from hlo.ir import Computation, Instruction, post_order
from hlo.kernel.analysis.structure import analyse, downstream
from hlo.kernel.ir import AxisOp, Dot, Kernel, Load, Node, Reduce, Store, axes_of, reachable
from hlo.kernel.lower.kernel import lower_fusion
from hlo.kernel.lower.updates import update_of

_SAFE: WeakKeyDictionary[Computation, dict[object, frozenset[tuple[int, int]]]] = WeakKeyDictionary()


def is_packed(fusion: Instruction) -> bool:
    """Whether the fusion's body is independent fusions that are launched together."""
    return any(inner.opcode == "fusion" for inner in fusion.attributes["calls"].instructions)


def parts(fusion: Instruction) -> Iterator[tuple[Instruction, list[int], list[int]]]:
    """The fusions in a packed one, each with the numbers that its operands and results have in the whole."""
    body = fusion.attributes["calls"]
    results: dict[Instruction, dict[int, int]] = {}
    for number, result in enumerate(body.root.operands):
        is_element = result.opcode == "get-tuple-element"
        results.setdefault(result.operands[0] if is_element else result, {})[result.attributes.get("index", 0)] = number
    for part, numbers in results.items():
        yield part, [operand.attributes["number"] for operand in part.operands], [numbers[n] for n in sorted(numbers)]


def in_place_pairs(fusion: Instruction) -> dict[int, int]:
    """For each result that is an update, the operand whose memory it must have."""
    if is_packed(fusion):
        return {
            results[result]: operands[operand]
            for part, operands, results in parts(fusion)
            for result, operand in in_place_pairs(part).items()
        }
    updates = map(update_of, fusion.attributes["calls"].results)
    return {
        number: update[0].operands[update[1]].attributes["number"] for number, update in enumerate(updates) if update
    }


def may_share(fusion: Instruction, operand: int, result: int) -> bool:
    """Whether the result can overwrite the operand as the kernel runs."""
    body = fusion.attributes["calls"]
    layouts = (fusion.shape, *(operand.shape for operand in fusion.operands))
    known = _SAFE.setdefault(body, {})
    if layouts not in known:
        known[layouts] = frozenset(_safe_pairs(fusion))
    return (operand, result) in known[layouts]


def _safe_pairs(fusion: Instruction) -> Iterator[tuple[int, int]]:
    if not is_packed(fusion):
        kernel = lower_fusion(fusion)
        for operand in range(len(fusion.operands)):
            yield from ((operand, store.buffer.number) for store in _overwriters(kernel, operand))
        yield from ((operand, result) for result, operand in in_place_pairs(fusion).items())
        return
    for part, operands, results in parts(fusion):
        for operand, result in _safe_pairs(part):
            if len(part.operands[operand].users) == 1 and operands.count(operands[operand]) == 1:
                yield operands[operand], results[result]


def _overwriters(kernel: Kernel, operand: int) -> list[Store]:
    """The stores that write each element of the operand only after the CTA that reads it has done so."""
    loads = [
        a for a in kernel.accesses if isinstance(a, Load) and (a.buffer.role, a.buffer.number) == ("operand", operand)
    ]
    if not loads or any(load.address != loads[0].address for load in loads):
        return []
    readers = downstream(kernel, loads)
    if any(isinstance(node, Dot) for node in readers):
        return []  # each tile of a dot reads whole rows
    place, size = loads[0].address, loads[0].dtype.itemsize
    alone = [s for s in kernel.stores if sum(other.buffer == s.buffer for other in kernel.stores) == 1]
    candidates = [s for s in alone if s.address == place and s.dtype.itemsize == size and not s.atomic]
    if kernel.axis_ops:
        candidates = [store for store in candidates if _is_after_every_read(kernel, store, loads, readers)]
    # CTAs that differ along an axis that the address lacks would all read one element.
    own = axes_of([place])
    return [store for store in candidates if store.axes == own and own.issuperset(analyse(kernel).parallel)]


def _is_after_every_read(kernel: Kernel, store: Store, loads: Collection[Load], readers: Collection[Node]) -> bool:
    """Whether no later loop or kernel repeats the loads. Stores that wait for the same axis ops share a loop."""

    def awaited(node: Node) -> set[Node]:
        return {source for source in reachable([node]) if isinstance(source, AxisOp)}

    def reads_directly(node: Node) -> bool:
        sources = post_order([node], lambda source: () if isinstance(source, AxisOp) else source.inputs)
        return any(source in loads for source in sources)

    before = awaited(store)
    is_read_later = any(node in readers and node not in before for node in kernel.axis_ops)
    if store not in readers or (is_read_later and not _is_one_pass(kernel, store)):
        return False
    others = (other for other in kernel.stores if other is not store and reads_directly(other))
    return all(other.axes == store.axes and awaited(other) == before for other in others)


def _is_one_pass(kernel: Kernel, store: Store) -> bool:
    """Whether the store shares the one loop of all reductions, as where an update's norm is taken while it is made."""
    later = downstream(kernel, kernel.axis_ops)
    loops = {(node.axis, node.axes | {node.axis}) for node in kernel.axis_ops}
    are_first = all(isinstance(node, Reduce) and node not in later for node in kernel.axis_ops)
    return are_first and store not in later and [axes for _, axes in loops] == [store.axes]
