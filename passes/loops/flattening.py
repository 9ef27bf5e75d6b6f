"""Gives every loop a flat tuple as its state, which is the form that the other loop passes read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hlo.builder import Builder
from hlo.ir import Computation, Instruction, Module
from hlo.passes.loops.state import pure_instructions
from hlo.passes.options import Options
from hlo.shape import Shape, tuple_of


def flatten_loop_state(module: Module, options: Options) -> bool:
    """Ensures that a loop over one array or over nested tuples becomes one over a tuple of arrays."""
    changed = False
    for parent, loop in pure_instructions(module, "while"):
        is_flat = loop.shape.is_tuple and not any(element.is_tuple for element in loop.shape.elements)
        if is_flat or not options.allows("flatten_loop_state", loop):
            continue
        build = Builder(parent, loop.metadata)
        condition, body = (_on_flat_state(loop.attributes[key], loop) for key in ("condition", "body"))
        body.root = _flattened(Builder(body, loop.metadata), body.root)
        attributes: dict[str, Any] = loop.attributes | {"condition": condition, "body": body}
        flat = build.op("while", _flattened(build, loop.operands[0]), **attributes)
        flat.name = loop.name
        parent.replace(loop, _nested(build, flat, loop.shape))
        changed = True
    return changed


def _on_flat_state(computation: Computation, loop: Instruction) -> Computation:
    copy = Computation(computation.name)
    state = copy.add_parameter(tuple_of(leaf for _, leaf in loop.shape.leaves()), "state")
    copy.root = copy.inline(computation, [_nested(Builder(copy, loop.metadata), state, loop.shape)])
    return copy


def _flattened(build: Builder, x: Instruction) -> Instruction:
    def arrays(part: Instruction) -> Iterator[Instruction]:
        if not part.shape.is_tuple:
            yield part
        for number in range(len(part.shape.elements)):
            yield from arrays(build.element(part, number))

    return build.op("tuple", *arrays(x))


def _nested(build: Builder, flat: Instruction, shape: Shape) -> Instruction:
    arrays = (build.element(flat, number) for number in range(len(flat.shape.elements)))

    def nest(part: Shape) -> Instruction:
        return build.op("tuple", *map(nest, part.elements)) if part.is_tuple else next(arrays)

    return nest(shape)
