"""The private JAX names that sharded programs need: running XLA's partitioner, and handing HLO back to JAX."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from string import ascii_letters
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import compiler, sharding_impls
from jax._src.custom_partitioning_sharding_rule import sdy_sharding_rule_to_mlir, str_to_sdy_sharding_rule
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir, passmanager
from jax._src.lib.mlir.dialects import func
from jax._src.lib.mlir.dialects import hlo as stablehlo

from hlo.custom_calls import FACTORIZATIONS
from hlo.errors import UnsupportedError
from hlo.text.foreign import first_field

_SHARDING = "sdy.sharding"
_STOP = "hlo-jit stops here"
_PREPARATION = "flatten-call-graph,call-inliner,zero_sized_hlo_elimination,conditional-canonicalizer"  # as XLA's own
_FLAGS = {
    "xla_enable_hlo_passes_only": f"{_PREPARATION},shardy-xla,spmd-partitioning,eigh_expander",
    "xla_dump_hlo_pass_re": "spmd-partitioning",
    "xla_dump_hlo_module_re": ".*",
    "xla_dump_hlo_as_proto": True,
}


class Partitioned(NamedTuple):
    text: str  # one device's program. It has one more result than the function, which comes first and means nothing
    parameters: list[Any]  # XLA's shardings
    results: list[Any]


def device_count(context: Any) -> int:
    axes = context.module_context.axis_context
    return int(axes.mesh.size if isinstance(axes, sharding_impls.SPMDAxisContext) else axes.num_devices)


def is_inside_shard_map(context: Any) -> bool:
    return isinstance(context.module_context.axis_context, sharding_impls.SPMDAxisContext)


def mesh_of(context: Any) -> Any:
    """The mesh that the shardings of the program are written for, if they have one."""
    return context.module_context.axis_context.abstract_mesh


def local_ordinal(context: Any) -> int:
    """The driver's number for the first of the call's devices that belongs to this process."""
    placed = getattr(context.module_context.axis_context, "device_assignment", None) or ()
    backend = context.module_context.get_backend()
    own = [device for device in placed if device.process_index == backend.process_index()]
    return int((own or backend.local_devices())[0].local_hardware_id)


def _enclosing_function() -> Any:
    return ir.InsertionPoint.current.block.owner


def _entries(function: Any, key: str, count: int) -> list[dict[str, Any]]:
    listed = function.attributes[key] if key in function.attributes else [()] * count
    return [{named.name: named.attr for named in entry} for entry in listed]


def _origin(value: Any) -> tuple[Any, str | None]:
    """The value behind any annotations, and the sharding of the nearest one that fixes every dimension."""
    while isinstance(value, ir.OpResult) and value.owner.operation.name == "sdy.sharding_constraint":
        if "?" not in (stated := str(value.owner.attributes["sharding"])):
            return value, stated
        value = value.owner.operands[0]
    return value, None


def _argument_attributes(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, ir.BlockArgument) or not isinstance(function := value.owner.owner, func.FuncOp):
        return None
    attributes: Any = function.attributes
    own = attributes["arg_attrs"][value.arg_number] if "arg_attrs" in attributes else ()
    return {named.name: named.attr for named in own}


def stated_sharding(operand: Any) -> str | None:
    value, stated = _origin(operand)
    attributes = _argument_attributes(value) or {}
    return stated or (str(attributes[_SHARDING]) if _SHARDING in attributes else None)


def is_free_to_place(operand: Any) -> bool:
    """Whether an operand with no stated sharding will take any: a constant, or an argument that is on no device."""
    value, _ = _origin(operand)
    if isinstance(value, ir.OpResult):
        return bool(value.owner.operation.name == "stablehlo.constant")
    return _argument_attributes(value) is not None and value.owner.owner.name.value == "main"


def is_donor(operand: Any) -> bool:
    """Whether the operand is donated, and XLA is left to pair it with a result."""
    return "jax.buffer_donor" in (_argument_attributes(_origin(operand)[0]) or {})


def wanted_shardings(result_types: Sequence[Any]) -> list[str | None]:
    """Those of the enclosing function's results, if they look like ours. A wrong guess only costs a collective."""
    function = _enclosing_function()
    if not isinstance(function, func.FuncOp) or list(map(str, function.type.results)) != list(map(str, result_types)):
        return [None] * len(result_types)
    entries = _entries(function, "res_attrs", len(result_types))
    return [str(entry[_SHARDING]) if _SHARDING in entry else None for entry in entries]


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def partition(module: Any, count: int, arguments: Sequence[str | None], results: Sequence[str | None]) -> Partitioned:
    """Run sharding propagation and the SPMD partitioner on a StableHLO module. A missing sharding is theirs to pick."""
    if not jax.config.jax_use_shardy_partitioner:
        raise UnsupportedError("a sharded program needs Shardy; leave jax_use_shardy_partitioner on")
    with module.context, ir.Location.unknown():
        main = main_of(module)
        _let_batches_split(module)
        _add_failing_result(main)
        for key, shardings in (("arg_attrs", arguments), ("res_attrs", [None, *results])):
            entries = [{_SHARDING: ir.Attribute.parse(text)} if text else {} for text in shardings]
            main.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in entries])
        module.operation.attributes["mhlo.num_partitions"] = mlir.i32_attr(count)
        passmanager.PassManager.parse("builtin.module(sdy-lift-inlined-meshes)").run(module.operation)
    options = compiler.get_compile_options(1, count, np.arange(count).reshape(1, count))
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    build.allow_spmd_sharding_propagation_to_parameters = [text is None or "?" in text for text in arguments]
    build.allow_spmd_sharding_propagation_to_output = [text is None or "?" in text for text in (None, *results)]
    client = _client(count)
    with tempfile.TemporaryDirectory(prefix="hlo-") as folder:
        options.env_option_overrides = [*_FLAGS.items(), ("xla_dump_to", folder)]
        try:
            client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)
        except jax.errors.JaxRuntimeError as error:
            if _STOP not in str(error):
                raise UnsupportedError(f"XLA cannot partition the program: {error}") from None
        dump = min(Path(folder).glob("*.after_spmd-partitioning.*.pb")).read_bytes()
    local = xla_client.hlo.HloModule.from_serialized_hlo_module_proto(first_field(dump))
    style = xla_client.hlo.HloPrintOptions.short_parsable()
    style.print_metadata = True
    of_results = _plain(local.spmd_output_sharding)
    of_parameters = [leaf for sharding in local.spmd_parameters_shardings or () for leaf in _plain(sharding)]
    return Partitioned(local.to_string(style), of_parameters, of_results[1:] or of_results * len(results))


def _plain(proto: Any) -> list[Any]:
    """The sharding of each array, as an array of devices. Newer ones name mesh axes, and abort if asked for that."""
    sharding = xla_client.HloSharding.from_proto(proto)
    convert = getattr(xla_client.HloSharding, "v3_to_v2_sharding", lambda leaf: leaf)
    return [convert(leaf) for leaf in sharding.tuple_elements() or [sharding]]


def _let_batches_split(module: Any) -> None:
    """Say that a factorisation treats each matrix apart. The partitioner gathers the operands of an unknown call."""
    for op in _operations(module.operation):
        if op.name != "stablehlo.custom_call" or op.attributes["call_target_name"].value not in FACTORIZATIONS:
            continue
        if batch := op.operands[0].type.rank - 2:
            sides, factors = [[x.type for x in side] for side in (op.operands, op.results)], iter(ascii_letters)
            terms = ([" ".join(["...", *islice(factors, array.rank - batch)]) for array in side] for side in sides)
            rule = str_to_sdy_sharding_rule(" -> ".join(map(", ".join, terms)))
            op.attributes["sdy.sharding_rule"] = sdy_sharding_rule_to_mlir(rule, *sides)
            op.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(batch)})
            for key, side in zip(("operand_layouts", "result_layouts"), sides):  # it aborts without them
                orders: list[Any] = [np.arange(array.rank, dtype=np.int64)[::-1].copy() for array in side]
                layouts = [ir.DenseIntElementsAttr.get(order, type=ir.IndexType.get()) for order in orders]
                op.attributes[key] = ir.ArrayAttr.get(layouts)


def _add_failing_result(main: Any) -> None:
    """Make the compilation end in an error just after partitioning, in the one later pass that we leave on.

    XLA cannot be told to stop there, and without its other passes it aborts the process while it generates code.
    """
    end = main.entry_block.operations[len(main.entry_block.operations) - 1]
    with ir.InsertionPoint(end):
        matrix = mlir.ir_constant(np.zeros((2, 2), np.float32))
        types = [matrix.type, ir.RankedTensorType.get([2], ir.F32Type.get())]
        failing = stablehlo.CustomCallOp(types, [matrix], "Eigh", backend_config=ir.StringAttr.get(_STOP))
        results = [failing.results[1], *end.operands]
        func.ReturnOp(results)
    end.erase()
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(main.type.inputs, [x.type for x in results]))


@cache
def _client(count: int) -> Any:
    """Partitioning needs as many devices as the program has, and nothing of them. These never run anything."""
    for target in FACTORIZATIONS:
        xla_client.register_custom_call_as_batch_partitionable(target)
    return xla_client.make_cpu_client(num_devices=count)


def lower_hlo(
    context: Any, text: str, operands: Sequence[Any], prefix: str, lower: Callable[[int, Sequence[Any]], Sequence[Any]]
) -> list[Any]:
    """Emit a call of an HLO module. `lower(n, operands)` emits what each custom call to `prefix + n` stands for."""
    target = context.module_context
    code = _jax.mlir.hlo_to_stablehlo(xla_client.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    module = ir.Module.parse(code, context=target.context)
    calls = {
        int(name.removeprefix(prefix)): op
        for op in _operations(module.operation)
        if op.name == "stablehlo.custom_call" and (name := op.attributes["call_target_name"].value).startswith(prefix)
    }
    for number, op in sorted(calls.items()):
        with ir.InsertionPoint(op):
            results = list(lower(number, list(op.operands)))
            if isinstance(op.results[0].type, ir.TupleType):
                results = [stablehlo.tuple(results)]
        for old, new in zip(op.results, results, strict=True):
            old.replace_all_uses_with(new)
        op.erase()
    main = main_of(module)
    for key in ("arg_attrs", "res_attrs"):
        if key in main.attributes:
            del main.attributes[key]
    types = main.type.results
    name = mlir.merge_mlir_modules(target.module, "around_parts", module, target.symbol_table)
    return list(func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(operands)).results)


def _operations(parent: Any) -> Iterator[Any]:
    for region in parent.regions:
        for block in region:
            for op in block:
                yield op.operation
                yield from _operations(op.operation)


def spec_on(mesh: Any, sharding: Any) -> Any:
    """The partition spec that lays an array out as one of XLA's shardings does, or None if the mesh has none."""
    if sharding.is_replicated():
        return jax.P()
    if not sharding.is_tiled() or set(sharding.subgroup_types()) - {xla_client.OpSharding.Type.REPLICATED}:
        return None
    try:
        (spec,) = sharding_impls.parse_flatten_op_sharding(sharding, mesh)
    except (AssertionError, KeyError, ValueError, StopIteration):
        return None
    rank = len(sharding.tile_assignment_dimensions()) - sharding.replicate_on_last_tile_dim()
    found = jax.sharding.NamedSharding(mesh, spec)._to_xla_hlo_sharding(rank)
    return spec if _tiles_by_device(found) == _tiles_by_device(sharding) else None


def _tiles_by_device(sharding: Any) -> dict[int, tuple[int, ...]]:
    devices = np.array(sharding.tile_assignment_devices()).reshape(sharding.tile_assignment_dimensions())
    rank = devices.ndim - sharding.replicate_on_last_tile_dim()
    return {int(device): tile[:rank] for tile, device in np.ndenumerate(devices)}
