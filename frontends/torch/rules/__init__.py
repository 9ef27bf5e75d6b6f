"""The table that lowers ATen ops to HLO. Each module adds the rows of one theme."""

from hlo.frontends.torch.rules import attention, indexing, pointwise, products, random, reductions, views, windows
from hlo.frontends.torch.rules.table import RULES, Result

__all__ = [
    "RULES",
    "Result",
    "attention",
    "indexing",
    "pointwise",
    "products",
    "random",
    "reductions",
    "views",
    "windows",
]
