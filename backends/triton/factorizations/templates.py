"""The source of the on-chip kernels. A CTA holds a tile [item, row, column], whose sides are powers of two.

Each step of a factorisation is one trip of a loop, so the time to compile does not grow with the matrix. A tile cannot
be indexed, so a row or a column is picked out by a masked sum.
"""

HELPERS = """\
@triton.jit
def pick(mask, x, axis: tl.constexpr):
    return tl.sum(tl.where(mask, x, 0), axis, keep_dims=True)


@triton.jit
def over_tile(x):
    return tl.max(tl.max(x, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit
def power_of_two_below(x):
    power = (x.to($bits, bitcast=True) & $exponent_mask).to($type, bitcast=True)
    return tl.minimum(tl.maximum(power, tl.full([1, 1, 1], $tiny, $type)), tl.full([1, 1, 1], $huge, $type))


@triton.jit
def reciprocal(x):
    return $divide(tl.full([1, 1, 1], 1, $type), x)


"""

PROLOGUE = """\
@triton.jit
def $name($parameters):
    $wait
    item = (tl.program_id(0) // $slabs).to($index) * $items + tl.arange(0, $items)[:, None, None]
    row = tl.arange(0, $height)[None, :, None]
    column = tl.program_id(0) % $slabs * $width + tl.arange(0, $width)[None, None, :]
    is_item = item < $batch
    inside = is_item & (row < $rows) & (column < $columns)
    first = item * ($rows * $columns)
    at = first + row * $columns + column
"""

# It works on the upper factor, whose rows are quicker to pick out than columns.
CHOLESKY = """\
    a = tl.load(matrix + at, inside & (row >= column), 0)
    a = tl.where(row >= column, a, tl.permute(a, (0, 2, 1)))
    square = tl.zeros([$items, 1, 1], $type)
    for k in range($rows):
        across = pick(row == k, a, 1)
        square = pick(column == k, across, 2)
        pivot = $root(square)
        across = tl.where(column == k, pivot, across * reciprocal(pivot))
        a = tl.where(row > k, a - tl.permute(across, (0, 2, 1)) * across, tl.where(row == k, across, a))
    a = tl.where(row <= column, tl.where(square > 0, a, float("nan")), 0)
    tl.store(factor + at, tl.permute(a, (0, 2, 1)), inside)
"""

# The tile is a slab of the right-hand side. The triangle is read a column at a time, and the rest of it never.
SOLVE = """\
    at = first + row * $row_stride + column * $column_stride
    x = tl.load(right + at, inside, 0)
    triangle = matrix + item * ($rows * $rows)
    for step in tl.range($rows, loop_unroll_factor=$unrolling):
        k = $k
        is_later = $is_later
        coefficients = tl.load(triangle + row * $down + k * $along, is_item & is_later, 0)
        known = pick(row == k, x, 1)
        $division
        x = tl.where(is_later, x - coefficients * known, tl.where(row == k, known, x))
    tl.store(solution + at, x, inside)
"""
DIVISION = "known = $divide(known, tl.load(triangle + k * ($rows + 1), is_item, 1))"

# Rows stay where they are until the end. `place` says where the swaps so far would have put each.
LU = """\
    a = tl.load(matrix + at, inside, 0)
    place = row + tl.zeros([$items, 1, 1], tl.int32)
    for k in range($rank):
        down = pick(column == k, a, 2)
        size = tl.where((place >= k) & (row < $rows), tl.where(down == down, tl.abs(down), 0), -1)
        chosen = tl.min(tl.where(size == tl.max(size, 1, keep_dims=True), place, $height), 1, keep_dims=True)
        tl.store(pivots + item * $rank + k, chosen, is_item)
        across = pick(place == chosen, a, 1)
        pivot = pick(place == chosen, down, 1)
        place = tl.where(place == chosen, k, tl.where(place == k, chosen, place))
        boost = tl.where(tl.abs(pivot) < tl.full([1, 1, 1], $tiny, $type), 2.0**64, 1.0)
        down = down * boost * reciprocal(tl.where(pivot == 0, 1, pivot * boost))
        a = tl.where((place > k) & (column >= k), tl.where(column == k, down, a - down * across), a)
    tl.store(factors + first + place * $columns + column, a, inside)
    tl.store(order + item * $rows + place, row, is_item & (row < $rows))
"""

QR = """\
    a = tl.load(matrix + at, inside, 0)
    for k in range($rank):
        down = tl.where((row >= k) & (row < $rows), pick(column == k, a, 2), 0)
        unit = power_of_two_below(tl.max(tl.abs(down), 1, keep_dims=True))
        down = down * reciprocal(unit)
        top = pick(row == k, down, 1)
        tail_squares = pick(row > k, down * down, 1)
        is_done = tail_squares == 0
        norm = $root(top * top + tail_squares)
        head = tl.where(is_done, top, tl.where(top < 0, norm, -norm))
        scale = tl.where(is_done, 0, $divide(head - top, head))
        tl.store(scales + item * $rank + k, scale, is_item)
        vector = tl.where(row == k, 1, down * tl.where(is_done, 0, reciprocal(top - head)))
        weights = pick(row >= k, vector * a, 1) * scale
        done = tl.where(row == k, head * unit, vector)
        a = tl.where((row >= k) & (column >= k), tl.where(column == k, done, a - vector * weights), a)
    tl.store(factors + at, a, inside)
"""

HOUSEHOLDER_PRODUCT = """\
    q = tl.where(inside & (row == column), 1, 0).to($type)
    for step in tl.range($rank, loop_unroll_factor=2):
        k = $rank - 1 - step
        vector = tl.load(matrix + first + row * $columns + k, is_item & (row > k) & (row < $rows), 0)
        vector = tl.where(row == k, 1, vector)
        q -= vector * (tl.sum(vector * q, 1, keep_dims=True) * tl.load(scales + item * $rank + k, is_item, 0))
    tl.store(product + at, q, inside)
"""

# In each step of a Jacobi sweep, column j is paired with (step - j) mod n. So each pair meets once.
# Rotations use the tangent of half the angle, as a cosine that rounds to 1 would let the vectors grow.
# Every thread must get the same bits from a sum, as between equal columns the last bit decides the angle. A plain
# product would be fused into the sum's first addition, where each thread would leave a different term unrounded.
JACOBI_HELPERS = """\
@triton.jit
def partner_of(j, step):
    return tl.where(j >= $columns, j, tl.where(j > step, step + $columns - j, step - j))


@triton.jit
def take(x, index, axis: tl.constexpr):
    return tl.gather(x, tl.broadcast_to(index, x.shape), axis)


@triton.jit
def column_products(x, y):
    return tl.sum(tl.fma(x, y, tl.zeros_like(x)), 1, keep_dims=True)


@triton.jit
def rotation(own, other, coupling, is_first):
    ratio = tl.abs((other * 0.5 - own * 0.5) / coupling)
    tangent = 1 / (ratio + tl.sqrt(ratio * ratio + 1))
    is_positive = ((other > own) | ((other == own) & is_first)) == (coupling > 0)
    tangent = tl.where(coupling == 0, 0, tl.where(is_positive, tangent, -tangent))
    secant = $root(tangent * tangent + 1)
    return tangent / (1 + secant), tangent * reciprocal(secant), tangent


@triton.jit
def rotated(own, other, half, sine):
    return own - sine * (other + half * own)


@triton.jit
def sorted_places(keys, column):
    others, other = tl.permute(keys, (0, 2, 1)), tl.permute(column, (0, 2, 1))
    is_before = (other < $columns) & ((others < keys) | ((others == keys) & (other < column)))
    return tl.sum(is_before.to(tl.int32), 1, keep_dims=True)


"""

# Rows are rotated as the columns of the transpose, as a gather along both axes would spill registers.
# A line that ends in `# V` is only for the vectors.
EIGH = """\
    a = tl.load(matrix + at, inside & (row >= column), 0)
    a = tl.where(row >= column, a, tl.permute(a, (0, 2, 1)))
    largest = over_tile(tl.where(a == a, tl.abs(a), float("inf")))
    is_finite = largest < float("inf")
    unit = power_of_two_below(largest)
    a = tl.where(is_finite, a * reciprocal(unit), 0)
    diagonal = pick(row == column, a, 1)
    a = tl.where(row == column, 0, a)
    v = tl.where(inside & (row == column), 1, 0).to($type)  # V
    sweeps = 0
    while (sweeps < $most_sweeps) & (tl.max(tl.abs(a)) > $epsilon / 4):
        for step in range($columns):
            beside = partner_of(column, step)
            coupling = pick(row == beside, a, 1)
            coupling = tl.where(column < beside, coupling, take(coupling, beside, 2))
            half, sine, tangent = rotation(diagonal, take(diagonal, beside, 2), coupling, column < beside)
            diagonal -= tangent * coupling
            a = tl.permute(rotated(a, take(a, beside, 2), half, sine), (0, 2, 1))
            a = rotated(a, take(a, beside, 2), half, sine)
            a = tl.where((row == column) | (row == beside), 0, a)
            v = rotated(v, take(v, beside, 2), half, sine)  # V
        sweeps += 1
    place = sorted_places(diagonal, column)
    diagonal = tl.where(is_finite, diagonal * unit, float("nan"))
    tl.store(values + item * $columns + place, diagonal, is_item & (column < $columns))
    tl.store(vectors + first + row * $columns + place, tl.where(is_finite, v, float("nan")), inside)  # V
"""

ORTHOGONALIZE = """\
    a = tl.load(matrix + at, inside, 0)
    largest = over_tile(tl.where(a == a, tl.abs(a), float("inf")))
    is_finite = largest < float("inf")
    unit = power_of_two_below(largest)
    a = tl.where(is_finite, a * reciprocal(unit), 0)
    v_row = tl.arange(0, $width)[None, :, None]  # V
    v_inside = is_item & (v_row < $columns) & (column < $columns)  # V
    v = tl.where(v_inside & (v_row == column), 1, 0).to($type)  # V
    sweeps = 0
    while sweeps < $most_sweeps:
        is_skew = tl.zeros([$items, 1, $width], tl.int32)
        for step in range($columns):
            beside = partner_of(column, step)
            others = take(a, beside, 2)
            own, coupling = column_products(a, a), column_products(a, others)
            coupling = tl.where(column < beside, coupling, tl.where(column > beside, take(coupling, beside, 2), 0))
            other = take(own, beside, 2)
            is_skew |= (tl.abs(coupling) > tl.sqrt(own) * tl.sqrt(other) * $tolerance + $epsilon**3).to(tl.int32)
            half, sine, _ = rotation(own, other, coupling, column < beside)
            a = rotated(a, others, half, sine)
            v = rotated(v, take(v, beside, 2), half, sine)  # V
        sweeps = tl.where(tl.max(is_skew) > 0, sweeps + 1, $most_sweeps)
    norms = $root(column_products(a, a))
    place = sorted_places(-norms, column)
    norms = tl.where(is_finite, norms * unit, float("nan"))
    tl.store(values + item * $columns + place, norms, is_item & (column < $columns))
    tl.store(orthogonal + first + row * $columns + place, a, inside)  # V
    v = tl.where(is_finite, v, float("nan"))  # V
    tl.store(vectors + (item * $columns + v_row) * $columns + place, v, v_inside)  # V
"""
