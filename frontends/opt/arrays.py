"""The arrays that go into and come out of `hlo-opt --run`."""

import io
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from hlo.errors import ArgumentError
from hlo.evaluate import Array
from hlo.shape import Shape


def load_inputs(paths: Sequence[str], shapes: Sequence[Shape]) -> list[Array]:
    """The arrays of each file in the order in which they were saved. The executable checks them against `shapes`."""
    arrays = [array for path in paths for array in _load(path)]
    if len(arrays) != len(shapes):
        raise ArgumentError(f"the module takes {len(shapes)} arrays, but --inputs gives {len(arrays)}")
    return [_restore(array, shape) for array, shape in zip(arrays, shapes)]


def _load(path: str) -> list[Array]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return [loaded] if isinstance(loaded, np.ndarray) else [np.asarray(array) for array in loaded.values()]
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ArgumentError(f"{path} is not a whole .npy or .npz file of numbers") from None


def _restore(array: Array, shape: Shape) -> Array:
    """NumPy's files hold types such as bf16 as plain bytes."""
    if array.dtype.kind == "V" and not array.dtype.names and array.dtype.itemsize == shape.dtype.itemsize:
        return array.view(shape.dtype.numpy)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def to_npz(arrays: Sequence[Array]) -> bytes:
    file = io.BytesIO()
    np.savez(file, *(array if array.dtype.isbuiltin == 1 else array.view(f"V{array.itemsize}") for array in arrays))
    return file.getvalue()


def to_text(arrays: Sequence[Array], shapes: Sequence[Shape]) -> str:
    return "".join(
        f"result {number}: {shape.dtype}{list(shape.dims)}\n{np.array2string(array, 120, separator=', ')}\n"
        for number, (array, shape) in enumerate(zip(arrays, shapes))
    )
