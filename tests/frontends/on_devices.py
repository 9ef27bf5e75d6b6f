"""Checks that need several devices. JAX fixes their number as it starts, so `test_devices.py` runs this as a program.

It runs the checks that are named, or else all, on 4 CPU devices. With `--rank` it is one of two processes that have 2.
"""

import argparse
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hlo
from hlo import hlo_jit
from hlo.backends import compile as compiler
from hlo.frontends.jax import primitive, private_sharding
from tests.frontends.support import assert_close, noise

WEIGHTS, X = (noise(6, 8), noise(8, 6, seed=1)), noise(12, 6, seed=2)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), (kind,))


def place(array, mesh, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda index: array[index])


def loss(weights, x, combine=lambda y: y):
    return jnp.mean((combine(jnp.tanh(x @ weights[0]) @ weights[1]) - x) ** 2)


def descend(weights, value_and_gradient):
    value, gradient = value_and_gradient
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient), value


def expected():
    return descend(WEIGHTS, jax.value_and_grad(loss)(WEIGHTS, X))


def data_parallel_step(weights, x):
    return descend(weights, jax.value_and_grad(lambda w: lax.pmean(loss(w, x), "d"))(weights))


def tensor_parallel_step(weights, x):
    return descend(weights, jax.value_and_grad(loss)(weights, x, lambda y: lax.psum(y, "d")))


def compare_step(step, weight_specs, x_spec, kind=AxisType.Auto):
    mesh = mesh_of(kind)
    arguments = tuple(place(w, mesh, spec) for w, spec in zip(WEIGHTS, weight_specs)), place(X, mesh, x_spec)
    spread = jax.shard_map(mesh=mesh, in_specs=(weight_specs, x_spec), out_specs=(weight_specs, P()))
    inside, outside = hlo_jit(spread(step)), jax.jit(spread(hlo_jit(step)))
    for fn in (inside, outside):
        assert_close(jax.tree.map(np.asarray, fn(*arguments)), expected())
    for compiled in (inside.lower(*arguments).compile()._compiled, outside.lower(*arguments).compile()):
        assert " tanh(" not in compiled.as_text()
        assert " all-reduce(" in compiled.as_text()
    assert {op.kind for op in hlo.explain(inside)(*arguments).hosted} == {"collective"}


def check_data_parallel():
    compare_step(data_parallel_step, (P(), P()), P("d"))


def check_tensor_parallel():
    compare_step(tensor_parallel_step, (P(None, "d"), P("d")), P())


def check_explicit_mesh():
    compare_step(data_parallel_step, (P(), P()), P("d"), AxisType.Explicit)


def check_pmap():
    fn = hlo_jit(lambda x: jnp.tanh(x) * lax.axis_index("d") - lax.pmax(x, "d"))
    assert_close(jax.pmap(fn, "d")(X[:4]), np.tanh(X[:4]) * np.float32([[0], [1], [2], [3]]) - X[:4].max(0))


def check_eager_shard_map():
    fn = jax.shard_map(hlo_jit(lambda x: x - x.sum()), mesh=mesh_of(), in_specs=P("d"), out_specs=P("d"))
    assert_close(fn(X), (X.reshape(4, -1) - X.reshape(4, -1).sum(1, keepdims=True)).reshape(X.shape))


def check_replicated_work_around_a_shard_map():
    mesh = mesh_of()
    mean_loss = jax.shard_map(lambda w, x: lax.pmean(loss(w, x), "d"), mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    step = hlo_jit(lambda weights, x: descend(weights, jax.value_and_grad(mean_loss)(weights, x)))
    assert_close(step(tuple(place(w, mesh, P()) for w in WEIGHTS), place(X, mesh, P("d"))), expected())


def check_debug_nans():
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = mesh_of(kind)
        spread = jax.shard_map(lambda x: x - lax.pmax(x, "d"), mesh=mesh, in_specs=P("d"), out_specs=P("d"))
        x = place(X, mesh, P("d"))
        assert_close(hlo_jit(spread, debug_nans=True)(x), jax.jit(spread)(x))


def check_placement():
    device = jax.devices()[2]
    assert hlo_jit(jnp.tanh)(jax.device_put(X, device)).devices() == {device}
    with jax.default_device(device):
        assert hlo_jit(jnp.tanh)(X).devices() == {device}


def check_the_device_that_is_compiled_for():
    seen, device = [], jax.local_devices()[1]
    with mock.patch.object(primitive, "gpu_of", lambda context: seen.append(private_sharding.local_ordinal(context))):
        hlo_jit(jnp.tanh).lower(jax.device_put(X, device)).survey()
    assert set(seen) == {device.local_hardware_id} != {jax.local_devices()[0].local_hardware_id}


def check_one_rank_compiles():
    unseen = int(multihost_utils.broadcast_one_to_all(np.random.randint(2, 1 << 30)))  # so that the cache misses
    with mock.patch.object(compiler, "compile_in_place", wraps=compiler.compile_in_place) as compiles:
        hlo_jit(lambda x: x % unseen)(place(np.arange(8, dtype=np.int32), mesh_of(), P("d")))
    assert multihost_utils.process_allgather(np.int32(compiles.call_count)).sum() == 1


def run_checks(checks):
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=[name for name in checks if name.startswith("check_")])
    parser.add_argument("--address")
    parser.add_argument("--rank", type=int)
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if flags.address else 4)
    if flags.address:
        jax.distributed.initialize(flags.address, 2, flags.rank, coordinator_bind_address=flags.address)
    for name in flags.names:
        checks[name]()
        print(name, "passed", flush=True)


if __name__ == "__main__":
    run_checks(globals())
