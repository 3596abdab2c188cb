"""Records correct and faulty `native` ports, and counts what `ampbridge compare` says. Not run by pytest.

    python tests/porting/frameworks/port_corpus.py FOLDER SEED...

docs/compare.md has the results. Recordings already in FOLDER are kept, so a second call only compares.
"""

import collections
import dataclasses
import functools
import itertools
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import paddle
import tensorflow as tf
import torch

import ampbridge
from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge.comparison.compare import compare_files
from ampbridge.comparison.logs.compare import compare_logs
from ampbridge.comparison.report.verdict import verdict_lines
from ampbridge.comparison.result import Curve

STEPS = {"mlp": 1000, "conv": 300, "transformer": 300}
DTYPES = ("float16", "bfloat16", "float32")
MISTAKES = ("transposed", "epsilon", "gelu", "adam", "decay", "sum", "clipping", "interval", "shift")
BATCH, CLASSES, WIDTH, FAULTY_STEPS, SHIFT_AT = 32, 8, 32, 60, 40


@dataclasses.dataclass(frozen=True)
class Case:
    """Odd seeds use O2, clipping, and a scale that grows until it overflows. Even ones use the defaults."""

    seed: int
    model: str
    optimizer: str
    dtype: str

    def path(self, folder, run):
        return folder / f"{self.seed}-{self.model}-{self.optimizer}-{self.dtype}-{run}.jsonl"

    def frameworks(self):
        """Paddle is the slowest, so each seed runs it in one type for each model and optimizer."""
        turn = self.seed + list(STEPS).index(self.model) + (self.optimizer == "sgd")
        return ["torch", "keras", *(["paddle"] if self.dtype == DTYPES[turn % 3] else [])]

    def policy(self, interval=50):
        if self.seed % 2 == 0:
            return Policy(self.dtype)
        scale = DynamicScale(growth_interval=interval) if self.dtype == "float16" else None
        return Policy(self.dtype, level="O2", clip_norm=1.0, loss_scale=scale)

    def batches(self):
        """A teacher's labels. Half of the seeds go round 20 batches, which the model learns by heart."""
        rng, count = np.random.default_rng(self.seed), STEPS[self.model]
        if self.model == "transformer":
            x = rng.integers(0, CLASSES, (count, BATCH, 6))
            y = (x[..., 0] + (x == 0).sum(-1)) % CLASSES
        else:
            shape = (20,) if self.model == "mlp" else (3, 6, 6)
            x = rng.normal(size=(count, BATCH, *shape)).astype("float32")
            seen = x if self.model == "mlp" else np.abs(x).mean(-1) - 0.8
            y = (seen.reshape(count, BATCH, -1) @ rng.normal(size=(seen[0, 0].size, CLASSES))).argmax(-1)
        return [(x[i], y[i]) for i in (np.arange(count) % (20 if self.seed % 4 in (1, 2) else count))]


def eager_model(framework, kind, epsilon=1e-5, approximate=False):
    """torch and Paddle spell these models almost alike."""
    is_torch = framework == "torch"
    nn = torch.nn if is_torch else paddle.nn
    if kind == "mlp":
        return nn.Sequential(
            nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)
        )
    if kind == "conv":
        conv, norm = (nn.Conv2d, nn.BatchNorm2d) if is_torch else (nn.Conv2D, nn.BatchNorm2D)
        pool = nn.AdaptiveAvgPool2d if is_torch else nn.AdaptiveAvgPool2D
        blocks = conv(3, 8, 3), norm(8), nn.ReLU(), conv(8, 16, 3), norm(16), nn.ReLU()
        return nn.Sequential(*blocks, pool(1), nn.Flatten(), nn.Linear(16, CLASSES))

    class Transformer(nn.Module if is_torch else nn.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.norm = nn.Embedding(CLASSES, WIDTH), nn.LayerNorm(WIDTH, epsilon)
            self.attention = (
                nn.MultiheadAttention(WIDTH, 2, batch_first=True)
                if is_torch
                else nn.MultiHeadAttention(WIDTH, 2)
            )
            self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
            self.gelu = nn.GELU() if is_torch else nn.GELU(approximate)
            self.last, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

        def forward(self, ids):
            x = self.norm(self.words(ids))
            attended = self.attention(x, x, x)
            x = x + (attended[0] if is_torch else attended)
            return self.head(self.last(x + self.down(self.gelu(self.up(x))))[:, 0])

    return Transformer()


def keras_model(kind, epsilon=1e-5, approximate=False):
    layers = keras.layers
    if kind == "mlp":
        stack = layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(CLASSES)
        return keras.Sequential([keras.Input((20,)), *stack])
    if kind == "conv":
        stack = [keras.Input((3, 6, 6)), layers.Permute((2, 3, 1))]
        for channels in (8, 16):
            stack += [layers.Conv2D(channels, 3), layers.BatchNormalization(-1, 0.9, 1e-5), layers.ReLU()]
        return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)])
    ids, gelu = keras.Input((6,), dtype="int64"), functools.partial(keras.ops.gelu, approximate=approximate)
    x = layers.Embedding(CLASSES, WIDTH, name="words")(ids)
    x = layers.LayerNormalization(epsilon=epsilon, name="norm")(x)
    x = x + layers.MultiHeadAttention(2, WIDTH // 2, name="attention")(x, x)
    x = x + layers.Dense(WIDTH, name="down")(layers.Dense(2 * WIDTH, gelu, name="up")(x))
    x = layers.LayerNormalization(epsilon=1e-5, name="last")(x)
    return keras.Model(ids, layers.Dense(CLASSES, name="head")(x[:, 0]))


def record(case, framework, path, mistake=None):
    torch.manual_seed(case.seed)
    model = eager_model("torch", case.model)
    if framework != "torch":
        settings = {"epsilon": 1e-3 if mistake == "epsilon" else 1e-5, "approximate": mistake == "gelu"}
        make = keras_model if framework == "keras" else functools.partial(eager_model, framework)
        original, model = model, make(case.model, **settings)
        if mistake == "transposed":
            original.attention.out_proj.weight.data = original.attention.out_proj.weight.data.T
        ampbridge.copy_weights(original, model)

    def loss_fn(x, y):
        if framework == "keras":
            logits = tf.cast(model(x, training=True), "float32")
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        entropy = (torch if framework == "torch" else paddle).nn.functional.cross_entropy
        return entropy(model(x), y, reduction="sum" if mistake == "sum" else "mean")

    def clip_scaled(gradients):
        norm = 2**16 * paddle.sqrt(sum((g * g).sum() for g in gradients.values()))
        return {name: g / paddle.clip(norm, min=1) for name, g in gradients.items()}

    optimizer = optim.SGD(0.05, 0.9)
    if case.optimizer == "adamw":
        variant = "keras" if mistake == "adam" else "torch"
        optimizer = optim.AdamW(
            3e-3, eps=1e-8, weight_decay=0.01, variant=variant, spare_norms_and_biases=mistake != "decay"
        )
    policy = case.policy(51 if mistake == "interval" else 50)
    amp = MixedPrecision(
        model, optimizer, policy, edit_gradients=clip_scaled if mistake == "clipping" else None
    )
    step = amp.compile(loss_fn, "graph") if framework == "keras" else functools.partial(amp.step, loss_fn)
    tensor = {"torch": torch.tensor, "keras": tf.constant, "paddle": paddle.to_tensor}[framework]
    batches = case.batches()
    if mistake == "shift":
        del batches[SHIFT_AT - 1]
    draft = path.with_suffix(".draft")
    with ampbridge.record(amp, draft):
        for x, y in batches[: FAULTY_STEPS if mistake else None]:
            step(tensor(x), tensor(y))
    draft.rename(path)


def cases(seed):
    return [Case(seed, *rest) for rest in itertools.product(STEPS, ("sgd", "adamw"), DTYPES)]


def mistakes(case):
    """Planted in Paddle's transformer under AdamW. Only float16 with an odd seed has a scale that grows."""
    if (case.model, case.optimizer) != ("transformer", "adamw"):
        return []
    return [m for m in MISTAKES if m != "interval" or (case.dtype == "float16" and case.seed % 2)]


def record_missing(case, folder):
    for framework, mistake in [
        *((f, None) for f in case.frameworks()),
        *(("paddle", m) for m in mistakes(case)),
    ]:
        if not (path := case.path(folder, mistake or framework)).exists():
            record(case, framework, path, mistake)


def main(folder, *seeds):
    folder, counts = Path(folder), collections.Counter()
    folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore", ampbridge.AmpWarning)
    for case in (case for seed in seeds for case in cases(int(seed))):
        record_missing(case, folder)
        for a, b in [*itertools.combinations(case.frameworks(), 2), *(("torch", m) for m in mistakes(case))]:
            result = compare_files(str(case.path(folder, a)), str(case.path(folder, b)))
            alarm = result.difference is not None and result.difference.stage != "length"
            counts[b if b in MISTAKES else "correct", case.dtype, alarm] += 1
            print(case, a, b, verdict_lines(result)[0])
            if b not in MISTAKES:
                logs = (Curve(curve.name, curve.steps, curve.losses) for curve in (result.a, result.b))
                counts["correct, as logs", case.dtype, not compare_logs(*logs, case.dtype, None).matches] += 1
    for kind, dtype in itertools.product(("correct", "correct, as logs", *MISTAKES), DTYPES):
        alarms, quiet = counts[kind, dtype, True], counts[kind, dtype, False]
        print(f"{kind}, {dtype}: {alarms} alarms in {alarms + quiet} comparisons")


if __name__ == "__main__":
    main(*sys.argv[1:])
