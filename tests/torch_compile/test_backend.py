"""The back end as its users meet it: options, hosted ops, errors, changing sizes, reports and several processes."""

import inspect
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hlo
from hlo.errors import ArgumentError
from hlo.frontends.torch.backend import settings_from
from hlo.frontends.torch.parts import RecompileWarning
from tests.torch_compile.support import Compiled, assert_like_eager


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(number for number, line in enumerate(lines) if text in line)


@torch.library.custom_op("hlo_test::transposed", mutates_args=())
def transposed(x: torch.Tensor, is_honest: bool) -> torch.Tensor:
    if x.isnan().any():
        raise ValueError("no NaNs here")
    return x.T.clone() if is_honest else x[1:].clone()


transposed.register_fake(lambda x, is_honest: x.new_empty(x.shape[::-1]))


def test_it_needs_no_import_and_trains_in_two_processes_without_jax(tmp_path):
    script = Path(__file__).with_name("data_parallel.py")
    commands = [[sys.executable, "-P", script, str(rank), tmp_path / "store"] for rank in range(2)]
    processes = [subprocess.Popen(command) for command in commands]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_jax_users_do_not_import_pytorch():
    code = "import sys; from hlo import *; explain(lambda x: x + 1)(1.0); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_modes_and_options():
    modes = [settings_from(mode, None).mode for mode in torch._inductor.list_mode_options()]
    assert set(modes) == {"default", "max-autotune", "fast-compile"}
    assert settings_from(None, {"numerics": "strict"}).options.strict
    for options, message in (({"triton.cudagraphs": True}, "no option"), ({"max_sizes": "many"}, "whole number")):
        with pytest.raises(ArgumentError, match=message):
            settings_from(None, options)


def test_hosted_ops_run_between_parts_and_are_listed(device):
    def fn(x):
        y = transposed(x.sin(), True) * 2
        return torch.linalg.matrix_exp(y[:3, :3]) + 1, y[y > 0].cos()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = assert_like_eager(fn, torch.randn(4, 6, device=device), fullgraph=False)
    assert [(op.kind, op.source.line) for op in compiled.hosted] == [
        ("custom op", line_of(fn, "transposed")),
        ("no lowering", line_of(fn, "matrix_exp")),
        ("data-dependent shape", line_of(fn, "matrix_exp")),
    ]


def test_errors_name_the_users_line():
    def fn(x, is_honest):
        return transposed(x + 1, is_honest) * 2

    where = f"{__file__}:{line_of(fn, 'transposed')}"
    with pytest.raises(Exception, match=f"need PyTorch:\n.*{where}"):
        Compiled(fn, fullgraph=True)(torch.ones(2, 3), True)
    with pytest.raises(ValueError, match=where):
        Compiled(fn)(torch.full((2, 3), torch.nan), True)
    with pytest.raises(ArgumentError, match=f"{where}.*its fake implementation"):
        Compiled(fn)(torch.ones(2, 3), False)


def test_each_size_is_compiled_up_to_a_count(device):
    def fn(x):
        scores = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return scores.reshape(-1)[1:] / x.shape[0] + torch.arange(x.numel() - 1, device=x.device)

    compiled = Compiled(fn, dynamic=True, max_sizes=2)
    with pytest.warns(RecompileWarning, match="compiled for 2 sets of sizes"):
        for rows in (3, 5, 3, 7):
            x = torch.randn(rows, 4, device=device, requires_grad=True)
            got, want = ((y, torch.autograd.grad(y.sin().sum(), x)) for y in (compiled(x), fn(x)))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert len(compiled.graphs) == 2 and len(compiled.executables) == 4


def test_a_changing_number_stays_right():
    compiled, x = Compiled(lambda x, n, scale: x[n:] * scale + n), torch.randn(8)
    for n, scale in ((1, 0.5), (2, 1.5), (3, -2.0)):
        torch.testing.assert_close(compiled(x, n, scale), x[n:] * scale + n)


def test_an_unused_result_costs_the_backward_pass_nothing(device):
    def fn(x):
        return x.sin().sum(), (x * x).T, x.exp()

    compiled, x = Compiled(fn), torch.randn(4, 6, device=device, requires_grad=True)
    for used in ([0, 2], [2], [1], [0, 1, 2]):
        results = compiled(x), fn(x)
        torch.testing.assert_close(*(torch.autograd.grad(sum(ys[n].sum() for n in used), x) for ys in results))
    _, general, special = (len(executable.signature.parameters) for executable in compiled.executables)
    assert special == general - 1
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        compiled(x)[0].backward()
    torch.testing.assert_close(x.grad, x.cos())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        y = self.norm(self.linear(x))
        return y.log()


def test_explain_shows_source_lines_and_changes_nothing(device):
    model = Model().to(device)
    report = hlo.explain(model, profile=True)(torch.randn(16, 8, device=device))
    lines = {frame.line for kernel in report.kernels for frame in kernel.sources if frame.file == __file__}
    assert {line_of(Model, "self.norm(self"), line_of(Model, "y.log()")} <= lines
    assert report.seconds > 0 and "return y.log()" in report.to_html()
    assert model.norm.num_batches_tracked == 0 and not model.norm.running_mean.any()


def test_the_nan_search_names_the_line(device):
    with pytest.raises(FloatingPointError, match=f"(?s)log.*{Path(__file__).name}:{line_of(Model, 'y.log()')}"):
        Compiled(Model().to(device), debug_nans=True)(torch.randn(16, 8, device=device))


@pytest.mark.parametrize(("widths", "parts"), [([512] * 3 + [64] * 40, 2), ([64] * 40 + [512] * 3, 1), ([64] * 40, 1)])
def test_a_backward_pass_is_cut_if_its_largest_layers_can_then_use_freed_memory(widths, parts, monkeypatch):
    monkeypatch.setattr("hlo.frontends.torch.freeing._WORTH_A_CUT", 0)
    layers = (layer for sizes in itertools.pairwise([8, *widths]) for layer in (nn.Linear(*sizes), nn.Tanh()))
    _, backward = assert_like_eager(nn.Sequential(*layers), torch.randn(32, 8)).graphs
    assert len(backward.parts) == parts
