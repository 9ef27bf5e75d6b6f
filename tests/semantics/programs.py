"""Small modules that between them use every op with every attribute, in ways that the corpus does not."""

import functools
import itertools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hlo.evaluate import Array
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.ir import Module
from hlo.text.parser import parse

F16, F32, F64, C64, C128, BF16 = np.float16, np.float32, np.float64, np.complex64, np.complex128, jnp.bfloat16
MODULES = Path(__file__).with_name("modules.hlo")


class Program(NamedTuple):
    text: str
    arguments: list[Array]

    @property
    def module(self) -> Module:
        return parse(self.text)


def noise(*dims: int, dtype: Any = F32, seed: int = 0) -> Array:
    generator = np.random.default_rng([seed, zlib.crc32(repr(dims).encode())])
    if np.dtype(dtype).kind in "iub":
        return np.asarray(generator.integers(-2, 9, dims)).astype(dtype)
    real, imaginary = generator.standard_normal((2, *dims))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def integers(*dims: int) -> Array:
    return noise(*dims, dtype=np.int32)


def well_conditioned(*dims: int, dtype: Any = F32) -> Array:
    return (noise(*dims, dtype=dtype) / dims[-1] + 2 * np.eye(dims[-1])).astype(dtype)


_FUNCTIONS: dict[str, tuple[Callable[..., Any], tuple[Array, ...]]] = {}


def _add(name: str, function: Callable[..., Any], *arguments: Array, **options: Any) -> None:
    _FUNCTIONS[name] = functools.partial(function, **options), arguments


def _pool_gradient(x: Array, **window: Any) -> Any:
    return jax.grad(lambda x: (lax.reduce_window(x, -np.inf, lax.max, **window) ** 2).sum())(x)


def _triangular(x: Array) -> Any:
    return jnp.tril(lax.linalg.cholesky(x, symmetrize_input=False))


def _lexicographic_maximum(x: Any, y: Any) -> Any:
    return lax.cond((x[0] > y[0]) | ((x[0] == y[0]) & (x[1] > y[1])), lambda: x, lambda: y)


def _compose(x: Any, y: Any) -> Any:
    """Multiplies a + bi by c + di by way of small arrays."""
    product = jnp.array([[x[0], -x[1]], [x[1], x[0]]]) @ jnp.stack(y)
    return product[0], product[::-1].sum() - product[0]


def _complex_loop(x: Array) -> Any:
    def step(z: Any, row: Any) -> Any:
        z = lax.cond(row[0].real > 0, lambda: z * row, lambda: z - row.conj())
        return z, z.sum()

    return lax.scan(step, x[0], x)


for left, lower, (transpose, conjugate) in itertools.product((0, 1), (0, 1), ((0, 0), (1, 0), (1, 1))):
    _add(
        f"triangular_solve_{left}{lower}{transpose}{conjugate}",
        lax.linalg.triangular_solve,
        well_conditioned(2, 4, 4, dtype=C64 if conjugate else F32),
        noise(2, *((4, 3) if left else (3, 4)), dtype=C64 if conjugate else F32),
        left_side=bool(left),
        lower=bool(lower),
        transpose_a=bool(transpose),
        conjugate_a=bool(conjugate),
        unit_diagonal=left != lower and not transpose,
    )
_add("triangular_solve_blocked", lax.linalg.triangular_solve, well_conditioned(133, 133), noise(133, 2), left_side=True)
_add(
    "triangular_solve_batched",
    lax.linalg.triangular_solve,
    well_conditioned(2, 13, 13, dtype=C64),
    noise(2, 3, 13, dtype=C64),
    unit_diagonal=True,
)
_add("cholesky", _triangular, well_conditioned(2, 6, 6))
_add("cholesky_complex", lambda x: _triangular(x @ x.conj().T), well_conditioned(5, 5, dtype=C128))
_add("cholesky_indefinite", _triangular, well_conditioned(2, 3, 3) * F32([[[1]], [[-1]]]))

_add("fft_radices", jnp.fft.fft, noise(2, 210, dtype=C64))
_add("fft_large_prime", jnp.fft.ifft, noise(521, dtype=C128))
_add("fft_real", jnp.fft.rfftn, noise(3, 4, 7))
_add("fft_to_even_real", jnp.fft.irfftn, noise(3, 5, dtype=C64))
_add("fft_to_odd_real", jnp.fft.irfft, noise(3, 5, dtype=C64), n=9)

for algorithm, dtype, dims in [
    *itertools.product(("THREE_FRY", "PHILOX"), (np.uint32, np.uint64), ((3, 5), (3, 4, 2))),
    ("THREE_FRY", np.uint8, ()),
    ("DEFAULT", np.uint16, (7,)),
]:
    _add(
        f"random_bits_{algorithm.lower()}_{np.dtype(dtype)}_{len(dims)}d",
        lax.rng_bit_generator,
        np.array([2**63 + 12345, 2**64 - 2], np.uint64),
        shape=dims,
        dtype=dtype,
        algorithm=getattr(lax.RandomAlgorithm, f"RNG_{algorithm}"),
    )

for name, size, stride, padding in [
    ("tiled", 2, 2, "VALID"),
    ("overlapping", 3, 2, "SAME"),
    ("gaps", 2, 3, "VALID"),
    ("dense", 6, 1, "SAME"),
]:
    window = {"window_dimensions": (1, size, size), "window_strides": (1, stride, stride), "padding": padding}
    _add(f"pool_gradient_{name}", _pool_gradient, integers(2, 7, 8).astype(F32), **window)

_add(
    "window_dilated",
    lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 3), (2, 1), [(1, 2), (-1, 3)], (2, 3), (3, 2)),
    noise(5, 6),
)
_add("window_long_sums", lambda x: (lax.cumsum(x, 1), lax.cummax(x, 1, reverse=True)), noise(3, 50))
_add("reduce_long", lambda x: (x.sum(1), x.max(), x.argmin(1), (x > 0).any(0)), noise(5, 77))
_add(
    "reduce_with_a_branch",
    lambda x, y: lax.reduce((x, y), (np.int32(-9), np.int32(-9)), _lexicographic_maximum, [1]),
    integers(3, 20),
    integers(20, 3).T,
)
_add(
    "reduce_from_a_bound",
    lambda x, y: lax.reduce((x, y), (F32(1), F32(-1)), lambda a, b: (lax.max(a[0], b[0]), lax.min(a[1], b[1])), [0]),
    noise(4, 8),
    noise(4, 8, seed=1),
)
_add("reduce_with_arrays", lambda x: lax.reduce((x[0], x[1]), (F32(1), F32(0)), _compose, [0]), noise(2, 5, 3))
_add("reduce_with_a_loop", lambda x: lax.reduce(x * 6, np.int32(0), jnp.gcd, [1]), integers(2, 4))

for name, dims, kernel, options in [
    ("feature_groups", (2, 6, 7), (4, 3, 3), {"feature_group_count": 2}),
    ("batch_groups", (4, 3, 7), (6, 3, 2), {"batch_group_count": 2}),
    ("dilated", (2, 3, 5), (2, 3, 3), {"padding": [(-1, 2)], "lhs_dilation": (3,), "rhs_dilation": (2,)}),
    ("permuted", (7, 3, 2), (3, 2, 4), {"dimension_numbers": ("WCN", "IWO", "CNW")}),
]:
    options = {"window_strides": (2,), "padding": [(1, 2)], "precision": "highest", **options}
    _add(f"convolution_{name}", lax.conv_general_dilated, noise(*dims), noise(*kernel), **options)
_add(
    "dot_batched",
    lambda x, y: jnp.einsum("kbij,jlbk->bil", x, y, precision="highest"),
    noise(5, 2, 3, 4),
    noise(4, 6, 2, 5),
)
_add("dot_short", lambda x, y: jnp.einsum("kbij,jlbk->bil", x, y), noise(2, 5, 3, 2), noise(2, 6, 5, 2))
_add("dot_integers", lambda x: jnp.dot(x, x.T, preferred_element_type=np.int32), noise(3, 40, dtype=np.int8) * 15)
_add("dot_predicates", lambda x: (x > 6) @ (x < 0).T, integers(5, 20))

_add("pad_negative_interior", lambda x: lax.pad(x, F32(7), [(-2, 3, 1), (1, -4, 2)]), noise(4, 5))
_add("pad_everything_cropped", lambda x: lax.pad(x, F32(7), [(-9, 8, 0)]), noise(4))
_add("gather_batched", jax.vmap(lambda x, i: x.at[i, 1:3].get(mode="clip")), noise(3, 5, 4), integers(3, 6))
_add("gather_unsigned", lambda x, i: x.at[i].get(mode="promise_in_bounds"), noise(5), np.uint32([1, 2**32 - 1]))
_add("scatter_batched", jax.vmap(lambda x, i, y: x.at[i].add(y)), noise(3, 5, 4), integers(3, 6), noise(3, 6, 4))
_add("scatter_product", lambda x, i: x.at[i].multiply(x[:4]), noise(5, 2), np.int32([1, 1, 9, 1]))
_add("scatter_no_index", lambda x, y: x.at[...].max(y), noise(3), noise(3, seed=1))
_add(
    "slices_clamped",
    lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, i, (2, 2)), i[::-1]),
    noise(4, 5),
    np.int32([9, 1]),
)
_add("sort_two_keys", lambda x, y: lax.sort((x, y, x - y), 0, num_keys=2), integers(37, 2), integers(2, 37).T)
_add("sort_special", lambda x: (jnp.argsort(x), lax.top_k(x, 3)), F32([0, np.nan, -np.inf, 2, 0, 2, np.inf]))
_add("bitcast_narrower", lax.bitcast_convert_type, noise(3, dtype=F64), new_dtype=np.int16)
_add("bitcast_wider", lax.bitcast_convert_type, noise(3, 4, dtype=np.int8), new_dtype=np.uint32)

_add("complex_control_flow", _complex_loop, noise(4, 3, dtype=C64))
_add("complex_folds", lambda x: (x.sum(0), x.prod(1), x.max(), jnp.cumsum(x, 1)), noise(3, 4, dtype=C128))
_add(
    "complex_indexing",
    lambda x, i: (x[i], x.at[i].add(1j), jnp.pad(x, 1)[::-2], jnp.sort(x)),
    noise(5, dtype=C64),
    integers(7),
)
_add("complex_convolution", lambda x: jnp.convolve(x, x[:3], precision="highest"), noise(7, dtype=C64))
_add("complex_unchanged", lambda x: (x, x, jnp.ones(2, C64), x.astype(C128), x.astype(bool)), noise(3, dtype=C64))
_add("complex_scalars", lambda x: (x, x * x, jnp.asarray(2j, C64)), noise(dtype=C64))
_add("complex_empty", lambda x: (x + 1, x.sum(1)), noise(2, 0, dtype=C64))

_add("empty_folds", lambda x: (x.sum(1), x @ x.T, jnp.pad(x, 1), x.T + 1, jnp.sort(x)), noise(2, 0))
_add(
    "empty_pieces", lambda x, y: (jnp.concatenate([x, y, x]), lax.dynamic_update_slice(y, x, (1,))), noise(0), noise(3)
)
_add(
    "empty_in_a_loop",
    lambda x, n: lax.fori_loop(0, n, lambda _, s: (s[0] * 2, s[1] + 1), (x, n)),
    noise(0),
    np.array(3, np.int32),
)
_add("scalars", lambda x: (lax.clamp(F32(0), x, F32(1)), x.sum(), lax.select(x > 0, x, -x), lax.rev(x, ())), noise())
_add("scalar_bounds", lambda x, low: (lax.clamp(low, x, F32(1)), lax.select(low > 0, x, -x)), noise(5), noise())
_add("switch_out_of_range", lambda i, x: lax.switch(i, [jnp.sin, jnp.cos, jnp.abs], x), np.array(7, np.int32), noise(3))
_add("ragged_dot", lax.ragged_dot, noise(9, 5), noise(3, 5, 4), np.int32([2, 0, 6]))
_add("barrier", lambda x: lax.optimization_barrier((x + 1, x))[0] * 2, noise(3))

_TEXTS = {
    text.split("HloModule ")[1].split()[0].strip(","): text for text in MODULES.read_text("utf-8").split("// -----")
}

NAMES = (*_FUNCTIONS, *_TEXTS)


@functools.cache
def program(name: str) -> Program:
    if name in _TEXTS:
        leaves = [leaf for parameter in parse(_TEXTS[name]).entry.parameters for _, leaf in parameter.shape.leaves()]
        arguments = [noise(*leaf.dims, dtype=leaf.dtype.numpy, seed=seed) for seed, leaf in enumerate(leaves)]
        return Program(_TEXTS[name], arguments)
    function, arrays = _FUNCTIONS[name]
    with jax.enable_x64(True):
        return Program(trace_to_hlo(function, *arrays), list(arrays))
