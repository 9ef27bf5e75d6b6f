"""How the time and memory of a whole compilation grow with the program: `python -m bench.scaling`.

Each shape of program is compiled at two sizes, from HLO text to machine code, with no kernel in the cache. Times are
CPU seconds, with those of the compilers that we start, so other work on the machine matters little.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

from hlo.backends.compile import compile_in_place
from hlo.backends.runtime.activity import compiling
from hlo.backends.triton.toolchain import workers
from hlo.text.parser import parse

T = TypeVar("T")

# The smaller size of each function in `bench.growing`.
SIZES = {"deep": 17, "wide": 100, "shared_weights": 60, "distinct_widths": 12, "unrolled": 60, "concatenations": 420}
MAX_GROWTH = 1.5  # of time and of memory, over that of the size
_LEAST_MEGABYTES = 8  # a smaller rise fits in what the allocator had to spare
_FIRST = "ENTRY main { x = f32[8] parameter(0)  ROOT y = f32[8] tanh(x) }"


class Measurement(NamedTuple):
    instructions: int
    kernels: int
    own_seconds: float
    build_seconds: float  # of gcc, or of Triton and ptxas
    megabytes: float  # by which the peak of the process's memory rose
    phases: str

    @property
    def seconds(self) -> float:
        return self.own_seconds + self.build_seconds


def trace(shape: str, size: int) -> str:
    from bench import growing  # here, so that the processes that measure do without JAX
    from hlo.frontends.jax.tracing import trace_to_hlo

    fn, args = getattr(growing, shape)(size)
    return trace_to_hlo(fn, *args)


def measure(text: str, backend: str) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLO_CACHE_DIR"] = folder
        _compile(_FIRST, backend)  # what is built or imported only once would flatter the growth
        return _compile(text, backend)


def _compile(text: str, backend: str) -> Measurement:
    baseline, own, others = _peak_megabytes(), time.process_time(), _seconds_of_children()
    with compiling() as activity:
        module = parse(text)
        activity.lap("parsing")
        instructions = sum(len(computation.instructions) for computation in module.computations())
        executable = compile_in_place(module, backend)
        executable.build()
    assert executable.program
    workers.stop()  # a child's time counts once it has ended
    seconds = time.process_time() - own, _seconds_of_children() - others
    megabytes = max(_peak_megabytes() - baseline, _LEAST_MEGABYTES)
    return Measurement(instructions, len(executable.program.codes), *seconds, megabytes, str(activity.time))


def _seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """A process inherits its parent's peak of memory, so the parent does no work of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(SIZES)} (default: all)")
    parser.add_argument("--factor", type=int, default=10, choices=range(2, 41), metavar="N", help="times as large")
    parser.add_argument("--runs", type=int, default=1, choices=range(1, 21), metavar="N", help="the least counts")
    parser.add_argument("--backend", default="cpu", choices=("cpu", "triton"), help="neither needs a GPU")
    parser.add_argument("--json", action="store_true", help="print the measurements as JSON")
    options = parser.parse_args()
    if unknown := [shape for shape in options.shapes if shape not in SIZES]:
        parser.error(f"no shape {unknown[0]!r}; the shapes are {', '.join(SIZES)}")
    results, limit, is_over = {}, MAX_GROWTH * options.factor, False
    for shape in options.shapes or SIZES:
        texts = (in_new_process(trace, shape, SIZES[shape] * factor) for factor in (1, options.factor))
        small, large = (
            min((in_new_process(measure, text, options.backend) for _ in range(options.runs)), key=lambda m: m.seconds)
            for text in texts
        )
        results[shape] = [small._asdict(), large._asdict()]
        slower, larger = large.seconds / small.seconds, large.megabytes / small.megabytes
        is_over |= max(slower, larger) > limit
        if not options.json:
            verdict = "within" if max(slower, larger) <= limit else "OVER"
            print(f"{shape}: {slower:.1f} times the time and {larger:.1f} times the memory, {verdict} {limit:.0f}")
            print(*map(_line, (small, large)), f"  the larger, by the clock, {large.phases}", sep="\n", flush=True)
    if options.json:
        print(json.dumps(results, indent=2))
    return int(is_over)


def _line(m: Measurement) -> str:
    times = f"{m.own_seconds:6.1f} s ours {m.build_seconds:6.1f} s building"
    return f"{m.instructions:9} instructions {m.kernels:5} kernels {times} {m.megabytes:6.0f} MB"


if __name__ == "__main__":
    sys.exit(main())
