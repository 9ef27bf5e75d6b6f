"""Tuning checks each candidate against the first, keeps to its budget and remembers its choice."""

import contextlib
import dataclasses
import types

import numpy as np
import pytest

import hlo
from hlo.backends.runtime.launcher import timing
from hlo.backends.runtime.program import Call, FusionCode, MatmulCode, Matrix, Ref
from hlo.backends.triton.targets import H100, gpu_target
from hlo.backends.triton.tuning import choose
from hlo.backends.triton.tuning.trial import Outcome, Trial
from hlo.errors import InternalError
from hlo.passes.options import Options
from tests.runtime.programs import H100_DEVICE, triton_code

SIZE = 3000


def fusion_of(result, operands, body):
    parameters = "".join(f"p{i} = {shape} parameter({i})\n" for i, shape in enumerate(operands))
    names = ", ".join(f"p{i}" for i in range(len(operands)))
    text = f"body {{\n{parameters}{body}\n}}\nENTRY main {{\n{parameters}"
    return hlo.parse(f"{text}ROOT f = {result} fusion({names}), kind=kLoop, calls=body\n}}").entry.root


def candidate(value="x * x", stored=SIZE, repeats=1):
    body = f"""
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        for _ in range({repeats}):
            x = tl.load(source + i, i < {SIZE}, volatile=True).to(tl.float32)
            tl.store(out + i, {value}, i < {stored})
    """
    code = triton_code(body, 3, source="bf16", out="f32!")
    return FusionCode((Call(code, (Ref("operand", 0), Ref("result", 0))),))


@pytest.fixture
def square(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    body = f"x = f32[{SIZE}] convert(p0)\nROOT y = f32[{SIZE}] multiply(x, x)"
    return fusion_of(f"f32[{SIZE}]", [f"bf16[{SIZE}]"], body)


def test_a_trial_finds_wrong_values_and_one_unwritten_element(triton_runner, square):
    candidates = [candidate(), candidate("x * x * 1.001"), candidate("x * tl.abs(x)"), candidate(stored=SIZE - 1)]
    trial = Trial(square, candidates, cold=True)
    program = trial.program()
    untimed = tuple(step for step in program.steps if step.code.name != "stamp")
    zeros = [np.zeros(size, np.uint8) for size in program.parameter_bytes]
    _, figures = triton_runner.run(dataclasses.replace(program, steps=untimed), zeros)
    assert [agrees for agrees, _ in trial.verdicts(figures.view(np.float32))] == [True, True, False, False]


@pytest.mark.parametrize(
    ("runs", "best"),
    [
        ([[50, 30, 51, 31, 52, 30]], [50, 30]),
        ([[50, 900, 51, 400, 52, 700], [50, 30, 800, 31, 50, 600]], [50, 30]),
        ([[50, 800 >> run, 50, 1000, 50, 1000] for run in range(4)], [50, 100]),
    ],
    ids=["steady", "disturbed", "never steady"],
)
def test_a_trial_is_repeated_while_other_processes_disturb_it(square, runs, best, monkeypatch):
    pending = iter(runs)

    def run(arrays):
        arrays[0].view(np.int64).reshape(-1, timing.RECORD_WORDS)[2:, 0] = next(pending)
        return arrays

    monkeypatch.setattr("hlo.backends.triton.tuning.trial.load", lambda *_, **__: types.SimpleNamespace(run=run))
    trial = Trial(square, [candidate(), candidate(repeats=2)], cold=False)
    assert [round(1e9 * outcome.seconds * trial._repeats) for outcome in trial.run(0)] == best
    assert next(pending, None) is None


@pytest.mark.gpu
def test_a_candidate_is_not_dropped_for_rounding_at_the_edge_of_a_domain(square):
    slow, fast = candidate("tl.sqrt(x)", repeats=3000), candidate("tl.sqrt(x - 1e-6)", repeats=30)
    options = Options(gpu_target(), mode="max-autotune")
    assert choose.choose({square: 1}, lambda *_: iter([slow, fast]), options) == {square: fast}


@pytest.mark.gpu
def test_the_fastest_correct_candidate_wins_on_the_device(square):
    slow, wrong, broken, fast = candidate(repeats=3000), candidate("x"), candidate("missing"), candidate(repeats=30)
    options = Options(gpu_target(), mode="max-autotune")
    assert choose.choose({square: 1}, lambda *_: iter([slow, wrong, broken, fast]), options) == {square: fast}


@pytest.fixture
def races(monkeypatch):
    """Stands in for the device: a later candidate is always faster. Lists how many ran in each trial."""
    sizes = []

    class FakeTrial(Trial):
        def run(self, device):
            sizes.append(len(self._candidates))
            return [Outcome(1 / rank, True) for rank in range(1, sizes[-1] + 1)]

    monkeypatch.setattr(choose, "Trial", FakeTrial)
    monkeypatch.setattr(choose, "start_building", lambda platform: None)
    monkeypatch.setattr(choose.build, "start", lambda *_: {})
    monkeypatch.setattr(choose.build, "start_checks", lambda *_: {})
    monkeypatch.setattr(choose, "get_device", lambda ordinal: H100_DEVICE)
    monkeypatch.setattr(choose, "_build", lambda codes, *_, **__: set(codes))
    monkeypatch.setattr(choose.fitting, "spill_bytes", lambda *_: 0)
    monkeypatch.setattr(choose.build, "worker_count", lambda: 1)
    return sizes


@pytest.mark.parametrize(
    ("device", "settings", "tried"),
    [
        (0, {}, 5),
        (0, {"mode": "max-autotune"}, 20),
        (0, {"mode": "fast-compile"}, 1),
        (0, {"numerics": "strict"}, 1),
        (None, {}, 1),
    ],
)
def test_each_mode_keeps_its_budget_and_tunes_once(square, races, device, settings, tried):
    candidates = [candidate(repeats=repeats + 1) for repeats in range(20)]
    options = Options(dataclasses.replace(H100, device=device), **settings)
    for _ in range(2):
        assert choose.choose({square: 1}, lambda *_: iter(candidates), options) == {square: candidates[tried - 1]}
    assert races == ([tried] if tried > 1 else [])


@pytest.mark.parametrize(("mode", "winner"), [("default", 0), ("max-autotune", 1)])
def test_a_kernel_that_builds_slowly_has_rivals_only_on_request(square, races, mode, winner):
    candidates = [candidate("x" + " +\n        tl.load(source + i, i < 0, 0)" * 500), candidate()]
    options = Options(dataclasses.replace(H100, device=0), mode=mode)
    assert choose.choose({square: 1}, lambda *_: iter(candidates), options) == {square: candidates[winner]}


@pytest.mark.parametrize(("results", "winner"), [("abb", 2), ("abc", 0), ("ab", 0), ("aab", 1)])
def test_the_first_candidate_is_dropped_only_if_all_others_agree_against_it(
    square, races, results, winner, monkeypatch
):
    candidates = [candidate(repeats=repeats + 1) for repeats in range(len(results))]

    def run(trial, device):
        given = [results[candidates.index(each)] for each in trial._candidates]
        return [Outcome(1 / rank, result == given[0]) for rank, result in enumerate(given, 1)]

    monkeypatch.setattr(choose.Trial, "run", run)
    options = Options(dataclasses.replace(H100, device=0))
    assert choose.choose({square: 1}, lambda *_: iter(candidates), options) == {square: candidates[winner]}


@pytest.mark.parametrize("library_is_at_fault", [True, False])
def test_a_failed_race_is_blamed_on_a_library_only_if_ours_then_run(
    square, races, library_is_at_fault, monkeypatch, caplog
):
    ours = candidate()
    (call,) = ours.calls
    product = MatmulCode("product", call.code.arguments, (Matrix(2, 2, 2),) * 3, 1, False, 0)
    library = FusionCode((dataclasses.replace(call, code=product),))

    def run(trial, device):
        if library in trial._candidates or not library_is_at_fault:
            raise InternalError("the launch failed")
        return [Outcome(1, True)]

    monkeypatch.setattr(choose.Trial, "run", run)
    monkeypatch.setattr(choose.vendor, "path", str)
    options = Options(dataclasses.replace(H100, device=0))
    outcome = contextlib.nullcontext() if library_is_at_fault else pytest.raises(InternalError, match="launch failed")
    with caplog.at_level("INFO", "hlo"), outcome:
        assert choose.choose({square: 1}, lambda *_: iter([ours, library]), options) == {square: ours}
    assert ("libraries are left out" in caplog.text) == library_is_at_fault


def test_if_the_check_refuses_a_winner_the_others_race_again(square, races, monkeypatch):
    _, second, hazardous = candidates = [candidate(repeats=repeats + 1) for repeats in range(3)]
    monkeypatch.setattr(choose, "_build", lambda codes, _, checked: set(codes) - ({hazardous} if checked else set()))
    options = Options(dataclasses.replace(H100, device=0))
    for _ in range(2):
        assert choose.choose({square: 1}, lambda *_: iter(candidates), options) == {square: second}
    assert races == [3, 2]


def test_a_first_choice_that_does_not_fit_gives_way_even_without_tuning(square, races, monkeypatch):
    too_large, fitting = candidate(repeats=2), candidate()
    monkeypatch.setattr(choose, "_build", lambda codes, *_, **__: set(codes) - {too_large})
    monkeypatch.setattr(choose.fitting, "spill_bytes", lambda code, *_: None if code == too_large else 0)
    options = Options(dataclasses.replace(H100, device=0), mode="fast-compile")
    assert choose.choose({square: 1}, lambda *_: iter([too_large, fitting]), options) == {square: fitting}
