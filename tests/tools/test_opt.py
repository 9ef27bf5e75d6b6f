"""`hlo-opt` as a user meets it."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hlo
from hlo import limits
from hlo.comparison import find_mismatch
from hlo.frontends.opt.stages import STAGES
from hlo.passes.pipeline import PASSES
from tests.text.samples import EVERYTHING, SOFTMAX

ROOT = Path(__file__).parents[2]
DOUBLE = "x = f32[3] parameter(0)  dead = negate(x)  y = add(x, x)"
INTERPRET = ("--run", "--backend=interpreter")


def test_text_needs_neither_jax_nor_triton() -> None:
    script = (
        "import sys; from hlo.frontends.opt import main; status = main(['-']);"
        "sys.exit(status or 'jax' in sys.modules or 'triton' in sys.modules)"
    )
    text = "\ufeff" + EVERYTHING.replace("\n", "\r\n")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [sys.executable, "-c", script], input=text.encode(), capture_output=True, cwd=ROOT, env=environment
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert hlo.parse(done.stdout.decode()).is_scheduled
    assert "模型" in done.stdout.decode()


@pytest.mark.parametrize(("flag", "names"), [("--list-passes", PASSES), ("--list-stages", STAGES)])
def test_listings(opt, flag: str, names: dict[str, object]) -> None:
    rows = [line.split(maxsplit=1) for line in opt("", flag).out.splitlines()]
    assert [name for name, _ in rows] == list(names)


@pytest.mark.parametrize(
    ("stage", "sign"),
    [
        ("input", "exponential(%shifted)"),
        ("simplified", "ENTRY"),
        ("core", "ENTRY"),
        ("hlo", "is_scheduled=true"),
        ("buffer-assignment", "arena 0"),
        ("triton", "@triton.jit"),
        ("ptx", ".target sm_90"),
        ("c", "void *const *arguments"),
        ("report", "1 kernel for triton"),
        ("html", "<!doctype html>"),
        ("dot", "digraph"),
    ],
)
def test_stages(opt, stage: str, sign: str) -> None:
    status, out, err = opt(SOFTMAX, f"--stage={stage}")
    assert (status, err) == (0, "")
    assert sign in out


def test_passes_take_either_spelling_and_show_their_work(opt) -> None:
    status, out, err = opt(DOUBLE, "--passes=call_inliner,dce,constant-folding", "--print-after-all", "--time-passes")
    assert status == 0
    assert "negate" not in out
    assert "// after call-inliner: no change\n// after dce\nHloModule" in err
    assert {"call-inliner", "dce", "constant_folding", "total"} <= {line.split()[-1] for line in err.splitlines()[-4:]}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("x = f32[3] parameter(0", (), "input.hlo:1:23: expected ')'"),
        (f"{DOUBLE}\n// -----\n\nx = oops(", ("--split-input-file",), "input.hlo:4:5: expected an opcode"),
        (DOUBLE.encode("utf-16"), (), "input.hlo:1:1: expected HLO text in UTF-8"),
        (DOUBLE, ("--passes=dec",), "there is no pass 'dec'"),
        (DOUBLE, ("--stage=c", "--platform=CUDA"), "--stage=c needs --platform=cpu"),
        ("x = f32[] infeed()", (), "the op infeed is not supported"),
        ("x = f32[1000000,1000000,100] parameter(0)", INTERPRET, "the limit on a run's memory"),
        ("x = f32[1000000,1000000,100] iota(), iota_dimension=0", INTERPRET, "the limit is"),
        ("x = s2[2] parameter(0)", ("--run", "--platform=cpu"), "the cpu back end has no type s2"),
        (DOUBLE, (*INTERPRET, "--inputs", "missing.npy"), "cannot read missing.npy"),
        (DOUBLE, (*INTERPRET, "--inputs", "input.hlo"), "is not a whole .npy or .npz file"),
    ],
)
def test_a_failure_is_one_message_and_keeps_the_output_file(
    opt, text: str, flags: tuple[str, ...], message: str
) -> None:
    Path("kept.hlo").write_text("precious")
    status, out, err = opt(text, *flags, "-o", "kept.hlo")
    assert (status, out) == (1, "")
    assert err.startswith("hlo-opt: error: ") and message in err
    assert Path("kept.hlo").read_text() == "precious"
    assert sorted(os.listdir()) == ["input.hlo", "kept.hlo"]


@pytest.mark.parametrize(
    "flags", [("--run", "--stage=hlo"), ("--backend=cpu",), ("--run", "--seed=-1"), ("--stage=x",)]
)
def test_a_wrong_command_line_exits_with_2(opt, flags: tuple[str, ...]) -> None:
    assert opt(DOUBLE, *flags).status == 2


def test_a_file_past_the_limit_is_refused_unread(opt, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(limits, "FILE_BYTES", 10)
    assert "past the limit of 10 bytes" in opt(DOUBLE).err


def test_output_goes_through_a_link_and_keeps_permissions(opt) -> None:
    Path("real.hlo").touch(0o600)
    Path("link.hlo").symlink_to("real.hlo")
    assert opt(DOUBLE, "--passes=dce", "-o", "link.hlo") == (0, "", "")
    assert Path("link.hlo").is_symlink() and Path("real.hlo").stat().st_mode & 0o777 == 0o600
    assert len(hlo.parse(Path("real.hlo").read_text()).entry.instructions) == 2
    assert "cannot write no/such.hlo" in opt(DOUBLE, "--passes=dce", "-o", "no/such.hlo").err


def test_random_inputs_follow_the_seed(opt) -> None:
    first, again, other = (opt(DOUBLE, *INTERPRET, f"--seed={seed}").out for seed in (1, 1, 2))
    assert first == again != other


def test_inputs_and_results_as_files(opt) -> None:
    text = "t = tuple(subtract(f32[2] parameter(0), f32[2] parameter(1)), negate(bf16[] parameter(2)))"
    np.savez("two.npz", z=np.float32([5, 7]), a=np.array([1, 2], ">f4"))
    np.save("one.npy", np.array(1.5, ml_dtypes.bfloat16))
    inputs = ("--inputs", "two.npz", "one.npy")
    assert opt(text, *INTERPRET, *inputs).out == "result 0: f32[2]\n[4., 5.]\nresult 1: bf16[]\n-1.5\n"
    assert opt(text, *INTERPRET, *inputs, "-o", "out.npz").status == 0
    with np.load("out.npz") as results:
        assert results["arr_0"].tolist() == [4, 5]
        assert results["arr_1"].view(ml_dtypes.bfloat16) == -1.5
    assert "takes 3 arrays, but --inputs gives 2" in opt(text, *INTERPRET, "--inputs", "two.npz").err
    assert "argument 0 must be f32[2]" in opt(text, *INTERPRET, "--inputs", "one.npy", "two.npz").err


@pytest.mark.parametrize(("backend", "reference"), [("interpreter", "xla"), ("cpu", "interpreter")])
def test_compare_agrees(opt, backend: str, reference: str) -> None:
    status, out, _ = opt(EVERYTHING, f"--backend={backend}", f"--compare={reference}")
    assert status == 0 and out.startswith(f"{backend} and {reference} agree")


@pytest.mark.gpu
def test_compare_agrees_on_the_gpu(opt) -> None:
    assert opt(EVERYTHING, "--platform=gpu", "--compare=interpreter").out.startswith("triton and interpreter agree")


@pytest.mark.parametrize(
    ("actual", "expected", "position"),
    [
        ([1.0, np.nan, np.inf, -0.0], [1.00001, np.nan, np.inf, 0.0], None),
        ([1.1, 3.0, 3.0], [1.0, 2.0, 3.0], (1,)),
        ([9.0, np.nan], [1.0, 2.0], (1,)),
        ([1.0, 1e300], [1.0, np.inf], (1,)),
        ([1e-20, 3e-20], [1e-20, 2e-20], (1,)),
        ([1e9, 1.0, 1.5], [1e9, 1.0, 1.0], (2,)),
        ([2**62, 2**62], [2**62, 2**62 + 1], (1,)),
        ([1j], [-1j], (0,)),
    ],
)
def test_the_worst_element(actual: list[complex], expected: list[complex], position: tuple[int] | None) -> None:
    mismatch = find_mismatch([np.array(actual)], [np.array(expected)], 1e-4)
    assert (mismatch and mismatch.position) == position


def test_a_target_names_the_gpu(opt) -> None:
    text = "x = f8e4m3fn[64] parameter(0)\ny = f32[64] convert(x)"
    assert ".target sm_80" in opt(text, "--target=sm_80", "--stage=ptx").out
    assert opt(text, "--target=sm_86", "--backend=triton-interpreter", "--compare=interpreter").status == 0
    for flags in (["--target=sm_61"], ["--target=sm_80", "--platform=cpu"], ["--target=sm_80", "--run"]):
        status, _, message = opt(text, *flags)
        assert status == 2 and "--target" in message.splitlines()[-1]
