"""Runs many generated modules on a back end, and leaves each kind of failure in a small .hlo file.

    python -m tests.properties.fuzz --backend=triton --size=large --seeds=0:2000 --processes=8

One seed in eight uses strict numerics. A module that kills its process, as a bad address does, is a failure.
"""

import argparse
import contextlib
import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from random import Random

from hlo.backends.runtime.executable import Signature
from hlo.errors import HloError
from hlo.frontends.opt.reduction import reduce
from hlo.frontends.opt.trial import Failure
from hlo.frontends.random_inputs import random_inputs
from tests.properties import checks
from tests.properties.generator import STEP_NAMES, Case, generate, scope

SIZES = {"small": scope.SMALL, "medium": scope.MEDIUM, "large": scope.LARGE}


def _name(seed: int, options: argparse.Namespace) -> str:
    return "-".join(filter(None, (options.size, options.focus, str(seed))))


def make_case(seed: int, size: scope.Size, focus: str | None) -> Case:
    if focus != "jax":
        return generate(Random(seed), size, focus)
    from tests.properties.functions import generate_function  # JAX is slow to import

    return generate_function(Random(seed), [n for n in size.extents if n * n <= size.elements]).as_case()


def check(seed: int, options: argparse.Namespace) -> Failure | None:
    case = make_case(seed, SIZES[options.size], options.focus)
    numerics = "strict" if seed % 8 == 7 else "default"
    flags = [f"--backend={options.backend}", f"--numerics={numerics}", f"--mode={options.mode}"]
    path = options.output / f"{_name(seed, options)}.hlo"
    trial = checks.BoundedTrial.of(case, flags)
    try:
        failure = trial.failure()
    except HloError as refusal:
        failure = Failure("refused", str(refusal))
    if failure is None:
        return None
    checks.save(case.module, case.arguments, flags, path)
    if options.reduce and failure.kind != "refused":
        module, failure, arguments = reduce(trial)
        arguments = random_inputs(Signature.of(module).parameters, 0) if arguments is None else arguments
        checks.save(module, arguments, flags, path)
    return failure


def _serve(connection: Connection, options: argparse.Namespace) -> None:
    with contextlib.suppress(EOFError):
        while True:
            connection.send(check(connection.recv(), options))


def outcomes(seeds: Iterator[int], options: argparse.Namespace) -> Iterator[tuple[int, Failure | None]]:
    context = multiprocessing.get_context("spawn")
    busy: dict[Connection, int] = {}

    def assign(connection: Connection | None) -> None:
        if (seed := next(seeds, None)) is None:
            return
        if connection is None:
            connection, theirs = context.Pipe()
            context.Process(target=_serve, args=(theirs, options)).start()
            theirs.close()
        connection.send(seed)
        busy[connection] = seed

    for _ in range(options.processes):
        assign(None)
    deadline = time.monotonic() + options.seconds
    while busy and time.monotonic() < deadline:
        ready = wait(list(busy), timeout=1)
        for connection in [connection for connection in busy if connection in ready]:
            seed = busy.pop(connection)
            try:
                failure = connection.recv()
            except EOFError:
                failure = Failure("crash", "the process died")
            yield seed, failure
            # After a fault on the device, nothing more can run in that process.
            assign(None if failure and (failure.kind == "crash" or "CUDA" in failure.message) else connection)
    print(f"unfinished seeds: {sorted(busy.values())}" if busy else "all seeds finished")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--mode", default="fast-compile")
    parser.add_argument("--size", choices=SIZES, default="medium")
    parser.add_argument(
        "--focus",
        choices=[*STEP_NAMES, "jax"],
        metavar="STEP",
        help="one that every module has; or jax, to trace functions",
    )
    parser.add_argument("--seeds", default="0:100", help="FIRST:END")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3600, help="stop after this long")
    parser.add_argument("--reduce", action="store_true", help="shrink each failing module")
    parser.add_argument("--output", type=Path, default=checks.FAILURES)
    options = parser.parse_args()
    tally: Counter[str] = Counter()
    try:
        for seed, failure in outcomes(iter(range(*map(int, options.seeds.split(":")))), options):
            tally[failure.kind if failure else "agree"] += 1
            if failure:
                print(f"{_name(seed, options)}: {failure.kind}: {failure.message[:300]}", flush=True)
    finally:
        for worker in multiprocessing.active_children():
            worker.terminate()
    print(dict(tally))
    return int(set(tally) != {"agree"})


if __name__ == "__main__":
    sys.exit(main())
