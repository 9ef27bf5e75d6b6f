"""Finds the pocketfft that NumPy has. It is the inner loops of five ufuncs, which C can call without the GIL."""

import ctypes
import importlib
import re
from functools import cache

_SYMBOL = re.compile(r"\bhlo_pocketfft_(\w+)_([fd])\b")
_NAMES = ("fft", "ifft", "rfft_n_even", "rfft_n_odd", "irfft")


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, in NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
    )


def is_available() -> bool:
    return all((name, letter) in _loops() for name in _NAMES for letter in "fd")


def link(kernels: ctypes.CDLL, source: str) -> None:
    """Fill in the address of each loop that the source calls, and the data that it takes."""
    for name, letter in set(_SYMBOL.findall(source)):
        (ctypes.c_void_p * 2).in_dll(kernels, f"hlo_pocketfft_{name}_{letter}")[:] = list(_loops()[name, letter])


@cache
def _loops() -> dict[tuple[str, str], tuple[int, int | None]]:
    """By name and by the letter of the real type. The module is private to NumPy, so a later one may have none."""
    try:
        module = importlib.import_module("numpy.fft._pocketfft_umath")
    except ImportError:
        return {}
    loops = {}
    for name in _NAMES:
        ufunc = getattr(module, name, None)
        if re.fullmatch(r"\(\w\),\(\)->\(\w\)", getattr(ufunc, "signature", None) or ""):
            fields = _Ufunc.from_address(id(ufunc))
            for number, types in enumerate(getattr(ufunc, "types", ()) if fields.functions else ()):
                loops[name, types[1]] = fields.functions[number], fields.data[number] if fields.data else None
    return loops
