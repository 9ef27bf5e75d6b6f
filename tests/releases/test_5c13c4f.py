"""What the release at 5c13c4f offered and stored still works. The files in its folder were written by that release."""

import contextlib
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.frontends.opt import main
from hlo.passes import pipeline
from hlo.passes.fusion import kinds
from tests.frontends.support import assert_close, noise
from tests.options import for_h100

STORED = Path(__file__).with_name("5c13c4f")
SURFACE = json.loads((STORED / "surface.json").read_text())
ARGUMENTS = noise(32, 16), noise(3, 5), noise(40, 5)


def step(q, w, xs):
    weights = jax.nn.softmax(jnp.where(jnp.tril(jnp.ones((32, 32), bool)), q @ q.T, -jnp.inf))
    last, trace = jax.lax.scan(lambda state, x: (jnp.tanh(state + x), state), w[0], xs)
    return weights @ q, last, trace, jnp.sin(w), jnp.cos(xs[0]), w.at[1].set(2.0)


def expected():
    with jax.default_matmul_precision("highest"):
        return step(*map(jnp.asarray, ARGUMENTS))


def test_public_names():
    assert all(getattr(hlo, name) for name in SURFACE["names"])


@pytest.mark.parametrize(
    ("flag", "listed"), [("--help", "flags"), ("--list-passes", "passes"), ("--list-stages", "stages")]
)
def test_flags_passes_and_stages(flag, listed, capsys):
    with contextlib.suppress(SystemExit):
        main([flag])
    assert set(SURFACE[listed]) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def test_a_saved_executable():
    assert_close(
        hlo.load(STORED / "step.hlox", backend="cpu")(*jax.device_put(ARGUMENTS, jax.devices("cpu")[0])), expected()
    )


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("file", ["cpu.hlo", "triton-interpreter.hlo"])
def test_optimised_text_runs(file, optimize):
    results = hlo.compile((STORED / file).read_text(), "cpu", optimize)(*map(np.asarray, ARGUMENTS))
    assert_close(tuple(results), expected())


def test_fusions_whose_kinds_were_not_recorded_are_recognised():
    module = hlo.parse((STORED / "triton-interpreter.hlo").read_text())
    fusions = [op for op in module.entry.instructions if op.opcode == "fusion"]
    assert {kinds.kind_of(op).name for op in fusions} == {"plain", "loop", "pack"}
    assert not pipeline.run_passes(module, ["copy-insertion"], for_h100())
