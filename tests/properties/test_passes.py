"""Each pass, and the whole pipeline, keeps the oracle's result."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlo.evaluate import evaluate, flatten
from hlo.passes import pipeline
from hlo.passes.fuel import Fuel
from hlo.passes.options import Numerics, Options
from hlo.verifier import verify
from tests.options import for_h100
from tests.properties import error_bounds
from tests.properties.checks import assert_agrees
from tests.properties.error_bounds import Freedom
from tests.properties.generator import Case
from tests.properties.strategies import cases, examples


def assert_every_pass_keeps_the_result(case: Case, options: Options, names: list[str] | None = None) -> None:
    module = case.module.clone()
    bounds = error_bounds.run(module, case.arguments, Freedom.STRICT if options.strict else Freedom.DEFAULT)

    def check(name: str, seconds: float, changed: bool) -> None:
        if changed:
            verify(module)
            violation = error_bounds.first_violation(flatten(evaluate(module.entry, case.arguments)), bounds)
            assert violation is None, f"after {name}, {violation}"

    if names is None:
        pipeline.optimize(module, options, check)
    else:
        pipeline.run_passes(module, names, options, check)


@pytest.mark.parametrize("numerics", ["default", "strict"])
@examples(50)
@given(case=cases())
def test_each_pass_of_the_pipeline(case: Case, numerics: Numerics) -> None:
    assert_every_pass_keeps_the_result(case, for_h100(numerics=numerics))


_BEFORE_FUSION = [name for name in pipeline.PASSES if name not in dict(pipeline.LOWER)]


@examples(50)
@given(cases(), st.permutations(_BEFORE_FUSION))
def test_passes_before_fusion_in_any_order(case: Case, names: list[str]) -> None:
    assert_every_pass_keeps_the_result(case, for_h100(), names)


@examples(30)
@given(cases(), st.integers(0, 40))
def test_the_pipeline_is_sound_wherever_its_fuel_runs_out(case: Case, limit: int) -> None:
    assert_every_pass_keeps_the_result(case, for_h100(fuel=Fuel(limit)))


@examples(30)
@given(cases())
def test_output_is_deterministic_and_a_pass_says_when_it_changes_it(case: Case) -> None:
    module, twin = case.module.clone(), case.module.clone()
    texts = [str(module)]

    def check(name: str, seconds: float, changed: bool) -> None:
        texts.append(str(module))
        assert changed or texts[-1] == texts[-2], f"{name} changed the module without saying so"

    pipeline.optimize(module, for_h100(), check)
    pipeline.optimize(twin, for_h100())
    assert str(twin) == texts[-1]


@examples(30)
@given(cases())
def test_the_optimising_interpreter(case: Case) -> None:
    assert_agrees(case, "--backend=interpreter")
