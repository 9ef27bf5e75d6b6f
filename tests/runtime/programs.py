"""Hand-written kernels and programs, in Triton and in C, for testing what runs them."""

import random
import textwrap
from collections.abc import Sequence

import numpy as np

from hlo.backends.interface import load_native
from hlo.backends.runtime.launcher import LoadedProgram
from hlo.backends.runtime.launcher.driver import Device
from hlo.backends.runtime.program import Argument, CCode, Code, Launch, Place, Program, Step, TensorMap, TritonCode

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice, gdc_wait, gdc_launch_dependents
"""


def triton_code(body: str, programs: int = 1, helpers: str = "", **arguments: str | Argument) -> TritonCode:
    """A kernel whose arguments are given by name and type. A type that ends in `!` is written."""
    source = f"{HEADER}\n{textwrap.dedent(helpers)}\n@triton.jit\ndef kernel({', '.join(arguments)}):\n"
    source += textwrap.indent("gdc_wait()\ngdc_launch_dependents()\n" + textwrap.dedent(body).strip() + "\n", "    ")
    described = [a if isinstance(a, Argument) else Argument(a.rstrip("!"), a[-1] == "!") for a in arguments.values()]
    return TritonCode("kernel", source, tuple(described), programs, dependent_launch=True)


def elementwise(language: str, expression: str, size: int, result: str = "s32") -> Code:
    """`out[i] = expression` of the s32 values `a` and `b`, which reads the same in both languages."""
    if language == "triton":
        body = f"""
            i = tl.program_id(0) * 256 + tl.arange(0, 256)
            a = tl.load(first + i, i < {size})
            b = tl.load(second + i, i < {size})
            tl.store(out + i, {expression}, i < {size})
        """
        return triton_code(body, -(-size // 256), first="s32", second="s32", out=f"{result}!")
    source = f"""
        #include <stdint.h>
        void kernel(void *const *arguments, int64_t worker, int64_t *claimed) {{
          for (int64_t i; (i = __atomic_fetch_add(claimed, 1, __ATOMIC_RELAXED)) < {size};) {{
            int32_t a = ((int32_t *)arguments[0])[i], b = ((int32_t *)arguments[1])[i];
            (({"uint8_t" if result == "pred" else "int32_t"} *)arguments[2])[i] = {expression};
          }}
        }}
    """
    return CCode("kernel", source, (Argument("s32"), Argument("s32"), Argument(result, True)), -(-size // 256))


def assign(
    language: str, out: Place, expression: str, a: Place, b: Place, size: int = 1, result: str = "s32"
) -> Launch:
    sizes = (4 * size, 4 * size, size if result == "pred" else 4 * size)
    return Launch(elementwise(language, expression, size, result), (a, b, out), expression, sizes)


def program(
    steps: Sequence[Step],
    parameters: Sequence[int],
    results: Sequence[int],
    arena: int = 0,
    constants: bytes = b"",
    aliases: Sequence[tuple[int, int]] = (),
) -> Program:
    return Program(tuple(steps), tuple(parameters), tuple(results), tuple(aliases), arena, constants)


def parameter(number: int) -> Place:
    return Place("parameter", number)


def result(number: int) -> Place:
    return Place("result", number)


def arena(offset: int) -> Place:
    return Place("arena", 0, offset)


def descriptor_matmul(m: int, n: int, k: int) -> Program:
    """A bf16 product through TMA descriptors, in tiles of 64 that need not divide the sizes."""

    def matrix(rows: int, columns: int, written: bool = False) -> Argument:
        return Argument("bf16", written, TensorMap(0, (rows, columns), (columns, 1), (64, 64)))

    across = -(-n // 64)
    body = f"""
        row = tl.program_id(0) // {across} * 64
        column = tl.program_id(0) % {across} * 64
        total = tl.zeros([64, 64], tl.float32)
        for step in range(0, {k}, 64):
            total = tl.dot(a.load([row, step]), b.load([step, column]), total)
        out.store([row, column], total.to(tl.bfloat16))
    """
    code = triton_code(body, -(-m // 64) * across, a=matrix(m, k), b=matrix(k, n), out=matrix(m, n, True))
    launch = Launch(code, (parameter(0), parameter(1), result(0)), "matmul")
    return program([launch], [2 * m * k, 2 * k * n], [2 * m * n])


def random_dataflow(language: str, rng: random.Random) -> tuple[Program, np.ndarray, np.ndarray]:
    """Launches that read and write overlapping ranges of one donated array. Also its values, before and after."""
    size, blocks = 128, 60
    values = np.arange(size * blocks // 2 + size, dtype=np.int32)
    expected, steps = values.copy(), []
    while len(steps) < 120:
        a, b, out = (rng.randrange(blocks) * size // 2 for _ in range(3))
        if all(abs(out - source) != size // 2 for source in (a, b)):  # a kernel may not race with itself
            places = [Place(rng.choice(["parameter", "result"]), 0, 4 * start) for start in (out, a, b)]
            steps.append(assign(language, places[0], "(3 * a + b) & 0xFFFFF", *places[1:], size))
            expected[out : out + size] = (3 * expected[a : a + size] + expected[b : b + size]) & 0xFFFFF
    return program(steps, [values.nbytes], [values.nbytes], aliases=[(0, 0)]), values, expected


def load(described: Program) -> LoadedProgram:
    """Into the launcher that its kernels are for."""
    return load_native("cpu" if all(isinstance(code, CCode) for code in described.codes) else "triton", described)


H100_DEVICE = Device(0, "H100", 90, 132, 2048, 227 << 10, 50 << 20, 3.35e12, 13000, 0)
