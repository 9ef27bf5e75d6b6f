"""A program that the native launcher holds, and runs of it on NumPy arrays."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlo.backends.runtime.buffers import Bytes, Layout, aligned_empty, parameter_bytes
from hlo.backends.runtime.launcher import driver, library
from hlo.backends.runtime.program import Program
from hlo.errors import InternalError, OutOfMemoryError

_ids = itertools.count(1)


@dataclass(frozen=True)
class Session:
    """The memory of one run, with the arguments in it."""

    launch: Callable[[], None]  # may return before the work is done
    wait: Callable[[], None]
    result: Callable[[int], Bytes]
    reset: Callable[[], None]  # gives the donated parameters, which a run overwrites, their first values again


class LoadedProgram:
    """Serves every device of its platform. Kernels and graphs are freed once neither it nor XLA refers to them."""

    def __init__(
        self, program: Program, description: bytes, device: driver.Device | None, kernels: Sequence[ctypes.CDLL] = ()
    ) -> None:
        """`description` is from `cuda.describe` for the device, or else from `cpu.describe` for these `kernels`."""
        self.program = program
        self._kernels = kernels  # so that an equal program shares them
        self.platform: library.Platform = "cuda" if device else "cpu"
        self._device = device
        self._library = library.launcher(self.platform)
        self._id = next(_ids)
        self._handle = self._library.hlo_load(self._id, description)
        if not self._handle:
            raise OutOfMemoryError("the host has no room for the compiled program")
        weakref.finalize(self, self._library.hlo_release, self._handle).atexit = False

    @property
    def arena_bytes(self) -> int:
        """What a caller allocates for each run. With none it passes null: on a CPU the launcher has its own arenas."""
        return self.program.arena_bytes if self._device else 0

    @property
    def ffi_target(self) -> str:
        """For one `jax.ffi` call, whose operands are the parameters and whose results are the results and any arena."""
        return library.ffi_target(self.platform)

    @property
    def ffi_attributes(self) -> dict[str, Any]:
        return {"program": np.int64(self._id)}

    def run(self, arrays: Sequence[NDArray[Any]]) -> list[Bytes]:
        """The bytes of each result, from each parameter's elements in physical order. It changes no argument."""
        with self.session(arrays) as session:
            session.launch()
            return [session.result(number) for number in range(len(self.program.result_bytes))]

    @contextmanager
    def session(self, arrays: Sequence[NDArray[Any]]) -> Iterator[Session]:
        parameters = parameter_bytes(self.program, arrays)
        if self._device is None:
            yield self._host_session(parameters)
            return
        layout = Layout(self.program)
        with self._device.stream() as stream, driver.allocate(layout.size) as base:
            addresses = [base + offset for offset in layout.offsets]
            for address, data in zip(addresses, parameters):
                driver.copy(address, data.ctypes.data, data.size, stream)

            def result(number: int) -> Bytes:
                data = np.empty(self.program.result_bytes[number], np.uint8)
                driver.copy(data.ctypes.data, addresses[len(parameters) + number], data.size, stream)
                driver.synchronize(stream)
                return data

            def reset() -> None:
                for number, _ in self.program.aliases:
                    driver.copy(addresses[number], parameters[number].ctypes.data, parameters[number].size, stream)

            yield Session(self._launcher(addresses, stream), lambda: driver.synchronize(stream), result, reset)
            driver.synchronize(stream)

    def _host_session(self, parameters: list[Bytes]) -> Session:
        results = [aligned_empty(size) for size in self.program.result_bytes]

        def reset() -> None:
            for parameter, result in self.program.aliases:
                results[result][:] = parameters[parameter]

        reset()
        buffers = [*parameters, *results]
        launch = self._launcher([*(buffer.ctypes.data for buffer in buffers), 0], None)
        return Session(launch, lambda: None, lambda number: buffers[len(parameters) + number], reset)

    def _launcher(self, addresses: Sequence[int], stream: ctypes.c_void_p | None) -> Callable[[], None]:
        slots = (ctypes.c_void_p * len(addresses))(*addresses)
        return lambda: self.launch(slots, stream)

    def launch(self, slots: bytes | ctypes.Array[Any], stream: ctypes.c_void_p | int | None) -> None:
        """Runs on the caller's memory. `slots` holds the address of each parameter, each result and the arena."""
        message = ctypes.create_string_buffer(512)
        if status := self._library.hlo_run(self._handle, slots, stream, message, len(message)):
            raise (OutOfMemoryError if status == 1 else InternalError)(message.value.decode())
