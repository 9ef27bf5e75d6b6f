"""Programs from `torch.export`: compiled, saved and loaded."""

import copy

import pytest
import torch
from torch import nn

import hlo
from hlo.errors import ArgumentError, UnsupportedError


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, scale):
        self.calls += 1
        y = self.layer(x) * scale + self.calls + torch.tensor([1.0, 2.0] * 8, device=x.device)
        return {"y": y, "first": y[:, 0]}


def test_a_saved_program_keeps_its_weights_and_state(device, tmp_path):
    model, x = Model().to(device), torch.randn(2, 5, 16, device=device)
    twin = copy.deepcopy(model)
    compiled = hlo.compile(torch.export.export(model, (x,), {"scale": 2}), mode="fast-compile")
    torch.testing.assert_close(compiled(x, scale=2), twin(x, scale=2))
    compiled.save(tmp_path / "model.hlox")
    loaded = hlo.load(tmp_path / "model.hlox")
    for given in (x, x.mT.contiguous().mT):
        torch.testing.assert_close(loaded(given, scale=2), twin(given, scale=2))
    for call in (compiled, loaded):
        for args, kwargs in (([x[:1]], {"scale": 2}), ([x.double()], {"scale": 2}), ([x], {"scale": 3}), ([x], {})):
            with pytest.raises(ArgumentError):
                call(*args, **kwargs)


def test_an_argument_with_other_strides_is_still_updated(tmp_path):
    class Double(nn.Module):
        def forward(self, x):
            return x.mul_(2).sum()

    compiled = hlo.compile(torch.export.export(Double(), (torch.ones(3, 4),)))
    compiled.save(tmp_path / "double.hlox")
    for call in (compiled, hlo.load(tmp_path / "double.hlox")):
        x = torch.ones(4, 3).T
        assert call(x) == 24 and x.sum() == 24


def test_open_sizes_run_but_are_not_saved(tmp_path):
    model = nn.Linear(4, 3)
    compiled = hlo.compile(
        torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},))
    )
    for x in (torch.randn(2, 4), torch.randn(5, 4)):
        torch.testing.assert_close(compiled(x), model(x))
    with pytest.raises(UnsupportedError, match="static sizes"):
        compiled.save(tmp_path / "open.hlox")
    assert not list(tmp_path.iterdir())
