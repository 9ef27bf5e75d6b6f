"""A Keras program that knows nothing of hlo-jit."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [keras.Input((4,)), keras.layers.Dense(16, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
)
model.compile(keras.optimizers.Adam(0.01), "mse")
x = np.random.default_rng(0).standard_normal((32, 4), np.float32)
print(model.fit(x, np.sin(x[:, :1]), batch_size=16, epochs=4, verbose=0).history["loss"])
