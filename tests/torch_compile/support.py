"""Compiles as `torch.compile(backend="hlo")` does, and keeps the graphs to look at."""

import copy
from functools import partial

import torch
from torch.utils import _pytree as pytree

from hlo.frontends.torch.backend import capture, settings_from


class Compiled:
    def __init__(self, fn, dynamic=None, **options):
        self.graphs = []
        backend = partial(capture, settings=settings_from("lite", options), observe=self.graphs.append)
        self._compiled = torch.compile(fn, backend=backend, dynamic=dynamic)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    @property
    def hosted(self):
        return [op for graph in self.graphs for op in graph.hosted]

    @property
    def executables(self):
        return [launch.executable for graph in self.graphs for part in graph.parts for launch in part.launches.values()]


def outcome(fn, args, parameters=()):
    """The results, the arguments afterwards, and the gradients of a sum with uneven weights."""
    results = pytree.tree_leaves(fn(*args))
    leaves = [x for x in (*args, *parameters) if isinstance(x, torch.Tensor) and x.requires_grad]
    heads = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    weights = [(torch.arange(y.numel(), device=y.device) * 7 % 5 / 2 - 0.75).view(y.shape).to(y.dtype) for y in heads]
    gradients = torch.autograd.grad(heads, leaves, weights, materialize_grads=True) if heads and leaves else ()
    return [*results, *args, *gradients]


def assert_like_eager(fn, *args, tolerance=1e-4, **options):
    """With the same strides and buffers too, and nothing left to PyTorch. Returns the compiled function."""
    twin, twins = copy.deepcopy((fn, args))
    compiled = Compiled(fn, **{"fullgraph": True, **options})
    is_module = isinstance(fn, torch.nn.Module)
    got = outcome(compiled, args, list(fn.parameters()) if is_module else ())
    want = outcome(twin, twins, list(twin.parameters()) if is_module else ())
    if is_module:
        got, want = [*got, *fn.buffers()], [*want, *twin.buffers()]
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert got[0].stride() == want[0].stride()
    assert compiled.executables
    return compiled
