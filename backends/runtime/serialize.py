"""An executable as bytes, for the disk cache and for saved files. Nothing is pickled.

The bytes are a line with the format's version, a checksum, a JSON header, and blobs: the HLO that was compiled, the
optimised HLO, the front end's interface, the constants and the kernels' machine code. Every release reads the header's
`backend`, `numerics`, `mode` and `aliases`, and the first and third blobs, and can compile again from those. The rest
is for the release that wrote it.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence
from functools import cache as memoize
from pathlib import Path
from typing import Any, NamedTuple

import hlo
from hlo import dtypes
from hlo.backends.interface import KernelBackend, backend_named
from hlo.backends.runtime import cache
from hlo.backends.runtime import program as program_types
from hlo.backends.runtime.executable import Executable, Signature, Source
from hlo.backends.runtime.program import Code, FusionCode, LibraryCode
from hlo.errors import ArgumentError
from hlo.ir import Alias
from hlo.passes.options import Mode, Numerics, Options
from hlo.shape import Shape

_MAGIC = b"hlo-jit executable"
_VERSION = b"1"
_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*vars(program_types).values(), Shape, Signature)
    if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, tuple))
}


def to_bytes(executable: Executable, machine_code: bool = True, interface: bytes = b"") -> bytes:
    """With `machine_code`, the kernels are built now if need be, and included. `interface` is the front end's own."""
    optimized = executable.text
    source = executable.source or Source(optimized, ())
    encoder = _Encoder([source.text.encode(), optimized.encode(), interface])
    options = executable.options
    header = {
        "backend": executable.backend,
        "numerics": options.numerics,
        "mode": options.mode,
        "aliases": source.aliases,
        "release": release(),
        "target": repr(options.target),
        "contents": encoder.encode((executable.signature, executable.program)),
        "codes": encoder.codes,
        "machine_code": encoder.encode(_machine_code(executable) if machine_code else ()),
    }
    body = cache.pack(header, *encoder.blobs)
    return b"%s %s\n%s\n%s" % (_MAGIC, _VERSION, cache.key(body).encode(), body)


class Saved(NamedTuple):
    """What every release can read."""

    backend: str
    numerics: Numerics
    mode: Mode
    source: Source
    release: str
    target: str


def read(data: bytes) -> Saved:
    header, blobs = cache.unpack(_checked_body(data))
    source = _source(header, blobs)
    return Saved(header["backend"], header["numerics"], header["mode"], source, header["release"], header["target"])


def read_interface(data: bytes) -> bytes:
    if interface := cache.unpack(_checked_body(data))[1][2]:
        return interface
    raise ArgumentError("this executable was not saved from a function")


def restore(data: bytes, options: Options) -> Executable | None:
    """The executable that this release wrote under these options, unless it calls a library that is missing here."""
    header, blobs = cache.unpack(_checked_body(data))
    decoder = _Decoder(header["codes"], blobs)
    signature, program = decoder.decode(header["contents"])
    if libraries := {code.library for code in (program.codes if program else ()) if isinstance(code, LibraryCode)}:
        from hlo.backends.runtime.launcher import vendor

        if not all(map(vendor.path, libraries)):
            return None
    executable = Executable(blobs[1].decode(), signature, header["backend"], options, program)
    executable.source = _source(header, blobs)
    if stored := dict(decoder.decode(header["machine_code"])):
        # An entry's name says what it was built from, with what and for what, so one from elsewhere matches none.
        for entry in _cache_entries(executable):
            if entry in stored and cache.read(*entry) is None:
                cache.write(*entry, stored[entry])
    return executable


@memoize
def release() -> str:
    """A digest of the compiler's own source, which unlike its version number changes with every edit."""
    root, parts = Path(hlo.__file__).parent, []
    for folder, _, names in sorted(os.walk(root, followlinks=True)):
        for path in (Path(folder, name) for name in sorted(names) if name.endswith((".py", ".h", ".cc", ".ptx"))):
            parts += [path.relative_to(root).as_posix().encode(), path.read_bytes()]
    return cache.key(*parts)


def _checked_body(data: bytes) -> bytes:
    first, checksum, body = (*data.split(b"\n", 2), b"", b"")[:3]
    magic, _, version = first.rpartition(b" ")
    if magic != _MAGIC or not version.isdigit():
        raise ArgumentError("this is not a saved executable")
    if version != _VERSION:
        raise ArgumentError(f"this executable has format version {version[:9].decode()}; it needs a newer hlo-jit")
    if checksum != cache.key(body).encode():
        raise ArgumentError("this executable is damaged: its checksum does not match")
    return body


def _source(header: dict[str, Any], blobs: Sequence[bytes]) -> Source:
    aliases = (Alias(tuple(output), number, tuple(index), kind) for output, number, index, kind in header["aliases"])
    return Source(blobs[0].decode(), tuple(aliases))


def _cache_entries(executable: Executable, build: bool = False) -> Iterable[tuple[str, str]]:
    """Where the disk cache keeps the machine code of the executable's kernels."""
    backend = backend_named(executable.backend)
    if executable.program is None or not isinstance(backend, KernelBackend):
        return []
    return backend.build(executable.program, executable.options.target, build)


def _machine_code(executable: Executable) -> tuple[tuple[tuple[str, str], bytes], ...]:
    entries = ((entry, cache.read(*entry)) for entry in _cache_entries(executable, build=True))
    return tuple((entry, data) for entry, data in entries if data is not None)


def code_as_json(code: FusionCode) -> Any:
    encoder = _Encoder([])
    return [encoder.encode(code), encoder.codes]


def code_from_json(value: Any) -> FusionCode:
    code: FusionCode = _Decoder(value[1], []).decode(value[0])
    return code


class _Encoder:
    """Records as JSON lists that start with their type's name. Bytes go to blobs, and each kernel is written once."""

    def __init__(self, blobs: list[bytes]) -> None:
        self.blobs = blobs
        self.codes: list[Any] = []
        self._numbers: dict[Code, int] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            self.blobs.append(value)
            return ["bytes", len(self.blobs) - 1]
        if isinstance(value, dtypes.DType):
            return ["dtype", value.name]
        if isinstance(value, Code):
            if value not in self._numbers:
                self.codes.append(self._record(value))
                self._numbers[value] = len(self.codes) - 1
            return ["code", self._numbers[value]]
        return self._record(value)

    def _record(self, value: Any) -> list[Any]:
        fields = value if isinstance(value, tuple) else [getattr(value, f.name) for f in dataclasses.fields(value)]
        return [type(value).__name__, *map(self.encode, fields)]


class _Decoder:
    def __init__(self, codes: Sequence[Any], blobs: Sequence[bytes]) -> None:
        self._tables: dict[str, Any] = {"bytes": blobs, "dtype": dtypes.BY_NAME, "code": []}
        for code in codes:
            self._tables["code"].append(self.decode(code))

    def decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, *fields = value
        if kind in self._tables:
            return self._tables[kind][fields[0]]
        items = map(self.decode, fields)
        return tuple(items) if kind == "tuple" else _TYPES[kind](*items)
