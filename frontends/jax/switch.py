"""`hlo.install`: every `jax.jit` of the process is compiled by us.

It acts where JAX lowers a function, and replaces no public name. So it reaches functions that were decorated earlier,
and the wrappers of libraries, and they all keep `jax.jit`'s own behaviour.
"""

from __future__ import annotations

import atexit
import sys
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any, NamedTuple

import jax

from hlo.errors import ArgumentError, HloError, UnsupportedError
from hlo.frontends.jax import private_hooks
from hlo.frontends.jax.primitive import Survey, bind_call, is_only_calls
from hlo.frontends.jax.recompiles import depth_of_caller
from hlo.frontends.report.tables import Table
from hlo.frontends.report.units import plural, seconds_text
from hlo.frontends.settings import Settings
from hlo.passes.options import Mode, Numerics


class FallbackWarning(UserWarning):
    """A function could not be compiled, and runs under `jax.jit`."""


@dataclass(frozen=True)
class _Request:
    """What decides how a function is lowered."""

    settings: Settings
    fallback: bool
    compare: bool


class _Record(NamedTuple):
    """One lowering of one function."""

    name: str
    place: str
    seconds: float
    hosted: tuple[str, ...] = ()
    refusal: str | None = None


# This is part of the key of JAX's caches, so a function has one executable with the switch and one without.
_request: Any = jax.make_user_context(None)
_installations: list[Installation] = []  # the last one holds


class Installation:
    """What `install` returns. As a context manager, it ends on leaving the block."""

    def __init__(self, request: _Request, prints_summary: bool) -> None:
        self._request = request
        self._prints_summary = prints_summary
        self._records: list[_Record] = []
        self._comparisons: list[Sequence[str]] = []
        self._compared: weakref.WeakSet[Any] = weakref.WeakSet()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *error: object) -> None:
        self._end()

    def summary(self) -> str:
        """What was compiled, what was left to `jax.jit`, and the time spent. Under `compare`, the comparisons."""
        if self._request.compare:
            title = f"hlo-jit compared {plural(len(self._comparisons), 'function')} with jax.jit"
            columns = ("function", "jax.jit", "hlo-jit", "speed-up", "results", "defined at")
            return Table(title, columns, self._comparisons).text()
        left = sum(record.refusal is not None for record in self._records)
        seconds = seconds_text(sum(record.seconds for record in self._records))
        title = f"hlo-jit compiled {plural(len(self._records) - left, 'function')} and left {left}, in {seconds}"
        rows = [(record.name, seconds_text(record.seconds), _outcome(record), record.place) for record in self._records]
        return Table(title, ("function", "time", "outcome", "defined at"), rows).text()

    def _end(self) -> None:
        if self not in _installations:
            return
        _installations.remove(self)
        _request.set_global(_installations[-1]._request if _installations else None)
        if self._prints_summary:
            print(self.summary(), file=sys.stderr)

    def _lower(self, jaxpr: Any, name: str, lower: private_hooks.Lower) -> Any:
        survey, place, start = Survey(dry=False), private_hooks.definition_of(jaxpr), time.perf_counter()
        call = partial(bind_call, name=name, settings=self._request.settings, survey=survey)
        try:
            lowered = lower(private_hooks.retrace(jaxpr, call))
        except Exception as error:
            seconds = time.perf_counter() - start
            lowered = lower(jaxpr)  # if this fails too, the fault is the program's, and JAX's error says it best
            self._fall_back(_Record(name, place, seconds, refusal=_reason(error)), error)
        else:
            hosted = tuple(dict.fromkeys(op.name for op in survey.hosted))
            self._records.append(_Record(name, place, time.perf_counter() - start, hosted))
        finally:
            survey.parts.clear()  # JAX's caches keep the survey for as long as the function lives
            survey.executables.clear()
        return lowered

    def _fall_back(self, record: _Record, error: Exception) -> None:
        subject = record.name + (f" ({record.place})" if record.place else "")
        if not self._request.fallback:
            raise UnsupportedError(f"hlo-jit cannot compile {subject}: {record.refusal}") from error
        if not any(old.refusal and (old.name, old.place) == (record.name, record.place) for old in self._records):
            message = f"{subject} runs under jax.jit, as hlo-jit cannot compile it: {record.refusal}"
            warnings.warn(message, FallbackWarning, stacklevel=depth_of_caller())
        self._records.append(record)

    def _compare(self, jaxpr: Any, name: str, options: dict[str, Any], arrays: Sequence[Any]) -> None:
        # `python -m hlo` installs as JAX is imported, which may be by the half-loaded module of `hlo_jit`.
        from hlo.frontends.jax.compare import compare_call

        if jaxpr not in self._compared:
            self._compared.add(jaxpr)
            with suspended():
                cells = compare_call(jaxpr, self._request.settings, options, arrays)
            self._comparisons.append((name, *cells, private_hooks.definition_of(jaxpr)))


def install(
    *,
    backend: str = "auto",
    mode: Mode = "default",
    numerics: Numerics = "default",
    fullgraph: bool = False,
    debug_nans: bool = False,
    fallback: bool = True,
    summary: bool = False,
    compare: bool = False,
    **unknown: None,
) -> Installation:
    """Compile every `jax.jit` function from now on, in all threads, until `uninstall` or the end of a `with` block.

    The first five options are `hlo_jit`'s. A function that cannot be compiled runs under `jax.jit` with a warning,
    or with `fallback=False` is an error. `summary=True` prints what was compiled, at the end. `compare=True` leaves
    the program to `jax.jit`, also runs each function's first call both ways, and prints how they compare.
    """
    for name in unknown:
        known = ", ".join([*(field.name for field in fields(Settings)), "fallback", "summary", "compare"])
        raise ArgumentError(f"hlo.install has no option {name!r}. Its options are {known}")
    settings = Settings(backend=backend, mode=mode, numerics=numerics, fullgraph=fullgraph, debug_nans=debug_nans)
    installation = Installation(_Request(settings, fallback, compare), summary or compare)
    _intercept()
    _installations.append(installation)
    _request.set_global(installation._request)
    return installation


def uninstall() -> None:
    """Leave every function to `jax.jit` again. Without `install` it does nothing."""
    for installation in _installations[::-1]:
        installation._end()


def suspended() -> AbstractContextManager[None]:
    """Within it, `jax.jit` is JAX's own in this thread."""
    context: AbstractContextManager[None] = _request(None)
    return context


@cache
def _intercept() -> None:
    private_hooks.intercept_lowering(_on_lowering)
    private_hooks.intercept_first_calls(_on_first_call)
    atexit.register(uninstall)


def _installation_for(jaxpr: Any) -> Installation | None:
    """A function under `hlo_jit` keeps its own options, and never falls back."""
    if _request.value is None or not _installations or is_only_calls(jaxpr) or private_hooks.is_jax_own(jaxpr):
        return None
    return _installations[-1]


def _on_lowering(jaxpr: Any, name: str, lower: private_hooks.Lower) -> Any:
    installation = _installation_for(jaxpr)
    if installation is None or installation._request.compare:
        return lower(jaxpr)
    return installation._lower(jaxpr, name, lower)


def _on_first_call(jaxpr: Any, name: str, options: dict[str, Any], arrays: Sequence[Any]) -> None:
    if _request.value is not None and _request.value.compare and (installation := _installation_for(jaxpr)):
        installation._compare(jaxpr, name, options, arrays)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, HloError) else f"{type(error).__name__}: {error}"


def _outcome(record: _Record) -> str:
    if record.refusal:
        return f"left to jax.jit: {' '.join(record.refusal.split()):.200}"
    return f"compiled, around {', '.join(record.hosted)}" if record.hosted else "compiled"
