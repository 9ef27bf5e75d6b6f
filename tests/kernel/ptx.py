"""Runs a block of our inline PTX in NumPy, with one thread for each element of its operands' rows."""

import operator
import re

import numpy as np

TYPES = {"f32": "f4", "f64": "f8", "b32": "u4", "u32": "u4", "b64": "u8", "u64": "u8", "s64": "i8"}
COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "ge")},
    "ltu": lambda a, b: ~(a >= b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def fma(a, b, c):
    """The sum is rounded to odd in f64, so that the second rounding gives the nearest f32."""
    product, c = a.astype("f8") * b, c.astype("f8")
    total = product + c
    error = product - (total - (total - product)) + (c - (total - product))
    is_off = np.isfinite(total) & (error != 0) & (total.view("u8") % 2 == 0)
    return np.where(is_off, np.nextafter(total, np.copysign(np.inf, error)), total)


def flushed(x):
    return np.where(np.abs(x) < np.finfo("f4").tiny, 0 * x, x).astype("f8")


def wide(x):
    return x.astype("u8")


INSTRUCTIONS = {
    **{"abs": np.abs, "neg": np.negative, "max": np.fmax, "min": np.fmin, "mov": np.positive, "cvt": np.positive},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "fma": fma, "shl": np.left_shift, "shr": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": lambda x: flushed(1 / flushed(x)),
    "rsqrt": lambda x: 1 / np.sqrt(flushed(x)),
    "ex2": lambda x: flushed(np.exp2(flushed(x))),
    "mul.wide": lambda a, b: wide(a) * b,
    "mad.wide": lambda a, b, c: wide(a) * b + c,
    "shf": lambda low, high, count: (wide(high) << 32 | low) << count % 32 >> 32,
}


def run(block, *operands):
    """The result's bits. Each operand's length is a multiple of the block's count of elements."""
    columns = [column for x in operands for column in x.view("u4").reshape(-1, block.elements).T]
    registers = {f"${block.elements + n}": wide(column) for n, column in enumerate(columns)}
    active, waiting = np.ones(len(columns[0]), bool), {}
    with np.errstate(all="ignore"):
        for statement in re.split(r";|(?<=:)", block.text.partition("{")[2].rpartition("}")[0]):
            guard, opcode, names = re.fullmatch(r"\s*(?:@(\w+) )?(\S*) ?(.*)", statement).groups()
            runs = active & registers[guard] if guard else active
            if opcode.endswith(":"):
                active = active | waiting[opcode[:-1]]
            elif opcode == "bra":
                active, waiting[names] = active & ~runs, runs
            elif opcode not in ("", ".reg"):
                result, *sources = re.findall(r"[^{}, ]+", names)
                value = evaluate(opcode.split("."), [value_of(name, registers) for name in sources])
                registers[result] = np.where(runs, value, registers.get(result, value))
    return np.stack([registers[f"${n}"] for n in range(block.elements)], 1).ravel()


def value_of(name, registers):
    if not name[0].isdigit():
        return registers[name]
    return np.array([int(name[2:], 16) if name[:2] in ("0f", "0d") else int(name, 0)], "u8")


def evaluate(words, sources):
    def typed(bits, kind=TYPES[words[-1]]):
        return bits.astype(f"u{kind[1]}").view(kind)

    if words[0] == "selp":
        return np.where(sources[2], *sources[:2])
    if words[0] == "setp":
        holds = COMPARISONS[words[1]](*map(typed, sources[:2]))
        return holds | sources[2] if "or" in words else holds
    if words == ["mov", "b64"]:
        return sources[0] | sources[1] << 32
    if "wide" in words:
        return INSTRUCTIONS[f"{words[0]}.wide"](*map(typed, sources[:2]), *sources[2:])
    kind = TYPES[words[-2 if words[0] == "cvt" else -1]]
    return wide(INSTRUCTIONS[words[0]](*map(typed, sources)).astype(kind).view(f"u{kind[1]}"))
