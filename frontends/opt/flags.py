"""The command line of `hlo-opt`. Flags that XLA's tool also has are spelled as it spells them."""

import argparse
import math
from collections.abc import Sequence
from typing import get_args

from hlo.backends.interface import backend_names
from hlo.backends.triton.targets import GpuTarget, target_named
from hlo.errors import ArgumentError
from hlo.frontends.opt.stages import STAGES
from hlo.passes.options import Mode, Numerics

_PLATFORM_SPELLINGS = {"cuda": "gpu", "host": "cpu"}


def parse_flags(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    flags = parser.parse_args(arguments)
    flags.executes = bool(flags.run or flags.compare or flags.bisect or flags.reduce)
    if flags.file is None and not (flags.list_passes or flags.list_stages):
        parser.error("give a FILE of HLO text, or - for standard input")
    if flags.executes and flags.stage:
        parser.error(
            "--stage shows a stage of compilation, so it cannot go with --run, --compare, --bisect or --reduce"
        )
    for name in ("inputs", "backend", "tolerance"):
        if getattr(flags, name) is not None and not flags.executes:
            parser.error(f"--{name} needs one of --run, --compare, --bisect and --reduce")
    if flags.target and (flags.platform == "cpu" or flags.stage == "c"):
        parser.error("--target names a GPU, so it cannot go with --platform=cpu or --stage=c")
    if flags.target and flags.executes and flags.backend != "triton-interpreter":
        parser.error("--target compiles for a GPU that may not be here, so running needs --backend=triton-interpreter")
    if flags.split_input_file and (flags.stage == "html" or str(flags.output).endswith(".npz")):
        parser.error("--split-input-file gives several outputs, which one HTML or .npz file cannot hold")
    return flags


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hlo-opt",
        description="Optimise, inspect, run and check a module of HLO text. By default, print it fully optimised.",
        epilog="The exit status is 0 on success, 1 for bad input or a mismatch, and 2 for a wrong command line.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="HLO or StableHLO text, an HLO proto or MLIR bytecode; - for stdin")
    add("-o", "--o", dest="output", metavar="FILE", help="write here, and only on success; .npz keeps --run's results")
    add("--split-input-file", action="store_true", help="take each part between '// -----' lines as its own module")

    add = parser.add_argument_group("compiling").add_argument
    add("--passes", type=_names, metavar="A,B", help="run only these passes, in this order")
    add("--list-passes", action="store_true", help="list the passes")
    add("--stage", choices=STAGES, metavar="STAGE", help=f"what to print: {', '.join(STAGES)} (default: hlo)")
    add("--list-stages", action="store_true", help="list the stages")
    add("--platform", type=_platform, choices=("gpu", "cpu"), help="what to compile for (default: gpu, even with none)")
    add("--target", type=_target, metavar="sm_XX", help="the GPU to compile for (default: this machine's, or sm_90)")
    add("--numerics", choices=get_args(Numerics), default="default", help="strict rounds after every op")
    add("--mode", choices=get_args(Mode), default="default", help="how much to tune matrix kernels")
    add("--no-metadata", action="store_true", help="leave source locations out of printed HLO")
    add("--print-after-all", action="store_true", help="print the module after each pass, on standard error")
    add("--time-passes", action="store_true", help="print the time that each pass takes, on standard error")

    add = parser.add_argument_group("running").add_argument
    add("--run", action="store_true", help="run the module and print its results")
    add("--backend", choices=backend_names(), help="what runs it (default: the platform's, or else auto)")
    add("--inputs", action="extend", nargs="+", metavar="FILE", help=".npy or .npz files, in the parameters' order")
    add("--seed", type=_seed, default=0, help="for the random inputs that are used without --inputs (default: 0)")
    add("--compare", choices=("interpreter", "xla"), help="check the results against the unoptimised module's there")
    add("--tolerance", type=_tolerance, help="the relative error allowed (default: by the narrowest float type)")
    search = parser.add_argument_group("finding a fault in the compiler").add_mutually_exclusive_group()
    search.add_argument("--bisect", action="store_true", help="name the pass and the rewrite that change a result")
    search.add_argument("--reduce", action="store_true", help="shrink a module that gives a wrong result or an error")
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _platform(text: str) -> str:
    return _PLATFORM_SPELLINGS.get(text.lower(), text.lower())


def _target(text: str) -> GpuTarget:
    try:
        return target_named(text)
    except ArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number that is not negative, not {text!r}")
    return value
