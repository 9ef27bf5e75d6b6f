"""The reference back end: our HLO compiled by XLA, as `jax.jit` would run it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.lib import _jax, xla_client

from hlo.backends.interface import ModuleBackend, register
from hlo.backends.triton import targets
from hlo.backends.triton.schedule import ranking
from hlo.builder import Builder
from hlo.dtypes import TOKEN
from hlo.errors import UnsupportedError
from hlo.evaluate import Array
from hlo.ir import Computation, Instruction, Module
from hlo.passes import pipeline
from hlo.passes.expand.complex_types import bitcast_as_logical_ops
from hlo.passes.expand.matrices.rewriter import expand_factorizations
from hlo.passes.expand.ragged_dots import remove_ragged_dots
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options
from hlo.shape import Shape, array
from hlo.text.printer import print_module


def load(module: Module) -> Callable[[Sequence[Array]], list[Array]]:
    """A function from the flat arguments to the flat results."""
    results = [leaf for _, leaf in module.result_shape.leaves()]
    try:
        execute = compile_with_xla(print_module(_for_xla(module), metadata=False))
    except (jax.errors.JaxRuntimeError, RuntimeError, ValueError) as error:
        raise UnsupportedError(f"XLA {jax.__version__} cannot compile module {module.name}: {error}") from None

    def run(arrays: Sequence[Array]) -> list[Array]:
        outputs = iter(execute([x for x in arrays if x.dtype != TOKEN.numpy]))
        return [np.zeros((), TOKEN.numpy) if leaf.dtype is TOKEN else np.array(next(outputs)) for leaf in results]

    return run


def _for_xla(module: Module) -> Module:
    """A copy with a flat signature, and without the fusions, bitcasts and branching combiners that can abort XLA."""
    builder = Builder(Computation("flat"))
    module = module.clone()
    expand(module, {"bitcast": bitcast_as_logical_ops})
    expand_factorizations(module)
    remove_ragged_dots(module)
    callee = module.entry
    arguments = [_parameters(builder, parameter.shape) for parameter in callee.parameters]
    result = builder.op("call", *arguments, to_apply=callee)
    builder.computation.root = builder.op("tuple", *_arrays(builder, result))
    flat = Module(module.name, builder.computation, builder.computation.root.shape)
    pipeline.run_passes(flat, ["defuser", "call-inliner"], Options())
    pipeline.run_passes(flat, ["layout-reset", "tuple-simplifier", "combiner-flattener", "map-inliner"], Options())
    flat.result_shape = flat.entry.root.shape
    for computation in flat.computations():
        for instruction in computation.instructions:
            if instruction.opcode == "topk":
                instruction.attributes.pop("is_stable", None)  # the default, which XLA 0.10 cannot read
    return flat


def _parameters(builder: Builder, shape: Shape) -> Instruction:
    if shape.is_tuple:
        return builder.op("tuple", *[_parameters(builder, element) for element in shape.elements])
    if shape.dtype is TOKEN:
        return builder.op("after-all")
    return builder.computation.add_parameter(array(shape.dtype, shape.dims))


def _arrays(builder: Builder, value: Instruction) -> Iterator[Instruction]:
    if value.shape.is_tuple:
        for index in range(len(value.shape.elements)):
            yield from _arrays(builder, builder.element(value, index))
    elif value.dtype is not TOKEN:
        yield value


def compile_with_xla(text: str) -> Callable[[Sequence[Any]], list[Any]]:
    """Compile unfused HLO for JAX's default device. The entry takes arrays and returns a flat tuple."""
    device = jax.local_devices()[0]
    module = xla_client.hlo.hlo_module_from_text(text)
    code = _jax.mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto())
    executable = device.client.compile_and_load(code, xla_client.DeviceList((device,)), xla_client.CompileOptions())

    def run(arrays: Sequence[Any]) -> list[Any]:
        with jax.enable_x64(True):
            results: list[Any] = executable.execute([jax.device_put(array, device) for array in arrays])
        return results

    return run


# XLA aborts on our fusions and bitcasts, so it takes the module before those are made.
register(
    ModuleBackend(
        name="xla",
        target=lambda: targets.H100,
        cost=ranking.COST_MODEL,
        load=load,
        last_stage="simplify",
        runs_any_op=True,
    )
)
