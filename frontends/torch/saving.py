"""Chooses what the forward pass saves for the backward one. PyTorch's minimum cut decides, with some guidance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from hlo.frontends.torch.attention import attention_backward
from hlo.frontends.torch.nodes import is_view, tensors_of, value_of
from hlo.frontends.torch.randomness import draw_seed, share_seeds
from hlo.frontends.torch.rules import RULES
from hlo.ir import post_order

aten = torch.ops.aten

_KEY, _MASK = 5, 7  # among the arguments of `attention_backward`
_POOL_GRADIENTS = {aten.max_pool2d_with_indices_backward.default: 2, aten.max_pool3d_with_indices_backward.default: 3}


def partition(joint: fx.GraphModule, examples: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    share_seeds(joint.graph)
    for op, rank in _POOL_GRADIENTS.items():
        for node in joint.graph.find_nodes(op="call_function", target=op):
            _narrow_positions(node, rank)
    for node in joint.graph.find_nodes(op="call_function", target=draw_seed):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in (*_mask_makers(joint.graph), *_repeats_of_heads(joint.graph)):
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    return min_cut_rematerialization_partition(joint, examples, **options)  # type: ignore[no-any-return]


def _narrow_positions(gradient: fx.Node, rank: int) -> None:
    """Where each maximum of a pool was is saved in as few bits as will do, and not in 64."""
    positions, plane = gradient.args[-1], math.prod(value_of(gradient).shape[-rank:])
    fitting = (dtype for dtype in (torch.int16, torch.int32) if statically_known_true(plane <= torch.iinfo(dtype).max))
    if narrow := next(fitting, None):
        for dtype in (narrow, torch.int64):
            with gradient.graph.inserting_after(positions):
                converted = gradient.graph.call_function(aten._to_copy.default, (positions,), {"dtype": dtype})
            converted.meta = positions.meta | {"val": value_of(positions).to(dtype)}
            positions = converted
        gradient.args = (*gradient.args[:-1], positions)


def _mask_makers(graph: fx.Graph) -> list[fx.Node]:
    """A kernel skips masked blocks only if it sees the comparison of positions that the mask was made from."""
    masks = [node.args[_MASK] for node in graph.find_nodes(op="call_function", target=attention_backward)]

    def is_cheap(node: fx.Node | None) -> bool:
        if node is None or node.target not in RULES or node.target.namespace == "hlo":
            return False
        sources = (x for source in node.all_input_nodes for x in tensors_of(source))
        return is_view(node) or not any(x.is_floating_point() and x.dim() for x in sources)

    return post_order(filter(is_cheap, masks), lambda node: filter(is_cheap, node.all_input_nodes))


def _repeats_of_heads(graph: fx.Graph) -> Iterator[fx.Node]:
    """Keys and values that the model has repeated for each head of a group. A kernel reads them as a broadcast."""
    for node in graph.find_nodes(op="call_function", target=attention_backward):
        for step in node.args[_KEY:_MASK]:
            steps = []
            while step.target in RULES and (is_view(step) or step.target is aten.clone.default):
                steps.append(step)
                step = step.args[0]
            if any(step.target is aten.expand.default for step in steps):
                yield from steps
