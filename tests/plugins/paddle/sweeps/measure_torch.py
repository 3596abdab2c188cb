"""Measures how far `torch.autocast` is from float32 on the sweep's models, and writes torch_distances.json.

It needs both frameworks: `PYTHONPATH=tests python tests/plugins/paddle/sweeps/measure_torch.py`.

The like model is the Paddle model itself, with its weights, whose layers and functions are made to call torch.
Its float32 outputs must agree with Paddle's.
"""

import contextlib
import json
from unittest import mock

import numpy as np
import paddle
import torch
import torch.nn.functional as F
from paddle import nn

from plugins.paddle.support import normal
from plugins.paddle.sweeps.architectures import LOSS_SCALE, SIDES, TORCH_DISTANCES, built
from plugins.paddle.sweeps.comparing import distance, probed


def stand_ins(weights):
    """Return torch's version of each layer and function. `weights` has torch's tensor for each of Paddle's ids."""

    def own(layer):
        return [weights.get(id(tensor)) for tensor in (layer.weight, layer.bias)]

    def window(layer):
        return {"kernel_size": layer.ksize, "stride": layer.stride, "padding": layer.padding}

    def batch_norm(layer, x):
        y = F.batch_norm(x, None, None, *own(layer), training=True, eps=layer._epsilon)
        return getattr(F, layer._act)(y) if getattr(layer, "_act", None) else y

    layers = {
        nn.Conv2D: lambda c, x: F.conv2d(x, *own(c), c._stride, c._padding, c._dilation, c._groups),
        nn.Linear: lambda layer, x: F.linear(x, own(layer)[0].T, own(layer)[1]),
        nn.BatchNorm: batch_norm,
        nn.BatchNorm2D: batch_norm,
        nn.MaxPool2D: lambda layer, x: F.max_pool2d(x, **window(layer)),
        nn.AvgPool2D: lambda layer, x: F.avg_pool2d(
            x, **window(layer), count_include_pad=not layer.exclusive
        ),
        nn.AdaptiveAvgPool2D: lambda layer, x: F.adaptive_avg_pool2d(x, layer._output_size),
        nn.Dropout: lambda _, x: x,
        nn.ReLU: lambda _, x: F.relu(x),
        nn.ReLU6: lambda _, x: F.relu6(x),
        nn.Swish: lambda _, x: F.silu(x),
        nn.Hardswish: lambda _, x: F.hardswish(x),
        nn.Hardsigmoid: lambda _, x: F.hardsigmoid(x),
    }
    functions = {
        "add": lambda x, y: x + y,
        "concat": lambda x, axis: torch.cat(x, axis),
        "flatten": lambda x, start_axis, stop_axis=-1: x.flatten(start_axis, stop_axis),
        "reshape": lambda x, shape: x.reshape(shape),
        "split": lambda x, num_or_sections, axis: x.split(num_or_sections, axis),
        "squeeze": lambda x, axis: x.squeeze(axis),
        "transpose": lambda x, perm: x.permute(perm),
    }
    return [
        *(mock.patch.object(layer, "forward", forward) for layer, forward in layers.items()),
        mock.patch.multiple(paddle, **functions),
        mock.patch.object(nn.functional, "relu", F.relu),
    ]


def in_torch(model, images, dtype):
    """Return the outputs and the gradient, as `comparing.in_float32` does, under torch's autocast."""
    weights = {id(t): torch.tensor(t.numpy(), requires_grad=True) for t in model.parameters() if t.trainable}
    with contextlib.ExitStack() as stack:
        for patch in stand_ins(weights):
            stack.enter_context(patch)
        with torch.autocast("cpu", getattr(torch, dtype), enabled=dtype != "float32"):
            outputs = model(torch.tensor(images))
    values = torch.cat(
        [y.float().flatten() for y in (outputs if isinstance(outputs, list | tuple) else [outputs])]
    )
    loss = (values * torch.tensor(normal(len(values), seed=9))).mean()
    gradients = torch.autograd.grad(loss * LOSS_SCALE, list(weights.values()), materialize_grads=True)
    return values.detach().numpy(), np.concatenate([g.numpy().ravel() for g in gradients])


def measured(name):
    model, images = built(name)
    true = in_torch(model, images, "float32")
    assert distance(true[0], probed(model(paddle.to_tensor(images)))[1].numpy()) < 1e-3
    return {
        dtype: [
            float(f"{distance(*pair):.3g}") for pair in zip(in_torch(model, images, dtype), true, strict=True)
        ]
        for dtype in ("float16", "bfloat16")
    }


if __name__ == "__main__":
    lines = [f'  "torch": "{torch.__version__}"']
    for name in SIDES:
        lines.append(f'  "{name}": {json.dumps(measured(name))}')
        print(lines[-1], flush=True)
    TORCH_DISTANCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
