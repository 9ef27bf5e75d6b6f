"""Dumps, reproducers, `--bisect` and `--reduce`, on faults that the tests plant in the compiler."""

import re
import shlex
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path

import jax
import pytest

import hlo
from hlo.backends.compile import compile_text
from hlo.backends.runtime.program import FusionCode
from hlo.errors import InternalError, SetupError
from hlo.ir import Instruction, Module
from hlo.passes import pipeline
from hlo.passes.options import Options
from tests.text.samples import EVERYTHING, SOFTMAX

INTERPRETER = "--backend=interpreter"


def chain(middle: str) -> str:
    """Forty instructions, with `middle` among them, which makes %b from %x19 and %a."""
    lines = ["a = f32[8] parameter(0)", "x0 = f32[8] parameter(1)"]
    lines += [f"x{n + 1} = f32[8] {'sine' if n % 2 else 'add'}(x{n}{'' if n % 2 else ', a'})" for n in range(19)]
    lines += [middle, "y0 = f32[8] add(b, a)"]
    lines += [f"y{n + 1} = f32[8] add(y{n}, x{n})" for n in range(19)]
    return "\n".join(lines)


SUBTRACTS = chain('b = f32[8] subtract(x19, a), metadata={source_file="model.py" source_line=7}')


def plant(
    monkeypatch: pytest.MonkeyPatch, opcode: str, spoil: Callable[[Instruction], None], optional: bool = True
) -> None:
    """Adds a pass that looks at every instruction, and spoils those of one opcode."""

    def planted(module: Module, options: Options) -> bool:
        changed = False
        for instruction in (i for computation in module.computations() for i in computation.instructions):
            is_target = instruction.opcode == opcode and instruction.name != "spoilt"
            if (not optional or options.allows(f"visit-{instruction.opcode}", instruction)) and is_target:
                spoil(instruction)
                instruction.name, changed = "spoilt", True
        return changed

    monkeypatch.setitem(pipeline.NORMALIZE, "planted", planted)


def swap_operands(instruction: Instruction) -> None:
    instruction.set_operands(reversed(instruction.operands))


def crash(instruction: Instruction) -> None:
    raise KeyError("planted")


def rerun(opt, text: str):
    """Do what the file's RUN line says."""
    return opt(text, *shlex.split(text.splitlines()[0].partition("%s")[2]))


def test_compare_shows_the_worst_element(opt, monkeypatch: pytest.MonkeyPatch) -> None:
    plant(monkeypatch, "subtract", swap_operands)
    status, _, err = opt(
        "y = subtract(f32[3] constant({1, 2, 9}), f32[3] constant({1, 3, 4}))", INTERPRETER, "--compare=interpreter"
    )
    assert status == 1
    assert "result 0 differs in 2 of 3 elements; the worst is at [2]: got -5.0, expected 5.0" in err


def test_a_sound_compiler_leaves_nothing_to_find(opt) -> None:
    assert opt(SUBTRACTS, INTERPRETER, "--bisect").out.endswith("nothing to bisect\n")
    assert opt(SUBTRACTS, INTERPRETER, "--reduce").err.endswith("nothing to reduce\n")


@pytest.mark.parametrize("spoil", [swap_operands, crash, lambda instruction: instruction.set_operands([])])
def test_bisect_names_the_pass_and_the_rewrite(opt, monkeypatch: pytest.MonkeyPatch, spoil) -> None:
    plant(monkeypatch, "subtract", spoil)
    out = opt(SUBTRACTS, INTERPRETER, "--bisect").out
    assert "\npass: planted\nrewrite: visit-subtract on subtract %b (from model.py:7)" in out


def test_bisect_names_a_pass_that_cannot_be_left_out(opt, monkeypatch: pytest.MonkeyPatch) -> None:
    plant(monkeypatch, "subtract", swap_operands, optional=False)
    assert "\npass: planted\nrewrite: none" in opt(SUBTRACTS, INTERPRETER, "--bisect").out


def test_bisect_names_a_wrong_kernel(opt, monkeypatch: pytest.MonkeyPatch) -> None:
    generator = import_module("hlo.backends.triton.generate")
    candidates = generator.candidates

    def miscompile(fusion: Instruction, options: Options) -> Iterator[FusionCode]:
        wrong = Instruction("fusion", fusion.shape, fusion.operands, dict(fusion.attributes))
        wrong.attributes["calls"] = body = fusion.attributes["calls"].clone()
        for member in body.instructions:
            if member.opcode == "subtract":
                swap_operands(member)
        code = next(candidates(wrong, options))
        wrong.set_operands(())
        yield code

    monkeypatch.setattr(generator, "candidates", miscompile)
    text = 'a = f32[8] parameter(0)  b = subtract(sine(a), a), metadata={source_file="model.py" source_line=7}'
    out = opt(text, "--backend=triton-interpreter", "--bisect").out
    assert re.search(
        r"every pass keeps the result, and the fault is in the kernel for fusion .* \(from model.py:7\)", out
    )


@pytest.mark.parametrize("spoil", [swap_operands, crash])
def test_reduce_leaves_the_faulty_instruction(opt, monkeypatch: pytest.MonkeyPatch, spoil) -> None:
    plant(monkeypatch, "subtract", spoil)
    small = opt(SUBTRACTS, INTERPRETER, "--reduce").out
    assert [i.opcode for i in hlo.parse(small).entry.instructions] == ["parameter", "parameter", "subtract"]
    assert rerun(opt, small).status == 1


def test_reduce_looks_inside_loops(opt, monkeypatch: pytest.MonkeyPatch) -> None:
    plant(monkeypatch, "tanh", lambda instruction: setattr(instruction, "opcode", "sine"))
    small = opt(EVERYTHING.replace("s32[] parameter(1)", "s32[] constant(0)"), INTERPRETER, "--reduce").out
    assert [i.opcode for c in hlo.parse(small).computations() for i in c.instructions] == ["parameter", "tanh"]


def test_reduce_keeps_the_inputs_that_a_fault_needs(opt, monkeypatch: pytest.MonkeyPatch) -> None:
    plant(monkeypatch, "round-nearest-even", lambda instruction: setattr(instruction, "opcode", "round-nearest-afz"))
    ties = "half = f32[8] broadcast(f32[] constant(0.5)), dimensions={}  b = round-nearest-even(add(floor(x19), half))"
    small = opt(chain(ties), INTERPRETER, "--reduce").out
    assert len(hlo.parse(small).entry.instructions) == 2
    assert "--inputs" in small and "disagree" in rerun(opt, small).err


@pytest.mark.parametrize("compile_it", [hlo.compile, compile_text])
def test_an_internal_error_saves_a_reproducer(opt, monkeypatch: pytest.MonkeyPatch, compile_it) -> None:
    monkeypatch.setenv("HLO_CACHE_DIR", str(Path("cache").absolute()))
    plant(monkeypatch, "subtract", crash)
    with pytest.raises(InternalError, match="in the pass planted: KeyError in crash") as error:
        compile_it(SOFTMAX, "interpreter")
    saved = Path(re.search(r"is saved in (.*)", str(error.value))[1]).read_text()
    assert str(hlo.parse(saved)) == str(hlo.parse(SOFTMAX))
    status, _, err = rerun(opt, saved)
    assert status == 1 and "KeyError in crash" in err and "Traceback" not in err


def test_a_kernel_that_does_not_build_saves_a_reproducer(opt, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("hlo.backends.interface.load_native", lambda backend, program, *_: crash(program))
    with pytest.raises(InternalError, match="KeyError in crash") as error:
        hlo.hlo_jit(lambda x: x * x, backend="cpu")(jax.device_put(2.0, jax.devices("cpu")[0]))
    assert " multiply(" in Path(re.search(r"is saved in (.*)", str(error.value))[1]).read_text()


def test_the_dump_holds_each_change_and_the_kernels(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    compile_text(SOFTMAX, "triton")  # A dump must not be skipped for what is in the cache.
    monkeypatch.setenv("HLO_DUMP_DIR", str(tmp_path / "dump"))
    executable = compile_text(SOFTMAX, "triton")
    hlo.compile(SOFTMAX, "cpu")
    gpu, cpu = sorted((tmp_path / "dump").iterdir())
    steps = [hlo.parse(path.read_text()) for path in sorted(gpu.glob("*.hlo"))]
    assert len(steps) > 3 and str(steps[0]) == str(hlo.parse(SOFTMAX)) and str(steps[-1]) == executable.text
    assert [path.read_text() for path in gpu.glob("kernel-*.py")] == [code.source for code in executable.program.codes]
    assert any(cpu.glob("kernel-*.c"))

    monkeypatch.setenv("HLO_DUMP_DIR", str(gpu / "optimized.hlo"))
    with pytest.raises(SetupError, match="cannot write to HLO_DUMP_DIR"):
        hlo.compile(SOFTMAX, "interpreter")
