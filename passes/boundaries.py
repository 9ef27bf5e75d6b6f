"""What must hold of a module at the end of each stage of the pipeline. Each function gives what breaks it."""

from collections.abc import Iterator

from hlo.ir import Instruction, Module
from hlo.passes.expand.core import EXPANDED_OPCODES
from hlo.passes.fusion.outline import is_fusible, scheduled_computations


def _everywhere(module: Module) -> Iterator[Instruction]:
    return (op for computation in module.computations() for op in computation.instructions)


def _launched(module: Module) -> Iterator[Instruction]:
    return (op for computation in scheduled_computations(module) for op in computation.instructions)


def calls_and_fusions(module: Module) -> Iterator[Instruction]:
    return (op for op in _everywhere(module) if op.opcode in ("call", "fusion"))


def unexpanded(module: Module) -> Iterator[Instruction]:
    return (op for op in _everywhere(module) if op.opcode in EXPANDED_OPCODES)


def unfused(module: Module) -> Iterator[Instruction]:
    plumbing = ("constant", "get-tuple-element")
    return (op for op in _launched(module) if is_fusible(op) and op.opcode not in plumbing)


def out_of_order(module: Module) -> Iterator[Instruction]:
    for computation in scheduled_computations(module):
        done: set[Instruction] = set()
        for op in computation.instructions:
            if not module.is_scheduled or not done.issuperset(op.operands):
                yield op
            done.add(op)
