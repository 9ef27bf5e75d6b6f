"""Programs to report on."""

import inspect

import jax
import jax.numpy as jnp

from hlo.text.cursor import quote

MARKUP = '</script><img src=x onerror="document.title=1"><!-- &amp; \\N $data'


def f32(*dims: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dims, jnp.float32)


def layers(x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    hidden = jnp.tanh(x @ first)  # <b>large</b> </script>
    return hidden @ second


HIDDEN_LINE = inspect.getsourcelines(layers)[1] + 1
LAYER_SHAPES = (f32(2048, 1024), f32(1024, 4096), f32(4096, 512))


def with_markup(file: str) -> str:
    metadata = f"metadata={{op_name={quote(MARKUP)} source_file={quote(file)} source_line=1}}"
    return f"x = f32[8] parameter(0), {metadata}\ny = f32[8] tanh(x), {metadata}"


def on_host(x: jax.Array) -> jax.Array:
    return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def stacked(x: jax.Array, weights: list[jax.Array], head: jax.Array) -> jax.Array:
    """The head is slower than one layer, and faster than all of them."""
    for number, w in enumerate(weights):
        with jax.named_scope(f"layer{number}"):
            x = jnp.tanh(x @ w)
            x = x - x.mean(0)
    return x @ head


STACKED_SHAPES = (f32(4096, 512), [f32(512, 512)] * 8, f32(512, 1536))
