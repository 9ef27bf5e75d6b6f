"""A module as a graph of the steps that it runs, with tuples and bitcasts seen through."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hlo.frontends.report.units import shape_text, source_text
from hlo.ir import Computation, Instruction, Module, post_order
from hlo.ops import OPS
from hlo.text.printer import unique_names

_RENAMES = ("tuple", "get-tuple-element", "bitcast", "opt-barrier")
_RUNS_COMPUTATIONS = ("while", "conditional", "call")
_PLUMBING = ("parameter", "constant", "broadcast", *_RENAMES)
_LABEL_OPS = 6


def computations_that_run(module: Module) -> list[Computation]:
    """The entry, and then the bodies of its loops, branches and calls; not those of fusions and reductions."""
    return post_order([module.entry], lambda computation: reversed(list(_bodies(computation))))[::-1]


def _bodies(computation: Computation) -> Iterator[Computation]:
    for instruction in computation.instructions:
        yield from bodies_of(instruction)


def bodies_of(instruction: Instruction) -> list[Computation]:
    """The computations that a loop, a conditional or a call runs. A loop's condition comes first."""
    if instruction.opcode == "while":
        return [instruction.attributes["condition"], instruction.attributes["body"]]
    return instruction.callees() if instruction.opcode in _RUNS_COMPUTATIONS else []


def takes_time(instruction: Instruction) -> bool:
    return instruction.opcode not in ("parameter", "constant", *_RENAMES)


class Node(NamedTuple):
    instruction: Instruction
    inputs: tuple[Instruction, ...]


def nodes_of(computation: Computation) -> list[Node]:
    makers: dict[Instruction, tuple[Instruction, ...]] = {}
    nodes = []
    for instruction in computation.post_order():
        operands = instruction.operands
        if instruction.opcode == "get-tuple-element" and operands[0].opcode == "tuple":
            operands = (operands[0].operands[instruction.attributes["index"]],)
        inputs = tuple(dict.fromkeys(maker for operand in operands for maker in makers[operand]))
        if instruction.opcode in _RENAMES and instruction is not computation.root:
            makers[instruction] = inputs
        else:
            makers[instruction] = (instruction,)
            nodes.append(Node(instruction, inputs))
    return nodes


def summary(instruction: Instruction) -> str:
    """The opcode, or for a fusion the ops in it."""
    if instruction.opcode != "fusion":
        return instruction.opcode
    counts = Counter(opcode for opcode in _opcodes(instruction) if opcode not in _PLUMBING)
    words = [opcode if count == 1 else f"{count} {opcode}" for opcode, count in sorted(counts.items(), key=_interest)]
    return ", ".join(words[:_LABEL_OPS] + ["..."] * (len(words) > _LABEL_OPS)) or "copy"


def _opcodes(fusion: Instruction) -> Iterator[str]:
    for member in fusion.attributes["calls"].instructions:
        yield from _opcodes(member) if member.opcode == "fusion" else [member.opcode]


def _interest(item: tuple[str, int]) -> tuple[bool, bool, int]:
    """Products and reductions first, then arithmetic from the dearest, and views last."""
    op = OPS[item[0]]
    return not op.flops, op.elementwise, -op.flops


def to_dot(module: Module) -> str:
    """Graphviz's language. Each fusion is one node, and each computation that runs is a cluster."""
    computations = computations_that_run(module)
    graphs = {computation: nodes_of(computation) for computation in computations}
    instructions = (node.instruction for nodes in graphs.values() for node in nodes)
    numbers = {instruction: number for number, instruction in enumerate(instructions)}
    lines = [f"digraph {_quote(module.name)} {{", '  node [shape=box, style="rounded,filled", fontname=Helvetica];']
    edges = []
    for cluster, (computation, nodes) in enumerate(graphs.items()):
        names = unique_names(computation.post_order())
        lines += [f"  subgraph cluster_{cluster} {{", f"    label={_quote(computation.name)};"]
        for instruction, inputs in nodes:
            number, colour = numbers[instruction], "lightblue" if instruction.opcode == "fusion" else "white"
            lines.append(f"    n{number} [label={_label(instruction, names[instruction])}, fillcolor={colour}];")
            edges += [f"  n{numbers[maker]} -> n{number};" for maker in inputs]
            if instruction.opcode in _RUNS_COMPUTATIONS:
                edges += [f"  n{numbers[callee.root]} -> n{number} [style=dashed];" for callee in instruction.callees()]
        lines.append("  }")
    return "\n".join([*lines, *edges, "}"]) + "\n"


def _label(instruction: Instruction, name: str) -> str:
    source = instruction.metadata.source
    place = [source_text(source)] if source else []
    return _quote(f"%{name}", summary(instruction), shape_text(instruction.shape), *place)


def _quote(*lines: str) -> str:
    """Graphviz gives a meaning to backslashes and to HTML's entities, even inside quotes."""
    printable = ("".join(filter(str.isprintable, line)) for line in lines)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in printable)
    return '"' + "\\n".join(escaped) + '"'
