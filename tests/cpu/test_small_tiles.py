"""Generated modules, with thresholds so low that small arrays are tiled, split, unrolled and shared by threads."""

import os
from random import Random

import pytest

from hlo.backends.compile import options_for
from hlo.backends.cpu import host, locality, nest, products, tiling
from hlo.passes.options import Options
from tests.properties import checks
from tests.properties.generator import generate, scope

THRESHOLDS = {
    tiling: {
        "_INSTRUCTIONS_FOR_A_THREAD": 1,
        "_TILE_POINTS": 40,
        "_REVISITED_POINTS": 16,
        "_TRANSPOSED_EXTENT": 12,
        "_LONGEST_RUN": 24,
        "_SHORTEST_RUN": 4,
        "_SHORTEST_SPLIT": 4,
        "_DOT_ROWS": 6,
        "_DOT_COLUMNS": 32,
    },
    nest: {"_HOT": 0, "_LONGEST_CHAIN": 2, "_ROWS_AT_ONCE": 3},
    products: {"_DEPTH": 8},
    locality: {"_PREFETCHED_BYTES": 0},
}


@pytest.mark.parametrize("seed", range(600 if os.environ["HLO_TEST_PROFILE"] == "long" else 20))
def test_results_do_not_depend_on_the_tiling(seed, monkeypatch):
    for module, values in THRESHOLDS.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    target = host.cpu_target(5, (128, 256, 512)[seed % 3])
    monkeypatch.setattr(host, "cpu_target", lambda cores, bits: target)
    assert options_for("cpu", Options()).target is target
    checks.assert_agrees(generate(Random(seed), scope.MEDIUM, None), "--backend=cpu")
