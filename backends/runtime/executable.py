"""A compiled module that can be called on NumPy arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hlo.backends.interface import ModuleBackend, Runner, backend_named, kernel_backend, platform_of
from hlo.backends.runtime.program import Program
from hlo.dtypes import TOKEN
from hlo.errors import ArgumentError, LimitError, OutOfMemoryError
from hlo.evaluate import Array
from hlo.ir import Alias, Module
from hlo.passes.options import Options
from hlo.shape import Shape
from hlo.text.parser import parse
from hlo.verifier import verify_boundary

MEMORY_LIMIT_VARIABLE = "HLO_MAX_RUN_BYTES"


class Signature(NamedTuple):
    """The arrays that go in and come out, with nested tuples flattened depth first."""

    parameters: tuple[Shape, ...]
    results: tuple[Shape, ...]

    @staticmethod
    def of(module: Module) -> Signature:
        parameters = (leaf for parameter in module.entry.parameters for _, leaf in parameter.shape.leaves())
        return Signature(tuple(parameters), tuple(leaf for _, leaf in module.result_shape.leaves()))


class Source(NamedTuple):
    """What an executable was compiled from."""

    text: str
    aliases: tuple[Alias, ...]  # they replace the text's own, if there are any

    def module(self) -> Module:
        module = parse(self.text)
        if self.aliases:
            module.aliases = self.aliases
            verify_boundary(module)
        return module


class Executable:
    """Call it with one array for each array among the entry's parameters; it returns a flat list of arrays.

    Arrays are in logical order on both sides, whatever layouts the module states, and arguments are never changed.
    Nothing is loaded until the first call. `module` may be given as text or a function, which is used only if needed.
    """

    def __init__(
        self,
        module: Module | str | Callable[[], Module],
        signature: Signature,
        backend: str,
        options: Options,
        program: Program | None = None,
    ) -> None:
        self._module = module
        self.signature = signature
        self.backend = backend
        self.options = options
        self.program = program
        self.source: Source | None = None

    @property
    def module(self) -> Module:
        """The optimised module."""
        if isinstance(self._module, str):
            self._module = parse(self._module)
        elif callable(self._module):
            self._module = self._module()
        return self._module

    @property
    def text(self) -> str:
        """The optimised module as HLO text."""
        return self._module if isinstance(self._module, str) else str(self.module)

    def build(self) -> None:
        """Put the machine code of its kernels in the disk cache now."""
        if self.program:
            kernel_backend(self.backend).build(self.program, self.options.target, True)

    def __call__(self, *arguments: Any) -> list[Array]:
        arrays = list(_flatten(arguments))
        shapes = self.signature.parameters
        if len(arrays) != len(shapes):
            expected = f" ({', '.join(map(_describe, shapes))})" if 0 < len(shapes) <= 8 else ""
            raise ArgumentError(f"the module takes {len(shapes)} arrays{expected}, but got {len(arrays)}")
        checked = [_check_argument(number, *pair) for number, pair in enumerate(zip(arrays, shapes))]
        try:
            return self._runner(checked)
        except MemoryError as error:
            raise OutOfMemoryError(f"the host ran out of memory while running the module: {error}") from None

    def __repr__(self) -> str:
        parameters, results = (", ".join(map(_describe, shapes)) for shapes in self.signature)
        return f"<executable for {self.backend}: ({parameters}) -> ({results})>"

    @cached_property
    def _runner(self) -> Runner:
        needed, limit = self._host_bytes(), host_memory_limit()
        if needed > limit:
            raise LimitError(
                f"running the module needs at least {needed:,} bytes of host memory, and the limit is {limit:,} "
                f"(this machine's memory, unless {MEMORY_LIMIT_VARIABLE} is set)"
            )
        backend = backend_named(self.backend)
        if isinstance(backend, ModuleBackend):
            return backend.load(self.module)
        assert self.program is not None
        run = backend.load(self.program)

        def run_in_layouts(arrays: Sequence[Array]) -> list[Array]:
            results = run([to_physical(*pair) for pair in zip(arrays, self.signature.parameters)])
            return [from_physical(*pair) for pair in zip(results, self.signature.results, strict=True)]

        return run_in_layouts

    def _host_bytes(self) -> int:
        """A lower bound. The GPU's own allocator refuses what does not fit on the device."""
        results = sum(shape.nbytes for shape in self.signature.results)
        backend = backend_named(self.backend)
        if isinstance(backend, ModuleBackend) and backend.holds_values_on_host:
            instructions = (i for computation in self.module.computations() for i in computation.instructions)
            return max(results, *(i.shape.nbytes for i in instructions if not i.shape.is_tuple), 0)
        if self.program is None or platform_of(self.backend) == "cuda":
            return results
        return results + self.program.arena_bytes


def host_memory_limit() -> int:
    """The most host memory, in bytes, that one run may ask for."""
    setting = os.environ.get(MEMORY_LIMIT_VARIABLE)
    if not setting:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not setting.isdecimal():
        raise ArgumentError(f"{MEMORY_LIMIT_VARIABLE} must be a whole number of bytes, not {setting!r}")
    return int(setting)


def to_physical(array: Array, shape: Shape) -> Array:
    """The elements as one flat array, in the order in which the shape's layout stores them.

    Those of four bits are packed, in row-major order whatever the layout.
    """
    if shape.dtype.bits == 4:
        codes = np.pad(np.ravel(array).view(np.uint8) & 15, (0, shape.size % 2))
        return np.asarray(codes[::2] | codes[1::2] << 4)
    return np.ascontiguousarray(array.transpose(shape.layout[::-1])).reshape(-1)


def from_physical(memory: Array, shape: Shape) -> Array:
    """The array that some bytes hold under the shape's layout."""
    if not shape.nbytes:
        return np.zeros(shape.dims, shape.dtype.numpy)
    if shape.dtype.bits == 4:
        pairs: Array = memory.reshape(-1).view(np.uint8)[:, None] >> np.array([0, 4], np.uint8) & 15
        return pairs.reshape(-1)[: shape.size].view(shape.dtype.numpy).reshape(shape.dims)
    major_first = shape.layout[::-1]
    stored = memory.reshape(-1).view(shape.dtype.numpy).reshape([shape.dims[dim] for dim in major_first])
    return stored.transpose([major_first.index(dim) for dim in range(shape.rank)])


def _flatten(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _flatten(argument)
        else:
            yield argument


def _check_argument(number: int, argument: Any, shape: Shape) -> Array:
    if shape.dtype is TOKEN:
        return np.zeros((), TOKEN.numpy)
    try:
        array = np.asarray(argument)
        if not hasattr(argument, "dtype") and _holds_python_values(shape, array):
            array = np.asarray(argument, shape.dtype.numpy)
    except (ValueError, TypeError, OverflowError) as error:
        raise ArgumentError(f"argument {number} must be {_describe(shape)}: {error}") from None
    if array.dtype != shape.dtype.numpy or array.shape != shape.dims:
        raise ArgumentError(
            f"argument {number} must be {_describe(shape)} ({shape.dtype.numpy} in NumPy), "
            f"but it is {array.dtype}{list(array.shape)}"
        )
    return array


def _holds_python_values(shape: Shape, array: Array) -> bool:
    """Python's numbers have no width, so they take the parameter's type unless that would drop a part of them."""
    kinds = {"pred": "b", "signed": "biu", "unsigned": "biu", "float": "biuf", "complex": "biufc"}
    return array.dtype.kind in kinds.get(shape.dtype.kind, "")


def _describe(shape: Shape) -> str:
    return f"{shape.dtype}[{','.join(map(str, shape.dims))}]"
