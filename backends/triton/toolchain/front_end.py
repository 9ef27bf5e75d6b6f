"""Spares Triton's Python front end the work that our kernels have no use for. It runs in the workers."""

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any

from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError


def _visit(generator: Any, node: ast.AST | None) -> Any:
    """Gives no op a source location of its own, as the machine code keeps none. Errors still name their line."""
    if node is None:
        return None
    outer, generator.cur_node = generator.cur_node, node
    try:
        result = ast.NodeVisitor.visit(generator, node)
    except CompilationError:
        raise
    except Exception as error:
        raise CompilationError(generator.jit_fn.src, generator.cur_node, repr(error)) from None
    generator.cur_node = outer
    return result


def _remembering(signature: Callable[..., inspect.Signature]) -> Callable[..., inspect.Signature]:
    """The front end asks for the signature of a built-in function or method at each call of it."""
    known: dict[tuple[Any, bool], inspect.Signature] = {}

    @functools.wraps(signature)
    def remembered(function: Any, **options: Any) -> inspect.Signature:
        plain = getattr(function, "__func__", function)
        if options or not inspect.isfunction(plain) or not plain.__module__.startswith("triton."):
            return signature(function, **options)
        key = plain, plain is function
        if key not in known:
            known[key] = signature(function)
        return known[key]

    return remembered


def streamline() -> None:
    CodeGenerator.visit = _visit
    inspect.signature = _remembering(inspect.signature)
