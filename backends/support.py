"""Refuses, by name and before any pass runs, what parses and prints but cannot run."""

from hlo.backends.interface import Backend, KernelBackend, ModuleBackend, backend_named
from hlo.dtypes import DType
from hlo.errors import UnsupportedError
from hlo.evaluate import is_defined
from hlo.ir import Instruction, Module
from hlo.passes.expand.core import KERNEL_TYPES
from hlo.passes.expand.nibbles import WIDE


def require_supported(module: Module, backend: str) -> None:
    found = backend_named(backend)
    for computation in module.computations():
        for instruction in computation.instructions:
            if reason := _refusal(instruction, found):
                raise UnsupportedError(f"cannot compile {instruction.describe()}: {reason}")


def runs_on_kernels(dtype: DType) -> bool:
    return dtype in KERNEL_TYPES or dtype in WIDE or dtype.kind in ("complex", "other")


def _refusal(instruction: Instruction, backend: Backend) -> str | None:
    shape = instruction.shape
    if shape.dynamic or (shape.elements and any(leaf.dynamic for _, leaf in shape.leaves())):
        return f"dynamic shapes such as {shape} are not supported"
    if instruction.opcode == "elided-constant":
        return "the text leaves out its values; dump it with XLA_FLAGS=--xla_dump_large_constants=true"
    if isinstance(backend, KernelBackend) and not shape.is_tuple and not runs_on_kernels(shape.dtype):
        return f'the {backend.name} back end has no type {shape.dtype}; backend="interpreter" runs it'
    if (isinstance(backend, ModuleBackend) and backend.runs_any_op) or is_defined(instruction):
        return None
    if instruction.opcode == "custom-call":
        return f"the custom call {instruction.attributes['custom_call_target']!r} is not one that we know"
    return f"the op {instruction.opcode} is not supported"
