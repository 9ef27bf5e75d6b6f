"""A compiled program as plain data: kernels, the memory that they touch, and the order to run them in.

A code generator turns each fusion into a `FusionCode`, whose arguments are relative to that fusion. Buffer
assignment then places them, which gives a `Program`. The launcher and the Triton interpreter both run that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from hlo.passes.memory.place import Place as Place

_WHOLE_DEVICE = 1024  # stands for the grid of a library's kernels, where we have no estimate


class Ref(NamedTuple):
    """One array of a fusion: an operand, a leaf of the result, or scratch that lives only while it runs."""

    role: Literal["operand", "result", "scratch"]
    number: int  # for scratch, the offset in bytes


@dataclass(frozen=True)
class TensorMap:
    """An argument passed as a TMA descriptor. Sizes are in elements, major first; the last stride is 1."""

    offset: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    rounds: bool = False  # from f32 to the nearest TF32, on the way in


@dataclass(frozen=True)
class Argument:
    dtype: str  # HLO's name for the type in memory
    written: bool = False
    tensor_map: TensorMap | None = None
    early: bool = False  # it is read before the kernel waits for earlier ones


@dataclass(frozen=True)
class TritonCode:
    """A Python module whose `@triton.jit` function `name` takes one pointer or descriptor for each argument."""

    name: str
    source: str
    arguments: tuple[Argument, ...]
    grid: int  # the number of CTAs, in one dimension
    num_warps: int = 4
    num_stages: int = 1
    contract: bool = True  # whether a multiply and an add may become an FMA
    dependent_launch: bool = False  # it waits for earlier kernels by itself, so it may start before they end


@dataclass(frozen=True)
class CCode:
    """C that defines `void name(void *const *arguments, int64_t worker, int64_t *claimed)`.

    Several threads may call it at once. They share out the work through the counter `claimed`, which starts at zero.
    """

    name: str
    source: str
    arguments: tuple[Argument, ...]
    grid: int  # the most threads that may call it, each with its own `worker` below this


@dataclass(frozen=True)
class Matrix:
    """Figures are in elements. Rows are `leading` apart, or columns if it is `transposed`."""

    rows: int
    columns: int
    leading: int
    transposed: bool = False
    batch_stride: int = 0
    offset: int = 0


@dataclass(frozen=True)
class MatmulCode:
    """A call to cuBLASLt, which only tuning chooses.

    The arguments are left, right, a bias and an addend if it has them, the result and a workspace.
    """

    library: ClassVar[str] = "cublasLt"
    capturable: ClassVar[bool] = True
    name: str
    arguments: tuple[Argument, ...]
    matrices: tuple[Matrix, Matrix, Matrix]  # the result is not transposed
    batches: int
    tf32: bool
    workspace_bytes: int
    choice: int = 0  # which of the library's suggested algorithms
    has_bias: bool = False  # one value for each column
    has_addend: bool = False  # which lies like the result

    @property
    def grid(self) -> int:
        """An estimate, as the library picks its own grid."""
        result = self.matrices[2]
        return self.batches * -(-result.rows // 64) * -(-result.columns // 64)

    @property
    def source(self) -> str:
        return f"# cublasLtMatmul: {self.batches} of {self.matrices[0]} times {self.matrices[1]}\n"


@dataclass(frozen=True)
class ConvolutionCode:
    """A call to cuDNN, which only tuning chooses, in the terms of `hlo.convolutions`.

    The arguments are the image, the filters, the output and a workspace. It computes whichever of the three is written.
    """

    library: ClassVar[str] = "cudnn"
    capturable: ClassVar[bool] = True
    name: str
    arguments: tuple[Argument, ...]
    dims: tuple[tuple[int, ...], ...]  # of the three arrays. The second dimension, the channels, is minor in memory
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[int, ...]  # at both ends
    workspace_bytes: int
    choice: int = 0  # which of the library's suggested engines

    @property
    def grid(self) -> int:
        """An estimate, as the library picks its own grid."""
        return -(-math.prod(self.dims[2]) // 4096)

    @property
    def source(self) -> str:
        return f"# cuDNN convolution: image {self.dims[0]}, filters {self.dims[1]}, output {self.dims[2]}\n"


class Parameter(NamedTuple):
    """One parameter of a library's C function. `vendor.py` lists the kinds."""

    kind: str
    value: int = 0  # for an address, the number of the argument
    stride: int = 0  # the bytes by which an address advances from one repeat to the next


class Function(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]


@dataclass(frozen=True)
class FunctionCode:
    """A call to a function of cuSOLVER or cuBLAS. The last argument is a workspace."""

    grid: ClassVar[int] = _WHOLE_DEVICE
    library: str
    arguments: tuple[Argument, ...]
    function: Function
    query: Function | None  # for the size of the workspace
    size_unit: int  # the bytes in which that size is counted
    options: str  # the kind of cuSOLVER's object that it takes, if any
    repeats: int
    workspace_bytes: int
    capturable: bool

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def source(self) -> str:
        values = (str(x.value) if x.kind == "value" else x.kind for x in self.function.parameters)
        return f"# {self.repeats} of {self.name}({', '.join(values)})\n"


@dataclass(frozen=True)
class FftCode:
    """A call to cuFFT, which does not scale. The arguments are the input, the output and a workspace."""

    library: ClassVar[str] = "cufft"
    name: ClassVar[str] = "cufft"
    capturable: ClassVar[bool] = True
    grid: ClassVar[int] = _WHOLE_DEVICE
    arguments: tuple[Argument, ...]
    lengths: tuple[int, ...]
    batch: int
    transform: int  # a cufftType
    inverse: bool
    workspace_bytes: int

    @property
    def source(self) -> str:
        return f"# cuFFT: {self.batch} {'inverse ' * self.inverse}transforms of {self.lengths}\n"


# Each says which `library` it needs, its `workspace_bytes`, and whether it is `capturable` in a CUDA graph.
LibraryCode = MatmulCode | ConvolutionCode | FunctionCode | FftCode
Code = TritonCode | CCode | LibraryCode


@dataclass(frozen=True)
class Call:
    code: Code
    arguments: tuple[Ref, ...]


@dataclass(frozen=True)
class FusionCode:
    """The kernels of one fusion, in order. There are several where a reduction is split."""

    calls: tuple[Call, ...]
    scratch_bytes: int = 0


@dataclass(frozen=True)
class Launch:
    code: Code
    arguments: tuple[Place, ...]
    instruction: str  # the name of the fusion in the optimised module
    sizes: tuple[int, ...] = ()  # bytes that each argument spans; without them, nothing runs beside this launch


@dataclass(frozen=True)
class While:
    """Runs `condition`, then `body`, while the byte at `predicate` is set; or `body` alone `trip_count` times."""

    condition: tuple[Step, ...]
    predicate: Place
    body: tuple[Step, ...]
    trip_count: int | None = None


@dataclass(frozen=True)
class Conditional:
    """A `pred` selector runs branch 0 when set. An `s32` one out of range runs the last branch."""

    selector: Place
    is_pred: bool
    branches: tuple[tuple[Step, ...], ...]


Step = Launch | While | Conditional


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    parameter_bytes: tuple[int, ...]
    result_bytes: tuple[int, ...]
    aliases: tuple[tuple[int, int], ...]  # (parameter, result) pairs that the caller gives the same memory
    arena_bytes: int
    constants: bytes
    scratch: tuple[tuple[str, int], ...] = ()  # the bytes of working space that instructions take, by their names

    @property
    def codes(self) -> list[Code]:
        """The distinct kernels, in order of first use."""
        return list(dict.fromkeys(launch.code for launch in launches(self.steps)))


def launches(steps: Sequence[Step]) -> Iterator[Launch]:
    """Each launch once, in the order written, inside loops and branches too."""
    for step in steps:
        match step:
            case Launch():
                yield step
            case While():
                yield from launches((*step.condition, *step.body))
            case Conditional():
                for branch in step.branches:
                    yield from launches(branch)
