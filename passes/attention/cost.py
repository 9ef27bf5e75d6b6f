"""Weighs a proposal to recompute scores in fused kernels against storing them."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo.kernel.lower.products import contracted_dims, free_size
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.attention.region import Scores
from hlo.passes.target import Target

_EFFICIENCY = 0.6  # against the roofline, of kernels that mix short products with elementwise work
_NARROWEST = 16  # the matrix units pad to this
_WIDEST_TILE = 256  # a wider result is made in runs of half this, each of which computes the scores again
_TILE = 64  # rows and keys
_START = 128  # a fused kernel's loop takes as long to start as this many rows or keys do
# A gradient's kernels read each operand along both its axes, and the matrix units cannot transpose f32. Two narrow
# networks took 1.5 and 2.5 times their estimates on an H100.
_F32_GRADIENT_SLOWDOWN = 2.5
_LEAST_GAIN = 1  # launches. The proposal also keeps its products from fusing with their other neighbours
# Softmax attention is also fused at some loss by this estimate, which does not count the memory that it saves, nor the
# masked blocks that it skips.
_WORTH_OF_MEMORY, _WORTH_OF_MUCH_MEMORY, _MUCH_MEMORY = 1.5, 3, 1 << 28


class Proposal(NamedTuple):
    scores: int
    rows: int  # of one matrix of scores
    keys: int
    itemsize: int
    depths: tuple[int, ...]  # of the products that make scores
    widths: tuple[int, ...]  # of those that read them
    ops: float = 0  # elementwise, for each score
    side_bytes: int = 0  # of other arrays as large as the scores, which every pass reads again

    @staticmethod
    def of(scores: Scores) -> Proposal:
        sources, sums = ([op for op in ops if op.opcode == "dot"] for ops in (scores.index, scores.consumers()))
        return Proposal(
            scores=sources[0].shape.size,
            rows=max(free_size(sources[0], 0) * free_size(sources[0], 1) // scores.key.size, 1),
            keys=scores.key.size,
            itemsize=max(operand.dtype.itemsize for op in sources for operand in op.operands),
            depths=tuple(math.prod(contracted_dims(op)) for op in sources),
            widths=tuple(free_size(op, 1 - (scores.side(op) or 0)) for op in sums),
            ops=sum(min(OPS[op.opcode].flops, 4) for op in scores.index if op.opcode in ELEMENTWISE),
            side_bytes=sum(op.shape.nbytes for op in scores.side_inputs()),
        )

    def is_faster(self, target: Target) -> bool:
        """For scores with no softmax, which get no schedule for less than a tile."""
        if min(self.rows, self.keys) < _TILE:
            return False
        slowdown = _F32_GRADIENT_SLOWDOWN if self.itemsize == 4 and self._passes > 1 else 1
        return self._stored(target, 0) - slowdown * self._recomputed(target) > _LEAST_GAIN * target.launch_seconds

    def suits_softmax(self, target: Target, *, is_attention: bool) -> bool:
        """A softmax that is never divided by its total is a classifier's loss, whose memory nobody grudges."""
        worth = 1 if not is_attention else _WORTH_OF_MEMORY if self.scores < _MUCH_MEMORY else _WORTH_OF_MUCH_MEMORY
        stored = self._stored(target, 2) + (len(self.depths) + len(self.widths) + 1) * target.launch_seconds
        return self._recomputed(target) + self._passes * target.launch_seconds < worth * stored

    @property
    def _passes(self) -> int:
        """One for the forward sums, one for the gradient of the rows, and one for both gradients of the keys."""
        return 1 + (len(self.widths) > 1) + (len(self.widths) > 3)

    def _stored(self, target: Target, trips_through_memory: int) -> float:
        """Each product writes or reads the scores, and a gradient reads the forward ones as well."""
        memory = self.scores * self.itemsize / target.bytes_per_second
        products = sum(
            max(self._product(width, target), memory + self._operands(width, target))
            for width in (*self.depths, *self.widths)
        )
        between = trips_through_memory * len(self.depths) + len(self.depths) - 1
        products += self.side_bytes / target.bytes_per_second
        return (products + max(between * memory, self._elementwise(target))) / _EFFICIENCY

    def _recomputed(self, target: Target) -> float:
        widest = max(self.widths)
        runs = 1 if widest <= _WIDEST_TILE else math.ceil(2 * widest / _WIDEST_TILE)
        first, *others = self.depths
        widths = [*[first] * self._passes * runs, *others * max(self._passes - 1, 1) * runs, *self.widths]
        length = self.keys if self._passes == 1 else min(self.rows, self.keys)
        matrix = sum(self._product(width, target) for width in widths) * (1 + _START / max(length, _TILE))
        operands = sum(self._operands(width, target) for width in (*self.depths, *self.widths))
        operands += self._passes * runs * self.side_bytes / target.bytes_per_second
        return (matrix + operands) / _EFFICIENCY + self._elementwise(target) * (self._passes + 1) / 2

    def _product(self, width: int, target: Target) -> float:
        slowdown = max(8 * self.itemsize / target.matrix_bits, 1)
        return 2 * self.scores * max(width, _NARROWEST) * slowdown / target.matrix_flops_per_second

    def _operands(self, width: int, target: Target) -> float:
        return self.scores * (1 / self.rows + 1 / self.keys) * width * self.itemsize / target.bytes_per_second

    def _elementwise(self, target: Target) -> float:
        return self.scores * self.ops / target.ops_per_second
