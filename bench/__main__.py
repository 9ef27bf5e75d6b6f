"""Runs workloads under hlo_jit beside jax.jit, and PyTorch on request. Accuracy is checked first."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import get_args
from unittest import mock

from bench import processes, pytorch, suite, table
from bench.trial import OURS, Plan, Row, job
from hlo.backends.interface import backend_names
from hlo.passes.options import Mode, Numerics


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    sets = ", ".join(f"@{name}" for name in (*suite.SETS, "torch"))
    add("names", nargs="*", default=["suite"], help=f"workloads, or the sets {sets} (default: @suite, the 24)")
    add("--jobs", type=int, default=1, help="workloads to compile at once, which inflates their compile times")
    add("--patience", type=float, default=600, metavar="SECONDS", help="the limit for each workload")
    add("--small", action="store_true", help="sizes that a CPU checks in seconds")
    add("--no-peers", action="store_true", help="time hlo_jit alone")
    add("--no-check", action="store_true", help="skip the check of accuracy")
    add("--quick", action="store_true", help="--no-peers and --no-check")
    modes = ("eager", "default", "reduce-overhead", "max-autotune")
    add("--torch", nargs="*", choices=modes, help="time PyTorch too, in these modes (default: eager and default)")
    add("--profile", action="store_true", help="list the time of each kernel")
    add("--cold", action="store_true", help="compile from an empty cache, then start again from the warm one")
    add("--warm", action="store_true", help="let @real and @cliffs use the disk cache, as the other sets do")
    add("--hlo", type=Path, metavar="FOLDER", help="write the optimised modules here")
    add("--json", type=Path, metavar="FILE", help="write the rows here too")
    add("--backend", choices=backend_names(), default="auto")
    add("--mode", choices=get_args(Mode), default="default")
    add("--numerics", choices=get_args(Numerics), default="default")
    return parser


def _cold_and_warm(names: list[str], plan: Plan, patience: float) -> Iterator[Row]:
    alone = replace(plan, peers=False, check=False, torch_modes=(), profile=False)
    for name in names:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, HLO_CACHE_DIR=folder):
            (row,) = processes.run([job(name, plan)], 1, patience)
            if not row.failure:
                (warm,) = processes.run([job(name, alone)], 1, patience)
                row.failure = warm.failure
                if not warm.failure:
                    row.compile_seconds["warm"] = warm.compile_seconds[OURS]
        yield row


def _run_pytorch(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    names = [name for word in given.names for name in (pytorch.NAMES if word == "@torch" else [word])]
    if not set(pytorch.NAMES).issuperset(names):
        parser.error("the models of @torch have a table of their own, so run them apart from other workloads")
    if given.jobs < 1 or given.cold or given.hlo or "max-autotune" in (given.torch or ()):
        parser.error("@torch needs at least one job, and takes no --cold, --hlo or --torch max-autotune")
    from bench.pytorch import command

    return command.run(names, given)


def main() -> int:
    parser = _parser()
    given = parser.parse_args()
    if {"@torch", *pytorch.NAMES}.intersection(given.names):
        return _run_pytorch(parser, given)
    try:
        names = suite.resolve(given.names)
    except ValueError as error:
        parser.error(str(error))
    if given.jobs < 1 or (given.cold and given.jobs > 1):
        parser.error("--jobs must be at least 1, and exactly 1 with --cold")
    if given.small and given.torch is not None:
        parser.error("the PyTorch twins exist at full size only")
    plan = Plan(
        options={"backend": given.backend, "mode": given.mode, "numerics": given.numerics},
        small=given.small,
        peers=not (given.no_peers or given.quick),
        check=not (given.no_check or given.quick),
        torch_modes=() if given.torch is None else tuple(given.torch or ("eager", "default")),
        profile=given.profile,
        overlap=given.jobs > 1,
        warm=given.warm or given.cold,
        hlo_folder=given.hlo,
    )
    print(table.header(), flush=True)
    rows = []
    jobs = [job(name, plan) for name in names]
    run = _cold_and_warm(names, plan, given.patience) if given.cold else processes.run(jobs, given.jobs, given.patience)
    for row in run:
        rows.append(row)
        print(table.render(row), flush=True)
        if given.json:
            given.json.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n", encoding="utf-8")
    print(table.summary(rows))
    return int(any(row.failure or row.accurate is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
