"""What we do to collectives before XLA gets them back: the rewrites that it could no longer make across a cut."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from hlo.attributes import Verbatim
from hlo.builder import Builder
from hlo.errors import UnsupportedError
from hlo.evaluate import Value, evaluate_instruction
from hlo.ir import Computation, Instruction, Module, post_order
from hlo.ops import ELEMENTWISE

GROUPED = frozenset({"all-gather", "all-reduce", "all-to-all", "collective-broadcast", "reduce-scatter"})
COLLECTIVES = GROUPED | {"collective-permute", "ragged-all-to-all", "partition-id", "replica-id"}

Devices = NDArray[np.int64]

_IOTA = re.compile(r"\[([\d,]+)\](?:T\(([\d,]+)\))?")
_AXIS = re.compile(r"'([^']*)'(?::\((\d+)\)(\d+))?")
_INDEX_OPS = ELEMENTWISE | {"constant", "dynamic-slice", "iota", "partition-id", "reshape"}


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _read_devices(text: str) -> Devices:
    """An array of device numbers as XLA prints it: `[2,2]<=[2,2]T(1,0)`, or `[2,2]0,2,1,3`."""
    shape, _, order = text.partition("]")
    return _read_order(order.removeprefix("<=")).reshape(_integers(shape))


def _read_order(text: str) -> Devices:
    if not (iota := _IOTA.match(text)):
        return np.array(_integers(text))
    dims = _integers(iota[1])
    return np.arange(math.prod(dims)).reshape(dims).transpose(_integers(iota[2]) if iota[2] else range(len(dims)))


def replica_groups(op: Instruction) -> list[list[int]]:
    """The devices of each group, in order. No group at all stands for one of every device."""
    text: str = op.attributes["replica_groups"].text if "replica_groups" in op.attributes else "{}"
    if text.startswith("{"):
        return [_integers(group) for group in re.findall(r"\{([\d, ]+)\}", text)]
    if text.startswith("["):
        return _read_devices(text).tolist()  # type: ignore[no-any-return]
    if "device_ids" in op.attributes:  # the parser takes the rest of this spelling for another attribute
        text += f" device_ids={op.attributes['device_ids'].text}"
    if not (found := re.fullmatch(r"mesh\[(.*)\](?:,? device_ids=\((.*)\))? ?\{(.*)\}", text)):
        raise UnsupportedError(f"cannot read the replica groups of {op.describe()}: {text}")
    return _groups_along_axes(*found.groups())


def _groups_along_axes(mesh: str, order: str | None, axes: str) -> list[list[int]]:
    """`'x':(2)4` is the factor 4 of the axis x that comes after a factor 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    count = math.prod(sizes.values())
    coordinates = dict(zip(sizes, np.unravel_index(np.arange(count), tuple(sizes.values()))))
    strides = {name: math.prod(list(sizes.values())[number + 1 :]) for number, name in enumerate(sizes)}
    first, position, members = np.arange(count), np.zeros(count, int), 1
    for name, before, factor in _AXIS.findall(axes):
        size = int(factor or sizes[name])
        step = sizes[name] // (int(before or 1) * size)
        digit = coordinates[name] // step % size
        first, position, members = first - digit * step * strides[name], position * size + digit, members * size
    devices = _read_order(order).reshape(-1) if order else np.arange(count)
    return devices[np.lexsort((position, first))].reshape(-1, members).tolist()


def _set_groups(op: Instruction, groups: list[list[int]]) -> None:
    op.attributes.pop("device_ids", None)
    op.attributes["replica_groups"] = Verbatim(str(groups).replace("[", "{").replace("]", "}").replace(" ", ""))


def simplify_collectives(module: Module, devices: int | None) -> None:
    """Ensures: groups are spelled out, none is of one device, and equal collectives have equal attributes.

    `devices` is how many run the module, if that is known.
    """
    for computation in module.computations():
        for op in computation.post_order():
            if op.opcode not in COLLECTIVES:
                continue
            if "channel_id" in op.attributes:
                op.attributes["channel_id"] = 1  # it only says that the groups are of partitions
            groups = replica_groups(op)
            if groups:
                _set_groups(op, groups)
            if devices == 1 or (groups and max(map(len, groups)) == 1):
                _remove_trivial(computation, op)


def _remove_trivial(computation: Computation, op: Instruction) -> None:
    build = Builder(computation, op.metadata)
    if not op.operands:
        computation.replace(op, build.constant(0, op.dtype))
    elif op.opcode in GROUPED:
        computation.replace(op, build.op("tuple", *op.operands) if op.shape.is_tuple else op.operands[0])
    elif op.opcode == "collective-permute":
        has_source = bool(_integers(op.attributes["source_target_pairs"].text))
        computation.replace(op, op.operands[0] if has_source else build.splat_like(op, 0))


def create_reduce_scatters(module: Module) -> None:
    """dynamic-slice(all-reduce(x)) -> reduce-scatter(x), where each device of a group keeps another piece."""
    known: dict[tuple[Instruction, int], Value] = {}
    for computation in module.computations():
        for op in computation.post_order():
            total = op.operands[0] if op.opcode == "dynamic-slice" else None
            if total is None or total.opcode != "all-reduce" or len(total.users) > 1 or total is computation.root:
                continue
            sliced = [dim for dim, size in enumerate(op.dims) if size != total.dims[dim]]
            if len(sliced) != 1 or not total.attributes.get("use_global_device_ids"):
                continue
            if groups := _groups_in_order_of_pieces(op, sliced[0], known):
                attributes = total.attributes | {"dimensions": tuple(sliced)}
                scatter = Instruction("reduce-scatter", op.shape, total.operands, attributes, total.metadata)
                _set_groups(scatter, groups)
                computation.replace(op, computation.add(scatter))


def _groups_in_order_of_pieces(
    piece: Instruction, dim: int, known: dict[tuple[Instruction, int], Value]
) -> list[list[int]] | None:
    total, start = piece.operands[0], piece.operands[1 + dim]
    steps = post_order([start], lambda op: op.operands if op.opcode in _INDEX_OPS else ())
    if any(op.opcode not in _INDEX_OPS for op in steps):
        return None

    def start_on(device: int) -> int:
        for op in steps:
            if (op, device) not in known:
                is_id, operands = op.opcode == "partition-id", [known[operand, device] for operand in op.operands]
                known[op, device] = np.array(device, np.uint32) if is_id else evaluate_instruction(op, operands)
        return int(np.asarray(known[start, device]))

    groups = [sorted(group, key=start_on) for group in replica_groups(total)]
    starts = list(range(0, total.dims[dim], piece.dims[dim]))
    fits = total.dims[dim] % piece.dims[dim] == 0 and all(list(map(start_on, group)) == starts for group in groups)
    return groups if fits else None
