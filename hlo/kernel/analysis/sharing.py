"""Which of a kernel's results may overwrite an operand as it runs."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from hlo.ir import post_order
from hlo.kernel.analysis.structure import analyse, downstream
from hlo.kernel.ir import AxisOp, Dot, Kernel, Load, Node, Reduce, Store, axes_of, reachable


def overwritable_operands(kernel: Kernel) -> Iterator[tuple[int, int]]:
    """The pairs of an operand and a result that may start at one address."""
    for operand in (buffer.number for buffer in kernel.buffers if buffer.role == "operand"):
        yield from ((operand, store.buffer.number) for store in _overwriters(kernel, operand))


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
