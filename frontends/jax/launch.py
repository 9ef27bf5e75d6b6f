"""How JAX runs one of our executables: as one FFI call of the launcher, or else as a call back into Python."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from hlo.backends import interface
from hlo.backends.compile import host_backend, resolve_backend
from hlo.backends.diagnostics import saving_reproducer
from hlo.backends.runtime.executable import Executable
from hlo.backends.runtime.launcher.driver import get_device
from hlo.errors import UnsupportedError
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax import private_sharding
from hlo.shape import Shape


def platform_of(context: mlir.LoweringRuleContext) -> str:
    platforms = context.platforms or context.module_context.platforms
    if len(platforms) != 1:
        raise UnsupportedError(f"hlo_jit compiles for one platform at a time, not for {', '.join(platforms)}")
    return str(platforms[0])


def backend_for(backend: str, platform: str) -> str:
    """The back end that `auto` stands for, where JAX has placed the computation on `platform`."""
    if backend != "auto":
        return resolve_backend(backend)
    if platform not in ("cuda", "cpu"):
        raise UnsupportedError(f"hlo_jit runs on NVIDIA GPUs and on CPUs, but JAX placed this call on {platform}")
    return host_backend() if platform == "cpu" else "triton"


def gpu_of(context: mlir.LoweringRuleContext) -> int:
    """The driver's number for the GPU that this process runs the call on. Under `jax.distributed` it is seldom 0."""
    is_here = platform_of(context) == "cuda" and jax.default_backend() == "gpu"
    return private_sharding.local_ordinal(context) if is_here else 0


def avals_of(shapes: Sequence[Shape]) -> list[Any]:
    return [jax.core.ShapedArray(shape.dims, shape.dtype.numpy) for shape in shapes]


def as_stored(array: Any) -> Any:
    """An array as an executable sees it."""
    return jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def lower_launch(context: mlir.LoweringRuleContext, *operands: Any, executable: Executable, device: int = 0) -> Any:
    """Emit the call. It sees arrays as they lie in memory, so a PRNG key is its words."""
    parameters, results = map(avals_of, executable.signature)
    context = context.replace(avals_in=parameters, avals_out=results)
    program = executable.program
    native_platform = interface.platform_of(executable.backend)
    if native_platform == "cuda":
        get_device(0)  # without a GPU, this says what is missing
    if program is None or native_platform != platform_of(context):
        return jax_private.lower_host_call(context, executable, operands, has_side_effect=False)

    original = executable.source.module if executable.source else lambda: executable.module
    with saving_reproducer(original, executable.backend, executable.options):
        loaded = interface.load_native(executable.backend, program, device)
    context.module_context.add_keepalive(loaded)
    arena = [jax.core.ShapedArray((loaded.arena_bytes,), np.dtype(np.uint8))] if loaded.arena_bytes else []
    call = jax.ffi.ffi_lowering(loaded.ffi_target, operand_output_aliases=dict(program.aliases))
    return call(context.replace(avals_out=[*results, *arena]), *operands, **loaded.ffi_attributes)[: len(results)]


launch_p = Primitive("hlo_launch")
launch_p.multiple_results = True
launch_p.def_abstract_eval(lambda *_, executable: avals_of(executable.signature.results))
mlir.register_lowering(
    launch_p,
    lambda context, *operands, **params: lower_launch(context, *operands, device=gpu_of(context), **params),
    cacheable=False,
)


def lower_visit(context: mlir.LoweringRuleContext, *operands: Any, visitor: Callable[..., None]) -> Any:
    def visit(*arrays: Any) -> tuple[()]:
        visitor(*arrays)
        return ()

    return jax_private.lower_host_call(context, visit, operands, has_side_effect=True)


visit_p = Primitive("hlo_visit")  # shows its operands to a Python function
visit_p.multiple_results = True
visit_p.def_abstract_eval(lambda *_, visitor: [])
mlir.register_lowering(visit_p, lower_visit, cacheable=False)
