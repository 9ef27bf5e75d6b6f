"""The disk cache under damage, pressure, concurrency and kills."""

import os
import subprocess
import sys
import time

import pytest

from hlo.backends.runtime import cache
from hlo.errors import ArgumentError

KEY = cache.key("entry")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))


def test_an_entry_is_made_once():
    assert cache.fetch("test", KEY, lambda: b"first") == b"first"
    assert cache.fetch("test", KEY, lambda: b"second") == b"first"


def test_keys_keep_their_parts_apart():
    assert cache.key("ab", "c") != cache.key("a", "bc")


def test_pack_and_unpack():
    assert cache.unpack(cache.pack({"a": "\n"}, b"\n1", b"", b"2")) == ({"a": "\n"}, [b"\n1", b"", b"2"])


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(damage):
    cache.write("test", KEY, b"value")
    path = cache.folder() / "test" / KEY
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("test", KEY, lambda: b"again") == b"again"
    assert cache.read("test", KEY) == b"again"


def test_a_folder_that_cannot_be_written_only_misses(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path / "file"))
    assert cache.fetch("test", KEY, lambda: b"value") == b"value"
    assert cache.read("test", KEY) is None


def test_size_is_bounded_and_what_is_in_use_or_not_ours_stays(monkeypatch):
    monkeypatch.setenv("HLO_CACHE_MAX_MB", "1")
    cache.write("test", KEY, b"in use")
    (cache.folder() / "test" / "notes.txt").write_text("the user's")
    for i in range(60):
        name = cache.key(str(i))
        cache.write("test", name, bytes(50_000))
        os.utime(cache.folder() / "test" / name, (i, i))
        assert sum(path.stat().st_size for path in cache.folder().glob("*/*")) <= 1 << 20
    assert cache.read("test", KEY) == b"in use"
    assert cache.read("test", cache.key("0")) is None
    assert cache.read("test", cache.key("59")) == bytes(50_000)
    assert (cache.folder() / "test" / "notes.txt").exists()


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("HLO_CACHE_MAX_MB", "2GB")
    with pytest.raises(ArgumentError, match="HLO_CACHE_MAX_MB"):
        cache.write("test", KEY, b"")


def test_concurrent_writers_that_are_killed_leave_a_whole_entry():
    script = "import sys\nfrom hlo.backends.runtime import cache\n"
    script += f"while True: cache.write('test', '{KEY}', sys.argv[1].encode() * 1_000_000)"
    writers = [subprocess.Popen([sys.executable, "-c", script, letter]) for letter in "ab"]
    whole = {b"a" * 1_000_000, b"b" * 1_000_000}
    try:
        seen, deadline = set(), time.monotonic() + 60
        while seen != whole and time.monotonic() < deadline:
            data = cache.read("test", KEY)
            assert data in whole or (data is None and not seen)
            seen |= {data} - {None}
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert seen == whole
    assert cache.read("test", KEY) in whole
