"""Where values lie: on a mesh of one device, in host memory, and in a layout. `on_meshes.py` has several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import AxisType, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

from hlo import hlo_jit
from hlo.frontends.jax.placement import PlacementWarning
from hlo.frontends.jax.primitive import Survey
from hlo.text.metadata import without_locations
from tests.frontends.support import assert_close, noise, xla_opcodes

X = noise(8, 6)
BY_COLUMNS = Layout(major_to_minor=(1, 0))
ON_EACH_PLATFORM = pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def memory(platform, kind):
    return SingleDeviceSharding(jax.devices(platform)[0], memory_kind=kind)


@ON_EACH_PLATFORM
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_one_device_cuts_nothing(platform, kind):
    mesh = jax.make_mesh((1, 1), ("d", "m"), (kind,) * 2, devices=jax.devices(platform)[:1])
    rows = NamedSharding(mesh, P("d"))
    constrain = lax.with_sharding_constraint if kind == AxisType.Auto else jax.reshard

    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def centre(x):
        return x - lax.pmean(x.mean(0), "d") + lax.axis_index("d")

    def fn(x):
        return jnp.tanh(centre(constrain(x * 2, rows)))

    x, ours = jax.device_put(X, rows), hlo_jit(fn, in_shardings=rows, out_shardings=rows, fullgraph=True)
    assert_close(ours(x), jax.jit(fn)(x))
    assert ours(x).sharding == rows
    assert len(ours.lower(x).survey().parts) == 1
    assert not xla_opcodes(ours.lower(x).compile()._compiled.as_text())


def test_constraints_on_one_device_leave_the_program_as_it_was():
    rows = NamedSharding(jax.make_mesh((1,), ("d",), (AxisType.Auto,)), P("d"))

    def text(constrain, x):
        (part,) = hlo_jit(lambda x: jnp.tanh(constrain(x @ x.T) + 0.0)).lower(x).survey().parts
        return without_locations(part.text)

    assert text(lambda y: lax.with_sharding_constraint(y, rows), jax.device_put(X, rows)) == text(lambda y: y, X)


@ON_EACH_PLATFORM
def test_arguments_and_results_in_host_memory(platform):
    host, device = memory(platform, "pinned_host"), memory(platform, "device")

    def fn(state, x):
        state = jnp.tanh(jax.device_put(state, device) + x)
        return jax.device_put(state, host), state * 2

    arguments = jax.device_put(X, host), jax.device_put(X, device)
    got, wanted = (jit(fn, out_shardings=(host, device))(*arguments) for jit in (hlo_jit, jax.jit))
    assert_close(got, wanted)
    assert [x.sharding.memory_kind for x in got] == [x.sharding.memory_kind for x in wanted]


def offloading_gradient(scanned):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["hidden"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    @lambda fn: jax.checkpoint(fn, policy=policy, prevent_cse=not scanned)
    def layer(x, weight):
        return jnp.sin(checkpoint_name(jnp.dot(x, weight, precision="highest"), "hidden")), None

    def loss(weights, x):
        if scanned:
            return lax.scan(layer, x, weights)[0].sum()
        for weight in weights:
            x, _ = layer(x, weight)
        return x.sum()

    return jax.grad(loss), (noise(4, 64, 64) / 8, noise(1024, 64))


@pytest.mark.parametrize("scanned", [False, True])
def test_transfers_to_the_host_are_left_to_xla(scanned):
    gradient, arguments = offloading_gradient(scanned)
    traces = hlo_jit(gradient).lower(*arguments)._stage(Survey(dry=True)), jax.jit(gradient).trace(*arguments)
    ours, theirs = (traced.lower(lowering_platforms=("cuda",)).as_text() for traced in traces)
    assert ours.count('"pinned_host"') == theirs.count('"pinned_host"') > 0
    assert ours.count('"device"') == theirs.count('"device"') > 0
    assert "dot_general" not in ours and "sine" not in ours


@pytest.mark.gpu
@pytest.mark.parametrize("scanned", [False, True])
def test_a_checkpoint_offloads_what_its_policy_says(scanned):
    gradient, arguments = offloading_gradient(scanned)
    ours, theirs = (jit(gradient).lower(*arguments).compile() for jit in (hlo_jit, jax.jit))
    assert_close(ours(*arguments), theirs(*arguments), 1e-3)
    # XLA schedules the copies, and without a loop it lets later layers reuse the host's memory, as for `jax.jit`.
    on_host = [each.memory_analysis().host_temp_size_in_bytes for each in (ours._compiled, theirs)]
    assert on_host[0] >= on_host[1] >= (4 if scanned else 2) * arguments[1].nbytes
    if not scanned:
        assert ours._compiled.as_text().count("S(5)} copy-done(") == 4  # memory space 5 is the host's
    assert " sine(" not in ours._compiled.as_text()


@ON_EACH_PLATFORM
def test_layouts_of_arguments_and_results(platform):
    by_columns = Format(BY_COLUMNS, memory(platform, "device"))
    x = jax.device_put(X, by_columns)
    for options, fn in [
        ({}, lambda x: with_layout_constraint(x * 2, BY_COLUMNS)),
        ({"out_shardings": by_columns}, lambda x: x * 2),
    ]:
        got = hlo_jit(fn, **options)(x)
        np.testing.assert_array_equal(got, X * 2)
        assert got.format == jax.jit(fn, **options)(x).format


def test_a_layout_inside_the_function_warns():
    with pytest.warns(PlacementWarning, match=r"with_layout_constraint at .*test_placement.py") as caught:
        assert_close(hlo_jit(lambda x: with_layout_constraint(x * 2, BY_COLUMNS) + 1)(X), X * 2 + 1)
    assert caught[0].filename == __file__
