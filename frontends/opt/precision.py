"""Settles a mismatch between two runs by a third, in wider floats."""

from collections.abc import Sequence
from typing import NamedTuple

from hlo import dtypes
from hlo.attributes import Literal
from hlo.backends.reference import interpreter
from hlo.builder import Builder
from hlo.comparison import find_mismatch, relative_error
from hlo.dtypes import C64, C128, F32, F64, DType
from hlo.evaluate import Array
from hlo.ir import Module
from hlo.shape import Shape


class Errors(NamedTuple):
    """The worst relative errors against the wider run, in the results on which the two sides differ."""

    ours: float
    theirs: float
    excused: bool  # in each such result, ours is within the tolerance or is the nearer


def errors_against_wider_run(
    module: Module, inputs: Sequence[Array], ours: Sequence[Array], theirs: Sequence[Array], tolerance: float
) -> Errors | None:
    """None if there are no floats to widen."""
    types = {leaf.dtype for body in module.computations() for op in body.instructions for _, leaf in op.shape.leaves()}
    wider = {dtype: F32 for dtype in types if dtype.is_float and dtype.bits < 32}
    wider = wider or ({F32: F64, C64: C128} if F32 in types or C64 in types else {})
    if not wider:
        return None
    arrays = [x.astype(wider[dtype].numpy) if (dtype := dtypes.from_numpy(x.dtype)) in wider else x for x in inputs]
    exact = interpreter.load(_widened(module, wider))(arrays)
    pairs = [
        (relative_error(one, truth), relative_error(other, truth))
        for one, other, truth in zip(ours, theirs, exact, strict=True)
        if find_mismatch([one], [other], tolerance)
    ]
    excused = all(one <= max(other, tolerance) and one < float("inf") for one, other in pairs)
    return Errors(max(one for one, _ in pairs), max(other for _, other in pairs), excused)


def _widened(module: Module, wider: dict[DType, DType]) -> Module:
    """The same arithmetic in wider types. A conversion that the module asks for still rounds."""

    def widen(shape: Shape) -> Shape:
        return shape._replace(dtype=wider.get(shape.dtype, shape.dtype), elements=tuple(map(widen, shape.elements)))

    module = module.clone()
    module.result_shape = widen(module.result_shape)
    for computation in module.computations():
        build, before = Builder(computation), {op: op.shape for op in computation.instructions}
        for op in before:
            op.shape = widen(op.shape)
            if op.opcode == "constant" and before[op].dtype in wider:
                op.attributes["literal"] = Literal(op.attributes["literal"].value.astype(op.dtype.numpy))
        sources = {op: before[op.operands[0]] for op in before if op.opcode in ("convert", "bitcast-convert")}
        for op, source in sources.items():
            operand = op.operands[0] if op.opcode == "convert" else build.convert(op.operands[0], source.dtype)
            computation.replace(op, build.convert(build.op(op.opcode, operand, shape=before[op]), op.dtype))
    return module
