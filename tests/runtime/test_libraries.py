"""What tuning offers to cuBLASLt and cuDNN gives the oracle's result. Without a GPU, NumPy stands in for them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo import dtypes
from hlo.backends.compile import compile_module
from hlo.backends.runtime.launcher import vendor
from hlo.backends.runtime.program import ConvolutionCode, LibraryCode, MatmulCode, Matrix
from hlo.backends.triton import generate
from hlo.backends.triton.interpreter import run
from hlo.backends.triton.libraries import convolutions, matmuls
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes.options import Options
from tests.options import for_h100
from tests.runtime import test_matrix

BF16, F32 = jnp.bfloat16, jnp.float32
BACKENDS = ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


def multiply(code, arrays):
    def view(array, m):
        steps = (m.batch_stride, *((1, m.leading) if m.transposed else (m.leading, 1)))
        shape = code.batches, m.rows, m.columns
        return np.lib.stride_tricks.as_strided(array[m.offset :], shape, [step * array.itemsize for step in steps])

    a, b, c = code.matrices
    total = view(arrays[0], a).astype(float) @ view(arrays[1], b).astype(float)
    total += arrays[2][: c.columns].astype(float) if code.has_bias else 0
    total += view(arrays[-3], c).astype(float) if code.has_addend else 0
    view(arrays[-2], c)[...] = total


def convolve(code, arrays):
    def layer(image, filters):
        padding, groups = [(low, low) for low in code.padding], image.shape[1] // filters.shape[1]
        return lax.conv_general_dilated(image, filters, code.strides, padding, None, code.dilations, None, groups)

    views = [
        np.moveaxis(array[: np.prod(dims)].reshape(dims[0], *dims[2:], dims[1]), -1, 1)
        for array, dims in zip(arrays, code.dims)
    ]
    image, filters, output = (view.astype(np.float32) for view in views)
    with jax.default_device(jax.devices("cpu")[0]):
        forward, pull_back = jax.vjp(layer, image, filters)
        computed = [argument.written for argument in code.arguments].index(True)
        assert forward.shape == output.shape
        views[computed][...] = (*pull_back(output), forward)[computed]


@pytest.fixture(params=BACKENDS)
def compile_for_libraries(request, monkeypatch):
    """Compiles with the libraries' offers ahead of our own kernels."""
    ours, launch = generate.candidates, run._Machine._launch

    def offers(fusion, options):
        made = (offer(fusion, for_h100()) for offer in (matmuls.matmul_candidates, convolutions.convolution_candidates))
        return itertools.chain(*made, ours(fusion, options))

    def launch_or_stand_in(machine, step, interpreter):
        if not isinstance(step.code, LibraryCode):
            return launch(machine, step, interpreter)
        spans = zip(step.arguments, step.sizes, step.code.arguments)
        arrays = [machine.bytes_at(place)[:size].view(dtypes.BY_NAME[a.dtype].numpy) for place, size, a in spans]
        assert arrays[-1].size >= step.code.workspace_bytes
        arrays[-1][: step.code.workspace_bytes] = 0xFF
        return (multiply if isinstance(step.code, MatmulCode) else convolve)(step.code, arrays)

    for module in (matmuls, convolutions):
        monkeypatch.setattr(module, "_FEWEST_FLOPS", 0)
    monkeypatch.setattr(generate, "candidates", offers)
    if request.param != "triton":
        monkeypatch.setattr(vendor, "path", lambda library: library)
        monkeypatch.setattr(run._Machine, "_launch", launch_or_stand_in)
    return lambda module: compile_module(module, request.param, Options(mode="fast-compile"))


def traced(function, *shapes):
    return hlo.parse(trace_to_hlo(function, *(jax.ShapeDtypeStruct(dims, dtype) for *dims, dtype in shapes)))


@pytest.mark.parametrize("name", ["ragged with a residual", "gated", "column sums", "f32, repacked"])
def test_products_with_our_epilogue(name, compile_for_libraries):
    module = test_matrix.parse(name)
    executable = compile_for_libraries(module)
    assert any(isinstance(code, MatmulCode) for code in executable.program.codes)
    test_matrix.assert_exact_on_small_integers(module, [executable])


# Each has a function of x @ w, a third argument's shape, what the library adds, and how many kernels there are in all.
SUMS = {
    "bias": (lambda y, b: y + b, (48, BF16), (True, False), 1),
    "converted bias": (lambda y, b: y + b.astype(BF16), (48, F32), (True, False), 2),
    "residual": (lambda y, r: r + y, (2, 24, 48, BF16), (False, True), 1),
    "bias and residual": (lambda y, r: r + (y + r[0, 0]), (2, 24, 48, BF16), (True, True), 1),
    "second row as bias": (lambda y, b: y + b[1], (2, 48, BF16), (False, False), 2),
    "one value a row": (lambda y, b: y + b, (2, 24, 1, BF16), (False, False), 2),
    "transposed residual": (lambda y, r: y + r.T, (48, 24, 2, BF16), (False, False), 2),
    "residual twice": (lambda y, r: y + r + r, (2, 24, 48, BF16), (False, False), 2),
    "rounded first": (lambda y, r: y.astype(F32) + r, (2, 24, 48, F32), (False, False), 2),
}


@pytest.mark.parametrize("name", SUMS)
def test_the_library_adds_a_bias_and_a_residual_where_it_can(name, compile_for_libraries):
    after, shape, adds, kernels = SUMS[name]
    module = traced(lambda x, w, other: after(x @ w, other), (2, 24, 32, BF16), (32, 48, BF16), shape)
    executable = compile_for_libraries(module)
    (code,) = (code for code in executable.program.codes if isinstance(code, MatmulCode))
    assert ((code.has_bias, code.has_addend), len(executable.program.steps)) == (adds, kernels)
    test_matrix.assert_exact_on_small_integers(module, [executable])


def test_a_product_is_offered_in_any_layout(compile_for_libraries):
    def matrices(text):
        (code,) = compile_for_libraries(hlo.parse(text)).program.codes
        return code.batches, *code.matrices

    assert matrices("""
        a = bf16[3,64,32] parameter(0)  b = bf16[3,16,64] parameter(1)
        ROOT d = f32[3,32,16] dot(a, b), lhs_batch_dims={0}, rhs_batch_dims={0},
            lhs_contracting_dims={1}, rhs_contracting_dims={2}
    """) == (
        3,
        Matrix(32, 64, 32, True, 32 * 64),
        Matrix(64, 16, 64, True, 16 * 64),
        Matrix(32, 16, 16, False, 32 * 16),
    )
    assert matrices("""
        a = bf16[32,64] parameter(0)  b = bf16[64,16] parameter(1)
        ROOT d = bf16[32,16]{0,1} dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    """) == (1, Matrix(16, 64, 16, True), Matrix(64, 32, 64, True), Matrix(16, 32, 32))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_misaligned_rows_are_not_offered_for_the_matrix_units(dtype, compile_for_libraries):
    executable = compile_for_libraries(traced(jnp.matmul, (256, 64, dtype), (64, 33, dtype)))
    assert not any(isinstance(code, MatmulCode) for code in executable.program.codes)


@pytest.mark.parametrize("spelling", ["mk,kn->mn", "km,nk->mn", "bmk,bnk->bmn"])
def test_misaligned_rows_are_offered_at_full_precision(spelling, compile_for_libraries):
    sizes = {"b": 3, "m": 37, "k": 65, "n": 33}
    shapes = ((*map(sizes.get, side), F32) for side in spelling.partition("-")[0].split(","))
    module = traced(lambda a, b: jnp.einsum(spelling, a, b, precision="highest"), *shapes)
    executable = compile_for_libraries(module)
    assert any(isinstance(code, MatmulCode) for code in executable.program.codes)
    test_matrix.assert_exact_on_small_integers(module, [executable])


NHWC = "NHWC", "HWIO", "NHWC"
# The image, the filters, the arguments of `conv_general_dilated`, and how many of the three the library takes.
LAYERS = {
    "plain": ((2, 6, 6, 8, BF16), (3, 3, 8, 16, BF16), ((1, 1), "SAME", None, None, NHWC), 3),
    "uneven padding": ((2, 8, 7, 8, F32), (3, 3, 8, 8, F32), ((2, 2), "SAME", None, None, NHWC), 3),
    "three channels first": ((2, 3, 11, 9, BF16), (10, 3, 3, 2, BF16), ((2, 1), "VALID"), 3),
    "cropped and dilated": ((2, 4, 12, 12, F32), (4, 4, 3, 2, F32), ((1, 2), ((-1, 2), (3, 0)), None, (2, 1)), 3),
    "patches": ((2, 8, 8, 3, F32), (4, 4, 3, 8, F32), ((4, 4), "VALID", None, None, NHWC), 3),
    "transposed": ((2, 5, 5, 8, BF16), (4, 3, 8, 8, BF16), ((1, 1), ((2, 2), (1, 2)), (2, 2), None, NHWC), 3),
    "grouped": ((2, 6, 6, 16, F32), (3, 3, 8, 16, F32), ((1, 1), "SAME", None, None, NHWC, 2), 3),
    "depthwise, strided": ((2, 7, 7, 8, BF16), (3, 3, 1, 8, BF16), ((2, 2), "SAME", None, None, NHWC, 8), 2),
    "sequence": ((2, 8, 20, jnp.float16), (8, 8, 5, jnp.float16), ((2,), "SAME"), 3),
    "volume": ((2, 4, 4, 5, 6, F32), (4, 4, 2, 3, 2, F32), ((1, 1, 2), "SAME"), 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients(name, compile_for_libraries):
    image, filters, settings, offered = LAYERS[name]

    def layer(x, w):
        return lax.conv_general_dilated(x, w, *settings)

    def forward(x, w, dy):
        return jnp.maximum(y := layer(x, w), 0), y.astype(F32).sum(0)

    gradients = [lambda x, w, dy, n=n: jax.vjp(layer, x, w)[1](dy)[n] for n in range(2)]
    output = jax.eval_shape(layer, *(jax.ShapeDtypeStruct(dims, dtype) for *dims, dtype in (image, filters)))
    for function in (forward, *gradients):
        module = traced(function, image, filters, (*output.shape, output.dtype))
        executable = compile_for_libraries(module)
        offered -= any(isinstance(code, ConvolutionCode) for code in executable.program.codes)
        test_matrix.assert_exact_on_small_integers(module, [executable])
    assert offered == 0


def test_arrays_that_lie_as_the_library_wants_are_not_copied(compile_for_libraries):
    def layer(x, w):
        return lax.conv_general_dilated(x, w, (2, 2), ((1, 1), (1, 1)), dimension_numbers=("NHWC", "OHWI", "NHWC"))

    (step,) = compile_for_libraries(traced(layer, (2, 8, 8, 8, BF16), (16, 3, 3, 8, BF16))).program.steps
    assert (step.code.dims, step.code.padding) == (((2, 8, 8, 8), (16, 8, 3, 3), (2, 16, 4, 4)), (1, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("compile_for_libraries", ["triton"], indirect=True)
def test_a_convolution_in_a_graph_follows_its_buffers(compile_for_libraries):
    def layers(x, w):
        return lax.fori_loop(0, 1100, lambda _, x: lax.conv(x, w, (1, 1), "SAME"), x)

    identity = jnp.zeros((8, 8, 3, 3)).at[:, :, 1, 1].set(jnp.eye(8))
    function = hlo.hlo_jit(layers, backend="triton", mode="fast-compile")
    for i, got in enumerate([function(jnp.full((2, 8, 6, 6), i, F32), identity) for i in range(10)]):
        np.testing.assert_array_equal(got, i)
    (executable,) = function.lower(got, identity).compile()._survey.executables
    assert any(isinstance(code, ConvolutionCode) for code in executable.program.codes)
