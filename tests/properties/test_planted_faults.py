"""The properties bite: each fault planted here in a rule, in indexing or in buffer reuse makes one of them fail."""

import inspect
from collections.abc import Callable
from random import Random
from typing import Any

import pytest

from hlo.backends import plan
from hlo.indexing import Expr
from hlo.kernel.lower import views
from hlo.passes.loops import trip_count
from hlo.passes.memory import buffers, copy_insertion
from hlo.passes.memory.sharing import Sharing
from hlo.passes.simplify.rules import arithmetic, converts, reductions, sparse
from hlo.passes.simplify.rules import views as view_rules
from tests.properties.checks import BoundedTrial
from tests.properties.generator import generate
from tests.properties.generator.scope import MEDIUM, SMALL, Size
from tests.properties.test_rules import check_examples

Plant = Callable[[pytest.MonkeyPatch], None]


def edit(function: Any, right: str, wrong: str) -> Plant:
    """Changes a piece of a function's source, for everything that calls it."""

    def plant(patch: pytest.MonkeyPatch) -> None:
        source = inspect.getsource(function)
        assert source.count(right) == 1, f"{function.__name__} has changed, so plant this fault in another way"
        names = dict(function.__globals__)
        exec(source[source.index("def ") :].replace(right, wrong), names)
        patch.setattr(function, "__code__", names[function.__name__].__code__)

    return plant


RULE_FAULTS = {
    "x + 0.0 is x": edit(arithmetic.is_identity, "dtype.is_float and is_positive_zero(constant)", "False"),
    "x * 0.0 is 0.0": edit(arithmetic.absorbing_element, "root.dtype.is_float or ", ""),
    "any divisor has a reciprocal": edit(arithmetic.divide_by_power_of_two, "!= 0.5", "== 0"),
    "float constants merge": edit(arithmetic.merge_integer_constants, "not root.dtype.is_integer or ", ""),
    "every round trip is exact": edit(converts.convert_of_widening, "holds_every_value(wide.dtype, x.dtype)", "True"),
    "a slice forgets a stride": edit(view_rules.slice_of_slice, "r.start, r[-1] + 1, r.step", "r[0], r[0] + len(r)"),
    "one-hot index may be negative": edit(sparse.sum_of_one_hot, 'build.op("and", above, below)', "below"),
    "a sum miscounts its repeats": edit(reductions.sum_of_repeats, "(root, repeats)", "(root, repeats + 1)"),
}


@pytest.mark.parametrize("name", RULE_FAULTS)
def test_a_fault_in_a_rule_is_caught(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    RULE_FAULTS[name](monkeypatch)
    with pytest.raises(AssertionError, match="broke its promise"):
        check_examples()


def reverse_is_ignored(patch: pytest.MonkeyPatch) -> None:
    right = views.operand_index
    patch.setattr(views, "operand_index", lambda view, index: index if view.opcode == "reverse" else right(view, index))


def interior_padding_is_read(patch: pytest.MonkeyPatch) -> None:
    right = views.unpadded
    patch.setattr(views, "unpadded", lambda *arguments: (right(*arguments)[0], right(*arguments)[1][:2]))


def remainder_is_dropped_one_too_soon(patch: pytest.MonkeyPatch) -> None:
    right = Expr.__mod__
    patch.setattr(Expr, "__mod__", lambda x, n: x if x.low >= 0 and x.high <= n else right(x, n))


def buffers_die_early(patch: pytest.MonkeyPatch) -> None:
    right = buffers.Block
    patch.setattr(buffers, "Block", lambda nbytes, start, end: right(nbytes, start, (start + end) // 2))


def any_operand_may_be_overwritten(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(Sharing, "allows", lambda *_: True)


def live_values_are_updated_in_place(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(copy_insertion, "_forbidden_overwrites", lambda flow: ())
    patch.setattr(copy_insertion, "_impossible_orders", lambda flow: ())


# With each fault, the step of the generator that is likeliest to show it, and how large the arrays must be.
PIPELINE_FAULTS: dict[str, tuple[Plant, str, Size]] = {
    "a trip count rounds down": (edit(trip_count._trips, "-(-distance // step)", "distance // step"), "loop", SMALL),
    "a reverse is ignored": (reverse_is_ignored, "reverse", SMALL),
    "interior padding is read": (interior_padding_is_read, "pad", SMALL),
    "a remainder is dropped too soon": (remainder_is_dropped_one_too_soon, "reshape", SMALL),
    "buffers die early": (buffers_die_early, "conditional", SMALL),
    "any operand may be overwritten": (any_operand_may_be_overwritten, "reverse", MEDIUM),
    "live values are updated in place": (live_values_are_updated_in_place, "dynamic_update_slice", SMALL),
}


@pytest.mark.parametrize("name", PIPELINE_FAULTS)
def test_a_fault_in_the_pipeline_gives_a_wrong_result(name: str) -> None:
    plant, focus, size = PIPELINE_FAULTS[name]
    for seed in range(300):
        trial = BoundedTrial.of(generate(Random(seed), size, focus), ["--backend=triton-interpreter"])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(plan, "check_buffers", lambda *_: None)  # the results alone must show it
            plant(patch)
            failure = trial.failure()
        if failure is not None and failure.kind == "mismatch" and trial.failure() is None:
            return
    pytest.fail("no generated module showed the fault")
