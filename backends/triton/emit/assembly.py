"""What Triton cannot say by itself, as inline PTX.

A block may start with a comment that names the one instruction whose result it has, for the interpreter to run.
"""

from hlo.dtypes import DType

_WORD_BITS = 32
_MOST_SCALED_AT_ONCE = 64


def in_registers(tile: str, dtype: DType) -> str:
    """The tile itself. As it no longer comes straight from a load, the matrix units take it from registers."""
    return _block("/*mov*/ mov.b32 $0, $1;", "=r,r", [tile], f"{tile}.dtype", _WORD_BITS // dtype.bits)


def special_unit(instruction: str, x: str) -> str:
    """One f32 instruction of the special function unit."""
    return _block(f"{instruction}.f32 $0, $1;", "=f,f", [x], "tl.float32", 1)


def nearest_tf32(tile: str) -> str:
    return _block("cvt.rna.tf32.f32 $0, $1;", "=r,r", [tile], "tl.float32", 1)


def masked_xor(x: str, mask: str, bits: str) -> str:
    """`x & mask ^ bits` of u32. For two constants ptxas would take two instructions, and not put one in a register."""
    return _block("lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", [x, mask, bits], "tl.uint32", 1)


def scaled_unless_one(tile: str, scales: str, per_thread: int) -> str:
    """The product of two f32 tiles. A warp whose scales are all one jumps over the multiplications."""
    count = min(per_thread, _MOST_SCALED_AT_ONCE)
    lines = [f".reg .pred p<{2 * count}>;"]
    # Most of a thread's scales are one and the same register, and in a balanced tree ptxas merges their tests.
    lines += [f"setp.neu.f32 p{count + n}, ${2 * count + n}, 1.0;" for n in range(count)]
    lines += [f"or.pred p{n}, p{2 * n}, p{2 * n + 1};" for n in range(count - 1, 0, -1)]
    lines += ["vote.sync.any.pred p0, p1, 0xffffffff;", "@!p0 bra.uni SCALED;"]
    lines += [f"mul.rn.f32 ${n}, ${n}, ${2 * count + n};" for n in range(count)]
    registers = ",".join(["=f"] * count + [str(n) for n in range(count)] + ["f"] * count)
    return _block(f"/*mul*/ {{ {' '.join(lines)} SCALED: }}", registers, [tile, scales], "tl.float32", count)


def _block(text: str, registers: str, operands: list[str], dtype: str, pack: int) -> str:
    return f'tl.inline_asm_elementwise("{text}", "{registers}", [{", ".join(operands)}], {dtype}, True, {pack})'
