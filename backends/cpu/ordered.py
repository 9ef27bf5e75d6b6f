"""Scans and sorts. The operands are computed into local rows, which are then scanned or sorted in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hlo.backends.cpu.elementwise import bits_type, from_bits, memory_type, select, to_bits, vector_type
from hlo.backends.cpu.frame import Frame, Local, round_up
from hlo.backends.cpu.nest import write_nest
from hlo.dtypes import DType
from hlo.kernel.ir import Function, Scan, Sort
from hlo.kernel.lower.arithmetic import as_function


def write_ordered(frame: Frame, node: Scan | Sort) -> list[Local]:
    rows = frame.ordered(node.axes - {node.axis})
    arrays = [frame.local(operand.dtype, rows, [node.axis]) for operand in node.operands]
    results = [_reversed(array, node) for array in arrays] if isinstance(node, Scan) and node.reverse else arrays
    write_nest(frame, node.axes, saves=list(zip(node.operands, results)))
    identities = (
        [frame.local_over(identity.dtype, ()) for identity in node.identities] if isinstance(node, Scan) else []
    )
    if isinstance(node, Scan):
        write_nest(frame, (), saves=list(zip(node.identities, identities)))
    with frame.at_each(rows), frame.out.block():
        pointers = [frame.out.let(f"{memory_type(a.buffer.dtype)} *", frame.pointer(a), "row") for a in arrays]
        if isinstance(node, Scan):
            _scan(frame, node, pointers, [frame.pointers[identity.buffer] for identity in identities])
            return results
        spares = [frame.pointers[frame.allocate(operand.dtype, node.axis.size)] for operand in node.operands]
        if node.precedes is None:
            frame.out.line(f"hlo_sort_{node.dtype}({pointers[0]}, {spares[0]}, {node.axis.size});")
        else:
            _merge_sort(frame, node, node.precedes, pointers, spares)
    return results


def _reversed(array: Local, node: Scan) -> Local:
    strides = {**array.strides, node.axis: -1}
    return replace(array, origin=array.origin + node.axis.high, strides=strides, padded=None)


def _element(frame: Frame, dtype: DType, element: str) -> str:
    return frame.out.let(vector_type(dtype), from_bits(dtype, f"splat({bits_type(dtype)}, {element})"))


def _scan(frame: Frame, scan: Scan, rows: Sequence[str], identities: Sequence[str]) -> None:
    """Within a vector, then a block, then the row. With blocks, a long sum's rounding errors grow far more slowly."""
    out, dtypes, size = frame.out, [operand.dtype for operand in scan.operands], scan.axis.size
    values, function = frame.values(), as_function(scan.combiner, scan)
    neutral = [_element(frame, dtype, f"*{identity}") for dtype, identity in zip(dtypes, identities)]

    def let(texts: Sequence[str]) -> list[str]:
        return [out.let(vector_type(dtype), text) for dtype, text in zip(dtypes, texts)]

    def combine(passed: Sequence[str], new: Sequence[str]) -> list[str]:
        return values.call(function, [*new, *passed] if scan.reverse else [*passed, *new])

    def assign(names: Sequence[str], texts: Sequence[str]) -> None:
        for name, text in zip(names, let(texts)):
            out.line(f"{name} = {text};")

    block, before_block = round_up(math.isqrt(size * frame.lanes), frame.lanes), let(neutral)
    with out.block(f"for (int64_t block = 0; block < {size}; block += {block})"):
        before_vector = let(neutral)
        with out.block(f"for (int64_t at = block; at < smaller(block + {block}, {size}); at += LANES)"):
            names = let([from_bits(dtype, f"load{8 * dtype.itemsize}({row} + at)") for dtype, row in zip(dtypes, rows)])
            for distance in (1 << step for step in range(frame.lanes.bit_length() - 1)):
                moved = let([f"shuffle({name}, (lane - {distance}) & (LANES - 1))" for name in names])
                joined, has_earlier = combine(moved, names), f"lane_numbers(s32) >= {distance}"
                names = let([select(dtype, has_earlier, *pair) for dtype, pair in zip(dtypes, zip(joined, names))])
            names = combine(before_vector, names)
            assign(before_vector, [f"shuffle({name}, LANES - 1)" for name in names])
            for dtype, row, name in zip(dtypes, rows, combine(before_block, names)):
                out.line(f"store{8 * dtype.itemsize}({row} + at, {to_bits(dtype, name)});")
        assign(before_block, combine(before_block, before_vector))


def _merge_sort(frame: Frame, sort: Sort, precedes: Function, rows: Sequence[str], spares: Sequence[str]) -> None:
    out, dtypes, size = frame.out, [operand.dtype for operand in sort.operands], sort.axis.size
    sources = [out.let(f"{memory_type(dtype)} *", row, "from") for dtype, row in zip(dtypes, rows)]
    targets = [out.let(f"{memory_type(dtype)} *", spare, "to") for dtype, spare in zip(dtypes, spares)]
    with out.block(f"for (int64_t run = 1; run < {size}; run *= 2)"):
        with out.block(f"for (int64_t start = 0; start < {size}; start += 2 * run)"):
            out.line(f"int64_t middle = smaller(start + run, {size}), stop = smaller(middle + run, {size});")
            with out.block("for (int64_t at = start, left = start, right = middle; at < stop; ++at)"):
                out.line("int takes_right = left == middle;")
                with out.block("if (left < middle && right < stop)"):
                    pair = [
                        _element(frame, d, f"{row}[{at}]")
                        for at in ("right", "left")
                        for d, row in zip(dtypes, sources)
                    ]
                    (is_before,) = frame.values().call(precedes, pair)
                    out.line(f"takes_right = {is_before}[0] != 0;")
                out.line("int64_t taken = takes_right ? right : left;")
                out.line("right += takes_right, left += !takes_right;")
                for source, target in zip(sources, targets):
                    out.line(f"{target}[at] = {source}[taken];")
        for source, target in zip(sources, targets):
            out.line(f"{{ void *merged = {target}; {target} = {source}; {source} = merged; }}")
    if (size - 1).bit_length() % 2:
        for row, source in zip(rows, sources):
            out.line(f"__builtin_memcpy({row}, {source}, {size} * sizeof *{row});")
