"""`--bisect`: finds the rewrite, and the pass or the kernel, that first changes a module's result."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from hlo.backends.diagnostics import is_our_fault
from hlo.backends.interface import kernel_backend
from hlo.backends.plan import make_program
from hlo.backends.reference import interpreter
from hlo.backends.runtime.executable import Executable, Signature
from hlo.comparison import find_mismatch
from hlo.errors import InternalError
from hlo.evaluate import Value, evaluate_instruction, flatten, unflatten
from hlo.frontends.opt.trial import Trial
from hlo.ir import Computation, Instruction, Module, branches
from hlo.passes import pipeline
from hlo.passes.fuel import Fuel
from hlo.passes.manager import pass_that_raised


def bisect(trial: Trial) -> str:
    everything = Fuel()
    failure = trial.failure(everything)
    if failure is None:
        return f"{trial.backend} and {trial.reference} agree, so there is nothing to bisect\n"

    count = len(everything.spent)
    needed = bisect_left(range(count), True, key=lambda limit: trial.failure(Fuel(limit)) is not None)
    if needed:
        name, instruction = everything.spent[needed - 1]
        rewrite = f"{name} on {instruction} (number {needed} of {count})"
    else:
        rewrite = "none; it fails with every optional rewrite left out"
    return f"failure: {failure.message}\npass: {_first_wrong_step(trial, needed)}\nrewrite: {rewrite}\n"


def _first_wrong_step(trial: Trial, fuel: int) -> str:
    """Interprets the module after each pass, since a sound rewrite may only lay bare a fault that comes later."""

    def is_wrong(module: Module) -> bool:
        return trial.mismatch(interpreter.load(module)(trial.inputs)) is not None

    def check(module: Module, name: str, seconds: float, changed: bool) -> None:
        if changed and is_wrong(module):
            raise InternalError("it changed the result")

    if is_wrong(trial.job.module):
        return "none; our interpreter already disagrees on the module as it was read"
    try:
        executable = trial.job.compile(trial.backend, Fuel(fuel), check)
    except Exception as error:
        if not is_our_fault(error):
            raise
        return pass_that_raised(error) or "none; every pass keeps the result, and then making the kernels fails"
    culprit = _wrong_kernel(trial, executable) if executable.program else None
    where = f"the kernel for {culprit.describe()}" if culprit else "buffer assignment or the way that kernels are run"
    return f"none; every pass keeps the result, and the fault is in {where}"


def _wrong_kernel(trial: Trial, executable: Executable) -> Instruction | None:
    """Runs each fusion alone, on the operands that the interpreter gives it."""
    entry, inputs = executable.module.entry, iter(trial.inputs)
    arguments = [unflatten(parameter.shape, inputs) for parameter in entry.parameters]
    for fusion, operands, expected in _fusion_calls(entry, arguments):
        try:
            actual = _alone(fusion, executable)(*operands)
        except Exception as error:
            if not is_our_fault(error):
                raise
            return fusion
        if find_mismatch(actual, list(flatten(expected)), trial.tolerance):
            return fusion
    return None


def _fusion_calls(computation: Computation, arguments: list[Value]) -> Iterator[tuple[Instruction, list[Value], Value]]:
    """Each fusion with its operands and its result. Of a loop, this sees the first trip."""
    values = dict(zip(computation.parameters, arguments))
    for instruction in computation.post_order():
        if instruction.opcode == "parameter":
            continue
        operands = [values[operand] for operand in instruction.operands]
        values[instruction] = evaluate_instruction(instruction, operands)
        if instruction.opcode == "fusion":
            yield instruction, operands, values[instruction]
        elif instruction.opcode == "while":
            for callee in instruction.callees():
                yield from _fusion_calls(callee, operands)
        elif instruction.opcode == "conditional":
            for branch, operand in zip(branches(instruction), operands[1:]):
                yield from _fusion_calls(branch, [operand])


def _alone(fusion: Instruction, whole: Executable) -> Executable:
    entry = Computation("alone")
    entry.root = entry.add(fusion.clone([entry.add_parameter(operand.shape) for operand in fusion.operands]))
    module = Module("alone", entry, fusion.shape).clone()
    options = replace(whole.options, fuel=Fuel(0))
    pipeline.run_passes(module, ["copy-insertion", "fusion-wrapper", "hlo-memory-scheduler"], options)
    program = make_program(module, kernel_backend(whole.backend), options)
    return Executable(module, Signature.of(module), whole.backend, options, program)
