"""Programs whose code comes from third-party packages. `make real` installs those in a folder of their own."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

from bench.real import ml, science, varied
from bench.workloads import Workload

PROGRAMS = ml.PROGRAMS | science.PROGRAMS | varied.PROGRAMS


def packages() -> Path:
    return Path(os.environ.get("HLO_BENCH_PACKAGES") or Path(__file__).parents[2] / ".real")


def _build(name: str, full: bool) -> Workload:
    """Changes the process: a program may turn on 64-bit types, and the pinned packages hide other versions."""
    sys.path.insert(0, str(packages()))
    try:
        return Workload(*PROGRAMS[name](full))
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{name} needs {error.name}; install it with `make real`") from error


WORKLOADS: dict[str, Callable[[bool], Workload]] = {name: partial(_build, name) for name in PROGRAMS}


def trace_exactly(name: str, full: bool, workload: Workload) -> jax.stages.Traced:
    """The program with no float narrower than f32, and every product at full precision."""

    def widen(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x

    with mock.patch.object(ml, "BF16", jnp.float32), jax.default_matmul_precision("highest"):
        fn = ml.abstract(name, full)[0] if name in ml.PROGRAMS else workload.fn  # a model is built with its type
        return jax.jit(lambda *args: fn(*jax.tree.map(widen, args))).trace(*workload.args)
