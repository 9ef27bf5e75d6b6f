"""Library routines for a batch of small real matrices, with one matrix in each lane of a vector.

LAPACK spends most of such a call on branches and on calls of its own. The conventions are still its, so columns are
contiguous: `a[j][i]` is row i of column j.
"""

from __future__ import annotations

from string import Template

import numpy as np

from hlo.alignment import aligned
from hlo.backends.cpu.host import vector_bits
from hlo.backends.cpu.writer import settings, signature
from hlo.backends.runtime.program import Argument, Call, CCode, FusionCode, Ref
from hlo.dtypes import F32
from hlo.ir import Instruction
from hlo.passes.expand.matrices.rolled import MOST_SWEEPS
from hlo.passes.target import Target
from hlo.routines import is_complex, routine_name, volume

_LARGEST_SIDE = 32
_JACOBI_ROWS_PER_LANE = 4  # Jacobi's method does several times LAPACK's work, which the lanes have to make up for
_WORKER_WORK = 1 << 16  # less than this is not worth waking a thread

# The lanes past the end of the batch repeat its last item. Columns are padded, to spread a row over the cache's sets.
_FRAME = """\
#include "kernel.h"

$signature {
  enum { M = $rows, N = $columns };
  $vector (*a)[M + 1] = (void *)((char *)arguments[$scratch] + worker * $room), (*q)[M + 1] = a + N;
  const $vector zero = {0}, one = splat($vector, 1), tiny = splat($vector, $tiny);
  for (int64_t tile, end; claim(claimed, $tiles, $workers, &tile, &end);) for (; tile < end; ++tile) {
    int64_t first = tile * LANES, count = smaller(LANES, $batch - first);
    $real (*matrices)[N][M] = ($real (*)[N][M])arguments[$operands] + first;
    for (int j = 0; j < N; ++j) each_lane(LANES) for (int i = 0; i < M; ++i) {
      a[j][i][lane] = matrices[smaller(lane, count - 1)][j][i];
    }
$body
  }
}
"""


def _store(name: str, column: str = "j") -> str:
    return f"""\
    for (int j = 0; j < N; ++j) each_lane(count) for (int i = 0; i < M; ++i) {{
      matrices[lane][{column}][i] = {name}[j][i][lane];
    }}"""


def _size(x: str) -> str:
    return f"($vector)(($bits){x} & splat($bits, $magnitude_mask))"


# A power of two near `largest`. Dividing by it is exact, and keeps squares within range.
_UNIT = "at_most_$vector(one / tiny, at_least_$vector(tiny, ($vector)(($bits)largest & splat($bits, $exponent_mask))))"

# A pivot that is not positive makes every later one NaN or negative.
_POTRF = f"""\
    $vector square;
    for (int k = 0; k < N; ++k) {{
      a[k][k] = sqrt_$vector(square = a[k][k]);
      $vector reciprocal = one / a[k][k];
      for (int i = k + 1; i < N; ++i) a[k][i] *= reciprocal;
      for (int j = k + 1; j < N; ++j) {{
        $vector weight = -a[k][j];
        for (int i = j; i < N; ++i) a[j][i] = fma_$vector(weight, a[k][i], a[j][i]);
      }}
    }}
    each_lane(count) ((int32_t *)arguments[2])[first + lane] = !(square[lane] > 0);
{_store("a")}"""

# A column with no pivot is left as it is.
_GETRF = f"""\
    int32_t (*pivots)[$rank] = (int32_t (*)[$rank])arguments[2] + first, order[LANES][M];
    each_lane(LANES) for (int i = 0; i < M; ++i) order[lane][i] = i;
    for (int k = 0; k < $rank; ++k) {{
      $vector largest = {_size("a[k][k]")}, row = splat($vector, k);
      for (int i = k + 1; i < M; ++i) {{
        $vector size = {_size("a[k][i]")};
        $bits is_larger = ($bits)(size > largest);
        largest = blend_$vector(is_larger, size, largest), row = blend_$vector(is_larger, splat($vector, i), row);
      }}
      each_lane(count) {{
        int i = row[lane], moved = order[lane][i];
        pivots[lane][k] = i + 1, order[lane][i] = order[lane][k], order[lane][k] = moved;
        if (i != k) for (int j = 0; j < N; ++j) {{
          $real entry = a[j][i][lane];
          a[j][i][lane] = a[j][k][lane], a[j][k][lane] = entry;
        }}
      }}
      $vector pivot = blend_$vector(($bits)(a[k][k] == zero), one, a[k][k]);
      for (int i = k + 1; i < M; ++i) a[k][i] /= pivot;
      for (int j = k + 1; j < N; ++j) {{
        $vector weight = -a[j][k];
        for (int i = k + 1; i < M; ++i) a[j][i] = fma_$vector(weight, a[k][i], a[j][i]);
      }}
    }}
    each_lane(count) for (int i = 0; i < M; ++i) ((int32_t *)arguments[3])[(first + lane) * M + i] = order[lane][i];
{_store("a")}"""


def _trsm(op: Instruction) -> str:
    """By substitution, with a system for each column of a left solve's result or each row of a right one's."""
    is_left = op.attributes["left_side"]
    is_transposed = is_left != (op.attributes["transpose_a"] == "NO_TRANSPOSE")
    size, systems, unknown = ("M", "N", "a[j][{}]") if is_left else ("N", "M", "a[{}][j]")
    entry = "[i][k]" if is_transposed else "[k][i]"  # in equation i, of unknown k
    if op.attributes["lower"] != is_transposed:
        unknowns, others = f"int k = 0; k < {size}; ++k", f"int i = k + 1; i < {size}; ++i"
    else:
        unknowns, others = f"int k = {size} - 1; k >= 0; --k", "int i = 0; i < k; ++i"
    solved, other = unknown.format("k"), unknown.format("i")
    scaling = "" if op.attributes["unit_diagonal"] else f"for (int j = 0; j < {systems}; ++j) {solved} /= column[k];"
    return f"""\
    const $real (*triangles)[{size}][{size}] = (const $real (*)[{size}][{size}])arguments[0] + first;
    for ({unknowns}) {{
      $vector column[{size}];
      each_lane(LANES) {{
        column[k][lane] = triangles[smaller(lane, count - 1)][k][k];
        for ({others}) column[i][lane] = triangles[smaller(lane, count - 1)]{entry};
      }}
      {scaling}
      for (int j = 0; j < {systems}; ++j) {{
        $vector weight = -{solved};
        for ({others}) {other} = fma_$vector(weight, column[i], {other});
      }}
    }}
{_store("a")}"""


def _reflect(name: str, first: str) -> str:
    """Applies reflector k to the columns from `first` on."""
    return f"""\
      for (int j = {first}; j < N; ++j) {{
        $vector weight = {name}[j][k];
        for (int i = k + 1; i < M; ++i) weight = fma_$vector(a[k][i], {name}[j][i], weight);
        {name}[j][k] += weight *= -scale;
        for (int i = k + 1; i < M; ++i) {name}[j][i] = fma_$vector(a[k][i], weight, {name}[j][i]);
      }}"""


_GEQRF = f"""\
    for (int k = 0; k < $rank; ++k) {{
      $vector largest = zero, tail = zero;
      for (int i = k; i < M; ++i) largest = at_least_$vector(largest, {_size("a[k][i]")});
      $vector unit = {_UNIT}, shrink = one / unit, top = a[k][k] * shrink;
      for (int i = k + 1; i < M; ++i) a[k][i] *= shrink, tail = fma_$vector(a[k][i], a[k][i], tail);
      $bits is_done = ($bits)(tail == zero);
      $vector norm = sqrt_$vector(fma_$vector(top, top, tail));
      $vector head = blend_$vector(($bits)(($bits)top < 0), norm, -norm);
      $vector scale = blend_$vector(is_done, zero, (head - top) / head);
      $vector reciprocal = blend_$vector(is_done, zero, one / (top - head));
      a[k][k] = blend_$vector(is_done, a[k][k], head * unit);
      for (int i = k + 1; i < M; ++i) a[k][i] *= reciprocal;
      each_lane(count) (($real *)arguments[2])[(first + lane) * $rank + k] = scale[lane];
{_reflect("a", "k + 1")}
    }}
{_store("a")}"""

_ORGQR = f"""\
    for (int j = 0; j < N; ++j) for (int i = 0; i < M; ++i) q[j][i] = i == j ? one : zero;
    for (int k = $rank - 1; k >= 0; --k) {{
      $vector scale = unrolled($vector, (($real *)arguments[1])[(first + smaller(lane, count - 1)) * $rank + k]);
{_reflect("q", "k")}
    }}
{_store("q")}"""

# A lane whose coupling is negligible is not rotated at all, so its result does not depend on its neighbours.
# Rotations use the tangent of half the angle, as a cosine that rounds to 1 would let the vectors grow.
_SYEVD = f"""\
    $vector largest = zero, nan_unless_finite = zero, values[N];
    for (int j = 0; j < N; ++j) for (int i = j; i < N; ++i) {{
      largest = at_least_$vector(largest, {_size("a[j][i]")});
      nan_unless_finite += a[j][i] - a[j][i];
    }}
    $bits is_finite = ($bits)(nan_unless_finite == zero), places[N];
    $vector unit = {_UNIT}, shrink = one / unit;
    for (int j = 0; j < N; ++j) {{
      for (int i = j; i < N; ++i) a[i][j] = a[j][i] = blend_$vector(is_finite, a[j][i] * shrink, zero);
      for (int i = 0; i < N; ++i) q[j][i] = i == j ? one : zero;
      values[j] = a[j][j];
    }}
    for (int sweep = 0, rotated = 1; rotated && sweep < {MOST_SWEEPS}; ++sweep) {{
      rotated = 0;
      for (int j = 0; j < N; ++j) for (int k = j + 1; k < N; ++k) {{
        $vector coupling = a[j][k];
        $bits rotates = ($bits)({_size("coupling")} > splat($vector, $epsilon / 4));
        if (!any(rotates)) continue;
        rotated = 1;
        $vector gap = values[k] - values[j], twice = coupling + coupling;
        $vector root = sqrt_$vector(fma_$vector(gap, gap, twice * twice));
        $vector tangent = blend_$vector(rotates, twice / (gap + blend_$vector(($bits)(gap < zero), -root, root)), zero);
        $vector secant = sqrt_$vector(fma_$vector(tangent, tangent, one));
        $vector sine = tangent / secant, half = tangent / (one + secant);
        values[j] -= tangent * coupling, values[k] += tangent * coupling;
        a[j][j] = a[k][k] = a[j][k] = a[k][j] = zero;
        for (int i = 0; i < N; ++i) {{
          $vector x = a[j][i], y = a[k][i];
          a[i][j] = a[j][i] = fma_$vector(-sine, fma_$vector(half, x, y), x);
          a[i][k] = a[k][i] = fma_$vector(sine, fma_$vector(-half, y, x), y);
        }}
        a[j][k] = a[k][j] = blend_$vector(rotates, zero, coupling);
        for (int i = 0; i < N * $with_vectors; ++i) {{
          $vector x = q[j][i], y = q[k][i];
          q[j][i] = fma_$vector(-sine, fma_$vector(half, x, y), x);
          q[k][i] = fma_$vector(sine, fma_$vector(-half, y, x), y);
        }}
      }}
    }}
    for (int j = 0; j < N; ++j) {{
      places[j] = ($bits){{0}};
      for (int i = 0; i < N; ++i) places[j] -= ($bits)(i < j ? values[i] <= values[j] : values[i] < values[j]);
      each_lane(count) (($real *)arguments[2])[(first + lane) * N + places[j][lane]] = values[j][lane] * unit[lane];
    }}
    each_lane(count) ((int32_t *)arguments[3])[first + lane] = !is_finite[lane];
{_store("q", "places[j][lane]")}"""

_BODIES = {"potrf": _POTRF, "getrf": _GETRF, "geqrf": _GEQRF, "orgqr": _ORGQR, "syevd": _SYEVD}


def generate(op: Instruction, target: Target) -> FusionCode | None:
    """None for a routine that LAPACK does better."""
    name, matrix, vector_bytes = routine_name(op), op.shape.elements[0], vector_bits(target) // 8
    (batch, columns, rows), lanes = matrix.dims[:3], vector_bytes // matrix.dtype.itemsize
    largest = min(_JACOBI_ROWS_PER_LANE * min(lanes, batch), _LARGEST_SIDE) if name == "syevd" else _LARGEST_SIDE
    body = _trsm(op) if name == "trsm" else _BODIES.get(name)
    if not body or is_complex(op) or max(rows, columns) > largest or batch <= lanes // 2:
        return None
    tiles, limits = -(-batch // lanes), np.finfo(matrix.dtype.numpy)
    workers = min(tiles, target.units, max(batch * volume(op) // _WORKER_WORK, 1))
    room = aligned(2 * columns * (rows + 1) * vector_bytes)
    refs = [Ref("operand", n) for n in range(len(op.operands))] + [
        Ref("result", n) for n in range(len(op.shape.elements))
    ]
    text = Template(_FRAME.replace("$body", body)).substitute(
        {"batch": batch, "rows": rows, "columns": columns, "tiles": tiles, "workers": workers, "room": room},
        signature=signature(f"lanes_{name}"),
        operands=len(op.operands),
        scratch=len(refs),
        rank=op.operands[1].dims[1] if name == "orgqr" else min(rows, columns),
        with_vectors=int(op.attributes.get("kind") != "values"),
        real="float" if matrix.dtype is F32 else "double",
        vector=matrix.dtype.name,
        bits=f"s{matrix.dtype.bits}",
        magnitude_mask=hex((1 << (matrix.dtype.bits - 1)) - 1),
        exponent_mask=hex(((1 << limits.nexp) - 1) << limits.nmant),
        tiny=float(limits.tiny),
        epsilon=float(limits.eps),
    )
    arguments = [Argument(x.dtype.name) for x in op.operands]
    arguments += [Argument(x.dtype.name, written=True) for x in op.shape.elements] + [Argument("u8", written=True)]
    code = CCode(f"lanes_{name}", f"{settings(vector_bytes, lanes)}\n{text}", tuple(arguments), workers)
    return FusionCode((Call(code, (*refs, Ref("scratch", 0))),), workers * room)
