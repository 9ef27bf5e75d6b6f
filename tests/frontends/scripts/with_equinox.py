"""An Equinox program that knows nothing of hlo-jit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np


@eqx.filter_jit(donate="all")
def train_step(model, x, y):
    x = eqx.error_if(x, jnp.isnan(x).any(), "the batch has a NaN")
    loss, gradient = eqx.filter_value_and_grad(lambda model: jnp.mean((jax.vmap(model)(x) - y) ** 2))(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradient)), loss


model = eqx.nn.MLP(4, 1, 16, 2, key=jax.random.key(0))
x = np.random.default_rng(0).standard_normal((32, 4), np.float32)
losses = []
for _ in range(5):
    model, loss = train_step(model, x, np.sin(x[:, :1]))
    losses.append(float(loss))
print(losses)
