"""Saved executables."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo import hlo_jit
from tests.frontends.support import assert_close, noise, output_of, python

VERSION_1 = Path(__file__).with_name("version1.hlox")  # of `lambda x, p: {"y": x * p["w"] + [1, 2, 3]}`


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    weights: jax.Array
    key: jax.Array


class Metrics(NamedTuple):
    loss: jax.Array
    nothing: None


OFFSETS = noise(3).astype(jnp.bfloat16)


def step(state, unused, power, *, rate):
    key, other = jax.random.split(state.key)
    weights = state.weights**power - rate * jax.random.uniform(other, (3,)) + OFFSETS
    return State(weights, key), [Metrics(weights.sum(), None), {2: rate}]


def fresh_state():
    return State(jnp.arange(3.0), jax.random.key(5))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "step.hlox"
    hlo_jit(step, static_argnums=2, donate_argnums=0).lower(fresh_state(), 1, 2, rate=0.5).compile().save(path)
    return path


def test_round_trip(path):
    expected_state, (expected_metrics, _) = step(fresh_state(), 1, 2, rate=0.25)
    given = fresh_state()
    state, (metrics, rates) = hlo.load(path)(given, 1, rate=0.25)
    assert_close(state, expected_state)
    assert_close(metrics._asdict(), expected_metrics._asdict())
    assert rates == {2: 0.25}
    assert given.weights.is_deleted()


def test_a_new_process_needs_neither_the_source_nor_a_compilation(path, tmp_path):
    script = f"""
import jax, hlo
from hlo.backends import compile
compile.compile_in_place = None
state, _ = hlo.load({str(path)!r})({{"weights": jax.numpy.arange(3.0), "key": jax.random.key(5)}}, 1, rate=0.25)
print(*state["weights"].tolist())
"""
    printed = output_of(python("-c", script, cwd=tmp_path))
    assert_close(np.float32(printed.split()), step(fresh_state(), 1, 2, rate=0.25)[0].weights)


def test_another_back_end_rebuilds_from_the_text(path):
    state, _ = hlo.load(path, backend="interpreter")(fresh_state(), 1, rate=0.25)
    assert_close(state, step(fresh_state(), 1, 2, rate=0.25)[0])


def test_a_version_1_file_still_loads():
    result = hlo.load(VERSION_1)(np.float32([1, 2, 3]), {"w": np.float32(2)})
    assert_close(result, {"y": np.float32([3, 6, 9])})


def test_wrong_arguments_are_named(path):
    loaded = hlo.load(path)
    with pytest.raises(hlo.HloError, match=r"argument 0.weights must be float32\[3\], but it is float32\[4\]"):
        loaded(State(jnp.ones(4), jax.random.key(0)), 1, rate=0.5)
    with pytest.raises(hlo.HloError, match=r"argument rate must be .* missing"):
        loaded(fresh_state(), 1)
    with pytest.raises(hlo.HloError, match="takes no argument 2; leave static"):
        loaded(fresh_state(), 1, 2, rate=0.5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "damaged"),
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], "damaged"),
        (lambda data: b"", "not a saved executable"),
        (lambda data: data.replace(b" 1\n", b" 2\n", 1), "version 2"),
    ],
)
def test_a_damaged_file_is_refused(path, tmp_path, damage, message):
    (tmp_path / "bad").write_bytes(damage(path.read_bytes()))
    with pytest.raises(hlo.HloError, match=f"bad: .*{message}"):
        hlo.load(tmp_path / "bad")


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(hlo.HloError, match="cannot read"):
        hlo.load(tmp_path / "none")
    with pytest.raises(hlo.HloError, match="cannot write"):
        hlo_jit(jnp.negative).lower(1.0).compile().save(tmp_path / "none" / "file")


def test_hosted_ops_cannot_be_saved_and_the_old_file_stays(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(hlo.HloError, match=r"cannot be saved.*pure_callback"):
        hlo_jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(noise(4)).compile().save(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "old"


@pytest.mark.parametrize("keep_unused", [False, True])
def test_unused_arguments_and_constants(tmp_path, keep_unused):
    fn = hlo_jit(lambda unused, x: (unused * OFFSETS, x + 1)[1], keep_unused=keep_unused)
    arguments = jnp.zeros(3), jnp.arange(3.0)
    fn.lower(*arguments).compile().save(tmp_path / "file")
    assert_close(hlo.load(tmp_path / "file")(*arguments), np.float32([1, 2, 3]))
    assert hlo.explain(fn, profile=True)(*arguments).seconds > 0


def test_mutable_references_cannot_be_saved_but_can_be_profiled(tmp_path):
    def accumulate(total, x):
        total[...] += x
        return x * 2

    total, x = jax.new_ref(jnp.zeros(3)), jnp.ones(3)
    for fn, *arguments in [(accumulate, total, x), (lambda x: accumulate(total, x), x)]:
        with pytest.raises(hlo.HloError, match=r"cannot be saved.*mutable reference"):
            hlo_jit(fn).lower(*arguments).compile().save(tmp_path / "file")
        assert hlo.explain(fn, profile=True)(*arguments).seconds > 0
    assert_close(total[...], np.zeros(3, np.float32))
