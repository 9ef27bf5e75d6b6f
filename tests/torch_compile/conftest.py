"""These tests need PyTorch, which `.ci/frameworks` installs. Most run on each device that there is."""

import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    import torch

    torch._dynamo.reset()
    torch.manual_seed(0)
