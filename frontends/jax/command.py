"""`python -m hlo`: runs a program as `python` would, with its `jax.jit` functions compiled by us."""

import argparse
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import get_args

import hlo
from hlo.backends.interface import backend_names
from hlo.passes.options import Mode, Numerics


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m hlo",
        usage="%(prog)s [options] (script.py | -m module) [arguments]",
        description="Run an unedited program, with its jax.jit functions compiled by hlo-jit.",
        allow_abbrev=False,
    )
    flag = parser.add_argument
    flag("--compare", action="store_true", help="run under jax.jit, and report each function's agreement and times")
    flag("--summary", action="store_true", help="at the end, list what was compiled, what was left and the time spent")
    flag("--no-fallback", dest="fallback", action="store_false", help="fail where a function cannot be compiled")
    flag("--backend", choices=backend_names(), default="auto")
    flag("--mode", choices=get_args(Mode), default="default")
    flag("--numerics", choices=get_args(Numerics), default="default")
    flag("--fullgraph", action="store_true", help="compile only functions that have no hosted op")
    flag("--debug-nans", action="store_true", help="make a NaN in a result an error that says where it arose")
    flag("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with the arguments that follow")
    flag("script", nargs=argparse.REMAINDER, help="the program, and its arguments")
    return parser


def main(arguments: Sequence[str]) -> None:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    module, script = options.pop("module"), options.pop("script")
    command = [*(module or ()), *script]  # argparse gives the script whatever follows a `--`
    if not command:
        parser.error("name a script, or a module after -m")
    if module is None and not os.path.exists(command[0]):
        parser.error(f"cannot open {command[0]!r}: there is no such file")
    _after_import("jax", lambda: hlo.install(**options))
    sys.argv = command
    if module is not None:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
    runpy.run_path(command[0], run_name="__main__")


def _after_import(name: str, action: Callable[[], object]) -> None:
    """JAX reads its environment variables as it is imported, and many programs set them first. So we wait for that."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


class _ImportWatcher(MetaPathFinder, Loader):
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name = name
        self._action = action
        self._loader: Loader | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader and module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path.remove(self)
        self._action()
