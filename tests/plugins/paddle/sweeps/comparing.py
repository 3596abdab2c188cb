"""One forward and backward pass under a policy, beside the same pass in plain float32."""

import numpy as np
import paddle
from paddle import nn

from ampbridge import MixedPrecision, optim
from plugins.paddle.support import normal


class Fed(nn.Layer):
    """Something to compute, each of whose floating inputs comes out of a projection."""

    def __init__(self, compute, shapes, layer=None):
        super().__init__()
        self.compute, self.layer = compute, layer
        self.inputs = [normal(*shape[:-1], 6, seed=seed) for seed, shape in enumerate(shapes)]
        self.projections = nn.LayerList(nn.Linear(6, shape[-1]) for shape in shapes)

    def forward(self):
        pairs = zip(self.projections, self.inputs, strict=True)
        return probed(self.compute(*(project(paddle.to_tensor(x)) for project, x in pairs)))


def probed(outputs):
    """Return a loss that depends on every element of some outputs, and those as one array."""
    tensors = [t for t in paddle.utils.flatten(outputs) if isinstance(t, paddle.Tensor)]
    tensors = [paddle.as_real(t) if t.is_complex() else t for t in tensors]
    values = paddle.concat([t.astype("float32").flatten() for t in tensors])
    return paddle.mean(values * paddle.to_tensor(normal(len(values), seed=9))), values.detach()


def flat(gradients, model):
    """Return the gradients of all trainable parameters as one vector, with zeros for an unused one."""
    trainable = [(name, t) for name, t in model.named_parameters() if not t.stop_gradient]
    parts = [
        np.zeros(t.shape) if gradients.get(name) is None else gradients[name].numpy() for name, t in trainable
    ]
    return np.concatenate([part.ravel() for part in parts])


def in_float32(model, loss_fn):
    """Return the outputs and the gradient that plain Paddle gives."""
    paddle.seed(1)
    loss, outputs = loss_fn()
    if not loss.stop_gradient:
        loss.backward()
    gradient = flat({name: t.grad for name, t in model.named_parameters()}, model)
    model.clear_gradients(False)
    return outputs.numpy(), gradient


def under(policy, model, loss_fn):
    """Return the outputs and the gradient of a step, which leaves the weights as they are."""
    seen = {}
    amp = MixedPrecision(model, optim.SGD(0.0), policy, edit_gradients=seen.update)
    paddle.seed(1)
    report = amp.step(loss_fn)
    assert not bool(report.skipped)
    return report.extras.numpy(), flat(seen, model)


def distance(found, true):
    """Return how far `found` is from `true`, relative to the size of `true`."""
    found, true = np.asarray(found, float), np.asarray(true, float)
    assert found.shape == true.shape
    return np.linalg.norm(found - true) / max(np.linalg.norm(true), 1e-30)
