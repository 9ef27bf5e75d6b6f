"""Compiles kernels, many to one run of the compiler, and loads them.

The disk cache has each library, and for each kernel the library that holds it. So whichever program a kernel was first
built for, and in whatever company, it is not built again.
"""

import ctypes
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache as memoize
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hlo.backends.cpu import blas, host, lapack, pocketfft
from hlo.backends.cpu.writer import settings
from hlo.backends.runtime import cache, native
from hlo.backends.runtime.activity import Activity, compiling, worker_count
from hlo.backends.runtime.program import CCode, FusionCode

_HEADERS = Path(__file__).parent / "c"
_LIBRARY, _PLACE = "c", "c-place"  # kinds of entry in the disk cache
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
_SUPPORT = {"hlo_multiply": "multiply_bf16.h", "hlo_sort": "sort.h", "hlo_transpose": "transpose.h"}
_BATCH_CHARACTERS = 6000  # less source than this compiles in about the time that starting a compiler takes
_LONGEST_BATCH = 40_000  # characters; with longer ones, cores would idle while the last is built

_lock = threading.Lock()
_libraries: weakref.WeakValueDictionary[bytes, ctypes.CDLL] = weakref.WeakValueDictionary()  # by their images


class _Built(NamedTuple):
    library: bytes
    number: int  # of the kernel in it


def load(codes: Sequence[CCode]) -> tuple[list[int], list[ctypes.CDLL]]:
    """The address of each kernel's function, and its library, which is unloaded when nothing refers to it."""
    with compiling() as activity:
        support = [_start_support(source, activity) for source in support_sources(codes)]
        built = _start(codes, activity)
        jobs = dict.fromkeys(activity.jobs[code] for code in codes if code not in built)
        for batch in activity.wait_for_builds(list(jobs)):
            built |= batch
        images = activity.wait_for_builds(support)
    addresses = []
    with _lock:
        for image in images:
            _open_support(image)
        libraries = [_open(built[code].library) for code in codes]
        for code, library in zip(codes, libraries):
            if blas.INCLUDE in code.source:
                blas.link(library)
            for linker in (lapack, pocketfft):
                linker.link(library, code.source)
            addresses.append(ctypes.c_size_t.in_dll(library, f"kernel{built[code].number}").value)
    return addresses, libraries


def building_meanwhile(generated: Iterable[FusionCode]) -> Iterator[FusionCode]:
    """Passes them on. If the program is to run, earlier ones are built while later ones are generated."""
    waiting: list[CCode] = []
    with compiling() as activity:
        will_run = activity.will_run
    for code in generated:
        waiting += (call.code for call in code.calls if will_run and isinstance(call.code, CCode))
        if sum(len(kernel.source) for kernel in waiting) >= _LONGEST_BATCH // 2:
            for source in support_sources(waiting):
                _start_support(source, activity)
            _start(waiting, activity, cores=1)
            waiting = []
        yield code


def _start(codes: Sequence[CCode], activity: Activity, cores: int | None = None) -> dict[CCode, _Built]:
    """Returns those that the disk cache has. Each of the others has a job afterwards."""
    library = memoize(partial(cache.read, _LIBRARY))
    found, missing = {}, []
    for code in (code for code in dict.fromkeys(codes) if code not in activity.jobs):
        if (place := _place(code)) and (image := library(place[0])):
            found[code] = _Built(image, place[1])
        else:
            missing.append(code)
    for batch in batches(missing, cores):
        activity.jobs |= dict.fromkeys(batch, activity.start(batch[0], partial(_build, batch, activity)))
    return found


def _build(batch: Sequence[CCode], activity: Activity) -> dict[CCode, _Built]:
    source, began = translation_unit(batch), time.perf_counter()
    image, name = _image(source), _key(source)
    others = f" (with {len(batch) - 1} more)" * (len(batch) > 1)
    activity.built(batch[0].name + others, time.perf_counter() - began)
    for number, code in enumerate(batch):
        cache.write(_PLACE, _key(code.source), f"{name} {number}".encode())
    return {code: _Built(image, number) for number, code in enumerate(batch)}


def _place(code: CCode) -> tuple[str, int] | None:
    """The name of a library that has the kernel, and its number there."""
    name, _, number = (cache.read(_PLACE, _key(code.source)) or b"").decode().partition(" ")
    return (name, int(number)) if name.isalnum() else None


def _start_support(source: str, activity: Activity) -> Future[bytes]:
    return activity.start(source, partial(_image, source))


def cache_entries(codes: Sequence[CCode]) -> Iterator[tuple[str, str]]:
    """Those that `load` reads. A library is known only from a kernel's entry, which the caller may write in between."""
    yield from ((_LIBRARY, _key(source)) for source in support_sources(codes))
    yield from ((_PLACE, _key(code.source)) for code in codes)
    yield from dict.fromkeys((_LIBRARY, place[0]) for place in map(_place, codes) if place)


def translation_unit(codes: Sequence[CCode]) -> str:
    """The kernels as `kernel0`, `kernel1` and so on. Profilers still show each one's own name after the number."""
    return "\n".join(
        code.source.replace(f"void {code.name}(", f"void kernel{number}_{code.name}(", 1)
        + f"\nvoid *const kernel{number} = kernel{number}_{code.name};\n"
        for number, code in enumerate(codes)
    )


def batches(codes: Sequence[CCode], cores: int | None = None) -> list[list[CCode]]:
    """At least a batch for each core. Kernels can share one only if they configure the headers alike.

    They must also call the same routines, as another program may load the library for just one of its kernels.
    """
    groups: dict[tuple[str, ...], list[CCode]] = {}
    for code in dict.fromkeys(codes):
        found = _SETTINGS.match(code.source)
        groups.setdefault((found[0] if found else "", *support_sources([code])), []).append(code)
    cut = []
    for group in groups.values():
        group.sort(key=lambda code: -len(code.source))
        characters = sum(len(code.source) for code in group)
        wanted = max(cores or worker_count(), characters // _LONGEST_BATCH)
        count = min(wanted, 1 + characters // _BATCH_CHARACTERS, len(group))
        cut += [group[start::count] for start in range(count)]
    return cut


@memoize
def _headers() -> str:
    return cache.key(*(path.read_text() for path in sorted(_HEADERS.glob("*.h"))))


def support_sources(codes: Sequence[CCode]) -> list[str]:
    """The routines that the kernels call. Like the launcher they are built once, with the first program that does."""
    wanted = {
        (int(width), header)
        for code in codes
        for prefix, header in _SUPPORT.items()
        if prefix in code.source
        for width in _VECTOR_BYTES.findall(code.source)
    }
    return [f'{settings(width, width // 4)}\n#include "{header}"\n' for width, header in sorted(wanted)]


def flags() -> list[str]:
    return [*_FLAGS, *_LINK_FLAGS, *host.tuning_flags(), f"-I{_HEADERS}"]


def _key(source: str) -> str:
    return cache.key(source, _headers(), host.features(), *native.find_compiler("c")[1:], *_FLAGS)


def _image(source: str) -> bytes:
    return cache.fetch(_LIBRARY, _key(source), lambda: native.compile_library(source, "c", flags()))


@memoize
def _open_support(image: bytes) -> ctypes.CDLL:
    """Kernels find its routines by name, so it is never unloaded."""
    return native.open_library(image, ctypes.RTLD_GLOBAL)


def _open(image: bytes) -> ctypes.CDLL:
    if (library := _libraries.get(image)) is None:
        library = _libraries[image] = native.open_library(image, ctypes.RTLD_LOCAL)
        weakref.finalize(library, native.close_library, library._handle).atexit = False
    return library
