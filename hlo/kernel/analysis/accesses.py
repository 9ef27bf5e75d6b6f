"""How a kernel's loads and stores touch memory, and which of them feed products."""

from __future__ import annotations

from hlo.dtypes import F32
from hlo.indexing import Division, Var, constant
from hlo.kernel.analysis.structure import points
from hlo.kernel.ir import (
    Buffer,
    Compute,
    Condition,
    Constant,
    Dot,
    Indirect,
    Kernel,
    Load,
    Node,
    Reduce,
    Store,
    axes_of,
    reachable,
)


def matrix_operands(kernel: Kernel) -> list[Load]:
    """The loads that are the matrix of a product, with another matrix or with a vector."""
    sides: list[Node] = []
    for node in kernel.axis_ops:
        if isinstance(node, Dot):
            sides += map(unmasked, node.inputs)
        elif isinstance(node, Reduce) and isinstance(term := node.operands[0], Compute) and term.opcode == "multiply":
            sides += [a for a, b in (term.operands, term.operands[::-1]) if node.axis in b.axes and b.axes < a.axes]
    for number, side in enumerate(sides):
        while isinstance(side, Compute) and side.opcode == "convert":
            sides[number] = side = side.operands[0]
        sides[number] = next((x for x in reachable([side]) if x.axes == side.axes and packing(x)), side)
    return [side for side in dict.fromkeys(sides) if isinstance(side, Load)]


def unmasked(node: Node) -> Node:
    """The load, if the node is one that is zero outside a stretch whose bounds are read from data. Else the node."""
    if not (isinstance(node, Compute) and node.opcode == "select"):
        return node
    mask, inside, outside = node.operands
    bounds = mask.operands if isinstance(mask, Compute) and mask.opcode == "and" else ()
    is_stretch = bounds and all(isinstance(bound, Condition) and bound.inputs for bound in bounds)
    is_zero = isinstance(outside, Constant) and not any(outside.bits)
    return inside if is_stretch and is_zero and isinstance(inside, Load) else node


def packing(node: Node) -> tuple[Var, int] | None:
    """For a load of integers that each hold several elements of an array: the axis of those, and how many."""
    if not isinstance(node, Load) or not node.dtype.is_integer:
        return None
    for atom, coefficient in node.address.terms:
        if coefficient != 1 or not isinstance(atom, Division) or atom.remainder or atom.divisor not in (2, 4, 8):
            continue
        axis = atom.base.atom
        others = (node.address - atom.expr, *node.guard)
        if (
            isinstance(axis, Var)
            and axis in node.axes
            and axis not in axes_of(others)
            and axis.size % atom.divisor == 0
        ):
            return axis, atom.divisor
    return None


def element_bytes(access: Load | Store) -> float:
    """What one step along an axis takes of memory."""
    packed = packing(access)
    return access.dtype.itemsize / (packed[1] if packed else 1)


def is_tf32(node: Node) -> bool:
    """Whether it is a product that reads only the first ten bits of its f32 operands' fractions."""
    return isinstance(node, Dot) and node.left.dtype is F32 and node.precision == "default"


def is_f8(dot: Dot) -> bool:
    return dot.left.dtype.is_float and dot.left.dtype.bits == 8


def only_feeds_tf32(kernel: Kernel, node: Node) -> bool:
    users = (user for user in kernel.nodes if node in user.inputs)
    return all(only_feeds_tf32(kernel, user) if unmasked(user) is node else is_tf32(user) for user in users)


def contiguous_run(access: Load | Store, axis: Var) -> int:
    """How many steps of `axis` in a row touch neighbouring elements: 1 if none do."""
    stride = access.address.stride(axis)
    if stride is not None:
        return axis.size if abs(stride) == 1 else 1
    if (packed := packing(access)) and packed[0] == axis:
        return axis.size
    divisions = [division for division in access.address.divisions() if axis in division.variables]
    unit = any(
        abs(c) == 1 and (atom == axis or (atom in divisions and _is_low_digit(atom, axis)))
        for atom, c in access.address.terms
    )
    return min(division.divisor for division in divisions) if unit else 1


def first_step(access: Load | Store, axis: Var, length: int = 1) -> int:
    """How far the address moves from the start of the axis to `length` along it."""
    zeros = dict.fromkeys(access.address.variables, constant(0))
    return (access.address.substitute(zeros | {axis: constant(length)}) - access.address.substitute(zeros)).offset


def _is_low_digit(atom: object, axis: Var) -> bool:
    return isinstance(atom, Division) and atom.remainder and abs(atom.base.coefficient(axis)) == 1


def traffic(access: Load | Store) -> int:
    """The bytes that an access touches, each counted once."""
    return int(min(points(access.axes) * element_bytes(access), access.buffer.size * access.dtype.itemsize))


def bytes_moved(kernel: Kernel) -> int:
    """What the kernel reads and writes, with each element of an array read at most once."""
    touched: dict[tuple[Buffer, type], int] = {}
    for access in kernel.accesses:
        key = access.buffer, type(access)
        touched[key] = touched.get(key, 0) + traffic(access)
    return sum(min(total, buffer.size * buffer.dtype.itemsize) for (buffer, _), total in touched.items())


def is_direct_load(node: Node) -> bool:
    """Whether it is a load whose address is not read from data."""
    return isinstance(node, Load) and not any(isinstance(variable, Indirect) for variable in node.address.variables)
