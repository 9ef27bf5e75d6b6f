"""Every schedule that tuning could choose for a matrix product gives the oracle's result, and fits the GPU."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.special

import hlo
from hlo.backends.compile import compile_module
from hlo.backends.triton import generate
from hlo.backends.triton.schedule import matrix, plain, ranking
from hlo.backends.triton.targets import H100
from hlo.backends.triton.toolchain import build
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.analysis.accesses import contiguous_run
from hlo.kernel.lower.kernel import lower_fusion
from hlo.passes import pipeline
from hlo.passes.fusion.kinds import PACK, kind_of
from hlo.passes.options import Options
from tests.options import for_h100

CANDIDATES = 12  # the last ones have tiles so small that the interpreter would take long
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
ADD = "add { x = f32[] parameter(0)  y = f32[] parameter(1)  ROOT z = f32[] add(x, y) }"
PROGRAMS = {
    "ragged with a residual": f"""
        a = bf16[300,200] parameter(0)  b = bf16[200,520] parameter(1)  c = f32[300,520] parameter(2)
        d = f32[300,520] dot(a, b), {DOT}
        ROOT e = f32[300,520] add(d, c)""",
    "odd sizes": f"""
        a = f16[130,75] parameter(0)  b = f16[75,257] parameter(1)
        ROOT d = f32[130,257] dot(a, b), {DOT}""",
    "gated": f"""
        a = bf16[260,136] parameter(0)  b = bf16[136,136] parameter(1)  c = bf16[136,136] parameter(2)
        d = f32[260,136] dot(a, b), {DOT}
        e = f32[260,136] dot(a, c), {DOT}
        ROOT f = f32[260,136] multiply(d, e)""",
    "column sums": f"""
        a = bf16[520,136] parameter(0)  b = bf16[136,136] parameter(1)  zero = f32[] constant(0)
        d = f32[520,136] dot(a, b), {DOT}
        s = f32[136] reduce(d, zero), dimensions={{0}}, to_apply=add
        ROOT t = (f32[520,136], f32[136]) tuple(d, s)""",
    "beside a product of rank four": f"""
        a = bf16[260,136] parameter(0)  b = bf16[136,264] parameter(1)
        c = bf16[260,4] parameter(2)  d = bf16[4,264] parameter(3)
        e = f32[260,264] dot(a, b), {DOT}
        f = f32[260,264] dot(c, d), {DOT}
        ROOT g = f32[260,264] add(e, f)""",
    "squared distances": """
        a = f32[260,72] parameter(0)  b = f32[264,72] parameter(1)  zero = f32[] constant(0)
        lengths = f32[260] reduce(multiply(a, a), zero), dimensions={1}, to_apply=add
        rows = f32[260,264] broadcast(lengths), dimensions={0}
        d = f32[260,264] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        ROOT e = f32[260,264] subtract(rows, d)""",
    "long sum, transposed": """
        a = bf16[1100,72] parameter(0)  b = bf16[1100,128] parameter(1)
        ROOT d = f32[72,128]{0,1} dot(a, b), lhs_contracting_dims={0}, rhs_contracting_dims={0}""",
    "merged heads": """
        a = bf16[2,3,128,64] parameter(0)  b = bf16[3,64,264] parameter(1)
        ROOT d = f32[2,128,264] dot(a, b), lhs_contracting_dims={1,3}, rhs_contracting_dims={0,1}""",
    "convolution": """
        a = bf16[2,9,9,32] parameter(0)  b = bf16[3,3,32,24] parameter(1)
        ROOT c = f32[2,9,9,24] convolution(a, b), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f""",
    "one of a stack of weights": f"""
        a = bf16[260,136] parameter(0)  b = bf16[3,136,264] parameter(1)  j = s32[] parameter(2)
        zero = s32[] constant(0)  one = s32[] constant(1)  i = s32[] or(abs(j), one)
        window = bf16[130,136] dynamic-slice(a, i, zero), dynamic_slice_sizes={{130,136}}
        row = bf16[1,136,264] dynamic-slice(b, i, zero, zero), dynamic_slice_sizes={{1,136,264}}
        matrix = bf16[136,264] reshape(row)
        ROOT d = f32[130,264] dot(window, matrix), {DOT}""",
    "f8": f"""
        a = f8e4m3fn[260,400] parameter(0)  b = f8e4m3fn[400,136] parameter(1)
        ROOT d = f32[260,136] dot(a, b), {DOT}""",
    "f32, repacked": f"""
        a = f32[520,136] parameter(0)  b = f32[136,72] parameter(1)
        ROOT d = f32[520,72] dot(a, b), {DOT}""",
    "f32, transposed": """
        a = f32[264,72] parameter(0)  b = f32[264,520] parameter(1)
        ROOT d = f32[72,520] dot(a, b), lhs_contracting_dims={0}, rhs_contracting_dims={0}""",
    "three products of one vector": """
        a = bf16[600] parameter(0)  b = bf16[600,1040] parameter(1)
        c = bf16[600,264] parameter(2)  d = bf16[520,600] parameter(3)
        e = f32[1040] dot(a, b), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        f = f32[264] dot(a, c), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        g = f32[520] dot(d, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        ROOT t = (f32[1040], f32[264], f32[520]) tuple(e, f, g)""",
    "two products of a few rows": f"""
        a = bf16[12,1100] parameter(0)  b = bf16[1100,136] parameter(1)  c = bf16[1100,45] parameter(2)
        d = f32[12,136] dot(a, b), {DOT}
        e = f32[12,45] dot(a, c), {DOT}
        ROOT t = (f32[12,136], f32[12,45]) tuple(d, e)""",
    "matrix times vector": """
        a = f32[19,4100] parameter(0)  b = f32[4100] parameter(1)
        ROOT d = f32[19] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
    "vector times matrix": """
        a = bf16[1100] parameter(0)  b = bf16[1100,520] parameter(1)
        ROOT d = f32[520] dot(a, b), lhs_contracting_dims={0}, rhs_contracting_dims={0}""",
}


def style(code):
    """What makes one candidate's code differ in kind from another's."""
    source = "".join(call.code.source for call in code.calls)
    return len(code.calls), "flatten" in source, "tl.split" in source, ".load([" in source


def parse(name):
    return hlo.parse(f"{ADD}\nENTRY main {{{PROGRAMS[name]}\n}}")


def executables(module, backend, monkeypatch):
    """The program with each style of kernel in turn, for a GPU so small that little products fill it."""
    options = Options(dataclasses.replace(H100, units=3), mode="fast-compile")
    candidates, counts = generate.candidates, [1]
    for turn in itertools.takewhile(lambda turn: turn < max(counts), itertools.count()):

        def one(fusion, options, turn=turn):
            codes = list({style(code): code for code in reversed([*candidates(fusion, options)][:CANDIDATES])}.values())
            counts.append(len(codes))
            yield codes[turn % len(codes)]

        monkeypatch.setattr(generate, "candidates", one)
        yield compile_module(module, backend, options)


def assert_exact_on_small_integers(module, compiled):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-2, 3, p.dims).astype(p.dtype.numpy) for p in module.entry.parameters]
    expected = hlo.compile(module, "interpreter", optimize=False)(*arrays)
    for executable in compiled:
        for got, wanted in zip(executable(*arrays), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_style_of_kernel(name, backend, monkeypatch):
    module = parse(name)
    assert_exact_on_small_integers(module, executables(module, backend, monkeypatch))


@pytest.mark.parametrize("name", ["three products of one vector", "two products of a few rows"])
def test_products_of_the_same_few_rows_share_their_launches(name):
    module = parse(name)
    pipeline.optimize(module, for_h100())
    (fusion,) = (op for op in module.entry.instructions if op.opcode == "fusion")
    assert kind_of(fusion) is PACK
    codes = [call.code for code in itertools.islice(generate.candidates(fusion, for_h100()), 2) for call in code.calls]
    assert all(binary.shared_bytes <= H100.local_bytes for binary in build.build(codes))


def test_every_candidate_can_be_written_for_two_sums_of_different_lengths():
    parameters = """a = bf16[128,8192] parameter(0)  b = bf16[8192,128] parameter(1)
        c = bf16[128,64] parameter(2)  d = bf16[64,128] parameter(3)"""
    module = hlo.parse(f"""
        body {{
          {parameters}
          e = f32[128,128] dot(a, b), {DOT}
          f = f32[128,128] dot(c, d), {DOT}
          ROOT g = f32[128,128] add(e, f)
        }}
        ENTRY main {{ {parameters}  ROOT both = f32[128,128] fusion(a, b, c, d), kind=kOutput, calls=body }}""")
    for code in generate.candidates(module.entry.root, for_h100()):
        assert code.calls[-1].code.source.count("tl.dot") == 2


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("spelling, other", [("nij,ijk->nk", (5, 21, 70)), ("nij,nk->ijk", (150, 70))])
def test_a_side_that_is_an_outer_product_is_stored_in_the_runner_up(spelling, other, dtype, backend, monkeypatch):
    def bilinear(a, b, w):
        return jnp.einsum(spelling, a[:, :, None] * b[:, None], w, preferred_element_type=jnp.float32)

    def runner_up(fusion, options):
        kernel = options.context.kernel(fusion)
        first, second = itertools.islice(matrix.offers(kernel, options.target), 2)
        assert first.plan.scratch_bytes < 150 * 5 * 21 * jnp.dtype(dtype).itemsize <= second.plan.scratch_bytes
        monkeypatch.setattr(ranking, "FAMILIES", [lambda *_: [second]])
        return candidates(fusion, options)

    shapes = (jax.ShapeDtypeStruct(dims, dtype) for dims in ((150, 5), (150, 21), other))
    module, candidates = hlo.parse(trace_to_hlo(bilinear, *shapes)), generate.candidates
    monkeypatch.setattr(generate, "candidates", runner_up)
    assert_exact_on_small_integers(module, [compile_module(module, backend, Options(mode="fast-compile"))])


def test_the_copy_engine_reads_a_matrix_that_an_index_picks():
    module = parse("one of a stack of weights")
    pipeline.optimize(module, for_h100())
    assert any(".load([" in code.calls[0].code.source for code in generate.candidates(module.entry.root, for_h100()))


def test_a_total_of_long_column_sums_fills_the_machine():
    module = hlo.parse(f"""{ADD}
        ENTRY main {{
          a = f32[2000,200] parameter(0)  zero = f32[] constant(0)
          columns = f32[200] reduce(a, zero), dimensions={{0}}, to_apply=add
          total = f32[] reduce(multiply(columns, columns), zero), dimensions={{0}}, to_apply=add
          ROOT t = (f32[200], f32[]) tuple(columns, total)
        }}""")
    executable = compile_module(module, "triton-interpreter")
    assert executable.program.codes[0].grid > 32
    assert_exact_on_small_integers(module, [executable])


def test_a_batch_norm_whose_channels_become_minor_fills_the_machine():
    def layer(x, w):
        y = jax.lax.conv(x, w, (1, 1), "SAME")
        return (y - y.mean((0, 2, 3), keepdims=True)) / y.std((0, 2, 3), keepdims=True)

    shapes = (jax.ShapeDtypeStruct(dims, np.float32) for dims in ((32, 48, 35, 35), (48, 48, 3, 3)))
    module = hlo.parse(trace_to_hlo(layer, *shapes))
    codes = compile_module(module, "triton", Options(mode="fast-compile")).program.codes
    assert sum(code.grid > 32 for code in codes if "convolution" not in code.name) >= 2


def test_passes_along_one_axis_in_a_launch_each(monkeypatch):
    def passes(a):
        peak, total = a.max(0), a.sum(0)
        return total, a - (a * peak).sum(0)

    module = hlo.parse(trace_to_hlo(passes, jax.ShapeDtypeStruct((300, 24), np.float32)))
    whole = compile_module(module, "triton-interpreter")
    monkeypatch.setattr(plain, "_WORTH_A_LAUNCH_A_PASS", 0)
    apart = compile_module(module, "triton-interpreter")
    assert (len(whole.program.steps), len(apart.program.steps)) == (1, 3)
    assert_exact_on_small_integers(module, [whole, apart])


def test_matrices_that_are_interleaved_in_memory_are_read_across_their_batch():
    module = hlo.parse("""
        a = f32[2000,9,64] parameter(0)  b = f32[2000,64] parameter(1)
        ROOT d = f32[64,9] dot(a, b), lhs_batch_dims={2}, rhs_batch_dims={1},
            lhs_contracting_dims={0}, rhs_contracting_dims={0}""")
    optimized = module.clone()
    pipeline.optimize(optimized, for_h100())
    kernel = lower_fusion(optimized.entry.root)
    (batch,) = (axis for axis in kernel.axes if axis.size == 64)
    assert next(generate._plans(kernel, for_h100())).stages[0].schedule.block(batch) >= 16
    assert_exact_on_small_integers(module, [compile_module(module, "triton-interpreter")])


def test_programs_that_run_together_share_a_wide_right_side():
    """Otherwise it comes from memory once for each block of rows."""
    shapes = (jax.ShapeDtypeStruct(dims, ml_dtypes.bfloat16) for dims in ((1024, 1024), (1024, 32000)))
    module = hlo.parse(trace_to_hlo(jax.numpy.matmul, *shapes))
    (code,) = compile_module(module, "triton", Options(mode="fast-compile")).program.codes
    assert re.search(r"tile % 8\n.* = tile // 8\n", code.source)  # the block of rows, and then that of columns


def test_a_large_product_is_persistent_and_overlapped_without_spills():
    text = (
        f"a = bf16[4096,4096] parameter(0)  b = bf16[4096,4096] parameter(1)  ROOT d = bf16[4096,4096] dot(a, b), {DOT}"
    )
    (code,) = compile_module(hlo.parse(text), "triton", Options(mode="fast-compile")).program.codes
    (binary,) = build.build([code])
    assert code.grid == H100.units
    assert "cp.async.bulk.tensor" in binary.ptx
    assert "wgmma.wait_group.sync.aligned 1" in binary.ptx
    assert binary.spill_bytes == 0
    assert binary.shared_bytes <= H100.local_bytes


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_the_short_erfc_of_gelu_epilogues_is_within_a_rounding_at_every_input(dtype, backend):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    got = np.asarray(hlo.hlo_jit(jax.lax.erfc, backend=backend)(x), np.float64)
    limits = ml_dtypes.finfo(dtype)
    with np.errstate(invalid="ignore"):
        exact = scipy.special.erfc(x.astype(np.float64))
    smallest = max(float(limits.smallest_subnormal), np.finfo(np.float32).tiny)
    np.testing.assert_allclose(got, exact, rtol=0.53 * float(limits.eps), atol=smallest)


TF32_PRODUCTS = {
    "plain": (lambda x, w: x @ w, (512, 256), (256, 128)),
    "transposed": (lambda x, w: x.T @ w, (256, 128), (256, 512)),
    "computed": (lambda x, w: abs(x) @ abs(w).T, (512, 256), (128, 256)),
    "small tiles": (lambda x, w: x @ w, (16, 256), (256, 256)),
    "convolution": (lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"), (4, 32, 12, 12), (32, 32, 3, 3)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", TF32_PRODUCTS)
def test_tf32_operands_are_rounded_to_nearest(name, monkeypatch):
    """Truncation would make each sum of positive terms about 7e-4 too small."""
    function, *shapes = TF32_PRODUCTS[name]
    arrays = [np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32) for shape in shapes]
    module = hlo.parse(trace_to_hlo(function, *arrays))
    (exact,) = hlo.compile(module, "interpreter", optimize=False)(*arrays)
    for executable in executables(module, "triton", monkeypatch):
        assert abs(np.mean(executable(*arrays)[0] / exact - 1)) < 5e-5


F8_PRODUCTS = {
    "default": lambda a, b: jax.lax.dot(a, b.T, preferred_element_type=np.float32),
    "highest": lambda a, b: jax.lax.dot(a, b.T, precision="highest", preferred_element_type=np.float32),
    "widened": lambda a, b: a.astype(np.float32) @ b.astype(np.float32).T,
}


@pytest.mark.parametrize("name", F8_PRODUCTS)
def test_only_a_default_product_of_f8_takes_the_units_that_sum_in_few_bits(name):
    shape = jax.ShapeDtypeStruct((1024, 1024), ml_dtypes.float8_e4m3fn)
    codes = compile_module(hlo.parse(trace_to_hlo(F8_PRODUCTS[name], shape, shape)), "triton").program.codes
    (kind,) = set(re.findall(r"wgmma\.mma_async\S*\.(\w+)", build.build(codes)[-1].ptx))
    assert kind == ("e4m3" if name == "default" else "f16")


@pytest.mark.gpu
@pytest.mark.parametrize("name", F8_PRODUCTS)
def test_a_long_sum_of_f8_products_keeps_its_small_terms(name):
    a = np.random.default_rng(0).uniform(0, 2, (256, 16384)).astype(ml_dtypes.float8_e4m3fn)
    exact = a.astype(np.float64) @ a.astype(np.float64).T
    np.testing.assert_allclose(
        hlo.hlo_jit(F8_PRODUCTS[name])(a, a), exact, rtol=2**-10 if name == "default" else 2**-14
    )


def test_a_product_is_stored_along_a_dimension_that_its_tiles_run_along():
    shapes = (jax.ShapeDtypeStruct(dims, ml_dtypes.bfloat16) for dims in ((64, 32, 128), (512, 180, 128)))
    module = hlo.parse(trace_to_hlo(lambda q, d: jax.numpy.einsum("aqe,bte->abqt", q, d).max(-1).sum(-1), *shapes))
    pipeline.optimize(module, for_h100())
    kernel = lower_fusion(next(op for op in module.entry.post_order() if op.opcode == "fusion"))
    assert all(any(contiguous_run(store, axis) > 1 for axis in store.axes) for store in kernel.stores)


def _first_kernels(fn, *shapes):
    text = trace_to_hlo(fn, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    return compile_module(hlo.parse(text), "triton-interpreter").program.codes


def test_a_batch_of_tiny_products_is_not_padded_to_tiles():
    (code,) = _first_kernels(lambda a, b: jnp.einsum("bik,bjk->bij", a, b), (50_000, 5, 32), (50_000, 3, 32))
    assert "tl.dot" not in code.source


def test_a_product_is_not_fused_with_sums_that_would_force_poor_tiles_on_it():
    def fn(x, w):
        centred = x - x.mean(1, keepdims=True)
        y = centred @ w
        return centred, y, centred.sum(0), y.sum(0)

    products = [code for code in _first_kernels(fn, (1 << 17, 128), (128, 128)) if "tl.dot" in code.source]
    assert [code.grid <= 2048 for code in products] == [True]


def test_chained_products_with_few_rows_still_fill_the_machine():
    codes = _first_kernels(lambda w, x: jax.nn.softplus(w @ x.T) @ x, (4096, 25), (1000, 25))
    assert [code.grid >= H100.units for code in codes if "tl.dot" in code.source] == [True]
