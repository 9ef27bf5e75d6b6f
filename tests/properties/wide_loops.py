"""Random loops over rows of wide state, for the kernels that hold tiles."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Each takes the state, a square matrix, the trip's input and its number. All are continuous, so errors stay small.
STEPS = {
    "product": lambda h, w, x, i: h @ w,
    "transposed product": lambda h, w, x, i: (w @ h.T).T,
    "narrow product": lambda h, w, x, i: jnp.tanh(h @ w[:, :3]) @ w[:3],
    "sliced product": lambda h, w, x, i: h[:, 1:] @ w[:-1],
    "wide product": lambda h, w, x, i: jnp.tanh(h @ jnp.tile(w, (1, 30))) @ jnp.tile(w, (30, 1)) / 30,
    "outer product": lambda h, w, x, i: (h[:, :, None] * x[:, None, :] + w).mean(1),
    "max-plus product": lambda h, w, x, i: (h[:, None, :] + w).max(2),
    "input": lambda h, w, x, i: h + x,
    "softmax": lambda h, w, x, i: 3 * jax.nn.softmax(h) + h,
    "norm": lambda h, w, x, i: jax.nn.standardize(h),
    "logarithm": lambda h, w, x, i: jnp.log(h * h + x * x) / 4,
    "reverse": lambda h, w, x, i: h[:, ::-1],
    "roll": lambda h, w, x, i: jnp.roll(h, 3, 1),
    "roll by the trip": lambda h, w, x, i: jnp.roll(h, i, 1),
    "pad": lambda h, w, x, i: jnp.pad(h[:, 2:], ((0, 0), (1, 1)), constant_values=0.5),
    "stride": lambda h, w, x, i: jnp.concatenate([h[:, 1::2], h[:, ::2]], 1),
    "column": lambda h, w, x, i: h * h[:, i, None] + h[:, -1:],
    "set a column": lambda h, w, x, i: h.at[:, i].set(x[:, 0]),
    "lookup": lambda h, w, x, i: h + w[x.argmax(1)],
    "own element": lambda h, w, x, i: h - jnp.take_along_axis(h, x.argmin(1)[:, None], 1),
    "permutation": lambda h, w, x, i: h[:, w.argmax(0)],
    "mask": lambda h, w, x, i: jnp.where((jnp.arange(h.shape[1]) > i) & (x > 0).any(1, keepdims=True), h, x),
    "count": lambda h, w, x, i: h + (x > 0).sum(1, keepdims=True) / 9,
    "branch": lambda h, w, x, i: lax.cond(i % 2 == 0, lambda: h @ w, lambda: h - x),
    "inner loop": lambda h, w, x, i: lax.fori_loop(0, 3, lambda _, h: jnp.sin(h @ w + x), h),
    "inner loop by the trip": lambda h, w, x, i: lax.fori_loop(0, i % 3, lambda _, h: jnp.sin(h @ w), h),
    "other rows": lambda h, w, x, i: h - h.mean(0),
}


def wide_loop(seed: int):
    """The names of its steps, the function and its arguments. The sizes are often equal, which hides the batch."""
    random = np.random.default_rng(seed)
    items, width, trips = (int(random.choice(sizes)) for sizes in ((1, 5, 12, 18), (10, 12, 18), (3, 10)))
    names = list(random.choice(list(STEPS), 3))

    def fn(h, w, xs):
        def step(state, inputs):
            h, total = state
            for name in names:
                h = STEPS[name](h, w, *inputs)
            h = jnp.tanh(h @ w)
            return (h, total + h.sum(0)), (h, h.max(1))

        return lax.scan(step, (h, w[0]), (xs, jnp.arange(trips)), reverse=bool(seed % 2))

    h, w, xs = (random.standard_normal(s, np.float32) for s in ((items, width), (width, width), (trips, items, width)))
    return names, fn, (h, w / width, xs)
