"""A whole-program compiler for JAX. The names in `__all__` are public; every submodule but `testing` is internal.

Names load on first use, so that work on HLO text imports neither JAX nor Triton.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hlo.errors import HloError
    from hlo.frontends.jax.buckets import pad_to_buckets
    from hlo.frontends.jax.explain import explain
    from hlo.frontends.jax.jit import hlo_jit
    from hlo.frontends.jax.saved import load
    from hlo.frontends.jax.switch import install, uninstall
    from hlo.frontends.modules import compile
    from hlo.ir import Module
    from hlo.text.parser import parse

__all__ = [
    "HloError",
    "Module",
    "compile",
    "explain",
    "hlo_jit",
    "install",
    "load",
    "pad_to_buckets",
    "parse",
    "uninstall",
]

_HOMES = {
    "HloError": "hlo.errors",
    "Module": "hlo.ir",
    "compile": "hlo.frontends.modules",
    "explain": "hlo.frontends.jax.explain",
    "hlo_jit": "hlo.frontends.jax.jit",
    "install": "hlo.frontends.jax.switch",
    "load": "hlo.frontends.jax.saved",
    "pad_to_buckets": "hlo.frontends.jax.buckets",
    "parse": "hlo.text.parser",
    "uninstall": "hlo.frontends.jax.switch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hlo' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
