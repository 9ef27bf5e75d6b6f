"""Programs that reach each kind of schedule, against NumPy; and what their PTX must look like."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from bench import suite
from hlo.backends.compile import compile_module
from hlo.backends.triton import generate
from hlo.backends.triton.schedule import plain, ranking
from hlo.backends.triton.toolchain.build import build
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.analysis.accesses import contiguous_run
from hlo.kernel.analysis.structure import analyse, points
from hlo.kernel.lower.kernel import lower_fusion
from hlo.passes import pipeline
from hlo.passes.fusion.kinds import PACK, kind_of
from hlo.passes.options import Options
from tests.options import for_h100


def noise(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def softmax(x, xp):
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rows_and_columns(x, xp):
    centred = x - x.mean(1, keepdims=True)
    return centred, (centred * x).sum(0)


PROGRAMS = {  # each with its argument's shape and the number of kernels
    "tiled_transpose": (lambda x, xp: x.transpose(0, 2, 1) * 2, (2, 70, 45), 1),
    "misaligned_long_rows": (softmax, (3, 16_403), 1),
    "split_sum": (lambda x, xp: (x * x).sum(), (70_001,), 2),
    "split_online_sum": (lambda x, xp: xp.exp(x - x.max()).sum(), (70_001,), 2),
    "columns": (lambda x, xp: x.max(0), (300, 70), 1),
    "rows_and_columns": (rows_and_columns, (150, 300), 2),
    "middle_axis": (lambda x, xp: x - x.sum(1, keepdims=True), (5, 33, 20), 1),
}


@pytest.mark.parametrize("backend", ["triton-interpreter", "cpu", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_result(name, backend):
    fn, shape, _ = PROGRAMS[name]
    x = noise(*shape)
    got = hlo.hlo_jit(lambda x: fn(x, jnp), backend=backend)(x)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(fn(x.astype(np.float64), np)), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5 * np.abs(b).max())


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernel_count(name):
    fn, shape, count = PROGRAMS[name]
    assert len(hlo.explain(lambda x: fn(x, jnp), backend="triton")(noise(*shape)).kernels) == count


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: x * 2, (4096, 1001)),
        (lambda x: x.T + 1, (4096, 4096)),
        (lambda x: x.reshape(64, 64, 4096).sum(1), (4096, 4096)),
        (jax.nn.softmax, (4096, 50257)),
    ],
)
def test_large_arrays_are_read_in_vectors_without_spills(fn, shape):
    module = hlo.parse(trace_to_hlo(fn, jax.ShapeDtypeStruct(shape, jnp.bfloat16)))
    binary = build(compile_module(module, "triton").program.codes[:1])[0]
    assert re.search(r"ld\.global\S*\.v4", binary.ptx)
    assert binary.spill_bytes == 0


@pytest.mark.parametrize("backend", ["triton-interpreter", "cpu"])
def test_narrow_value_with_two_users_rounds_alike_in_both(backend):
    x = jnp.asarray(noise(8, 50), jnp.bfloat16)
    count = hlo.hlo_jit(lambda x: (x * 0.3 == (x * 0.3).max(0)).sum(0), backend=backend)(x)
    assert count.min() >= 1


@pytest.mark.parametrize("name", ["laplacian_loss_grad", "window_attention_grad"])
def test_no_merge_leaves_a_long_product_to_a_few_programs(name):
    """One has sums of different lengths side by side, and the other a sum over a product's batch."""
    workload = suite.abstract(name)
    module = hlo.parse(trace_to_hlo(workload.fn, *workload.args))
    products = [code for code in compile_module(module, "triton").program.codes if "tl.dot" in code.source]
    assert min(code.grid for code in products) >= 64


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_reductions_of_an_outer_product_read_each_factor_once_a_tile(backend, monkeypatch):
    def fn(a, b):
        outer = a[:, :, None] * b[:, None]
        return jnp.abs(outer).sum((1, 2)), jnp.maximum(outer, 1).sum(0)

    monkeypatch.setattr(plain, "_WORTH_CUTTING", 1)
    a, b = np.round(2 * noise(70, 50)), np.round(2 * noise(70, 36))
    executable = compile_module(hlo.parse(trace_to_hlo(fn, a, b)), backend, Options(mode="fast-compile"))
    assert not any("% 36" in code.source for code in executable.program.codes)
    for got, wanted in zip(executable(a, b), fn(a, b), strict=True):
        np.testing.assert_array_equal(got, wanted)


def repeated_columns(x, y):
    return (x[:, :, None] * y[:, None]).sum(0) + 1


def shared_weights(x, y):
    return (jnp.floor(jnp.exp(y))[:, :, None] * x.reshape(70, 3, 16)).sum(0) + 1


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("fn", "candidate"), [(repeated_columns, 0), (shared_weights, 1)])
def test_an_axis_is_cut_to_find_runs_or_to_share_costly_ops(fn, candidate, backend, monkeypatch):
    candidates, arrays = generate.candidates, (np.round(2 * noise(70, 48)), np.round(noise(70, 3)))
    monkeypatch.setattr(generate, "candidates", lambda *args: itertools.islice(candidates(*args), candidate, None))
    monkeypatch.setattr(plain, "_WORTH_CUTTING", 1)
    monkeypatch.setattr("hlo.backends.triton.schedule.ranking.jammed", lambda kernel: kernel)
    executable = compile_module(hlo.parse(trace_to_hlo(fn, *arrays)), backend, Options(mode="fast-compile"))
    (code,) = executable.program.codes
    assert re.search(r"x0_[01]_lane", code.source)
    np.testing.assert_array_equal(executable(*arrays)[0], fn(*arrays))


def test_a_thread_takes_one_element_of_a_kernel_of_many_long_routines():
    def waves(x):
        return sum(jnp.sin(x / k) * jnp.expm1(x * k) / (x + k) for k in range(1, 9))

    with jax.enable_x64():
        module = hlo.parse(trace_to_hlo(waves, jax.ShapeDtypeStruct((1 << 20,), jnp.float64)))
    (code,) = compile_module(module, "triton-interpreter").program.codes
    assert code.grid == (1 << 20) // 128


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_the_logistic_of_every_bf16_is_within_a_rounding(backend):
    x = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16)
    with np.errstate(all="ignore"):
        wanted = 1 / (1 + np.exp(-x.astype(np.float64)))
    got = hlo.hlo_jit(jax.nn.sigmoid, backend=backend)(x)
    np.testing.assert_allclose(np.asarray(got, np.float64), wanted, rtol=2**-8, atol=2**-126)


def test_only_the_logistic_of_a_narrow_float_divides_approximately():
    def divides_exactly(fn, dtype, **options):
        (kernel,) = hlo.explain(fn, backend="triton", **options)(jax.ShapeDtypeStruct((64,), dtype)).kernels
        return "div_rn" in kernel.code or "/*div*/" in kernel.code

    assert not divides_exactly(jax.nn.silu, jnp.bfloat16)
    assert divides_exactly(jax.nn.silu, jnp.bfloat16, numerics="strict")
    assert divides_exactly(jax.nn.silu, jnp.float32)
    assert divides_exactly(lambda x: 1 / (1 + x), jnp.bfloat16)


def test_a_small_product_stays_out_of_the_kernel_that_spreads_it_over_a_large_array():
    shapes = (jax.ShapeDtypeStruct(dims, jnp.float32) for dims in ((128, 240, 784), (128, 10), (10, 240)))
    module = hlo.parse(trace_to_hlo(lambda x, a, b: x * jax.nn.sigmoid(a @ b)[..., None], *shapes))
    assert compile_module(module, "triton").program.codes[-1].grid > 1000


def test_no_kernel_of_whole_rows_reads_their_array_by_columns_too():
    def loss(scores):
        return sum(jnp.diag(jax.nn.log_softmax(10 * scores, axis)).mean() for axis in (0, 1))

    shape = jax.ShapeDtypeStruct((4096, 512), jnp.float32)
    module = hlo.parse(trace_to_hlo(jax.value_and_grad(lambda a, b: loss(a @ b.T), (0, 1)), shape, shape))
    pipeline.optimize(module, for_h100())
    for kernel in (
        lower_fusion(op) for op in module.entry.instructions if op.opcode == "fusion" and kind_of(op) is not PACK
    ):
        for axis in analyse(kernel).resident:
            assert all(contiguous_run(x, axis) > 1 for x in kernel.accesses if points(x.axes) == 4096**2)


def test_a_gradient_that_needs_a_total_over_the_rows_is_still_shared_out_by_rows():
    def loss(logits, labels, mask):
        logits = 30 * jnp.tanh(logits.astype(jnp.float32) / 30)
        total = jax.nn.logsumexp(logits, -1)
        losses = total - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0] + 1e-4 * total * total
        return (losses * mask).sum() / mask.sum(), (logits.argmax(-1) == labels).mean()

    rows = jax.ShapeDtypeStruct((4, 1024), jnp.int32)
    logits = jax.ShapeDtypeStruct((4, 1024, 32000), jnp.bfloat16)
    module = hlo.parse(trace_to_hlo(jax.value_and_grad(loss, has_aux=True), logits, rows, rows))
    (gradient,) = (
        code
        for code in compile_module(module, "triton").program.codes
        if any(argument.written and argument.dtype == "bf16" for argument in code.arguments)
    )
    assert gradient.grid > 1000


def test_a_depthwise_convolution_stays_out_of_the_norm_that_follows_it():
    def layer(x, w):
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 192)
        return jax.nn.standardize(y)

    shapes = (jax.ShapeDtypeStruct(dims, jnp.float32) for dims in ((64, 28, 28, 192), (7, 7, 1, 192)))
    convolution, _ = compile_module(hlo.parse(trace_to_hlo(layer, *shapes)), "triton").program.codes
    assert convolution.source.count("tl.store") > 1  # neighbouring results are made together


def preference(logits):
    totals = jax.nn.logsumexp(logits, -1).sum(-1)
    return jax.nn.softplus(totals[:4] - totals[4:]).mean()


def statistics(x):
    return x.mean(0), x.var(0), abs(x).max()


def beside_a_small_loss(x):
    return 2 * x, jnp.take_along_axis(2 * x, x[:, :1].astype(jnp.int32), 1).sum()


def weighted_rows(x):
    weights = x[:, 0]
    return ((x / weights.sum()).sum(1) * weights).sum()


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (preference, (8, 512, 32000)),
        (statistics, (64000, 1000)),
        (beside_a_small_loss, (8192, 8192)),
        (weighted_rows, (100, 300000)),
    ],
)
def test_nested_reductions_of_a_large_array_fill_the_machine(fn, shape):
    module = hlo.parse(trace_to_hlo(fn, jax.ShapeDtypeStruct(shape, jnp.float32)))
    assert max(code.grid for code in compile_module(module, "triton").program.codes) >= 64


def test_the_results_after_several_passes_are_written_by_many_programs():
    fn = jax.value_and_grad(lambda x: jnp.square(jax.nn.softmax(x, 0)).mean())
    codes = compile_module(hlo.parse(trace_to_hlo(fn, jax.ShapeDtypeStruct((30000, 1000), jnp.float32))), "triton")
    writers = [step for step in codes.program.steps if 30000 * 1000 * 4 in step.sizes]
    assert min(step.code.grid for step in writers) >= 64


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_total_of_columns_that_take_a_launch_for_each_pass(backend, monkeypatch):
    monkeypatch.setattr(plain, "_WORTH_A_LAUNCH_A_PASS", 0)
    x = noise(300, 24)
    for fn in (statistics, jax.value_and_grad(lambda x: jnp.sin(x - x.mean(0) * x.var(0)).mean())):
        executable = compile_module(hlo.parse(trace_to_hlo(fn, x)), backend, Options(mode="fast-compile"))
        assert len(executable.program.steps) > 2
        for got, wanted in zip(executable(x), fn(x), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-6)


def softmax_then_last_axis(x, w, v):
    return jnp.einsum("hbeg,dbe->edgh", jnp.einsum("hbea,ag->hbeg", jax.nn.softmax(x, 0), w), v)


def softmax_along_a_batch(x, w, v):
    return jnp.einsum("ehg,fge->fhg", jax.nn.softmax(jnp.einsum("ehb,hbg->ehg", x, w), 1), v)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (softmax_then_last_axis, [(4096, 8, 64, 16), (16, 1), (64, 8, 64)]),
        (softmax_along_a_batch, [(4096, 128, 8), (128, 8, 128), (64, 128, 4096)]),
    ],
)
def test_a_softmax_along_an_unusual_axis_is_not_recomputed_for_each_result(fn, shapes):
    module = hlo.parse(trace_to_hlo(fn, *(jax.ShapeDtypeStruct(dims, jnp.float32) for dims in shapes)))
    assert max(code.grid for code in compile_module(module, "triton").program.codes) < 1 << 18


@pytest.mark.parametrize("side", [5, 12, 32])
def test_a_cta_takes_several_of_a_batch_of_small_matrices(side):
    shapes = (jax.ShapeDtypeStruct(dims, jnp.float32) for dims in ((200_000, side, side), (200_000, side)))
    module = hlo.parse(trace_to_hlo(lambda a, x: jnp.einsum("bij,bj->bi", a, x), *shapes))
    assert max(code.grid for code in compile_module(module, "triton-interpreter").program.codes) <= 200_000


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x: jnp.argmax(x, 1), [(16_000_000, 2)]),
        (lambda x, ids: jax.ops.segment_sum(x, ids.astype(int), 2), [(4, 8_000_000), (4,)]),
    ],
)
def test_a_tile_is_wider_where_the_other_axis_is_short(fn, shapes):
    module = hlo.parse(trace_to_hlo(fn, *(jax.ShapeDtypeStruct(dims, jnp.float32) for dims in shapes)))
    assert max(code.grid for code in compile_module(module, "triton-interpreter").program.codes) <= 32_000_000 / 1024


def test_an_array_whose_rows_are_gathered_keeps_each_row_together():
    def messages(x, w, senders):
        features = jnp.einsum("cd,ndm->cnm", w, x)
        return jnp.einsum("cem,mk->ekc", features[:, senders], w[:5, :5])

    x, w = (jax.ShapeDtypeStruct(dims, jnp.float32) for dims in ((4096, 128, 5), (128, 128)))
    module = hlo.parse(trace_to_hlo(messages, x, w, jax.ShapeDtypeStruct((100_000,), jnp.int32)))
    pipeline.optimize(module, for_h100())
    (features,) = (op for op in module.entry.instructions if op.opcode == "fusion" and 4096 in op.dims)
    assert features.dims[features.shape.layout[0]] == 128


def test_a_long_kernel_gets_no_candidate_with_many_elements_to_a_thread():
    def likelihood(x):
        return sum(jax.lax.lgamma(x + shift) + jax.lax.digamma(x * shift) for shift in (1.0, 2.0)).sum(1)

    module, options = hlo.parse(trace_to_hlo(likelihood, jax.ShapeDtypeStruct((8, 2_000_000), jnp.float32))), for_h100()
    pipeline.optimize(module, options)
    (fusion,) = (op for op in module.entry.instructions if op.opcode == "fusion")
    schedules = [plan.stages[0].schedule for plan in ranking.plans(lower_fusion(fusion), options.target, strict=False)]
    assert max(math.prod(schedule.blocks.values()) // (32 * schedule.num_warps) for schedule in schedules) <= 8


def first_plan(fn, *shapes):
    module, options = hlo.parse(trace_to_hlo(fn, *(jax.ShapeDtypeStruct(dims, "f4") for dims in shapes))), for_h100()
    pipeline.optimize(module, options)
    (fusion,) = (op for op in module.entry.instructions if op.opcode == "fusion")
    return next(ranking.plans(lower_fusion(fusion), options.target, strict=False))


def test_a_long_kernel_has_fewer_warps_if_it_scans_its_rows():
    def warps(along_rows):
        def fn(x):
            y = x - along_rows(x)
            return sum(jnp.exp(y * n) * jnp.sin(y + n) for n in range(2, 16))

        return first_plan(fn, (4000, 3000)).stages[0].schedule.num_warps

    assert warps(lambda x: jax.lax.cummax(x, 1)) < warps(lambda x: x.max(1, keepdims=True))


@pytest.mark.parametrize("spelling, copies", [("mk,kn->mn", 0), ("km,kn->mn", 0), ("mk,nk->mn", 1)])
def test_a_product_at_full_precision_reads_its_right_side_along_the_columns(spelling, copies):
    plan = first_plan(lambda a, b: jnp.einsum(spelling, a, b, precision="highest"), (2048, 2048), (2048, 2048))
    assert sum(not stage.kernel.dots for stage in plan.stages) == copies


def test_long_rows_that_take_several_passes_stay_rows_though_they_are_misaligned():
    workload = suite.abstract("distillation_loss_grad")
    module = hlo.parse(trace_to_hlo(workload.fn, *workload.args))
    pipeline.optimize(module, for_h100())
    assert {op.shape.layout for op in module.entry.instructions if op.shape.rank == 2} == {(1, 0)}
