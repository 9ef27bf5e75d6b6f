"""Reads HLO's one convolution op as a network's layer, or as one of that layer's two gradients.

The layer is `output[n, k, i] = sum(image[n, c, stride * i + dilation * u - padding] * filters[k, c, u])`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo.ir import Instruction

RESULT = 2


class Role(NamedTuple):
    array: int  # which operand of the convolution, or `RESULT`
    dims: tuple[int, ...]  # that array's dimensions, in the order of the formula

    def transposed(self) -> Role:
        return Role(self.array, (self.dims[1], self.dims[0], *self.dims[2:]))


class Layer(NamedTuple):
    image: Role
    filters: Role
    output: Role
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[int, ...]  # before the image's first element; it may be negative
    flipped: bool = False  # whether the array holds the filters back to front

    @property
    def roles(self) -> tuple[Role, Role, Role]:
        return self.image, self.filters, self.output


def as_layer(convolution: Instruction) -> Layer | None:
    """None for the rare convolution that is none of the three."""
    attributes = convolution.attributes
    labels, window = attributes["dim_labels"], attributes.get("window", ())
    if not window or any(dim.reversed for dim in window):
        return None
    left = Role(0, (labels.input_batch, labels.input_feature, *labels.input_spatial))
    right = Role(1, (labels.kernel_output_feature, labels.kernel_input_feature, *labels.kernel_spatial))
    result = Role(RESULT, (labels.output_batch, labels.output_feature, *labels.output_spatial))
    sizes, strides, low, _, spreads, dilations, _ = zip(*window)
    counts = [convolution.dims[dim] for dim in labels.output_spatial]
    feature_groups, batch_groups = (attributes.get(f"{kind}_group_count", 1) for kind in ("feature", "batch"))
    # The gradient of the filters slides a large window through a few places.
    is_wide = math.prod((*counts, *strides)) < math.prod((*sizes, *dilations))
    gives_filters = batch_groups > 1 or (is_wide and feature_groups == 1)
    if max(spreads) == 1:
        if gives_filters:
            return Layer(left.transposed(), result.transposed(), right.transposed(), dilations, strides, low)
        return Layer(left, right, result, strides, dilations, low)
    if feature_groups * batch_groups > 1 or max(dilations if gives_filters else strides) > 1:
        return None
    taps, steps = (counts, strides) if gives_filters else (sizes, dilations)
    padding = tuple((count - 1) * step - before for count, step, before in zip(taps, steps, low))
    if gives_filters:
        return Layer(right.transposed(), result, left.transposed(), spreads, steps, padding, flipped=True)
    return Layer(result, right.transposed(), left, spreads, steps, padding, flipped=True)
