"""Layout assignment: lays each intermediate out so that views move nothing and kernels walk it in order.

Each class takes the layout that costs its kernels and views least, together with the classes that views join it to.
Those beside the entry's boundary choose first, and then producers before consumers, and then each once more.
Row-major wins ties.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from hlo.ir import Computation, Instruction, Module
from hlo.passes.fusion.outline import scheduled_computations
from hlo.passes.layout.classes import Classes, KernelUse, LayoutClass, View
from hlo.passes.layout.views import Layout, operand_layout, result_layout, significant
from hlo.passes.layout.walks import Walk, is_misaligned, walk_of
from hlo.passes.layout.weights import transposed_weights
from hlo.passes.memory.copy_insertion import with_copies
from hlo.passes.options import Options
from hlo.passes.simplify.calls import flatten_call_graph
from hlo.passes.simplify.structure import kernel_key
from hlo.shape import Shape, row_major

_SMALLEST_GAIN = 1 / 64  # of an array's bytes; kernels differ by more than that in ways that are not costed
_SEEDS = 4  # how many classes of a group of views suggest layouts
_REORDERING = frozenset({"transpose", "gather", "scatter", "convolution", "dynamic-slice", "dynamic-update-slice"})


def assign_layouts(module: Module, options: Options) -> bool:
    """Ensures that every layout is the one in memory: the entry's parameters and result have those that it states,
    and an array keeps its layout through an update in place, a loop and a conditional.

    A transpose, a reshape or a fusion of them becomes a bitcast where it can. A `copy` is left where layouts clash.
    """
    before = _snapshot(module)
    flatten_call_graph(module, options)
    _isolate_stated_layouts(module)
    stated = list(_copy_weights(module, options))
    classes = Classes(module)
    stated += [(parameter, parameter.shape) for parameter in module.entry.parameters]
    stated += [(module.entry.root, module.result_shape)]
    stated += [(side, side.shape) for bitcast in classes.bitcasts for side in (bitcast, *bitcast.operands)]
    stated += [(fusion, fusion.shape) for fusion in classes.loop_kernels]  # a trip writes one row of a stacked result
    stated += [(side, _row_major(side.shape)) for call in classes.routines for side in (call, *call.operands)]
    for instruction, shape in stated:
        for array, (_, leaf) in zip(classes.of(instruction), shape.leaves()):
            array.layout = leaf.layout

    chooser = _Chooser(options)
    sides = [(view.operand, view.result) for view in classes.views]
    beside_stated = [side for pair in sides if any(side.layout is not None for side in pair) for side in pair]
    groups = [chooser.choose(array) for array in (*beside_stated, *classes) if array.layout is None]
    for group in groups:
        chooser.revisit(group)
    classes.apply()
    for view in classes.views:
        if not _moves_data(view) and (view.instruction.opcode == "copy" or options.allows("bitcast", view.instruction)):
            _replace_by_bitcast(view)
    changed = _snapshot(module) != before
    module.is_scheduled &= not changed
    return changed


def _row_major(shape: Shape) -> Shape:
    return shape if shape.is_tuple else shape.with_layout(row_major(shape.rank))


def _snapshot(module: Module) -> dict[Instruction, Shape]:
    return {i: i.shape for computation in scheduled_computations(module) for i in computation.instructions}


def _isolate_stated_layouts(module: Module) -> None:
    """Put a copy between each unusual layout that is stated and the rest, so that no class has two. Most go again."""

    def isolate(computation: Computation, x: Instruction, shape: Shape) -> Instruction:
        unusual = [index for index, leaf in shape.leaves() if leaf.layout != row_major(leaf.rank)]
        return with_copies(computation, x, unusual)

    def isolate_result(computation: Computation, x: Instruction) -> None:
        users = list(x.users)
        if (copy := isolate(computation, x, x.shape)) is not x:
            for user in users:
                user.set_operands(copy if operand is x else operand for operand in user.operands)
            computation.root = copy if computation.root is x else computation.root
            computation.remove_if_dead(copy)

    for parameter in module.entry.parameters:
        isolate_result(module.entry, parameter)
    for computation in scheduled_computations(module):
        for bitcast in [instruction for instruction in computation.instructions if instruction.opcode == "bitcast"]:
            bitcast.set_operands([isolate(computation, bitcast.operands[0], bitcast.operands[0].shape)])
            isolate_result(computation, bitcast)
    root = module.entry.root
    module.entry.root = isolate(module.entry, root, module.result_shape)
    module.entry.remove_if_dead(root)


def _copy_weights(module: Module, options: Options) -> Iterator[tuple[Instruction, Shape]]:
    """Give loops their own copies of the weights that they read better in another layout, and state that layout."""
    for computation in scheduled_computations(module) if options.target.has_matrix_units else ():
        loops = [op for op in computation.instructions if op.opcode == "while" and op.operands[0].opcode == "tuple"]
        for loop in loops:
            layouts = {
                slot: layout
                for slot, layout in transposed_weights(loop, options.context)
                if options.allows("turn_weights", loop)
            }
            (old,) = loop.operands
            loop.set_operands([with_copies(computation, old, [(slot,) for slot in layouts])])
            computation.remove_if_dead(old)
            for slot, layout in layouts.items():
                copy = loop.operands[0].operands[slot]
                yield copy, copy.shape.with_layout(layout)


def _spread(decided: list[LayoutClass]) -> list[LayoutClass]:
    """Extend the list by the undecided classes that views reach, each laid out so that its view moves nothing."""
    for array in decided:
        for other, layout in _across_views(array):
            if other.layout is None:
                other.layout = layout
                decided.append(other)
    return decided


def _across_views(array: LayoutClass) -> Iterator[tuple[LayoutClass, Layout]]:
    """The class on the other side of each view, with the layout for it under which that view moves nothing."""
    for view in array.views:
        other, through = (view.result, result_layout) if array is view.operand else (view.operand, operand_layout)
        if (layout := through(view.steps, array.layout)) is not None:
            yield other, layout


def _moves_data(view: View) -> bool:
    free, chosen, dims = result_layout(view.steps, view.operand.layout), view.result.layout, view.instruction.dims
    return free is None or chosen is None or significant(free, dims) != significant(chosen, dims)


def _replace_by_bitcast(view: View) -> None:
    old = view.instruction
    (new,) = old.operands
    if new.shape != old.shape:
        source = new.operands[0] if new.opcode == "bitcast" else new
        new = view.computation.add(Instruction("bitcast", old.shape, (source,), None, old.metadata, old.name))
    view.computation.replace(old, new)


class _Chooser:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._walks: dict[Hashable, Walk] = {}  # by instruction, and by structure as models repeat their layers

    def revisit(self, group: list[LayoutClass]) -> None:
        """Chooses again, now that the group's consumers have decided too."""
        if not any(map(_may_gain, group)) or not (cost := self._cost(group)):
            return
        layouts = [array.layout for array in group]
        _undecide(group)
        for array in group:
            if array.layout is None:
                self.choose(array)
        if self._cost(group) >= cost - _SMALLEST_GAIN * group[0].shape.nbytes:
            for array, layout in zip(group, layouts):
                array.layout = layout

    def choose(self, array: LayoutClass) -> list[LayoutClass]:
        """Decide `array`, and whatever views join it to. Those are its group."""
        array.layout = row_major(array.shape.rank)
        group = _spread([array])
        if not any(map(_may_gain, group)):
            return group
        best, least = (array, array.layout), self._cost(group)
        for seed, layout in self._candidates(group) if least else ():
            _undecide(group)
            seed.layout = layout
            group = _spread([seed])
            if array.layout is not None and (cost := self._cost(group)) < least - _SMALLEST_GAIN * array.shape.nbytes:
                best, least = (seed, layout), cost
        _undecide(group)
        seed, layout = best
        makers = [use.instruction for use in seed.kernels] or [view.instruction for view in seed.views]
        if best != (array, row_major(array.shape.rank)) and not self._options.allows("layout", makers[0]):
            seed, layout = array, row_major(array.shape.rank)
        seed.layout = layout
        return _spread([seed])

    def _candidates(self, group: list[LayoutClass]) -> list[tuple[LayoutClass, Layout]]:
        """One that frees a view to a decided class, a neighbour's, or row-major with one dimension made minor."""
        inside = set(group)
        sides = (side for array in group for view in array.views for side in (view.operand, view.result))
        decided = [side for side in dict.fromkeys(sides) if side not in inside and side.layout is not None]
        freeing = [pair for side in decided[:_SEEDS] for pair in _across_views(side) if pair[0] in inside]
        others = [(seed, layout) for seed in group[:_SEEDS] for layout in _layouts_to_try(seed)]
        return list(dict.fromkeys((*freeing, *others)))

    def _walk(self, instruction: Instruction) -> Walk:
        if instruction not in self._walks:
            key = kernel_key(instruction)
            self._walks[instruction] = self._walks[key] = self._walks.get(key) or walk_of(
                instruction, self._options.context
            )
        return self._walks[instruction]

    def _cost(self, group: list[LayoutClass]) -> float:
        cost, has_matrix_units = 0.0, self._options.target.has_matrix_units
        for use in {use.instruction: use for array in group for use in array.kernels}.values():
            if use.instruction.operands:
                cost += use.weight * self._walk(use.instruction).cost(
                    [array.layout for array in use.arrays], has_matrix_units
                )
        moving = {view.instruction: view for array in group for view in array.views if _moves_data(view)}
        return cost + sum(2 * view.weight * view.instruction.shape.nbytes for view in moving.values())


def _layouts_to_try(array: LayoutClass) -> Iterator[Layout]:
    dims, usual = array.shape.dims, row_major(array.shape.rank)
    yield usual
    for use in array.kernels:
        yield from (other.layout for other in use.arrays if other.layout is not None and other.shape.dims == dims)
    for minor in significant(usual, dims):
        yield (minor, *(dim for dim in usual if dim != minor))


def _undecide(group: Iterable[LayoutClass]) -> None:
    for array in group:
        array.layout = None


def _may_gain(array: LayoutClass) -> bool:
    """A quick test that spares most kernels from being lowered: row-major suits those that reorder nothing."""
    if len(significant(row_major(array.shape.rank), array.shape.dims)) < 2:
        return False
    return is_misaligned(array.shape, -1) or any(map(_moves_data, array.views)) or any(map(_reorders, array.kernels))


def _reorders(use: KernelUse) -> bool:
    if any(array.layout not in (None, row_major(array.shape.rank)) for array in use.arrays):
        return True
    inside = (
        use.instruction.attributes["calls"].instructions if use.instruction.opcode == "fusion" else [use.instruction]
    )
    return any(i.opcode in _REORDERING or i.attributes.get("lhs_batch_dims") for i in inside)
