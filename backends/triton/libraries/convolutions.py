"""Offers cuDNN for a fusion's convolution. Kernels of ours bring its operands into shape, and do what follows it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hlo.alignment import aligned
from hlo.attributes import PadDim
from hlo.backends.runtime.launcher import vendor
from hlo.backends.runtime.program import Argument, Call, ConvolutionCode, FusionCode, Ref
from hlo.backends.triton.generate import plain_code
from hlo.builder import Builder
from hlo.convolutions import RESULT, Layer, Role, as_layer
from hlo.ir import Instruction, post_order
from hlo.kernel.ir import Kernel, Load
from hlo.kernel.lower.kernel import lower
from hlo.kernel.lower.products import group_count, is_fast, window_and_features
from hlo.kernel.lower.region import Region, region_of
from hlo.passes.fusion.kinds import kernel_name
from hlo.passes.options import Options
from hlo.shape import Shape, array

_TYPES = ("bf16", "f16", "f32")
_MOST_SPATIAL_DIMS = 3
_FEWEST_FLOPS = 2**28  # below this, starting the library takes longer than it could save
_WORKSPACE_BYTES = 16 << 20
_PARTIAL_SUMS = 4  # of the gradient of the filters, for which the workspace has further room
_CHOICES = {"default": 2, "max-autotune": 12}  # of its heuristics, best first

_Placed = tuple[Kernel, dict[Ref, Ref]]  # a kernel, and where its arrays are that the fusion does not have


def convolution_candidates(fusion: Instruction, options: Options) -> Iterator[FusionCode]:
    body = fusion.attributes["calls"]
    products = [inner for inner in body.instructions if inner.opcode in ("dot", "convolution")]
    if len(products) != 1 or not _suits(products[0]) or vendor.path(ConvolutionCode.library) is None:
        return
    steps = _Steps(fusion, options)
    for choice in range(_CHOICES[options.mode]):
        yield steps.code(choice)


def _suits(op: Instruction) -> bool:
    if op.opcode != "convolution" or (layer := as_layer(op)) is None or len(layer.strides) > _MOST_SPATIAL_DIMS:
        return False
    summed = math.prod(window_and_features(op))
    is_plain = op.dtype.name in _TYPES and is_fast(op) and all(x.dtype is op.dtype for x in op.operands)
    fits = all(x.shape.size < 2**31 for x in (op, *op.operands))
    return is_plain and fits and summed > 1 and 2 * op.shape.size * summed >= _FEWEST_FLOPS


class _Steps:
    """Rewrites a copy of the fusion around the three arrays that the library takes, which have their channels minor."""

    def __init__(self, fusion: Instruction, options: Options) -> None:
        self._options, self._name = options, kernel_name(fusion)
        self._fusion = Instruction("fusion", fusion.shape, [x.clone(()) for x in fusion.operands], {})
        self._fusion.attributes["calls"] = self._body = fusion.attributes["calls"].clone()
        (self._op,) = (inner for inner in self._body.instructions if inner.opcode == "convolution")
        layer = as_layer(self._op)
        assert layer
        self._layer, self._builder = layer, Builder(self._body)
        arrays = [(*self._op.operands, self._op)[role.array] for role in layer.roles]
        self._padding, extras = _padding(layer, arrays, pads_channels=group_count(self._op) == 1)
        self._shapes = [_stored_shape(*parts) for parts in zip(arrays, layer.roles, extras)]
        self._scratch_bytes = 0
        self._before: list[_Placed] = []
        self._after: list[_Placed] = []
        sides = sorted(zip(layer.roles, extras, self._shapes), key=lambda side: side[0].array)
        refs = {side[0]: (self._read if side[0].array == RESULT else self._write)(*side) for side in sides}
        self._refs = [refs[role] for role in layer.roles]
        self._pack, self._epilogue = self._calls(self._before, "pack"), self._calls(self._after, "epilogue")

    def code(self, choice: int) -> FusionCode:
        layer, start = self._layer, self._scratch_bytes
        dims = [tuple(shape.dims[dim] for dim in role.dims) for shape, role in zip(self._shapes, layer.roles)]
        workspace = _WORKSPACE_BYTES + (4 * _PARTIAL_SUMS * math.prod(dims[1]) if layer.filters.array == RESULT else 0)
        arguments = (
            *(Argument(self._op.dtype.name, role.array == RESULT) for role in layer.roles),
            Argument("u8", True),
        )
        window = layer.strides, layer.dilations, self._padding
        code = ConvolutionCode("cudnn_convolution", arguments, tuple(dims), *window, workspace, choice)
        before, after = self._pack, self._epilogue
        calls = (*before.calls, Call(code, (*self._refs, Ref("scratch", start))), *after.calls)
        return FusionCode(calls, start + max(workspace, before.scratch_bytes, after.scratch_bytes))

    def _calls(self, kernels: Sequence[_Placed], suffix: str) -> FusionCode:
        """Their own scratch follows the three arrays, where the library's workspace is at other times."""
        calls, scratch = [], 0
        for kernel, moved in kernels:
            code = plain_code(kernel, f"{self._name}_{suffix}", self._options)
            scratch = max(scratch, code.scratch_bytes)
            for call in code.calls:
                refs = (
                    Ref("scratch", self._scratch_bytes + ref.number) if ref.role == "scratch" else moved.get(ref, ref)
                    for ref in call.arguments
                )
                calls.append(replace(call, arguments=tuple(refs)))
        return FusionCode(tuple(calls), scratch)

    def _write(self, role: Role, extra: Sequence[PadDim], shape: Shape) -> Ref:
        """Where the library finds an operand."""
        # As a root, an update would write only its own part.
        value = self._builder.op("copy", self._adjusted(self._op.operands[role.array], role, extra))
        inputs = region_of(self._fusion).inputs
        kernel = lower(Region(_members([value]), inputs, [value], [shape]))
        if source := _copied(kernel):
            return Ref("operand", source.buffer.number)
        self._before.append((kernel, {Ref("result", 0): (place := self._allocate(shape))}))
        return place

    def _read(self, role: Role, extra: Sequence[PadDim], shape: Shape) -> Ref:
        """Where the library puts its result."""
        raw = self._body.add(Instruction("parameter", shape))
        self._body.replace(self._op, self._adjusted(raw, role, [PadDim(-low, -high) for low, high, _ in extra]))
        whole = region_of(self._fusion)
        kernel = lower(Region(_members(whole.roots), {**whole.inputs, raw: shape}, whole.roots, whole.results))
        own = Ref("operand", len(whole.inputs))
        if (source := _copied(kernel)) and source.buffer.number == own.number:
            return Ref("result", 0)
        self._after.append((kernel, {own: (place := self._allocate(shape))}))
        return place

    def _adjusted(self, value: Instruction, role: Role, extra: Sequence[PadDim]) -> Instruction:
        if role == self._layer.filters and self._layer.flipped:
            value = self._builder.op("reverse", value, dimensions=tuple(sorted(role.dims[2:])))
        if not any(dim.low or dim.high for dim in extra):
            return value
        padding = tuple(extra[role.dims.index(dim)] for dim in range(len(extra)))
        return self._builder.op("pad", value, self._builder.constant(0, value.dtype), padding=padding)

    def _allocate(self, shape: Shape) -> Ref:
        place = Ref("scratch", self._scratch_bytes)
        self._scratch_bytes += aligned(shape.nbytes)
        return place


def _padding(
    layer: Layer, arrays: Sequence[Instruction], pads_channels: bool
) -> tuple[tuple[int, ...], list[list[PadDim]]]:
    """What the library pads the image by, alike at both ends, and what each array must be padded by beforehand."""
    image, filters, output = ([x.dims[dim] for dim in role.dims] for x, role in zip(arrays, layer.roles))
    own, extra = [], []
    for size, taps, count, stride, dilation, low in zip(
        image[2:], filters[2:], output[2:], layer.strides, layer.dilations, layer.padding
    ):
        high = (taps - 1) * dilation + (count - 1) * stride + 1 - size - low
        ends_alike = low >= 0 and 0 <= low - high < stride  # no further window fits in the difference
        own.append(low if ends_alike else max(min(low, high), 0))
        extra.append(PadDim(0, 0) if ends_alike else PadDim(low - own[-1], high - own[-1]))
    # The matrix units want whole vectors of channels, though there are kernels for pictures with four.
    vector, none = 16 // arrays[0].dtype.itemsize, PadDim(0, 0)
    c, k = (PadDim(0, -n % (4 if n <= 4 else vector) * pads_channels) for n in (image[1], output[1]))
    return tuple(own), [[none, c, *extra], [k, c, *[none] * len(extra)], [none, k, *[none] * len(extra)]]


def _stored_shape(value: Instruction, role: Role, extra: Sequence[PadDim]) -> Shape:
    added = {dim: padding.low + padding.high for dim, padding in zip(role.dims, extra)}
    major, channels, *spatial = role.dims
    return array(
        value.dtype, (size + added[dim] for dim, size in enumerate(value.dims)), (channels, *spatial[::-1], major)
    )


def _members(roots: Sequence[Instruction]) -> dict[Instruction, None]:
    return dict.fromkeys(op for op in post_order(roots, lambda op: op.operands) if op.opcode != "parameter")


def _copied(kernel: Kernel) -> Load | None:
    """The kernel's one load, if it only copies a whole array as it lies."""
    store, *others = kernel.stores
    load = store.value
    if others or not isinstance(load, Load) or load.guard or store.guard or store.atomic:
        return None
    return load if (load.address, load.buffer.size) == (store.address, store.buffer.size) else None
