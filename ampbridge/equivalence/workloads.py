"""The suite's workloads: starting weights, batches and settings. docs/verify.md defines the models."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ampbridge.backend import Array, Workload
from ampbridge.equivalence import text
from ampbridge.spec.formats import FORMATS
from ampbridge.spec.fp8 import RECIPES
from ampbridge.spec.optim import SGD, AdamW
from ampbridge.spec.policy import Policy
from ampbridge.spec.scale import DynamicScale

VARIANTS = ("kahan", "stochastic", *RECIPES)
DEFAULT_STEPS = {"bert": 100, "conv": 40, "dropout": 20, "linear": 4, "mlp": 40}


@dataclass(frozen=True)
class Case:
    """The settings that runs must share in order to be compared with each other.

    Args:
        workload: `bert`, `conv`, `dropout`, `linear` or `mlp`.
        dtype: The policy's type.
        level: The policy's level, `O1` or `O2`.
        arithmetic: `exact` or `native`.
        steps: How many steps to train.
        variant: Empty, or a rounding without masters (`kahan`, `stochastic`), or a recipe for FP8 (`tensorwise`,
            `rowwise`, `mx`). Under `stochastic`, AdamW has bfloat16 moments too.
    """

    workload: str
    dtype: str
    level: str
    arithmetic: str
    steps: int
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.workload} {self.dtype} {self.level} {self.arithmetic} {self.variant}".rstrip()

    def policy(self, **settings: Any) -> Policy:
        """Return this case's policy, with any further settings."""
        if self.variant in RECIPES:
            settings["fp8"] = self.variant
        elif self.variant:
            settings |= {"rounding": self.variant, "master_weights": False}
        return Policy(self.dtype, level=self.level, arithmetic=self.arithmetic, **settings)

    def adamw(self, lr: float, **settings: Any) -> AdamW:
        """Return this case's AdamW, with the learning rate `lr` and any further `settings`."""
        return AdamW(lr, moments="bfloat16" if self.variant == "stochastic" else "float32", **settings)

    def loss_scale(self) -> DynamicScale | str:
        """Return a loss scale rule that overflows, backs off and grows within a short run."""
        if not FORMATS[self.dtype].has_narrow_range:
            return "auto"
        if self.steps < 8:  # too few to spend any on skips
            return DynamicScale(2.0**8, growth_interval=2)
        if self.arithmetic == "exact":
            start = 2.0 ** min(20, 12 + self.steps // 2)
            return DynamicScale(start, growth_interval=min(10, self.steps // 8 + 1))
        # Near the limit, rounding decides whether a step overflows, and `native` runs would part there for
        # good. So they start far above it, drop far below it, and grow three times at most.
        return DynamicScale(2.0**32, backoff_factor=2.0**-24, growth_interval=self.steps // 4 + 1)


class _State(dict[str, Array]):
    """Starting weights. Biases and norms are random too, so that a misplaced one shows."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self._rng = rng

    def normal(self, name: str, shape: tuple[int, ...], spread: float, mean: float = 0.0) -> None:
        self[name] = self._rng.normal(mean, spread, shape).astype(np.float32)

    def linear(self, name: str, inputs: int, outputs: int) -> None:
        self.normal(f"{name}.weight", (inputs, outputs), inputs**-0.5)
        self.normal(f"{name}.bias", (outputs,), 0.02)

    def norm(self, name: str, width: int, statistics: bool = False) -> None:
        self.normal(f"{name}.weight", (width,), 0.02, mean=1.0)
        self.normal(f"{name}.bias", (width,), 0.02)
        if statistics:
            self[f"{name}.mean"] = np.zeros(width, np.float32)
            self[f"{name}.variance"] = np.ones(width, np.float32)


def _bert(case: Case, rng: np.random.Generator, source: str | None) -> Workload:
    width, inner, layers = 32, 64, 2
    state = _State(rng)
    for name, rows in (("words", text.VOCABULARY), ("positions", text.LENGTH), ("segments", 2)):
        state.normal(f"{name}.weight", (rows, width), 0.05)
    state.norm("embedding_norm", width)
    for layer in range(layers):
        for name in ("query", "key", "value", "output"):
            state.linear(f"layers.{layer}.{name}", width, width)
        state.norm(f"layers.{layer}.norm1", width)
        state.linear(f"layers.{layer}.up", width, inner)
        state.linear(f"layers.{layer}.down", inner, width)
        state.norm(f"layers.{layer}.norm2", width)
    state.linear("transform", width, width)
    state.norm("transform_norm", width)
    state.normal("decoder.bias", (text.VOCABULARY,), 0.02)
    state.linear("pooler", width, width)
    state.linear("next", width, 2)
    sentences = text.tokenize(source)
    batches = [text.batch(sentences, 8, rng) for _ in range(case.steps)]
    policy = case.policy(loss_scale=case.loss_scale(), clip_norm=1.0)
    adamw = case.adamw(3e-3, eps=1e-6, spare_norms_and_biases=True)
    return Workload("bert", {"layers": layers, "heads": 2, "epsilon": 1e-5}, state, batches, policy, adamw)


def _conv(case: Case, rng: np.random.Generator, source: str | None) -> Workload:
    state = _State(rng)
    state.normal("conv1.weight", (8, 3, 3, 3), 0.2)
    state.normal("conv1.bias", (8,), 0.02)
    state.norm("norm1", 8, statistics=True)
    state.normal("conv2.weight", (16, 8, 3, 3), 0.1)
    state.norm("norm2", 16, statistics=True)
    state.linear("head", 16, 4)
    patterns, labels = rng.normal(size=(4, 3, 8, 8)), rng.integers(0, 4, (case.steps, 16), np.int64)
    batches = [((patterns[y] + rng.normal(size=(16, 3, 8, 8))).astype(np.float32), y) for y in labels]
    policy = case.policy(loss_scale=case.loss_scale())
    sgd = SGD(0.02, 0.9, weight_decay=1e-3)
    return Workload("conv", {"epsilon": 1e-5, "momentum": 0.9}, state, batches, policy, sgd)


def _dropout(case: Case, rng: np.random.Generator, source: str | None) -> Workload:
    """The first feature map is 8 by 8 by 8, so that its shape does not tell where its channels are."""
    state = _State(rng)
    for name, shape in (("conv1", (8, 3, 3, 3)), ("conv2", (16, 8, 3, 3))):
        state.normal(f"{name}.weight", shape, 0.15)
        state.normal(f"{name}.bias", shape[:1], 0.02)
    for name in ("query", "key", "value", "output"):
        state.linear(f"attention.{name}", 16, 16)
    state.linear("head", 16, 4)
    patterns, labels = rng.normal(size=(4, 3, 8, 8)), rng.integers(0, 4, (case.steps, 6), np.int64)
    batches = [((patterns[y] + rng.normal(size=(6, 3, 8, 8))).astype(np.float32), y) for y in labels]
    policy = case.policy(loss_scale=case.loss_scale(), accumulate=min(2, case.steps), seed=7)
    settings = {"heads": 2, "map_rate": 0.1, "channel_rate": 0.25, "attention_rate": 0.2, "head_rate": 0.5}
    return Workload("dropout", settings, state, batches, policy, SGD(0.02, 0.9))


def _mlp(case: Case, rng: np.random.Generator, source: str | None) -> Workload:
    state = _State(rng)
    state.linear("first", 12, 24)
    state.linear("second", 24, 16)
    state.linear("head", 16, 4)
    truth, inputs = rng.normal(0, 0.4, (12, 4)), rng.normal(size=(case.steps, 16, 12)).astype(np.float32)
    batches = [(x, np.sin(x @ truth).astype(np.float32)) for x in inputs]
    policy = case.policy(loss_scale=case.loss_scale(), accumulate=min(2, case.steps), clip_norm=0.7)
    return Workload("mlp", {}, state, batches, policy, SGD(0.05, 0.9, nesterov=True))


def _linear(case: Case, rng: np.random.Generator, source: str | None) -> Workload:
    """Build the case of Paddle's own master-weight test."""
    state = {"linear.weight": np.full((100, 100), 0.5, np.float32), "linear.bias": np.ones(100, np.float32)}
    x = np.random.RandomState(1).random((100, 100)).astype(np.float16).astype(np.float32)
    return Workload("linear", {}, state, [(x,)] * case.steps, case.policy(), case.adamw(0.01))


def make_workload(case: Case, source: str | None = None) -> Workload:
    """Build all that a run starts from. Every call gives the same data, and a new optimizer.

    Args:
        case: The workload's name and settings.
        source: The text for `bert` to train on, in place of the bundled one.

    Returns:
        The initial weights, the batches, the policy and the optimizer.

    Example:
        >>> workload = make_workload(Case("mlp", "float16", "O2", "exact", steps=4))
        >>> len(workload.batches), workload.state["first.weight"].shape
        (4, (12, 24))
    """
    make = {"bert": _bert, "conv": _conv, "dropout": _dropout, "linear": _linear, "mlp": _mlp}[case.workload]
    return make(case, np.random.default_rng(0), source)
