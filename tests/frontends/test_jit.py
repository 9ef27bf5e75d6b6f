"""`hlo_jit` behaves as `jax.jit` does."""

import copy
import dataclasses
import functools
import gc
import inspect
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo import hlo_jit
from tests.frontends.support import assert_close, noise, python, xla_opcodes


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Point:
    x: jax.Array
    y: jax.Array | None
    label: str = dataclasses.field(metadata={"static": True})


TABLE = noise(40, 3)

SAME_AS_JAX = {
    "pytrees": (lambda d: {"sum": d["a"] + d["b"][0], "none": None}, {"a": noise(3), "b": [noise(3), None]}),
    "custom pytree": (lambda p: Point(p.x * 2, None, p.label + "!"), Point(noise(3), None, "p")),
    "python scalars": (lambda a, b, c, d: (a + b, c, d * 2), 1, 2.5, True, 1j),
    "weak types": (lambda x, scale: (x * scale, scale + 1), np.ones(3, np.float16), 2.0),
    "numpy 64-bit inputs": (lambda x, n: x * n, np.arange(3.0), np.int64(2)),
    "keys": (lambda key: (jax.random.split(key), jax.random.bits(key, (5,))), jax.random.key(1)),
    "raw keys": (lambda key: jax.random.uniform(key, (5,)), jax.random.PRNGKey(1)),
    "closed-over arrays": (lambda i: jnp.asarray(TABLE)[i] + TABLE[0], 7),
    "unused and returned arguments": (lambda x, unused, y: (y, x, x), noise(2), noise(5), 3),
    "no arguments": (lambda: jnp.arange(4),),
    "no results": (lambda x: (), 1.0),
    "transposed results": (lambda x: (x.T, (x + 1).T), noise(2, 3)),
    "empty arrays": (lambda x: (x + 1, x.sum()), noise(0, 3)),
    "float0": (jax.grad(lambda n, x: (n * x).sum(), (0, 1), allow_int=True), np.arange(3), noise(3)),
    "partial": (functools.partial(jnp.sum, axis=0), noise(2, 3)),
}


@pytest.mark.parametrize("case", SAME_AS_JAX)
def test_same_result_as_jax(case):
    fn, *args = SAME_AS_JAX[case]
    ours, theirs = hlo_jit(fn)(*args), jax.jit(fn)(*args)
    assert_close(ours, theirs)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)  # weak types too
    assert jax.tree.map(type, ours) == jax.tree.map(type, theirs)


def test_static_and_keyword_arguments():
    @hlo_jit(static_argnames="mode", static_argnums=1)
    def fn(x, power, *, shift=0.0, mode="up"):
        """The docstring."""
        return x**power + (shift if mode == "up" else -shift)

    assert fn(2.0, 3) == 8
    assert fn(2.0, 3, shift=1.0, mode="down") == 7
    assert (fn.__name__, fn.__doc__) == ("fn", "The docstring.")
    assert list(inspect.signature(fn).parameters) == ["x", "power", "shift", "mode"]
    assert hlo_jit(lambda x, n: jnp.tile(x, n), static_argnames="n")(1, 2).shape == (2,)


def test_methods():
    class Model:
        scale = 3

        @hlo_jit(static_argnums=0)
        def apply(self, x):
            return x * self.scale

        def __call__(self, x):
            return x + self.scale

    assert Model().apply(2) == 6
    assert hlo_jit(Model())(2) == hlo_jit(Model().__call__)(2) == 5
    assert copy.deepcopy(Model.apply)(Model(), 2) == 6


def test_closed_over_arrays_are_operands():
    table, other = jnp.asarray(noise(5000)), jnp.asarray(noise(5000, seed=1))
    inner = jax.jit(lambda x: jax.jit(lambda y: y * table + other)(x))
    fn = hlo_jit(lambda x: inner(inner(x * table)))
    (part,) = fn.lower(1.0).survey().parts
    assert len(hlo.parse(part.text).entry.parameters) == 3
    assert len(part.text) < 5000
    assert_close(fn(1.0), inner(inner(table)))
    assert_close(jax.jvp(fn, (1.0,), (1.0,))[1], table**3)


@pytest.mark.parametrize("backend", ["interpreter", "xla", "cpu", "triton-interpreter"])
def test_every_back_end(backend):
    fn = hlo_jit(lambda x, key: (jax.nn.softmax(x), jax.random.split(key)), backend=backend, donate_argnums=0)
    assert_close(fn(jnp.asarray(TABLE), jax.random.key(0)), fn.__wrapped__(TABLE, jax.random.key(0)))


def test_a_missing_gpu_is_named():
    script = "import hlo; hlo.hlo_jit(abs, backend='triton')(1.0)"
    errors = python("-c", script, CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu").communicate()[1]
    assert re.search(r"SetupError: .*NVIDIA", errors)


def test_running_out_of_memory_shows_the_largest_buffers():
    def fn(x):
        return jax.lax.optimization_barrier(x[:, None] * x).max()

    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(hlo.HloError, match=rf"281 TB +f32\[8388608,8388608\].*test_jit.py:{line}") as caught:
        hlo_jit(fn)(jnp.ones(2**23))
    assert isinstance(caught.value, jax.errors.JaxRuntimeError)
    assert hlo_jit(fn)(jnp.arange(4.0)) == 9


def test_donation_updates_in_place_with_no_copy():
    step = hlo_jit(lambda state, i: (i + 1, [entry.at[i].set(1) for entry in state]), donate_argnames="state")
    state = [jnp.zeros(1000), jnp.zeros(1000)]
    (part,) = step.lower(state, 3).survey().parts
    assert [(alias.parameter, alias.output) for alias in part.aliases] == [(0, (1,)), (1, (2,))]
    assert xla_opcodes(step.lower(state, 3).compile()._compiled.as_text()) == set()
    addresses = [entry.unsafe_buffer_pointer() for entry in state]
    _, updated = step(state, 3)
    assert all(entry.is_deleted() for entry in state)
    assert [entry.unsafe_buffer_pointer() for entry in updated] == addresses
    assert_close(updated, [np.eye(1000, dtype=np.float32)[3]] * 2)


def test_x64():
    with jax.enable_x64():
        result = hlo_jit(lambda x, n: (x + 1e-12, n << 40))(np.float64(1), 3)
        assert_close(result, (np.float64(1 + 1e-12), np.int64(3 << 40)), tolerance=0)


def test_disable_jit_runs_python():
    fn = hlo_jit(lambda x: x if x > 0 else -x)
    with jax.disable_jit():
        assert fn(jnp.float32(-2)) == 2
        assert jax.grad(fn)(-2.0) == -1


def test_matmul_precision_is_part_of_the_signature():
    fn, x = hlo_jit(lambda x: x @ x), noise(4, 4)
    assert "highest" not in fn.lower(x).as_text()
    with jax.default_matmul_precision("highest"):
        assert "highest" in fn.lower(x).as_text()


def test_results_follow_their_arguments_device():
    cpu = jax.devices("cpu")[0]
    assert hlo_jit(lambda x: x + 1)(jax.device_put(1, cpu)).devices() == {cpu}


def test_mutable_references():
    def fn(counter, x):
        scratch = jax.new_ref(x)
        scratch[0] += 1
        counter[...] += scratch[...].sum()
        return scratch[...]

    counter = jax.new_ref(jnp.float32(1))
    assert_close(hlo_jit(fn)(counter, jnp.ones(2)), np.float32([2, 1]))
    assert counter[...] == 4


def test_the_same_errors_as_jax():
    def branchy(x):
        return x if x > 0 else -x

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)function branchy.*argument x"):
        hlo_jit(branchy)(1.0)
    with pytest.raises(ValueError, match="Non-hashable static arguments"):
        hlo_jit(lambda x, sizes: x, static_argnums=1)(1.0, [1])
    with pytest.raises(TypeError, match="as an abstract array"):
        hlo_jit(lambda x: x)("text")
    with pytest.raises(TypeError, match="callable"):
        hlo_jit(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_sharding": None}, "no option 'in_sharding'.*in_shardings"),
        ({"backend": "gpu"}, "backend must be one of auto, triton"),
        ({"mode": "fast"}, "mode must be"),
        ({"numerics": "exact"}, "numerics must be"),
    ],
)
def test_other_options_are_refused_by_name(options, message):
    with pytest.raises(hlo.HloError, match=message):
        hlo_jit(**options)


def test_an_unsupported_op_is_named_with_its_line():
    def fn():
        return jax.lax.rng_uniform(0.0, 1.0, (3,))

    with pytest.raises(hlo.HloError, match=rf"rng.*test_jit.py:{fn.__code__.co_firstlineno + 1}"):
        hlo_jit(fn)()


def test_stages():
    fn = hlo_jit(lambda x, n: jnp.tanh(x) * n, static_argnums=1)
    shape = jax.ShapeDtypeStruct((4,), jnp.float32)
    assert fn.eval_shape(shape, 2).shape == (4,)
    lowered = fn.lower(shape, 2)
    assert "tanh" in {op.opcode for body in hlo.parse(lowered.as_text()).computations() for op in body.instructions}
    compiled = lowered.compile()
    assert_close(compiled(noise(4)), np.tanh(noise(4)) * 2)
    assert "fusion(" in compiled.as_text()
    assert compiled.memory_analysis().output_size_in_bytes == 16
    with pytest.raises(TypeError, match="Argument types differ"):
        compiled(noise(5))


def test_clear_cache_traces_again():
    traces = []
    fn = hlo_jit(lambda x: traces.append(x.shape) or x + 1)
    fn(1), fn(2)
    assert (len(traces), fn.cache_info()) == (1, (1, 1))
    fn.clear_cache()
    fn(3)
    assert (len(traces), fn.cache_info()) == (2, (0, 1))


def test_dropping_a_function_frees_its_program(monkeypatch):
    from hlo.backends import interface

    loaded, load = [], interface.load_native
    monkeypatch.setattr(
        interface, "load_native", lambda *a, **k: (loaded.append(weakref.ref(p := load(*a, **k))), p)[1]
    )
    fn = hlo_jit(lambda x: x * 7)
    assert fn(2) == 14
    del fn
    gc.collect()
    assert [reference() for reference in loaded] == [None]


def test_a_number_is_refused_for_an_opaque_parameter():
    with pytest.raises(hlo.HloError, match=r"argument 0 must be opaque\[\]"):
        hlo.compile("ENTRY main { ROOT x = opaque[] parameter(0) }", "interpreter")(1)


def test_compile_takes_text_or_a_module_and_keeps_64_bits():
    text = "ENTRY main { x = f64[2] parameter(0)\n ROOT y = f64[2] add(x, x) }"
    module, x = hlo.parse(text), np.array([1 + 2.0**-40, 3])
    before = str(module)
    for source in (text, module):
        assert_close(hlo.compile(source)(x), [2 * x], tolerance=0)
    assert str(module) == before
    with pytest.raises(hlo.HloError, match="text or a Module"):
        hlo.compile(b"ENTRY")
