"""Random ops, as pure functions of one seed that each call draws from PyTorch's generator.

So results follow `torch.manual_seed`, though they are not eager's, and a backward pass can draw a mask again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

# Philox 2x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
MULTIPLIER, KEY_STEP, ROUNDS = 0xD256D193, 0x9E3779B9, 10
_WORD = 2**32 - 1
_SEED_STEP = 0x9E3779B97F4A7C15  # between the seeds of one call's random ops: 2**64 over the golden ratio

_library = torch.library.Library("hlo", "FRAGMENT")
_library.define("draw_seed(Device device) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.define("random_words(Tensor seed, SymInt[] size) -> Tensor")
draw_seed, random_words = torch.ops.hlo.draw_seed.default, torch.ops.hlo.random_words.default


def _draw_seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=device)


def _random_words(seed: Tensor, size: Sequence[int]) -> Tensor:
    """The same bits as the compiled op gives, for sizes that are left to PyTorch."""
    positions = torch.arange(math.prod(size), device=seed.device).view(size)
    key, low, high = seed & _WORD, positions & _WORD, ((seed ^ positions) >> 32) & _WORD
    for _ in range(ROUNDS):
        product = low * MULTIPLIER
        low, high, key = ((product >> 32) & _WORD) ^ high ^ key, product & _WORD, (key + KEY_STEP) & _WORD
    return low.to(torch.int32)


_library.impl("draw_seed", _draw_seed, "CompositeExplicitAutograd")
_library.impl("random_words", _random_words, "CompositeExplicitAutograd")
torch.library.register_fake(draw_seed, lambda device: torch.empty((), dtype=torch.int64, device=device), lib=_library)
torch.library.register_fake(random_words, lambda seed, size: seed.new_empty(size, dtype=torch.int32), lib=_library)


def share_seeds(graph: fx.Graph) -> None:
    """Replaces the draws on each device by one at the start, so that none of them cuts the graph."""
    shared: dict[torch.device, fx.Node] = {}
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for number, node in enumerate(graph.find_nodes(op="call_function", target=draw_seed)):
        device = node.meta["val"].device
        if device not in shared:
            shared[device] = node
            if node is not start:
                start.prepend(node)
            continue
        step = (number * _SEED_STEP + 2**63) % 2**64 - 2**63
        node.target, node.args, node.kwargs = aten.add.Tensor, (shared[device], step), {}


def threshold_for(probability: float) -> int:
    """A random word is below this with the given probability."""
    return min(round(probability * 2**32), _WORD) - 2**31


def _words(size: Sequence[int], device: Any) -> Tensor:
    return random_words(draw_seed(torch.device(device or "cpu")), size)


def _words_like(x: Tensor) -> Tensor:
    """Drawn in memory order, so that what is computed from them keeps the strides of `x`."""
    order = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(x)[0]
    return _words([x.shape[dim] for dim in order], x.device).permute([order.index(dim) for dim in range(x.dim())])


def _unit(words: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), with as many bits as the type holds, so that none rounds up to 1."""
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    whole = words() if bits < 32 else (words().long() << 32) ^ words().long()
    return ((whole & (2**bits - 1)).to(_wide(dtype)) * 2.0**-bits).to(dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _normal(words: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    """Box and Muller's transform."""
    radius = torch.sqrt(-2 * torch.log(1 - _unit(words, _wide(dtype))))
    return (radius * torch.cos(2 * math.pi * _unit(words, _wide(dtype)))).to(dtype)


def _integers(words: Callable[[], Tensor], low: int, high: int, dtype: torch.dtype) -> Tensor:
    whole = ((words().long() << 32) ^ words().long()) & (2**63 - 1)
    return (whole % (high - low) + low).to(dtype)


def _factory(distribution: Callable[..., Tensor]) -> Callable[..., Any]:
    def decomposed(size: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
        dtype = dtype or torch.get_default_dtype()
        return NotImplemented if dtype.is_complex else distribution(lambda: _words(size, device), dtype)

    return decomposed


def _like(distribution: Callable[..., Tensor]) -> Callable[..., Any]:
    def decomposed(x: Tensor, **options: Any) -> Any:
        like = torch.empty_like(x, **options)
        return NotImplemented if like.is_complex() else distribution(lambda: _words_like(like), like.dtype)

    return decomposed


def _randint(low: int, high: int, size: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if not 0 < high - low < 2**56:  # the remainder of 63 bits would not be uniform
        return NotImplemented
    return _integers(lambda: _words(size, device), low, high, dtype or torch.int64)


def _randperm(count: int, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    keys = (_words([count], device).long() << 32) ^ _words([count], device).long()
    return keys.argsort().to(dtype or torch.int64)


def _dropout(x: Tensor, probability: float, train: bool | None) -> Any:
    if train is False or probability == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if probability == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    keeps = _words_like(x) >= threshold_for(probability)
    return x * keeps * (1 / (1 - probability)), keeps


def _in_place_of(sample: Callable[..., Tensor]) -> Callable[..., Any]:
    """For the functional forms of `x.uniform_()` and its kin. A generator of the user's own is left to PyTorch."""

    def decomposed(x: Tensor, *settings: Any, generator: Any = None, **named: Any) -> Any:
        if generator is not None or x.is_complex():
            return NotImplemented
        return sample(x, lambda: _words_like(x), *settings, **named).to(x.dtype)

    return decomposed


def _bernoulli(x: Tensor, words: Callable[[], Tensor], p: Any = 0.5) -> Tensor:
    return _unit(words, torch.float32) < p


def _uniform(x: Tensor, words: Callable[[], Tensor], low: float = 0, high: float = 1) -> Tensor:
    return _unit(words, x.dtype).to(_wide(x.dtype)) * (high - low) + low


def _scaled_normal(x: Tensor, words: Callable[[], Tensor], mean: float = 0, std: float = 1) -> Tensor:
    return _normal(words, _wide(x.dtype)) * std + mean


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.rand.default: _factory(_unit),
    aten.randn.default: _factory(_normal),
    aten.rand_like.default: _like(_unit),
    aten.randn_like.default: _like(_normal),
    aten.randint.low: _randint,
    aten.randint.default: lambda high, size, **options: _randint(0, high, size, **options),
    aten.randperm.default: _randperm,
    aten.native_dropout.default: _dropout,
    aten.bernoulli.default: _in_place_of(lambda x, words: _bernoulli(x, words, x)),
    aten.bernoulli.p: _in_place_of(_bernoulli),
    aten.bernoulli.Tensor: _in_place_of(_bernoulli),
    aten.uniform.default: _in_place_of(_uniform),
    aten.normal_functional.default: _in_place_of(_scaled_normal),
}
