"""The equivalence suite's models, in torch's built-in layers. docs/verify.md defines them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import ampbridge
from ampbridge.backend import Array, Trainer, Workload
from ampbridge_torch.devices import default_device, has_cpp_compiler
from ampbridge_torch.private.compiler import can_trace_autograd


def _linear(state: Mapping[str, Array], name: str) -> nn.Linear:
    return nn.Linear(*state[f"{name}.weight"].shape)


class Linear(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.linear = _linear(workload.state, "linear")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x).mean()


class Mlp(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.first, self.second, self.head = (_linear(workload.state, n) for n in ("first", "second", "head"))

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(self.head(torch.tanh(self.second(F.relu(self.first(x))))), target)


class Conv(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        middle, channels = workload.state["conv1.weight"].shape[:2]
        last = len(workload.state["conv2.weight"])
        norm = {"eps": workload.settings["epsilon"], "momentum": 1 - workload.settings["momentum"]}
        self.conv1, self.norm1 = nn.Conv2d(channels, middle, 3, padding=1), nn.BatchNorm2d(middle, **norm)
        self.conv2 = nn.Conv2d(middle, last, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(last, **norm)
        self.head = _linear(workload.state, "head")

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(F.relu(self.norm1(self.conv1(images))), 2)
        return F.cross_entropy(self.head(F.relu(self.norm2(self.conv2(x))).mean((2, 3))), labels)


class Dropout(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        middle, channels = workload.state["conv1.weight"].shape[:2]
        last, settings = len(workload.state["conv2.weight"]), workload.settings
        self.conv1, self.conv2 = (
            nn.Conv2d(channels, middle, 3, padding=1),
            nn.Conv2d(middle, last, 3, stride=2),
        )
        self.of_map, self.of_channels = (
            nn.Dropout(settings["map_rate"]),
            nn.Dropout2d(settings["channel_rate"]),
        )
        self.attention = nn.MultiheadAttention(
            last, int(settings["heads"]), settings["attention_rate"], batch_first=True
        )
        self.of_mean, self.head = nn.Dropout(settings["head_rate"]), _linear(workload.state, "head")

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = (
            self.of_channels(self.conv2(self.of_map(torch.tanh(self.conv1(images)))))
            .flatten(2)
            .transpose(1, 2)
        )
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return F.cross_entropy(self.head(self.of_mean(x.mean(1))), labels)


class Bert(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        state, eps = workload.state, workload.settings["epsilon"]
        (vocabulary, width), inner = state["words.weight"].shape, len(state["layers.0.up.bias"])
        self.words, self.positions, self.segments = (
            nn.Embedding(*state[f"{name}.weight"].shape) for name in ("words", "positions", "segments")
        )
        self.embedding_norm = nn.LayerNorm(width, eps)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, int(workload.settings["heads"]), inner, 0.0, "gelu", eps, True)
            for _ in range(int(workload.settings["layers"]))
        )
        self.transform, self.transform_norm = _linear(state, "transform"), nn.LayerNorm(width, eps)
        self.decoder = nn.Linear(width, vocabulary)
        self.decoder.weight = self.words.weight
        self.pooler, self.next = _linear(state, "pooler"), _linear(state, "next")

    def forward(self, *batch: torch.Tensor) -> torch.Tensor:
        tokens, segments, present, labels, masked, follows = batch
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.embedding_norm(self.words(tokens) + self.positions(places) + self.segments(segments))
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=present == 0)
        logits = self.decoder(self.transform_norm(F.gelu(self.transform(x))))
        each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        sentences = F.cross_entropy(self.next(torch.tanh(self.pooler(x[:, 0]))), follows)
        return (each * masked.flatten()).sum() / masked.sum() + sentences


MODELS = {"bert": Bert, "conv": Conv, "dropout": Dropout, "linear": Linear, "mlp": Mlp}
_RENAMED = {
    "self_attn.out_proj": "output",
    "attention.out_proj": "attention.output",
    "linear1": "up",
    "linear2": "down",
    "running_mean": "mean",
    "running_var": "variance",
}


def _places(model: nn.Module, name: str) -> tuple[list[str], bool]:
    """The workload's names for one of the model's tensors, and whether torch holds it transposed."""
    owner, _, leaf = name.rpartition(".")
    if leaf.startswith("in_proj_"):
        layer, part = owner.removesuffix(".self_attn"), leaf.removeprefix("in_proj_")
        return [f"{layer}.{which}.{part}" for which in ("query", "key", "value")], True
    for theirs, ours in _RENAMED.items():
        name = name.replace(theirs, ours)
    return [name], isinstance(model.get_submodule(owner), nn.Linear)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    statistics = {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    return dict(model.named_parameters()) | statistics


def build(workload: Workload) -> Any:
    """The workload's model with its starting weights. Calling it on a batch gives the loss."""
    with torch.random.fork_rng(devices=[]):
        model = MODELS[workload.name](workload)
    for name, tensor in _tensors(model).items():
        names, transposed = _places(model, name)
        parts = [workload.state[n].T if transposed else workload.state[n] for n in names]
        tensor.detach().copy_(torch.from_numpy(np.concatenate(parts)))
    return model


class TorchTrainer(Trainer):
    def __init__(self, workload: Workload, mode: str, thorough: bool) -> None:
        self._device, self._workload = default_device(), workload
        self._model = build(workload).to(self._device)
        self._amp = ampbridge.MixedPrecision(self._model, workload.optimizer, workload.policy)
        options: dict[str, Any] = {}
        if mode == "compile":
            compiler = "inductor" if thorough and has_cpp_compiler() else "aot_eager"
            options = {"backend": compiler, "fullgraph": can_trace_autograd()}
            self.note = compiler if options["fullgraph"] else f"{compiler}, the loss function only"
        self._step = self._amp.compile(self._model, mode, **options)

    def step(self, batch: tuple[Array, ...]) -> tuple[float, bool, float]:
        report = self._step(*(torch.tensor(array, device=self._device) for array in batch))
        return float(report.loss), bool(report.skipped), float(report.scale)

    def state(self) -> dict[str, Array]:
        masters, state = self._amp.master_weights(), dict[str, Array]()
        for name, tensor in _tensors(self._model).items():
            names, transposed = _places(self._model, name)
            parts = np.split(masters[name] if name in masters else tensor.cpu().numpy().copy(), len(names))
            state |= {n: part.T if transposed else part for n, part in zip(names, parts, strict=True)}
        if self._workload.name == "conv" and self._workload.policy.arithmetic == "native":
            self._make_variances_biased(state)
        return state

    def _make_variances_biased(self, state: dict[str, Array]) -> None:
        """Outside `exact` torch keeps the unbiased variance, and the workload is defined by the biased one."""
        workload = self._workload
        pixels = workload.batches[0][0][:, 0].size
        for norm, count in (("norm1", pixels), ("norm2", pixels // 4)):
            name, updates = f"{norm}.variance", int(self._model.get_submodule(norm).num_batches_tracked)
            left = workload.state[name] * workload.settings["momentum"] ** updates
            state[name] = left + (state[name] - left) * ((count - 1) / count)
