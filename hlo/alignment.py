"""Where a value may start in the memory that we lay out: the arena, the constants and a fusion's scratch."""

ALIGNMENT = 256  # bytes


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
