"""`hlo.install` and `python -m hlo`."""

import ast
import threading
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import hlo
from hlo import hlo_jit
from hlo.frontends.jax import primitive
from hlo.testing import assert_equivalent
from tests.frontends.support import assert_close, noise, output_of, python

SCRIPTS = Path(__file__).with_name("scripts")
X = noise(4, 4)


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    hlo.uninstall()


def rows(installation):
    return {line.split()[0]: line for line in installation.summary().splitlines()[2:]}


def is_ours(fn, *args):
    return "hlo_jit_" in fn.lower(*args).as_text()


def uncompilable(x):
    return x + lax.rng_uniform(1.0, 1.0, ())


def test_a_function_that_ran_before_is_switched_and_switched_back():
    @jax.jit
    def early(x):
        return jnp.tanh(x) @ X

    expected = early(X)
    with hlo.install(fallback=False) as installation:
        assert_close(early(X), expected, 1e-2)
        assert list(rows(installation)) == ["early"]
        assert is_ours(early, X)
    assert not is_ours(early, X)
    with hlo.install(fallback=False) as again:
        early(X)
    assert not rows(again)  # the executable was kept


def test_it_holds_in_other_threads():
    installation = hlo.install()
    thread = threading.Thread(target=jax.jit(lambda x: x * 3), args=(X,))
    thread.start()
    thread.join()
    hlo.uninstall()
    assert list(rows(installation)) == ["<lambda>"]


def test_jax_keeps_its_own_ops_but_not_a_loop_of_the_users():
    with hlo.install() as installation:
        jax.grad(lambda x: jax.nn.softmax(jnp.sort(x) @ x)[0, 0])(jax.random.normal(jax.random.key(0), (3, 3)))
        jnp.searchsorted(jnp.arange(9), 3)
        assert not rows(installation)
        assert lax.fori_loop(0, 5, lambda i, total: total + i, 0) == 10
    assert len(rows(installation)) == 1


def test_donation_references_keys_and_pmap():
    def step(state, counter, key):
        counter[...] += 1
        return state + jax.random.normal(key, state.shape), jax.random.fold_in(key, 1)

    expected = jax.jit(step)(X, jax.new_ref(0), jax.random.key(0))
    with hlo.install(fallback=False) as installation:
        state, counter = jnp.array(X), jax.new_ref(0)
        assert_close(jax.jit(step, donate_argnums=0)(state, counter, jax.random.key(0)), expected)
        assert state.is_deleted()
        assert counter[...] == 1
        assert_close(jax.pmap(lambda x: lax.psum(x * 2, "i"), "i")(X[:1]), X[:1] * 2)
    assert len(rows(installation)) == 2


def test_a_fallback_warns_once_and_is_listed():
    fn = jax.jit(uncompilable)
    with hlo.install() as installation, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close((fn(X), fn(X[0])), (X + 1, X[0] + 1))
    (warning,) = caught
    assert "uncompilable" in str(warning.message) and "rng" in str(warning.message)
    assert warning.filename == __file__
    assert "left to jax.jit" in rows(installation)["uncompilable"]


def test_a_fallback_can_be_an_error_and_hlo_jit_has_none():
    with hlo.install(fallback=False), pytest.raises(hlo.HloError, match=r"cannot compile uncompilable.*rng"):
        jax.jit(uncompilable)(X)
    with hlo.install(), pytest.raises(hlo.HloError, match="rng"):
        hlo_jit(uncompilable)(X)


def test_a_wrong_option_installs_nothing():
    for options in ({"bakend": "cpu"}, {"mode": "fast"}):
        with pytest.raises(hlo.HloError, match=r"bakend|mode must be"):
            hlo.install(**options)
    assert not is_ours(jax.jit(lambda x: x + 1), X)


def test_references_of_tests_and_exports_stay_plain():
    with hlo.install() as installation:
        assert_equivalent(lambda x: x * 2, X)
        assert "hlo_jit" not in jax.export.export(jax.jit(lambda x: x * 2))(X).mlir_module()
    assert not rows(installation)


def test_compare_runs_no_effect_twice_and_spoils_no_argument():
    seen = []

    def step(state, counter):
        lax.fori_loop(0, 2, lambda i, _: jax.debug.callback(seen.append, i, ordered=True), None)
        counter[...] += 1
        return state * 2

    def reads(x):
        return x + io_callback(lambda: np.int32(seen.append("read") or 1), jax.ShapeDtypeStruct((), np.int32))

    with hlo.install(compare=True) as installation:
        counter, fn = jax.new_ref(0), jax.jit(step, donate_argnums=0)
        assert_close(fn(fn(jnp.array(X), counter), counter), X * 4)
        jax.effects_barrier()
        assert jax.jit(reads)(1) == 2
    assert seen == [0, 1, 0, 1, "read"]
    assert counter[...] == 2
    assert "agree" in rows(installation)["step"]
    assert "not compared" in rows(installation)["reads"]


def test_compare_finds_a_wrong_result(monkeypatch):
    compile_text = primitive.compile_text
    monkeypatch.setattr(
        primitive, "compile_text", lambda text, *args: compile_text(text.replace(" sine(", " cosine("), *args)
    )
    with hlo.install(compare=True) as installation:
        assert_close(jax.jit(lambda x: jnp.sin(x))(X), np.sin(X))
    assert "differs in 16 of 16" in rows(installation)["<lambda>"]


@pytest.mark.parametrize(("sine", "verdict"), [(" sine(", "agree, apart from result[0]"), (" cosine(", "[1] differs")])
def test_compare_tells_rounding_noise_from_a_small_wrong_result(sine, verdict, monkeypatch):
    compile_text = primitive.compile_text
    monkeypatch.setattr(
        primitive, "compile_text", lambda text, *args: compile_text(text.replace(" sine(", sine), *args)
    )
    x = np.random.default_rng(0).standard_normal((300, 64), np.float32)
    with hlo.install(compare=True) as installation:
        jax.jit(lambda x: ((x - x.mean(0)).sum(0), jnp.sin(x) * 1e-12))(x)
    assert verdict in rows(installation)["<lambda>"]


PROGRAM = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
from hlo import hlo_jit
import jax, sibling
print(__name__, sys.argv[1:], jax.jit(lambda x: x + sibling.ONE)(1.0).dtype)
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["folder/program.py"], ["-m", "program"]])
def test_the_command_runs_a_program_as_python_does(target, tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "program.py").write_text(PROGRAM, encoding="utf-8-sig", newline="\r\n")
    (folder / "sibling.py").write_text("ONE = 1")
    arguments = ["--summary", "-m", "a b", "--", "-h"]
    process = python("-m", "hlo", "--summary", *target, *arguments, cwd=folder if "-m" in target else tmp_path)
    output, errors = process.communicate(timeout=400)
    assert (process.returncode, output) == (7, f"__main__ {arguments} float64\n"), errors
    assert "compiled 1 function and left 0" in errors


def test_the_command_names_a_missing_script():
    process = python("-m", "hlo", "absent.py")
    assert "absent.py" in process.communicate(timeout=400)[1]
    assert process.returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("library", ["flax", "equinox", "keras", "numpyro"])
def test_unedited_scripts(library):
    script = str(SCRIPTS / f"with_{library}.py")
    exact = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    expected = ast.literal_eval(output_of(python(script, **exact)))
    process = python("-m", "hlo", "--summary", "--no-fallback", script, **exact)
    output, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    assert ("/numpyro/" if library == "numpyro" else "train_step") in errors.partition("hlo-jit compiled")[2]
    np.testing.assert_allclose(ast.literal_eval(output), expected, rtol=1e-4)
