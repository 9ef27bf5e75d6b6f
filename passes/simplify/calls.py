"""Flattens the call graph, so that a pass sees the whole program and may change a body without affecting another."""

from collections.abc import Callable

from hlo.ir import NO_METADATA, Computation, Instruction, Module
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import discard
from hlo.passes.simplify.rewriter import in_layout_of

_CONTROL_FLOW = ("while", "conditional")


def inline_calls(module: Module, options: Options) -> bool:
    """Ensures that no `call` is left."""
    return _inline_all(module, "call")


def defuse(module: Module, options: Options) -> bool:
    """Ensures that no `fusion` is left, so that our own cost model decides what to fuse."""
    return _inline_all(module, "fusion")


def _inline_all(module: Module, opcode: str) -> bool:
    if not _has(module, (opcode,)):
        return False
    module.is_scheduled = False
    # Callers first: each instruction is then copied once, however deep it is.
    pending, seen = [module.entry], {module.entry}
    while pending:
        computation = pending.pop()
        calls = [instruction for instruction in computation.instructions if instruction.opcode == opcode]
        while calls:
            calls += (copy for copy in _inline_call(computation, calls.pop()) if copy.opcode == opcode)
        for instruction in computation.instructions:
            for callee in instruction.callees():
                if callee not in seen:
                    seen.add(callee)
                    pending.append(callee)
    return True


def _inline_call(computation: Computation, call: Instruction) -> list[Instruction]:
    """Replace a call or a fusion by a copy of its body, and return the new instructions."""
    (callee,) = call.callees()
    copies = {p: in_layout_of(p, argument, computation) for p, argument in zip(callee.parameters, call.operands)}
    added = []
    for instruction in callee.post_order():
        if instruction not in copies:
            copy = copies[instruction] = computation.add(instruction.clone([copies[o] for o in instruction.operands]))
            if call.opcode == "call" and call.metadata.op_name:
                _put_in_scope(copy, call.metadata.op_name)
            if copy.metadata == NO_METADATA:
                copy.metadata = call.metadata
            elif not copy.metadata.frames:  # JAX gives no frames to the ops inside its own functions
                copy.metadata = copy.metadata._replace(frames=call.metadata.frames)
            added.append(copy)
    computation.replace_uses(call, in_layout_of(call, copies[callee.root], computation))
    discard(computation, call)
    return added


def _put_in_scope(copy: Instruction, scope: str) -> None:
    """JAX names an op from the start of its own function, which may be called in several scopes."""
    pending = [copy]

    def own(body: Computation) -> Computation:
        body = body.clone()
        pending.extend(body.instructions)
        return body

    while pending:
        instruction = pending.pop()
        if name := instruction.metadata.op_name:
            instruction.metadata = instruction.metadata._replace(op_name=f"{scope}/{name.removeprefix(f'{scope}/')}")
        _replace_bodies(instruction, own)


def _replace_bodies(instruction: Instruction, replacement: Callable[[Computation], Computation]) -> None:
    for key, value in instruction.attributes.items() if instruction.opcode in _CONTROL_FLOW else ():
        if type(value) is Computation:
            instruction.attributes[key] = replacement(value)
        elif key == "branch_computations":
            instruction.attributes[key] = tuple(map(replacement, value))


def flatten_call_graph(module: Module, options: Options) -> bool:
    """Ensures that the computations of each `while` and `conditional` are used nowhere else."""
    if not _has(module, _CONTROL_FLOW):
        return False
    everything = [instruction for computation in module.computations() for instruction in computation.instructions]
    taken = dict.fromkeys(callee for i in everything if i.opcode not in _CONTROL_FLOW for callee in i.callees())
    pending = [module.entry, *taken]
    changed = False

    def own(computation: Computation) -> Computation:
        nonlocal changed
        if computation in taken:
            computation, changed = computation.clone(), True
        taken[computation] = None
        pending.append(computation)
        return computation

    while pending:
        for instruction in pending.pop().instructions:
            _replace_bodies(instruction, own)
    return changed


def _has(module: Module, opcodes: tuple[str, ...]) -> bool:
    return any(i.opcode in opcodes for computation in module.computations() for i in computation.instructions)
