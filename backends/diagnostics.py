"""Evidence for whoever debugs the compiler: a dump of each step, and a reproducer when it fails."""

import itertools
import os
import shlex
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hlo.backends.runtime.program import CCode, Program, launches
from hlo.errors import HloError, InternalError, SetupError
from hlo.ir import Module
from hlo.passes.manager import Observer, pass_that_raised
from hlo.passes.options import Options
from hlo.text.printer import legal_name

DUMP_VARIABLE = "HLO_DUMP_DIR"
_NAME_LENGTH = 100  # of a module's or a kernel's name within a file's


def is_dumping() -> bool:
    return bool(os.environ.get(DUMP_VARIABLE))


class Dump:
    """A new folder for one compilation. It is an observer, and hands each pass on to `observer`."""

    def __init__(self, module: Module, observer: Observer | None) -> None:
        self._module = module
        self._observer = observer
        self._passes = 0
        with _writing_dump():
            self._folder = _new_folder(Path(os.environ[DUMP_VARIABLE]).expanduser(), module.name)
        self._write("000-input.hlo", str(module))

    def __call__(self, name: str, seconds: float, changed: bool) -> None:
        self._passes += 1
        if changed:
            self._write(f"{self._passes:03}-after-{name}.hlo", str(self._module))
        if self._observer:
            self._observer(name, seconds, changed)

    def finish(self, program: Program | None) -> None:
        self._write("optimized.hlo", str(self._module))
        if program is None:
            return
        files = {
            code: f"kernel-{number:03}-{code.name[:_NAME_LENGTH]}.{'c' if isinstance(code, CCode) else 'py'}"
            for number, code in enumerate(program.codes)
        }
        for code, file in files.items():
            self._write(file, code.source)
        order = (f"%{launch.instruction} {files[launch.code]}\n" for launch in launches(program.steps))
        self._write("launches.txt", "".join(order))

    def _write(self, name: str, text: str) -> None:
        with _writing_dump():
            (self._folder / name).write_text(text, "utf-8", "replace")


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(len(os.listdir(parent))):
        folder = parent / f"{number:04}-{legal_name(name)[:_NAME_LENGTH]}"
        try:
            folder.mkdir()
        except FileExistsError:  # Another process may be dumping here too.
            continue
        break
    return folder


@contextmanager
def _writing_dump() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write to {DUMP_VARIABLE} ({error}); name another folder, or unset it") from None


def is_our_fault(error: Exception) -> bool:
    """Whether an error in compiling a valid module shows a fault in the compiler."""
    return isinstance(error, InternalError) or not isinstance(error, HloError | MemoryError | OSError)


def describe_fault(error: Exception) -> str:
    name = pass_that_raised(error)
    context = f"in the pass {name}: " if name else ""
    if isinstance(error, InternalError):
        return f"{context}{error}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{context}{type(error).__name__} in {place.name} ({Path(place.filename).name}:{place.lineno}): {error}"


@contextmanager
def saving_reproducer(original: Callable[[], Module], backend: str, options: Options, *flags: str) -> Iterator[None]:
    """Turns a fault of the compiler into an `InternalError` that names a file which shows the fault again."""
    try:
        yield
    except Exception as error:
        if not is_our_fault(error):
            raise
        flags = (f"--backend={backend}", f"--numerics={options.numerics}", f"--mode={options.mode}", *flags)
        raise InternalError(f"internal error: {describe_fault(error)}\n{_save(original(), flags)}") from error


def _save(module: Module, flags: tuple[str, ...]) -> str:
    """Returns what to tell the user."""
    folder = os.path.expanduser(os.environ[DUMP_VARIABLE]) if is_dumping() else None
    try:
        descriptor, path = tempfile.mkstemp(".hlo", "hlo-reproducer-", folder)
        with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(f"// RUN: hlo-opt %s --run {' '.join(flags)}\n{module}")
    except OSError as error:
        return f"This is a fault in hlo-jit. A reproducer could not be saved: {error}"
    return (
        f"This is a fault in hlo-jit. A reproducer is saved in {path}\n"
        f"To shrink it for a bug report: hlo-opt {shlex.quote(path)} --reduce {' '.join(flags)}"
    )
