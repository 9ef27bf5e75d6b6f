"""Which workloads there are, and what each has to reach."""

import csv
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from bench import (
    assorted,
    cliffs,
    everyday,
    extra,
    holdout_a,
    holdout_b,
    holdout_c,
    linalg,
    networks,
    newcomers,
    quantized,
    real,
    strangers,
    sundry,
    workloads,
)
from bench.workloads import Workload
from hlo.backends.triton.targets import H100


def _cliff(name: str, full: bool) -> Workload:
    fn, args = cliffs.PROGRAMS[name](full)
    return Workload(fn, jax.device_put(args))


BUILDERS = workloads.WORKLOADS | extra.WORKLOADS | everyday.WORKLOADS | networks.WORKLOADS | assorted.WORKLOADS
BUILDERS |= linalg.WORKLOADS
BUILDERS |= quantized.WORKLOADS | sundry.WORKLOADS | strangers.WORKLOADS | newcomers.WORKLOADS
BUILDERS |= holdout_a.WORKLOADS | holdout_b.WORKLOADS | holdout_c.WORKLOADS
# These are judged by their first call too, so they start from an empty cache.
FIRST_CALLS: dict[str, Callable[[bool], Workload]] = {name: partial(_cliff, name) for name in cliffs.PROGRAMS}
FIRST_CALLS |= real.WORKLOADS
EVERY = BUILDERS | FIRST_CALLS

SETS = {
    **{
        group: [name for name, its in workloads.GROUPS.items() if its == group]
        for group in dict.fromkeys(workloads.GROUPS.values())
    },
    "suite": list(workloads.WORKLOADS),
    "extra": list(extra.WORKLOADS),
    "quantized": list(quantized.WORKLOADS),
    "everyday": list(everyday.WORKLOADS),
    "assorted": list(assorted.WORKLOADS),
    "sundry": list(sundry.WORKLOADS),
    "strangers": list(strangers.WORKLOADS),
    "newcomers": list(newcomers.WORKLOADS),
    "holdout_a": list(holdout_a.WORKLOADS),
    "holdout_b": list(holdout_b.WORKLOADS),
    "holdout_c": list(holdout_c.WORKLOADS),
    "networks": list(networks.WORKLOADS),
    "linalg": list(linalg.WORKLOADS),
    "real": [*real.ml.PROGRAMS, *real.science.PROGRAMS],
    "real_ml": list(real.ml.PROGRAMS),
    "real_science": list(real.science.PROGRAMS),
    "varied": list(real.varied.PROGRAMS),
    "cliffs": list(cliffs.PROGRAMS),
    "all": list(BUILDERS),
    "cpu": [
        *("activation_chain", "gelu_dropout_residual", "softmax", "layer_norm_grad", "adamw_update", "matmul"),
        *("norm_linear_gelu", "encoder_layer", "llama_decode", "small_matmul_softmax", "small_mlp", "lstm_scan"),
        *("pendulum_rk4", "conjugate_gradient", "nucleus_filter", "graph_message_passing"),
    ],
}

_PEAK_FLOPS = 798e12  # of cuBLAS on an H100, in bf16
_CPU_TARGET = 0.8
_CALL_TARGET = 1 / 1.1


class Goal(NamedTuple):
    speedup: float  # over `jax.jit`
    floor_us: float | None = None
    recorded_jax_us: float | None = None  # on an H100


def resolve(words: list[str]) -> list[str]:
    """The workloads that some names stand for. A set of workloads is written `@name` where a workload has its name."""
    names: list[str] = []
    for word in words:
        if word not in EVERY and word.removeprefix("@") not in SETS:
            raise ValueError(f"no workload or set {word!r}. Sets: {', '.join(SETS)}. Workloads: {', '.join(EVERY)}")
        names += [word] if word in EVERY else SETS[word.removeprefix("@")]
    return list(dict.fromkeys(names))


def abstract(name: str) -> Workload:
    """A workload at full size with `jax.ShapeDtypeStruct`s for arguments, so that it takes no memory."""
    built: list[Workload] = []

    def build() -> Any:
        built.append(BUILDERS[name](True))
        return built[0].args

    shapes = jax.eval_shape(build)
    return replace(built[0], args=shapes)


def goal(name: str, workload: Workload, result: Any, on_gpu: bool) -> Goal:
    """What a workload at full size has to reach."""
    if name == "call_overhead":
        return Goal(_CALL_TARGET)
    if not on_gpu:
        return Goal(_CPU_TARGET)
    with Path(__file__).parent.joinpath("real" * (name in real.WORKLOADS), "targets.tsv").open(newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if row["name"] == name:
                floor, recorded = (
                    None if row.get(key, "-") == "-" else float(row[key]) for key in ("floor_us", "jax_jit_us")
                )
                return Goal(float(row["target_speedup"]), floor, recorded)
    moved = sum(leaf.nbytes for leaf in jax.tree.leaves((workload.args, result[1:] if workload.carries else result)))
    return Goal(1.0, 1e6 * max(moved / H100.bytes_per_second, workload.flops / _PEAK_FLOPS))


def first_call_limit(jax_seconds: float, on_gpu: bool) -> float:
    """The most seconds that our first call may take, given those of `jax.jit`'s."""
    return max(1.5 * jax_seconds, jax_seconds + 10) if on_gpu else 2 * jax_seconds + 4
