"""One built-in layer, activation or loss of torch beside its counterpart, and how the two are run."""

import dataclasses
import warnings
from collections.abc import Callable

import keras
import numpy as np
import paddle
import tensorflow as tf
import torch

from ampbridge import MixedPrecision, Policy, copy_weights, optim


@dataclasses.dataclass(frozen=True)
class Case:
    """`original` and `port` each build a layer or return a function, which is called with the inputs.

    An input is a shape, which stands for normal float32 values, or an array. Of a tuple, the first output counts.
    """

    torch_name: str
    """The row of docs/layers.md, such as `Conv2d`."""
    port_name: str
    """What that row calls the counterpart."""
    original: Callable
    port: Callable
    inputs: tuple = ((4, 24),)
    variant: str = ""
    """What tells apart the cases of one row."""
    channels_last: bool = False
    """Whether the port takes and gives the channels last, in every float tensor of three or more axes."""
    note: str = ""
    """For the docs: how the definitions differ, and which arguments make them agree."""
    differs: bool = False
    """Whether the two are different functions as they are built here. The sweep then checks that they are."""
    mapping: dict | None = None
    long: bool = False
    available: bool = True
    """False where the installed release lacks the layer or an argument."""

    @property
    def id(self):
        return "-".join(filter(None, (self.torch_name, self.variant)))

    def arrays(self):
        rng = np.random.default_rng(0)
        return [rng.normal(0, 2, x).astype(np.float32) if isinstance(x, tuple) else x for x in self.inputs]


def first(result):
    return first(result[0]) if isinstance(result, tuple | list) else result


def scaled(gain, inputs, is_float):
    """Give the first input a weight, so that its gradient is compared too."""
    x, *rest = inputs
    return [x * gain if is_float else x, *rest]


class InTorch(torch.nn.Module):
    tensor, total = staticmethod(torch.tensor), staticmethod(torch.sum)
    leaf = staticmethod(lambda x: x.double().requires_grad_())

    def __init__(self, layer, x):
        super().__init__()
        self.layer, self.gain = layer, torch.nn.Parameter(torch.ones(1))

    def forward(self, *inputs):
        return first(self.layer(*scaled(self.gain, inputs, inputs[0].is_floating_point())))


class InPaddle(paddle.nn.Layer):
    tensor, total = staticmethod(paddle.to_tensor), staticmethod(paddle.sum)
    leaf = staticmethod(lambda x: paddle.to_tensor(x.numpy().astype(float), stop_gradient=False))

    def __init__(self, layer, x):
        super().__init__()
        self.layer, self.gain = layer, self.create_parameter([1])
        self.is_float = x.dtype.kind == "f"

    def forward(self, *inputs):
        return first(self.layer(*scaled(self.gain, inputs, self.is_float)))


class InKeras(keras.Layer):
    tensor, total = staticmethod(tf.constant), staticmethod(tf.reduce_sum)

    def __init__(self, layer, x):
        super().__init__()
        self.layer, self.gain = layer, self.add_weight((1,), name="gain")

    def build(self, *_):
        """The first call builds the layer."""

    def call(self, x, *rest):
        inputs = x, *rest
        keywords = {"training": True} if isinstance(self.layer, keras.Layer) else {}
        return first(self.layer(*scaled(self.gain, inputs, inputs[0].dtype.is_floating), **keywords))


class Side:
    """A case's layer in one framework. Arrays come and go in torch's layout."""

    def __init__(self, wrapper, build, arrays, channels_last=False):
        self.model, self._moves = wrapper(build(), arrays[0]), channels_last
        self.inputs = [self.tensor(x) for x in arrays]
        if not getattr(wrapper, "is_built", False):
            self.model(*self.inputs)

    def tensor(self, x):
        moves = self._moves and x.ndim > 2 and x.dtype.kind == "f"
        return self.model.tensor(np.ascontiguousarray(np.moveaxis(x, 1, -1)) if moves else x)

    def forward(self):
        """The output in float64."""
        amp = MixedPrecision(self.model, optim.SGD(0.1), Policy("float32", arithmetic="exact", **self.seed))
        with amp.autocast():
            y = self.model(*self.inputs)
        amp.export()
        y = np.asarray(y.detach() if hasattr(y, "detach") else y)
        assert y.dtype == np.float64
        return np.moveaxis(y, -1, 1) if self._moves and y.ndim > 2 else y

    def gradient(self, shape):
        """That of the first input, in float64. Training rounds it, which hides most of an error."""
        amp = MixedPrecision(self.model, optim.SGD(0.0), Policy("float32", arithmetic="exact", **self.seed))
        factors, (x, *rest) = self.tensor(np.random.default_rng(1).normal(size=shape)), self.inputs
        x = self.model.leaf(x)
        with amp.autocast():
            total = self.model.total(self.model(x, *rest) * factors)
        amp.backward(total)
        found = x.grad.numpy()
        amp.update()
        amp.export()
        return np.moveaxis(found, -1, 1) if self._moves and found.ndim > 2 else found

    seed = {"seed": 7} if "seed" in Policy.__dataclass_fields__ else {}  # The release has none.

    def train(self, shape, dtype, level, mode=None):
        """The losses and gradient norms of three steps."""
        policy = Policy(dtype, level=level, arithmetic="exact", loss_scale=8, clip_norm=1.0, **self.seed)
        amp = MixedPrecision(self.model, optim.SGD(0.1), policy)
        factors = self.tensor(np.random.default_rng(1).normal(size=shape).astype(np.float32))
        model, total = self.model, self.model.total

        def loss(factors, *inputs):
            return total(model(*inputs) * factors)

        step = amp.compile(loss, mode) if mode else lambda *batch: amp.step(loss, *batch)
        reports = [step(factors, *self.inputs) for _ in range(3)]
        assert all(report.applied for report in reports)
        found = [(float(report.loss), float(report.grad_norm)) for report in reports]
        amp.export()
        return found


def original_of(case):
    original, rng = Side(InTorch, case.original, case.arrays()), np.random.default_rng(2)
    with torch.no_grad():
        for tensor in list(original.model.parameters())[1:]:
            spread = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.5
            tensor.copy_(torch.tensor(rng.normal(0, spread, tuple(tensor.shape))))
    return original


def sides(case, wrapper):
    """The original and the port, with the same weights."""
    original, port = original_of(case), Side(wrapper, case.port, case.arrays(), case.channels_last)
    with warnings.catch_warnings(action="ignore"):
        copy_weights(original.model, port.model, case.mapping)
    return original, port
