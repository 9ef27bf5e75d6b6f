"""Library routines on a GPU, as calls of cuSOLVER, cuBLAS and cuFFT."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlo.alignment import ALIGNMENT
from hlo.backends.runtime.program import (
    Argument,
    Call,
    FftCode,
    Function,
    FunctionCode,
    FusionCode,
    Parameter,
    Ref,
    TritonCode,
)
from hlo.backends.triton import IMPORTS
from hlo.dtypes import F32
from hlo.ir import Instruction
from hlo.routines import is_complex, routine_name

_LOWER, _UPPER, _LEFT, _RIGHT = 0, 1, 0, 1  # in cuBLAS's enumerations
_CUDA_TYPES = {"S": 0, "D": 1, "C": 4, "Z": 5}
_CUFFT_TYPES = {"FFT": 0x29, "IFFT": 0x29, "RFFT": 0x2A, "IRFFT": 0x2C}  # in single precision
_CUFFT_DOUBLE = 0x40
# cuFFT needs no working space for lengths up to this that have no other prime factors.
_LONGEST_FFT_ON_CHIP, _SMALL_PRIMES = 4096, 2 * 3 * 5 * 7
_TOKEN_WORKSPACE_BYTES = 256
_CUBLAS_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
_SMALL_WORKSPACE_BYTES = 4 << 20
_ROWS_PER_ITEM = 128  # a batched LU or QR gives each matrix one CTA, so it loses on a few large ones
_LARGEST_BATCHED_SVD = 32
_LARGEST_CAPTURED_SOLVE = 1 << 30  # multiply-adds; a larger one gains nothing from a graph
_MOST_BATCHED_ELEMENTS = 1 << 26  # in one call of syevBatched, whose sizes overflow on much more
_MOST_BATCHED_ITEMS = 1 << 14  # there too, as it is known to refuse 65,536
_BLOCK = 128

_HANDLE, _WORKSPACE, _WORKSPACE_SIZE, _SIZE_OUT = map(Parameter, ("handle", "workspace", "size", "size_out"))
_HOST_WORKSPACE, _HOST_SIZE, _HOST_SIZE_OUT = map(Parameter, ("host_workspace", "host_size", "host_size_out"))
_OBJECT, _IGNORED_OUT = Parameter("object"), Parameter("ignored_out")

_POINTERS = f"""\
@triton.jit
def pointer_table(matrices, table):
    item = tl.program_id(0).to(tl.int64) * {_BLOCK} + tl.arange(0, {_BLOCK})
    tl.store(table + item, (matrices + item * {{stride}}).to(tl.int64, bitcast=True), item < {{batch}})
"""
# Each row follows the swaps backwards, to where it came from.
_PERMUTATION = f"""\
@triton.jit
def pivots_to_permutation(pivots, order):
    item = (tl.program_id(0) // {{blocks}}).to(tl.int64)
    row = tl.program_id(0) % {{blocks}} * {_BLOCK} + tl.arange(0, {_BLOCK})
    source = row
    for step in tl.range({{rank}}, loop_unroll_factor=16):
        k = {{rank}} - 1 - step
        pivot = tl.load(pivots + item * {{rank}} + k) - 1
        source = tl.where(source == k, pivot, tl.where(source == pivot, k, source))
    tl.store(order + item * {{rows}} + row, source, row < {{rows}})
"""

Value = int | Ref | Parameter


def generate(op: Instruction) -> FusionCode:
    calls = _Calls(op)
    _ROUTINES[routine_name(op)](calls)
    return FusionCode(tuple(calls.calls), calls.scratch_bytes)


class _Calls:
    """Collects the kernels and library calls of one routine."""

    def __init__(self, op: Instruction) -> None:
        self.op = op
        self.calls: list[Call] = []
        self.scratch_bytes = 0
        self.matrix = op.shape.elements[0]
        self.batch = self.matrix.dims[0]
        self.columns, self.rows = (*self.matrix.dims, 1)[1:3]
        self.letter = ("SD", "CZ")[is_complex(op)][self.matrix.dtype is not F32]
        self.element_bytes = self.matrix.dtype.itemsize * (1 + is_complex(op))
        self.results = [Ref("result", number) for number in range(len(op.shape.elements))]

    def scratch(self, size: int) -> Ref:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + size + -size % ALIGNMENT
        return Ref("scratch", start)

    def argument(self, ref: Ref) -> Argument:
        if ref.role == "scratch":
            return Argument("u8", written=True)
        shape = self.op.operands[ref.number].shape if ref.role == "operand" else self.op.shape.elements[ref.number]
        return Argument(shape.dtype.name, written=ref.role == "result")

    def item_bytes(self, ref: Ref) -> int:
        if ref.role == "scratch":
            return 0
        shape = self.op.operands[ref.number].shape if ref.role == "operand" else self.op.shape.elements[ref.number]
        return shape.nbytes // self.batch

    def pointers(self, ref: Ref) -> Ref:
        """A table of the address of each item, as batched functions take."""
        table = self.scratch(8 * self.batch)
        source = IMPORTS + _POINTERS.format(stride=self.item_bytes(ref), batch=self.batch)
        arguments = Argument("u8"), Argument("s64", written=True)
        self.calls.append(Call(TritonCode("pointer_table", source, arguments, -(-self.batch // _BLOCK)), (ref, table)))
        return table

    def call(
        self,
        name: str,
        values: Sequence[Value],
        query: Sequence[Value] = (),
        *,
        items: int = 1,
        workspace_bytes: int = 0,
        capturable: bool = False,
        options: str = "",
    ) -> None:
        """Calls a function on `items` of the batch at a time. `query` is for its `_bufferSize`."""
        workspace = self.scratch(max(workspace_bytes, 1))
        # The arrays behind a table of pointers are listed too, so that the call is ordered with their other users.
        operands = [Ref("operand", number) for number in range(len(self.op.operands))]
        refs = list(dict.fromkeys([*(x for x in values if isinstance(x, Ref)), *operands, *self.results, workspace]))

        def function(name: str, values: Sequence[Value]) -> Function:
            return Function(name, tuple(map(parameter, (_HANDLE, *values))))

        def parameter(value: Value) -> Parameter:
            if isinstance(value, Ref):
                return Parameter("address", refs.index(value), items * self.item_bytes(value))
            return value if isinstance(value, Parameter) else Parameter("value", int(value))

        code = FunctionCode(
            library="cublas" if name.startswith("cublas") else "cusolver",
            arguments=tuple(map(self.argument, refs)),
            function=function(name, values),
            query=function(f"{name}_bufferSize", query) if query else None,
            size_unit=1 if _HOST_SIZE in values else self.element_bytes,
            options=options,
            repeats=self.batch // items,
            workspace_bytes=workspace_bytes,
            capturable=capturable,
        )
        self.calls.append(Call(code, tuple(refs)))

    def solver(self, real: str, complex_: str | None = None) -> str:
        return f"cusolverDn{self.letter}{complex_ if complex_ and is_complex(self.op) else real}"

    def room(self, matrices: float) -> int:
        """Working space in the arena. This is an estimate: if the library asks for more, the launcher allocates it."""
        return int(matrices * self.rows * self.columns + 256 * (self.rows + self.columns) + 65536) * self.element_bytes

    @property
    def is_batched(self) -> bool:
        return self.batch > 1 and self.rows <= _ROWS_PER_ITEM * self.batch


def _potrf(calls: _Calls) -> None:
    (a, status), n = calls.results, calls.rows
    if calls.batch > 1:
        values = _LOWER, n, calls.pointers(a), n, status, calls.batch
        return calls.call(calls.solver("potrfBatched"), values, items=calls.batch)
    head = _LOWER, n, a, n
    values_of_one = *head, _WORKSPACE, _WORKSPACE_SIZE, status
    calls.call(calls.solver("potrf"), values_of_one, (*head, _SIZE_OUT), workspace_bytes=calls.room(0))


def _trsm(calls: _Calls) -> None:
    attributes, a, (b,), n = calls.op.attributes, Ref("operand", 0), calls.results, calls.op.operands[0].dims[1]
    one = Parameter("scalar", 0x3F800000 if calls.matrix.dtype is F32 else 0x3FF << 52)
    head = (
        _LEFT if attributes["left_side"] else _RIGHT,
        _LOWER if attributes["lower"] else _UPPER,
        attributes["transpose_a"] != "NO_TRANSPOSE",
        attributes["unit_diagonal"],
        calls.rows,
        calls.columns,
        one,
    )
    is_small = calls.batch * n * calls.rows * calls.columns <= _LARGEST_CAPTURED_SOLVE
    room = _SMALL_WORKSPACE_BYTES if is_small else _CUBLAS_WORKSPACE_BYTES
    name, values = "trsm_v2", [*head, a, n, b, calls.rows]
    if calls.batch > 1:
        name, values = "trsmBatched", [*head, calls.pointers(a), n, calls.pointers(b), calls.rows, calls.batch]
    calls.call(f"cublas{calls.letter}{name}", values, items=calls.batch, workspace_bytes=room, capturable=is_small)


def _getrf(calls: _Calls) -> None:
    (a, pivots, order), m, n = calls.results, calls.rows, calls.columns
    status = calls.scratch(4 * calls.batch)
    if calls.is_batched and m == n:
        values = n, calls.pointers(a), n, pivots, status, calls.batch
        calls.call(f"cublas{calls.letter}getrfBatched", values, items=calls.batch, capturable=True)
    else:
        values_of_one = m, n, a, m, _WORKSPACE, pivots, status
        calls.call(calls.solver("getrf"), values_of_one, (m, n, a, m, _SIZE_OUT), workspace_bytes=calls.room(1))
    blocks = -(-m // _BLOCK)
    source = IMPORTS + _PERMUTATION.format(blocks=blocks, rank=min(m, n), rows=m)
    arguments = Argument("s32"), Argument("s32", written=True)
    calls.calls.append(
        Call(TritonCode("pivots_to_permutation", source, arguments, calls.batch * blocks), (pivots, order))
    )


def _geqrf(calls: _Calls) -> None:
    (a, scales), m, n = calls.results, calls.rows, calls.columns
    if calls.is_batched:
        values = m, n, calls.pointers(a), m, calls.pointers(scales), _IGNORED_OUT, calls.batch
        return calls.call(f"cublas{calls.letter}geqrfBatched", values, items=calls.batch, capturable=True)
    values_of_one = m, n, a, m, scales, _WORKSPACE, _WORKSPACE_SIZE, calls.scratch(4)
    calls.call(calls.solver("geqrf"), values_of_one, (m, n, a, m, _SIZE_OUT), workspace_bytes=calls.room(1))


def _orgqr(calls: _Calls) -> None:
    head = calls.rows, calls.columns, calls.op.operands[1].dims[1], calls.results[0], calls.rows, Ref("operand", 1)
    values = *head, _WORKSPACE, _WORKSPACE_SIZE, calls.scratch(4)
    calls.call(calls.solver("orgqr", "ungqr"), values, (*head, _SIZE_OUT), workspace_bytes=calls.room(0))


def _syevd(calls: _Calls) -> None:
    (a, values, status), n, job = calls.results, calls.rows, calls.op.attributes["kind"] != "values"
    most = min(max(_MOST_BATCHED_ELEMENTS // (n * n), 1), _MOST_BATCHED_ITEMS, calls.batch)
    items = next(count for count in range(most, 0, -1) if calls.batch % count == 0)
    if items == 1:
        head = job, _LOWER, n, a, n, values
        whole = *head, _WORKSPACE, _WORKSPACE_SIZE, status
        return calls.call(calls.solver("syevd", "heevd"), whole, (*head, _SIZE_OUT), workspace_bytes=calls.room(4))
    kind = _CUDA_TYPES[calls.letter]
    start = _OBJECT, job, _LOWER, n, kind, a, n, kind % 4, values, kind
    calls.call(
        "cusolverDnXsyevBatched",
        (*start, _WORKSPACE, _WORKSPACE_SIZE, _HOST_WORKSPACE, _HOST_SIZE, status, items),
        (*start, _SIZE_OUT, _HOST_SIZE_OUT, items),
        items=items,
        workspace_bytes=calls.room(4 * items),
        options="Params",
    )


def _syevj(calls: _Calls) -> None:
    (a, values, status), n = calls.results, calls.rows
    head, tail = (calls.op.attributes["kind"] != "values", _LOWER, n, a, n, values), (_OBJECT, calls.batch)
    calls.call(
        calls.solver("syevjBatched", "heevjBatched"),
        (*head, _WORKSPACE, _WORKSPACE_SIZE, status, *tail),
        (*head, _SIZE_OUT, *tail),
        items=calls.batch,
        workspace_bytes=calls.room(calls.batch),
        options="SyevjInfo",
    )


def _gesvd(calls: _Calls) -> None:
    (a, values, status, *vectors), m, n = calls.results, calls.rows, calls.columns
    job, (u, vh) = ord({"values": "N", "thin": "S", "full": "A"}[calls.op.attributes["kind"]]), vectors or (0, 0)
    whole = job, job, m, n, a, m, values, u, m, vh, n, _WORKSPACE, _WORKSPACE_SIZE, 0, status
    calls.call(calls.solver("gesvd"), whole, (m, n, _SIZE_OUT), workspace_bytes=calls.room(3))


def _gesvdj(calls: _Calls) -> None:
    (a, values, status, *vectors), m, n, kind = calls.results, calls.rows, calls.columns, calls.op.attributes["kind"]
    is_batched = calls.batch > 1 and m <= _LARGEST_BATCHED_SVD and kind != "thin"
    items = calls.batch if is_batched else 1
    # It wants room for the vectors even when it computes none.
    sizes = (m * (m if is_batched else n), n * n)
    u, v = vectors or (calls.scratch(items * size * calls.element_bytes) for size in sizes)
    head = kind != "values", *([] if is_batched else [kind != "full"]), m, n, a, m, values, u, m, v, n
    tail: list[Value] = [_OBJECT, items] if is_batched else [_OBJECT]
    calls.call(
        calls.solver("gesvdjBatched" if is_batched else "gesvdj"),
        (*head, _WORKSPACE, _WORKSPACE_SIZE, status, *tail),
        (*head, _SIZE_OUT, *tail),
        items=items,
        workspace_bytes=calls.room(4 * items),
        options="GesvdjInfo",
    )


def _fft(calls: _Calls) -> None:
    op, kind = calls.op, calls.op.attributes["fft_type"]
    lengths, room = op.attributes["fft_length"], max(op.operands[0].shape.nbytes, op.shape.elements[-1].nbytes)
    if all(length <= _LONGEST_FFT_ON_CHIP and pow(_SMALL_PRIMES, length, length) == 0 for length in lengths):
        room = _TOKEN_WORKSPACE_BYTES
    refs = calls.results[0] if kind == "IRFFT" else Ref("operand", 0), calls.results[-1], calls.scratch(room)
    code = FftCode(
        arguments=tuple(map(calls.argument, refs)),
        lengths=lengths,
        batch=calls.batch,
        transform=_CUFFT_TYPES[kind] + _CUFFT_DOUBLE * (calls.matrix.dtype is not F32),
        inverse=kind.startswith("I"),
        workspace_bytes=room,
    )
    calls.calls.append(Call(code, refs))


_ROUTINES: dict[str, Callable[[_Calls], None]] = {
    "potrf": _potrf,
    "trsm": _trsm,
    "getrf": _getrf,
    "geqrf": _geqrf,
    "orgqr": _orgqr,
    "syevd": _syevd,
    "syevj": _syevj,
    "gesvd": _gesvd,
    "gesvdj": _gesvdj,
    "fft": _fft,
}
