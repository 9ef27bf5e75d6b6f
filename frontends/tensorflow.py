"""`hlo.from_tensorflow`: a `tf.function`, compiled from the HLO that TensorFlow writes for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np

from hlo.backends.compile import compile_text
from hlo.errors import ArgumentError, UnsupportedError
from hlo.frontends.settings import Settings
from hlo.passes.options import Mode, Numerics
from hlo.text.parser import parse


def from_tensorflow(
    fn: Callable[..., Any], backend: str = "auto", numerics: Numerics = "default", mode: Mode = "default"
) -> Callable[..., Any]:
    """A function that takes and returns tensors as `fn` does, and reads and updates its variables.

    It is compiled once for each signature that TensorFlow traces. Arrays pass through the host's memory.
    """
    import tensorflow as tf
    from tensorflow.python.eager.polymorphic_function.function_type_utils import canonicalize_function_inputs

    settings = Settings(backend, mode, numerics)
    if not callable(fn):
        raise ArgumentError(f"hlo.from_tensorflow takes a function, not {type(fn).__name__}")
    # An input signature may leave sizes open, and HLO needs them all.
    traced = tf.function(getattr(fn, "python_function", fn), jit_compile=True)
    programs: dict[Any, _Program] = {}

    def as_tensor(leaf: Any) -> Any:
        return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf

    @wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            raise UnsupportedError("a function from hlo.from_tensorflow cannot be called inside a tf.function")
        args, kwargs = tf.nest.map_structure(as_tensor, (args, kwargs))
        concrete = traced.get_concrete_function(*args, **kwargs)
        bound = canonicalize_function_inputs(args, kwargs, concrete.function_type)
        inputs = [*concrete.function_type.unpack_inputs(bound), *concrete.captured_inputs]
        if concrete not in programs:
            text = traced.experimental_get_compiler_ir(*args, **kwargs)(stage="hlo")
            programs[concrete] = _Program(text, len(inputs), settings)
        return concrete.function_type.pack_output(programs[concrete](inputs))

    return compiled


class _Program:
    """Its results are the function's, and then the new value of each variable that it assigns."""

    def __init__(self, text: str, inputs: int, settings: Settings) -> None:
        module = parse(text)
        if len(module.entry.parameters) != inputs:
            raise UnsupportedError(
                "TensorFlow needs the value of a tensor to compile this function, as a size or an axis; "
                "pass that value as a Python number"
            )
        self._assigned = {alias.output[0]: alias.parameter for alias in module.aliases}
        self._executable = compile_text(str(replace(module, aliases=())), settings.backend, settings.options)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        import tensorflow as tf

        arrays = [
            (tf.raw_ops.ReadVariableOp(resource=x, dtype=shape.dtype.numpy) if x.dtype == tf.resource else x).numpy()
            for x, shape in zip(inputs, self._executable.signature.parameters)
        ]
        results = [tf.convert_to_tensor(array) for array in self._executable(*arrays)]
        for number, parameter in self._assigned.items():
            tf.raw_ops.AssignVariableOp(resource=inputs[parameter], value=results[number])
        return [result for number, result in enumerate(results) if number not in self._assigned]
