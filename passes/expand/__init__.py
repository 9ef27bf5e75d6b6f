"""Passes that rewrite the rest of HLO into core HLO, the ops that kernels take directly."""

from hlo.passes.expand.batch_norm import expand_batch_norm
from hlo.passes.expand.bitcast_convert import expand_bitcast_convert
from hlo.passes.expand.complex_types import expand_complex
from hlo.passes.expand.convolutions import expand_convolutions
from hlo.passes.expand.cumulative import expand_cumulative
from hlo.passes.expand.empty import eliminate_empty_arrays
from hlo.passes.expand.fft import expand_fft
from hlo.passes.expand.linear_algebra import expand_cholesky, expand_triangular_solve
from hlo.passes.expand.matrices.rewriter import rewrite_linear_algebra
from hlo.passes.expand.ragged_dots import expand_ragged_dots
from hlo.passes.expand.random_bits import expand_rng_bit_generator
from hlo.passes.expand.scalar_computations import flatten_combiners, inline_maps
from hlo.passes.expand.scan_op import expand_scan_op
from hlo.passes.expand.scatter import expand_scatter
from hlo.passes.expand.scatter_crowded import spread_crowded_scatters
from hlo.passes.expand.select_and_scatter import expand_select_and_scatter
from hlo.passes.expand.short_dots import expand_short_dots
from hlo.passes.expand.short_reductions import expand_short_reductions
from hlo.passes.expand.sort import expand_sort
from hlo.passes.expand.top_k import expand_top_k
from hlo.passes.expand.trivial import broadcast_scalar_operands, remove_annotations
from hlo.passes.manager import Pass

# In the order in which they run: a pass may emit ops that a later one expands, but never the other way round.
PASSES: dict[str, Pass] = {
    "sharding-remover": remove_annotations,
    "scan-expander": expand_scan_op,
    "batchnorm_expander": expand_batch_norm,
    "ragged-dot-expander": expand_ragged_dots,
    "zero_sized_hlo_elimination": eliminate_empty_arrays,
    "scalar-operand-expander": broadcast_scalar_operands,
    "linear-algebra-rewriter": rewrite_linear_algebra,
    "cholesky_expander": expand_cholesky,
    "triangular_solve_expander": expand_triangular_solve,
    "fft-expander": expand_fft,
    "rng-bit-generator-expander": expand_rng_bit_generator,
    "select_and_scatter_expander": expand_select_and_scatter,
    "convolution-col2im": expand_convolutions,
    "dot-strength-reduction": expand_short_dots,
    "complex-expander": expand_complex,
    "bitcast_dtypes_expander": expand_bitcast_convert,
    "combiner-flattener": flatten_combiners,
    "map-inliner": inline_maps,
    "short-reduce-expander": expand_short_reductions,
    "sort-expander": expand_sort,
    "topk-decomposer": expand_top_k,
    "reduce-window-rewriter": expand_cumulative,
    "scatter_expander": expand_scatter,
    "scatter-spreader": spread_crowded_scatters,
}
