"""Hosted ops have no kernel of ours, and stay with JAX's runtime. This finds them, and splits a jaxpr around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.extend import core

from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax.linalg import is_compiled
from hlo.frontends.jax.placement import touches_host_memory
from hlo.frontends.jax.resume import Resumer
from hlo.frontends.jax.suspension import Finder
from hlo.ir import Frame, Instruction, Metadata
from hlo.passes.cuts.collectives import COLLECTIVES

_KINDS = {
    "callback": "pure_callback io_callback debug_callback debug_print buffer_callback check inspect_sharding",
    "token": "create_token after_all",
    "collective": "shard_map axis_index psum psum_invariant pmax pmin ppermute pbroadcast psend precv "
    "all_gather all_gather_invariant all_gather_reduced all_to_all ragged_all_to_all reduce_scatter "
    "unreduced_psum unreduced_pmax unreduced_pmin unreduced_reduce_scatter",
    "FFT": "fft",
    "matrix factorisation": "cholesky lu qr geqrf geqp3 householder_product svd eig eigh schur hessenberg "
    "tridiagonal spsolve",
    "foreign call": "ffi_call pallas_call custom_partitioning call_exported dot_product_attention_fwd_wrapper "
    "dot_product_attention_bwd_wrapper scaled_matmul_wrapper hlo_launch",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
HOSTED_NAMES = frozenset(name + suffix for name in _KIND_OF for suffix in ("", "_start", "_done")) - {"shard_map"}

# Primitives that only call a jaxpr, once every transform has been applied.
_CALLS = frozenset({"hlo_call", "jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"})


class Hosted(NamedTuple):
    """One hosted op: JAX's name for it, what kind it is, and the line that it came from."""

    name: str
    kind: str
    source: Frame | None

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})" + (f" at {self.source.file}:{self.source.line}" if self.source else "")


def hosted_op(op: Instruction) -> Hosted:
    """For an op that was found in HLO. It has JAX's name where the program asked for it by name."""
    name = op.metadata.op_name.rpartition("/")[2]
    kind = "collective" if op.opcode in COLLECTIVES else _KIND_OF.get(name, "foreign call")
    if _KIND_OF.get(name) != kind:
        name = op.attributes.get("custom_call_target", op.opcode)
    return Hosted(name, kind, op.metadata.source)


def _kind(equation: core.JaxprEqn) -> str | None:
    name = equation.primitive.name.removesuffix("_start").removesuffix("_done")
    if name in ("psum", "pmax", "pmin") and all(isinstance(axis, int) for axis in equation.params.get("axes", "?")):
        return None  # `vmap` has made it a reduction of one device's array
    if name in _KIND_OF:
        return _KIND_OF[name]
    if equation.effects and jax_private.calls_back(equation) and not _bodies(equation):
        return "callback"  # in the primitive's lowering
    # A primitive that is lowered for named platforms only is some library's way to call native code.
    return None if jax_private.has_generic_lowering(equation.primitive) else "foreign call"


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _bodies(equation: core.JaxprEqn) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(equation.params) if _is_jaxpr(leaf)]


def map_bodies(equation: core.JaxprEqn, change: Callable[[Any], Any]) -> core.JaxprEqn:
    bodies = {
        key: jax.tree.map(lambda leaf: change(leaf) if _is_jaxpr(leaf) else leaf, value)
        for key, value in equation.params.items()
        if any(map(_is_jaxpr, jax.tree.leaves(value)))
    }
    rebuilt: core.JaxprEqn = equation.replace(params=equation.params | bodies)
    return rebuilt


def _closed(jaxpr: Any) -> Any:
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


class Splitter:
    """Rewrites a jaxpr so that JAX runs the hosted ops and the control flow around them, and we run all else.

    `make_call` gives the primitive and parameters of an equation that runs a closed jaxpr without hosted ops.
    Afterwards `hosted` lists the ops that were left.
    """

    def __init__(
        self, platform: str, devices: int, make_call: Callable[[Any], tuple[core.Primitive, dict[str, Any]]]
    ) -> None:
        self._devices = devices
        self.hosted: list[Hosted] = []
        self._platform = platform
        self._make_call = make_call
        self._needs_split: dict[Any, bool] = {}
        self._resumer = Resumer(Finder(_kind, self._callee, self._stands_apart))

    def is_hosted(self, equation: core.JaxprEqn) -> bool:
        """Whether JAX's own rule for the platform has to lower the equation."""
        return _kind(equation) is not None and not is_compiled(equation, self._platform)

    def _cut_for(self, equation: core.JaxprEqn) -> str | None:
        """The kind of hosted op that the equation is, if the jaxpr has to be split around it."""
        kind = _kind(equation) if self.is_hosted(equation) else None
        if kind == "collective" and self._devices == 1:
            return None  # it is dropped from the HLO
        # A CPU has one memory, and JAX ignores these there too.
        if kind is None and self._platform != "cpu" and touches_host_memory(equation) and not _bodies(equation):
            return "host memory"
        return kind

    def needs_split(self, jaxpr: Any) -> bool:
        if jaxpr not in self._needs_split:
            self._needs_split[jaxpr] = any(map(self._stands_apart, jaxpr.eqns))
        return self._needs_split[jaxpr]

    def _stands_apart(self, equation: core.JaxprEqn) -> bool:
        if (platforms := equation.params.get("branches_platforms")) is not None:
            return platforms[self._branch(platforms)] is not None or self.needs_split(self._callee(equation))
        return self._cut_for(equation) is not None or any(map(self.needs_split, _bodies(equation)))

    def _branch(self, platforms: Any) -> int:
        """Which branch of `lax.platform_dependent` runs here. Neutral lowering can only take the default one."""
        chosen = (number for number, names in enumerate(platforms) if names is None or self._platform in names)
        return next(chosen, len(platforms) - 1)

    def _callee(self, equation: core.JaxprEqn) -> Any:
        """The jaxpr that the equation does nothing but call, on its last operands."""
        if (platforms := equation.params.get("branches_platforms")) is not None:
            return equation.params["branches"][self._branch(platforms)]
        if equation.primitive.name == "check" and equation.params["debug"]:  # it does nothing outside `checkify`
            return jax.make_jaxpr(lambda: ())()
        return _closed(_bodies(equation)[0]) if equation.primitive.name in _CALLS else None

    def split(self, jaxpr: Any, caller: tuple[Frame, ...] = ()) -> Any:
        closed = _closed(jaxpr)
        constants = dict(zip(closed.jaxpr.constvars, closed.consts))
        flat: list[tuple[core.JaxprEqn, tuple[Frame, ...] | None]] = []
        results = self._inline(closed.jaxpr, {}, constants, caller, flat)
        equations = self._group(flat, results, closed.jaxpr.debug_info.with_unknown_names())
        rebuilt = closed.jaxpr.replace(constvars=list(constants), eqns=equations, outvars=results)
        if closed is jaxpr:
            return core.ClosedJaxpr(rebuilt, list(constants.values()))
        if not constants:
            return rebuilt
        # An open jaxpr has no place for constants, so it calls a closed one.
        primitive, params = self._make_call(core.ClosedJaxpr(rebuilt, list(constants.values())))
        outputs = [jax_private.new_variable(atom.aval) for atom in results]
        call = core.new_jaxpr_eqn(jaxpr.invars, outputs, primitive, params, jaxpr.effects)
        return jaxpr.replace(eqns=[call], outvars=outputs)

    def _inline(
        self, jaxpr: Any, names: dict[Any, Any], constants: dict[Any, Any], caller: tuple[Frame, ...], flat: list[Any]
    ) -> list[Any]:
        """Append the equations to `flat`, with calls of hosted ops opened. One that stands apart gets its frames."""

        def renamed(atoms: Any) -> list[Any]:
            return [atom if isinstance(atom, core.Literal) else names.get(atom, atom) for atom in atoms]

        for equation in jaxpr.eqns:
            operands = renamed(equation.invars)
            frames = (*_frames(equation), *caller) if self._stands_apart(equation) else None
            if frames is not None and (callee := self._callee(equation) or self._resumer.rewrite(equation)) is not None:
                if equation.primitive.name == "remat2":
                    operands = _behind_barrier(equation, operands, frames, flat)
                inner = dict(zip(reversed(callee.jaxpr.invars), reversed(operands)))
                for variable, value in zip(callee.jaxpr.constvars, callee.consts):
                    inner[variable] = jax_private.new_variable(variable.aval)
                    constants[inner[variable]] = value
                outputs = self._inline(callee.jaxpr, inner, constants, frames, flat)
            else:
                outputs = [jax_private.new_variable(variable.aval) for variable in equation.outvars]
                flat.append((equation.replace(invars=operands, outvars=outputs), frames))
            names.update(zip(equation.outvars, outputs))
        return renamed(jaxpr.outvars)

    def _group(self, flat: list[Any], results: list[Any], debug_info: Any) -> list[core.JaxprEqn]:
        """Gather our equations into calls. Each waits until a hosted op needs it, so that the calls are few."""
        steps: list[Any] = []  # a list of our equations, or one of JAX's
        waiting: list[core.JaxprEqn] = []
        promised: set[Any] = set()
        for equation, frames in flat:
            if frames is None:
                waiting.append(equation)
                promised.update(equation.outvars)
                continue
            if not promised.isdisjoint(_variables(equation.invars)):
                steps.append(waiting)
                waiting, promised = [], set()
            steps.append(self._host(equation, frames))
        steps.append(waiting)

        needed = set(_variables(results))
        equations = []
        for step in reversed(steps):
            equation = self._call(step, needed, debug_info) if isinstance(step, list) else step
            if equation is not None:
                needed.update(_variables(equation.invars))
                equations.append(equation)
        return equations[::-1]

    def _host(self, equation: core.JaxprEqn, frames: tuple[Frame, ...]) -> core.JaxprEqn:
        kind = self._cut_for(equation)
        if kind is not None and equation.primitive.name != "shard_map":
            self.hosted.append(Hosted(equation.primitive.name, kind, Metadata(frames=frames).source))
            return equation
        return map_bodies(equation, lambda body: self.split(body, frames))

    def _call(self, equations: list[core.JaxprEqn], needed: set[Any], debug_info: Any) -> core.JaxprEqn | None:
        defined = dict.fromkeys(variable for equation in equations for variable in equation.outvars)
        outputs = [variable for variable in defined if variable in needed]
        if not outputs:
            return None
        read = dict.fromkeys(variable for equation in equations for variable in _variables(equation.invars))
        inputs = [variable for variable in read if variable not in defined]
        effects = frozenset().union(*(equation.effects for equation in equations))
        primitive, params = self._make_call(_closed(core.Jaxpr((), inputs, outputs, equations, effects, debug_info)))
        first = equations[0]
        return core.new_jaxpr_eqn(inputs, outputs, primitive, params, effects, first.source_info, first.ctx)


def _behind_barrier(
    checkpoint: core.JaxprEqn, operands: list[Any], frames: tuple[Frame, ...], flat: list[Any]
) -> list[Any]:
    """Opening a checkpoint keeps its barrier, without which its second computation would be merged with the first."""
    wanted = checkpoint.params["prevent_cse"]
    flags = wanted if isinstance(wanted, tuple) else (wanted,) * len(operands)
    held = list(dict.fromkeys(_variables(compress(operands, flags))))
    if not (held and checkpoint.params["differentiated"]):
        return operands
    barrier = jax_private.new_barrier(held, checkpoint)
    flat.append((barrier, frames))
    released = dict(zip(held, barrier.outvars))
    return [released[x] if flag and isinstance(x, core.Var) else x for x, flag in zip(operands, flags)]


def _variables(atoms: Any) -> Iterator[core.Var]:
    return (atom for atom in atoms if not isinstance(atom, core.Literal))


def _frames(equation: core.JaxprEqn) -> Iterator[Frame]:
    for frame in jax_private.user_frames(equation):
        yield Frame(frame.file_name, frame.start_line, frame.start_column, frame.function_name)
