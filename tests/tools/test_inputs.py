"""`hlo-opt` reads what JAX and XLA write, stops for Ctrl-C, and judges a mismatch by wider floats."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.frontends.opt.precision import errors_against_wider_run
from tests.tools.reported import f32, on_host

X = np.float32([[1, 2, 3], [4, 5, 6]])
TABLE = np.arange(3000, dtype=np.float32).reshape(1000, 3)
EXPECTED = (X @ TABLE.T).T


@jax.jit
def function(x):
    return (x @ TABLE.T).T


def wrapped(message):
    """As the first field of another."""
    length, groups = len(message), []
    while length:
        length, low = divmod(length, 128)
        groups.append(low | 128 * bool(length))
    return b"\n" + bytes(groups) + message


def proto():
    return function.lower(X).compiler_ir("hlo").as_serialized_hlo_module_proto()


FORMATS = {
    "StableHLO": lambda: function.lower(X).as_text(),
    "with locations": lambda: function.lower(X).as_text(debug_info=True),
    "as Windows saves it": lambda: "\ufeff// a model\r\n\r\n" + function.lower(X).as_text().replace("\n", "\r\n"),
    "bytecode": lambda: jax.export.export(function)(X).mlir_module_serialized,
    "HloModuleProto": proto,
    "HloProto": lambda: wrapped(proto()),
    "HloSnapshot": lambda: wrapped(wrapped(proto())),
}


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_gives_the_same_result(opt, form):
    np.save("x.npy", X)
    assert opt(FORMATS[form](), "--run", "--backend=interpreter", "--inputs=x.npy", "-o", "out.npz") == (0, "", "")
    np.testing.assert_array_equal(np.load("out.npz")["arr_0"], EXPECTED)


def test_parse_reads_stablehlo_with_its_source_lines():
    module = hlo.parse(FORMATS["with locations"]())
    np.testing.assert_array_equal(hlo.compile(module, "interpreter")(X)[0], EXPECTED)
    assert __file__ in str(module)


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (lambda: "// first\n\nfunc.func @main() {\n  stablehlo.dote\n}", "input.hlo:4:3"),
        (lambda: FORMATS["bytecode"]()[:200], "as StableHLO"),
        (lambda: proto()[:-40], "as an HLO proto"),
    ],
)
def test_damaged_input_gets_one_line(opt, damaged, message):
    status, _, error = opt(damaged())
    assert status == 1 and message in error and error.count("\n") == 1


def test_several_modules_get_a_hint(opt):
    text = hlo.hlo_jit(lambda x: on_host(x + 1) * 2).lower(f32(4)).as_text()
    status, _, error = opt(text)
    assert status == 1 and "--split-input-file" in error
    assert opt(text, "--split-input-file").status == 0


ENDLESS = """
test { x = s32[64] parameter(0)  first = s32[1] slice(x), slice={[0:1]}  one = s32[] reshape(first)
       limit = s32[] constant(100)  ROOT below = pred[] compare(one, limit), direction=LT }
body { x = s32[64] parameter(0)  ROOT turned = s32[64] reverse(x), dimensions={0} }
ENTRY main { x = s32[64] parameter(0)  ROOT loop = s32[64] while(x), condition=test, body=body }
"""
# Says when the program is about to run, so that the signal cannot come while it is still being compiled.
ANNOUNCING = """
import sys
from hlo.backends.runtime.launcher import LoadedProgram
from hlo.frontends.opt import main
run = LoadedProgram.run
LoadedProgram.run = lambda *args: print(flush=True) or run(*args)
sys.exit(main(sys.argv[1:]))
"""


def test_ctrl_c_stops_an_endless_loop(tmp_path):
    (tmp_path / "endless.hlo").write_text(ENDLESS)
    command = [sys.executable, "-c", ANNOUNCING, str(tmp_path / "endless.hlo"), "--run", "--backend=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as process:
        try:
            assert process.stdout.readline()
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


def test_the_more_accurate_side_is_no_mismatch(opt):
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.T / 2) @ v

    text = hlo.hlo_jit(attention).lower(*[jax.ShapeDtypeStruct((256, 64), jnp.bfloat16)] * 3).as_text()
    assert opt(text, "--backend=cpu", "--compare=xla", "--tolerance=0.031").status == 1
    status, out, _ = opt(text, "--backend=cpu", "--compare=xla")
    assert status == 0 and "against wider floats" in out


@pytest.mark.parametrize(("ours", "excused"), [(1, True), (0.5, True), (-1, False), (np.nan, False)])
def test_only_the_nearer_side_is_excused(ours, excused):
    module = hlo.parse(
        "x = bf16[] parameter(0) c = bf16[] constant(1024) s = bf16[] add(x, c) y = bf16[] subtract(s, c)"
    )
    one, got, rounded = (np.array(value, jnp.bfloat16) for value in (1, ours, 0))
    assert errors_against_wider_run(module, [one], [got], [rounded], 0.03).excused == excused


def test_a_conversion_that_is_asked_for_still_rounds():
    module = hlo.parse("x = f32[] parameter(0) n = bf16[] convert(x) w = f32[] convert(n) y = f32[] subtract(x, w)")
    x, rest = np.float32(1 + 2**-10), np.float32(2**-10)
    assert not errors_against_wider_run(module, [np.array(x)], [np.zeros((), x.dtype)], [np.array(rest)], 0.03).excused
