"""A new kind of fusion in one file: a pass that makes it, and the row that says what it does."""

import dataclasses

import numpy as np
import pytest

import hlo
from hlo import marks
from hlo.backends.compile import compile_module
from hlo.passes import pipeline
from hlo.passes.fusion import kinds
from hlo.passes.fusion.outline import outline

TEXT = """
x = f32[64,64] parameter(0)
a = f32[64,64] sine(x)
b = f32[64,64] negate(a)
c = f32[64,64] cosine(b)
"""


def isolate_negations(module, options):
    negations = [op for op in module.entry.instructions if op.opcode == "negate"]
    for op in negations:
        fusion, _ = outline(module.entry, [op], [op])
        fusion.attributes["kind"] = "kCustom"
        marks.FUSION_KIND.set(fusion, "isolated")
        module.entry.replace(op, fusion)
    return bool(negations)


@pytest.fixture
def lowered(monkeypatch):
    """Registers a kind whose result never shares an operand's memory, and lists the fusions that it lowers."""
    seen = []

    def lower(fusion, options):
        seen.append(fusion)
        return kinds.PLAIN.lower(fusion, options)

    row = dataclasses.replace(
        kinds.PLAIN,
        name="isolated",
        lower=lower,
        shareable_pairs=lambda fusion, context: frozenset(),
        kernel_name=lambda fusion: "isolated_kernel",
    )
    kinds.register(row)
    monkeypatch.setattr(pipeline, "FUSE", [("isolate-negations", isolate_negations), *pipeline.FUSE])
    yield seen
    del kinds.KINDS[row.name]


@pytest.mark.parametrize("backend", ["cpu", "triton-interpreter"])
def test_each_back_end_follows_the_row(lowered, backend):
    executable = compile_module(hlo.parse(TEXT), backend)
    (launch,) = (step for step in executable.program.steps if step.code.name == "isolated_kernel")
    assert lowered and len(set(launch.arguments)) == 2
    assert 'fusion_kind="isolated"' in executable.text
    x = np.linspace(-3, 3, 4096, dtype=np.float32).reshape(64, 64)
    np.testing.assert_allclose(executable(x)[0], np.cos(-np.sin(x)), rtol=1e-5)


def test_an_unknown_kind_is_refused_by_name():
    module = hlo.parse(TEXT)
    isolate_negations(module, None)
    with pytest.raises(hlo.HloError, match="of the kind 'isolated'"):
        kinds.kind_of(module.entry.root.operands[0])
