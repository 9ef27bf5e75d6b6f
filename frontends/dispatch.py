"""The public functions that serve both JAX and PyTorch. Each imports only the framework that its arguments are from."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hlo.backends.runtime import cache, serialize
from hlo.errors import ArgumentError

if TYPE_CHECKING:
    from hlo.frontends.report import Report


def explain(
    fn: Callable[..., Any], *, profile: bool = False, target: str | None = None, **options: Any
) -> Callable[..., Report]:
    """A function that takes `fn`'s arguments, and reports on the compiled program.

    `fn` is a JAX function, whose options are `hlo_jit`'s, or a PyTorch module or function.
    `profile=True` also runs the kernels and times them.
    `target`, such as "sm_80", compiles for that GPU, which need not be in this machine.
    """
    options |= {"profile": profile, "target": target}
    torch = sys.modules.get("torch")
    if torch and isinstance(fn, torch.nn.Module):
        return _for_torch(fn, options)
    from hlo.frontends.jax.explain import explain as for_jax

    report = for_jax(fn, **options)
    if torch is None:
        return report

    def for_either(*args: Any, **kwargs: Any) -> Report:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        is_torch = any(isinstance(leaf, torch.Tensor | torch.nn.Module) for leaf in leaves)
        return (_for_torch(fn, options) if is_torch else report)(*args, **kwargs)

    return for_either


def _for_torch(fn: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Report]:
    from hlo.frontends.torch.explain import explain

    return explain(fn, **options)


def load(path: str | os.PathLike[str], backend: str | None = None) -> Callable[..., Any]:
    """The function in a file that `save` wrote. The file holds machine code, so load only one that you trust.

    It is compiled again from its HLO only if it was made for another machine, release or `backend`.
    """
    try:
        data = Path(path).read_bytes()
        framework = cache.unpack(serialize.read_interface(data))[0].get("framework")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    if framework == "torch":
        from hlo.frontends.torch import exported

        return exported.load(data, backend)
    from hlo.frontends.jax import saved

    return saved.load(path, data, backend)
