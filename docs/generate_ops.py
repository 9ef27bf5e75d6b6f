"""Writes docs/ops.md from the compiler's own tables: run `python -m docs.generate_ops`."""

from pathlib import Path

from hlo import dtypes, evaluate
from hlo.backends.support import runs_on_kernels
from hlo.custom_calls import FACTORIZATIONS, IDENTITY_TARGETS
from hlo.ops import OPS, OpDef
from hlo.passes.expand.core import KERNEL_OPCODES, STRUCTURE

PAGE = Path(__file__).with_name("ops.md")

_KINDS = {"pred": "pred", "signed": "integer", "unsigned": "integer", "float": "float", "complex": "complex"}
_NOTES = {
    "cholesky": "the other triangle is zero; all NaN if the matrix is not positive definite",
    "custom-call": "only those listed below",
    "divide": "an integer divided by zero has every bit set",
    "fft": "a [library call](linear-algebra.md), where there is one",
    "power": "an integer with a negative exponent gives 0, unless it is 1 or -1",
    "ragged-dot": "a row in no group gives zeros; a negative size counts as zero",
    "reduce-window": "padding and dilation holes are skipped, as in XLA",
    "remainder": "an integer's remainder by zero is the integer",
    "rng-bit-generator": "the same bits as XLA on a CPU or GPU",
    "scatter": "a window that is partly out of bounds is dropped whole",
    "sort": "always stable",
    "triangular-solve": "[by its size](linear-algebra.md): unrolled, on chip or a library call",
}

_TEMPLATE = """\
# Ops and types by back end

`python -m docs.generate_ops` writes this page from the compiler's tables.

The kernel back ends are `triton`, `triton-interpreter` and `cpu`, and they run the same ops. In their column,
**kernel** means that generated code computes the op, **expanded** that a pass first rewrites it into other ops, and
**plan** that it needs no kernel of its own. `hlo-opt FILE --stage=core` shows a module after expansion.

| op | operands | interpreter | kernel back ends | notes |
| --- | --- | --- | --- | --- |
{rows}

The custom calls that run are annotations, which return their operands: {annotations}.
So do these [factorisations](linear-algebra.md): {factorizations}.

## Types

Every back end runs {everywhere}. Kernels hold a complex array as two real ones. A 4-bit array stays packed in
arguments, results and the state of loops, and is unpacked inside the kernel that reads it, such as a product.

Only the interpreter runs {interpreted}. That includes the scales of `jax.lax.scaled_dot`.

## What is refused

These ops parse and print, and compiling one raises an `HloError` that names it and its source line:
{refused}.

So do dynamic shapes, other custom calls, and a `constant({{...}})` whose values a dump left out. Under `@hlo_jit`,
JAX's runtime runs the collectives and callbacks, and `hlo.explain` lists them as hosted.

A combiner or comparator may hold branches and small arrays. One that holds a loop compiles in `reduce` and `map`, which
then work on one element at a time. In any other op it runs only in the interpreter with `optimize=False`.
"""


def _names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _row(op: OpDef) -> str:
    kinds = dict.fromkeys(word for kind, word in _KINDS.items() if kind in op.kinds)
    operands = "" if not op.arity else "any" if len(kinds) == 4 else ", ".join(kinds)
    how = "plan" if op.name in STRUCTURE else "kernel" if op.name in KERNEL_OPCODES else "expanded"
    return f"| `{op.name}` | {operands} | yes | {how} | {_NOTES.get(op.name, '')} |"


def page() -> str:
    types = [dtype for dtype in dtypes.BY_NAME.values() if dtype.kind != "other"]
    return _TEMPLATE.format(
        rows="\n".join(_row(OPS[name]) for name in sorted(evaluate.OPCODES)),
        annotations=_names(sorted(IDENTITY_TARGETS)),
        factorizations=_names(sorted(FACTORIZATIONS)),
        everywhere=_names([dtype.name for dtype in types if runs_on_kernels(dtype)]),
        interpreted=_names([dtype.name for dtype in types if not runs_on_kernels(dtype)]),
        refused=_names(sorted(OPS.keys() - evaluate.OPCODES - {"elided-constant"})),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
