"""The launcher as XLA calls it: changing addresses, threads, and how long a program lives."""

import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo.backends.runtime import launcher
from hlo.backends.runtime.program import While
from hlo.errors import OutOfMemoryError
from tests.runtime.programs import arena, assign, descriptor_matmul, load, parameter, program, random_dataflow, result

SIZE = 1000


def jitted(loaded, *results):
    """A JAX function of one call to the launcher. It does not keep `loaded` alive."""
    shapes = [*results, jax.ShapeDtypeStruct((loaded.program.arena_bytes,), np.uint8)]
    call = jax.ffi.ffi_call(loaded.ffi_target, shapes, input_output_aliases=dict(loaded.program.aliases))
    attributes = loaded.ffi_attributes
    return jax.jit(lambda *arrays: call(*arrays, **attributes)[0])


def on_device(loaded, array):
    return jax.device_put(array, jax.devices(loaded.platform)[0])


def multiples(language, trips):
    """x * (trips + 3), with a loop."""
    steps = [
        assign(language, arena(0), "a + b", parameter(0), parameter(0), SIZE),
        While((), arena(0), (assign(language, arena(0), "a + b", arena(0), parameter(0), SIZE),), trips),
        assign(language, result(0), "a + b", arena(0), parameter(0), SIZE),
    ]
    loaded = load(program(steps, [4 * SIZE], [4 * SIZE], 4 * SIZE))
    return loaded, jitted(loaded, jax.ShapeDtypeStruct((SIZE,), np.int32))


@pytest.mark.parametrize("trips", [0, 20, 1500], ids=["direct", "unrolled", "while-node"])
def test_addresses_change_on_every_call_from_several_threads(language, trips):
    loaded, function = multiples(language, trips)
    inputs = [on_device(loaded, np.arange(SIZE, dtype=np.int32) + i) for i in range(60)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(function, inputs))  # each outlives the later calls
    np.testing.assert_array_equal(np.stack(results), np.stack(inputs) * (trips + 3))


def test_side_by_side_kernels_follow_their_buffers(language):
    described, values, expected = random_dataflow(language, random.Random(0))
    loaded = load(described)
    function = jitted(loaded, jax.ShapeDtypeStruct(values.shape, np.int32))
    for got in [function(on_device(loaded, values)) for _ in range(30)]:
        np.testing.assert_array_equal(got, expected)


@pytest.mark.gpu
def test_descriptors_follow_their_buffers():
    described = descriptor_matmul(100, 200, 72)
    loaded = load(program(described.steps * 5, described.parameter_bytes, described.result_bytes))
    function = jitted(loaded, jax.ShapeDtypeStruct((100, 200), jnp.bfloat16))
    b = jnp.ones((72, 200), jnp.bfloat16)
    for i, got in enumerate([function(jnp.full((100, 72), i / 8, jnp.bfloat16), b) for i in range(12)]):
        np.testing.assert_array_equal(np.asarray(got, np.float32), 9 * i)


def test_a_queued_call_survives_the_drop_of_its_function(language):
    loaded, function = multiples(language, 20_000)
    x = on_device(loaded, np.ones(SIZE, np.int32))
    results = [function(x) for _ in range(3)]
    del loaded, function
    gc.collect()
    np.testing.assert_array_equal(np.stack(results), 20_003)


def test_a_program_lives_exactly_as_long_as_python_or_xla_holds_it(language):
    loaded, function = multiples(language, 5)
    x = on_device(loaded, np.ones(SIZE, np.int32))
    call = jax.ffi.ffi_call(loaded.ffi_target, [x, jax.ShapeDtypeStruct((4 * SIZE,), np.uint8)])
    attributes = loaded.ffi_attributes
    function(x).block_until_ready()
    del loaded
    gc.collect()
    np.testing.assert_array_equal(function(x), 8)
    del function
    jax.clear_caches()
    gc.collect()
    with pytest.raises(Exception, match="does not hold"):
        jax.block_until_ready(call(x, **attributes))


@pytest.mark.gpu
def test_a_run_works_after_one_that_had_no_memory():
    steps = [assign("triton", result(0), "a + b", parameter(0), parameter(0))]
    with pytest.raises(OutOfMemoryError, match="no room"):
        load(program(steps, [4], [4], arena=1 << 42)).run([np.int32(2)])
    assert load(program(steps, [4], [4])).run([np.int32(2)])[0].view(np.int32) == 4


@pytest.mark.long
def test_host_memory_stays_flat(language):
    loaded, function = multiples(language, 10)
    inputs = [on_device(loaded, np.full(SIZE, i, np.int32)) for i in range(7)]

    def resident_bytes_after(calls):
        for i in range(calls):
            last = function(inputs[i % 7])
        last.block_until_ready()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    # A leak grows in every stretch, where an allocator's pools grow in some. This allows 10 bytes a call.
    sizes = [resident_bytes_after(calls) for calls in (10_000, 100_000, 100_000, 100_000)]
    assert min(np.diff(sizes)) < 1_000_000, sizes


def test_profile_counts_calls_inside_loops(language):
    loaded, _ = multiples(language, 2000)
    profile = launcher.profile(loaded.program, [np.ones(SIZE, np.int32)], load)
    assert [kernel.calls for kernel in profile.kernels] == [1, 2000, 1]
    assert profile.seconds > 0
    assert profile.kernels[1].seconds > 0
