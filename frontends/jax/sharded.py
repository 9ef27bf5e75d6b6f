"""Sharded programs. XLA's partitioner gives one device's program; we compile its parts, and XLA runs the rest."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from hlo.builder import Builder
from hlo.errors import UnsupportedError
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax import private_sharding
from hlo.frontends.jax.launch import avals_of, platform_of
from hlo.frontends.jax.placement import PlacementWarning, is_on_host
from hlo.frontends.jax.recompiles import depth_of_caller
from hlo.ir import Module
from hlo.shape import Shape
from hlo.text.parser import parse

# Emits one device's program, given a context for it, its operands, the module, and its donations.
LowerLocal = Callable[[mlir.LoweringRuleContext, Sequence[Any], Module, list[tuple[int, int]]], Sequence[Any]]

_local_p = Primitive("hlo_local")  # one device's program, whatever its `rule` emits
_local_p.multiple_results = True
_local_p.def_effectful_abstract_eval(
    lambda *_, rule, results, ordered: ([jax_private.in_current_mesh(aval) for aval in results], set(ordered))
)
mlir.register_lowering(_local_p, lambda context, *operands, rule, **_: rule(context, operands), cacheable=False)


def lower_sharded(
    context: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    whole: Any,
    ordered: dict[Any, Any],
    name: str,
    lower_local: LowerLocal,
) -> Sequence[Any]:
    """Emit a call of `whole`, a StableHLO module that is written for arrays that span the devices.

    Before its arrays, the module takes and returns a token for each effect that is `ordered`.
    """
    count = private_sharding.device_count(context)
    effects, tokens = tuple(ordered), len(ordered)
    stated = [private_sharding.stated_sharding(operand) for operand in operands]
    wanted = private_sharding.wanted_shardings(private_sharding.main_of(whole).type.results)
    text, taken, returned = private_sharding.partition(whole, count, [None] * tokens + stated, wanted)
    module = _without_first_result(parse(jax_private.undisguise(text)))
    mesh, specs = _common_mesh([*taken[tokens:], *returned[tokens:]], count, private_sharding.mesh_of(context), name)
    in_specs, out_specs = tuple(specs[: len(operands)]), specs[len(operands) :]
    donations = _donations([*ordered.values(), *operands], module)
    unknown = [not (known or private_sharding.is_free_to_place(x)) for known, x in zip(stated, operands)]

    if platform_of(context) != "cpu":
        arrays = zip(operands, context.avals_in)
        operands = [jax_private.moved_to(context, x, aval, "device") if is_on_host(aval) else x for x, aval in arrays]

    def rule(local: mlir.LoweringRuleContext, shards: Sequence[Any]) -> Sequence[Any]:
        waiting = map(jax_private.tokens_of(local, effects).get, effects)
        results = lower_local(local, [*waiting, *shards], module, donations)
        jax_private.pass_on_tokens(local, dict(zip(effects, results)))
        return results[tokens:]

    def on_each_device(*shards: Any) -> list[Any]:
        results = tuple(avals_of(module.result_shape.elements[tokens:]))
        return list(_local_p.bind(*shards, rule=rule, results=results, ordered=effects))

    def spread(*arrays: Any) -> Any:
        checked = [
            _warn_if_moved(array, NamedSharding(mesh, spec), name) if is_unknown else array
            for array, spec, is_unknown in zip(arrays, in_specs, unknown)
        ]
        manual = jax.shard_map(on_each_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return manual(*checked)

    with jax.sharding.use_abstract_mesh(mesh):
        plain = context.replace(avals_in=list(map(jax_private.as_stored_aval, context.avals_in)), tokens_out=None)
        results = mlir.lower_fun(spread)(plain, *operands)
    context.tokens_out = plain.tokens_out
    return [jax_private.with_sharding_of(context, *pair) for pair in zip(results, context.avals_out)]


def _without_first_result(module: Module) -> Module:
    build, root = Builder(module.entry), module.entry.root
    module.entry.root = build.op("tuple", *(build.element(root, n) for n in range(1, len(root.shape.elements))))
    module.entry.remove_if_dead(root)
    module.result_shape = module.entry.root.shape
    return module


def _common_mesh(shardings: Sequence[Any], count: int, own: Any, name: str) -> tuple[Any, list[PartitionSpec]]:
    """A mesh on which each of these HLO shardings is a partition spec, and those specs."""
    for sizes, names in _candidate_meshes(count, own):
        mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes))
        specs = {sharding: private_sharding.spec_on(mesh, sharding) for sharding in set(shardings)}
        if all(spec is not None for spec in specs.values()):
            return mesh, [specs[sharding] for sharding in shardings]
    listed = ", ".join(sorted(set(map(str, shardings))))
    if "unreduced" in listed:
        raise UnsupportedError(f"{name} takes or returns an unreduced array; reshard it inside the function")
    raise UnsupportedError(f"{name} has shardings that no one mesh describes: {listed}")


def _candidate_meshes(count: int, own: Any) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """The program's own, and then those of prime axes, as a reshape can shard a result over a factor of an axis."""
    if own is not None and own.size == count:
        yield own.axis_sizes, own.axis_names
    for sizes in _factorisations(count):
        yield sizes, tuple(f"factor{number}" for number in range(len(sizes)))


def _factorisations(count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield ()
    for prime in range(2, count + 1):
        if count % prime == 0 and all(prime % divisor for divisor in range(2, prime)):
            yield from ((prime, *rest) for rest in _factorisations(count // prime))


def _donations(operands: Sequence[Any], module: Module) -> list[tuple[int, int]]:
    """The parameters and results that share buffers. Those that JAX leaves open, XLA pairs by size, in order."""
    parameters, results = [op.shape for op in module.entry.parameters], module.result_shape.elements
    pairs = {number: jax_private.donated_to(operand) for number, operand in enumerate(operands)}
    free: defaultdict[int, list[int]] = defaultdict(list)
    for number, shape in enumerate(results):
        if number not in pairs.values():
            free[shape.nbytes].append(number)
    for number, operand in enumerate(operands):
        if private_sharding.is_donor(operand) and free[parameters[number].nbytes]:
            pairs[number] = free[parameters[number].nbytes].pop(0)

    def fits(parameter: Shape, result: int) -> bool:
        return result < len(results) and parameter.compatible(results[result])

    found = {
        result: number for number, result in pairs.items() if result is not None and fits(parameters[number], result)
    }
    return [(number, result) for result, number in found.items()]


def _warn_if_moved(array: Any, assumed: NamedSharding, name: str) -> Any:
    """Inside another `jax.jit`, only XLA will know how an operand is sharded, and only once we are done."""
    shape = array.shape  # the callback must not keep the tracer

    def check(actual: jax.sharding.Sharding) -> None:
        if not actual.is_fully_replicated and actual.shard_shape(shape) != assumed.shard_shape(shape):
            warnings.warn(
                f"{name} is called inside another jax.jit, so it cannot see how its arguments are sharded, and one of "
                f"shape {shape} is moved between devices. Give it in_shardings, or put hlo_jit outermost.",
                PlacementWarning,
                stacklevel=depth_of_caller(),
            )

    jax.debug.inspect_array_sharding(array, callback=check)
    return jax.lax.optimization_barrier(array)  # or the assumed sharding would be forced on it before the check
