"""`hlo.from_tensorflow`. These tests need TensorFlow, which `.ci/frameworks` installs."""

import numpy as np
import pytest

import hlo
from hlo.errors import UnsupportedError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def test_a_keras_training_step(tf):
    layers = tf.keras.layers

    def trainer():
        tf.keras.utils.set_random_seed(0)
        stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten(), layers.Dense(3)]
        model, optimiser = tf.keras.Sequential([layers.Input((8, 8, 2)), *stack]), tf.keras.optimizers.SGD(0.01, 0.9)

        @tf.function
        def step(images, labels):
            with tf.GradientTape() as tape:
                logits = model(images, training=True)
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            optimiser.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            return loss

        return step, lambda: [variable.numpy() for variable in (*model.variables, *optimiser.variables)]

    (step, ours), (plain, theirs) = trainer(), trainer()
    compiled = hlo.from_tensorflow(step, backend="cpu")
    batch = tf.random.normal((6, 8, 8, 2)), tf.constant([0, 1, 2, 2, 1, 0])
    losses = np.array([(compiled(*batch), plain(*batch)) for _ in range(4)])
    np.testing.assert_allclose(*losses.T, rtol=1e-4)
    assert losses[-1, 0] < losses[0, 0]
    for got, want in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_structures_captures_and_new_signatures(tf):
    total, read, table = tf.Variable(0.0), tf.Variable(2.0), tf.constant(np.arange(200.0, dtype=np.float32))

    def fn(pair, unused, counter, power=2):
        total.assign_add(tf.reduce_sum(pair["y"]))
        counter.assign_add(1)
        return {"z": pair["x"] ** power * read - pair["y"], "fixed": tf.constant(7), "none": None}, table * total

    compiled, counter = hlo.from_tensorflow(fn, backend="cpu"), tf.Variable(0)
    for size, power, sum_so_far in ((2, 2, 2), (3, 2, 5), (3, 3, 8)):
        pair = {"y": tf.ones(size), "x": np.full(size, 3, np.float32)}
        result, scaled = compiled(pair, tf.zeros(5), counter, power=power)
        assert isinstance(scaled, tf.Tensor) and scaled[3] == 3 * sum_so_far == 3 * total
        assert result["z"].numpy().tolist() == [3**power * 2 - 1] * size
        assert result["fixed"] == 7 and result["none"] is None
    assert counter == 3


def test_a_size_in_a_tensor_is_refused(tf):
    with pytest.raises(UnsupportedError, match="as a Python number"):
        hlo.from_tensorflow(lambda x, n: tf.reshape(x, [n, -1]), backend="cpu")(tf.ones(6), tf.constant(2))
