"""`workloads.exact_result` and `workloads.error` as compiled functions, so that large results stay on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bench import extra, real, workloads
from bench.workloads import Workload

# XLA can take minutes to tune products at full precision, and the reference runs only once.
_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def compiler_of_reference(name: str, full: bool, workload: Workload) -> tuple[Callable[[], Callable[..., Any]], Any]:
    """Traces now, as the reference changes globals while it is traced. Also gives the shapes of its result."""
    if name in extra.EXACT:
        return lambda: extra.EXACT[name], jax.eval_shape(workload.fn, *workload.args)
    if name in real.WORKLOADS:
        lowered = real.trace_exactly(name, full, workload).lower()
    else:
        lowered = jax.jit(lambda *args: workloads.exact_result(replace(workload, args=args))).lower(*workload.args)
    return partial(lowered.compile, _UNTUNED), lowered.out_info


def compile_comparisons(result: Any, exact: Any) -> None:
    """So that `error` takes no time for these shapes."""
    for pair in set(zip(jax.tree.leaves(result), jax.tree.leaves(exact), strict=True)):
        _relative_error.lower(*(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in pair)).compile()


def error(result: Any, exact: Any) -> float:
    """The largest norm-wise relative error over the result's arrays; infinite if one holds a NaN."""
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(exact), strict=True)
    return max(map(float, [_relative_error(*pair) for pair in pairs]))


@jax.jit
def _relative_error(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = (x.astype(jnp.complex64 if jnp.iscomplexobj(x) else jnp.float32).ravel() for x in (got, want))
    return jnp.nan_to_num(jnp.linalg.norm(got - want) / (jnp.linalg.norm(want) + 1e-30), nan=jnp.inf, posinf=jnp.inf)
