import keras
import tensorflow as tf

from ampbridge_tensorflow.private import generators


def draws():
    found = tf.random.uniform(()), tf.random.get_global_generator().uniform(()), keras.random.uniform(())
    return list(map(float, found))


def test_every_global_generator_is_put_back():
    keras.utils.set_random_seed(0)
    draws()
    restore, first = generators.save(), draws()
    assert all(a != b for a, b in zip(draws(), first, strict=True))
    restore()
    assert draws() == first
