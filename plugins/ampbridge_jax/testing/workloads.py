"""The equivalence suite's models, in Flax NNX's built-in layers. docs/verify.md defines them."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

import ampbridge
from ampbridge.backend import Array, Tensor, Trainer, Workload

_ZEROS = {"kernel_init": nnx.initializers.zeros}
"""Every weight is overwritten, and drawing a random one would compile a program for each shape."""


def _linear(workload: Workload, name: str) -> Any:
    return nnx.Linear(*workload.state[f"{name}.weight"].shape, rngs=nnx.Rngs(0), **_ZEROS)


def _conv(workload: Workload, name: str, **settings: Any) -> Any:
    outputs, inputs = workload.state[f"{name}.weight"].shape[:2]
    has_bias = f"{name}.bias" in workload.state
    return nnx.Conv(inputs, outputs, (3, 3), use_bias=has_bias, rngs=nnx.Rngs(0), **_ZEROS, **settings)


def _attention(workload: Workload, width: int, **settings: Any) -> Any:
    heads = int(workload.settings["heads"])
    return nnx.MultiHeadAttention(heads, width, decode=False, rngs=nnx.Rngs(0), **_ZEROS, **settings)


def _layer_norm(workload: Workload, width: int) -> Any:
    return nnx.LayerNorm(width, epsilon=workload.settings["epsilon"], rngs=nnx.Rngs(0))


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -jnp.take_along_axis(nnx.log_softmax(logits), labels[..., None], axis=-1)[..., 0]


class Linear(nnx.Module):
    def __init__(self, workload: Workload) -> None:
        self.linear = _linear(workload, "linear")

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x).mean()


class Mlp(nnx.Module):
    def __init__(self, workload: Workload) -> None:
        self.first, self.second, self.head = (_linear(workload, name) for name in ("first", "second", "head"))

    def __call__(self, x: Tensor, target: Tensor) -> Tensor:
        return jnp.mean((self.head(jnp.tanh(self.second(nnx.relu(self.first(x))))) - target) ** 2)


class Conv(nnx.Module):
    def __init__(self, workload: Workload) -> None:
        self.conv1 = _conv(workload, "conv1")
        self.norm1 = nnx.BatchNorm(self.conv1.out_features, rngs=nnx.Rngs(0), **workload.settings)
        self.conv2 = _conv(workload, "conv2")
        self.norm2 = nnx.BatchNorm(self.conv2.out_features, rngs=nnx.Rngs(0), **workload.settings)
        self.head = _linear(workload, "head")

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        x = nnx.max_pool(nnx.relu(self.norm1(self.conv1(images.transpose(0, 2, 3, 1)))), (2, 2), (2, 2))
        return _cross_entropy(self.head(nnx.relu(self.norm2(self.conv2(x))).mean((1, 2))), labels).mean()


class Dropout(nnx.Module):
    def __init__(self, workload: Workload) -> None:
        settings = workload.settings
        self.conv1, self.conv2 = (
            _conv(workload, "conv1"),
            _conv(workload, "conv2", strides=2, padding="VALID"),
        )
        self.of_map = nnx.Dropout(settings["map_rate"], rngs=nnx.Rngs(0))
        self.of_channels = nnx.Dropout(settings["channel_rate"], broadcast_dims=(1, 2), rngs=nnx.Rngs(0))
        dropping = {
            "dropout_rate": settings["attention_rate"],
            "broadcast_dropout": False,
            "deterministic": False,
        }
        self.attention = _attention(workload, self.conv2.out_features, **dropping)
        self.of_mean, self.head = (
            nnx.Dropout(settings["head_rate"], rngs=nnx.Rngs(0)),
            _linear(workload, "head"),
        )

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.of_channels(self.conv2(self.of_map(jnp.tanh(self.conv1(images.transpose(0, 2, 3, 1))))))
        x = x.reshape(len(x), -1, x.shape[-1])
        return _cross_entropy(self.head(self.of_mean((x + self.attention(x)).mean(1))), labels).mean()


class _Encoder(nnx.Module):
    def __init__(self, workload: Workload, width: int) -> None:
        self.attention, self.norm1 = _attention(workload, width), _layer_norm(workload, width)
        self.up, self.down = _linear(workload, "layers.0.up"), _linear(workload, "layers.0.down")
        self.norm2 = _layer_norm(workload, width)

    def __call__(self, x: Tensor, present: Tensor) -> Tensor:
        x = self.norm1(x + self.attention(x, mask=present[:, None, None, :] != 0))
        return self.norm2(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class _TiedDecoder(nnx.Module):
    def __init__(self, size: int) -> None:
        self.bias = nnx.Param(jnp.zeros(size))

    def __call__(self, x: Tensor, words: Any) -> Tensor:
        return words.attend(x) + self.bias


class Bert(nnx.Module):
    def __init__(self, workload: Workload) -> None:
        (vocabulary, width), zeros = workload.state["words.weight"].shape, nnx.initializers.zeros
        self.words, self.positions, self.segments = (
            nnx.Embed(*workload.state[f"{name}.weight"].shape, embedding_init=zeros, rngs=nnx.Rngs(0))
            for name in ("words", "positions", "segments")
        )
        self.embedding_norm = _layer_norm(workload, width)
        self.layers = nnx.List([_Encoder(workload, width) for _ in range(int(workload.settings["layers"]))])
        self.transform, self.transform_norm = _linear(workload, "transform"), _layer_norm(workload, width)
        self.decoder = _TiedDecoder(vocabulary)
        self.pooler, self.next = _linear(workload, "pooler"), _linear(workload, "next")

    def __call__(self, *batch: Tensor) -> Tensor:
        tokens, segments, present, labels, masked, follows = batch
        places = jnp.arange(tokens.shape[1])
        x = self.embedding_norm(self.words(tokens) + self.positions(places) + self.segments(segments))
        for layer in self.layers:
            x = layer(x, present)
        logits = self.decoder(self.transform_norm(nnx.gelu(self.transform(x), approximate=False)), self.words)
        sentences = _cross_entropy(self.next(jnp.tanh(self.pooler(x[:, 0]))), follows).mean()
        return (_cross_entropy(logits, labels) * masked).sum() / masked.sum() + sentences


MODELS = {"bert": Bert, "conv": Conv, "dropout": Dropout, "linear": Linear, "mlp": Mlp}
_RENAMED = {"kernel": "weight", "embedding": "weight", "scale": "weight", "var": "variance", "out": "output"}


def _variables(model: Any) -> Iterator[tuple[str, Any]]:
    """Each weight and statistic under the workload's name for it."""
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param | nnx.BatchStat):
            steps = [
                _RENAMED.get(step, str(step)) for step in path if step != "attention" or path[0] != "layers"
            ]
            yield ".".join(steps), node


def build(workload: Workload) -> Any:
    """The workload's model with its starting weights. Calling it on a batch gives the loss."""
    model = MODELS[workload.name](workload)
    for name, variable in _variables(model):
        value = workload.state[name]
        variable[...] = jnp.array(
            value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.reshape(variable.shape)
        )
    return model


class JaxTrainer(Trainer):
    def __init__(self, workload: Workload, mode: str) -> None:
        self._workload, self._model = workload, build(workload)
        self._amp = ampbridge.MixedPrecision(self._model, workload.optimizer, workload.policy)
        self._step = self._amp.compile(self._model, mode)

    def step(self, batch: tuple[Array, ...]) -> tuple[float, bool, float]:
        report = self._step(*map(jnp.asarray, batch))
        return float(report.loss), bool(report.skipped), float(report.scale)

    def state(self) -> dict[str, Array]:
        values = {name: np.array(variable[...], np.float32) for name, variable in _variables(self._model)}
        return {
            name: value.transpose(3, 2, 0, 1)
            if value.ndim == 4
            else value.reshape(self._workload.state[name].shape)
            for name, value in values.items()
        }
