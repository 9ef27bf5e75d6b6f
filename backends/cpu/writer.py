"""Lines of C, and index expressions as C."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from hlo.indexing import Atom, Division, Expr, Var


class Writer:
    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self._depth = depth
        self._counts: dict[str, int] = {}

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self, prefix: str) -> str:
        number = self._counts[prefix] = self._counts.get(prefix, -1) + 1
        return f"{prefix}{number}"

    def let(self, kind: str, value: str, prefix: str = "v") -> str:
        name = self.name(prefix)
        self.line(f"{kind} {name} = {value};")
        return name

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def loop(self, variable: Var, stop: str | int, start: str | int = 0) -> AbstractContextManager[None]:
        return self.block(f"for (int64_t {variable} = {start}; {variable} < {stop}; ++{variable})")


def settings(vector_bytes: int, lanes: int) -> str:
    """The macros that the headers need. They start each source, where `build.py` reads them back."""
    return f"#define VECTOR_BYTES {vector_bytes}\n#define LANES {lanes}"


def signature(name: str) -> str:
    """A kernel's function, as the launcher calls it."""
    return f"void {name}(void *const *arguments, int64_t worker, int64_t *claimed)"


def index(expr: Expr, names: Mapping[Atom, str] | None = None) -> str:
    """`names` spells the variables whose C is not their own name."""
    text = ""
    for atom, coefficient in expr.terms:
        if isinstance(atom, Division):
            # The dividend is never negative, and saying so saves the correction for its sign.
            term = f"{'modulo' if atom.remainder else 'quotient'}({index(atom.base, names)}, {atom.divisor})"
        else:
            term = (names or {}).get(atom, atom.text)
        text += f" {'-' if coefficient < 0 else '+'} {term}" + (
            f" * {abs(coefficient)}" if abs(coefficient) > 1 else ""
        )
    if expr.offset or not text:
        text += f" {'-' if expr.offset < 0 else '+'} {abs(expr.offset)}"
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


def all_hold(guard: Iterable[Expr], names: Mapping[Atom, str] | None = None) -> str:
    """The condition that no expression is negative, or nothing if none can be."""
    return " && ".join(dict.fromkeys(f"{index(expr, names)} >= 0" for expr in guard if expr.low < 0))
