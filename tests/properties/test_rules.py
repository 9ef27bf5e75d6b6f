"""Each rewrite rule keeps the exactness that it declares, on its FileCheck examples and on generated modules."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from hypothesis import given

from hlo.backends.reference import interpreter
from hlo.evaluate import Array
from hlo.ir import Module
from hlo.passes import pipeline
from hlo.passes.fuel import Fuel
from hlo.passes.options import Options
from hlo.passes.simplify.algebraic import RULES
from hlo.passes.simplify.rewriter import Exactness, Rule, apply_rules
from hlo.text.parser import parse
from hlo.verifier import verify
from tests.properties import error_bounds
from tests.properties.error_bounds import Freedom
from tests.properties.generator import Case, random_arguments
from tests.properties.strategies import cases, examples

FILECHECK = Path(__file__).parents[1] / "filecheck"
_FREEDOM = {Exactness.EXACT: Freedom.NONE, Exactness.ROUNDING: Freedom.DEFAULT}


def rule_examples() -> Iterator[Module]:
    for folder in ("algsimp", "constant_folding", "tuple-simplifier"):
        for path in sorted((FILECHECK / folder).glob("*.hlo")):
            yield from map(parse, path.read_text("utf-8").split("// -----"))


def check_rules(module: Module, samples: list[list[Array]], rules: Iterable[Rule] = RULES) -> set[str]:
    """Applies the rules one rewrite at a time, holds each to its class, and returns the names of those that applied."""
    by_name = {rule.name: rule for rule in rules}
    applied = set()
    module = module.clone()
    pipeline.run_passes(module, ["call-inliner", "dce"], Options())
    while True:
        before, fuel = module.clone(), Fuel(1)
        if not apply_rules(module, Options(fuel=fuel), by_name.values(), merge_equal=True):
            return applied
        verify(module)
        name = fuel.spent[0].name
        applied.add(name)
        freedom = Freedom.NONE if name == "cse" else _FREEDOM[by_name[name].exactness]
        for arguments in samples:
            bounds = error_bounds.run(before, arguments, freedom)
            violation = error_bounds.first_violation(interpreter.load(module)(arguments), bounds)
            assert violation is None, f"{name} broke its promise: {violation}\n{before}"


def check_examples(rules: Iterable[Rule] = RULES) -> set[str]:
    special_seeds = (2, 4, 9, 14, 19, 24, 29, 34)  # all but the first are rich in NaN, infinity and -0.0
    return set().union(
        *(check_rules(m, [random_arguments(m, seed) for seed in special_seeds], rules) for m in rule_examples())
    )


def test_every_rule_has_an_example_and_keeps_its_class_there() -> None:
    assert {rule.name for rule in RULES} - check_examples() == set()


@examples(25)
@given(cases())
def test_rules_keep_their_class_on_generated_modules(case: Case) -> None:
    check_rules(case.module, [case.arguments])


def test_rules_have_distinct_names() -> None:
    assert len({rule.name for rule in RULES}) == len(RULES)
