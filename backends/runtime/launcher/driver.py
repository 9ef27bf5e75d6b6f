"""The NVIDIA driver from Python: what a device is, and the memory and streams for runs that do not come through JAX."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property

from hlo.errors import InternalError, OutOfMemoryError, SetupError

_OLDEST_DRIVER = 12080  # the first with switch nodes in graphs
_OLDEST_ARCHITECTURE = 80
_OUT_OF_MEMORY = 2
_NON_BLOCKING_STREAM = 1
_USE_THE_CPU = 'Or run on the CPU with backend="cpu".'


class _Attribute(IntEnum):
    MULTIPROCESSORS = 16
    MEMORY_KILOHERTZ = 36
    MEMORY_BUS_BITS = 37
    L2_BYTES = 38
    THREADS_PER_MULTIPROCESSOR = 39
    MAJOR = 75
    MINOR = 76
    SHARED_BYTES = 97


@dataclass(frozen=True)
class Device:
    """What the driver reports."""

    ordinal: int
    name: str
    architecture: int  # the compute capability times ten
    units: int  # multiprocessors
    threads_per_unit: int
    shared_bytes: int  # the most that one CTA can have
    l2_bytes: int
    peak_bytes_per_second: float
    driver_version: int
    handle: int

    @cached_property
    def context(self) -> int:
        """The primary one, which JAX uses too. It takes memory, so a GPU that is only asked about gets none."""
        context = c_void_p()
        call("cuDevicePrimaryCtxRetain", byref(context), self.handle)
        return context.value or 0

    @contextmanager
    def stream(self) -> Iterator[c_void_p]:
        """A new stream, with this device current while it lasts."""
        call("cuCtxPushCurrent_v2", c_void_p(self.context))
        stream = c_void_p()
        try:
            call("cuStreamCreate", byref(stream), _NON_BLOCKING_STREAM)
            yield stream
        finally:
            if stream:
                _library().cuStreamDestroy_v2(stream)
            _library().cuCtxPopCurrent_v2(byref(c_void_p()))


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise SetupError(
            f"no NVIDIA driver was found (libcuda.so.1). Install version 570 or later. {_USE_THE_CPU}"
        ) from None
    if status := library.cuInit(0):
        raise SetupError(
            f"the NVIDIA driver found no usable GPU ({_reason(library, status)}). "
            f"Check `nvidia-smi` and $CUDA_VISIBLE_DEVICES. {_USE_THE_CPU}"
        )
    return library


def _reason(library: ctypes.CDLL, status: int) -> str:
    text = ctypes.c_char_p()
    library.cuGetErrorString(status, byref(text))
    return text.value.decode() if text.value else f"error {status}"


def call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        error = OutOfMemoryError if status == _OUT_OF_MEMORY else InternalError
        raise error(f"{function} failed: {_reason(_library(), status)}")


def _query(function: str, *arguments: object) -> int:
    answer = c_int()
    call(function, byref(answer), *arguments)
    return answer.value


@cache
def get_device(ordinal: int) -> Device:
    count = _query("cuDeviceGetCount")
    if not 0 <= ordinal < count:
        raise SetupError(f"there is no GPU {ordinal}: the driver shows {count}. Check $CUDA_VISIBLE_DEVICES.")
    version = _query("cuDriverGetVersion")
    if version < _OLDEST_DRIVER:
        raise SetupError(f"the NVIDIA driver is too old. Install version 570 or later. {_USE_THE_CPU}")
    handle = _query("cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), handle)
    has = {attribute: _query("cuDeviceGetAttribute", attribute, handle) for attribute in _Attribute}
    architecture = 10 * has[_Attribute.MAJOR] + has[_Attribute.MINOR]
    if architecture < _OLDEST_ARCHITECTURE:
        raise SetupError(f"the {name.value.decode()} is too old: kernels need compute capability 8.0. {_USE_THE_CPU}")
    return Device(
        ordinal=ordinal,
        name=name.value.decode(),
        architecture=architecture,
        units=has[_Attribute.MULTIPROCESSORS],
        threads_per_unit=has[_Attribute.THREADS_PER_MULTIPROCESSOR],
        shared_bytes=has[_Attribute.SHARED_BYTES],
        l2_bytes=has[_Attribute.L2_BYTES],
        peak_bytes_per_second=2e3 * has[_Attribute.MEMORY_KILOHERTZ] * has[_Attribute.MEMORY_BUS_BITS] / 8,
        driver_version=version,
        handle=handle,
    )


def has_gpu() -> bool:
    try:
        get_device(0)
    except SetupError:
        return False
    return True


@contextmanager
def allocate(size: int) -> Iterator[int]:
    """The address of memory on the current device."""
    address = c_void_p()
    try:
        call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
    except OutOfMemoryError:
        raise OutOfMemoryError(f"the GPU has no room for the {size / 1e6:,.0f} MB that this run needs") from None
    try:
        yield address.value or 0
    finally:
        _library().cuMemFree_v2(address)


def copy(destination: int, source: int, size: int, stream: c_void_p) -> None:
    if size:
        call("cuMemcpyAsync", c_void_p(destination), c_void_p(source), c_size_t(size), stream)


def synchronize(stream: c_void_p) -> None:
    call("cuStreamSynchronize", stream)
