"""A Flax NNX program that knows nothing of hlo-jit."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(4, 16, rngs=rngs),
    nnx.BatchNorm(16, rngs=rngs),
    nnx.gelu,
    nnx.Dropout(0.1, rngs=rngs),
    nnx.Linear(16, 1, rngs=rngs),
)
optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x, y):
    loss, gradient = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, gradient)
    return loss


x = np.random.default_rng(0).standard_normal((32, 4), np.float32)
print([float(train_step(model, optimizer, x, np.sin(x[:, :1]))) for _ in range(5)])
