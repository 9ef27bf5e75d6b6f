"""Keeps a value that is both returned and used from being stored twice, once in each shape."""

from hlo.builder import Builder
from hlo.ir import Instruction, Module
from hlo.passes.options import Options
from hlo.shape import row_major


def bitcast_reshaped_results(module: Module, options: Options) -> bool:
    """Ensures that a result which is a reshape of an array with other users is a `bitcast`, which fusion leaves alone.

    Otherwise the reshape would join the array's kernel as one more result. A forward pass that returns what its
    gradient needs has many of these.
    """
    entry, root = module.entry, module.entry.root
    if root.opcode != "tuple":
        return False
    results = list(root.operands)
    for number, (result, stated) in enumerate(zip(root.operands, module.result_shape.elements)):
        source = _shared_source(result) if stated.layout == row_major(stated.rank) else None
        if source and options.allows("bitcast", result):
            results[number] = Builder(entry, result.metadata).op("bitcast", source, shape=result.shape)
    replaced = [old for old, new in zip(root.operands, results) if old is not new]
    root.set_operands(results)
    for old in replaced:
        entry.remove_if_dead(old)
    return bool(replaced)


def _shared_source(result: Instruction) -> Instruction | None:
    source, is_shared = result, len(result.users) > 1
    while source.opcode == "reshape":
        source = source.operands[0]
        is_shared |= len(source.users) > 1
    is_computed = source.opcode not in ("parameter", "constant") and source.shape.layout == row_major(source.shape.rank)
    return source if source is not result and is_shared and is_computed and source.shape.size > 1 else None
