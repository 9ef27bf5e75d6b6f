"""Finds offsets for blocks of memory with known lifetimes, so that blocks that are live together do not overlap."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlo.alignment import ALIGNMENT, aligned

# Fitting is quadratic, so only this many of the largest blocks get it. They decide the arena's size.
_FITTED_BLOCKS = 2048
_USED_LOANS = 64
_FOREVER = 2**62


class Block(NamedTuple):
    nbytes: int
    start: int
    end: int  # the last step at which it is live


class Slot(NamedTuple):
    loan: int | None  # which loan it lies in, or None for the arena
    offset: int


def place_blocks(blocks: Sequence[Block], loans: Sequence[Block]) -> tuple[list[Slot], int]:
    """A slot for each block, and the arena's size. A loan is other memory that is free to use for some steps."""
    by_size = sorted(range(len(blocks)), key=lambda n: (-blocks[n].nbytes, blocks[n].start - blocks[n].end))
    large, small = by_size[:_FITTED_BLOCKS], by_size[_FITTED_BLOCKS:]
    used = sorted(range(len(loans)), key=lambda n: -loans[n].nbytes)[:_USED_LOANS]

    # One range of addresses holds each loan, then the arena, so the lowest address that fits is in a loan if it can be.
    bases, taken = [0], [(-1, 0, -1, _FOREVER)]
    for nbytes, start, end in (loans[number] for number in used):
        base = bases[-1]
        bases.append(aligned(base + nbytes + 1))
        taken += [(base, bases[-1], -1, start - 1), (base, bases[-1], end + 1, _FOREVER)]
        taken.append((base + nbytes, bases[-1], -1, _FOREVER))

    slots: dict[int, Slot] = {}
    arena_bytes = 0
    for number, address in zip(large, _fit_lowest([blocks[number] for number in large], taken)):
        region = bisect_right(bases, address) - 1
        slots[number] = Slot(used[region] if region < len(used) else None, address - bases[region])
        arena_bytes = max(arena_bytes, aligned(address + blocks[number].nbytes) - bases[-1])
    offsets, more_bytes = _recycle([blocks[number] for number in small])
    slots.update((number, Slot(None, arena_bytes + offset)) for number, offset in zip(small, offsets))
    return [slots[number] for number in range(len(blocks))], arena_bytes + more_bytes


def _fit_lowest(blocks: list[Block], taken: list[tuple[int, int, int, int]]) -> list[int]:
    """Give each block in turn the lowest free address. `taken` holds (low, high, start, end) rectangles."""
    count = len(taken)
    table = np.empty((4, count + len(blocks)), np.int64)
    table[:, :count] = np.transpose(taken)
    lows, highs, starts, ends = table
    addresses = []
    for nbytes, start, end in blocks:
        live = np.flatnonzero((starts[:count] <= end) & (ends[:count] >= start))
        live = live[lows[live].argsort()]
        free = np.maximum.accumulate(highs[live])
        holes = np.flatnonzero(lows[live[1:]] - free[:-1] >= nbytes)
        address = int(free[holes[0] if len(holes) else -1])
        table[:, count] = address, address + aligned(nbytes), start, end
        count += 1
        addresses.append(address)
    return addresses


def _recycle(blocks: list[Block]) -> tuple[list[int], int]:
    """Go through time, and give each block the place of a dead one of about its size, or else a new place."""
    offsets, top = [0] * len(blocks), 0
    pools: dict[int, list[tuple[int, int]]] = {}  # for each size, a heap of (last step, offset)
    for number in sorted(range(len(blocks)), key=lambda n: blocks[n].start):
        nbytes, start, end = blocks[number]
        grain = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 3, 0))
        size = -(-nbytes // grain) * grain
        pool = pools.setdefault(size, [])
        if pool and pool[0][0] < start:
            offsets[number] = heapq.heappop(pool)[1]
        else:
            offsets[number], top = top, top + size
        heapq.heappush(pool, (end, offsets[number]))
    return offsets, top
