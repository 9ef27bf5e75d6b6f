"""Whatever we print, we and XLA can read."""

from hypothesis import given
from jax._src.lib import xla_client

from hlo.ir import Module
from hlo.passes import pipeline
from hlo.passes.simplify.structure import computation_key
from hlo.text.parser import parse
from tests.options import for_h100
from tests.properties.generator import Case
from tests.properties.strategies import cases, examples


def before_and_after_the_passes(case: Case) -> list[Module]:
    optimized = case.module.clone()
    pipeline.optimize(optimized, for_h100())
    return [case.module, optimized]


@examples(40)
@given(cases())
def test_print_then_parse_is_the_identity(case: Case) -> None:
    for module in before_and_after_the_passes(case):
        again = parse(str(module))
        assert str(again) == str(module)
        assert (again.result_shape, again.aliases) == (module.result_shape, module.aliases)
        assert computation_key(parse(str(again)).entry) == computation_key(again.entry)


@examples(40)
@given(cases())
def test_xla_parses_what_we_print(case: Case) -> None:
    for module in before_and_after_the_passes(case):
        theirs = xla_client.hlo.hlo_module_from_text(str(module))
        assert len(parse(theirs.to_string()).entry.instructions) == len(module.entry.instructions)
