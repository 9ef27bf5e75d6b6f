"""Programs that grow in different ways, for `bench.scaling`. Each gives a function and the shapes of its arguments."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from bench import workloads

Program = tuple[Callable[..., Any], tuple[Any, ...]]


def _floats(*dims: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dims, jnp.float32)


def deep(layers: int) -> Program:
    """One step of AdamW on GPT-2."""
    built: list[Any] = []

    def arguments() -> Any:
        params, tokens, forward, _ = workloads.gpt2(True, workloads.F32)
        built.append(forward)
        return workloads.adamw_state(params | {"blocks": params["blocks"][:1] * layers}), tokens

    def step(state: Any, tokens: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda p: workloads.cross_entropy(built[0](p, tokens), tokens))(state[0])
        return workloads.adamw(state, grads), loss

    return step, jax.eval_shape(arguments)


def wide(heads: int) -> Program:
    """The gradient of an ensemble whose members all read one input, clipped by its global norm."""

    def step(members: Any, x: Any) -> Any:
        grads = jax.grad(lambda members: sum(jnp.tanh(x @ w + b).var() for w, b in members))(members)
        norm = jnp.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(grads)))
        return jax.tree.map(lambda p, g: p - 0.1 * g / jnp.maximum(norm, 1), members, grads)

    return step, ([(_floats(64, 32), _floats(32))] * heads, _floats(128, 64))


def shared_weights(layers: int) -> Program:
    def loss(w: Any, x: Any) -> Any:
        for _ in range(layers):
            x = x + jax.nn.softmax(jnp.tanh(x @ w))
        return x.var()

    return jax.grad(loss), (_floats(64, 64), _floats(32, 64))


def distinct_widths(layers: int) -> Program:
    """No two layers share a kernel."""

    def loss(weights: Any, x: Any) -> Any:
        for w in weights:
            x = jax.nn.gelu(jax.nn.standardize(x @ w))
        return x.var()

    widths = range(128, 128 + 8 * (layers + 1), 8)
    return jax.grad(loss), ([_floats(*pair) for pair in pairwise(widths)], _floats(64, widths[0]))


def unrolled(steps: int) -> Program:
    """The gradient through a Python loop of a chain of pendulums."""

    def energy(angle: Any, speed: Any) -> Any:
        for _ in range(steps):
            speed = speed + 0.01 * (jnp.roll(angle, 1) - 2 * angle + jnp.roll(angle, -1) - jnp.sin(angle))
            angle = angle + 0.01 * speed
        return (speed**2).sum()

    return jax.grad(energy), (_floats(4096), _floats(4096))


def concatenations(leaves: int) -> Program:
    """A tree is flattened, normalised and cut up again."""

    def normalise(tree: Any) -> Any:
        flat, unflatten = ravel_pytree(tree)
        return unflatten(flat / jnp.linalg.norm(flat))

    return normalise, ([_floats(3 + number % 5, 7) for number in range(leaves)],)
