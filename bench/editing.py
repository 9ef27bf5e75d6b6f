"""What an edit costs: `python -m bench.editing`.

It times the first call of a training step of GPT-2 in three new processes that share a disk cache: from an empty one,
after a change of the learning rate, and with no change.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from typing import Any

from bench.scaling import in_new_process
from hlo.backends.runtime.activity import compiling
from hlo.backends.triton.toolchain import workers

MOST_OF_COLD = 1 / 3


def first_call(rate: float, full: bool) -> tuple[float, str]:
    """Its seconds, and where they went."""
    import jax

    from bench import workloads
    from hlo import hlo_jit

    params, tokens, forward, _ = workloads.gpt2(full, workloads.F32)

    def step(state: Any, tokens: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda p: workloads.cross_entropy(forward(p, tokens), tokens))(state[0])
        return workloads.adamw(state, grads, rate), loss

    state = jax.block_until_ready(workloads.adamw_state(params))
    began, own = time.perf_counter(), time.process_time()
    with compiling() as activity:
        jax.block_until_ready(hlo_jit(step)(state, tokens))
        activity.lap("running")
    seconds, own = time.perf_counter() - began, time.process_time() - own
    workers.stop()  # a child's time counts once it has ended
    others = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return seconds, f"{activity.time}\n{'':8}CPU seconds: {own:.1f} ours and JAX's, {others:.1f} building"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.editing", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for a CPU")
    options, seconds = parser.parse_args(), {}
    with tempfile.TemporaryDirectory(prefix="hlo-bench-") as folder:
        os.environ["HLO_CACHE_DIR"] = folder
        for name, rate in ("cold", 3e-4), ("edited", 1e-4), ("warm", 1e-4):
            seconds[name], details = in_new_process(first_call, rate, not options.small)
            print(f"{name:8}{details}", flush=True)
    share = seconds["edited"] / seconds["cold"]
    print(f"an edit takes {share:.2f} of a cold first call, {'within' if share <= MOST_OF_COLD else 'OVER'} a third")
    return int(share > MOST_OF_COLD)


if __name__ == "__main__":
    sys.exit(main())
