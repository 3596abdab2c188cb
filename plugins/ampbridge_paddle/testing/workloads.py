"""The models that `ampbridge verify` trains, made of Paddle's built-in layers. docs/verify.md defines them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn

import ampbridge
from ampbridge.backend import Array, Tensor, Trainer, Workload
from ampbridge_paddle.private import operators
from ampbridge_paddle.state import TensorCell
from ampbridge_paddle.testing import legacy_ops, programs


def _linear(state: Mapping[str, Array], name: str) -> nn.Linear:
    return nn.Linear(*state[f"{name}.weight"].shape)


class Linear(nn.Layer):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.linear = _linear(workload.state, "linear")

    def forward(self, x: Tensor) -> Tensor:
        return paddle.mean(self.linear(x))


class Mlp(nn.Layer):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.first, self.second, self.head = (_linear(workload.state, n) for n in ("first", "second", "head"))
        self.tanh = legacy_ops.tanh if operators.in_legacy_ir() else paddle.tanh

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(self.head(self.tanh(self.second(F.relu(self.first(x))))), target)


class Conv(nn.Layer):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        middle, channels = workload.state["conv1.weight"].shape[:2]
        last = len(workload.state["conv2.weight"])
        norm = {name: workload.settings[name] for name in ("epsilon", "momentum")}
        self.conv1, self.norm1 = nn.Conv2D(channels, middle, 3, padding=1), nn.BatchNorm2D(middle, **norm)
        self.conv2 = nn.Conv2D(middle, last, 3, padding=1, bias_attr=False)
        self.norm2, self.head = nn.BatchNorm2D(last, **norm), _linear(workload.state, "head")

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.norm1(self.conv1(images))), 2)
        return F.cross_entropy(self.head(paddle.mean(F.relu(self.norm2(self.conv2(x))), [2, 3])), labels)


class WithDropout(nn.Layer):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        state, settings = workload.state, workload.settings
        middle, channels = state["conv1.weight"].shape[:2]
        width = len(state["conv2.weight"])
        self.conv1, self.conv2 = nn.Conv2D(channels, middle, 3, padding=1), nn.Conv2D(middle, width, 3, 2)
        self.attention = nn.MultiHeadAttention(width, int(settings["heads"]), settings["attention_rate"])
        self.head = _linear(state, "head")
        self.drop_map, self.drop_head = nn.Dropout(settings["map_rate"]), nn.Dropout(settings["head_rate"])
        self.drop_channels = nn.Dropout2D(settings["channel_rate"])

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        legacy = operators.in_legacy_ir()
        x = self.drop_map((legacy_ops.tanh if legacy else paddle.tanh)(self.conv1(images)))
        x = paddle.transpose(paddle.flatten(self.drop_channels(self.conv2(x)), 2), [0, 2, 1])
        x = x + (legacy_ops.self_attention(self.attention, x) if legacy else self.attention(x))
        return F.cross_entropy(self.head(self.drop_head(paddle.mean(x, 1))), labels)


class Decoder(nn.Layer):
    """Scores words with the embedding's own table."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.bias = self.create_parameter([vocabulary], is_bias=True)

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        return F.linear(x, paddle.transpose(table, [1, 0]), self.bias)


class Bert(nn.Layer):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        state, eps, legacy = workload.state, workload.settings["epsilon"], operators.in_legacy_ir()
        (vocabulary, width), inner = state["words.weight"].shape, len(state["layers.0.up.bias"])
        self.words, self.positions, self.segments = (
            nn.Embedding(*state[f"{name}.weight"].shape) for name in ("words", "positions", "segments")
        )
        self.embedding_norm = nn.LayerNorm(width, eps)
        layer = legacy_ops.EncoderLayer if legacy else nn.TransformerEncoderLayer
        heads, depth = (int(workload.settings[name]) for name in ("heads", "layers"))
        self.layers = nn.LayerList(
            layer(width, heads, inner, 0.0, "gelu", layer_norm_eps=eps) for _ in range(depth)
        )
        self.transform, self.transform_norm = _linear(state, "transform"), nn.LayerNorm(width, eps)
        self.decoder = Decoder(vocabulary)
        self.pooler, self.next = _linear(state, "pooler"), _linear(state, "next")
        self.gelu = legacy_ops.gelu if legacy else F.gelu
        self.tanh = legacy_ops.tanh if legacy else paddle.tanh
        self.sum = legacy_ops.reduce_sum if legacy else paddle.sum

    def forward(self, *batch: Tensor) -> Tensor:
        tokens, segments, present, labels, masked, follows = batch
        places = paddle.arange(tokens.shape[1])
        x = self.embedding_norm(self.words(tokens) + self.positions(places) + self.segments(segments))
        mask = paddle.unsqueeze((present - 1) * 1e9, [1, 2])
        for layer in self.layers:
            x = layer(x, mask)
        logits = self.decoder(self.transform_norm(self.gelu(self.transform(x))), self.words.weight)
        each = F.cross_entropy(logits, labels, reduction="none")
        sentences = F.cross_entropy(self.next(self.tanh(self.pooler(x[:, 0]))), follows)
        return self.sum(each * masked) / self.sum(masked) + sentences


MODELS: dict[str, Any] = {"bert": Bert, "conv": Conv, "dropout": WithDropout, "linear": Linear, "mlp": Mlp}
_RENAMED = {
    "self_attn.": "",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "output",
    "linear1": "up",
    "linear2": "down",
    "._": ".",
}


def _workload_name(name: str) -> str:
    for theirs, ours in _RENAMED.items():
        name = name.replace(theirs, ours)
    return name


class PaddleTrainer(Trainer):
    def __init__(self, workload: Workload, mode: str) -> None:
        model = MODELS[workload.name](workload)
        self._amp = ampbridge.MixedPrecision(model, workload.optimizer, workload.policy)
        if mode in programs.PROGRAM_MODES:
            paddle.static.Executor().run(paddle.static.default_startup_program())
        self._cells = {name: TensorCell(parameter) for name, parameter in model.named_parameters()}
        for name, cell in self._cells.items():
            cell.load(workload.state[_workload_name(name)])
        step = self._amp.compile(model, mode)

        def build(*batch: Tensor) -> dict[str, Any]:
            report = step(*batch)
            return {"loss": report.loss, "skipped": report.skipped, "scale": report.scale}

        self._run = programs.function(build)

    def step(self, batch: tuple[Array, ...]) -> tuple[float, bool, float]:
        values = self._run(*batch)
        return float(values["loss"]), bool(values["skipped"]), float(values["scale"])

    def state(self) -> dict[str, Array]:
        masters = self._amp.master_weights()
        return {_workload_name(n): masters[n] if n in masters else c.numpy() for n, c in self._cells.items()}


@contextlib.contextmanager
def trainer(workload: Workload, mode: str) -> Iterator[Trainer]:
    generators = paddle.get_rng_state()  # The layers draw starting weights, which are then replaced.
    try:
        with programs.entered(mode):
            yield PaddleTrainer(workload, mode)
    finally:
        paddle.set_rng_state(generators)
