"""Describes a program of GPU kernels to cuda.cc."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial
from pathlib import Path
from string import Template
from typing import NamedTuple

from hlo.backends.runtime.binary import Binary, TensorMapFormat
from hlo.backends.runtime.launcher import vendor
from hlo.backends.runtime.launcher.driver import Device
from hlo.backends.runtime.launcher.graph import Control, Needs, Node, Planner, Steer
from hlo.backends.runtime.launcher.stages import Stage, Stages
from hlo.backends.runtime.launcher.wire import Writer
from hlo.backends.runtime.program import Code, Launch, LibraryCode, Place, Program, TensorMap, TritonCode
from hlo.errors import InternalError

_UNIT_REGISTERS = 65536
_TF32 = 11  # a CUtensorMapDataType
_SMALL_TENSOR_BYTES = 128 * 1024
_LAST_DRIVER_TO_MISFLAG = 13010  # these mark a small tensor's TMA descriptor as large, which can read past its end


class _NodeKind(IntEnum):
    CALL = 0
    WHILE = 1
    SWITCH = 2
    LIBRARY_CALL = 3


class _ParameterKind(IntEnum):
    VALUE = 0
    CONDITION = 1
    ADDRESS = 2
    TENSOR_MAP = 3


class _Kernel(NamedTuple):
    name: str
    image: bytes
    threads: int
    shared_bytes: int


def describe(program: Program, device: Device, binaries: Mapping[Code, Binary]) -> bytes:
    planner = Planner(program, device, {code: _needs(binary, device) for code, binary in binaries.items()})
    stages = Stages(planner, program.steps)
    # An unrolled loop repeats its calls.
    distinct = {id(call): call for nodes in stages.graphs for call in _calls(nodes)}.values()
    library_calls = [call for call in distinct if isinstance(call, Launch) and isinstance(call.code, LibraryCode)]
    calls = [call for call in distinct if isinstance(call, Steer) or isinstance(call.code, TritonCode)]
    numbers = {id(call): (_NodeKind.CALL, number) for number, call in enumerate(calls)}
    numbers |= {id(call): (_NodeKind.LIBRARY_CALL, number) for number, call in enumerate(library_calls)}
    writer = _CallWriter(program, device, binaries)
    out = writer.out

    def write_node(node: Node) -> None:
        action = node.action
        if isinstance(action, Control):
            out.word(_NodeKind.WHILE if action.loops else _NodeKind.SWITCH, action.condition)
        else:
            out.word(*numbers[id(action)])
        out.word(node.early)
        out.words(node.follows)
        out.each(action.bodies if isinstance(action, Control) else (), lambda body: out.each(body, write_node))

    def write_stage(stage: Stage) -> None:
        out.word(stage.kind, stage.number)
        out.place(stage.tested)
        out.each(stage.sequences, lambda sequence: out.each(sequence, write_stage))

    out.word(planner.conditions)
    writer.write(calls)
    out.each(library_calls, partial(vendor.write_call, out))
    out.each(stages.graphs, lambda nodes: out.each(nodes, write_node))
    out.each(stages.main, write_stage)
    return out.finish()


def _needs(binary: Binary, device: Device) -> Needs:
    registers = binary.threads * (binary.registers + -binary.registers % 8)
    shares = (
        binary.threads / device.threads_per_unit,
        registers / _UNIT_REGISTERS,
        binary.shared_bytes / device.shared_bytes,
    )
    return Needs(max(shares), binary.shared_bytes)


def _calls(nodes: Sequence[Node]) -> Iterator[Launch | Steer]:
    for node in nodes:
        if isinstance(node.action, Control):
            for body in node.action.bodies:
                yield from _calls(body)
        else:
            yield node.action


class _CallWriter:
    """Writes the table of kernels, and then each call with its parameters."""

    def __init__(self, program: Program, device: Device, binaries: Mapping[Code, Binary]) -> None:
        self.out = Writer(program)
        self._device = device
        self._binaries = binaries

    def write(self, calls: Sequence[Launch | Steer]) -> None:
        kernels = [self._kernel(call) for call in calls]
        numbers = {kernel: number for number, kernel in enumerate(dict.fromkeys(kernels))}
        self.out.each(numbers, self._write_kernel)
        self.out.word(len(calls))
        for call, kernel in zip(calls, kernels):
            if isinstance(call, Steer):
                self.out.word(numbers[kernel], 1)
                self._write_steering(call)
            else:
                self.out.word(numbers[kernel], call.code.grid)
                self.out.each(list(self._parameters(call)), lambda write: write())

    def _kernel(self, call: Launch | Steer) -> _Kernel:
        device = self._device
        if isinstance(call, Steer):
            wait = "griddepcontrol.wait;" if device.architecture >= 90 else ""
            template = Template(Path(__file__).with_name("steer.ptx").read_text())
            return _Kernel("steer", template.substitute(target="sm_90" if wait else "sm_75", wait=wait).encode(), 1, 0)
        binary = self._binaries[call.code]
        if binary.shared_bytes > device.shared_bytes:
            raise InternalError(
                f"the kernel for {call.instruction} needs {binary.shared_bytes} bytes of shared memory, "
                f"and the {device.name} has {device.shared_bytes}"
            )
        return _Kernel(binary.name, binary.cubin, binary.threads, binary.shared_bytes)

    def _write_kernel(self, kernel: _Kernel) -> None:
        self.out.blob(kernel.name.encode())
        self.out.blob(kernel.image)
        self.out.word(kernel.threads, kernel.shared_bytes)

    def _write_steering(self, steer: Steer) -> None:
        self.out.word(4, _ParameterKind.CONDITION, steer.condition, _ParameterKind.ADDRESS)
        if steer.place is None:
            self.out.word(self.out.slots.counters, 8 * steer.condition)
        else:
            self.out.place(steer.place)
        self.out.word(_ParameterKind.VALUE, steer.mode, _ParameterKind.VALUE, steer.bound)

    def _parameters(self, launch: Launch) -> Iterator[Callable[[], None]]:
        """A writer for each parameter of the compiled kernel, of which a descriptor has several."""
        value = partial(partial, self.out.word, _ParameterKind.VALUE)
        forms = iter(self._binaries[launch.code].tensor_maps)
        for argument, place in zip(launch.code.arguments, launch.arguments, strict=True):
            if argument.tensor_map is None:
                yield partial(self.out.word, _ParameterKind.ADDRESS, self.out.slots.of(place), place.offset)
                continue
            form = next(forms, None)
            if form is None:
                raise InternalError(f"the kernel for {launch.instruction} uses TMA, which this GPU lacks")
            yield partial(self._write_tensor_map, place, argument.tensor_map, form)
            yield from map(value, (*argument.tensor_map.dims, *argument.tensor_map.strides))
        yield from (value(0), value(0))  # Triton appends two pointers to scratch memory, which our kernels never use

    def _write_tensor_map(self, place: Place, tensor: TensorMap, form: TensorMapFormat) -> None:
        size = form.element_bytes
        span = size * (1 + sum((dim - 1) * stride for dim, stride in zip(tensor.dims, tensor.strides)))
        misflagged = span <= _SMALL_TENSOR_BYTES and self._device.driver_version <= _LAST_DRIVER_TO_MISFLAG
        self.out.word(_ParameterKind.TENSOR_MAP, self.out.slots.of(place), place.offset + size * tensor.offset)
        self.out.word(_TF32 if tensor.rounds else form.element_type, form.swizzle, misflagged)
        self.out.words(tensor.dims[::-1])
        self.out.words([size * stride for stride in tensor.strides[-2::-1]] or [0])  # the driver wants no null array
        self.out.words(form.box[::-1])
