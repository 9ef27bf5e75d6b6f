"""Turns a region of HLO into a kernel, by carrying indices from its roots to its leaves."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeVar

from hlo.indexing import Index, address
from hlo.ir import Instruction
from hlo.kernel.ir import Buffer, Constant, Guard, Kernel, Node, Refusal, Results, Store
from hlo.kernel.lower import arithmetic, joins, ordered, products, reductions, updates, views
from hlo.kernel.lower.place import place, written
from hlo.kernel.lower.region import Lowering, Region, Request, Rule, Steps, region_of
from hlo.ops import ELEMENTWISE

T = TypeVar("T")


def _element(lowering: Lowering, op: Instruction, index: Index, guard: Guard) -> Steps:
    results = yield Request(op.operands[0], index, guard)
    assert isinstance(results, Results)
    return results.values[int(op.attributes["index"])]


RULES: dict[str, Rule] = {
    **views.RULES,
    **arithmetic.RULES,
    **reductions.RULES,
    **ordered.RULES,
    **products.RULES,
    "get-tuple-element": _element,
}


def lower_fusion(fusion: Instruction, *, strict: bool = False) -> Kernel:
    return lower(region_of(fusion, strict=strict))


def lower(region: Region, *, budget: int | None = None) -> Kernel:
    """The region's kernel. Raises `Refusal` if it has none, or if it takes more than `budget` steps to make."""
    return lower_counting(region, budget)[0]


def lower_counting(region: Region, budget: int | None) -> tuple[Kernel, int]:
    """Also gives the steps that it took."""
    lowering, rule = (Lowering(region), joins.stores) if joins.is_even_join(region) else (place(region), _stores)
    driver = _RegionDriver(lowering, budget)
    stores = driver.run(rule(lowering))
    return Kernel.over(lowering.axes, stores), driver.steps


def _stores(lowering: Lowering) -> updates.Stores:
    region, stores = lowering.region, []
    outputs = [
        (Buffer("result", number, shape.dtype, shape.size), shape) for number, shape in enumerate(region.results)
    ]
    updated: dict[Instruction, dict[int, Any]] = {}
    for root, (buffer, shape) in zip(region.roots, outputs, strict=True):
        if update := updates.update_of(root):
            updated.setdefault(update[0], {})[update[1]] = buffer, shape
            continue
        index = lowering.homes[root]
        value = yield Request(root, index, ())
        stores.append(lowering.graph.make(Store, buffer.dtype, buffer, address(index, shape.strides), (), value, None))
    for op, targets in updated.items():
        rule = updates.scatter if op.opcode == "scatter" else updates.update_slice
        stores += yield from rule(lowering, op, lowering.homes[written(op)], [targets[n] for n in sorted(targets)])
    return stores


class Driver:
    """Answers the rules' requests from a stack, and each of them once."""

    def __init__(self, lowering: Lowering, budget: int | None) -> None:
        self.lowering, self.budget = lowering, budget
        self.steps = 0
        self.answers: dict[Request, Node] = {}
        self.numbers = {instruction: number for number, instruction in enumerate(lowering.region.inputs)}
        self._buffers: dict[Instruction, tuple[Buffer, tuple[int, ...]]] = {}  # each with its strides

    def run(self, steps: Generator[Request, Node, T]) -> T:
        stack: list[tuple[Request | None, Generator[Request, Any, Any]]] = [(None, steps)]
        answer: Any = None
        while stack:
            asked, rule = stack[-1]
            try:
                request = rule.send(answer)
            except StopIteration as finished:
                answer = finished.value
                stack.pop()
                if asked is not None:
                    self.answers[asked] = answer
                    self.steps += 1
                continue
            answer = self.answers.get(request) or self.leaf(*request)
            if answer is None:
                stack.append((request, self.rule(request.instruction)(self.lowering, *request)))
        result: T = answer
        return result

    def rule(self, op: Instruction) -> Rule:
        if self.budget is not None and self.steps > self.budget:
            raise Refusal("it would compute too many copies of the same values")
        if op.opcode not in RULES:
            raise Refusal(f"a kernel cannot read from {op.describe()}")
        return RULES[op.opcode]

    def leaf(self, op: Instruction, index: Index, guard: Guard) -> Node | None:
        graph = self.lowering.graph
        if op in self.numbers:
            if op not in self._buffers:
                shape = self.lowering.region.inputs[op]
                self._buffers[op] = Buffer("operand", self.numbers[op], shape.dtype, shape.size), shape.strides
            buffer, strides = self._buffers[op]
            return graph.load(buffer, address(index, strides), guard)
        if op.opcode == "iota":
            return graph.index_value(index[op.attributes["iota_dimension"]], op.dtype)
        if op.opcode == "constant" and op.shape.size == 1:
            return graph.make(Constant, op.dtype, op.attributes["literal"].value.tobytes())
        return None


class _RegionDriver(Driver):
    """Takes all the elementwise ops that share an index in one rule, as hashing an index costs more than such an op."""

    def __init__(self, lowering: Lowering, budget: int | None) -> None:
        super().__init__(lowering, budget)
        self._values: dict[tuple[Index, Guard], dict[Instruction, Node]] = {}

    def rule(self, op: Instruction) -> Rule:
        usual = super().rule(op)
        return self._elementwise if op.opcode in ELEMENTWISE else usual

    def _elementwise(self, lowering: Lowering, root: Instruction, index: Index, guard: Guard) -> Steps:
        values = self._values.setdefault((index, guard), {})
        pending = [] if root in values else [root]
        while pending:
            op = pending[-1]
            for operand in op.operands:
                if operand in values:
                    continue
                is_here = operand.shape.dims or not (index or guard)
                if is_here and operand.opcode in ELEMENTWISE and operand not in self.numbers:
                    pending.append(operand)
                    break
                values[operand] = yield Request(operand, index, guard) if is_here else Request(operand, (), ())
            else:
                values[pending.pop()] = arithmetic.value_of(lowering, op, [values[x] for x in op.operands])
                self.steps += op is not root
        return values[root]
