"""Every use of a private JAX name by the front end. All of it holds on JAX 0.10 to 0.12."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np
from jax._src import callback, checkify, core, debugging, dispatch, pjit, sharding_impls, source_info_util
from jax._src.interpreters import ad, batching, mlir, partial_eval
from jax._src.lax import lax
from jax._src.lax.control_flow import conditionals
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo as stablehlo
from jax._src.state import discharge

from hlo.frontends.jax import linalg
from hlo.frontends.jax.special import narrow_erfc

source_info_util.register_exclusion(f"{Path(__file__).parents[2]}/")  # locations name the user's lines, not ours

NEUTRAL = "neutral"  # a platform that JAX does not know, so that it uses its generic rules whatever the host has


class Host(NamedTuple):
    """The module that a jaxpr is called from. Hosted ops that are met in the jaxpr are lowered for its platform."""

    context: Any
    names: Collection[str]  # of the primitives that may be hosted, besides those with no generic lowering
    is_hosted: Callable[[Any], bool]  # for an equation
    met: list[Any]  # those that were


def jaxpr_to_hlo(jaxpr: Any, name: str, host: Host | None = None) -> str:
    """Unoptimised HLO text with source locations."""
    module = jaxpr_to_stablehlo(jaxpr, name, host)
    computation = _jax.mlir.mlir_module_to_xla_computation(mlir.module_to_bytecode(module))
    style = xla_client.hlo.HloPrintOptions.short_parsable()
    style.print_metadata = True
    # The conversion gives a transposed result another layout, but JAX's arrays are row-major, which is the default.
    style.include_layout_in_shapes = bool(host and host.met)  # a library's call has layouts of its own
    header, body = computation.as_hlo_module().to_string(style).split("\n", 1)
    return str(header.partition(",")[0]) + "\n" + undisguise(body)


def jaxpr_to_stablehlo(jaxpr: Any, name: str, host: Host | None) -> Any:
    overrides: Any = (
        (pjit.sharding_constraint_p, _lower_constraint),
        (pjit.reshard_p, _lower_constraint),
        (pjit.layout_constraint_p, lambda _, x, **__: [x]),
        (lax.add_p, partial(_lower_unfolded, "add")),
        (lax.sub_p, partial(_lower_unfolded, "subtract")),
        (jax.lax.erfc_p, _lower_erfc),
        *linalg.LOWERINGS,
    )
    if not (host and is_partitioned_automatically(host.context)):  # the generic rule multiplies by every group
        overrides += ((lax.ragged_dot_general_p, lax._ragged_dot_general_lower),)
    if host:
        overrides = (*_rules_for_host(host, dict(overrides)), *overrides)
    signature = {"in_avals": jaxpr.in_avals}
    if jax.__version_info__ >= (0, 11):
        signature["out_avals"] = jaxpr.out_avals
    with _jax.TracebackScope():  # hides who called, so that the text depends on the function alone
        lowered = mlir.lower_jaxpr_to_module(
            name,
            jaxpr,
            num_const_args=0,
            ordered_effects=list(tokens_of(host.context, jaxpr.effects)) if host else [],
            platforms=(NEUTRAL,),
            backend=None,
            axis_context=host.context.module_context.axis_context if host else sharding_impls.ShardingContext(1),
            donated_args=[False] * len(jaxpr.in_avals),
            arg_names=jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals)),
            lowering_parameters=mlir.LoweringParameters(overrides, hoist_constants_as_args=False),
            **signature,
        )
    return lowered.module


def _lower_constraint(context: Any, x: Any, **params: Any) -> Any:
    if not is_partitioned_automatically(context):
        return [x]
    return mlir._lowerings[context.primitive].rule(
        context, x, **params | {"layout": None} if "layout" in params else params
    )


def _rules_for_host(host: Host, ours: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    (platform,) = host.context.platforms or host.context.module_context.platforms
    for primitive in {*mlir._lowerings, *mlir._platform_specific_lowerings[platform]}:
        if primitive.name in host.names or primitive not in mlir._lowerings:
            yield primitive, partial(_lower_if_hosted, host, platform, ours.get(primitive))
    yield conditionals.platform_index_p, partial(_lower_for_platform, host, platform)
    yield conditionals.cond_p, partial(_lower_cond, platform)


def _lower_if_hosted(host: Host, platform: str, ours: Any, context: Any, *operands: Any, **params: Any) -> Any:
    inputs, outputs = ([*map(core.Var, avals)] for avals in (context.avals_in, context.avals_out))
    equation = core.new_jaxpr_eqn(inputs, outputs, context.primitive, params, core.no_effects)
    if not host.is_hosted(equation):
        return (ours or mlir._lowerings[context.primitive].rule)(context, *operands, **params)
    host.met.append(equation)
    return _lower_for_platform(host, platform, context, *operands, **params)


def _lower_for_platform(host: Host, platform: str, context: Any, *operands: Any, **params: Any) -> Any:
    outer = host.context.module_context
    shared = {name: getattr(outer, name) for name in ("backend", "keepalives", "host_callbacks")}
    plain = mlir.LoweringParameters(hoist_constants_as_args=False)
    module = context.module_context.replace(platforms=(platform,), lowering_parameters=plain, **shared)
    entry = mlir._platform_specific_lowerings[platform].get(context.primitive) or mlir._lowerings[context.primitive]
    on_platform = context.replace(module_context=module, platforms=None)
    results = entry.rule(on_platform, *operands, **params)
    context.tokens_out = on_platform.tokens_out
    return results


def _lower_cond(platform: str, context: Any, index: Any, *operands: Any, **params: Any) -> Any:
    """`lax.platform_dependent` takes the branch of the real platform."""
    if (platforms := params.get("branches_platforms")) is None:
        return mlir._lowerings[context.primitive].rule(context, index, *operands, **params)
    branch = next(body for body, names in zip(params["branches"], platforms) if names is None or platform in names)
    inner = context.replace(avals_in=context.avals_in[1:])
    results = lower_inline(inner, branch, operands, "platform_dependent")
    context.tokens_out = inner.tokens_out
    return results


_UNFOLDED = re.compile(r' custom-call\(([^()]*)\), custom_call_target="unfolded (\w+)"')


def undisguise(text: str) -> str:
    return _UNFOLDED.sub(r" \2(\1)", text)


def _lower_unfolded(opcode: str, context: Any, *operands: Any) -> Any:
    """The conversion to HLO turns `x + 0.0` into `x`, which is wrong at -0.0. So floats cross it as a custom call."""
    # The partitioner could not split a custom call, so there the sum is left to fold, as under `jax.jit`.
    if not jax.dtypes.issubdtype(context.avals_out[0].dtype, np.floating) or is_partitioned_automatically(context):
        return mlir._lowerings[context.primitive].rule(context, *operands)

    def disguised(x: Any, y: Any) -> Any:
        return stablehlo.CustomCallOp([x.type], [x, y], f"unfolded {opcode}").result

    return lax._nary_lower_hlo(disguised, context, *operands)


def _lower_erfc(context: Any, x: Any, **params: Any) -> Any:
    if context.avals_out[0].dtype.itemsize == 2:
        return mlir.lower_fun(narrow_erfc, multiple_results=False)(context, x)
    return mlir._lowerings[context.primitive].rule(context, x, **params)


def open_trace(traced: Any) -> tuple[Any, list[Any]]:
    """The jaxpr of a `jax.stages.Traced`, with what it closes over as its first inputs; and those values."""
    jaxpr, constants = hoist_constants(traced.jaxpr, {})
    return jaxpr, [*constants, *traced._consts]


def hoist_constants(jaxpr: Any, done: dict[Any, tuple[Any, list[Any]]]) -> tuple[Any, list[Any]]:
    """A nested `jax.jit` keeps its own constants, which would otherwise reach us as text."""
    if jaxpr in done:
        return done[jaxpr]
    variables, constants, equations = list(jaxpr.jaxpr.constvars), list(jaxpr.consts), list(jaxpr.eqns)
    known = dict(zip(map(id, constants), variables))
    for number, equation in enumerate(equations):
        if equation.primitive is not pjit.jit_p:
            continue
        inner, values = hoist_constants(equation.params["jaxpr"], done)
        for value, aval in zip(values, inner.in_avals):
            if id(value) not in known:
                variables.append(known.setdefault(id(value), core.Var(aval)))
                constants.append(value)
        if values:
            unset = {"in_shardings": sharding_impls.UNSPECIFIED, "in_layouts": None, "donated_invars": False}
            params = {key: (unset[key],) * len(values) + tuple(equation.params[key]) for key in unset}
            operands = [*(known[id(value)] for value in values), *equation.invars]
            equations[number] = equation.replace(invars=operands, params=equation.params | params | {"jaxpr": inner})
    done[jaxpr] = jaxpr, []
    if constants:
        inputs, info = jaxpr.jaxpr.invars, jaxpr.jaxpr.debug_info
        named = info._replace(arg_names=("",) * len(variables) + tuple(info.safe_arg_names(len(inputs))))
        opened = jaxpr.jaxpr.replace(constvars=[], invars=[*variables, *inputs], eqns=equations, debug_info=named)
        done[jaxpr] = jax.extend.core.ClosedJaxpr(opened, ()), constants
    return done[jaxpr]


def live_inputs(traced: Any) -> list[bool]:
    """Which inputs of `open_trace`'s jaxpr are still operands of a call of it, once `jax.jit` has dropped dead code."""
    jaxpr, _ = open_trace(traced)
    if traced._params["keep_unused"]:
        return [True] * len(jaxpr.in_avals)
    return list(partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))[1])


def is_staging() -> bool:
    """Whether a function under `jax.jit` is being traced. `disable_jit` and `jax_debug_nans` just call it."""
    return not (jax.config.jax_disable_jit or core.trace_state_clean())


def new_variable(aval: Any) -> Any:
    return core.Var(aval)


def user_frames(equation: Any) -> Iterator[Any]:
    """The frames outside JAX that led to an equation, innermost first."""
    return source_info_util.user_frames(equation.source_info.traceback)


def inner_jaxprs(jaxpr: Any) -> Iterator[Any]:
    return core.subjaxprs(jaxpr)


def tokens_of(context: Any, effects: Collection[Any]) -> dict[Any, Any]:
    """For each of these effects that is ordered, the token that it waits for. The context has its neighbours' too."""
    return {effect: token for effect, token in context.tokens_in.items() if effect in effects}


def pass_on_tokens(context: Any, tokens: dict[Any, Any]) -> None:
    context.tokens_out = context.tokens_in.update_tokens(mlir.TokenSet(tokens))


def calls_back(equation: Any) -> bool:
    kinds = (callback.IOEffect, callback.OrderedIOEffect, debugging.DebugEffect, debugging.OrderedDebugEffect)
    return any(isinstance(effect, kinds) for effect in equation.effects)


def new_barrier(operands: Sequence[Any], like: Any) -> Any:
    """An equation of `lax.optimization_barrier`, with the source of another."""
    results = [core.Var(operand.aval) for operand in operands]
    barrier = lax.optimization_barrier_p
    return core.new_jaxpr_eqn(list(operands), results, barrier, {}, core.no_effects, like.source_info, like.ctx)


def as_stored_aval(aval: Any) -> Any:
    """The type of an array as it lies in the device's memory, with no mesh."""
    physical = core.physical_aval(aval)
    return core.ShapedArray(physical.shape, physical.dtype)


def in_current_mesh(aval: Any) -> Any:
    return aval.update(sharding=jax.sharding.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P()))


def with_sharding_of(context: Any, value: Any, aval: Any) -> Any:
    """On an Explicit mesh, constrain a value to the sharding that its type states."""
    return mlir.lower_with_sharding_in_types(context, value, aval)


def moved_to(context: Any, value: Any, aval: Any, memory_kind: str) -> Any:
    return mlir.wrap_with_memory_kind(context.module_context, value, memory_kind, aval)


def is_exporting(context: Any) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def has_generic_lowering(primitive: Any) -> bool:
    return primitive in mlir._lowerings


def lower_inline(context: Any, jaxpr: Any, operands: Sequence[Any], name: str) -> Any:
    """Lower a jaxpr as part of the module that `context` is building."""
    return mlir.core_call_lowering(context, *operands, name=name, call_jaxpr=jaxpr)


def lower_host_call(
    context: Any, function: Callable[..., Sequence[Any]], operands: Sequence[Any], has_side_effect: bool
) -> Any:
    """Emit a call of `function` on NumPy arrays. `jax.pure_callback` would make JAX arrays, which can deadlock."""
    results, _, _ = callback.emit_python_callback(
        context,
        lambda *arrays: tuple(function(*arrays)),
        None,
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=has_side_effect,
        returns_token=False,
        sharding=callback._callback_op_sharding(context.module_context.axis_context, None, context.avals_out),
    )
    return results


def donated_to(operand: Any) -> int | None:
    """If an MLIR value is an argument that JAX donates, the number of the result that JAX gives its buffer to."""
    if not isinstance(operand, ir.BlockArgument):
        return None
    attributes: Any = operand.owner.owner.attributes
    if "arg_attrs" not in attributes:
        return None
    own = attributes["arg_attrs"][operand.arg_number]
    return int(own["tf.aliasing_output"].value) if "tf.aliasing_output" in own else None


def is_partitioned_automatically(context: Any) -> bool:
    """Whether the code being lowered spans several devices and is not inside a `shard_map` over all of them."""
    axes = context.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    return bool(axes.num_devices > 1)


def register_call_rules(primitive: Any) -> None:
    """Make a primitive with a `call_jaxpr` parameter transform as a call does: into more calls of itself."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)
    checkify.error_checks[primitive] = partial(_checkify_call, primitive)
    if jax.__version_info__ >= (0, 11):
        jax.extend.core.register_call_primitive_rules(primitive)
        return
    primitive.multiple_results = True
    primitive.def_impl(lambda *args, call_jaxpr, **_: core.jaxpr_as_fun(call_jaxpr)(*args))
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, core.positional_effects(call_jaxpr))
    )
    ad.primitive_jvps[primitive] = partial(_jvp_of_call, primitive)
    ad.fancy_transposes[primitive] = partial(_transpose_of_call, primitive)
    batching.fancy_primitive_batchers[primitive] = partial(_batch_of_call, primitive)
    discharge.register_discharge_rule(primitive)(partial(_discharge_of_call, primitive))
    tables: Any = partial_eval.dce_rules, partial_eval.partial_eval_jaxpr_custom_rules
    for rules in tables:
        rules[primitive] = rules[core.closed_call_p]


def _checkify_call(primitive: Any, *args: Any, call_jaxpr: Any, **params: Any) -> Any:
    first = len(args) - len(call_jaxpr.in_avals)
    *context, error, enabled = args[:first]  # JAX 0.10 has no context
    flags, error_tree = jax.tree.flatten(error)
    operands = [*flags, *args[first:]]
    checkify_jaxpr: Any = checkify.jaxpr_to_checkify_jaxpr
    checked, out_tree, _ = checkify_jaxpr(*context, call_jaxpr, enabled, error_tree, *map(jax.typeof, operands))
    return out_tree.unflatten(primitive.bind(*operands, call_jaxpr=checked, **params))


# The rules below serve JAX 0.10 alone.


def _jvp_of_call(primitive: Any, primals: Any, tangents: Any, *, call_jaxpr: Any, **params: Any) -> Any:
    """Two calls, of which the second is linear, so that reverse mode needs no rule to split them."""
    live = [type(tangent) is not ad.Zero for tangent in tangents]
    linearized: Any = ad.linearize_jaxpr(call_jaxpr, live, is_vjp=False)
    forward, _, live_out, forwarded, linear = linearized
    outputs = iter(primitive.bind(*primals, call_jaxpr=forward, **params))
    results = [next(outputs) for _ in call_jaxpr.out_avals]
    inputs = [*call_jaxpr.consts, *primals]
    residuals = [next(outputs) if source is None else inputs[source] for source in forwarded]
    changes = iter(primitive.bind(*residuals, *compress(tangents, live), call_jaxpr=linear, **params))
    return results, [
        next(changes) if is_live else ad.Zero(aval.to_tangent_aval())
        for aval, is_live in zip(call_jaxpr.out_avals, live_out)
    ]


def _transpose_of_call(primitive: Any, cotangents: Any, *args: Any, call_jaxpr: Any, **params: Any) -> None:
    known, kinds = ad.project_accums(args)
    inputs, tree = jax.tree.flatten((known, cotangents))
    transposed, out_tree = pjit._transpose_jaxpr_fancy(call_jaxpr, tree, tuple(map(jax.typeof, inputs)), kinds)
    for arg, cotangent in zip(args, out_tree.unflatten(primitive.bind(*inputs, call_jaxpr=transposed, **params))):
        if isinstance(arg, ad.ValAccum):
            arg.accum(cotangent)


def _batch_of_call(primitive: Any, axis: Any, args: Any, dims: Any, *, call_jaxpr: Any, **params: Any) -> Any:
    batched, out_dims = batching.batch_jaxpr2(call_jaxpr, axis, tuple(dims))
    return primitive.bind(*args, call_jaxpr=batched, **params), list(out_dims)


def _discharge_of_call(primitive: Any, avals: Any, _: Any, *args: Any, call_jaxpr: Any, **params: Any) -> Any:
    outputs = iter(primitive.bind(*args, call_jaxpr=discharge.discharge_state(call_jaxpr), **params))
    results = [next(outputs) for _ in call_jaxpr.out_avals]
    return [next(outputs) if isinstance(aval, jax.ref.AbstractRef) else None for aval in avals], results
