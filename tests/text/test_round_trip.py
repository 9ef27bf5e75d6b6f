"""What we print reads back the same, in our parser and in XLA's."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

import hlo
from hlo import dtypes
from hlo.attributes import ConvolutionDims, Literal, PadDim, SliceDim, Verbatim, WindowDim
from hlo.builder import Builder
from hlo.ir import Alias, Computation, Frame, Instruction, Metadata, Module
from tests.text.samples import EVERYTHING

CORPUS = Path(__file__).parents[3] / "shared" / "corpus" / "xla"
ARRAY_TYPES = [dtype for dtype in dtypes.BY_NAME.values() if dtype.kind != "other"]


def through_xla(text: str) -> str:
    from jaxlib import xla_client

    return xla_client.hlo.hlo_module_from_text(text).to_string()


def named(module: Module, name: str) -> Instruction:
    return next(i for c in reversed(module.computations()) for i in c.instructions if i.name == name)


def module_of(root: Instruction, builder: Builder) -> Module:
    builder.computation.root = root
    return Module("m", builder.computation, root.shape)


@pytest.mark.parametrize("reprint", [str, lambda text: str(hlo.parse(text)), lambda t: through_xla(str(hlo.parse(t)))])
def test_values_survive(reprint: Callable[[str], str]) -> None:
    module = hlo.parse(reprint(EVERYTHING))
    assert module.aliases == (Alias((0,), 0, (), "must-alias"),)
    assert named(module, "t").shape.layout == (0, 1)
    assert named(module, "s").attributes == {"slice": (SliceDim(0, 2), SliceDim(1, 6, 2))}
    assert named(module, "p").attributes == {"padding": (PadDim(1, 0, 1), PadDim(-1, 4))}
    assert named(module, "d").attributes["operand_precision"] == ("highest", "highest")
    assert named(module, "lt").attributes == {"direction": "LT", "order": "TOTAL"}
    assert named(module, "loop").attributes["backend_config"] == Verbatim('{"known":{"n":"3"}}')
    assert named(module, "v").attributes == {
        "window": (WindowDim(6, pad_low=3, pad_high=2, reversed=True),),
        "dim_labels": ConvolutionDims(0, 1, (2,), 1, 0, (2,), 0, 2, (1,)),
        "feature_group_count": 2,
    }
    frames = (Frame("/home/zoë/model.py", 3, 8, "inner"), Frame("/home/zoë/model.py", 10, 4, "outer"))
    assert named(module, "y").metadata == Metadata('jit(f)/模型 "tanh"', "", frames)


SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: "// a comment\r" + text.replace("\n", "\r"),
    "BOM": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("  ", "\t").replace(", ", ",\t").replace(" = ", "\t=\t"),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0"),
    "trailing spaces": lambda text: text.replace("\n", "  \n\n"),
    "one line": lambda text: text.replace("\n", " "),
    "no percent": lambda text: text.replace("%", ""),
    "no ROOT or ENTRY": lambda text: text.replace("ROOT ", "").replace("ENTRY ", ""),
    "line comments": lambda text: "// é {\n" + text.replace("\n", ' // } "(\n'),
    "block comments": lambda text: text.replace(", ", ", /* a, \n b) */ ").replace(" = ", " /**/ = "),
    "spaces in lists": lambda text: re.sub(r"(?<=\d),(?=\d)", " , ", text),
    "tight": lambda text: text.replace(", ", ",").replace(" = ", "="),
}


@pytest.mark.parametrize("change", SAVED_AS)
def test_text_as_people_save_it_reads_the_same(change: str) -> None:
    assert str(hlo.parse(SAVED_AS[change](EVERYTHING))) == str(hlo.parse(EVERYTHING))


@pytest.mark.parametrize("dtype", ARRAY_TYPES, ids=str)
def test_constants_keep_their_bits(dtype: dtypes.DType) -> None:
    raw = np.random.default_rng(0).integers(0, 256, 3000 * dtype.itemsize, np.uint8)
    if dtype.itemsize == 1:
        raw %= np.uint16(2 if dtype is dtypes.PRED else 1 << dtype.bits)
    literal = Literal(raw.view(dtype.numpy).reshape(2, 5, 300))
    builder = Builder(Computation("main"))
    text = str(
        module_of(builder.op("constant", shape=builder.constant(literal.value, dtype).shape, literal=literal), builder)
    )
    assert hlo.parse(text).entry.root.attributes["literal"] == literal


@pytest.mark.parametrize("dims", [(), (0,), (2, 0), (0, 2), (2, 0, 3), (1, 1, 1)], ids=str)
def test_constants_of_odd_shapes(dims: tuple[int, ...]) -> None:
    builder = Builder(Computation("main"))
    root = builder.constant(np.full(dims, -0.0), dtypes.F32)
    assert hlo.parse(through_xla(str(module_of(root, builder)))).entry.root.attributes == root.attributes


def test_any_name_prints_as_a_legal_and_unique_one() -> None:
    names = ["x", "x", "x.1", "f32", "ROOT", "", "1st", "__x", "a b\n) = {", "模型", "inf"]
    builder = Builder(Computation("a (computation)"), Metadata('"\\\n\0', "", (Frame('x"\n', 1),)))
    values = [builder.constant(number, dtypes.S32) for number in range(len(names))]
    for value, name in zip(values, names):
        value.name = name
    text = str(module_of(builder.op("tuple", *values), builder))
    for spelling in (text, through_xla(text)):
        root = hlo.parse(spelling).entry.root
        assert [int(operand.attributes["literal"].value) for operand in root.operands] == list(range(len(names)))
        assert root.metadata == builder.metadata


def test_a_source_line_is_read_without_tables_of_frames() -> None:
    module = hlo.parse('y = f32[] parameter(0), metadata={source_file="/home/zoë/model.py" source_line=3}')
    assert named(module, "y").metadata.frames == (Frame("/home/zoë/model.py", 3),)


def test_a_bitcast_keeps_its_meaning_under_the_callers_layout() -> None:
    text = """HloModule m, entry_computation_layout={(s32[2,2]{0,1})->s32[4]{0}}
    ENTRY main { x = s32[2,2]{1,0} parameter(0)  y = s32[4] bitcast(x) }"""
    [result] = hlo.compile(text, "interpreter", optimize=False)(np.int32([[1, 2], [3, 4]]))
    assert result.tolist() == [1, 2, 3, 4]


def test_a_long_chain_does_not_recurse() -> None:
    lines = ["x0 = f32[] parameter(0)", *(f"x{n + 1} = f32[] negate(x{n})" for n in range(5000))]
    assert len(hlo.parse(str(hlo.parse("\n".join(lines)))).entry.instructions) == 5001


@pytest.mark.skipif(not CORPUS.is_dir(), reason="needs XLA's test files in ../shared/corpus/xla")
def test_xlas_own_files() -> None:
    paths = sorted(CORPUS.glob("*.hlo"))
    assert len(paths) == 22
    for path in paths:
        module = hlo.parse(path.read_text("utf-8"), path.name)
        text = str(module)
        assert str(hlo.parse(text)) == text
        assert hlo.parse(through_xla(text)).result_shape == module.result_shape


def test_xlas_dumps_before_and_after_optimisation() -> None:
    import jax
    import jax.numpy as jnp

    def function(x: jax.Array) -> jax.Array:
        y = jax.lax.fori_loop(0, 3, lambda i, y: jax.nn.softmax(y @ x).at[i].add(1.0), x)
        return jnp.sort(y.T, axis=0) + jnp.arange(5.0)

    x = np.random.default_rng(0).standard_normal((5, 5), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        lowered, expected = jax.jit(function).lower(x), function(jnp.asarray(x))
        dumps = lowered.as_text("hlo", debug_info=True), lowered.compile().as_text()
    for dump in dumps:
        module = hlo.parse(dump)
        np.testing.assert_allclose(hlo.compile(module, "interpreter")(x)[0], expected, rtol=1e-5, atol=1e-6)
        sources = {
            i.metadata.source for c in hlo.parse(through_xla(str(module))).computations() for i in c.instructions
        }
        assert __file__ in {source.file for source in sources if source}
