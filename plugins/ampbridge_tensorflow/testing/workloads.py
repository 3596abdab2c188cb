"""The models of `ampbridge verify`, in Keras's built-in layers. docs/verify.md defines them."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

import ampbridge
from ampbridge.backend import Array, Kit, Trainer, Workload
from ampbridge_tensorflow.state.cells import VariableCell
from ampbridge_tensorflow.structure import Structure
from ampbridge_tensorflow.testing.kit import open_kit

_cross_entropy = functools.partial(keras.losses.sparse_categorical_crossentropy, from_logits=True)


def _dense(state: Mapping[str, Array], name: str, activation: str | None = None) -> layers.Dense:
    return layers.Dense(len(state[f"{name}.bias"]), activation)


class Linear(keras.Model):
    """One dense layer, whose mean output is the loss."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.linear = _dense(workload.state, "linear")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return ops.mean(self.linear(x))


class Mlp(keras.Model):
    """Three dense layers, with a mean squared error."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.first = _dense(workload.state, "first", "relu")
        self.second = _dense(workload.state, "second", "tanh")
        self.head = _dense(workload.state, "head")

    def call(self, x: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        return keras.losses.MeanSquaredError()(target, self.head(self.second(self.first(x))))


class Conv(keras.Model):
    """Two convolutions with batch normalisation, and a classifier."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        state = workload.state
        norm = {"epsilon": workload.settings["epsilon"], "momentum": workload.settings["momentum"]}
        self.conv1 = layers.Conv2D(len(state["conv1.weight"]), 3, padding="same")
        self.norm1, self.pool = layers.BatchNormalization(**norm), layers.MaxPooling2D()
        self.conv2 = layers.Conv2D(len(state["conv2.weight"]), 3, padding="same", use_bias=False)
        self.norm2, self.head = layers.BatchNormalization(**norm), _dense(state, "head")

    def call(self, images: tf.Tensor, labels: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = self.conv1(ops.transpose(images, (0, 2, 3, 1)))
        x = self.pool(ops.relu(self.norm1(x, training=training)))
        x = ops.relu(self.norm2(self.conv2(x), training=training))
        return ops.mean(_cross_entropy(labels, self.head(ops.mean(x, (1, 2)))))


class Dropping(keras.Model):
    """Convolutions and attention, with four kinds of dropout."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        state, settings = workload.state, workload.settings
        heads, width = int(settings["heads"]), len(state["conv2.weight"])
        self.conv1 = layers.Conv2D(len(state["conv1.weight"]), 3, padding="same", activation="tanh")
        self.map_dropout = layers.Dropout(settings["map_rate"])
        self.conv2 = layers.Conv2D(width, 3, strides=2)
        self.channel_dropout = layers.SpatialDropout2D(settings["channel_rate"])
        self.attention = layers.MultiHeadAttention(heads, width // heads, dropout=settings["attention_rate"])
        self.head_dropout, self.head = layers.Dropout(settings["head_rate"]), _dense(state, "head")

    def call(self, images: tf.Tensor, labels: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = self.map_dropout(self.conv1(ops.transpose(images, (0, 2, 3, 1))), training=training)
        x = self.channel_dropout(self.conv2(x), training=training)
        x = ops.reshape(x, (-1, x.shape[1] * x.shape[2], x.shape[3]))
        x = ops.mean(x + self.attention(x, x, training=training), 1)
        return ops.mean(_cross_entropy(labels, self.head(self.head_dropout(x, training=training))))


class Encoder(keras.Layer):
    """One transformer layer of `Bert`."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        state, heads, epsilon = workload.state, int(workload.settings["heads"]), workload.settings["epsilon"]
        self.attention = layers.MultiHeadAttention(heads, len(state["layers.0.query.bias"]) // heads)
        self.norm1 = layers.LayerNormalization(epsilon=epsilon)
        self.up, self.down = _dense(state, "layers.0.up", "gelu"), _dense(state, "layers.0.down")
        self.norm2 = layers.LayerNormalization(epsilon=epsilon)

    def call(self, x: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        x = self.norm1(x + self.attention(x, x, attention_mask=visible))
        return self.norm2(x + self.down(self.up(x)))


class Bert(keras.Model):
    """A small BERT, with its masked-word and next-sentence losses."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        state, epsilon = workload.state, workload.settings["epsilon"]
        self.words, self.positions, self.segments = (
            layers.Embedding(*state[f"{name}.weight"].shape) for name in ("words", "positions", "segments")
        )
        self.embedding_norm = layers.LayerNormalization(epsilon=epsilon)
        self.encoders = [Encoder(workload) for _ in range(int(workload.settings["layers"]))]
        self.transform = _dense(state, "transform", "gelu")
        self.transform_norm = layers.LayerNormalization(epsilon=epsilon)
        self.decoder_bias = self.add_weight(shape=state["decoder.bias"].shape, initializer="zeros")
        self.pooler, self.next = _dense(state, "pooler", "tanh"), _dense(state, "next")

    def call(
        self, tokens: Any, segments: Any, present: Any, labels: Any, masked: Any, follows: Any
    ) -> tf.Tensor:
        places = ops.arange(tokens.shape[1])
        x = self.embedding_norm(self.words(tokens) + self.positions(places) + self.segments(segments))
        for encoder in self.encoders:
            x = encoder(x, ops.not_equal(present, 0)[:, None, :])
        hidden = self.transform_norm(self.transform(x))
        logits = tf.nn.bias_add(tf.matmul(hidden, self.words.embeddings, transpose_b=True), self.decoder_bias)
        masked = ops.cast(masked, logits.dtype)
        sentences = ops.mean(_cross_entropy(follows, self.next(self.pooler(x[:, 0]))))
        return ops.sum(_cross_entropy(labels, logits) * masked) / ops.sum(masked) + sentences


MODELS: dict[str, Any] = {"bert": Bert, "conv": Conv, "dropout": Dropping, "linear": Linear, "mlp": Mlp}
_RENAMED = {
    r"^encoders": "layers",
    r"(?<=\d\.)attention\.|_dense": "",
    r"decoder_bias": "decoder.bias",
    r"(kernel|embeddings|gamma)$": "weight",
    r"beta$": "bias",
    r"moving_": "",
}


def _in_workload(name: str) -> str:
    for theirs, ours in _RENAMED.items():
        name = re.sub(theirs, ours, name)
    return name


class TensorFlowTrainer(Trainer):
    """Trains one workload in one mode.

    Args:
        workload: The model's name and first weights, the batches, the policy and the optimizer.
        kit: The open kit of the mode.
    """

    def __init__(self, workload: Workload, kit: Kit) -> None:
        self._shapes = {name: value.shape for name, value in workload.state.items()}
        model = MODELS[workload.name](workload)
        model(*map(tf.constant, workload.batches[0]))
        self._amp = ampbridge.MixedPrecision(model, workload.optimizer, workload.policy)
        kit.initialise()

        named = {found.name: found.variable for found in Structure([model]).variables.values()}
        self._cells = {n: VariableCell(v) for n, v in named.items() if _in_workload(n) in self._shapes}
        for name, cell in self._cells.items():
            value = workload.state[_in_workload(name)]
            cell.load(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.reshape(cell.shape))

        step = kit.step(self._amp, lambda *batch: model(*batch, training=True))

        def fields(*batch: tf.Tensor) -> dict[str, Any]:
            report = step(*batch)
            return {"loss": report.loss, "skipped": report.skipped, "scale": report.scale}

        self._step = kit.function(fields)

    def step(self, batch: tuple[Array, ...]) -> tuple[float, bool, float]:
        report = self._step(*batch)
        return float(report["loss"]), bool(report["skipped"]), float(report["scale"])

    def state(self) -> dict[str, Array]:
        masters, state = self._amp.master_weights(), {}
        for name, cell in self._cells.items():
            value, key = masters[name] if name in masters else cell.numpy(), _in_workload(name)
            state[key] = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.reshape(self._shapes[key])
        return state


@contextlib.contextmanager
def trainer(workload: Workload, mode: str) -> Iterator[Trainer]:
    """Open the trainer for one run of `ampbridge verify`."""
    with open_kit(mode) as kit:
        yield TensorFlowTrainer(workload, kit)
