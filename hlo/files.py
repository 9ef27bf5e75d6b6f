"""Writing a file so that readers, and a crash, see either the old contents or the new."""

import os
import secrets
import shutil
from pathlib import Path

from hlo.errors import ArgumentError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """An existing file keeps its permissions, and a link stays a link. A device or a pipe is simply written to."""
    try:
        _write(path, data)
    except OSError as error:
        raise ArgumentError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def _write(path: str | os.PathLike[str], data: bytes) -> None:
    if Path(path).exists() and not Path(path).is_file():
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
