"""Batch normalisation, computed in 64 bits."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlo.evaluate.movement import along
from hlo.evaluate.values import Array, Value, convert, widen
from hlo.ir import Instruction
from hlo.ops.compound import epsilon


class _BatchNorm:
    """The operands of a batch-norm op, with its vectors lying along the feature dimension."""

    def __init__(self, op: Instruction, operands: Sequence[Array]) -> None:
        feature, rank = op.attributes["feature_index"], operands[0].ndim
        self.op = op
        self.others = tuple(dim for dim in range(rank) if dim != feature)
        self.count = math.prod(operands[0].shape[dim] for dim in self.others)
        self.operands = [widen(x if x.ndim == rank else along(x, [feature], rank)) for x in operands]

    def sum(self, x: Array) -> Array:
        return np.asarray(x.sum(self.others, keepdims=True))

    def deviation(self, variance: Array) -> Array:
        return np.asarray(np.sqrt(variance + epsilon(self.op.attributes)))

    def results(self, *arrays: Array) -> tuple[Array, ...]:
        return tuple(convert(x, leaf.dtype).reshape(leaf.dims) for x, (_, leaf) in zip(arrays, self.op.shape.leaves()))


def _inference(op: Instruction, *operands: Array) -> Array:
    norm = _BatchNorm(op, operands)
    x, scale, offset, mean, variance = norm.operands
    return norm.results((x - mean) / norm.deviation(variance) * scale + offset)[0]


def _training(op: Instruction, *operands: Array) -> Value:
    norm = _BatchNorm(op, operands)
    x, scale, offset = norm.operands
    mean = norm.sum(x) / norm.count
    variance = norm.sum((x - mean) ** 2) / norm.count
    return norm.results((x - mean) / norm.deviation(variance) * scale + offset, mean, variance)


def _grad(op: Instruction, *operands: Array) -> Value:
    norm = _BatchNorm(op, operands)
    x, scale, mean, variance, gradient = norm.operands
    normal = (x - mean) / norm.deviation(variance)
    of_offset, of_scale = norm.sum(gradient), norm.sum(gradient * normal)
    of_x = scale / norm.deviation(variance) * (gradient - (of_offset + normal * of_scale) / norm.count)
    return norm.results(of_x, of_scale, of_offset)


RULES: dict[str, Callable[..., Value]] = {
    "batch-norm-grad": _grad,
    "batch-norm-inference": _inference,
    "batch-norm-training": _training,
}
