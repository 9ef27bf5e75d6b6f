"""Names for kernels that say what they compute. They are made of opcodes alone, never of a module's own text."""

from hlo.ir import Instruction
from hlo.ops import ELEMENTWISE, OPS

_LEADING = (
    "convolution",
    "dot",
    "sort",
    "scatter",
    "reduce-window",
    "reduce",
    "dynamic-update-slice",
    "gather",
    "while",
)
_SHORT = {"dot": "matmul", "exponential": "exp", "dynamic-update-slice": "update_slice", "while": "loop"}
_MOVES = ("transpose", "concatenate", "pad", "reverse", "dynamic-slice", "slice", "iota")


def name_after_ops(fusion: Instruction) -> str:
    """Such as `matmul_tanh_add` or `reduce_exp_divide`: its heaviest ops, in the order in which they run."""
    body = fusion.attributes["calls"].post_order()
    if sum(op.opcode == "dot" for op in body) > 1 and (kind := _chain_name(body)):
        return kind
    opcodes = list(dict.fromkeys(op.opcode for op in body))
    leading = [opcode for opcode in _LEADING if opcode in opcodes][:2]
    arithmetic = sorted((o for o in opcodes if o in ELEMENTWISE), key=lambda o: (o == "convert", -OPS[o].flops))[:2]
    words = leading + [opcode for opcode in opcodes if opcode in arithmetic]
    words = words or [opcode for opcode in _MOVES if opcode in opcodes][:1] or ["copy" if fusion.operands else "fill"]
    return "_".join([*(_SHORT.get(word, word).replace("-", "_") for word in words), "kernel"])


def _chain_name(body: list[Instruction]) -> str | None:
    """For a product that feeds another. It is attention only if an exponential lies between them."""
    scores = _downstream(body, [op for op in body if op.opcode == "dot"])
    if not any(op.opcode == "dot" for op in scores):
        return None
    weights = _downstream(body, [op for op in scores if op.opcode in ("exponential", "exp2")])
    if not any(op.opcode == "dot" for op in weights):
        return "matmul_chain_kernel"
    is_forward = any(op.opcode == "reduce" for op in scores) or sum(op.opcode == "dot" for op in body) == 2
    return "attention_kernel" if is_forward else "attention_gradient_kernel"


def _downstream(body: list[Instruction], starts: list[Instruction]) -> set[Instruction]:
    found: set[Instruction] = set()
    for op in body:
        if any(operand in found or operand in starts for operand in op.operands):
            found.add(op)
    return found
