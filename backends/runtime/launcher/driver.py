"""The NVIDIA driver from Python: what a device is, and the memory and streams for runs that do not come through JAX."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property

from hlo.errors import InternalError, OutOfMemoryError, SetupError
from hlo.passes.options import H100, Target

_OLDEST_DRIVER = 12080  # the first with switch nodes in graphs
_OLDEST_ARCHITECTURE = 80
_OUT_OF_MEMORY = 2
_NON_BLOCKING_STREAM = 1
_USE_THE_CPU = 'Or run on the CPU with backend="cpu".'


class _Attribute(IntEnum):
    MULTIPROCESSORS = 16
    MEMORY_KILOHERTZ = 36
    MEMORY_BUS_BITS = 37
    MAJOR = 75
    MINOR = 76
    SHARED_BYTES = 97


@dataclass(frozen=True)
class Device:
    name: str
    target: Target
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
    target = _target(
        ordinal, {attribute: _query("cuDeviceGetAttribute", attribute, handle) for attribute in _Attribute}
    )
    if target.architecture < _OLDEST_ARCHITECTURE:
        raise SetupError(f"the {name.value.decode()} is too old: kernels need compute capability 8.0. {_USE_THE_CPU}")
    return Device(name.value.decode(), target, version, handle)


def _target(ordinal: int, attributes: dict[_Attribute, int]) -> Target:
    """Rates are scaled from the H100's measured ones. They only rank one plan against another."""
    architecture = 10 * attributes[_Attribute.MAJOR] + attributes[_Attribute.MINOR]
    units = attributes[_Attribute.MULTIPROCESSORS]
    peak_bytes = 2e3 * attributes[_Attribute.MEMORY_KILOHERTZ] * attributes[_Attribute.MEMORY_BUS_BITS] / 8
    matrix_share = {80: 0.5, 90: 1.0, 100: 2.0, 103: 2.0}.get(architecture, 0.25)
    return replace(
        H100,
        architecture=architecture,
        units=units,
        bytes_per_second=round(0.9 * peak_bytes, -11) or H100.bytes_per_second,
        ops_per_second=H100.ops_per_second * units / H100.units,
        matrix_flops_per_second=H100.matrix_flops_per_second * matrix_share * units / H100.units,
        local_bytes=attributes[_Attribute.SHARED_BYTES],
        device=ordinal,
    )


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
