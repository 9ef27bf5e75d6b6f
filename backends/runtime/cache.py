"""The disk cache: checksummed bytes under a key, shared by every process and bounded in size.

An entry appears by an atomic rename, so neither a concurrent reader nor a kill can leave half of one. A damaged entry
reads as a missing one, and a folder that cannot be written is a cache that always misses.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from hlo.errors import ArgumentError

_FORMAT = "hlo-cache-1"
_DEFAULT_MEGABYTES = 2048
_BLOCK = 4096  # entries are counted in whole disk blocks
_CHECKSUM_BYTES = 32
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?")  # with the suffix while it is being written


def key(*parts: str | bytes) -> str:
    """A name for whatever is determined by exactly these parts."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def folder() -> Path:
    chosen = os.environ.get("HLO_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hlo-jit")
    return Path(os.path.expanduser(chosen), _FORMAT)


def read(kind: str, name: str) -> bytes | None:
    path = folder() / kind / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(name, data):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by the time of last use
    return data


def write(kind: str, name: str, data: bytes) -> None:
    limit = _limit()
    if len(data) >= limit // 2:
        return
    root = folder()
    partial = root / kind / f"{name}.{uuid.uuid4().hex}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that we run
        partial.parent.mkdir(exist_ok=True)
        partial.write_bytes(_checksum(name, data) + data)
        partial.replace(root / kind / name)
        _account(root, _CHECKSUM_BYTES + len(data), limit)
    except OSError:
        with suppress(OSError):
            partial.unlink()


def fetch(kind: str, name: str, make: Callable[[], bytes]) -> bytes:
    """The entry, which is made and stored if it is missing or damaged."""
    data = read(kind, name)
    if data is None:
        data = make()
        write(kind, name, data)
    return data


@contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Wait for any other process that is making what `name` stands for. The system frees the lock of one that dies."""
    from filelock import FileLock

    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # without a lock, the work is only done twice
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(FileLock(folder() / f"lock-{name[:2]}"))  # so that the files are few
        yield


def pack(header: Any, *blobs: bytes) -> bytes:
    """One entry from a JSON value and some bytes."""
    return b"".join([json.dumps([header, [len(blob) for blob in blobs]]).encode(), b"\n", *blobs])


def unpack(data: bytes) -> tuple[Any, list[bytes]]:
    line_end = data.index(b"\n")
    header, sizes = json.loads(data[:line_end])
    return header, [data[start : start + size] for start, size in zip(accumulate(sizes, initial=line_end + 1), sizes)]


def _checksum(name: str, data: bytes) -> bytes:
    return bytes.fromhex(key(name, data))


def _limit() -> int:
    text = os.environ.get("HLO_CACHE_MAX_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ArgumentError(f"HLO_CACHE_MAX_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _account(root: Path, size: int, limit: int) -> None:
    """Evicts each time that all processes together have written an eighth of the limit, so scans are rare."""
    with open(root / "written", "ab") as tally:
        tally.write(bytes(_blocks(size)))
        tally.flush()
        if tally.tell() * _BLOCK >= limit // 8:
            tally.truncate(0)
            _evict(root, limit - limit // 8)


def _evict(root: Path, limit: int) -> None:
    """Keeps the most recently used entries that fit. What a killed writer left behind ages out like an entry."""
    entries = []
    for path in root.glob("*/*"):
        if _ENTRY_NAME.fullmatch(path.name):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, _blocks(status.st_size) * _BLOCK, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            path.unlink(missing_ok=True)
