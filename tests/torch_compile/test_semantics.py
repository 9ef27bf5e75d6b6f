"""PyTorch's meaning holds: types, strides, views, mutation, autocast, switches and randomness."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hlo.backends.runtime.program import launches
from hlo.frontends.torch.decompositions import batch_norm_from_sums
from tests.torch_compile.support import Compiled, assert_like_eager


def test_type_promotion_and_integer_division(device):
    def fn(whole, small, half, scalar):
        divisions = whole // -3, whole % -3, torch.div(whole, 3, rounding_mode="trunc"), whole / 2, half // 0.3
        return (
            *divisions,
            small + whole,
            small * 100,
            half * scalar,
            whole * 1.5,
            (whole > 0) + (whole < 3),
            small.sum(),
        )

    whole = torch.arange(-7, 8, device=device)
    scalar = torch.tensor(0.1, dtype=torch.float64, device=device)
    assert_like_eager(fn, whole, whole.to(torch.int8), whole.bfloat16(), scalar, tolerance=0)


def test_nan_and_infinity(device):
    def fn(x):
        return x.relu(), x.max(), x.argmax(), x.clamp(-1, 1), x.sort().values, x * 0, x.sign(), x.nansum(), x == x

    assert_like_eager(fn, torch.tensor([1, math.nan, -math.inf, -0.0, math.inf, 3], device=device), tolerance=0)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT,
        lambda x: x[1:, 3:9],
        lambda x: x[::2, 1::3],
        lambda x: x[1].expand(5, -1),
        lambda x: x.unfold(1, 3, 2),
    ],
    ids=["transposed", "sliced", "stepped", "expanded", "overlapping"],
)
def test_arguments_with_any_strides(view, device):
    assert_like_eager(lambda x: (x.sin(), x.sum(0)), view(torch.randn(7, 11, device=device)).requires_grad_())


def test_a_cpu_reads_weights_in_place_at_any_address(monkeypatch):
    """As in a mapped safetensors file, whose header may have any length."""

    def fn(w, index):
        return w @ w, w[0] @ w, w.T.contiguous(), w.sort().values, w[index].sum(0), w.cumsum(1)

    w = torch.frombuffer(bytearray(3 + 4 * 70 * 70), dtype=torch.float32, offset=3).view(70, 70).normal_()
    compiled, index = Compiled(fn), torch.arange(9)
    compiled(w, index)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "clone", None)
        got = compiled(w, index)
    torch.testing.assert_close(got, fn(w, index), rtol=1e-4, atol=1e-4)


def test_a_channels_last_network_trains_and_updates_its_buffers(device):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)
    model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    images = torch.randn(2, 3, 16, 16, device=device).contiguous(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compiled = assert_like_eager(model, images.requires_grad_())
    assert "s64" not in str(compiled.executables[-1].signature.parameters)  # the pool's positions are saved narrow


@pytest.mark.parametrize(("taps", "strides", "padding"), [(2, 2, 0), ((1, 2), (2, 3), (0, 1))])
def test_the_gradient_of_windows_that_do_not_overlap(taps, strides, padding, device):
    images = torch.randn(2, 3, 9, 10, device=device, requires_grad=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_like_eager(nn.Conv2d(3, 8, taps, strides, padding, device=device), images)


def test_batch_norm_in_bf16_is_accurate_far_from_zero(device):
    x = (
        torch.randn(64, 4, 32, 32, device=device) + torch.tensor([0, 1, 10, -50], device=device)[:, None, None]
    ).bfloat16()
    ours, exact = (
        nn.BatchNorm2d(4, momentum=1, device=device, dtype=dtype) for dtype in (torch.float32, torch.float64)
    )
    got, want = Compiled(ours, fullgraph=True)(x), exact(x.double())
    torch.testing.assert_close(
        [got, *ours.buffers()], [want, *exact.buffers()], rtol=5e-3, atol=5e-3, check_dtype=False
    )


def test_batch_norm_as_a_gpu_computes_it_in_bf16():
    x = (torch.randn(16, 16, 16, 4) + torch.tensor([0, 1, 10, -50])).bfloat16().permute(0, 3, 1, 2)
    arguments = x, *torch.rand(4, 4), True, 0.3, 1e-5
    got = Compiled(batch_norm_from_sums, backend="triton-interpreter")(*arguments)
    want = torch.ops.aten._native_batch_norm_legit_functional(x.float(), *arguments[1:])
    torch.testing.assert_close(got, want, rtol=5e-3, atol=5e-3, check_dtype=False)
    assert got[0].stride() == x.stride()


def test_views_share_memory_and_mutations_are_seen(device):
    def fn(x, y):
        x[1:3].mul_(2)
        y.add_(x)
        z = x + 1
        return x.T, z, z[1]

    x, y = torch.ones(4, 4, device=device), torch.ones(4, 8, device=device)
    transposed, z, row = Compiled(fn)(x, y[:, ::2])
    assert x.sum(1).tolist() == [4, 8, 8, 4] and y.sum(1).tolist() == [12, 16, 16, 12]
    assert transposed.data_ptr() == x.data_ptr() and row.data_ptr() == z[1].data_ptr()


def test_a_mutated_argument_may_overlap_another(device):
    def fn(x, y):
        x.add_(y.flip(0))
        return y * 2

    ours, theirs = torch.arange(4096.0, device=device), torch.arange(4096.0, device=device)
    torch.testing.assert_close((Compiled(fn)(ours[8:], ours[:-8]), ours), (fn(theirs[8:], theirs[:-8]), theirs))


def test_results_stay_valid_after_later_calls(device):
    compiled = Compiled(lambda x: (x @ x).softmax(0) + x)
    inputs = [torch.randn(8, 8, device=device) for _ in range(8)]
    torch.testing.assert_close([compiled(x) for x in inputs], [(x @ x).softmax(0) + x for x in inputs])


def test_an_index_out_of_range_touches_no_other_memory(device):
    def fn(x, index):
        read = x[index]
        x[index] = -1.0
        return read

    memory = torch.arange(24.0, device=device)
    assert Compiled(fn)(memory[8:16], torch.tensor([-1, 8, -9, 2**40], device=device)).tolist() == [15, 15, 8, 15]
    assert memory.tolist() == [*range(15), -1, *range(16, 24)]


def test_autocast(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4), nn.LogSoftmax(-1)).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert_like_eager(model, torch.randn(8, 16, device=device), tolerance=5e-2)


@pytest.mark.gpu
def test_the_tf32_switch():
    x = torch.randn(512, 512, device="cuda")
    compiled, exact, errors = Compiled(lambda x: x @ x), x.double() @ x.double(), []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors.append((compiled(x) - exact).norm() / exact.norm())
    assert 1e-5 < errors[0] < 2e-3 and errors[1] < 2e-6


@pytest.mark.gpu
def test_calls_follow_the_current_stream():
    compiled, x = Compiled(lambda x: x.sin().cumsum(0) + 1), torch.zeros(1 << 20, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert compiled(x.fill_(1))[1].item() == pytest.approx(1 + 2 * math.sin(1))


def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask(device):
    compiled = Compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)), fullgraph=True)
    x = torch.ones(200, 200, device=device, requires_grad=True)
    torch.manual_seed(1)
    (first, second), (later, _) = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x)[0], first)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    for other in (second, later, first.T):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.01)


def test_random_numbers_have_their_distributions(device):
    def fn(x):
        return torch.rand_like(x), torch.randn_like(x), torch.randint(3, 7, x.shape, device=device), torch.bernoulli(x)

    drawn = Compiled(fn, fullgraph=True)(torch.full((40000,), 0.2, device=device))
    moments = [figure.item() for x in drawn for figure in torch.var_mean(x.float())]
    assert moments == pytest.approx([1 / 12, 0.5, 1, 0, 1.25, 4.5, 0.16, 0.2], abs=0.03)


@pytest.mark.parametrize("foreach", [True, False])
def test_an_optimiser_step_is_a_few_kernels(foreach, device):
    ours, theirs = ([torch.ones(8, n + 1, device=device, requires_grad=True) for n in range(8)] for _ in range(2))
    optimisers = [torch.optim.AdamW(parameters, 0.1, foreach=foreach) for parameters in (ours, theirs)]
    backend = "triton" if device == "cuda" else "triton-interpreter"  # a CPU gains nothing from sharing a launch
    compiled = Compiled(lambda: optimisers[0].step(), fullgraph=True, backend=backend)
    for _ in range(3):
        for x, y in zip(ours, theirs):
            x.grad = y.grad = torch.randn_like(x)
        compiled(), optimisers[1].step()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert 1 <= sum(len(list(launches(each.program.steps))) for each in compiled.executables) <= 4
