"""What `hlo-opt` does with its flags: read, compile or run, and write."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from hlo import limits
from hlo.backends.diagnostics import saving_reproducer
from hlo.errors import ArgumentError, HloError, LimitError, ParseError
from hlo.files import write_atomically
from hlo.frontends.opt import running
from hlo.frontends.opt.flags import parse_flags
from hlo.frontends.opt.job import Job
from hlo.frontends.opt.stages import STAGES
from hlo.frontends.opt.trial import INTERRUPTED
from hlo.passes.pipeline import PASSES
from hlo.text import foreign
from hlo.text.parser import SEPARATOR_LINE, parse

_SEPARATOR = "// -----"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    flags = parse_flags(arguments)
    try:
        _write(_output(flags), flags.output)
    except HloError as error:
        print(f"hlo-opt: error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("hlo-opt: error: the machine ran out of memory", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _output(flags: argparse.Namespace) -> bytes:
    if flags.list_passes:
        return _listing(PASSES)
    if flags.list_stages:
        return _listing(STAGES)
    filename = "<stdin>" if flags.file == "-" else flags.file
    text = _read(flags.file, filename)
    outputs = []
    for first_line, part in _parts(text) if flags.split_input_file else [(1, text)]:
        job = Job(parse(part, filename, first_line=first_line), flags)
        output = _carry_out(job)
        outputs.append(output.encode(errors="replace") if isinstance(output, str) else output)
        if flags.time_passes:
            print(job.timings(), file=sys.stderr)
    return f"\n{_SEPARATOR}\n\n".encode().join(outputs)


def _carry_out(job: Job) -> str | bytes:
    flags = job.flags
    backend = job.runs_on() if flags.executes else job.backend()
    with saving_reproducer(lambda: job.module, backend, job.options(), *job.passes_flag()):
        return running.execute(job) if flags.executes else STAGES[flags.stage or "hlo"](job)


def _listing(functions: Mapping[str, object]) -> bytes:
    """Each name, with the first sentence of its docstring."""
    width = max(map(len, functions), default=0)
    summaries = {
        name: " ".join((function.__doc__ or "").split()).split(". ")[0] for name, function in functions.items()
    }
    return "".join(f"{name:{width}}  {summary.rstrip('.')}\n" for name, summary in summaries.items()).encode()


def _read(path: str, filename: str) -> str:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            is_too_long = path != "-" and Path(path).stat().st_size > limits.FILE_BYTES
            data = b"" if is_too_long else file.read(limits.FILE_BYTES + 1)
        if is_too_long or len(data) > limits.FILE_BYTES:
            raise LimitError(f"{filename} is past the limit of {limits.FILE_BYTES:,} bytes")
        if form := foreign.binary_format(data):
            return foreign.to_hlo_text(data, form, filename)
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read {filename}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        column = error.start - error.object.rfind(b"\n", 0, error.start)
        raise ParseError(f"{filename}:{line}:{column}: expected HLO text in UTF-8; save the file as UTF-8") from None


def _parts(text: str) -> Iterator[tuple[int, str]]:
    """Each module of a split file, with the line on which it starts."""
    line = 1
    for part in SEPARATOR_LINE.split(text):
        yield line, part
        line += part.count("\n")


def _write(data: bytes, path: str | None) -> None:
    if path is not None and path != "-":
        write_atomically(path, data)
        return
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot write standard output: {error.strerror}") from None
