"""A cached library serves any program that has one of its kernels."""

from hlo.backends.cpu import build
from hlo.backends.runtime.program import CCode


def test_kernels_share_a_library_only_if_they_call_the_same_routines():
    plain, other, transposing = (
        CCode("kernel", f"#define VECTOR_BYTES 32\nvoid kernel() {{ {body} }}", (), 1)
        for body in ("", ";", "hlo_transpose();")
    )
    assert {*map(frozenset, build.batches([plain, other, transposing], cores=1))} == {
        frozenset([plain, other]),
        frozenset([transposing]),
    }
