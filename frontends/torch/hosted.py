"""Decides which nodes of an ATen graph we compile. PyTorch runs the others, which are called hosted."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from hlo.frontends.torch.lowering import ADDRESSING
from hlo.frontends.torch.nodes import arguments_of, base_of, frames_of, is_static, is_view, tensors_of, value_of
from hlo.frontends.torch.randomness import draw_seed
from hlo.frontends.torch.rules import RULES
from hlo.frontends.torch.tensors import HLO_TYPES, TensorType
from hlo.ir import Frame, Metadata

aten = torch.ops.aten

_LARGEST_LITERAL = 4096  # elements; a larger constant is passed in, and so stays out of the module's text
_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)
_SIZED_BY_DATA = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


class Hosted(NamedTuple):
    """One hosted op: PyTorch's name for it, why it is hosted, and the line that it came from."""

    name: str
    kind: str
    source: Frame | None

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})" + (f" at {self.source.file}:{self.source.line}" if self.source else "")


def is_size_arithmetic(node: fx.Node) -> bool:
    """Whether it gives a Python number that is known once the sizes are."""
    if node.op != "call_function" or not isinstance(value_of(node), (int, float, *torch.types.py_sym_types)):
        return False
    return node.target in _SIZE_QUERIES or not any(map(tensors_of, node.all_input_nodes))


def find_hosted(graph: fx.Graph) -> dict[fx.Node, str]:
    """The nodes that we do not compile, each with the reason. That is empty if it computes nothing."""
    hosted: dict[fx.Node, str] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "output") or is_size_arithmetic(node):
            continue
        if node.op == "get_attr":
            is_literal = tensors_of(node) and is_static(node) and value_of(node).numel() <= _LARGEST_LITERAL
            reason = None if is_literal and not _unusual(node, True) else ""
        elif node.target is operator.getitem:
            reason = "" if node.args[0] in hosted else None
        else:
            reason = _reason(node, hosted)
        if reason is not None:
            hosted[node] = "" if is_view(node) or node.target is draw_seed else reason
    for node in reversed(graph.nodes):
        if is_view(node) and node.target is not operator.getitem and _changes_type(node) and _escapes(node, hosted):
            hosted[node] = ""
    return hosted


def describe(hosted: dict[fx.Node, str]) -> list[Hosted]:
    listed = (node for node, reason in hosted.items() if reason)
    return [Hosted(str(node.target), hosted[node], Metadata(frames=frames_of(node)).source) for node in listed]


def _reason(node: fx.Node, hosted: dict[fx.Node, str]) -> str | None:
    op = node.target
    if op is aten.copy_.default and node.args[0].op == "placeholder":
        return _unusual(node, True)
    if op in ADDRESSING:
        return _unusual(node, False) or (None if _stays_inside(node, hosted) else "reads the storage of a tensor")
    rule = RULES.get(op)
    if rule and (not rule.accepts or rule.accepts(*fx.map_arg(arguments_of(node), value_of))):
        return _unusual(node, rule.takes_complex)
    if not isinstance(op, torch._ops.OpOverload):
        return "higher-order op" if isinstance(op, torch._ops.HigherOrderOperator) else "Python function"
    if op in (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default):
        return ""
    if rule or any(tag in op.tags for tag in _SIZED_BY_DATA):
        return "data-dependent shape"
    return "no lowering" if op.namespace in ("aten", "prims") else "custom op"


def _unusual(node: fx.Node, takes_complex: bool) -> str | None:
    tensors = [x for source in (node, *node.all_input_nodes) for x in tensors_of(source)]
    for x in tensors:
        if x.layout != torch.strided or x.is_nested or x.is_conj() or x.is_neg():
            return "sparse, nested or conjugated tensor"
        if x.dtype not in HLO_TYPES or (x.is_complex() and not takes_complex):
            return f"type {x.dtype}"
        if x.device.type not in ("cpu", "cuda"):
            return f"device {x.device}"
    return "pinned memory" if node.kwargs.get("pin_memory") else None


def _stays_inside(node: fx.Node, hosted: dict[fx.Node, str]) -> bool:
    """Whether `as_strided` or its inverse touches only the elements of one dense tensor."""
    source, *arguments = arguments_of(node)
    sizes, strides, offset = arguments[-3:]
    base = source
    while node.target is aten.as_strided.default and is_view(base):
        if base in hosted or (base.target is not operator.getitem and _changes_type(base)):
            return False
        base = base.args[0]
    figures = tree_leaves([sizes, strides, offset or 0])
    if not (is_static(base) and is_static(source) and all(isinstance(figure, int) for figure in figures)):
        return False
    if offset is not None and base_of(base).op == "placeholder":  # no guard holds an argument to its offset
        return False
    held = TensorType.of(value_of(base))
    first = (value_of(source).storage_offset() if offset is None else offset) - held.offset
    last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    return bool(held.is_dense and first >= 0 and last < held.size)


def _changes_type(view: fx.Node) -> bool:
    return any(x.dtype != value_of(view.args[0]).dtype for x in tensors_of(view))


def _escapes(view: fx.Node, hosted: dict[fx.Node, str]) -> bool:
    """Whether PyTorch gets the view itself, which must then really share its memory."""
    return any(u.op == "output" or u in hosted or (is_view(u) and _escapes(u, hosted)) for u in view.users)
