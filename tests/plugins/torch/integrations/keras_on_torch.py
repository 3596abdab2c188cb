"""Keras 3 on its torch backend, which must be chosen before Keras is imported."""

import keras
import numpy as np
import torch

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch.private import modules

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def network(policy):
    """torch draws another mask in float64, so under `exact` nothing is dropped."""
    rate = 0.25 * (policy.arithmetic == "native")
    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(8, kernel_constraint=keras.constraints.NonNeg(), name="hidden")
    layers = [
        hidden,
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(rate, seed=1),
        keras.layers.Dense(1),
    ]
    return keras.Sequential([keras.Input((4,)), *layers])


def loss_of(model, x):
    return keras.ops.mean(keras.ops.square(model(x, training=True) - 1))


def values(model):
    return [keras.ops.convert_to_numpy(variable).copy() for variable in model.variables]


def trains_as_keras_does(policy):
    theirs, sgd = network(policy), keras.optimizers.SGD(0.05)
    ours = network(policy)
    amp = MixedPrecision(ours, optim.SGD(0.05), policy)
    for _ in range(5):
        variables = theirs.trainable_variables
        sgd.apply(torch.autograd.grad(loss_of(theirs, X), [v.value for v in variables]), variables)
        assert amp.step(loss_of, ours, X).applied
    for found, expected in zip(values(ours), values(theirs), strict=True):
        np.testing.assert_allclose(found, expected, atol=3e-3)
    return amp, ours


for settings in ({}, {"level": "O2", "deny_layers": ["hidden"]}, {"level": "O2", "arithmetic": "exact"}):
    amp, model = trains_as_keras_does(Policy("float16", loss_scale=64, **settings))
    before = [w.copy() for w in model.get_weights()]
    assert amp.step(loss_of, model, X * np.nan).skipped
    np.testing.assert_equal(model.get_weights(), before)

# The release saved the running statistics as frozen weights.
state = amp.state_dict()
expected = float(amp.step(loss_of, model, X).loss), model.get_weights()
amp.load_state_dict(
    {key.replace("buffer/", "weight/") if "moving" in key else key: v for key, v in state.items()}
)
np.testing.assert_equal((float(amp.step(loss_of, model, X).loss), model.get_weights()), expected)

# Keras's private attributes.
norm = model.layers[1]
norm.trainable = False
assert modules.keras_children(model)[-4:] == model.layers
assert [v.name for v in modules.keras_weights(norm)] == ["gamma", "beta"]
assert [v.name for v in modules.keras_state(norm)] == ["moving_mean", "moving_variance"]
assert modules.keras_state(keras.layers.Dropout(0.5))[0].name == "seed_generator_state"
print("trained")
