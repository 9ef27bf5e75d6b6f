"""Marks share `frontend_attributes` with each other, and with keys that are not ours."""

import hlo
from hlo import marks
from hlo.kernel.ir import Compute
from hlo.passes import pipeline
from tests.options import for_h100

FOREIGN = r'{note="a,shared=\"true\"", approximate="true",pairs={"x":[1,2]}}'


def exponential():
    return hlo.parse(f"x = f32[8] parameter(0)\ny = f32[8] exponential(x), frontend_attributes={FOREIGN}")


def test_one_mark_leaves_the_others_as_they_are():
    module = exponential()
    op = module.entry.root
    assert marks.APPROXIMATE.is_on(op) and not marks.SHARED.is_on(op)
    marks.SHARED.set(op)
    marks.NOT_FUSED.set(op, 'it is "large",\nand slow')
    marks.APPROXIMATE.clear(op)
    op = hlo.parse(str(module)).entry.root
    assert marks.SHARED.is_on(op) and not marks.APPROXIMATE.is_on(op)
    assert marks.NOT_FUSED.of(op) == "it is 'large', and slow"
    assert r'note="a,shared=\"true\""' in str(module) and 'pairs={"x":[1,2]}' in str(module)


def test_a_second_key_does_not_turn_an_approximation_off():
    module, options = exponential(), for_h100()
    pipeline.optimize(module, options)
    (node,) = (node for node in options.context.kernel(module.entry.root).nodes if isinstance(node, Compute))
    assert node.attribute("approximate")
