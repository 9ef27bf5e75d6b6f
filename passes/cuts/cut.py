"""Cuts a module around its hosted ops. What is left for XLA is those, the control flow around them, and our parts."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from hlo.builder import Builder
from hlo.dtypes import TOKEN
from hlo.evaluate import is_defined
from hlo.ir import NO_METADATA, Alias, Computation, Instruction, Module, has_side_effect, post_order
from hlo.passes import pipeline
from hlo.passes.cuts.collectives import COLLECTIVES, create_reduce_scatters, simplify_collectives
from hlo.passes.cuts.crossing import Crossings
from hlo.passes.cuts.grouping import assign_parts, inputs_of, is_glue, values_in
from hlo.passes.expand.trivial import remove_annotations
from hlo.passes.options import Options
from hlo.passes.simplify.dead_code import remove_unused
from hlo.shape import tuple_of

PART_TARGET = "hlo_part_"  # followed by its number, the custom call that stands for a part

_CONTROL_FLOW = ("while", "conditional")
_UPDATES = ("dynamic-update-slice", "scatter")

Pairs = Mapping[Instruction, Instruction]  # from a result to the parameter whose buffer it is to take


@dataclass
class Cut:
    outer: Module | None = None  # None if nothing is hosted, so that the module is its own one part
    parts: list[Module] = field(default_factory=list)
    hosted: list[Instruction] = field(default_factory=list)


def cut_module(module: Module, options: Options, devices: int | None, donations: Sequence[tuple[int, int]]) -> Cut:
    """Takes the module apart. `donations` pair the numbers of parameters and results."""
    layouts = _normalize(module, options, devices)
    hosted = [op for computation in module.computations() for op in computation.post_order() if _is_hosted(op)]
    if not hosted:
        module.aliases = tuple(Alias((result,), parameter) for parameter, result in donations)
        return Cut(parts=[module])
    cutter = _Cutter(module.name)
    results = module.entry.results
    cutter.cut(module.entry, {results[result]: module.entry.parameters[number] for number, result in donations})
    for op in hosted:
        op.shape = layouts[op].shape if op in layouts else op.shape
    return Cut(module, cutter.parts, hosted)


def _normalize(module: Module, options: Options, devices: int | None) -> dict[Instruction, Instruction]:
    """Simplify the module as a whole. Returns each custom call as it was, as a library may need those layouts."""
    module.attributes = {}
    pipeline.run_passes(module, ["call-inliner", "flatten-call-graph", "while-loop-state-flattener"], options)
    remove_annotations(module, options)
    everything = [op for computation in module.computations() for op in computation.instructions]
    layouts = {op: op.clone(()) for op in everything if op.opcode == "custom-call"}
    for op in everything:
        op.attributes.pop("sharding", None)
    simplify_collectives(module, devices)
    pipeline.run_passes(module, ["layout-reset", "tuple-simplifier", "dce", "cse"], options)
    create_reduce_scatters(module)
    # JAX hoists an attention's mask out of a scan, where it would be stored, and no block could be skipped.
    pipeline.run_passes(module, ["algsimp", "dce", "while-loop-constant-sinking", "dce"], options)
    entry = module.entry
    if not entry.root.shape.is_tuple:
        entry.root = Builder(entry).op("tuple", entry.root)
    _expose_arrays(entry)
    module.result_shape = entry.root.shape
    return layouts


def _is_hosted(op: Instruction) -> bool:
    if op.opcode in COLLECTIVES or (op.opcode == "custom-call" and not is_defined(op)):
        return True
    if op.opcode in (*_CONTROL_FLOW, "tuple", "get-tuple-element", "parameter"):
        return False
    return has_side_effect(op) or any(x.dtype is TOKEN for x in (op, *op.operands))


class _Cutter:
    def __init__(self, name: str) -> None:
        self.parts: list[Module] = []
        self._name = name
        self._holds_hosted = cache(self._search)

    def _search(self, computation: Computation) -> bool:
        return any(map(self._stands_apart, computation.instructions))

    def _stands_apart(self, op: Instruction) -> bool:
        if op.opcode not in _CONTROL_FLOW:
            return _is_hosted(op)
        return any(map(self._holds_hosted, op.callees())) or any(leaf.dtype is TOKEN for _, leaf in op.shape.leaves())

    def cut(self, computation: Computation, pairs: Pairs, counters: Collection[Instruction] = ()) -> None:
        order = [op for op in computation.post_order() if not is_glue(op)]
        outer: dict[Instruction, None] = {}
        for op in order:
            # A checkpoint's barrier has to keep XLA, too, from merging a repeated collective with the first one.
            is_fixed = op.opcode in ("parameter", "opt-barrier") or op in counters or self._stands_apart(op)
            if is_fixed or (op.opcode == "get-tuple-element" and op.operands[0] in outer):
                outer[op] = None
        self._outline(computation, assign_parts(order, computation.root, outer), outer, pairs)
        for op in outer:
            if op.opcode == "while":
                self._cut_loop(op.attributes["condition"], op.attributes["body"])
            elif op.opcode == "conditional":
                for branch in op.callees():
                    _expose_arrays(branch)
                    self.cut(branch, {})

    def _cut_loop(self, condition: Computation, body: Computation) -> None:
        """XLA keeps a loop's counter and its test. It can then count the trips, and need not wait for the device."""
        _expose_arrays(condition)
        _expose_arrays(body)
        state = {op.attributes["index"]: op for op in body.parameters[0].users if op.opcode == "get-tuple-element"}
        pairs = {result: state[index] for index, result in enumerate(body.results) if index in state}
        test = condition.root
        tested = [x for x in test.operands if x.opcode == "get-tuple-element" and x.operands[0].opcode == "parameter"]
        if test.opcode != "compare" or any(x not in tested and x.opcode != "constant" for x in test.operands):
            tested = []
        if not tested or self._holds_hosted(condition):
            self.cut(condition, {})
        steps = (body.results[x.attributes["index"]] for x in tested if x.dtype.is_integer)
        self.cut(body, pairs, [op for op in steps if op.opcode == "add" and list(inputs_of(op)) == [pairs.get(op)]])

    def _outline(
        self, computation: Computation, parts: Mapping[Instruction, int], outer: Collection[Instruction], pairs: Pairs
    ) -> None:
        """Replace our ops by calls of parts. The last part comes first, as it decides what the others must store."""
        stored = dict.fromkeys([*(x for op in outer for x in inputs_of(op)), *values_in(computation.root)])
        wanted: defaultdict[int, dict[Instruction, None]] = defaultdict(dict)
        for x in filter(parts.__contains__, stored):
            wanted[parts[x]][x] = None
        crossings, planned = Crossings(parts), []
        while wanted:
            number = max(wanted)
            outputs = list(wanted.pop(number))
            reached = post_order(outputs, lambda op, number=number: inputs_of(op) if parts.get(op) == number else ())  # type: ignore[misc]
            boundary = crossings.inputs_for([op for op in reached if parts.get(op) != number], stored)
            part, inputs = _extract(self._name, outputs, boundary, pairs)
            planned.append((part, inputs, outputs))
            for x in filter(parts.__contains__, inputs):
                stored[x] = wanted[parts[x]][x] = None
        build, replacements = Builder(computation), {}
        for part, inputs, outputs in reversed(planned):
            target = f"{PART_TARGET}{len(self.parts)}"
            call = build.op("custom-call", *inputs, shape=part.result_shape, custom_call_target=target)
            replacements.update({x: build.element(call, index) for index, x in enumerate(outputs)})
            self.parts.append(part)
        for old, new in replacements.items():
            computation.replace_uses(old, new)
        remove_unused(computation)


def _extract(
    name: str, outputs: Sequence[Instruction], boundary: Collection[Instruction], pairs: Pairs
) -> tuple[Module, list[Instruction]]:
    """The module that computes `outputs` from those of the `boundary` that it needs, and those."""
    entry, inputs = Computation("main"), []
    copies: dict[Instruction, Instruction] = {}
    for op in post_order(outputs, lambda op: () if op in boundary else op.operands):
        if op in boundary:
            copies[op] = entry.add_parameter(op.shape)
            copies[op].metadata = op.metadata if op.opcode == "parameter" else NO_METADATA
            inputs.append(op)
        else:
            copies[op] = entry.add(op.clone(copies[operand] for operand in op.operands))
    entry.root = Builder(entry).op("tuple", *(copies[x] for x in outputs))
    aliases: dict[Instruction, Alias] = {}
    for index, x in enumerate(outputs):
        for base in _buffers_for(x, boundary, pairs):
            if base in boundary and base in copies and base not in aliases:
                aliases[base] = Alias((index,), inputs.index(base))
                break
    module = Module(name, entry, tuple_of(x.shape for x in outputs), tuple(aliases.values())).clone()
    for computation in module.computations():  # so that equal parts, as of equal layers, have one text
        computation.name = "main" if computation is module.entry else "region"
        for op in computation.instructions:
            op.name = op.opcode
    return module, inputs


def _buffers_for(result: Instruction, boundary: Collection[Instruction], pairs: Pairs) -> Iterator[Instruction]:
    """The values that a result may overwrite. XLA copies one first if it is still needed, so any choice is safe."""
    base = result
    while base.opcode in _UPDATES and base not in boundary and not base.shape.is_tuple:
        base = base.operands[0]
    if base is not result:
        yield base
    if result in pairs:
        yield pairs[result]


def _expose_arrays(computation: Computation) -> None:
    """Ensures that a tuple is read whole only from a `tuple` op, so that any edge can be cut."""
    build = Builder(computation)

    def rebuilt(x: Instruction) -> Instruction:
        if not x.shape.is_tuple or x.opcode == "tuple":
            return x
        return build.op("tuple", *(rebuilt(build.element(x, index)) for index in range(len(x.shape.elements))))

    for op in computation.post_order():
        if op.opcode != "get-tuple-element":
            op.set_operands(map(rebuilt, op.operands))
    computation.root = rebuilt(computation.root)
