"""The launcher keeps a CPU program's temporary memory between calls, and gives it back once calls stop."""

import sys

import numpy as np
import pytest

from hlo.errors import OutOfMemoryError
from tests.frontends.support import output_of, python
from tests.runtime.programs import arena, assign, load, parameter, program, result

SCRIPT = """
import resource, time, jax, numpy, hlo

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def stored(x):
    return jax.lax.optimization_barrier(x[:, None] * x).sum()

run, x = hlo.hlo_jit(stored), jax.numpy.ones(8192)
size = run.lower(x).compile().memory_analysis().temp_size_in_bytes
assert size >= 4 * 8192**2 and run(x) == 8192**2
faults, held = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, resident()
for _ in range(10):
    run(x).block_until_ready()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 5 * size / 2**21, flush=True)
for _ in range(300):
    if is_free := resident() < held - size / 2:
        break
    time.sleep(0.1)
print(is_free, run(x) == 8192**2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_later_calls_touch_no_new_pages_and_an_idle_arena_is_freed():
    assert output_of(python("-c", SCRIPT, JAX_PLATFORMS="cpu")).split() == ["True"] * 3


def test_a_run_works_after_one_that_had_no_memory():
    steps = [
        assign("c", arena(0), "a + b", parameter(0), parameter(0)),
        assign("c", result(0), "a", arena(0), arena(0)),
    ]
    with pytest.raises(OutOfMemoryError, match="no room"):
        load(program(steps, [4], [4], arena=1 << 60)).run([np.int32(2)])
    assert load(program(steps, [4], [4], arena=4)).run([np.int32(2)])[0].view(np.int32) == 4
