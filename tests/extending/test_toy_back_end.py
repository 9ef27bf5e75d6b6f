"""A whole back end in one file: it runs each fusion with the NumPy evaluator, on the shared buffer plan."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends import interface
from hlo.backends.runtime.executable import from_physical, to_physical
from hlo.backends.runtime.program import Argument, Call, CCode, FusionCode, Ref
from hlo.evaluate import evaluate, flatten
from hlo.kernel.ir import Refusal
from hlo.passes.target import GENERIC, MEMORY_BOUND


def one_reduction_at_most(kernel, target):
    if len(kernel.axis_ops) > 1:
        raise Refusal("the toy takes one reduction")
    return MEMORY_BOUND.kernel_seconds(kernel, target)


@pytest.fixture
def toy(monkeypatch):
    """Registers the back end, and gives the fusion of each kernel that it generates."""
    fusions = {}

    def generate_one(fusion):
        roles = [("operand", len(fusion.operands)), ("result", len(list(fusion.shape.leaves())))]
        refs = tuple(Ref(role, number) for role, count in roles for number in range(count))
        code = CCode(f"toy{len(fusions)}", "", tuple(Argument("u8", ref.role == "result") for ref in refs), 1)
        fusions[code] = fusion
        return FusionCode((Call(code, refs),))

    def load(program):
        def run(arrays):
            memory = {("parameter", n): array.view(np.uint8) for n, array in enumerate(arrays)}
            memory |= {("result", n): np.empty(size, np.uint8) for n, size in enumerate(program.result_bytes)}
            memory["arena", 0] = np.empty(program.arena_bytes, np.uint8)
            memory["constants", 0] = np.frombuffer(program.constants, np.uint8)
            for launch in program.steps:
                fusion = fusions[launch.code]
                spans = [memory[at[:2]][at.offset :][:size] for at, size in zip(launch.arguments, launch.sizes)]
                operands = [from_physical(span, x.shape) for span, x in zip(spans, fusion.operands)]
                results = [np.array(x) for x in flatten(evaluate(fusion.attributes["calls"], operands))]
                for span, result, (_, shape) in zip(spans[len(operands) :], results, fusion.shape.leaves()):
                    span[:] = to_physical(result, shape).view(np.uint8)
            return [memory["result", n] for n in range(len(program.result_bytes))]

        return run

    monkeypatch.setenv("HLO_CACHE_MAX_MB", "0")  # its kernels live only in `fusions`
    interface.register(
        interface.KernelBackend(
            name="toy",
            target=lambda: dataclasses.replace(GENERIC, units=4),
            cost=MEMORY_BOUND._replace(kernel_seconds=one_reduction_at_most),
            generate=lambda uses, options: {fusion: generate_one(fusion) for fusion in uses},
            load=load,
        )
    )
    yield fusions
    del interface.BACKENDS["toy"]


def test_it_runs_under_hlo_jit_and_its_cost_model_decides_fusion(toy):
    def fn(x):
        return jax.nn.softmax(jnp.tanh(x) * 2).T

    x = np.random.default_rng(0).normal(size=(7, 33)).astype(np.float32)
    np.testing.assert_allclose(hlo.hlo_jit(fn, backend="toy")(x), fn(x), rtol=1e-5)
    reductions = [sum(op.opcode == "reduce" for op in f.attributes["calls"].instructions) for f in toy.values()]
    assert (max(reductions), sum(reductions)) == (1, 2)


def test_it_is_unknown_until_it_is_registered():
    with pytest.raises(hlo.HloError, match="must be one of"):
        hlo.hlo_jit(jnp.sin, backend="toy")
