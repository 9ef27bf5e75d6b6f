"""The kinds of fusion, with one row for all that depends on the kind.

A `kLoop`, `kInput` or `kOutput` fusion is plain. A `kCustom` one names its row in the mark `fusion_kind`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hlo import marks
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.kernel.analysis.naming import name_after_ops
from hlo.kernel.analysis.sharing import overwritable_operands
from hlo.kernel.ir import Kernel
from hlo.kernel.loops.ir import LoopKernel
from hlo.kernel.loops.state import loop_in, updated_operands
from hlo.kernel.lower.updates import update_of
from hlo.passes.context import Context
from hlo.passes.loops.fusion import LOOP_KIND, loop_kernel
from hlo.passes.options import Options


class Member(NamedTuple):
    """One of the kernels of a pack, with the numbers that its operands and results have in the whole."""

    kernel: Kernel
    operands: list[int]
    results: list[int]


class Pack(NamedTuple):
    """Independent kernels that share a launch."""

    members: list[Member]
    has_products: bool


Lowered = Kernel | LoopKernel | Pack  # all that a back end is given to generate code for
Pairs = frozenset[tuple[int, int]]  # of an operand's number and a result's


@dataclass(frozen=True)
class FusionKind:
    name: str
    lower: Callable[[Instruction, Options], Lowered]
    in_place_pairs: Callable[[Instruction], dict[int, int]]  # for each result that is an update, the operand updated
    shareable_pairs: Callable[[Instruction, Context], Pairs]  # where a result may overwrite an operand as it runs
    kernel_name: Callable[[Instruction], str]


KINDS: dict[str, FusionKind] = {}


def register(kind: FusionKind) -> FusionKind:
    KINDS[kind.name] = kind
    return kind


def kind_of(fusion: Instruction) -> FusionKind:
    if fusion.attributes["kind"] != "kCustom":
        return PLAIN
    name = marks.FUSION_KIND.of(fusion) or _unmarked_kind(fusion).name
    if name not in KINDS:
        raise UnsupportedError(f"{fusion.describe()} is of the kind {name!r}; the kinds are {', '.join(KINDS)}")
    return KINDS[name]


def _unmarked_kind(fusion: Instruction) -> FusionKind:
    """For text from XLA, or from a release that did not record kinds."""
    opcodes = {op.opcode for op in fusion.attributes["calls"].instructions}
    return PACK if "fusion" in opcodes else LOOP if "while" in opcodes else PLAIN


def lowered(fusion: Instruction, options: Options) -> Lowered:
    return kind_of(fusion).lower(fusion, options)


def in_place_pairs(fusion: Instruction) -> dict[int, int]:
    return kind_of(fusion).in_place_pairs(fusion)


def shareable_pairs(fusion: Instruction, context: Context) -> Pairs:
    return context.once("sharing", fusion, lambda: kind_of(fusion).shareable_pairs(fusion, context))


def kernel_name(fusion: Instruction) -> str:
    return kind_of(fusion).kernel_name(fusion)


def _plain_in_place(fusion: Instruction) -> dict[int, int]:
    updates = enumerate(map(update_of, fusion.attributes["calls"].results))
    return {number: update[0].operands[update[1]].attributes["number"] for number, update in updates if update}


def _plain_shareable(fusion: Instruction, context: Context) -> Pairs:
    updates = ((operand, result) for result, operand in _plain_in_place(fusion).items())
    return frozenset((*overwritable_operands(context.kernel(fusion)), *updates))


def parts(pack: Instruction) -> Iterator[tuple[Instruction, list[int], list[int]]]:
    """The fusions in a pack, each with the numbers that its operands and results have in the whole."""
    results: dict[Instruction, dict[int, int]] = {}
    for number, result in enumerate(pack.attributes["calls"].root.operands):
        is_element = result.opcode == "get-tuple-element"
        results.setdefault(result.operands[0] if is_element else result, {})[result.attributes.get("index", 0)] = number
    for part, numbers in results.items():
        yield part, [operand.attributes["number"] for operand in part.operands], [numbers[n] for n in sorted(numbers)]


def _lower_pack(pack: Instruction, options: Options) -> Pack:
    found = list(parts(pack))
    members = [Member(options.context.kernel(part, strict=options.strict), *numbers) for part, *numbers in found]
    return Pack(members, any(op.opcode == "dot" for op in found[0][0].attributes["calls"].instructions))


def _pack_in_place(pack: Instruction) -> dict[int, int]:
    return {
        results[result]: operands[operand]
        for part, operands, results in parts(pack)
        for result, operand in in_place_pairs(part).items()
    }


def _pack_shareable(pack: Instruction, context: Context) -> Pairs:
    """The parts run in no order, so an operand may be overwritten only by the one part that reads it."""
    return frozenset(
        (operands[operand], results[result])
        for part, operands, results in parts(pack)
        for operand, result in shareable_pairs(part, context)
        if len(part.operands[operand].users) == 1 and operands.count(operands[operand]) == 1
    )


PLAIN = register(
    FusionKind(
        "plain",
        lower=lambda fusion, options: options.context.kernel(fusion, strict=options.strict),
        in_place_pairs=_plain_in_place,
        shareable_pairs=_plain_shareable,
        kernel_name=name_after_ops,
    )
)
LOOP = register(
    FusionKind(
        LOOP_KIND,
        lower=loop_kernel,
        in_place_pairs=lambda fusion: updated_operands(fusion, loop_in(fusion)),
        shareable_pairs=lambda fusion, context: frozenset(),
        kernel_name=name_after_ops,
    )
)
PACK = register(
    FusionKind(
        "pack",
        lower=_lower_pack,
        in_place_pairs=_pack_in_place,
        shareable_pairs=_pack_shareable,
        kernel_name=lambda pack: f"packed_{kernel_name(next(parts(pack))[0])}",
    )
)
