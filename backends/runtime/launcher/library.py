"""Builds the native launcher on first use, and registers it with XLA."""

import ctypes
import importlib.util
import platform as host
import threading
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache as memoize
from pathlib import Path
from typing import Literal

from hlo.backends.runtime import cache, native
from hlo.backends.runtime.activity import compiling
from hlo.errors import SetupError

Platform = Literal["cpu", "cuda"]

_FOLDER = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O1", "-fvisibility=hidden", "-pthread", "-ldl")
_PARTS = {"cpu": (), "cuda": ("vendor.cc", "entry.h")}  # compiled side by side
_once = threading.RLock()  # a second copy of a launcher would not know the first one's programs


def launcher(platform: Platform) -> ctypes.CDLL:
    with _once:
        return _open(platform)


def start_building(platform: Platform) -> None:
    """On first use the launcher takes seconds to build. A failure recurs when it is needed."""
    with compiling() as activity:
        activity.start(("launcher", platform), lambda: launcher(platform))


def ffi_target(platform: Platform) -> str:
    with _once:
        return _register(platform)


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)  # importing it would take a second
    if spec is None or spec.origin is None:
        raise SetupError(f"the launcher is built against the headers in {name}: `pip install {name}`.")
    return Path(spec.origin).parent


@memoize
def _open(platform: Platform) -> ctypes.CDLL:
    headers = {_package_folder("jaxlib") / "include": "xla/ffi/api/c_api.h"}
    if platform == "cuda":
        headers[_package_folder("triton") / "backends/nvidia/include"] = "cuda.h"
    source, *parts = (f'#include "{name}"\n' for name in (f"{platform}.cc", *_PARTS[platform]))
    ours = sorted(path for path in _FOLDER.iterdir() if path.suffix in (".h", ".cc"))
    included = [*ours, *(folder / name for folder, name in headers.items())]
    machine = (native.compiler_identity("c++"), host.machine(), *host.libc_ver())
    key = cache.key(source, *_FLAGS, *machine, *(path.read_bytes() for path in included))
    flags = [*_FLAGS, *(f"-I{folder}" for folder in (_FOLDER, *headers))]
    image = cache.fetch("launcher", key, lambda: native.compile_library(source, "c++", flags, parts))
    library = native.open_library(image)
    library.hlo_load.argtypes, library.hlo_load.restype = [c_int64, c_char_p], c_void_p
    library.hlo_release.argtypes, library.hlo_release.restype = [c_void_p], None
    library.hlo_run.argtypes, library.hlo_run.restype = [c_void_p, c_void_p, c_void_p, c_char_p, c_size_t], c_int
    return library


@memoize
def _register(platform: Platform) -> str:
    import jax

    library, name = launcher(platform), f"hlo_jit_{platform}"
    xla_platform = {"cpu": "cpu", "cuda": "CUDA"}[platform]
    jax.devices(platform)  # before its back end starts, JAX queues handlers ahead of the types that they need
    handler, type_id, type_info = (
        jax.ffi.pycapsule(library[symbol]) for symbol in ("hlo_handler", "hlo_owner_type", "hlo_owner_info")
    )
    jax.ffi.register_ffi_type(name, {"type_id": type_id, "type_info": type_info}, xla_platform)
    stages = ("instantiate", "initialize", "execute") if platform == "cuda" else ("instantiate", "execute")
    jax.ffi.register_ffi_target(name, dict.fromkeys(stages, handler), xla_platform)
    return name
