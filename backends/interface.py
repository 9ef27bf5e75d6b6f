"""What a back end is, and which ones there are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Literal, NamedTuple

from hlo.backends.runtime.activity import compiling
from hlo.backends.runtime.program import FusionCode, Place, Program, While
from hlo.errors import ArgumentError
from hlo.evaluate import Array
from hlo.ir import Instruction, Module
from hlo.passes.options import Options
from hlo.passes.target import CostModel, Target

if TYPE_CHECKING:
    from hlo.backends.runtime.launcher import LoadedProgram

Runner = Callable[[Sequence[Array]], list[Array]]  # from the flat arguments to the flat results
Codes = dict[Instruction, FusionCode]
CacheEntry = tuple[str, str]  # a kind and a name in the disk cache


class Revision(NamedTuple):
    """What measuring showed."""

    forms: Mapping[Instruction, Module]  # the fusions that are faster in pieces, each with those pieces
    codes: Codes  # of the pieces, and of fusions for which better code was found


def _nothing_to_build(program: Program, target: Target, now: bool) -> list[CacheEntry]:
    return []


@dataclass(frozen=True, kw_only=True)
class _Backend:
    name: str
    target: Callable[[], Target]  # the machine to compile for, unless one of the same class was chosen
    cost: CostModel


@dataclass(frozen=True, kw_only=True)
class ModuleBackend(_Backend):
    """Runs HLO as it is, with no code generated."""

    load: Callable[[Module], Runner]
    last_stage: str  # of the pipeline, after which it takes the module
    runs_any_op: bool = False  # even those that we cannot evaluate
    holds_values_on_host: bool = False


@dataclass(frozen=True, kw_only=True)
class KernelBackend(_Backend):
    """Generates kernels, and shares fusion, layouts and buffer assignment with the others that do."""

    # Starts whatever can be made ready while the passes run.
    prepare: Callable[[], None] = lambda: None
    # The code of each distinct fusion, given how many times each runs.
    generate: Callable[[Mapping[Instruction, int], Options], Codes]
    # Once those have been timed, what should change.
    revise: Callable[[Mapping[Instruction, int], Options], Revision] = lambda uses, options: Revision({}, {})
    # Where the disk cache keeps the program's machine code. The flag asks for that to be built now.
    build: Callable[[Program, Target, bool], Iterable[CacheEntry]] = _nothing_to_build
    # Its arrays are flat, with their elements in the order of their layouts.
    load: Callable[[Program], Runner]
    # For one that the native launcher runs: the platform, and how to hand it a program for a device.
    platform: Literal["cpu", "cuda"] | None = None
    load_native: Callable[[Program, int], LoadedProgram] | None = None
    # What decides its code, besides the compiler's source and the options.
    toolchain: Callable[[], str] = str
    # A faster form of a loop of kernels, if there is one. It is given a byte of the arena to use.
    rewrite_loop: Callable[[While, Place], While | None] = lambda loop, spare: None


Backend = ModuleBackend | KernelBackend

# Each of these modules registers its back ends. It is imported on first use, as it may bring in JAX or Triton.
_BUILT_IN = {
    "triton": "hlo.backends.triton.backend",
    "triton-interpreter": "hlo.backends.triton.backend",
    "cpu": "hlo.backends.cpu.backend",
    "interpreter": "hlo.backends.reference.interpreter",
    "xla": "hlo.backends.reference.xla",
}
BACKENDS: dict[str, Backend] = {}


def register(backend: Backend) -> None:
    BACKENDS[backend.name] = backend


def backend_names() -> tuple[str, ...]:
    """What a user may ask for."""
    return tuple(dict.fromkeys(("auto", *_BUILT_IN, *BACKENDS)))


def backend_named(name: str) -> Backend:
    if name not in BACKENDS and name in _BUILT_IN:
        import_module(_BUILT_IN[name])
    if name not in BACKENDS:
        raise ArgumentError(f"there is no back end {name!r}; the back ends are {', '.join(backend_names())}")
    return BACKENDS[name]


def kernel_backend(name: str) -> KernelBackend:
    found = backend_named(name)
    if not isinstance(found, KernelBackend):
        raise ArgumentError(f"the {name} back end generates no kernels")
    return found


def load_native(backend: str, program: Program, device: int = 0) -> LoadedProgram:
    """Build the program's kernels, and hand it to the native launcher."""
    found = kernel_backend(backend)
    if found.load_native is None:
        raise ArgumentError(f"the {backend} back end has no native code")
    with compiling() as activity, activity.phase("loading"):
        return found.load_native(program, device)


def platform_of(backend: str) -> str | None:
    """The platform on which the native launcher runs this back end's programs, if it does."""
    found = backend_named(backend)
    return found.platform if isinstance(found, KernelBackend) else None
