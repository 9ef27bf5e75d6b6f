"""Keeps `scaled_dot_product_attention` whole through AOTAutograd, as one op forward and one backward.

Decomposed, its scores would be saved from one graph for the other. PyTorch's own fused ops each take only some masks,
types and devices, and it decomposes the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

from hlo.frontends.torch.randomness import draw_seed, random_words, threshold_for
from hlo.frontends.torch.tensors import inverse

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float dropout, bool causal, float? scale"
_library = torch.library.Library("hlo", "FRAGMENT")
# The other two results are each row's largest score, and the logarithm of its total after a shift by that.
_library.define(f"attention({_INPUTS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor grad, Tensor result, Tensor shift, Tensor log_total, {_INPUTS}, bool for_mask)"
    " -> (Tensor, Tensor, Tensor, Tensor?)"
)
attention, attention_backward = torch.ops.hlo.attention.default, torch.ops.hlo.attention_backward.default


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _empty_rows(like: Tensor, width: int) -> Tensor:
    """Heads are next to features in memory if they are in `like`, so that merging them again moves nothing."""
    batch, heads, rows, _ = like.shape
    if torch.fx.experimental.symbolic_shapes.guard_or_false(like.stride(1) < like.stride(2)):
        return like.new_empty((batch, rows, heads, width)).transpose(1, 2)
    return like.new_empty((batch, heads, rows, width))


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(query.dtype, torch.float32)
    shift, log_total = (query.new_empty(query.shape[:3], dtype=dtype) for _ in range(2))
    return _empty_rows(query, value.shape[3]), shift, log_total


def _empty_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    query, key, value, mask = arguments[4:8]
    of_mask = mask.new_empty(mask.shape) if arguments[-1] else None
    return *(_empty_rows(x, x.shape[3]) for x in (query, key, value)), of_mask


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return _wide(x).repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = _wide(query) @ _for_each_head(key, query).mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return (
        scores.masked_fill(~scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(), -math.inf) if causal else scores
    )


def _dropped(x: Tensor, seed: Tensor | None, dropout: float) -> Tensor:
    return x if seed is None else x * (random_words(seed, x.shape) >= threshold_for(dropout)) / (1 - dropout)


def scale_of(scale: float | None, width: int) -> float:
    return width**-0.5 if scale is None else scale


def _forward(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """The op in PyTorch, for sizes that are left to it."""
    mask, seed, dropout, causal, scale = settings
    scores = _scores(query, key, mask, causal, scale_of(scale, query.shape[3]))
    shift = scores.amax(-1)
    is_empty = shift == -math.inf
    shift = shift.masked_fill(is_empty, 0)
    log_total = (scores - shift[..., None]).exp().sum(-1).log().masked_fill(is_empty, 0)
    weights = (scores - shift[..., None] - log_total[..., None]).exp()
    results = _dropped(weights, seed, dropout) @ _for_each_head(value, query), shift, log_total
    return tuple(empty.copy_(x) for empty, x in zip(_empty_results(query, key, value), results))


def _backward(grad: Tensor, result: Tensor, shift: Tensor, log_total: Tensor, *inputs: Any) -> tuple[Any, ...]:
    query, key, value, mask, seed, dropout, causal, scale, _ = inputs
    scale = scale_of(scale, query.shape[3])
    weights = (_scores(query, key, mask, causal, scale) - shift[..., None] - log_total[..., None]).exp()
    of_weights = _dropped(_wide(grad) @ _for_each_head(value, query).mT, seed, dropout)
    of_scores = weights * (of_weights - (_wide(grad) * result).sum(-1, keepdim=True))
    of_key, of_value = of_scores.mT @ _wide(query) * scale, _dropped(weights, seed, dropout).mT @ _wide(grad)
    gradients = [of_scores @ _for_each_head(key, query) * scale]
    gradients += [x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (of_key, of_value)]
    empties = _empty_gradients(grad, result, shift, log_total, *inputs)
    return tuple(
        None if empty is None else empty.copy_(x.sum_to_size(empty.shape))
        for empty, x in zip(empties, [*gradients, of_scores])
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    return *attention_backward(grad, *ctx.saved_tensors, *ctx.settings, ctx.needs_input_grad[3]), *[None] * 4


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention, _empty_results, lib=_library)
torch.library.register_fake(attention_backward, _empty_gradients, lib=_library)
torch.library.register_autograd(attention, _differentiate, setup_context=_save, lib=_library)

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's own decomposition takes what is unusual, and raises the errors for what is wrong."""
    tensors = query, key, value, attn_mask

    def in_pytorch(*tensors: Tensor | None) -> Any:
        return _SDPA._op_dk(_COMPOSITE, *tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    if not _is_plain(*tensors, enable_gqa) or dropout_p >= 1 or (is_causal and attn_mask is not None):
        with sdpa_kernel(SDPBackend.MATH):
            return in_pytorch(*tensors)

    def with_four_dims(x: Tensor) -> Tensor:
        return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]

    mask = None if attn_mask is None else with_four_dims(attn_mask)
    seed = draw_seed(query.device) if dropout_p > 0 else None
    result = attention(*map(with_four_dims, (query, key, value)), mask, seed, dropout_p, is_causal, scale)[0]
    result = result if query.dim() == 4 else result.squeeze(tuple(range(4 - query.dim())))
    order = _order_in_memory(in_pytorch, tensors)  # the model may take a view that only eager's strides allow
    in_order = result.permute(order)
    return result if in_order.is_contiguous() else in_order.contiguous().permute(inverse(order))


def _order_in_memory(op: Callable[..., Tensor], tensors: Sequence[Tensor | None]) -> list[int]:
    """The dimensions of the op's result from major to minor. It is called on stand-ins, and is not traced."""

    def stand_in(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or FakeTensorMode()
    with _disable_current_modes(), fake_mode:
        result = op(*(None if x is None else stand_in(x) for x in tensors))
        return compute_elementwise_output_logical_to_physical_perm(result)[0]  # type: ignore[no-any-return]


def _is_plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_grouped: bool) -> bool:
    tensors = query, key, value
    if any(map(is_traceable_wrapper_subclass, tensors)):  # such as a DTensor, which knows only PyTorch's own ops
        return False
    if any(x.dtype != query.dtype or x.dim() != query.dim() or x.is_nested or x.numel() == 0 for x in tensors):
        return False
    if not (2 <= query.dim() <= 4 and query.is_floating_point()) or key.shape[:-1] != value.shape[:-1]:
        return False
    if mask is not None:
        pairs = zip(reversed(mask.shape), reversed((*query.shape[:-1], key.shape[-2])))
        fits = mask.dim() <= query.dim() and all(size == 1 or size == full for size, full in pairs)
        if not fits or mask.dtype not in (torch.bool, torch.float32, query.dtype):
            return False
    if is_grouped and query.dim() > 2:
        has_heads = query.shape[:-3] == key.shape[:-3] and query.shape[-3] % key.shape[-3] == 0
    else:
        has_heads = query.shape[:-2] == key.shape[:-2]
    return bool(has_heads and query.shape[-1] == key.shape[-1])


@contextmanager
def keeping_attention_whole() -> Iterator[None]:
    """While it lasts, tracing decomposes the op our way, also where it is called from inside PyTorch's own layers."""
    before = dict(_SDPA.py_kernels)
    _SDPA.py_kernels[_COMPOSITE] = whole_attention
    _SDPA._dispatch_cache.clear()
    try:
        yield
    finally:
        _SDPA.py_kernels.clear()
        _SDPA.py_kernels.update(before)
        _SDPA._dispatch_cache.clear()
