"""The options of `hlo_jit` that reach the compiler."""

from dataclasses import dataclass
from typing import get_args

from hlo.backends.interface import backend_names
from hlo.errors import ArgumentError
from hlo.passes.options import Mode, Numerics, Options


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    mode: Mode = "default"
    numerics: Numerics = "default"
    fullgraph: bool = False
    debug_nans: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (("backend", backend_names()), ("mode", get_args(Mode)), ("numerics", get_args(Numerics))):
            if getattr(self, name) not in allowed:
                raise ArgumentError(f"{name} must be one of {', '.join(allowed)}; got {getattr(self, name)!r}")

    @property
    def options(self) -> Options:
        return Options(numerics=self.numerics, mode=self.mode)
