"""One row for each family of NVIDIA GPUs.

The H100's rates are measured. The others' are scaled from them by the vendor's figures, and only rank one plan against
another. A device that is present overrides the sizes that its driver reports.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hlo.backends.runtime.launcher.driver import Device, get_device, has_gpu
from hlo.backends.runtime.launcher.vendor import INSTALLED
from hlo.errors import ArgumentError
from hlo.passes.options import Options
from hlo.passes.target import Target


class AttentionTile(NamedTuple):
    rows: int  # that a CTA owns
    columns: int  # that it takes in on each trip
    warps: int
    stages: int
    holds: bool = False  # whether what all trips share stays in registers, which halves the reads of shared memory
    together: int = 1  # CTAs on a multiprocessor that a split of the columns aims for


# By the number of products in the loop, then for heads of up to 64, 128 and 256 16-bit floats. The likeliest is first.
AttentionTiles = Mapping[tuple[int, int], tuple[AttentionTile, ...]]


def _tiles(*tiles: tuple[int, int, int, int] | tuple[int, int, int, int, bool]) -> tuple[AttentionTile, ...]:
    return tuple(AttentionTile(*tile) for tile in tiles)


# On an H100, several small CTAs on a multiprocessor beat one large one, as one's softmax overlaps another's products.
_HOPPER_ATTENTION: AttentionTiles = {
    (2, 64): _tiles((64, 64, 4, 3, True), (64, 64, 4, 3), (64, 128, 4, 2, True), (128, 64, 4, 3, True)),
    (2, 128): _tiles((64, 64, 4, 3, True), (128, 64, 4, 2), (64, 64, 4, 3)),
    (2, 256): _tiles((128, 64, 8, 2), (64, 32, 4, 2), (128, 32, 8, 3), (64, 64, 4, 2)),
    (3, 64): _tiles((64, 64, 4, 3, True), (64, 64, 4, 3), (64, 32, 4, 3, True)),
    (3, 128): _tiles((64, 64, 4, 2), (64, 64, 4, 3, True), (64, 32, 4, 3, True), (128, 64, 8, 3)),
    (3, 256): _tiles((64, 32, 4, 3), (128, 16, 8, 3), (64, 32, 4, 2)),
    (4, 64): _tiles((64, 64, 4, 3), (64, 64, 4, 3, True), (64, 32, 4, 4, True), (64, 32, 4, 4)),
    (4, 128): _tiles((64, 32, 4, 3), (128, 64, 8, 3), (64, 64, 4, 2)),
    (4, 256): _tiles((64, 32, 4, 2), (64, 16, 4, 3), (64, 32, 8, 2)),
}
# Elsewhere than on sm_90 and sm_100, the matrix units take all operands from registers, so a warp has room for only
# 16 rows of wide heads. These tiles are chosen not to spill; none has been timed on such a GPU.
_MMA_SYNC_ATTENTION: AttentionTiles = {
    (2, 64): _tiles((128, 64, 4, 3), (64, 64, 4, 3), (128, 64, 8, 3), (128, 32, 4, 3)),
    (2, 128): _tiles((128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)),
    (2, 256): _tiles((64, 32, 4, 2), (64, 16, 4, 2)),
    (3, 64): _tiles((64, 64, 4, 3), (128, 32, 8, 3), (64, 32, 4, 3)),
    (3, 128): _tiles((64, 32, 4, 3), (64, 32, 4, 2), (64, 16, 4, 3)),
    (3, 256): _tiles((64, 16, 4, 2), (32, 16, 4, 2)),
    (4, 64): _tiles((64, 32, 4, 3), (64, 64, 4, 2), (128, 32, 8, 3)),
    (4, 128): _tiles((64, 16, 4, 3), (64, 32, 4, 3), (32, 32, 4, 2)),
    (4, 256): _tiles((32, 16, 4, 2), (16, 16, 4, 2)),
}


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    architecture: int  # the compute capability times ten
    l2_bytes: int
    threads_per_unit: int = 2048
    register_bytes: int = 256 << 10  # of a multiprocessor
    unit_bytes_per_second: float = 80e9  # that one multiprocessor draws from the L2 cache
    load_seconds: float = 0.7e-6  # the latency of a load from memory
    cta_seconds: float = 1.2e-9  # between the starts of two CTAs
    has_tma: bool = False
    has_dependent_launch: bool = False
    multiplies_from_shared: bool = True  # else operands pass through registers, and with TMA attention spills
    has_f8: bool = True  # instructions that convert and multiply it
    attention_tiles: AttentionTiles = field(default_factory=lambda: _HOPPER_ATTENTION, compare=False, repr=False)
    device: int | None = None  # the GPU of this machine that these figures are from, on which kernels can be tuned


H100 = GpuTarget(
    architecture=90,
    units=132,
    bytes_per_second=3.0e12,
    ops_per_second=3.0e13,
    matrix_flops_per_second=7.0e14,
    matrix_bits=16,
    launch_seconds=2.0e-6,
    local_bytes=227 << 10,
    l2_bytes=50 << 20,
    has_tma=True,
    has_dependent_launch=True,
    has_matrix_units=True,
    has_atomics=True,
    packs_kernels=True,
    favours_recomputation=True,
    factorizes_on_chip=True,
)


def _with_units(target: GpuTarget, units: int) -> GpuTarget:
    return replace(
        target,
        units=units,
        ops_per_second=target.ops_per_second * units / target.units,
        matrix_flops_per_second=target.matrix_flops_per_second * units / target.units,
    )


def _family(
    architecture: int, units: int, terabytes: float, matrix: float, shared_kb: int, l2_mb: int, threads: int
) -> GpuTarget:
    """`terabytes` is the memory's rate, and `matrix` a multiprocessor's rate of products against the H100's."""
    row = replace(
        H100,
        architecture=architecture,
        bytes_per_second=terabytes * 1e12,
        matrix_flops_per_second=matrix * H100.matrix_flops_per_second,
        local_bytes=shared_kb << 10,
        l2_bytes=l2_mb << 20,
        threads_per_unit=threads,
        multiplies_from_shared=(is_large := architecture in (90, 100)),
        attention_tiles=_HOPPER_ATTENTION if is_large else _MMA_SYNC_ATTENTION,
        has_f8=architecture >= 89,
        has_tma=architecture >= 90,
        has_dependent_launch=architecture >= 90,
    )
    return _with_units(row, units)


FAMILIES = {
    row.architecture: row
    for row in (
        _family(80, 108, terabytes=1.8, matrix=0.5, shared_kb=163, l2_mb=40, threads=2048),  # A100
        _family(86, 82, terabytes=0.8, matrix=0.25, shared_kb=99, l2_mb=6, threads=1536),  # RTX 3090
        _family(89, 128, terabytes=0.9, matrix=0.25, shared_kb=99, l2_mb=72, threads=1536),  # RTX 4090
        H100,
        _family(100, 148, terabytes=7.0, matrix=2.0, shared_kb=227, l2_mb=126, threads=2048),  # B200
        _family(120, 170, terabytes=1.6, matrix=0.25, shared_kb=99, l2_mb=96, threads=1536),  # RTX 5090
    )
}
_ARCHITECTURES = sorted({*FAMILIES, 87, 103, 121})


def target_for(architecture: int) -> GpuTarget:
    """The row of the newest family that is no newer than the architecture."""
    if architecture < min(FAMILIES):
        raise ArgumentError(f"sm_{architecture} is too old: kernels need sm_{min(FAMILIES)} or later")
    return replace(FAMILIES[max(known for known in FAMILIES if known <= architecture)], architecture=architecture)


def target_named(name: str) -> GpuTarget:
    """From NVIDIA's name for an architecture, such as `sm_80`. That GPU need not be in this machine."""
    found = re.fullmatch(r"(?:sm_?)?(\d{2,3})[af]?", name.strip().lower()) if isinstance(name, str) else None
    if not found or int(found[1]) not in _ARCHITECTURES:
        raise ArgumentError(f"the target must be one of {', '.join(f'sm_{n}' for n in _ARCHITECTURES)}; got {name!r}")
    return target_for(int(found[1]))


def target_of(device: Device) -> GpuTarget:
    family = _with_units(target_for(device.architecture), device.units)
    return replace(
        family,
        bytes_per_second=round(0.9 * device.peak_bytes_per_second, -11) or family.bytes_per_second,
        local_bytes=device.shared_bytes,
        l2_bytes=device.l2_bytes,
        threads_per_unit=device.threads_per_unit,
        device=device.ordinal,
        libraries=INSTALLED,
    )


def gpu_target(ordinal: int = 0) -> GpuTarget:
    """Raises `SetupError`, with what is missing, if this machine has no such GPU."""
    return target_of(get_device(ordinal))


def default_target() -> GpuTarget:
    """This machine's first GPU, or without one an H100."""
    return gpu_target() if has_gpu() else H100


def as_gpu(target: Target) -> GpuTarget:
    assert isinstance(target, GpuTarget), "options_for gives the Triton back end a GPU"
    return target


def gpu_of(options: Options) -> GpuTarget:
    return as_gpu(options.target)
