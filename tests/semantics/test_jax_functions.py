"""Every public function of JAX's numerical modules that takes plain arrays, from its trace to core HLO."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest

from hlo import parse
from hlo.comparison import find_mismatch
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes import pipeline
from tests.options import for_h100
from tests.semantics.backends import ON_GPU, run
from tests.semantics.core import outside_core

MODULES = (jnp, jnp.fft, jax.lax, jax.nn, jax.random, jax.scipy.special)
LEFT_OUT = {
    "rng_uniform": "it has hidden state, so we refuse it",
    "scaled_dot": "its scales are f8e8m0fnu, which kernels refuse",
    "empty": "its values are arbitrary",
    "empty_like": "its values are arbitrary",
    "orthogonal": "it holds a QR factorisation, which JAX's runtime hosts",
    "roots": "it holds an eigenvalue solver, which JAX's runtime hosts",
    "poly": "it holds an eigenvalue solver, which JAX's runtime hosts",
}


def _required(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ["x"]
    positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) and p.default is p.empty]
    count = getattr(function, "nin", len(positional))
    return [p.name for p in positional] if count == len(positional) else ["x"] * count


FUNCTIONS = {
    f"{module.__name__}.{name}": function
    for module in MODULES
    for name, function in sorted(vars(module).items())
    if name.islower() and not name.startswith("_") and name not in LEFT_OUT
    if callable(function) and not inspect.isclass(function) and 1 <= len(_required(function)) <= 4
}

# Those that need static arguments, or arguments of several kinds.
_SIZES = np.int32([1, 3])
FUNCTIONS |= {
    "approx_max_k": lambda x: jax.lax.approx_max_k(x, 2),
    "argwhere": lambda x: jnp.argwhere(x > 0.5, size=5),
    "associative_scan": lambda x: jax.lax.associative_scan(jnp.multiply, x, reverse=True),
    "ball": lambda key: jax.random.ball(key, 3),
    "bessel_jn": lambda x: jax.scipy.special.bessel_jn(x + 3, v=2, n_iter=12),
    "bincount": lambda x: jnp.bincount(x, length=5),
    "conv_patches": lambda x: jax.lax.conv_general_dilated_patches(x[None, None], (2, 2), (1, 1), "SAME"),
    "conv_transpose": lambda x, y: jax.lax.conv_transpose(x[None], y.reshape(2, 4, 2), (2,), "SAME"),
    "cross": lambda x, y: jnp.cross(x[:, :3], y[:, :3]),
    "multinomial": lambda key, p: jax.random.multinomial(key, 9, p / p.sum(-1, keepdims=True)),
    "one_hot": lambda x: jax.nn.one_hot(x, 5),
    "pad_modes": lambda x: [jnp.pad(x, 2, mode) for mode in ("reflect", "wrap", "edge", "median", "linear_ramp")],
    "partition": lambda x: (jnp.partition(x, 2), jnp.argpartition(x, 1)),
    "ragged_dot": lambda x, y: jax.lax.ragged_dot(x, y.reshape(2, 4, 2), _SIZES),
    "randint": lambda key: jax.random.randint(key, (5,), -3, 1000),
    "repeat": lambda x: jnp.repeat(x[:2], jnp.asarray(_SIZES), 0, total_repeat_length=4),
    "scatter_apply": lambda x: x.at[_SIZES].apply(jnp.sin),
    "sph_harm_y": lambda x, y: jax.scipy.special.sph_harm_y(_SIZES + 1, _SIZES, x[0, :2], y[0, :2], n_max=4),
    "unique": lambda x: jnp.unique_all(jnp.round(x * 5), size=6),
    "unpackbits": lambda x: jnp.unpackbits((x * 255).astype(np.uint8)),
    "zeta": lambda x, y: jax.scipy.special.zeta(x + 2, y),
}


def _candidates(name: str) -> Iterator[tuple[Callable[..., Any], list[Any]]]:
    """Calls that may suit the function: on matrices or vectors, of floats or integers."""
    function, generator = FUNCTIONS[name], np.random.default_rng(0)
    names = _required(function)
    for dims in ((4, 4), (4,)):
        floats = [generator.uniform(0.1, 0.9, dims).astype(np.float32) for _ in names]
        integers = [generator.integers(1, 4, dims, np.int32) for _ in names]
        for arrays in (floats, integers, [floats[0], *integers[1:]], [x > 0.5 for x in floats[:1]] + floats[1:]):
            if names[0] == "key":
                yield (
                    (lambda key, *rest: function(jax.random.wrap_key_data(key), *rest)),
                    [np.uint32([1, 2]), *arrays[1:]],
                )
            else:
                yield (lambda *args: function(*args)), arrays


def _plain(x: Any) -> Any:
    return jax.random.key_data(x) if jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key) else x


def traced(name: str) -> tuple[Callable[..., Any], list[Any], str] | None:
    for call, arrays in _candidates(name):

        def function(*args: Any, call: Any = call) -> Any:
            return [_plain(x) for x in jax.tree.leaves(call(*args))]

        with warnings.catch_warnings(action="ignore"):
            try:
                jax.eval_shape(function, *arrays)
            except Exception:  # JAX does not take these arguments
                continue
            return function, arrays, trace_to_hlo(function, *arrays)
    return None


def check(name: str, backend: str) -> bool:
    """Whether the function could be called. If so, it has to agree with `jax.jit`."""
    if (found := traced(name)) is None:
        return False
    function, arrays, text = found
    module = parse(text)
    pipeline.to_core(module, for_h100())
    assert outside_core(module) == [], name
    with warnings.catch_warnings(action="ignore"), jax.default_device(jax.devices("cpu")[0]):
        expected = [np.asarray(x) for x in jax.jit(function)(*arrays)]
    assert find_mismatch(run(parse(text), backend, arrays, "strict"), expected, 1e-4) is None, name
    return True


SHARDS = 40


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cpu", marks=pytest.mark.long), ON_GPU])
@pytest.mark.parametrize("shard", [0, *(pytest.param(k, marks=pytest.mark.long) for k in range(1, SHARDS))])
def test_functions_agree_with_jit(shard: int, backend: str) -> None:
    names = list(FUNCTIONS)[shard::SHARDS]
    assert sum(check(name, backend) for name in names) >= len(names) // 3
