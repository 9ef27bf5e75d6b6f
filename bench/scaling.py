"""How compile time and memory grow with the program: `python -m bench.scaling`.

It times the parser and the passes on a transformer's training step of about 12,000 instructions, and on one ten times
as deep. Times are CPU seconds, the least of a few runs, so other work on the machine matters little.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

from hlo.backends.compile import options_for
from hlo.passes import pipeline
from hlo.passes.options import Options
from hlo.text.parser import parse

T = TypeVar("T")

LAYERS = 17  # about 12,000 instructions
MAX_PARSE_SECONDS = 0.5
MAX_PASS_SECONDS = 5.0
MAX_GROWTH = 1.5  # of time and of memory, for each instruction, in the larger program


class Measurement(NamedTuple):
    instructions: int
    parse_seconds: float
    pass_seconds: float
    megabytes: float  # by which the peak of the process's memory rose
    by_pass: dict[str, float]


def training_step(layers: int) -> str:
    """The HLO of one step of AdamW on GPT-2 with this many layers."""
    import jax  # here, so that the processes that measure do without it

    from bench import workloads
    from hlo.frontends.jax.tracing import trace_to_hlo

    built: list[Any] = []

    def arguments() -> Any:
        params, tokens, forward, _ = workloads.gpt2(True, workloads.F32)
        built.append(forward)
        return workloads.adamw_state(params | {"blocks": params["blocks"][:1] * layers}), tokens

    def step(state: Any, tokens: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda p: workloads.cross_entropy(built[0](p, tokens), tokens))(state[0])
        return workloads.adamw(state, grads), loss

    return trace_to_hlo(step, *jax.eval_shape(arguments))


def measure(text: str) -> Measurement:
    by_pass: dict[str, float] = defaultdict(float)
    baseline = _peak_megabytes()
    start = time.process_time()
    module = parse(text)
    parsed = last = time.process_time()
    instructions = sum(len(computation.instructions) for computation in module.computations())

    def observe(name: str, seconds: float, changed: bool) -> None:
        nonlocal last
        by_pass[name] += time.process_time() - last
        last = time.process_time()

    pipeline.optimize(module, options_for("triton-interpreter", Options()), observe)
    return Measurement(instructions, parsed - start, last - parsed, _peak_megabytes() - baseline, dict(by_pass))


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """A process inherits its parent's peak of memory, so the parent does no work of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def verdicts(small: Measurement, large: Measurement) -> list[tuple[str, float, float]]:
    """Each figure, with the most that it may be."""
    allowed = MAX_GROWTH * large.instructions / small.instructions
    slower = (large.parse_seconds + large.pass_seconds) / (small.parse_seconds + small.pass_seconds)
    return [
        ("seconds to parse", small.parse_seconds, MAX_PARSE_SECONDS),
        ("seconds in passes", small.pass_seconds, MAX_PASS_SECONDS),
        ("growth of time", slower, allowed),
        ("growth of memory", large.megabytes / small.megabytes, allowed),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("--factor", type=int, default=10, choices=range(2, 41), metavar="N", help="times as deep")
    parser.add_argument("--runs", type=int, default=2, choices=range(1, 21), metavar="N")
    parser.add_argument("--json", action="store_true", help="print the measurements as JSON")
    options = parser.parse_args()
    results = []
    for layers in (LAYERS, LAYERS * options.factor):
        text = in_new_process(training_step, layers)
        results.append(min((in_new_process(measure, text) for _ in range(options.runs)), key=lambda m: m.pass_seconds))
    small, large = results
    if options.json:
        print(json.dumps([result._asdict() for result in results], indent=2))
    else:
        rows = [("instructions", small.instructions, large.instructions), ("MB", small.megabytes, large.megabytes)]
        rows += [
            ("parse", small.parse_seconds, large.parse_seconds),
            ("passes", small.pass_seconds, large.pass_seconds),
        ]
        slowest = sorted(large.by_pass, key=large.by_pass.__getitem__, reverse=True)[:8]
        rows += [(f"  {name}", small.by_pass.get(name, 0.0), large.by_pass[name]) for name in slowest]
        for name, a, b in rows:
            print(f"{name:36}{round(a, 2):>10}{round(b, 2):>10}")
        for name, figure, limit in verdicts(small, large):
            print(f"{name:36}{figure:10.2f}   {'within' if figure <= limit else 'OVER'} {limit:.1f}")
    return int(any(figure > limit for _, figure, limit in verdicts(small, large)))


if __name__ == "__main__":
    sys.exit(main())
