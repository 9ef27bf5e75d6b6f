"""A seeded share of PyTorch's own samples, and how much of Core ATen we compile."""

import os
import random

import pytest
import torch

from hlo.frontends.torch.decompositions import decompositions
from hlo.frontends.torch.lowering import ADDRESSING
from hlo.frontends.torch.rules import RULES
from tests.torch_compile import op_samples

IS_LONG = os.environ["HLO_TEST_PROFILE"] == "long"
NAMES = sorted(op_samples.OPS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES if IS_LONG else random.Random(0).sample(NAMES, 30))
def test_samples(name):
    traced = 0
    for dtype in op_samples.DTYPES:
        for sample in op_samples.samples(name, dtype, 4 if IS_LONG else 1):
            try:
                op_samples.check(name, sample, "cpu")
                traced += 1
            except op_samples.Untraceable:
                continue
    if not traced:
        pytest.skip("PyTorch makes no graph of its samples in these types")


def test_nearly_all_of_core_aten_is_compiled():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    ops = [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in names]
    core = [op for op in ops if torch.Tag.core in op.tags and not op.name().startswith("aten::sym_")]
    known = {*RULES, *decompositions(), *ADDRESSING}
    lacking = [str(op) for op in core if op not in known and not op._can_decompose()]
    assert len(core) > 150 and len(lacking) <= 0.05 * len(core), lacking
