"""Keys that are equal when two instructions or computations compute the same thing, whatever their names."""

from collections.abc import Callable, Hashable

from hlo.ir import Computation, Instruction, has_side_effect, post_order
from hlo.ops import OPS


def computation_key(computation: Computation) -> Hashable:
    """Equal for computations of the same structure. Names, metadata and dead code do not count."""
    effects = [instruction for instruction in computation.instructions if has_side_effect(instruction)]
    order = post_order([*computation.parameters, *effects, computation.root], lambda node: node.operands)
    number = {instruction: position for position, instruction in enumerate(order)}
    body = tuple(
        (i.opcode, i.shape, tuple(number[o] for o in i.operands), attributes_key(i, computation_key)) for i in order
    )
    return body, number[computation.root]


def attributes_key(instruction: Instruction, callee_key: Callable[[Computation], Hashable]) -> Hashable:
    items = []
    for name, value in instruction.attributes.items():
        if type(value) is Computation:
            value = callee_key(value)
        elif name == "branch_computations":
            value = tuple(map(callee_key, value))
        items.append((name, value))
    return frozenset(items)


def kernel_key(instruction: Instruction, callee_key: Callable[[Computation], Hashable] = computation_key) -> Hashable:
    """Equal for instructions that do the same to operands of the same shapes and layouts."""
    shapes = tuple(x.shape for x in (instruction, *instruction.operands))
    return instruction.opcode, shapes, attributes_key(instruction, callee_key)


class Representatives:
    """Picks the first of each set of equal computations. A computation must not change once it has been shown."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Computation] = {}
        self._known: dict[Computation, Computation] = {}

    def __call__(self, computation: Computation) -> Computation:
        if computation not in self._known:
            self._known[computation] = self._by_key.setdefault(computation_key(computation), computation)
        return self._known[computation]


class ValueTable:
    """The values that one computation has so far. Show it each instruction after that instruction's operands."""

    def __init__(self, computation: Computation, representatives: Representatives) -> None:
        self._computation = computation
        self._representatives = representatives
        self._values: dict[Hashable, Instruction] = {}

    def find_or_add(self, instruction: Instruction) -> Instruction | None:
        """An earlier instruction with the same value, if there is one."""
        if has_side_effect(instruction):
            return None
        operands = instruction.operands
        if len(operands) == 2 and id(operands[0]) > id(operands[1]) and instruction.opcode in _COMMUTATIVE:
            operands = operands[::-1]
        attributes = attributes_key(instruction, self._representatives) if instruction.attributes else None
        key = (instruction.opcode, instruction.shape, operands, attributes)
        earlier = self._values.get(key)
        if earlier is not None and earlier in self._computation.instructions:
            return earlier
        self._values[key] = instruction
        return None


_COMMUTATIVE = frozenset(opcode for opcode, definition in OPS.items() if definition.commutative)
