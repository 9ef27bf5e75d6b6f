"""Cuts long concatenations down to size. In a kernel, each element of one tests every operand."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from hlo import marks
from hlo.builder import Builder
from hlo.dtypes import S32, S64
from hlo.ir import Instruction, Module, post_order
from hlo.passes.fusion.outline import scheduled_computations
from hlo.passes.options import Options

MOST_BRANCHES = 32  # operands of the concatenations in one kernel
_FAN_IN = 17  # over half of those, so that fusion does not put the tree together again
_LAUNCHES_TO_COPY = 1 / 4  # a part that is copied in this time may be copied once more, to share a kernel
_SMALLEST_RUN = 1 << 16  # bytes
_LARGE_TEMPORARY = 16 << 20  # bytes, which take several launches' time to read


def branches(ops: Iterable[Instruction]) -> int:
    return sum(len(op.operands) for op in ops if op.opcode == "concatenate")


def holds_too_much(members: Collection[Instruction], temporaries: Iterable[Instruction]) -> bool:
    """Whether a kernel concatenates the reductions of large arrays that could be in memory one at a time."""
    large = {value for value in temporaries if value.shape.nbytes >= _LARGE_TEMPORARY}
    if len(large) < 2:
        return False

    def sources(ops: Iterable[Instruction]) -> list[Instruction]:
        return post_order(ops, lambda op: op.operands if op in members else ())

    def reduced(part: Instruction) -> set[Instruction]:
        return large.intersection(sources(op for op in sources([part]) if op.opcode == "reduce" and op in members))

    for op in (op for op in members if op.opcode == "concatenate"):
        needs = [reduced(part) for part in op.operands]
        if max(map(len, needs)) < len(set().union(*needs)):
            return True
    return False


def split_concatenations(module: Module, options: Options) -> bool:
    """Ensures that no concatenation outside a loop kernel has more than `MOST_BRANCHES` operands.

    Runs of small operands are joined in a tree. If many parts remain, they are large, and each is written in place.
    """
    target, changed = options.target, False
    run_bytes = max(_LAUNCHES_TO_COPY * target.launch_seconds * target.bytes_per_second, _SMALLEST_RUN)
    for computation in scheduled_computations(module):
        for op in [op for op in computation.instructions if branches([op]) > MOST_BRANCHES]:
            build, parts = Builder(computation, op.metadata), list(op.operands)
            while len(parts) > MOST_BRANCHES and len(runs := list(_runs(parts, run_bytes))) < len(parts):
                parts = [_joined(build, op, run) for run in runs]
            whole = _joined(build, op, parts) if len(parts) <= MOST_BRANCHES else _written_in_place(build, op, parts)
            computation.replace(op, whole)
            changed = True
    return changed


def _runs(parts: Sequence[Instruction], most_bytes: float) -> Iterator[list[Instruction]]:
    run: list[Instruction] = []
    for part in parts:
        if len(run) == _FAN_IN or (run and sum(x.shape.nbytes for x in (*run, part)) > most_bytes):
            yield run
            run = []
        run.append(part)
    yield run


def _joined(build: Builder, op: Instruction, parts: Sequence[Instruction]) -> Instruction:
    return build.op("concatenate", *parts, dimensions=op.attributes["dimensions"]) if len(parts) > 1 else parts[0]


def _written_in_place(build: Builder, op: Instruction, parts: Sequence[Instruction]) -> Instruction:
    (dim,) = op.attributes["dimensions"]
    whole, start, dtype = build.splat_like(op, 0), 0, S32 if op.dims[dim] < 2**31 else S64
    marks.UNREAD.set(whole)
    zero = build.constant(0, dtype)
    for part in parts:
        starts = [build.constant(start, dtype) if each == dim else zero for each in range(op.shape.rank)]
        whole = build.op("dynamic-update-slice", whole, part, *starts)
        start += part.dims[dim]
    return whole
