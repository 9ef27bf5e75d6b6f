"""Kernels in which one position makes several results: each form that tuning could choose, against the oracle."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo.backends.compile import compile_module
from hlo.backends.triton import generate
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.lower.kernel import lower_fusion
from hlo.kernel.transform import jamming
from hlo.passes import pipeline
from hlo.passes.fusion.kinds import PACK, kind_of, parts
from hlo.passes.options import Options
from tests.options import for_h100


def depthwise(x, w, **options):
    names, options = ("NHWC", "HWIO", "NHWC"), {"window_strides": (1, 1), "padding": "SAME"} | options
    return lax.conv_general_dilated(x, w, dimension_numbers=names, feature_group_count=x.shape[-1], **options)


def weights_gradient(window, x, dy, **options):
    weights = jax.ShapeDtypeStruct((*window, 1, x.shape[-1]), x.dtype)
    return jax.linear_transpose(lambda w: depthwise(x, w, **options), weights)(dy)[0]


def rotate(x):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([2 * a - b, 3 * b + a], -1)


def forces(x):
    apart = x[:, None] - x[:40]
    return (apart * (apart * apart).sum(-1, keepdims=True)).sum(1)


def pool(x, size, stride):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), "SAME")


def decoding(x, q, k, v, keys):
    new = keys.at[:, 3].set(rotate((x @ k).reshape(8, 64)))
    return rotate((x @ q).reshape(16, 64)), new, x @ v


PROGRAMS = {
    "small window": (depthwise, (2, 16, 16, 32), (3, 3, 1, 32)),
    "large window": (depthwise, (2, 14, 21, 32), (5, 7, 1, 32)),
    "dilated window": (
        lambda x, w: depthwise(x, w, lhs_dilation=(2, 2), padding=((2, 1), (2, 1))),
        (2, 8, 8, 32),
        (3, 3, 1, 32),
    ),
    "gradient of a window's weights": (partial(weights_gradient, (5, 7)), (3, 9, 14, 24), (3, 9, 14, 24)),
    "gradient of a strided window's weights": (
        partial(weights_gradient, (3, 3), window_strides=(2, 2)),
        (6, 16, 16, 32),
        (6, 8, 8, 32),
    ),
    "window along the minor axis": (lambda x, w: lax.conv(x, w, (1, 1), "SAME"), (2, 1, 96, 100), (1, 1, 5, 5)),
    "wide maximum": (lambda x: pool(x, 7, 1), (2, 16, 16, 32)),
    "pooling's gradient": (jax.grad(lambda x: jnp.square(pool(x, 3, 2)).sum()), (2, 16, 16, 32)),
    "interleaved rows": (lambda x: lax.associative_scan(jnp.add, x), (8, 2048)),
    "interleaved elements": (
        lambda x: jnp.stack([x[:, 1::2] * 2, x[:, ::2] - x[:, 1::2]], -1).reshape(x.shape),
        (128, 128),
    ),
    "halves": (lambda x: rotate(x).reshape(-1) + 1, (256, 64)),
    "halves scattered": (lambda x, y: y.at[jnp.arange(256) * 7 % 40].add(rotate(x)), (256, 64), (40, 64)),
    "coordinates": (forces, (5600, 3)),
    "coordinates and a total": (lambda x: (y := jnp.cross(x, x[::-1]), jnp.abs(y).sum()), (5600, 3)),
    "halves of a product": (decoding, (256,), (256, 1024), (256, 512), (256, 512), (8, 5, 64)),
}


def module_of(name):
    fn, *shapes = PROGRAMS[name]
    return hlo.parse(trace_to_hlo(fn, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_some_kernel_is_jammed(name):
    module = module_of(name)
    pipeline.optimize(module, for_h100())
    fusions = [op for op in module.entry.instructions if op.opcode == "fusion"]
    fusions = [part for op in fusions for part in ([x for x, _, _ in parts(op)] if kind_of(op) is PACK else [op])]
    pairs = [(k, jamming.jammed(jamming.jammed_window(k, contract=True))) for k in map(lower_fusion, fusions)]
    assert any(len(wider.stores) > len(kernel.stores) for kernel, wider in pairs)


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_first_two_forms_are_exact_on_small_integers(name, backend, monkeypatch):
    module, rng, candidates = module_of(name), np.random.default_rng(0), generate.candidates
    arrays = [rng.integers(-3, 4, p.dims).astype(np.float32) for p in module.entry.parameters]
    expected = hlo.compile(module, "interpreter", optimize=False)(*arrays)
    for count in (1, 2):
        monkeypatch.setattr(
            generate, "candidates", lambda *x, n=count: reversed([*itertools.islice(candidates(*x), n)])
        )
        executable = compile_module(module, backend, Options(mode="fast-compile"))
        for got, wanted in zip(executable(*arrays), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_weights_that_lie_across_the_channels_are_copied_first(backend, monkeypatch):
    def channels_first_weights(x, w):
        names = "NHWC", "OIHW", "NHWC"
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=names, feature_group_count=24)

    monkeypatch.setattr("hlo.backends.triton.schedule.repacking._WORTH_A_COPY", 0)
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, dims).astype(np.float32) for dims in ((2, 14, 21, 24), (24, 1, 5, 7))]
    module = hlo.parse(trace_to_hlo(channels_first_weights, *arrays))
    executable = compile_module(module, backend, Options(mode="fast-compile"))
    assert [code.name for code in executable.program.codes] == ["convolution_kernel_pack", "convolution_kernel"]
    np.testing.assert_array_equal(executable(*arrays)[0], channels_first_weights(*arrays))


def test_a_decoding_step_projects_and_rotates_in_one_launch():
    fn, *_ = PROGRAMS["halves of a product"]
    shapes = (2048,), (2048, 1024), (2048, 512), (2048, 512), (8, 100, 64)
    arguments = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    assert len(hlo.explain(fn, backend="triton", donate_argnums=4)(*arguments).kernels) == 1


def test_a_sum_over_a_window_is_not_contracted_under_strict_numerics():
    source = compile_module(module_of("small window"), "triton", Options(numerics="strict")).program.codes[0].source
    assert source.count("tl.store") > 1
    assert "fma" not in source
