"""What the dimensions of a `ragged-dot` mean.

One dimension of its left operand is cut into consecutive groups. If that is a free dimension, each group has its own
matrix on the right. If it is contracted, each group gives its own product. A ragged batch dimension changes nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class RaggedDims(NamedTuple):
    """Each pair is for the left operand and the right. The groups' dimension on the right is not among `free`."""

    mode: Literal["free", "contracting", "batch"]
    ragged: int
    batch: tuple[tuple[int, ...], ...]
    contracting: tuple[tuple[int, ...], ...]
    free: tuple[tuple[int, ...], ...]
    group: tuple[int, ...]

    @staticmethod
    def of(attributes: Mapping[str, Any], lhs_rank: int, rhs_rank: int) -> RaggedDims:
        batch, contracting = (
            tuple(tuple(attributes.get(f"{side}_{role}_dims", ())) for side in ("lhs", "rhs"))
            for role in ("batch", "contracting")
        )
        (ragged,), group = attributes["lhs_ragged_dims"], tuple(attributes.get("rhs_group_dims", ()))
        named = (*batch[0], *contracting[0]), (*batch[1], *contracting[1], *group)
        free = tuple(tuple(d for d in range(rank) if d not in dims) for rank, dims in zip((lhs_rank, rhs_rank), named))
        if ragged in batch[0]:
            return RaggedDims("batch", ragged, batch, contracting, free, group)
        return RaggedDims("free" if ragged in free[0] else "contracting", ragged, batch, contracting, free, group)

    @property
    def walked(self) -> tuple[int, ...]:
        """The left operand's batch dimensions, and then all of the ragged one's kind."""
        return (*self.batch[0], *{"free": self.free[0], "contracting": self.contracting[0], "batch": ()}[self.mode])

    @property
    def outer(self) -> tuple[int, ...]:
        """The dimensions of the left operand along which the groups' sizes may differ."""
        return self.walked[: self.walked.index(self.ragged)]
