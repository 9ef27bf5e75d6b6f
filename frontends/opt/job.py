"""One module, and the flags that say how to compile it."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from hlo.backends.compile import compile_in_place, options_for, resolve_backend
from hlo.backends.runtime.executable import Executable
from hlo.backends.support import require_supported
from hlo.errors import ArgumentError, InternalError, VerifyError
from hlo.ir import Module
from hlo.passes import pipeline
from hlo.passes.fuel import Fuel
from hlo.passes.manager import Observer
from hlo.passes.options import Options
from hlo.text.printer import print_module
from hlo.verifier import verify

Stage = Callable[[Module, Options, Observer], object]
Watcher = Callable[[Module, str, float, bool], None]  # an observer that is also shown the module

_BACKENDS = {"gpu": "triton", "cpu": "cpu"}


class Job:
    """Nothing here changes `module`. Where `--passes` is given, it takes the place of the optimisations."""

    def __init__(self, module: Module, flags: argparse.Namespace) -> None:
        self.module = module
        self.flags = flags
        self._seconds: dict[str, float] = {}
        self._runs: Counter[str] = Counter()

    def backend(self, platform: str | None = None) -> str:
        """The back end of the platform that is asked for, which must be `platform` if only that one will do."""
        if platform and self.flags.platform not in (None, platform):
            raise ArgumentError(f"--stage={self.flags.stage} needs --platform={platform}")
        return _BACKENDS[platform or self.flags.platform or "gpu"]

    def runs_on(self) -> str:
        return resolve_backend(self.flags.backend or (self.backend() if self.flags.platform else "auto"))

    def options(self, fuel: Fuel | None = None) -> Options:
        options = Options(numerics=self.flags.numerics, mode=self.flags.mode, fuel=fuel)
        return replace(options, target=self.flags.target) if self.flags.target else options

    def passes_flag(self) -> list[str]:
        """For a command that is to compile as this one does."""
        passes, target = self.flags.passes, self.flags.target
        named = [] if passes is None else [f"--passes={','.join(passes)}"]
        return [*named, f"--target=sm_{target.architecture}"] if target else named

    def print(self, module: Module) -> str:
        return print_module(module, metadata=not self.flags.no_metadata)

    def transform(self, stage: Stage = pipeline.optimize) -> Module:
        """The module after a part of the pipeline."""
        module = self.module.clone()
        options = options_for("cpu" if self.flags.platform == "cpu" else "interpreter", self.options())
        observer = self._observer(module, None)
        if self.flags.passes is None:
            require_supported(module, "interpreter")  # which takes all that the passes do
            stage(module, options, observer)
        else:
            pipeline.run_passes(module, self.flags.passes, options, observer)
        return module

    def compile(self, backend: str, fuel: Fuel | None = None, watcher: Watcher | None = None) -> Executable:
        module, options = self.module.clone(), options_for(backend, self.options(fuel))
        observer = self._observer(module, watcher)
        if self.flags.passes is not None:
            pipeline.run_passes(module, self.flags.passes, options, observer)
        return compile_in_place(module, backend, options, self.flags.passes is None, observer)

    def _observer(self, module: Module, watcher: Watcher | None) -> Observer:
        def after_pass(name: str, seconds: float, changed: bool) -> None:
            self._seconds[name] = self._seconds.get(name, 0.0) + seconds
            self._runs[name] += 1
            if self.flags.print_after_all:
                text = f"\n{self.print(module)}" if changed else ": no change"
                print(f"// after {name}{text}", file=sys.stderr)
            if changed:
                _verify_result(module)
            if watcher:
                watcher(module, name, seconds, changed)

        return after_pass

    def timings(self) -> str:
        total = sum(self._seconds.values())
        rows = [
            f"{seconds * 1e3:10.2f} {seconds / total:6.1%} {self._runs[name]:5}  {name}"
            for name, seconds in sorted(self._seconds.items(), key=lambda item: -item[1])
        ]
        return "\n".join([f"{'ms':>10} {'share':>6} {'runs':>5}  pass", *rows, f"{total * 1e3:10.2f} {'':12}  total"])


def _verify_result(module: Module) -> None:
    try:
        verify(module)
    except VerifyError as error:
        raise InternalError(f"it left an invalid module: {error}") from None
