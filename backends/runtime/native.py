"""Shared libraries built with the system's C or C++ compiler."""

import _ctypes
import ctypes
import errno
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from hlo.backends.runtime.activity import compiling, kill
from hlo.errors import SetupError

Language = Literal["c", "c++"]

_COMPILERS = {"c": ("CC", ("cc", "gcc", "clang")), "c++": ("CXX", ("c++", "g++", "clang++"))}


def find_compiler(language: Language) -> list[str]:
    """The command that `$CC` or `$CXX` names, or else the first usual compiler on the path."""
    variable, usual = _COMPILERS[language]
    chosen = shlex.split(os.environ.get(variable, ""))
    for command in [chosen] if chosen else [[name] for name in usual]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    looked_for = f"{chosen[0]!r}, which ${variable} names" if chosen else ", ".join(usual)
    raise SetupError(
        f"no {language.upper()} compiler was found (looked for {looked_for}). "
        f"Install one (`apt install g++` on Debian and Ubuntu), or set ${variable} to it."
    )


def compiler_identity(language: Language) -> str:
    """The command and its version. What one compiler builds may need run-time libraries that another's system lacks."""
    compiler = find_compiler(language)
    done = subprocess.run([*compiler, "--version"], capture_output=True, text=True, errors="replace", check=False)
    return f"{os.path.realpath(compiler[0])} {compiler[1:]} {done.stdout}"


def no_temporary_files(reason: object) -> SetupError:
    return SetupError(f"cannot write temporary files ({reason}). Make room, or set $TMPDIR to another folder.")


@contextmanager
def _writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise no_temporary_files(error) from None


def compile_library(source: str, language: Language, flags: Sequence[str], parts: Sequence[str] = ()) -> bytes:
    """Further sources, the `parts`, are compiled at the same time."""
    with _writing_temporary_files(), tempfile.TemporaryDirectory(prefix="hlo-") as scratch:
        library, reading = Path(scratch, "library.so"), ["-fPIC", "-x", language, "-", "-x", "none"]
        objects = {str(Path(scratch, f"{n}.o")): text for n, text in enumerate((source, *parts)) if parts}
        _run(language, [(["-c", *reading, *flags, "-o", path], text) for path, text in objects.items()], scratch)
        _run(language, [(["-shared", *(objects or reading), *flags, "-o", str(library)], source)], scratch)
        return library.read_bytes()


def _run(language: Language, jobs: Sequence[tuple[list[str], str]], scratch: str) -> None:
    """Starts the compiler once for each list of arguments, with its input, and waits for all."""
    compiler, environment = find_compiler(language), {**os.environ, "TMPDIR": scratch}  # a killed one leaves its files
    with compiling() as activity, ExitStack() as stack:
        processes = []
        for arguments, source in jobs:
            text = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            text.write(source.encode())
            text.seek(0)
            streams: dict[str, Any] = {"stdin": text, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
            process = subprocess.Popen([*compiler, *arguments], env=environment, process_group=0, **streams)
            processes.append(stack.enter_context(process))
            stack.enter_context(activity.stopping_with(partial(kill, process)))
        for process in processes:
            _, complaints = process.communicate()
            if process.returncode != 0 and os.strerror(errno.ENOSPC).encode() in complaints:
                raise no_temporary_files(os.strerror(errno.ENOSPC))
            if process.returncode != 0:
                raise SetupError(
                    f"{compiler[0]} failed; set ${_COMPILERS[language][0]} to a working gcc or clang. It said:\n"
                    f"{complaints[:2000].decode(errors='replace')}"
                )


def open_library(image: bytes, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    """Loads a private copy, which the cache's eviction cannot touch. It stays until `close_library`."""
    with _writing_temporary_files(), tempfile.NamedTemporaryFile(prefix="hlo-", suffix=".so") as file:
        file.write(image)
        file.flush()
        try:
            return ctypes.CDLL(file.name, mode)
        except OSError as error:
            raise SetupError(
                f"cannot load built code: {error}. Set $TMPDIR to a folder that allows execution."
            ) from None


def close_library(handle: int) -> None:
    """Unload it, once the launcher's programs no longer hold it either."""
    _ctypes.dlclose(handle)
