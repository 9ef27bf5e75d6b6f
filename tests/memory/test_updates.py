"""A small update in a loop is right, and costs what it touches."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from hlo import marks
from hlo.backends.runtime.program import Launch
from hlo.ir import post_order
from hlo.kernel.analysis.structure import points
from hlo.kernel.lower.kernel import lower_fusion
from hlo.passes.loops.fusion import LOOP_KIND, loop_kernel
from hlo.passes.options import Options
from tests.memory.loop_cases import Case, normal
from tests.memory.test_loops import assert_agrees, compiled
from tests.memory.update_cases import CASES

LENGTH = 100_000


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["triton-interpreter", "cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def test_update_agrees_with_jax(name, backend):
    case = CASES[name](200)
    executable = compiled(case, backend)
    assert_agrees(case, executable)
    in_kernel = case.in_kernel and not (backend == "cpu" and case.cooperates)
    assert all(isinstance(step, Launch) for step in executable.program.steps) == in_kernel


def widest_trip(executable) -> int:
    """The most elements that one store writes on one trip of any loop."""
    widths = []

    def inside(op):
        callees = op.callees() if op.opcode in ("while", "conditional") or op not in entry else ()
        return [inner for callee in callees for inner in callee.instructions if op.opcode != "fusion" or is_packed(op)]

    def is_packed(fusion):
        return any(op.opcode == "fusion" for op in fusion.attributes["calls"].instructions)

    entry = executable.module.entry.instructions
    for op in post_order(entry, inside):
        if op.opcode == "fusion" and marks.FUSION_KIND.of(op) == LOOP_KIND:
            items = loop_kernel(op, executable.options).items
            widths.append(items.size if items else 1)
        elif op.opcode == "fusion" and op not in entry and not is_packed(op):
            widths += [points(store.axes) for store in lower_fusion(op).stores]
    return max(widths)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["triton-interpreter", "cpu"])
def test_no_trip_touches_the_whole_array(name, backend):
    assert widest_trip(compiled(CASES[name](LENGTH // 10), backend)) < 1000


def test_a_branch_that_rewrites_everything_runs_only_when_it_is_taken():
    def fn(x):
        return lax.fori_loop(0, 9, lambda i, t: lax.cond(i == 4, lambda: t * 0.5, lambda: t.at[i].set(7)), x)

    case = Case(fn, (normal(LENGTH * 10),))
    executable = compiled(case, "cpu")
    assert_agrees(case, executable)
    assert not all(isinstance(step, Launch) for step in executable.program.steps)


@pytest.mark.parametrize("length", [40, 4000])
@pytest.mark.parametrize("backend", ["triton-interpreter", "cpu"])
def test_an_inner_loop_reads_the_array_as_it_was_before_that_loop(backend, length):
    def fn(x):
        def outer(i, old):
            return lax.fori_loop(1, 5, lambda j, t: t.at[i + j].set(old[i + j - 1] + 1), old)

        return lax.fori_loop(0, 4, outer, x)

    case = Case(fn, (normal(length),))
    assert_agrees(case, compiled(case, backend))


def test_an_inner_loop_whose_total_is_read_keeps_its_own_total():
    def fn(x):
        def outer(i, total):
            def inner(j, t):
                return t.at[j].add(x[i] + t[j - 1])

            return total + lax.fori_loop(0, 4, inner, jnp.zeros_like(x))

        return lax.fori_loop(0, 3, outer, x)

    case = Case(fn, (normal(100),))
    assert_agrees(case, compiled(case, "cpu"))


def test_strict_numerics_still_add_the_zeros():
    def fn(x):
        return lax.fori_loop(0, 3, lambda i, t: t + lax.dynamic_update_slice(jnp.zeros(99), jnp.ones(1), (i,)), x)

    case = Case(fn, (-jnp.zeros(99),))
    (total,) = compiled(case, "cpu", Options(numerics="strict"))(*jax.device_get(case.args))
    assert not jnp.signbit(total).any()
