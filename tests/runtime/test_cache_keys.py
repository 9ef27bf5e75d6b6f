"""A cache key holds all that decides what is built, and nothing else. A full temporary folder is named as such."""

import dataclasses
import re
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton

from hlo.backends.runtime import cache, native
from hlo.backends.runtime.launcher import library
from hlo.backends.triton.toolchain import build, environment
from hlo.errors import SetupError
from tests.runtime.programs import elementwise


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_the_launcher_is_built_again_by_another_compiler(tmp_path, monkeypatch):
    def fetch(kind, name, make):
        raise LookupError(name)

    monkeypatch.setattr(cache, "fetch", fetch)
    keys = []
    for version in (12, 15, 12):
        monkeypatch.setenv("CXX", script(tmp_path / "g++", f"echo g++ {version}"))
        with pytest.raises(LookupError) as caught:
            library._open.__wrapped__("cpu")
        keys.append(str(caught.value))
    assert keys[0] == keys[2] != keys[1]


def test_the_kernels_key_has_the_variables_that_triton_reads(monkeypatch):
    names = {"DISABLE_MMA_V3", "DISABLE_PTXAS_OPT", "DISABLE_LLVM_OPT", "PTXAS_OPTIONS", "TRITON_PTXAS_PATH"}
    for header in Path(triton.__file__).parent.glob("include/**/GetEnv.h*"):  # Triton's own list, in newer releases
        names.update(re.findall(r'"((?!AMD)[A-Z]+_[A-Z_0-9]+)"', header.read_text()))
    plain = environment.fingerprint()
    for name in (*names, "TRITON_CACHE_DIR", "TRITON_HOME"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert (environment.fingerprint() != plain) == (name in names), name


def test_the_kernels_key_has_our_checks(tmp_path, monkeypatch):
    plain, copy = environment.fingerprint(), shutil.copytree(Path(environment.__file__).parent, tmp_path / "copy")
    monkeypatch.setattr(environment, "__file__", str(copy / "environment.py"))
    assert environment.fingerprint() == plain
    (copy / "hazards.py").write_text("")
    assert environment.fingerprint() != plain


@pytest.mark.parametrize(("driver", "is_old"), [(12080, True), (13000, False)])
def test_a_driver_of_cuda_12_gets_a_ptxas_of_cuda_12(driver, is_old, monkeypatch):
    monkeypatch.setattr(environment, "has_gpu", lambda: True)
    monkeypatch.setattr(environment, "get_device", lambda _: SimpleNamespace(driver_version=driver))
    chosen = environment.worker_environment().get("TRITON_PTXAS_BLACKWELL_PATH")
    assert bool(chosen) == is_old
    assert not chosen or triton.knobs.NvidiaTool.from_path(chosen).version.startswith("12.")


def test_a_temporary_folder_that_takes_no_files_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", script(tmp_path / "cc", "echo 'as: No space left on device' >&2; exit 1"))
    with pytest.raises(SetupError, match="TMPDIR"):
        native.compile_library("", "c", [])
    code = elementwise("triton", "a + b", 100)
    with pytest.raises(SetupError, match=r"No space.*TMPDIR"):
        build.build([dataclasses.replace(code, source="raise OSError(28, 'No space left on device')")])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    for attempt in (lambda: native.compile_library("", "c", []), lambda: native.open_library(b"")):
        with pytest.raises(SetupError, match="TMPDIR"):
            attempt()
