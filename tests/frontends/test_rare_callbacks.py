"""A loop with callbacks under conditions is one of our programs, and calls back as it does under `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

from hlo import hlo_jit
from tests.frontends.support import assert_close, noise

SEEN = []


def note(tag, *values):
    """JAX keeps the order only among callbacks of one kind, so this is of the same kind as `ask`."""
    io_callback(lambda *xs: SEEN.append((tag, *(np.asarray(x).tolist() for x in xs))), None, *values, ordered=True)


def note_if(condition, tag, *values):
    lax.cond(condition, lambda: note(tag, *values), lambda: None)


def ask(x):
    """Its answer depends on all the calls before it."""

    def answer(x):
        SEEN.append(("asked", np.asarray(x).tolist()))
        return np.asarray(x + len(SEEN), x.dtype)

    return io_callback(answer, jax.ShapeDtypeStruct(x.shape, x.dtype), x, ordered=True)


def prints_in_a_scan(x):
    def step(total, y):
        note_if(y % 3 == 0, "third", y)
        total = 2 * total + y
        note_if(y % 2 == 0, "even", total)
        return total, total

    return lax.scan(step, 0, x, reverse=True)


def answers_in_a_while(x):
    def step(state):
        i, y = state
        y = lax.cond(i % 3 == 1, lambda: ask(ask(y) + 1), lambda: y + 1)
        note_if(i % 2 == 1, "odd", y)
        return i + 1, lax.switch(i % 4, [lambda: y, lambda: ask(y[::-1]), lambda: 2 * y, lambda: y - 1])

    return lax.while_loop(lambda state: state[0] < 8, step, (0, x))


def nested_loops(x):
    def inner(y, j):
        y = lax.cond((y + j) % 3 == 0, ask, lambda y: y + 1, y)
        return y, y

    def outer(state, i):
        y, key = state
        note_if(i == 2, "before", y)
        y, ys = lax.scan(inner, y, x[:4])
        y = lax.while_loop(lambda y: y % 5 != 0, lambda y: (note_if(y % 2 == 0, "inside", y), y + 1)[1], y)
        y = lax.cond(i % 2 == 0, lambda: lax.scan(inner, y, x[:2])[0], lambda: y)
        note_if(i > 1, "after", ys)
        return (y, jax.random.fold_in(key, y)), ys

    return lax.scan(outer, (0, jax.random.key(0)), x[:5])


def an_answer_ends_a_loop(x):
    def step(i, y):
        positive = lax.cond(y <= 0, lambda: ask(y * 0), lambda: y)
        count = jax.jit(lambda: lax.while_loop(lambda n: n < 9, lambda n: n + positive, 0))()
        more = lax.cond(i > 0, lambda: lax.while_loop(lambda n: n < 7, lambda n: n + positive, 0), lambda: 0)
        return count - 10 - more

    return lax.fori_loop(0, 4, step, x[0])


def items_stop_by_themselves(x):
    def run(limit):
        def step(state):
            scale = lax.cond(shared > 0, lambda: jax.pure_callback(np.negative, shared, shared), lambda: shared)
            return state + 1 - scale

        return lax.while_loop(lambda state: state < limit, step, 0)

    shared = x[1]
    return jax.vmap(run)(x)


@pytest.mark.parametrize(
    "fn", [prints_in_a_scan, answers_in_a_while, nested_loops, an_answer_ends_a_loop, items_stop_by_themselves]
)
def test_callbacks_fire_as_under_jax_jit(fn):
    x, runs = jnp.arange(7), []
    for jit in (jax.jit, hlo_jit):
        SEEN.clear()
        result = jax.block_until_ready(jit(fn)(x))
        jax.effects_barrier()
        runs.append((result, list(SEEN)))
    assert_close(runs[1][0], runs[0][0])
    assert runs[1][1] == runs[0][1]
    assert_one_loop_of_ours(fn, x)


def assert_one_loop_of_ours(fn, *args):
    lowered = hlo_jit(fn).lower(*args)
    assert sum(" while(" in part.text for part in lowered.survey().parts) == 1
    assert lowered.compile()._compiled.as_text().count(" while(") <= 1


def test_a_print_fires_only_under_its_condition(capsys):
    def step(i, y):
        lax.cond(i % 40 == 7, lambda: jax.debug.print("at {}: {}", i, y, ordered=True), lambda: None)
        return y + i

    assert hlo_jit(lambda y: lax.fori_loop(0, 50, step, y))(0) == 1225
    jax.effects_barrier()
    assert capsys.readouterr().out == "at 7: 21\nat 47: 1081\n"


def test_error_if_raises_its_message_from_a_nested_loop():
    equinox = pytest.importorskip("equinox")

    def fn(x, limit):
        def inner(_, y):
            return jnp.tanh(equinox.error_if(y, y.sum() > limit, "the sum is over its limit")) + 0.5

        return lax.fori_loop(0, 5, lambda _, y: lax.fori_loop(0, 3, inner, y) * 1.5, x)

    x, compiled = noise(6) / 9, hlo_jit(fn)
    assert_close(compiled(x, 99.0), jax.jit(fn)(x, 99.0))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="the sum is over its limit"):
        jax.block_until_ready(compiled(x, 9.0))
    assert_close(jax.grad(lambda x: compiled(x, 99.0).sum())(x), jax.grad(lambda x: fn(x, 99.0).sum())(x))
    assert_one_loop_of_ours(fn, x, 99.0)


def test_a_pure_callback_whose_result_is_unused_never_fires():
    def fn(x):
        def step(y):
            lax.cond(y > 0, lambda: jax.pure_callback(lambda y: 1 / 0, y, y), lambda: y)
            return y + 1

        return lax.while_loop(lambda y: y < 4, step, x)

    assert hlo_jit(fn)(0) == jax.jit(fn)(0) == 4


def checked(check):
    def step(y, x):
        check(x < 5, "{x} is too large", x=x)
        return y + x, y

    return lambda xs: lax.scan(step, 0, xs)


def test_checkify_cuts_nothing():
    error, result = hlo_jit(checkify.checkify(checked(checkify.check)), fullgraph=True)(jnp.arange(7))
    assert error.get().startswith("5 is too large")
    assert_close(hlo_jit(checked(checkify.debug_check), fullgraph=True)(jnp.arange(7)), result)
    assert_one_loop_of_ours(checked(checkify.debug_check), jnp.arange(7))


def test_a_check_at_run_time_calls_back_only_when_it_fails():
    fn, before = checked(checkify.check), jax.config.jax_experimental_unsafe_xla_runtime_errors
    jax.config.update("jax_experimental_unsafe_xla_runtime_errors", True)
    try:
        assert hlo_jit(fn)(jnp.arange(5))[0] == 10
        assert_one_loop_of_ours(fn, jnp.arange(5))
        with pytest.raises(jax.errors.JaxRuntimeError, match="5 is too large"):
            jax.block_until_ready(hlo_jit(fn)(jnp.arange(7)))
    finally:
        jax.config.update("jax_experimental_unsafe_xla_runtime_errors", before)
        jax._src.dispatch.runtime_tokens.clear()  # the failure would be raised again when the process ends


def test_an_inner_loop_stays_ours_when_the_outer_one_always_calls_back():
    def fn(x):
        def epoch(i, y):
            note("epoch", i)
            return lax.fori_loop(0, 50, lambda j, y: (note_if(j == 7, "step", y), y + j)[1], y)

        return lax.fori_loop(0, 2, epoch, x)

    SEEN.clear()
    assert hlo_jit(fn)(0) == 2450
    jax.effects_barrier()
    assert SEEN == [("epoch", 0), ("step", 21), ("epoch", 1), ("step", 1246)]
    assert sum(" while(" in part.text for part in hlo_jit(fn).lower(0).survey().parts) == 1
