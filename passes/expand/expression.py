"""Instructions with Python's operators, so that an expansion reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from hlo import dtypes
from hlo.attributes import PadDim
from hlo.builder import Builder
from hlo.dtypes import DType
from hlo.ir import Computation, Instruction
from hlo.shape import array

Operand: TypeAlias = "Expr | float"  # a Python number takes the type and shape of the expression beside it


def _operator(opcode: str, *, reflected: bool = False, **attributes: str) -> Callable[[Expr, Operand], Expr]:
    if reflected:
        return lambda x, y: x.like(y).apply(opcode, x)
    return lambda x, y: x.apply(opcode, x.like(y), **attributes)


class Expr:
    """One instruction, and the builder that adds whatever is computed from it."""

    def __init__(self, builder: Builder, instruction: Instruction) -> None:
        self.builder = builder
        self.instruction = instruction

    @property
    def dtype(self) -> DType:
        return self.instruction.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self.instruction.dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    def _wrap(self, instruction: Instruction) -> Expr:
        return Expr(self.builder, instruction)

    def apply(self, opcode: str, *others: Expr, **attributes: Any) -> Expr:
        return self._wrap(self.builder.op(opcode, *(x.instruction for x in (self, *others)), **attributes))

    def like(self, value: Operand) -> Expr:
        """`value` in this shape: a number or a scalar is broadcast."""
        if not isinstance(value, Expr):
            return self._wrap(self.builder.splat_like(self.instruction, value))
        return value if value.dims else value.broadcast(self.dims, ())

    def scalar(self, value: float, dtype: DType | None = None) -> Expr:
        return self._wrap(self.builder.constant(value, dtype or self.dtype))

    def positions(self, dimension: int, dtype: DType = dtypes.S32) -> Expr:
        """Each element's index along one dimension."""
        return self._wrap(self.builder.iota(self.dims, dimension % self.rank, dtype))

    def convert(self, dtype: DType) -> Expr:
        return self._wrap(self.builder.convert(self.instruction, dtype))

    def bitcast_convert(self, dtype: DType) -> Expr:
        return self._wrap(self.builder.bitcast_convert(self.instruction, dtype))

    def broadcast(self, dims: Sequence[int], dimensions: Iterable[int]) -> Expr:
        return self._wrap(self.builder.broadcast(self.instruction, dims, dimensions))

    def repeat(self, dimension: int, count: int) -> Expr:
        """With a new dimension of `count` copies, which is `dimension` in the result."""
        dimension %= self.rank + 1
        dims = (*self.dims[:dimension], count, *self.dims[dimension:])
        return self.broadcast(dims, (dim for dim in range(len(dims)) if dim != dimension))

    def reshape(self, dims: Sequence[int]) -> Expr:
        return self._wrap(self.builder.reshape(self.instruction, dims))

    def transpose(self, permutation: Iterable[int]) -> Expr:
        return self._wrap(self.builder.transpose(self.instruction, permutation))

    def swap(self, first: int, second: int) -> Expr:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def slice(self, dimension: int, start: int, limit: int) -> Expr:
        return self._wrap(self.builder.slice_in_dim(self.instruction, dimension, start, limit))

    def at(self, dimension: int, index: int | Expr) -> Expr:
        """One slice, without that dimension."""
        dimension %= self.rank
        before, after = self.dims[:dimension], self.dims[dimension + 1 :]
        if isinstance(index, int):
            return self.slice(dimension, index, index + 1).reshape((*before, *after))
        picked = self.apply("dynamic-slice", *self._starts(dimension, index), dynamic_slice_sizes=(*before, 1, *after))
        return picked.reshape((*before, *after))

    def set_at(self, dimension: int, index: Expr, value: Expr) -> Expr:
        return self.apply("dynamic-update-slice", value.repeat(dimension, 1), *self._starts(dimension, index))

    def _starts(self, dimension: int, index: Expr) -> list[Expr]:
        return [index if dim == dimension % self.rank else index.scalar(0) for dim in range(self.rank)]

    def pad(self, fill: float, edges: Iterable[tuple[int, int]]) -> Expr:
        return self.apply("pad", self.scalar(fill), padding=tuple(PadDim(*edge) for edge in edges))

    def reduce(self, opcode: str, initial: float, dimensions: Iterable[int]) -> Expr:
        return self._wrap(self.builder.reduce(opcode, self.instruction, initial, (d % self.rank for d in dimensions)))

    def element(self, index: int) -> Expr:
        return self._wrap(self.builder.element(self.instruction, index))

    def elements(self) -> list[Expr]:
        """The results of a variadic op, which is a tuple only when it has several."""
        return [self.element(index) for index in range(len(self.instruction.shape.elements))] or [self]

    def __neg__(self) -> Expr:
        return self.apply("negate")

    def __abs__(self) -> Expr:
        return self.apply("abs")

    def __invert__(self) -> Expr:
        return self.apply("not")

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __mod__ = _operator("remainder")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift-left"), _operator("shift-right-logical")
    __lt__, __le__ = _operator("compare", direction="LT"), _operator("compare", direction="LE")
    __gt__, __ge__ = _operator("compare", direction="GT"), _operator("compare", direction="GE")
    equals, differs = _operator("compare", direction="EQ"), _operator("compare", direction="NE")
    maximum, minimum = _operator("maximum"), _operator("minimum")


def where(condition: Expr, x: Operand, y: Operand) -> Expr:
    """At least one of `x` and `y` is an expression."""
    like = x if isinstance(x, Expr) else y
    assert isinstance(like, Expr)
    return like.like(condition).apply("select", like.like(x), like.like(y))


def concatenate(parts: Sequence[Expr], dimension: int) -> Expr:
    return parts[0].apply("concatenate", *parts[1:], dimensions=(dimension % parts[0].rank,))


def stack(parts: Sequence[Expr], dimension: int) -> Expr:
    return concatenate([part.repeat(dimension, 1) for part in parts], dimension)


def make_tuple(elements: Sequence[Expr]) -> Expr:
    return elements[0].apply("tuple", *elements[1:])


def one_or_tuple(elements: Sequence[Expr]) -> Expr:
    return make_tuple(elements) if len(elements) > 1 else elements[0]


def flat_positions(like: Expr, dtype: DType) -> Expr:
    """Each element's row-major index."""
    total, stride = like.like(like.scalar(0, dtype)), 1
    for dimension in reversed(range(like.rank)):
        total = total + like.positions(dimension, dtype) * stride
        stride *= like.dims[dimension]
    return total


def index_type(size: int) -> DType:
    return dtypes.S32 if size < 2**31 else dtypes.S64


def scalar_computation(name: str, types: Iterable[DType], body: Callable[..., Expr]) -> Computation:
    computation = Computation(name)
    builder = Builder(computation)
    computation.root = body(*(Expr(builder, computation.add_parameter(array(dtype))) for dtype in types)).instruction
    return computation


def inlined(callee: Computation, arguments: Sequence[Expr]) -> Expr:
    builder = arguments[0].builder
    return Expr(builder, builder.computation.inline(callee, [x.instruction for x in arguments]))


def either(
    condition: Expr, arguments: Sequence[Expr], if_true: Callable[..., Expr], if_false: Callable[..., Expr]
) -> Expr:
    """A `conditional`. Its branches may use nothing but `arguments`."""
    operand, callees = make_tuple(arguments), {}
    for key, branch in (("true_computation", if_true), ("false_computation", if_false)):
        callee = callees[key] = Computation(key)
        parameter = Expr(Builder(callee, condition.builder.metadata), callee.add_parameter(operand.instruction.shape))
        callee.root = branch(*parameter.elements()).instruction
    return condition.apply("conditional", operand, operand, **callees)


def while_loop(state: Sequence[Expr], proceed: Callable[..., Expr], step: Callable[..., Sequence[Expr]]) -> list[Expr]:
    """A `while` that sets `state = step(*state)` while `proceed(*state)`. They may use nothing else."""
    first, callees = make_tuple(state), {}
    functions: dict[str, Callable[..., Expr]] = {"condition": proceed, "body": lambda *x: make_tuple(step(*x))}
    for key, function in functions.items():
        callee = callees[key] = Computation(key)
        carried = Expr(Builder(callee, first.builder.metadata), callee.add_parameter(first.instruction.shape))
        callee.root = function(*carried.elements()).instruction
    return first.apply("while", shape=first.instruction.shape, **callees).elements()


def counted_loop(count: int | Expr, state: Sequence[Expr], step: Callable[..., Sequence[Expr]]) -> list[Expr]:
    """A `while` that sets `state = step(counter, *state)` `count` times. `step` may use nothing else."""
    bounds = [count] if isinstance(count, Expr) else []
    first = make_tuple(
        [state[0].scalar(0, count.dtype if isinstance(count, Expr) else index_type(count)), *state, *bounds]
    )

    def begin(name: str) -> tuple[Computation, Expr]:
        computation = Computation(name)
        builder = Builder(computation, first.builder.metadata)
        return computation, Expr(builder, computation.add_parameter(first.instruction.shape))

    condition, carried = begin("more_steps")
    condition.root = (carried.element(0) < (carried.element(len(state) + 1) if bounds else count)).instruction
    body, carried = begin("step")
    counter, *values = carried.elements()
    body.root = make_tuple([counter + 1, *step(counter, *values[: len(state)]), *values[len(state) :]]).instruction
    last = first.apply("while", shape=first.instruction.shape, condition=condition, body=body)
    return [last.element(number + 1) for number in range(len(state))]
