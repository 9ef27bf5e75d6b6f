"""A transformer's training step under each kind of sharding, beside `jax.jit`: `python -m bench.sharded [--small]`.

Without GPUs it makes 4 CPU devices. `--one-device` shows what writing shardings costs on a mesh of one device.
"""

import argparse
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from bench import workloads
from bench.timing import Contender, microseconds
from hlo import dtypes, hlo_jit


class Size(NamedTuple):
    layers: int
    batch: int
    length: int
    width: int
    heads: int
    vocabulary: int


SMALL = Size(layers=2, batch=4, length=320, width=64, heads=4, vocabulary=48)
FULL = Size(layers=4, batch=8, length=512, width=256, heads=4, vocabulary=2048)

# For each kind: whether the batch is split, whether each weight is too, and whether the heads are.
KINDS = {
    "data": (True, False, False),
    "fsdp": (True, True, False),
    "tensor": (False, False, True),
    "mixed": (True, True, True),
}
_COLLECTIVE = re.compile(r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-done)?\(")


def mesh_for(kind: str, count: int) -> jax.sharding.Mesh:
    by_batch, _, by_heads = KINDS[kind]
    model = 1 if not by_heads else min(2, count) if by_batch else count
    return jax.make_mesh((count // model, model), ("data", "model"), (AxisType.Auto,) * 2)


def arguments(kind: str, mesh: jax.sharding.Mesh, size: Size, stacked: bool) -> tuple[Any, jax.Array]:
    """The weights and a batch of tokens. `stacked` layers are for a scan."""
    random, width = np.random.default_rng(0), size.width
    rows = "data" if KINDS[kind][1] else None

    def place(array: Any, *spec: str | None) -> jax.Array:
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*spec)), lambda index: array[index])

    def matrix(lead: tuple[int, ...], dims: tuple[int, int], *spec: str | None) -> jax.Array:
        values = random.standard_normal((*lead, *dims), np.float32) / np.float32(dims[0] ** 0.5)
        return place(values, *(None for _ in lead), *spec)

    def layer(*lead: int) -> dict[str, jax.Array]:
        return {name: matrix(lead, (width, width), rows, "model") for name in "qkv"} | {
            "out": matrix(lead, (width, width), "model", rows),
            "up": matrix(lead, (width, 4 * width), rows, "model"),
            "down": matrix(lead, (4 * width, width), "model", rows),
        }

    layers = layer(size.layers) if stacked else [layer() for _ in range(size.layers)]
    weights = {"embedding": matrix((), (size.vocabulary, width), None, rows), "layers": layers}
    return weights, place(random.integers(size.vocabulary, size=(size.batch, size.length), dtype=np.int32), "data")


def training_step(mesh: jax.sharding.Mesh, size: Size) -> Callable[[Any, jax.Array], tuple[Any, jax.Array]]:
    def by_batch(x: jax.Array, *rest: str | None) -> jax.Array:
        constrained: jax.Array = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("data", *rest)))
        return constrained

    def block(x: jax.Array, layer: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        normal = jax.nn.standardize(x)
        q, k, v = (by_batch(normal @ layer[n], None, "model").reshape(*x.shape[:2], size.heads, -1) for n in "qkv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(size.length, dtype=bool), scores, -jnp.inf))
        x = by_batch(x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ layer["out"])
        hidden = by_batch(jax.nn.standardize(x) @ layer["up"], None, "model")
        return by_batch(x + jax.nn.gelu(hidden) @ layer["down"]), None

    def loss(weights: Any, tokens: jax.Array) -> jax.Array:
        x = by_batch(weights["embedding"][tokens])
        if isinstance(weights["layers"], dict):
            x, _ = jax.lax.scan(jax.checkpoint(block), x, weights["layers"])
        else:
            for layer in weights["layers"]:
                x, _ = block(x, layer)
        chances = jax.nn.log_softmax(by_batch(jax.nn.standardize(x) @ weights["embedding"].T))
        return -jnp.take_along_axis(chances, jnp.roll(tokens, -1, 1)[..., None], -1).mean()

    def step(weights: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        value, gradient = jax.value_and_grad(loss)(weights, tokens)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient), value

    return step


def collective_bytes(text: str) -> int:
    """The size of the results of the collectives in XLA's optimised HLO. One in a loop counts once."""
    shapes = (shape for result in _COLLECTIVE.findall(text) for shape in re.findall(r"(\w+)\[([\d,]*)\]", result))
    return sum(
        dtypes.BY_NAME[name].itemsize * math.prod(map(int, filter(None, dims.split(",")))) for name, dims in shapes
    )


def on_one_device(full: bool, mode: Any) -> None:
    """The suite's `gpt2_train_step`, plain and with a sharding on each argument, result and block."""
    workload = workloads.WORKLOADS["gpt2_train_step"](full)
    block: Callable[..., Any] = workloads.block
    mesh = mesh_for("data", 1)
    whole, by_batch = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    state = jax.tree.map(lambda x: by_batch if x.ndim else whole, workload.args[0])
    placed = jax.device_put(workload.args, (state, by_batch))

    def constrained(*args: Any, **options: Any) -> Any:
        return jax.lax.with_sharding_constraint(block(*args, **options), by_batch)

    plain = hlo_jit(workload.fn, mode=mode).lower(*workload.args).compile()
    with mock.patch.object(workloads, "block", constrained):
        step = hlo_jit(partial(workload.fn), in_shardings=(state, by_batch), out_shardings=(state, whole), mode=mode)
        sharded = step.lower(*placed).compile()
    calls = {"plain": partial(plain, *workload.args), "with shardings": partial(sharded, *placed)}
    times = microseconds({name: Contender(call, jax.block_until_ready) for name, call in calls.items()})
    for name, compiled in zip(calls, (plain, sharded)):
        kernels = compiled.as_text().count(" fusion(")
        print(f"{name:15} {times[name] / 1e3:8.2f} ms  {kernels} fusions  loss {calls[name]()[1]:.6f}")


def on_all_devices(size: Size) -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}; each pair is jax.jit, then hlo-jit")
    for kind, stacked in [*((kind, False) for kind in KINDS), ("fsdp", True)]:
        mesh = mesh_for(kind, jax.device_count())
        inputs, step = arguments(kind, mesh, size, stacked), training_step(mesh, size)
        theirs, ours = jax.jit(step).lower(*inputs).compile(), hlo_jit(step).lower(*inputs).compile()
        for got, wanted in zip(jax.tree.leaves(ours(*inputs)), jax.tree.leaves(theirs(*inputs))):
            np.testing.assert_allclose(got, wanted, rtol=1e-2, atol=1e-3)
        both: list[Any] = [theirs, ours]
        contenders = {str(n): Contender(partial(fn, *inputs), jax.block_until_ready) for n, fn in enumerate(both)}
        before, after = microseconds(contenders).values()
        moved = [collective_bytes(fn.runtime_executable().hlo_modules()[0].to_string()) / 1e6 for fn in both]
        memory = [fn.memory_analysis().temp_size_in_bytes / 1e6 for fn in both]
        print(
            f"{kind + ' scan' * stacked:10} {before / 1e3:8.2f} {after / 1e3:8.2f} ms  {before / after:5.2f}x"
            f"  collectives {moved[0]:6.2f} {moved[1]:6.2f} MB  temporaries {memory[0]:7.2f} {memory[1]:7.2f} MB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--one-device", action="store_true")
    parser.add_argument("--mode", default="default", help="for --one-device")
    flags = parser.parse_args()
    if flags.one_device:
        on_one_device(not flags.small, flags.mode)
    else:
        on_all_devices(SMALL if flags.small else FULL)


if __name__ == "__main__":
    main()
