"""Where the ops of a fusion came from: the user's lines, and the named scopes around them."""

import linecache
import os
import re
from collections import Counter
from collections.abc import Iterable

from hlo.frontends.report.work import flops_of, members
from hlo.ir import Frame, Instruction

_CONTEXT_LINES = 2
_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap)\(([^()]*)\)")
# What JAX itself puts on the stack of names. The last is an einsum's subscripts.
_NOT_A_SCOPE = re.compile(
    r"|\w+\(.*\)|while|body|body_pred|cond|branch_\d+_fun|closed_call|hlo_call|shard_map|checkpoint"
    r"|rematted_computation|custom_[jv][vj]p_call|.*->.*"
)


def sources_of(fusion: Instruction) -> tuple[Frame, ...]:
    """The user's lines, those that do the most arithmetic first."""
    weights: Counter[Frame] = Counter()
    lines: dict[tuple[str, int], Frame] = {}  # with a lambda, one line is in two functions
    for instruction, repeats in [*members(fusion), (fusion, 0)]:
        if source := instruction.metadata.source:
            line = lines.setdefault((source.file, source.line), source._replace(column=0))
            weights[line] += repeats * flops_of(instruction)
    return tuple(frame for frame, _ in weights.most_common())


def scopes_of(fusion: Instruction, function: str) -> tuple[str, ...]:
    """The named scopes, those that do the most arithmetic first."""
    weights: Counter[str] = Counter()
    for instruction, repeats in members(fusion):
        weights[instruction.metadata.op_name] += repeats * flops_of(instruction)
    scopes = (_scope(op_name, function) for op_name, _ in weights.most_common())
    return tuple(filter(None, dict.fromkeys(scopes)))


def _scope(op_name: str, function: str) -> str:
    """Such as `encoder/mlp`, from `loss/jvp(encoder)/while/body/mlp/dot_general`."""
    is_backward, count = "transpose(" in op_name, 1
    while count:
        op_name, count = _TRANSFORM.subn(r"\1", op_name)
    names = op_name.split("/")[:-1]
    if names and re.sub(r"\W", "", names[0]).strip("_") == re.sub(r"\W", "", function).strip("_"):
        del names[0]
    scope = "/".join(name for name in names if not _NOT_A_SCOPE.fullmatch(name))
    return f"{scope} (backward)" if scope and is_backward else scope


def maker_of(instruction: Instruction, result: int = 0) -> Instruction:
    """The op that gives one of an instruction's results. For a fusion it is one inside."""
    if instruction.opcode != "fusion":
        return instruction
    root = instruction.attributes["calls"].root
    maker, number = (root.operands[result], 0) if root.opcode == "tuple" else (root, result)
    if maker.opcode == "get-tuple-element":
        maker, number = maker.operands[0], maker.attributes["index"]
    return maker_of(maker, number)


def source_of(instruction: Instruction, result: int = 0) -> Frame | None:
    """The line that gives one of an instruction's results."""
    source = maker_of(instruction, result).metadata.source
    return source or (next(iter(sources_of(instruction)), None) if instruction.opcode == "fusion" else None)


def value_name(instruction: Instruction, result: int = 0) -> str:
    """What the user calls an argument, and for any other value the op that makes it."""
    maker = maker_of(instruction, result)
    while maker.opcode in ("bitcast", "reshape") and maker.operands[0].opcode != "parameter":
        maker = maker.operands[0]
    if instruction.opcode == "parameter":
        return instruction.metadata.op_name or f"argument {instruction.attributes['number']}"
    if maker.opcode in ("constant", "while"):
        return "constant" if maker.opcode == "constant" else "state of a loop"
    op = maker.metadata.op_name.rpartition("/")[2] if maker.opcode == "custom-call" else ""
    return f"result of {op or maker.opcode}"


def read_sources(frames: Iterable[Frame]) -> dict[str, dict[int, str]]:
    """The lines around each frame as they are now. A module can name any file, so only Python's are read."""
    files: dict[str, dict[int, str]] = {}
    for file, line, *_ in frames:
        if file not in files:
            linecache.checkcache(file)  # it may have been edited and reloaded
        known = files.setdefault(file, {})
        if file in linecache.cache or (file.endswith(".py") and os.path.isfile(file)):  # or a notebook's cell
            for number in range(line - _CONTEXT_LINES, line + _CONTEXT_LINES + 1):
                if text := linecache.getline(file, number):
                    known[number] = text.rstrip()
    return files
