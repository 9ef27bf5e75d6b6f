"""Saved executables: an executable's bytes, with what it takes to call it as the function that it came from."""

import os
from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import numpy as np

from hlo.backends.compile import from_bytes
from hlo.backends.runtime import cache, serialize
from hlo.backends.runtime.executable import Executable
from hlo.errors import ArgumentError, UnsupportedError
from hlo.files import write_atomically
from hlo.frontends.jax import private as jax_private
from hlo.frontends.jax import trees
from hlo.frontends.jax.launch import as_stored, backend_for, launch_p

_GENERATORS = ("threefry2x32", "rbg", "unsafe_rbg")


def save(path: str | os.PathLike[str], traced: Any, executable: Executable, backend: str) -> None:
    """`executable` is the whole of the traced function, and `backend` is the option that it was compiled with."""
    jaxpr, closed_over = jax_private.open_trace(traced)
    live = jax_private.live_inputs(traced)
    constants = [np.asarray(as_stored(value)).tobytes() for value in compress(closed_over, live)]
    infos = trees.leaves_by_path(traced.args_info)
    numbered = traced.out_tree.unflatten(range(len(jaxpr.out_avals)))
    interface = {
        "backend": backend,
        "arguments": [
            {"path": where, "type": _type(info), "live": is_live, "donated": info.donated}
            for (where, info), is_live in zip(infos.items(), live[len(closed_over) :], strict=True)
        ],
        "results": trees.encode(numbered, traced.in_tree.unflatten(range(len(infos)))),
        "generators": [_generator(aval.dtype) for aval in jaxpr.out_avals],
    }
    data = serialize.to_bytes(executable, interface=cache.pack(interface, *constants))
    write_atomically(path, data)


def load(path: str | os.PathLike[str], data: bytes, backend: str | None) -> Callable[..., Any]:
    """The function that `save` wrote, given the file's bytes."""
    interface, constants = cache.unpack(serialize.read_interface(data))
    platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    executable = from_bytes(data, backend_for(backend or interface["backend"], platform))
    shapes = executable.signature.parameters
    for shape in (*shapes, *executable.signature.results):
        if jax.dtypes.canonicalize_dtype(shape.dtype.numpy) != shape.dtype.numpy:
            raise ArgumentError(f"{path} takes or returns {shape.dtype}, so it needs jax_enable_x64")
    closed_over = [np.frombuffer(blob, s.dtype.numpy).reshape(s.dims) for blob, s in zip(constants, shapes)]

    def loaded(*args: Any, **kwargs: Any) -> Any:
        operands = _operands(interface["arguments"], trees.leaves_by_path((args, kwargs)))
        arrays = launch_p.bind(*closed_over, *operands, executable=executable)
        results = [
            array if generator is None else jax.random.wrap_key_data(array, impl=generator)
            for array, generator in zip(arrays, interface["generators"])
        ]
        return trees.decode(interface["results"], results, (args, kwargs))

    donated = sorted({tuple(argument["path"][:2]) for argument in interface["arguments"] if argument["donated"]})
    return jax.jit(
        loaded,
        donate_argnums=[int(name) for group, name in donated if group == "0"],
        donate_argnames=[name for group, name in donated if group == "1"],
    )


def _operands(expected: list[dict[str, Any]], given: dict[trees.Path, Any]) -> list[Any]:
    operands = []
    for argument in expected:
        leaf = given.pop(tuple(argument["path"]), None)
        if leaf is None or _type(leaf) != argument["type"]:
            found = "missing" if leaf is None else _type(leaf)
            raise ArgumentError(f"{_describe(argument['path'])} must be {argument['type']}, but it is {found}")
        if argument["live"]:
            operands.append(as_stored(leaf))
    if given:
        raise ArgumentError(f"the saved function takes no {_describe(next(iter(given)))}; leave static arguments out")
    return operands


def _describe(path: trees.Path) -> str:
    """The first name of a path only says whether the argument is positional."""
    return "argument " + ".".join(path[1:])


def _type(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _generator(dtype: Any) -> str | None:
    """For a PRNG key, the name of its generator."""
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended) and dtype != jax.dtypes.float0:
        return None
    for name in _GENERATORS:
        if jax.random.key_dtype(name) == dtype:
            return name
    raise UnsupportedError(f"a function that returns {dtype} cannot be saved")
