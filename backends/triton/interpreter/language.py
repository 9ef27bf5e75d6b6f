"""Turns `triton.language` into Python functions on NumPy arrays for as long as a program runs."""

import ast
import ctypes
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from hlo.backends.runtime.program import Argument, TritonCode
from hlo.backends.triton.interpreter import functions, shortcuts
from hlo.backends.triton.interpreter.builder import Builder, encode
from hlo.backends.triton.interpreter.memory import Memory
from hlo.backends.triton.toolchain.build import TRITON_TYPES
from hlo.errors import InternalError

_FILENAME = "<kernel>"
_GLIBC_DEFAULT_ENVIRONMENT = ctypes.c_void_p(-1)
_turn = threading.Lock()  # the language is patched for the whole process. Our compilations run in other processes


class _AsCompiled(ast.NodeTransformer):
    """Drops the imports, and reads the rest as Triton's compiler does."""

    def visit_Import(self, node: ast.AST) -> None:
        return None

    def visit_ImportFrom(self, node: ast.AST) -> None:
        return None

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = []
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = _call("_assigned", self.visit(node.value))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(no_arguments, self.visit(value)) for value in node.values)
        return _call("_logical", ast.Constant(isinstance(node.op, ast.Or)), *operands)


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _logical(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` are elementwise on tensors, and only a constant cuts them short."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == is_or:
            return value
    return reduce(tl.tensor.logical_or if is_or else tl.tensor.logical_and, tensors) if tensors else value


@contextmanager
def _keeping_denormals() -> Iterator[None]:
    """XLA's threads, on which a host callback runs, flush them to zero."""
    libm, saved = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64)
    libm.fegetenv(saved)
    libm.fesetenv(_GLIBC_DEFAULT_ENVIRONMENT)
    try:
        yield
    finally:
        libm.fesetenv(saved)


class Interpreter:
    def __init__(self) -> None:
        self._builder = Builder()
        self._semantic = TritonSemantic(self._builder)
        self._define = lru_cache(maxsize=256)(self._define_kernel)
        self._library_function = cache(self._define_library_function)
        self._builtins = [
            (owner, name, self._bind(member))
            for owner in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base)
            for name, member in vars(owner).items()
            if tl.core.is_builtin(member)
        ]

    @staticmethod
    @contextmanager
    def active() -> Iterator["Interpreter"]:
        with _turn, _keeping_denormals(), np.errstate(all="ignore"):
            shared, scope = _shared(), interpreter._LangPatchScope()
            try:
                shared._patch(scope)
                yield shared
            finally:
                scope.restore()

    def launch(self, code: TritonCode, memory: Memory) -> None:
        self._builder.memory = memory
        self._builder.set_grid_dim(code.grid, 1, 1)
        try:
            kernel = self._define(code.name, code.source)
            arguments = [self._argument(number, argument) for number, argument in enumerate(code.arguments)]
            for cta in range(code.grid):
                self._builder.set_grid_idx(cta, 0, 0)
                kernel(*arguments)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILENAME]
            lines = "".join(f"\n  {code.source.splitlines()[(frame.lineno or 1) - 1].strip()}" for frame in frames)
            raise InternalError(f"{error if isinstance(error, InternalError) else repr(error)}{lines}") from error

    def _bind(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, _semantic=None, **kwargs: builtin(*args, **kwargs, _semantic=self._semantic)

    def _patch(self, scope: Any) -> None:
        for owner, name, bound in self._builtins:
            scope.set_attr(owner, name, bound)
        interpreter._patch_lang_tensor(tl.tensor, scope)
        interpreter._patch_lang_core(tl, scope)
        shortcuts.patch(scope)
        for module in (tl, tl.core):
            scope.set_attr(module, "reduce", functions.reduce)
            scope.set_attr(module, "associative_scan", functions.associative_scan)
            scope.set_attr(module, "inline_asm_elementwise", functions.inline_asm)
            scope.set_attr(module, "range", self._range)
            scope.set_attr(module, "static_range", _static_range)
        scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        scope.set_attr(tl.tensor, "__bool__", lambda tensor: bool(tensor.shape or tensor.handle.data.item()))
        scope.set_attr(JITFunction, "__call__", lambda function, *a, **k: self._library_function(function.fn)(*a, **k))

    def _execute(self, source: str, filename: str, namespace: dict[str, Any]) -> dict[str, Any]:
        namespace.update(_assigned=self._assigned, _logical=_logical)
        exec(compile(ast.fix_missing_locations(_AsCompiled().visit(ast.parse(source))), filename, "exec"), namespace)
        return namespace

    def _define_kernel(self, name: str, source: str) -> Any:
        namespace = {
            "triton": SimpleNamespace(language=tl),
            "tl": tl,
            "libdevice": functions.Libdevice(self._semantic.to_tensor),
            "gdc_wait": lambda: None,
            "gdc_launch_dependents": lambda: None,
            "range": self._range,
        }
        return self._execute(source, _FILENAME, namespace)[name]

    def _define_library_function(self, function: Any) -> Any:
        """One of Triton's own `jit` functions, such as `tl.sum`."""
        return self._execute(JITFunction(function).src, "<triton>", dict(function.__globals__))[function.__name__]

    def _assigned(self, value: Any) -> Any:
        """A number becomes a tensor when it is assigned."""
        if isinstance(value, tuple):
            return tuple(map(self._assigned, value))
        number = value.value if isinstance(value, tl.constexpr) else value
        return self._semantic.to_tensor(number) if isinstance(number, int | float) else value

    def _range(self, *bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
        """The counter of a compiled loop is a tensor of the bounds' type, not a Python integer."""
        tensors = [self._semantic.to_tensor(bound) for bound in (*bounds, *([] if step is None else [step]))]
        dtype = reduce(self._semantic.integer_promote_impl, (tensor.dtype for tensor in tensors))
        for value in range(*tensors):
            yield tl.tensor(encode(np.array([value]), dtype), dtype)

    def _argument(self, number: int, argument: Argument) -> Any:
        pointer_type = tl.pointer_type(tl.str_to_ty(TRITON_TYPES[argument.dtype], None))
        address = np.array([Memory.pointer(number)], np.uint64)
        pointer = tl.tensor(interpreter.TensorHandle(address, pointer_type), pointer_type)
        if (tensor := argument.tensor_map) is None:
            return pointer
        strides = [*(tl.full([], stride, tl.int64) for stride in tensor.strides[:-1]), 1]
        return tl.make_tensor_descriptor(pointer + tensor.offset, list(tensor.dims), strides, list(tensor.block))


def _static_range(*bounds: Any, step: Any = None) -> Iterator[Any]:
    return map(tl.constexpr, range(*(bounds if step is None else (*bounds, step))))


_shared = cache(Interpreter)
