"""Core HLO: what the expansion passes leave, and kernels take."""

from hlo import dtypes
from hlo.ops import ELEMENTWISE

# Complex arrays become pairs of real ones. Any other type is for the interpreter alone.
KERNEL_TYPES = (
    dtypes.PRED,
    *(dtypes.integer(bits, signed=signed) for signed in (True, False) for bits in (8, 16, 32, 64)),
    *(dtypes.F8E4M3FN, dtypes.F8E5M2, dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64),
)

# These compute nothing, so the launcher and the buffer plan carry them out.
STRUCTURE = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
    | {"while", "conditional", "opt-barrier", "after-all"}
)
KERNEL_OPCODES = (
    (ELEMENTWISE - {"complex"})
    | {"iota", "copy", "broadcast", "reshape", "transpose", "slice", "reverse", "pad", "concatenate"}
    | {"gather", "scatter", "dynamic-slice", "dynamic-update-slice"}
    | {"reduce", "reduce-window", "sort", "dot", "ragged-dot", "convolution"}
)
# No expansion leaves one of these, whatever its type or shape.
EXPANDED_OPCODES = frozenset(
    {"batch-norm-grad", "batch-norm-inference", "batch-norm-training", "cholesky", "triangular-solve", "fft"}
    | {"rng-bit-generator", "select-and-scatter", "topk", "scan"}
)
