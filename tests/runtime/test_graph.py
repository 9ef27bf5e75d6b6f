"""The plan of a CUDA graph, which needs no GPU to check."""

import dataclasses
import random

import pytest

from hlo.backends.runtime.launcher import graph
from hlo.backends.runtime.program import While
from tests.runtime.programs import H100_DEVICE, arena, assign, parameter, program, random_dataflow


def plan(steps, target=H100_DEVICE, share=1 / 16, aliases=()):
    described = program(steps, [4], [4], aliases=aliases)
    return graph.Planner(described, target, dict.fromkeys(described.codes, graph.Needs(share, 0))).plan(steps)


def copy(out, source, size=1):
    return assign("triton", out, "a", source, source, size)


def count(nodes):
    return sum(1 + sum(map(count, getattr(node.action, "bodies", ()))) for node in nodes)


def touched(launch, written):
    spans = zip(launch.arguments, launch.sizes, launch.code.arguments)
    return {i for p, size, a in spans if a.written or not written for i in range(p.offset, p.offset + size, 256)}


@pytest.mark.parametrize("seed", range(8))
def test_every_conflicting_pair_is_ordered(seed):
    described, _, _ = random_dataflow("triton", random.Random(seed))
    nodes = plan(described.steps, aliases=described.aliases)
    uses, writes = ([touched(node.action, written) for node in nodes] for written in (False, True))
    ancestors = []
    for j, node in enumerate(nodes):
        ancestors.append(set(node.follows).union(*(ancestors[i] for i in node.follows)))
        assert {i for i in range(j) if writes[i] & uses[j] or uses[i] & writes[j]} <= ancestors[j]
    assert sum(j - 1 not in ancestors[j] for j in range(len(nodes))) > len(nodes) // 4


def test_a_diamond_forks_and_joins():
    join = assign("triton", arena(0), "a + b", arena(256), arena(512))
    nodes = plan([copy(arena(0), parameter(0)), copy(arena(256), arena(0)), copy(arena(512), arena(0)), join])
    assert [node.follows for node in nodes] == [(), (0,), (0,), (2, 1)]


def test_kernels_that_fill_the_device_or_state_no_sizes_form_a_chain():
    large = [copy(arena(i << 30), parameter(0), 1 << 20) for i in range(3)]
    unsized = [dataclasses.replace(copy(arena(256 * i), parameter(0)), sizes=()) for i in range(3)]
    for steps in large, unsized:
        assert [(node.follows, node.early) for node in plan(steps)] == [((), True), ((0,), True), ((1,), True)]


@pytest.mark.parametrize(("programs", "follows"), [(8, ()), (64, (0,))])
def test_kernels_with_much_shared_memory_run_side_by_side_only_if_they_are_small(programs, follows):
    steps = [copy(arena(i << 20), parameter(0), 256 * programs) for i in range(2)]
    needs = {step.code: graph.Needs(0.3, 60_000) for step in steps}
    assert graph.Planner(program(steps, [4], []), H100_DEVICE, needs).plan(steps)[1].follows == follows


def test_a_kernel_that_reads_before_it_waits_starts_early_only_if_nothing_writes_that():
    def reading_early(source):
        launch = copy(arena(0), source)
        arguments = tuple(dataclasses.replace(a, early=not a.written) for a in launch.code.arguments)
        return dataclasses.replace(launch, code=dataclasses.replace(launch.code, arguments=arguments))

    steps = [reading_early(parameter(0)), reading_early(parameter(0)), reading_early(arena(0))]
    assert [node.early for node in plan(steps)] == [False, True, False]
    assert not any(node.early for node in plan(steps, aliases=[(0, 0)]))


@pytest.mark.parametrize(
    ("programs", "share", "early"),
    [(128, 0.5, False), (128, 0.6, True), (128, 0.1, True), (264, 0.5, True), (1, 0.5, True)],
)
def test_a_kernel_waits_if_its_programs_could_pile_up_on_a_few_multiprocessors(programs, share, early):
    assert plan([copy(arena(0), arena(0), 256 * programs)] * 2, share=share)[1].early == early


def test_a_kernel_waits_to_get_back_the_cache_that_the_last_one_used_as_shared_memory():
    large, small = copy(arena(0), arena(0)), copy(arena(0), arena(0), 2)
    needs = {large.code: graph.Needs(0.5, 100_000), small.code: graph.Needs(0.1, 0)}
    steps = [large, large, small, small, large]
    nodes = graph.Planner(program(steps, [], []), H100_DEVICE, needs).plan(steps)
    assert [node.early for node in nodes[1:]] == [True, False, True, True]


def test_nothing_starts_early_before_hopper():
    assert not any(
        node.early for node in plan([copy(arena(0), arena(0))] * 3, dataclasses.replace(H100_DEVICE, architecture=80))
    )


def test_short_loops_unroll_and_long_or_nested_ones_stay_bounded():
    def loop(trips, *body):
        return While((), arena(0), body, trips)

    step = copy(arena(0), arena(0))
    assert [node.action for node in plan([loop(10, step)])] == [step] * 10
    assert count(plan([loop(10**12 + 7, step)])) <= 2 * graph.NODES_PER_TRIP + 3
    assert count(plan([loop(50, loop(50, loop(50, loop(50, step))))])) <= graph.UNROLLED_NODES
    assert plan([loop(10**12)]) == []
