"""Copy insertion: the copies without which updates in place, loops and donation would lose a value."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlo.builder import Builder
from hlo.ir import Computation, Instruction, Module
from hlo.passes.memory.aliasing import Flow, Site, Value, analyze
from hlo.passes.memory.ordering import hazards
from hlo.passes.options import Options
from hlo.passes.simplify.calls import flatten_call_graph
from hlo.shape import ShapeIndex


def insert_copies(module: Module, options: Options) -> bool:
    """Ensures that only a value that nothing needs afterwards is overwritten, given the right order; that such an
    order exists; and that each result has a buffer of its own, which is its home if it has one.

    A copy changes which values share memory, so the analysis runs again after each kind of copy. The kinds are in the
    order in which the earlier can make the later unnecessary. Copies only ever cut chains, so this ends.
    """
    changed = flatten_call_graph(module, options)
    while True:
        flows = list(analyze(module, options.context).walk())
        for find in (_forbidden_overwrites, _misplaced_results, _impossible_orders):
            if sites := [site for flow in flows for site in find(flow)]:
                break
        else:
            return changed
        _copy_at(sites)
        changed, module.is_scheduled = True, False


def copies_results(flow: Flow) -> bool:
    """Whether some result cannot be made where it must end up."""
    return any(site.user is None for find in (_misplaced_results, _impossible_orders) for site in find(flow))


def _forbidden_overwrites(flow: Flow) -> Iterator[Site]:
    """A constant, a parameter that is not ours and a result are never overwritten, and anything else just once."""
    homes = set(flow.homes.values())
    kept = {*flow.results, *(parameter for parameter in flow.parameters if parameter not in homes)}
    homeward = _homeward_values(flow)
    for instruction, values in flow.defined.items():
        for value in values:
            heirs = value.heirs
            if heirs and value not in kept and instruction.opcode != "constant":
                # The last is the likeliest to follow the other readers.
                chosen = next((heir for heir in heirs if heir in homeward), heirs[-1])
                if len(heirs) > 1 or flow.can_write_over(value, chosen):
                    heirs = [heir for heir in heirs if heir is not chosen]
            for heir in heirs:
                yield from heir.sites


def _homeward_values(flow: Flow) -> set[Value]:
    """The values on the way from a home to its result. A copy among them would need a second one to get back."""
    found: set[Value] = set()
    for number, home in flow.homes.items():
        value: Value | None = flow.results[number]
        while value is not None and value.origin is home:
            found.add(value)
            value = value.previous
    return found


def _misplaced_results(flow: Flow) -> Iterator[Site]:
    """A result's chain starts in the result's home, or else is new and leads to no other result."""
    if flow.is_condition:
        return
    claimed: set[Value] = set()
    for number, result in enumerate(flow.results):
        origin = result.origin
        if not result.nbytes or origin is flow.homes.get(number):
            continue
        if origin in claimed or origin.instruction.opcode in ("parameter", "constant"):
            yield flow.result_site(number)
        claimed.add(origin)


def _impossible_orders(flow: Flow) -> Iterator[Site]:
    for hazard in hazards(flow):
        moves_home = hazard.written.previous is None
        if not hazard.is_possible or (moves_home and not flow.can_write_over(hazard.read, hazard.written)):
            yield from hazard.sites


def _copy_at(sites: list[Site]) -> None:
    groups: dict[tuple[Computation, Instruction | None, int], list[ShapeIndex]] = {}
    for computation, user, number, index in sites:
        groups.setdefault((computation, user, number), []).append(index)
    for (computation, user, number), indices in groups.items():
        old = computation.root if user is None else user.operands[number]
        new = with_copies(computation, old, indices)
        if user is None:
            computation.root = new
        else:
            user.set_operands((*user.operands[:number], new, *user.operands[number + 1 :]))
        computation.remove_if_dead(old)


def with_copies(computation: Computation, x: Instruction, indices: Iterable[ShapeIndex]) -> Instruction:
    """`x` again, with a copy of the array at each of `indices`."""
    prefixes = {index[:length] for index in indices for length in range(len(index) + 1)}

    def rebuild(part: Instruction, index: ShapeIndex) -> Instruction:
        if index not in prefixes:
            return part
        if not part.shape.is_tuple:
            return computation.add(_copy_of(part))
        build = Builder(computation, part.metadata)
        elements = [rebuild(build.element(part, n), (*index, n)) for n in range(len(part.shape.elements))]
        return build.op("tuple", *elements, shape=part.shape)

    return rebuild(x, ())


def _copy_of(x: Instruction) -> Instruction:
    if x.opcode != "fusion" or x.operands:
        return Instruction("copy", x.shape, (x,), None, x.metadata, f"{x.name}.copy")
    # Making it again, as with the zeros that a loop starts from, reads nothing.
    again = x.clone(())
    again.attributes["calls"] = x.attributes["calls"].clone()
    return again
