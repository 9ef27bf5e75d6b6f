"""From a fusion to the C functions that compute it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hlo import indexing
from hlo.alignment import aligned
from hlo.backends.cpu import blas, repeat, tiling
from hlo.backends.cpu.elementwise import memory_type
from hlo.backends.cpu.frame import Frame, Span, cost
from hlo.backends.cpu.host import vector_bits
from hlo.backends.cpu.stages import write_tile
from hlo.backends.cpu.tiling import Tiling
from hlo.backends.cpu.writer import Writer, index, settings, signature
from hlo.backends.runtime.program import Argument, Call, CCode, FusionCode, Ref
from hlo.errors import UnsupportedError
from hlo.indexing import Var
from hlo.ir import Instruction
from hlo.kernel.analysis.structure import points
from hlo.kernel.ir import Compute, Kernel, Node
from hlo.kernel.loops.ir import LoopKernel
from hlo.kernel.transform import rewrites as transform
from hlo.kernel.transform.jamming import jammed_interleaving
from hlo.passes.fusion import kinds
from hlo.passes.options import Options

_ELEMENTARY_CALL = re.compile(r"\b(?:exp|exp2|expm1|tanh|logistic|log|log2|log1p|sin|cos|erf|atan2|fmod)_f(?:32|64)\(")
_SCALAR_BYTES = 8
_MOST_INLINED = 48  # of those in a kernel; each takes gcc as long as a hundred lines of arithmetic


def generate(fusion: Instruction, options: Options) -> FusionCode:
    """A call costs next to nothing on a CPU, so fusions are never packed for it."""
    name, kernel = kinds.kernel_name(fusion), kinds.lowered(fusion, options)
    if isinstance(kernel, kinds.Pack):
        raise UnsupportedError(f"{fusion.describe()} is a pack of kernels for a GPU")
    if isinstance(kernel, LoopKernel):
        return _loop(kernel, name, options)
    return blas.product(kernel, name, options) or _plain(kernel, name, options, 0)


def _loop(loop: LoopKernel, name: str, options: Options) -> FusionCode:
    # One item of integers is faster in general registers, where addresses are formed too.
    is_scalar = loop.items is None and not any(isinstance(x, Compute) and _has_floats(x) for x in loop.inside)
    lanes = 1 if is_scalar else _lanes(loop.nodes, options)
    tiles = tiling.loop_tiling(loop, options.target, lanes, lanes * repeat.vectors_at_once(loop, lanes))
    frame = _frame(loop.flat, options, lanes, tiles.workers)
    frame.vector_bytes = _SCALAR_BYTES if is_scalar else frame.vector_bytes
    with _each_tile(frame, loop.flat, tiles):
        repeat.write_loop(frame, loop)
    sums = (_plain(total, f"{name}_sum", options, loop.scratch_bytes) for total in loop.sums)
    return _in_sequence([_finish(frame, loop.flat, name, loop.scratch_bytes), *sums])


def _has_floats(node: Node) -> bool:
    return any(value.dtype.is_float for value in (node, *node.inputs))


def _plain(kernel: Kernel, name: str, options: Options, used_bytes: int) -> FusionCode:
    """`used_bytes` of scratch already hold values that the kernel reads."""
    lanes = _lanes(kernel.nodes, options)
    kernel = tiling.without_divisions(jammed_interleaving(kernel), lanes)
    if not used_bytes and (split := tiling.choose_split(kernel, options.target, lanes)):
        first, second, partial_bytes = transform.split(kernel, *split)
        parts = (first, name), (second, f"{name}_combine")
        return _in_sequence([_function(part, name, options, lanes, partial_bytes) for part, name in parts])
    return _function(kernel, name, options, lanes, used_bytes)


def _in_sequence(codes: Sequence[FusionCode]) -> FusionCode:
    return FusionCode(tuple(call for code in codes for call in code.calls), max(code.scratch_bytes for code in codes))


def _lanes(nodes: Sequence[Node], options: Options) -> int:
    """As many as fill a register with 32-bit values, or with 64-bit ones where those are much of the work."""
    weights = [(node.dtype.bits, cost(node) * points(node.axes)) for node in nodes]
    is_wide = 4 * sum(weight for bits, weight in weights if bits == 64) > sum(weight for _, weight in weights)
    return vector_bits(options.target) // (64 if is_wide else 32)


def _function(kernel: Kernel, name: str, options: Options, lanes: int, used_bytes: int) -> FusionCode:
    tiles = tiling.choose_tiling(kernel, options.target, lanes)
    frame = _frame(kernel, options, lanes, tiles.workers)
    with _each_tile(frame, kernel, tiles):
        write_tile(frame, kernel, list(tiles.extents))
    return _finish(frame, kernel, name, used_bytes)


def _frame(kernel: Kernel, options: Options, lanes: int, workers: int) -> Frame:
    written = {store.buffer for store in kernel.stores}
    return Frame(
        lanes,
        vector_bytes=vector_bits(options.target) // 8,
        workers=workers,
        strict=options.strict,
        instructions=tiling.instructions(kernel, lanes),
        order=sorted(kernel.axes, key=lambda axis: tiling.traffic_along(kernel, axis)),
        pointers={buffer: f"{'out' if buffer in written else 'in'}{n}" for n, buffer in enumerate(kernel.buffers)},
        spans={axis: Span.exact(indexing.ZERO, axis.size) for axis in kernel.axes},
        out=Writer(depth=1),
    )


@contextmanager
def _each_tile(frame: Frame, kernel: Kernel, tiles: Tiling) -> Iterator[None]:
    """The loop over the tiles that a thread claims."""
    if not tiles.extents:
        yield
        return
    tile = Var("tile", 0, tiles.tiles - 1)
    counts = [frame.spans[axis].tiles(extent) for axis, extent in tiles.extents.items()]
    shares = f"for (int64_t begin, end; claim(claimed, {tiles.tiles}, {tiles.workers}, &begin, &end);)"
    with frame.out.block(shares), frame.out.loop(tile, "end", "begin"):
        for (axis, extent), count, digit in zip(tiles.extents.items(), counts, indexing.delinearize(tile.expr, counts)):
            number = Var(frame.out.let("int64_t", index(digit), "t"), 0, count - 1)
            frame.spans[axis] = frame.tile(frame.spans[axis], number, extent)
            if kernel.split and axis == kernel.split.part:
                along = kernel.split.axis
                frame.spans[along] = frame.tile(frame.spans[along], number, kernel.split.length)
        yield


def _finish(frame: Frame, kernel: Kernel, name: str, used_bytes: int) -> FusionCode:
    """Each thread's local arrays lie in scratch, after `used_bytes`."""
    written = {store.buffer for store in kernel.stores}
    refs = [Ref(buffer.role, buffer.number) for buffer in kernel.buffers]
    arguments = [Argument(buffer.dtype.name, buffer in written) for buffer in kernel.buffers]
    head = [
        f"{'' if argument.written else 'const '}{memory_type(buffer.dtype)} *{frame.pointers[buffer]} = arguments[{n}];"
        for n, (buffer, argument) in enumerate(zip(kernel.buffers, arguments))
    ]
    own_bytes = aligned(frame.local_bytes)
    if own_bytes:
        head.append(f"char *own = (char *)arguments[{len(refs)}] + worker * {own_bytes};")
        refs.append(Ref("scratch", used_bytes))
        arguments.append(Argument("u8", written=True))
    calls = len(_ELEMENTARY_CALL.findall("".join(frame.out.lines)))
    lines = [
        settings(frame.vector_bytes, frame.lanes) + "\n#define OUT_OF_LINE 1" * (calls > _MOST_INLINED),
        '#include "kernel.h"',
        "",
        f"{signature(name)} {{",
        *(f"  {line}" for line in (*head, *frame.declarations)),
        *frame.out.lines,
        "}\n",
    ]
    call = Call(CCode(name, "\n".join(lines), tuple(arguments), frame.workers), tuple(refs))
    return FusionCode((call,), used_bytes + own_bytes * frame.workers)
