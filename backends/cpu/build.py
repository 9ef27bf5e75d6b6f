"""Compiles kernels, many to one run of the compiler, and loads them."""

import ctypes
import re
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache as memoize
from pathlib import Path

from hlo.backends.cpu import blas, host, lapack, pocketfft
from hlo.backends.cpu.writer import settings
from hlo.backends.runtime import cache, native
from hlo.backends.runtime.program import CCode

_HEADERS = Path(__file__).parent / "c"
_KIND = "c"
# Signed integers wrap in HLO, and a kernel states each fused multiply-add itself.
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-Wno-psabi",
    "-lm",
)
_LINK_FLAGS = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
_SETTINGS = re.compile(r"(?:#define .*\n)*")
_VECTOR_BYTES = re.compile(r"#define VECTOR_BYTES (\d+)")
_BATCH_CHARACTERS = 6000  # less source than this compiles in about the time that starting a compiler takes

_lock = threading.Lock()


def load(codes: Sequence[CCode]) -> list[int]:
    """The address of each kernel's function, valid for the life of the process."""
    groups, support, addresses = batches(codes), support_sources(codes), dict[CCode, int]()
    with _lock, ThreadPoolExecutor(host.host_target().units) as pool:
        sources = [*support, *map(translation_unit, groups)]
        images = list(pool.map(_image, sources))
        for image in images[: len(support)]:
            _open(image, ctypes.RTLD_GLOBAL)  # kernels find its routines by name
        for batch, image in zip(groups, images[len(support) :]):
            library = _open(image, ctypes.RTLD_LOCAL)
            if any(blas.INCLUDE in code.source for code in batch):
                blas.link(library)
            for linker in (lapack, pocketfft):
                linker.link(library, "".join(code.source for code in batch))
            addresses |= {code: ctypes.c_size_t.in_dll(library, f"kernel{n}").value for n, code in enumerate(batch)}
    return [addresses[code] for code in codes]


def cache_entries(codes: Sequence[CCode]) -> list[tuple[str, str]]:
    """The entries of the disk cache that `load` reads."""
    return [(_KIND, _key(source)) for source in (*support_sources(codes), *map(translation_unit, batches(codes)))]


def translation_unit(codes: Sequence[CCode]) -> str:
    """The kernels as `kernel0`, `kernel1` and so on. Profilers still show each one's own name after the number."""
    return "\n".join(
        code.source.replace(f"void {code.name}(", f"void kernel{number}_{code.name}(", 1)
        + f"\nvoid *const kernel{number} = kernel{number}_{code.name};\n"
        for number, code in enumerate(codes)
    )


def batches(codes: Sequence[CCode]) -> list[list[CCode]]:
    """A batch for each core. Kernels can share one only if they configure the headers alike."""
    groups: dict[str, list[CCode]] = {}
    for code in dict.fromkeys(codes):
        found = _SETTINGS.match(code.source)
        groups.setdefault(found[0] if found else "", []).append(code)
    cut = []
    for group in groups.values():
        group.sort(key=lambda code: -len(code.source))
        worthwhile = 1 + sum(len(code.source) for code in group) // _BATCH_CHARACTERS
        count = min(host.host_target().units, worthwhile, len(group))
        cut += [group[start::count] for start in range(count)]
    return cut


@memoize
def _headers() -> str:
    return "".join(path.read_text() for path in sorted(_HEADERS.glob("*.h")))


def support_sources(codes: Sequence[CCode]) -> list[str]:
    """The routines that kernels may call. Like the launcher they are built once, with the very first program."""
    widths = {int(width) for code in codes for width in _VECTOR_BYTES.findall(code.source)}
    return [f'{settings(n, n // 4)}\n#include "support.h"\n' for n in sorted(widths)]


def flags() -> list[str]:
    return [*_FLAGS, *_LINK_FLAGS, *host.tuning_flags(), f"-I{_HEADERS}"]


def _key(source: str) -> str:
    return cache.key(source, _headers(), host.features(), *native.find_compiler("c")[1:], *_FLAGS)


def _image(source: str) -> bytes:
    return cache.fetch(_KIND, _key(source), lambda: native.compile_library(source, "c", flags()))


@memoize
def _open(image: bytes, mode: int) -> ctypes.CDLL:
    """A library is never unloaded, so each is loaded only once."""
    return native.open_library(image, mode)
