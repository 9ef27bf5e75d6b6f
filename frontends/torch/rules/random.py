"""Random bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo.dtypes import S32, U32, U64
from hlo.frontends.torch import randomness
from hlo.frontends.torch.rules.table import Result, rule
from hlo.passes.expand.expression import Expr, flat_positions


def random_words(out: Result, seed: Expr, dims: Sequence[int]) -> Expr:
    """Philox 2x32 of each element's position. The seed is its key and the high half of its counter."""
    key, high = (half.convert(U32) for half in (seed.bitcast_convert(U64), seed.bitcast_convert(U64) >> 32))
    if math.prod(dims) <= 2**32:
        low = flat_positions(out.full(0, U32, dims), U32)
        high = low.like(high)
    else:
        positions = flat_positions(out.full(0, U64, dims), U64)
        low, high = positions.convert(U32), (positions >> 32).convert(U32) ^ high
    for _ in range(randomness.ROUNDS):
        low, high = low.apply("mulhi", low.like(randomness.MULTIPLIER)) ^ high ^ key, low * randomness.MULTIPLIER
        key = key + randomness.KEY_STEP
    return low.bitcast_convert(S32)


rule(randomness.random_words)(random_words)
