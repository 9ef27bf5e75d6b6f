"""PyTorch's own samples of each op, compiled and compared with eager, forward and backward.

`python -m tests.torch_compile.op_samples [NAME ...]` runs them, and prints what is wrong and what is hosted.
"""

import argparse
import itertools
import random
import time
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from hlo.frontends.torch.backend import capture, settings_from

DTYPES = (torch.float32, torch.bfloat16, torch.int64)
OPS = {op.full_name: op for op in op_db if not op.name.startswith("jiterator")}  # those compile CUDA source

# Their values are undefined or random, so only types and sizes are compared. test_semantics.py has their statistics.
_UNDEFINED = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "resize", "multinomial", "rrelu")
_UNDEFINED += ("cauchy", "exponential", "geometric", "lowrank", "fractional_max_pool")
_FREE_TO_BREAK_TIES = ("topk", "sort", "msort")  # where there are ties, only their values are defined
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.complex64: 1e-4, torch.bfloat16: 2**-6, torch.half: 2e-3}


class Untraceable(Exception):
    """PyTorch cannot make a graph of it, so no back end would be given one."""


class _Call(torch.nn.Module):
    def __init__(self, op, sample):
        super().__init__()
        self.op = op
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.graph = torch.fx.Graph()  # in which Dynamo's graphs have their source lines

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [x for x in pytree.tree_leaves(self.op(*args, **kwargs)) if isinstance(x, torch.Tensor)]


def samples(name, dtype, count, seed=0, device="cpu"):
    op = OPS[name]
    if dtype not in op.supported_dtypes(device):
        return []
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(device) and dtype.is_floating_point
    every = list(itertools.islice(op.sample_inputs(device, dtype, requires_grad=has_gradient), 400))
    if op.name.endswith("multi_head_attention_forward"):  # without its dropout, so that values can be compared
        for sample in every:
            sample.args = (*sample.args[:9], 0.0, *sample.args[10:])
    return random.Random(f"{name} {dtype} {seed}").sample(every, min(count, len(every)))


def _copy(x, wide=False):
    """With the same strides and offset, as some ops read the storage."""
    if wide and x.is_floating_point():
        return x.detach().double().requires_grad_(x.requires_grad)
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def _outcome(function, tensors):
    """The results, the arguments afterwards, and the gradients."""
    torch.manual_seed(0)
    results = list(function(*tensors))
    leaves, heads = [x for x in tensors if x.requires_grad], [y for y in results if y.requires_grad]
    if not (leaves and heads):
        return [*results, *tensors]
    weights = [(torch.arange(y.numel(), device=y.device) * 7 % 5 / 2 - 0.75).view(y.shape).to(y.dtype) for y in heads]
    return [*results, *tensors, *torch.autograd.grad(heads, leaves, weights, materialize_grads=True)]


def _is_close(got, want):
    if not (got.is_floating_point() or got.is_complex()):
        return torch.equal(got, want)
    tolerance = _TOLERANCES.get(got.dtype, 1e-7)
    got, want = (x.detach().to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, want))
    finite = want[want.isfinite()].abs()
    typical = float(finite.mean()) if finite.numel() else 0
    return torch.allclose(got, want, rtol=tolerance, atol=tolerance * typical + 1e-6, equal_nan=True)


def check(name, sample, backend):
    """Returns the hosted ops. Where eager has lost accuracy, twice its error against a run in f64 is allowed."""
    call, graphs = _Call(OPS[name], sample), []
    if any(x.layout != torch.strided for x in call.tensors):
        raise Untraceable
    try:
        wanted = _outcome(call, list(map(_copy, call.tensors)))
    except RuntimeError as error:
        raise Untraceable from error
    tensors = list(map(_copy, call.tensors))
    try:
        compiled = capture(call, tensors, settings_from(None, {"backend": backend}), graphs.append)
    except Exception as error:
        if _is_traceable(call, tensors):
            raise
        raise Untraceable from error
    for number, (got, want) in enumerate(zip(_outcome(compiled, tensors), wanted, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"array {number}: {got} is not like {want}"
        if any(word in name for word in _UNDEFINED) or sample.kwargs.get("dropout_p") or got.layout != torch.strided:
            continue
        if name in _FREE_TO_BREAK_TIES and number > 0 and call.tensors[0].unique().numel() < call.tensors[0].numel():
            continue
        if not _is_close(got, want):
            precise = _in_f64(call, number)
            assert precise is not None and (_is_close(got, precise) or _is_no_worse(got, want, precise)), (
                f"array {number}: {got} should be {want}"
            )
    return [op.name for graph in graphs for op in graph.hosted]


def _is_no_worse(got, want, precise):
    ours, eager = (float((x.detach().double() - precise.detach()).abs().max()) for x in (got, want))
    return got.is_floating_point() and ours <= 2 * eager


def _in_f64(call, number):
    try:
        return _outcome(call, [_copy(x, wide=True) for x in call.tensors])[number]
    except (RuntimeError, IndexError):
        return None


def _is_traceable(call, tensors):
    try:
        torch._dynamo.lookup_backend("aot_eager")(call, tensors)
    except Exception:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPS))
    parser.add_argument("--samples", type=int, default=1000, help="the most for each op and type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--share", default="0/1", metavar="K/N", help="take every Nth op, starting at the Kth")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    first, step = map(int, given.share.split("/"))
    for name in given.names[first::step]:
        hosted, counts, start = set(), {"right": 0, "wrong": 0, "untraceable": 0}, time.process_time()
        for dtype in DTYPES:
            for sample in samples(name, dtype, given.samples, given.seed, given.device):
                try:
                    hosted.update(check(name, sample, given.backend))
                    counts["right"] += 1
                except Untraceable:
                    counts["untraceable"] += 1
                except Exception as error:
                    counts["wrong"] += 1
                    message = " ".join(f"{type(error).__name__}: {error}".split())
                    print(f"WRONG {name} {dtype} {sample.summary():.400}\n    {message:.500}")
        print(name, counts, f"{time.process_time() - start:.1f} s", *sorted(hosted), flush=True)


if __name__ == "__main__":
    main()
