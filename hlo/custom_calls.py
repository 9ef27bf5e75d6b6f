"""The custom calls whose meaning we know."""

# Annotations for partitioning, layout and memory placement, which return their operands unchanged on one device.
IDENTITY_TARGETS = frozenset(
    {
        "LayoutConstraint",
        "MoveToDevice",
        "MoveToHost",
        "Sharding",
        "annotate_device_placement",
        "xla.sdy.FuncResultSharding",
    }
)

# Factorisations that HLO has no opcode for, over the last two dimensions. All but the SVD are XLA's own.
LU = "LuDecomposition"  # a -> (both factors in one matrix, the row that each step swaps in, the permutation)
QR = "Qr"  # a -> (R above the Householder vectors, their scales)
HOUSEHOLDER_PRODUCT = "ProductOfElementaryHouseholderReflectors"  # (vectors, scales) -> Q
EIGH = "Eigh"  # a -> (eigenvectors, ascending eigenvalues). A backend_config that starts with 0 reads the upper half
SVD = "Svd"  # a -> (descending singular values, U, Vᴴ), or the values alone. The shape says if U and V are full
FACTORIZATIONS = frozenset({LU, QR, HOUSEHOLDER_PRODUCT, EIGH, SVD})
