"""Each op has a row in each back end's table, or is refused by name; and the page that says so is current."""

import numpy as np
import pytest

import hlo
from docs.generate_ops import PAGE, page
from hlo import evaluate
from hlo.backends.cpu import elementwise as c_table
from hlo.backends.triton.emit import elementwise as triton_table
from hlo.errors import UnsupportedError, VerifyError
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.expand import complex_math
from hlo.passes.expand.core import KERNEL_OPCODES, KERNEL_TYPES
from tests.semantics.programs import NAMES, program

KERNEL_BACKENDS = ["triton", "triton-interpreter", "cpu"]
SOURCE = 'metadata={source_file="model.py" source_line=12}'


def test_the_page_of_ops_is_current() -> None:
    assert PAGE.read_text("utf-8") == page(), "run python -m docs.generate_ops"


def test_every_elementwise_op_has_a_row_in_every_table() -> None:
    assert ELEMENTWISE <= evaluate.OPCODES <= OPS.keys()
    assert set(KERNEL_TYPES) == triton_table.TYPES.keys()
    for opcode in ELEMENTWISE & KERNEL_OPCODES:
        assert opcode in triton_table.RULES
        assert [
            kind for kind, rules in c_table.RULES.items() if kind in OPS[opcode].kinds and opcode not in rules
        ] == []
    complex_ops = {opcode for opcode in ELEMENTWISE if "complex" in OPS[opcode].kinds}
    assert complex_ops - complex_math.RULES.keys() == {"bitcast-convert", "compare", "convert"}  # these change the type


def test_every_other_op_is_in_a_program_that_the_back_ends_run() -> None:
    computations = (computation for name in NAMES for computation in program(name).module.computations())
    used = {instruction.opcode for computation in computations for instruction in computation.instructions}
    assert evaluate.OPCODES - ELEMENTWISE - used == set()


@pytest.mark.parametrize("backend", ["interpreter", *KERNEL_BACKENDS])
@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("f32[4] all-gather(x), dimensions={0}", "all-gather"),
        ("f32[2] rng(x, x), distribution=rng_uniform", "rng"),
        ('f32[2] custom-call(x), custom_call_target="mystery"', "mystery"),
        ("f32[99] constant({...})", "leaves out its values"),
    ],
)
def test_an_unknown_op_is_refused_with_its_source_line(backend: str, line: str, complaint: str) -> None:
    with pytest.raises(UnsupportedError, match=rf"model\.py:12.*{complaint}"):
        hlo.compile(f"main {{ x = f32[2] parameter(0) y = {line}, {SOURCE} }}", backend)


@pytest.mark.parametrize("dtype", ["f8e3m4", "f8e4m3fnuz"])
def test_rare_types_run_in_the_interpreter_alone(dtype: str) -> None:
    text = f"""main {{
      x = f32[2] parameter(0)
      narrow = {dtype}[2] convert(x), {SOURCE}
      twice = {dtype}[2] add(narrow, narrow)
      y = f32[2] convert(twice)
    }}"""
    assert hlo.compile(text, "interpreter")(np.float32([1, 3]))[0].tolist() == [2, 6]
    for backend in KERNEL_BACKENDS:
        with pytest.raises(UnsupportedError, match=rf"model\.py:12.*{dtype}.*interpreter"):
            hlo.compile(text, backend)


@pytest.mark.parametrize("state", ["u64[1]", "u64[2,1]", "u8[16]", "u32[5]"])
def test_a_random_state_of_the_wrong_size_is_refused(state: str) -> None:
    with pytest.raises(VerifyError, match="state"):
        hlo.parse(
            f"main {{ s = {state} parameter(0) r = ({state}, u32[4]) rng-bit-generator(s), algorithm=rng_philox }}"
        )
