"""Shows whether a change to the compiler changes the kernels of the bench's programs. It needs no GPU.

python -m bench.kernels record before.json @all    # on the old commit
python -m bench.kernels record after.json @all
python -m bench.kernels compare before.json after.json
"""

import argparse
import dataclasses
import difflib
import json
import re
import sys
from pathlib import Path
from typing import Any

import hlo
from bench import suite
from hlo.backends.compile import compile_module

Record = dict[str, list[str]]  # for each program and back end, its distinct kernels in order of first use

_VARIABLE = re.compile(r"^\s*(\w+) = ", re.MULTILINE)


def without_names(code: Any) -> str:
    """A kernel's source and launch settings, with its name and those of its variables replaced by numbers."""
    fields = {field.name: getattr(code, field.name) for field in dataclasses.fields(code)}
    name, source = fields.pop("name"), fields.pop("source", "")
    numbers = {old: f"n{number}" for number, old in enumerate(dict.fromkeys([name, *_VARIABLE.findall(source)]))}
    return re.sub(r"\w+", lambda word: numbers.get(word[0], word[0]), source) + f"{list(fields.values())}\n"


def record(names: list[str], backends: list[str]) -> Record:
    kernels: Record = {}
    for name in names:
        workload = suite.abstract(name)
        modules = hlo.hlo_jit(workload.fn).lower(*workload.args).as_text().split("// -----")
        for backend in backends:
            programs = (compile_module(hlo.parse(text), backend).program for text in modules)
            kernels[f"{name} on {backend}"] = [without_names(code) for one in programs if one for code in one.codes]
        print(name, file=sys.stderr)
    return kernels


def differences(before: Record, after: Record) -> dict[str, str]:
    """A diff for each program that both records have, and whose kernels are not the same."""
    return {
        name: "".join(difflib.unified_diff(_lines(before[name]), _lines(after[name]), n=1))
        for name in before
        if name in after and before[name] != after[name]
    }


def _lines(kernels: list[str]) -> list[str]:
    return "".join(kernels).splitlines(keepends=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("file", type=Path)
    recording.add_argument("workloads", nargs="+")
    recording.add_argument("--backends", default="triton-interpreter,cpu", help="separated by commas")
    comparing.add_argument("files", type=Path, nargs=2)
    comparing.add_argument("--diff", action="store_true", help="show the lines that differ")
    flags = parser.parse_args()
    if flags.command == "record":
        flags.file.write_text(json.dumps(record(suite.resolve(flags.workloads), flags.backends.split(","))))
        return 0
    before, after = (json.loads(file.read_text()) for file in flags.files)
    changed = differences(before, after)
    for name, diff in changed.items():
        print(f"{name}: {len(before[name])} kernels before, {len(after[name])} after", diff * flags.diff, sep="\n")
    print(f"{len(changed)} of {len(before.keys() & after.keys())} differ")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
