"""Scans and sorts along an axis that one tile covers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo.backends.triton.emit.elementwise import literal
from hlo.backends.triton.emit.reductions import masked_operands, pack
from hlo.backends.triton.emit.writer import Axes, Value, Writer
from hlo.kernel.ir import Function, Scan, Sort
from hlo.kernel.lower.arithmetic import as_function
from hlo.kernel.lower.reductions import identity_value

_VECTOR_BITS = 2  # a thread loads four neighbours at once


def scan(writer: Writer, node: Scan) -> Value:
    axes = writer.tile_axes(node.axes)
    tiles, function = masked_operands(writer, node, axes), as_function(node.combiner, node)
    if node.reverse:  # Triton then gives the combiner the later element first
        function = Function(function.parameters[len(tiles) :] + function.parameters[: len(tiles)], function.results)
    names = [writer.fresh("v") for _ in tiles]
    operands = f"({', '.join(tiles)})" if len(tiles) > 1 else tiles[0]
    arguments = f"{operands}, {axes.index(node.axis)}, {writer.function(function)}, reverse={node.reverse}"
    writer.line(f"{', '.join(names)} = tl.associative_scan({arguments})")
    return pack([Value(name, axes) for name in names])


def sort(writer: Writer, node: Sort) -> Value:
    """A bitonic network. Lanes that are past the end must come last."""
    axes, inside = writer.tile_axes(node.axes), writer.holds(writer.margins([node.axis]))
    values = [writer.values[operand] for operand in node.operands]
    if inside and node.precedes:
        values.append(writer.combine("{}.to(tl.int32)", inside))
    elif inside:
        greatest = literal(identity_value("minimum", node.dtype), node.dtype)
        values = [writer.combine(f"tl.where({{}}, {{}}, {greatest})", inside, values[0])]
    network = _Network(writer, node, axes, values)
    for level in [network.levels] if node.bitonic and not inside else range(1, network.levels + 1):
        network.merge(level)
    return pack([Value(tile, axes) for tile in network.results()[: len(node.operands)]])


class _Network:
    """Works on flat tiles. The elements that a step compares differ in one bit of their flat position."""

    def __init__(self, writer: Writer, node: Sort, axes: Axes, values: Sequence[Value]) -> None:
        blocks = [writer.schedule.block(axis) for axis in axes]
        self.writer, self.node, self.shape, self.size = writer, node, writer.shape(axes), math.prod(blocks)
        self.levels = _log2(writer.schedule.block(node.axis))
        self.tiles = [writer.assign(f"tl.reshape({writer.broadcast(x, axes)}, [{self.size}])") for x in values]
        self.inverted: list[int] = []

        # Which bit of the flat position holds each bit of the position in a row.
        lowest = _log2(math.prod(blocks[axes.index(node.axis) + 1 :]))
        self.natural = list(range(lowest, lowest + self.levels))
        self.bits = self.natural
        if not node.bitonic:
            # The order of the input is free, and low bits are used most, so they get the places that Triton keeps
            # within a thread: the very lowest and the highest. That is 25% faster for rows of 4096.
            across_threads = range(_VECTOR_BITS, _VECTOR_BITS + _log2(32 * writer.schedule.num_warps))
            self.bits = sorted(self.natural, key=lambda bit: bit in across_threads)

    def merge(self, level: int) -> None:
        """Sorts bitonic runs of `2**level`, alternately up and down."""
        direction = self.bits[level : level + 1]
        if self.node.precedes is None:
            self._invert(direction)
        for bit in reversed(self.bits[:level]):
            pairs = [self._split(tile, bit) for tile in self.tiles]
            if self.node.precedes is None:
                pairs = [self._in_order(*pairs[0])]
            else:
                swap = self._out_of_order(self.node.precedes, pairs, bit, direction)
                pairs = [(f"tl.where({swap}, {b}, {a})", f"tl.where({swap}, {a}, {b})") for a, b in pairs]
            joined = (f"tl.permute(tl.join({low}, {high}), (0, 2, 1))" for low, high in pairs)
            self.tiles = [self.writer.assign(f"tl.reshape({tile}, [{self.size}])") for tile in joined]

    def results(self) -> list[str]:
        rank, tiles = _log2(self.size), self.tiles
        if self.bits != self.natural:
            source = dict(zip(self.natural, self.bits))
            order = tuple(rank - 1 - source.get(bit, bit) for bit in reversed(range(rank)))
            tiles = [f"tl.permute(tl.reshape({tile}, {[2] * rank}), {order})" for tile in tiles]
        return [self.writer.assign(f"tl.reshape({tile}, {self.shape})") for tile in tiles]

    def _invert(self, bits: list[int]) -> None:
        """Integers that are to descend are kept as their complements, so that every step can ascend."""
        if changed := [*self.inverted, *bits]:
            parity = " ^ ".join(f"(tl.arange(0, {self.size}) >> {bit})" for bit in changed)
            self.tiles = [self.writer.assign(f"{self.tiles[0]} ^ -(({parity}) & 1)")]
        self.inverted = bits

    def _split(self, tile: str, bit: int) -> tuple[str, str]:
        low, high = self.writer.fresh("v"), self.writer.fresh("v")
        shape = [self.size >> (bit + 1), 2, 1 << bit]
        self.writer.line(f"{low}, {high} = tl.split(tl.permute(tl.reshape({tile}, {shape}), (0, 2, 1)))")
        return low, high

    def _in_order(self, a: str, b: str) -> tuple[str, str]:
        """A 64-bit maximum takes four instructions, and the two xors take two."""
        least = self.writer.assign(f"tl.minimum({a}, {b})")
        return least, f"{a} ^ {b} ^ {least}" if self.node.dtype.bits > 32 else f"tl.maximum({a}, {b})"

    def _out_of_order(self, precedes: Function, pairs: list[tuple[str, str]], bit: int, direction: list[int]) -> str:
        count = len(self.node.operands)
        lows, highs = zip(*pairs[:count])
        swap = f"{self.writer.function(precedes)}({', '.join(highs + lows)})"
        for low_inside, high_inside in pairs[count:]:
            swap = f"tl.where({low_inside} == {high_inside}, {swap}, {low_inside} == 0)"
        for turn in direction:
            positions = f"tl.reshape(tl.arange(0, {self.size // 2}), [{self.size >> (bit + 1)}, {1 << bit}])"
            swap = f"{swap} ^ (({positions} >> {turn - (turn > bit)}) & 1 != 0)"
        return self.writer.assign(swap)


def _log2(power: int) -> int:
    return power.bit_length() - 1
