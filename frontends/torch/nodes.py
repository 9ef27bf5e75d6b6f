"""Questions about the nodes of an ATen graph."""

from __future__ import annotations

import operator
import re
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from hlo.ir import Frame

aten = torch.ops.aten

_FRAME = re.compile(r'File "([^"\n]*)", line (\d+), in (\S+)')


def value_of(node: fx.Node) -> Any:
    """What tracing found: a fake tensor, a number that may be symbolic, or a sequence of those."""
    return node.meta.get("val")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def arguments_of(node: fx.Node) -> list[Any]:
    """Every argument of the node's op, in the order of its schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def is_view(node: fx.Node) -> bool:
    """Whether the node's tensors share the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and (
        node.target.is_view or node.target is aten._unsafe_view.default
    )


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the memory, as far as the graph shows."""
    while is_view(node) or node.target is aten.copy_.default:
        node = node.args[0]
    return node


def is_static(node: fx.Node) -> bool:
    """Whether it gives only tensors, of known sizes and strides."""
    leaves = (leaf for leaf in tree_leaves(value_of(node)) if leaf is not None)
    return all(isinstance(leaf, torch.Tensor) and not leaf._has_symbolic_sizes_strides for leaf in leaves)


def frames_of(node: fx.Node) -> tuple[Frame, ...]:
    """The Python stack that made the node, innermost first."""
    return _parse(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=4096)
def _parse(trace: str) -> tuple[Frame, ...]:
    return tuple(Frame(file, int(line), 0, function) for file, line, function in reversed(_FRAME.findall(trace)))
