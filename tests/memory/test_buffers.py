"""Copy insertion, scheduling and buffer assignment together keep a program's meaning, and the checker says so."""

import random
from itertools import combinations

import numpy as np
import pytest

from hlo.errors import InternalError
from hlo.evaluate import evaluate, flatten
from hlo.ir import Module
from hlo.ops import ELEMENTWISE
from hlo.passes.memory import arena
from hlo.passes.memory.buffers import BufferAssignment, assign_buffers
from hlo.passes.memory.checker import check_buffers
from hlo.passes.memory.copy_insertion import insert_copies
from hlo.passes.memory.scheduling import reschedule, schedule
from hlo.passes.options import Options
from hlo.text.parser import parse
from hlo.verifier import verify
from tests.memory.programs import random_arguments, random_module
from tests.memory.simulator import simulate


def planned(module: Module) -> BufferAssignment:
    insert_copies(module, Options())
    schedule(module, Options())
    return assign_buffers(module)


def agrees(assignment: BufferAssignment, original: Module, seed: int) -> bool:
    arguments = random_arguments(original, seed)
    return np.array_equal(simulate(assignment, arguments), flatten(evaluate(original.entry, arguments)))


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 5000), marks=pytest.mark.long)])
def test_random_programs_keep_their_results(seeds):
    for seed in seeds:
        original = random_module(seed)
        assignment = planned(original.clone())
        verify(assignment.module)
        check_buffers(assignment)
        assert all(agrees(assignment, original, inputs) for inputs in range(2)), seed
        assert not insert_copies(assignment.module, Options()), seed


def test_random_programs_keep_their_results_in_an_order_that_counts_working_space():
    moved = 0
    for seed in range(200):
        original, rng = random_module(seed), random.Random(seed)
        module = planned(original.clone()).module
        ops = [op for computation in module.computations() for op in computation.instructions]
        scratch = {op: rng.choice((0, 4096)) for op in ops if op.opcode in ELEMENTWISE}
        reschedule(module, scratch)
        moved += ops != [op for computation in module.computations() for op in computation.instructions]
        assignment = assign_buffers(module, scratch)
        check_buffers(assignment)
        assert agrees(assignment, original, 0), seed
    assert moved > 10


def test_a_kernel_with_working_space_runs_before_the_next_large_value_is_made():
    module = planned(
        parse("""
        ENTRY main {
          x = f32[1024] parameter(0)
          a = f32[1024] exponential(x)
          b = f32[1024] sine(x)
          e = f32[1024] subtract(a, b)
          hungry = f32[] dot(a, b), lhs_contracting_dims={0}, rhs_contracting_dims={0}
          f = f32[] dot(e, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}
          ROOT both = (f32[], f32[]) tuple(f, hungry)
        }""")
    ).module
    scratch = {op: 1 << 16 for op in module.entry.instructions if op.name == "hungry"}
    assert assign_buffers(module, scratch).arena_bytes == (1 << 16) + 3 * 4096
    reschedule(module, scratch)
    assert assign_buffers(module, scratch).arena_bytes == (1 << 16) + 2 * 4096


def test_a_result_overwrites_its_operand_where_working_space_makes_the_peak():
    module = planned(
        parse("""
        ENTRY main {
          x = f32[1024] parameter(0)
          a = f32[1024] exponential(x)
          hungry = f32[1024] sine(a)
          b = f32[1024] reverse(hungry), dimensions={0}
          ROOT d = f32[] dot(hungry, b), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        }""")
    ).module
    assignment = assign_buffers(module, {op: 1 << 16 for op in module.entry.instructions if op.name == "hungry"})
    check_buffers(assignment)
    assert assignment.arena_bytes == (1 << 16) + 4096


def test_checker_refuses_every_misplacement_that_changes_a_result():
    wrong = 0
    for seed in range(300):
        original, rng = random_module(seed), random.Random(seed)
        assignment = planned(original.clone())
        buffers = [buffer for buffers in assignment.buffers.values() for buffer in buffers]
        # A loop whose counter is overwritten may never end.
        movable = [buffer for buffer in buffers if buffer.is_temporary and buffer.values and buffer.nbytes == 16]
        hosts = [
            buffer for buffer in buffers if buffer.values and buffer.nbytes == 16 and buffer.place.space == "result"
        ]
        if not movable:
            continue
        moved, host = rng.choice(movable), rng.choice(hosts)
        if any(b.place == host.place and b.nbytes == 4 for b in buffers):
            continue
        assignment.value_places.update(dict.fromkeys(moved.values, host.place))
        if not agrees(assignment, original, 0):
            wrong += 1
            with pytest.raises(InternalError, match="buffer assignment is wrong"):
                check_buffers(assignment)
    assert wrong >= 20


def test_checker_refuses_a_module_that_lacks_its_copies():
    module = parse("""
        ENTRY main {
          x = s32[4] parameter(0)
          y = s32[4] negate(x)
          u = s32[1] constant({7})
          i = s32[] constant(1)
          z = s32[4] dynamic-update-slice(y, u, i)
          ROOT sum = s32[4] add(y, z)
        }""")
    schedule(module, Options())
    with pytest.raises(InternalError, match="%z overwrites %y, which %sum needs"):
        check_buffers(assign_buffers(module))


def test_a_chain_needs_no_arena_beyond_its_result():
    module = parse("""
        ENTRY main {
          x = f32[1024] parameter(0)
          a = f32[1024] exponential(x)
          b = f32[1024] negate(a)
          ROOT c = f32[1024] add(b, x)
        }""")
    assert planned(module).arena_bytes == 0


def test_result_and_donated_memory_serve_as_temporaries():
    module = parse("""
        HloModule m, input_output_alias={ {}: (0, {}, may-alias) }
        ENTRY main {
          x = f32[1024] parameter(0)
          a = f32[512] slice(x), slice={[0:512]}
          b = f32[512] reverse(a), dimensions={0}
          c = f32[512] reverse(b), dimensions={0}
          d = f32[256] slice(c), slice={[0:256]}
          ROOT e = f32[1024] concatenate(d, d, d, d), dimensions={0}
        }""")
    assignment = planned(module)
    check_buffers(assignment)
    assert assignment.arena_bytes == 512 * 4


@pytest.mark.parametrize("fitted", [0, 40, 2048])
def test_blocks_that_live_together_do_not_overlap(monkeypatch, fitted):
    monkeypatch.setattr(arena, "_FITTED_BLOCKS", fitted)
    rng = random.Random(fitted)
    starts = [rng.randrange(60) for _ in range(150)]
    blocks = [arena.Block(rng.randint(1, 5000), start, start + rng.randrange(12)) for start in starts]
    loans = [arena.Block(9000, 0, 30), arena.Block(3001, 20, 70)]
    slots, arena_bytes = arena.place_blocks(blocks, loans)
    for block, slot in zip(blocks, slots):
        room = arena.Block(arena_bytes, 0, 99) if slot.loan is None else loans[slot.loan]
        assert slot.offset + block.nbytes <= room.nbytes and room.start <= block.start and block.end <= room.end
    for (a, at_a), (b, at_b) in combinations(zip(blocks, slots), 2):
        if at_a.loan == at_b.loan and a.start <= b.end and b.start <= a.end:
            assert at_a.offset + a.nbytes <= at_b.offset or at_b.offset + b.nbytes <= at_a.offset
    assert arena_bytes < sum(block.nbytes for block in blocks) / 2
