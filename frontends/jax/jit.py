"""`hlo_jit`: a `jax.jit` around one call of our primitive. JAX dispatches and allocates, and we compute."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack, overload

import jax

from hlo.errors import ArgumentError
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax.failures import explain_failure
from hlo.frontends.jax.mutations import watching_arguments
from hlo.frontends.jax.primitive import Survey, bind_call
from hlo.frontends.jax.recompiles import History
from hlo.frontends.jax.stages import Lowered, Traced
from hlo.frontends.settings import Settings
from hlo.passes.options import Mode, Numerics

Result = TypeVar("Result")

jax_jit = jax.jit  # bound now, so that a program may set `jax.jit = hlo_jit`


class _JaxOptions(TypedDict, total=False):
    in_shardings: Any
    out_shardings: Any
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None
    keep_unused: bool
    inline: bool
    device: Any
    compiler_options: dict[str, Any] | None


class JitOptions(_JaxOptions, total=False):
    backend: str
    mode: Mode
    numerics: Numerics
    fullgraph: bool
    debug_nans: bool


class CacheInfo(NamedTuple):
    hits: int  # calls that needed no new trace
    misses: int  # signatures traced


@overload
def hlo_jit(fn: Callable[..., Result], /, **options: Unpack[JitOptions]) -> Jitted[Result]: ...
@overload
def hlo_jit(**options: Unpack[JitOptions]) -> Callable[[Callable[..., Result]], Jitted[Result]]: ...
def hlo_jit(*positional: Any, **options: Any) -> Any:
    """Compile a pure JAX function into our own kernels. Use it as `jax.jit`, with or without options.

    It takes every option of `jax.jit`, with the same meaning but for `backend`.
    `backend` is "auto", "triton", "cpu", "triton-interpreter", "interpreter" or "xla".
    `mode` is "default", "fast-compile" or "max-autotune". `numerics` is "default" or "strict".
    `fullgraph=True` refuses ops that would be left to JAX's runtime.
    `debug_nans=True` makes a call that returns a NaN raise an error that says where the NaN arose.
    """
    for name in options:
        if name not in JitOptions.__annotations__:
            known = ", ".join(JitOptions.__annotations__)
            raise ArgumentError(f"hlo_jit has no option {name!r}. Its options are {known}")
    of_jax = {name: value for name, value in options.items() if name in _JaxOptions.__annotations__}
    settings = Settings(**{name: value for name, value in options.items() if name not in of_jax})
    if len(positional) > 1:
        raise ArgumentError("hlo_jit takes one function; pass its options by keyword")
    if not positional:
        return lambda fn: Jitted(fn, settings, of_jax)
    return Jitted(positional[0], settings, of_jax)


class Jitted(Generic[Result]):
    """A function under `hlo_jit`."""

    def __init__(self, fn: Callable[..., Result], settings: Settings, jax_options: dict[str, Any]) -> None:
        watched = watching_arguments(fn, _name_of(fn)) if callable(fn) else fn  # JAX's error says what else it takes
        self._traceable: Any = jax_jit(watched, **jax_options)
        functools.update_wrapper(self, fn, updated=())
        self.__name__ = _name_of(fn)
        self._fn = fn
        self._settings = settings
        self._jax_options = jax_options
        self._history = History(self.__name__, fn)
        self._calls = 0
        self._dispatch = self._around_call(self._history, None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Result:
        self._calls += 1
        traces = self._history.count
        try:
            result: Result = self._dispatch(*args, **kwargs)
            # Errors of the run arrive only when it is waited for. A program that is too large fails the first time.
            if traces != self._history.count or self._settings.debug_nans:
                jax.block_until_ready([x for x in jax.tree.leaves(result) if not isinstance(x, jax.core.Tracer)])
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            clearer = explain_failure(error, lambda: self.lower(*args, **kwargs).survey().parts)
            if clearer is None:
                raise
            raise clearer from None
        return result

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """`trace(*args, **kwargs).lower()`."""
        lowered: Lowered = self.trace(*args, **kwargs).lower()
        return lowered

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        """Trace for these arguments, which may be `jax.ShapeDtypeStruct`s, without compiling yet."""

        def leaves() -> list[jax.Array]:
            static = {name: value for name, value in self._jax_options.items() if name.startswith("static")}
            pick = functools.wraps(self._fn, updated=())(lambda *args, **kwargs: _dynamic(args, kwargs))
            return list(jax_jit(pick, **static)(*args, **kwargs))

        traced = self._traceable.trace(*args, **kwargs)
        return Traced(
            traced,
            lambda survey: self._around_call(None, survey).trace(*args, **kwargs),
            leaves,
            self._settings.backend,
        )

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and types of the result, without compiling."""
        return self._traceable.eval_shape(*args, **kwargs)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(max(self._calls - self._history.count, 0), self._history.count)

    def clear_cache(self) -> None:
        """Forget every trace and executable of this function. The cache on disk stays."""
        self._traceable.clear_cache()
        self._dispatch.clear_cache()
        self._history.count = self._calls = 0

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._fn, self._settings, self._jax_options)

    def __repr__(self) -> str:
        return f"<hlo_jit of {self._fn!r}>"

    def _around_call(self, history: History | None, survey: Survey | None) -> Any:
        # The closure must not hold `self`: a cycle would keep device memory until the collector runs.
        fn, traceable = self._fn, self._traceable
        params: dict[str, Any] = {"name": self.__name__, "settings": self._settings, "survey": survey}

        @functools.wraps(fn, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if not jax_private.is_staging():
                return fn(*args, **kwargs)
            traced = traceable.trace(*args, **kwargs)
            if history:
                history.record(args, kwargs)
            jaxpr, closed_over = jax_private.open_trace(traced)
            results = bind_call(jaxpr, *closed_over, *_dynamic(args, kwargs), **params)
            return traced.out_tree.unflatten(results)

        call.__name__ = self.__name__
        return jax_jit(call, **self._jax_options)


def with_options(fn: Callable[..., Result], options: JitOptions) -> Jitted[Result]:
    """`hlo_jit(fn, **options)`; but if `fn` is already under `hlo_jit`, the options are laid over its own."""
    if isinstance(fn, Jitted):
        merged: dict[str, Any] = {**fn._jax_options, **vars(fn._settings), **options}
        return hlo_jit(fn._fn, **merged)
    return hlo_jit(fn, **options)


def _dynamic(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The leaves of the arguments that are not static, as a function under `jax.jit` is given them."""
    return [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.core.Tracer)]


def _name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))
