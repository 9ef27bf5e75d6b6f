"""The files from XLA's own tests, which have no expected values: every back end must agree with the oracle."""

import pytest

from hlo import parse
from hlo.comparison import default_tolerance, find_mismatch
from hlo.errors import UnsupportedError
from tests.corpus.cases import CORPUS, needs_corpus
from tests.semantics.backends import ON_GPU, run
from tests.semantics.programs import noise

pytestmark = needs_corpus

NAMES = sorted(path.stem for path in (CORPUS / "xla").glob("*.hlo"))
DYNAMIC = {"bool_compare"}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "backend", ["interpreter", "triton-interpreter", pytest.param("cpu", marks=pytest.mark.long), ON_GPU]
)
def test_a_file_runs_as_in_the_oracle(backend: str, name: str) -> None:
    module = parse((CORPUS / "xla" / f"{name}.hlo").read_text("utf-8"))
    leaves = [leaf for parameter in module.entry.parameters for _, leaf in parameter.shape.leaves()]
    arguments = [noise(*leaf.dims, dtype=leaf.dtype.numpy, seed=seed) for seed, leaf in enumerate(leaves)]
    if name in DYNAMIC:
        with pytest.raises(UnsupportedError, match="dynamic shapes"):
            run(module, backend, arguments)
        return
    actual, expected = (run(module, way, arguments) for way in (backend, "oracle"))
    assert find_mismatch(actual, expected, default_tolerance(module, uses_tf32=backend.startswith("triton"))) is None
