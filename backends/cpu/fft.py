"""The FFT routine on a CPU: one kernel for each dimension, whose threads share out the lines along it."""

import math
from collections.abc import Sequence

from hlo.backends.cpu.host import vector_bits
from hlo.backends.cpu.writer import settings, signature
from hlo.backends.runtime.program import Argument, Call, CCode, FusionCode, Ref
from hlo.dtypes import F32
from hlo.ir import Instruction
from hlo.passes.options import Options
from hlo.passes.target import Target
from hlo.shape import Shape

_GROUP = 8  # lines that stay together: pocketfft has one in each lane of a vector
_WORKER_ELEMENTS = 1 << 13  # fewer than this are not worth waking a thread

_Array = tuple[Ref, Shape]


def generate(op: Instruction, options: Options) -> FusionCode:
    kind, lengths = op.attributes["fft_type"], op.attributes["fft_length"]
    results = [(Ref("result", number), shape) for number, shape in enumerate(op.shape.elements)]
    source, spectrum, last = (Ref("operand", 0), op.operands[0].shape), results[0], len(lengths)
    name = "ifft" if kind.startswith("I") else "fft"
    passes = [(name, spectrum, spectrum, dimension) for dimension in range(1, last)]
    if kind == "IRFFT":
        passes.append(("irfft", spectrum if passes else source, results[-1], last))
    else:
        real_name = "rfft_n_odd" if lengths[-1] % 2 else "rfft_n_even"
        passes.insert(0, (real_name if kind == "RFFT" else name, source, spectrum, last))
    return FusionCode(tuple(_along(*each, last, options.target) for each in passes))


def _along(name: str, source: _Array, result: _Array, dimension: int, last: int, target: Target) -> Call:
    """The lines lie in planes. One call takes lines of one plane, which are evenly spaced."""
    shapes, dtype = (source[1], result[1]), result[1].dtype
    before, after = math.prod(shapes[0].dims[:dimension]), math.prod(shapes[0].dims[dimension + 1 : last + 1])
    planes, lines = (1, before) if after == 1 else (before, after)
    groups = -(-lines // _GROUP)

    def strides(of: int) -> Sequence[int]:
        return [math.prod(shape.dims[of + 1 :]) * dtype.itemsize for shape in shapes]

    between_planes, along = strides(dimension - 1), strides(dimension)
    between_lines = between_planes if after == 1 else strides(last)
    starts = [f"(char *)arguments[{n}] + plane * {between_planes[n]} + line * {between_lines[n]}" for n in range(2)]
    workers = max(min(planes * groups, target.units, shapes[0].size // _WORKER_ELEMENTS), 1)
    real, symbol = ("float", f"hlo_pocketfft_{name}_f") if dtype is F32 else ("double", f"hlo_pocketfft_{name}_d")
    text = f"""\
{settings(vector_bits(target) // 8, vector_bits(target) // 32)}
#include "kernel.h"

void *{symbol}[2];

{signature(name)} {{
  {real} scale = 1;
  const int64_t strides[] = {{{between_lines[0]}, 0, {between_lines[1]}, {along[0]}, {along[1]}}};
  for (int64_t group, end; claim(claimed, {planes * groups}, {-(-workers // 2)}, &group, &end);) {{
    while (group < end) {{
      int64_t plane = group / {groups}, line = group % {groups} * {_GROUP}, count = (end - group) * {_GROUP};
      if (count > {lines} - line) count = {lines} - line;
      void *arrays[] = {{{starts[0]}, &scale, {starts[1]}}};
      const int64_t sizes[] = {{count, {shapes[0].dims[dimension]}, {shapes[1].dims[dimension]}}};
      ((void (*)(void **, const int64_t *, const int64_t *, void *)){symbol}[0])(arrays, sizes, strides, {symbol}[1]);
      group += (count + {_GROUP - 1}) / {_GROUP};
    }}
  }}
}}
"""
    code = CCode(name, text, (Argument(dtype.name), Argument(dtype.name, written=True)), workers)
    return Call(code, (source[0], result[0]))
