"""Integer index expressions with ranges: sums of variables, floor divisions and remainders by constants.

Expressions are kept in a canonical form, so that a reshape and its inverse cancel and equal addresses are equal.
The dividend of every division is non-negative, so truncating and flooring hardware agree.

Fusion lowers the same indices thousands of times, so results are kept, by the identity of their operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_KEPT = 60_000  # results, of about 500 bytes each
_kept: dict[Hashable, tuple[Any, object]] = {}  # each with its operands, so that their identities are not reused


def _keep(key: Hashable, result: T, operands: object) -> T:
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    _kept[key] = result, operands
    return result


def _kept_by_identity(operation: Callable[[Expr, Any], T]) -> Callable[[Expr, Any], T]:
    """For an operation on an expression and a plain value. Equal expressions will not do: their ranges may differ."""

    @wraps(operation)
    def look_up(expr: Expr, value: Any) -> T:
        key = operation, id(expr), value
        found = _kept.get(key)
        return found[0] if found else _keep(key, operation(expr, value), expr)

    return look_up


class Atom:
    """One term of an expression. `text` is its identity, so the variables of one kernel need distinct names."""

    __slots__ = ("_expr", "high", "low", "text", "variables")

    def __init__(self, text: str, low: int, high: int, variables: frozenset[Var]) -> None:
        self.text, self.low, self.high, self.variables = text, low, high, variables
        self._expr: Expr | None = None

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __repr__(self) -> str:
        return self.text

    @property
    def expr(self) -> Expr:
        if self._expr is None:
            self._expr = constant(self.low) if self.low == self.high else Expr(((self, 1),), 0)
        return self._expr


class Var(Atom):
    """An integer from `low` to `high`, both included."""

    __slots__ = ("size",)

    def __init__(self, name: str, low: int, high: int) -> None:
        self.text, self.size = name, high - low + 1
        super().__init__(name, low, high, frozenset((self,)))


@lru_cache(maxsize=4096)
def axis(name: str, size: int) -> Var:
    """A variable from zero. Kernels that share it also share what has been worked out about its expressions."""
    return Var(name, 0, size - 1)


class Division(Atom):
    """`base // divisor`, or with `remainder`, `base % divisor`."""

    __slots__ = ("base", "divisor", "remainder")

    def __init__(self, base: Expr, divisor: int, *, remainder: bool) -> None:
        self.base, self.divisor, self.remainder = base, divisor, remainder
        inner = base.text if base.atom else f"({base.text})"
        low, high = (0, divisor - 1) if remainder else (base.low // divisor, base.high // divisor)
        super().__init__(f"({inner} {'%' if remainder else '//'} {divisor})", low, high, base.variables)


class Expr:
    """`offset` plus the sum of `coefficient * atom`. Every value lies from `low` to `high`."""

    __slots__ = ("high", "low", "offset", "terms", "text", "variables")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], offset: int) -> None:
        self.terms, self.offset = terms, offset
        low = high = offset
        variables: frozenset[Var] = frozenset()
        parts = []
        for atom, coefficient in terms:
            low += coefficient * (atom.low if coefficient > 0 else atom.high)
            high += coefficient * (atom.high if coefficient > 0 else atom.low)
            variables |= atom.variables
            parts.append(atom.text if coefficient == 1 else f"{atom.text} * {coefficient}")
        if offset or not parts:
            parts.append(str(offset))
        self.low, self.high, self.variables, self.text = low, high, variables, " + ".join(parts)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __repr__(self) -> str:
        return self.text

    @property
    def atom(self) -> Atom | None:
        """The atom that the whole expression is, if it is one."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset else None

    def coefficient(self, atom: Atom) -> int:
        return next((coefficient for term, coefficient in self.terms if term == atom), 0)

    def stride(self, variable: Var) -> int | None:
        """The change for each step of `variable`, or None where that is not constant."""
        if any(variable in atom.variables and atom != variable for atom, _ in self.terms):
            return None
        return self.coefficient(variable)

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return self._shifted(other) if other else self
        return weighted_sum(((self, 1), (other, 1)))

    @_kept_by_identity
    def _shifted(self, amount: int) -> Expr:
        return Expr(self.terms, self.offset + amount) if self.terms else constant(self.offset + amount)

    def __sub__(self, other: Expr | int) -> Expr:
        return self + other * -1

    def __rsub__(self, other: int) -> Expr:
        return self * -1 + other

    @_kept_by_identity
    def __mul__(self, factor: int) -> Expr:
        if factor in (0, 1):
            return self if factor else ZERO
        return Expr(tuple((atom, coefficient * factor) for atom, coefficient in self.terms), self.offset * factor)

    @_kept_by_identity
    def __floordiv__(self, divisor: int) -> Expr:
        if divisor == 1:
            return self
        whole, rest = _split(self, divisor)
        if rest.high < divisor:
            return whole
        if factored := _factor(rest, divisor):
            factor, major, _ = factored
            return whole + major // (divisor // factor)
        if len(rest.terms) == 1 and isinstance(inner := rest.terms[0][0], Division) and rest.terms[0][1] == 1:
            if not inner.remainder:
                return whole + (inner.base + rest.offset * inner.divisor) // (inner.divisor * divisor)
            if not rest.offset and inner.divisor % divisor == 0:
                return whole + inner.base // divisor % (inner.divisor // divisor)
        return whole + Division(rest, divisor, remainder=False).expr

    @_kept_by_identity
    def __mod__(self, divisor: int) -> Expr:
        if divisor == 1:
            return ZERO
        _, rest = _split(self, divisor)
        if rest.high < divisor:
            return rest
        if factored := _factor(rest, divisor):
            factor, major, minor = factored
            return _collect(((major % (divisor // factor), factor), (minor, 1)))
        for atom, coefficient in rest.terms:
            if isinstance(atom, Division) and atom.remainder and atom.divisor * coefficient % divisor == 0:
                return _collect(((rest, 1), (atom.expr, -coefficient), (atom.base, coefficient))) % divisor
        return Division(rest, divisor, remainder=True).expr

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        given = [values.get(variable) for variable in self.variables]
        key = "substitute", id(self), *map(id, given)
        found = _kept.get(key)
        return found[0] if found else _keep(key, self._substituted(values), (self, given))

    def _substituted(self, values: Mapping[Var, Expr]) -> Expr:
        parts = []
        for atom, coefficient in self.terms:
            if isinstance(atom, Division):
                base = atom.base.substitute(values)
                parts.append((base % atom.divisor if atom.remainder else base // atom.divisor, coefficient))
            else:
                assert isinstance(atom, Var)
                parts.append((values.get(atom) or atom.expr, coefficient))
        return weighted_sum(parts) + self.offset

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        """Its value, given integers or arrays of them."""
        total = self.offset
        for atom, coefficient in self.terms:
            if isinstance(atom, Division):
                base = atom.base.evaluate(values)
                total = total + coefficient * (base % atom.divisor if atom.remainder else base // atom.divisor)
            else:
                assert isinstance(atom, Var)
                total = total + coefficient * values[atom]
        return total

    def divisions(self) -> list[Division]:
        """Every division in the expression, nested ones too."""
        outer = [atom for atom, _ in self.terms if isinstance(atom, Division)]
        return outer + [inner for atom in outer for inner in atom.base.divisions()]


Index = tuple[Expr, ...]  # one expression for each dimension of an array
ZERO = Expr((), 0)


@lru_cache(maxsize=4096, typed=True)
def constant(value: int) -> Expr:
    return Expr((), value) if value else ZERO


def weighted_sum(parts: Iterable[tuple[Expr, int]]) -> Expr:
    """The sum of `expr * weight`, with the digits of one number put back together."""
    parts = list(parts)
    key = tuple([(id(expr), weight) for expr, weight in parts if expr is not ZERO])
    found = _kept.get(key)
    return found[0] if found else _keep(key, _summed(parts), parts)


def _summed(parts: Iterable[tuple[Expr, int]]) -> Expr:
    total = _collect(parts)
    for _ in total.terms:  # each round joins two digits
        joined = _join_digits(total) if len(total.terms) > 1 else None
        if joined is None:
            break
        total = joined
    return _interned(total)


def _interned(expr: Expr) -> Expr:
    """One object for a sum of the same atoms, however it was reached."""
    if not expr.terms:
        return constant(expr.offset)
    if atom := expr.atom:
        return atom.expr
    key = "sum", expr.offset, *[(id(atom), coefficient) for atom, coefficient in expr.terms]
    found = _kept.get(key)
    return found[0] if found else _keep(key, expr, None)


def _collect(parts: Iterable[tuple[Expr, int]]) -> Expr:
    terms: dict[str, tuple[Atom, int]] = {}
    offset = 0
    for expr, weight in parts:
        offset += expr.offset * weight
        for atom, coefficient in expr.terms:
            earlier = terms.get(atom.text)
            terms[atom.text] = (atom, coefficient * weight + (earlier[1] if earlier else 0))
    return Expr(tuple(term for _, term in sorted(terms.items()) if term[1]), offset)


def _join_digits(expr: Expr) -> Expr | None:
    """x // c * c + x % c -> x, and x // c % d * c + x % c -> x % (c * d), once."""
    for digit, weight in expr.terms:
        if not (isinstance(digit, Division) and digit.remainder):
            continue
        quotient, next_weight = digit.base // digit.divisor, weight * digit.divisor
        if all(expr.coefficient(atom) == coefficient * next_weight for atom, coefficient in quotient.terms):
            return _collect(((expr, 1), (digit.expr, -weight), (quotient, -next_weight), (digit.base, weight)))
        for other, coefficient in expr.terms:
            if not (coefficient == next_weight and isinstance(other, Division) and other.remainder):
                continue
            if quotient % other.divisor == other.expr:
                both = digit.base % (digit.divisor * other.divisor)
                return _collect(((expr, 1), (digit.expr, -weight), (other.expr, -next_weight), (both, weight)))
    return None


@_kept_by_identity
def _split(expr: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(whole, rest) with expr == whole * divisor + rest, and the least value of rest in [0, divisor)."""
    whole = tuple((atom, c // divisor) for atom, c in expr.terms if c % divisor == 0)
    rest = Expr(tuple(term for term in expr.terms if term[1] % divisor), expr.offset) if whole else expr
    carried = rest.low // divisor
    return _interned(Expr(whole, carried)), _interned(rest - carried * divisor)


def _factor(expr: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """(g, major, minor) with g dividing `divisor`, expr == major * g + minor and minor in [0, g)."""
    factor = divisor
    for size in sorted((abs(coefficient) for _, coefficient in expr.terms), reverse=True):
        factor = math.gcd(factor, size)
        if factor == 1:
            break
        major, minor = _split(expr, factor)
        if minor.high < factor:
            return factor, major, minor
    return None


def address(index: Sequence[Expr], strides: Sequence[int]) -> Expr:
    return weighted_sum(zip(index, strides, strict=True))


def linearize(index: Sequence[Expr], dims: Sequence[int]) -> Expr:
    """The row-major position of `index`."""
    return address(index, [math.prod(dims[dim + 1 :]) for dim in range(len(dims))])


def delinearize(position: Expr, dims: Sequence[int]) -> Index:
    """The index at a row-major position. The first dimension takes whatever is out of range."""
    first = next((dim for dim, size in enumerate(dims) if size > 1), None)
    index = [ZERO] * len(dims)
    if first is not None:
        for dim in range(len(dims) - 1, first, -1):
            index[dim], position = position % dims[dim], position // dims[dim]
        index[first] = position
    return tuple(index)
