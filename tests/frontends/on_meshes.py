"""Sharded programs beside `jax.jit`, which `test_devices.py` runs as a program, as it does `on_devices.py`."""

import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlo
from bench import sharded
from hlo import hlo_jit
from hlo.frontends.jax.placement import PlacementWarning
from tests.frontends.on_devices import place, run_checks
from tests.frontends.support import assert_close, noise, xla_opcodes

X, W = noise(8, 12), noise(12, 8, seed=1)


def grid(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)


def split(*spec):
    return NamedSharding(grid(), P(*spec))


def put(array, *spec):
    return place(array, grid(), P(*spec))


def shards(tree):
    return [shard.data for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards]


def compare(fn, *args, **options):
    """Values, shardings and traffic, and that XLA is left no real work. Returns what XLA compiled, ours first."""
    ours, theirs = hlo_jit(fn, **options).lower(*args).compile(), jax.jit(fn, **options).lower(*args).compile()
    got, wanted = (compiled(*jax.tree.map(lambda x: x.copy(), args)) for compiled in (ours, theirs))
    assert [x.sharding for x in jax.tree.leaves(got)] == [x.sharding for x in jax.tree.leaves(wanted)]
    assert_close(shards(got), shards(wanted), 1e-4)
    text = ours._compiled.as_text()
    assert sharded.collective_bytes(text) <= sharded.collective_bytes(theirs.as_text())
    assert not xla_opcodes(text) & {"dot", "convolution", "tanh", "exponential", "reduce", "sort"}
    return ours._compiled, theirs


def check_a_result_that_no_argument_shards():
    compare(lambda: lax.with_sharding_constraint(jnp.ones((16, 16)), split("a")))


def check_stated_shardings():
    stated = {"in_shardings": (split("a"), split(None, "b")), "out_shardings": (split("b", "a"), split())}
    compare(lambda x, w: (jnp.tanh(x @ w), x), X, W, **stated)


def check_devices_in_another_order():
    mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2), ("a", "b"))
    compare(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), place(W, mesh, P("b", "a")), place(X, mesh, P("a")))


def check_an_explicit_mesh():
    def fn(x, w):
        partial_sums = jnp.dot(x, w, out_sharding=P("a", unreduced={"b"}))
        return jax.reshard(jnp.tanh(jax.reshard(partial_sums, P("a"))), P("b", "a"))

    mesh = grid(AxisType.Explicit)
    arguments = place(X, mesh, P("a", "b")), place(W, mesh, P("b"))
    with jax.set_mesh(mesh):
        compare(fn, *arguments)
        unreduced = partial(jnp.dot, out_sharding=P("a", unreduced={"b"}))
        if jax.__version_info__ >= (0, 12):  # which stores the partial sums along one more dimension
            assert_close(shards(hlo_jit(unreduced)(*arguments)), shards(jax.jit(unreduced)(*arguments)), 1e-4)
        else:
            with pytest.raises(hlo.HloError, match="unreduced"):
                hlo_jit(unreduced)(*arguments)


def check_sizes_that_do_not_divide():
    compare(lambda x: jnp.tanh(lax.with_sharding_constraint(x[:7, :9] * 2, split("a", "b"))).sum(0), put(X, "a"))


def check_ops_that_move_data():
    def fn(x, rows):
        shifted = jnp.roll(x, 1, 0) + jnp.pad(x, ((1, 0), (0, 0)))[:-1] + x[::-1]
        return shifted, x[rows], x.at[rows].add(1), jnp.sort(x, 0)

    compare(fn, put(X, "a", "b"), put(np.int32([1, 7, 7, 2])))


def check_random_bits():
    compare(lambda key, x: (x * jax.random.bernoulli(key, 0.5, x.shape), key), jax.random.key(0), put(X, "a", "b"))


def check_collectives_in_control_flow():
    def step(y):
        return lax.cond(y[0, 0] > 0, lambda: y * 2 - y.mean(0), lambda: y * 3)

    compare(partial(lax.while_loop, lambda y: (y * y).sum() < 1e4, step), put(X, "a", "b"))


def check_a_shard_map_of_one_axis():
    gram = jax.shard_map(mesh=grid(), in_specs=P("a"), out_specs=P(), axis_names={"a"})
    compare(gram(lambda y: lax.psum(jnp.tanh(y @ y.T), "a")), put(X, "a", "b"))


def check_custom_partitioning():
    def local(x):
        return jnp.cumsum(x, -1)

    scan = custom_partitioning(local)
    scan.def_partition(lambda mesh, x, y: (mesh, local, y.sharding, (x[0].sharding,)), sharding_rule="... -> ...")
    compare(lambda x: scan(jnp.tanh(x)), put(X, "a"))


def check_factorisations_of_a_split_batch():
    def fn(x):
        square, (q, r) = x @ x.mT + jnp.eye(2), jnp.linalg.qr(x)
        spectra = jnp.linalg.eigvalsh(square), jnp.linalg.svdvals(x), jnp.linalg.eigvals(square).sum(-1).real
        return jnp.linalg.solve(square, x), jnp.linalg.cholesky(square), q @ r, spectra

    compare(fn, put(noise(4, 2, 2), "a"))


def check_donation():
    state = [put(X, "a"), put(X, "a")]
    ours, theirs = compare(lambda s, x: [s[0] + x.sum(), s[1] * 2], state, put(X, "b"), donate_argnums=0)
    assert ours.memory_analysis().alias_size_in_bytes == theirs.memory_analysis().alias_size_in_bytes > 0


def check_callbacks():
    seen = []

    def note(x, **options):
        io_callback(lambda value: seen.append(int(value)), None, x.sum(), **options)

    def ordered(x):
        note(x, ordered=True)
        note(x * 0, ordered=True)
        return x * 2

    ones = put(np.ones(8, np.int32), "a")
    assert hlo_jit(ordered)(hlo_jit(ordered)(ones)).sharding == ones.sharding
    jax.effects_barrier()
    hlo_jit(note)(ones * 3)
    jax.effects_barrier()
    double = hlo_jit(lambda x: x * 2, in_shardings=ones.sharding)
    jax.jit(lambda x: ordered(double(ordered(x))))(ones)
    jax.effects_barrier()
    assert seen == [8, 0, 16, 0, 24, 8, 0, 32, 0]


def check_a_call_inside_another_jit():
    x = put(X, "a")
    with pytest.warns(PlacementWarning, match="inside another jax.jit"):
        assert_close(jax.jit(lambda x: hlo_jit(jnp.tanh)(x + 1))(x), np.tanh(X + 1))
    told = hlo_jit(jnp.tanh, in_shardings=x.sharding)
    assert jax.jit(lambda x: told(x + 1))(x).sharding == x.sharding


def check_the_switch():
    with hlo.install(fallback=False) as installation:
        assert_close(jax.jit(lambda x, w: jnp.tanh(x @ w))(put(X, "a", "b"), put(W, "b")), np.tanh(X @ W))
    assert "compiled, around all-reduce" in installation.summary()


def check_a_gradient_is_reduced_while_the_next_is_computed():
    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x.sum()

    square = partial(jax.ShapeDtypeStruct, (4096, 4096), jnp.float32)
    lowered = hlo_jit(jax.grad(loss)).lower([square(sharding=split())] * 4, square(sharding=split(("a", "b"))))
    gradients = [part.text.count(" dot(") for part in lowered.survey().parts]
    assert len(gradients) >= 4 and sum(gradients) == 4 + 4 + 3


def check_a_report():
    report = hlo.explain(lambda x, w: jnp.tanh(x @ w))(put(X, "a", "b"), put(W, "b"))
    assert [(op.name, op.kind) for op in report.hosted] == [("all-reduce", "collective")]
    assert [kernel.flops for kernel in report.kernels if kernel.kind == "matmul"] == [2 * 4 * 6 * 8]  # on one device


def transformer(kind, stacked=False):
    size, mesh = sharded.SMALL, sharded.mesh_for(kind, 4)
    step, arguments = sharded.training_step(mesh, size), sharded.arguments(kind, mesh, size, stacked)
    ours, theirs = compare(step, *arguments, donate_argnums=0)
    assert not re.search(rf"\[[\d,]*{size.length},{size.length}\]", ours.as_text()), "scores or a mask are stored"
    assert ours.memory_analysis().temp_size_in_bytes <= theirs.memory_analysis().temp_size_in_bytes
    if stacked:
        kernels = hlo.explain(step, target="sm_90")(*arguments).kernels
        # In each layer: the forward pass, the checkpoint's repeat of it, and the two kernels of the gradient.
        assert sum(kernel.kind == "attention" and kernel.calls == size.layers for kernel in kernels) == 4


if __name__ == "__main__":
    warnings.simplefilter("error", PlacementWarning)
    training = {kind: partial(transformer, kind) for kind in sharded.KINDS}
    run_checks(globals() | training | {"scan": partial(transformer, "fsdp", stacked=True)})
