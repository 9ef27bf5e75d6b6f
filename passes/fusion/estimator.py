"""The time that a group would take as one kernel."""

from __future__ import annotations

import math
from collections.abc import Hashable

from hlo.ir import Instruction
from hlo.kernel.analysis.structure import work
from hlo.kernel.ir import Kernel, Load, Refusal
from hlo.kernel.lower.kernel import lower_counting
from hlo.kernel.lower.products import contracted_dims, free_size
from hlo.kernel.lower.region import Region
from hlo.kernel.lower.updates import update_of
from hlo.passes.fusion.groups import Group
from hlo.passes.fusion.outline import targets_of
from hlo.passes.memo import fingerprint
from hlo.passes.options import Options
from hlo.passes.simplify.structure import Representatives, kernel_key

_STEPS_PER_MEMBER = 11  # repeated ones; lowering takes more where stencils are stacked
_MOST_REPEATED_STEPS = 1500  # with the bound on members, this is a kernel's budget of code
_STEPS_PER_INSTRUCTION = 25
_FREE_STEPS = 150_000  # a few seconds
_MEMBERS_FORMED_PER_STEP = 8
_USUAL_RANK = 6  # a step takes longer in proportion for arrays of more dimensions
_TILE = 16
_LARGE_PRODUCT = 1 << 22  # terms
_CHARACTERS_PER_STEP = 16  # of an index expression


class Budget:
    """Bounds the search by the program's size. It counts steps of lowering, so that the outcome is deterministic."""

    def __init__(self) -> None:
        self._granted, self.spent = _FREE_STEPS, 0

    def grant(self, instructions: int) -> None:
        """For one more computation. What an earlier one overdrew is forgiven."""
        self._granted = max(self._granted, self.spent) + _STEPS_PER_INSTRUCTION * instructions

    def spend_on_forming(self, group: Group) -> None:
        self.spent += 1 + len(group.members) // _MEMBERS_FORMED_PER_STEP

    def is_spent(self, *, essential: bool) -> bool:
        """Merges into a lone consumer are essential: they gain most for their cost, and may overdraw."""
        return self.spent > self._granted * (2 if essential else 1)


class Estimator:
    """Times groups. Models repeat their layers, so equal groups are lowered once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.budget = Budget()
        self._representatives = Representatives()
        self._kinds: dict[Hashable, int] = {}
        self._fingerprints: list[str] = []  # of the kinds
        self._kind_of: dict[Instruction, int] = {}
        self._known: dict[Hashable, float | str] = {}

    def seconds(self, group: Group) -> float:
        if group.seconds is None:
            key = self._key(group)
            if key not in self._known:
                self._known[key], steps = self._recalled(group, key)
                self.budget.spent += steps
            answer = self._known[key]
            if isinstance(answer, str):
                raise Refusal(answer)
            group.seconds = answer
        return group.seconds

    def _recalled(self, group: Group, key: tuple[tuple[int, ...], ...]) -> tuple[float | str, int]:
        """From the last compilation if it met this group, at the same charge to the budget."""
        if not (memo := self.options.context.memo):
            return self._measure(group)
        structure = " ".join(str(item) if item >= 0 else self._fingerprints[-1 - item] for item in key[0])
        users = str([len(member.users) for member in group.members])  # which decide where values round
        return memo.recall(("estimate", structure, key[1], users), lambda: self._measure(group))

    def _measure(self, group: Group) -> tuple[float | str, int]:
        """Its seconds or why it is refused, and the steps that this took."""
        inputs = {value: value.shape for value in group.inputs}
        region = Region(group.members, inputs, group.roots, [root.shape for root in group.roots], self.options.strict)
        most = len(group.members) + min(_STEPS_PER_MEMBER * len(group.members) + 200, _MOST_REPEATED_STEPS)
        target, steps = self.options.target, most // 2  # a refusal may take any number up to the most
        try:
            kernel, steps = lower_counting(region, most)
            rank = max(len(op.dims) for op in group.members if not op.shape.is_tuple)
            steps = steps * max(rank, _USUAL_RANK) // _USUAL_RANK + _index_work(kernel)
            _require_tiles(kernel, group)
            copied = sum(_copied_bytes(kernel, group, root) for root in group.roots if update_of(root))
            return self.options.cost.kernel_seconds(kernel, target) + 2 * copied / target.bytes_per_second, steps
        except Refusal as refusal:
            return str(refusal), steps

    def _key(self, group: Group) -> tuple[tuple[int, ...], ...]:
        numbers: dict[Instruction, int] = {}
        key: list[int] = []
        for member in group.members:
            if member not in self._kind_of:
                kind = kernel_key(member, self._representatives)
                if self.options.context.memo and kind not in self._kinds:
                    self._fingerprints.append(fingerprint(kind))
                self._kind_of[member] = self._kinds.setdefault(kind, len(self._kinds))
            key += [numbers.setdefault(operand, len(numbers)) for operand in member.operands]
            key.append(-1 - self._kind_of[member])
            numbers[member] = len(numbers)
        return tuple(key), tuple(numbers[root] for root in group.roots)


def _require_tiles(kernel: Kernel, group: Group) -> None:
    """A reader that mixes a product's rows and columns into one axis leaves it as plain sums, with no tile."""
    for dot in (op for op in group.products if op.opcode == "dot" and op.dtype.is_float and group.roots != [op]):
        depth = math.prod(contracted_dims(dot))
        is_large = (
            min(depth, free_size(dot, 0), free_size(dot, 1)) >= _TILE and depth * dot.shape.size >= _LARGE_PRODUCT
        )
        if is_large and not kernel.dots and 2 * sum(map(work, kernel.axis_ops)) >= depth * dot.shape.size:
            raise Refusal("its matrix product could no longer be computed in tiles")


def _index_work(kernel: Kernel) -> int:
    """Nested divisions, as from stacked pads and strided slices, take far longer to analyse than to count."""
    return sum(len(expr.text) for x in kernel.accesses for expr in (x.address, *x.guard)) // _CHARACTERS_PER_STEP


def _copied_bytes(kernel: Kernel, group: Group, root: Instruction) -> int:
    """An update that reads its own target at other addresses needs a copy of it."""
    (target,) = targets_of([root])
    operand, result = group.inputs.index(target), group.roots.index(root)
    written = {store.address for store in kernel.stores if store.buffer.number == result}
    reads = [
        a for a in kernel.accesses if isinstance(a, Load) and (a.buffer.role, a.buffer.number) == ("operand", operand)
    ]
    return target.shape.nbytes if any(load.address not in written for load in reads) else 0
