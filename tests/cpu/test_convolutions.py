"""Convolutions that become one product and a sum of its shifted parts."""

from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes import pipeline
from hlo.passes.expand import convolutions
from tests.cpu.programs import compiled
from tests.options import for_h100


def has_convolution(module):
    return any(op.opcode == "convolution" for computation in module.computations() for op in computation.instructions)


@pytest.mark.parametrize("seed", range(16))
def test_any_window_gives_the_result_of_the_oracle(seed, monkeypatch):
    monkeypatch.setattr(convolutions, "_FEWEST_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(convolutions, "_LEAST_GAIN", 0)
    random, dtype = Random(seed), ("f32", "f32", "f64", "bf16")[seed % 4]
    spatial = "012"[: random.randint(1, 3)]
    image, kernel, result, window = {"b": 2, "f": 9}, {"i": 9, "o": 3}, {"b": 2, "f": 3}, []
    for label in spatial:
        size, low, high, holes, spacing = (random.randint(*ends) for ends in ((2, 3), (-2, 4), (-1, 4), (1, 3), (1, 2)))
        image[label], kernel[label] = 8, size
        result[label] = 7 * holes + 1 + low + high - (size - 1) * spacing
        window.append((size, f"{low}_{high}", holes, spacing, random.randint(0, 1)))
    labels = ["".join(random.sample(list(sizes), len(sizes))) for sizes in (image, kernel, result)]
    dims = [[sizes[label] for label in order] for sizes, order in zip((image, kernel, result), labels)]
    names = "size", "pad", "lhs_dilate", "rhs_dilate", "rhs_reversal"
    fields = " ".join(f"{name}={'x'.join(map(str, values))}" for name, values in zip(names, zip(*window)))
    module = hlo.parse(f"""main {{
      x = {dtype}{dims[0]} parameter(0)
      w = {dtype}{dims[1]} parameter(1)
      ROOT y = {dtype}{dims[2]} convolution(x, w), window={{{fields}}}, dim_labels={"{}_{}->{}".format(*labels)}
    }}""")
    numbers = np.random.default_rng(seed)  # whole, so that every order of the sum is exact
    arguments = [numbers.integers(-9, 10, x.dims).astype(x.dtype.numpy) for x in module.entry.parameters]
    executable = compiled(module, threads=2)
    assert not has_convolution(executable.module)
    (expected,) = hlo.compile(module, "interpreter", optimize=False)(*arguments)
    np.testing.assert_array_equal(executable(*arguments)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("outputs", "dilation", "stride", "stays"), [(3, 1, 1, False), (64, 2, 1, False), (64, 1, 1, True), (3, 1, 2, True)]
)
def test_it_is_for_few_outputs_and_dilated_images_on_a_cpu(outputs, dilation, stride, stays):
    def layer(x, w):
        return lax.conv_general_dilated(x, w, (stride,) * 2, [(1, 1)] * 2, (dilation,) * 2)

    text = trace_to_hlo(layer, *(jax.ShapeDtypeStruct(x, jnp.float32) for x in ((8, 64, 32, 32), (outputs, 64, 3, 3))))
    assert has_convolution(compiled(hlo.parse(text), threads=2).module) == stays
    pipeline.to_core(module := hlo.parse(text), for_h100())
    assert has_convolution(module)
