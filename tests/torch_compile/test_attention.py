"""`scaled_dot_product_attention` is right both ways, and its scores never reach memory."""

import pytest
import torch
import torch.nn.functional as F

import hlo
from hlo.frontends.torch.attention import attention, keeping_attention_whole
from hlo.passes.attention.cost import Proposal
from tests.torch_compile.support import Compiled, assert_like_eager


def heads(device, length, key_heads=4, dtype=torch.float32, width=16):
    shapes = [(2, length, count, width) for count in (4, key_heads, key_heads)]
    return [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def with_empty_row(device, length, dtype):
    mask = torch.rand(2, 1, length, length, device=device) < 0.7
    mask[0, 0, 3] = False
    return mask


CASES = {
    "causal and grouped": (2, None, {"is_causal": True, "enable_gqa": True}),
    "a mask with an empty row": (4, with_empty_row, {"scale": 0.3}),
    "a learnt bias": (
        4,
        lambda device, n, dtype: torch.randn(4, n, n, device=device, dtype=dtype).requires_grad_(),
        {},
    ),
}


def case(name, device, length, dtype=torch.float32, width=16, **more):
    key_heads, mask, options = CASES[name]
    arguments = *heads(device, length, key_heads, dtype, width), mask and mask(device, length, dtype)
    return lambda *xs: F.scaled_dot_product_attention(*xs, **options, **more).contiguous(), *arguments


@pytest.mark.parametrize("name", CASES)
def test_it_matches_eager(name, device):
    assert_like_eager(*case(name, device, 24))


@pytest.mark.parametrize("name", CASES)
def test_a_gpus_gradient_from_saved_statistics(name, monkeypatch):
    monkeypatch.setattr(Proposal, "is_faster", lambda *_: True)  # as at larger sizes
    assert_like_eager(*case(name, "cpu", 64, torch.half), tolerance=1e-2, backend="triton-interpreter")


def test_a_cpus_gradient_survives_a_saturated_softmax_in_bf16():
    arguments = [(x.detach()[0] * 5).requires_grad_() for x in heads("cpu", 6, dtype=torch.bfloat16, width=8)]
    assert_like_eager(F.scaled_dot_product_attention, *arguments, tolerance=2**-5)


def test_its_result_has_eagers_strides(device):
    rows_first = torch.randn(6, 2, 4, 8, device=device).permute(1, 2, 0, 3)
    assert_like_eager(lambda x: F.scaled_dot_product_attention(x, x, x), rows_first)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_matches_eager_in_16_bits(name):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_like_eager(*case(name, "cuda", 1024, torch.half, 64), tolerance=1e-2)


@pytest.mark.parametrize(("name", "dropout"), [("causal and grouped", 0.1), ("a mask with an empty row", 0)])
def test_a_gpu_stores_no_scores(name, dropout):
    fn, *arguments = case(name, "cpu", 1024, torch.bfloat16, 32, dropout_p=dropout)
    report = hlo.explain(fn, target="sm_90")(*arguments)
    assert not report.hosted and sum(kernel.flops for kernel in report.kernels) > 8 * 8 * 1024**2 * 32  # both passes
    assert report.temp_bytes < 8 * 1024**2 // 2


def test_dropout_drops_the_same_weights_both_ways(device):
    """With the identity for values, the result is the weights themselves."""
    query, key, _ = heads(device, 32)
    value = torch.eye(32, device=device).repeat(2, 4, 1, 1).requires_grad_()
    result = Compiled(F.scaled_dot_product_attention, fullgraph=True)(query, key, value, dropout_p=0.25)
    assert (result == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    wanted = ((query @ key.mT / 4).softmax(-1) * (result != 0) / 0.75) @ value
    gradients = [torch.autograd.grad(y.square().sum(), (query, key, value)) for y in (result, wanted)]
    torch.testing.assert_close((result, gradients[0]), (wanted, gradients[1]), rtol=1e-4, atol=1e-4)


def test_pytorchs_own_layers_keep_it_whole():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    compiled = assert_like_eager(layer, torch.randn(2, 6, 16))
    assert attention in [node.target for node in compiled.graphs[0].parts[0].graph.graph.nodes]


def test_other_back_ends_are_left_alone():
    op = torch.ops.aten.scaled_dot_product_attention.default
    before = dict(op.py_kernels)
    with pytest.raises(ZeroDivisionError), keeping_attention_whole():
        _ = 1 / 0
    assert op.py_kernels == before
