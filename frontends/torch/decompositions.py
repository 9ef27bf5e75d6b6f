"""Which ops are rewritten into others before they reach the table of rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._inductor import inductor_prims

from hlo.frontends.torch import randomness
from hlo.frontends.torch.rules import RULES
from hlo.frontends.torch.rules.table import Function

aten = torch.ops.aten

# PyTorch has decompositions of these too, beyond those that leave Core ATen.
_FURTHER = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _softmax addmv
    batch_norm_backward dist elu glu grid_sampler_2d leaky_relu
    linalg_vector_norm native_batch_norm native_group_norm native_layer_norm new_empty_strided permute_copy
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward tril_indices triu_indices
    unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest2d_backward upsample_nearest3d upsample_trilinear3d view_copy narrow_copy
""".split()  # noqa: SIM905

_OURS: dict[Any, Callable[..., Any]] = {}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions([getattr(aten, name) for name in _FURTHER])}
    table |= _OURS | randomness.DECOMPOSITIONS | _foreach_decompositions()
    return {op: decomposition for op, decomposition in table.items() if op not in RULES}


def _decomposes(*ops: Any) -> Callable[[Function], Function]:
    def register(decomposition: Function) -> Function:
        _OURS.update(dict.fromkeys(ops, decomposition))
        return decomposition

    return register


def _foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    """An optimiser's ops on lists of tensors are one op for each tensor. Fusion packs them into few kernels again."""
    renamed = {"norm": torch.linalg.vector_norm, "maximum": torch.clamp_min, "minimum": torch.clamp_max}
    renamed |= {"copy": aten.copy.default, "zero": torch.zeros_like}
    table = {}
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        single = packet.removeprefix("_foreach_")
        if single == packet or packet.endswith("_") or "out" in overload:
            continue
        function = renamed.get(single) or getattr(torch, single, None)
        if single in ("addcmul", "addcdiv"):
            function = None if overload == "Tensor" else _with_value(function)
        if function is not None:
            table[getattr(getattr(aten, packet), overload or "default")] = _for_each(function)
    return table


def _with_value(function: Any) -> Callable[..., Tensor]:
    return lambda x, y, z, value=1: function(x, y, z, value=value)


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def decomposed(*arguments: Any, **options: Any) -> list[Tensor]:
        count = next(len(argument) for argument in arguments if isinstance(argument, Sequence))
        columns = [argument if isinstance(argument, Sequence) else [argument] * count for argument in arguments]
        if function is torch.linalg.vector_norm and len(columns) == 3:
            options["dtype"] = columns.pop()[0]
        return [function(*row, **options) for row in zip(*columns)]

    return decomposed


@_decomposes(aten._native_batch_norm_legit_functional.default)
def _batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    _, _, training, _, _ = settings
    if training and x.is_cuda and x.dtype == torch.bfloat16:
        return batch_norm_from_sums(x, weight, bias, *settings)
    return decomposition_table[aten._native_batch_norm_legit_functional.default](x, weight, bias, *settings)


def batch_norm_from_sums(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    """The variance comes from plain sums, which the kernel that makes `x` can take as it goes.

    A GPU's short runs of f32 sums lose less than rounding `x` to bf16 has added. A CPU's long ones would not.
    """
    old_mean, old_variance, _, momentum, epsilon = settings
    wide, others, count = x.float(), [0, *range(2, x.dim())], x.numel() / x.shape[1]
    mean = wide.mean(others)
    variance = ((wide * wide).mean(others) - mean * mean).clamp_min(0)
    scale = (variance + epsilon).rsqrt()
    channels = (slice(None), *[None] * (x.dim() - 2))
    y = (x - mean[channels]) * (scale if weight is None else scale * weight)[channels]
    y = y if bias is None else y + bias[channels]
    news = (mean, old_mean), (variance * (count / (count - 1)), old_variance)
    return y.to(x.dtype), mean, scale, *(momentum * new + (1 - momentum) * old for new, old in news)


@_decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if source.numel() == 0:
        return x.clone()
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.reshape(-1)[places].view(x.shape), x).contiguous()


def _distances(differences: Tensor, p: float) -> Tensor:
    if p == math.inf and differences.shape[-1] == 0:
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, -1)


@_decomposes(aten._cdist_forward.default)
def _cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _distances(x.unsqueeze(-2) - y.unsqueeze(-3), p).contiguous()


@_decomposes(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _distances(x[first] - x[second], p)


@_decomposes(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    wide, unit = x.to(torch.promote_types(x.dtype, torch.float32)), 10.0 ** abs(decimals)
    return ((wide * unit).round() / unit if decimals >= 0 else (wide / unit).round() * unit).to(x.dtype)


@_decomposes(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    return x.view(getattr(torch, f"int{8 * x.dtype.itemsize}")) < 0 if x.is_floating_point() else x < 0


@_decomposes(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(x: Tensor, sign: Any) -> Tensor:
    dtype = torch.result_type(x, sign)
    size = x.to(dtype if dtype.is_floating_point else torch.get_default_dtype()).abs()
    if isinstance(sign, Tensor):
        return torch.where(_signbit(sign), -size, size)
    return -size if math.copysign(1, sign) < 0 else size


@_decomposes(aten.linspace.default)
def _linspace(start: float, end: float, steps: int, **options: Any) -> Tensor:
    """PyTorch's decomposition forgets that integers are spaced between the ends rounded towards zero."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    if not (dtype.is_floating_point or dtype.is_complex):
        start, end = int(start), int(end)
    return decomposition_table[aten.linspace.default](start, end, steps, **options)


@_decomposes(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Any:
    """PyTorch's decomposition reads an index of no dimensions on the host."""
    return aten.index.Tensor(x.reshape(-1), [index]) if x.numel() else NotImplemented


@_decomposes(inductor_prims.fma)
def _multiply_add(x: Tensor, y: Tensor, addend: Tensor) -> Tensor:
    """Dynamo writes this for `addcmul_` and its kin, whatever the back end."""
    return x * y + addend


@_decomposes(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(grad: Tensor, direction: Tensor, gain: Tensor, norms: Tensor, dim: int) -> Any:
    others = [other for other in range(direction.dim()) if other != dim]
    unit = direction / norms  # which are in f32 at least
    along = (grad * unit).sum(others, keepdim=True) if others else grad * unit
    return ((grad - unit * along) * (gain / norms)).to(direction.dtype).contiguous(), along.to(gain.dtype)


@_decomposes(aten.fmax.default)
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x > y), x, y)


@_decomposes(aten.fmin.default)
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x < y), x, y)


@_decomposes(aten._embedding_bag_forward_only.default)
def _embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> Any:
    """Only the first result is computed, as the others serve the backward pass."""
    defaults: tuple[Any, ...] = (False, 0, False, None, False, -1)
    _, mode, _, weights, _has_end, padding = (*settings, *defaults[len(settings) :])
    stated = torch._meta_registrations.meta_embedding_bag_forward_only(table, indices, offsets, *settings)
    count, places = stated[0].shape[0], torch.arange(indices.shape[0], device=indices.device)
    if count == 0 or indices.shape[0] == 0:
        return tuple(map(torch.zeros_like, stated))
    starts = places.new_zeros(indices.shape[0] + 1).index_put([offsets], places.new_ones(()), accumulate=True)
    bags = starts.cumsum(0)[:-1] - 1
    bags = torch.where(indices == padding, count, bags)[:, None].expand(-1, table.shape[1])  # one more, to drop
    rows = table[indices] if weights is None else table[indices] * weights[:, None]
    reduction = ("sum", "mean", "amax")[mode]
    totals = table.new_zeros(count + 1, table.shape[1]).scatter_reduce(0, bags, rows, reduction, include_self=False)
    return totals[:count].clone(), *map(torch.zeros_like, stated[1:])
