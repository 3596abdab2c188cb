"""The masks that docs/spec.md defines, computed in NumPy, and a run that shows those that it draws."""

import contextlib
import math

import keras
import numpy as np
import tensorflow as tf

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.backend import host_words
from ampbridge_tensorflow.testing.kit import open_kit

SEED = 2**40 + 7


def mask(shape, step, site, rate=0.5, replica=0):
    words = host_words(math.prod(shape), SEED, replica, step, site)
    return (words >= math.floor(float(np.float32(rate)) * 2**32)).reshape(shape)


def policy(dtype="float16", **settings):
    return Policy(dtype, **{"seed": SEED, "loss_scale": 8, **settings})


class Gain(keras.Layer):
    """A weight of ones, beside some layers."""

    def __init__(self, shape, *parts):
        super().__init__()
        self.w, self.parts, self.built = self.add_weight(shape, "ones"), list(parts), True


@contextlib.contextmanager
def stepping(mode, shape, build, **settings):
    """Yield a run, and a step that returns `function(ones, *batch)`, where `build()` gives (function, *layers).

    The loss is the result's sum, and the ones are a weight.
    """
    with open_kit(mode) as kit:
        function, *parts = build()
        model = Gain(shape, *parts)
        amp = MixedPrecision(model, optim.SGD(settings.pop("lr", 0)), policy(**settings))
        kit.initialise()

        def loss_fn(*batch):
            result = function(model.w * 1, *batch)
            return tf.reduce_sum(result), result

        step = kit.step(amp, loss_fn)
        run = kit.function(lambda *batch: {"result": step(*batch).extras})
        yield amp, lambda *batch: run(*map(np.asarray, batch))["result"]
