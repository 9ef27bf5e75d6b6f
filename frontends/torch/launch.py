"""Runs an executable on PyTorch's tensors, with its allocator and on its current stream."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

from hlo.backends.interface import load_native, platform_of
from hlo.backends.runtime.executable import Executable
from hlo.backends.runtime.launcher import driver
from hlo.errors import ArgumentError
from hlo.evaluate import Array
from hlo.frontends.torch.lowering import Interface
from hlo.frontends.torch.tensors import TensorType, Window, window_of

_MISALIGNED = 15  # a GPU's kernels load 16 aligned bytes at a time. A CPU's take any address, as mapped weights need

_address, _view = Tensor.data_ptr, guards._reinterpret_tensor

Watcher = Callable[[Sequence[Tensor], Sequence[Tensor]], None]


class Launch:
    """Call it with a list of arguments that have the stated strides. Those on other devices are `foreign`."""

    def __init__(
        self,
        executable: Executable,
        interface: Interface,
        device: torch.device,
        foreign: Sequence[int] = (),
    ) -> None:
        self.executable, self.interface, self.device = executable, interface, device
        self.watcher: Watcher | None = None  # sees the parameters and the results of each call
        parameters = interface.parameters
        self._arguments = [parameter.argument for parameter in parameters]
        self._irregular = [
            (number, parameter.type, None if parameter.type.is_dense else window_of(parameter.type))
            for number, parameter in enumerate(parameters)
            if parameter.argument in foreign or parameter.is_copied or not parameter.type.is_dense
        ]
        donated = {alias.output[0]: alias.parameter for alias in executable.source.aliases} if executable.source else {}
        self._donated = list(donated.items())
        self._allocations = [
            None if number in donated else (held.sizes, (held if held.is_dense else held.packed()).strides, held.dtype)
            for number, held in enumerate(interface.results)
        ]
        self._sparse = [n for n, held in enumerate(interface.results) if not held.is_dense]
        self._empty = guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu
        self._run = self._native() if platform_of(executable.backend) == device.type else self._through_numpy

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        on_gpu = self.device.type == "cuda"
        if on_gpu and torch._C._cuda_getDevice() != self.device.index:
            with torch.cuda.device(self.device):
                return self(arguments)
        inputs = self.inputs(arguments)
        empty = self._empty
        results = [each and empty(*each) for each in self._allocations]
        addresses = list(map(_address, inputs))
        if on_gpu and reduce(or_, addresses, 0) & _MISALIGNED:
            inputs = [x.clone() if address & _MISALIGNED else x for x, address in zip(inputs, addresses)]
            addresses = list(map(_address, inputs))
        for result, parameter in self._donated:
            results[result] = inputs[parameter]
        if results:
            self._run(inputs, results, addresses)
        if self.watcher:
            self.watcher(inputs, results)
        return self._outputs(arguments, results)

    def inputs(self, arguments: Sequence[Any]) -> list[Tensor]:
        """For each parameter, a dense tensor whose memory is that array."""
        inputs = [arguments[number] for number in self._arguments]
        for number, held, window in self._irregular:
            inputs[number] = self._as_array(inputs[number], held, window)
        return inputs

    def _as_array(self, x: Tensor, held: TensorType, window: Window | None) -> Tensor:
        if x.device != self.device and not held.sizes and x.is_cpu:
            return torch.full((), x.item(), dtype=x.dtype, device=self.device)  # a copy would wait for the stream
        if window is None:
            return torch.empty_strided(held.sizes, held.strides, dtype=x.dtype, device=self.device).copy_(x.detach())
        size, start = math.prod(window.dims), x.storage_offset() - window.lead
        if x.device == self.device and start >= 0 and (start + size) * x.itemsize <= x.untyped_storage().nbytes():
            return _view(x, (size,), (1,), -window.lead)
        array = torch.empty(size, dtype=x.dtype, device=self.device)
        _copy_into(array.as_strided(held.sizes, held.strides, window.lead), x)
        return array

    def _outputs(self, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        for result, argument in self.interface.updates:
            if results[result] is not arguments[argument]:
                arguments[argument].data.copy_(results[result])
        for number in self._sparse:
            results[number] = with_strides(results[number], self.interface.results[number])
        sources = [*arguments, *results]
        return [
            output and (sources[output[0]] if (view := output[1]) is None else _view(sources[output[0]], *view[1:]))
            for output in self.interface.outputs
        ]

    def _native(self) -> Callable[[list[Tensor], list[Tensor], list[int]], None]:
        program, index, empty = self.executable.program, self.device.index, self._empty
        assert program is not None
        on_gpu = self.device.type == "cuda"
        loaded = load_native(self.executable.backend, program, index or 0)
        pack = struct.Struct(f"{len(program.parameter_bytes) + len(program.result_bytes) + 1}P").pack
        arena_sizes = (loaded.arena_bytes,)
        context = ctypes.c_void_p(driver.get_device(index).context) if on_gpu else None

        def run(inputs: list[Tensor], results: list[Tensor], addresses: list[int]) -> None:
            if context is None:
                return loaded.launch(pack(*addresses, *map(_address, results), 0), None)
            arena = empty(arena_sizes, (1,), torch.uint8)
            slots = pack(*addresses, *map(_address, results), _address(arena))
            # Autograd's threads start with no context, and the default stream names none.
            driver.call("cuCtxSetCurrent", context)
            return loaded.launch(slots, torch._C._cuda_getCurrentRawStream(index))

        return run

    def _through_numpy(self, inputs: list[Tensor], results: list[Tensor], addresses: list[int]) -> None:
        if self.device.type != "cpu":
            raise ArgumentError(f"the {self.executable.backend} back end takes CPU tensors, not {self.device} ones")
        for result, values in zip(results, self.executable(*self.as_numpy(inputs))):
            _memory_of(result).numpy()[:] = memoryview(values.tobytes())

    def as_numpy(self, inputs: Sequence[Tensor]) -> list[Array]:
        shapes = self.executable.signature.parameters
        return [_memory_of(x).cpu().numpy().view(s.dtype.numpy).reshape(s.dims) for x, s in zip(inputs, shapes)]


def _memory_of(dense: Tensor) -> Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _copy_into(target: Tensor, source: Tensor) -> None:
    """The target may be expanded."""
    first = tuple(slice(None if stride else 1) for stride in target.stride())
    target[first].copy_(source.detach()[first])


def with_strides(x: Tensor, held: TensorType) -> Tensor:
    """`x` itself if it has these strides, and otherwise a copy."""
    if all(size <= 1 or own == stated for size, own, stated in zip(held.sizes, x.stride(), held.strides)):
        return x
    copy = torch.empty_strided(held.sizes, held.strides, dtype=x.dtype, device=x.device)
    _copy_into(copy, x)
    return copy
