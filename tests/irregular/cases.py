"""Programs that sort, scan and scatter, at sizes on both sides of what one kernel takes.

Floats are small whole numbers, so that sums are exact in any order and every result can be compared bit for bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hlo
from hlo.evaluate import Array
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.ir import Module


class Values(NamedTuple):
    """Whole numbers from `low` up to `high`. `special` adds -0, infinities and NaN, or an integer type's limits."""

    dtype: Any
    dims: tuple[int, ...]
    low: int = -3
    high: int = 4
    special: bool = False

    def draw(self, rng: np.random.Generator) -> Array:
        x = rng.integers(self.low, self.high, self.dims).astype(self.dtype)
        if self.special:
            is_float = jnp.issubdtype(self.dtype, jnp.floating)
            odd = (
                [-0.0, 0.0, np.inf, -np.inf, np.nan]
                if is_float
                else [np.iinfo(self.dtype).min, np.iinfo(self.dtype).max]
            )
            x = np.where(rng.random(self.dims) < 0.1, rng.choice(np.array(odd, self.dtype), self.dims), x)
        return x


class Case(NamedTuple):
    program: Callable[..., Any] | str
    inputs: tuple[Values, ...]
    strict: bool = False

    def build(self) -> tuple[Module, list[Array]]:
        rng = np.random.default_rng(0)
        arguments = [values.draw(rng) for values in self.inputs]
        if isinstance(self.program, str):
            return hlo.parse(self.program), arguments
        with jax.enable_x64():
            return hlo.parse(trace_to_hlo(self.program, *arguments)), arguments


def case(program: Callable[..., Any] | str, *inputs: Values, strict: bool = False) -> Case:
    return Case(program, inputs, strict)


def keys(dtype: Any, *dims: int) -> Values:
    return Values(dtype, dims, -100, 100, special=True)


def small(dtype: Any, *dims: int) -> Values:
    return Values(dtype, dims)


def places(below: int, *dims: int) -> Values:
    """A few are out of bounds."""
    return Values(np.int32, dims, -2, below + 2)


F32, F64, BF16, S32 = np.float32, np.float64, jnp.bfloat16, np.int32

_BY_LAST_DIGIT = """
digit {
  a = s32[] parameter(0)
  b = s32[] parameter(1)
  p = f32[] parameter(2)
  q = f32[] parameter(3)
  ten = s32[] constant(10)
  left = s32[] remainder(a, ten)
  right = s32[] remainder(b, ten)
  ROOT before = pred[] compare(right, left), direction=LT
}
ENTRY main {
  x = s32[3,50] parameter(0)
  y = f32[3,50] parameter(1)
  ROOT sorted = (s32[3,50], f32[3,50]) sort(x, y), dimensions={1}, is_stable=true, to_apply=digit
}
"""

_BY_CROSS_PRODUCT = """
flatter {
  a = s32[] parameter(0)
  b = s32[] parameter(1)
  p = s32[] parameter(2)
  q = s32[] parameter(3)
  left = s32[] multiply(a, q)
  right = s32[] multiply(b, p)
  ROOT before = pred[] compare(left, right), direction=LT
}
ENTRY main {
  rise = s32[2,N] parameter(0)
  run = s32[2,N] parameter(1)
  ROOT sorted = (s32[2,N], s32[2,N]) sort(rise, run), dimensions={1}, is_stable=true, to_apply=flatter
}
"""


def _slopes(length: int) -> Case:
    """An order that has no key."""
    return case(_BY_CROSS_PRODUCT.replace("N]", f"{length}]"), small(S32, 2, length), Values(S32, (2, length), 1, 9))


_DESCENDING = """
greater {
  a = f16[] parameter(0)
  b = f16[] parameter(1)
  ROOT before = pred[] compare(a, b), direction=GT
}
ENTRY main {
  x = f16[2,60] parameter(0)
  signs = f16[2,60] parameter(1)
  y = f16[2,60] multiply(x, signs)
  ROOT sorted = f16[2,60] sort(y), dimensions={1}, is_stable=true, to_apply=greater
}
"""

SORTS = {
    "floats": case(jnp.sort, keys(F32, 5, 100)),
    "floats_strict": case(jnp.sort, keys(F32, 5, 33), strict=True),
    "floats_long": case(jnp.sort, keys(F32, 2, 20000)),
    "columns_bf16": case(partial(jnp.sort, axis=0), keys(BF16, 37, 3, 4)),
    "doubles": case(jnp.sort, keys(F64, 2, 64)),
    "unsigned": case(jnp.sort, keys(np.uint32, 4, 30)),
    "bytes": case(jnp.sort, keys(np.int8, 2, 2)),
    "booleans": case(lambda x: (jnp.sort(x), jnp.argsort(x)), Values(np.bool_, (3, 20), 0, 2)),
    "one_element": case(jnp.argsort, keys(F32, 4, 1)),
    "argsort_descending": case(partial(jnp.argsort, descending=True), keys(F32, 3, 70)),
    "argsort_bf16": case(jnp.argsort, keys(BF16, 3, 70)),
    "argsort_long": case(jnp.argsort, keys(F32, 9000)),
    "argsort_doubles_long": case(jnp.argsort, keys(F64, 5000)),
    "payloads": case(lambda *xs: lax.sort(xs, 1), keys(np.int16, 2, 40, 3), keys(F32, 2, 40, 3), keys(F64, 2, 40, 3)),
    "two_keys": case(lambda *xs: lax.sort(xs, num_keys=2), small(S32, 3, 50), keys(F32, 3, 50), keys(S32, 3, 50)),
    "two_keys_long": case(lambda *xs: jnp.lexsort(xs), keys(F32, 7000), small(S32, 7000)),
    "complex": case(lambda x, y: jnp.sort(lax.complex(x, y)), small(F32, 2, 20), small(F32, 2, 20)),
    "no_key": _slopes(50),
    "no_key_long": _slopes(1300),
    "computed_key": case(_BY_LAST_DIGIT, keys(S32, 3, 50), keys(F32, 3, 50)),
    "descending_zeros": case(_DESCENDING, small(np.float16, 2, 60), small(np.float16, 2, 60)),
    "between_others": case(lambda x: (jnp.cumsum(jnp.sort(x * 2), 1) - x).max(1), small(F32, 6, 48)),
    "head": case(lambda x: (jnp.argsort(x)[:, :5], jnp.sort(x)[:, 2:7]), keys(F32, 2, 3000)),
    "tail": case(lambda x: jnp.argsort(x)[-9:], keys(S32, 3000)),
    "top_k": case(lambda x: lax.top_k(x, 3), keys(F32, 2, 3, 40)),
    "top_k_all": case(lambda x: lax.top_k(x, 9), keys(np.uint8, 2, 9)),
    "top_k_long": case(lambda x: lax.top_k(x, 50), Values(BF16, (2, 20001), -9000, 9000)),
    "top_k_of_ties": case(lambda x: lax.top_k(jnp.minimum(x, np.iinfo(np.int64).min), 4), small(np.int64, 1100)),
}


def _nearest_nonzero(length: int, padding: str) -> str:
    """A combiner that does not commute."""
    return f"""
    first {{
      a = s32[] parameter(0)
      b = s32[] parameter(1)
      zero = s32[] constant(0)
      is_set = pred[] compare(a, zero), direction=NE
      ROOT kept = s32[] select(is_set, a, b)
    }}
    ENTRY main {{
      x = s32[{length}] parameter(0)
      zero = s32[] constant(0)
      ROOT filled = s32[{length}] reduce-window(x, zero), window={{size={length} pad={padding}}}, to_apply=first
    }}
    """


SCANS = {
    "in_order": case(_nearest_nonzero(50, "49_0"), small(S32, 50)),
    "in_order_reverse": case(_nearest_nonzero(50, "0_49"), small(S32, 50)),
    "in_order_reverse_long": case(_nearest_nonzero(5003, "0_5002"), small(S32, 5003)),
    "rows": case(lambda x: jnp.cumsum(x, 1), small(F32, 7, 100)),
    "short": case(lambda x: jnp.cumsum(x, 0), small(F32, 3, 10)),
    "reverse": case(lambda x: lax.cumsum(x, 1, reverse=True), small(S32, 3, 77)),
    "long": case(jnp.cumsum, small(F32, 20000)),
    "long_prime_reverse": case(lambda x: lax.cumsum(x, 1, reverse=True), small(S32, 2, 10007)),
    "long_bf16": case(lambda x: jnp.cumsum(x, 0), small(BF16, 300, 40)),
    "columns": case(lambda x: lax.cummax(x, 1), Values(F32, (2, 601, 35), -999, 999)),
    "minimum_with_nan": case(lambda x: lax.cummin(x, 1, reverse=True), keys(F32, 9, 20)),
    "product_wraps": case(lambda x: lax.cumprod(x | 1, 1), keys(np.int8, 3, 50)),
    "of_a_constant": case(lambda x: x + jnp.cumsum(jnp.ones(x.shape[1], F32)), small(F32, 3, 50)),
    "both_ways": case(lambda x: jnp.cumsum(jnp.cumsum(x, 0), 1), small(S32, 20, 30)),
    "two_lengths": case(lambda x: jnp.cumsum(x.sum(1))[:, None] - jnp.cumsum(x, 1), small(S32, 12, 12)),
    "read_in_part": case(lambda x: jnp.pad(jnp.cumsum(x, 1)[:, :-1], ((0, 0), (1, 0))), small(S32, 3, 40)),
}


def _at(method: str, index: Callable[..., Any] = lambda i: i, **options: Any) -> Callable[..., Any]:
    return lambda x, i, u: getattr(x.at[index(i)], method)(u, mode="drop", **options)


def _windows(x: Any, starts: Any, u: Any) -> Any:
    """Windows that overlap in part, along a dimension that is not the first."""
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (1,))
    return lax.scatter_mul(x, starts, u, numbers, mode="drop")


_ORDER_MATTERS = """
step {
  old = s32[] parameter(0)
  count = f32[] parameter(1)
  new = s32[] parameter(2)
  more = f32[] parameter(3)
  three = s32[] constant(3)
  scaled = s32[] multiply(old, three)
  mixed = s32[] add(scaled, new)
  total = f32[] add(count, more)
  ROOT both = (s32[], f32[]) tuple(mixed, total)
}
ENTRY main {
  x = s32[6,4] parameter(0)
  y = f32[6,4] parameter(1)
  at = s32[2,15] parameter(2)
  u = s32[2,3,15] parameter(3)
  v = f32[2,3,15] parameter(4)
  ROOT result = (s32[6,4], f32[6,4]) scatter(x, y, at, u, v), update_window_dims={1}, inserted_window_dims={0},
    scatter_dims_to_operand_dims={0}, index_vector_dim=2, to_apply=step
}
"""

SCATTERS = {
    "add": case(_at("add"), small(F32, 9, 5), places(9, 40), small(F32, 40, 5)),
    "add_bf16": case(_at("add"), small(BF16, 9, 6), places(9, 40), small(BF16, 40, 6)),
    "add_strict": case(_at("add"), small(F32, 9, 5), places(9, 40), small(F32, 40, 5), strict=True),
    "add_strict_long": case(_at("add"), small(F32, 50), places(50, 9000), small(F32, 9000), strict=True),
    "add_complex": case(
        lambda x, i, u: _at("add")(x * 1j + 1, i, u + 2j), small(F32, 9), places(9, 30), small(F32, 30)
    ),
    "add_bytes": case(_at("add"), keys(np.uint8, 7), places(7, 60), keys(np.uint8, 60)),
    "crowded": case(_at("add"), small(S32, 30), places(30, 70_000), small(S32, 70_000)),
    "crowded_rows": case(lambda i, u: jax.ops.segment_sum(u, i, 9), places(9, 3000), small(F32, 3000, 24)),
    "crowded_batched": case(jax.vmap(_at("max")), keys(F32, 3, 20), places(20, 3, 24_000), keys(F32, 3, 24_000)),
    "crowded_points": case(_at("min", tuple), keys(S32, 5, 6), places(5, 2, 70_000), keys(S32, 70_000)),
    "crowded_negative_zeros": case(
        lambda i, u: jnp.full(30, -0.0).at[i].add(u), places(20, 70_000), small(F32, 70_000)
    ),
    "subtract": case(_at("subtract"), small(F32, 7), places(7, 30), small(F32, 30)),
    "set_strict": case(_at("set"), small(F32, 9, 2), places(9, 30), keys(F32, 30, 2), strict=True),
    "maximum": case(_at("max"), keys(F32, 30), places(30, 60), keys(F32, 60)),
    "minimum_f16": case(_at("min"), keys(np.float16, 30), places(30, 60), keys(np.float16, 60)),
    "minimum_doubles": case(_at("min"), keys(F64, 30), places(30, 60), keys(F64, 60)),
    "any": case(lambda x, i, u: _at("max")(x > 2, i, u > 1), small(S32, 20), places(20, 30), small(S32, 30)),
    "multiply_columns": case(_at("mul", lambda i: (..., i)), keys(S32, 3, 8), places(8, 20), keys(S32, 3, 20)),
    "multiply_points": case(_at("mul", tuple), keys(S32, 3, 4), places(3, 2, 25), keys(S32, 25)),
    "multiply_batched": case(jax.vmap(_at("mul")), keys(S32, 3, 6), places(6, 3, 11), keys(S32, 3, 11)),
    "multiply_windows": case(_windows, keys(S32, 4, 12), places(12, 9, 1), Values(S32, (9, 3, 4), 1, 9)),
    "apply": case(lambda x, i: x.at[i].apply(lambda y: y * y + 1), small(S32, 40), places(40, 25)),
    "order_matters": case(
        _ORDER_MATTERS, small(S32, 6, 4), small(F32, 6, 4), places(6, 2, 15), small(S32, 2, 3, 15), small(F32, 2, 3, 15)
    ),
}

CASES = {
    f"{family}_{name}": one
    for family, cases in {"sort": SORTS, "scan": SCANS, "scatter": SCATTERS}.items()
    for name, one in cases.items()
}
