"""Running sums of terms that are mostly zeros. The gradient of a loop that indexes an array keeps one."""

from __future__ import annotations

from collections.abc import Iterator

from hlo.builder import Builder
from hlo.dtypes import S64
from hlo.ir import Computation, Instruction, Module, branches, has_side_effect, post_order
from hlo.kernel.lower.reductions import combiner_opcode
from hlo.passes.loops.state import as_loop
from hlo.passes.options import Options
from hlo.passes.simplify.match import either_order, splat_value
from hlo.shape import tuple_of

_SPARSE = 8  # an array this many times as large as what is written to it is worth updating in place
_MAX_DEPTH = 64  # of the sums and updates that make up one term


def narrow_accumulations(module: Module, options: Options) -> bool:
    """Ensures that a loop adds no array that is mostly zeros to its state, as the gradient of a lookup does.

    It adds to the elements that the term has. Zeros are no longer added to the rest, so a -0 there keeps its sign.
    """
    changed = False
    for body in () if options.strict else list(_bodies(module)):
        state = {user for user in body.parameters[0].users if user in body.instructions}
        for op in body.post_order():
            if op.opcode != "add" or op not in body.instructions:
                continue
            for total, term in either_order(op):
                size = _nonzeros(term, body, 0) if total in state and len(total.users) == 1 else None
                if size and _SPARSE * size < op.shape.size and options.allows("narrow_accumulation", op):
                    narrowed = _added(Builder(body, op.metadata), total, term)
                    body.replace(op, narrowed)
                    state.add(narrowed)
                    changed = True
                    break
            else:
                if not state.isdisjoint(op.operands):
                    state.add(op)
    return changed


def _bodies(module: Module) -> Iterator[Computation]:
    """Of each loop, inner ones first."""
    for computation in module.computations():
        yield from (op.attributes["body"] for op in computation.instructions if op.opcode == "while")


def _nonzeros(term: Instruction, parent: Computation, depth: int) -> int | None:
    """How many elements of a sum of small updates to zeros are written. None for any other array."""
    if splat_value(term) == 0:
        return 0
    if len(term.users) > 1 or len(set(term.operands[:2])) < len(term.operands[:2]) or depth > _MAX_DEPTH:
        return None
    own, parts = 0, []
    if term.opcode in ("add", "reshape"):
        parts = [(operand, parent) for operand in term.operands]
    elif term.opcode == "dynamic-update-slice" and splat_value(term.operands[0]) == 0:
        own = term.operands[1].shape.size
    elif term.opcode == "pad" and splat_value(term.operands[1]) == 0 and _is_window(term):
        own = term.operands[0].shape.size
    elif term.opcode == "scatter" and combiner_opcode(term.attributes["to_apply"]) == "add":
        own, parts = term.operands[2].shape.size, [(term.operands[0], parent)]
    elif term.opcode != "get-tuple-element" or not _is_only_reader(term):
        return None
    elif term.operands[0].opcode == "conditional":
        parts = [(branch.root.operands[term.attributes["index"]], branch) for branch in branches(term.operands[0])]
    elif _only_accumulates(parent, term.operands[0], term.attributes["index"]):
        own, parts = 1, [(term.operands[0].operands[0].operands[term.attributes["index"]], parent)]
    else:
        return None
    sizes = [_nonzeros(*part, depth + 1) for part in parts]
    return None if None in sizes else own + sum(filter(None, sizes))


def _is_window(pad: Instruction) -> bool:
    return all(low >= 0 and high >= 0 and not interior for low, high, interior in pad.attributes["padding"])


def _is_only_reader(element: Instruction) -> bool:
    """Of one result of a loop or a conditional, whose computations build and read their tuples by element."""
    op, index = element.operands[0], element.attributes["index"]
    if op.opcode not in ("while", "conditional") or has_side_effect(op):
        return False
    inside = branches(op) if op.opcode == "conditional" else [op.attributes["body"]]
    return all(user is element or user.attributes.get("index", index) != index for user in op.users) and all(
        computation.root.opcode == "tuple" and computation.root.operands.count(computation.root.operands[index]) == 1
        for computation in inside
    )


def _only_accumulates(parent: Computation, instruction: Instruction, index: int) -> bool:
    """Whether the loop adds small terms to that slot, and does nothing else with it."""
    loop = as_loop(parent, instruction)
    if loop is None:
        return False
    slot = loop.slots[index]
    x, user = slot.next, loop.body.root
    while x is not None and x not in slot.readers:
        earlier = _accumulator(x, loop.body)
        if earlier is None or not _only_feeds(x, user):
            return False
        x, user = earlier, x
    return x is not None and _only_feeds(x, user) and list(slot.readers) == [x]


def _only_feeds(total: Instruction, following: Instruction) -> bool:
    return all(
        user.operands.count(total) == 1 and (user is following or _is_read_to_add(user, following))
        for user in total.users
    )


def _accumulator(x: Instruction, parent: Computation) -> Instruction | None:
    """The array that `x` is the result of adding to, in one of the forms that `_added` gives."""
    if x.opcode == "reshape" or (x.opcode == "scatter" and combiner_opcode(x.attributes["to_apply"]) == "add"):
        return x.operands[0]
    if x.opcode == "dynamic-update-slice" and any(_is_read_to_add(read, x) for read in x.operands[0].users):
        return x.operands[0]
    source, index = x.operands[0] if x.operands else x, x.attributes.get("index", 0)
    is_result = x.opcode == "get-tuple-element" and source.opcode == "while" and _is_only_reader(x)
    return source.operands[0].operands[index] if is_result and _only_accumulates(parent, source, index) else None


def _is_read_to_add(read: Instruction, update: Instruction) -> bool:
    """Whether it is the slice in `x[i] = x[i] + y`."""
    if update.opcode == "get-tuple-element":  # an inner loop takes the array in its tuple of state
        return read is update.operands[0].operands[0] and len(read.users) == 1
    if read.opcode != "dynamic-slice" or update.opcode != "dynamic-update-slice":
        return False
    total = update.operands[1]
    is_sum = total.opcode == "add" and total.operands.count(read) == len(read.users) == len(total.users) == 1
    return is_sum and read.operands == (update.operands[0], *update.operands[2:])


def _added(build: Builder, total: Instruction, term: Instruction) -> Instruction:
    """`total + term`, for a term that `_nonzeros` has counted."""
    if splat_value(term) == 0:
        return total
    match term.opcode:
        case "add":
            return _added(build, _added(build, total, term.operands[0]), term.operands[1])
        case "reshape":
            (source,) = term.operands
            return build.reshape(_added(build, build.reshape(total, source.dims), source), term.dims)
        case "scatter":
            return build.computation.add(term.clone([_added(build, total, term.operands[0]), *term.operands[1:]]))
        case "pad":
            starts = [build.constant(edges.low, S64) for edges in term.attributes["padding"]]
            return _added_at(build, total, term.operands[0], starts)
        case "dynamic-update-slice":
            return _added_at(build, total, term.operands[1], list(term.operands[2:]))
    op, index = term.operands[0], term.attributes["index"]
    if op in post_order([total], lambda x: x.operands):
        return build.op("add", total, term)
    if op.opcode == "conditional":
        _add_in_branches(build, total, op, index)
    else:
        state = list(op.operands[0].operands)
        state[index] = _added(build, total, state[index])
        _set_operand(build.computation, op, 0, build.op("tuple", *state))
    return term


def _added_at(build: Builder, total: Instruction, part: Instruction, starts: list[Instruction]) -> Instruction:
    old = build.op("dynamic-slice", total, *starts, dynamic_slice_sizes=part.dims)
    return build.op("dynamic-update-slice", total, build.op("add", old, part), *starts)


def _add_in_branches(build: Builder, total: Instruction, conditional: Instruction, index: int) -> None:
    """Pass the total to each branch, which adds its own term to it."""
    for number, branch in enumerate(branches(conditional), start=1):
        argument, old = conditional.operands[number], branch.parameters.pop()
        both = branch.add_parameter(tuple_of([argument.shape, total.shape]), old.name)
        inside = Builder(branch, conditional.metadata)
        branch.replace_uses(old, inside.element(both, 0))
        del branch.instructions[old]
        results = list(branch.root.operands)
        results[index] = _added(inside, inside.element(both, 1), results[index])
        branch.replace(branch.root, inside.op("tuple", *results))
        _set_operand(build.computation, conditional, number, build.op("tuple", argument, total))


def _set_operand(computation: Computation, op: Instruction, number: int, new: Instruction) -> None:
    old = op.operands[number]
    op.set_operands([*op.operands[:number], new, *op.operands[number + 1 :]])
    computation.remove_if_dead(old)
