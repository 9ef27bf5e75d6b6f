"""A user's own FFI handlers and Pallas kernels run between our kernels, and give what they give under `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import triton as pallas_triton

from hlo import hlo_jit
from hlo.backends.runtime import native
from tests.frontends.support import assert_close, noise

X = noise(8, 8)

# The result depends on the order of the elements in memory, so a wrong layout shows. It also works in place.
HANDLER = """
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;

static ffi::Error Ramp(ffi::Buffer<ffi::F32> x, float slope, ffi::ResultBuffer<ffi::F32> y) {
  if (slope < 0) return ffi::Error::InvalidArgument("the slope is negative");
  for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = x.typed_data()[i] + slope * i;
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    ramp, Ramp, ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Attr<float>("slope").Ret<ffi::Buffer<ffi::F32>>());
"""


@pytest.fixture(scope="module")
def handler():
    image = native.compile_library(HANDLER, "c++", ["-std=c++17", f"-I{jax.ffi.include_dir()}"])
    jax.ffi.register_ffi_target("test_ramp", jax.ffi.pycapsule(native.open_library(image).ramp), platform="cpu")


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def ramp_in_ffi(x, slope=1 / 64, **options):
    call = jax.ffi.ffi_call("test_ramp", jax.ShapeDtypeStruct(x.shape, x.dtype), vmap_method="sequential", **options)
    return call(x, slope=np.float32(slope))


def ramp_in_pallas(x, **options):
    def kernel(source, target):
        target[...] = source[...] + (pallas.program_id(0) * 8 + jnp.arange(8)).astype(jnp.float32) / 64

    row = pallas.BlockSpec((None, 8), lambda number: (number, 0))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(kernel, out_shape=shape, grid=(8,), in_specs=[row], out_specs=row, **options)(x)


def alone(ramp, x):
    return ramp(x)


def between_kernels(ramp, x):
    before = jnp.tanh(x).T
    return jnp.tanh(ramp(before)).T * before  # a call that works in place must not spoil `before`


def in_a_scan(ramp, x):
    return lax.scan(lambda y, row: (jnp.tanh(ramp(y.T * row)), y.sum(0)), x, x)


def in_a_branch_of_a_while(ramp, x):
    def step(state):
        trip, y = state
        return trip + 1, lax.cond(trip % 2 == 0, lambda: ramp(jnp.tanh(y)), lambda: y.T / 2)

    return lax.while_loop(lambda state: state[0] < 5, step, (0, x))


def under_vmap(ramp, x):
    return jax.vmap(lambda scale: jnp.tanh(ramp(x * scale)))(x[0, :3])


def in_a_custom_gradient(ramp, x):
    opaque = jax.custom_vjp(ramp)
    opaque.defvjp(lambda x: (ramp(x), None), lambda _, cotangent: (ramp(cotangent),))
    return jax.grad(lambda x: jnp.tanh(opaque(jnp.tanh(x))).sum())(x)


programs = pytest.mark.parametrize(
    "program", [alone, between_kernels, in_a_scan, in_a_branch_of_a_while, under_vmap, in_a_custom_gradient]
)
aliases = pytest.mark.parametrize("aliases", [{}, {0: 0}], ids=["apart", "in place"])


def check(program, name, ramp):
    def fn(x):
        return program(ramp, x)

    ours = hlo_jit(fn)
    actual = ours(X)
    assert_close(actual, jax.jit(fn)(X))
    if program is alone:
        assert_close(actual, X + np.arange(64, dtype=np.float32).reshape(8, 8) / 64)
    lowered = ours.lower(X)
    assert {(op.name, op.kind, op.source.file) for op in lowered.survey().hosted} == {(name, "foreign call", __file__)}
    assert " tanh(" not in lowered.compile()._compiled.as_text()


@programs
@aliases
def test_ffi_call(program, aliases, handler, on_cpu):
    check(program, "ffi_call", lambda x: ramp_in_ffi(x, input_output_aliases=aliases))


def test_ffi_call_in_a_layout_of_its_own(handler, on_cpu):
    check(in_a_scan, "ffi_call", lambda x: ramp_in_ffi(x, input_layouts=[(1, 0)]))


def test_a_handlers_error_reaches_the_caller(handler, on_cpu):
    with pytest.raises(jax.errors.JaxRuntimeError, match="the slope is negative"):
        hlo_jit(lambda x: jnp.tanh(ramp_in_ffi(x + 1, slope=-1)))(X)


@programs
@aliases
def test_interpreted_pallas_call(program, aliases, on_cpu):
    check(program, "pallas_call", lambda x: ramp_in_pallas(x, input_output_aliases=aliases, interpret=True))


@pytest.mark.gpu
@programs
@aliases
def test_pallas_kernel_on_the_gpu(program, aliases):
    options = {"input_output_aliases": aliases, "compiler_params": pallas_triton.CompilerParams()}
    check(program, "pallas_call", lambda x: ramp_in_pallas(x, **options))
