"""The values in `Instruction.attributes`. Keys are XLA's attribute names, and every value is hashable.

| XLA's spelling                                                      | value                            |
| ------------------------------------------------------------------- | -------------------------------- |
| `{1,2}`: `dimensions`, `slice_sizes`, `lhs_contracting_dims`, ...   | `tuple[int, ...]`                |
| `3`: `index`, `iota_dimension`, `k`, `index_vector_dim`, ...        | `int`                            |
| `true`: `is_stable`, `unique_indices`, `lower`, ...                 | `bool`                           |
| a word: `direction`, `order`, `kind`, `algorithm`, `fft_type`, ...  | `str`, as XLA prints it          |
| `operand_precision`                                                 | `tuple[str, ...]`, in lower case |
| `custom_call_target`                                                | `str`, without the quotes        |
| `to_apply`, `calls`, `condition`, `body`, `select`, `scatter`       | `Computation`                    |
| `branch_computations`                                               | `tuple[Computation, ...]`        |
| `true_computation`, `false_computation` (for a `pred` selector)     | `Computation`                    |
| `slice`, `padding`, `window`                                        | one record below per dimension   |
| `dim_labels`                                                        | `ConvolutionDims`                |
| anything else                                                       | `Verbatim`                       |

An attribute that the text leaves out is absent, so read optional ones with `.get`. Three keys are ours:
`number` on a parameter, `literal` on a constant and `stands_for` on an elided one. A total-order compare always has
`order="TOTAL"`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class SliceDim(NamedTuple):
    start: int
    limit: int
    stride: int = 1


class PadDim(NamedTuple):
    low: int
    high: int
    interior: int = 0


class WindowDim(NamedTuple):
    size: int
    stride: int = 1
    pad_low: int = 0
    pad_high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: bool = False


class ConvolutionDims(NamedTuple):
    input_batch: int
    input_feature: int
    input_spatial: tuple[int, ...]
    kernel_input_feature: int
    kernel_output_feature: int
    kernel_spatial: tuple[int, ...]
    output_batch: int
    output_feature: int
    output_spatial: tuple[int, ...]


class Verbatim(NamedTuple):
    """The text of an attribute that we carry but do not interpret."""

    text: str


class Literal:
    """A constant array in logical order. Literals are equal when their bits are."""

    __slots__ = ("_hash", "value")

    def __init__(self, value: NDArray[Any]) -> None:
        self.value = value
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.value.shape, self.value.tobytes()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Literal)
            and (self.value.dtype, self.value.shape) == (other.value.dtype, other.value.shape)
            and self.value.tobytes() == other.value.tobytes()
        )

    def __repr__(self) -> str:
        return f"Literal({np.array2string(self.value, threshold=8)})"
