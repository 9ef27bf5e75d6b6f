"""A fusion that is measured to be slow is raced against split forms of itself, and the winner is what runs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.compile import compile_module
from hlo.backends.interface import BACKENDS, backend_named
from hlo.backends.plan import buffer_assignment
from hlo.backends.triton import cost, generate
from hlo.backends.triton.targets import H100
from hlo.backends.triton.tuning import choose
from hlo.backends.triton.tuning.trial import Outcome, index_limits
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.ir import Alias
from hlo.passes import pipeline
from hlo.passes.fusion import kinds
from hlo.passes.fusion.fission import pieces, split_forms
from hlo.passes.options import Options
from tests.frontends.support import noise
from tests.options import for_h100
from tests.runtime.programs import H100_DEVICE


def normalised_product(x, w):
    y = jnp.tanh(x) @ w
    return (y - y.mean(1, keepdims=True)) * x


def two_passes(x):
    centred = x - x.mean(1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(1, keepdims=True))


def in_a_loop(x, w):
    """Its rows change places, so the loop is not one kernel."""
    return jax.lax.fori_loop(0, 3, lambda _, x: normalised_product(x[::-1], w), x)


PROGRAMS = {
    "product": (normalised_product, (noise(4096, 64), noise(64, 64) / 8)),
    "reductions": (two_passes, (noise(600, 512),)),
    "loop": (in_a_loop, (noise(4096, 64), noise(64, 64) / 64)),
}


@pytest.fixture
def device(monkeypatch, tmp_path):
    """Stands in for a GPU that runs kernels of several axis ops `penalty` times slower than their roofline."""
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    state = {"penalty": 50, "timed": 0}

    def seconds(fusion, options):
        state["timed"] += 1
        is_compound = kinds.kind_of(fusion) is kinds.PLAIN and len(options.context.kernel(fusion).axis_ops) > 1
        return cost.fusion_seconds(fusion, options) * (state["penalty"] if is_compound else 1)

    monkeypatch.setattr(choose, "_outcomes", lambda f, codes, o, _: [Outcome(seconds(f, o), True)] * len(codes))
    monkeypatch.setattr(choose, "time_each", lambda codes, options, _: {f: seconds(f, options) for f in codes})
    monkeypatch.setattr(choose, "start_building", lambda platform: None)
    monkeypatch.setattr(choose.build, "start", lambda *_: None)
    monkeypatch.setattr(choose.build, "start_checks", lambda *_: None)
    monkeypatch.setattr(choose, "get_device", lambda ordinal: H100_DEVICE)
    monkeypatch.setattr(choose, "_build", lambda codes, *_, **__: set(codes))
    monkeypatch.setattr(choose.fitting, "spill_bytes", lambda *_: 0)
    monkeypatch.setattr(choose.vendor, "path", lambda library: None)
    tuned = dataclasses.replace(backend_named("triton-interpreter"), revise=backend_named("triton").revise)
    monkeypatch.setitem(BACKENDS, "triton-interpreter", tuned)
    return state


def compiled(name, **settings):
    fn, args = PROGRAMS[name]
    module = hlo.parse(trace_to_hlo(fn, *args))
    module.aliases = (Alias((), 0),)  # the whole fusion may overwrite its operand; its first piece may not
    return compile_module(module, "triton-interpreter", Options(dataclasses.replace(H100, device=0), **settings))


def most_axis_ops(executable):
    options = for_h100()
    fusions = [op for c in executable.module.computations() for op in c.instructions if op.opcode == "fusion"]
    return max(len(options.context.kernel(op).axis_ops) for op in fusions if kinds.kind_of(op) is kinds.PLAIN)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_slow_fusion_is_split_and_the_result_stays_right(device, name):
    fn, args = PROGRAMS[name]
    executable = compiled(name)
    assert most_axis_ops(executable) == 1
    np.testing.assert_allclose(executable(*map(np.asarray, args))[0], fn(*args), atol=0.01, rtol=0.01)
    assert buffer_assignment(executable).arena_bytes == executable.program.arena_bytes


def test_a_fusion_near_its_roofline_is_left_alone(device):
    device["penalty"] = 1.5
    assert most_axis_ops(compiled("product")) > 1


@pytest.mark.parametrize("settings", [{"mode": "fast-compile"}, {"numerics": "strict"}])
def test_nothing_is_timed_where_the_cost_model_decides_alone(device, settings):
    assert most_axis_ops(compiled("reductions", **settings)) > 1
    assert not device["timed"]


@pytest.mark.parametrize("settings", [{}, {"mode": "fast-compile"}, {"numerics": "strict"}])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fusion_that_does_not_build_is_split(device, monkeypatch, name, settings):
    refused = set()

    def candidates(fusion, options, usual=generate.candidates):
        for code in usual(fusion, options):
            if kinds.kind_of(fusion) is kinds.PLAIN and len(options.context.kernel(fusion).axis_ops) > 1:
                refused.add(code)
            yield code

    monkeypatch.setattr(generate, "candidates", candidates)
    monkeypatch.setattr(choose, "_build", lambda codes, *_, **__: set(codes) - refused)
    monkeypatch.setattr(choose.fitting, "spill_bytes", lambda code, _: None if code in refused else 0)
    fn, args = PROGRAMS[name]
    executable = compiled(name, **settings)
    assert refused and most_axis_ops(executable) == 1
    np.testing.assert_allclose(executable(*map(np.asarray, args))[0], fn(*args), atol=0.01, rtol=0.01)


def test_the_choice_is_cached(device):
    first = compiled("product")
    device["timed"] = 0
    assert compiled("product").program == first.program
    assert not device["timed"]


def fused(fn, *args):
    module, options = hlo.parse(trace_to_hlo(fn, *args)), for_h100()
    pipeline.optimize(module, options)
    return max(pieces(module), key=lambda fusion: len(fusion.attributes["calls"].instructions)), options


def test_no_reader_costs_a_large_product_its_tiles():
    def cepstrum(x, w):
        return jax.scipy.fft.dct(jnp.log(jnp.abs(jnp.fft.rfft(x, 512)) @ w))

    module = hlo.parse(trace_to_hlo(cepstrum, noise(32, 301, 257), noise(257, 40)))
    options = for_h100(target=dataclasses.replace(H100, libraries={"cufft"}))
    pipeline.optimize(module, options)
    assert sum(len(options.context.kernel(fusion).dots) for fusion in pieces(module)) == 1


def test_work_that_a_kernel_repeats_is_no_excuse_for_its_time():
    text = """
    body {
      x = f32[4096,256] parameter(0)
      costly = f32[4096,256] tan(x)
      spread = f32[4096,256,100] broadcast(costly), dimensions={0,1}
      flat = f32[104857600] reshape(spread)
      ROOT y = pred[104857600] is-finite(flat)
    }
    ENTRY main { x = f32[4096,256] parameter(0) ROOT y = pred[104857600] fusion(x), kind=kLoop, calls=body }
    """
    fusion, options = hlo.parse(text).entry.root, for_h100()
    assert 2 * cost.least_seconds(fusion, options) < cost.fusion_seconds(fusion, options)


def test_trials_spread_indices_over_all_that_they_can_pick():
    fusion, options = fused(lambda x, rows: x[rows] * 2, noise(5000, 64), np.zeros(9000, np.int32))
    assert list(index_limits(fusion, options).values()) == [5000]


def test_no_form_stores_a_value_that_its_copy_elsewhere_would_not_round(monkeypatch):
    monkeypatch.setattr("hlo.passes.fusion.groups._ABSORBED", ())  # so that a form may end at any op
    text = """
    sum { a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }
    body {
      x = bf16[512,512] parameter(0)
      zero = bf16[] constant(0)
      total = bf16[512] reduce(x, zero), dimensions={1}, to_apply=sum
      spread = bf16[512,512] broadcast(total), dimensions={0}
      root = bf16[512,512] sqrt(x)MARK
      ROOT y = bf16[512,512] divide(root, spread)
    }
    ENTRY main { x = bf16[512,512] parameter(0) ROOT y = bf16[512,512] fusion(x), kind=kInput, calls=body }
    """

    monkeypatch.setattr("hlo.passes.fusion.fission._WITHOUT_PRODUCTS", [lambda kernel, whole: False])

    def stored(mark):
        forms = split_forms(hlo.parse(text.replace("MARK", mark)).entry.root, for_h100())
        return {x.opcode for form in forms for piece in pieces(form) for x in piece.attributes["calls"].results}

    assert "sqrt" not in stored("")
    assert "sqrt" in stored(', frontend_attributes={shared="true"}')


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_the_device_with_every_fusion_taken_to_be_slow(name, monkeypatch, tmp_path):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    for constant, value in (
        ("_FAR", 0),
        ("_PROMISING", 100),
        ("_WINNING_MARGIN", 100),
        ("_SMALLEST_LOSS", -9),
        ("_SMALLEST_TOTAL_LOSS", -9),
    ):
        monkeypatch.setattr(f"hlo.backends.triton.tuning.splitting.{constant}", value)
    fn, args = PROGRAMS[name]
    executable = compile_module(hlo.parse(trace_to_hlo(fn, *args)), "triton")
    assert most_axis_ops(executable) == 1
    np.testing.assert_allclose(executable(*map(np.asarray, args))[0], fn(*args), atol=0.02, rtol=0.02)
