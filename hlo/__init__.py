"""A whole-program compiler for JAX and PyTorch.

The names in `__all__` are public; every submodule but `testing` is internal. They load on first use, so that work on
HLO text imports no framework, and users of one framework never import another.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hlo.errors import HloError
    from hlo.frontends.dispatch import explain, load
    from hlo.frontends.jax.buckets import pad_to_buckets
    from hlo.frontends.jax.jit import hlo_jit
    from hlo.frontends.jax.switch import install, uninstall
    from hlo.frontends.modules import compile
    from hlo.frontends.tensorflow import from_tensorflow
    from hlo.ir import Module
    from hlo.text.parser import parse

__all__ = [
    "HloError",
    "Module",
    "compile",
    "explain",
    "from_tensorflow",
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
    "explain": "hlo.frontends.dispatch",
    "from_tensorflow": "hlo.frontends.tensorflow",
    "hlo_jit": "hlo.frontends.jax.jit",
    "install": "hlo.frontends.jax.switch",
    "load": "hlo.frontends.dispatch",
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
