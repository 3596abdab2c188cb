"""The gradient of a value that is used at many places is a long sum, which must not run in the half type."""

import numpy as np
import pytest

from ampbridge import MixedPrecision, Policy, optim
from builders import BUILDERS

SHAPE = (2, 64, 64, 4)
USES = {
    "added": lambda b, image, row: image + row,
    "gate": lambda b, image, row: image * row,
    "maximum": lambda b, image, row: b.math.maximum(-image, row),
    "broadcast": lambda b, image, row: b.math.broadcast_to(row, SHAPE),
    "tiled": lambda b, image, row: b.math.tile(row, (1, *SHAPE[1:3], 1)),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("use", USES)
def test_the_gradient_of_a_broadcast_activation_is_summed_in_float32(ampbridge_eager_mode, use, dtype):
    """As a time embedding or a gate is, over an image."""
    b, slope = BUILDERS[ampbridge_eager_mode[0]](), np.random.default_rng(0).uniform(1, 2, SHAPE)
    b.seed(0)
    layers = {name: b.dense(np.eye(4, dtype="f"), np.zeros(4, "f")) for name in ("image", "row")}
    model = b.layer(lambda own, x: USES[use](b, own.image(x), own.row(x[:, :1, :1])), **layers)
    model = b.built(model, x := b.tensor(np.ones(SHAPE)))
    amp = MixedPrecision(model, optim.SGD(1), Policy(dtype, loss_scale=2**13))
    amp.step(lambda: b.mean(model(x) * b.tensor(slope)))
    (bias,) = [value for name, value in amp.master_weights().items() if "row" in name and value.ndim == 1]
    amp.export()
    expected = slope.sum((0, 1, 2)) / slope.size
    np.testing.assert_allclose(-bias, expected, rtol=2**-7 if dtype == "bfloat16" else 2**-10)
