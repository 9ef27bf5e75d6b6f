"""`debug_nans`: looks at a call's results on the device, and searches on the host only if one holds a NaN.

Hosted ops cannot be run again, so a function that has them is checked part by part, and once more at its end.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from hlo.errors import NanError
from hlo.frontends.jax.hosted import Hosted
from hlo.frontends.jax.launch import visit_p
from hlo.frontends.nan_search import find_nan
from hlo.text.parser import parse

_NOT_FOUND = (
    'run one op at a time it returns none, so the NaN comes from reordered or fused arithmetic. Try numerics="strict"'
)


def lower_part_check(
    context: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    results: Sequence[Any],
    name: str,
    text: str,
    hosted: Sequence[Hosted],
) -> None:
    """Check the results of the unoptimised module `text`. `hosted` are the ops around it in the function."""
    subject = f"the part of {name} before or after a hosted op" if hosted else name

    def report(*arguments: Any) -> None:
        cause = find_nan(parse(text), arguments, _upstream(hosted) if hosted else None)
        raise NanError(f"{subject} returned a NaN: {cause or _NOT_FOUND}")

    _lower_check(context, operands, results, report)


def lower_hosted_check(
    context: mlir.LoweringRuleContext, results: Sequence[Any], name: str, hosted: Sequence[Hosted]
) -> None:
    """Check those results of a function that do not come straight from one of its parts."""

    def report() -> None:
        raise NanError(f"{name} returned a NaN: {_upstream(hosted)}")

    _lower_check(context, (), results, report)


def _upstream(hosted: Sequence[Hosted]) -> str:
    return "it was passed in" + "".join(f", or came out of {op}" for op in dict.fromkeys(hosted))


def _lower_check(
    context: mlir.LoweringRuleContext, operands: Sequence[Any], results: Sequence[Any], report: Callable[..., None]
) -> None:
    """Call `report` on the operands if a result holds a NaN. The context's inputs are the operands and the results."""

    def check(*arrays: jax.Array) -> tuple[()]:
        found = [jnp.isnan(x).any() for x in arrays[len(operands) :] if jnp.issubdtype(x.dtype, jnp.inexact)]
        if found:
            jax.lax.cond(jnp.stack(found).any(), lambda: visit_p.bind(*arrays[: len(operands)], visitor=report), list)
        return ()

    mlir.lower_fun(check)(context.replace(avals_out=[], tokens_out=None), *operands, *results)
