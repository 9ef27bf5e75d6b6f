"""Results that a compilation leaves for the next one of the same function, which after an edit needs most again."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from hlo.attributes import Literal
from hlo.ir import Computation
from hlo.passes.simplify.structure import computation_key
from hlo.shape import Shape

T = TypeVar("T")


class Memo:
    """Its values must survive JSON. Whoever stores it keeps one for each back end, set of options and release."""

    def __init__(self, earlier: Mapping[str, Any]) -> None:
        self._earlier = earlier
        self.used: dict[str, Any] = {}

    def recall(self, key: Hashable, work_out: Callable[[], T]) -> T:
        """`key` must hold all that decides the value."""
        name = fingerprint(key)
        value: T = self._earlier[name] if name in self._earlier else work_out()
        self.used[name] = value
        return value


def fingerprint(key: Hashable) -> str:
    """For a key of `structure`, or a tuple of those and of numbers and strings. It is the same in every process."""
    return hashlib.sha256(_text(key).encode(errors="backslashreplace")).hexdigest()


def _text(key: Any) -> str:
    if type(key) is tuple:
        return f"({','.join(map(_text, key))})"
    if isinstance(key, Shape):
        return _shape_text(key)
    if isinstance(key, frozenset):
        return f"{{{','.join(sorted(map(_text, key)))}}}"
    if isinstance(key, Literal):
        return f"{key.value.dtype}{key.value.shape}{hashlib.sha256(key.value.tobytes()).hexdigest()}"
    return _text(computation_key(key)) if isinstance(key, Computation) else repr(key)


_shape_text = lru_cache(4096)(repr)
