"""What the fusion passes had to say against merging kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hlo.backends.runtime.executable import Executable
from hlo.frontends.report.graph import computations_that_run, nodes_of, takes_time
from hlo.frontends.report.origins import source_of, sources_of, value_name
from hlo.frontends.report.units import shape_text
from hlo.frontends.report.work import kind_of
from hlo.ir import Frame, Instruction
from hlo.marks import NOT_LOOP_KERNEL
from hlo.passes.fusion.kinds import in_place_pairs
from hlo.passes.fusion.reasons import LARGE_BYTES, OVER_BUDGET, why_not_attention, why_not_fused


@dataclass(frozen=True)
class Note:
    subject: str
    bytes: int  # that go through memory
    source: Frame | None
    reason: str
    readers: tuple[Frame, ...] = ()  # the line of each kernel that reads it back


def notes_on(executable: Executable) -> list[Note]:
    """Missed attention first, then the largest values, and then the loops that are not one kernel."""
    module = executable.module
    readers: dict[Instruction, list[Instruction]] = {}
    for node in (node for computation in computations_that_run(module) for node in nodes_of(computation)):
        for maker in node.inputs if takes_time(node.instruction) else ():
            readers.setdefault(maker, []).append(node.instruction)

    missed, stored = list[Note](), list[Note]()
    fusions = (i for computation in module.computations() for i in computation.instructions if i.opcode == "fusion")
    for fusion in fusions:
        size, source = fusion.shape.nbytes, source_of(fusion)
        if reason := why_not_attention(fusion):
            missed.append(Note("attention", size, source, reason))
        if size < LARGE_BYTES and why_not_fused(fusion) == OVER_BUDGET:
            stored.append(Note("small values", 0, None, OVER_BUDGET))  # equal notes are shown once, with their count
        elif reason := why_not_fused(fusion) or _why_not_tried(fusion, readers.get(fusion, [])):
            stored += _on_each_result(fusion, reason, readers.get(fusion, []))
    loops = (op for body in computations_that_run(module) for op in body.instructions if op.opcode == "while")
    stepped = [Note("loop", op.shape.nbytes, source_of(op), why) for op in loops if (why := NOT_LOOP_KERNEL.of(op))]
    # Several kernels may each hold a copy of one softmax's maximum.
    once = {(note.source and note.source[:2], note.reason): note for note in sorted(missed, key=lambda n: n.bytes)}
    return [*once.values(), *sorted(stored, key=lambda note: -note.bytes), *stepped]


def _on_each_result(fusion: Instruction, reason: str, readers: Sequence[Instruction]) -> Iterator[Note]:
    """A reason is given for a whole fusion. It is put to those of its results that are large."""
    lines = (next(iter(sources_of(op)), None) if op.opcode == "fusion" else op.metadata.source for op in readers)
    read_at = tuple(dict.fromkeys(filter(None, lines)))
    leaves = [leaf for _, leaf in fusion.shape.leaves()]
    least = min(LARGE_BYTES, max(leaf.nbytes for leaf in leaves))
    for number, leaf in enumerate(leaves):
        if leaf.nbytes >= least:
            subject = f"{shape_text(leaf)} {value_name(fusion, number)}"
            yield Note(subject, leaf.nbytes, source_of(fusion, number), reason, read_at)


def _why_not_tried(fusion: Instruction, readers: Sequence[Instruction]) -> str | None:
    """For a large intermediate that fusion never weighed, and so left no reason for."""
    if not readers or fusion.shape.nbytes < LARGE_BYTES or kind_of(fusion) == "packed":
        return None
    if any(reader.opcode != "fusion" for reader in readers):
        return "it is passed to a loop or a branch"
    if in_place_pairs(fusion):
        return "it is updated in place, so it must be in memory"
    kinds = {kind_of(kernel) for kernel in (fusion, *readers)}
    apart = next((kind for kind in ("attention", "loop", "sort") if kind in kinds), None)
    if apart:
        return f"it goes into or comes out of the {apart} kernel, which is built apart"
    return "no merge with its readers was tried"
