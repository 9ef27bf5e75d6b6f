import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from hlo.frontends.opt import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


Opt = Callable[..., Outcome]


@pytest.fixture
def opt(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> Opt:
    """Runs `hlo-opt` on some text, in a folder of its own that also takes temporary files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(text: str | bytes, *flags: str) -> Outcome:
        Path("input.hlo").write_bytes(text.encode() if isinstance(text, str) else text)
        try:
            status = main(["input.hlo", *flags])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
