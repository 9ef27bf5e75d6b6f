"""Offers cuBLASLt for a fusion's matrix products, with a kernel of ours after it for what it cannot add itself."""

from collections.abc import Iterator
from typing import NamedTuple

from hlo.backends.matrices import as_matrices
from hlo.backends.runtime.launcher import vendor
from hlo.backends.runtime.program import Argument, Call, FusionCode, MatmulCode, Ref
from hlo.backends.triton.generate import plain_code
from hlo.dtypes import DType
from hlo.indexing import ZERO
from hlo.ir import Instruction, post_order
from hlo.kernel.analysis.accesses import is_tf32
from hlo.kernel.analysis.structure import points
from hlo.kernel.ir import AxisOp, Compute, Dot, Kernel, Load, Node, Store, reachable
from hlo.kernel.transform.rewrites import scratch_end, through_scratch
from hlo.passes.fusion.kinds import kernel_name
from hlo.passes.options import Options

_RESULT_TYPES = {
    "f8e4m3fn": ("bf16", "f16", "f32"),
    "bf16": ("bf16", "f32"),
    "f16": ("f16", "f32"),
    "f32": ("f32",),
    "f64": ("f64",),
    "s8": ("s32",),
}
_TYPES_THAT_ADD = ("bf16", "f16", "f32")
_WORKSPACE_BYTES = 16 << 20
_FEWEST_FLOPS = 2**28  # below this, starting the library takes longer than it could save
_CHOICES = {"default": 3, "max-autotune": 8}


class _Sum(NamedTuple):
    """A stored value that is a product, plus at most a row and a matrix of the result's type."""

    dot: Dot
    bias: Node | None = None
    addend: Node | None = None


def matmul_candidates(fusion: Instruction, options: Options) -> Iterator[FusionCode]:
    stated = {inner.dtype for inner in fusion.attributes["calls"].instructions if inner.opcode == "dot"}
    if not stated or vendor.path(MatmulCode.library) is None:
        return
    kernel, name = options.context.kernel(fusion), kernel_name(fusion)
    before, whole = _with_bias_in_memory(kernel)
    if as_library_call(whole):
        products, after = [whole], None
    else:
        before, (products, after) = None, _apart(kernel, stated)
    if not products or not all(map(as_library_call, products)):
        return
    workspace = scratch_end(after or whole)
    # These run while the library needs no workspace, so their scratch may overlap it.
    first = plain_code(before, f"{name}_bias", options) if before else FusionCode(())
    last = plain_code(after, f"{name}_epilogue", options) if after else FusionCode(())
    for choice in range(_CHOICES[options.mode]):
        calls = filter(None, (as_library_call(product, workspace, choice) for product in products))
        yield FusionCode((*first.calls, *calls, *last.calls), max(workspace + _WORKSPACE_BYTES, last.scratch_bytes))


def _with_bias_in_memory(kernel: Kernel) -> tuple[Kernel | None, Kernel]:
    """A kernel that stores the bias, if it is computed, and the rest."""
    bias = total.bias if (total := _as_sum(kernel)) else None
    if bias is None or isinstance(bias, Load) or any(isinstance(node, AxisOp) for node in reachable([bias])):
        return None, kernel
    return through_scratch(kernel, bias, [axis for axis in kernel.axes if axis in bias.axes])


def _apart(kernel: Kernel, stated: set[DType]) -> tuple[list[Kernel], Kernel]:
    """A kernel for each product, and one for whatever else there is. `stated` has the products' types."""
    dots = kernel.dots
    # A score matrix, say, must stay out of memory even where that would be no slower.
    largest = max(buffer.size for buffer in kernel.buffers if buffer.role == "result")
    if not all(isinstance(side, Load) and points(dot.axes) <= largest for dot in dots for side in dot.inputs):
        return [], kernel
    products = []
    while dot := next((node for node in kernel.axis_ops if isinstance(node, Dot)), None):
        order = [axis for axis in kernel.axes if axis in dot.axes]
        product, kernel = through_scratch(
            kernel, dot, order, dtype=dot.left.dtype if stated == {dot.left.dtype} else None
        )
        products.append(product)
    return products, kernel


def _is(node: Node, opcode: str) -> bool:
    return isinstance(node, Compute) and node.opcode == opcode


def _as_sum(kernel: Kernel) -> _Sum | None:
    store, *others = kernel.stores
    total = store.value.inputs[0] if _is(store.value, "convert") else store.value
    nodes = post_order([total], lambda node: node.inputs if _is(node, "add") else ())
    terms = [node for node in nodes if not _is(node, "add")]
    dots = [term for term in terms if isinstance(term, Dot)]
    has_repeats = len(nodes) != 2 * len(terms) - 1
    if others or store.atomic or has_repeats or len(dots) != 1 or store.axes != dots[0].axes:
        return None
    added = [x.inputs[0] if _is(x, "convert") and x.dtype is not store.dtype else x for x in terms if x is not dots[0]]
    if any(term.dtype is not store.dtype or dots[0].left.dtype.name not in _TYPES_THAT_ADD for term in added):
        return None
    rows, matrices = ([term for term in added if (term.axes == store.axes) == whole] for whole in (False, True))
    if len(rows) > 1 or len(matrices) > 1 or not all(row.axes for row in rows):
        return None
    return _Sum(dots[0], next(iter(rows), None), next(iter(matrices), None))


def _lies_like(term: Node, store: Store) -> bool:
    """Whether it is read from the addresses that the store has along the term's own axes."""
    address = store.address.substitute(dict.fromkeys(store.axes - term.axes, ZERO))
    return isinstance(term, Load) and not term.guard and term.address == address


def as_library_call(kernel: Kernel, workspace: int = 0, choice: int = 0) -> Call | None:
    """The whole kernel as one call, if the library can do that."""
    total, store = _as_sum(kernel), kernel.stores[0]
    if total is None or 2 * points(kernel.axes) < _FEWEST_FLOPS:
        return None
    dot, added = total.dot, [term for term in (total.bias, total.addend) if term]
    if store.dtype.name not in _RESULT_TYPES.get(dot.left.dtype.name, ()) or store.guard:
        return None
    if not all(_lies_like(term, store) for term in added) or (added and store.address.offset):
        return None
    # With misaligned rows, the library's kernels for the matrix units are several times slower. Its others are not.
    is_plain_arithmetic = dot.left.dtype.bits >= 32 and not is_tf32(dot)
    for left, right, (a, b, c), batches in as_matrices(dot, store, aligned_rows=not is_plain_arithmetic):
        if left.dtype.bits == 8 and (a.transposed or not b.transposed):  # the library needs their summed axis minor
            continue
        if total.bias and total.bias.axes != right.axes - left.axes:
            continue
        buffers = [x.buffer for x in (left, right, *added, store) if isinstance(x, (Load, Store))]
        arguments = (
            *(Argument(x.dtype.name, written=x is store.buffer) for x in buffers),
            Argument("u8", written=True),
        )
        tf32, adds = is_tf32(dot), (bool(total.bias), bool(total.addend))
        code = MatmulCode("cublas_matmul", arguments, (a, b, c), batches, tf32, _WORKSPACE_BYTES, choice, *adds)
        return Call(code, (*(Ref(x.role, x.number) for x in buffers), Ref("scratch", workspace)))
    return None
